"""Checks of the Triton kernels that need no GPU. With a GPU, the `device` fixture runs them in every operator test."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.ops.reference_check import make_randomised_layer
from v2gcli.ops.backend import use_triton
from v2gcli.ops.neighbours import ball_query, find_nearest_neighbours, sample_farthest_points
from v2gcli.ops.pooling import embed_and_max_pool, pool_differences

triton = pytest.importorskip("triton")


@pytest.mark.slow
def test_interpreted_kernels_match_the_reference():
    """Uses a subprocess, since Triton chooses between interpreting and compiling when it is imported."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).parent / "triton_cases.py",
    ]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def launch_every_kernel():
    points, layer = torch.rand(2, 1024, 3), make_randomised_layer(128, 256)
    features = torch.rand(2, 1024, 128, dtype=torch.bfloat16, requires_grad=True)
    sample_farthest_points(points, 256)
    ball_query(points, points, 0.2, 32)
    find_nearest_neighbours(points, points, 12)
    find_nearest_neighbours(features, features, 20)
    pool_differences(features, torch.zeros(2, 64, 12, dtype=torch.int64)).sum().backward()
    embed_and_max_pool(features, layer, torch.ones(2, 12, 1024, dtype=torch.bool)).sum().backward()
    embed_and_max_pool(features.float(), layer)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.slow
def test_kernels_compile_with_their_launch_arguments(monkeypatch, tmp_path, capability):
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    compiled = []

    def compile_kernel(kernel, *arguments, grid, warmup, **keywords):
        options = {name: keywords.pop(name) for name in ("num_warps", "enable_fp_fusion") if name in keywords}
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        constants = {parameter.name: values[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
        constants |= {name: 1 for name, value in values.items() if type(value) is int and value == 1}  # As Triton does.
        types = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, types, constants)
        compiled.append(triton.compile(source, GPUTarget("cuda", capability, 32), options))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    with use_triton():
        launch_every_kernel()
    assert len({kernel.name for kernel in compiled}) == 8
    for kernel in compiled:
        assert f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= 48 * 1024  # The shared memory available on every GPU.
