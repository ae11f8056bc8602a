"""The layouts of ShapeNetCore v2 and of ShapeNetPart's text releases.

ShapeNetCore has `<synset>/<id>/models/model_normalized.obj`. ShapeNetPart (Yi et al., 2016) has `.pts` files with
`.seg` label files, or `.txt` files whose last column is the label; its parts are numbered 0 to 49 over all categories.
"""

import hashlib
import json
import re
from functools import partial

from v2gcli.datasets.files import FileTree, SourceFile, count_ignored_files
from v2gcli.datasets.index import (
    PART_POINT_COUNT,
    PART_VIEW_COUNT,
    ContentKey,
    DatasetIndex,
    Sample,
    ShapeRef,
    validate_part_labels,
)
from v2gcli.datasets.naming import format_count, get_parent_directories
from v2gcli.datasets.shape_files import format_unlisted_warnings, make_file_ref, raise_missing_file
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.io.text_tables import parse_numeric_table
from v2gcli.structures.shape import Shape

# Synset, class and number of parts, in label order.
SHAPENET_PART_CATEGORIES = (
    ("02691156", "airplane", 4),
    ("02773838", "bag", 2),
    ("02954340", "cap", 2),
    ("02958343", "car", 4),
    ("03001627", "chair", 4),
    ("03261776", "earphone", 3),
    ("03467517", "guitar", 3),
    ("03624134", "knife", 2),
    ("03636649", "lamp", 4),
    ("03642806", "laptop", 2),
    ("03790512", "motorbike", 6),
    ("03797390", "mug", 2),
    ("03948459", "pistol", 3),
    ("04099429", "rocket", 3),
    ("04225987", "skateboard", 3),
    ("04379243", "table", 3),
)
SHAPENET_PART_CLASS_BY_SYNSET = {synset: name for synset, name, _ in SHAPENET_PART_CATEGORIES}
SHAPENET_PART_CLASSES = tuple(SHAPENET_PART_CLASS_BY_SYNSET.values())
SHAPENET_PARTS = tuple(
    (name, f"{name}_part{number + 1}") for _, name, count in SHAPENET_PART_CATEGORIES for number in range(count)
)
SHAPENET_PART_RANGES = {
    name: range(SHAPENET_PARTS.index((name, f"{name}_part1")), SHAPENET_PARTS.index((name, f"{name}_part{count}")) + 1)
    for _, name, count in SHAPENET_PART_CATEGORIES
}
VALIDATION_SPLIT_MESSAGE = "ShapeNetPart's validation shapes join the training split, as in the papers."


_CORE_MESH_PATTERN = re.compile(r"\d{8}/[^/]+/models/model_normalized\.obj")
_CORE_SYNSETS = """
    02691156 airplane    02747177 trash_bin   02773838 bag          02801938 basket      02808440 bathtub
    02818832 bed         02828884 bench       02843684 birdhouse    02871439 bookshelf   02876657 bottle
    02880940 bowl        02924116 bus         02933112 cabinet      02942699 camera      02946921 can
    02954340 cap         02958343 car         02992529 cellphone    03001627 chair       03046257 clock
    03085013 keyboard    03207941 dishwasher  03211117 display      03261776 earphone    03325088 faucet
    03337140 file_cabinet 03467517 guitar     03513137 helmet       03593526 jar         03624134 knife
    03636649 lamp        03642806 laptop      03691459 loudspeaker  03710193 mailbox     03759954 microphone
    03761084 microwave   03790512 motorbike   03797390 mug          03928116 piano       03938244 pillow
    03948459 pistol      03991062 flower_pot  04004475 printer      04074963 remote      04090263 rifle
    04099429 rocket      04225987 skateboard  04256520 sofa         04330267 stove       04379243 table
    04401088 telephone   04460130 tower       04468005 train        04530566 watercraft  04554684 washer
"""
_CORE_CLASS_BY_SYNSET = dict(re.findall(r"(\d{8}) (\w+)", _CORE_SYNSETS))


def is_shapenet_core(tree: FileTree) -> bool:
    return any(map(_CORE_MESH_PATTERN.fullmatch, _prefix_paths_with_synset(tree)))


def _prefix_paths_with_synset(tree: FileTree) -> FileTree:
    """Prepend the synset to each name if the source is one synset's directory."""
    first = next(iter(tree.values()), None)
    if first is None or first.archived or first.root.name not in _CORE_CLASS_BY_SYNSET:
        return tree
    return {f"{first.root.name}/{file.name}": file for file in tree.values()}


def index_shapenet_core(tree: FileTree) -> DatasetIndex:
    tree = _prefix_paths_with_synset(tree)
    meshes = {name: file for name, file in tree.items() if _CORE_MESH_PATTERN.fullmatch(name)}
    labels = [_CORE_CLASS_BY_SYNSET.get(name[:8], name[:8]) for name in meshes]
    shape_refs = [make_file_ref(file, label, None) for file, label in zip(meshes.values(), labels, strict=True)]
    models = {get_parent_directories(name)[:2] for name in tree if re.match(r"\d{8}/[^/]+/", name)}
    meshless = sorted("/".join(model) for model in models - {get_parent_directories(name)[:2] for name in meshes})
    messages = (
        [f"Ignored {format_count(len(meshless), 'model directory')} with no mesh: {format_truncated_list(meshless)}."]
        if meshless
        else []
    )
    ignored_counts = count_ignored_files(tree, meshes.values())
    return DatasetIndex(
        "ShapeNetCore", shape_refs, sorted(set(labels)), up="y", ignored_file_counts=ignored_counts, messages=messages
    )


_PART_CLOUD_PATTERN = re.compile(r"(\d{8})/(?:points/([^/]+)\.pts|([^/]+)\.txt)")
_SPLIT_LIST_PATHS = {split: f"train_test_split/shuffled_{split}_file_list.json" for split in ("train", "val", "test")}
_CATEGORY_FILE_NAME = "synsetoffset2category.txt"


def is_shapenet_part(tree: FileTree) -> bool:
    clouds = [match for name in tree if (match := _PART_CLOUD_PATTERN.fullmatch(name))]
    has_marker_file = any(name in tree for name in (_CATEGORY_FILE_NAME, *_SPLIT_LIST_PATHS.values()))
    return any(has_marker_file or (cloud[1] in SHAPENET_PART_CLASS_BY_SYNSET and cloud[2]) for cloud in clouds)


def index_shapenet_part(tree: FileTree) -> DatasetIndex:
    clouds = {
        (match[1], match[2] or match[3]): tree[name] for name in tree if (match := _PART_CLOUD_PATTERN.fullmatch(name))
    }
    split_lists, listed = read_split_lists(tree)
    # The test list is last and takes precedence, so a test shape is never a training shape.
    splits: dict[tuple[str, str], str | None] = {shape: split for split in listed for shape in listed[split]}
    splits = splits if split_lists else dict.fromkeys(clouds)
    if unknown_synsets := sorted({synset for synset, _ in splits} - set(SHAPENET_PART_CLASS_BY_SYNSET)):
        raise InputError(
            f"ShapeNetPart has no category {format_truncated_list(unknown_synsets)}, so its parts are unknown. "
            "For custom categories, name the directories in words, with CATEGORY/points and CATEGORY/points_label."
        )
    shape_refs, used_files = [], [*split_lists.values(), *(tree[name] for name in tree if name == _CATEGORY_FILE_NAME)]
    for (synset, identifier), split in sorted(splits.items()):
        name, label, cloud = (
            f"{synset}/{identifier}",
            SHAPENET_PART_CLASS_BY_SYNSET[synset],
            clouds.get((synset, identifier)),
        )
        if cloud is None:
            read, content = partial(raise_missing_file, name, split_lists[str(split)].name), None
        else:
            label_file = (
                cloud.resolve_sibling(f"../points_label/{identifier}.seg") if cloud.name.endswith(".pts") else None
            )
            read = partial(_read_shapenet_part_sample, cloud, label_file, SHAPENET_PART_RANGES[label])
            name, content = (
                cloud.name,
                ContentKey(
                    (cloud, label_file) if label_file else (cloud,), f"point labels {SHAPENET_PART_RANGES[label]}"
                ),
            )
            used_files += [cloud, label_file or cloud]
        shape_refs.append(ShapeRef(name, label, "train" if split == "val" else split, read, content))
    messages = format_unlisted_warnings(
        [file for shape, file in clouds.items() if shape not in splits], "the split lists"
    )
    messages += [VALIDATION_SPLIT_MESSAGE] if listed.get("val") else []
    if overlapping := listed.get("test", set()) & (listed.get("train", set()) | listed.get("val", set())):
        messages.append(
            f"{len(overlapping):,} shapes are listed for both training and testing; they are only tested on."
        )
    ignored_counts = count_ignored_files(tree, used_files)
    return DatasetIndex(
        "ShapeNetPart",
        shape_refs,
        list(SHAPENET_PART_CLASSES),
        list(SHAPENET_PARTS),
        "y",
        PART_POINT_COUNT,
        PART_VIEW_COUNT,
        ignored_counts,
        messages,
    )


def read_split_lists(tree: FileTree) -> tuple[FileTree, dict[str, set[tuple[str, str]]]]:
    """Return, by split, the files in `train_test_split` and the (category, identifier) pairs that they list."""
    split_lists = {split: tree[name] for split, name in _SPLIT_LIST_PATHS.items() if name in tree}
    return split_lists, {split: _read_split_identifiers(file) for split, file in split_lists.items()}


def _read_split_identifiers(file: SourceFile) -> set[tuple[str, str]]:
    """Return the (synset, identifier) of each "shape_data/<synset>/<identifier>" in a split list."""
    data = file.read_bytes()
    try:
        return {(synset, identifier) for *_, synset, identifier in (path.split("/") for path in json.loads(data))}
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f'{file.name}: not a JSON list of "shape_data/<synset>/<id>". Get a fresh copy.') from error


def _read_shapenet_part_sample(cloud: SourceFile, label_file: SourceFile | None, label_range: range) -> Sample:
    data = cloud.read_bytes()
    table = parse_numeric_table(data, cloud.name)
    if table.shape[1] not in ((3, 6) if label_file else (4, 7)):
        expected = "x, y and z" if label_file else "x, y, z, a normal and a part label"
        raise InputError(f"{cloud.name}: it has {table.shape[1]} columns, where {expected} are expected. Fix it.")
    if label_file is None:
        parts = validate_part_labels(table[:, -1], len(table), label_range, cloud.name)
    else:
        one_based_range = range(1, len(label_range) + 1)
        parts = (
            validate_part_labels(
                parse_numeric_table(label_file.read_bytes(), label_file.name),
                len(table),
                one_based_range,
                label_file.name,
            )
            - 1
            + label_range.start
        )
    return Sample(Shape(table[:, :3].copy()), hashlib.sha256(data).hexdigest(), parts)
