import numpy as np
import pytest
import torch

from tests.models.test_prediction import DISCRIMINATOR, UPRIGHT, Y_UP, MarkerClassifier
from v2gcli.models.prediction import ClassifierOutput
from v2gcli.training.pose_calibration import (
    fit_pose_discriminator,
    measure_search_effects,
    rotate_from_upright,
    select_min_gain,
)


def make_output(embeddings):
    return ClassifierOutput(np.tile(np.float32([6, 0]), (len(embeddings), 1)), embeddings, embeddings)


def sample_embeddings(seed, offset):
    return np.random.default_rng(seed).standard_normal((200, 8), np.float32) + np.float32(offset)


def test_rotated_samples_are_rigid_and_not_upright():
    torch.manual_seed(0)
    rotations = rotate_from_upright({"points": torch.eye(3).expand(1000, 3, 3)})["points"]
    torch.testing.assert_close(rotations.det(), torch.ones(1000))
    assert (rotations[:, 2, 2] > 0.9).float().mean() < 0.02
    assert (rotations[:, 2, 1] == 1).float().mean() == pytest.approx(0.485, abs=0.05)


def test_the_discriminator_separates_new_samples():
    upright, rotated = make_output(sample_embeddings(2, 2)), make_output(sample_embeddings(3, -2))
    discriminator = fit_pose_discriminator(sample_embeddings(0, 2), sample_embeddings(1, -2), upright)
    assert discriminator.thresholds.search == 0
    assert [values.mean() for values in discriminator.score_poses(upright)] == pytest.approx([1, 3], abs=0.1)
    assert discriminator.score_poses(rotated)[0].max() < -0.5


def test_a_tenth_of_upright_samples_are_searched_if_poses_cannot_be_separated():
    held_out = make_output(sample_embeddings(2, 0))
    discriminator = fit_pose_discriminator(sample_embeddings(0, 0), sample_embeddings(1, 0), held_out)
    assert np.sum(discriminator.score_poses(held_out)[0] < discriminator.thresholds.search) == 20


def test_search_effects_are_the_gain_and_the_lost_labels():
    batch = {
        "points": torch.from_numpy(np.stack([UPRIGHT, Y_UP, Y_UP])),
        "radii": torch.ones(3),
        "labels": torch.tensor([0, 0, 1]),
    }
    effects = measure_search_effects(MarkerClassifier(), DISCRIMINATOR, batch)
    np.testing.assert_allclose(effects, [[0, 0], [2.96, -1], [2.96, 1]], atol=0.01)


@pytest.mark.parametrize(
    ("effects", "sample_count", "expected"),
    [
        ([(3, 1), (1.5, 1), (1.4, 1)], 100, 1.7),
        ([(2, 1), (3, 1), (2.5, 1)], 100, 2.5),
        ([(2, 1), (3, 1), (2.5, 1), (4, -1)], 100, 2),
        ([(2, 1), (3, 1), (2.5, 1)], 3000, 1.7),
    ],
)
def test_min_gain_rises_until_the_net_loss_is_tolerable(effects, sample_count, expected):
    assert select_min_gain(np.pad(effects, ((0, sample_count - len(effects)), (0, 0)))) == expected
