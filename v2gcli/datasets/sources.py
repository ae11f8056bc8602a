"""The files of a source on disk: directory traversal, path lists, and resolution of the names in a label table.

No heavy library is imported here, so that a cache hit is fast.
"""

import os
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from v2gcli.config.settings import ImportSettings
from v2gcli.datasets.label_table import (
    INFERRED_COLUMNS,
    SEPARATORS,
    TABLE_HEAD_BYTES,
    LabelColumns,
    LabelRecord,
    infer_text_schema,
    parse_label_table,
)
from v2gcli.datasets.naming import (
    COORDINATE_FILE,
    LABEL_TABLE_SUFFIXES,
    PATH_LIST_SUFFIXES,
    POINTCEPT_FIELDS,
    UNSUPPORTED_TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    compute_common_prefix_length,
    get_sample_path,
    get_sibling_path,
    get_suffix,
    has_shape_suffix,
    is_archive,
    is_coordinate_file,
    is_hidden,
    is_label_file_name,
    is_unlabelled_source,
    parse_split_name,
    strip_suffix,
)
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.io.file_types import GLTF_SUFFIXES, SHAPE_SUFFIXES, get_format_suffix, list_buffer_files
from v2gcli.io.text import decode_head, decode_text, fold_case
from v2gcli.store.files import STORE_MARKER, is_artifact_name

_PATH_HEADER_PATTERN = re.compile(r"(?i)(file|file_?name|file_?path|path)s?")
_SEPARATOR_PATTERN = re.compile(f"[{re.escape(SEPARATORS)}]")
_SIDECAR_SUFFIXES = LABEL_TABLE_SUFFIXES | {".seg", ".glbin"}
_JSON_LIST_SUFFIXES = ("id2file.json", "file_list.json")


def stat_path(path: Path) -> os.stat_result | None:
    """Return the status of `path`, or None if it does not exist.

    Raises:
        InputError: a parent directory denies access, which `Path.exists` cannot tell from a missing file.
    """
    try:
        return path.stat()
    except PermissionError as error:
        parents = reversed(path.parents)
        directory = next((parent for parent in parents if not os.path.exists(f"{parent}/.")), path)  # noqa: PTH110
        raise _make_directory_error(directory, error) from error
    except (OSError, ValueError):
        return None


def _is_regular_file(path: Path) -> bool:
    return (status := stat_path(path)) is not None and stat.S_ISREG(status.st_mode)


def _make_directory_error(directory: Path | str, error: OSError) -> InputError:
    return InputError(f"The directory {directory} cannot be read: {error.strerror}. Check its permissions.")


def walk_directory(directory: Path) -> list[tuple[str, Path]]:
    """Return the sorted (relative name, path) of all files under `directory`, except hidden files and artifacts."""
    try:
        return sorted(_walk_recursively(directory, "", (directory.resolve(),)))
    except OSError as error:
        raise _make_directory_error(error.filename, error) from error


def _walk_recursively(directory: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
    with os.scandir(directory) as scan:
        children = list(scan)
    if children:  # A directory without search permission can be listed, but its files cannot be opened.
        stat_path(directory / children[0].name)
    is_store = any(child.name == STORE_MARKER for child in children)
    for child in children:
        if is_hidden(child.name) or (is_store and is_artifact_name(child.name)):
            continue
        path = directory / child.name
        if not ((stat_path(path) and path.is_dir()) if child.is_symlink() else child.is_dir()):
            yield prefix + child.name, path
            continue
        target = path.resolve()
        # A symlink to an ancestor of a visited directory would form a cycle.
        if not any(visited.is_relative_to(target) for visited in ancestors):
            yield from _walk_recursively(path, f"{prefix}{child.name}/", (*ancestors, target))


class FileResolver:
    """Resolves a table's file name in a tree: relative to the table, else by a unique path suffix."""

    def __init__(self, paths: dict[str, str]) -> None:
        """`paths` maps each file's name in the tree to its full path in the source."""
        self._paths = paths
        self._names_by_full_path: dict[str, list[str]] = defaultdict(list)
        self._names_by_path_suffix: dict[str, list[str]] = defaultdict(list)
        for name in paths:
            for spelling in _list_name_variants(name):
                self._names_by_full_path[spelling].append(name)
                for depth in range(spelling.count("/") + 1):
                    self._names_by_path_suffix[spelling.split("/", depth)[-1]].append(name)

    def find_matches(self, table: str, listed_name: str) -> list[str]:
        """Return the tree names that `listed_name`, a cell of the table at the tree name `table`, could denote."""
        listed_name = listed_name.replace("\\", "/")
        exact_path, path = (
            posixpath.normpath(get_sibling_path(table, listed_name)),
            fold_case(posixpath.normpath(listed_name)),
        )
        if exact_path in self._paths:
            return [exact_path]
        matches = self._names_by_full_path.get(fold_case(exact_path)) or self._names_by_path_suffix.get(path) or []
        # The listed name may include ancestors of the tree's root, such as an absolute path from another machine.
        for depth in range(1, path.count("/") + 1):
            leading_parts, remainder = path.split("/")[:depth], path.split("/", depth)[-1]
            is_absolute = leading_parts[0] == "" or leading_parts[0].endswith(":")
            matches = matches or [
                name
                for name in self._names_by_full_path.get(remainder, [])
                if is_absolute
                or f"/{fold_case(self._paths[name])}".endswith((f"/{path}", f"/{path}{get_suffix(name)}"))
            ]
        return [name for name in matches if name != table]

    def resolve_name(self, table: str, listed_name: str) -> str | None:
        """Return the only match of `listed_name`, or None. Raises if it is ambiguous."""
        matches = self.find_matches(table, listed_name)
        if len(matches) > 1:
            raise InputError(f"{table}: {listed_name} could be {format_truncated_list(matches)}. Write its full path.")
        return matches[0] if matches else None


def _list_name_variants(name: str) -> list[str]:
    """Return the case-folded name, its stem, and its stem without the leading zeros that spreadsheets drop."""
    spellings, sample_path = [fold_case(name)], get_sample_path(name)
    if get_format_suffix(name) in SHAPE_SUFFIXES:
        directory, slash, stem = fold_case(sample_path if sample_path != name else strip_suffix(name)).rpartition("/")
        spellings += [
            directory + slash + stem,
            directory + slash + (stem.lstrip("0") or "0" if stem.isdigit() else stem),
        ]
    return list(dict.fromkeys(spellings))


def resolve_table_paths(table: Path, requested_names: Iterable[str]) -> dict[str, str]:
    """Map each of `requested_names` that exists to its path on disk, relative to the directory of `table`.

    A name without a directory is also searched for in subdirectories.
    """
    directory, resolved, bare_names = table.parent, {}, []
    directory_indices: dict[Path, dict[str, list[str]]] = {}
    for name in requested_names:
        parts = posixpath.normpath(name).split("/")
        if _is_regular_file(directory / name):
            resolved[name] = "/".join(parts)
            continue
        relative_path = Path()
        for part in parts:
            if directory / relative_path not in directory_indices:
                directory_indices[directory / relative_path] = _index_directory_names(directory / relative_path)
            matches = directory_indices[directory / relative_path].get(fold_case(part), [])
            relative_path /= matches[0] if len(matches) == 1 else part or "/"
        if _is_regular_file(directory / relative_path):
            resolved[name] = relative_path.as_posix()
        elif _is_regular_file(directory / relative_path / COORDINATE_FILE):
            resolved[name] = (relative_path / COORDINATE_FILE).as_posix()
        elif len(parts) == 1:
            bare_names.append(name)
    if bare_names:
        resolver = FileResolver({name: name for name, _ in walk_directory(directory) if has_shape_suffix(name)})
        resolved |= {name: match for name in bare_names if (match := resolver.resolve_name(table.name, name))}
    return resolved


def _index_directory_names(directory: Path) -> dict[str, list[str]]:
    """Map each spelling from `_list_name_variants` to the names in `directory`; empty if it cannot be listed."""
    spellings = defaultdict(list)
    with suppress(OSError, ValueError):
        for child in directory.iterdir():
            for spelling in () if is_hidden(child.name) else _list_name_variants(child.name):
                spellings[spelling].append(child.name)
    return spellings


def parse_path_list(text: str, exists: Callable[[str], bool]) -> dict[int, str]:
    """Return the path on each line by line number, skipping quotes, # comments and a header."""
    lines = {line_number: line.strip() for line_number, line in enumerate(re.split(r"\r\n?|\n", text), 1)}
    paths = {line_number: line[1:-1] if re.fullmatch(r'"[^"]*"', line) else line for line_number, line in lines.items()}
    paths = {line_number: path for line_number, path in paths.items() if path and (path[0] != "#" or exists(path))}
    first_line = next(iter(paths), 0)
    if first_line and _PATH_HEADER_PATTERN.fullmatch(paths[first_line]) and not exists(paths[first_line]):
        del paths[first_line]
    return paths


def is_path_list(head: str, exists: Callable[[str], bool]) -> bool:
    """Return whether the text that starts with `head` has one path per line.

    A comma may be part of a name (`Screw 8,8.stl`) or follow a label (`screw,8.stl`); `exists` disambiguates.
    """
    paths = list(parse_path_list(head, exists).values())
    paths = paths[:-1] if len(paths) > 20 else paths  # The last may be truncated.
    if not any(has_shape_suffix(path) for path in paths if not path.startswith("//")):
        return False
    ambiguous_paths = [path for path in paths if _SEPARATOR_PATTERN.search(path)]
    existing_count = sum(map(exists, ambiguous_paths))
    missing_paths = [path for path in ambiguous_paths if not exists(path)]
    table_row_count = sum(
        not has_shape_suffix(path) or any(exists(cell.strip(' "')) for cell in _SEPARATOR_PATTERN.split(path))
        for path in missing_paths
    )
    return (
        table_row_count == 0 and (2 * len(missing_paths) <= len(paths) or existing_count > 0)
    ) or table_row_count < existing_count


def list_source_files(path: Path, columns: LabelColumns = INFERRED_COLUMNS) -> list[tuple[str, Path]]:
    """Return the sorted (relative name, path) of the files that determine the result of `index_source`."""
    check_path_exists(path)
    if path.is_dir():
        return _add_dependencies(path, {name for name, _ in walk_directory(path) if is_dataset_file(name)})
    names = {path.name}
    if (records := read_label_records(path, columns)) is not None:
        names.update(resolve_table_paths(path, (record.file for record in records if not record.container)).values())
        for container in {record.container for record in records if record.container}:
            if (container_path := resolve_container_path(path, container)) is not None:
                names.update(
                    f"{container}/{name}" if container_path.is_dir() else container
                    for name, _ in list_source_files(container_path)
                )
        for library in find_library_directories(path, records):
            library_names = (name for name, _ in walk_directory(path.parent / library) if has_shape_suffix(name))
            names.update(posixpath.normpath(f"{library}/{name}") for name in library_names)
    return _add_dependencies(path.parent, names)


def _add_dependencies(directory: Path, names: set[str]) -> list[tuple[str, Path]]:
    """Return the regular files among `names` (relative to `directory`) and their side files, sorted."""
    models = [name for name in names if get_suffix(name) in GLTF_SUFFIXES and (directory / name).is_file()]
    buffers = {get_sibling_path(name, uri) for name in models for uri in _list_gltf_buffers(directory / name)}
    attributes = {
        get_sibling_path(name, sibling) for name in filter(is_coordinate_file, names) for sibling in POINTCEPT_FIELDS
    }
    files = ((name, directory / name) for name in sorted(names | buffers | attributes))
    return [(name, file) for name, file in files if _is_regular_file(file)]


def find_library_directories(table: Path, records: Sequence[LabelRecord]) -> list[str]:
    """Return the `library_path` values that are directories to scan. One in `inside` is listed by its layout."""
    libraries = {record.library for record in records if record.library} - {record.container for record in records}
    return sorted(library for library in libraries if (table.parent / library).is_dir())


def _rebase_records(table: Path, records: list[LabelRecord]) -> list[LabelRecord]:
    """Resolve paths from each record's `base` if none of those shapes exists relative to `table`."""
    paths = (table.parent / (record.container or record.file) for record in records if record.base)
    if any(map(os.path.exists, paths)):
        return records

    def rebase_record(record: LabelRecord) -> LabelRecord:
        def join_base(path: str) -> str:
            return path and posixpath.normpath(posixpath.join(record.base, path))

        if not record.base or (record.container == "demo" and not Path(join_base(record.container)).exists()):
            return record
        file = record.file if record.container else join_base(record.file)
        return replace(record, file=file, container=join_base(record.container), library=join_base(record.library))

    return list(map(rebase_record, records))


def resolve_container_path(table: Path, container: str) -> Path | None:
    """Return the path of the source that an `inside` cell of `table` names; None for the demo set."""
    container_path = table.parent / container
    if container == "demo" and not container_path.exists():
        return None
    if not container_path.exists() or (container_path.is_file() and read_label_records(container_path) is not None):
        raise InputError(
            f"{table}: its column `inside` names {container}, which is not an archive, an array file or a directory."
        )
    return container_path


def compute_source_names(paths: Sequence[Path]) -> list[str]:
    """Return each source's distinguishing path suffix, such as `train/chair`; for a file, that of its directory.

    A single source is named "" or "unlabelled". The names can give splits and classes, so they are in the cache key.
    """
    if len(paths) < 2:
        return ["unlabelled" if is_unlabelled_source(path.absolute().name) else "" for path in paths]
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  (symlinks must not be resolved)
    directories = [
        (path if path.is_dir() or is_archive(path.name) else path.parent).parts[1:] for path in absolute_paths
    ]
    depth = compute_common_prefix_length(directories)
    if depth and parse_split_name(directories[0][depth - 1]) and all(len(parts) > depth for parts in directories):
        depth -= 1
    path_suffixes = [parts[depth:] for parts in directories]
    component_count = 2
    while len({path_suffix[-component_count:] for path_suffix in path_suffixes}) < len(set(path_suffixes)):
        component_count += 1
    return ["/".join(path_suffix[-component_count:]) for path_suffix in path_suffixes]


def is_dataset_file(name: str) -> bool:
    """Return whether a file with this `name` can affect a data set index."""
    if get_suffix(name) in UNSUPPORTED_TABLE_SUFFIXES and is_label_file_name(name):
        return True
    return has_shape_suffix(name) or get_suffix(name) in _SIDECAR_SUFFIXES or name.lower().endswith(_JSON_LIST_SUFFIXES)


def check_path_exists(path: Path) -> None:
    if (status := stat_path(path)) is None:
        raise InputError(f"{path}: there is no such file or directory. Check the path.")
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        raise InputError(f"{path} is neither a file nor a directory. Save its contents to a file, and pass that.")


def get_label_columns(settings: ImportSettings) -> LabelColumns:
    return LabelColumns(settings.file_column, settings.label_column, settings.split_column)


def read_label_records(path: Path, columns: LabelColumns = INFERRED_COLUMNS) -> list[LabelRecord] | None:
    """Parse a label table or a path list. Returns None for any other file, such as a point cloud."""
    suffix = get_suffix(path.name)
    if suffix not in LABEL_TABLE_SUFFIXES | PATH_LIST_SUFFIXES:
        return None

    def exists(name: str) -> bool:
        return os.path.isfile(path.parent / name.replace("\\", "/"))  # noqa: PTH113  (Path.is_file raises for a long name)

    try:
        if suffix in WORKBOOK_SUFFIXES:
            return _rebase_records(path, parse_label_table(path.read_bytes(), str(path), columns))
        with path.open("rb") as stream:
            head = stream.read(TABLE_HEAD_BYTES)
            if is_path_list(decode_head(head), exists):
                paths = parse_path_list(decode_text(head + stream.read(), str(path)), exists)
                return [LabelRecord(name.replace("\\", "/"), None, None, line) for line, name in paths.items()]
            schema = infer_text_schema(head, columns)
            if schema is None or (
                schema.by_stem and not schema.header and not resolve_table_paths(path, schema.file_names)
            ):
                return None
            return _rebase_records(path, parse_label_table(head + stream.read(), str(path), columns))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _list_gltf_buffers(gltf: Path) -> list[str]:
    try:
        with gltf.open("rb") as stream:
            return list_buffer_files(stream)
    except OSError:
        return []  # Reported when the shape is read.
