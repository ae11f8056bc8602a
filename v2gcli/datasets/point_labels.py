"""Part labels from a field of the shape files themselves, such as PLY's `label` or LAS's `classification`."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from v2gcli.config.settings import POINT_LABELS_AUTO, POINT_LABELS_NONE
from v2gcli.datasets.files import SourceFile
from v2gcli.datasets.index import (
    MAX_PART_LABEL,
    PART_POINT_COUNT,
    PART_VIEW_COUNT,
    TABLE_LAYOUTS,
    ContentKey,
    DatasetIndex,
    Sample,
    ShapeRef,
    number_parts,
)
from v2gcli.datasets.layouts.labelled_clouds import LABELLED_CLOUD_LAYOUT
from v2gcli.datasets.layouts.labelled_meshes import DEFAULT_CLASS
from v2gcli.datasets.naming import get_base_name, get_suffix, is_unlabelled_name, is_unlabelled_source
from v2gcli.datasets.shape_files import read_shape_file
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.geometry.crops import CloudStream
from v2gcli.io.file_types import LAS_SUFFIXES, POINT_TABLE_SUFFIXES, get_format_suffix
from v2gcli.io.las import LasFile
from v2gcli.structures.shape import UNLABELLED, PointCloud, Shape

_FIELD_SUFFIXES = LAS_SUFFIXES | POINT_TABLE_SUFFIXES | {".ply", ".pcd", ".npy", ".npz", ".h5", ".hdf5"}
_PROBE_COUNT = 8


@contextmanager
def extract_file(file: SourceFile) -> Iterator[Path]:
    """Yield the path of `file`, or of a temporary copy if it is in an archive."""
    if not file.archived:
        yield file.root / file.name
        return
    with tempfile.TemporaryDirectory(prefix="v2g-") as directory:
        path = Path(directory, f"member{get_suffix(file.name)}")
        with file.open_stream() as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield path


@contextmanager
def open_las_file(file: SourceFile, label_field: str | None = None) -> Iterator[LasFile]:
    """Open `file` for reading in chunks. An error names `file`, not its temporary copy."""
    file.get_size()
    with extract_file(file) as path, ExitStack() as stack:
        try:
            yield stack.enter_context(LasFile(path, label_field))
        except InputError as error:
            raise InputError(str(error).replace(str(path), file.name)) from error


@dataclass(frozen=True)
class _LabelReader:
    """Reads one file's labels. Negative labels, and class 0 of LAS ("never classified"), become UNLABELLED."""

    file: SourceFile
    field: str | None

    @property
    def is_las(self) -> bool:
        return get_suffix(self.file.name) in LAS_SUFFIXES

    def scan_numbers(self) -> tuple[set[int], int]:
        """Return the file's distinct labels, and the lowest value that is a part's number."""
        if not self.is_las:
            labels = _get_labels(read_shape_file(self.file, self.field).shape)
            return set(np.unique(self._clean_labels(labels, 0)).tolist()), 0
        with open_las_file(self.file, self.field) as las_file:
            min_number = int(las_file.label_name == "classification")
            chunk_labels = (
                self._clean_labels(_get_chunk_labels(chunk), min_number) for chunk in las_file.iter_chunks()
            )
            return {number for labels in chunk_labels for number in np.unique(labels).tolist()}, min_number

    def _clean_labels(self, labels: np.ndarray, min_number: int) -> np.ndarray:
        if labels.max(initial=0) > MAX_PART_LABEL:
            raise InputError(
                f"{self.file.name}: it has the label {labels.max():,}, and the limit is {MAX_PART_LABEL:,}. "
                f"Use {UNLABELLED} for unlabelled points, or name another field with --point-labels."
            )
        return np.where(labels < min_number, UNLABELLED, labels)

    def read_sample(self, min_number: int, part_offset: int, numbers: list[int]) -> Sample:
        """`numbers` are the class's part numbers in ascending order, and `part_offset` is the index of the lowest."""
        sample = read_shape_file(self.file, self.field)
        labels = self._clean_labels(_get_labels(sample.shape), min_number)
        return replace(sample, parts=part_offset + np.searchsorted(numbers, labels))

    @contextmanager
    def open_stream(self, min_number: int, part_offset: int, numbers: list[int]) -> Iterator[CloudStream]:
        """As `read_sample`, for a LAS file of any size."""
        with open_las_file(self.file, self.field) as las_file:

            def iter_chunks() -> Iterator[PointCloud]:
                for chunk in las_file.iter_chunks():
                    labels = self._clean_labels(_get_chunk_labels(chunk), min_number)
                    yield PointCloud(chunk.points, labels=part_offset + np.searchsorted(numbers, labels))

            yield CloudStream(iter_chunks, las_file.point_count, "z", las_file.unit_scale)


def _get_chunk_labels(chunk: PointCloud) -> np.ndarray:
    return np.full(len(chunk.points), UNLABELLED) if chunk.labels is None else chunk.labels


def _get_labels(shape: Shape) -> np.ndarray:
    """Return a label for each face of a mesh, or each point of a cloud. A face has its vertices' majority label."""
    if shape.face_labels is not None:
        return shape.face_labels
    labels = _get_chunk_labels(PointCloud(shape.vertices, labels=shape.point_labels))
    if not shape.is_mesh:
        return labels
    first, second, third = labels[shape.faces].T
    return np.where(second == third, second, first)


def select_probes[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return a few evenly spaced `items`, from which a property of all is estimated."""
    return items[:: max(1, len(items) // _PROBE_COUNT)]


def attach_field_labels(
    dataset_indices: list[DatasetIndex], point_labels: str | None, *, is_required: bool
) -> list[DatasetIndex]:
    """Give part labels from their files' own field to the indices that have none.

    Args:
        point_labels: the value of --point-labels. If it is None, the labels are used only where the data set has no
            classes, and a file has several parts. A classification data set therefore stays unchanged.
        is_required: raise InputError if `point_labels` names a field in which no file has labels.
    """
    if point_labels == POINT_LABELS_NONE or (point_labels is None and any(index.classes for index in dataset_indices)):
        return dataset_indices
    field = None if point_labels == POINT_LABELS_AUTO else point_labels
    is_candidate = [
        not index.parts and bool(index.shape_refs) and all(shape_ref.file for shape_ref in index.shape_refs)
        for index in dataset_indices
    ]
    shape_refs = [
        shape_ref
        for index, is_selected in zip(dataset_indices, is_candidate, strict=True)
        for shape_ref in index.shape_refs
        if is_selected and _can_have_labels(shape_ref)
    ]
    if point_labels is None and not any(map(_has_several_parts, select_probes(shape_refs))):
        return dataset_indices
    scans, errors = {}, []
    for file in (shape_ref.file for shape_ref in shape_refs if shape_ref.file):
        try:
            scans[file] = _LabelReader(file, field).scan_numbers()
        except InputError as error:  # Reported when the shape is read.
            errors.append(error)
    if not any(numbers - {UNLABELLED} for numbers, _ in scans.values()):
        if field is None or not is_required:
            return dataset_indices
        raise errors[0] if errors else InputError(f"--point-labels {field}: no shape file has labels in such a field")
    return [
        _label_index(index, field, scans) if is_selected else index
        for index, is_selected in zip(dataset_indices, is_candidate, strict=True)
    ]


def _can_have_labels(shape_ref: ShapeRef) -> bool:
    file = shape_ref.file
    if file is None or get_format_suffix(get_base_name(file.name)) not in _FIELD_SUFFIXES:
        return False
    return not (is_unlabelled_source(file.root.name) or any(map(is_unlabelled_name, file.name.split("/")[:-1])))


def _has_several_parts(shape_ref: ShapeRef) -> bool:
    with suppress(InputError):
        return (
            shape_ref.file is not None and len(_LabelReader(shape_ref.file, None).scan_numbers()[0] - {UNLABELLED}) > 1
        )
    return False


def _label_index(index: DatasetIndex, field: str | None, scans: dict[SourceFile, tuple[set[int], int]]) -> DatasetIndex:
    """`scans` has the result of `scan_numbers` for each readable file. A shape with no part labels loses its class."""
    labels: list[str | None] = []
    numbers_by_class: dict[str, set[int]] = defaultdict(set)
    for shape_ref in index.shape_refs:
        assert shape_ref.file is not None
        numbers = scans[shape_ref.file][0] if shape_ref.file in scans else set()
        label = shape_ref.label if index.classes else DEFAULT_CLASS
        labels.append(label if numbers - {UNLABELLED} else None)
        if label is not None and labels[-1] is not None:
            numbers_by_class[label] |= numbers
    classes = [name for name in index.classes or [DEFAULT_CLASS] if name in numbers_by_class]
    # An index needs a part even if all its shapes are unlabelled, or the other sources' parts would be dropped.
    classes = classes or (index.classes or [DEFAULT_CLASS])[:1]
    parts, numberings = number_parts({name: numbers_by_class[name] or {UNLABELLED} for name in classes})
    shape_refs, unlabelled_names = [], []
    for shape_ref, label in zip(index.shape_refs, labels, strict=True):
        assert shape_ref.file is not None
        assert shape_ref.content is not None
        reader = _LabelReader(shape_ref.file, field if _can_have_labels(shape_ref) else None)
        # With no numbers, every point of an unlabelled shape gets part 0, which nothing reads.
        numbering = (scans[shape_ref.file][1], *numberings[label]) if label else (0, 0, list[int]())
        if label is None and shape_ref.file in scans:
            unlabelled_names.append(shape_ref.name)
        shape_refs.append(
            replace(
                shape_ref,
                label=label,
                read=partial(reader.read_sample, *numbering),
                open_stream=partial(reader.open_stream, *numbering) if reader.is_las else None,
                content=ContentKey(shape_ref.content.files, f"field {reader.field} {numbering}"),
            )
        )
    message = f"Read the shapes with no part labels as unlabelled: {format_truncated_list(unlabelled_names)}."
    return replace(
        index,
        layout=index.layout if index.layout in TABLE_LAYOUTS else LABELLED_CLOUD_LAYOUT,
        shape_refs=shape_refs,
        classes=classes,
        parts=parts,
        points=PART_POINT_COUNT,
        views=PART_VIEW_COUNT,
        label_field=field or POINT_LABELS_AUTO,
        messages=index.messages + [message] * bool(unlabelled_names),
    )
