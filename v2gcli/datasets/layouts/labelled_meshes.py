"""Meshes beside `<name>_labels.txt`: a part's name on one line, and its faces, counted from 1, on the next."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from v2gcli.datasets.files import FileTree, SourceFile, count_ignored_files
from v2gcli.datasets.index import PART_POINT_COUNT, PART_VIEW_COUNT, ContentKey, DatasetIndex, Sample, ShapeRef
from v2gcli.datasets.label_inference import infer_labels_and_splits
from v2gcli.datasets.naming import (
    get_base_name,
    get_parent_directories,
    get_suffix,
    is_unlabelled_name,
    make_label_key,
    strip_suffix,
    unify_label_spellings,
)
from v2gcli.datasets.shape_files import list_file_dependencies, read_shape_file
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.io.file_types import MESH_SUFFIXES
from v2gcli.io.text import decode_text, fold_case

LABELLED_MESH_LAYOUT = "labelled meshes"
FACE_LABEL_SUFFIX = "_labels.txt"
DEFAULT_CLASS = "object"
_FACE_LABEL_HINT = "Write a part's name on one line and its faces, counted from 1, on the next."
_FACE_LIST_PATTERN = re.compile(r"[-+.0-9\s]+")


def find_label_files(tree: FileTree, shapes: FileTree) -> FileTree:
    """Map the name of each mesh that has a face label file to that file."""
    labels = {fold_case(name): file for name, file in tree.items() if name.lower().endswith(FACE_LABEL_SUFFIX)}
    expected_names = {
        name: fold_case(strip_suffix(name) + FACE_LABEL_SUFFIX) for name in shapes if get_suffix(name) in MESH_SUFFIXES
    }
    return {name: labels[label] for name, label in expected_names.items() if label in labels}


def index_labelled_meshes(tree: FileTree, shapes: FileTree, label_files: FileTree) -> DatasetIndex:
    """Index part-labelled meshes. Parts are ordered by class, then by name."""
    meshes = {name: file for name, file in shapes.items() if get_suffix(name) in MESH_SUFFIXES}
    unlabelled_names = [
        name
        for name in meshes
        if name not in label_files and any(map(is_unlabelled_name, get_parent_directories(name)))
    ]
    meshes = {name: meshes[name] for name in sorted(meshes.keys() - unlabelled_names)}
    assignment = infer_labels_and_splits((file.name for file in meshes.values()), allow_single_class=True)
    labels = [label or DEFAULT_CLASS for label in assignment.labels]
    classes = list(dict.fromkeys(assignment.classes + [DEFAULT_CLASS] * (None in assignment.labels)))
    part_names: dict[str, list[str]] = defaultdict(list)
    for name, label in zip(meshes, labels, strict=True):
        if name in label_files:
            with suppress(InputError):  # Reported when the shape is read.
                part_names[label] += _parse_face_labels(label_files[name])
    parts = [(label, part) for label in classes for part in unify_label_spellings(part_names[label])[1]]
    part_indices = {
        label: {make_label_key(part): index for index, (class_name, part) in enumerate(parts) if class_name == label}
        for label in classes
    }
    shape_refs = []
    for (name, mesh), label, split in zip(meshes.items(), labels, assignment.splits, strict=True):
        label_file = label_files.get(name) or mesh.resolve_sibling(
            strip_suffix(get_base_name(name)) + FACE_LABEL_SUFFIX
        )
        content = ContentKey((*list_file_dependencies(mesh), label_file), f"face labels {part_indices[label]}")
        shape_refs.append(
            ShapeRef(
                mesh.name, label, split, partial(_read_labelled_mesh, mesh, label_file, part_indices[label]), content
            )
        )
    ignored_counts = count_ignored_files(tree, [*meshes.values(), *label_files.values()])
    messages = (
        [f"Ignored the meshes with no part labels: {format_truncated_list(unlabelled_names)}."]
        if unlabelled_names
        else []
    )
    return DatasetIndex(
        LABELLED_MESH_LAYOUT,
        shape_refs,
        classes,
        parts,
        "y",
        PART_POINT_COUNT,
        PART_VIEW_COUNT,
        ignored_counts,
        assignment.messages + messages,
    )


def _parse_face_labels(file: SourceFile) -> dict[str, np.ndarray]:
    """Return the 1-based face numbers of each non-empty part."""
    faces: dict[str, list[np.ndarray]] = defaultdict(list)
    part = None
    for line_number, raw_line in enumerate(decode_text(file.read_bytes(), file.name).splitlines(), 1):
        line = re.sub(r"""[,;|"']""", " ", raw_line.partition("#")[0])
        words = line.split()
        if not words:
            continue
        if not _FACE_LIST_PATTERN.fullmatch(line) and not (len(words) > 2 and sum(map(str.isdigit, words)) > 1):
            part = " ".join(words)
            continue
        try:
            values = np.array(words, np.float64)
        except ValueError:
            values = np.array([np.nan])
        if part is None or not (np.isfinite(values) & (values == np.floor(values))).all():
            cause = "numbers come before any part's name" if part is None else "not a list of integers"
            raise InputError(f"{file.name}, line {line_number:,}: {cause}. {_FACE_LABEL_HINT}")
        faces[part].append(values)
    return {part: np.concatenate(face_arrays) for part, face_arrays in faces.items()}


def _read_labelled_mesh(mesh: SourceFile, label_file: SourceFile, part_indices: dict[str, int]) -> Sample:
    sample = read_shape_file(mesh)
    shape, name = sample.shape, label_file.name
    if not shape.is_mesh:
        raise InputError(f"{mesh.name}: it has no faces for {name} to label. Replace it with the mesh.")
    polygons = np.arange(len(shape.faces)) if shape.polygons is None else shape.polygons
    labels = np.full(int(polygons.max()) + 1, -1, np.int64)
    for part, face_numbers in _parse_face_labels(label_file).items():
        if len(out_of_range := face_numbers[(face_numbers < 1) | (face_numbers > len(labels))]):
            raise InputError(
                f"{name}: face {out_of_range[0]:.0f} is out of range, as the mesh has faces 1 to {len(labels):,}. "
                f"{_FACE_LABEL_HINT}"
            )
        faces, part_index = face_numbers.astype(np.int64) - 1, part_indices[make_label_key(part)]
        if len(conflicting_faces := faces[(labels[faces] >= 0) & (labels[faces] != part_index)]):
            raise InputError(
                f"{name}: face {conflicting_faces[0] + 1} is in {part} and in another part. Put each face in one."
            )
        labels[faces] = part_index
    if len(unlabelled_faces := np.unique(polygons[labels[polygons] < 0])):
        raise InputError(
            f"{name}: too short; {len(unlabelled_faces):,} of {len(labels):,} faces have no part, "
            f"such as face {unlabelled_faces[0] + 1}. Put each face in one."
        )
    return replace(sample, parts=labels[polygons])
