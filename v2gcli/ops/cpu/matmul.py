"""Matrix multiplication on the CPU.

Plain layers use torch's BLAS. The fused operators multiply cache-sized blocks of rows by one small matrix, where BLAS
spends much of its time packing and a ReLU leaves half of the input zero. They use dense kernels on AVX-512 and sparse
kernels on AVX2, and otherwise torch's BLAS; numpy's would start a second thread pool.
"""

import numpy as np
import torch
from torch import Tensor

from v2gcli.ops.backend import disable_autocast
from v2gcli.ops.cpu.launch import allocate_array
from v2gcli.ops.cpu.matmul_kernels import (
    SPARSE_TILE_SIZE,
    TILE_COLUMNS,
    TILE_ROWS,
    add_dense_transposed_matmul,
    add_sparse_transposed_matmul,
    compute_dense_matmul,
    compute_sparse_matmul,
)

CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_MAX_SPARSE_DENSITY = 0.68
_MIN_BFLOAT16_CHANNELS = 16  # Narrower inputs are coordinates, which bfloat16 cannot resolve, and are cheap.


def linear(features: Tensor, weight: Tensor) -> Tensor:
    return compute_batched_matmul(features, weight.T)


def compute_batched_matmul(features: Tensor, matrices: Tensor) -> Tensor:
    if features.dtype != torch.float32 or features.shape[-1] >= _MIN_BFLOAT16_CHANNELS:
        return features @ matrices
    with disable_autocast(features):
        return features @ matrices.float()


def is_sparse_matmul_preferred(features: np.ndarray) -> bool:
    """Return whether the sparse kernels suit (rows, channels) `features`, judging by a sample of rows."""
    if CPU_CAPABILITY != "AVX2" or features.shape[1] % SPARSE_TILE_SIZE:
        return False
    sample = features[:: len(features) // 64 + 1]
    return bool(np.count_nonzero(sample) < _MAX_SPARSE_DENSITY * sample.size)


class PackedMatmul:
    """A (depth, width) matrix, packed once for multiplication with many blocks of rows.

    Args:
        sparse: the result of `is_sparse_matmul_preferred` for the rows.
    """

    def __init__(self, matrix: np.ndarray, sparse: bool) -> None:
        depth, width = matrix.shape
        self.matrix, self.kernel = torch.from_numpy(matrix), None
        if CPU_CAPABILITY == "AVX512" and width % TILE_COLUMNS == 0:
            self.kernel, tile_width = compute_dense_matmul, TILE_COLUMNS
        elif sparse and width % SPARSE_TILE_SIZE == 0:
            self.kernel, tile_width = compute_sparse_matmul, SPARSE_TILE_SIZE
        else:
            return
        self.tiles = allocate_array(width // tile_width, depth, tile_width)
        self.tiles[:] = matrix.reshape(depth, -1, tile_width).swapaxes(0, 1)

    def __call__(self, features: np.ndarray, out: np.ndarray) -> None:
        """out = features @ matrix, for contiguous float32 arrays."""
        if (features.shape[1], out.shape[1]) != self.matrix.shape:  # The kernels would read past the end.
            raise ValueError(
                f"Rows of width {features.shape[1]} do not fit a matrix of shape {tuple(self.matrix.shape)}"
            )
        if self.kernel is not None and len(features) >= TILE_ROWS:
            self.kernel(features, self.tiles, out)
        else:
            torch.mm(torch.from_numpy(features), self.matrix, out=torch.from_numpy(out))


def add_transposed_matmul(
    left: np.ndarray, right: np.ndarray, out: np.ndarray, sparse: bool, *, upper: bool = False
) -> None:
    """out += left.T @ right. `sparse` skips the zeros of `left`; with `upper`, only the upper triangle is valid."""
    if CPU_CAPABILITY == "AVX512" and left.shape[1] % TILE_ROWS == right.shape[1] % TILE_COLUMNS == 0:
        add_dense_transposed_matmul(left, right, out, upper)
    elif sparse and right.shape[1] % SPARSE_TILE_SIZE == 0:
        add_sparse_transposed_matmul(left, right, out, upper)
    else:
        torch.from_numpy(out).addmm_(torch.from_numpy(left).T, torch.from_numpy(right))
