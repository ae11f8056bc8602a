"""Distinguishing a copy of a shape from its mirror image, which has the same moment invariants."""

from enum import Enum, auto

import numpy as np
from scipy.spatial import KDTree

from v2gcli.curation.index import ShapeGeometry
from v2gcli.geometry.frames import OCTAHEDRAL_ROTATIONS, compute_principal_axes

# Distances are in units of the root-mean-square radius.
_VERTEX_TOLERANCE = 2e-3
_MAX_ANCHOR_CANDIDATES = 256
_PROBE_COUNT, _SOURCE_COUNT, _TARGET_COUNT = 128, 768, 16_384  # points
_REFINED_ROTATION_COUNT, _ICP_ITERATIONS = 4, 6
# The reflection must reduce the mean squared distance by this factor, which sampling noise alone does not.
_MIN_ERROR_RATIO = 2.0
_REFLECTION = np.array([-1.0, 1.0, 1.0])


class Congruence(Enum):
    """The relation between two shapes with equal invariants, ignoring position and scale."""

    RIGID = auto()  # A rotation maps the vertices of one onto those of the other.
    MIRRORED = auto()  # A reflection aligns them, and no rotation does.
    APPROXIMATE = auto()  # The vertices differ, and a reflection fits no better than a rotation.


def classify_congruence(first: ShapeGeometry, second: ShapeGeometry) -> Congruence:
    """Compare the vertices, which detects a feature of any size, and if they differ, register the surfaces."""
    source, target = (_normalise(shape.mesh.vertices if shape.mesh else shape.points) for shape in (first, second))
    if _match_vertices(source, target):
        return Congruence.RIGID
    if _match_vertices(source * _REFLECTION, target):
        return Congruence.MIRRORED
    if first.mesh and not second.mesh:  # The denser sample is the better target.
        first, second = second, first
    source, tree = _sample_surface(first)[:_SOURCE_COUNT], KDTree(_sample_surface(second))
    error, reflected_error = (_compute_registration_error(points, tree) for points in (source, source * _REFLECTION))
    return Congruence.MIRRORED if error > _MIN_ERROR_RATIO * reflected_error else Congruence.APPROXIMATE


def _normalise(points: np.ndarray) -> np.ndarray:
    centred = points - points.mean(axis=0, dtype=np.float64)
    return centred / np.sqrt(3 * np.mean(centred**2))


def _match_vertices(source: np.ndarray, target: np.ndarray) -> bool:
    """Return whether a rotation maps `source` onto `target`, which are normalised (V, 3) arrays in any order.

    The images of two anchor vertices determine the rotation, and must have the anchors' radii and separation.
    """
    if len(source) != len(target):
        return False
    tree, target_radii = KDTree(target), np.linalg.norm(target, axis=1)
    probes = source[np.random.default_rng(0).permutation(len(source))[:_PROBE_COUNT]]

    def is_match(rotation: np.ndarray) -> bool:
        distances = (
            tree.query(points @ rotation, distance_upper_bound=_VERTEX_TOLERANCE)[0] for points in (probes, source)
        )
        return all(np.isfinite(values).all() for values in distances)

    def select_candidates(errors: np.ndarray) -> np.ndarray:
        indices = np.flatnonzero(errors < _VERTEX_TOLERANCE)
        return target[indices[np.argsort(errors[indices], kind="stable")[:_MAX_ANCHOR_CANDIDATES]]]

    if is_match(np.eye(3)):
        return True
    first = source[np.linalg.norm(source, axis=1).argmax()]
    second = source[np.linalg.norm(np.cross(source, first), axis=1).argmax()]
    second_radius_errors = np.abs(target_radii - np.linalg.norm(second))
    for first_image in select_candidates(np.abs(target_radii - np.linalg.norm(first))):
        separation_errors = np.abs(np.linalg.norm(target - first_image, axis=1) - np.linalg.norm(second - first))
        for second_image in select_candidates(np.maximum(second_radius_errors, separation_errors))[:4]:
            if is_match(_fit_rotation(np.stack([first, second]), np.stack([first_image, second_image]))):
                return True
    return False


def _fit_rotation(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the proper rotation R that minimises |source @ R - target| (Kabsch's algorithm)."""
    left, _, right = np.linalg.svd(source.T @ target)
    left[:, 2] *= np.sign(np.linalg.det(left @ right))
    return left @ right


def _sample_surface(shape: ShapeGeometry) -> np.ndarray:
    """Return normalised points in random order: those of a cloud, or `_TARGET_COUNT` uniform samples of a mesh."""
    generator = np.random.default_rng(0)
    if shape.mesh is None:
        return _normalise(generator.permutation(shape.points))
    corners = shape.mesh.vertices[shape.mesh.faces].astype(np.float64)
    areas = np.linalg.norm(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]), axis=1)
    faces = generator.choice(len(areas), _TARGET_COUNT, p=areas / areas.sum())
    return _normalise(np.einsum("pc,pca->pa", generator.dirichlet(np.ones(3), _TARGET_COUNT), corners[faces]))


def _compute_registration_error(source: np.ndarray, tree: KDTree) -> float:
    """Return the least mean squared distance from a rigid motion of `source` to the points of `tree`.

    ICP starts from the best of the rotations that map coordinate axes, or principal axes, onto each other.
    """
    source_axes, target_axes = compute_principal_axes(source), compute_principal_axes(tree.data)
    rotations = np.concatenate([OCTAHEDRAL_ROTATIONS, source_axes @ OCTAHEDRAL_ROTATIONS @ target_axes.T])
    initial_errors = np.mean(tree.query(source[:_PROBE_COUNT] @ rotations)[0] ** 2, axis=1)
    errors = []
    for index in np.argsort(initial_errors, kind="stable")[:_REFINED_ROTATION_COUNT]:
        moved = source @ rotations[index]
        for _ in range(_ICP_ITERATIONS):
            distances, neighbour_indices = tree.query(moved)
            errors.append(np.mean(distances**2))
            neighbours, centred = tree.data[neighbour_indices], moved - moved.mean(axis=0)
            moved = centred @ _fit_rotation(centred, neighbours) + neighbours.mean(axis=0)
    return float(min(errors))
