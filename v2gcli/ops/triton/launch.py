"""Launching Triton kernels, and choosing their block sizes."""

from typing import Any

import torch

# A program holds a whole cloud's values in registers. Larger clouds go to the reference operators.
MAX_KERNEL_POINTS = 8192
_VALUES_PER_PROGRAM = 4096


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch `kernel` on the device of its first argument, which need not be the current device."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **options)


def compute_rows_per_program(row_length: int) -> int:
    return max(1, _VALUES_PER_PROGRAM // row_length)


def compute_warp_count(value_count: int) -> int:
    """Return the number of warps that gives each thread about sixteen of a program's `value_count` values."""
    return min(16, max(1, value_count // 512))
