import os
import subprocess
import sys
from pathlib import Path

import pytest

import v2gcli

SOURCES = {
    "constants": "SCALE = 2",
    "leaf": "from v2gcli.geometry.jit import jit_inline\n@jit_inline\ndef get_offset(): return 10",
    "middle": """
from v2gcli.geometry.jit import jit_helper
from package import leaf
from package.constants import SCALE
@jit_helper
def transform(value): return SCALE * value + leaf.get_offset()
""",
    "entry": """
from v2gcli.geometry.jit import jit_in_place, jit_kernel
from package.middle import transform
@jit_kernel
def run_allocating(value): return transform(value)
@jit_in_place
def run_in_place(value): return transform(value)
""",
}
SCRIPT = """
from package.entry import run_allocating, run_in_place
for function in run_allocating, run_in_place:
    print(function(1), "hit" if function.stats.cache_hits else "miss")
"""


@pytest.mark.slow
def test_a_kernel_is_recompiled_only_when_a_helper_or_constant_changes(tmp_path):
    def write_module(name, source):
        (tmp_path / "package" / f"{name}.py").write_text(source)

    def run_kernels():
        environment = os.environ | {"PYTHONPATH": str(Path(v2gcli.__file__).parents[1])}
        output = subprocess.check_output([sys.executable, "-B", "-c", SCRIPT], cwd=tmp_path, env=environment, text=True)
        return output.splitlines()

    (tmp_path / "package").mkdir()
    for name, source in SOURCES.items():
        write_module(name, source)
    assert run_kernels() == ["12 miss"] * 2
    write_module("constants", "SCALE = 2\nUNUSED = 1")
    assert run_kernels() == ["12 hit"] * 2
    write_module("leaf", SOURCES["leaf"].replace("10", "20"))
    assert run_kernels() == ["22 miss"] * 2
    write_module("constants", "SCALE = 3")
    assert run_kernels() == ["23 miss"] * 2
