"""Output paths: atomic directory creation, overwrite protection and safe file names."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from v2gcli.errors import InputError, format_truncated_list
from v2gcli.io.text import fold_case
from v2gcli.store.files import PARTIAL_SUFFIX, read_json, write_json

# Lists the files that an export wrote, so that --force can distinguish them from the user's.
EXPORT_MANIFEST = ".v2g-export"


def check_output_paths(targets: Iterable[Path], force: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise InputError if a target is a directory or one of `inputs`, or if it exists and `force` is false."""
    targets = list(targets)
    for directory in {target.parent for target in targets}:
        _check_directory_path(directory)
    existing_targets = [target for target in targets if os.path.lexists(target)]
    protected = get_file_ids(inputs) if existing_targets else set()
    for target in existing_targets:
        if target.is_dir() or get_file_ids([target]) & protected:
            raise InputError(f"{target} is {'a directory' if target.is_dir() else 'an input'}; name another output")
    if existing_targets and not force:
        raise InputError(
            f"{format_truncated_list(map(str, existing_targets))}: already there. Name another output, or pass "
            "--force to replace it."
        )


def get_file_ids(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Return the (device, inode) of each existing path, which identifies a file through any link."""
    return {(status.st_dev, status.st_ino) for status in (path.stat() for path in set(paths) if path.exists())}


def _check_directory_path(directory: Path) -> None:
    existing = next(ancestor for ancestor in (directory, *directory.absolute().parents) if ancestor.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, where a directory is needed; name another output")


@contextmanager
def create_directory_atomically(directory: Path, force: bool) -> Iterator[Path]:
    """Yield an empty staging directory, which is renamed to `directory` if the block succeeds."""
    _check_directory_replaceable(directory, force)
    target = directory.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, f".{target.name}.", target.parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "new")
        staging_directory.mkdir()
        yield staging_directory
        write_json(staging_directory / EXPORT_MANIFEST, sorted(_list_relative_files(staging_directory)))
        _check_directory_replaceable(directory, force)
        if target.exists():
            shutil.move(target, Path(temporary_directory, "old"))
        staging_directory.rename(target)


def _check_directory_replaceable(directory: Path, force: bool) -> None:
    _check_directory_path(directory)
    if directory.resolve() == Path.cwd():
        raise InputError("the export needs a separate directory, not the working directory; name a new one")
    existing_files = _list_relative_files(directory)
    if unlisted_files := existing_files - {
        EXPORT_MANIFEST,
        *(read_json(directory / EXPORT_MANIFEST) if EXPORT_MANIFEST in existing_files else ()),
    }:
        raise InputError(
            f"{directory} holds files that no export wrote ({format_truncated_list(sorted(unlisted_files))}). Name a "
            "new directory."
        )
    if existing_files and not force:
        raise InputError(f"{directory} holds an earlier export. Name a new directory, or pass --force to replace it.")


def _list_relative_files(directory: Path) -> set[str]:
    return {
        path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_symlink() or path.is_file()
    }


class UniqueNameGenerator:
    """Generates `name`, then `name-2`, `name-3`... Comparison is case-insensitive, as on many file systems."""

    def __init__(self) -> None:
        self._used_names: set[str] = set()
        self._suffix_counters: dict[str, int] = {}

    def reserve_name(self, name: str) -> str:
        unique_name = name
        while fold_case(unique_name) in self._used_names:
            number = self._suffix_counters[fold_case(name)] = self._suffix_counters.get(fold_case(name), 1) + 1
            unique_name = f"{name}-{number}"
        self._used_names.add(fold_case(unique_name))
        return unique_name


def get_file_stem(name: str) -> str:
    """Return a shape's name without its directories and suffix; `clouds.h5[3]` gives `clouds_3`."""
    file, _, index = name[:-1].rpartition("[") if name.endswith("]") else (name, "", "")
    return sanitise_file_name(Path(file).stem + (f"_{index}" if index else ""))


def sanitise_file_name(text: str) -> str:
    """Convert user text to one path component that is not hidden and has at most 200 bytes."""
    sanitised = "".join(char if char.isprintable() and char not in '/\\:*?"<>|' else "_" for char in text)
    return sanitised.encode()[:200].decode(errors="ignore").strip(". ") or "_"


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write one string per line, with embedded line breaks escaped."""
    text = "".join(line.replace("\n", "\\n").replace("\r", "\\r") + "\n" for line in lines)
    path.write_text(text, encoding="utf-8", errors="surrogateescape")
