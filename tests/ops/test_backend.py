import importlib
import inspect
from types import SimpleNamespace

import pytest
import torch

from v2gcli.ops import backend, cpu, reference

ON_CPU, ON_CUDA = torch.zeros(1), SimpleNamespace(dtype=torch.float32, is_cuda=True, device=torch.device("cuda"))


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_backend_signatures_match_the_reference(name):
    if name == "triton":
        pytest.importorskip("triton")
    package = importlib.import_module(f"v2gcli.ops.{name}")
    for operator in package.__all__:
        expected = list(inspect.signature(getattr(reference, operator)).parameters)
        assert list(inspect.signature(getattr(package, operator)).parameters)[: len(expected)] == expected


def test_cpu_backend_has_every_operator():
    assert cpu.__all__ == reference.__all__


def test_backend_selection_depends_on_device_and_dtype():
    selected = [
        backend._select_backend("linear", tensor) for tensor in (ON_CPU, ON_CPU.double(), ON_CPU.to("meta"), ON_CUDA)
    ]
    assert selected == ["cpu", "reference", "reference", "reference"]
    with backend.use_reference_backend():
        assert backend._select_backend("linear", ON_CPU) == "reference"
    assert backend._select_backend("linear", ON_CPU) == "cpu"


def test_triton_kernel_runs_only_if_forced_or_validated(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(backend, "GPU_VALIDATED_OPERATORS", {"ball_query"})
    assert [backend._select_backend("ball_query", tensor) for tensor in (ON_CUDA, ON_CPU)] == ["triton", "cpu"]
    assert backend._select_backend("sample_farthest_points", ON_CUDA) == "reference"
    with backend.use_triton():
        assert [backend._select_backend(name, ON_CUDA) for name in ("sample_farthest_points", "linear")] == [
            "triton",
            "reference",
        ]
        with backend.use_reference_backend():
            assert backend._select_backend("ball_query", ON_CUDA) == "reference"
