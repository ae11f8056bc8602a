"""Classification with test-time pose search and OOD scoring, for both `predict` and `eval`.

This module does not import torch.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from v2gcli.geometry.frames import OCTAHEDRAL_ROTATIONS, UP_AXIS_ROTATIONS, Array, compute_oriented_box_axes
from v2gcli.models.ood_detection import FeatureBank, OodDetector
from v2gcli.store.model_config import POSE_DISCRIMINATOR_FILE

_KERNEL_SHARPNESS = 4.0
# In the discriminator's units, where an upright shape has the target 1 and a rotated one -1.
_UPRIGHT_THRESHOLD, _LOGIT_MARGIN_WEIGHT = 0.3, 2.0
# Among many poses even an upright shape has one with a smaller k-NN distance, so it must fall to this fraction.
_DECISIVE_DISTANCE_RATIO = 0.4


class ClassifierOutput(NamedTuple):
    """A classifier's outputs, as NumPy arrays or as torch tensors.

    Attributes:
        logits: (batch, classes).
        embeddings: (batch, global_embed_dim) the encoder's global embeddings.
        hidden: (batch, hidden_dim) the inputs of the output layer.
    """

    logits: Array
    embeddings: Array
    hidden: Array


class Classifier(Protocol):
    """Takes (batch, points, 3) float32 NumPy points in the canonical frame, and their `stack_measurements`."""

    def classify_points(self, points: np.ndarray, measurements: np.ndarray) -> ClassifierOutput:
        """Classify each cloud."""

    def classify_rotated_points(
        self, points: np.ndarray, measurements: np.ndarray, rotations: np.ndarray
    ) -> ClassifierOutput:
        """Classify each cloud times each of (poses, 3, 3) `rotations`. The outputs have batch x poses rows."""


class PoseSearchOutput(NamedTuple):
    """The result of `predict_with_pose_search`.

    Attributes:
        logits: (batch, classes).
        ood_scores: (batch,) k-NN distances over the rejection threshold; 0 without an OOD detector.
        is_rotated: (batch,) whether the logits are those of another pose than the input's.
    """

    logits: np.ndarray
    ood_scores: np.ndarray
    is_rotated: np.ndarray


class PoseThresholds(NamedTuple):
    """The decisions of a pose search.

    Attributes:
        search: other poses are tried if the input's uprightness is below this.
        stop: no more are tried once the best pose's uprightness reaches this.
        min_gain: the best pose replaces the input if its score is higher by more than this.
    """

    search: float
    stop: float
    min_gain: float


@dataclass(frozen=True)
class PoseDiscriminator(FeatureBank):
    """A kernel ridge regression from embeddings to 1 for upright shapes and -1 for rotated ones.

    Attributes:
        coefficients: (samples,) the weight of each vector of the bank.
        mean_margin: (1,) the mean of `compute_logit_margins` over held-out shapes.
        limits: (2,) `PoseThresholds.search` and `PoseThresholds.min_gain`.
    """

    file_name = POSE_DISCRIMINATOR_FILE

    coefficients: np.ndarray
    mean_margin: np.ndarray
    limits: np.ndarray

    @property
    def thresholds(self) -> PoseThresholds:
        return PoseThresholds(self.limits[0], _UPRIGHT_THRESHOLD, self.limits[1])

    def compute_kernel(self, vectors: np.ndarray) -> np.ndarray:
        """Return the (batch, samples) Gaussian kernel between (batch, projected_dim) unit `vectors` and the bank."""
        return np.exp(_KERNEL_SHARPNESS * (vectors @ self.known.T - 1))

    def score_poses(self, output: ClassifierOutput) -> tuple[np.ndarray, np.ndarray]:
        """Return the (batch,) uprightness, and the (batch,) scores, which add the classifier's confidence to it."""
        uprightness = self.compute_kernel(self.project_features(output.embeddings)) @ self.coefficients
        return uprightness, uprightness + _LOGIT_MARGIN_WEIGHT * compute_logit_margins(output.logits) / self.mean_margin


@dataclass(frozen=True)
class KnnPoseScorer:
    """For a calibrated model without a `PoseDiscriminator`: only a rejected shape is searched, by k-NN distance."""

    ood_detector: OodDetector

    @property
    def thresholds(self) -> PoseThresholds:
        typical_distance, rejection_distance = self.ood_detector.limits
        return PoseThresholds(*-np.log([rejection_distance, typical_distance, _DECISIVE_DISTANCE_RATIO]))

    def score_poses(self, output: ClassifierOutput) -> tuple[np.ndarray, np.ndarray]:
        scores = -np.log(self.ood_detector.compute_knn_distances(output.hidden))
        return scores, scores


def compute_logit_margins(logits: np.ndarray) -> np.ndarray:
    """Return how far the largest of each row's logits is above their mean."""
    return logits.max(1) - logits.mean(1)


def average_over_poses(output: ClassifierOutput, pose_count: int) -> ClassifierOutput:
    """Average each `pose_count` consecutive rows of every output."""
    return ClassifierOutput(*(values.reshape(-1, pose_count, values.shape[1]).mean(1) for values in output))


@dataclass(frozen=True)
class Calibration:
    """What a classifier needs for OOD scores and the pose search. An uncalibrated model has neither field."""

    ood_detector: OodDetector | None = None
    pose_discriminator: PoseDiscriminator | None = None

    @classmethod
    def from_directory(cls, directory: Path) -> "Calibration":
        return cls(OodDetector.from_directory(directory), PoseDiscriminator.from_directory(directory))

    def save_to_directory(self, directory: Path) -> None:
        for feature_bank in filter(None, (self.ood_detector, self.pose_discriminator)):
            feature_bank.save_to_directory(directory)


def predict_with_pose_search(
    network: Classifier, calibration: Calibration, points: np.ndarray, measurements: np.ndarray, search_mask: np.ndarray
) -> PoseSearchOutput:
    """Classify clouds, each in its input pose unless another is clearly better, and compute their OOD scores.

    Args:
        points: (batch, points, 3) in the canonical frame.
        measurements: as `stack_measurements` returns them.
        search_mask: (batch,) bool, False for the clouds that must not be rotated.
    """
    output, ood_detector = network.classify_points(points, measurements), calibration.ood_detector
    if ood_detector is None:
        return PoseSearchOutput(output.logits, np.zeros(len(points), np.float32), np.zeros(len(points), bool))
    is_rotated = np.zeros(len(points), bool)
    scorer = calibration.pose_discriminator or KnnPoseScorer(ood_detector)
    for index in np.flatnonzero(search_mask & (scorer.score_poses(output)[0] < scorer.thresholds.search)):
        best_output, gain = search_poses(network, scorer, points, measurements, output, int(index))
        if gain > scorer.thresholds.min_gain:
            is_rotated[index] = True
            output.logits[index], output.hidden[index] = best_output.logits, best_output.hidden
    ood_scores = ood_detector.convert_to_ood_scores(ood_detector.compute_knn_distances(output.hidden))
    return PoseSearchOutput(output.logits, ood_scores, is_rotated)


def search_poses(
    network: Classifier,
    scorer: PoseDiscriminator | KnnPoseScorer,
    points: np.ndarray,
    measurements: np.ndarray,
    output: ClassifierOutput,
    index: int,
) -> tuple[ClassifierOutput, float]:
    """Return the output, without a batch axis, for the best other pose of cloud `index`, and its gain in score.

    Swaps of the up axis are tried first. While the best pose is not upright, the octahedral rotations of the oriented
    bounding box follow, and then those of the coordinate axes.

    Args:
        output: the result of `network.classify_points(points, measurements)`.
    """
    rotation_sets = (
        lambda: UP_AXIS_ROTATIONS,
        lambda: compute_oriented_box_axes(points[index]) @ OCTAHEDRAL_ROTATIONS,
        lambda: OCTAHEDRAL_ROTATIONS,
    )
    outputs = []
    for build_rotations in rotation_sets:
        outputs.append(network.classify_rotated_points(points[[index]], measurements[[index]], build_rotations()))
        candidates = ClassifierOutput(*map(np.concatenate, zip(*outputs, strict=True)))
        uprightness, scores = scorer.score_poses(candidates)
        if uprightness[scores.argmax()] >= scorer.thresholds.stop:
            break
    input_score = scorer.score_poses(ClassifierOutput(*(values[[index]] for values in output)))[1][0]
    return ClassifierOutput(*(values[scores.argmax()] for values in candidates)), float(scores.max() - input_score)
