"""CPU kernels over edges. Group i lists centre i's neighbours j, and an edge's value is source[j] + target[i].

Ball query pads a group by repeating its first edge, which is computed once and weighted by `repeats`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from v2gcli.geometry.jit import jit_kernel
from v2gcli.ops.backend import get_autocast_dtype, promote_to_float32
from v2gcli.ops.cpu.batch_norm import apply_batch_norm, compute_moments_from_sums, estimate_mean, flush_partial_sums
from v2gcli.ops.cpu.embed_pool import embed_and_max_pool_groups, mean_pool_layer
from v2gcli.ops.cpu.launch import (
    allocate_array,
    cast_to_float32,
    cast_to_storage_dtype,
    convert_to_array,
    convert_to_feature_array,
    convert_to_tensor,
    run_parallel_chunks,
)
from v2gcli.ops.cpu.matmul import linear
from v2gcli.ops.cpu.pooling import RaggedGroups
from v2gcli.ops.edge_conv import compute_edge_affine
from v2gcli.ops.layers import LinearBatchNormActivation

# A thread's range of centres (start, stop), then groups.members, groups.starts, source and target.
_EdgeChunk = tuple[int, int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _map_over_centres(
    function: Callable, groups: RaggedGroups, source: Tensor, target: Tensor, *arguments: object
) -> list:
    """Call function(chunk, *arguments) on each thread's clouds."""
    edges = groups.members, groups.starts, convert_to_array(source), convert_to_array(target)
    return run_parallel_chunks(
        groups.block_count, lambda start, stop: function((*groups.get_group_range(start, stop), *edges), *arguments)
    )


def _compute_endpoint_gradients(
    function: Callable, groups: RaggedGroups, source: Tensor, target: Tensor, *arguments: object
) -> tuple:
    """Return the gradients of `source` and `target`, which `function` accumulates in its last two arguments."""
    grad_source, grad_target = torch.zeros(source.shape), torch.zeros(target.shape)
    _map_over_centres(function, groups, source, target, *arguments, grad_source.numpy(), grad_target.numpy())
    return grad_source, grad_target


class EdgeMoments(torch.autograd.Function):
    """The (channels,) mean and variance of the edges, each counted `repeats` times."""

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, target: Tensor, groups: RaggedGroups, repeats: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        pivot = estimate_mean(convert_to_array(source)) + estimate_mean(convert_to_array(target))
        sums = np.sum(_map_over_centres(_accumulate_edge_moment_sums, groups, source, target, repeats, pivot), 0)
        mean, variance = compute_moments_from_sums(pivot, sums, repeats.sum(dtype=np.float64))
        ctx.save_for_backward(source, target, mean)
        ctx.groups, ctx.repeats = groups, repeats
        return mean, variance

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_variance: Tensor) -> tuple[Tensor | None, ...]:
        source, target, mean = ctx.saved_tensors
        moment_gradients = torch.stack([grad_mean - 2 * grad_variance * mean, 2 * grad_variance])
        moment_gradients /= ctx.repeats.sum(dtype=np.float64)
        return (
            *_compute_endpoint_gradients(
                _backpropagate_edge_moments, ctx.groups, source, target, ctx.repeats, convert_to_array(moment_gradients)
            ),
            None,
            None,
        )


class EdgeActivation(torch.autograd.Function):
    """The leaky ReLU of every edge, (edges, channels), in autocast's precision."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, target: Tensor, groups: RaggedGroups, slope: float) -> Tensor:
        dtype = torch.bfloat16 if get_autocast_dtype(source) == torch.bfloat16 else torch.float32
        edges = allocate_array(len(groups.members), source.shape[1], dtype=dtype)
        ctx.save_for_backward(source, target)
        ctx.groups, ctx.slope = groups, np.float32(slope)
        _map_over_centres(_apply_edge_activation, groups, source, target, ctx.slope, edges)
        return convert_to_tensor(edges)

    @staticmethod
    def backward(ctx: Any, grad_edges: Tensor) -> tuple[Tensor | None, ...]:
        source, target = ctx.saved_tensors
        return (
            *_compute_endpoint_gradients(
                _backpropagate_edge_activation,
                ctx.groups,
                source,
                target,
                ctx.slope,
                convert_to_feature_array(grad_edges),
            ),
            None,
            None,
        )


@jit_kernel
def _accumulate_edge_moment_sums(chunk: _EdgeChunk, repeats: np.ndarray, pivot: np.ndarray) -> np.ndarray:
    first, last, members, starts, source, target = chunk
    channels = source.shape[1]
    totals, sums = np.zeros((2, channels)), np.zeros((2, channels), np.float32)
    for centre in range(first, last):
        for edge in range(starts[centre], starts[centre + 1]):
            point, weight = members[edge], repeats[edge]
            for channel in range(channels):
                difference = source[point, channel] + target[centre, channel] - pivot[channel]
                sums[0, channel] += weight * difference
                sums[1, channel] += weight * difference * difference
        if centre % 8 == 0 or centre == last - 1:  # Float32 sums are kept short.
            flush_partial_sums(sums, totals)
    return totals


@jit_kernel
def _backpropagate_edge_moments(
    chunk: _EdgeChunk,
    repeats: np.ndarray,
    moment_gradients: np.ndarray,
    grad_source: np.ndarray,
    grad_target: np.ndarray,
) -> None:
    """Add moment_gradients[0] + moment_gradients[1] * edge to both endpoints, per occurrence of each edge."""
    first, last, members, starts, source, target = chunk
    for centre in range(first, last):
        for edge in range(starts[centre], starts[centre + 1]):
            point, weight = members[edge], repeats[edge]
            for channel in range(source.shape[1]):
                value = source[point, channel] + target[centre, channel]
                grad_value = weight * (moment_gradients[0, channel] + moment_gradients[1, channel] * value)
                grad_source[point, channel] += grad_value
                grad_target[centre, channel] += grad_value


@jit_kernel
def _apply_edge_activation(chunk: _EdgeChunk, slope: float, edges: np.ndarray) -> None:
    first, last, members, starts, source, target = chunk
    for centre in range(first, last):
        for edge in range(starts[centre], starts[centre + 1]):
            point = members[edge]
            for channel in range(source.shape[1]):
                value = source[point, channel] + target[centre, channel]
                edges[edge, channel] = cast_to_storage_dtype(value if value > 0 else value * slope, edges)


@jit_kernel
def _backpropagate_edge_activation(
    chunk: _EdgeChunk, slope: float, grad_edges: np.ndarray, grad_source: np.ndarray, grad_target: np.ndarray
) -> None:
    first, last, members, starts, source, target = chunk
    for centre in range(first, last):
        for edge in range(starts[centre], starts[centre + 1]):
            point = members[edge]
            for channel in range(source.shape[1]):
                grad_value = cast_to_float32(grad_edges[edge, channel])
                grad_value = grad_value if source[point, channel] + target[centre, channel] > 0 else grad_value * slope
                grad_source[point, channel] += grad_value
                grad_target[centre, channel] += grad_value


def pool_edge_layers(
    source: Tensor, target: Tensor, neighbours: Tensor, layers: Sequence[LinearBatchNormActivation]
) -> Tensor:
    source, target = promote_to_float32(source), promote_to_float32(target)
    groups = RaggedGroups.from_neighbours(neighbours, source.shape[1])
    repeats = groups.compute_repeat_counts(neighbours.shape[2])
    scale, shift = compute_edge_affine(source, target, neighbours, layers[0])
    edges = EdgeActivation.apply(
        (source * scale).flatten(0, 1), torch.addcmul(shift, target, scale).flatten(0, 1), groups, layers[0].slope
    )
    for layer in layers[1:-1]:
        edges = apply_batch_norm(
            linear(edges, layer.linear.weight), layer.norm, layer.slope, layer.linear.bias, repeats
        )
    return embed_and_max_pool_groups(edges, layers[-1], groups.make_contiguous_groups(), repeats).view(
        *target.shape[:2], -1
    )


def mean_pool_edges(source: Tensor, target: Tensor, neighbours: Tensor, layer: LinearBatchNormActivation) -> Tensor:
    groups = RaggedGroups.from_neighbours(neighbours, source.shape[1], padded=False)
    edges = EdgeActivation.apply(
        promote_to_float32(source).flatten(0, 1), promote_to_float32(target).flatten(0, 1), groups, layer.slope
    )
    return mean_pool_layer(edges.view(-1, neighbours.shape[2], source.shape[2]), layer).view(*target.shape[:2], -1)


def compute_edge_moments(source: Tensor, target: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    groups = RaggedGroups.from_neighbours(neighbours, source.shape[1])
    return EdgeMoments.apply(
        source.flatten(0, 1), target.flatten(0, 1), groups, groups.compute_repeat_counts(neighbours.shape[2])
    )
