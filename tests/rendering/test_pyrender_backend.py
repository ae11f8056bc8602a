import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.geometry.helpers import compute_iou, load_demo_sample, make_normalised_demo_shape
from v2gcli.rendering.pyrender_backend import render_mesh_pyrender
from v2gcli.rendering.renderer import render_mesh

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("pyrender"), reason="pyrender is not installed")


@pytest.mark.slow
def test_pyrender_shares_the_frame_and_draws_both_sides(opengl):
    jug = make_normalised_demo_shape("jug")
    options = {"views": 16, "size": 96, "face_parts": load_demo_sample("jug").parts[jug.face_indices]}
    expected = render_mesh(jug.vertices, jug.faces, **options)
    with ThreadPoolExecutor(1) as other_thread:
        actual = other_thread.submit(render_mesh_pyrender, jug.vertices, jug.faces[:, ::-1], **options).result()
    assert actual.colour.shape == expected.colour.shape
    assert compute_iou(actual.colour > 0, expected.colour > 0) > 0.98
    assert np.corrcoef(actual.colour[expected.colour > 0], expected.colour[expected.colour > 0])[0, 1] > 0.85
    assert set(np.unique(actual.parts)) == set(np.unique(expected.parts))
    assert (actual.parts == expected.parts)[actual.parts > 0].mean() > 0.97


@pytest.mark.slow
def test_no_opengl_gets_a_message():
    script = (
        "from v2gcli.rendering.pyrender_backend import *;"
        "render_mesh_pyrender(np.eye(3), np.array([[0, 1, 2]]), views=4, size=8)"
    )
    environment = {**os.environ, "PYOPENGL_PLATFORM": "egl", "EGL_DEVICE_ID": "99"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "InputError" in result.stderr.splitlines()[-1]
    assert "--renderer" in result.stderr.splitlines()[-1]
