import numpy as np
import pytest
import torch

import v2gcli
from tests.support import QUICK_TEACHER
from v2gcli.store import arrays
from v2gcli.store.files import read_json
from v2gcli.store.model_config import TeacherModelConfig
from v2gcli.training.calibration import apply_logit_adjustment, refit_output_layer
from v2gcli.training.post_training import fit_linear_probe


def test_the_linear_probe_separates_classes_that_differ_only_in_view_order():
    rng = np.random.default_rng(0)
    view_features, labels = rng.random((4, 512), np.float32), np.arange(60) % 2
    embeddings = np.stack([np.roll(view_features, label, 0) for label in labels]) + rng.random((60, 4, 512), np.float32)
    readout = fit_linear_probe(embeddings[:40], labels[:40], num_classes=3)
    assert readout(torch.from_numpy(embeddings[40:])).argmax(1).tolist() == labels[40:].tolist()


def test_constant_embeddings_give_the_majority_class():
    readout = fit_linear_probe(np.ones((3, 4, 512), np.float32), np.array([1, 1, 0]), num_classes=2)
    assert readout(torch.ones(1, 4, 512)).argmax(1).tolist() == [1]


@pytest.mark.slow
@pytest.mark.parametrize("readout", [True, False])
def test_a_teachers_stored_logits_match_its_scores(tiny, readout):
    teacher = v2gcli.train_teacher(tiny.views, epochs=1, set={"readout": readout}, **QUICK_TEACHER)
    assert TeacherModelConfig.read(teacher.path).readout == readout
    scores = read_json(teacher.path / "scores.json")
    logits = arrays.open_array(v2gcli.extract_teacher_feats(teacher).path, "logits")[:][scores["rows"]]
    confidence = torch.from_numpy(logits).float().softmax(1).amax(1)
    np.testing.assert_allclose(confidence, scores["confidence"], atol=0.02)


def test_the_output_layer_is_averaged_with_a_refit_of_equal_margin():
    torch.manual_seed(0)
    labels, layer = torch.arange(200) % 4, torch.nn.Linear(16, 4)
    hidden = (3 * torch.eye(4, 16)[labels] + 0.5 * torch.randn(200, 16)).relu() + 2
    with torch.no_grad():
        before = layer(hidden)
        refit_output_layer(layer, hidden[:100], torch.eye(4)[labels[:100]], 0.3)
        after = layer(hidden)
    assert (before.argmax(1) == labels).float().mean() < 0.6
    fitted = 2 * after - before
    assert fitted.argmax(1).tolist() == labels.tolist()
    torch.testing.assert_close(
        *((logits.amax(1) - logits.mean(1)).mean() for logits in (before, fitted)), rtol=0.05, atol=0
    )


def test_logit_adjustment_lowers_only_classes_that_pseudo_labels_inflated():
    layer = torch.nn.Linear(2, 3)
    before = layer.bias.detach().clone()
    apply_logit_adjustment(layer, torch.tensor([10.0, 10, 40]), torch.tensor([0.0, 90, 40]))
    torch.testing.assert_close(before - layer.bias, 0.4 * torch.tensor([1.0, 10, 2]).log())
