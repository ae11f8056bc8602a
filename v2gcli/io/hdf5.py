"""HDF5 output that reports a full disk without crashing, and the writer of embeddings."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from v2gcli.errors import InputError
from v2gcli.io.file_types import HDF5_SUFFIXES
from v2gcli.io.output_paths import write_lines
from v2gcli.store.files import write_atomically


class _DeferredErrorFile(io.FileIO):
    """Stores the first OSError instead of raising it, and discards all later writes."""

    deferred_error: OSError | None = None

    def write(self, data: Any, /) -> int:
        remaining = buffer = memoryview(data).cast("B")
        try:
            while remaining and self.deferred_error is None:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.deferred_error = error
        return len(buffer)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.deferred_error = self.deferred_error or error
            return size or 0


class Hdf5Writer(h5py.File):
    """HDF5 crashes when it closes a file after a failed write, so write errors are deferred. Use `create_hdf5_file`."""

    def __init__(self, stream: _DeferredErrorFile) -> None:
        super().__init__(stream, "w")
        self._stream = stream

    def raise_deferred_error(self) -> None:
        """Raise the stored write error, if any."""
        if self._stream.deferred_error:
            raise self._stream.deferred_error

    def write_strings(self, name: str, strings: Sequence[str]) -> None:
        """Write a dataset of UTF-8 strings. Undecodable bytes in a file name are backslash-escaped."""
        encoded = [text.encode(errors="backslashreplace") for text in strings]
        self.create_dataset(name, (len(strings),), h5py.string_dtype(), encoded)


@contextmanager
def create_hdf5_file(path: Path) -> Iterator[Hdf5Writer]:
    with _DeferredErrorFile(path, "w+") as stream:
        try:
            with Hdf5Writer(stream) as file:
                yield file
        finally:
            if stream.deferred_error:  # This is the cause of any error that HDF5 raised afterwards.
                raise stream.deferred_error


def get_embedding_paths(output_path: Path) -> list[Path]:
    """Return the paths that `write_embeddings` writes. NPY cannot store names, so they go in a text file."""
    if output_path.suffix.lower() in HDF5_SUFFIXES:
        return [output_path]
    if output_path.suffix.lower() != ".npy":
        raise InputError(f"--out {output_path}: the name must end in .npy or .h5")
    return [output_path, output_path.with_suffix(".files.txt")]


def write_embeddings(output_path: Path, names: Sequence[str], embeddings: np.ndarray) -> None:
    """Write (shapes, embed_dim) `embeddings` and their `names` as NPY or HDF5, atomically."""
    _, *name_list_paths = get_embedding_paths(output_path)
    with write_atomically(output_path) as temporary:
        if name_list_paths:
            with temporary.open("wb") as stream, write_atomically(name_list_paths[0]) as temporary_name_list:
                np.save(stream, embeddings)
                write_lines(temporary_name_list, names)
        else:
            with create_hdf5_file(temporary) as file:
                file.create_dataset(
                    "embeddings", data=embeddings, chunks=(min(len(embeddings), 64), embeddings.shape[1])
                )
                file.write_strings("files", names)
