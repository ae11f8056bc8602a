"""Coordinate frames: up axes, rotations, normalisation to the unit sphere and principal axes.

The canonical frame is Z-up, with zero mean and unit radius. Points are row vectors: `points @ rotation`.
Functions that take an `Array` accept NumPy arrays and torch tensors. None calls an eigenvalue solver, which would
synchronise with a GPU and which ONNX lacks.
"""

import sys
from itertools import permutations, product
from typing import Any

import numpy as np

Array = Any
SIZE_FEATURE_COUNT = 7
_MATRIX_SQUARING_STEPS = 8
_NORM_EPSILON = 1e-18
_SIZE_EPSILON = 1e-4  # relative to the radius
_MIN_RADIUS = 1e-6

# Rotations, never reflections: the source axis and the sign of each Z-up axis.
_Z_UP_PERMUTATIONS = {
    "x": ([2, 1, 0], [-1, 1, 1]),
    "y": ([0, 2, 1], [1, -1, 1]),
    "z": ([0, 1, 2], [1, 1, 1]),
}


def rotate_to_z_up(points: np.ndarray, up: str) -> np.ndarray:
    """Rotate (..., 3) points so that their `up` axis ("x", "y" or "z") becomes Z. Exact, and keeps the dtype."""
    axes, signs = _Z_UP_PERMUTATIONS[up]
    return np.take(points, axes, axis=-1) * np.array(signs, np.int8)


def rotate_from_z_up(points: np.ndarray, up: str) -> np.ndarray:
    """Undo `rotate_to_z_up`."""
    axes, signs = _Z_UP_PERMUTATIONS[up]
    return np.take(points * np.array(signs, np.int8), np.argsort(axes), axis=-1)


def sample_rotation_matrix(rng: np.random.Generator) -> np.ndarray:
    """Sample a (3, 3) rotation uniformly from SO(3)."""
    return convert_quaternion_to_matrix(rng.standard_normal(4))


def convert_quaternion_to_matrix(quaternion: np.ndarray) -> np.ndarray:
    """Convert a quaternion (w, x, y, z) of any norm to a (3, 3) rotation."""
    w, x, y, z = quaternion[0], quaternion[1], quaternion[2], quaternion[3]
    s = 2 / (w * w + x * x + y * y + z * z)
    return np.array(
        (
            (1 - s * (y * y + z * z), s * (x * y - z * w), s * (x * z + y * w)),
            (s * (x * y + z * w), 1 - s * (x * x + z * z), s * (y * z - x * w)),
            (s * (x * z - y * w), s * (y * z + x * w), 1 - s * (x * x + y * y)),
        )
    )


def compute_centre_and_radius(points: Array) -> tuple[Array, Array]:
    """Return the (..., 3) mean of (..., P, 3) clouds, and the (...) largest distance of a point from it."""
    namespace, centre = get_array_namespace(points), points.mean(-2)
    return centre, namespace.amax(namespace.linalg.norm(points - centre[..., None, :], None, -1), -1)


def normalise_to_unit_sphere(points: Array) -> tuple[Array, Array]:
    """Return (..., P, 3) clouds with zero mean and unit radius, and the (...) radii that they were divided by."""
    centre, radius = compute_centre_and_radius(points)
    radius = radius.clip(_MIN_RADIUS)
    return (points - centre[..., None, :]) / radius[..., None, None], radius


def rotate_to_frame(points: Array, frame: str, reference_points: Array | None = None) -> Array:
    """Rotate (..., P, 3) `points` to the frame that the `frame` setting names.

    Args:
        frame: "stored" leaves them unchanged, and "principal" aligns them to principal axes.
        reference_points: the centred (..., Q, 3) cloud whose axes are used, if not `points`.
    """
    if frame != "principal":
        return points
    return points @ compute_principal_axes(points if reference_points is None else reference_points)


def compute_principal_axes(points: Array) -> Array:
    """Compute the principal axes of centred (..., P, 3) clouds.

    Returns:
        (..., 3, 3) rotations whose columns are the axes by decreasing variance. The first two point in the direction of
        positive skew. Where variances are equal, as in a round part, the choice among valid axes is arbitrary.
    """
    first = _compute_dominant_axis(points)
    second = _compute_dominant_axis(points - (points @ first[..., None]) * first[..., None, :])
    third = _normalise_vectors(
        _compute_cross_product(first, second) + 1e-5 * _compute_cross_product(first, _make_oblique_direction(first))
    )  # a line has no second axis
    return get_array_namespace(points).stack([first, _compute_cross_product(third, first), third], -1)


def compute_heading_axes(points: Array) -> Array:
    """Return (..., 3, 3) rotations about Z that take the widest horizontal direction of (..., P, 3) clouds to X."""
    namespace = get_array_namespace(points)
    horizontal = namespace.concatenate([points[..., :2], 0 * points[..., 2:]], -1)
    direction = _normalise_vectors(_compute_dominant_axis(horizontal)[..., :2])
    cosine, sine = direction[..., 0], direction[..., 1]
    zero = namespace.zeros_like(cosine)
    rows = [cosine, -sine, zero], [sine, cosine, zero], [zero, zero, zero + 1]
    return namespace.stack([namespace.stack(row, -1) for row in rows], -2)


def compute_log_sizes(points: Array, radii: Array) -> Array:
    """Compute pose-invariant size features of (..., P, 3) normalised clouds with (...) `radii` in source units.

    Returns:
        (..., SIZE_FEATURE_COUNT) logarithms of the radius, and of the extent and standard deviation along each
        principal axis.
    """
    namespace, aligned = get_array_namespace(points), points @ compute_principal_axes(points)
    lengths, stds = namespace.amax(aligned, -2) - namespace.amin(aligned, -2), (aligned**2).mean(-2) ** 0.5
    relative = namespace.concatenate([namespace.ones_like(stds[..., :1]), lengths, stds], -1)
    return namespace.log(relative + _SIZE_EPSILON) + namespace.log(radii)[..., None]


def _compute_dominant_axis(points: Array) -> Array:
    """Use the power method: a high power of the covariance projects onto the axis of the largest variance."""
    projector = points.mT @ points
    for _ in range(_MATRIX_SQUARING_STEPS):
        projector = projector / ((projector**2).sum(-1).sum(-1) ** 0.5 + _NORM_EPSILON)[..., None, None]
        projector = projector @ projector
    skew = _normalise_vectors((((points @ projector) * points).sum(-1)[..., None] * points).sum(-2))
    start = skew + 1e-2 * _make_oblique_direction(skew)  # a symmetric cloud has no skew
    return _normalise_vectors((projector @ start[..., None])[..., 0] + _NORM_EPSILON**0.5)


def _normalise_vectors(vectors: Array) -> Array:
    return vectors / ((vectors**2).sum(-1) ** 0.5 + _NORM_EPSILON)[..., None]


def _compute_cross_product(left: Array, right: Array) -> Array:
    components = [left[..., a] * right[..., b] - left[..., b] * right[..., a] for a, b in ((1, 2), (2, 0), (0, 1))]
    return get_array_namespace(left).stack(components, -1)


def _make_oblique_direction(reference: Array) -> Array:
    """Return a fixed direction that is unlikely to be an axis of a shape, with the array shape of `reference`."""
    namespace = get_array_namespace(reference)
    return namespace.stack([namespace.full_like(reference[..., 0], value) for value in (0.36, 0.48, 0.8)], -1)


def get_array_namespace(array: Array) -> Any:
    """Return `numpy` or `torch`, by the type of `array`, without importing torch."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


_SIGNED_PERMUTATIONS = (
    np.eye(3)[list(order)] * signs for order in permutations(range(3)) for signs in product((1, -1), repeat=3)
)
# The 24 rotations that map axes to axes; the first is the identity.
OCTAHEDRAL_ROTATIONS = np.array([matrix for matrix in _SIGNED_PERMUTATIONS if np.linalg.det(matrix) > 0], np.float32)
# The four that change only the signs of the axes.
AXIS_FLIP_ROTATIONS = OCTAHEDRAL_ROTATIONS[:4]
# The two of those that keep Z up.
HEADING_FLIP_ROTATIONS = AXIS_FLIP_ROTATIONS[AXIS_FLIP_ROTATIONS[:, 2, 2] > 0]
# From Y-up to Z-up, and back.
UP_AXIS_ROTATIONS = np.stack(
    [rotate(np.eye(3, dtype=np.float32), "y") for rotate in (rotate_to_z_up, rotate_from_z_up)]
)

_SEARCH_ANGLES = np.radians(np.arange(0, 90, 3))
_X_AXIS_ROTATIONS = np.array(
    [[[1, 0, 0], [0, np.cos(a), np.sin(a)], [0, -np.sin(a), np.cos(a)]] for a in _SEARCH_ANGLES], np.float32
)
_SEARCH_ROTATIONS = np.concatenate([np.roll(_X_AXIS_ROTATIONS, axis, (1, 2)) for axis in range(3)])


def compute_oriented_box_axes(points: np.ndarray) -> np.ndarray:
    """Return the (3, 3) axes of a small oriented bounding box of a centred (P, 3) cloud.

    The principal axes are refined, as they are ambiguous for a square tube and diagonal for an angle bar.
    """
    axes = compute_principal_axes(points)
    for _ in range(2):
        candidates = axes @ _SEARCH_ROTATIONS
        axes = candidates[(np.ptp(candidates.mT @ points.T, axis=2) + 1e-3).prod(1).argmin()]
    return axes
