"""Per-shape records: their columns and files, and their lookup by key in other artifacts and builds.

There is no central index that could become stale: each artifact lists its row keys, and each build writes a file per
finished batch.
"""

import errno
import hashlib
import json
import math
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from v2gcli.errors import InputError
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import (
    compute_file_digest,
    compute_json_digest,
    link_or_copy_file,
    read_json,
    write_atomically_without_fsync,
)
from v2gcli.store.store import Store
from v2gcli.store.workspace import Workspace

# Up to this size, copying a row costs less than a directory entry for a hard link.
MAX_SMALL_ROW_BYTES = 512


class Column(Protocol):
    @property
    def name(self) -> str: ...

    def get_row_path(self, row: int) -> str:
        """Return the path of the row's file, relative to the artifact."""

    def encode(self, values: Any) -> bytes: ...


@dataclass(frozen=True)
class ArrayColumn:
    """The Zarr array `name`, whose rows have this shape and dtype."""

    name: str
    shape: tuple[int, ...]
    dtype: DTypeLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))
        object.__setattr__(self, "dtype", np.dtype(self.dtype))

    @property
    def is_small(self) -> bool:
        """Whether rows share a chunk and are copied between artifacts, instead of having a hard-linked file each."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize <= MAX_SMALL_ROW_BYTES

    def get_row_path(self, row: int) -> str:
        return arrays.get_row_file_path(self.name, row, len(self.shape))

    def encode(self, values: Any) -> bytes:
        row = np.asarray(values, self.dtype)
        if row.shape != self.shape:
            raise ValueError(f"a row of {self.name} has shape {self.shape}, not {row.shape}")
        return row.tobytes() if self.is_small else arrays.compress_bytes(row.tobytes())


def compute_row_digests(artifact: Artifact, name: str) -> list[str]:
    """Return a digest per row of the array `name`: from the manifest if each row is a file, else by reading it."""
    array = arrays.open_array(artifact.path, name)
    count, rank = array.shape[0], array.ndim - 1
    if arrays.has_row_files(array):
        return [artifact.manifest["files"][arrays.get_row_file_path(name, row, rank)] for row in range(count)]
    return [
        hashlib.sha256(arrays.compress_bytes(row.tobytes())).hexdigest()
        for rows in arrays.split_into_batches(array)
        for row in array[rows.start : rows.stop]
    ]


ROW_KEYS_FILE = "row_keys.txt"

# The JSON form of a computed row: `row`, its `files`' checksums, and its `small` values in hex.
StagedRecord = dict[str, Any]


@dataclass(frozen=True)
class CachedRecord:
    """A stored row. By column name: the (path, expected checksum) of each file, and the bytes of each small value."""

    files: dict[str, tuple[str, str]]
    inline_values: dict[str, bytes]

    def link_files(self, target_paths: dict[str, str], *, verify: bool = True) -> bool:
        """Link each file to its entry in `target_paths`. If any is missing or invalid, remove the links and return
        False.

        The new link is verified, so concurrent deletion or replacement of the source artifact is harmless.
        """
        is_valid = True
        for name, (path, checksum) in self.files.items():
            try:
                link_or_copy_file(path, target_paths[name])
                is_valid &= not verify or compute_file_digest(target_paths[name]) == checksum
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                is_valid = False
        if not is_valid:
            for target_path in target_paths.values():
                Path(target_path).unlink(missing_ok=True)
        return is_valid


def is_small_column(column: Column) -> bool:
    return isinstance(column, ArrayColumn) and column.is_small


def write_row_keys(directory: Path, keys: Sequence[str]) -> None:
    (directory / ROW_KEYS_FILE).write_text("".join(f"{key}\n" for key in keys))


def read_row_keys(directory: Path) -> list[str]:
    return (directory / ROW_KEYS_FILE).read_text().split()


@dataclass(frozen=True)
class StagingArea:
    """The directory that holds a build's computed rows until they are linked into its output."""

    directory: Path

    @classmethod
    def from_workspace(cls, workspace: Workspace) -> "StagingArea":
        return cls(workspace.scratch_directory / "rows")

    def write_record(self, sample_index: int, values: dict[str, Any], columns: Sequence[Column]) -> StagedRecord:
        """Write one row's files. A value of None, such as a point cloud's mesh, has no file."""
        record: StagedRecord = {"row": sample_index, "files": {}, "small": {}}
        for column in columns:
            if is_small_column(column):
                record["small"][column.name] = column.encode(values[column.name]).hex()
            elif values[column.name] is not None:
                data = column.encode(values[column.name])
                # Never written in place: another artifact may hold a link to an earlier file of this name.
                with write_atomically_without_fsync(self._get_record_path(sample_index, column.name)) as temporary:
                    temporary.write_bytes(data)
                record["files"][column.name] = hashlib.sha256(data).hexdigest()
        return record

    def commit_records(self, records: dict[str, StagedRecord]) -> None:
        """Publish a batch of records, by key, for later builds. Checksums detect files truncated by a power failure."""
        with write_atomically_without_fsync(self.directory / f"{uuid.uuid4().hex}.json") as temporary:
            temporary.write_text(json.dumps([compute_json_digest(records), records]))

    def to_cached_record(self, record: StagedRecord) -> CachedRecord:
        files = {
            name: (str(self._get_record_path(record["row"], name)), checksum)
            for name, checksum in record["files"].items()
        }
        return CachedRecord(files, {name: bytes.fromhex(text) for name, text in record["small"].items()})

    def iter_records(self, requested_keys: Collection[str]) -> Iterator[tuple[str, CachedRecord]]:
        for path in self._list_batch_files():
            try:
                checksum, records = read_json(path)
            except (OSError, ValueError, TypeError):
                continue
            if compute_json_digest(records) == checksum:
                yield from (
                    (key, self.to_cached_record(record)) for key, record in records.items() if key in requested_keys
                )

    def _list_batch_files(self) -> list[Path]:
        with suppress(OSError):  # another process may finish, and remove its workspace
            return sorted(self.directory.glob("*.json"))
        return []

    def _get_record_path(self, sample_index: int, column: str) -> Path:
        return self.directory / f"{sample_index}.{column}.row"


def iter_cached_records(
    store: Store, workspace: Workspace, columns: Sequence[Column], requested_keys: Collection[str]
) -> Iterator[tuple[str, CachedRecord]]:
    """Yield each stored (key, record) of `requested_keys`: from this build, then from artifacts, then from other
    builds.

    The caller removes a key from `requested_keys` once it has a valid record. A forced build gets only its own records.
    """
    yield from StagingArea.from_workspace(workspace).iter_records(requested_keys)
    if workspace.forced:
        return
    for directory in store.list_directories(workspace.kind):
        if requested_keys:
            yield from _iter_artifact_records(directory, columns, requested_keys)
    for directory in store.list_unfinished_builds():
        other_workspace = store.get_workspace(directory.name)
        if requested_keys and other_workspace.kind == workspace.kind and directory != workspace.root:
            yield from StagingArea.from_workspace(other_workspace).iter_records(requested_keys)


def _iter_artifact_records(
    directory: Path, columns: Sequence[Column], requested_keys: Collection[str]
) -> Iterator[tuple[str, CachedRecord]]:
    try:
        row_keys_bytes = (directory / ROW_KEYS_FILE).read_bytes()
        rows = {key: row for row, key in enumerate(row_keys_bytes.decode("latin-1").split()) if key in requested_keys}
        if not rows:
            return
        checksums = Artifact.open(directory).manifest["files"]
        if hashlib.sha256(row_keys_bytes).hexdigest() != checksums.get(ROW_KEYS_FILE):
            return
        small_arrays = {
            column.name: arrays.read_verified_array(directory, column.name, checksums)
            for column in columns
            if is_small_column(column)
        }
    except (OSError, InputError):
        return
    linked_columns = [column for column in columns if not is_small_column(column)]
    # A mesh file is optional, but a missing array row means that the manifest is damaged.
    required = [column.name for column in linked_columns if isinstance(column, ArrayColumn)]
    for key, row in rows.items():
        row_paths = {column.name: column.get_row_path(row) for column in linked_columns}
        if all(row_paths[column] in checksums for column in required):
            files = {
                name: (f"{directory}/{path}", checksums[path]) for name, path in row_paths.items() if path in checksums
            }
            yield (
                key,
                CachedRecord(files, {name: values[row : row + 1].tobytes() for name, values in small_arrays.items()}),
            )
