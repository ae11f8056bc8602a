"""Batch normalisation fused with its activation or residual sum, in two passes forward and two backward.

The kernels compute residual + gates * leaky_relu(features * scale + shift) on (rows, channels) arrays. `repeats` (a
row's multiplicity in the batch statistics) and `gates` have one value per row. Either, or `residual`, may be None, and
numba then removes its branch at compile time.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from v2gcli.geometry.jit import jit_kernel
from v2gcli.ops.cpu.launch import (
    allocate_feature_array,
    cast_to_float32,
    cast_to_storage_dtype,
    convert_to_array,
    convert_to_feature_array,
    convert_to_tensor,
    run_parallel_chunks,
    sum_parallel_chunks,
)
from v2gcli.ops.layers import get_running_moments, update_running_statistics

# Sums run in float32 over this many rows, and in float64 across them.
_ACCUMULATION_CHUNK_SIZE = 128
_ONE = np.float32(1)


@jit_kernel
def accumulate_moment_sums(features: np.ndarray, repeats: np.ndarray | None, pivot: np.ndarray) -> np.ndarray:
    """Return the (2, channels) sums of features - pivot and of its square."""
    totals, sums = np.zeros((2, features.shape[1])), np.zeros((2, features.shape[1]), np.float32)
    for start in range(0, len(features), _ACCUMULATION_CHUNK_SIZE):
        for row in range(start, min(start + _ACCUMULATION_CHUNK_SIZE, len(features))):
            weight = _ONE if repeats is None else repeats[row]
            for channel in range(features.shape[1]):
                difference = cast_to_float32(features[row, channel]) - pivot[channel]
                sums[0, channel] += weight * difference
                sums[1, channel] += weight * difference * difference
        flush_partial_sums(sums, totals)
    return totals


@jit_kernel
def flush_partial_sums(sums: np.ndarray, totals: np.ndarray) -> None:
    """Add float32 partial `sums` to float64 `totals`, and zero them."""
    for row in range(len(sums)):
        for channel in range(sums.shape[1]):
            totals[row, channel] += sums[row, channel]
            sums[row, channel] = 0


@jit_kernel
def apply_affine_activation(
    features: np.ndarray,
    scale: np.ndarray,
    shift: np.ndarray,
    slope: float,
    gates: np.ndarray | None,
    residual: np.ndarray | None,
    out: np.ndarray,
) -> None:
    for row in range(len(features)):
        gate = _ONE if gates is None else gates[row]
        for channel in range(features.shape[1]):
            value = cast_to_float32(features[row, channel]) * scale[channel] + shift[channel]
            value = gate * (value if value > 0 else value * slope)
            out[row, channel] = cast_to_storage_dtype(
                value if residual is None else value + cast_to_float32(residual[row, channel]), out
            )


@jit_kernel
def sum_affine_gradients(
    features: np.ndarray,
    gradient: np.ndarray,
    scale: np.ndarray,
    shift: np.ndarray,
    slope: float,
    gates: np.ndarray | None,
    mean: np.ndarray,
) -> np.ndarray:
    """Return the (2, channels) sums of the pre-activation gradient, and of its product with features - mean."""
    totals, sums = np.zeros((2, features.shape[1])), np.zeros((2, features.shape[1]), np.float32)
    for start in range(0, len(features), _ACCUMULATION_CHUNK_SIZE):
        for row in range(start, min(start + _ACCUMULATION_CHUNK_SIZE, len(features))):
            gate = _ONE if gates is None else gates[row]
            for channel in range(features.shape[1]):
                value, grad_value = (
                    cast_to_float32(features[row, channel]),
                    gate * cast_to_float32(gradient[row, channel]),
                )
                grad_value = grad_value if value * scale[channel] + shift[channel] > 0 else grad_value * slope
                sums[0, channel] += grad_value
                sums[1, channel] += grad_value * (value - mean[channel])
        flush_partial_sums(sums, totals)
    return totals


@jit_kernel
def compute_input_gradients(
    features: np.ndarray,
    gradient: np.ndarray,
    scale: np.ndarray,
    shift: np.ndarray,
    slope: float,
    gates: np.ndarray | None,
    moment_gradients: np.ndarray,
    repeats: np.ndarray | None,
    out: np.ndarray,
) -> None:
    """Write the input gradient. Each occurrence of a value adds moment_gradients[0] + moment_gradients[1] * value."""
    for row in range(len(features)):
        weight, gate = _ONE if repeats is None else repeats[row], _ONE if gates is None else gates[row]
        for channel in range(features.shape[1]):
            value, grad_value = cast_to_float32(features[row, channel]), gate * cast_to_float32(gradient[row, channel])
            grad_value = grad_value if value * scale[channel] + shift[channel] > 0 else grad_value * slope
            grad_from_moments = weight * (moment_gradients[0, channel] + moment_gradients[1, channel] * value)
            out[row, channel] = cast_to_storage_dtype(grad_value * scale[channel] + grad_from_moments, out)


@jit_kernel
def estimate_mean(features: np.ndarray) -> np.ndarray:
    """Return the (channels,) mean of a sample of rows, as a pivot that avoids cancellation in sums of squares."""
    total, sample = np.zeros(features.shape[1], np.float32), range(0, len(features), len(features) // 64 + 1)
    inverse_count = np.float32(1 / len(sample))
    for row in sample:
        for channel in range(features.shape[1]):
            total[channel] += cast_to_float32(features[row, channel]) * inverse_count
    return total


def compute_moments_from_sums(pivot: np.ndarray, sums: np.ndarray, count: float) -> tuple[Tensor, Tensor]:
    """Mean and variance from the (2, channels) sums of differences from `pivot` and of their squares."""
    offset, square = sums / count
    mean, variance = pivot + offset, np.maximum(square - offset**2, 0)
    return torch.from_numpy(mean.astype(np.float32)), torch.from_numpy(variance.astype(np.float32))


def apply_batch_norm(
    values: Tensor, norm: nn.BatchNorm1d, slope: float, bias: Tensor | None, repeats: np.ndarray | None = None
) -> Tensor:
    """`repeats` is each row's multiplicity in the batch statistics."""
    return _FusedBatchNorm.apply(values, norm.weight, norm.bias, bias, None, norm, slope, None, repeats)


def add_batch_norm_residual(values: Tensor, norm: nn.BatchNorm1d, residual: Tensor, gates: Tensor | None) -> Tensor:
    row_gates = convert_to_array(torch.ones(len(values)) if gates is None else gates).repeat(values.shape[1])
    return _FusedBatchNorm.apply(values, norm.weight, norm.bias, None, residual, norm, 1, row_gates, None)


def apply_scale_shift_activation(features: Tensor, scale: Tensor, shift: Tensor, slope: float) -> Tensor:
    """leaky_relu(features * scale + shift, slope), for (rows, channels) `features`."""
    return _ScaleShiftActivation.apply(features, scale, shift, slope)


class BatchNormStatistics:
    """The scale and shift that `norm` applies to one batch of features + bias. Updates the running statistics.

    The methods' `sums` argument is the result of `sum_affine_gradients`.
    """

    def __init__(
        self, features: np.ndarray, norm: nn.BatchNorm1d, bias: Tensor | None, repeats: np.ndarray | None
    ) -> None:
        self.training, self.has_bias = norm.training, bias is not None
        self.count = len(features) if repeats is None else int(repeats.sum(dtype=np.float64))
        if norm.training:
            pivot = estimate_mean(features)
            sums = sum_parallel_chunks(
                len(features),
                lambda start, stop: accumulate_moment_sums(
                    features[start:stop], _slice_optional_array(repeats, start, stop), pivot
                ),
            )
            mean, variance = compute_moments_from_sums(pivot, sums, self.count)
            update_running_statistics(norm, bias, mean, variance, self.count)
        else:
            mean, variance = get_running_moments(norm, bias)
        self.mean, self.inverse_std = (
            convert_to_array(mean).copy(),
            1 / np.sqrt(convert_to_array(variance) + np.float32(norm.eps)),
        )
        self.scale = convert_to_array(norm.weight) * self.inverse_std
        self.shift = convert_to_array(norm.bias) - self.mean * self.scale

    def compute_moment_gradients(self, sums: np.ndarray) -> np.ndarray:
        """Return the (2, channels) `moment_gradients` argument of `compute_input_gradients`."""
        moment_gradients = np.zeros(sums.shape, np.float32)
        if self.training:
            constant, slope = sums * (self.scale / -self.count)
            moment_gradients[1] = slope = slope * self.inverse_std**2
            moment_gradients[0] = constant - slope * self.mean
        return moment_gradients

    def compute_parameter_gradients(self, sums: np.ndarray) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the gradients of norm.weight, norm.bias and the preceding bias (zero in training)."""
        grad_shift, grad_scale = sums.astype(np.float32)
        grad_bias = torch.from_numpy(grad_shift * self.scale * (not self.training)) if self.has_bias else None
        return torch.from_numpy(grad_scale * self.inverse_std), torch.from_numpy(grad_shift), grad_bias


def _flatten_features(tensor: Tensor) -> np.ndarray:
    return convert_to_feature_array(tensor).reshape(-1, tensor.shape[-1])


class _FusedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Tensor,
        shift: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        norm: nn.BatchNorm1d,
        slope: float,
        gates: np.ndarray | None,
        repeats: np.ndarray | None,
    ) -> Tensor:
        features, flat_residual = _flatten_features(values), None if residual is None else _flatten_features(residual)
        statistics, out = (
            BatchNormStatistics(features, norm, bias, repeats),
            allocate_feature_array(features if flat_residual is None else flat_residual),
        )
        affine = statistics.scale, statistics.shift, np.float32(slope)
        run_parallel_chunks(
            len(features),
            lambda start, stop: apply_affine_activation(
                features[start:stop],
                *affine,
                _slice_optional_array(gates, start, stop),
                _slice_optional_array(flat_residual, start, stop),
                out[start:stop],
            ),
        )
        ctx.save_for_backward(values)
        ctx.statistics, ctx.affine, ctx.gates, ctx.repeats = statistics, affine, gates, repeats
        return convert_to_tensor(out.reshape(values.shape))

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        features, gradient, statistics = (
            _flatten_features(ctx.saved_tensors[0]),
            _flatten_features(grad_out),
            ctx.statistics,
        )

        def slice_operands(start: int, stop: int) -> tuple:
            return (
                features[start:stop],
                gradient[start:stop],
                *ctx.affine,
                _slice_optional_array(ctx.gates, start, stop),
            )

        sums = sum_parallel_chunks(
            len(features), lambda start, stop: sum_affine_gradients(*slice_operands(start, stop), statistics.mean)
        )
        moment_gradients, out = statistics.compute_moment_gradients(sums), allocate_feature_array(features)
        run_parallel_chunks(
            len(features),
            lambda start, stop: compute_input_gradients(
                *slice_operands(start, stop),
                moment_gradients,
                _slice_optional_array(ctx.repeats, start, stop),
                out[start:stop],
            ),
        )
        grad_residual = grad_out if ctx.needs_input_grad[4] else None
        return (
            convert_to_tensor(out.reshape(grad_out.shape)),
            *statistics.compute_parameter_gradients(sums),
            grad_residual,
            *[None] * 4,
        )


def _slice_optional_array(array: np.ndarray | None, start: int, stop: int) -> np.ndarray | None:
    return None if array is None else array[start:stop]


class _ScaleShiftActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, scale: Tensor, shift: Tensor, slope: float) -> Tensor:
        features, affine = (
            convert_to_array(values),
            (convert_to_array(scale), convert_to_array(shift), np.float32(slope)),
        )
        out = allocate_feature_array(features)
        run_parallel_chunks(
            len(features),
            lambda start, stop: apply_affine_activation(features[start:stop], *affine, None, None, out[start:stop]),
        )
        ctx.save_for_backward(values)
        ctx.affine = affine
        return torch.from_numpy(out)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        features, gradient = convert_to_array(ctx.saved_tensors[0]), convert_to_array(grad_out)
        zeros, out = np.zeros((2, features.shape[1]), np.float32), allocate_feature_array(features)

        def backpropagate_chunk(start: int, stop: int) -> np.ndarray:
            compute_input_gradients(
                features[start:stop], gradient[start:stop], *ctx.affine, None, zeros, None, out[start:stop]
            )
            return sum_affine_gradients(features[start:stop], gradient[start:stop], *ctx.affine, None, zeros[0])

        grad_shift, grad_scale = torch.from_numpy(sum_parallel_chunks(len(features), backpropagate_chunk)).float()
        return torch.from_numpy(out), grad_scale, grad_shift, None
