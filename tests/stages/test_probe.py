"""The probe teacher, through its stages."""

import shutil

import numpy as np
import pytest
import torch
import trimesh

import v2gcli
from tests.support import TinyPipeline, write_off
from v2gcli.config.recipe_values import EpochBudget
from v2gcli.store import arrays
from v2gcli.store.files import read_json
from v2gcli.store.shapes import ShapesReader
from v2gcli.training.objectives import StudentObjective

pytestmark = pytest.mark.slow


def test_the_probe_classifies_without_training_and_identically_when_reloaded(tiny):
    assert tiny.probe.summary["accuracy"] > 75
    assert read_json(tiny.probe.path / "history.json") == []
    fitted, loaded = (read_json(artifact.path / "scores.json") for artifact in (tiny.probe, v2gcli.eval(tiny.probe)))
    assert fitted["predicted"] == loaded["predicted"]
    assert fitted["confidence"] == pytest.approx(loaded["confidence"], abs=0.01)


def test_the_probes_stored_logits_match_its_scores(tiny):
    scores = read_json(tiny.probe.path / "scores.json")
    logits = arrays.open_array(tiny.run_stage("extract_teacher_feats", tiny.probe).path, "logits")[:][scores["rows"]]
    np.testing.assert_allclose(torch.from_numpy(logits).float().softmax(1).amax(1), scores["confidence"], atol=0.01)


def test_density_projections_separate_classes_that_differ_only_inside(tmp_path):
    rng = np.random.default_rng(0)
    for name, axis in {"shelves": 2, "dividers": 0}.items():
        for index in range(16):
            box = trimesh.creation.box(rng.uniform(0.9, 1.1, 3))
            plate = trimesh.creation.box(0.8 * box.extents * np.where(np.arange(3) == axis, 0.02, 1))
            mesh = box + plate
            split = "train" if index < 8 else "test"
            write_off(tmp_path / "data" / name / split / f"{index}.off", mesh.vertices, mesh.faces)
    store = {"artifacts": tmp_path / "store"}
    views = v2gcli.render(v2gcli.import_shapes(tmp_path / "data", keep_strays=True, **store), size=32, views=4, **store)
    weights = TinyPipeline(tmp_path / "other").probe_settings
    with_projections, without_projections = (
        v2gcli.train_teacher(views, **weights, **store, set=overrides) for overrides in ({}, {"xrays": False})
    )
    assert with_projections.summary["accuracy"] > 90 > 80 > without_projections.summary["accuracy"]
    assert "xrays" not in v2gcli.extract_teacher_feats(without_projections, **store).parents


def test_many_views_are_subsampled_together_with_their_masks(tiny):
    views = v2gcli.render(tiny.shapes, size=48, views=12)
    teacher = v2gcli.train_teacher(views, set={"picture_size": 32}, **tiny.probe_settings)
    descriptors = v2gcli.extract_teacher_feats(teacher)
    assert teacher.get_parent("activations").settings["size"] == 32
    item = v2gcli.DistillationDataset(descriptors, v2gcli.visibility(descriptors))[0]
    six_view_masks = arrays.open_array(v2gcli.visibility(tiny.shapes, views=6).path, "visible")
    assert item["descriptors"].shape == (6, 512)
    assert np.array_equal(
        item["visible"], six_view_masks[ShapesReader(tiny.shapes.path).table.get_split_indices("train")[0]]
    )
    assert v2gcli.distill(descriptors, epochs=1).get_parent("visibility").summary["views"] == 12


def test_a_corrected_label_or_a_new_file_runs_the_backbone_on_new_shapes_only(tiny, tmp_path):
    def build_backbone_features(store):
        shapes = v2gcli.import_shapes(directory, points=128, up="z", artifacts=tmp_path / store)
        views = v2gcli.render(shapes, size=32, views=4, artifacts=tmp_path / store)
        return v2gcli.train_teacher(views, artifacts=tmp_path / store, **tiny.probe_settings).get_parent("activations")

    directory = shutil.copytree(tiny.data_directory, tmp_path / "data", ignore=shutil.ignore_patterns("*.txt"))
    (directory / "chair/train/chair_0.off").rename(tmp_path / "later.off")
    build_backbone_features("edited")
    (tmp_path / "later.off").rename(directory / "chair/train/chair_0.off")
    (directory / "mug/train/mug_1.off").rename(directory / "lamp/train/mug_1.off")
    edited, fresh = build_backbone_features("edited"), build_backbone_features("fresh")
    assert (edited.manifest["run"]["computed"], fresh.manifest["run"]["computed"]) == (1, 33)
    assert edited.manifest["files"] == fresh.manifest["files"]


def test_descriptors_of_a_trained_teacher_are_reused_by_shape(tiny):
    subset = tiny.run_stage("import_shapes", tiny.shapes, train_size=9)
    assert tiny.descriptors.summary["shapes"] == 33
    assert tiny.run_stage("extract_teacher_feats", tiny.teacher, on=subset).manifest["run"]["computed"] == 0


@pytest.mark.parametrize(
    ("kind", "task", "implicit_options"),
    [("probe", "cls", {}), ("dense", "partseg", {"frozen": True}), ("finetune", "cls", {"batch_size": 16})],
)
def test_an_explicit_teacher_kind_builds_the_same_artifact_as_the_options_that_imply_it(
    tiny, monkeypatch, kind, task, implicit_options
):
    monkeypatch.setattr(EpochBudget, "compute_epoch_count", lambda *_: 1)
    explicit = v2gcli.train_teacher(tiny.views, teacher=kind, task=task, **tiny.probe_settings)
    implicit = v2gcli.train_teacher(tiny.views, task=task, **implicit_options, **tiny.probe_settings)
    assert explicit.summary["teacher"] == kind
    assert implicit.cached and implicit.key == explicit.key


def test_probe_values_are_rejected_for_a_finetuned_teacher(tiny):
    with pytest.raises(v2gcli.InputError, match="most_views is for --teacher probe"):
        v2gcli.train_teacher(tiny.views, epochs=1, set={"most_views": 2}, **tiny.probe_settings)


def test_the_baseline_gets_the_same_augmented_samples_without_teacher_targets(tiny):
    distilled, baseline = (
        v2gcli.distill(tiny.probe, method=method, epochs=8, set={"copies": 24}).get_parent("copies")
        for method in ("vafp", "none")
    )
    for name in ("points", "labels", "other_labels", "other_shares"):
        assert np.array_equal(*(arrays.open_array(augmented.path, name)[:] for augmented in (distilled, baseline)))
    assert not arrays.has_array(baseline.path, "logits")
    labels, partner_fractions, logits = (
        arrays.open_array(distilled.path, name)[:] for name in ("labels", "other_shares", "logits")
    )
    assert np.bincount(labels).tolist() == [8, 8, 8]  # each training shape once, and no test shape
    assert np.mean((logits.argmax(1) == labels)[partner_fractions == 0]) > 0.6


@pytest.mark.parametrize("scans", [0.0, 1.0])
def test_a_student_trains_on_augmented_samples_with_their_targets_and_on_simulated_scans(tiny, monkeypatch, scans):
    batches, forward = [], StudentObjective.forward
    monkeypatch.setattr(StudentObjective, "forward", lambda self, batch: batches.append(batch) or forward(self, batch))
    values = {"copies": 24, "scans": scans, "stretch": 1.0, "shift": 0.0}
    model = v2gcli.distill(tiny.probe, epochs=8, batch_size=16, set=values, force=True)
    points, logits = (arrays.open_array(model.get_parent("copies").path, name)[:] for name in ("points", "logits"))
    batch_columns = {
        name: np.concatenate([batch[name] for batch in batches]) for name in ("indices", "points", "logits")
    }
    augmented_indices = batch_columns["indices"] - (
        batch_columns["indices"].max() + 1 - len(points)
    )  # augmented samples come last
    is_augmented = augmented_indices >= 0
    assert is_augmented.mean() == 0.75
    assert np.array_equal(batch_columns["logits"][is_augmented], logits[augmented_indices[is_augmented]])
    changed = np.abs(batch_columns["points"][is_augmented] - points[augmented_indices[is_augmented]]).max((1, 2)) > 1e-4
    assert changed.mean() == pytest.approx(0.5 * scans, abs=0.15 * scans)
