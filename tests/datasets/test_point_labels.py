"""Part labels from a field of the files, and the crops of large clouds."""

import shutil

import numpy as np
import pytest

import v2gcli
from tests.datasets.scenes import GROUND, ORIGIN, ROOF, make_scene, write_las, write_text_cloud
from v2gcli.datasets.index import compute_part_labels
from v2gcli.datasets.layout_detection import index_source
from v2gcli.datasets.point_labels import attach_field_labels
from v2gcli.datasets.scene_crops import crop_large_clouds
from v2gcli.errors import InputError
from v2gcli.geometry import crops
from v2gcli.io.ply import write_ply
from v2gcli.stages.import_shapes import resolve_auxiliary_shapes
from v2gcli.store import arrays
from v2gcli.store.artifact import SamplingConfig
from v2gcli.structures.shape import Shape

POINTS, LABELS = make_scene(200)
SAMPLING = SamplingConfig(points=64)


def index_with_labels(path, point_labels=None):
    return attach_field_labels([index_source(path)], point_labels, is_required=True)[0]


def read_numbers(dataset_index, shape_ref):
    return compute_part_labels(dataset_index.parts)[shape_ref.read().parts]


def test_a_label_field_is_imported_with_its_own_numbers_and_no_class_directory(tmp_path):
    for split in ("train", "test"):
        write_text_cloud(tmp_path / f"data/{split}/a.txt", POINTS, label=LABELS)
    shapes = v2gcli.import_shapes(tmp_path / "data", points=200)
    assert shapes.info.parts == [["object", "#2"], ["object", "#6"]]
    heights, parts = arrays.open_array(shapes.path, "points")[:][..., 2], arrays.open_array(shapes.path, "parts")[:]
    np.testing.assert_array_equal(parts, heights > 0)
    assert v2gcli.import_shapes(tmp_path / "data", points=200, point_labels="none").info.parts == []


def test_a_classification_dataset_ignores_the_classification_field(tmp_path):
    for name in ("car/1", "car/2", "van/1", "van/2"):
        write_las(tmp_path / f"data/{name}.las", *make_scene(200, seed=int(name[-1]) + ord(name[0])))
    shapes = v2gcli.import_shapes(tmp_path / "data")
    assert (shapes.info.parts, shapes.info.points, shapes.info.crop_size) == ([], 1024, 0)
    assert shapes.key == v2gcli.import_shapes(tmp_path / "data", point_labels="none").key
    assert index_with_labels(tmp_path / "data", "auto").parts == [
        (name, part) for name in ("car", "van") for part in ("#2", "#6")
    ]


def test_objects_with_one_label_each_stay_unlabelled(tmp_path):
    for number in (GROUND, ROOF):
        write_las(tmp_path / f"{number}.las", POINTS, np.full(len(POINTS), number))
    assert index_with_labels(tmp_path).parts == []


def test_the_named_field_is_read_and_a_missing_one_lists_the_fields(tmp_path):
    path = write_text_cloud(tmp_path / "a.txt", POINTS, label=LABELS, kind=LABELS + 10)
    dataset_index = index_with_labels(path, "kind")
    np.testing.assert_array_equal(read_numbers(dataset_index, dataset_index.shape_refs[0]), LABELS + 10)
    with pytest.raises(InputError, match=r"no field.*typo.*kind"):
        index_with_labels(path, "typo")


def test_negative_labels_and_las_class_zero_are_unlabelled(tmp_path):
    write_text_cloud(tmp_path / "a.txt", POINTS[:4], label=np.array([0, 3, -100, -1]))
    write_las(tmp_path / "b.las", POINTS[:4], np.array([0, 3, 3, 0]))
    write_text_cloud(tmp_path / "c.txt", POINTS[:4])
    dataset_index = index_with_labels(tmp_path)
    numbers = [read_numbers(dataset_index, shape_ref).tolist() for shape_ref in dataset_index.shape_refs[:2]]
    assert numbers == [[0, 3, -1, -1], [-1, 3, 3, -1]]
    assert [shape_ref.label for shape_ref in dataset_index.shape_refs] == ["object", "object", None]


def test_the_face_labels_of_an_exported_mesh_are_read(tmp_path):
    write_ply(tmp_path / "a.ply", POINTS[:4], np.array([[0, 1, 2], [1, 2, 3]]), labels=np.array([9, 4]))
    dataset_index = index_with_labels(tmp_path)
    assert read_numbers(dataset_index, dataset_index.shape_refs[0]).tolist() == [9, 4]


@pytest.mark.parametrize("suffix", ["las", "txt", "zip"])
def test_one_tile_is_cropped_and_split_in_space(tmp_path, suffix):
    points, labels = make_scene()
    path = write_las(tmp_path / "data/tile.las", points, labels)
    if suffix == "txt":
        path = write_text_cloud(tmp_path / "tile.txt", points, label=labels)
    elif suffix == "zip":
        path = tmp_path / shutil.make_archive(tmp_path / "tiles", "zip", path.parent)
    (dataset_index,), sampling = crop_large_clouds([index_with_labels(path)], SAMPLING, None, is_auxiliary=False)
    assert sampling.crop_size == pytest.approx(np.sqrt(4 * 64 / (6000 / (60 * 48))), rel=0.15)
    labelled_points = {"train": [], "test": []}
    for shape_ref in dataset_index.shape_refs:
        vertices, numbers = shape_ref.read().shape.vertices, read_numbers(dataset_index, shape_ref)
        assert np.ptp(vertices, axis=0)[:2].max() <= sampling.crop_size
        np.testing.assert_array_equal(numbers[numbers >= 0], np.where(vertices[numbers >= 0, 2] > 2, ROOF, GROUND))
        labelled_points[shape_ref.split].append(vertices[numbers >= 0])
    train_points, test_points = map(np.concatenate, labelled_points.values())
    assert train_points[:, 0].max() + 0.5 < test_points[:, 0].min()
    assert len(np.unique(train_points, axis=0)) > 0.75 * len(points)
    assert len(np.unique(test_points, axis=0)) == len(test_points) > 0.1 * len(points)


@pytest.mark.slow
def test_an_auxiliary_tile_is_cropped_at_the_training_size_and_has_no_given_split(tmp_path):
    from v2gcli.config.settings import EvalSettings
    from v2gcli.datasets.inputs import StageInputs
    from v2gcli.stages.run import StageRun

    reference = SamplingConfig(points=64, point_labels="auto", crop_size=20.0)
    path = write_las(tmp_path / "tile.las", *make_scene())
    shapes = resolve_auxiliary_shapes(StageRun(EvalSettings(), StageInputs()), path, reference)
    assert (shapes.info.count, shapes.info.made_split, shapes.info.crop_size) == (4 * 4, True, 20.0)


def summarise_points(points):
    return crops.summarise_cloud(crops.CloudStream.from_shape(Shape(points)), "z", SAMPLING.points)


def test_dense_objects_are_not_cropped_but_a_scene_of_them_is():
    rng = np.random.default_rng(0)
    crop_size, whole_height = crops.choose_training_crops([summarise_points(rng.random((5000, 3)))] * 4, 64)
    sampling = SamplingConfig(points=64, crop_size=crop_size, whole_height=whole_height)
    assert not sampling.is_cropped
    for scale in (1, 3, 1000):
        assert crops.choose_crop_size(summarise_points(scale * rng.random((5000, 3))), sampling) is None
    scene = summarise_points(rng.random((5000, 3)) * [6, 6, 1])
    assert crops.choose_crop_size(scene, sampling) == pytest.approx(1, abs=0.01)


def test_a_cloud_in_another_unit_is_cropped_at_its_own_scale():
    points = make_scene()[0] - ORIGIN
    sampling = SamplingConfig(points=64, crop_size=11.0)
    assert crops.choose_crop_size(summarise_points(points), sampling) == 11
    assert crops.choose_crop_size(summarise_points(1000 * points), sampling) == pytest.approx(11_000, rel=0.15)


def test_the_cores_of_the_crops_partition_a_cloud_of_several_chunks(monkeypatch):
    monkeypatch.setattr(crops, "_CHUNK_POINTS", 700)
    points = make_scene()[0]
    grid = crops.CropGrid(crops.CloudStream.from_shape(Shape(points)), summarise_points(points), 11.0)
    records, core_masks = map(np.concatenate, zip(*map(grid.read_crop, grid.cells), strict=True))
    np.testing.assert_array_equal(np.sort(records["index"][core_masks]), np.arange(len(points)))
    np.testing.assert_array_equal(records["point"], points[records["index"]])
    assert len(records) > 1.5 * len(points)
