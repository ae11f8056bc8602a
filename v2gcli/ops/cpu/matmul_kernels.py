"""Matmul kernels: dense ones for AVX-512, and ones that skip a ReLU's zeros for AVX2.

The dense kernels keep a 4 x 64 tile of sums in half of the thirty-two 512-bit registers. The right operand is packed as
(tiles, depth, tile width), so that the current tile stays in the L1 cache.
"""

from typing import Any

import numpy as np

from v2gcli.geometry.jit import jit_kernel
from v2gcli.ops.cpu.launch import inline_kernel
from v2gcli.ops.cpu.simd import (
    SIMD_WIDTH,
    compute_nonzero_bitmask,
    count_trailing_zeros,
    load_element,
    load_vector,
    make_zero_vector,
    multiply_add,
    store_vector,
)

TILE_ROWS, TILE_COLUMNS = 4, 4 * SIMD_WIDTH
_DENSE_BLOCK_ROWS = 64


@jit_kernel
def compute_dense_matmul(features: np.ndarray, tiles: np.ndarray, out: np.ndarray) -> None:
    """out = features @ the matrix packed as (tiles, depth, TILE_COLUMNS). Requires at least TILE_ROWS rows."""
    depth, width = features.shape[1], out.shape[1]
    for first in range(0, len(features), _DENSE_BLOCK_ROWS):
        for tile in range(len(tiles)):
            for start in range(first, min(first + _DENSE_BLOCK_ROWS, len(features)), TILE_ROWS):
                row = min(start, len(features) - TILE_ROWS)  # The last pass overlaps the one before.
                a, b, c, d = _compute_dense_tile(
                    features, row * depth, depth, 1, tiles, tile * depth * TILE_COLUMNS, depth
                )
                target = row * width + tile * TILE_COLUMNS
                _store_tile_row(out, target, a)
                _store_tile_row(out, target + width, b)
                _store_tile_row(out, target + 2 * width, c)
                _store_tile_row(out, target + 3 * width, d)


@jit_kernel
def add_dense_transposed_matmul(left: np.ndarray, right: np.ndarray, out: np.ndarray, upper: bool) -> None:
    """out += left.T @ right; if `upper`, only the tiles on and above the diagonal. A tile's sides divide out's."""
    depth, width, one = left.shape[1], right.shape[1], np.float32(1)
    right_tile = np.empty((_DENSE_BLOCK_ROWS, TILE_COLUMNS), np.float32)
    for start in range(0, len(left), _DENSE_BLOCK_ROWS):
        count = min(_DENSE_BLOCK_ROWS, len(left) - start)
        for column in range(0, width, TILE_COLUMNS):
            for row in range(count):
                _store_tile_row(right_tile, row * TILE_COLUMNS, _load_tile_row(right, (start + row) * width + column))
            for channel in range(0, min(depth, column + TILE_COLUMNS) if upper else depth, TILE_ROWS):
                target = channel * width + column
                for sums in _compute_dense_tile(left, start * depth + channel, 1, depth, right_tile, 0, count):
                    _store_tile_row(out, target, _accumulate_tile_row(one, sums, _load_tile_row(out, target)))
                    target += width


@inline_kernel
def _compute_dense_tile(
    scalars: np.ndarray, source: int, row_stride: int, step_stride: int, packed: np.ndarray, first: int, steps: int
) -> Any:
    """For each of four rows, the sum over the steps of its scalar times the packed matrix's next row."""
    a = b = c = d = (make_zero_vector(), make_zero_vector(), make_zero_vector(), make_zero_vector())
    for step in range(steps):
        weights, scalar_offset = _load_tile_row(packed, first + step * TILE_COLUMNS), source + step * step_stride
        a = _accumulate_tile_row(load_element(scalars, scalar_offset), weights, a)
        b = _accumulate_tile_row(load_element(scalars, scalar_offset + row_stride), weights, b)
        c = _accumulate_tile_row(load_element(scalars, scalar_offset + 2 * row_stride), weights, c)
        d = _accumulate_tile_row(load_element(scalars, scalar_offset + 3 * row_stride), weights, d)
    return a, b, c, d


@jit_kernel
def _load_tile_row(array: np.ndarray, offset: int) -> Any:
    return (
        load_vector(array, offset),
        load_vector(array, offset + SIMD_WIDTH),
        load_vector(array, offset + 2 * SIMD_WIDTH),
        load_vector(array, offset + 3 * SIMD_WIDTH),
    )


@jit_kernel
def _store_tile_row(array: np.ndarray, offset: int, row: Any) -> None:
    for vector_index in range(4):
        store_vector(array, offset + vector_index * SIMD_WIDTH, row[vector_index])


@jit_kernel
def _accumulate_tile_row(scalar: float, row: Any, sums: Any) -> Any:
    return (
        multiply_add(scalar, row[0], sums[0]),
        multiply_add(scalar, row[1], sums[1]),
        multiply_add(scalar, row[2], sums[2]),
        multiply_add(scalar, row[3], sums[3]),
    )


# The sparse kernels use 64 x 64 tiles: one bit of a mask word per row, and half of the registers per row of sums.
SPARSE_TILE_SIZE = 64
_SPARSE_BLOCK_ROWS = 128


@jit_kernel
def compute_sparse_matmul(features: np.ndarray, tiles: np.ndarray, out: np.ndarray) -> None:
    """out = features @ the packed matrix, skipping zeros in `features`. SPARSE_TILE_SIZE must divide the depth."""
    depth, width = features.shape[1], out.shape[1]
    words = depth // SPARSE_TILE_SIZE
    nonzero = np.empty(_SPARSE_BLOCK_ROWS * words, np.uint64)
    for start in range(0, len(features), _SPARSE_BLOCK_ROWS):
        count = min(_SPARSE_BLOCK_ROWS, len(features) - start)
        for word in range(count * words):
            bits = np.uint64(0)
            for lane in range(0, SPARSE_TILE_SIZE, SIMD_WIDTH):
                bits |= compute_nonzero_bitmask(
                    load_vector(features, start * depth + word * SPARSE_TILE_SIZE + lane)
                ) << np.uint64(lane)
            nonzero[word] = bits
        for tile in range(len(tiles)):
            for word in range(words):
                tile_offset = (tile * words + word) * SPARSE_TILE_SIZE * SPARSE_TILE_SIZE
                for row in range(count):
                    source, target = (
                        (start + row) * depth + word * SPARSE_TILE_SIZE,
                        (start + row) * width + tile * SPARSE_TILE_SIZE,
                    )
                    bits = load_element(nonzero, row * words + word)
                    _accumulate_nonzero_rows(bits, features, source, 1, tiles, tile_offset, out, target, word > 0)


@jit_kernel
def add_sparse_transposed_matmul(left: np.ndarray, right: np.ndarray, out: np.ndarray, upper: bool) -> None:
    """out += left.T @ right, skipping left's zeros; if `upper`, only the tiles on and above the diagonal."""
    depth, width = left.shape[1], right.shape[1]
    # The copy's rows are padded, or a column's values would all compete for the same few cache lines.
    block, right_tile = (
        np.empty((SPARSE_TILE_SIZE, depth + SIMD_WIDTH), np.float32),
        np.empty((SPARSE_TILE_SIZE, SPARSE_TILE_SIZE), np.float32),
    )
    nonzero = np.empty(depth, np.uint64)
    for start in range(0, len(left), SPARSE_TILE_SIZE):
        count = min(SPARSE_TILE_SIZE, len(left) - start)
        nonzero[:] = 0
        for row in range(count):
            bit = np.uint64(1) << np.uint64(row)
            for channel in range(depth):
                block[row, channel] = left[start + row, channel]
                nonzero[channel] |= bit if left[start + row, channel] != 0 else np.uint64(0)
        for column in range(0, width, SPARSE_TILE_SIZE):
            for row in range(count):
                for lane in range(0, SPARSE_TILE_SIZE, SIMD_WIDTH):
                    store_vector(
                        right_tile,
                        row * SPARSE_TILE_SIZE + lane,
                        load_vector(right, (start + row) * width + column + lane),
                    )
            for channel in range(min(depth, column + SPARSE_TILE_SIZE) if upper else depth):
                bits = load_element(nonzero, channel)
                _accumulate_nonzero_rows(
                    bits, block, channel, depth + SIMD_WIDTH, right_tile, 0, out, channel * width + column, True
                )


@inline_kernel
def _accumulate_nonzero_rows(
    bits: np.uint64,
    scalars: np.ndarray,
    source: int,
    stride: int,
    tiles: np.ndarray,
    tile_offset: int,
    out: np.ndarray,
    target: int,
    add: bool,
) -> None:
    """Write or add at `target` the sum over the set bits i of scalars[source + i * stride] * the tile's row i."""
    a = b = c = d = make_zero_vector()
    if add:
        a, b = load_vector(out, target), load_vector(out, target + SIMD_WIDTH)
        c, d = load_vector(out, target + 2 * SIMD_WIDTH), load_vector(out, target + 3 * SIMD_WIDTH)
    while bits:
        index = count_trailing_zeros(bits)
        bits &= bits - np.uint64(1)
        scalar, row = load_element(scalars, source + index * stride), tile_offset + index * SPARSE_TILE_SIZE
        a = multiply_add(scalar, load_vector(tiles, row), a)
        b = multiply_add(scalar, load_vector(tiles, row + SIMD_WIDTH), b)
        c = multiply_add(scalar, load_vector(tiles, row + 2 * SIMD_WIDTH), c)
        d = multiply_add(scalar, load_vector(tiles, row + 3 * SIMD_WIDTH), d)
    store_vector(out, target, a)
    store_vector(out, target + SIMD_WIDTH, b)
    store_vector(out, target + 2 * SIMD_WIDTH, c)
    store_vector(out, target + 3 * SIMD_WIDTH, d)
