"""Kernels for nearest neighbours in 3D and in feature space, ball query and farthest-point sampling."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from v2gcli.geometry.jit import jit_kernel
from v2gcli.ops.cpu import simd
from v2gcli.ops.cpu.launch import allocate_array, convert_to_array, inline_kernel, run_parallel_chunks
from v2gcli.ops.cpu.matmul import PackedMatmul
from v2gcli.ops.cpu.simd import (
    SIMD_WIDTH,
    broadcast_scalar,
    compute_less_equal_bitmask,
    count_set_bits,
    count_trailing_zeros,
    load_element,
    load_vector,
    select_minimum,
    store_vector,
)
from v2gcli.ops.reference import centre_queries_and_points, compute_sort_keys

_PAIR_BLOCK_SIZE = 2**17
_WORD_BITS = 64


def find_neighbours_by_matmul(queries: Tensor, points: Tensor, count: int) -> Tensor:
    queries, points, half_norms = centre_queries_and_points(queries, points)
    return _search_feature_neighbours(
        convert_to_array(queries), convert_to_array(points), convert_to_array(half_norms), count
    )


def _search_feature_neighbours(queries: np.ndarray, points: np.ndarray, half_norms: np.ndarray, count: int) -> Tensor:
    out_indices = np.empty((*queries.shape[:2], count), np.int64)
    step = max(1, _PAIR_BLOCK_SIZE // points.shape[1])

    def search_chunk(first: int, last: int) -> None:
        products = allocate_array(step, points.shape[1])
        for batch_index in range(first, last):
            multiply = PackedMatmul(points[batch_index].T, sparse=False)
            for start in range(0, queries.shape[1], step):
                block = queries[batch_index, start : start + step]
                multiply(block, products[: len(block)])
                _select_smallest_scores(
                    products[: len(block)], half_norms[batch_index], out_indices[batch_index, start : start + step]
                )

    run_parallel_chunks(len(queries), search_chunk)
    return torch.from_numpy(out_indices)


@jit_kernel
def _select_smallest_scores(products: np.ndarray, half_norms: np.ndarray, out_indices: np.ndarray) -> None:
    """Write the indices of each row's smallest half_norms - products, in order. Ties go to the lowest index.

    Sorting mispredicts a branch for most elements. Instead, a bound leaves a few candidates, which are ranked by
    counting, and both steps vectorise.
    """
    size, count = products.shape[1], out_indices.shape[1]
    minima = np.empty(2 * SIMD_WIDTH * (1 + count // 12), np.float32)
    scores = np.full(size + _WORD_BITS, np.nan, np.float32)  # NaN padding fails every comparison.
    candidate_scores, candidates = np.empty(size + SIMD_WIDTH, np.float32), np.empty(size, np.int32)
    ties = np.empty(size + 1, np.int32)
    ranked = np.zeros(size, np.int32)  # Valid indices, since NaN scores leave too few candidates.
    for query in range(len(products)):
        for point in range(size):
            scores[point] = half_norms[point] - products[query, point]
        total = _list_feature_candidates(
            scores, size, _estimate_score_bound(scores, size, minima, count), candidate_scores, candidates
        )
        store_vector(candidate_scores, total, load_vector(scores, size))
        ties[: total + 1] = 0
        for slot in range(total - 1, -1, -1):  # Equal scores reach the same count, and fill the ranks below it.
            upper_rank = _count_values_at_most(candidate_scores, total, candidate_scores[slot])
            ties[upper_rank] += 1
            ranked[upper_rank - ties[upper_rank]] = candidates[slot]
        for rank in range(count):
            out_indices[query, rank] = ranked[rank]


@inline_kernel
def _estimate_score_bound(scores: np.ndarray, size: int, minima: np.ndarray, count: int) -> np.float32:
    """Return an upper bound on the `count`-th smallest score: the `count`-th smallest minimum of strided subsets."""
    sets = len(minima)
    minima[:] = np.inf
    for offset in range(0, sets, 2 * SIMD_WIDTH):
        first, second = load_vector(minima, offset), load_vector(minima, offset + SIMD_WIDTH)
        for start in range(offset, size, sets):
            first, second = (
                select_minimum(load_vector(scores, start), first),
                select_minimum(load_vector(scores, start + SIMD_WIDTH), second),
            )
        store_vector(minima, offset, first)
        store_vector(minima, offset + SIMD_WIDTH, second)
    bound = np.float32(np.inf)
    for index in range(sets):
        is_upper_bound = _count_values_at_most(minima, sets, minima[index]) >= count
        bound = min(bound, minima[index] if is_upper_bound else np.float32(np.inf))
    return bound


@inline_kernel
def _list_feature_candidates(
    scores: np.ndarray, size: int, bound: float, candidate_scores: np.ndarray, candidates: np.ndarray
) -> int:
    """Write the scores that are at most `bound` and their indices, and return their count."""
    total = 0
    for start in range(0, size, _WORD_BITS):
        bits = np.uint64(0)
        for lane in range(0, _WORD_BITS, SIMD_WIDTH):
            bits |= compute_less_equal_bitmask(load_vector(scores, start + lane), broadcast_scalar(bound)) << np.uint64(
                lane
            )
        while bits:
            point = start + count_trailing_zeros(bits)
            bits &= bits - np.uint64(1)
            candidates[total], candidate_scores[total] = point, scores[point]
            total += 1
    return total


@inline_kernel
def _count_values_at_most(values: np.ndarray, total: int, limit: float) -> int:
    """Count the first `total` values that are at most `limit`. `values` must be NaN-padded to SIMD_WIDTH."""
    count = 0
    for start in range(0, total, SIMD_WIDTH):
        count += count_set_bits(compute_less_equal_bitmask(load_vector(values, start), broadcast_scalar(limit)))
    return count


# Subsets of points per requested neighbour. More subsets give a tighter distance bound, at more cost.
_SETS_PER_NEIGHBOUR = 3


def find_nearest_neighbours(queries: Tensor, points: Tensor, count: int) -> Tensor:
    if points.shape[2] != 3:
        return find_neighbours_by_matmul(queries, points, count)
    query_array, point_array = convert_to_array(queries), convert_to_array(points)
    out_indices = np.empty((*query_array.shape[:2], count), np.int64)

    def search_chunk(start: int, stop: int) -> None:
        _search_spatial_neighbours(
            query_array[start:stop],
            point_array[start:stop],
            allocate_array(point_array.shape[1], SIMD_WIDTH),
            out_indices[start:stop],
        )

    run_parallel_chunks(len(point_array), search_chunk)
    return torch.from_numpy(out_indices)


def ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    axes, centre_array, limit = (
        convert_to_array(points.transpose(1, 2)),
        convert_to_array(centres),
        np.float32(radius**2),
    )
    out_indices = np.zeros((*centre_array.shape[:2], count), np.int64)
    run_parallel_chunks(
        len(axes),
        lambda start, stop: _fill_ball_indices(
            axes[start:stop], centre_array[start:stop], limit, out_indices[start:stop]
        ),
    )
    return torch.from_numpy(out_indices)


@jit_kernel
def _search_spatial_neighbours(
    queries: np.ndarray, points: np.ndarray, distances: np.ndarray, out_indices: np.ndarray
) -> None:
    """Search for SIMD_WIDTH queries at a time, one per SIMD lane. Ties go to the lowest index.

    Sorting mispredicts a branch for most elements. Instead, a bound leaves each query a few candidates, and those
    are sorted without branches. Indices are held as floats, which are exact up to 2**24.
    """
    size, count = points.shape[1], out_indices.shape[2]
    block, hits = np.empty((3, SIMD_WIDTH), np.float32), np.empty(size + 1, np.int64)
    top_distances, top_indices = (
        np.empty((count + 1, SIMD_WIDTH), np.float32),
        np.empty((count + 1, SIMD_WIDTH), np.float32),
    )
    candidates, indices = np.full((size, SIMD_WIDTH), np.inf, np.float32), np.empty((size, SIMD_WIDTH), np.float32)
    lengths = np.empty(SIMD_WIDTH, np.int64)
    for batch_index in range(len(points)):
        for first in range(0, queries.shape[1], SIMD_WIDTH):
            query_count = min(SIMD_WIDTH, queries.shape[1] - first)
            for lane in range(SIMD_WIDTH):
                for axis in range(3):
                    block[axis, lane] = queries[batch_index, first + min(lane, query_count - 1), axis]
            _compute_distances_and_bound(block, points, batch_index, distances, top_distances)
            max_length = _list_spatial_candidates(
                distances, load_vector(top_distances, count * SIMD_WIDTH), hits, lengths, candidates, indices
            )
            _sort_candidates(candidates, indices, max_length, top_distances, top_indices)
            for lane in range(query_count):
                for rank in range(count):
                    out_indices[batch_index, first + lane, rank] = top_indices[rank + 1, lane]


@inline_kernel
def _reset_sorted_list(top_distances: np.ndarray) -> None:
    """Empty a sorted list, whose row 0 is a sentinel below everything."""
    store_vector(top_distances, 0, broadcast_scalar(-np.inf))
    for rank in range(1, len(top_distances)):
        store_vector(top_distances, rank * SIMD_WIDTH, broadcast_scalar(np.inf))


@inline_kernel
def _compute_distances_and_bound(
    block: np.ndarray, points: np.ndarray, batch_index: int, distances: np.ndarray, top_distances: np.ndarray
) -> None:
    """Write squared distances, and in `top_distances` the smallest subset minima, whose last row is an upper bound."""
    size, count = len(distances), len(top_distances) - 1
    x, y, z = load_vector(block, 0), load_vector(block, SIMD_WIDTH), load_vector(block, 2 * SIMD_WIDTH)
    subset_size = max(1, size // (_SETS_PER_NEIGHBOUR * count))
    _reset_sorted_list(top_distances)
    for start in range(0, size, subset_size):
        subset_minimum = broadcast_scalar(np.inf)
        for point in range(start, min(start + subset_size, size)):
            offset = (batch_index * size + point) * 3
            dx, dy = (
                x - broadcast_scalar(load_element(points, offset)),
                y - broadcast_scalar(load_element(points, offset + 1)),
            )
            dz = z - broadcast_scalar(load_element(points, offset + 2))
            distance = dx * dx + dy * dy + dz * dz
            store_vector(distances, point * SIMD_WIDTH, distance)
            subset_minimum = simd.select_minimum(distance, subset_minimum)
        previous = load_vector(top_distances, 0)
        for offset in range(SIMD_WIDTH, top_distances.size, SIMD_WIDTH):
            current = load_vector(top_distances, offset)
            store_vector(
                top_distances, offset, simd.select_minimum(simd.select_maximum(previous, subset_minimum), current)
            )
            previous = current


@inline_kernel
def _list_spatial_candidates(
    distances: np.ndarray,
    bound: Any,
    hits: np.ndarray,
    lengths: np.ndarray,
    candidates: np.ndarray,
    indices: np.ndarray,
) -> int:
    """List, per SIMD lane, the distances within `bound` and their indices. Return the longest list's length."""
    total = 0
    for row in range(len(distances)):  # A hit packs a point index above one within-bound bit per query.
        query_bits = np.int64(simd.compute_less_equal_bitmask(load_vector(distances, row * SIMD_WIDTH), bound))
        hits[np.uint64(total)] = row << SIMD_WIDTH | query_bits
        total += query_bits != 0
    lengths[:] = 0
    max_length = 0
    for hit in range(total):
        point, bits = np.uint64(hits[hit] >> SIMD_WIDTH), np.uint64(hits[hit] & 0xFFFF)
        while bits:
            lane = np.uint64(simd.count_trailing_zeros(bits))
            bits &= bits - np.uint64(1)
            slot = np.uint64(lengths[lane])
            candidates[slot, lane], indices[slot, lane] = distances[point, lane], point
            lengths[lane] += 1
            max_length = max(max_length, lengths[lane])
    return max_length


@inline_kernel
def _sort_candidates(
    candidates: np.ndarray, indices: np.ndarray, max_length: int, top_distances: np.ndarray, top_indices: np.ndarray
) -> None:
    """Insert the candidates into the sorted `top_distances` and `top_indices`, and clear `candidates`."""
    _reset_sorted_list(top_distances)
    top_indices[:] = 0  # Valid indices, since NaN distances leave too few candidates.
    for slot in range(max_length):
        distance, index = load_vector(candidates, slot * SIMD_WIDTH), load_vector(indices, slot * SIMD_WIDTH)
        store_vector(candidates, slot * SIMD_WIDTH, broadcast_scalar(np.inf))
        previous, previous_index = load_vector(top_distances, 0), index
        for offset in range(SIMD_WIDTH, min(top_distances.size, (slot + 2) * SIMD_WIDTH), SIMD_WIDTH):
            current, current_index = load_vector(top_distances, offset), load_vector(top_indices, offset)
            store_vector(top_distances, offset, simd.select_minimum(simd.select_maximum(previous, distance), current))
            incoming = simd.select_where_less(distance, previous, previous_index, index)
            store_vector(top_indices, offset, simd.select_where_less(distance, current, incoming, current_index))
            previous, previous_index = current, current_index


@jit_kernel
def _fill_ball_indices(axes: np.ndarray, centres: np.ndarray, squared_radius: float, out_indices: np.ndarray) -> None:
    size, count = axes.shape[2], out_indices.shape[2]
    inside = np.empty(size, np.uint8)
    members = np.zeros(size + 1, np.int32)
    for batch_index in range(len(axes)):
        xs, ys, zs = axes[batch_index, 0], axes[batch_index, 1], axes[batch_index, 2]
        for centre in range(centres.shape[1]):
            x, y, z = centres[batch_index, centre, 0], centres[batch_index, centre, 1], centres[batch_index, centre, 2]
            for point in range(size):
                dx, dy, dz = xs[point] - x, ys[point] - y, zs[point] - z
                inside[point] = dx * dx + dy * dy + dz * dz <= squared_radius
            member_count = np.uint64(0)
            for point in range(size):  # Branchless, since the branch would be unpredictable.
                members[member_count] = point
                member_count += inside[point]
            for slot in range(count):
                out_indices[batch_index, centre, slot] = members[slot if slot < member_count else 0]


def compute_canonical_order(points: Tensor) -> Tensor:
    # numpy's sort is vectorised, and torch's is not.
    return torch.from_numpy(compute_sort_keys(points).numpy().argsort(1))


def sample_farthest_points(points: Tensor, count: int) -> Tensor:
    batch, size, _ = points.shape
    # Pad to a multiple of SIMD_WIDTH with the first point, whose distance to the sample is zero.
    axes = allocate_array(batch, 3, size + -size % SIMD_WIDTH)
    torch.from_numpy(axes)[:, :, :size] = points.mT
    axes[:, :, size:] = axes[:, :, :1]
    out_indices = np.zeros((batch, count), np.int64)
    run_parallel_chunks(
        batch,
        lambda start, stop: _fill_farthest_point_indices(
            axes[start:stop], size, allocate_array(axes.shape[2]), out_indices[start:stop]
        ),
    )
    return torch.from_numpy(out_indices)


@jit_kernel
def _fill_farthest_point_indices(
    axes: np.ndarray, size: int, min_distances: np.ndarray, out_indices: np.ndarray
) -> None:
    padded_count = axes.shape[2]
    for batch_index in range(len(axes)):
        min_distances[:] = np.inf
        selected_index, cloud_offset = 0, batch_index * 3 * padded_count
        for step in range(1, out_indices.shape[1]):
            x, y, z = (
                broadcast_scalar(axes[batch_index, 0, selected_index]),
                broadcast_scalar(axes[batch_index, 1, selected_index]),
                broadcast_scalar(axes[batch_index, 2, selected_index]),
            )
            farthest, index = broadcast_scalar(-1), simd.make_index_vector()
            argmax_indices = index
            for start in range(0, padded_count, SIMD_WIDTH):
                offset = cloud_offset + start
                dx, dy, dz = (
                    load_vector(axes, offset) - x,
                    load_vector(axes, offset + padded_count) - y,
                    load_vector(axes, offset + 2 * padded_count) - z,
                )
                distance = simd.select_minimum(dx * dx + dy * dy + dz * dz, load_vector(min_distances, start))
                store_vector(min_distances, start, distance)
                argmax_indices = simd.select_where_less(farthest, distance, index, argmax_indices)
                farthest, index = simd.select_maximum(distance, farthest), index + broadcast_scalar(SIMD_WIDTH)
            tied = simd.select_where_equal(
                farthest, broadcast_scalar(simd.reduce_maximum(farthest)), argmax_indices, broadcast_scalar(size - 1)
            )
            selected_index = int(-simd.reduce_maximum(simd.make_zero_vector() - tied))
            out_indices[batch_index, step] = selected_index
