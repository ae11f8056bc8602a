import json
from collections import Counter

import numpy as np
import pytest

from tests.datasets.builders import (
    encode_hdf5,
    format_table,
    get_labels_and_splits,
    make_random_clouds,
    write_and_index_dataset,
    write_dataset,
)
from v2gcli.datasets.layout_detection import index_source
from v2gcli.errors import InputError

POINTS = make_random_clouds(1, 3, 6)[0]
# Split, synset, class number, labels within the category, and labels from 0 to 49.
SHAPES = [
    ("train", "02691156", 0, [1, 2, 4], [0, 1, 3]),
    ("val", "03001627", 4, [1, 3, 4], [12, 14, 15]),
    ("test", "04379243", 15, [3, 1, 2], [49, 47, 48]),
]
TEXT_RELEASE = "shapenetcore_partanno_segmentation_benchmark_v0"


def make_shapenet_part_files(release):
    files = {}
    for split, synset, label, local_labels, global_labels in SHAPES:
        if release == "hdf5":
            array_file = encode_hdf5(
                data=[POINTS[:, :3]] * 2, label=[[label]] * 2, pid=np.array([global_labels] * 2, np.uint8)
            )
            files[f"hdf5_data/ply_data_{split}0.h5"] = array_file
            continue
        files[f"train_test_split/shuffled_{split}_file_list.json"] = json.dumps([f"shape_data/{synset}/x"])
        if release == "normal":
            files[f"{synset}/x.txt"] = format_table(np.column_stack([POINTS, global_labels]))
        else:
            files[f"{synset}/points/x.pts"] = format_table(POINTS[:, :3])
            files[f"{synset}/points_label/x.seg"] = "\n".join(map(str, local_labels))
    return files


@pytest.mark.parametrize("release", ["v0", "normal", "hdf5"])
def test_shapenet_parts_releases_agree(tmp_path, release):
    dataset_index = write_and_index_dataset(tmp_path / "set.zip", make_shapenet_part_files(release))
    actual = {
        shape_ref.label: (shape_ref.split, shape_ref.read().parts.tolist()) for shape_ref in dataset_index.shape_refs
    }
    assert actual == {
        "airplane": ("train", [0, 1, 3]),
        "chair": ("train", [12, 14, 15]),
        "table": ("test", [49, 47, 48]),
    }
    assert [dataset_index.classes[number] for number in (0, 4, 15)] == ["airplane", "chair", "table"]
    assert list(Counter(label for label, _ in dataset_index.parts).values()) == [*map(int, "4224433242623333")]
    assert (dataset_index.up, dataset_index.points, dataset_index.views, dataset_index.ignored_file_counts) == (
        "y",
        2048,
        16,
        {},
    )
    np.testing.assert_allclose(dataset_index.shape_refs[0].read().shape.vertices, POINTS[:, :3], atol=1e-6)


@pytest.mark.parametrize(
    ("release", "name", "content", "message"),
    [
        ("v0", "02691156/points_label/x.seg", None, "missing"),
        ("v0", "02691156/points_label/x.seg", "2\n2\n", "2 part labels for 3 points"),
        ("v0", "02691156/points_label/x.seg", "1\n2\n5\n", "label 5, out of the range 1 to 4"),
        ("v0", "02691156/points_label/x.seg", "0\n1\n2\n", "label 0, out of the range 1 to 4"),
        (
            "normal",
            "02691156/x.txt",
            format_table(np.column_stack([POINTS, [0, 1, 4]])),
            "label 4, out of the range 0 to 3",
        ),
        ("normal", "02691156/x.txt", format_table(POINTS), "6 columns"),
    ],
)
def test_bad_part_labels_are_named(tmp_path, release, name, content, message):
    files = {name: data for name, data in (make_shapenet_part_files(release) | {name: content}).items() if data}
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        write_and_index_dataset(tmp_path, files).shape_refs[0].read()


def test_shapenet_parts_lists_are_checked_against_its_files(tmp_path):
    files = make_shapenet_part_files("normal")
    files["02691156/y.txt"] = files.pop("02691156/x.txt")
    dataset_index = write_and_index_dataset(tmp_path, files)
    assert "02691156/y.txt" in dataset_index.messages[0]
    with pytest.raises(InputError, match=r"02691156/x: .*train_file_list\.json names it"):
        dataset_index.shape_refs[0].read()


def test_resampled_modelnet_has_two_variants(tmp_path):
    files = dict.fromkeys(["night_stand/night_stand_0001.txt", "cup/cup_0001.txt"], format_table(POINTS, ","))
    files |= {"modelnet10_shape_names.txt": "night_stand\n", "modelnet10_test.txt": "night_stand_0001\n"}
    files |= {"modelnet40_shape_names.txt": "night_stand\ncup\n", "modelnet40_train.txt": "cup_0001\ncup_0002\n"}
    write_dataset(tmp_path, files)
    with pytest.raises(InputError, match="modelnet10\n  modelnet40"):
        index_source(tmp_path)
    ten, forty = index_source(tmp_path, "modelnet10"), index_source(tmp_path, "modelnet40")
    assert (get_labels_and_splits(ten), ten.up) == ({"night_stand/night_stand_0001.txt": ("night_stand", "test")}, "y")
    assert "cup/cup_0001.txt" in ten.messages[0]
    assert forty.classes == ["night_stand", "cup"]
    np.testing.assert_allclose(forty.shape_refs[0].read().shape.vertices, POINTS[:, :3], atol=1e-6)
    with pytest.raises(InputError, match=r"cup/cup_0002\.txt: modelnet40_train\.txt names it"):
        forty.shape_refs[1].read()


def test_shapenet_core_is_indexed(tmp_path):
    mesh = "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n"
    dataset_index = write_and_index_dataset(
        tmp_path, {"03001627/a/models/model_normalized.obj": mesh, "03001627/b/models/m.json": ""}
    )
    assert (list(get_labels_and_splits(dataset_index).values()), dataset_index.up) == ([("chair", None)], "y")
    assert "03001627/b" in dataset_index.messages[0]
    alone = index_source(tmp_path / "03001627")
    assert (get_labels_and_splits(alone), alone.up) == ({"a/models/model_normalized.obj": ("chair", None)}, "y")


@pytest.mark.parametrize(
    ("source", "variant", "layout", "up", "splits", "classes", "parts"),
    [
        ("ModelNet10-subset.zip", None, "ModelNet", "z", {"train": 800, "test": 400}, 10, 0),
        ("modelnet40_hdf5", None, "ModelNet HDF5", "y", {"train": 9843, "test": 2468}, 40, 0),
        ("coseg.zip", None, "labelled meshes", "y", {"train": 758, "test": 134}, 3, 11),
        ("layout-samples.zip", "ModelNet40", "ModelNet", "z", {"train": 9, "test": 1}, 5, 0),
        ("layout-samples.zip", "psb", "labelled meshes", "y", {None: 3}, 1, 5),
        ("layout-samples.zip", "ShapeNetCore.v2", "ShapeNetCore", "y", {None: 3}, 3, 0),
        ("layout-samples.zip", TEXT_RELEASE, "ShapeNetPart", "y", {"train": 16}, 16, 50),
    ],
)
@pytest.mark.slow
def test_real_datasets_are_indexed(real_data, source, variant, layout, up, splits, classes, parts):
    dataset_index = index_source(real_data / source, variant)
    assert (dataset_index.layout, dataset_index.up, len(dataset_index.classes), len(dataset_index.parts)) == (
        layout,
        up,
        classes,
        parts,
    )
    assert Counter(shape_ref.split for shape_ref in dataset_index.shape_refs) == splits
    for shape_ref in dataset_index.shape_refs[:: 1 + len(dataset_index.shape_refs) // 20]:
        sample = shape_ref.read()
        assert len(sample.shape.vertices) > 3
        if parts:
            assert len(sample.parts) == len(sample.shape.faces if sample.shape.is_mesh else sample.shape.vertices)
            assert {dataset_index.parts[part][0] for part in set(sample.parts)} == {shape_ref.label}


@pytest.mark.slow
def test_real_sibling_releases_are_variants(real_data):
    source = real_data / "layout-samples.zip"
    with pytest.raises(InputError, match="holds 6 data sets"):
        index_source(source)
    with pytest.raises(InputError, match="modelnet40_normal_resampled/modelnet10"):
        index_source(source, "modelnet40_normal_resampled")
    assert len(index_source(source, "modelnet40_normal_resampled/modelnet10").shape_refs) == 3991 + 908
    for release in (TEXT_RELEASE, f"{TEXT_RELEASE}_normal"):
        table = index_source(source, release).shape_refs[-1].read()
        # In both releases the top, the part that lies highest, is number 47.
        heights = {part: table.shape.vertices[table.parts == part, 1].mean() for part in set(table.parts)}
        assert max(heights, key=heights.get) == 47
