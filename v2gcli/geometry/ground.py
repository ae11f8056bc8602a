"""Ground removal for Z-up scans, and counting of the objects that remain.

A ground is a single, roughly horizontal sheet of points under the rest of the cloud. It differs from an object's flat
base in that it extends beyond the footprint of the rest, or that it carries several separate objects. Results do not
depend on the unit or the origin.
"""

from typing import NamedTuple

import numpy as np

from v2gcli.geometry.kernel_math import find_first_occurrences
from v2gcli.geometry.neighbours import label_euclidean_clusters, query_sorted_knn
from v2gcli.geometry.sampling import normalise_to_unit_box

MIN_OBJECT_POINTS, MIN_GROUND_POINTS = 10, 16
MIN_SCENE_OBJECTS = 5  # occlusion splits the scan of one object into fewer clusters than this
MAX_SLOPE_DEGREES = 25.0
_MAX_FIT_POINTS = 16_384  # a larger cloud is subsampled
# Heights above the plane, in standard deviations of the ground's noise: up to the first a point is ground, from the
# second it counts towards the footprint, and the object must reach the third.
_GROUND_STDS, _ELEVATED_STDS, _MIN_OBJECT_STDS = 3.0, 4.5, 7.0
# Relative to half the bounding box's longest side. The first makes a very thin plate count as one sheet.
_MIN_NOISE_STD, _MIN_OBJECT_HEIGHT = 1e-3, 0.02
# The ground must extend beyond the footprint by this fraction of its width, in this fraction of the directions.
_MIN_MARGIN, _MIN_SURROUNDED_FRACTION = 0.03, 0.75
_FOOTPRINT_TRIM_FRACTION = 0.01  # of the elevated points in each direction, so that clutter does not widen it
_MAX_BELOW_FRACTION = 0.03
# The two faces of a plate give heights with a kurtosis near 1. Uniform noise has 1.8, and Gaussian noise 3.
_MIN_KURTOSIS = 1.6
_MAX_NOISE_GROWTH = 1.3
_GRID_SIZE = 8
# A sheet that does not surround the rest is a ground if it has this fraction of the points and this many objects on it.
_MIN_SCENE_GROUND_FRACTION, _MIN_SUPPORTED_OBJECTS = 0.1, 3
_PLANE_TRIALS, _REFINEMENT_STEPS = 48, 3

# Points are connected within this multiple of the distance to the 8th neighbour, or this fraction of the box's half.
_LINK_SPACING_FACTOR, _MIN_LINK_RADIUS = 3.0, 0.03
_SPACING_RANK, _SPACING_SAMPLE_COUNT = 8, 64
_MIN_OBJECT_FRACTION = 0.005

_ANGLES = np.arange(48) * (2 * np.pi / 48)
_OUTLINE_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_FOOTPRINT_DIRECTIONS = _OUTLINE_DIRECTIONS[::3].astype(np.float32)
# The three corners of each trial plane, as fractions of the candidates' count: about a third apart.
_TRIAL_FRACTIONS = np.random.default_rng(0).random((_PLANE_TRIALS, 1)) + np.arange(3) / 3
_TRIAL_FRACTIONS += np.random.default_rng(1).uniform(-0.1, 0.1, (_PLANE_TRIALS, 3))


class _Plane(NamedTuple):
    """The plane z = `coefficients` . (x, y, 1), and the standard deviation of the ground's heights above it."""

    coefficients: np.ndarray
    noise_std: float

    def compute_heights(self, points: np.ndarray) -> np.ndarray:
        """Return the (P,) heights of `points` above the plane, in units of `noise_std`."""
        a, b, c = self.coefficients
        return (points @ (-a, -b, 1.0) - c) / self.noise_std


def compute_ground_mask(points: np.ndarray) -> np.ndarray:
    """Detect the ground or floor that supports an object or a scene.

    Args:
        points: (P, 3), finite and Z-up.

    Returns:
        (P,) bool, True for points on or below the ground. All False if there is no ground, as for a shape that is
        itself flat or that only has a flat base.
    """
    if len(points) >= MIN_OBJECT_POINTS + MIN_GROUND_POINTS:
        points = normalise_to_unit_box(points)[0]
        sample = _subsample_points(points)
        if plane := _fit_surrounding_ground(sample) or _fit_scene_ground(sample):
            return plane.compute_heights(points) <= _GROUND_STDS
    return np.zeros(len(points), bool)


def count_objects(points: np.ndarray) -> int:
    """Count the large clusters of a cloud that are separated horizontally by several times the point spacing.

    Args:
        points: (P, 3), finite and Z-up, without the ground.

    Returns:
        At least 1, unless P is 0. A count of `MIN_SCENE_OBJECTS` or more indicates a scene.
    """
    if len(points) < 2 * MIN_OBJECT_POINTS:
        return min(len(points), 1)
    points = normalise_to_unit_box(_subsample_points(points))[0]
    points = points[np.argsort(points[:, 0])]
    distinct = points[find_first_occurrences(points) == np.arange(len(points))]
    if len(distinct) <= _SPACING_RANK:
        return 1
    query_indices = np.linspace(0, len(distinct) - 1, _SPACING_SAMPLE_COUNT).astype(np.int64)
    spacing = np.median(query_sorted_knn(distinct, query_indices, _SPACING_RANK + 1)[1][:, -1]) ** 0.5
    link_radius = max(_LINK_SPACING_FACTOR * float(spacing), _MIN_LINK_RADIUS)
    # One point represents each cell of a horizontal grid, which bounds the cost of clustering.
    distinct[:, 2] = 0
    cell_counts = np.bincount(find_first_occurrences(np.rint(distinct * (3 / link_radius))))
    representatives = np.flatnonzero(cell_counts)
    sizes = np.bincount(label_euclidean_clusters(distinct[representatives], link_radius), cell_counts[representatives])
    return max(int(np.count_nonzero(sizes >= max(MIN_OBJECT_POINTS, _MIN_OBJECT_FRACTION * len(distinct)))), 1)


def _subsample_points(points: np.ndarray) -> np.ndarray:
    if len(points) <= _MAX_FIT_POINTS:
        return points
    return points[np.random.default_rng(0).choice(len(points), _MAX_FIT_POINTS, replace=False)]


def _fit_surrounding_ground(points: np.ndarray) -> _Plane | None:
    """Find a ground that extends beyond the footprint of the other (P, 3) `points`, which are in [-1, 1].

    The vertices of the horizontal convex hull are then ground points, however sparse the ground is.
    """
    indices = (_OUTLINE_DIRECTIONS @ points[:, :2].T).argmax(axis=1)
    plane = _fit_robust_plane(points[indices[indices != np.roll(indices, 1)]])
    if plane is None:
        return None
    projections = _FOOTPRINT_DIRECTIONS @ points[:, :2].T.astype(np.float32)  # (directions, P)
    widths = np.ptp(projections, axis=1)
    for step in range(_REFINEMENT_STEPS + 1):
        heights = plane.compute_heights(points)
        is_elevated = heights > _ELEVATED_STDS
        elevated_count = np.count_nonzero(is_elevated)
        if elevated_count < MIN_OBJECT_POINTS:
            return None
        rank = elevated_count - 1 - int(_FOOTPRINT_TRIM_FRACTION * elevated_count)
        footprint = np.partition(projections.compress(is_elevated, axis=1), rank, axis=1)[:, rank]
        padded_footprint = footprint + _MIN_MARGIN / 2 * widths  # covers the object's lowest points too
        is_outside = (projections > padded_footprint[:, None]).any(axis=0) & (np.abs(heights) <= _ELEVATED_STDS)
        if np.count_nonzero(is_outside) < MIN_GROUND_POINTS:
            return None
        if step < _REFINEMENT_STEPS:
            # Only the points outside the footprint refine the plane, so a dense object cannot bias it.
            plane = _fit_least_squares_plane(points[is_outside])
    extents = projections.compress(np.abs(heights) <= _GROUND_STDS, axis=1).max(axis=1, initial=-np.inf)
    min_margins = np.maximum(_MIN_MARGIN * widths, 2 * _ELEVATED_STDS * plane.noise_std)
    is_surrounded = np.mean(extents - footprint >= min_margins) >= _MIN_SURROUNDED_FRACTION
    # On a surface that rises from a level border, such as a hip roof, the noise estimate grows with every step.
    has_converged = np.mean(heights[is_outside] ** 2) <= _MAX_NOISE_GROWTH**2
    return plane if is_surrounded and has_converged and _is_supporting_sheet(plane, heights) else None


def _fit_scene_ground(points: np.ndarray) -> _Plane | None:
    """Find a ground under several objects, which may reach the border of the (P, 3) `points` in [-1, 1].

    The lowest points of most cells of a horizontal grid are then ground points.
    """
    x, y = ((points[:, :2].T + 1) * (_GRID_SIZE / 2)).astype(np.int64).clip(0, _GRID_SIZE - 1)
    cells, lowest_indices = x * _GRID_SIZE + y, np.full(_GRID_SIZE**2, -1)
    min_heights = np.full(_GRID_SIZE**2, np.inf)
    np.minimum.at(min_heights, cells, points[:, 2])
    indices = np.flatnonzero(points[:, 2] == min_heights[cells])
    lowest_indices[cells[indices]] = indices
    plane = _fit_robust_plane(points[lowest_indices[lowest_indices >= 0]])
    if plane is None:
        return None
    for _ in range(_REFINEMENT_STEPS):
        is_near = np.abs(plane.compute_heights(points)) <= _ELEVATED_STDS
        if np.count_nonzero(is_near) < MIN_GROUND_POINTS:
            return None
        plane = _fit_least_squares_plane(points[is_near])
    heights = plane.compute_heights(points)
    is_scene = (
        np.mean(is_near) >= _MIN_SCENE_GROUND_FRACTION
        and _is_supporting_sheet(plane, heights)
        and count_objects(points[heights > _ELEVATED_STDS]) >= _MIN_SUPPORTED_OBJECTS
    )
    return plane if is_scene else None


def _is_supporting_sheet(plane: _Plane, heights: np.ndarray) -> bool:
    """Check that `plane` is a single level sheet with an object above it and almost nothing below it."""
    elevated, squares = heights[heights > _ELEVATED_STDS], heights[np.abs(heights) <= _GROUND_STDS] ** 2
    min_height = max(_MIN_OBJECT_STDS, _MIN_OBJECT_HEIGHT / plane.noise_std)
    return bool(
        len(squares) >= MIN_GROUND_POINTS
        and np.hypot(*plane.coefficients[:2]) <= np.tan(np.radians(MAX_SLOPE_DEGREES))
        and np.count_nonzero(elevated >= min_height) >= max(MIN_OBJECT_POINTS / 2, len(elevated) / 10)
        and np.count_nonzero(heights < -_ELEVATED_STDS) <= _MAX_BELOW_FRACTION * min(len(elevated), len(squares))
        and (plane.noise_std == _MIN_NOISE_STD or np.mean(squares**2) >= _MIN_KURTOSIS * np.mean(squares) ** 2)
    )


def _fit_robust_plane(candidates: np.ndarray) -> _Plane | None:
    """Fit a level plane to the majority of (N, 3) `candidates`, by least median of squares (Rousseeuw, 1984)."""
    count = len(candidates)
    if count < 3:
        return None
    corners = candidates[(_TRIAL_FRACTIONS * count).astype(np.int64) % count]  # (trials, 3, 3)
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    is_level = np.abs(normals[:, 2]) > np.cos(np.radians(MAX_SLOPE_DEGREES)) * np.linalg.norm(normals, axis=1)
    if not is_level.any():
        return None
    offsets = candidates - corners[is_level, :1]
    residuals = np.abs(np.einsum("tpa,ta->tp", offsets, normals[is_level] / normals[is_level, 2:]))
    # The rank allows for the three corners of a trial, whose residuals are zero.
    medians = np.sort(residuals, axis=1)[:, min((count + 3) // 2, count - 1)]
    best = medians.argmin()
    max_residual = _ELEVATED_STDS * max(medians[best], _MIN_NOISE_STD)
    return _fit_least_squares_plane(candidates[residuals[best] <= max_residual])


def _fit_least_squares_plane(points: np.ndarray) -> _Plane:
    design = np.column_stack([points[:, :2], np.ones(len(points))])
    coefficients = np.linalg.lstsq(design.T @ design, design.T @ points[:, 2])[0]
    residuals = points[:, 2] - design @ coefficients
    return _Plane(coefficients, max(float(residuals @ residuals / max(len(points) - 3, 1)) ** 0.5, _MIN_NOISE_STD))
