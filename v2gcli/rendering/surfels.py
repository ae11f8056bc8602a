"""Surfel fitting: an oriented disc for each point of a cloud, estimated from its neighbours.

Each disc is clipped to the convex outline of its neighbours, so that a surface ends where its points do.
"""

import math
from typing import NamedTuple

import numpy as np

from v2gcli.geometry.jit import jit_inline, jit_kernel
from v2gcli.geometry.kernel_math import (
    Vector,
    add_vectors,
    cross,
    dot,
    load_vector,
    normalise_vector,
    scale_vector,
    store_vector,
    subtract_vectors,
)
from v2gcli.geometry.neighbours import MAX_NEIGHBOURS, build_knn_graph

CLIP_LINE_COUNT = 4
# Outlines are found for many points at once, one in each vector lane. A scratch array holds these rows of lanes: the
# first corner, the current one, the best next one so far, whether the outline is still open, and each clip line.
_OUTLINE_SIMD_WIDTH = 32
_START_X, _START_Y, _CURRENT_X, _CURRENT_Y, _NEXT_X, _NEXT_Y, _BACKWARD_EXTENT, _IS_OPEN, _CLIP_X = range(
    0, 9 * _OUTLINE_SIMD_WIDTH, _OUTLINE_SIMD_WIDTH
)
_CLIP_Y, _CLIP_DISTANCE, _SCRATCH_SIZE = (_CLIP_X + rows * CLIP_LINE_COUNT * _OUTLINE_SIMD_WIDTH for rows in (1, 2, 3))


@jit_inline
def _compute_tangent_basis(normal: Vector) -> tuple[Vector, Vector]:
    across = normalise_vector(cross(normal, (1.0, 0.0, 0.0) if abs(normal[0]) < 0.7 else (0.0, 1.0, 0.0)))
    return across, cross(normal, across)


@jit_inline
def _insert_clip_line(scratch: np.ndarray, lane: int, x: float, y: float, distance: float) -> None:
    """Insert a line into a lane's list of the nearest clip lines, which is sorted by distance."""
    for line in range(CLIP_LINE_COUNT):
        slot = line * _OUTLINE_SIMD_WIDTH + lane
        stored_x, stored_y, stored_distance = (
            scratch[_CLIP_X + slot],
            scratch[_CLIP_Y + slot],
            scratch[_CLIP_DISTANCE + slot],
        )
        nearer = distance < stored_distance
        scratch[_CLIP_X + slot], x = (x if nearer else stored_x), (stored_x if nearer else x)
        scratch[_CLIP_Y + slot], y = (y if nearer else stored_y), (stored_y if nearer else y)
        scratch[_CLIP_DISTANCE + slot], distance = min(distance, stored_distance), max(distance, stored_distance)


@jit_inline
def _initialise_outlines(scratch: np.ndarray, projected: np.ndarray, neighbour_count: int) -> None:
    """Start at the farthest neighbour, and clip behind the point, so that a sharp corner does not become a spike."""
    for neighbour in range(neighbour_count):
        for lane in range(_OUTLINE_SIMD_WIDTH):
            x, y = scratch[_CURRENT_X + lane], scratch[_CURRENT_Y + lane]
            neighbour_x, neighbour_y = projected[neighbour, 0, lane], projected[neighbour, 1, lane]
            farther = neighbour_x * neighbour_x + neighbour_y * neighbour_y > x * x + y * y
            scratch[_CURRENT_X + lane] = neighbour_x if farther else x
            scratch[_CURRENT_Y + lane] = neighbour_y if farther else y
    for neighbour in range(neighbour_count):
        for lane in range(_OUTLINE_SIMD_WIDTH):
            projection = (
                projected[neighbour, 0, lane] * scratch[_CURRENT_X + lane]
                + projected[neighbour, 1, lane] * scratch[_CURRENT_Y + lane]
            )
            scratch[_BACKWARD_EXTENT + lane] = max(scratch[_BACKWARD_EXTENT + lane], -projection)
    for lane in range(_OUTLINE_SIMD_WIDTH):
        x, y = scratch[_CURRENT_X + lane], scratch[_CURRENT_Y + lane]
        scratch[_START_X + lane], scratch[_START_Y + lane], scratch[_IS_OPEN + lane] = x, y, 1.0
        inverse = 1 / math.sqrt(x * x + y * y + 1e-300)
        _insert_clip_line(scratch, lane, -x * inverse, -y * inverse, scratch[_BACKWARD_EXTENT + lane] * inverse)


@jit_inline
def _advance_gift_wrapping(scratch: np.ndarray, projected: np.ndarray, neighbour_count: int) -> int:
    """One step of gift wrapping in every lane. Returns how many outlines are still open."""
    for lane in range(_OUTLINE_SIMD_WIDTH):
        scratch[_NEXT_X + lane], scratch[_NEXT_Y + lane] = scratch[_CURRENT_X + lane], scratch[_CURRENT_Y + lane]
    for neighbour in range(neighbour_count):
        for lane in range(_OUTLINE_SIMD_WIDTH):
            x, y = scratch[_CURRENT_X + lane], scratch[_CURRENT_Y + lane]
            next_x, next_y = scratch[_NEXT_X + lane], scratch[_NEXT_Y + lane]
            neighbour_x, neighbour_y = projected[neighbour, 0, lane], projected[neighbour, 1, lane]
            outside = (neighbour_x - x) * (next_y - y) - (neighbour_y - y) * (next_x - x)
            # The farthest of collinear points wins, so any point replaces the corner itself.
            farther = (neighbour_x - x) ** 2 + (neighbour_y - y) ** 2 > (next_x - x) ** 2 + (next_y - y) ** 2
            is_better = outside > (-1e-14 if farther else 1e-14)
            scratch[_NEXT_X + lane] = neighbour_x if is_better else next_x
            scratch[_NEXT_Y + lane] = neighbour_y if is_better else next_y
    open_count = 0
    for lane in range(_OUTLINE_SIMD_WIDTH):
        x, y = scratch[_CURRENT_X + lane], scratch[_CURRENT_Y + lane]
        next_x, next_y = scratch[_NEXT_X + lane], scratch[_NEXT_Y + lane]
        edge_x, edge_y, was_open = next_x - x, next_y - y, scratch[_IS_OPEN + lane] > 0
        inverse = 1 / math.sqrt(edge_x * edge_x + edge_y * edge_y + 1e-300)
        distance = (x * edge_y - y * edge_x) * inverse
        _insert_clip_line(scratch, lane, edge_y * inverse, -edge_x * inverse, distance if was_open else np.inf)
        is_open = was_open & ((next_x != scratch[_START_X + lane]) | (next_y != scratch[_START_Y + lane]))
        scratch[_CURRENT_X + lane], scratch[_CURRENT_Y + lane], scratch[_IS_OPEN + lane] = next_x, next_y, is_open
        open_count += is_open
    return open_count


@jit_kernel
def fit_clip_lines(
    points: np.ndarray,
    neighbours: np.ndarray,
    normals: np.ndarray,
    max_plane_distances: np.ndarray,
    search_radii: np.ndarray,
) -> np.ndarray:
    """Find the nearest edges of the convex outline of each point's neighbours.

    Args:
        points, normals: (P, 3).
        neighbours: (P, K) indices, nearest first.
        max_plane_distances, search_radii: (P,) bounds on a neighbour's distance from the point's plane and the point.

    Returns:
        (P, CLIP_LINE_COUNT, 4), as in `Surfels`.
    """
    lines, scratch = np.empty((len(points), CLIP_LINE_COUNT, 4)), np.empty(_SCRATCH_SIZE)
    projected = np.empty((neighbours.shape[1], 2, _OUTLINE_SIMD_WIDTH))  # the neighbours, in their point's plane
    for first in range(0, len(points), _OUTLINE_SIMD_WIDTH):
        scratch.fill(0.0)
        projected.fill(0.0)  # an excluded neighbour coincides with the point
        block, neighbour_count = range(first, min(first + _OUTLINE_SIMD_WIDTH, len(points))), 0
        for point in block:
            lane, normal = point - first, load_vector(normals, point)
            across, along = _compute_tangent_basis(normal)
            for slot in range(neighbours.shape[1]):
                offset = subtract_vectors(load_vector(points, neighbours[point, slot]), load_vector(points, point))
                if dot(offset, offset) > search_radii[point] ** 2:
                    break
                is_coplanar, neighbour_count = (
                    abs(dot(offset, normal)) <= max_plane_distances[point],
                    max(neighbour_count, slot + 1),
                )
                projected[slot, 0, lane] = dot(offset, across) * is_coplanar
                projected[slot, 1, lane] = dot(offset, along) * is_coplanar
            for line in range(CLIP_LINE_COUNT):
                scratch[_CLIP_DISTANCE + line * _OUTLINE_SIMD_WIDTH + lane] = 2 * search_radii[point]
        _initialise_outlines(scratch, projected, neighbour_count)
        for _ in range(neighbour_count):
            if not _advance_gift_wrapping(scratch, projected, neighbour_count):
                break
        for point in block:
            across, along = _compute_tangent_basis(load_vector(normals, point))
            for line in range(CLIP_LINE_COUNT):
                entry = line * _OUTLINE_SIMD_WIDTH + point - first
                x, y, z = add_vectors(
                    scale_vector(across, scratch[_CLIP_X + entry]), scale_vector(along, scratch[_CLIP_Y + entry])
                )
                lines[point, line, 0], lines[point, line, 1], lines[point, line, 2] = x, y, z
                lines[point, line, 3] = scratch[_CLIP_DISTANCE + entry]
    return lines


# The constants below were fitted to bring images of 1,024 points closest to those of their meshes.
_PADDED_NEIGHBOUR_COUNT = 32  # the neighbours, padded to whole vector registers
# Trial planes pass through the point and two others of this many nearest.
_PLANE_CANDIDATE_COUNT = 8
# This many points on one plane indicate a flat face.
_MIN_PLANE_SUPPORT = 6
# Normals are not averaged across a fold whose cosine is below this.
_CREASE_COSINE = 0.55
# The local spacing is the distance to this nearest neighbour. The lengths after it are in that unit.
_SPACING_RANK = 5
_FLAT_TOLERANCE = 0.01
_CURVED_TOLERANCE = 0.3
_FIT_BANDWIDTH = 1.2
_SMOOTHING_BANDWIDTH = 2.5
# For evenly spaced points, and for random ones, which leave wider gaps to bridge.
_SURFEL_RADIUS_RANGE = (1.28, 1.6)
_FLAT_SEARCH_RADIUS_RANGE = (1.55, 3.0)
_CURVED_SEARCH_RADIUS_RANGE = (1.35, 2.0)


class Surfels(NamedTuple):
    """Discs, clipped by straight lines where the surface ends or folds.

    Attributes:
        normals: (n, 3), unit, of either sign.
        radii: (n,).
        clip_lines: (n, CLIP_LINE_COUNT, 4): an outward direction in the disc's plane, and the line's distance along it.
        spacing: the median distance between neighbours.
    """

    normals: np.ndarray
    radii: np.ndarray
    clip_lines: np.ndarray
    spacing: float


def fit_surfels(points: np.ndarray) -> Surfels:
    """Fit surfels to (P, 3) distinct float64 points."""
    neighbours = build_knn_graph(points, min(MAX_NEIGHBOURS, len(points)))
    nearest, local, mean_local = _estimate_point_spacings(points, neighbours)
    # The median, in a third of the time of np.median.
    spacing = float(np.sort(local)[[(len(local) - 1) // 2, len(local) // 2]].sum() / 2)
    # Averaged to reduce sampling noise, and capped so that an outlier's disc stays small.
    spacings = np.minimum(mean_local, 1.5 * spacing)
    # Gaps to the nearest point vary by a tenth in an even cloud, and by half in a random one.
    unevenness = nearest.std() / (nearest.mean() or 1)
    radius, flat_radii, curved_radii = (
        np.interp(unevenness, (0.1, 0.45), bounds) * spacings
        for bounds in (_SURFEL_RADIUS_RANGE, _FLAT_SEARCH_RADIUS_RANGE, _CURVED_SEARCH_RADIUS_RANGE)
    )
    normals, is_flat = _smooth_normals(points, neighbours, spacings, *_estimate_normals(points, neighbours, spacings))
    lines = fit_clip_lines(
        points, neighbours, normals, _CURVED_TOLERANCE * spacings, np.where(is_flat, flat_radii, curved_radii)
    )
    # A point with no neighbour on its surface has clip lines with no direction, and shrinks to a dot.
    return Surfels(normals, radius * (np.einsum("ij,ij->i", lines[:, 0, :3], lines[:, 0, :3]) > 0), lines, spacing)


@jit_kernel
def _estimate_point_spacings(points: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """(3, n): the distance to the nearest point, the local spacing, and the nearby points' mean local spacing."""
    spacings, last = np.zeros((3, len(points))), neighbours.shape[1] - 1
    for point in range(len(points)):
        for row, rank in enumerate((1, _SPACING_RANK)):
            offset = subtract_vectors(
                load_vector(points, neighbours[point, min(rank, last)]), load_vector(points, point)
            )
            spacings[row, point] = math.sqrt(dot(offset, offset))
    averaged_count = min(_PLANE_CANDIDATE_COUNT, last + 1)
    for point in range(len(points)):
        for slot in range(averaged_count):
            spacings[2, point] += spacings[1, neighbours[point, slot]] / averaged_count
    return spacings


@jit_inline
def _fit_consensus_plane(offsets: np.ndarray, columns: np.ndarray, tolerance: float) -> tuple[Vector, int]:
    """The trial plane that most neighbours lie on. Unlike a least-squares fit, it keeps creases sharp.

    `columns` is (3, _PADDED_NEIGHBOUR_COUNT) float32: the (neighbours, 3) `offsets` again, laid out for counting.
    """
    best_pair, max_support = 0, 0
    for first in range(1, min(_PLANE_CANDIDATE_COUNT, len(offsets))):
        for second in range(1, first):
            a, b = load_vector(offsets, first), load_vector(offsets, second)
            normal = cross(a, b)
            squared_norm = dot(normal, normal)
            x, y, z = np.float32(normal[0]), np.float32(normal[1]), np.float32(normal[2])
            limit, support = np.float32(tolerance * math.sqrt(squared_norm)), np.int32(0)
            for lane in range(_PADDED_NEIGHBOUR_COUNT):
                height = x * columns[0, lane] + y * columns[1, lane] + z * columns[2, lane]
                support = np.int32(support + np.int32(abs(height) < limit))
            # Three points nearly in line fix no plane.
            is_better = (support > max_support) & (squared_norm >= 0.1 * dot(a, a) * dot(b, b))
            best_pair = first * _PLANE_CANDIDATE_COUNT + second if is_better else best_pair
            max_support = int(support) if is_better else max_support
    return normalise_vector(
        cross(
            load_vector(offsets, best_pair // _PLANE_CANDIDATE_COUNT),
            load_vector(offsets, best_pair % _PLANE_CANDIDATE_COUNT),
        )
    ), max_support


@jit_inline
def _compute_distance_weight(offset: Vector, bandwidth: float) -> float:
    return 1 / (1 + dot(offset, offset) / (bandwidth**2 + 1e-30)) ** 2


@jit_inline
def _fit_least_squares_normal(offsets: np.ndarray, spacing: float) -> Vector:
    """Return the direction of least weighted variance of the neighbours' `offsets`."""
    x = y = z = mean = (0.0, 0.0, 0.0)
    total = 0.0
    for neighbour in range(len(offsets)):
        offset = load_vector(offsets, neighbour)
        weight = _compute_distance_weight(offset, _FIT_BANDWIDTH * spacing)
        weighted = scale_vector(offset, weight)
        x = add_vectors(x, scale_vector(weighted, offset[0]))
        y = add_vectors(y, scale_vector(weighted, offset[1]))
        z = add_vectors(z, scale_vector(weighted, offset[2]))
        mean, total = add_vectors(mean, weighted), total + weight
    # The ridge gives points in line a normal too.
    ridge = 1e-4 * spacing**2 + 1e-30
    x = add_vectors(subtract_vectors(x, scale_vector(mean, mean[0] / total)), (ridge, 0.0, 0.0))
    y = add_vectors(subtract_vectors(y, scale_vector(mean, mean[1] / total)), (0.0, ridge, 0.0))
    z = add_vectors(subtract_vectors(z, scale_vector(mean, mean[2] / total)), (0.0, 0.0, ridge))
    # Inverse iteration on the covariance, by its adjugate.
    x, y, z = cross(y, z), cross(z, x), cross(x, y)
    normal = x if x[0] >= max(y[1], z[2]) else y if y[1] >= z[2] else z
    for _ in range(4):
        normal = normalise_vector((dot(x, normal), dot(y, normal), dot(z, normal)))
    return normal


@jit_kernel
def _estimate_normals(
    points: np.ndarray, neighbours: np.ndarray, spacings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(n, 3) normals, and (n,) how many neighbours share the point's flat face; 0 where the surface curves."""
    normals, supports = np.empty((len(points), 3)), np.zeros(len(points), np.int64)
    offsets = np.empty((neighbours.shape[1], 3))
    columns = np.full((3, _PADDED_NEIGHBOUR_COUNT), np.nan, np.float32)  # NaN lies on no plane
    for point in range(len(points)):
        for neighbour in range(len(offsets)):
            offset = subtract_vectors(load_vector(points, neighbours[point, neighbour]), load_vector(points, point))
            store_vector(offsets, neighbour, offset)
            columns[0, neighbour], columns[1, neighbour], columns[2, neighbour] = offset
        normal, support = _fit_consensus_plane(offsets, columns, _FLAT_TOLERANCE * spacings[point])
        if support >= _MIN_PLANE_SUPPORT:
            supports[point] = support
        else:
            normal = _fit_least_squares_normal(offsets, spacings[point])
        store_vector(normals, point, normal)
    return normals, supports


@jit_kernel
def _smooth_normals(
    points: np.ndarray, neighbours: np.ndarray, spacings: np.ndarray, normals: np.ndarray, supports: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give each point the normal of the best-supported plane through it, or else the mean of similar normals."""
    smoothed, is_flat = np.empty_like(normals), np.empty(len(points), np.bool_)
    for point in range(len(points)):
        point_normal, spacing = load_vector(normals, point), spacings[point]
        total = plane_normal = (0.0, 0.0, 0.0)
        max_support = 0
        for slot in range(neighbours.shape[1]):
            neighbour = neighbours[point, slot]
            offset = subtract_vectors(load_vector(points, neighbour), load_vector(points, point))
            normal = load_vector(normals, neighbour)
            if supports[neighbour] > max_support and abs(dot(offset, normal)) < _FLAT_TOLERANCE * spacing:
                plane_normal, max_support = normal, supports[neighbour]
            cosine = dot(normal, point_normal)
            weight = max(abs(cosine) - _CREASE_COSINE, 0.0) * _compute_distance_weight(
                offset, _SMOOTHING_BANDWIDTH * spacing
            )
            total = add_vectors(total, scale_vector(normal, math.copysign(weight, cosine)))
        store_vector(smoothed, point, plane_normal if max_support else normalise_vector(total))
        is_flat[point] = max_support > 0
    return smoothed, is_flat
