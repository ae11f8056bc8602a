"""Fitting the pose search's discriminator to training samples, and its thresholds to held-out ones."""

from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import eigh, solve

from v2gcli.geometry.frames import OCTAHEDRAL_ROTATIONS, UP_AXIS_ROTATIONS
from v2gcli.geometry.measurements import get_batch_measurements
from v2gcli.models.prediction import (
    Classifier,
    ClassifierOutput,
    PoseDiscriminator,
    compute_logit_margins,
    search_poses,
)
from v2gcli.structures.batch import PointBatch
from v2gcli.transforms.affine import RandomRotation

_PROJECTED_DIM, _RIDGE_PENALTY = 128, 0.1
# At most this fraction of upright shapes is searched, even where their poses have little in common.
_MAX_SEARCHED_FRACTION = 0.1
# The threshold for the gain in score, unless held-out shapes need a higher one.
_MIN_GAIN = 1.7
_MAX_ACCURACY_LOSS = 0.001
# The probabilities of a Y-up pose, its inverse, any octahedral rotation that moves the up axis, and any rotation.
_ROTATION_PROBABILITIES = (0.45, 0.2, 0.175, 0.175)
_TIPPING_ROTATIONS = OCTAHEDRAL_ROTATIONS[OCTAHEDRAL_ROTATIONS[:, 2, 2] != 1]


def rotate_from_upright(batch: PointBatch) -> PointBatch:
    """Rotate each cloud to a random pose that is not upright, by _ROTATION_PROBABILITIES."""
    points = batch["points"]
    count = len(points)
    candidates = [
        points @ points.new_tensor(rotations)
        for rotations in (
            UP_AXIS_ROTATIONS[1],
            UP_AXIS_ROTATIONS[0],
            _TIPPING_ROTATIONS[torch.randint(len(_TIPPING_ROTATIONS), (count,)).numpy()],
        )
    ]
    kinds = torch.multinomial(torch.tensor(_ROTATION_PROBABILITIES), count, replacement=True)
    return batch | {"points": torch.stack([*candidates, RandomRotation("any")(batch)["points"]])[kinds, range(count)]}


def fit_pose_discriminator(upright: np.ndarray, rotated: np.ndarray, held_out: ClassifierOutput) -> PoseDiscriminator:
    """Fit a discriminator in the space of the standardised embeddings' principal components.

    Args:
        upright, rotated: (samples, channels) embeddings of training samples.
        held_out: the NumPy outputs for other upright samples, which determine the search threshold.
    """
    embeddings = np.concatenate([upright, rotated])
    centre, std = embeddings.mean(0), embeddings.std(0)
    std += 0.01 * std.mean() + 1e-6
    standardised, channels = (embeddings - centre) / std, len(centre)
    axes = eigh(standardised.T @ standardised, subset_by_index=(max(channels - _PROJECTED_DIM, 0), channels - 1))[1]
    mean_margin = compute_logit_margins(held_out.logits).mean(keepdims=True).clip(min=1e-6)
    discriminator = PoseDiscriminator(
        centre, axes / std[:, None], np.empty(0, np.float32), np.empty(0), mean_margin, np.empty(0)
    ).add_features(embeddings)
    kernel = discriminator.compute_kernel(discriminator.known)
    kernel[np.diag_indices_from(kernel)] += _RIDGE_PENALTY
    targets = np.repeat(np.array([1, -1], np.float32), [len(upright), len(rotated)])
    discriminator = replace(discriminator, coefficients=solve(kernel, targets, overwrite_a=True, assume_a="pos"))
    search_threshold = min(np.quantile(discriminator.score_poses(held_out)[0], _MAX_SEARCHED_FRACTION), 0)
    return replace(discriminator, limits=np.array([search_threshold, _MIN_GAIN], np.float32))


def measure_search_effects(network: Classifier, discriminator: PoseDiscriminator, batch: PointBatch) -> np.ndarray:
    """Return (batch, 2): the best other pose's gain in score, and 1, 0 or -1 if it loses, keeps or wins the label."""
    inputs = batch["points"], get_batch_measurements(batch), batch["labels"]
    points, measurements, labels = (values.cpu().numpy() for values in inputs)
    output, effects = network.classify_points(points, measurements), np.zeros((len(points), 2), np.float32)
    for index in np.flatnonzero(discriminator.score_poses(output)[0] < discriminator.thresholds.search):
        best_output, gain = search_poses(network, discriminator, points, measurements, output, int(index))
        was_correct, is_correct = (
            int(logits.argmax() == labels[index]) for logits in (output.logits[index], best_output.logits)
        )
        effects[index] = gain, was_correct - is_correct
    return effects


def select_min_gain(effects: np.ndarray) -> float:
    """Return the lowest threshold, from _MIN_GAIN up, above which the search keeps to _MAX_ACCURACY_LOSS.

    One lost sample is always tolerated, since in a small set it is no evidence of a higher rate.

    Args:
        effects: (samples, 2) from `measure_search_effects`, for upright held-out samples.
    """
    gains, losses = effects[np.argsort(-effects[:, 0])].T
    is_excessive = losses.cumsum() > max(1, _MAX_ACCURACY_LOSS * len(effects))
    return float(gains[is_excessive].max(initial=_MIN_GAIN))
