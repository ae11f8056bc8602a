"""Kernels for max pooling over ragged groups of rows, and for maxima and weighted sums over neighbours."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from v2gcli.geometry.jit import jit_kernel
from v2gcli.ops import reference
from v2gcli.ops.backend import promote_to_float32
from v2gcli.ops.cpu import simd
from v2gcli.ops.cpu.launch import (
    allocate_array,
    allocate_feature_array,
    cast_to_float32,
    convert_to_array,
    convert_to_feature_array,
    convert_to_tensor,
    inline_kernel,
    run_parallel_chunks,
)
from v2gcli.ops.cpu.simd import SIMD_WIDTH, broadcast_scalar, load_element, load_vector, store_vector
from v2gcli.ops.pooling import build_cloud_and_view_masks

NO_ARGMAX = -1
_GROUP_BLOCK_ROWS = 1024


@dataclass(frozen=True)
class RaggedGroups:
    """Groups of the rows of a (rows, channels) array; group g is members[starts[g] : starts[g + 1]].

    Attributes:
        members: (members,) row numbers.
        starts: (groups + 1,).
        groups_per_block: a block of this many groups shares no row with another, so blocks can run in parallel.
    """

    members: np.ndarray
    starts: np.ndarray
    groups_per_block: int

    @classmethod
    def from_masks(cls, masks: np.ndarray) -> "RaggedGroups":
        """One group for each row of (batch, groups, points) booleans, over batch x points rows."""
        points = masks.shape[2]
        members, starts = _list_group_members(np.broadcast_to(np.arange(points), masks.shape), masks, points)
        return cls(members, starts, masks.shape[1])

    @classmethod
    def from_neighbours(cls, neighbours: Tensor, point_count: int, *, padded: bool = True) -> "RaggedGroups":
        """One group for each row of (batch, centres, k) indices; if `padded`, without repeats of a row's first."""
        indices = neighbours.contiguous().numpy()
        keep_mask = indices != indices[:, :, :1] if padded else np.ones(indices.shape, bool)
        keep_mask[:, :, 0] = True
        members, starts = _list_group_members(indices, keep_mask, point_count)
        return cls(members, starts, neighbours.shape[1])

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def block_count(self) -> int:
        return -(-len(self) // self.groups_per_block)

    def get_group_range(self, start: int, stop: int) -> tuple[int, int]:
        """Return the range of groups in the blocks from `start` to `stop`."""
        return start * self.groups_per_block, min(stop * self.groups_per_block, len(self))

    def iterate_chunks(self, start: int, stop: int) -> Iterator[tuple[int, int, slice]]:
        """Yield cache-sized chunks of the blocks from `start` to `stop`: (start group, stop group, slice of rows)."""
        step = max(1, _GROUP_BLOCK_ROWS * self.block_count // (int(self.members.max()) + 1))
        for block in range(start, stop, step):
            first, last = self.get_group_range(block, min(block + step, stop))
            members = self.members[self.starts[first] : self.starts[last]]
            yield first, last, slice(int(members.min()), int(members.max()) + 1)

    def make_contiguous_groups(self) -> "RaggedGroups":
        """The same groups, over an array that has one row for each member."""
        block = max(1, _GROUP_BLOCK_ROWS * len(self) // len(self.members))
        return RaggedGroups(np.arange(len(self.members), dtype=np.int32), self.starts, block)

    def compute_repeat_counts(self, size: int) -> np.ndarray:
        """(members,) how often each member occurs when every group is padded to `size` with its first."""
        repeats = np.ones(len(self.members), np.float32)
        repeats[self.starts[:-1]] += size - np.diff(self.starts)
        return repeats


@jit_kernel
def _list_group_members(indices: np.ndarray, keep_mask: np.ndarray, point_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `members` and `starts` for the (batch, groups, slots) per-cloud `indices` selected by `keep_mask`."""
    batch, groups, slots = indices.shape
    members = np.empty(indices.size, np.int32)
    starts = np.zeros(batch * groups + 1, np.int64)
    count = 0
    for batch_index in range(batch):
        for group in range(groups):
            for slot in range(slots):
                members[count] = batch_index * point_count + indices[batch_index, group, slot]
                count += keep_mask[batch_index, group, slot]
            starts[batch_index * groups + group + 1] = count
    return members[:count], starts


@jit_kernel
def find_group_maxima(
    values: np.ndarray,
    first_row: int,
    members: np.ndarray,
    starts: np.ndarray,
    maxima: np.ndarray,
    argmax_indices: np.ndarray,
) -> None:
    """Fill (groups, channels) `maxima` and their rows, `argmax_indices`; ties go to the first member.

    `values` holds the rows from `first_row` on. An empty group gets zero and NO_ARGMAX.
    """
    channels = values.shape[1]
    for group in range(len(starts) - 1):
        start, stop = starts[group], starts[group + 1]
        if start == stop:
            maxima[group] = 0
            argmax_indices[group] = NO_ARGMAX
            continue
        row = members[start]
        for channel in range(channels):
            maxima[group, channel] = cast_to_float32(values[row - first_row, channel])
            argmax_indices[group, channel] = row
        # Unrolling by four rows saves three quarters of the stores. Repeating the last row has no effect.
        for member in range(start + 1, stop, 4):
            row_a, row_b = members[member], members[min(member + 1, stop - 1)]
            row_c, row_d = members[min(member + 2, stop - 1)], members[min(member + 3, stop - 1)]
            for channel in range(channels):
                maximum, argmax_index = maxima[group, channel], argmax_indices[group, channel]
                maximum, argmax_index = _update_argmax(
                    maximum, argmax_index, cast_to_float32(values[row_a - first_row, channel]), row_a
                )
                maximum, argmax_index = _update_argmax(
                    maximum, argmax_index, cast_to_float32(values[row_b - first_row, channel]), row_b
                )
                maximum, argmax_index = _update_argmax(
                    maximum, argmax_index, cast_to_float32(values[row_c - first_row, channel]), row_c
                )
                maximum, argmax_index = _update_argmax(
                    maximum, argmax_index, cast_to_float32(values[row_d - first_row, channel]), row_d
                )
                maxima[group, channel], argmax_indices[group, channel] = maximum, argmax_index


@jit_kernel
def _update_argmax(maximum: float, argmax_index: int, value: float, row: int) -> tuple[float, int]:
    return (value if value > maximum else maximum), (row if value > maximum else argmax_index)


@jit_kernel
def scatter_add_to_argmax(gradient: np.ndarray, argmax_indices: np.ndarray, first_row: int, out: np.ndarray) -> None:
    """Add the (groups, channels) `gradient` of maxima to their argmax rows in `out`, which starts at `first_row`."""
    for group in range(len(argmax_indices)):
        if argmax_indices[group, 0] != NO_ARGMAX:
            for channel in range(argmax_indices.shape[1]):
                out[np.uint32(argmax_indices[group, channel] - first_row), channel] += gradient[group, channel]


def pool_visible(features: Tensor, visible: Tensor) -> Tensor:
    pooled = _GroupMax.apply(promote_to_float32(features).flatten(0, 1), RaggedGroups.from_masks(visible.numpy()))
    return pooled.view(*visible.shape[:2], -1)


def pool_cloud_and_views(features: Tensor, visible: Tensor | None) -> Tensor:
    return pool_visible(features, build_cloud_and_view_masks(features, visible))


class _GroupMax(torch.autograd.Function):
    """(rows, channels) to each group's maxima, (groups, channels)."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, groups: RaggedGroups) -> Tensor:
        values = convert_to_array(features)
        maxima = allocate_array(len(groups), features.shape[1])
        argmax_indices = allocate_array(*maxima.shape, dtype=torch.int32)

        def process_chunk(start: int, stop: int) -> None:
            first, last = groups.get_group_range(start, stop)
            starts = groups.starts[first : last + 1]
            find_group_maxima(values, 0, groups.members, starts, maxima[first:last], argmax_indices[first:last])

        run_parallel_chunks(groups.block_count, process_chunk)
        ctx.groups, ctx.shape = groups, features.shape
        ctx.save_for_backward(torch.from_numpy(argmax_indices))
        return torch.from_numpy(maxima)

    @staticmethod
    def backward(ctx: Any, grad_maxima: Tensor) -> tuple[Tensor, None]:
        gradient, argmax_indices = convert_to_array(grad_maxima), convert_to_array(ctx.saved_tensors[0])
        grad_rows = torch.zeros(ctx.shape)
        target = grad_rows.numpy()

        def process_chunk(start: int, stop: int) -> None:
            first, last = ctx.groups.get_group_range(start, stop)
            scatter_add_to_argmax(gradient[first:last], argmax_indices[first:last], 0, target)

        run_parallel_chunks(ctx.groups.block_count, process_chunk)
        return grad_rows, None


MAX_POOLED_NEIGHBOURS = 256  # The argmax is stored as uint8.


def pool_neighbours(features: Tensor, neighbours: Tensor, subtract_centre: bool) -> Tensor:
    if neighbours.shape[2] > MAX_POOLED_NEIGHBOURS:
        return reference.pool_neighbours(features, neighbours, subtract_centre)
    return _apply_with_simd_padding(_NeighbourMax, features, convert_to_array(neighbours), subtract_centre)


def sum_neighbours(features: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
    if weights.requires_grad:
        return reference.sum_neighbours(features, neighbours, weights)
    return _apply_with_simd_padding(_NeighbourSum, features, convert_to_array(neighbours), convert_to_array(weights))


def _apply_with_simd_padding(function: type[torch.autograd.Function], features: Tensor, *arguments: object) -> Tensor:
    width = features.shape[2]
    if width % SIMD_WIDTH == 0:
        return function.apply(features, *arguments)
    return function.apply(functional.pad(features, (0, -width % SIMD_WIDTH)), *arguments)[:, :, :width]


class _NeighbourMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, neighbours: np.ndarray, subtract_centre: bool) -> Tensor:
        values = convert_to_feature_array(features)
        out = allocate_feature_array(values, *neighbours.shape[:2], values.shape[2])
        argmax_indices = allocate_array(*out.shape, dtype=torch.uint8)
        run_parallel_chunks(
            len(out),
            lambda start, stop: _compute_neighbour_maxima(
                values[start:stop], neighbours[start:stop], subtract_centre, out[start:stop], argmax_indices[start:stop]
            ),
        )
        ctx.save_for_backward(torch.from_numpy(neighbours), torch.from_numpy(argmax_indices))
        ctx.subtract_centre, ctx.shape = subtract_centre, values.shape
        return convert_to_tensor(out)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        (neighbours, argmax_indices), gradient = (
            map(convert_to_array, ctx.saved_tensors),
            convert_to_feature_array(grad_out),
        )
        out = allocate_feature_array(gradient, *ctx.shape)

        def process_chunk(start: int, stop: int) -> None:
            sums = allocate_array(*ctx.shape[1:])
            _backpropagate_neighbour_maxima(
                gradient[start:stop],
                neighbours[start:stop],
                argmax_indices[start:stop],
                ctx.subtract_centre,
                sums,
                out[start:stop],
            )

        run_parallel_chunks(len(out), process_chunk)
        return convert_to_tensor(out), None, None


class _NeighbourSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, neighbours: np.ndarray, weights: np.ndarray) -> Tensor:
        values = convert_to_feature_array(features)
        out = allocate_feature_array(values, *neighbours.shape[:2], values.shape[2])
        run_parallel_chunks(
            len(out),
            lambda start, stop: _compute_neighbour_sums(
                values[start:stop], neighbours[start:stop], weights[start:stop], out[start:stop]
            ),
        )
        ctx.save_for_backward(torch.from_numpy(neighbours), torch.from_numpy(weights))
        ctx.shape = values.shape
        return convert_to_tensor(out)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        (neighbours, weights), gradient = map(convert_to_array, ctx.saved_tensors), convert_to_feature_array(grad_out)
        out = allocate_feature_array(gradient, *ctx.shape)

        def process_chunk(start: int, stop: int) -> None:
            _backpropagate_neighbour_sums(
                gradient[start:stop],
                neighbours[start:stop],
                weights[start:stop],
                allocate_array(*ctx.shape[1:]),
                out[start:stop],
            )

        run_parallel_chunks(len(out), process_chunk)
        return convert_to_tensor(out), None, None


@jit_kernel
def _compute_neighbour_maxima(
    values: np.ndarray, neighbours: np.ndarray, subtract_centre: bool, out: np.ndarray, argmax_indices: np.ndarray
) -> None:
    """`argmax_indices` receives positions in each centre's list of neighbours."""
    (batch, points, width), (_, centres, k) = values.shape, neighbours.shape
    for batch_index in range(batch):
        for centre in range(centres):
            row = batch_index * centres + centre
            for channel in range(0, width, SIMD_WIDTH):
                cloud_offset = batch_index * points * width + channel
                maximum = load_vector(values, cloud_offset + load_element(neighbours, row * k) * width)
                argmax_index = position = simd.make_zero_vector()
                for edge in range(row * k + 1, row * k + k):
                    value, position = (
                        load_vector(values, cloud_offset + load_element(neighbours, edge) * width),
                        position + broadcast_scalar(1),
                    )
                    argmax_index, maximum = (
                        simd.select_where_less(maximum, value, position, argmax_index),
                        simd.select_maximum(value, maximum),
                    )
                store_vector(
                    out,
                    row * width + channel,
                    maximum - load_vector(values, cloud_offset + centre * width) if subtract_centre else maximum,
                )
                store_vector(argmax_indices, row * width + channel, argmax_index)


@jit_kernel
def _backpropagate_neighbour_maxima(
    gradient: np.ndarray,
    neighbours: np.ndarray,
    argmax_indices: np.ndarray,
    subtract_centre: bool,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    (batch, centres, k), width = neighbours.shape, out.shape[2]
    sums[:] = 0
    for batch_index in range(batch):
        for centre in range(centres):
            row = batch_index * centres + centre
            for channel in range(0, width, SIMD_WIDTH):
                grad_value, argmax_index = (
                    load_vector(gradient, row * width + channel),
                    load_vector(argmax_indices, row * width + channel),
                )
                position = simd.make_zero_vector()
                for edge in range(row * k, row * k + k):
                    offset = load_element(neighbours, edge) * width + channel
                    previous_sum = load_vector(sums, offset)
                    store_vector(
                        sums,
                        offset,
                        simd.select_where_equal(argmax_index, position, previous_sum + grad_value, previous_sum),
                    )
                    position = position + broadcast_scalar(1)
                if subtract_centre:
                    store_vector(
                        sums, centre * width + channel, load_vector(sums, centre * width + channel) - grad_value
                    )
        _flush_cloud_sums(sums, out, batch_index)


@jit_kernel
def _compute_neighbour_sums(values: np.ndarray, neighbours: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    (batch, points, width), (_, centres, k) = values.shape, neighbours.shape
    for batch_index in range(batch):
        for row in range(batch_index * centres, (batch_index + 1) * centres):
            for channel in range(0, width, SIMD_WIDTH):
                total = simd.make_zero_vector()
                for edge in range(row * k, row * k + k):
                    value = load_vector(
                        values, (batch_index * points + load_element(neighbours, edge)) * width + channel
                    )
                    total = simd.multiply_add(load_element(weights, edge), value, total)
                store_vector(out, row * width + channel, total)


@jit_kernel
def _backpropagate_neighbour_sums(
    gradient: np.ndarray, neighbours: np.ndarray, weights: np.ndarray, sums: np.ndarray, out: np.ndarray
) -> None:
    (batch, centres, k), width = neighbours.shape, out.shape[2]
    sums[:] = 0
    for batch_index in range(batch):
        for row in range(batch_index * centres, (batch_index + 1) * centres):
            for edge in range(row * k, row * k + k):
                weight, offset = load_element(weights, edge), load_element(neighbours, edge) * width
                for channel in range(0, width, SIMD_WIDTH):
                    grad_value = load_vector(gradient, row * width + channel)
                    store_vector(
                        sums,
                        offset + channel,
                        simd.multiply_add(weight, grad_value, load_vector(sums, offset + channel)),
                    )
        _flush_cloud_sums(sums, out, batch_index)


@inline_kernel
def _flush_cloud_sums(sums: np.ndarray, out: np.ndarray, batch_index: int) -> None:
    """Write one cloud's float32 sums to out[batch_index], and clear them."""
    for offset in range(0, sums.size, SIMD_WIDTH):
        store_vector(out, batch_index * sums.size + offset, load_vector(sums, offset))
        store_vector(sums, offset, simd.make_zero_vector())
