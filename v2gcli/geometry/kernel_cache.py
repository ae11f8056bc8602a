"""numba's on-disk cache, keyed by everything that is compiled into a kernel.

numba checks only the file that defines a kernel, although helpers and constants from other files are compiled in too.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache


@cache
def hash_source_file(path: str) -> bytes:
    """Hash a file. Memoised, so that a call at import time keeps the loaded code's digest if the file is replaced."""
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _iterate_references(function: FunctionType) -> Iterator[Any]:
    """Yield the defaults, closure variables, globals and module attributes that `function` may read."""
    yield function.__defaults__
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    names = list(_iterate_names(function.__code__))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        if not isinstance(value, ModuleType):
            yield value
        elif _get_package(value.__name__) == _get_package(function.__module__):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]


def hash_dependencies(kernel: Callable) -> str:
    """Hash the source file of each function of its own package that `kernel` reaches, and each constant's value."""
    digest = hashlib.sha256(hash_source_file(str(Path(__file__).with_name("jit.py"))))  # the compiler options
    pending: list[Any] = [kernel]
    visited = set()
    while pending:
        value = pending.pop()
        if isinstance(value, tuple):
            pending.extend(value)
        elif isinstance(value, np.ndarray):
            digest.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
        elif isinstance(value, int | float | complex | str | bytes | np.generic | np.dtype | None):
            digest.update(f"{value!r},".encode())
        elif (
            isinstance(function := inspect.unwrap(value), FunctionType)
            and _get_package(function.__module__) == _get_package(kernel.__module__)
            and function not in visited
        ):
            visited.add(function)
            digest.update(hash_source_file(function.__code__.co_filename))
            pending.extend(_iterate_references(function))
    return digest.hexdigest()


class KernelCache(FunctionCache):
    @cached_property
    def _dependency_digest(self) -> str:
        """Computed at the first call, since a kernel may refer to names that are defined after it."""
        return hash_dependencies(self._py_func)

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        return (*super()._index_key(signature, codegen), self._dependency_digest)


class QuickKernelCache(KernelCache):
    """Loads a kernel without importing numba's library of implementations, which takes a third of a short command.

    Only kernels that allocate need that library, and compiling imports it anyway.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh = lambda: None  # numba holds its compiler lock meanwhile
        try:
            return super().load_overload(signature, context)
        finally:
            del context.refresh
