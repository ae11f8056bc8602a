"""A layer fused with max or mean pooling.

Max pooling stores no (points, out_channels) tensor. Normalisation and activation are monotonic per channel, so only
each group's largest linear output matters, or its smallest where the norm's scale is negative. The batch statistics
follow from the input's mean and covariance. The gradient reaches the argmax points through the pooling, and every point
through that covariance.

Mean pooling needs every linear output, but computes the activations and their gradient in cache-sized blocks.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from v2gcli.geometry.jit import jit_kernel
from v2gcli.ops.backend import cast_to_autocast_dtype, disable_autocast
from v2gcli.ops.cpu import batch_norm
from v2gcli.ops.cpu.batch_norm import BatchNormStatistics, apply_scale_shift_activation, estimate_mean
from v2gcli.ops.cpu.launch import (
    allocate_array,
    allocate_feature_array,
    cast_to_float32,
    convert_to_array,
    convert_to_feature_array,
    convert_to_tensor,
    inline_kernel,
    run_parallel_chunks,
    sum_parallel_chunks,
)
from v2gcli.ops.cpu.matmul import PackedMatmul, add_transposed_matmul, is_sparse_matmul_preferred, linear
from v2gcli.ops.cpu.pooling import NO_ARGMAX, RaggedGroups, find_group_maxima, scatter_add_to_argmax
from v2gcli.ops.cpu.simd import SIMD_WIDTH, load_vector, multiply_add, store_vector
from v2gcli.ops.layers import LinearBatchNormActivation, compute_batch_affine, compute_running_affine
from v2gcli.ops.pooling import build_cloud_and_view_masks

_CHANNEL_TILE_SIZE = 256


def embed_and_max_pool(
    features: Tensor, layer: LinearBatchNormActivation | nn.Linear, visible: Tensor | None
) -> Tensor:
    masks = build_cloud_and_view_masks(features, visible)
    rows, groups = features.flatten(0, 1), RaggedGroups.from_masks(masks.numpy())
    if isinstance(layer, LinearBatchNormActivation):
        pooled = embed_and_max_pool_groups(rows, layer, groups, np.ones(len(rows), np.float32))
    else:
        pooled = _MatmulExtrema.apply(rows, layer.weight, torch.ones(layer.out_features), groups, None)[0]
        pooled = pooled + layer.bias
    return pooled.view(*masks.shape[:2], -1) * masks.any(2, keepdim=True)


def embed_and_max_pool_groups(
    features: Tensor, layer: LinearBatchNormActivation, groups: RaggedGroups, repeats: np.ndarray
) -> Tensor:
    """Max-pool layer(features) over `groups`, which must cover the rows, giving (groups, out_channels).

    `repeats` is each row's multiplicity in the batch statistics.
    """
    norm, bias = layer.norm, layer.linear.bias
    sign = torch.where(norm.weight < 0, -1.0, 1.0)
    extrema, mean, variance = _MatmulExtrema.apply(
        features, layer.linear.weight, sign, groups, repeats if norm.training else None
    )
    count = int(repeats.sum(dtype=np.float64))
    affine = (
        compute_batch_affine(norm, bias, mean, variance, count) if norm.training else compute_running_affine(norm, bias)
    )
    return apply_scale_shift_activation(extrema, *affine, layer.slope)


class _MatmulExtrema(torch.autograd.Function):
    """Each group's extremum of features @ weight.T in the direction `sign`; given `repeats`, also mean and variance."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, sign: Tensor, groups: RaggedGroups, repeats: np.ndarray | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        maxima, argmax_indices = _compute_matmul_maxima(
            cast_to_autocast_dtype(features), weight * sign[:, None], groups
        )
        ctx.save_for_backward(features, weight, argmax_indices)
        ctx.groups, ctx.repeats = groups, repeats
        if repeats is None:
            return maxima.mul_(sign), None, None
        with disable_autocast(features):
            ctx.input_mean, covariance = _compute_mean_and_covariance(
                convert_to_feature_array(features), repeats, groups
            )
            ctx.weighted_covariance = weight @ covariance
            return maxima.mul_(sign), weight @ ctx.input_mean, (ctx.weighted_covariance * weight).sum(1).clamp_(min=0)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, grad_extrema: Tensor, grad_mean: Tensor, grad_variance: Tensor) -> tuple:
        rows, weight, argmax_indices = ctx.saved_tensors
        groups, repeats = ctx.groups, ctx.repeats
        values, (weights, gradient, argmax_indices) = (
            convert_to_feature_array(rows),
            map(convert_to_array, (weight, grad_extrema, argmax_indices)),
        )
        grad_rows = allocate_array(*values.shape)
        if repeats is not None:
            # Through the statistics, each occurrence of a row gets the gradient row @ mixing + constant.
            count = repeats.sum(dtype=np.float64)
            mixing = weight.T @ (weight * (grad_variance * (2 / count))[:, None])
            constant = convert_to_array(grad_mean @ weight / count - ctx.input_mean @ mixing)
            multiply_by_mixing = PackedMatmul(convert_to_array(mixing), is_sparse_matmul_preferred(values))

        def process_chunk(start: int, stop: int) -> Tensor:
            grad_weight = torch.zeros(weights.shape)
            for first, last, span in groups.iterate_chunks(start, stop):
                if repeats is None:
                    grad_rows[span] = 0
                else:
                    multiply_by_mixing(convert_to_array(rows[span]), grad_rows[span])
                    _apply_shift_and_weights(grad_rows[span], constant, repeats[span])
                _backpropagate_matmul_maxima(
                    gradient[first:last], argmax_indices[first:last], values, weights, grad_rows, grad_weight.numpy()
                )
            return grad_weight

        grad_weight = torch.stack(run_parallel_chunks(groups.block_count, process_chunk)).sum(0)
        if repeats is not None:
            grad_weight.addr_(grad_mean, ctx.input_mean).addcmul_(
                ctx.weighted_covariance, grad_variance[:, None], value=2
            )
        return torch.from_numpy(grad_rows), grad_weight, None, None, None


def _compute_matmul_maxima(features: Tensor, weight: Tensor, groups: RaggedGroups) -> tuple[Tensor, Tensor]:
    """Return each group's maxima of features @ weight.T and their rows, both (groups, out_channels), tile by tile."""
    features, tiles = features.detach().contiguous(), weight.detach().split(_CHANNEL_TILE_SIZE)
    maxima = [allocate_array(len(groups), len(tile)) for tile in tiles]
    argmax_indices = [allocate_array(len(groups), len(tile), dtype=torch.int32) for tile in tiles]
    multipliers = [_build_block_matmul(features, tile) for tile in tiles]

    def process_chunk(start: int, stop: int) -> None:
        for first, last, span in groups.iterate_chunks(start, stop):
            starts = groups.starts[first : last + 1]
            for multiply_block, tile_maxima, tile_argmax in zip(multipliers, maxima, argmax_indices, strict=True):
                find_group_maxima(
                    multiply_block(span),
                    span.start,
                    groups.members,
                    starts,
                    tile_maxima[first:last],
                    tile_argmax[first:last],
                )

    run_parallel_chunks(groups.block_count, process_chunk)
    return _concatenate_tiles(maxima), _concatenate_tiles(argmax_indices)


def _build_block_matmul(features: Tensor, weight: Tensor) -> Callable[[slice], np.ndarray]:
    """Return a function that computes features[span] @ weight.T in the dtype of `features`."""
    if features.dtype != torch.float32:
        matrix = weight.T.to(features.dtype)
        return lambda span: convert_to_feature_array(features[span] @ matrix)
    values = features.numpy()
    multiplier = PackedMatmul(convert_to_array(weight).T, is_sparse_matmul_preferred(values))

    def multiply_block(span: slice) -> np.ndarray:
        products = allocate_array(span.stop - span.start, len(weight))
        multiplier(values[span], products)
        return products

    return multiply_block


def _concatenate_tiles(tiles: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(tiles[0] if len(tiles) == 1 else np.concatenate(tiles, 1))


def _compute_mean_and_covariance(
    values: np.ndarray, repeats: np.ndarray, groups: RaggedGroups
) -> tuple[Tensor, Tensor]:
    width, sparse = values.shape[1], is_sparse_matmul_preferred(values)
    # Sparse values already have a mean near zero, and a nonzero pivot would make them dense.
    pivot = np.zeros(width, np.float32) if sparse else estimate_mean(values)

    def process_chunk(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        sums, products, partial_products = (
            np.zeros(width),
            np.zeros((width, width), np.float32),
            allocate_array(width, width),
        )
        for _, _, span in groups.iterate_chunks(start, stop):
            centred = allocate_array(span.stop - span.start, width)
            sums += _centre_features(values[span], repeats[span], pivot, centred)
            partial_products[:] = 0  # Short partial sums reduce rounding error.
            add_transposed_matmul(centred, centred, partial_products, sparse, upper=True)
            products += partial_products
        return sums, products

    sums, products = zip(*run_parallel_chunks(groups.block_count, process_chunk), strict=True)
    count = float(repeats.sum(dtype=np.float64))
    offset = torch.from_numpy(np.sum(sums, 0) / count).float()
    upper = torch.from_numpy(np.sum(products, 0) / count).triu_()
    return torch.from_numpy(pivot) + offset, upper + upper.triu(1).T - torch.outer(offset, offset)


@jit_kernel
def _centre_features(features: np.ndarray, repeats: np.ndarray, pivot: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write (features - pivot) * sqrt(repeats), and return the sum of (features - pivot) * repeats."""
    sums = np.zeros(features.shape[1], np.float32)
    for row in range(len(features)):
        sqrt_repeats = np.sqrt(repeats[row])
        for channel in range(features.shape[1]):
            value = (cast_to_float32(features[row, channel]) - pivot[channel]) * sqrt_repeats
            out[row, channel] = value
            sums[channel] += value * sqrt_repeats
    return sums


@jit_kernel
def _apply_shift_and_weights(features: np.ndarray, shift: np.ndarray, repeats: np.ndarray) -> None:
    for row in range(len(features)):
        weight = repeats[row]
        for channel in range(features.shape[1]):
            features[row, channel] = (features[row, channel] + shift[channel]) * weight


@jit_kernel
def _backpropagate_matmul_maxima(
    gradient: np.ndarray,
    argmax_indices: np.ndarray,
    features: np.ndarray,
    weights: np.ndarray,
    grad_rows: np.ndarray,
    grad_weights: np.ndarray,
) -> None:
    """Add the gradient of features[argmax_indices[group, output]] . weights[output] to those of both factors."""
    for group in range(len(argmax_indices)):
        for output in range(len(weights)):
            row, grad_value = argmax_indices[group, output], gradient[group, output]
            if grad_value != 0 and row != NO_ARGMAX:
                _add_scaled_row(grad_value, weights, output, grad_rows, row)
                _add_scaled_row(grad_value, features, row, grad_weights, output)


@inline_kernel
def _add_scaled_row(scale: float, source: np.ndarray, source_row: int, target: np.ndarray, target_row: int) -> None:
    """target[target_row] += scale * source[source_row], without the overlap checks that slow so short a loop."""
    width = source.shape[1]
    for channel in range(0, width - SIMD_WIDTH + 1, SIMD_WIDTH):
        target_offset = target_row * width + channel
        store_vector(
            target,
            target_offset,
            multiply_add(scale, load_vector(source, source_row * width + channel), load_vector(target, target_offset)),
        )
    for channel in range(width - width % SIMD_WIDTH, width):
        target[target_row, channel] += scale * cast_to_float32(source[source_row, channel])


_MEAN_POOL_BLOCK_SIZE = 2**15


def embed_and_mean_pool(
    features: Tensor, layer: LinearBatchNormActivation, visible: Tensor | None
) -> tuple[Tensor, Tensor]:
    masks = build_cloud_and_view_masks(features, visible)
    mean, maxima = _apply_layer_and_pool(features, layer, RaggedGroups.from_masks(masks.numpy()))
    return maxima.view(*masks.shape[:2], -1), mean


def mean_pool_layer(features: Tensor, layer: LinearBatchNormActivation) -> Tensor:
    """layer(features).mean(1), for (sets, size, in_channels) features."""
    return _apply_layer_and_pool(features, layer, None)[0]


def _apply_layer_and_pool(
    features: Tensor, layer: LinearBatchNormActivation, groups: RaggedGroups | None
) -> tuple[Tensor, Tensor]:
    products = linear(features.flatten(0, 1), layer.linear.weight)
    parameters = layer.norm.weight, layer.norm.bias, layer.linear.bias
    return _ActivationMeanMaxPool.apply(products, *parameters, layer, features.shape[1], groups)


class _ActivationMeanMaxPool(torch.autograd.Function):
    """The mean activation of each set of `size` rows and, given one block of groups a set, the groups' maxima."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        shift: Tensor,
        bias: Tensor | None,
        layer: LinearBatchNormActivation,
        size: int,
        groups: RaggedGroups | None,
    ) -> tuple[Tensor, Tensor]:
        values = convert_to_feature_array(features)
        statistics = BatchNormStatistics(values, layer.norm, bias, None)
        affine = statistics.scale, statistics.shift, np.float32(layer.slope)
        means = allocate_array(len(features) // size, features.shape[1])
        maxima = allocate_array(len(groups or ()), features.shape[1])
        argmax_indices = allocate_array(*maxima.shape, dtype=torch.int32)

        def process_chunk(start: int, stop: int) -> None:
            for sets, span, activations in _iterate_set_blocks(start, stop, size, features.shape[1]):
                batch_norm.apply_affine_activation(values[span], *affine, None, None, activations)
                _compute_set_means(activations, means[sets])
                if groups is not None:
                    first, last = groups.get_group_range(sets.start, sets.stop)
                    starts = groups.starts[first : last + 1]
                    find_group_maxima(
                        activations, span.start, groups.members, starts, maxima[first:last], argmax_indices[first:last]
                    )

        run_parallel_chunks(len(means), process_chunk)
        ctx.save_for_backward(features, torch.from_numpy(argmax_indices))
        ctx.affine, ctx.statistics, ctx.size, ctx.groups = affine, statistics, size, groups
        return torch.from_numpy(means), torch.from_numpy(maxima)

    @staticmethod
    def backward(ctx: Any, grad_means: Tensor, grad_maxima: Tensor) -> tuple[Tensor | None, ...]:
        values, argmax_indices = map(convert_to_feature_array, ctx.saved_tensors)
        mean_gradient, max_gradient = convert_to_array(grad_means / ctx.size), convert_to_array(grad_maxima)

        def iterate_gradients(start: int, stop: int) -> Iterator[tuple[slice, np.ndarray]]:
            for sets, span, gradient in _iterate_set_blocks(start, stop, ctx.size, values.shape[1]):
                _broadcast_to_sets(mean_gradient[sets], gradient)
                if ctx.groups is not None:
                    first, last = ctx.groups.get_group_range(sets.start, sets.stop)
                    scatter_add_to_argmax(max_gradient[first:last], argmax_indices[first:last], span.start, gradient)
                yield span, gradient

        def sum_chunk_gradients(start: int, stop: int) -> np.ndarray:
            sums = [
                batch_norm.sum_affine_gradients(values[span], block_gradient, *ctx.affine, None, ctx.statistics.mean)
                for span, block_gradient in iterate_gradients(start, stop)
            ]
            return np.sum(sums, 0)

        sums = sum_parallel_chunks(len(mean_gradient), sum_chunk_gradients)
        moment_gradients, grad_rows = ctx.statistics.compute_moment_gradients(sums), allocate_feature_array(values)

        def backpropagate_chunk(start: int, stop: int) -> None:
            for span, gradient in iterate_gradients(start, stop):
                batch_norm.compute_input_gradients(
                    values[span], gradient, *ctx.affine, None, moment_gradients, None, grad_rows[span]
                )

        run_parallel_chunks(len(mean_gradient), backpropagate_chunk)
        return convert_to_tensor(grad_rows), *ctx.statistics.compute_parameter_gradients(sums), None, None, None


def _iterate_set_blocks(
    start: int, stop: int, size: int, num_channels: int
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Yield blocks of the sets from `start` to `stop`: a slice of sets, a slice of their rows, and a scratch array."""
    step = max(1, _MEAN_POOL_BLOCK_SIZE // (size * num_channels))
    scratch = allocate_array(step * size, num_channels)
    for first in range(start, stop, step):
        last = min(first + step, stop)
        yield slice(first, last), slice(first * size, last * size), scratch[: (last - first) * size]


@jit_kernel
def _compute_set_means(features: np.ndarray, means: np.ndarray) -> None:
    size = len(features) // len(means)
    inverse_count = np.float32(1 / size)
    means[:] = 0
    for index in range(len(means)):
        for row in range(index * size, (index + 1) * size):
            for channel in range(features.shape[1]):
                means[index, channel] += features[row, channel] * inverse_count


@jit_kernel
def _broadcast_to_sets(values: np.ndarray, out: np.ndarray) -> None:
    size = len(out) // len(values)
    for index in range(len(values)):
        for row in range(index * size, (index + 1) * size):
            for channel in range(out.shape[1]):
                out[row, channel] = values[index, channel]
