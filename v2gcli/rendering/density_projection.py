"""Density projections of point clouds. They show insides, undersides and thin parts, which rendered views do not.

Each function takes (..., P, 3) clouds as NumPy arrays or as torch tensors, and computes on the tensor's device.
"""

from functools import cache

import numpy as np

from v2gcli.geometry.frames import Array, get_array_namespace, rotate_to_frame

PROJECTION_POSE_COUNT = 2
PROJECTION_COUNT = 3 * PROJECTION_POSE_COUNT
PROJECTION_SIZE = 80
# For each projection of a pose, the axes of its depth, its rows and its columns.
_PROJECTION_AXES = ((1, 2, 0), (0, 2, 1), (2, 1, 0))
_PROJECTION_HALF_WIDTH = 1.08
_BLUR_STD = 0.027  # as a fraction of the image width
_EXPOSURE = 400.0  # brightness is 1 - exp(-exposure x the fraction of the points at a pixel)
_MIN_RELATIVE_EXTENT = 0.03  # a flat shape is stretched as if it were this thick


def render_density_projections(points: Array, size: int = PROJECTION_SIZE, frame: str = "stored") -> Array:
    """Compute the six density projections that the teacher reads.

    The first three are of the cloud stretched to a cube, so they omit its proportions. The others are of it rotated to
    a canonical heading and stretched half as far, so they omit its heading.

    Args:
        points: (..., P, 3).
        size: the side of an image, in pixels.
        frame: see `rotate_to_frame`.

    Returns:
        (..., PROJECTION_COUNT, 3, size, size) float32 in [0, 1].
    """
    points = rotate_to_frame(points, frame)
    poses = project_density(points, 1.0, size), project_density(canonicalise_yaw(points), 0.5, size)
    return get_array_namespace(points).concatenate(poses, -4)


def project_density(points: Array, stretch: float, size: int = PROJECTION_SIZE) -> Array:
    """Project each cloud's point density along each of the three axes.

    Args:
        points: (..., P, 3).
        stretch: 1 stretches the bounding box to a cube, and 0 keeps its proportions.
        size: the side of an image, in pixels.

    Returns:
        (..., 3, 3, size, size) float32 in [0, 1]: an image for each axis, whose channels are thirds of the depth.
    """
    namespace, coordinates = get_array_namespace(points), _scale_to_unit_cube(points.mT, stretch)
    depth, row, column = (coordinates[..., [*axes], :] for axes in zip(*_PROJECTION_AXES, strict=True))
    cells = (
        _compute_bin_indices(depth, 3) * size + _compute_bin_indices(-row / _PROJECTION_HALF_WIDTH, size)
    ) * size + _compute_bin_indices(column / _PROJECTION_HALF_WIDTH, size)
    counts = _count_indices(cells.reshape(-1, cells.shape[-1]), 3 * size**2)
    blur = namespace.asarray(_build_gaussian_blur_matrix(size), device=points.device)
    density = blur @ counts.reshape(*cells.shape[:-1], 3, size, size) @ blur
    return 1 - namespace.exp(density * (-_EXPOSURE / points.shape[-2]))


def canonicalise_yaw(points: Array) -> Array:
    """Rotate (..., P, 3) clouds about Z so that X is the widest horizontal axis, and the top leans toward +X or +Y."""
    namespace, centred = get_array_namespace(points), points - points.mean(-2)[..., None, :]
    x, y, z = (centred[..., axis] for axis in range(3))
    angle = namespace.arctan2(2 * (x * y).sum(-1), (x * x - y * y).sum(-1))[..., None] / 2
    cosine, sine = namespace.cos(angle), namespace.sin(angle)
    horizontal = namespace.stack([x * cosine + y * sine, y * cosine - x * sine])
    squares = horizontal * horizontal
    skews = (squares * horizontal).mean(-1) / (squares.mean(-1) + 1e-12)
    leans = (horizontal * z).mean(-1) / ((z * z).mean(-1) ** 0.5 + 1e-6) + 0.3 * skews
    largest_lean = namespace.where(abs(leans[0]) >= abs(leans[1]), leans[0], leans[1])
    return namespace.stack([*namespace.where(largest_lean[..., None] < 0, -horizontal, horizontal), z], -1)


def _scale_to_unit_cube(coordinates: Array, anisotropy: float) -> Array:
    """Scale (..., 3, P) coordinates into [-1, 1]."""
    namespace = get_array_namespace(coordinates)
    low, high = namespace.amin(coordinates, -1)[..., None], namespace.amax(coordinates, -1)[..., None]
    longest = namespace.amax(high - low, -2).clip(1e-6)[..., None]
    return (2 * coordinates - low - high) / (
        longest * ((high - low) / longest).clip(_MIN_RELATIVE_EXTENT) ** anisotropy
    )


def _compute_bin_indices(coordinates: Array, bin_count: int) -> Array:
    namespace = get_array_namespace(coordinates)
    return namespace.asarray((coordinates + 1) * bin_count / 2, dtype=namespace.int64).clip(0, bin_count - 1)


def _count_indices(indices: Array, bin_count: int) -> Array:
    """Count each row of (N, P) indices into (N, bin_count) float32 bins."""
    if isinstance(indices, np.ndarray):
        return np.array([np.bincount(row, minlength=bin_count) for row in indices], np.float32)
    ones = indices.new_ones(1).float()  # torch.bincount would synchronise with the host
    return ones.new_zeros(len(indices), bin_count).scatter_add_(1, indices, ones.expand_as(indices))


@cache
def _build_gaussian_blur_matrix(size: int) -> np.ndarray:
    """A Gaussian filter as a matrix. Its tails are cut, since subnormal numbers are slow."""
    positions = np.arange(size) / (size * _BLUR_STD)
    weights = np.exp(-0.5 * (positions[:, None] - positions) ** 2)
    return np.where(weights > 1e-4, weights, 0).astype(np.float32)
