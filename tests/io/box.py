"""One 1 x 2 x 3 box, which the tests write in many forms."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from v2gcli.errors import InputError
from v2gcli.io.readers import parse_shape

BOX_FILES = Path(__file__).parent / "box-files"
VERTICES = np.array([[x, y, z] for x in (0, 1) for y in (0, 2) for z in (0, 3)], float)
QUADS = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
FACES = QUADS[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
POINTS = np.random.default_rng(0).uniform(-9, 9, (20, 3)).round(4)


def format_lines(pattern, rows):
    """Format one line per row. `pattern` receives the row's values by position and its index as `i`."""
    return "".join(pattern.format(*row, i=i) + "\n" for i, row in enumerate(rows.tolist()))


def parse_content(content, suffix):
    return parse_shape(content.encode() if isinstance(content, str) else content, "shape" + suffix)


def compute_area(shape):
    a, b, c = shape.vertices[shape.faces.T]
    return np.linalg.norm(np.cross(b - a, c - a), axis=1).sum() / 2


def compute_volume(shape):
    return np.linalg.det(shape.vertices[shape.faces]).sum() / 6


def assert_box(shape):
    np.testing.assert_allclose([shape.vertices.min(0), shape.vertices.max(0)], [[0, 0, 0], [1, 2, 3]], atol=1e-4)
    assert (compute_area(shape), compute_volume(shape)) == pytest.approx((22, 6), abs=1e-3)


def assert_rejected(content, suffix, cause):
    with pytest.raises(InputError, match=rf"^shape\{suffix}: .*{cause}") as error_info:
        parse_content(content, suffix)
    assert "; " in str(error_info.value), "a message gives the remedy"


def require_module(module):
    """Skip without an extra, which is not loaded: pymeshlab beside torch aborts at exit."""
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"needs {module}")
