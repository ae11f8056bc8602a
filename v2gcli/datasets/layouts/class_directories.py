"""Layouts of shape files in class directories, with optional split directories, or in one unlabelled directory.

Also modelnet40_normal_resampled: `<class>/<class>_NNNN.txt`, with class and split lists for each variant.
"""

import re
from functools import partial

from v2gcli.datasets.batched_arrays import BatchedClouds, read_batched_sample
from v2gcli.datasets.files import FileTree, SourceFile, count_ignored_files
from v2gcli.datasets.index import DatasetIndex, ShapeRef
from v2gcli.datasets.label_inference import format_empty_directory_warnings, infer_labels_and_splits
from v2gcli.datasets.naming import (
    choose_variant,
    format_count,
    get_parent_directories,
    get_suffix,
    is_unlabelled_name,
    is_unlabelled_source,
)
from v2gcli.datasets.shape_files import TEXT_SUFFIXES, format_unlisted_warnings, make_file_ref, raise_missing_file
from v2gcli.errors import InputError, format_truncated_list

CLASS_DIRECTORY_LAYOUT = "class folders"
UNLABELLED_LAYOUT = "unlabelled files"
MODELNET = "ModelNet"
_CLASS_NAMES_SUFFIX = "_shape_names.txt"
_MODELNET_NAME = re.compile(r"(?:.*/)?([a-z_]+)/(?:train|test)/\1_\d{4}\.off")


def index_class_directories(
    tree: FileTree, shapes: FileTree, batched_clouds_by_file: dict[SourceFile, BatchedClouds]
) -> DatasetIndex:
    """Index `shapes`, the shape files of `tree`, with labels and splits from their directories."""
    assignment = infer_labels_and_splits(map(_get_labelling_path, shapes.values()))
    shape_refs = [
        shape_ref
        for file, label, split in zip(shapes.values(), assignment.labels, assignment.splits, strict=True)
        for shape_ref in make_shape_refs(file, batched_clouds_by_file.get(file), label, split)
    ]
    messages = (
        assignment.messages
        + _format_ignored_text_warnings(tree, shapes)
        + format_empty_directory_warnings(tree, shapes, assignment.classes)
    )
    unlabelled_names = [shape_ref.name for shape_ref in shape_refs if shape_ref.label is None]
    if assignment.classes and (
        unlabelled_names := [
            name for name in unlabelled_names if not any(map(is_unlabelled_name, get_parent_directories(name)))
        ]
    ):
        messages.append(
            f"Read {format_count(len(unlabelled_names), 'shape')} outside the class directories as unlabelled: "
            f"{format_truncated_list(unlabelled_names)}."
        )
    dependencies = [file for shape_ref in shape_refs if shape_ref.content for file in shape_ref.content.files]
    is_modelnet = all(_MODELNET_NAME.fullmatch(file.name) for file in shapes.values())
    return DatasetIndex(
        MODELNET if is_modelnet else CLASS_DIRECTORY_LAYOUT if assignment.classes else UNLABELLED_LAYOUT,
        shape_refs,
        assignment.classes,
        up="z" if is_modelnet else None,
        ignored_file_counts=count_ignored_files(tree, [*shapes.values(), *dependencies]),
        messages=messages,
    )


def is_unlabelled_tree(shapes: FileTree) -> bool:
    """Return whether all `shapes` are under a directory called `unlabelled`, which may be the source itself."""
    return all(
        any(map(is_unlabelled_name, get_parent_directories(_get_labelling_path(file)))) for file in shapes.values()
    )


def _get_labelling_path(file: SourceFile) -> str:
    return f"unlabelled/{file.name}" if is_unlabelled_source(file.root.name) else file.name


def make_shape_refs(
    file: SourceFile, batched_clouds: BatchedClouds | None, label: str | None, split: str | None
) -> list[ShapeRef]:
    """Return a reference to the shape in `file`, or to each of its `batched_clouds`."""
    if batched_clouds is None:
        return [make_file_ref(file, label, split)]
    return [
        ShapeRef(
            batched_clouds.format_sample_name(sample_index),
            label,
            split,
            partial(read_batched_sample, batched_clouds, sample_index),
            batch_location=(file, sample_index),
        )
        for sample_index in range(batched_clouds.cloud_count)
    ]


def _format_ignored_text_warnings(tree: FileTree, shapes: FileTree) -> list[str]:
    """Return a warning that names the ignored text files whose siblings are point clouds."""
    cloud_locations = {
        (get_parent_directories(name), get_suffix(name)) for name in shapes if get_suffix(name) in TEXT_SUFFIXES
    }
    ignored = [
        name
        for name in tree
        if name not in shapes and (get_parent_directories(name), get_suffix(name)) in cloud_locations
    ]
    return [f"Ignored text that is not a table of points: {format_truncated_list(ignored)}."] if ignored else []


def find_resampled_variants(tree: FileTree) -> list[str]:
    """Return each prefix that has `PREFIX_shape_names.txt` and a split list, such as modelnet40."""
    prefixes = [
        name.removesuffix(_CLASS_NAMES_SUFFIX)
        for name in tree
        if name.endswith(_CLASS_NAMES_SUFFIX) and "/" not in name
    ]
    return [prefix for prefix in prefixes if f"{prefix}_train.txt" in tree or f"{prefix}_test.txt" in tree]


def index_resampled_modelnet(tree: FileTree, variant: str | None) -> DatasetIndex:
    prefix = choose_variant(find_resampled_variants(tree), variant)
    names_file = tree[prefix + _CLASS_NAMES_SUFFIX]
    classes = list(dict.fromkeys(names_file.read_lines()))
    split_lists = {split: tree[name] for split in ("train", "val", "test") if (name := f"{prefix}_{split}.txt") in tree}
    shape_refs: dict[str, ShapeRef] = {}
    for split, file in split_lists.items():
        for identifier in file.read_lines():
            label = identifier.rpartition("_")[0]
            name = f"{label}/{identifier}.txt"
            if label not in classes:
                raise InputError(
                    f"{file.name}: {identifier!r} is not <class>_<number> for a class in {names_file.name}. "
                    "Fix either list."
                )
            if name in shape_refs and shape_refs[name].split != split:
                raise InputError(
                    f"{file.name}: {identifier} is also listed for {shape_refs[name].split}. List it once."
                )
            cloud = names_file.resolve_sibling(name)
            if name in tree:
                shape_refs[name] = make_file_ref(cloud, label, split)
            else:
                shape_refs[name] = ShapeRef(
                    cloud.name, label, split, partial(raise_missing_file, cloud.name, file.name)
                )
    unlisted = [
        file
        for name, file in tree.items()
        if get_parent_directories(name) and name.endswith(".txt") and name not in shape_refs
    ]
    return DatasetIndex(
        "ModelNet resampled",
        list(shape_refs.values()),
        classes,
        up="y" if prefix.startswith("modelnet") else None,
        ignored_file_counts=count_ignored_files(
            tree, [names_file, *split_lists.values(), *(tree[name] for name in shape_refs if name in tree)]
        ),
        messages=format_unlisted_warnings(unlisted, f"the lists of {prefix}"),
    )
