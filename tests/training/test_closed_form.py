"""The packaged encoder, its closed-form head, and the held-out labels that decide about fine-tuning."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import v2gcli
from tests.support import write_dataset
from v2gcli.config.recipe_values import TrainConfig
from v2gcli.models.network import ClassificationHead
from v2gcli.models.pretrained import PACKAGED_WEIGHTS
from v2gcli.models.students.lean import Lean
from v2gcli.models.torch_utils import read_tensors
from v2gcli.store.shapes import ShapesReader
from v2gcli.training import distillation
from v2gcli.training.calibration import fit_ensemble_weight
from v2gcli.training.closed_form import fit_classification_head


def has_packaged_encoder(model):
    actual, expected = read_tensors(model.path / "weights.safetensors", "encoder."), read_tensors(PACKAGED_WEIGHTS)
    return all(torch.equal(actual[name], tensor.to(actual[name].dtype)) for name, tensor in expected.items())


@pytest.mark.parametrize("sample_count", [30, 700])
def test_the_output_layer_is_a_weighted_ridge_regression_on_the_hidden_layer(sample_count):
    torch.manual_seed(0)
    head, labels = ClassificationHead(Lean("small"), 3), torch.arange(sample_count) % 3
    channels, weights = head.hidden_linear.in_features, torch.rand(sample_count) + 0.1
    inputs = 5 + torch.randn(sample_count, channels) + torch.randn(3, channels)[labels]
    targets = torch.eye(3)[labels]
    fit_classification_head(head, inputs, targets, weights, TrainConfig(head_penalty=0.3))
    with torch.no_grad():
        hidden, logits = head.layers[0].eval()(inputs).double().numpy(), head.layers.eval()(inputs).numpy()
    penalty = 0.3 * np.cov(hidden.T, aweights=weights, bias=True).trace()
    expected = Ridge(penalty).fit(hidden, targets, weights).predict(hidden)
    np.testing.assert_allclose(logits * expected.std() / logits.std(), expected, atol=1e-3)
    assert (logits.argmax(1) == labels.numpy()).all()


@pytest.mark.parametrize(("teacher_signal", "low", "high"), [(0.0, 0.0, 0.15), (2.0, 0.35, 0.65), (8.0, 0.6, 1.0)])
def test_the_ensemble_weighs_the_more_accurate_network(teacher_signal, low, high):
    torch.manual_seed(0)
    labels = torch.arange(300) % 10
    student, teacher = (signal * torch.eye(10)[labels] + torch.randn(300, 10) for signal in (2.0, teacher_signal))
    assert low <= fit_ensemble_weight(student, teacher, labels) <= high


@pytest.fixture(scope="module")
def shapes(tiny, tmp_path_factory):
    directory = write_dataset(tmp_path_factory.mktemp("shapes"), train=12, test=2)
    return tiny.run_stage("import_shapes", directory, points=256)


@pytest.mark.slow
def test_the_packaged_encoder_beats_an_untrained_one_with_the_same_head():
    few_labels = v2gcli.import_shapes("demo", train_size=16, points=512)
    settings = {"method": "none", "epochs": 0, "set": {"head_penalty": 0.3, "copies": 0}}
    pretrained, untrained = (v2gcli.distill(few_labels, init=init, **settings) for init in (None, "none"))
    assert has_packaged_encoder(pretrained) and not has_packaged_encoder(untrained)
    assert pretrained.summary["accuracy"] > untrained.summary["accuracy"] + 5


@pytest.mark.slow
def test_harmful_fine_tuning_is_discarded(shapes):
    model = v2gcli.distill(shapes, method="none", epochs=2, set={"learning_rate": 30.0})
    assert model.summary["encoder"] == "frozen" and has_packaged_encoder(model)
    assert model.summary["accuracy"] == 100


@pytest.mark.slow
def test_fine_tuning_is_kept_if_it_beats_the_closed_form(shapes, monkeypatch):
    monkeypatch.setattr("v2gcli.training.closed_form.fit_classification_head", lambda *arguments: None)
    model = v2gcli.distill(shapes, method="none", epochs=4)
    assert model.summary["encoder"] == "fine-tuned" and not has_packaged_encoder(model)


def test_only_the_packaged_architecture_can_start_pretrained(tiny):
    with pytest.raises(v2gcli.InputError, match="--init pretrained needs --student lean --student-arg size=base"):
        v2gcli.distill(tiny.shapes, method="none", student="pointnet", init="pretrained")


@pytest.mark.slow
def test_the_probe_teachers_logits_carry_no_calibration_label(tiny, tmp_path, monkeypatch):
    """The labels are arbitrary, so only a teacher that was fitted to a sample can classify it."""
    directory = write_dataset(tmp_path / "source", ("chair",), train=40, test=0, split=False)
    for index, file in enumerate(sorted(directory.glob("chair/*.off"))):
        (tmp_path / f"data/class{index % 8}/train").mkdir(parents=True, exist_ok=True)
        file.rename(tmp_path / f"data/class{index % 8}/train" / file.name)
    (tmp_path / "data/class0/test").mkdir()
    next(write_dataset(tmp_path / "other", ("mug",), 1, 0).rglob("*.off")).rename(tmp_path / "data/class0/test/a.off")
    views = v2gcli.render(v2gcli.import_shapes(tmp_path / "data", points=64), size=32, views=4)
    teacher, calibration_sets = v2gcli.train_teacher(views, **tiny.probe_settings), []
    assert v2gcli.eval(teacher, split="train").summary["accuracy"] > 90
    monkeypatch.setattr(distillation, "calibrate_classifier", lambda *arguments: calibration_sets.append(arguments[2]))
    v2gcli.distill(teacher, epochs=0)
    (calibration_set,) = calibration_sets
    assert (calibration_set.teacher_logits.argmax(1) == calibration_set.labels).mean() <= 0.5


@pytest.mark.slow
def test_a_fine_tuned_teacher_is_not_trained_on_the_calibration_samples(tiny, shapes, monkeypatch):
    views, calibration_sets = v2gcli.render(shapes, size=32, views=4), []
    monkeypatch.setattr(distillation, "calibrate_classifier", lambda *arguments: calibration_sets.append(arguments[2]))
    settings = {"backbone": tiny.probe_settings["backbone"], "pretrained": False, "epochs": 1}
    teachers = [v2gcli.train_teacher(views, **settings, set=values) for values in (None, {"calibration_share": 0})]
    for teacher in teachers:
        v2gcli.distill(teacher, epochs=0)
    held_out, unavailable = calibration_sets
    digests = ShapesReader(shapes.path).table.digests
    trained_on = (teachers[0].path / "trained_on.json").read_text()
    is_trained_on = [digest[:12] in trained_on for digest in digests]
    assert sum(is_trained_on) == 36 - 7 and not any(is_trained_on[index] for index in held_out.shapes[1])
    assert unavailable is None
