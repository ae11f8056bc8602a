import contextlib

import pytest
import torch

from v2gcli.ops.backend import use_reference_backend, use_triton

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
_BACKENDS = {"kernels": contextlib.nullcontext, "reference_backend": use_reference_backend}
_CUDA_BACKENDS = {"cuda": contextlib.nullcontext, "cuda-triton": use_triton}


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=[*_BACKENDS, *(pytest.param(name, marks=needs_cuda) for name in _CUDA_BACKENDS)])
def device(request):
    """Runs a test on the CPU kernels, on the reference operators, and on CUDA without and with every Triton kernel."""
    with (_BACKENDS | _CUDA_BACKENDS)[request.param]():
        yield "cpu" if request.param in _BACKENDS else "cuda"


@pytest.fixture
def three_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(original_count)
