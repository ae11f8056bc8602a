"""A fused in-place bias and ReLU, and dropout from random bits."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from v2gcli.geometry.jit import jit_kernel
from v2gcli.ops.cpu.batch_norm import flush_partial_sums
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
from v2gcli.ops.cpu.matmul import linear

_ZERO = np.float32(0)


def linear_relu(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _BiasReLU.apply(linear(features.flatten(0, -2), weight), bias).view(*features.shape[:-1], -1)


def apply_half_dropout(features: Tensor) -> Tensor:
    """Use one random bit per element. Torch's dropout draws a float for each, which takes a sixth of a step."""
    random_bytes = torch.randint(256, (-(-features.numel() // 8),), dtype=torch.uint8)
    bits = torch.from_numpy(np.unpackbits(random_bytes.numpy(), count=features.numel()))
    return features * (2 * bits).view(features.shape).to(features.dtype)


class _BiasReLU(torch.autograd.Function):
    """relu(projected + bias), in place. No other reference to the (rows, channels) input may be in use."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, bias: Tensor) -> Tensor:
        values, shift = convert_to_feature_array(projected), convert_to_array(bias)
        run_parallel_chunks(len(values), lambda start, stop: _apply_bias_relu(values[start:stop], shift))
        out = convert_to_tensor(values)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor]:
        values, gradient = convert_to_feature_array(ctx.saved_tensors[0]), convert_to_feature_array(grad_out)
        out = allocate_feature_array(gradient)
        sums = sum_parallel_chunks(
            len(values),
            lambda start, stop: _backpropagate_bias_relu(values[start:stop], gradient[start:stop], out[start:stop]),
        )
        return convert_to_tensor(out), torch.from_numpy(sums[0]).float()


@jit_kernel
def _apply_bias_relu(features: np.ndarray, bias: np.ndarray) -> None:
    for row in range(len(features)):
        for channel in range(features.shape[1]):
            value = cast_to_float32(features[row, channel]) + bias[channel]
            features[row, channel] = cast_to_storage_dtype(_ZERO if value < 0 else value, features)


@jit_kernel
def _backpropagate_bias_relu(activations: np.ndarray, gradient: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write the input gradient to `out`, and return its (1, channels) sum."""
    totals, sums = np.zeros((1, out.shape[1])), np.zeros((1, out.shape[1]), np.float32)
    for row in range(len(out)):
        for channel in range(out.shape[1]):
            grad_value = cast_to_float32(gradient[row, channel])
            grad_value = grad_value if cast_to_float32(activations[row, channel]) > 0 else _ZERO
            out[row, channel] = cast_to_storage_dtype(grad_value, out)
            sums[0, channel] += grad_value
        if row % 128 == 127 or row == len(out) - 1:
            flush_partial_sums(sums, totals)
    return totals
