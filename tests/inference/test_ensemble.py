import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

import v2gcli
from tests.inference.commands import run_command
from v2gcli.inference.ensemble import compute_ensemble_logits
from v2gcli.models.ood_detection import OodDetector
from v2gcli.models.prediction import PoseSearchOutput
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import read_json, write_json
from v2gcli.store.model_config import MODEL_CONFIG_FILE, StudentModelConfig

pytestmark = pytest.mark.slow


def copy_with_teacher(model, directory, *, calibrated):
    """Copy a model and its teacher. A calibrated copy gets an OOD detector whose thresholds are never exceeded."""
    shutil.copytree(teacher := model.get_parent("teacher"), directory / teacher.name)
    model_directory = shutil.copytree(model.path, directory / model.name)
    if calibrated:
        identity = np.eye(512, 4, dtype=np.float32)
        OodDetector(identity[:, 0], identity, identity[:4], np.float32([3, 3])).save_to_directory(model_directory)
    return Artifact.open(model_directory)


def compute_probabilities(network, files, **options):
    model = v2gcli.load_model(network)
    return np.array(
        [[result.scores[name] / 100 for name in model.classes] for result in model.predict(files, **options)]
    )


@pytest.mark.parametrize("calibrated", [True, False])
def test_predict_and_eval_average_student_and_teacher_logits(tiny, tmp_path, capfd, calibrated):
    model = copy_with_teacher(tiny.model, tmp_path / "copy", calibrated=calibrated)
    report = v2gcli.eval(model, on=tiny.shapes, with_teacher=True, precision="float32")
    scores = read_json(report.path / "scores.json")
    files = [tiny.data_directory / name for name in scores["names"]]
    student_logits, teacher_logits = (
        np.log(compute_probabilities(network, files)) for network in (model, tiny.teacher)
    )
    student_logits *= 1 if calibrated else 1 + 2.5 * model.settings["training"]["smoothing"]
    expected = softmax((student_logits + teacher_logits) / 2, 1)
    for member_logits in (student_logits, teacher_logits):  # the tolerances below detect a member that is dropped
        assert np.abs(expected.max(1) - softmax(member_logits / 2, 1).max(1)).max() > 0.02
    assert np.allclose(compute_probabilities(model, files, with_teacher=True), expected, atol=1e-3)
    assert np.allclose(scores["confidence"], expected.max(1), atol=2e-3)
    assert report.summary["with_teacher"]
    (line,) = run_command(capfd, "predict", model.path, files[0], "--with-teacher").lines
    assert line["score"] == pytest.approx(100 * expected[0].max(), abs=0.1)


def test_teacher_weight_is_read_from_the_model_config(tiny, tmp_path):
    model = copy_with_teacher(tiny.model, tmp_path, calibrated=True)
    student_output = PoseSearchOutput(np.array([[4.0, 0], [4, 0]]), np.zeros(2), np.array([False, True]))
    teacher_logits = np.array([[0, 8.0], [0, 8]])
    replace(StudentModelConfig.read(model.path), teacher_weight=0.75).write(model.path)
    assert compute_ensemble_logits(model, student_output, teacher_logits).tolist() == [[1, 6], [4, 0]]
    config = read_json(model.path / MODEL_CONFIG_FILE)
    del config["teacher_weight"]
    write_json(model.path / MODEL_CONFIG_FILE, config)
    assert compute_ensemble_logits(model, student_output, teacher_logits).tolist() == [[2, 4], [4, 0]]


@pytest.mark.parametrize("kind", ["teacher", "probe"])
def test_teacher_predicts_and_embeds_its_extracted_features(tiny, tmp_path, capfd, kind):
    teacher = getattr(tiny, kind)
    features = tiny.run_stage("extract_teacher_feats", teacher, precision="float32")
    scores = read_json(tiny.run_stage("eval", teacher).path / "scores.json")
    files = [tiny.data_directory / name for name in scores["names"]]
    logits, embeddings = (arrays.read_rows(features.path, name, scores["rows"]) for name in ("logits", "shape"))
    lines = run_command(capfd, "predict", teacher.path, *files).lines
    assert [line["score"] / 100 for line in lines] == pytest.approx(softmax(logits.astype(float), 1).max(1), abs=0.03)
    assert [line["label"] for line in lines] == [tiny.shapes.info.classes[index] for index in scores["predicted"]]
    run_command(capfd, "embed", teacher.path, *files, "--out", tmp_path / "x.npy")
    assert np.abs(np.load(tmp_path / "x.npy") - embeddings).max() < 0.05 * np.abs(embeddings).max()


def test_teacher_of_meshes_renders_a_cloud(tiny):
    points = arrays.read_rows(tiny.shapes.path, "points", [0])[0]
    model = v2gcli.load_model(tiny.model)
    assert model.predict(points, with_teacher=True).scores != model.predict(points).scores


def test_missing_classifying_teacher_is_reported(tiny, tmp_path):
    baseline = tiny.run_stage("distill", tiny.shapes, student="pointnet", method="none", epochs=0)
    moved = shutil.copytree(tiny.model.path, tmp_path / "a/b/c/model")
    cases = {"without a teacher": [baseline], "for classifiers": [tiny.part_model, tiny.teacher], "is missing": [moved]}
    for message, networks in cases.items():
        for network in networks:
            with pytest.raises(v2gcli.InputError, match=message):
                v2gcli.eval(network, with_teacher=True)
            with pytest.raises(v2gcli.InputError, match=message):
                v2gcli.load_model(network).predict(tiny.data_directory / "chair", with_teacher=True)
    shutil.copytree(tiny.teacher.path, moved.parent / tiny.teacher.name)
    assert len(v2gcli.load_model(moved).predict(tiny.data_directory / "chair/test", with_teacher=True)) == 3
