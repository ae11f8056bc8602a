"""Per-camera visibility by hidden point removal (Katz et al., 2007), with quickhull (Barber et al., 1996)."""

import math
from typing import NamedTuple

import numpy as np

from v2gcli.geometry.cameras import get_camera_positions
from v2gcli.geometry.frames import rotate_to_frame
from v2gcli.geometry.jit import jit_inline, jit_kernel
from v2gcli.geometry.kernel_math import (
    add_vectors,
    cross,
    dot,
    find_first_occurrences,
    load_vector,
    normalise_vector,
    scale_vector,
    store_vector,
    subtract_vectors,
)

# Heights below this, for points of about unit size, are rounding.
_HULL_EPSILON = 1e-13
_NO_INDEX = -1
# The starting tetrahedron: its faces, anticlockwise from outside, and the face across each of their edges.
TETRAHEDRON = np.array([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
_TETRAHEDRON_FACES = np.array([[0, 1, 2], [0, 3, 1], [0, 2, 3], [1, 3, 2]])
_TETRAHEDRON_ADJACENCY = np.array([[1, 3, 2], [2, 3, 0], [0, 3, 1], [1, 2, 0]])


class _Hull(NamedTuple):
    """Faces, whose edge e runs from corner e to the next. Each keeps a linked list of the points above it."""

    face_vertices: np.ndarray  # (faces, 3)
    neighbours: np.ndarray  # (faces, 3)
    planes: np.ndarray  # (faces, 4): outward normal and offset
    farthest_point: np.ndarray  # (faces,) the head of the list, which is its highest point
    farthest_distance: np.ndarray  # (faces,) that point's height
    next_point: np.ndarray  # (points,) the next in the list


@jit_inline
def _compute_plane_distance(hull: _Hull, face: int, points: np.ndarray, point: int) -> float:
    return dot(load_vector(hull.planes, face), load_vector(points, point)) - hull.planes[face, 3]


@jit_inline
def _set_hull_face(hull: _Hull, face: int, points: np.ndarray, a: int, b: int, c: int) -> None:
    hull.face_vertices[face, 0], hull.face_vertices[face, 1], hull.face_vertices[face, 2] = a, b, c
    corner = load_vector(points, a)
    normal = normalise_vector(
        cross(subtract_vectors(load_vector(points, b), corner), subtract_vectors(load_vector(points, c), corner))
    )
    store_vector(hull.planes, face, normal)
    hull.planes[face, 3] = dot(normal, corner)
    hull.farthest_point[face] = _NO_INDEX


@jit_inline
def _assign_point_to_face(hull: _Hull, faces: np.ndarray, face_count: int, points: np.ndarray, point: int) -> None:
    """Add `point` to the list of the first of `faces` that it is above, if any."""
    for index in range(face_count):
        face = faces[index]
        height = _compute_plane_distance(hull, face, points, point)
        if height > _HULL_EPSILON:
            head = hull.farthest_point[face]
            if head == _NO_INDEX or height > hull.farthest_distance[face]:
                hull.next_point[point], hull.farthest_point[face], hull.farthest_distance[face] = head, point, height
            else:
                hull.next_point[point], hull.next_point[head] = hull.next_point[head], point
            break


@jit_inline
def _find_horizon(
    hull: _Hull, points: np.ndarray, apex: int, visible_faces: np.ndarray, visible_from: np.ndarray, horizon: np.ndarray
) -> tuple[int, int]:
    """Flood-fill from `visible_faces[0]` the faces visible from `apex`. Horizon rows are (start, end, outer face)."""
    visible_from[visible_faces[0]] = apex
    visible_count, edge_count, visited_count = 1, 0, 0
    while visited_count < visible_count:
        face = visible_faces[visited_count]
        visited_count += 1
        for edge in range(3):
            neighbour = hull.neighbours[face, edge]
            if visible_from[neighbour] == apex:
                continue
            if _compute_plane_distance(hull, neighbour, points, apex) > _HULL_EPSILON:
                visible_from[neighbour] = apex
                visible_faces[visible_count] = neighbour
                visible_count += 1
            else:
                horizon[edge_count, 0] = hull.face_vertices[face, edge]
                horizon[edge_count, 1] = hull.face_vertices[face, edge + 1 if edge < 2 else 0]
                horizon[edge_count, 2] = neighbour
                edge_count += 1
    return visible_count, edge_count


@jit_inline
def _is_single_loop(horizon: np.ndarray, edge_count: int, edge_by_start_vertex: np.ndarray) -> bool:
    """Check the horizon, which rounding can pinch if the apex is almost on the hull. Fills `edge_by_start_vertex`."""
    for edge in range(edge_count):
        edge_by_start_vertex[horizon[edge, 0]] = edge
    edge = 0
    for steps in range(1, edge_count + 1):
        edge = edge_by_start_vertex[horizon[edge, 1]]
        if edge == 0:
            return steps == edge_count
    return False


@jit_inline
def _add_cone_faces(
    hull: _Hull,
    points: np.ndarray,
    apex: int,
    horizon: np.ndarray,
    edge_count: int,
    edge_by_start_vertex: np.ndarray,
    cone_faces: np.ndarray,
) -> None:
    """Join the horizon to the apex, with the faces numbered in `cone_faces`."""
    for edge in range(edge_count):
        face, start, end, outer_face = cone_faces[edge], horizon[edge, 0], horizon[edge, 1], horizon[edge, 2]
        _set_hull_face(hull, face, points, start, end, apex)
        next_face = cone_faces[edge_by_start_vertex[end]]
        hull.neighbours[face, 0], hull.neighbours[face, 1], hull.neighbours[next_face, 2] = outer_face, next_face, face
        for side in range(3):
            if hull.face_vertices[outer_face, side] == end:
                hull.neighbours[outer_face, side] = face


@jit_kernel
def compute_hull_vertex_mask(points: np.ndarray) -> np.ndarray:
    """Mask the convex hull's vertices among (P, 3) float64 points of about unit size.

    The first four must be a scaled and moved `TETRAHEDRON`, so there are no flat cases.
    """
    capacity = 2 * len(points)
    hull = _Hull(
        np.empty((capacity, 3), np.int64),
        np.empty((capacity, 3), np.int64),
        np.empty((capacity, 4)),
        np.empty(capacity, np.int64),
        np.empty(capacity),
        np.empty(len(points), np.int64),
    )
    faces, visible_from = np.empty(capacity, np.int64), np.full(capacity, _NO_INDEX, np.int64)
    horizon, edge_by_start_vertex = np.empty((2 * capacity, 3), np.int64), np.empty(len(points), np.int64)
    unassigned, free_faces, pending = (
        np.empty(len(points), np.int64),
        np.empty(capacity, np.int64),
        np.empty(capacity, np.int64),
    )
    is_pending = np.zeros(capacity, np.bool_)
    for face in range(4):
        _set_hull_face(
            hull, face, points, _TETRAHEDRON_FACES[face, 0], _TETRAHEDRON_FACES[face, 1], _TETRAHEDRON_FACES[face, 2]
        )
        for edge in range(3):
            hull.neighbours[face, edge] = _TETRAHEDRON_ADJACENCY[face, edge]
        faces[face], pending[face], is_pending[face] = face, face, True
    for point in range(4, len(points)):
        _assign_point_to_face(hull, faces, 4, points, point)

    face_count, free_count, pending_count = 4, 0, 4
    while pending_count:
        faces[0] = face = pending[pending_count - 1]
        apex = hull.farthest_point[face]
        if apex == _NO_INDEX:
            pending_count -= 1
            is_pending[face] = False
            continue
        hull.farthest_point[face] = hull.next_point[apex]
        visible_count, edge_count = _find_horizon(hull, points, apex, faces, visible_from, horizon)
        if not _is_single_loop(horizon, edge_count, edge_by_start_vertex):
            continue

        unassigned_count = 0
        for index in range(visible_count):
            face = faces[index]
            point = hull.farthest_point[face]
            while point != _NO_INDEX:
                unassigned[unassigned_count] = point
                unassigned_count += 1
                point = hull.next_point[point]
            hull.farthest_point[face] = hull.face_vertices[face, 0] = _NO_INDEX
            free_faces[free_count] = face
            free_count += 1
        for edge in range(edge_count):
            if free_count:
                free_count -= 1
                faces[edge] = free_faces[free_count]
            else:
                faces[edge] = face_count
                face_count += 1
        _add_cone_faces(hull, points, apex, horizon, edge_count, edge_by_start_vertex, faces)
        for index in range(unassigned_count):
            _assign_point_to_face(hull, faces, edge_count, points, unassigned[index])
        for edge in range(edge_count):
            face = faces[edge]
            if hull.farthest_point[face] != _NO_INDEX and not is_pending[face]:
                pending[pending_count], is_pending[face] = face, True
                pending_count += 1

    on_hull = np.zeros(len(points), np.bool_)
    for face in range(face_count):
        if hull.face_vertices[face, 0] != _NO_INDEX:
            for corner in range(3):
                on_hull[hull.face_vertices[face, corner]] = True
    return on_hull


# Points that almost coincide would make faces too small to have a normal.
_COINCIDENCE_TOLERANCE = 2.0**-17
_SEED_TETRAHEDRON_SIZE = 1e-3
# The seed tetrahedron's four corners and the camera come before the flipped points.
_FIRST_POINT_INDEX = 5


def compute_flip_radius_factor(point_count: int) -> float:
    """Return the flip radius over the farthest point's distance. Denser clouds need larger radii."""
    return max(2.0, 10 ** (1.5 + 0.25 * math.log2(point_count / 1024)))


def compute_visibility_masks(points: np.ndarray, views: int, frame: str = "stored") -> np.ndarray:
    """Compute which points each camera sees. Coincident points get the same result.

    Args:
        points: (P, 3), in the canonical frame.
        views: the number of cameras, a key of `CAMERA_RIGS`.
        frame: see `rotate_to_frame`.

    Returns:
        (views, P) bool.
    """
    points = rotate_to_frame(points, frame)
    distinct, inverse = np.unique(
        find_first_occurrences(np.round(points / _COINCIDENCE_TOLERANCE)), return_inverse=True
    )
    cloud, factor = points[distinct].astype(np.float64), compute_flip_radius_factor(len(distinct))
    masks = [
        compute_hull_vertex_mask(_apply_spherical_flip(cloud, camera, factor))[_FIRST_POINT_INDEX:]
        for camera in get_camera_positions(views)
    ]
    return np.take(masks, inverse, axis=1)


@jit_kernel
def _apply_spherical_flip(points: np.ndarray, camera: np.ndarray, factor: float) -> np.ndarray:
    """Reflect points in a sphere about the camera, in units of its radius, as the input of `compute_hull_vertex_mask`.

    A small tetrahedron half-way to the points seeds the hull. It is inside the hull of any solid cloud, and gives a
    flat or collinear one the thickness that it lacks.
    """
    eye = (camera[0], camera[1], camera[2])
    farthest = 0.0
    for point in range(len(points)):
        ray = subtract_vectors(load_vector(points, point), eye)
        farthest = max(farthest, dot(ray, ray))
    radius = factor * math.sqrt(farthest)

    flipped = np.zeros((_FIRST_POINT_INDEX + len(points), 3))
    total = (0.0, 0.0, 0.0)
    for point in range(len(points)):
        ray = subtract_vectors(load_vector(points, point), eye)
        image = scale_vector(ray, 2 / math.sqrt(dot(ray, ray)) - 1 / radius)
        store_vector(flipped, _FIRST_POINT_INDEX + point, image)
        total = add_vectors(total, image)
    for corner in range(4):
        offset = scale_vector(load_vector(TETRAHEDRON, corner), _SEED_TETRAHEDRON_SIZE)
        store_vector(flipped, corner, add_vectors(scale_vector(total, 0.5 / len(points)), offset))
    return flipped
