import gzip
import json
import random

import numpy as np
import pytest

from tests.datasets.builders import (
    encode_hdf5,
    encode_npy,
    format_table,
    get_labels_and_splits,
    make_off_text,
    make_random_clouds,
    write_and_index_dataset,
    write_dataset,
)
from v2gcli.datasets.layout_detection import index_source
from v2gcli.errors import InputError

ARTIFACT = "shapes-0123456789abcdef"
# Each shape is "path label split", with "-" for none and "~" for a space.
LAYOUT_CASES = {
    "no splits": ["chair/a.off chair -", "desk/a.OFF desk -"],
    "flat": ["a.off - -", "b.off - -"],
    "flat in a common parent": ["scans/a.off - -", "scans/b.off - -"],
    "flat with one subdirectory": ["scans/a.off - -", "scans/more/b.off - -"],
    "splits alone": ["train/a.off - train", "test/b.off - test"],
    "one class, named by its files": ["chair/train/chair_1.off chair train", "chair/test/chair_2.off chair test"],
    "one split": ["test/chair/a.off chair test", "test/desk/a.off desk test"],
    "a common parent called test": ["test/chair/train/a.off chair train", "test/desk/val/a.off desk val"],
    "a class called train": ["car/a.off car -", "train/a.off train -"],
    "a class called train, over splits": ["car/test/a.off car test", "train/test/a.off train test"],
    "a class called train, under splits": ["test/car/a.off car test", "test/train/a.off train test"],
    "a class called valid": ["invalid/a.off invalid -", "valid/a.off valid -"],
    "classes called dev and eval": ["dev/a.off dev -", "eval/a.off eval -", "prod/a.off prod -"],
    "a class called valid, in batches": ["invalid/a.off invalid -", "valid/b1/a.off valid -", "valid/b2/a.off valid -"],
    "a class called valid, over splits": ["odd/train/a.off odd train", "valid/test/a.off valid test"],
    "a class called valid, under splits": ["train/odd/a.off odd train", "train/valid/a.off valid train"],
    "only such classes, over splits": [
        "dev/train/a.off dev train",
        "dev/test/a.off dev test",
        "valid/train/a.off valid train",
        "valid/test/a.off valid test",
    ],
    "train and valid among classes": [
        "bus/a.off bus -",
        "car/a.off car -",
        "train/a.off train -",
        "valid/a.off valid -",
    ],
    "train and valid over classes": ["train/car/a.off car train", "valid/bus/a.off bus val", "x/a.off x -"],
    "a split beside its classes": ["bus/a.off bus -", "car/a.off car -", "eval/car/a.off car test"],
    "an unlabelled directory among classes": ["bus/a.off bus -", "car/a.off car -", "Unlabeled/2024/a.off - -"],
    "an unlabelled directory beside splits": [
        "train/bus/a.off bus train",
        "test/car/a.off car test",
        "unlabelled/a.off - -",
    ],
    "an unlabelled directory in a split": [
        "train/bus/a.off bus train",
        "train/car/a.off car train",
        "train/unlabelled/a.off - train",
    ],
    "an unlabelled directory beside a common parent": [
        "labelled/bus/a.off bus -",
        "labelled/car/a.off car -",
        "unlabelled_data/a.off - -",
    ],
    "a no-break space": ["train/a b/a.off a~b train", "test/a\xa0b/a.off a~b test", "test/c/a.off c test"],
    "letter case": ["Train/Chair/a.off chair train", "TEST/chair/b.off chair test", "TEST/desk/b.off desk test"],
    "deeper": [
        "chair/x1/m/a.off chair -",
        "chair/x2/m/a.off chair -",
        "desk/x1/m/a.off desk -",
        "desk/x2/b.off desk -",
    ],
    "a top-level file": ["a.off - -", "set/chair/a.off chair -", "set/desk/a.off desk -"],
    "unlabelled test": ["train/chair/a.off chair train", "train/desk/a.off desk train", "test/a.off - test"],
    "a directory beside splits": ["chair/train/a.off chair train", "chair/new/b.off chair -", "desk/a.off desk -"],
}


@pytest.mark.parametrize("case", LAYOUT_CASES)
def test_directories_give_labels_and_splits(tmp_path, case):
    rows = [
        [None if word == "-" else word.replace("~", " ") for word in row.rsplit(" ", 2)] for row in LAYOUT_CASES[case]
    ]
    dataset_index = write_and_index_dataset(tmp_path, [name for name, _, _ in rows])
    assert get_labels_and_splits(dataset_index) == {name: (label, split) for name, label, split in rows}
    assert dataset_index.classes == sorted({label for _, label, _ in rows} - {None})
    assert dataset_index.up is None


@pytest.mark.parametrize("seed", range(30))
def test_any_nesting_and_spelling_reads_the_same(tmp_path, seed):
    rng = random.Random(seed)
    words = {"train": ["train", "Training", "train_set"], "val": ["VAL", "validation"], "test": ["test", "Testing"]}
    words = {split: rng.choice(spellings) for split, spellings in words.items()}
    parents, order = rng.sample(["data", "v2", "My Set"], rng.randrange(3)), rng.choice([1, -1])
    expected = {
        "/".join([*parents, *[label, words[split]][::order], *rng.choice([[], ["batch1"]]), "a.off"]): (label, split)
        for label in rng.sample(["car", "train", "valid", "dev", "night stand", "stühle"], 4)
        for split in words
    }
    assert (
        get_labels_and_splits(
            write_and_index_dataset(tmp_path / rng.choice(["set", "set.zip", "set.tar.gz"]), list(expected))
        )
        == expected
    )


@pytest.mark.parametrize("source", ["set", "set.zip"])
def test_documentation_is_counted_and_hidden_files_are_not(tmp_path, source):
    shapes = {
        "a/1.off": make_off_text(),
        "b/2.txt": format_table(make_random_clouds(1)[0]),
        "b/3.csv": "x,y,z\n" + format_table(make_random_clouds(1)[0], ","),
    }
    documentation = {
        "README.txt": "1 2 3",
        "b/about.txt": "Scanned in 2019, 2020 and 2021\n",
        "a/1.png": "",
        "LICENSE": "",
    }
    hidden = dict.fromkeys(
        [".DS_Store", "__MACOSX/a/1.off", "a/._1.off", "out/.v2g-store", f"out/{ARTIFACT}/x.npy"], ""
    )
    dataset_index = write_and_index_dataset(tmp_path / source, shapes | documentation | hidden)
    assert list(get_labels_and_splits(dataset_index)) == list(shapes)
    assert dataset_index.ignored_file_counts == {"(none)": 1, ".png": 1, ".txt": 2}
    assert "b/about.txt" in dataset_index.messages[0]
    assert [len(shape_ref.read().shape.vertices) for shape_ref in dataset_index.shape_refs] == [4, 8, 8]


@pytest.mark.parametrize("content", ["", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"])
def test_empty_cloud_file_is_reported(tmp_path, content):
    with pytest.raises(InputError, match=r"a/1\.txt"):
        write_and_index_dataset(tmp_path, {"a/1.txt": content, "b/1.off": make_off_text()}).shape_refs[0].read()


@pytest.mark.parametrize("source", ["set", "set.tar.gz"])
@pytest.mark.parametrize("others", [["chair/a.off"], ["chair/a.off", "cup/a.off"]])
def test_class_in_an_unsupported_format_reports_how_to_convert(tmp_path, source, others):
    dataset_index = write_and_index_dataset(
        tmp_path / source, [*others, "chair/b.fbx", "desk/c.FBX", "desk/d.igs", "photos/a.jpg"]
    )
    assert get_labels_and_splits(dataset_index) == {
        name: (name.split("/")[0], None) for name in [*others, "desk/c.FBX", "desk/d.igs"]
    }
    assert dataset_index.ignored_file_counts == {".fbx": 1, ".jpg": 1}
    assert "no shape file that v2g reads: photos" in dataset_index.messages[-1]
    with pytest.raises(InputError, match=r"desk/c\.FBX: v2g does not read \.fbx files; open it in Blender"):
        dataset_index.shape_refs[-2].read()


def test_directory_of_cad_originals_is_not_a_class(tmp_path):
    dataset_index = write_and_index_dataset(tmp_path, ["chair/a.off", "desk/b.off", "cad/a.sldprt", "cad/b.sldprt"])
    assert (dataset_index.classes, dataset_index.ignored_file_counts) == (["chair", "desk"], {".sldprt": 2})


@pytest.mark.parametrize("source", ["set", "set.zip"])
def test_class_directory_that_became_a_store_keeps_its_shapes(tmp_path, source):
    files = ["artifacts/.v2g-store", f"artifacts/{ARTIFACT}/x.npy", "artifacts/vase.off", "tools/axe.off"]
    assert list(get_labels_and_splits(write_and_index_dataset(tmp_path / source, files))) == files[2:]


def test_broken_link_is_reported(tmp_path):
    write_dataset(tmp_path, ["b/1.off"])
    (tmp_path / "b/0.off").symlink_to("gone")
    with pytest.raises(InputError, match=r"b/0\.off: the file is missing"):
        index_source(tmp_path).shape_refs[0].read()


def test_arrays_in_class_directories_take_the_directory_label(tmp_path):
    files = {
        "a/one.npy": encode_npy(make_random_clouds(1)[0]),
        "a/m.off": make_off_text(),
        "b/many.h5": encode_hdf5(data=make_random_clouds(2)),
    }
    dataset_index = write_and_index_dataset(tmp_path, files)
    labels = {shape_ref.name: shape_ref.label for shape_ref in dataset_index.shape_refs}
    assert labels == {"a/m.off": "a", "a/one.npy": "a", "b/many.h5[0]": "b", "b/many.h5[1]": "b"}
    np.testing.assert_array_equal(dataset_index.shape_refs[-1].read().shape.vertices, make_random_clouds(2)[1])


@pytest.mark.parametrize("source", ["set", "set.zip", "set.tar.gz"])
def test_gltf_digest_covers_its_buffer(tmp_path, source):
    gltf = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
        "accessors": [{"bufferView": 0, "componentType": 5126, "count": 3, "type": "VEC3"}],
        "bufferViews": [{"buffer": 0, "byteLength": 36}],
        "buffers": [{"uri": "the%20data.bin", "byteLength": 36}],
    }
    files = {f"{label}/m.gltf": json.dumps(gltf) for label in "abc"}
    files |= {f"{label}/the data.bin": make_random_clouds(1, 3, seed=seed).tobytes() for seed, label in enumerate("ab")}
    first, second, without_buffer = write_and_index_dataset(tmp_path / source, files).shape_refs
    np.testing.assert_array_equal(second.read().shape.vertices, make_random_clouds(1, 3, seed=1)[0])
    assert [file.name for file in second.content.files] == ["b/m.gltf", "b/the data.bin"]
    assert first.read().digest != second.read().digest
    with pytest.raises(InputError, match=r"c/m\.gltf.*the data\.bin"):
        without_buffer.read()


def test_single_shape_file_is_indexed(tmp_path):
    dataset_index = index_source(write_dataset(tmp_path, ["a.off", "b.off"]) / "b.off")
    assert get_labels_and_splits(dataset_index) == {"b.off": (None, None)}
    assert dataset_index.shape_refs[0].read().shape.vertices.max() == 2


@pytest.mark.parametrize("pattern", ["{set}/{label}/train/a.off", "{set}/test/{label}/a.off", "{set}/{label}/a.off"])
def test_sibling_datasets_are_not_classes(tmp_path, pattern):
    write_dataset(
        tmp_path, [pattern.format(set=name, label=label) for name in ("cad", "scans") for label in ("bed", "cup")]
    )
    with pytest.raises(InputError, match="--variant:\n  cad\n  scans\n"):
        index_source(tmp_path)
    selected_index = index_source(tmp_path, "Scans")
    assert (selected_index.classes, len(selected_index.shape_refs), selected_index.ignored_file_counts) == (
        ["bed", "cup"],
        2,
        {".off": 2},
    )
    assert index_source(tmp_path, "classes").classes == ["cad", "scans"]


def test_variant_is_rejected_for_a_single_dataset(tmp_path):
    with pytest.raises(InputError, match="Leave --variant out"):
        write_and_index_dataset(tmp_path, ["a/1.off", "b/1.off"], "a")


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({}, "gone", "no such file or directory"),
        ({".DS_Store": ""}, "", "is empty"),
        ({"a.jpg": "", "README.txt": "Hello"}, "", r"no shapes, only 1 \.jpg, 1 \.txt"),
        ({"a/1.fbx": ""}, "", r"only 1 \.fbx.*Blender"),
        ({"set.zip": ""}, "", r"pass set\.zip itself"),
        ({"a.rar": ""}, "a.rar", "not a shape file"),
        ({".v2g-store": ""}, "", "store of v2g's artifacts"),
    ],
)
def test_source_without_shapes_reports_the_cause(tmp_path, files, source, message):
    with pytest.raises(InputError, match=message):
        index_source(write_dataset(tmp_path, files) / source)


@pytest.mark.parametrize("source", ["set", "set.tar.gz"])
def test_gzipped_shape_files_are_indexed(tmp_path, source):
    texts = {"a/1.off.gz": make_off_text(), "b/2.TXT.GZ": format_table(make_random_clouds(1)[0])}
    texts |= {"b/about.txt.gz": "Scanned by a colleague\n", "b/run.log.gz": "1 2 3\n"}
    files = {name: gzip.compress(text.encode()) for name, text in texts.items()}
    dataset_index = write_and_index_dataset(tmp_path / source, files)
    assert get_labels_and_splits(dataset_index) == {"a/1.off.gz": ("a", None), "b/2.TXT.GZ": ("b", None)}
    assert dataset_index.ignored_file_counts == {".gz": 1, ".txt.gz": 1}
    assert [len(shape_ref.read().shape.vertices) for shape_ref in dataset_index.shape_refs] == [4, 8]
