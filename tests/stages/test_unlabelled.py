"""Learning from shapes without labels."""

import shutil

import numpy as np
import pytest

import v2gcli
from tests.stages.test_crash_recovery import check_kills
from tests.support import write_dataset
from v2gcli.store.files import read_json
from v2gcli.training.pseudo_labels import PseudoPartLoader

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def few_label_teacher(tiny, tmp_path_factory):
    """Three labels a class, and 39 unlabelled shapes; returns their teacher."""
    directory = write_dataset(tmp_path_factory.mktemp("library"), train=16, test=6)
    (directory / "unlabelled").mkdir()
    for file in directory.glob("*/train/*.off"):
        if int(file.stem.rpartition("_")[2]) >= 3:
            shutil.move(file, directory / "unlabelled")
    shapes = tiny.run_stage("import_shapes", directory, points=64)
    return tiny.run_stage("train_teacher", tiny.run_stage("render", shapes, size=32, views=4), **tiny.probe_settings)


@pytest.mark.parametrize("method", ["none", "vafp"])
def test_the_sources_unlabelled_shapes_are_used_unless_disabled(few_label_teacher, method):
    used, left_out = (
        v2gcli.distill(few_label_teacher, method=method, epochs=3, unlabelled=unlabelled)
        for unlabelled in (None, "none")
    )
    assert (used.summary["unlabelled"], "unlabelled" in left_out.summary) == (39, False)
    assert len(set(read_json(used.path / "trained_on.json"))) == 9 + 39
    assert used.digest != left_out.digest


@pytest.mark.parametrize("method", ["none", "vafp"])
def test_the_student_follows_its_pseudo_labels(few_label_teacher, method, monkeypatch):
    """The pseudo-labels are shifted by one class, so a student that learns from them gets the test shapes wrong."""
    from v2gcli.training import pseudo_labels

    def compute_shifted_labels(*arguments):
        classes, scores, weights = compute_original_labels(*arguments)
        return (classes + 1) % 3, scores, weights

    settings = {"method": method, "epochs": 50, "set": {"unlabelled_share": 0.9, "logit_weight": 0}}
    assert v2gcli.distill(few_label_teacher, **settings).summary["accuracy"] > 80
    compute_original_labels = pseudo_labels.compute_pseudo_labels
    monkeypatch.setattr(pseudo_labels, "compute_pseudo_labels", compute_shifted_labels)
    assert v2gcli.distill(few_label_teacher, force=True, **settings).summary["accuracy"] < 50


def test_a_run_killed_after_pseudo_labelling_resumes_to_the_same_weights(few_label_teacher, tiny, store, tmp_path):
    source = [
        tiny.run_stage("visibility", few_label_teacher),
        tiny.run_stage("extract_teacher_feats", few_label_teacher),
    ]
    check_kills("distill", [source], {"epochs": 12, "set": {"rounds": 2, "labelled_phase": 0.1}}, store, tmp_path)


def test_compare_adds_a_self_training_variant(few_label_teacher):
    methods = v2gcli.compare(few_label_teacher, student="lean,pointnet", epochs=2, seeds=1).summary["methods"]
    assert list(methods) == ["lean scratch"] + [
        f"{student} {variant}" for student in ("lean", "pointnet") for variant in ("none", "self-training", "vafp")
    ]
    pointnet_results = {name.removeprefix("pointnet "): result for name, result in methods.items()}
    assert pointnet_results["vafp"]["gain"] == pytest.approx(
        pointnet_results["vafp"]["mean"] - pointnet_results["none"]["mean"], abs=0.011
    )
    expected_gain = pointnet_results["vafp"]["mean"] - pointnet_results["self-training"]["mean"]
    assert pointnet_results["vafp"]["over_self_training"]["gain"] == pytest.approx(expected_gain, abs=0.011)


def test_unlabelled_shapes_get_their_categorys_parts(tiny, monkeypatch):
    loaders, update_labels = [], PseudoPartLoader.update_pseudo_labels
    monkeypatch.setattr(
        PseudoPartLoader,
        "update_pseudo_labels",
        lambda loader, *rest: (loaders.append(loader), update_labels(loader, *rest)),
    )
    views = v2gcli.render(v2gcli.import_shapes(tiny.shapes, train_size=9), size=32, views=4)
    teacher = v2gcli.train_teacher(views, task="partseg", frozen=True, **tiny.probe_settings)
    model = v2gcli.distill(teacher, unlabelled="rest", epochs=40, set={"rounds": 1, "labelled_phase": 0.8})
    (loader,), model_config = loaders, loaders[0].model_wrapper.model_config
    names = read_json(model.get_parent("unlabelled_shapes").path / "index.json")["names"]
    categories = loader.categories[9:].tolist()
    assert (
        np.mean(
            [name.startswith(model_config.classes[category]) for name, category in zip(names, categories, strict=True)]
        )
        > 0.8
    )
    for parts, category in zip(loader.parts[9:], categories, strict=True):
        assert set(parts.tolist()) <= set(model_config.get_part_labels(category))
    history = read_json(model.path / "history.json")
    assert history[-1]["point_features"] < 0.9 * history[0]["point_features"]
