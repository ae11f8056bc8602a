"""The data set index that every layout produces: lazy shape references, classes and parts.

Arrays and networks identify a part by its index in a list of (class, part name). A part that the source identifies
only by a number is named "#NUMBER", and that number is its label in every output. No other name has this form,
since "#" starts a comment in a label file. Points with no label are stored as UNLABELLED_PART.
"""

import os
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from v2gcli.datasets.files import SourceFile
from v2gcli.errors import InputError
from v2gcli.geometry.up_axis import LayoutUpAxis
from v2gcli.structures.shape import UNLABELLED_PART, Shape

if TYPE_CHECKING:
    from v2gcli.geometry.crops import CloudStream

TABLE_LAYOUT, RELABELLED_LAYOUT = TABLE_LAYOUTS = ("label table", "relabelled shapes")
MAX_PART_LABEL = 32_767
PART_POINT_COUNT = 2048
PART_VIEW_COUNT = 16

Parts = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Sample:
    """A parsed shape.

    Attributes:
        digest: hexadecimal SHA-256 of the file's bytes, or of the coordinates of a cloud in a batched array.
        parts: (F,) for a mesh or (P,) for a cloud, indices into `DatasetIndex.parts`.
    """

    shape: Shape
    digest: str
    parts: np.ndarray | None = None


@dataclass(frozen=True)
class ContentKey:
    """Everything that determines the result of `ShapeRef.read`, so that an unchanged shape is not parsed again.

    Attributes:
        files: the files that it reads, the shape file first. Any of them may be missing.
        detail: other inputs, such as the part numbering; never the shape's name or split.
    """

    files: tuple[SourceFile, ...]
    detail: str = ""


@dataclass(frozen=True)
class ShapeRef:
    """A lazy reference to a shape.

    Attributes:
        name: unique in its index; a relative path where there is one.
        label: one of `DatasetIndex.classes`, or None for an unlabelled shape.
        split: "train", "val" or "test"; None if the source specifies none.
        read: parses the shape, or raises an InputError that names the file. Thread-safe and cheap to pickle.
        content: None if the content is known only by reading it, as in a batched array.
        batch_location: the file and sample index of a cloud in a batched array.
        container: the source that a label table's `inside` column names, and the shape's name in it.
        up: the up axis from a label table.
        library: the source that a label table's `library_path` column names.
        is_excluded: its split in a label table is `excluded`.
        metadata: the other cells of its row in a label table, by column name.
        open_stream: opens a part-labelled cloud for reading in chunks, if its format allows that.
    """

    name: str
    label: str | None
    split: str | None
    read: Callable[[], Sample]
    content: ContentKey | None = None
    batch_location: tuple[SourceFile, int] | None = None
    container: tuple[Path | str, str] | None = None
    up: str | None = None
    library: Path | None = None
    is_excluded: bool = False
    metadata: dict[str, str] = field(default_factory=dict, compare=False)
    open_stream: Callable[[], AbstractContextManager["CloudStream"]] | None = None

    @property
    def file(self) -> SourceFile | None:
        """The file that contains only this shape, if there is one."""
        return self.content.files[0] if self.content and self.content.files else None


@dataclass(frozen=True)
class DatasetIndex:
    """A data set's contents, in a stable order.

    Attributes:
        layout: the detected layout's name, which is stored in artifacts.
        classes: class names, in label order.
        parts: the (class, part name) of each part label, grouped by class; empty without part labels.
        up: the layout's up axis, if known.
        points: the layout's default point count per shape.
        views: the layout's default view count per shape.
        ignored_file_counts: the number of ignored files, by suffix.
        messages: log messages for the user.
        excluded: the shapes that a label table excludes, which are not in `shape_refs`.
        label_field: the value of --point-labels, if the part labels are from a field of the shape files.
    """

    layout: str
    shape_refs: list[ShapeRef]
    classes: list[str]
    parts: list[tuple[str, str]] = field(default_factory=list)
    up: str | None = None
    points: int = 1024
    views: int = 12
    ignored_file_counts: dict[str, int] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)
    excluded: list[ShapeRef] = field(default_factory=list)
    label_field: str | None = None

    @property
    def layout_up(self) -> LayoutUpAxis | None:
        return LayoutUpAxis(self.layout, self.up) if self.up else None


def make_identity_function() -> Callable[[ShapeRef], Hashable | None]:
    """Return a function that maps a shape to its canonical (directory, file name, sample index), or None.

    Directory symlinks are resolved. A file symlink is a distinct shape, since its location can determine its class.
    """
    resolve_directory = cache(os.path.realpath)

    def get_identity(shape_ref: ShapeRef) -> Hashable | None:
        file, sample_index = shape_ref.batch_location or (shape_ref.file, None)
        if file is None:
            return None
        directory, name = os.path.split(file.root / file.name)
        return resolve_directory(directory), name, sample_index

    return get_identity


def append_unlisted(shape_refs: list[ShapeRef], candidates: Sequence[ShapeRef]) -> list[ShapeRef]:
    """Return `shape_refs`, followed by the `candidates` that are not among them, without label and split."""
    if not candidates:
        return shape_refs
    get_identity = make_identity_function()
    listed = set(map(get_identity, shape_refs))
    unlisted = {identity: shape_ref for shape_ref in candidates if (identity := get_identity(shape_ref)) not in listed}
    return [*shape_refs, *(replace(shape_ref, label=None, split=None) for shape_ref in unlisted.values())]


def remove_overlap(dataset_indices: list[DatasetIndex]) -> list[DatasetIndex]:
    """Keep each shape in one index, preferring one that labels it, then a table, then the first. Drop excluded shapes.

    Raises:
        InputError: two tables give one shape different labels.
    """
    get_identity = make_identity_function()
    identities = [list(map(get_identity, dataset_index.shape_refs)) for dataset_index in dataset_indices]
    excluded = {get_identity(shape_ref) for dataset_index in dataset_indices for shape_ref in dataset_index.excluded}
    owners: dict[Hashable, tuple[tuple[bool, bool], int, ShapeRef]] = {}
    table_axes: dict[Hashable, str] = {}
    metadata: dict[Hashable, dict[str, str]] = {}
    for source_index, dataset_index in enumerate(dataset_indices):
        is_table = dataset_index.layout in TABLE_LAYOUTS
        for identity, shape_ref in zip(identities[source_index], dataset_index.shape_refs, strict=True):
            if identity is None:
                continue
            rank = (shape_ref.label is not None, is_table)
            owner_rank, _, owner_ref = owners.setdefault(identity, (rank, source_index, shape_ref))
            if rank > owner_rank:
                owners[identity] = (rank, source_index, shape_ref)
            elif rank == owner_rank == (True, True) and shape_ref.label != owner_ref.label:
                raise InputError(
                    f"{shape_ref.name} is labelled {owner_ref.label} in one table and {shape_ref.label} in another. "
                    "Keep one row."
                )
            if shape_ref.up:
                table_axes[identity] = shape_ref.up
            if shape_ref.metadata:
                metadata[identity] = shape_ref.metadata | metadata.get(identity, {})

    def filter_index(source_index: int, dataset_index: DatasetIndex) -> DatasetIndex:
        shape_refs = [
            replace(shape_ref, metadata=metadata[identity]) if identity in metadata else shape_ref
            for identity, shape_ref in zip(identities[source_index], dataset_index.shape_refs, strict=True)
            if identity is None or (owners[identity][1] == source_index and identity not in excluded)
        ]
        # A directory's other files have the up axis that a table gives to those that it lists.
        if len(axes := {table_axes[identity] for identity in identities[source_index] if identity in table_axes}) == 1:
            (axis,) = axes
            shape_refs = [replace(shape_ref, up=shape_ref.up or axis) for shape_ref in shape_refs]
        labels = {shape_ref.label for shape_ref in shape_refs}
        keeps_classes = dataset_index.parts or len(shape_refs) == len(dataset_index.shape_refs)
        classes = [name for name in dataset_index.classes if keeps_classes or name in labels]
        return replace(dataset_index, shape_refs=shape_refs, classes=classes)

    return [filter_index(source_index, dataset_index) for source_index, dataset_index in enumerate(dataset_indices)]


def validate_part_labels(values: np.ndarray, point_count: int, label_range: range, name: str) -> np.ndarray:
    """Return `values` as (point_count,) int64. Raises, naming the file `name`, unless all are in `label_range`."""
    if values.size != point_count:
        raise InputError(f"{name}: {values.size:,} part labels for {point_count:,} points. Give each point one label.")
    values = values.reshape(point_count).astype(np.float64)
    invalid = np.flatnonzero(
        ~((values >= label_range.start) & (values < label_range.stop) & (values == np.floor(values)))
    )
    if len(invalid):
        raise InputError(
            f"{name}: point {invalid[0] + 1:,} has the part label {values[invalid[0]]:g}, out of the range "
            f"{label_range.start} to {label_range.stop - 1} of its class. Fix the label."
        )
    return values.astype(np.int64)


def format_part_name(number: int) -> str:
    return f"#{number}"


def number_parts(
    numbers_by_class: dict[str, set[int]],
) -> tuple[list[tuple[str, str]], dict[str, tuple[int, list[int]]]]:
    """Return the (class, part name) of each part, and by class its first part's index and its sorted numbers."""
    parts: list[tuple[str, str]] = []
    numberings = {}
    for label, numbers in numbers_by_class.items():
        numberings[label] = (len(parts), sorted(numbers))
        parts += [(label, format_part_name(number)) for number in sorted(numbers)]
    return parts, numberings


def parse_part_number(part_name: str) -> int | None:
    """The inverse of `format_part_name`; None for any other name."""
    return int(part_name[1:]) if re.fullmatch(r"#-?[0-9]+", part_name) else None


def compute_part_labels(parts: Parts) -> np.ndarray:
    """The label of each part in outputs: the source's number, or the index of a part that has a name instead.

    Returns:
        (len(parts),) int64, distinct within each class. In a class with both kinds of part, the indices are offset
        past its largest number.
    """
    numbers = [parse_part_number(name) for _, name in parts]
    offsets: dict[str, int] = {}
    for (category, _), number in zip(parts, numbers, strict=True):
        offsets[category] = max(offsets.get(category, 0), 0 if number is None else number + 1)
    labels = [offsets[parts[index][0]] + index if number is None else number for index, number in enumerate(numbers)]
    return np.array(labels, np.int64)


def match_parts(data_parts: Parts, network_parts: Parts, network_category: str) -> list[int | None]:
    """For each of `data_parts`, the index of the same part among the network's parts of `network_category`, or None.

    ShapeNetPart's networks, and those of releases up to 0.3, name numbered parts CLASS_part1, CLASS_part2 and so on,
    counting from the class's lowest number.
    """
    indices = {name: index for index, (category, name) in enumerate(network_parts) if category == network_category}
    numbers = [parse_part_number(name) for _, name in data_parts]
    lowest_numbers: dict[str, int] = {}
    for (category, name), number in zip(data_parts, numbers, strict=True):
        if number is not None and name != UNLABELLED_PART:
            lowest_numbers[category] = min(number, lowest_numbers.get(category, number))
    ordinal_names = [
        name if number is None else f"{network_category}_part{number - lowest_numbers[category] + 1}"
        for (category, name), number in zip(data_parts, numbers, strict=True)
    ]
    return [
        indices.get(name, indices.get(ordinal_name))
        for (_, name), ordinal_name in zip(data_parts, ordinal_names, strict=True)
    ]
