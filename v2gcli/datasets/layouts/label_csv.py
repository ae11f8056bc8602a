"""Layouts defined by a label table, whose rows name shape files or shapes inside an archive, array file or data set."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from v2gcli.datasets.batched_arrays import inspect_batched_clouds
from v2gcli.datasets.files import FileTree, SourceFile, count_ignored_files
from v2gcli.datasets.index import RELABELLED_LAYOUT, TABLE_LAYOUT, DatasetIndex, ShapeRef, append_unlisted
from v2gcli.datasets.label_inference import infer_labels_and_splits
from v2gcli.datasets.label_table import EXCLUDED, LabelColumns, LabelRecord, parse_label_table
from v2gcli.datasets.layouts.class_directories import make_shape_refs
from v2gcli.datasets.naming import (
    choose_variant,
    format_count,
    get_base_name,
    get_parent_directories,
    get_sibling_path,
    get_suffix,
    infer_split_from_path,
    is_unlabelled_name,
    parse_split_name,
    unify_label_spellings,
)
from v2gcli.datasets.shape_files import format_unlisted_warnings, is_shape_file, raise_missing_file
from v2gcli.datasets.sources import (
    FileResolver,
    find_library_directories,
    resolve_container_path,
    resolve_table_paths,
    walk_directory,
)
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.io.file_types import UNREAD_FORMATS

# A table's name, one of its records, and the file that the record names if there is one.
ResolvedRecord = tuple[str, LabelRecord, SourceFile | None]


def index_label_table(path: Path, records: list[LabelRecord], libraries: list[str] | None = None) -> DatasetIndex:
    """Index the files that `records` name, relative to the table at `path`, and the unlisted files of its libraries.

    Args:
        libraries: the directories to scan for unlisted files; by default, those that `records` name.
    """
    directory, resolved_paths = path.parent.absolute(), resolve_table_paths(path, (record.file for record in records))
    files = {listed_name: SourceFile(directory, name) for listed_name, name in resolved_paths.items()}
    dataset_index = _index_resolved_records(
        [(path.name, record, files.get(record.file)) for record in _fill_split_from_table_name(records, path.name)],
        directory,
    )
    shape_refs, listed_names = dataset_index.shape_refs, set(resolved_paths.values())
    for library in find_library_directories(path, records) if libraries is None else libraries:
        names = (posixpath.normpath(f"{library}/{name}") for name, _ in walk_directory(directory / library))
        new_files = filter(is_shape_file, (SourceFile(directory, name) for name in names if name not in listed_names))
        shape_refs = append_unlisted(shape_refs, _list_library_files(new_files, records, library, directory / library))
    return _finalise_table_index(dataset_index, shape_refs)


def _list_library_files(
    files: Iterable[SourceFile], records: list[LabelRecord], library: str, path: Path | None
) -> list[ShapeRef]:
    """Return unlabelled references to `files`, which are in the source at `path` that `records` call `library`."""
    up = _get_library_axis(records, library)
    shape_refs = (
        shape_ref for file in files for shape_ref in make_shape_refs(file, inspect_batched_clouds(file), None, None)
    )
    return [replace(shape_ref, up=up, library=path) for shape_ref in shape_refs]


def _get_library_axis(records: list[LabelRecord], library: str) -> str | None:
    """Return the up axis for unlisted shapes in `library`: the most frequent among its records."""
    return Counter(record.up for record in records if record.library == library).most_common(1)[0][0]


def _finalise_table_index(dataset_index: DatasetIndex, shape_refs: list[ShapeRef]) -> DatasetIndex:
    """Replace the index's shapes by `shape_refs`, which extend them, sorted and with excluded ones separated."""
    added_names = [shape_ref.name for shape_ref in shape_refs[len(dataset_index.shape_refs) :]]
    messages = (
        [f"Read {format_count(len(added_names), 'new shape')} as unlabelled: {format_truncated_list(added_names)}."]
        if added_names
        else []
    )
    shape_refs = sorted([*shape_refs, *dataset_index.excluded], key=lambda shape_ref: shape_ref.name)
    included = [shape_ref for shape_ref in shape_refs if not shape_ref.is_excluded]
    if not included:
        raise InputError(f"every row of the table has the split {EXCLUDED}. Clear it for the shapes to import.")
    axes = {shape_ref.up or dataset_index.up for shape_ref in included}
    return replace(
        dataset_index,
        shape_refs=included,
        excluded=[shape_ref for shape_ref in shape_refs if shape_ref.is_excluded],
        up=axes.pop() if len(axes) == 1 else dataset_index.up,
        messages=[*dataset_index.messages, *messages],
    )


def index_tree_by_label_tables(
    tree: FileTree, shapes: FileTree, tables: FileTree, variant: str | None, columns: LabelColumns
) -> DatasetIndex:
    """Index a directory or archive by its label table. Per-split tables (train.csv, test.csv) are concatenated."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in tables:
        groups[re.sub(r"[a-z]+", lambda word: "*" if parse_split_name(word[0]) else word[0], name.lower())].append(name)
    choices = {"+".join(names): names for names in groups.values()}
    selected_tables = {name: tables[name] for name in choices[choose_variant(sorted(choices), variant)]}
    candidate_files = {
        name: file for name, file in tree.items() if name in shapes or get_suffix(name) in UNREAD_FORMATS
    }
    resolver = FileResolver({name: file.name for name, file in candidate_files.items()})

    def find_file(table: str, record: LabelRecord) -> SourceFile | None:
        """A table that was moved into its library names each file with a prefix that is now outside the tree."""
        name = resolver.resolve_name(table, record.file)
        if name is None and record.library:
            name = resolver.resolve_name(table, record.file.removeprefix(f"{record.library}/"))
        return candidate_files.get(name or "")

    resolved = [
        (table.name, record, find_file(name, record))
        for name, table in selected_tables.items()
        for record in _fill_split_from_table_name(parse_label_table(table.read_bytes(), table.name, columns), name)
    ]
    table_name, table_file = next(iter(selected_tables.items()))
    dataset_index = _index_resolved_records(resolved, None)
    used_files = {file for _, _, file in resolved if file}
    unlabelled_files = [
        file
        for name, file in shapes.items()
        if file not in used_files and any(map(is_unlabelled_name, get_parent_directories(name)))
    ]
    unlabelled_refs = [
        shape_ref
        for file in unlabelled_files
        for shape_ref in make_shape_refs(file, inspect_batched_clouds(file), None, None)
    ]
    used_files.update(unlabelled_files)
    shape_refs, records = dataset_index.shape_refs, [record for _, record, _ in resolved]
    for library in sorted({record.library for record in records if record.library}):
        prefix = posixpath.normpath(get_sibling_path(table_name, library))
        if not any(name.startswith(f"{prefix}/") for name in shapes):  # The table is in the library itself.
            prefix = posixpath.dirname(table_name)
        files = [file for name, file in shapes.items() if not prefix or name.startswith(f"{prefix}/")]
        tree_root = table_file.root / table_file.name.removesuffix(table_name)
        library_path = None if table_file.archived else tree_root / prefix
        members = set(files)
        listed = (
            replace(shape_ref, library=library_path) if shape_ref.file in members else shape_ref
            for shape_ref in shape_refs
        )
        shape_refs = [
            *listed,
            *_list_library_files((file for file in files if file not in used_files), records, library, library_path),
        ]
        used_files |= members
    dataset_index = _finalise_table_index(dataset_index, shape_refs)
    shape_refs = dataset_index.shape_refs + [replace(shape_ref, up=dataset_index.up) for shape_ref in unlabelled_refs]
    origin = format_truncated_list(table.name for table in selected_tables.values())
    unlisted = format_unlisted_warnings([file for file in shapes.values() if file not in used_files], origin)
    messages = [f"Read the shapes that {origin} names.", *dataset_index.messages, *unlisted]
    return replace(
        dataset_index,
        shape_refs=shape_refs,
        ignored_file_counts=count_ignored_files(tree, [*used_files, *selected_tables.values()]),
        messages=messages,
    )


def _fill_split_from_table_name(records: list[LabelRecord], table: str) -> list[LabelRecord]:
    """If no record has a split, assign the one in the table's file name, unless that has two (train_test.csv)."""
    named_splits = {parse_split_name(word) for word in re.findall(r"[a-z]+", get_base_name(table).lower())} - {None}
    if any(record.split for record in records) or len(named_splits) > 1:
        return records
    return [replace(record, split=infer_split_from_path(table)) for record in records]


def _index_resolved_records(resolved: list[ResolvedRecord], directory: Path | None) -> DatasetIndex:
    """`LabelRecord.library` is relative to `directory`; pass None to leave `ShapeRef.library` unset."""
    if not any(file for _, _, file in resolved):
        table, record, _ = resolved[0]
        raise InputError(
            f"{table}: none of the files that it names, such as {record.file}, is there. "
            "Write paths from the table's directory; if they lead out of it, pass the table itself. "
            "To read another column, pass --file-column."
        )
    labels, classes, messages = unify_label_spellings(record.label for _, record, _ in resolved)
    splits = [record.split for _, record, _ in resolved]
    if not classes or not any(splits):
        assignment = infer_labels_and_splits(file.name for _, _, file in resolved if file)
        directory_assignments = iter(zip(assignment.labels, assignment.splits, strict=True))
        inferred = [next(directory_assignments) if file else (None, None) for _, _, file in resolved]
        if not any(splits) and len(set(assignment.splits) - {None}) > 1:
            splits = [split for _, split in inferred]
            messages.append(f"{resolved[0][0]} has no splits, so the directories give them.")
        if not classes:
            labels, classes = [label for label, _ in inferred], assignment.classes
            messages += assignment.messages
            messages += [f"{resolved[0][0]} has no labels, so the directories name the classes."] if classes else []
    shape_refs = []
    first_occurrences: dict[str, tuple[str | None, str | None, str]] = {}
    for (table, record, file), label, split in zip(resolved, labels, splits, strict=True):
        name, location = file.name if file else record.file, f"{table}, line {record.line:,}"
        if name in first_occurrences:
            if first_occurrences[name][:2] != (label, split):
                raise InputError(
                    f"{location}: {name} has another label or split in {first_occurrences[name][2]}. Keep one row."
                )
            continue
        first_occurrences[name] = label, split, location
        if file:
            record_refs = make_shape_refs(file, inspect_batched_clouds(file), label, split)
        else:
            record_refs = [ShapeRef(name, label, split, partial(raise_missing_file, name, location))]
        library = directory / record.library if directory and record.library else None
        shape_refs += [
            replace(shape_ref, up=record.up, library=library, is_excluded=record.is_excluded, metadata=record.metadata)
            for shape_ref in record_refs
        ]
    if repeat_count := len(resolved) - len(first_occurrences):
        messages.append(f"Ignored {format_count(repeat_count, 'repeated row')}.")
    if classes and (blank_count := labels.count(None) - sum(record.is_excluded for _, record, _ in resolved)) > 0:
        messages.append(f"Read {format_count(blank_count, 'row')} with no label as unlabelled.")
    return DatasetIndex(TABLE_LAYOUT, shape_refs, classes, messages=messages)


def index_relabelled_shapes(
    table: Path, records: list[LabelRecord], index_source: Callable[[Path], DatasetIndex]
) -> DatasetIndex:
    """Index shapes inside containers, with labels and splits from `records`. Part labels are dropped."""
    from v2gcli.datasets.demo import build_demo_index

    container_records, file_records = (
        [record for record in records if record.container],
        [record for record in records if not record.container],
    )
    container_indices, container_paths = {}, dict[str, Path | str]()
    for container in dict.fromkeys(record.container for record in container_records):
        container_path = resolve_container_path(table, container)
        container_indices[container] = build_demo_index() if container_path is None else index_source(container_path)
        container_paths[container] = container if container_path is None else container_path.absolute()
    if (
        len({dataset_index.up for dataset_index in container_indices.values()} | ({None} if file_records else set()))
        > 1
    ):
        raise InputError(f"{table}: its sources have different up axes. Import a table of each, together.")
    libraries = {
        record.container: table.parent.absolute() / record.library
        for record in container_records
        if record.library == record.container
    }

    def attach_container(container: str, shape_ref: ShapeRef) -> ShapeRef:
        """The shape's name is prefixed with `container` only if the table names several."""
        name = shape_ref.name if len(container_indices) == 1 else f"{container}/{shape_ref.name}"
        return replace(
            shape_ref,
            name=name,
            container=(container_paths[container], shape_ref.name),
            library=libraries.get(container),
        )

    ref_by_name = {
        (container, shape_ref.name): shape_ref
        for container, dataset_index in container_indices.items()
        for shape_ref in dataset_index.shape_refs
    }
    shape_refs: dict[str, ShapeRef] = {}
    for record in container_records:
        location = f"{table.name}, line {record.line:,}"
        candidate = ref_by_name.get((record.container, record.file)) or ShapeRef(
            record.file, None, None, partial(raise_missing_file, record.file, location)
        )
        candidate = replace(
            attach_container(record.container, candidate),
            label=record.label,
            split=record.split,
            up=record.up or candidate.up,
        )
        name = candidate.name
        shape_ref = shape_refs.setdefault(
            name, replace(candidate, is_excluded=record.is_excluded, metadata=record.metadata)
        )
        if (shape_ref.label, shape_ref.split) != (record.label, record.split):
            raise InputError(f"{location}: {name} has another label or split in an earlier row. Keep one row.")
    all_refs = list(shape_refs.values())
    if file_records:
        file_index = index_label_table(table, file_records, find_library_directories(table, records))
        all_refs += [*file_index.shape_refs, *file_index.excluded]
    labels, classes, messages = unify_label_spellings(shape_ref.label for shape_ref in all_refs)
    all_refs = [replace(shape_ref, label=label) for shape_ref, label in zip(all_refs, labels, strict=True)]
    first_index = next(iter(container_indices.values()))
    dataset_index = DatasetIndex(RELABELLED_LAYOUT, all_refs, classes, up=first_index.up, messages=messages)
    for container in libraries:
        up = _get_library_axis(container_records, container)
        all_refs = append_unlisted(
            all_refs,
            [
                replace(attach_container(container, shape_ref), up=up)
                for shape_ref in container_indices[container].shape_refs
            ],
        )
    return _finalise_table_index(dataset_index, all_refs)
