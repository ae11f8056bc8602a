"""`pretrain --tasks teacher`."""

import numpy as np
import pytest
import torch

from v2gcli.models.teachers.probe import ProbeFeatureExtractor
from v2gcli.stages import pretrain
from v2gcli.stages.prerequisites import BackboneWeights
from v2gcli.store.files import read_json
from v2gcli.training import teacher_targets
from v2gcli.training.runtime import Runtime

pytestmark = pytest.mark.slow


def test_a_target_depends_only_on_its_varied_cloud(tiny, monkeypatch):
    monkeypatch.setattr(teacher_targets, "_FIT_SAMPLE_COUNT", 8)
    monkeypatch.setattr(teacher_targets, "vary_shapes", lambda points: points.flip(0))
    points = np.tile(np.random.default_rng(0).random((4, 256, 3), np.float32) ** [1, 2, 3], (3, 1, 1)).astype(
        np.float32
    )
    extractor = ProbeFeatureExtractor(tiny.probe_settings["backbone"], 80, 1, tiny.probe_settings["weights"])
    runtime = Runtime(torch.device("cpu"), "float32", 1)
    clouds, targets = teacher_targets.compute_teacher_targets(extractor, points, runtime)
    is_same_cloud = (clouds[:, None] == clouds).all((2, 3))
    distances = np.linalg.norm(targets[:, None].astype(float) - targets, axis=2)
    assert is_same_cloud.sum() == 4 * 9 and not np.array_equal(clouds, points)
    assert distances[is_same_cloud].max() < 0.02 * distances[~is_same_cloud].min()


def test_the_encoder_learns_the_targets(tiny, monkeypatch):
    """The targets have unit variance, so a constant output has a loss of 1."""
    weights = BackboneWeights(tiny.probe_settings["backbone"], "test", tiny.probe_settings["weights"])
    monkeypatch.setattr(pretrain, "resolve_backbone_weights", lambda *arguments: weights)
    settings = {"tasks": "teacher", "epochs": 25, "batch_size": 16, "student_arg": {"size": "small"}}
    model = tiny.run_stage("pretrain", tiny.primitives, **settings)
    assert read_json(model.path / "history.json")[-1]["teacher"] < 0.6
