"""Selection of each operator's back end, and the precision helpers that the back ends share."""

import functools
import importlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

# Triton kernels that `make gpu-check` has shown to be correct and faster. The others run only under `use_triton`.
GPU_VALIDATED_OPERATORS: frozenset[str] = frozenset()

_reference_backend_forced: ContextVar[bool] = ContextVar("reference_backend_forced", default=False)
_forced_triton_operators: ContextVar[Collection[str]] = ContextVar("forced_triton_operators", default=())
_operator_overrides: ContextVar[Mapping[str, Callable] | None] = ContextVar("operator_overrides", default=None)


def dispatch_operator(operator: str, tensor: Tensor, *arguments: Any) -> Any:
    """Call `operator` in the back end for the device and dtype of `tensor`, which is its first argument."""
    if (overrides := _operator_overrides.get()) and operator in overrides:
        return overrides[operator](tensor, *arguments)
    return _load_implementation(_select_backend(operator, tensor), operator)(tensor, *arguments)


def _select_backend(operator: str, tensor: Tensor) -> str:
    if _reference_backend_forced.get() or tensor.dtype == torch.float64:  # The kernels compute in float32.
        return "reference"
    if operator in _forced_triton_operators.get() or (
        operator in GPU_VALIDATED_OPERATORS and tensor.is_cuda and _has_triton()
    ):
        return "triton"
    return "cpu" if tensor.device.type == "cpu" else "reference"


@functools.cache
def _load_implementation(backend: str, operator: str) -> Callable:
    """Import `backend` on first use, and return its function named `operator`."""
    return getattr(importlib.import_module(f"v2gcli.ops.{backend}"), operator)


@functools.cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def use_reference_backend() -> AbstractContextManager:
    """Use the reference implementations on every device. They can be traced for export."""
    return _override_context_variable(_reference_backend_forced, True)


def override_operators(implementations: Mapping[str, Callable]) -> AbstractContextManager:
    """Call these functions, by operator name, instead of any back end's."""
    return _override_context_variable(_operator_overrides, implementations)


def use_triton(operators: Collection[str] | None = None) -> AbstractContextManager:
    """Force the Triton kernels of `operators` (default: all), validated or not. CPU tensors need TRITON_INTERPRET=1."""
    return _override_context_variable(
        _forced_triton_operators,
        importlib.import_module("v2gcli.ops.triton").__all__ if operators is None else operators,
    )


@contextmanager
def _override_context_variable(variable: ContextVar, value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def promote_to_float32(tensor: Tensor) -> Tensor:
    """Cast `tensor` to float32, unless it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def get_autocast_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype to which a matmul would cast `tensor` under the current autocast state."""
    if tensor.dtype == torch.float64 or not _is_autocast_enabled(tensor):
        return tensor.dtype
    return torch.get_autocast_dtype(tensor.device.type)


def cast_to_autocast_dtype(tensor: Tensor) -> Tensor:
    return tensor.to(get_autocast_dtype(tensor))


def disable_autocast(tensor: Tensor) -> AbstractContextManager:
    """Return a context that disables autocast on the device of `tensor`."""
    return torch.autocast(tensor.device.type, enabled=False) if _is_autocast_enabled(tensor) else nullcontext()


def _is_autocast_enabled(tensor: Tensor) -> bool:
    return torch.amp.is_autocast_available(tensor.device.type) and torch.is_autocast_enabled(tensor.device.type)
