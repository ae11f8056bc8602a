"""Merging several sources into one data set, with one numbering of classes and parts.

The sources' names determine splits and classes, as they would if the sources were subdirectories of one directory.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from v2gcli import progress
from v2gcli.config.settings import ImportSettings
from v2gcli.datasets.demo import build_demo_index
from v2gcli.datasets.index import TABLE_LAYOUT, DatasetIndex, ShapeRef, remove_overlap
from v2gcli.datasets.label_inference import DirectoryParts, has_nested_class_directories, strip_split_directories
from v2gcli.datasets.label_table import INFERRED_COLUMNS, LabelColumns
from v2gcli.datasets.layout_detection import CLASSES_VARIANT, NoShapesError, index_source
from v2gcli.datasets.layouts import class_directories, labelled_clouds, labelled_meshes
from v2gcli.datasets.naming import (
    COORDINATE_FILE,
    get_suffix,
    is_unlabelled_name,
    make_label_key,
    parse_split_name,
    strip_archive_suffix,
    unify_label_spellings,
)
from v2gcli.datasets.sources import compute_source_names, get_label_columns
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.geometry.up_axis import LayoutUpAxis
from v2gcli.store.shapes import NO_LABEL

MAX_PARTS = 254  # a pixel's label is one byte, and the background takes one value
_PART_LAYOUTS = (labelled_meshes.LABELLED_MESH_LAYOUT, labelled_clouds.LABELLED_CLOUD_LAYOUT)
_DIRECTORY_LAYOUTS = (class_directories.CLASS_DIRECTORY_LAYOUT, *_PART_LAYOUTS)


def index_sources(
    paths: Sequence[Path], variant: str | None = None, columns: LabelColumns = INFERRED_COLUMNS
) -> list[DatasetIndex]:
    """Return an index for each path. Class spellings may differ between them: see `unify_class_and_part_names`."""
    if len(paths) < 2:
        return [index_source(path, variant, columns) for path in paths]
    dataset_indices = remove_overlap(
        _index_each_source(paths, None if variant == CLASSES_VARIANT else variant, columns)
    )
    directories = [tuple(filter(None, strip_archive_suffix(name).split("/"))) for name in compute_source_names(paths)]
    labelled_sources = {
        source_index: directories[source_index]
        for source_index, dataset_index in enumerate(dataset_indices)
        if dataset_index.shape_refs
    }
    unlabelled_sources = {
        source_index for source_index, path in labelled_sources.items() if any(map(is_unlabelled_name, path))
    }
    labelled_sources = {
        source_index: path for source_index, path in labelled_sources.items() if source_index not in unlabelled_sources
    }
    for source_index in labelled_sources:
        if [shape_ref.name for shape_ref in dataset_indices[source_index].shape_refs] == [COORDINATE_FILE]:
            labelled_sources[source_index] = labelled_sources[source_index][:-1]  # A sample directory is not a class.
    labels, splits = _infer_source_labels_and_splits(labelled_sources, dataset_indices, variant == CLASSES_VARIANT)
    if (
        len({splits[source_index] for source_index in labelled_sources}) == 1
    ):  # `train/*` alone still needs a test split.
        splits = {}
    for source_index in labelled_sources:
        dataset_indices[source_index] = _assign_label_and_split(
            dataset_indices[source_index], labels.get(source_index), splits.get(source_index)
        )
    if not labels and any(dataset_index.classes for dataset_index in dataset_indices):
        flat_sources = [
            str(paths[source_index]) for source_index in labelled_sources if not dataset_indices[source_index].classes
        ]
        if flat_sources:
            message = (
                f"{format_truncated_list(flat_sources)}: no class directories, so unlabelled. If each source is a "
                "class, pass --variant classes."
            )
            dataset_indices[-1] = replace(dataset_indices[-1], messages=[*dataset_indices[-1].messages, message])
    return dataset_indices


def _index_each_source(paths: Sequence[Path], variant: str | None, columns: LabelColumns) -> list[DatasetIndex]:
    """Files without shapes are skipped, since a shell glob also matches READMEs and images."""
    dataset_indices, errors = [], []
    for path in paths:
        try:
            dataset_indices.append(index_source(path, variant, columns))
        except NoShapesError as error:
            if not error.is_ignorable:
                raise
            errors.append(error)
            dataset_indices.append(DatasetIndex("", [], [], ignored_file_counts={get_suffix(path.name) or "(none)": 1}))
    if len(errors) == len(paths):
        raise errors[0]
    return dataset_indices


def _infer_source_labels_and_splits(
    source_directories: dict[int, DirectoryParts], dataset_indices: list[DatasetIndex], as_classes: bool
) -> tuple[dict[int, str], dict[int, str | None]]:
    """Return, by source index, the class of each source that is a class directory and the split of each source."""
    candidates = source_directories if as_classes else _find_class_sources(source_directories, dataset_indices)
    splits = {
        source_index: parse_split_name(path[-1]) if path else None for source_index, path in source_directories.items()
    }
    for source_index, path in source_directories.items():
        splits[source_index] = splits[source_index] or (parse_split_name(path[-2]) if len(path) > 1 else None)
    # A source that contains split directories is not a split itself.
    split_paths: dict[int, list[DirectoryParts]] = {
        source_index: sorted(
            {(shape_ref.split,) for shape_ref in dataset_indices[source_index].shape_refs if shape_ref.split}
        )
        or [()]
        for source_index in candidates
    }
    stripped_paths = strip_split_directories(
        {path + subpath for source_index, path in candidates.items() for subpath in split_paths[source_index]}
    )
    labels = {}
    for source_index, path in candidates.items():
        remainder, split = stripped_paths[path + split_paths[source_index][0]]
        remainder = (
            remainder[: len(path)]
            if split is None or split_paths[source_index] == [()] or remainder == path
            else remainder[: len(path) - 1]
        )
        if remainder:
            labels[source_index], splits[source_index] = remainder[-1], None if remainder == path else split
    if len(set(map(make_label_key, labels.values()))) < 2:
        return {}, splits
    return labels, splits


def _find_class_sources(
    source_directories: dict[int, DirectoryParts], dataset_indices: list[DatasetIndex]
) -> dict[int, DirectoryParts]:
    """Return the sources that are each one class. A flat directory beside a labelled data set is unlabelled."""
    nested_sources = [
        source_index for source_index in source_directories if not _is_flat_dataset(dataset_indices[source_index])
    ]
    if any(dataset_indices[source_index].layout not in _DIRECTORY_LAYOUTS for source_index in nested_sources):
        return {}
    if has_nested_class_directories(
        [[shape_ref.name for shape_ref in dataset_indices[source_index].shape_refs] for source_index in nested_sources]
    ):
        return {}
    are_under_splits = all(len(path) > 1 and parse_split_name(path[-2]) for path in source_directories.values())
    # A few class directories may have subdirectories of their own.
    return source_directories if are_under_splits or 4 * len(nested_sources) <= len(source_directories) else {}


def _is_flat_dataset(dataset_index: DatasetIndex) -> bool:
    has_default_class = dataset_index.classes == [labelled_meshes.DEFAULT_CLASS]
    return not dataset_index.classes or (has_default_class and dataset_index.layout in _PART_LAYOUTS)


def _assign_label_and_split(dataset_index: DatasetIndex, label: str | None, split: str | None) -> DatasetIndex:
    if label is not None and dataset_index.parts and len(dataset_index.classes) > 1:
        label = None  # Its parts are numbered by its own classes.
    shape_refs = [
        replace(shape_ref, label=label or shape_ref.label, split=shape_ref.split or split)
        if not any(map(is_unlabelled_name, shape_ref.name.split("/")[:-1]))
        else shape_ref
        for shape_ref in dataset_index.shape_refs
    ]
    if label is None:
        return replace(dataset_index, shape_refs=shape_refs)
    layout = (
        class_directories.CLASS_DIRECTORY_LAYOUT
        if dataset_index.layout == class_directories.UNLABELLED_LAYOUT
        else dataset_index.layout
    )
    parts = [(label, part) for _, part in dataset_index.parts]
    return replace(dataset_index, layout=layout, shape_refs=shape_refs, classes=[label], parts=parts)


def unify_class_and_part_names(dataset_indices: list[DatasetIndex]) -> list[DatasetIndex]:
    """Rewrite each class and part name to its most frequent spelling across `dataset_indices`."""
    if len(dataset_indices) < 2:
        return dataset_indices
    raw_names = [
        name
        for dataset_index in dataset_indices
        for name in (*dataset_index.classes, *(shape_ref.label for shape_ref in dataset_index.shape_refs))
    ]
    unified, _, messages = unify_label_spellings(raw_names)
    classes = {name: spelling for name, spelling in zip(raw_names, unified, strict=True) if name and spelling}
    parts: dict[tuple[str, str], str] = {}
    for (class_name, part), _ in Counter(
        part for dataset_index in dataset_indices for part in dataset_index.parts
    ).most_common():
        parts.setdefault((classes[class_name], make_label_key(part)), part)
    return [
        replace(
            dataset_index,
            shape_refs=[
                replace(shape_ref, label=shape_ref.label and classes[shape_ref.label])
                for shape_ref in dataset_index.shape_refs
            ],
            classes=[classes[name] for name in dataset_index.classes],
            parts=[
                (classes[class_name], parts[classes[class_name], make_label_key(part)])
                for class_name, part in dataset_index.parts
            ],
            messages=dataset_index.messages + (messages if dataset_index is dataset_indices[-1] else []),
        )
        for dataset_index in dataset_indices
    ]


@dataclass(frozen=True)
class MergedShapeRef:
    """A shape in a merged index.

    Attributes:
        name: unique across sources.
        label: an index into the merged classes, or NO_LABEL.
        part_label_map: uint8, maps the source's part indices to the merged ones.
    """

    name: str
    entry: ShapeRef
    label: int
    part_label_map: np.ndarray | None
    layout_up: LayoutUpAxis | None


@dataclass(frozen=True)
class MergedDatasetIndex:
    items: list[MergedShapeRef]
    layouts: list[str]
    classes: list[str]
    parts: list[tuple[str, str]]
    points: int
    views: int
    ignored_suffix_counts: dict[str, int]


def build_dataset_indices(sources: list[Path | str], settings: ImportSettings) -> list[DatasetIndex]:
    """Return an index for each source, a path or the name of the demo set, with unified class spellings."""
    paths = [source for source in sources if isinstance(source, Path)]
    path_indices = iter(index_sources(paths, settings.variant, get_label_columns(settings)))
    return unify_class_and_part_names(
        [next(path_indices) if isinstance(source, Path) else build_demo_index() for source in sources]
    )


def merge_dataset_indices(
    sources: list[Path | str], settings: ImportSettings, dataset_indices: list[DatasetIndex] | None = None
) -> MergedDatasetIndex:
    """Merge the sources' indices and log their messages. Pass `dataset_indices` if they are already built."""
    all_indices = dataset_indices or build_dataset_indices(sources, settings)
    dataset_indices = [dataset_index for dataset_index in all_indices if dataset_index.shape_refs]
    classes = list(dict.fromkeys(name for dataset_index in dataset_indices for name in dataset_index.classes))
    labels = {name: index for index, name in enumerate(classes)}
    parts = list(dict.fromkeys(part for dataset_index in dataset_indices for part in dataset_index.parts))
    parts.sort(key=lambda part: labels[part[0]])
    if not all(dataset_index.parts for dataset_index in dataset_indices) and parts:
        progress.log_info("only some of the sources have part labels, so none are kept")
        parts = []
    if len(parts) > MAX_PARTS:
        raise InputError(f"there are {len(parts):,} different parts, and the limit is {MAX_PARTS}")
    items = []
    for prefix, dataset_index in zip(compute_name_prefixes(sources), all_indices, strict=True):
        for message in dataset_index.messages:
            progress.log_info(message)
        part_label_map = np.array([parts.index(part) for part in dataset_index.parts], np.uint8) if parts else None
        for shape_ref in dataset_index.shape_refs:
            label = NO_LABEL if shape_ref.label is None else labels[shape_ref.label]
            layout_up = LayoutUpAxis(TABLE_LAYOUT, shape_ref.up) if shape_ref.up else dataset_index.layout_up
            items.append(MergedShapeRef(prefix + shape_ref.name, shape_ref, label, part_label_map, layout_up))
    return MergedDatasetIndex(
        items,
        [dataset_index.layout for dataset_index in dataset_indices],
        classes,
        parts,
        settings.points or dataset_indices[0].points,
        dataset_indices[0].views,
        dict(sum((Counter(dataset_index.ignored_file_counts) for dataset_index in all_indices), Counter[str]())),
    )


def compute_name_prefixes(sources: list[Path | str]) -> list[str]:
    """Return the prefix that makes each source's shape names unique."""
    if len(sources) == 1:
        return [""]
    path_names = iter(compute_source_names([source for source in sources if isinstance(source, Path)]))
    names = [next(path_names) if isinstance(source, Path) else source for source in sources]
    return [f"{name}/" if name else "" for name in names]
