"""A layer fused with masked max pooling, as in cpu/embed_pool.py. The linear outputs stay in registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from v2gcli.ops.backend import cast_to_autocast_dtype, disable_autocast, promote_to_float32
from v2gcli.ops.layers import (
    LinearBatchNormActivation,
    apply_leaky_relu,
    compute_linear_output_affine,
    compute_running_affine,
)
from v2gcli.ops.pooling import build_cloud_and_view_masks
from v2gcli.ops.triton.launch import launch_kernel

_POINT_BLOCK_SIZE, _OUT_CHANNEL_BLOCK_SIZE, _IN_CHANNEL_BLOCK_SIZE = 64, 64, 32


def embed_and_max_pool(
    features: Tensor, layer: LinearBatchNormActivation | nn.Linear, visible: Tensor | None
) -> Tensor:
    masks = build_cloud_and_view_masks(features, visible)
    if isinstance(layer, LinearBatchNormActivation):
        scale, shift = _compute_layer_affine(features, layer)
        sign = torch.where(scale < 0, -1.0, 1.0)
        maxima = _MatmulMaxima.apply(features, layer.linear.weight * sign[:, None], masks)
        pooled = apply_leaky_relu(torch.addcmul(shift, maxima, scale * sign), layer.slope)
    else:
        pooled = _MatmulMaxima.apply(features, layer.weight, masks) + layer.bias
    return pooled * masks.any(2, keepdim=True)


def _compute_layer_affine(features: Tensor, layer: LinearBatchNormActivation) -> tuple[Tensor, Tensor]:
    if not layer.norm.training:
        return compute_running_affine(layer.norm, layer.linear.bias)
    rows = promote_to_float32(features).flatten(0, 1)
    mean = rows.mean(0)
    centred = rows - mean
    with disable_autocast(rows):
        return compute_linear_output_affine(layer.norm, layer.linear, mean, centred.T @ centred / len(rows), len(rows))


class _MatmulMaxima(torch.autograd.Function):
    """(batch, groups, width): the maximum of features @ weight.T over each mask; zero for an empty one."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, masks: Tensor) -> Tensor:
        features = cast_to_autocast_dtype(features).contiguous()
        weight = weight.to(features.dtype).contiguous()
        (batch, point_count, in_channels), groups, out_channels = features.shape, masks.shape[1], len(weight)
        maxima = features.new_empty((batch, groups, out_channels), dtype=torch.float32)
        argmax_indices = torch.empty_like(maxima, dtype=torch.int32)
        arrays = features, weight, masks.contiguous().view(torch.uint8), maxima, argmax_indices
        tile = triton.next_power_of_2(groups), _POINT_BLOCK_SIZE, _OUT_CHANNEL_BLOCK_SIZE, _IN_CHANNEL_BLOCK_SIZE
        launch_kernel(
            _compute_matmul_maxima,
            (triton.cdiv(out_channels, _OUT_CHANNEL_BLOCK_SIZE), batch),
            *arrays,
            point_count,
            in_channels,
            out_channels,
            groups,
            *tile,
        )
        ctx.save_for_backward(features, weight, argmax_indices)
        return maxima

    @staticmethod
    def backward(ctx: Any, grad_maxima: Tensor) -> tuple[Tensor, Tensor, None]:
        features, weight, argmax_indices = ctx.saved_tensors
        (batch, point_count, in_channels), (_, groups, out_channels) = features.shape, argmax_indices.shape
        grad_features = torch.zeros_like(features, dtype=torch.float32)
        grad_weights = grad_features.new_empty((batch, out_channels, in_channels))
        arrays = features, weight, argmax_indices, grad_maxima.contiguous(), grad_features, grad_weights
        grid = (
            triton.cdiv(out_channels, _OUT_CHANNEL_BLOCK_SIZE),
            triton.cdiv(in_channels, _IN_CHANNEL_BLOCK_SIZE),
            batch,
        )
        launch_kernel(
            _backpropagate_matmul_maxima,
            grid,
            *arrays,
            point_count,
            in_channels,
            out_channels,
            groups,
            _OUT_CHANNEL_BLOCK_SIZE,
            _IN_CHANNEL_BLOCK_SIZE,
        )
        return grad_features, grad_weights.sum(0), None


@triton.jit
def _compute_matmul_maxima(
    features: tl.tensor,
    weight: tl.tensor,
    masks: tl.tensor,
    maxima: tl.tensor,
    argmax_indices: tl.tensor,
    point_count: tl.tensor,
    in_channels: tl.tensor,
    out_channels: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Ties go to the lowest point index. An empty group's argmax is -1."""
    batch_index, group_indices = tl.program_id(1).to(tl.int64), tl.arange(0, GROUPS)[:, None]
    channel = (tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    maximum, argmax_index = (
        tl.full((GROUPS, CHANNELS), -float("inf"), tl.float32),
        tl.full((GROUPS, CHANNELS), -1, tl.int32),
    )
    for start in range(0, point_count, POINTS):
        point = (start + tl.arange(0, POINTS))[:, None]
        products = tl.zeros((POINTS, CHANNELS), tl.float32)
        for first in range(0, in_channels, DEPTH):
            step = first + tl.arange(0, DEPTH)
            channel_row, channel_column = step[None, :], step[:, None]
            rows = tl.load(
                features + (batch_index * point_count + point) * in_channels + channel_row,
                (point < point_count) & (channel_row < in_channels),
                0.0,
            )
            columns = tl.load(
                weight + channel * in_channels + channel_column,
                (channel < out_channels) & (channel_column < in_channels),
                0.0,
            )
            products = tl.dot(rows, columns, products, input_precision="ieee")
        for group in range(groups):
            member_mask = (
                tl.load(masks + (batch_index * groups + group) * point_count + point, point < point_count, 0) != 0
            )
            value, block_argmax = tl.max(tl.where(member_mask, products, -float("inf")), 0, return_indices=True)
            is_greater = (group_indices == group) & (value[None, :] > maximum)
            maximum, argmax_index = (
                tl.where(is_greater, value[None, :], maximum),
                tl.where(is_greater, start + block_argmax[None, :], argmax_index),
            )
    offset, valid_mask = (
        (batch_index * groups + group_indices) * out_channels + channel,
        (group_indices < groups) & (channel < out_channels),
    )
    tl.store(maxima + offset, tl.where(argmax_index < 0, 0.0, maximum), valid_mask)
    tl.store(argmax_indices + offset, argmax_index, valid_mask)


@triton.jit
def _backpropagate_matmul_maxima(
    features: tl.tensor,
    weight: tl.tensor,
    argmax_indices: tl.tensor,
    gradient: tl.tensor,
    grad_features: tl.tensor,
    grad_weights: tl.tensor,
    point_count: tl.tensor,
    in_channels: tl.tensor,
    out_channels: tl.tensor,
    groups: tl.tensor,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Add the gradient of each features[argmax] . weight[channel] to both factors, one cloud per program."""
    batch_index = tl.program_id(2).to(tl.int64)
    channel = (tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS))[:, None]
    step = (tl.program_id(1) * DEPTH + tl.arange(0, DEPTH))[None, :]
    valid_mask = (channel < out_channels) & (step < in_channels)
    weights = tl.load(weight + channel * in_channels + step, valid_mask, 0.0).to(tl.float32)
    total = tl.zeros((CHANNELS, DEPTH), tl.float32)
    for group in range(groups):
        offset = (batch_index * groups + group) * out_channels + channel
        argmax_index, grad_value = (
            tl.load(argmax_indices + offset, channel < out_channels, -1),
            tl.load(gradient + offset, channel < out_channels, 0.0),
        )
        row, gradient_mask = (
            (batch_index * point_count + argmax_index) * in_channels + step,
            valid_mask & (argmax_index >= 0) & (grad_value != 0),
        )
        total += grad_value * tl.load(features + row, gradient_mask, 0.0).to(tl.float32)
        tl.atomic_add(grad_features + row, grad_value * weights, gradient_mask, sem="relaxed")
    tl.store(grad_weights + (batch_index * out_channels + channel) * in_channels + step, total, valid_mask)
