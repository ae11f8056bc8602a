"""Every operator in plain torch, for any device and for export.

Shapes are static and no tensor value is read on the host, so a GPU never synchronises and a step can be captured as a
CUDA graph.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from v2gcli.ops import pooling
from v2gcli.ops.backend import disable_autocast, promote_to_float32
from v2gcli.ops.layers import LinearBatchNormActivation, apply_leaky_relu
from v2gcli.ops.layers import apply_batch_norm as apply_batch_norm_layers
from v2gcli.ops.neighbours import ADJUGATE_EPSILON, TRACE_EPSILON, flatten_batch_indices, gather_points


def linear(features: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(features, weight)


def linear_relu(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(features, weight, bias).relu()


def compute_batched_matmul(features: Tensor, matrices: Tensor) -> Tensor:
    return features @ matrices


def apply_batch_norm(values: Tensor, norm: nn.BatchNorm1d, slope: float, bias: Tensor | None) -> Tensor:
    flat_values = values.reshape(-1, values.shape[-1])
    return apply_leaky_relu(
        norm(flat_values if bias is None else flat_values + bias.to(flat_values.dtype)), slope
    ).view(values.shape)


def add_batch_norm_residual(values: Tensor, norm: nn.BatchNorm1d, residual: Tensor, gates: Tensor | None) -> Tensor:
    normalised = apply_batch_norm(values, norm, 1, None)
    return (
        residual + normalised
        if gates is None
        else torch.addcmul(residual, normalised, gates.to(normalised)[:, None, None])
    )


def apply_half_dropout(features: Tensor) -> Tensor:
    return functional.dropout(features, 0.5)


_PAIR_CHUNK_SIZE = 2**20  # Query-point pairs per cloud.


def centre_queries_and_points(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return queries q, points p and |p|^2 / 2, relative to the cloud's centroid.

    |p|^2 / 2 - q.p has the same ranking as |q - p|^2, and centring minimises its rounding error.
    """
    queries, points = promote_to_float32(queries), promote_to_float32(points)
    centre = points.mean(1, keepdim=True)
    points = points - centre
    return queries - centre, points, points.square().sum(2) / 2


def find_nearest_neighbours(queries: Tensor, points: Tensor, count: int) -> Tensor:
    chunk_size = max(1, _PAIR_CHUNK_SIZE // points.shape[1])
    if points.shape[2] == 3 and torch.compiler.is_exporting():
        scores = (_compute_squared_distances(chunk, points) for chunk in queries.split(chunk_size, 1))
    else:
        queries, points, half_norms = centre_queries_and_points(queries, points)
        scores = (half_norms[:, None] - chunk @ points.mT for chunk in queries.split(chunk_size, 1))
    with disable_autocast(points):
        return torch.cat([chunk.topk(count, largest=False).indices for chunk in scores], 1)


def _compute_squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """Compute (batch, queries, points) squared distances with the same rounding as the CPU kernels.

    This is slower than a matmul. ONNX's TopK breaks ties by lowest index, as the kernels do, so an exported model finds
    the same neighbours even for points on a grid.
    """
    dx, dy, dz = (queries[:, :, None, axis] - points[:, None, :, axis] for axis in range(3))
    return dx * dx + dy * dy + dz * dz


def ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    point_count = points.shape[1]
    points, indices = promote_to_float32(points), torch.arange(point_count, device=points.device)
    chunks = []
    for chunk in promote_to_float32(centres).split(max(1, _PAIR_CHUNK_SIZE // (4 * point_count)), 1):
        inside_mask = (points[:, None] - chunk[:, :, None]).square().sum(3) <= radius**2
        chunks.append(
            torch.where(inside_mask, indices, point_count).topk(min(count, point_count), largest=False).values
        )
    neighbour_indices = functional.pad(torch.cat(chunks, 1), (0, max(0, count - point_count)), value=point_count)
    return torch.where(
        neighbour_indices == point_count, neighbour_indices[:, :, :1].clamp(max=point_count - 1), neighbour_indices
    )


# Independent irrationals give distinct grid points distinct keys. They are large so that the keys are scrambled.
_SORT_KEY_DIRECTION = (100 * 2**0.5, 100 * 3**0.5, 100 * 5**0.5)


def compute_sort_keys(points: Tensor) -> Tensor:
    """Return the (batch, points) hash keys that define the canonical order."""
    x, y, z = points.double().unbind(2)
    key = x * _SORT_KEY_DIRECTION[0] + y * _SORT_KEY_DIRECTION[1] + z * _SORT_KEY_DIRECTION[2]
    return key - key.floor()


def compute_canonical_order(points: Tensor) -> Tensor:
    return compute_sort_keys(points).argsort(1)


def sample_farthest_points(points: Tensor, count: int) -> Tensor:
    sample = _sample_farthest_points_for_export if torch.compiler.is_exporting() else sample_farthest_points_eagerly
    return sample(promote_to_float32(points), count)


def _update_nearest_distances(points: Tensor, last_indices: Tensor, min_distances: Tensor) -> Tensor:
    """Update each point's squared distance to the sample after adding the (batch, 1) `last_indices` to it."""
    return torch.minimum(
        min_distances, (points - points.gather(1, last_indices[:, :, None].expand(-1, -1, 3))).square().sum(2)
    )


def sample_farthest_points_eagerly(points: Tensor, count: int) -> Tensor:
    indices = [points.new_zeros((len(points), 1), dtype=torch.int64)]
    min_distances = points.new_full(points.shape[:2], torch.inf)
    for _ in range(count - 1):
        min_distances = _update_nearest_distances(points, indices[-1], min_distances)
        indices.append(min_distances.argmax(1, keepdim=True))
    return torch.cat(indices, 1)


def _sample_farthest_points_for_export(points: Tensor, count: int) -> Tensor:
    """Sample with `torch.while_loop`. Unrolled, the loop has thousands of nodes and takes many minutes to export."""
    slots = torch.arange(count, device=points.device)

    def select_next_point(step: Tensor, indices: Tensor, min_distances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        min_distances = _update_nearest_distances(points, indices.index_select(1, step), min_distances)
        return step + 1, torch.where(slots == step + 1, min_distances.argmax(1, keepdim=True), indices), min_distances

    state = slots.new_zeros(1), slots.new_zeros(points.shape[0], count), points.new_full(points.shape[:2], torch.inf)
    return torch.while_loop(lambda step, *_: (step < count - 1).all(), select_next_point, state)[1]


def compute_neighbour_offsets(points: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
    return gather_points(points, neighbours) - centres[:, :, None]


def compute_covariance_features(offsets: Tensor) -> Tensor:
    mean = offsets.mean(2)
    x, y, z = (offsets - mean[:, :, None]).unbind(3)
    covariance = torch.stack([x * x, y * y, z * z, x * y, x * z, y * z], 3).mean(2)
    trace = covariance[:, :, :3].sum(2, keepdim=True) + TRACE_EPSILON
    covariance = covariance / trace
    xx, yy, zz, xy, xz, yz = covariance.unbind(2)
    minuends = torch.stack([yy, xx, xx, xz, xy, xy], 2) * torch.stack([zz, zz, yy, yz, yz, xz], 2)
    adjugate = minuends - torch.stack([yz, xz, xy, xy, xz, xx], 2) * torch.stack([yz, xz, xy, zz, yy, yz], 2)
    normal = adjugate / (adjugate[:, :, :3].sum(2, keepdim=True) + ADJUGATE_EPSILON)
    determinant = xx * adjugate[:, :, 0] + xy * adjugate[:, :, 3] + xz * adjugate[:, :, 4]
    parts = [3 * covariance, 2 * normal, 54 * determinant[:, :, None], 2 * mean * trace.rsqrt(), trace.log() / 2 + 2.5]
    return torch.cat(parts, 2)


def pool_offsets(offsets: Tensor, layer: LinearBatchNormActivation) -> Tensor:
    return layer(offsets).max(2).values


def pool_visible(features: Tensor, visible: Tensor) -> Tensor:
    # To keep the shape static, each view lists every anchor, with hidden ones replaced by its first visible one.
    view_mask, first_visible = visible.to(torch.uint8).max(2, keepdim=True)
    anchor_indices = torch.where(visible, torch.arange(visible.shape[2], device=visible.device), first_visible)
    return torch.where(view_mask.bool(), pool_neighbours(promote_to_float32(features), anchor_indices, False), 0)


def pool_cloud_and_views(features: Tensor, visible: Tensor | None) -> Tensor:
    cloud = promote_to_float32(features.max(1, keepdim=True).values)
    return cloud if visible is None else torch.cat([cloud, pool_visible(features, visible)], 1)


def pool_neighbours(features: Tensor, neighbours: Tensor, subtract_centre: bool) -> Tensor:
    if torch.compiler.is_exporting():  # ONNX has embedding_bag only as a slow loop.
        pooled = gather_points(features, neighbours).amax(2)
    else:
        bags = flatten_batch_indices(neighbours, features.shape[1]).flatten(0, 1)
        pooled = functional.embedding_bag(bags, promote_to_float32(features).flatten(0, 1), mode="max")
        pooled = pooled.view(*neighbours.shape[:2], -1).to(features.dtype)
    return pooled - features[:, : neighbours.shape[1]] if subtract_centre else pooled


def sum_neighbours(features: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
    # embedding_bag's backward pass sorts the indices, which is slower for interpolation's three neighbours.
    return (gather_points(promote_to_float32(features), neighbours) * weights[..., None]).sum(2).to(features.dtype)


def embed_and_max_pool(
    features: Tensor, layer: LinearBatchNormActivation | nn.Linear, visible: Tensor | None
) -> Tensor:
    return pooling.pool_cloud_and_views(layer(features), visible)


def embed_and_mean_pool(
    features: Tensor, layer: LinearBatchNormActivation, visible: Tensor | None
) -> tuple[Tensor, Tensor]:
    embedded = layer(features)
    return pooling.pool_cloud_and_views(embedded, visible), promote_to_float32(embedded.mean(1))


def pool_edge_layers(
    source: Tensor, target: Tensor, neighbours: Tensor, layers: Sequence[LinearBatchNormActivation]
) -> Tensor:
    first_layer = layers[0]
    projected = gather_points(source, neighbours) + target[:, :, None]
    edges = apply_batch_norm_layers(projected, first_layer.norm, first_layer.slope, bias=first_layer.linear.bias)
    for layer in layers[1:]:
        edges = layer(edges)
    return edges.max(2).values


def mean_pool_edges(source: Tensor, target: Tensor, neighbours: Tensor, layer: LinearBatchNormActivation) -> Tensor:
    return layer(apply_leaky_relu(gather_points(source, neighbours) + target[:, :, None], layer.slope)).mean(2)


def compute_edge_moments(source: Tensor, target: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (channels,) mean and variance of source_j + target_i, without materialising the edges."""
    bags = flatten_batch_indices(neighbours, source.shape[1]).flatten(0, 1)
    source, target, source_indices = source.flatten(0, 1), target.flatten(0, 1), bags.flatten()
    edge_fractions = source.new_zeros(len(source)).index_add_(0, source_indices, source.new_ones(len(source_indices)))[
        :, None
    ] / len(source_indices)
    source_mean, target_mean = (source * edge_fractions).sum(0), target.mean(0)
    source, target = source - source_mean, target - target_mean
    neighbour_means = functional.embedding_bag(bags, source, mode="mean")
    variance = (source.square() * edge_fractions).sum(0) + (target * (target + 2 * neighbour_means)).mean(0)
    return source_mean + target_mean, variance.clamp(min=0)


__all__ = [
    "add_batch_norm_residual",
    "apply_batch_norm",
    "apply_half_dropout",
    "ball_query",
    "compute_batched_matmul",
    "compute_canonical_order",
    "compute_covariance_features",
    "compute_edge_moments",
    "compute_neighbour_offsets",
    "embed_and_max_pool",
    "embed_and_mean_pool",
    "find_nearest_neighbours",
    "linear",
    "linear_relu",
    "mean_pool_edges",
    "pool_cloud_and_views",
    "pool_edge_layers",
    "pool_neighbours",
    "pool_offsets",
    "pool_visible",
    "sample_farthest_points",
    "sum_neighbours",
]
