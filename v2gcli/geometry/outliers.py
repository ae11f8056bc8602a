"""Outlier detection: a scan's isolated and invalid points, and small distant components of a mesh.

Farthest-point sampling selects outliers first, and the farthest point sets the scale, so one outlier distorts a shape.
Lengths are in units of the robust radius: the 90th percentile of the distances from the median point.
"""

import numpy as np

from v2gcli.geometry.frames import convert_quaternion_to_matrix
from v2gcli.geometry.kernel_math import find_first_occurrences
from v2gcli.geometry.neighbours import (
    grow_inlier_clusters,
    label_connected_components,
    label_euclidean_clusters,
    query_sorted_knn,
)

MIN_FILTER_POINTS = 20  # fewer give no reliable estimate of the spacing
OUTLIER_NEIGHBOUR_COUNT = 8
# Points are connected within LINK_RADIUS, or within LINK_SPACING_FACTOR times the distance to the 8th neighbour.
LINK_RADIUS, LINK_SPACING_FACTOR = 0.15, 2.0
VOXEL_SIZE = LINK_RADIUS / 3
# A component with this fraction of the shape is always kept, and at most this fraction of a cloud is dropped.
MAX_OUTLIER_FRACTION = 0.05
# A smaller one is kept within the link radius plus this factor times the square root of its fraction.
COMPONENT_RADIUS_FACTOR = 5.0
MESH_LINK_RADIUS = 0.25
# This many isolated outliers indicate scattered noise, some of which lies within the link radius too.
MIN_SCATTERED_OUTLIERS = 5
# A scan's sparse points are inliers if their 8th neighbours are within MAX_DENSE_SPACING, which outliers reach at about
# 5% of a scan; or within MAX_SURFACE_SPACING with a surface variation under MAX_SURFACE_VARIATION (outliers have 0.11).
MAX_DENSE_SPACING, MAX_SURFACE_SPACING, MAX_SURFACE_VARIATION = 0.3, 0.8, 0.065
SPARSE_LINK_SPACING_FACTOR = 1.7  # just enough to connect them, and so seldom the outliers around them
SPACING_SAMPLE_COUNT = 128
# Sweeping along an oblique axis keeps a wall or a floor from falling into one slab.
OBLIQUE_ROTATION = convert_quaternion_to_matrix(np.array([0.88, 0.1, 0.33, 0.32]))


def compute_inlier_mask(points: np.ndarray) -> np.ndarray:
    """Detect outliers and invalid zero rows, regardless of the points' order, translation and unit.

    Args:
        points: (P, 3), finite.

    Returns:
        (P,) bool, True for inliers.
    """
    first_indices = find_first_occurrences(points)
    counts = np.bincount(first_indices, minlength=len(points))
    inlier_mask = counts > 0
    # A sensor writes zeros for rays with no return. A valid point there would be repeated no more than others are.
    mode = counts.argmax()
    if not points[mode].any() and np.count_nonzero(counts == counts[mode]) == 1 and inlier_mask.sum() > 1:
        inlier_mask[mode] = False
    distinct_indices = np.flatnonzero(inlier_mask)
    if len(distinct_indices) >= MIN_FILTER_POINTS:
        inlier_mask[distinct_indices] = _compute_connected_mask(points.take(distinct_indices, axis=0))
    return inlier_mask[first_indices]


def compute_inlier_face_mask(vertices: np.ndarray, faces: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Detect outlier components of a welded mesh. Returns (F,) bool, True for inlier faces.

    A box around most of the area grows to include each component near it. Connected faces are never separated.
    """
    roots = label_connected_components(len(vertices), faces)
    if not roots.any():
        return np.ones(len(faces), bool)
    vertex_components = _relabel_consecutively(roots)
    face_components = vertex_components[faces[:, 0]]
    fractions = np.bincount(face_components, areas) / areas.sum()
    # Lower bounds are negated, so that a larger box has larger bounds on all six sides.
    bounds = np.full((6, len(fractions)), -np.inf)
    for side, values in zip(bounds, np.concatenate([-vertices.T, vertices.T]), strict=True):
        np.maximum.at(side, vertex_components, values)
    box = np.array([_compute_weighted_quantile(side, fractions, 1 - MAX_OUTLIER_FRACTION) for side in bounds])
    keep_mask = np.zeros(len(fractions), bool)
    while not keep_mask.all():
        gaps = np.linalg.norm(np.maximum(-bounds - np.roll(box, 3)[:, None], 0), axis=0)
        radius = np.linalg.norm(box[:3] + box[3:]) / 2
        is_near = ~keep_mask & (
            gaps <= radius * (MESH_LINK_RADIUS + COMPONENT_RADIUS_FACTOR * np.sqrt(fractions[gaps > 0].sum()))
        )
        if not is_near.any():
            break
        keep_mask |= is_near
        box = np.maximum(box, bounds[:, is_near].max(axis=1))
    return keep_mask[face_components]


def _compute_connected_mask(points: np.ndarray) -> np.ndarray:
    """Mask the distinct `points` that are in or near a large component."""
    centres, counts, voxel_indices = _voxelise_points(points)
    # Evenly spaced ranks among the points, not the voxels, in which outliers are over-represented.
    ranks = (np.arange(SPACING_SAMPLE_COUNT) + 0.5) * (len(points) / SPACING_SAMPLE_COUNT)
    squared_distances = query_sorted_knn(
        centres, np.searchsorted(np.cumsum(counts), ranks), min(OUTLIER_NEIGHBOUR_COUNT + 1, len(centres))
    )[1]
    link_radius = max(LINK_RADIUS, LINK_SPACING_FACTOR * _compute_quantile(squared_distances[:, -1], 0.9) ** 0.5)
    keep_mask = _select_inlier_clusters(centres, counts, link_radius)
    if not keep_mask.all() and (spacing := _estimate_sparse_surface_spacing(centres, link_radius)):
        link_radius = max(link_radius, SPARSE_LINK_SPACING_FACTOR * spacing)
        keep_mask = _select_inlier_clusters(centres, counts, link_radius)
    while counts[~keep_mask].sum() > MAX_OUTLIER_FRACTION * len(points):
        link_radius *= 2
        keep_mask = _select_inlier_clusters(centres, counts, link_radius)
    if not keep_mask.all():
        keep_mask[_find_near_surface_outliers(centres, counts, keep_mask)] = False
    return keep_mask[voxel_indices]


def _voxelise_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the occupied voxels' (M, 3) centroids sorted along X, their (M,) counts, and each point's voxel."""
    columns = np.ascontiguousarray(points.T, np.float64)
    columns = columns - np.partition(columns, len(points) // 2, axis=1)[:, len(points) // 2, None]
    # Dividing by a length that needs no squares first keeps them finite in any unit.
    columns /= _compute_quantile(np.abs(columns).max(axis=0), 0.9)
    columns = OBLIQUE_ROTATION @ np.clip(columns, -1e12, 1e12, out=columns)
    columns /= _compute_quantile(np.einsum("ij,ij->j", columns, columns), 0.9) ** 0.5
    voxel_indices = _relabel_consecutively(find_first_occurrences(np.rint(columns.T / VOXEL_SIZE)))
    counts = np.bincount(voxel_indices)
    centres = np.stack([np.bincount(voxel_indices, column) for column in columns], axis=1) / counts[:, None]
    order = np.argsort(centres[:, 0])
    return centres[order], counts[order], np.argsort(order)[voxel_indices]


def _select_inlier_clusters(centres: np.ndarray, counts: np.ndarray, link_radius: float) -> np.ndarray:
    cluster_labels = _relabel_consecutively(label_euclidean_clusters(centres, link_radius))
    sizes = np.bincount(cluster_labels, counts)
    # A sparsely scanned component has few of the points, but a fraction of the voxels in proportion to its area.
    fractions = np.maximum(sizes / counts.sum(), np.bincount(cluster_labels) / len(centres))
    keep_mask = sizes >= max(3, MAX_OUTLIER_FRACTION * counts.sum())
    grow_inlier_clusters(
        centres,
        cluster_labels,
        np.where(sizes > 2, link_radius + COMPONENT_RADIUS_FACTOR * np.sqrt(fractions), 0.0),
        keep_mask,
    )
    return keep_mask[cluster_labels]


def _find_near_surface_outliers(centres: np.ndarray, counts: np.ndarray, keep_mask: np.ndarray) -> np.ndarray:
    """Find the isolated points just off a densely scanned surface, if other outliers are scattered farther out."""
    singletons = np.flatnonzero(counts == 1)
    neighbour_indices, squared_distances = query_sorted_knn(
        centres, singletons, min(OUTLIER_NEIGHBOUR_COUNT + 1, len(centres))
    )
    gaps = np.sqrt(squared_distances[:, 1])
    if np.count_nonzero(~keep_mask[singletons] & (gaps > LINK_RADIUS)) < MIN_SCATTERED_OUTLIERS:
        return singletons[:0]
    return singletons[(gaps > LINK_RADIUS / 2) & ((counts[neighbour_indices[:, 1:]] > 2).mean(axis=1) >= 0.75)]


def _estimate_sparse_surface_spacing(centres: np.ndarray, link_radius: float) -> float | None:
    """Return the spacing of the cloud's sparse points if they are too dense or too planar to be outliers."""
    if len(centres) < MIN_FILTER_POINTS:
        return None
    _, squared_distances = query_sorted_knn(centres, np.arange(len(centres)), OUTLIER_NEIGHBOUR_COUNT + 1)
    sparse = centres[squared_distances[:, -1] > link_radius**2]
    if len(sparse) < MIN_FILTER_POINTS:
        return None
    neighbour_indices, squared_distances = query_sorted_knn(
        sparse, np.arange(0, len(sparse), 1 + len(sparse) // 1024), OUTLIER_NEIGHBOUR_COUNT + 1
    )
    offsets = sparse[neighbour_indices] - sparse[neighbour_indices].mean(axis=1, keepdims=True)
    variances = np.linalg.eigvalsh(offsets.transpose(0, 2, 1) @ offsets)
    spacing = float(np.median(squared_distances[:, -1])) ** 0.5
    variation = np.median(variances[:, 0] / variances.sum(axis=1))
    # With a small dense patch the robust radius is small too, so the sparse points' own extent counts.
    extent = max(1.0, float(sparse.std(axis=0).max()))
    is_surface = variation < MAX_SURFACE_VARIATION and spacing < MAX_SURFACE_SPACING * extent
    return spacing if spacing < MAX_DENSE_SPACING or is_surface else None


def _relabel_consecutively(first_indices: np.ndarray) -> np.ndarray:
    """Number groups from 0, given the index of the first member of each item's group."""
    return (np.cumsum(first_indices == np.arange(len(first_indices))) - 1)[first_indices]


def _compute_quantile(values: np.ndarray, fraction: float) -> float:
    rank = int(fraction * (len(values) - 1))
    return float(np.partition(values, rank)[rank])


def _compute_weighted_quantile(values: np.ndarray, weights: np.ndarray, fraction: float) -> float:
    order = np.argsort(values)
    return values[order[np.searchsorted(np.cumsum(weights[order]), fraction)]]
