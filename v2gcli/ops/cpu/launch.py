"""Running kernels on torch's thread pool, and converting tensors to the arrays that kernels take.

Numba's parallel loops would load a second OpenMP runtime, whose idle threads spin while torch's work, and vice versa.
numpy has no bfloat16, so bfloat16 features are held as int16.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import overload
from torch import Tensor

from v2gcli.geometry.jit import make_jit_decorator
from v2gcli.ops.contention import OpenMpCallback, load_openmp_runtime


def run_parallel_chunks[Result](count: int, chunk_function: Callable[[int, int], Result]) -> list[Result]:
    """Call chunk_function(start, stop) on one chunk of range(count) per thread, and return the results in order.

    The chunks depend only on the thread count, so sums of the results are reproducible. Inside `chunk_function`, torch
    operators are serial and the caller's no_grad and autocast modes may not apply, so it should use arrays.
    """
    chunk_count = min(torch.get_num_threads(), count)
    runtime = load_openmp_runtime()
    if chunk_count <= 1 or runtime is None:
        return [chunk_function(0, count)]
    pending_chunks = iter(range(chunk_count))
    results: dict[int, Result] = {}
    failures: list[Exception] = []

    def run_pending_chunks(_: object = None) -> None:
        try:
            for chunk in pending_chunks:
                results[chunk] = chunk_function(count * chunk // chunk_count, count * (chunk + 1) // chunk_count)
        except Exception as failure:  # An exception cannot propagate through OpenMP's C frames.
            failures.append(failure)

    task = OpenMpCallback(run_pending_chunks)
    try:
        runtime.GOMP_parallel_start(task, None, chunk_count)
        run_pending_chunks()
    finally:
        runtime.GOMP_parallel_end()
    if failures:
        raise failures[0]
    return [results[chunk] for chunk in range(chunk_count)]


def sum_parallel_chunks(count: int, chunk_function: Callable[[int, int], np.ndarray]) -> np.ndarray:
    """Return the sum of the results of `run_parallel_chunks`."""
    return functools.reduce(np.add, run_parallel_chunks(count, chunk_function))


# For helpers that take or return SIMD vectors, or run in a hot loop: numba inlines them.
inline_kernel = make_jit_decorator(inline="always", error_model="numpy")


def convert_to_array(tensor: Tensor) -> np.ndarray:
    """Return a contiguous array, in float32 if `tensor` is floating-point. Shares memory where possible."""
    tensor = tensor.detach()
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy()


def convert_to_feature_array(tensor: Tensor) -> np.ndarray:
    """Like `convert_to_array`, but keep bfloat16, which kernels read with `cast_to_float32` or `load_vector`."""
    if tensor.dtype != torch.bfloat16:
        return convert_to_array(tensor)
    return tensor.detach().contiguous().view(torch.int16).numpy()


def convert_to_tensor(array: np.ndarray) -> Tensor:
    """The inverse of `convert_to_feature_array`."""
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.int16 else tensor


def allocate_array(*shape: int, dtype: torch.dtype = torch.float32) -> np.ndarray:
    """Allocate an uninitialised array with torch's allocator, which, unlike numpy's, aligns to cache lines."""
    return torch.empty(shape, dtype=torch.int16 if dtype == torch.bfloat16 else dtype).numpy()


def allocate_feature_array(like: np.ndarray, *shape: int) -> np.ndarray:
    """Like `allocate_array`, with the dtype of `like` and, by default, its shape."""
    return allocate_array(*(shape or like.shape), dtype=torch.bfloat16 if like.dtype == np.int16 else torch.float32)


def cast_to_float32(element: Any) -> Any:
    """In a kernel: an element of `convert_to_feature_array` as a float32."""
    raise NotImplementedError


def cast_to_storage_dtype(value: Any, array: np.ndarray) -> Any:
    """In a kernel: a float32 as an element of `array`, rounded to the nearest."""
    raise NotImplementedError


@overload(cast_to_float32)
def _overload_cast_to_float32(element):  # type: ignore[no-untyped-def]  # numba compares the signatures, annotations included
    if element == types.int16:
        return lambda element: np.int32(np.int32(element) << 16).view(np.float32)
    return lambda element: element


@overload(cast_to_storage_dtype)
def _overload_cast_to_storage_dtype(value, array):  # type: ignore[no-untyped-def]
    if array.dtype == types.int16:
        return lambda value, array: np.int16(np.int32(np.float32(value).view(np.int32) + 0x8000) >> 16)
    return lambda value, array: value
