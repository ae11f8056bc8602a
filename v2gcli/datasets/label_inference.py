"""Inference of each shape's class and split from its parent directories."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from v2gcli.datasets.files import FileTree
from v2gcli.datasets.naming import (
    compute_common_prefix_length,
    get_base_name,
    get_parent_directories,
    get_sample_path,
    get_suffix,
    is_unlabelled_name,
    make_label_key,
    parse_split_name,
    strip_suffix,
    unify_label_spellings,
)
from v2gcli.errors import format_truncated_list
from v2gcli.io.file_types import GLTF_SUFFIXES, UNREAD_FORMATS
from v2gcli.io.text import fold_case

DirectoryParts = tuple[str, ...]


@dataclass(frozen=True)
class LabelAssignment:
    """A label and a split for each name, in input order."""

    labels: list[str | None]
    splits: list[str | None]
    classes: list[str]
    messages: list[str]


def infer_labels_and_splits(names: Iterable[str], *, allow_single_class: bool = False) -> LabelAssignment:
    """Take the class from the first directory at which the paths differ, ignoring split directories.

    A directory that contains all the shapes is not a class, unless their file names start with its name or
    `allow_single_class` is set.
    """
    names = list(map(get_sample_path, names))
    paths = [get_parent_directories(name) for name in names]
    stripped_paths = _strip_split_and_unlabelled_directories(set(paths))
    if all(any(map(is_unlabelled_name, path)) for path in stripped_paths):
        return LabelAssignment([None] * len(names), [stripped_paths[path][1] for path in paths], [], [])
    key_paths = [tuple(map(make_label_key, directories)) for directories, _ in stripped_paths.values() if directories]
    depth = compute_common_prefix_length(key_paths)
    if key_paths and all(len(directories) == depth for directories in key_paths):
        has_class_prefix = all(fold_case(get_base_name(name)).startswith(key_paths[0][-1]) for name in names)
        depth -= allow_single_class or has_class_prefix
    elif len({directories[depth] for directories in key_paths if len(directories) > depth}) == 1 and depth:
        # A directory and its only subdirectory are not two classes.
        depth = depth - 1 if allow_single_class else max(map(len, key_paths))
    labels, classes, messages = unify_label_spellings(
        next(iter(stripped_paths[path][0][depth:]), None) for path in paths
    )
    return LabelAssignment(labels, [stripped_paths[path][1] for path in paths], classes, messages)


def _strip_split_and_unlabelled_directories(
    paths: set[DirectoryParts],
) -> dict[DirectoryParts, tuple[DirectoryParts, str | None]]:
    """As `strip_split_directories`, but a path under an `unlabelled` directory becomes empty, so it has no class."""
    common_depth = compute_common_prefix_length(list(paths))
    unlabelled_paths = {path for path in paths if any(map(is_unlabelled_name, path[common_depth:]))}
    stripped_paths = strip_split_directories(paths - unlabelled_paths)
    splits = {
        directory: split
        for path, (remainder, split) in stripped_paths.items()
        for directory in path
        if directory not in remainder
    }
    return stripped_paths | {path: ((), next(filter(None, map(splits.get, path)), None)) for path in unlabelled_paths}


def strip_split_directories(paths: set[DirectoryParts]) -> dict[DirectoryParts, tuple[DirectoryParts, str | None]]:
    """Map each path to the path without its split directory, and the split that this directory names."""
    children: dict[DirectoryParts, set[str]] = defaultdict(set)
    for path in paths:
        for depth, directory in enumerate(path):
            children[path[:depth]].add(directory)
    common_depth = compute_common_prefix_length([path for path in paths if path])
    split_directories = {
        (*parent, directory)
        for parent, directories in children.items()
        for directory in directories
        if parse_split_name(directory) and not _is_class_directory(parent, directory, children, common_depth)
    }
    levels = {path: [depth for depth in range(len(path)) if path[: depth + 1] in split_directories] for path in paths}
    # A common parent called "test" names the split only if no directory under it does.
    has_inner_split = any(depth >= common_depth for depths in levels.values() for depth in depths)
    stripped_paths: dict[DirectoryParts, tuple[DirectoryParts, str | None]] = {}
    for path, depths in levels.items():
        depths = [depth for depth in depths if depth >= common_depth] if has_inner_split else depths[::-1]
        stripped_paths[path] = (
            (path[: depths[0]] + path[depths[0] + 1 :], parse_split_name(path[depths[0]])) if depths else (path, None)
        )
    return stripped_paths


def _is_class_directory(
    parent: DirectoryParts, directory: str, children: dict[DirectoryParts, set[str]], common_depth: int
) -> bool:
    """Return whether a directory with a split's name is a class: `train` beside `car`, `valid` beside `invalid`."""

    def get_children(name: str) -> set[str]:
        return children.get((*parent, name), set())

    def has_class_children(name: str) -> bool:
        return not all(map(parse_split_name, get_children(name)))

    def has_train_and_held_out(directories: set[str]) -> bool:
        splits = set(map(parse_split_name, directories)) - {None}
        return "train" in splits and len(splits) > 1

    if has_train_and_held_out(get_children(directory)) and not has_class_children(directory):
        return True
    non_split_siblings = {name for name in children[parent] if not parse_split_name(name)}
    if not non_split_siblings or not all(map(parse_split_name, parent[common_depth:])):
        return False
    if has_train_and_held_out(children[parent]):
        return len(non_split_siblings) > 1 and not any(map(has_class_children, children[parent] - non_split_siblings))
    if not set(map(fold_case, get_children(directory))).isdisjoint(map(fold_case, non_split_siblings)):
        return False
    # Subdirectories of `train` or `test` are classes unless its siblings have some too; those of `valid` are batches.
    return (
        fold_case(directory) not in ("train", "test")
        or not has_class_children(directory)
        or all(map(has_class_children, non_split_siblings))
    )


def has_nested_class_directories(directories: list[list[str]]) -> bool:
    """Return whether sibling `directories`, each a list of shape names, are separate data sets with class directories.

    True if one has several subdirectories that each have splits, or if two share several subdirectory names.
    Names with digits (batch1, 2019) are ignored.
    """
    if len(directories) < 2:
        return False
    class_counts: Counter[str] = Counter()
    for names in directories:
        paths = {get_parent_directories(get_sample_path(name)) for name in names}
        split_parents = {
            path[:depth] for path in paths for depth in range(1, len(path)) if parse_split_name(path[depth])
        }
        if len({path for path in split_parents if not all(map(parse_split_name, path))}) > 1:
            return True
        class_counts.update(
            fold_case(name) for name in infer_labels_and_splits(names).classes if not any(map(str.isdigit, name))
        )
    return sum(count > 1 for count in class_counts.values()) > 1


def find_unsupported_class_files(tree: FileTree, shapes: FileTree) -> FileTree:
    """Return the unsupported 3D files of each class and split that has no readable file.

    Indexing them reports how to convert them, where otherwise the class would be dropped silently. A directory of CAD
    originals, whose stems all match readable shapes, is not a class.
    """
    unsupported_names = [name for name in tree if get_suffix(name) in UNREAD_FORMATS]
    if any(get_suffix(name) in GLTF_SUFFIXES for name in shapes):
        unsupported_names = [name for name in unsupported_names if get_suffix(name) != ".bin"]  # their buffers
    if not unsupported_names:
        return {}
    assignment = infer_labels_and_splits([*shapes, *unsupported_names])
    groups = dict(
        zip([*shapes, *unsupported_names], zip(assignment.labels, assignment.splits, strict=True), strict=True)
    )
    readable_groups = {groups[name] for name in shapes}
    stems: dict[str, set[str | None]] = {}
    for name in shapes:
        stems.setdefault(_get_folded_stem(name), set()).add(groups[name][0])
    # Stems that repeat across classes (1, 2, model) do not identify an original.
    are_stems_unique = all(len(labels) == 1 for labels in stems.values())
    orphaned_names = [
        name for name in unsupported_names if groups[name][0] is not None and groups[name] not in readable_groups
    ]
    exported_groups = {groups[name] for name in orphaned_names}
    exported_groups -= {
        groups[name] for name in orphaned_names if not (are_stems_unique and _get_folded_stem(name) in stems)
    }
    return {name: tree[name] for name in orphaned_names if groups[name] not in exported_groups}


def format_empty_directory_warnings(tree: FileTree, shapes: FileTree, classes: list[str]) -> list[str]:
    """Return a warning that names the siblings of class directories that contain no shapes."""
    parents = {
        directories[:depth]
        for directories in set(map(get_parent_directories, shapes))
        for depth, directory in enumerate(directories)
        if directory in classes
    }

    def find_children(names: FileTree) -> set[tuple[str, ...]]:
        paths = set(map(get_parent_directories, names))
        return {path[: depth + 1] for path in paths for depth in range(len(path)) if path[:depth] in parents}

    empty_directories = sorted("/".join(path) for path in find_children(tree) - find_children(shapes))
    return (
        [f"Not a class, since it has no shape file that v2g reads: {format_truncated_list(empty_directories)}."]
        if empty_directories
        else []
    )


def _get_folded_stem(name: str) -> str:
    return fold_case(strip_suffix(get_base_name(name)))
