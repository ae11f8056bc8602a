"""Uniform access to files in a directory or an archive."""

import posixpath
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from v2gcli.datasets.archives import ARCHIVE_ERRORS, open_archive
from v2gcli.datasets.naming import get_sibling_path, get_suffix, is_archive
from v2gcli.datasets.sources import stat_path, walk_directory
from v2gcli.errors import InputError
from v2gcli.io.file_types import MAX_FILE_BYTES
from v2gcli.io.text import decode_text


@dataclass(frozen=True)
class SourceFile:
    """The file `name` in `root`, a directory or an archive. It holds no open handle, so it is cheap to pickle."""

    root: Path
    name: str
    archived: bool = False

    def resolve_sibling(self, relative_path: str) -> "SourceFile":
        return SourceFile(self.root, posixpath.normpath(get_sibling_path(self.name, relative_path)), self.archived)

    def exists(self) -> bool:
        return self.name in open_archive(self.root).sizes if self.archived else (self.root / self.name).is_file()

    def get_size(self) -> int:
        if self.archived:
            size = open_archive(self.root).sizes.get(self.name)
        else:
            status = stat_path(self.root / self.name)
            size = status.st_size if status and stat.S_ISREG(status.st_mode) else None
        if size is None:
            raise InputError(f"{self.name}: the file is missing, or a broken link. Restore it.")
        return size

    @contextmanager
    def open_stream(self, *, seekable: bool = False) -> Iterator[IO[bytes]]:
        """Open the file for binary reading. Pass `seekable` for random access."""
        self.get_size()
        with self._translate_read_errors():
            if self.archived:
                stream = open_archive(self.root).open_member(self.name, seekable=seekable)
            else:
                stream = (self.root / self.name).open("rb")
            with stream:
                yield stream

    def read_head(self, byte_count: int) -> bytes:
        """Return the first `byte_count` bytes; empty if the file is unreadable, which `read_bytes` reports."""
        try:
            with self.open_stream() as stream:
                return stream.read(byte_count)
        except InputError:
            return b""

    def read_bytes(self) -> bytes:
        if (size := self.get_size()) > MAX_FILE_BYTES:
            raise InputError(
                f"{self.name}: {size:,} bytes is past the limit of {MAX_FILE_BYTES:,} for one file. Simplify it."
            )
        with self.open_stream() as stream:
            return stream.read(size + 1)

    def read_lines(self) -> list[str]:
        """Return the stripped, non-blank lines."""
        return [line.strip() for line in decode_text(self.read_bytes(), self.name).splitlines() if line.strip()]

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except ARCHIVE_ERRORS as error:
            cause = getattr(error, "strerror", None) or error
            remedy = f"{self.root.name} may be damaged; get a fresh copy" if self.archived else "Check or replace it"
            raise InputError(f"{self.name}: cannot be read ({cause}). {remedy}.") from error


FileTree = dict[str, SourceFile]
"""Files in sorted order, keyed by path relative to the directory being indexed."""


def list_file_tree(path: Path) -> FileTree:
    """List the files in a directory or an archive. Any other file gives a tree with one entry."""
    root = path.absolute()
    if path.is_dir():
        return {name: SourceFile(root, name) for name, _ in walk_directory(path)}
    if is_archive(path.name):
        return {name: SourceFile(root, name, archived=True) for name in open_archive(root).sizes}
    return {path.name: SourceFile(root.parent, path.name)}


def group_by_top_directory(tree: FileTree) -> dict[str, FileTree]:
    """Return the subtree of each top-level directory."""
    directories: dict[str, FileTree] = {}
    for name, file in tree.items():
        directory, slash, relative_name = name.partition("/")
        if slash:
            directories.setdefault(directory, {})[relative_name] = file
    return directories


def count_ignored_files(tree: FileTree, used_files: Iterable[SourceFile]) -> dict[str, int]:
    """Count the files of `tree` that are not in `used_files`, by suffix."""
    names = {file.name for file in used_files}
    counts = Counter(get_suffix(file.name) or "(none)" for file in tree.values() if file.name not in names)
    return dict(sorted(counts.items()))
