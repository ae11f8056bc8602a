"""Farthest-point sampling, nearest neighbours and ball query. One launch each, with a cloud in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from v2gcli.ops import reference
from v2gcli.ops.backend import disable_autocast
from v2gcli.ops.reference import centre_queries_and_points
from v2gcli.ops.triton.launch import MAX_KERNEL_POINTS, compute_rows_per_program, compute_warp_count, launch_kernel

_SCORE_CHUNK_SIZE = 2**21  # Query-point pairs per cloud.


def sample_farthest_points(points: Tensor, count: int) -> Tensor:
    batch, point_count, _ = points.shape
    if point_count > MAX_KERNEL_POINTS:
        return reference.sample_farthest_points(points, count)
    out_indices, block = points.new_empty((batch, count), dtype=torch.int64), triton.next_power_of_2(point_count)
    # Without fused multiply-adds the distances round as on the CPU, and so the same points are chosen.
    options = {"POINTS": block, "num_warps": compute_warp_count(2 * block), "enable_fp_fusion": False}
    launch_kernel(
        _fill_farthest_point_indices, (batch,), points.float().contiguous(), out_indices, point_count, count, **options
    )
    return out_indices


def find_nearest_neighbours(queries: Tensor, points: Tensor, count: int) -> Tensor:
    point_count = points.shape[1]
    if point_count > MAX_KERNEL_POINTS:
        return reference.find_nearest_neighbours(queries, points, count)
    if points.shape[2] == 3:
        return _launch_search_kernel(_search_spatial_neighbours, queries, points, point_count, count)
    queries, points, half_norms = centre_queries_and_points(queries, points)
    with disable_autocast(points):
        blocks = queries.split(max(1, _SCORE_CHUNK_SIZE // point_count), 1)
        out_indices = [
            _launch_search_kernel(_search_feature_neighbours, block @ points.mT, half_norms, point_count, count)
            for block in blocks
        ]
    return torch.cat(out_indices, 1)


def ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    if points.shape[1] > MAX_KERNEL_POINTS:
        return reference.ball_query(points, centres, radius, count)
    options = {"limit": radius**2, "SLOTS": triton.next_power_of_2(count)}
    return _launch_search_kernel(_fill_ball_indices, centres, points, points.shape[1], count, **options)


def _launch_search_kernel(
    kernel: object, queries: Tensor, cloud: Tensor, point_count: int, count: int, **options: float
) -> Tensor:
    """Run a kernel that lists `count` of a cloud's `point_count` points for each query."""
    batch, query_count, _ = queries.shape
    out_indices, block = (
        queries.new_empty((batch, query_count, count), dtype=torch.int64),
        triton.next_power_of_2(point_count),
    )
    rows = min(compute_rows_per_program(block), triton.next_power_of_2(query_count))
    arguments = queries.float().contiguous(), cloud.float().contiguous(), out_indices, query_count, point_count, count
    options |= {
        "QUERIES": rows,
        "POINTS": block,
        "num_warps": compute_warp_count(rows * block),
        "enable_fp_fusion": False,
    }
    launch_kernel(kernel, (triton.cdiv(query_count, rows), batch), *arguments, **options)
    return out_indices


@triton.jit
def _load_points(points: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tuple:
    pointer = points + 3 * index
    return tl.load(pointer, mask, 0.0), tl.load(pointer + 1, mask, 0.0), tl.load(pointer + 2, mask, 0.0)


@triton.jit
def _fill_farthest_point_indices(
    points: tl.tensor, out_indices: tl.tensor, point_count: tl.tensor, count: tl.tensor, POINTS: tl.constexpr
) -> None:
    batch_index, index = tl.program_id(0).to(tl.int64), tl.arange(0, POINTS)
    points, out_indices = points + batch_index * point_count * 3, out_indices + batch_index * count
    xs, ys, zs = _load_points(points, index, index < point_count)
    min_distances = tl.where(index < point_count, float("inf"), -1.0)
    selected_index = tl.zeros((), tl.int32)
    for step in range(count):
        tl.store(out_indices + step, selected_index)
        dx, dy = xs - tl.load(points + 3 * selected_index), ys - tl.load(points + 3 * selected_index + 1)
        dz = zs - tl.load(points + 3 * selected_index + 2)
        distance = dx * dx + dy * dy + dz * dz
        min_distances = tl.where(distance < min_distances, distance, min_distances)
        selected_index = tl.argmax(min_distances, 0, tie_break_left=True).to(tl.int32)


@triton.jit
def _compute_query_indices(query_count: tl.tensor, QUERIES: tl.constexpr) -> tuple:
    """Return this program's batch index, its queries' flat row indices, and their in-bounds mask."""
    batch_index, query = tl.program_id(1).to(tl.int64), tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    return batch_index, batch_index * query_count + query, query < query_count


@triton.jit
def _compute_squared_distances(
    queries: tl.tensor,
    points: tl.tensor,
    batch_index: tl.tensor,
    rows: tl.tensor,
    valid_mask: tl.tensor,
    point_count: tl.tensor,
    POINTS: tl.constexpr,
) -> tl.tensor:
    """Return (queries, points) squared distances."""
    index = tl.arange(0, POINTS)
    x, y, z = _load_points(queries, rows, valid_mask)
    xs, ys, zs = _load_points(points, batch_index * point_count + index, index < point_count)
    dx, dy, dz = x[:, None] - xs[None, :], y[:, None] - ys[None, :], z[:, None] - zs[None, :]
    return dx * dx + dy * dy + dz * dz


@triton.jit
def _store_smallest_indices(
    scores: tl.tensor,
    out_indices: tl.tensor,
    rows: tl.tensor,
    valid_mask: tl.tensor,
    point_count: tl.tensor,
    count: tl.tensor,
    POINTS: tl.constexpr,
) -> None:
    index = tl.arange(0, POINTS)[None, :]
    # Infinity marks selected and out-of-bounds points, so a NaN score becomes a large finite value.
    scores = tl.where(index < point_count, tl.where(scores < 3e38, scores, 3e38), float("inf"))
    for rank in range(count):
        selected_index = tl.argmin(scores, 1, tie_break_left=True)
        tl.store(out_indices + rows * count + rank, selected_index, valid_mask)
        scores = tl.where(index == selected_index[:, None], float("inf"), scores)


@triton.jit
def _search_spatial_neighbours(
    queries: tl.tensor,
    points: tl.tensor,
    out_indices: tl.tensor,
    query_count: tl.tensor,
    point_count: tl.tensor,
    count: tl.tensor,
    QUERIES: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    batch_index, rows, valid_mask = _compute_query_indices(query_count, QUERIES)
    _store_smallest_indices(
        _compute_squared_distances(queries, points, batch_index, rows, valid_mask, point_count, POINTS),
        out_indices,
        rows,
        valid_mask,
        point_count,
        count,
        POINTS,
    )


@triton.jit
def _search_feature_neighbours(
    products: tl.tensor,
    half_norms: tl.tensor,
    out_indices: tl.tensor,
    query_count: tl.tensor,
    point_count: tl.tensor,
    count: tl.tensor,
    QUERIES: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    batch_index, rows, valid_mask = _compute_query_indices(query_count, QUERIES)
    index = tl.arange(0, POINTS)[None, :]
    dots = tl.load(products + rows[:, None] * point_count + index, valid_mask[:, None] & (index < point_count), 0.0)
    scores = tl.load(half_norms + batch_index * point_count + index, index < point_count, 0.0) - dots
    _store_smallest_indices(scores, out_indices, rows, valid_mask, point_count, count, POINTS)


@triton.jit
def _fill_ball_indices(
    centres: tl.tensor,
    points: tl.tensor,
    out_indices: tl.tensor,
    query_count: tl.tensor,
    point_count: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    SLOTS: tl.constexpr,
    QUERIES: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    batch_index, rows, valid_mask = _compute_query_indices(query_count, QUERIES)
    index, slots = tl.arange(0, POINTS)[None, :], tl.arange(0, SLOTS)[None, :]
    inside = (
        _compute_squared_distances(centres, points, batch_index, rows, valid_mask, point_count, POINTS) <= limit
    ) & (index < point_count)
    flags, row_pointers = inside.to(tl.int32), out_indices + rows[:, None] * count
    rank = tl.cumsum(flags, 1) - 1
    tl.store(row_pointers + rank, index, inside & (rank < count) & valid_mask[:, None])
    first_index = tl.min(tl.where(inside, index, point_count - 1), 1)
    tl.store(
        row_pointers + slots,
        first_index[:, None],
        (slots >= tl.sum(flags, 1)[:, None]) & (slots < count) & valid_mask[:, None],
    )
