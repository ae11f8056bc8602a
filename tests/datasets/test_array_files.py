import json
import pickle
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.datasets.builders import (
    encode_hdf5,
    encode_npy,
    get_labels_and_splits,
    make_off_text,
    make_random_clouds,
    write_and_index_dataset,
    write_dataset,
)
from v2gcli.datasets import batched_arrays
from v2gcli.datasets.layout_detection import index_source
from v2gcli.errors import InputError

MODELNET = {
    "set/ply_data_train0.h5": encode_hdf5(data=make_random_clouds(2), label=[[1], [0]]),
    "set/ply_data_test0.h5": encode_hdf5(data=make_random_clouds(2, seed=1), label=[[0], [0]]),
    "set/ply_data_train_0_id2file.json": json.dumps(["bed/1.ply", "tub/1.ply"]),
    "set/shape_names.txt": "tub\r\nbed\r\n\r\n",
    "set/train_files.txt": "data/stale/ply_data_train0.h5\n",
    "set/test_files.txt": "data/stale/ply_data_test0.h5\n",
}


def read_all_points(dataset_index):
    return np.stack([shape_ref.read().shape.vertices for shape_ref in dataset_index.shape_refs])


@pytest.mark.parametrize("source", ["set", "set.zip", "set.tar", "set.tar.xz"])
def test_modelnet_hdf5_is_indexed(tmp_path, source):
    dataset_index = write_and_index_dataset(tmp_path / source, MODELNET)
    assert get_labels_and_splits(dataset_index) == {
        "set/ply_data_test0.h5[0]": ("tub", "test"),
        "set/ply_data_test0.h5[1]": ("tub", "test"),
        "bed/1.ply": ("bed", "train"),
        "tub/1.ply": ("tub", "train"),
    }
    assert (dataset_index.classes, dataset_index.up, dataset_index.ignored_file_counts, dataset_index.messages) == (
        ["tub", "bed"],
        "y",
        {},
        [],
    )
    np.testing.assert_array_equal(
        read_all_points(dataset_index), np.concatenate([make_random_clouds(2, seed=1), make_random_clouds(2)])
    )
    assert len(pickle.dumps(dataset_index.shape_refs[0].read)) < 1000


def test_single_array_file_is_indexed_without_its_siblings(tmp_path):
    dataset_index = index_source(write_dataset(tmp_path, MODELNET) / "set/ply_data_train0.h5")
    assert list(get_labels_and_splits(dataset_index).values()) == [("1", "train"), ("0", "train")]
    assert "shape_names.txt" in dataset_index.messages[0]


def test_file_may_name_its_classes_and_its_up_axis(tmp_path):
    dataset_index = write_and_index_dataset(
        tmp_path, {"ply_data.h5": encode_hdf5({"up": "z"}, data=make_random_clouds(2), label=[b"nut", b"bolt"])}
    )
    assert ([shape_ref.label for shape_ref in dataset_index.shape_refs], dataset_index.up) == (["nut", "bolt"], "z")


def test_lists_are_checked_against_the_files(tmp_path):
    dataset_index = write_and_index_dataset(tmp_path, MODELNET | {"set/test_files.txt": "data/ply_data_test1.h5"})
    assert "ply_data_test0.h5" in dataset_index.messages[0]
    with pytest.raises(InputError, match=r"ply_data_test1\.h5: set/test_files\.txt names it"):
        dataset_index.shape_refs[-1].read()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"set/ply_data_test0.h5": encode_hdf5(data=make_random_clouds(2), label=[0])}, r"test0\.h5: labels of shape"),
        ({"set/ply_data_test0.h5": encode_hdf5(data=make_random_clouds(2), label=[0, 0.5])}, "neither integers"),
        ({"set/shape_names.txt": "tub\n"}, r"label 1 is out of range, as set/shape_names\.txt"),
        ({"set/shape_names.txt": "tub\ntub\n"}, "several lines"),
        ({"set/ply_data_train_0_id2file.json": "[1"}, "not a JSON list of 2 names"),
        ({"set/chair/a.off": make_off_text()}, "both labelled point-cloud arrays"),
    ],
)
def test_invalid_dataset_is_rejected(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        write_and_index_dataset(tmp_path, MODELNET | change)


@pytest.mark.parametrize(
    "content", [MODELNET["set/ply_data_test0.h5"][:900], encode_hdf5(data=make_random_clouds(2, 32, 32))], ids=len
)
def test_corrupt_or_non_cloud_array_file_fails_when_read(tmp_path, content):
    dataset_index = write_and_index_dataset(tmp_path, MODELNET | {"set/ply_data_test0.h5": content})
    assert (len(dataset_index.shape_refs), dataset_index.ignored_file_counts) == (3, {})
    with pytest.raises(InputError, match=r"set/ply_data_test0\.h5"):
        dataset_index.shape_refs[-1].read()


def test_channels_first_array_with_a_custom_key_is_read(tmp_path):
    data = make_random_clouds(2, 32)
    dataset_index = write_and_index_dataset(tmp_path, {"a.h5": encode_hdf5(scans=data.swapaxes(1, 2), Labels=[3, 4])})
    np.testing.assert_array_equal(read_all_points(dataset_index), data)
    assert dataset_index.classes == ["3", "4"]


def test_nan_fails_only_its_own_sample(tmp_path):
    data = make_random_clouds(2)
    data[1, 3, 0] = np.nan
    good, bad = write_and_index_dataset(tmp_path, {"a.h5": encode_hdf5(data=data)}).shape_refs
    assert len(good.read().shape.vertices) == 8
    with pytest.raises(InputError, match=r"a\.h5\[1\]: point 4 is at \(nan"):
        bad.read()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("pair", [("train_data", "train_label"), ("X_train", "y_train"), ("train", "train_labels")])
def test_npy_array_is_paired_with_its_label_file(tmp_path, monkeypatch, order, pair):
    monkeypatch.setattr(batched_arrays, "_BLOCK_BYTES", (400, 400))
    data = np.asarray(make_random_clouds(5, channels=6), order=order)
    dataset_index = write_and_index_dataset(
        tmp_path / "set.zip", {f"{pair[0]}.npy": encode_npy(data), f"{pair[1]}.npy": encode_npy([2, 10, 2, 2, -1])}
    )
    assert list(get_labels_and_splits(dataset_index).values()) == [
        (label, "train") for label in ("2", "10", "2", "2", None)
    ]
    assert (dataset_index.classes, dataset_index.ignored_file_counts) == (["2", "10"], {})
    np.testing.assert_array_equal(read_all_points(dataset_index), data[..., :3])


@pytest.mark.parametrize(("budget", "shuffle"), [(2**20, True), (2000, False)])
def test_each_chunk_is_decompressed_once_within_the_memory_budget(tmp_path, monkeypatch, budget, shuffle):
    monkeypatch.setattr(batched_arrays, "_BLOCK_BYTES", (1, 2**20))
    monkeypatch.setattr(batched_arrays, "BLOCK_CACHE_BYTES", budget)
    shape_refs = write_and_index_dataset(
        tmp_path / "set.zip", {"a.h5": encode_hdf5(chunk_rows=8, data=make_random_clouds(64))}
    ).shape_refs
    monkeypatch.setattr(batched_arrays, "_block_cache", batched_arrays._BlockCache())
    reads, read = [], batched_arrays.LazyArray.read_rows
    monkeypatch.setattr(
        batched_arrays.LazyArray, "read_rows", lambda self, *span: reads.append(span) or read(self, *span)
    )
    order = random.Random(0).sample(range(64), 64) if shuffle else list(range(64))
    with ThreadPoolExecutor(4 if shuffle else 1) as pool:
        points = list(pool.map(lambda row: shape_refs[row].read().shape.vertices, order))
    np.testing.assert_array_equal(points, make_random_clouds(64)[order])
    assert sorted(reads) == [(start, start + 8) for start in range(0, 64, 8)]
    assert sum(block.nbytes for block in batched_arrays._block_cache._blocks.values()) <= budget


@pytest.mark.parametrize("source", ["set", "h5_files.zip"])
def test_scanobjectnn_variant_is_selected(tmp_path, source):
    directories = [
        name + end for name in ("main_split", "split1", "split2", "split3", "split4") for end in ("", "_nobg")
    ]
    endings = ["", "_augmented25_norot", "_augmented25rot", "_augmentedrot", "_augmentedrot_scale75"]
    names = [
        f"h5_files/{directory}/{split}_objectdataset{ending}.h5"
        for directory in directories
        for split in ("training", "test")
        for ending in endings
    ]
    other_file = encode_hdf5(data=make_random_clouds(2), label=[1, 2], mask=np.ones((2, 8)))
    selected_file = encode_hdf5(data=make_random_clouds(3, 2048), label=np.int32([0, 14, 4]), mask=-np.ones((3, 2048)))
    files = {
        name: selected_file if re.search(r"main_split/\w+_objectdataset\.h5", name) else other_file for name in names
    }
    path = write_dataset(tmp_path / source, files)
    with pytest.raises(InputError, match=r"(?s)50 data sets.*main_split_nobg/objectdataset_augmentedrot_scale75"):
        index_source(path)
    with pytest.raises(InputError, match="more than one variant"):
        index_source(path, "objectdataset")
    for inner in ["", "h5_files", "h5_files/main_split"] if path.is_dir() else [""]:
        dataset_index = index_source(path / inner, "main_split/objectdataset")
        expected = [(label, split) for split in ("test", "train") for label in ("bag", "toilet", "chair")]
        assert list(get_labels_and_splits(dataset_index).values()) == expected
        assert (dataset_index.layout, dataset_index.up, dataset_index.parts, len(dataset_index.classes)) == (
            "ScanObjectNN",
            "y",
            [],
            15,
        )
        assert dataset_index.ignored_file_counts == {".h5": 8 if "main" in inner else 98}
        np.testing.assert_array_equal(dataset_index.shape_refs[1].read().shape.vertices, make_random_clouds(3, 2048)[1])


def test_shapenet_parts_may_be_called_seg(tmp_path):
    parts = np.array([[0, 1, 2, 3] * 2, [12, 13, 14, 15] * 2])
    dataset_index = write_and_index_dataset(
        tmp_path, {"train0.h5": encode_hdf5(data=make_random_clouds(2), label=[[0], [4]], seg=parts)}
    )
    assert (dataset_index.layout, len(dataset_index.parts)) == ("ShapeNetPart HDF5", 50)
    np.testing.assert_array_equal([shape_ref.read().parts for shape_ref in dataset_index.shape_refs], parts)


def test_scannet10_is_detected_inside_pointda(tmp_path):
    data = make_random_clouds(2, 2048, 6)
    files = {f"scannet/{split}_0.h5": encode_hdf5(data=data, label=[0, 9]) for split in ("train", "test")}
    write_dataset(tmp_path, files | {f"modelnet/{label}/train/a.npy": encode_npy(data[0]) for label in ("bed", "sofa")})
    with pytest.raises(InputError, match="modelnet\n  scannet"):
        index_source(tmp_path)
    dataset_index = index_source(tmp_path, "scannet")
    assert (dataset_index.layout, dataset_index.up) == ("ScanNet10", "y")
    assert get_labels_and_splits(dataset_index)["scannet/test_0.h5[1]"] == ("table", "test")
    np.testing.assert_array_equal(read_all_points(dataset_index)[:2], data[..., :3])


@pytest.mark.parametrize("second", [(0, 1, 2), (2, 3, 4)])
def test_custom_part_labels_are_numbered_across_classes(tmp_path, second):
    array_file = encode_hdf5(data=make_random_clouds(3, 3), label=[0, 1, 1], pid=[(0, 1, 1), second, (-1, *second[1:])])
    dataset_index = write_and_index_dataset(tmp_path, {"a.h5": array_file, "shape_names.txt": "cup\nfan\n"})
    assert [label for label, _ in dataset_index.parts] == ["cup", "cup", "fan", "fan", "fan"]
    assert [shape_ref.read().parts.tolist() for shape_ref in dataset_index.shape_refs[:2]] == [[0, 1, 1], [2, 3, 4]]
    assert (dataset_index.points, dataset_index.views) == (2048, 16)
    with pytest.raises(InputError, match=r"a\.h5\[2\]: point 1 has the part label -1"):
        dataset_index.shape_refs[2].read()


@pytest.mark.parametrize(("values", "labels"), [([3, 5], ["3", "5"]), ([0.5, 1.5], [None, None])])
def test_y_array_gives_labels_only_if_integer(tmp_path, values, labels):
    np.savez(tmp_path / "set.npz", X=make_random_clouds(2, 64), y=values)
    assert [shape_ref.label for shape_ref in index_source(tmp_path).shape_refs] == labels


def test_points_are_distinguished_from_normals_by_key(tmp_path):
    dataset_index = write_and_index_dataset(
        tmp_path,
        {"a.h5": encode_hdf5(normal=make_random_clouds(2, seed=1), point_cloud=make_random_clouds(2), label=[0, 1])},
    )
    np.testing.assert_array_equal(read_all_points(dataset_index), make_random_clouds(2))
