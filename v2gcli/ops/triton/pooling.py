"""Max-pooling over neighbours. Its gradient is added atomically, so its last bits vary from run to run."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from v2gcli.ops.triton.launch import launch_kernel

_POOL_ROW_BLOCK_SIZE, _POOL_CHANNEL_BLOCK_SIZE = 16, 64


def pool_neighbours(features: Tensor, neighbours: Tensor, subtract_centre: bool) -> Tensor:
    return _NeighbourMax.apply(features, neighbours, subtract_centre)


def _launch_pooling_kernel(
    kernel: object, argmax_indices: Tensor, points: int, subtract_centre: bool, *arguments: object
) -> None:
    batch, centres, num_channels = argmax_indices.shape
    grid = triton.cdiv(centres, _POOL_ROW_BLOCK_SIZE), triton.cdiv(num_channels, _POOL_CHANNEL_BLOCK_SIZE), batch
    launch_kernel(
        kernel,
        grid,
        argmax_indices,
        *arguments,
        points,
        centres,
        num_channels,
        subtract_centre,
        _POOL_ROW_BLOCK_SIZE,
        _POOL_CHANNEL_BLOCK_SIZE,
    )


class _NeighbourMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, neighbours: Tensor, subtract_centre: bool) -> Tensor:
        (batch, points, num_channels), (_, centres, k) = features.shape, neighbours.shape
        out = features.new_empty((batch, centres, num_channels))
        argmax_indices = torch.empty_like(out, dtype=torch.int32)
        _launch_pooling_kernel(
            _compute_neighbour_maxima,
            argmax_indices,
            points,
            subtract_centre,
            features.contiguous(),
            neighbours.contiguous(),
            out,
            k,
        )
        ctx.save_for_backward(argmax_indices)
        ctx.shape, ctx.subtract_centre = features.shape, subtract_centre
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        sums = grad_out.new_zeros(ctx.shape, dtype=torch.float32)
        _launch_pooling_kernel(
            _backpropagate_neighbour_maxima,
            ctx.saved_tensors[0],
            ctx.shape[1],
            ctx.subtract_centre,
            grad_out.contiguous(),
            sums,
        )
        return sums.to(grad_out.dtype), None, None


@triton.jit
def _compute_tile_indices(
    centres: tl.tensor, num_channels: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr
) -> tuple:
    """Return this program's batch index, (ROWS, 1) centres, (1, CHANNELS) channels and in-bounds mask."""
    centre = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    return tl.program_id(2).to(tl.int64), centre, channel, (centre < centres) & (channel < num_channels)


@triton.jit
def _compute_neighbour_maxima(
    argmax_indices: tl.tensor,
    features: tl.tensor,
    neighbours: tl.tensor,
    out: tl.tensor,
    k: tl.tensor,
    points: tl.tensor,
    centres: tl.tensor,
    num_channels: tl.tensor,
    SUBTRACT_CENTRE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    batch_index, centre, channel, valid_mask = _compute_tile_indices(centres, num_channels, ROWS, CHANNELS)
    cloud_pointer, row = features + batch_index * points * num_channels + channel, batch_index * centres + centre
    maximum, argmax_index = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.int32)
    for slot in range(k):
        point = tl.load(neighbours + row * k + slot, centre < centres, 0).to(tl.int32)
        value = tl.load(cloud_pointer + point * num_channels, valid_mask, 0.0).to(tl.float32)
        is_greater = (value > maximum) | (slot == 0)
        maximum, argmax_index = tl.where(is_greater, value, maximum), tl.where(is_greater, point, argmax_index)
    if SUBTRACT_CENTRE:
        maximum -= tl.load(cloud_pointer + centre * num_channels, valid_mask, 0.0).to(tl.float32)
    tl.store(out + row * num_channels + channel, maximum, valid_mask)
    tl.store(argmax_indices + row * num_channels + channel, argmax_index, valid_mask)


@triton.jit
def _backpropagate_neighbour_maxima(
    argmax_indices: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    points: tl.tensor,
    centres: tl.tensor,
    num_channels: tl.tensor,
    SUBTRACT_CENTRE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    batch_index, centre, channel, valid_mask = _compute_tile_indices(centres, num_channels, ROWS, CHANNELS)
    cloud_pointer, offset = (
        sums + batch_index * points * num_channels + channel,
        (batch_index * centres + centre) * num_channels + channel,
    )
    grad_value = tl.load(gradient + offset, valid_mask, 0.0).to(tl.float32)
    tl.atomic_add(
        cloud_pointer + tl.load(argmax_indices + offset, valid_mask, 0) * num_channels,
        grad_value,
        valid_mask,
        sem="relaxed",
    )
    if SUBTRACT_CENTRE:
        tl.atomic_add(cloud_pointer + centre * num_channels, -grad_value, valid_mask, sem="relaxed")
