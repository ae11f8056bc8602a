"""Several sources in one import, as a shell's * gives them."""

import random

import pytest

from tests.datasets.builders import encode_hdf5, make_off_text, make_random_clouds, write_dataset
from v2gcli.config.settings import ImportSettings
from v2gcli.datasets.merged_index import index_sources, merge_dataset_indices
from v2gcli.datasets.sources import compute_source_names
from v2gcli.errors import InputError


def merge_globs(root, patterns, variant=None):
    paths = [path for pattern in patterns.split() for path in sorted(root.glob(pattern))]
    return merge_dataset_indices(paths, ImportSettings(variant=variant))


def get_assignments(merged_index):
    return {
        item.name: (merged_index.classes[item.label] if item.label >= 0 else None, item.entry.split)
        for item in merged_index.items
    }


SPLIT = [f"{split}/{label}/a.off" for split in ("train", "test") for label in ("chair", "desk")]
# The files, the sources, and each shape as "name label split", with "-" for none.
CASES = {
    "splits": (SPLIT, "train test", [f"{name} {name.split('/')[1]} {name.split('/')[0]}" for name in SPLIT]),
    "one split's classes": (SPLIT, "train/*", ["train/chair/a.off chair -", "train/desk/a.off desk -"]),
    "classes with a split's name": (["valid/a.off", "odd/a.off"], "*", ["valid/a.off valid -", "odd/a.off odd -"]),
    "flat splits": (["train/a.off", "test/a.off"], "*", ["train/a.off - train", "test/a.off - test"]),
    "files of one directory": (["x/a.off", "x/b.off"], "x/*", ["a.off - -", "b.off - -"]),
    "documentation and an unlabelled directory": (
        ["a/1.off", "b/1.off", "unlabeled/1.off", "README.txt", "photo.jpg"],
        "*",
        ["a/1.off a -", "b/1.off b -", "unlabeled/1.off - -"],
    ),
    "batches in a class": (
        ["train/a/x/1.off", "train/a/y/1.off", "train/b/1.off"],
        "train/*",
        ["train/a/x/1.off a -", "train/a/y/1.off a -", "train/b/1.off b -"],
    ),
    "two data sets": (
        ["p/a/1.off", "p/b/1.off", "q/c/1.off", "q/d/1.off"],
        "*",
        ["p/a/1.off a -", "p/b/1.off b -", "q/c/1.off c -", "q/d/1.off d -"],
    ),
    "a data set and a flat directory": (
        ["p/a/1.off", "p/b/1.off", "scans/1.off"],
        "*",
        ["p/a/1.off a -", "p/b/1.off b -", "scans/1.off - -"],
    ),
    "two spellings": (
        ["p/Chair/1.off", "p/b/1.off", "q/chair/1.off", "q/chair/2.off", "q/b/1.off"],
        "*",
        ["p/Chair/1.off chair -", "p/b/1.off b -", "q/chair/1.off chair -", "q/chair/2.off chair -", "q/b/1.off b -"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_sources_names_give_classes_and_splits(tmp_path, case):
    files, patterns, rows = CASES[case]
    expected = [[None if word == "-" else word for word in row.split()] for row in rows]
    merged_index = merge_globs(write_dataset(tmp_path, files), patterns)
    assert get_assignments(merged_index) == {name: (label, split) for name, label, split in expected}
    assert sorted(merged_index.classes) == sorted({label for _, label, _ in expected} - {None})


@pytest.mark.parametrize("seed", range(20))
def test_glob_of_a_directory_imports_like_the_directory(tmp_path, seed):
    rng = random.Random(seed)
    labels, order = rng.sample(["car", "train", "valid", "night stand", "bus"], 4), rng.choice([1, -1])
    splits = ["train", *rng.sample(["val", "Testing"], rng.randint(1, 2))]
    write_dataset(
        tmp_path / "set", ["/".join([*[label, split][::order], "a.off"]) for label in labels for split in splits]
    )
    expected = get_assignments(merge_globs(tmp_path, "set"))
    assert len(set(expected.values())) == 4 * len(splits)
    for pattern in ("set/*", "set/*/*", "set/*/*/*"):
        assert get_assignments(merge_globs(tmp_path, pattern)) == expected


def test_archive_and_array_paths_give_splits(tmp_path):
    for split in ("train", "test"):
        write_dataset(tmp_path / f"{split}.zip", ["a/1.off", "b/1.off"])
        write_dataset(tmp_path, {f"{split}/x.h5": encode_hdf5(data=make_random_clouds(1), label=[b"a"])})
    assert list(get_assignments(merge_globs(tmp_path, "*.zip")).values()) == [
        (c, s) for s in ("test", "train") for c in "ab"
    ]
    assert get_assignments(merge_globs(tmp_path, "*/x.h5")) == {
        "test/x.h5[0]": ("a", "test"),
        "train/x.h5[0]": ("a", "train"),
    }


def test_variant_classes_makes_each_source_a_class(tmp_path):
    write_dataset(tmp_path, ["p/a/1.off", "p/b/1.off", "q/1.off"])
    assert merge_globs(tmp_path, "*", "classes").classes == ["p", "q"]


def test_parts_follow_their_class_directories(tmp_path):
    parts = {"train/cup": "body", "train/jug": "neck", "test/Cup": "Body", "val/cup": "lid"}
    write_dataset(tmp_path, {f"{directory}/a.off": make_off_text() for directory in parts})
    write_dataset(tmp_path, {f"{directory}/a_labels.txt": f"{part}\n1 2 3 4\n" for directory, part in parts.items()})
    merged_index = merge_globs(tmp_path, "train/* test/* val/*")
    assert merged_index.parts == [("cup", "body"), ("cup", "lid"), ("jug", "neck")]
    assert [item.part_label_map[item.entry.read().parts[0]] for item in merged_index.items] == [0, 2, 0, 1]


def test_documentation_alone_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not a shape file"):
        merge_globs(write_dataset(tmp_path, {"a.jpg": "", "b.jpg": ""}), "*")


@pytest.mark.parametrize("inner", [["s1/a.off", "s2/a.off"], [f"{s}/{f}/a.off" for s in "st" for f in ("new", "old")]])
def test_directories_inside_an_unlabelled_one_are_never_classes(tmp_path, inner):
    unlabelled_directory = write_dataset(tmp_path / "around/unlabelled", inner)
    labelled = write_dataset(tmp_path / "set", ["bolt/a.off", "nut/a.off"])
    for sources in (
        [unlabelled_directory],
        [unlabelled_directory.parent],
        [write_dataset(tmp_path / "Unlabeled.zip", inner)],
        [labelled, unlabelled_directory],
    ):
        dataset_index = index_sources(sources)[-1]
        assert (dataset_index.classes, [shape_ref.label for shape_ref in dataset_index.shape_refs]) == (
            [],
            [None] * len(inner),
        )
    assert compute_source_names([unlabelled_directory]) != compute_source_names(
        [labelled]
    )  # so that renaming it changes the import's key
