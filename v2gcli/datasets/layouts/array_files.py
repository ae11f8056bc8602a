"""Layouts of batched point-cloud arrays in HDF5, NPY or NPZ files, with optional part labels (`pid` or `seg`).

The HDF5 releases of ModelNet40, ShapeNetPart, ScanObjectNN and ScanNet10 are detected by file name and content.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from v2gcli.datasets.batched_arrays import BatchedClouds, inspect_batched_clouds, read_batched_sample
from v2gcli.datasets.files import FileTree, SourceFile, count_ignored_files
from v2gcli.datasets.index import (
    MAX_PART_LABEL,
    PART_POINT_COUNT,
    PART_VIEW_COUNT,
    DatasetIndex,
    Sample,
    ShapeRef,
    format_part_name,
    validate_part_labels,
)
from v2gcli.datasets.layouts.shapenet import (
    SHAPENET_PART_CLASSES,
    SHAPENET_PART_RANGES,
    SHAPENET_PARTS,
    VALIDATION_SPLIT_MESSAGE,
)
from v2gcli.datasets.naming import (
    choose_variant,
    compute_common_prefix_length,
    get_base_name,
    get_parent_directories,
    get_sibling_path,
    get_suffix,
    infer_split_from_path,
    is_split_or_unlabelled_name,
    is_unlabelled_name,
    make_natural_sort_key,
    reject_variant,
    strip_suffix,
    unify_label_spellings,
)
from v2gcli.datasets.shape_files import is_shape_file, make_file_ref, raise_missing_file
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.io.text import decode_text

_VALID_NUMBERS = range(MAX_PART_LABEL + 1)
_SCANOBJECTNN_CLASSES = "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa toilet"
_SCANNET10_CLASSES = "bathtub bed bookshelf cabinet chair lamp monitor plant sofa table"
_SCANOBJECTNN_NAME = re.compile(r"(?:training|test)_(objectdataset\w*)\.h5")
_SCANNET10_NAME = re.compile(r"(train|test)_\d+\.h5")
_POINTS_WORD = re.compile(r"(?<![a-z])(data|points|clouds|x)(?![a-z])(?=[^/]*$)", re.IGNORECASE)
_FILE_LIST_PATTERN = re.compile(r"(train|val|test)_(files|hdf5_file_list)\.txt")
_CLASS_NAME_FILES = ("shape_names.txt", "all_object_categories.txt")
SampleReader = Callable[[BatchedClouds, int], Sample]


def build_part_readers(
    batched_clouds_by_file: dict[str, BatchedClouds],
    labels: dict[str, list[str | None]],
    classes: list[str],
    *,
    is_shapenet: bool,
) -> tuple[list[tuple[str, str]], dict[str | None, SampleReader]]:
    """Return the (class, part name) list and a sample reader for each class; both empty without part labels."""
    if not any(clouds.parts for clouds in batched_clouds_by_file.values()):
        return [], {}
    for name, clouds in batched_clouds_by_file.items():
        if clouds.parts is None or clouds.parts.shape[0] != clouds.cloud_count or None in labels[name]:
            raise InputError(
                f"{name}: part labels need 'pid' and 'label' for every row, in every file. Add them, or remove 'pid'."
            )
    if is_shapenet:
        return list(SHAPENET_PARTS), {
            name: partial(_read_part_labelled_cloud, label_range, label_range, label_range.start)
            for name, label_range in SHAPENET_PART_RANGES.items()
        }
    numbers_by_class = _collect_part_numbers(batched_clouds_by_file, labels)
    parts: list[tuple[str, str]] = []
    readers: dict[str | None, SampleReader] = {}
    for name in (name for name in classes if name in numbers_by_class):
        # A class whose rows are all invalid still needs a part, so that reading them reports the cause.
        numbers = sorted(numbers_by_class[name]) or [0]
        readers[name] = partial(_read_part_labelled_cloud, _VALID_NUMBERS, numbers, len(parts))
        parts += [(name, format_part_name(number)) for number in numbers]
    return parts, readers


def _collect_part_numbers(
    clouds_by_file: dict[str, BatchedClouds], labels: dict[str, list[str | None]]
) -> dict[str | None, set[int]]:
    """Collect the part numbers of each class's valid points. A cloud is read only if its `pid` has a new number."""
    numbers_by_class: dict[str | None, set[int]] = {}
    for name, clouds in clouds_by_file.items():
        assert clouds.parts is not None
        for sample_index, label in enumerate(labels[name]):
            values = clouds.parts.read_row(sample_index)
            if values.dtype.kind not in "biuf":
                raise InputError(f"{name}: 'pid' holds {values.dtype}, not part numbers. Save it as integers.")
            numbers = numbers_by_class.setdefault(label, set())
            if not numbers.issuperset(np.unique(values).tolist()):
                with suppress(InputError):  # Reported when the shape is read.
                    numbers.update(
                        np.unique(_read_sample_and_part_numbers(_VALID_NUMBERS, clouds, sample_index)[1]).tolist()
                    )
    return numbers_by_class


def _read_sample_and_part_numbers(
    label_range: range, clouds: BatchedClouds, sample_index: int
) -> tuple[Sample, np.ndarray]:
    """Return a sample and the source's part number for each of its valid points."""
    assert clouds.parts is not None
    sample = read_batched_sample(clouds, sample_index)
    values, valid_mask = clouds.parts.read_row(sample_index), sample.shape.measured
    if valid_mask is not None and values.size == len(valid_mask):
        values = values.reshape(-1)[valid_mask]
    return sample, validate_part_labels(
        values, len(sample.shape.vertices), label_range, clouds.format_sample_name(sample_index)
    )


def _read_part_labelled_cloud(
    label_range: range, numbers: Sequence[int], part_offset: int, batched_clouds: BatchedClouds, sample_index: int
) -> Sample:
    """`numbers` are the class's part numbers in ascending order, and `part_offset` is the index of the lowest."""
    sample, values = _read_sample_and_part_numbers(label_range, batched_clouds, sample_index)
    return replace(sample, parts=part_offset + np.searchsorted(numbers, values))


@dataclass(frozen=True)
class DatasetRelease:
    """A release's layout name, up axis and classes. `classes` is empty if the files name them."""

    layout: str
    up: str | None = None
    classes: tuple[str, ...] = ()


def detect_release(
    batched_clouds_by_file: dict[str, BatchedClouds], labels: Mapping[str, Sequence[int | str] | None], names: list[str]
) -> DatasetRelease:
    """Identify the release from the arrays, their raw `labels` and the class `names` listed beside them."""
    name, clouds = next(iter(batched_clouds_by_file.items()))
    if _SCANOBJECTNN_NAME.fullmatch(get_base_name(name)):
        return DatasetRelease("ScanObjectNN", "y", () if names else tuple(_SCANOBJECTNN_CLASSES.split()))
    if tuple(map(str.lower, names)) == SHAPENET_PART_CLASSES or (
        not names and _has_shapenet_parts(clouds, labels[name] or [])
    ):
        return DatasetRelease("ShapeNetPart HDF5", "y", SHAPENET_PART_CLASSES)
    if not names and _SCANNET10_NAME.fullmatch(get_base_name(name)) and clouds.points.shape[1:] == (2048, 6):
        numbers = {label for values in labels.values() for label in values or [-1]}
        if numbers <= set(range(10)):
            return DatasetRelease("ScanNet10", "y", tuple(_SCANNET10_CLASSES.split()))
    if get_base_name(name).startswith("ply_data_"):
        return DatasetRelease("ModelNet HDF5", "y")
    return DatasetRelease({".npy": "NPY stacks", ".npz": "NPZ stacks"}.get(get_suffix(name), "HDF5 stacks"))


def _has_shapenet_parts(batched_clouds: BatchedClouds, labels: Sequence[int | str]) -> bool:
    """Return whether most of the first samples follow ShapeNetPart's numbering. Class 0 alone is inconclusive."""
    if not labels or batched_clouds.parts is None or batched_clouds.parts.shape[0] != batched_clouds.cloud_count:
        return False
    ranges = dict(enumerate(SHAPENET_PART_RANGES.values()))
    fits = [
        np.isin(
            batched_clouds.parts.read_row(sample_index), ranges.get(label, ()) if isinstance(label, int) else ()
        ).mean()
        > 0.5
        for sample_index, label in enumerate(labels[:64])
    ]
    is_informative = any(labels[:64]) or batched_clouds.points.file.name.split("/")[-2:-1] == ["hdf5_data"]
    fitting_labels = {label for label, is_fitting in zip(labels, fits, strict=False) if is_fitting}
    return is_informative and bool(2 * sum(fits) >= len(fits)) and fitting_labels == set(labels[:64])


def select_scanobjectnn_files(names: list[str], variant: str | None) -> set[str]:
    """Return the `names` that belong to `variant` if all are ScanObjectNN files; otherwise an empty set."""
    if not all(_SCANOBJECTNN_NAME.fullmatch(get_base_name(name)) for name in names):
        return set()
    variants = infer_file_variants(names)
    selected_variant = choose_variant(sorted(set(variants.values())), variant)
    return {name for name in names if variants[name] == selected_variant}


def infer_file_variants(names: list[str]) -> dict[str, str]:
    """Map each array file to its variant: its directory and, in ScanObjectNN, the end of its name."""
    paths = [
        tuple(directory for directory in get_parent_directories(name) if not is_split_or_unlabelled_name(directory))
        for name in names
    ]
    depth = compute_common_prefix_length(paths)
    variants = {}
    for name, path in zip(names, paths, strict=True):
        match = _SCANOBJECTNN_NAME.fullmatch(get_base_name(name))
        variants[name] = "/".join([*path[depth:], match[1]] if match else path[depth:])
    has_several_variants = len(set(variants.values())) > 1
    return {name: variant or "." * has_several_variants for name, variant in variants.items()}


def find_batched_clouds(tree: FileTree) -> dict[SourceFile, BatchedClouds]:
    """Return the batched arrays in `tree`. An NPY array is paired with its sibling label file."""
    clouds_by_file = {}
    for name, file in tree.items():
        labels = next(
            (tree[other] for other in _list_npy_label_candidates(name) if other in tree and other != name), None
        )
        if clouds := inspect_batched_clouds(file, labels):
            clouds_by_file[file] = clouds
    return clouds_by_file


def _list_npy_label_candidates(name: str) -> list[str]:
    if get_suffix(name) != ".npy":
        return []
    swapped = [_POINTS_WORD.sub(word, name) for word in ("label", "labels", "y", "Y")]
    return swapped + [f"{strip_suffix(name)}_{word}.npy" for word in ("label", "labels")]


def index_batched_clouds(
    tree: FileTree, batched_clouds_by_file: dict[str, BatchedClouds], variant: str | None
) -> DatasetIndex:
    """Index batched arrays, with labels from the files and splits from their paths."""
    batched_clouds_by_file, single_files = _select_variant_files(tree, batched_clouds_by_file, variant)
    raw_labels = {name: _read_cloud_labels(clouds) for name, clouds in batched_clouds_by_file.items()}
    names_file = _find_class_name_file(tree, next(iter(batched_clouds_by_file)))
    names = (
        _read_class_names(names_file)
        if names_file
        else next(iter(batched_clouds_by_file.values())).read_strings("classes")
    )
    release = detect_release(batched_clouds_by_file, raw_labels, names)
    origin = names_file.name if names_file else release.layout
    classes, labels = _resolve_class_labels(batched_clouds_by_file, raw_labels, list(release.classes) or names, origin)
    parts, readers = build_part_readers(
        batched_clouds_by_file, labels, classes, is_shapenet=release.classes == SHAPENET_PART_CLASSES
    )
    used_files = [
        array.file for clouds in batched_clouds_by_file.values() for array in (clouds.points, clouds.labels) if array
    ]
    shape_refs = []
    for name, clouds in batched_clouds_by_file.items():
        id_file = tree.get(re.sub(r"_?(\d*)\.\w+$", lambda end: f"_{end[1]}_id2file.json".replace("__", "_"), name))
        used_files += [id_file] if id_file else []
        split = (
            "train"
            if tuple(parts) == SHAPENET_PARTS and infer_split_from_path(name) == "val"
            else infer_split_from_path(name)
        )
        splits = clouds.read_strings("split")
        for sample_index, (sample_name, label) in enumerate(
            zip(_read_sample_names(clouds, id_file), labels[name], strict=True)
        ):
            read = (
                partial(readers[label], clouds, sample_index)
                if parts
                else partial(read_batched_sample, clouds, sample_index)
            )
            shape_refs.append(
                ShapeRef(
                    sample_name,
                    label,
                    splits[sample_index] if splits else split,
                    read,
                    batch_location=(clouds.points.file, sample_index),
                )
            )
    shape_refs += [make_file_ref(file, None, infer_split_from_path(name)) for name, file in single_files.items()]
    file_lists = {name: file for name, file in tree.items() if _is_file_list(name, batched_clouds_by_file)}
    missing_refs, messages = _check_file_lists(file_lists, [*batched_clouds_by_file, *single_files])
    if tuple(parts) == SHAPENET_PARTS and "val" in map(infer_split_from_path, batched_clouds_by_file):
        messages.append(VALIDATION_SPLIT_MESSAGE)
    if classes and not names and classes[0].isdigit():
        messages.append(
            "The classes are named by number. To name them, pass a directory that also holds shape_names.txt."
        )
    dataset_index = DatasetIndex(
        release.layout,
        _make_names_unique(shape_refs) + missing_refs,
        classes,
        parts,
        next(iter(batched_clouds_by_file.values())).up or release.up,
        ignored_file_counts=count_ignored_files(
            tree, [*used_files, *single_files.values(), *file_lists.values(), *([names_file] if names_file else [])]
        ),
        messages=messages,
    )
    return replace(dataset_index, points=PART_POINT_COUNT, views=PART_VIEW_COUNT) if parts else dataset_index


def _select_variant_files(
    tree: FileTree, batched_clouds_by_file: dict[str, BatchedClouds], variant: str | None
) -> tuple[dict[str, BatchedClouds], FileTree]:
    """Return the batched arrays of `variant`, and its other files of the same suffix (corrupt, or single clouds)."""
    label_files = {clouds.labels.file for clouds in batched_clouds_by_file.values() if clouds.labels}
    suffixes = {get_suffix(name) for name in batched_clouds_by_file}
    other_names = [
        name
        for name in tree
        if get_suffix(name) in suffixes and name not in batched_clouds_by_file and is_shape_file(tree[name])
    ]
    variants = infer_file_variants([*batched_clouds_by_file, *other_names])
    choices = sorted({variants[name] for name in batched_clouds_by_file})
    if choices == [""]:
        reject_variant(variant)
    selected_variant = choose_variant(choices, variant)
    return (
        {
            name: batched_clouds_by_file[name]
            for name in sorted(batched_clouds_by_file, key=make_natural_sort_key)
            if variants[name] == selected_variant
        },
        {
            name: tree[name]
            for name in other_names
            if variants[name] == selected_variant and tree[name] not in label_files
        },
    )


def _read_cloud_labels(batched_clouds: BatchedClouds) -> list[int] | list[str] | None:
    """Return a class index or name for each cloud; None if the array is unlabelled."""
    if batched_clouds.labels is None:
        return None
    name = batched_clouds.labels.file.name
    if batched_clouds.labels.shape not in ((batched_clouds.cloud_count,), (batched_clouds.cloud_count, 1)):
        raise InputError(
            f"{name}: labels of shape {batched_clouds.labels.shape} for {batched_clouds.cloud_count:,} clouds. "
            "Give each one label."
        )
    values = batched_clouds.labels.read_rows().reshape(-1)
    if values.dtype.kind in "OSU":
        texts = {value: decode_text(value, name) if isinstance(value, bytes) else str(value) for value in set(values)}
        return [texts[value] for value in values]
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all() or (values != np.floor(values)).any():
        raise InputError(f"{name}: its labels are neither integers nor names. Save one class number a cloud.")
    return [int(value) for value in values]


def _find_class_name_file(tree: FileTree, file_name: str) -> SourceFile | None:
    """Find the class name list in the directory of `file_name`, or in its nearest ancestor."""
    directories = get_parent_directories(file_name)
    candidates = [
        "/".join([*directories[:depth], name])
        for depth in range(len(directories), -1, -1)
        for name in _CLASS_NAME_FILES
    ]
    return next((tree[candidate] for candidate in candidates if candidate in tree), None)


def _read_class_names(file: SourceFile) -> list[str]:
    """Read one name per line, without the synset that follows it in ShapeNetPart's list."""
    names = [re.sub(r"\s+\d{8}$", "", line) for line in file.read_lines()]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{file.name}: {format_truncated_list(repeated)} appears on several lines. Give each class its own name."
        )
    return names


def _resolve_class_labels(
    batched_clouds_by_file: dict[str, BatchedClouds],
    raw_labels: dict[str, list[int] | list[str] | None],
    names: list[str],
    origin: str,
) -> tuple[list[str], dict[str, list[str | None]]]:
    """Return the class names, and each file's labels as names. The label -1 marks an unlabelled sample."""

    def get_class_name(value: int | str, file_name: str) -> str | None:
        if value in (-1, "") or (isinstance(value, str) and is_unlabelled_name(value)):
            return None
        if isinstance(value, str) or not names:
            return str(value)
        if not 0 <= value < len(names):
            raise InputError(
                f"{file_name}: the label {value} is out of range, as {origin} has {len(names)} classes, "
                "numbered from 0. Fix the labels or the names."
            )
        return names[value]

    labels = {
        name: [get_class_name(value, name) for value in values or [-1] * batched_clouds_by_file[name].cloud_count]
        for name, values in raw_labels.items()
    }
    if not names:
        unified = iter(unify_label_spellings(label for values in labels.values() for label in values)[0])
        labels = {name: [next(unified) for _ in values] for name, values in labels.items()}
    unlisted = {label for values in labels.values() for label in values if label is not None} - set(names)
    return (names if any(raw_labels.values()) else []) + sorted(
        unlisted, key=lambda name: (make_natural_sort_key(name), name)
    ), labels


def _read_sample_names(batched_clouds: BatchedClouds, id_file: SourceFile | None) -> list[str]:
    if id_file is None:
        return batched_clouds.read_strings("names") or [
            batched_clouds.format_sample_name(sample_index) for sample_index in range(batched_clouds.cloud_count)
        ]
    try:
        names = json.loads(id_file.read_bytes())
    except ValueError:
        names = None
    if not isinstance(names, list) or len(names) != batched_clouds.cloud_count:
        raise InputError(
            f"{id_file.name}: not a JSON list of {batched_clouds.cloud_count:,} names, one a row. Fix or remove it."
        )
    return [str(name) for name in names]


def _make_names_unique(shape_refs: list[ShapeRef]) -> list[ShapeRef]:
    counts = Counter(shape_ref.name for shape_ref in shape_refs)
    return [
        shape_ref if counts[shape_ref.name] == 1 else replace(shape_ref, name=f"{shape_ref.name}[{index}]")
        for index, shape_ref in enumerate(shape_refs)
    ]


def _is_file_list(name: str, batched_clouds_by_file: dict[str, BatchedClouds]) -> bool:
    return bool(_FILE_LIST_PATTERN.fullmatch(get_base_name(name))) and get_parent_directories(name) in map(
        get_parent_directories, batched_clouds_by_file
    )


def _check_file_lists(file_lists: FileTree, file_names: list[str]) -> tuple[list[ShapeRef], list[str]]:
    """Return a failing reference for each listed file that is missing, and a message about unlisted files."""
    # The published lists have paths from their authors' machine, so only base names are compared.
    listed = {
        get_sibling_path(name, get_base_name(line.replace("\\", "/"))): file
        for name, file in file_lists.items()
        for line in file.read_lines()
    }
    missing_refs = [
        ShapeRef(name, None, infer_split_from_path(file.name), partial(raise_missing_file, name, file.name))
        for name, file in listed.items()
        if name not in file_names
    ]
    unlisted = [name for name in file_names if name not in listed] if file_lists else []
    return missing_refs, [
        f"Also read {format_truncated_list(unlisted)}, which no list of files names."
    ] if unlisted else []
