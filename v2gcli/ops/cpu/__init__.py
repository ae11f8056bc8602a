"""The operators as numba kernels, which compute in float32 and keep features in float32 or bfloat16."""

from v2gcli.ops.cpu.activations import apply_half_dropout, linear_relu
from v2gcli.ops.cpu.batch_norm import add_batch_norm_residual, apply_batch_norm
from v2gcli.ops.cpu.edge_conv import compute_edge_moments, mean_pool_edges, pool_edge_layers
from v2gcli.ops.cpu.embed_pool import embed_and_max_pool, embed_and_mean_pool
from v2gcli.ops.cpu.local_shape import compute_covariance_features, compute_neighbour_offsets, pool_offsets
from v2gcli.ops.cpu.matmul import compute_batched_matmul, linear
from v2gcli.ops.cpu.neighbours import (
    ball_query,
    compute_canonical_order,
    find_nearest_neighbours,
    sample_farthest_points,
)
from v2gcli.ops.cpu.pooling import pool_cloud_and_views, pool_neighbours, pool_visible, sum_neighbours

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
