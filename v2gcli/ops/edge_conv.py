"""Layers over the edges from each centre i to its neighbours j, with the first linear map factored out.

A linear map of an edge's features splits into a term of its source j and a term of its target i, as in message
passing: W [x_j - x_i, x_i] = source_j + target_i. That takes two matmuls per point, not one per edge.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from v2gcli.ops.backend import dispatch_operator, promote_to_float32
from v2gcli.ops.layers import (
    LinearBatchNormActivation,
    apply_leaky_relu,
    compute_batch_affine,
    compute_running_affine,
    linear,
)
from v2gcli.ops.pooling import pool_neighbours


def apply_edge_convolution(features: Tensor, neighbours: Tensor, layers: Sequence[LinearBatchNormActivation]) -> Tensor:
    """EdgeConv (Wang et al., 2019, Eq. 8 and 9): the maximum over neighbours j of layers(x_j - x_i, x_i).

    Args:
        features: (batch, points, in_channels).
        neighbours: (batch, points, k) indices.

    Returns:
        (batch, points, out_channels).
    """
    offset_weight, centre_weight = layers[0].linear.weight.chunk(2, 1)
    return pool_edges(
        linear(features, offset_weight), linear(features, centre_weight - offset_weight), neighbours, layers
    )


def pool_edges(
    source: Tensor, target: Tensor, neighbours: Tensor, layers: Sequence[LinearBatchNormActivation]
) -> Tensor:
    """Max-pool `layers` over each centre's edges. The first linear map's output, without bias, is source_j + target_i.

    Args:
        source: (batch, points, first layer's channels).
        target: (batch, centres, first layer's channels).
        neighbours: (batch, centres, k) indices into the points.

    Returns:
        (batch, centres, last layer's channels).
    """
    if len(layers) > 1:
        return dispatch_operator("pool_edge_layers", source, target, neighbours, layers)
    source, target = promote_to_float32(source), promote_to_float32(target)
    scale, shift = compute_edge_affine(source, target, neighbours, layers[0])
    # With the scale folded in, the remaining operations are monotonic, so they commute with the maximum.
    return apply_leaky_relu(
        pool_neighbours(source * scale, neighbours) + torch.addcmul(shift, target, scale), layers[0].slope
    )


def mean_pool_edges(source: Tensor, target: Tensor, neighbours: Tensor, layer: LinearBatchNormActivation) -> Tensor:
    """Average layer(leaky_relu(source_j + target_i)) over each centre's edges. Shapes are as in `pool_edges`."""
    return dispatch_operator("mean_pool_edges", source, target, neighbours, layer)


def compute_edge_affine(
    source: Tensor, target: Tensor, neighbours: Tensor, layer: LinearBatchNormActivation
) -> tuple[Tensor, Tensor]:
    """Return the (channels,) scale and shift that the layer's norm applies to source_j + target_i."""
    if not layer.norm.training:
        return compute_running_affine(layer.norm, layer.linear.bias)
    mean, variance = dispatch_operator("compute_edge_moments", source, target, neighbours)
    return compute_batch_affine(layer.norm, layer.linear.bias, mean, variance, neighbours.numel())
