"""Gathering, neighbour search, sampling, local geometry and the Chamfer distance, on batches of clouds.

Memory is subquadratic in the number of points. Search, sampling and local geometry pass no gradient to coordinates.
"""

import torch
from torch import Tensor

from v2gcli.ops.backend import dispatch_operator, promote_to_float32
from v2gcli.ops.layers import LinearBatchNormActivation
from v2gcli.ops.pooling import sum_neighbours


def flatten_batch_indices(indices: Tensor, point_count: int) -> Tensor:
    """Convert (batch, ...) per-cloud indices to indices into the flattened (batch * point_count) axis."""
    cloud_offsets = torch.arange(indices.shape[0], device=indices.device) * point_count
    return indices + cloud_offsets.view(-1, *[1] * (indices.dim() - 1))


def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    """Index (batch, points, channels) `features` by (batch, ...) `indices`, giving (batch, ..., channels)."""
    flat_indices = flatten_batch_indices(indices, features.shape[1]).flatten()
    # Unlike advanced indexing, index_select accumulates its gradient deterministically on the CPU.
    return features.flatten(0, 1).index_select(0, flat_indices).view(*indices.shape, features.shape[2])


def gather_masks(visible: Tensor | None, indices: Tensor) -> Tensor | None:
    """Index (batch, views, points) `visible` by (batch, anchors) `indices`, giving (batch, views, anchors)."""
    if visible is None:
        return None
    return visible.gather(2, indices[:, None].expand(-1, visible.shape[1], -1))


def find_nearest_neighbours(queries: Tensor, points: Tensor, count: int) -> Tensor:
    """Find the `count` nearest points to each query, nearest first. A query in `points` is its own neighbour.

    Back ends may order points differently if their distances are equal up to rounding.

    Args:
        queries: (batch, queries, channels).
        points: (batch, points, channels).

    Returns:
        (batch, queries, min(count, points)) indices.
    """
    return dispatch_operator("find_nearest_neighbours", queries.detach(), points.detach(), min(count, points.shape[1]))


def ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    """Find the first `count` points within `radius` of each centre, padding with the first if there are fewer.

    Args:
        points: (batch, points, 3).
        centres: (batch, centres, 3), which are among the points, so that no ball is empty.

    Returns:
        (batch, centres, count) indices.
    """
    return dispatch_operator("ball_query", points.detach(), centres.detach(), radius, count)


def interpolate_features(features: Tensor, points: Tensor, queries: Tensor) -> Tensor:
    """Interpolate from each query's three nearest points, weighted by inverse squared distance (PointNet++, Eq. 2).

    Args:
        features: (batch, points, channels).
        points: (batch, points, 3).
        queries: (batch, queries, 3).

    Returns:
        (batch, queries, channels).
    """
    neighbour_indices = find_nearest_neighbours(queries, points, 3)
    weights = 1 / ((gather_points(points, neighbour_indices) - queries[:, :, None]).square().sum(3).clamp(min=1e-8))
    return sum_neighbours(features, neighbour_indices, weights / weights.sum(2, keepdim=True))


def compute_canonical_order(points: Tensor) -> Tensor:
    """Return (batch, points) indices that sort (batch, points, 3) `points` by a hash of their coordinates.

    Operators that prefer low indices (the start of sampling, ball query, tie breaking) then make an unbiased choice
    that is invariant to input order and changes with every augmentation.
    """
    return dispatch_operator("compute_canonical_order", points.detach())


def sample_farthest_points(points: Tensor, count: int) -> Tensor:
    """Run farthest-point sampling on (batch, points, 3), starting at index 0. Ties go to the lowest index.

    Returns:
        (batch, count) indices. Every prefix is also a farthest-point sample.
    """
    return dispatch_operator("sample_farthest_points", points.detach(), count)


COVARIANCE_FEATURE_DIM = 17
# Added to the covariance's trace, for coincident points, and to its adjugate's, for points on a line.
TRACE_EPSILON, ADJUGATE_EPSILON = 1e-8, 1e-3


def compute_neighbour_offsets(points: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
    """Return the offset p_j - c_i from each centre to its neighbours, as (batch, centres, k, 3).

    Args:
        points: (batch, points, 3).
        centres: (batch, centres, 3).
        neighbours: (batch, centres, k) indices into the points.
    """
    return dispatch_operator("compute_neighbour_offsets", points.detach(), centres.detach(), neighbours)


def compute_covariance_features(offsets: Tensor) -> Tensor:
    """Map (batch, centres, k, 3) `offsets` to (batch, centres, COVARIANCE_FEATURE_DIM) features of order 1.

    With C the neighbours' covariance over its trace t, and symmetric matrices as (xx, yy, zz, xy, xz, yz):
    3 C; 2 adj C / trace(adj C), which on a surface is the outer product of its normal, whatever its sign; 54 det C;
    2 (mean offset) / sqrt(t); and log(t) / 2 + 2.5.
    """
    return dispatch_operator("compute_covariance_features", offsets.detach())


def pool_offsets(offsets: Tensor, layer: LinearBatchNormActivation) -> Tensor:
    """Return (batch, centres, out_channels): the maximum of layer(offsets) over each centre's neighbours."""
    return dispatch_operator("pool_offsets", offsets.detach(), layer)


def compute_chamfer_distance(a: Tensor, b: Tensor, *, augmented: bool) -> Tensor:
    """Compute the sum of the mean Euclidean nearest-neighbour distances from `a` to `b` and from `b` to `a`.

    Args:
        a: (batch, points, 3).
        b: (batch, other points, 3).
        augmented: take the larger of the two instead (Primitive3D, Eq. 3).

    Returns:
        (batch,).
    """
    a, b = promote_to_float32(a), promote_to_float32(b)
    forward_distance, backward_distance = _compute_mean_nearest_distance(a, b), _compute_mean_nearest_distance(b, a)
    return torch.maximum(forward_distance, backward_distance) if augmented else forward_distance + backward_distance


def _compute_mean_nearest_distance(queries: Tensor, points: Tensor) -> Tensor:
    nearest = gather_points(points, find_nearest_neighbours(queries, points, 1)[:, :, 0])
    return torch.linalg.vector_norm(queries - nearest, dim=2).mean(1)
