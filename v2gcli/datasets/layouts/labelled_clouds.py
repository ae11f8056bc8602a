"""Shapes whose part labels are in a side file, with one integer per point or face.

A Pointcept sample is a directory with `coord.npy` and `segment.npy`. A `.seg` file is text, beside its shape file or,
as in ShapeNetPart, in a `points_label` directory beside the shape's `points` directory.
"""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from v2gcli.datasets.files import FileTree, SourceFile, count_ignored_files
from v2gcli.datasets.index import (
    MAX_PART_LABEL,
    PART_POINT_COUNT,
    PART_VIEW_COUNT,
    ContentKey,
    DatasetIndex,
    Sample,
    ShapeRef,
    number_parts,
)
from v2gcli.datasets.label_inference import infer_labels_and_splits
from v2gcli.datasets.layouts.labelled_meshes import DEFAULT_CLASS
from v2gcli.datasets.layouts.shapenet import read_split_lists
from v2gcli.datasets.naming import (
    get_base_name,
    get_parent_directories,
    get_sibling_path,
    is_coordinate_file,
    is_unlabelled_name,
    strip_suffix,
)
from v2gcli.datasets.shape_files import list_file_dependencies, parse_npy_array, read_shape_file
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.io.text_tables import parse_numeric_table
from v2gcli.structures.shape import UNLABELLED

LABELLED_CLOUD_LAYOUT = "labelled clouds"
# Directories that belong to this layout although they contain no shapes.
ANNOTATION_DIRECTORIES = frozenset({"points_label", "train_test_split"})
_POINTS_DIRECTORY_PATTERN = re.compile(r"(?<![^/])points/(?=[^/]+$)")
_S3DIS_AREA_PATTERN = re.compile(r"(?<![^/])Area_\d/")


def _list_label_file_candidates(name: str) -> list[str]:
    if is_coordinate_file(name):
        return [get_sibling_path(name, label_name) for label_name in ("segment.npy", "segment20.npy")]
    label_name = f"{strip_suffix(name)}.seg"
    return [_POINTS_DIRECTORY_PATTERN.sub("points_label/", label_name), label_name]


def find_point_label_files(tree: FileTree, shapes: FileTree) -> FileTree:
    """Map the name of each shape that has a label side file to that file."""
    label_files = {name: file for name, file in tree.items() if name.endswith((".seg", ".npy")) and name not in shapes}
    return {
        name: label_files[candidate]
        for name in (shapes if label_files else ())
        for candidate in reversed(_list_label_file_candidates(name))
        if candidate in label_files
    }


def index_labelled_clouds(tree: FileTree, shapes: FileTree, label_files: FileTree) -> DatasetIndex:
    """Index part-labelled shapes. Those of a split with no label files, such as a withheld test set, are ignored."""
    paths = (_S3DIS_AREA_PATTERN.sub("", _POINTS_DIRECTORY_PATTERN.sub("", file.name)) for file in shapes.values())
    assignment = infer_labels_and_splits(paths, allow_single_class=True)
    labels = {name: label or DEFAULT_CLASS for name, label in zip(shapes, assignment.labels, strict=True)}
    split_lists, listed_shapes = read_split_lists(tree)
    listed_splits = {shape: split for split, listed in listed_shapes.items() for shape in listed}
    splits = {
        name: listed_splits.get((name.split("/")[0], strip_suffix(get_base_name(name))), split)
        for name, split in zip(shapes, assignment.splits, strict=True)
    }
    labelled_splits = {splits[name] for name in label_files}
    ignored_names = {
        name
        for name in shapes.keys() - label_files.keys()
        if splits[name] not in labelled_splits or any(map(is_unlabelled_name, get_parent_directories(name)))
    }
    names = [name for name in shapes if name not in ignored_names]

    numbers_by_class: dict[str, set[int]] = defaultdict(set)
    for name, label_file in label_files.items():
        with suppress(InputError):  # Reported when the shape is read.
            numbers_by_class[labels[name]].update(np.unique(_read_part_numbers(label_file)).tolist())
    used_labels = {labels[name] for name in names}
    classes = [label for label in dict.fromkeys([*assignment.classes, DEFAULT_CLASS]) if label in used_labels]
    parts, numberings = number_parts({label: numbers_by_class[label] or {0} for label in classes})

    shape_refs, used_files = [], list(split_lists.values())
    for name in names:
        file, numbering = shapes[name], numberings[labels[name]]
        label_file = label_files.get(name) or replace(file, name=_list_label_file_candidates(file.name)[0])
        content = ContentKey((*list_file_dependencies(file), label_file), f"point labels {numbering}")
        read = partial(_read_labelled_sample, file, label_file, *numbering)
        shape_refs.append(ShapeRef(file.name, labels[name], splits[name], read, content))
        used_files += content.files
    ignored_list = format_truncated_list(sorted(ignored_names))
    return DatasetIndex(
        LABELLED_CLOUD_LAYOUT,
        shape_refs,
        classes,
        parts,
        points=PART_POINT_COUNT,
        views=PART_VIEW_COUNT,
        ignored_file_counts=count_ignored_files(tree, used_files),
        messages=assignment.messages
        + [f"Ignored the shapes with no part labels: {ignored_list}."] * bool(ignored_names),
    )


def _read_part_numbers(file: SourceFile) -> np.ndarray:
    """Return the (P,) int64 labels in a `.seg` or NPY file."""
    data = file.read_bytes()
    values = parse_numeric_table(data, file.name) if file.name.endswith(".seg") else parse_npy_array(data, file.name)
    if values.size != max(values.shape, default=0):
        raise InputError(f"{file.name}: it has the shape {values.shape}. Save one part label per point or face.")
    values = values.reshape(-1)
    is_valid = (values >= UNLABELLED) & (values <= MAX_PART_LABEL) & (values == np.floor(values))
    for index in np.flatnonzero(~is_valid)[:1]:
        raise InputError(
            f"{file.name}: label {index + 1:,} is {values[index]:g}, not an integer from {UNLABELLED} (unlabelled) "
            f"to {MAX_PART_LABEL:,}. Fix the label."
        )
    return values.astype(np.int64)


def _read_labelled_sample(file: SourceFile, label_file: SourceFile, part_offset: int, numbers: list[int]) -> Sample:
    """`numbers` are the class's part numbers in ascending order, and `part_offset` is the index of the lowest."""
    sample, values = read_shape_file(file), _read_part_numbers(label_file)
    shape = sample.shape
    if shape.is_mesh:
        element, indices = "faces", np.arange(len(shape.faces)) if shape.polygons is None else shape.polygons
        element_count = int(indices.max()) + 1
    else:
        valid_mask = np.ones(len(shape.vertices), bool) if shape.measured is None else shape.measured
        element, indices, element_count = "points", np.flatnonzero(valid_mask), len(valid_mask)
    if len(values) != element_count:
        raise InputError(
            f"{label_file.name}: {len(values):,} part labels for the {element_count:,} {element} of {file.name}. "
            "Give each one label."
        )
    values = values[indices]
    shape = replace(shape, face_labels=values) if shape.is_mesh else replace(shape, point_labels=values)
    return Sample(shape, sample.digest, part_offset + np.searchsorted(numbers, values))
