"""Lazy reading of batched point-cloud arrays, (N, P, C >= 3), from HDF5, NPY and NPZ files."""

import hashlib
import math
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from v2gcli.datasets.files import SourceFile
from v2gcli.datasets.index import Sample
from v2gcli.datasets.naming import get_suffix
from v2gcli.errors import InputError
from v2gcli.io.arrays import is_depth_frame, read_npy_header, read_npz_headers, select_point_arrays
from v2gcli.io.assembly import make_cloud
from v2gcli.io.errors import check_file_size, prefix_errors, translate_library_errors
from v2gcli.io.file_types import HDF5_SUFFIXES, MAX_FILE_BYTES
from v2gcli.io.text import decode_text

if TYPE_CHECKING:
    import h5py

MAX_CLOUDS_PER_FILE = 10_000_000
BLOCK_CACHE_BYTES = 256 * 2**20
_BLOCK_BYTES = (2**18, 2**26)
_TARGET_KEYS = ("y", "target", "targets")
_MAX_CHANNELS = 16


@dataclass(frozen=True)
class LazyArray:
    """An array on disk. `key` is its name in an HDF5 or NPZ file; `block_rows` rows are read and cached together."""

    file: SourceFile
    key: str | None
    shape: tuple[int, ...]
    block_rows: int
    # Invalidates the cached blocks of a file that is rewritten while this process runs.
    mtime_ns: int
    is_discrete: bool

    def read_rows(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        stop = self.shape[0] if stop is None else min(stop, self.shape[0])
        if self.key is None:
            return _read_npy_rows(self.file, start, stop)
        if get_suffix(self.file.name) == ".npz":
            with _open_npz(self.file) as archive, archive.open(f"{self.key}.npy") as stream:
                return np.lib.format.read_array(stream, allow_pickle=False)[start:stop]
        with _open_hdf5(self.file) as content:
            return content[self.key][start:stop]

    def read_row(self, row_index: int) -> np.ndarray:
        return _block_cache.get_block(self, row_index // self.block_rows)[row_index % self.block_rows]


@dataclass(frozen=True)
class BatchedClouds:
    """A batched point-cloud array and the annotations in its file.

    Attributes:
        points: (N, P, C) or (N, C, P).
        labels: (N,) or (N, 1) class indices or names.
        parts: (N, P) part numbers.
        text_arrays: the string arrays that `v2g export` writes: "classes", and per sample "split" and "names".
    """

    points: LazyArray
    labels: LazyArray | None = None
    parts: LazyArray | None = None
    up: str | None = None
    text_arrays: tuple[tuple[str, LazyArray], ...] = ()

    @property
    def cloud_count(self) -> int:
        return self.points.shape[0]

    def read_strings(self, key: str) -> list[str]:
        """Decode the entry `key` of `text_arrays`; empty if there is none."""
        array = dict(self.text_arrays).get(key)
        return (
            decode_text(b"\0".join(array.read_rows()), array.file.name).split("\0") if array and array.shape[0] else []
        )

    def format_sample_name(self, sample_index: int) -> str:
        return f"{self.points.file.name}[{sample_index}]"


class _BlockCache:
    """An LRU cache of row blocks, since reading any row decompresses its entire chunk."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[LazyArray, int], np.ndarray] = OrderedDict()
        self._bytes = 0
        # One lock suffices: h5py serialises reads, and concurrent threads usually request the same block.
        self._lock = threading.Lock()

    def get_block(self, array: LazyArray, index: int) -> np.ndarray:
        with self._lock:
            block = self._blocks.pop((array, index), None)
            if block is None:
                block = array.read_rows(index * array.block_rows, (index + 1) * array.block_rows)
                self._bytes += block.nbytes
            while self._blocks and self._bytes > BLOCK_CACHE_BYTES:
                self._bytes -= self._blocks.popitem(last=False)[1].nbytes
            self._blocks[array, index] = block
            return block


_block_cache = _BlockCache()


def read_batched_sample(batched_clouds: BatchedClouds, sample_index: int) -> Sample:
    """Read the coordinates of one cloud."""
    values = batched_clouds.points.read_row(sample_index)
    points = np.array((values if values.shape[1] <= _MAX_CHANNELS else values.T)[:, :3], np.float64, order="C")
    with prefix_errors(batched_clouds.format_sample_name(sample_index)):
        return Sample(make_cloud(points), hashlib.sha256(points.tobytes()).hexdigest())


def inspect_batched_clouds(file: SourceFile, labels: SourceFile | None = None) -> BatchedClouds | None:
    """Inspect the headers of `file`. Returns None if it has no batched array or is unreadable.

    Args:
        labels: an NPY file of class labels. An unlabelled array may be one depth frame, which also gives None.
    """
    try:
        clouds = _open_batched_clouds(file)
        has_no_metadata = clouds and not (labels or clouds.labels or clouds.text_arrays)
        if clouds and has_no_metadata and is_depth_frame(clouds.points.shape, clouds.points.read_row):
            return None
    except InputError:
        return None
    if clouds and (clouds.cloud_count > MAX_CLOUDS_PER_FILE or math.prod(clouds.points.shape[1:]) * 8 > MAX_FILE_BYTES):
        raise InputError(
            f"{file.name}: an array of shape {clouds.points.shape} exceeds the limits of {MAX_CLOUDS_PER_FILE:,} "
            "rows and "
            f"{MAX_FILE_BYTES:,} bytes a row. Split or downsample it."
        )
    return replace(clouds, labels=open_npy_array(labels)) if clouds and labels else clouds


def _open_batched_clouds(file: SourceFile) -> BatchedClouds | None:
    if get_suffix(file.name) == ".npy":
        points = open_npy_array(file)
        return BatchedClouds(points) if _is_batched_cloud_array(points) else None
    text_keys: tuple[str, ...] = ()
    if get_suffix(file.name) == ".npz":
        arrays, up = _list_npz_arrays(file), ""
    elif get_suffix(file.name) in HDF5_SUFFIXES:
        with _open_hdf5(file) as content:
            arrays = _list_hdf5_arrays(file, content)
            text_keys = ("classes", "split", "names") if "artifact" in content.attrs else ()
            up = str(content.attrs.get("up", "")).lower()
    else:
        return None
    cloud_arrays = {key: array for key, array in arrays.items() if _is_batched_cloud_array(array)}
    keys = (
        select_point_arrays({key: (array.shape, np.dtype(float)) for key, array in cloud_arrays.items()})
        if cloud_arrays
        else []
    )
    if len(keys) != 1:
        return None
    cloud_count = cloud_arrays[keys[0]].shape[0]
    # These keys are ambiguous, so they are labels only if they have one value per cloud.
    targets = [
        arrays[key] for key in _TARGET_KEYS if key in arrays and arrays[key].shape in ((cloud_count,), (cloud_count, 1))
    ]
    labels = (
        arrays.get("label") or arrays.get("labels") or next((array for array in targets if array.is_discrete), None)
    )
    text_arrays = tuple((key, arrays[key]) for key in text_keys if key in arrays)
    seg_array = arrays.get("seg") if labels else None
    parts = arrays.get("pid") or (
        seg_array if seg_array and seg_array.shape[:2] == cloud_arrays[keys[0]].shape[:2] else None
    )
    return BatchedClouds(cloud_arrays[keys[0]], labels, parts, up if up in ("x", "y", "z") else None, text_arrays)


def open_npy_array(file: SourceFile) -> LazyArray:
    with file.open_stream() as stream:
        shape, _, dtype = _read_validated_npy_header(stream, file)
    if len(shape) == 3 and dtype.kind not in "fiu":
        raise InputError(f"{file.name}: it holds {dtype}, not coordinates. Save it as floats.")
    return _make_lazy_array(file, None, shape, dtype, 1)


def _is_batched_cloud_array(array: LazyArray) -> bool:
    # The bound on channels excludes voxel grids and images.
    return len(array.shape) == 3 and array.shape[0] > 0 and 3 <= min(array.shape[1:]) <= _MAX_CHANNELS


def _make_lazy_array(
    file: SourceFile, key: str | None, shape: tuple[int, ...], dtype: np.dtype, chunk_rows: int
) -> LazyArray:
    row_bytes = max(1, math.prod(shape[1:]) * dtype.itemsize)
    min_rows, max_rows = (max(1, limit // row_bytes) for limit in _BLOCK_BYTES)
    mtime_ns = (file.root if file.archived else file.root / file.name).stat().st_mtime_ns
    return LazyArray(
        file, key, shape, min(math.ceil(min_rows / chunk_rows) * chunk_rows, max_rows), mtime_ns, dtype.kind != "f"
    )


def _list_hdf5_arrays(file: SourceFile, content: "h5py.File") -> dict[str, LazyArray]:
    """Map each top-level dataset's lower-case name to its array. External links are not followed."""
    import h5py

    arrays = {}
    for key in content:
        if isinstance(content.get(key, getlink=True), h5py.HardLink) and isinstance(data := content[key], h5py.Dataset):
            if data.external or data.is_virtual:
                raise InputError(f"{file.name}: '{key}' is stored in external files. Save it in this one.")
            if data.shape and (data.ndim < 3 or data.dtype.kind in "fiu"):
                arrays[key.lower()] = _make_lazy_array(file, key, data.shape, data.dtype, (data.chunks or (1,))[0])
    return arrays


def _list_npz_arrays(file: SourceFile) -> dict[str, LazyArray]:
    """Map each array's lower-case name to a single block, since a zip member is not seekable."""
    with _open_npz(file) as archive:
        check_file_size(sum(member.file_size for member in archive.infolist()))
        headers = read_npz_headers(archive)
    return {
        key.lower(): replace(_make_lazy_array(file, key, shape, dtype, 1), block_rows=max(1, shape[0]))
        for key, (shape, dtype) in headers.items()
        if shape and (len(shape) < 3 or dtype.kind in "fiu")
    }


def has_npz_points(file: SourceFile) -> bool:
    """Return False for an NPZ file of features, weights or cameras; True for a corrupt one, so it is reported."""
    try:
        with _open_npz(file) as archive:
            headers = read_npz_headers(archive)
    except InputError:
        return True
    return any(dtype.names or _is_point_array_shape(shape) for shape, dtype in headers.values()) or {*"xyz"} <= set(
        headers
    )


def _is_point_array_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3) and 3 <= min(shape[-2:]) <= _MAX_CHANNELS and max(shape[-2:]) > 4


@contextmanager
def _open_npz(file: SourceFile) -> Iterator[zipfile.ZipFile]:
    with (
        file.open_stream(seekable=True) as stream,
        prefix_errors(file.name),
        translate_library_errors("NPZ"),
        zipfile.ZipFile(stream) as archive,
    ):
        yield archive


@contextmanager
def _open_hdf5(file: SourceFile) -> Iterator["h5py.File"]:
    import h5py

    with file.open_stream(seekable=True) as stream:
        try:
            with h5py.File(stream, "r") as content:
                yield content
        except InputError:
            raise
        except (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError) as error:
            raise InputError(f"{file.name}: truncated, damaged or not HDF5 ({error}). Get a fresh copy.") from error


def _read_validated_npy_header(stream: IO[bytes], file: SourceFile) -> tuple[tuple[int, ...], bool, Any]:
    with prefix_errors(file.name):
        header = read_npy_header(stream)
    shape, _, dtype = header
    if dtype.hasobject:
        raise InputError(f"{file.name}: it holds pickled objects, which v2g never loads. Save a plain array.")
    if stream.tell() + math.prod(shape) * dtype.itemsize > file.get_size():
        raise InputError(f"{file.name}: the file ends before its array of shape {shape} does. Get a fresh copy.")
    return header


def _read_npy_rows(file: SourceFile, start: int, stop: int) -> np.ndarray:
    with file.open_stream(seekable=True) as stream:
        shape, column_major, dtype = _read_validated_npy_header(stream, file)
        data_offset, row_size = stream.tell(), math.prod(shape[1:])

        def read_elements(offset: int, count: int) -> np.ndarray:
            stream.seek(data_offset + offset * dtype.itemsize)
            return np.frombuffer(stream.read(count * dtype.itemsize), dtype)

        if not column_major:
            return read_elements(start * row_size, (stop - start) * row_size).reshape(-1, *shape[1:])
        columns = [read_elements(column * shape[0] + start, stop - start) for column in range(row_size)]
        return np.stack(columns).reshape(*shape[:0:-1], -1).T
