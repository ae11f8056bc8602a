"""Kernels for neighbourhood geometry. A layer on offsets derives its batch statistics from their 3 x 3 covariance."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from v2gcli.geometry.jit import jit_kernel
from v2gcli.ops import reference
from v2gcli.ops.cpu import simd
from v2gcli.ops.cpu.batch_norm import flush_partial_sums
from v2gcli.ops.cpu.launch import (
    allocate_array,
    convert_to_array,
    inline_kernel,
    run_parallel_chunks,
    sum_parallel_chunks,
)
from v2gcli.ops.cpu.simd import SIMD_WIDTH, broadcast_scalar, load_element, load_vector, multiply_add, store_vector
from v2gcli.ops.layers import LinearBatchNormActivation, compute_linear_output_affine, compute_running_affine
from v2gcli.ops.neighbours import ADJUGATE_EPSILON, COVARIANCE_FEATURE_DIM, TRACE_EPSILON


def compute_neighbour_offsets(points: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
    point_array, centre_array, indices, out = (
        *map(convert_to_array, (points, centres, neighbours)),
        allocate_array(*neighbours.shape, 3),
    )
    run_parallel_chunks(
        len(out),
        lambda start, stop: _subtract_centres(
            point_array[start:stop], centre_array[start:stop], indices[start:stop], out[start:stop]
        ),
    )
    return torch.from_numpy(out)


def compute_covariance_features(offsets: Tensor) -> Tensor:
    patches = convert_to_array(offsets.flatten(0, 1))
    out = allocate_array(len(patches), COVARIANCE_FEATURE_DIM)
    run_parallel_chunks(len(out), lambda start, stop: _fill_covariance_features(patches[start:stop], out[start:stop]))
    return torch.from_numpy(out).view(*offsets.shape[:2], -1)


def pool_offsets(offsets: Tensor, layer: LinearBatchNormActivation) -> Tensor:
    weight, bias = layer.linear.weight, layer.linear.bias
    if len(weight) % SIMD_WIDTH:
        return reference.pool_offsets(offsets, layer)
    patches, count = convert_to_array(offsets.flatten(0, 1)), offsets.shape[:3].numel()
    if layer.norm.training:
        sums = sum_parallel_chunks(len(patches), lambda start, stop: _sum_outer_products(patches[start:stop])) / count
        mean = torch.from_numpy(sums[3]).float()
        covariance = torch.from_numpy(sums[:3] - np.outer(sums[3], sums[3])).float()
        scale, shift = compute_linear_output_affine(layer.norm, layer.linear, mean, covariance, count)
    else:
        scale, shift = compute_running_affine(layer.norm, bias)
    affine = torch.cat([weight.T * scale, shift[None]])
    return _OffsetMaxPool.apply(affine, patches, layer.slope).view(*offsets.shape[:2], -1)


class _OffsetMaxPool(torch.autograd.Function):
    """The maximum over each patch of leaky_relu((x, y, z, 1) @ affine), for a (4, width) matrix."""

    @staticmethod
    def forward(ctx: Any, affine: Tensor, patches: np.ndarray, slope: float) -> Tensor:
        matrix, out = convert_to_array(affine), allocate_array(len(patches), affine.shape[1])
        run_parallel_chunks(
            len(out),
            lambda start, stop: _max_pool_offset_activations(patches[start:stop], matrix, slope, out[start:stop]),
        )
        ctx.save_for_backward(affine, torch.from_numpy(patches))
        ctx.slope = slope
        return torch.from_numpy(out)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        matrix, patches, gradient = map(convert_to_array, (*ctx.saved_tensors, grad_out))
        sums = sum_parallel_chunks(
            len(patches),
            lambda start, stop: _backpropagate_offset_max_pool(
                patches[start:stop], matrix, ctx.slope, gradient[start:stop]
            ),
        )
        return torch.from_numpy(sums).float(), None, None


@jit_kernel
def _subtract_centres(points: np.ndarray, centres: np.ndarray, neighbours: np.ndarray, out: np.ndarray) -> None:
    for batch_index in range(len(out)):
        for centre in range(out.shape[1]):
            x, y, z = centres[batch_index, centre, 0], centres[batch_index, centre, 1], centres[batch_index, centre, 2]
            first_edge = (batch_index * out.shape[1] + centre) * out.shape[2]
            for slot in range(out.shape[2]):
                dx, dy, dz = _load_point(
                    points, batch_index * points.shape[1] + load_element(neighbours, first_edge + slot)
                )
                out[batch_index, centre, slot, 0], out[batch_index, centre, slot, 1] = dx - x, dy - y
                out[batch_index, centre, slot, 2] = dz - z


@inline_kernel
def _load_point(points: np.ndarray, index: int) -> tuple[float, float, float]:
    return load_element(points, 3 * index), load_element(points, 3 * index + 1), load_element(points, 3 * index + 2)


@inline_kernel
def _sum_coordinate_moments(points: np.ndarray, start: int, stop: int) -> tuple[float, ...]:
    """The float64 sums of x, y, z, xx, yy, zz, xy, xz and yz."""
    sx = sy = sz = xx = yy = zz = xy = xz = yz = 0.0
    for index in range(start, stop):
        x32, y32, z32 = _load_point(points, index)
        x, y, z = np.float64(x32), np.float64(y32), np.float64(z32)
        sx, sy, sz = sx + x, sy + y, sz + z
        xx, yy, zz, xy, xz, yz = xx + x * x, yy + y * y, zz + z * z, xy + x * y, xz + x * z, yz + y * z
    return sx, sy, sz, xx, yy, zz, xy, xz, yz


@jit_kernel
def _sum_outer_products(patches: np.ndarray) -> np.ndarray:
    """Return (4, 3): the sum of the offsets' outer products, followed by the sum of the offsets."""
    x, y, z, xx, yy, zz, xy, xz, yz = _sum_coordinate_moments(patches, 0, patches.size // 3)
    return np.array(((xx, xy, xz), (xy, yy, yz), (xz, yz, zz), (x, y, z)))


@jit_kernel
def _fill_covariance_features(patches: np.ndarray, out: np.ndarray) -> None:
    k = patches.shape[1]
    inverse_k = 1 / k
    for row in range(len(out)):
        x, y, z, xx, yy, zz, xy, xz, yz = _sum_coordinate_moments(patches, row * k, row * k + k)
        x, y, z = x * inverse_k, y * inverse_k, z * inverse_k
        xx, yy, zz = xx * inverse_k - x * x, yy * inverse_k - y * y, zz * inverse_k - z * z
        xy, xz, yz = xy * inverse_k - x * y, xz * inverse_k - x * z, yz * inverse_k - y * z
        trace = xx + yy + zz + TRACE_EPSILON
        xx, yy, zz, xy, xz, yz = xx / trace, yy / trace, zz / trace, xy / trace, xz / trace, yz / trace
        diagonal = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
        adjugate = diagonal + (xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz)  # noqa: RUF005
        covariance, adjugate_scale = (
            (xx, yy, zz, xy, xz, yz),
            2 / (diagonal[0] + diagonal[1] + diagonal[2] + ADJUGATE_EPSILON),
        )
        for entry in range(6):
            out[row, entry], out[row, 6 + entry] = 3 * covariance[entry], adjugate_scale * adjugate[entry]
        out[row, 12] = 54 * (xx * adjugate[0] + xy * adjugate[3] + xz * adjugate[4])
        mean_scale = 2 / np.sqrt(trace)
        out[row, 13], out[row, 14], out[row, 15] = x * mean_scale, y * mean_scale, z * mean_scale
        out[row, 16] = np.log(np.float32(trace)) / 2 + 2.5


@inline_kernel
def _load_affine_columns(matrix: np.ndarray, channel: int) -> Any:
    width = matrix.shape[1]
    x, y = load_vector(matrix, channel), load_vector(matrix, width + channel)
    return x, y, load_vector(matrix, 2 * width + channel), load_vector(matrix, 3 * width + channel)


@jit_kernel
def _max_pool_offset_activations(patches: np.ndarray, matrix: np.ndarray, slope: float, out: np.ndarray) -> None:
    k, width = patches.shape[1], out.shape[1]
    for row in range(len(out)):
        for channel in range(0, width, SIMD_WIDTH):
            weight_x, weight_y, weight_z, shift = _load_affine_columns(matrix, channel)
            maximum = broadcast_scalar(-np.inf)
            for edge in range(row * k, row * k + k):
                x, y, z = _load_point(patches, edge)
                maximum = simd.select_maximum(
                    multiply_add(z, weight_z, multiply_add(y, weight_y, multiply_add(x, weight_x, shift))), maximum
                )
            store_vector(
                out,
                row * width + channel,
                simd.select_where_less(simd.make_zero_vector(), maximum, maximum, maximum * broadcast_scalar(slope)),
            )


@jit_kernel
def _backpropagate_offset_max_pool(
    patches: np.ndarray, matrix: np.ndarray, slope: float, gradient: np.ndarray
) -> np.ndarray:
    """Return the gradient of `matrix`. Recomputing the argmax costs no more than storing it."""
    k, width = patches.shape[1], gradient.shape[1]
    totals, sums = np.zeros(matrix.shape), np.zeros(matrix.shape, np.float32)
    for row in range(len(gradient)):
        for channel in range(0, width, SIMD_WIDTH):
            weight_x, weight_y, weight_z, shift = _load_affine_columns(matrix, channel)
            maximum = broadcast_scalar(-np.inf)
            argmax_x = argmax_y = argmax_z = simd.make_zero_vector()
            for edge in range(row * k, row * k + k):
                x, y, z = _load_point(patches, edge)
                value = multiply_add(z, weight_z, multiply_add(y, weight_y, multiply_add(x, weight_x, shift)))
                argmax_x = simd.select_where_less(maximum, value, broadcast_scalar(x), argmax_x)
                argmax_y = simd.select_where_less(maximum, value, broadcast_scalar(y), argmax_y)
                argmax_z, maximum = (
                    simd.select_where_less(maximum, value, broadcast_scalar(z), argmax_z),
                    simd.select_maximum(value, maximum),
                )
            grad_value = load_vector(gradient, row * width + channel)
            grad_value = simd.select_where_less(
                simd.make_zero_vector(), maximum, grad_value, grad_value * broadcast_scalar(slope)
            )
            offset = channel
            for factor in (argmax_x, argmax_y, argmax_z, broadcast_scalar(1)):
                store_vector(sums, offset, load_vector(sums, offset) + grad_value * factor)
                offset += width
        if row % 128 == 127 or row == len(gradient) - 1:
            flush_partial_sums(sums, totals)
    return totals
