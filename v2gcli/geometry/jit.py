"""Decorators that compile numba kernels and the helper functions that kernels call."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, update_wrapper
from typing import Any

from numba import njit, typeof
from numba.extending import typeof_impl

from v2gcli.geometry.kernel_cache import KernelCache, QuickKernelCache, hash_source_file

# Callers process one shape per thread, so kernels release the GIL. No kernel is passed as a value, so none needs a
# C wrapper.
_COMMON_OPTIONS: dict[str, Any] = {"nogil": True, "no_cfunc_wrapper": True}
_NO_ALLOCATION_OPTIONS: dict[str, Any] = _COMMON_OPTIONS | {"error_model": "numpy", "_nrt": False}


def _record_source(function: Callable) -> None:
    with suppress(OSError):  # a function that is defined interactively has no file, and is not cached
        hash_source_file(function.__code__.co_filename)


def _compile_with_cache(function: Callable, cache_class: type[KernelCache], options: dict[str, Any]) -> Any:
    _record_source(function)
    dispatcher: Any = njit(**options)(function)
    with suppress(RuntimeError):  # the install and the home directory are both read-only
        dispatcher._cache = cache_class(function)
    return dispatcher


def make_jit_decorator(**options: Any) -> Callable[[Callable], Any]:
    """Return `numba.njit(**options)` with an on-disk cache, which is skipped if no directory is writable."""
    return lambda function: _compile_with_cache(function, KernelCache, _COMMON_OPTIONS | options)


class _JitHelper:
    """A function that kernels call, compiled without the Python wrapper that would double its compile time.

    A call from Python compiles a second version on demand.
    """

    def __init__(self, function: Callable, **options: Any) -> None:
        update_wrapper(self, function)
        _record_source(function)
        self._function = function
        options |= _NO_ALLOCATION_OPTIONS | {"no_cpython_wrapper": True}
        self.kernel_dispatcher = njit(**options)(function)

    @cached_property
    def _python_dispatcher(self) -> Callable:
        return jit_in_place(self._function)

    def __call__(self, *arguments: Any) -> Any:
        return self._python_dispatcher(*arguments)


@typeof_impl.register(_JitHelper)
def _get_helper_type(value: _JitHelper, context: Any) -> Any:
    return typeof(value.kernel_dispatcher)


jit_kernel = make_jit_decorator(error_model="numpy")


def jit_in_place(function: Callable) -> Any:
    """Compile a kernel that cannot allocate, and so writes to its caller's arrays.

    It compiles in about half the time of a `jit_kernel` and loads faster, so `predict` uses only this kind.
    """
    return _compile_with_cache(function, QuickKernelCache, _NO_ALLOCATION_OPTIONS)


def jit_helper(function: Callable) -> Any:
    """Compile a function that kernels call. It cannot allocate, and so needs no atomic reference counting."""
    return _JitHelper(function)


def jit_inline(function: Callable) -> Any:
    """Compile a `jit_helper` that is always inlined, for inner loops."""
    return _JitHelper(function, forceinline=True)
