"""Detection of a source's layout and label tables, and dispatch to the layout's indexer."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from v2gcli.datasets.archives import open_archive
from v2gcli.datasets.batched_arrays import BatchedClouds
from v2gcli.datasets.files import FileTree, SourceFile, count_ignored_files, group_by_top_directory, list_file_tree
from v2gcli.datasets.index import DatasetIndex
from v2gcli.datasets.label_inference import find_unsupported_class_files, has_nested_class_directories
from v2gcli.datasets.label_table import (
    INFERRED_COLUMNS,
    TABLE_HEAD_BYTES,
    LabelColumns,
    TableSchema,
    infer_text_schema,
    infer_workbook_schema,
    parse_label_table,
)
from v2gcli.datasets.layouts import class_directories
from v2gcli.datasets.layouts.array_files import (
    find_batched_clouds,
    index_batched_clouds,
    infer_file_variants,
    select_scanobjectnn_files,
)
from v2gcli.datasets.layouts.class_directories import (
    find_resampled_variants,
    index_class_directories,
    index_resampled_modelnet,
    is_unlabelled_tree,
)
from v2gcli.datasets.layouts.label_csv import index_label_table, index_relabelled_shapes, index_tree_by_label_tables
from v2gcli.datasets.layouts.labelled_clouds import (
    ANNOTATION_DIRECTORIES,
    find_point_label_files,
    index_labelled_clouds,
)
from v2gcli.datasets.layouts.labelled_meshes import FACE_LABEL_SUFFIX, find_label_files, index_labelled_meshes
from v2gcli.datasets.layouts.shapenet import (
    index_shapenet_core,
    index_shapenet_part,
    is_shapenet_core,
    is_shapenet_part,
)
from v2gcli.datasets.naming import (
    LABEL_TABLE_SUFFIXES,
    UNSUPPORTED_TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    VariantError,
    choose_variant,
    get_suffix,
    has_shape_suffix,
    is_archive,
    is_label_file_name,
    is_split_or_unlabelled_name,
    reject_variant,
)
from v2gcli.datasets.shape_files import TEXT_SUFFIXES, is_documentation, is_point_data_file, is_shape_file
from v2gcli.datasets.sources import FileResolver, check_path_exists, is_path_list, read_label_records
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.geometry.up_axis import LayoutUpAxis
from v2gcli.io.file_types import ARRAY_SUFFIXES, SHAPE_SUFFIXES, UNREAD_FORMATS
from v2gcli.io.text import decode_head
from v2gcli.store.files import STORE_MARKER

CLASSES_VARIANT = "classes"
_LABEL_FORMAT_HINT = "Save it as CSV or XLSX, with columns named file and label"
_RESULT_HEADER_PATTERNS = {
    "predict": r"file\W+label\W+score\W.*dropped_points",
    "audit": r"finding\W+file\W+other\W",
    "similar": r"query\W+rank\W+match\W",
}


def detect_result_command(head: bytes) -> str | None:
    """Return the v2g command whose result table starts with `head`, or None."""
    text = decode_head(head).lstrip('"')
    return next((command for command, pattern in _RESULT_HEADER_PATTERNS.items() if re.match(pattern, text)), None)


def find_label_tables(
    tree: FileTree, shapes: FileTree, columns: LabelColumns
) -> tuple[set[SourceFile], dict[str, str]]:
    """Return the label tables in `tree`, and by name the error of each file that resembles one but is unusable."""
    tables, table_errors = set(), {}
    # A mostly numeric table resembles a point cloud, so with `columns` selected every text file is a candidate.
    candidates = {
        name: file
        for name, file in tree.items()
        if (columns.selectors or name not in shapes) and _is_table_candidate(name)
    }
    resolver = FileResolver({name: name for name in shapes} if candidates else {})
    for name, file in candidates.items():
        try:
            if _is_label_table(name, file, resolver, columns):
                tables.add(file)
        except InputError as error:
            if name not in shapes:
                table_errors[name] = str(error)
    return tables, table_errors


def _is_table_candidate(name: str) -> bool:
    if get_suffix(name) in UNSUPPORTED_TABLE_SUFFIXES:
        return is_label_file_name(name)
    return get_suffix(name) in LABEL_TABLE_SUFFIXES and not (
        name.lower().endswith(FACE_LABEL_SUFFIX) or is_documentation(name)
    )


def _is_label_table(name: str, file: SourceFile, resolver: FileResolver, columns: LabelColumns) -> bool:
    """Raises InputError for a file that resembles a label table but is unusable."""
    if get_suffix(name) in UNSUPPORTED_TABLE_SUFFIXES:
        raise InputError(f"{name}: v2g reads no labels from {get_suffix(name)} files. {_LABEL_FORMAT_HINT}.")
    if get_suffix(name) in WORKBOOK_SUFFIXES:
        schema = infer_workbook_schema(file.read_bytes(), name, columns)
    else:
        head = file.read_head(TABLE_HEAD_BYTES)
        if (command := detect_result_command(head)) == "predict":
            raise InputError(f"{name}: it holds a model's predictions. To use them as labels, pass the table itself.")
        if command or is_path_list(
            decode_head(head), lambda listed_name: bool(resolver.find_matches(name, listed_name))
        ):
            return False
        schema = infer_text_schema(head, columns)
    if schema is None or (schema.by_stem and not _has_matching_shape_files(schema.file_names, name, resolver)):
        if is_label_file_name(name) or (schema and (schema.has_label_header or schema.selected_count)):
            raise InputError(f"{name}: no column of it names the shape files. Choose one with --file-column.")
        return False
    if schema.selected_count < len(columns.selectors):
        parse_label_table(file.read_bytes(), name, columns)  # Raises an error that lists the table's columns.
    if columns.selectors.keys() - {"file"}:
        return True
    if not _is_unambiguous_schema(schema, name):
        if not _has_matching_shape_files(schema.file_names, name, resolver):
            return False
        raise InputError(
            f"{name}: no column is named label, class, category or split. "
            "Choose one with --label-column, or pass the table itself."
        )
    return True


def _has_matching_shape_files(names: Iterable[str], table: str, resolver: FileResolver) -> bool:
    """Return whether most `names` match exactly one file. A class number may match `0.off` in every class."""
    counts = [len(resolver.find_matches(table, name)) for name in names]
    return 2 * counts.count(1) > len(counts)


def _is_unambiguous_schema(schema: TableSchema, name: str) -> bool:
    """Return whether the table gives labels or splits, rather than other data such as sizes or authors."""
    if schema.header:
        return schema.has_label_header
    return is_label_file_name(name) or (not schema.by_stem and get_suffix(name) != ".txt")


class NoShapesError(InputError):
    """A source contains no shapes. `is_ignorable` marks a file, such as a README, to skip among other sources."""

    def __init__(self, message: str, is_ignorable: bool = False) -> None:
        super().__init__(message)
        self.is_ignorable = is_ignorable


@dataclass(frozen=True)
class _SourceInventory:
    """The classification of a source's files, computed once."""

    shapes: set[SourceFile]
    tables: set[SourceFile]
    batched_clouds: dict[SourceFile, BatchedClouds]
    columns: LabelColumns = INFERRED_COLUMNS

    def select_shapes(self, tree: FileTree) -> FileTree:
        return {name: file for name, file in tree.items() if file in self.shapes}

    def select_batched_clouds(self, tree: FileTree) -> dict[str, BatchedClouds]:
        return {name: self.batched_clouds[file] for name, file in tree.items() if file in self.batched_clouds}

    def select_shape_directories(self, tree: FileTree) -> dict[str, FileTree]:
        return {
            name: files
            for name, files in group_by_top_directory(tree).items()
            if not self.shapes.isdisjoint(files.values())
        }


def index_source(path: Path, variant: str | None = None, columns: LabelColumns = INFERRED_COLUMNS) -> DatasetIndex:
    """Index a directory, archive, array file, label table or shape file, without parsing any shape.

    Args:
        variant: the data set to select, if `path` contains several.
        columns: the columns to read from a label table.
    """
    check_path_exists(path)
    if path.is_file() and (records := read_label_records(path, columns)) is not None:
        if any(record.container for record in records):
            return index_relabelled_shapes(path, records, partial(index_source, variant=variant))
        reject_variant(variant)
        return index_label_table(path, records)
    tree = list_file_tree(path)
    shapes = _find_shape_files(path, tree)
    # Accept main_split/objectdataset when `path` is the directory main_split.
    if variant and path.name not in group_by_top_directory(tree):
        variant = variant.removeprefix(f"{path.name}/")
    if variant_files := select_scanobjectnn_files(list(shapes), variant):  # Inspecting all would extract gigabytes.
        subtree = {name: file for name, file in tree.items() if name in variant_files or name not in shapes}
        return _index_subtree(
            tree, subtree, None, _SourceInventory(set(shapes.values()), set(), find_batched_clouds(subtree))
        )
    tables, table_errors = find_label_tables(tree, shapes, columns)
    shapes = {name: file for name, file in shapes.items() if file not in tables}
    if columns.selectors and table_errors and not tables:
        raise InputError(next(iter(table_errors.values())))
    clouds_by_file = find_batched_clouds(tree)
    if not tables and not _has_labelled_batches({file.name: clouds for file, clouds in clouds_by_file.items()}):
        shapes |= find_unsupported_class_files(tree, shapes)
    dataset_index = _detect_layout_and_index(
        tree, variant, _SourceInventory(set(shapes.values()), tables, clouds_by_file, columns)
    )
    if not dataset_index.shape_refs:
        raise InputError(f"The lists in {path} name no shapes. Fill them in.")
    if table_errors and dataset_index.layout == class_directories.UNLABELLED_LAYOUT:
        raise InputError(f"{next(iter(table_errors.values()))} To import the shapes unlabelled, move it out of {path}.")
    ignored = (
        list(table_errors.values())[:3] if dataset_index.layout == class_directories.CLASS_DIRECTORY_LAYOUT else []
    )
    return replace(
        dataset_index,
        messages=[
            *dataset_index.messages,
            *(f"Ignored {message}" for message in ignored),
            *_format_renamed_member_warnings(path, shapes),
        ],
    )


def _find_shape_files(path: Path, tree: FileTree) -> FileTree:
    """A file passed directly is judged by its suffix alone, so that its reader reports any error."""
    is_single_file = path.is_file() and not is_archive(path.name)
    shapes = {
        name: file
        for name, file in tree.items()
        if is_shape_file(file)
        or (is_single_file and has_shape_suffix(name) and not (is_documentation(name) or is_point_data_file(file)))
    }
    if not shapes:
        raise NoShapesError(_format_no_shapes_error(path, tree), is_single_file and not is_label_file_name(path.name))
    return shapes


def _format_renamed_member_warnings(path: Path, shapes: FileTree) -> list[str]:
    renamed = open_archive(path.absolute()).renamed_members if path.is_file() and is_archive(path.name) else []
    names = format_truncated_list(name for name in renamed if name in shapes)
    return [f"{path.name} repeats some names; the later files are read as {names}."] if names else []


def detect_layout_up_axis(path: Path, variant: str | None = None) -> LayoutUpAxis | None:
    """Return the up axis of the source's layout; None if it has none or its variants disagree."""
    try:
        return index_source(path, variant).layout_up
    except VariantError as error:
        choices = [choice for choice in error.args[1] if choice != variant]
        axes = {
            detect_layout_up_axis(path, choice)
            for choice in choices
            if variant is None or choice.startswith(f"{variant}/")
        }
        return axes.pop() if len(axes) == 1 else None
    except InputError:
        return None


def _detect_layout_and_index(tree: FileTree, variant: str | None, inventory: _SourceInventory) -> DatasetIndex:
    if find_resampled_variants(tree):
        return index_resampled_modelnet(tree, variant)
    if is_shapenet_part(tree) or is_shapenet_core(tree):
        reject_variant(variant)
        return index_shapenet_part(tree) if is_shapenet_part(tree) else index_shapenet_core(tree)
    shapes, directories = inventory.select_shapes(tree), inventory.select_shape_directories(tree)
    if variant == CLASSES_VARIANT and len(directories) > 1:
        return _index_directories(tree, shapes, inventory)
    if tables := _select_applicable_tables(tree, directories, inventory):
        return index_tree_by_label_tables(tree, shapes, tables, variant, inventory.columns)
    if _is_batched_layout(shapes, clouds_by_file := inventory.select_batched_clouds(tree)):
        return index_batched_clouds(tree, clouds_by_file, variant)
    if _has_labelled_batches(
        top_level_clouds := {name: clouds for name, clouds in clouds_by_file.items() if "/" not in name}
    ):
        raise InputError(
            f"The source holds both labelled point-cloud arrays ({format_truncated_list(top_level_clouds)}) and "
            "other shape files. Pass one of them, or move them apart."
        )
    has_annotations = any(name.partition("/")[0] in ANNOTATION_DIRECTORIES for name in tree)
    if len(directories) == 1 and all("/" in name for name in shapes) and not has_annotations:
        return _index_subtree(tree, next(iter(directories.values())), variant, inventory)
    if not is_unlabelled_tree(shapes) and _is_dataset_collection(directories, inventory):
        hint = f"\nOr, if these directories are the classes of one data set, pass --variant {CLASSES_VARIANT}."
        first, _, remainder = (variant or "").partition("/")
        selected_directory = choose_variant(list(directories), first or None, hint)
        try:
            return _index_subtree(tree, directories[selected_directory], remainder or None, inventory)
        except VariantError as error:
            raise error.prefix_choices(selected_directory) from None
    reject_variant(variant)
    return _index_directories(tree, shapes, inventory)


def _index_subtree(tree: FileTree, subtree: FileTree, variant: str | None, inventory: _SourceInventory) -> DatasetIndex:
    dataset_index = _detect_layout_and_index(subtree, variant, inventory)
    ignored_counts = Counter(dataset_index.ignored_file_counts) + Counter(count_ignored_files(tree, subtree.values()))
    return replace(dataset_index, ignored_file_counts=dict(sorted(ignored_counts.items())))


def _index_directories(tree: FileTree, shapes: FileTree, inventory: _SourceInventory) -> DatasetIndex:
    if label_files := find_label_files(tree, shapes):
        return index_labelled_meshes(tree, shapes, label_files)
    if label_files := find_point_label_files(tree, shapes):
        return index_labelled_clouds(tree, shapes, label_files)
    return index_class_directories(tree, shapes, inventory.batched_clouds)


def _select_applicable_tables(
    tree: FileTree, directories: dict[str, FileTree], inventory: _SourceInventory
) -> FileTree:
    """Return the label tables that apply to `tree`. One inside a directory of shapes applies only to that directory."""
    excluded_prefixes = tuple(f"{name}/" for name in directories if not is_split_or_unlabelled_name(name))
    return {
        name: file for name, file in tree.items() if file in inventory.tables and not name.startswith(excluded_prefixes)
    }


def _has_labelled_batches(batched_clouds_by_file: dict[str, BatchedClouds]) -> bool:
    return any(clouds.labels and clouds.cloud_count > 1 for clouds in batched_clouds_by_file.values())


def _is_batched_layout(shapes: FileTree, batched_clouds_by_file: dict[str, BatchedClouds]) -> bool:
    """Return whether the shapes are batched arrays that are labelled or share a directory. Text files are ignored."""
    if not batched_clouds_by_file or any(get_suffix(name) not in {*ARRAY_SUFFIXES, *TEXT_SUFFIXES} for name in shapes):
        return False
    label_files = {clouds.labels.file for clouds in batched_clouds_by_file.values() if clouds.labels}
    other_names = [
        name for name, file in shapes.items() if name not in batched_clouds_by_file and file not in label_files
    ]
    variants = infer_file_variants([*batched_clouds_by_file, *other_names])
    if _has_labelled_batches(batched_clouds_by_file):
        return {variants[name] for name in other_names} <= {variants[name] for name in batched_clouds_by_file}
    return not other_names and len(set(variants.values())) == 1


def _is_dataset_collection(directories: dict[str, FileTree], inventory: _SourceInventory) -> bool:
    """Return whether sibling `directories` are separate data sets, rather than classes or splits."""
    if all(map(is_split_or_unlabelled_name, directories)):
        return False
    if any(_has_layout_files(tree, inventory) for tree in directories.values()):
        return True
    return has_nested_class_directories([list(inventory.select_shapes(tree)) for tree in directories.values()])


def _has_layout_files(tree: FileTree, inventory: _SourceInventory) -> bool:
    """Return whether `tree` contains, at any depth, files that mark the root of a data set."""
    return bool(
        find_resampled_variants(tree)
        or is_shapenet_part(tree)
        or is_shapenet_core(tree)
        or not inventory.tables.isdisjoint(tree.values())
        or _has_labelled_batches(inventory.select_batched_clouds(tree))
        or any(_has_layout_files(subtree, inventory) for subtree in group_by_top_directory(tree).values())
    )


def _format_no_shapes_error(path: Path, tree: FileTree) -> str:
    formats = " ".join(sorted(SHAPE_SUFFIXES))
    if path.is_file() and get_suffix(path.name) in UNSUPPORTED_TABLE_SUFFIXES:
        return f"{path}: v2g reads no labels from {get_suffix(path.name)} files. Save it as CSV or XLSX."
    if path.is_file() and not is_archive(path.name):
        return f"{path} is not a shape file, a table of labels, or a zip or tar archive. v2g reads {formats}."
    if (path / STORE_MARKER).exists():
        return f"{path} is a store of v2g's artifacts, not a data set. Pass one artifact, or your shapes."
    if not tree:
        return f"{path} is empty. Put shape files in it, in one directory for each class."
    counts = format_truncated_list(
        (f"{count:,} {suffix}" for suffix, count in count_ignored_files(tree, ()).items()), 8
    )
    if suffix := next((get_suffix(name) for name in tree if get_suffix(name) in UNREAD_FORMATS), None):
        return f"{path} holds no shapes that v2g reads, only {counts}. For a {suffix} file: {UNREAD_FORMATS[suffix]}."
    if archives := [name for name in tree if is_archive(name)]:
        return f"{path} holds no shapes, only {counts}. Archives inside it are not opened: pass {archives[0]} itself."
    return f"{path} holds no shapes, only {counts}. v2g reads {formats}."
