import subprocess
import sys

import numpy as np
import pytest

from tests.io.box import BOX_FILES
from v2gcli.geometry.kernel_math import find_first_occurrences, hash_splitmix64

SAMPLE_FILES = """
import sys, v2gcli
from v2gcli.geometry.normalisation import sample_and_normalise
for shape in map(v2gcli.read_shape, sys.argv[1:]):
    print(sample_and_normalise(shape.vertices, shape.faces, count=16, up="z", seed=0).points.tobytes().hex())
print("numba.np.arraymath" in sys.modules)
"""


def test_python_can_call_a_helper_that_a_kernel_has_compiled():
    find_first_occurrences(np.eye(3))
    assert hash_splitmix64(np.uint64(0)) == 0xE220A8397B1DCDAF  # SplitMix64's first number from the seed 0


@pytest.mark.slow
def test_cached_kernels_read_and_sample_without_the_rest_of_numba():
    files = [BOX_FILES / name for name in ("obj_concave_ngon.obj", "ply_binary_quads.ply", "xyz_plain.xyz")]
    command = [sys.executable, "-c", SAMPLE_FILES, *files]
    first, cached = (subprocess.check_output(command, text=True).split() for _ in range(2))
    assert cached == [*first[:3], "False"]
