"""Zarr arrays of an artifact, and random-access readers for them.

The first axis indexes shapes. A chunk holds one row or a block of BLOCK_SIZE rows. Single-row chunks are files that
artifacts share by hard link; they are read and written directly, because Zarr is ten times slower on small chunks.
"""

import hashlib
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numcodecs import zstd
from numpy.typing import DTypeLike
from zarr.buffer.cpu import Buffer
from zarr.codecs import ZstdCodec
from zarr.storage import MemoryStore

from v2gcli.errors import InputError, V2GError

BLOCK_SIZE = 32
ZARR_GROUP = "arrays.zarr"
SHARED_STORE_HINT = "Every worker must see the store at this same path."

# Write all-zero chunks too, so that a missing chunk always means unwritten data.
_WRITE_EMPTY_CHUNKS: Any = {"write_empty_chunks": True}
_COMPRESSION_LEVEL = 1
_COMPRESSOR = ZstdCodec(level=_COMPRESSION_LEVEL)
# Zarr's default "/" would create a directory for each axis of each row.
_FLAT_CHUNK_KEY_ENCODING: Any = {"name": "default", "separator": "."}
_SMALL_ROWS_PER_CHUNK = 1024
_BATCH_BYTES = 1 << 25


def split_into_blocks(count: int, size: int = BLOCK_SIZE) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def split_into_batches(array: Any) -> list[range]:
    """Split the rows of `array` into ranges of complete blocks, of about 32 MB each."""
    block_bytes = BLOCK_SIZE * math.prod(array.shape[1:]) * array.dtype.itemsize
    return split_into_blocks(array.shape[0], BLOCK_SIZE * max(1, _BATCH_BYTES // block_bytes))


def create_array(directory: Path, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Create an array to be filled by `write_block`, unless an interrupted build has already created it."""
    if not has_array(directory, name):
        _create_zarr_array(directory, name, shape=shape, dtype=np.dtype(dtype), chunks=(BLOCK_SIZE, *shape[1:]))


def create_row_file_array(directory: Path, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Declare an array whose chunks are the files that `get_row_file_path` names."""
    (directory / ZARR_GROUP / name / "zarr.json").unlink(missing_ok=True)
    _create_zarr_array(
        directory,
        name,
        shape=shape,
        dtype=np.dtype(dtype),
        chunks=(1, *shape[1:]),
        chunk_key_encoding=_FLAT_CHUNK_KEY_ENCODING,
    )


def write_array(directory: Path, name: str, values: np.ndarray, rows_per_chunk: int = 1 << 20) -> None:
    """Write a complete array."""
    chunks = (min(max(len(values), 1), rows_per_chunk), *values.shape[1:])
    _create_zarr_array(directory, name, data=values, chunks=chunks, config=_WRITE_EMPTY_CHUNKS, overwrite=True)


def write_small_rows(directory: Path, name: str, values: np.ndarray) -> None:
    """Write a complete array, in chunks small enough for random access."""
    write_array(directory, name, values, _SMALL_ROWS_PER_CHUNK)


def _create_zarr_array(directory: Path, name: str, **options: Any) -> None:
    if not (directory / ZARR_GROUP / "zarr.json").exists():
        zarr.create_group(directory / ZARR_GROUP)
    zarr.create_array(directory / ZARR_GROUP / name, compressors=_COMPRESSOR, **options)


def has_array(directory: Path, name: str) -> bool:
    return (directory / ZARR_GROUP / name / "zarr.json").exists()


def open_array(directory: Path, name: str) -> Any:
    return zarr.open_array(directory / ZARR_GROUP / name, mode="r", zarr_format=3)


def has_row_files(array: Any) -> bool:
    return array.metadata.chunk_key_encoding.separator == _FLAT_CHUNK_KEY_ENCODING["separator"]


def get_row_file_path(name: str, row: int, ndim: int) -> str:
    """Return the chunk's path, relative to the artifact, for a row with `ndim` axes."""
    return f"{ZARR_GROUP}/{name}/c.{row}{'.0' * ndim}"


def compress_bytes(data: bytes) -> bytes:
    return zstd.compress(data, _COMPRESSION_LEVEL)


def decompress_bytes(data: bytes) -> bytes:
    return zstd.decompress(data)


def read_rows(directory: Path, name: str, rows: Sequence[int] | np.ndarray, array: Any = None) -> np.ndarray:
    """Return (len(rows), ...) values for row indices in any order. Pass `array` if it is already open."""
    array = open_array(directory, name) if array is None else array
    if not has_row_files(array):
        is_slice = isinstance(rows, range) and rows.step == 1
        return array[rows[0] : rows[-1] + 1] if is_slice and len(rows) else array.oindex[np.asarray(rows, np.int64)]
    values = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for output_index, row in enumerate(rows):
        file = directory / get_row_file_path(name, row, values.ndim - 1)
        try:
            values[output_index] = np.frombuffer(decompress_bytes(file.read_bytes()), values.dtype).reshape(
                values.shape[1:]
            )
        except (FileNotFoundError, RuntimeError, ValueError) as error:
            raise InputError(f"{file} is missing or damaged. Run `v2g verify`, which says how to fix it.") from error
    return values


def read_verified_array(directory: Path, name: str, checksums: dict[str, str]) -> np.ndarray:
    """Decode a complete array from bytes that were verified against `checksums`, the manifest's `files`."""
    prefix = f"{ZARR_GROUP}/{name}/"
    files = {file: (directory / file).read_bytes() for file in checksums if file.startswith(prefix)}
    if not files or any(hashlib.sha256(data).hexdigest() != checksums[file] for file, data in files.items()):
        raise InputError(f"{directory}: its array {name} is damaged")
    memory: Any = {file.removeprefix(prefix): Buffer.from_bytes(data) for file, data in files.items()}
    return np.asarray(zarr.open_array(MemoryStore(memory, read_only=True), mode="r", zarr_format=3)[:])


def write_block(directory: Path, name: str, rows: range, values: np.ndarray) -> None:
    array = zarr.open_array(directory / ZARR_GROUP / name, mode="r+", zarr_format=3)
    array.with_config(_WRITE_EMPTY_CHUNKS)[rows.start : rows.stop] = values


def find_unwritten_blocks(directory: Path, name: str) -> list[range]:
    """Return the blocks that have no chunk file. Zarr would read them as zeros."""
    array = open_array(directory, name)
    trailing_indices = ["0"] * (array.ndim - 1)
    chunks = directory / ZARR_GROUP / name / "c"
    return [
        rows
        for rows in split_into_blocks(array.shape[0])
        if not chunks.joinpath(str(rows.start // BLOCK_SIZE), *trailing_indices).is_file()
    ]


def require_arrays_written(directory: Path, names: list[str]) -> None:
    for name in names:
        if missing := find_unwritten_blocks(directory, name):
            raise V2GError(
                f"{directory}: shapes from {missing[0].start:,} of {name} were never written. {SHARED_STORE_HINT}"
            )


class RowReader:
    """Random access to the rows of an array, in bounded memory.

    Images are decoded on demand. Other arrays are decompressed once into a temporary file, from which a row is read
    with one system call.
    """

    def __init__(self, directory: Path, name: str) -> None:
        self._array_location = directory, name
        self._array = open_array(directory, name)
        self.shape: tuple[int, ...] = self._array.shape
        self.dtype = np.dtype(self._array.dtype)
        self._row_bytes = int(np.prod(self.shape[1:])) * self.dtype.itemsize
        is_image_array = len(self.shape) > 3 and self._array.chunks[0] == 1
        self._decompressed_file = None if is_image_array else self._decompress_to_file()

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, self._array_location

    def __getitem__(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        if self._decompressed_file is None:
            return read_rows(*self._array_location, rows, self._array)
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for output_index, row in enumerate(map(int, rows)):
            data = os.pread(self._decompressed_file.fileno(), self._row_bytes, row * self._row_bytes)
            values[output_index] = np.frombuffer(data, self.dtype).reshape(self.shape[1:])
        return values

    def _decompress_to_file(self) -> Any:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this reader
        weakref.finalize(self, file.close)
        for rows in split_into_batches(self._array):
            file.write(np.ascontiguousarray(read_rows(*self._array_location, rows, self._array)).data)
        file.flush()
        return file


# Recompressing a shape's views costs about as much as four full decodes.
_MIN_READS_TO_CACHE = 6


class ViewReader:
    """Random access to single views, for training that reads each shape many times.

    A shape's views are stored as one compressed frame. The first read recompresses each view separately into a
    temporary file of about the stored size; later reads decode only the requested views.

    Args:
        reads_per_shape: the expected number of reads. Below _MIN_READS_TO_CACHE, every read decodes all views.
    """

    def __init__(self, row_reader: RowReader, reads_per_shape: int) -> None:
        self._row_reader = row_reader
        self._use_cache = reads_per_shape >= _MIN_READS_TO_CACHE
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this reader
        weakref.finalize(self, self._file.close)
        self._offsets: dict[int, np.ndarray] = {}  # by row: where each view starts, and where the last ends

    def read_views(self, sample_indices: np.ndarray, view_indices: np.ndarray) -> np.ndarray:
        """Return (B, K, H, W, ...) images for (B,) `sample_indices` and (B, K) `view_indices`."""
        if not self._use_cache or view_indices.shape[1] == self._row_reader.shape[1]:
            return self._row_reader[sample_indices][np.arange(len(sample_indices))[:, None], view_indices]
        values = np.empty((*view_indices.shape, *self._row_reader.shape[2:]), self._row_reader.dtype)
        for row, sample_view_indices, images in zip(sample_indices.tolist(), view_indices, values, strict=True):
            offsets = self._offsets[row] if row in self._offsets else self._cache_views(row)
            for view, image in zip(sample_view_indices, images, strict=True):
                compressed = os.pread(self._file.fileno(), offsets[view + 1] - offsets[view], offsets[view])
                image[...] = np.frombuffer(decompress_bytes(compressed), values.dtype).reshape(image.shape)
        return values

    def _cache_views(self, sample_index: int) -> np.ndarray:
        frames = [compress_bytes(view.tobytes()) for view in self._row_reader[[sample_index]][0]]
        with self._lock:
            offsets = np.cumsum([self._file.tell(), *map(len, frames)])
            self._file.write(b"".join(frames))
            self._file.flush()
            self._offsets[sample_index] = offsets
        return offsets
