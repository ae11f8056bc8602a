"""Training on one labelled tile, pooled scores, and labelling a large cloud in its own format."""

import shutil
from types import SimpleNamespace

import laspy
import numpy as np
import pytest
import torch

import v2gcli
from tests.datasets.scenes import GROUND, ROOF, make_scene, write_las, write_text_cloud
from tests.inference.commands import run_command
from v2gcli.config.recipe_values import TrainConfig
from v2gcli.errors import InputError
from v2gcli.inference.inputs import ShapeSampler, list_shapes_in_paths
from v2gcli.inference.scene_segmentation import SceneSegmenter
from v2gcli.reports.segmentation_files import allocate_segmentation_paths, write_segmentation
from v2gcli.store.artifact import SamplingConfig
from v2gcli.store.model_config import StudentModelConfig
from v2gcli.training.tasks import PointSegmentationTask

CONFIG = StudentModelConfig(
    task="partseg",
    classes=["object"],
    parts=[["object", "#-1"], ["object", "#2"], ["object", "#6"]],
    student="lean",
    arguments={},
    segmentation=True,
    points=128,
    up="z",
    sampler="builtin",
    crop_size=12.0,
)


def compute_height_logits(points, category):
    """Prefer the unlabelled part, which must never be predicted; then the roof for the points above the mean."""
    heights = points[..., 2]
    return np.stack([np.full_like(heights, 99), -50 * heights, 50 * heights], axis=-1)


def segment_files(*paths):
    shape_refs = list_shapes_in_paths(paths)
    sampler = ShapeSampler(SamplingConfig.from_attributes(CONFIG), keep_geometry=True)
    network = SimpleNamespace(compute_part_logits=compute_height_logits)
    segmenter = SceneSegmenter(CONFIG, 0, sampler, lambda is_large_job: network, threads=2)
    return shape_refs, list(segmenter.iterate_segmentations(shape_refs))


def test_unlabelled_points_are_neither_scored_nor_learnt():
    task = PointSegmentationTask(CONFIG)
    batch = {"parts": torch.tensor([[0, 0, 1, 1, 1, 2], [0, 0, 0, 0, 0, 2]]), "labels": torch.tensor([0, 0])}
    logits = torch.eye(3)[torch.tensor([[1, 2, 1, 1, 2, 2], [1, 1, 1, 1, 1, 2]])].requires_grad_()
    summary = task.summarise_results(task.compute_sample_results(logits, batch), np.zeros(2, int), CONFIG).summary
    assert (summary["point_accuracy"], summary["pooled_miou"]) == (80.0, 66.67)
    assert summary["pooled_iou"] == {"#2": 66.67, "#6": 66.67}
    task.compute_losses(logits, batch, TrainConfig())["task"].backward()
    assert torch.equal(logits.grad.any(-1), batch["parts"] > 0)


def test_a_scene_on_a_slope_is_labelled_crop_by_crop_and_a_bad_file_does_not_stop_it(tmp_path):
    points, labels = make_scene()
    points[:, 2] += 0.1 * (points[:, 0] - points[:, 0].min())  # The high ground is above the low roofs.
    points[0, :2] -= 5000  # alone in its crop
    np.save(tmp_path / "scene.npy", points)
    (tmp_path / "bad.las").write_bytes(b"LASF broken")
    failure, result = segment_files(tmp_path / "bad.las", tmp_path / "scene.npy")[1]
    assert failure.message.count("bad.las") == 1
    assert np.mean(result.labels == labels) > 0.97
    assert (result.parts, result.confidences[0]) == ({GROUND: "#2", ROOF: "#6"}, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("is_archived", [False, True])
def test_a_laz_file_keeps_its_other_fields_and_its_noise_points(tmp_path, is_archived):
    points, labels = make_scene()
    path = write_las(tmp_path / "in/street.laz", points, np.where(np.arange(len(points)) < 5, 7, 1))
    source = shutil.make_archive(tmp_path / "in", "zip", path.parent) if is_archived else path
    shape_refs, (result,) = segment_files(source)
    (paths,) = allocate_segmentation_paths(shape_refs, tmp_path / "out", force=False)
    assert write_segmentation(result, shape_refs[0], paths) == tmp_path / "out/street.laz"
    original, written = laspy.read(path), laspy.read(paths[0])
    names = original.point_format.dimension_names
    assert [name for name in names if not np.array_equal(original[name], written[name])] == ["classification"]
    assert (result.dropped_points, set(written.classification[:5])) == (5, {7})
    assert np.mean(written.classification[5:] == labels[5:]) > 0.97
    np.testing.assert_array_equal(written.label_confidence[5:], result.confidences)


@pytest.mark.slow
@pytest.mark.parametrize(("point_labels", "output_field"), [("kind", "kind"), ("4", "label")])
def test_labels_go_in_the_training_field_but_never_in_a_numbered_column(tmp_path, point_labels, output_field):
    points, labels = make_scene()
    path = write_text_cloud(tmp_path / "scene.txt", points, intensity=np.full(len(points), 77))
    shape_refs, (result,) = segment_files(path)
    (paths,) = allocate_segmentation_paths(shape_refs, tmp_path / "out", force=False)
    table = np.genfromtxt(write_segmentation(result, shape_refs[0], paths, point_labels=point_labels), names=True)
    assert set(table["intensity"]) == {77}
    assert np.mean(table[output_field] == labels) > 0.97


@pytest.mark.slow
def test_one_tile_trains_a_model_that_labels_another(tmp_path, capfd):
    tile, (points, labels) = write_las(tmp_path / "tile.las", *make_scene(3000, 40)), make_scene(seed=1)
    shapes = v2gcli.import_shapes(tile, points=64)
    model = v2gcli.distill(shapes, task="partseg", student="pointnet", method="none", epochs=4)
    assert model.settings["training"]["rotate"] == "up"
    assert model.summary["pooled_miou"] > 90
    other_tile = write_las(tmp_path / "other.las", points, labels)
    assert v2gcli.eval(model, on=other_tile).summary["pooled_miou"] > 90
    with pytest.raises(InputError, match="learnt from all"):
        v2gcli.eval(model, on=tile)
    query = write_las(tmp_path / "query.las", points, np.zeros(len(points), int))
    (line,) = run_command(capfd, "predict", model.path, query, "--out", tmp_path / "out").lines
    assert np.mean(laspy.read(line["output"]).classification == labels) > 0.95
