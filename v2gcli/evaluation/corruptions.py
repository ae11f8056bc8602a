"""Corruptions of a (P, 3) cloud in the canonical frame, to evaluate robustness. Training does not use them."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.transform import Rotation

from v2gcli.geometry.frames import rotate_from_z_up
from v2gcli.geometry.visibility import compute_visibility_masks

Corruption = Callable[[np.ndarray, np.random.Generator], np.ndarray]

_OUTLIER_FRACTION, _OUTLIER_RADIUS, _NOISE_STD, _SUBSAMPLE_FRACTION, _TILT_DEGREES = 0.006, 2.0, 0.03, 0.25, 20


def add_outliers(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    outlier_count = max(round(_OUTLIER_FRACTION * len(points)), 1)
    directions = rng.standard_normal((outlier_count, 3))
    distances = _OUTLIER_RADIUS * rng.random((outlier_count, 1)) ** (1 / 3)
    return np.concatenate([points, directions * distances / np.linalg.norm(directions, axis=1, keepdims=True)])


def add_gaussian_noise(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return points + rng.normal(0, _NOISE_STD, points.shape)


def remove_occluded_points(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Keep the points that are visible from one camera at a random azimuth."""
    rotated = Rotation.from_euler("z", rng.uniform(0, 2 * np.pi)).apply(points).astype(np.float32)
    return points[compute_visibility_masks(rotated, 4)[0]]


def subsample_points(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(points, round(_SUBSAMPLE_FRACTION * len(points)), replace=False)


def apply_random_tilt(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    heading = rng.uniform(0, 2 * np.pi)
    axis = np.array([np.cos(heading), np.sin(heading), 0])
    return Rotation.from_rotvec(_TILT_DEGREES * axis, degrees=True).apply(points)


def swap_up_axis(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rotate_from_z_up(points, "y")


def apply_random_rotation(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return Rotation.from_quat(rng.standard_normal(4)).apply(points)


# The keys are the public names in evaluation summaries.
CORRUPTIONS: dict[str, Corruption] = {
    "strays": add_outliers,
    "noise": add_gaussian_noise,
    "partial": remove_occluded_points,
    "sparse": subsample_points,
    "tilt": apply_random_tilt,
    "other_up": swap_up_axis,
    "any_pose": apply_random_rotation,
}
