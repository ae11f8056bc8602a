"""Atomic writes, hard links and checksums."""

import ctypes
import hashlib
import io
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL_SUFFIX = ".partial"
STORE_MARKER = ".v2g-store"
_MAX_INDIVIDUAL_FSYNCS = 256
_ARTIFACT_NAME_PATTERN = re.compile(r"[a-z]+-[0-9a-f]{16}")


def is_artifact_name(name: str) -> bool:
    """Return whether `name` has the form KIND-KEY. All other entries that v2g creates in a store are hidden."""
    return _ARTIFACT_NAME_PATTERN.fullmatch(name) is not None


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is flushed to disk and renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically_without_fsync(path) as temporary:
        yield temporary
        fsync_file(temporary)


@contextmanager
def write_atomically_without_fsync(path: Path) -> Iterator[Path]:
    """As `write_atomically`, but the file is not flushed."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def link_or_copy_file(source: str, target: str) -> None:
    """Hard-link `source` to `target`, or copy it where linking fails (exFAT, or across file systems)."""
    try:
        os.link(source, target)
    except OSError:
        with write_atomically(Path(target)) as temporary:
            shutil.copyfile(source, temporary)


def fsync_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def fsync_files(directory: Path, names: Collection[str]) -> None:
    """Flush the files in `directory`. For many files, one sync of their file system is faster than an fsync each."""
    if len(names) > _MAX_INDIVIDUAL_FSYNCS:
        _sync_file_system(directory / next(iter(names)))
    else:
        for name in names:
            fsync_file(directory / name)


def _sync_file_system(path: Path) -> None:
    """Sync only the file system of `path` where possible: a global sync hangs on a dead network mount."""
    if sys.platform == "linux":
        with path.open("rb") as file:
            if ctypes.CDLL(None, use_errno=True).syncfs(file.fileno()):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    else:
        os.sync()


def write_json(path: Path, value: Any) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def compute_file_digest(path: Path | str) -> str:
    """Return the SHA-256. In loops pass a str: constructing a Path costs as much as hashing a small file."""
    with io.FileIO(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
