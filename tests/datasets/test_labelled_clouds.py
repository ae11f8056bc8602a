"""Pointcept's sample directories, and `.seg` side files."""

import json

import numpy as np
import pytest

import v2gcli
from tests.datasets.builders import (
    encode_npy,
    format_table,
    get_labels_and_splits,
    make_random_clouds,
    write_and_index_dataset,
    write_dataset,
)
from v2gcli.datasets.layout_detection import index_source
from v2gcli.datasets.merged_index import index_sources
from v2gcli.datasets.sources import list_source_files
from v2gcli.errors import InputError
from v2gcli.inference.inputs import list_shapes_in_paths
from v2gcli.store import arrays

POINTS, NORMALS = make_random_clouds(2, 4)
COLOURS = np.uint8([[255, 0, 0], [0, 255, 0], [0, 0, 255], [51, 51, 51]])


def make_pointcept_files(directory, segment=None, points=POINTS):
    columns = {"coord": points, "color": COLOURS, "normal": NORMALS, "strength": [[0.0], [0.25], [0.5], [1.0]]}
    columns |= {} if segment is None else {"segment": segment}
    return {f"{directory}/{name}.npy": encode_npy(values) for name, values in columns.items()}


def read_part_names(dataset_index):
    return [[dataset_index.parts[part][1] for part in ref.read().parts] for ref in dataset_index.shape_refs]


@pytest.mark.parametrize("source", ["set", "set.zip"])
def test_pointcept_directory_is_one_labelled_cloud(tmp_path, source):
    files = make_pointcept_files("train/a", [2, 2, 7, -1]) | make_pointcept_files("val/b", [[0], [2], [7], [7]])
    dataset_index = write_and_index_dataset(tmp_path / source, files | make_pointcept_files("test/c"))
    assert get_labels_and_splits(dataset_index) == {
        "train/a/coord.npy": ("object", "train"),
        "val/b/coord.npy": ("object", "val"),
    }
    assert read_part_names(dataset_index) == [["#2", "#2", "#7", "#-1"], ["#0", "#2", "#7", "#7"]]
    np.testing.assert_array_equal(dataset_index.shape_refs[0].read().shape.vertices, POINTS)
    assert "no part labels: test/c/coord.npy" in dataset_index.messages[-1]


def test_s3dis_areas_are_not_classes(tmp_path):
    files = make_pointcept_files("Area_1/office", [0] * 4) | make_pointcept_files("Area_2/hall", [1] * 4)
    assert write_and_index_dataset(tmp_path, files).parts == [("object", "#0"), ("object", "#1")]


@pytest.mark.parametrize(
    ("directories", "labels"), [(["a", "b"], [None, None]), (["car/1", "car/2", "van/1"], ["car", "car", "van"])]
)
def test_sample_directories_are_not_classes(tmp_path, directories, labels):
    for directory in directories:
        write_dataset(tmp_path, make_pointcept_files(directory))
    expected_names = [f"{directory}/coord.npy" for directory in directories]
    dataset_index = index_source(tmp_path)
    assert [(ref.name, ref.label) for ref in dataset_index.shape_refs] == list(zip(expected_names, labels, strict=True))
    assert dataset_index.ignored_file_counts == {}
    assert [ref.name for ref in list_shapes_in_paths([tmp_path])] == [str(tmp_path / name) for name in expected_names]
    for pattern in ("*", f"{directories[0]}/*"):
        glob_refs = [ref for index in index_sources(sorted(tmp_path.glob(pattern))) for ref in index.shape_refs]
        assert [ref.label for ref in glob_refs] == (labels if pattern == "*" else [None])


@pytest.mark.parametrize("source", ["", "labels.csv"])
def test_label_table_may_name_a_sample_directory(tmp_path, source):
    write_dataset(tmp_path, make_pointcept_files("s/a") | {"labels.csv": "file,label\ns/a,car\n"})
    assert get_labels_and_splits(index_source(tmp_path / source)) == {"s/a/coord.npy": ("car", None)}
    assert "s/a/color.npy" in dict(list_source_files(tmp_path / source))


@pytest.mark.parametrize(
    ("cloud", "labels", "classes"),
    [
        ("{}/points/s.pts", "{}/points_label/s.seg", ["box"]),
        ("set/{}/points/s.pts", "set/{}/points_label/s.seg", ["box", "cup"]),
        ("{}/s.xyz", "{}/s.seg", ["box", "cup"]),
    ],
)
def test_seg_files_label_custom_categories(tmp_path, cloud, labels, classes):
    for name in classes:
        write_dataset(tmp_path, {cloud.format(name): format_table(POINTS), labels.format(name): "1\n3\r\n3\n2"})
    dataset_index = index_source(tmp_path)
    assert dataset_index.parts == [(name, f"#{number}") for name in classes for number in (1, 2, 3)]
    assert [ref.read().parts.tolist() for ref in dataset_index.shape_refs] == [[0, 2, 2, 1], [3, 5, 5, 4]][
        : len(classes)
    ]
    assert dataset_index.ignored_file_counts == {}


def test_split_lists_apply_to_custom_categories(tmp_path):
    for split in ("train", "test"):
        files = {f"box/points/{split}1.pts": format_table(POINTS), f"box/points_label/{split}1.seg": "1\n1\n2\n2\n"}
        files[f"train_test_split/shuffled_{split}_file_list.json"] = json.dumps([f"shape_data/box/{split}1"])
        write_dataset(tmp_path, files)
    assert list(get_labels_and_splits(index_source(tmp_path)).values()) == [("box", "test"), ("box", "train")]


def test_seg_file_labels_the_polygons_of_a_mesh(tmp_path):
    mesh = "OFF\n5 2 0\n0 0 0\n1 0 0\n1 1 0\n0 1 0\n0 0 1\n4 0 1 2 3\n3 0 1 4\n"
    assert read_part_names(write_and_index_dataset(tmp_path, {"a.off": mesh, "a.seg": "5\n9\n"})) == [
        ["#5", "#5", "#9"]
    ]


def test_labels_and_attributes_of_invalid_points_are_dropped(tmp_path):
    points = np.where(np.arange(4)[:, None] == 1, np.nan, POINTS)
    dataset_index = write_and_index_dataset(tmp_path, make_pointcept_files("a", [0, 1, 2, 3], points))
    assert read_part_names(dataset_index) == [["#0", "#2", "#3"]]
    shape = dataset_index.shape_refs[0].read().shape
    assert shape.point_labels.tolist() == [0, 2, 3]
    np.testing.assert_allclose(shape.attributes["colour"], [[1, 0, 0], [0, 0, 1], [0.2] * 3], atol=1e-6)


@pytest.mark.parametrize("source", ["set", "set.tar.gz"])
def test_pointcept_arrays_become_attributes(tmp_path, source):
    files = make_pointcept_files("a") | make_pointcept_files("b") | {"b/normal.npy": encode_npy(NORMALS[:2])}
    valid_ref, invalid_ref = list_shapes_in_paths([write_dataset(tmp_path / source, files)])
    attributes = valid_ref.read().attributes
    np.testing.assert_allclose(attributes["colour"], COLOURS / 255, atol=1e-6)
    np.testing.assert_allclose(attributes["normal"], NORMALS / np.linalg.norm(NORMALS, axis=1)[:, None], atol=1e-6)
    np.testing.assert_allclose(np.sinh(attributes["intensity"][:, 0] * np.arcsinh(65535)), [0, 0.25, 0.5, 1], atol=1e-5)
    with pytest.raises(InputError, match=r"b/normal\.npy: its shape is \(2, 3\), but coord\.npy needs \(4, 3\)"):
        invalid_ref.read()


@pytest.mark.parametrize(
    ("segment", "message"),
    [
        (None, "missing"),
        ([0, 1], "2 part labels for the 4 points"),
        ([0, 1, 0.5, 1], r"label 3 is 0\.5"),
        (np.zeros((4, 2)), r"shape \(4, 2\)"),
        (list("abcd"), "array of numbers"),
    ],
)
def test_invalid_label_file_fails_only_its_sample(tmp_path, segment, message):
    files = make_pointcept_files("a", [0] * 4) | make_pointcept_files("b", segment)
    valid_ref, invalid_ref = write_and_index_dataset(tmp_path, files).shape_refs
    assert valid_ref.read().parts.tolist() == [0] * 4
    with pytest.raises(InputError, match=rf"b/segment\.npy.*{message}"):
        invalid_ref.read()


@pytest.mark.slow
def test_import_stores_each_points_label(tmp_path):
    for name, points in zip(("train/a", "test/b"), make_random_clouds(2, 128), strict=True):
        points[:, 0] += np.repeat([-4, 4], 64)
        files = {"coord.npy": encode_npy(points), "segment.npy": encode_npy(np.repeat([3, 8], 64))}
        write_dataset(tmp_path / "set" / name, files)
    shapes = v2gcli.import_shapes(tmp_path / "set", points=64, artifacts=tmp_path / "store")
    assert shapes.info.parts == [["object", "#3"], ["object", "#8"]]
    points, parts = (arrays.open_array(shapes.path, name)[:] for name in ("points", "parts"))
    np.testing.assert_array_equal(parts, points[..., 0] > 0)
