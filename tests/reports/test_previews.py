import base64

import numpy as np
import pytest
from trimesh import creation, sample

from v2gcli.geometry.frames import sample_rotation_matrix
from v2gcli.reports.previews import compute_dimensions, encode_geometry
from v2gcli.structures.shape import Mesh


def decode_triples(text):
    return np.frombuffer(base64.b64decode(text), "<u2").reshape(-1, 3)


def test_dimensions_follow_the_axes_unless_the_shape_is_oblique():
    box = creation.box((0.2, 0.6, 1.6))
    points = sample.sample_surface(box, 20_000, seed=0)[0]
    assert compute_dimensions(points, Mesh(box.vertices, box.faces), 5) == [1, 3, 8]
    rotation = sample_rotation_matrix(np.random.default_rng(0))
    oblique = compute_dimensions(points @ rotation, Mesh(box.vertices @ rotation, box.faces), 5)
    assert oblique == pytest.approx([8, 3, 1], abs=0.1)


@pytest.mark.parametrize(
    ("max_elements", "min_faces", "max_faces"), [(40_000, 20_480, 20_480), (12_000, 3000, 8000), (500, 0, 0)]
)
def test_geometry_is_simplified_to_its_limit_and_stays_on_the_surface(max_elements, min_faces, max_faces):
    sphere = creation.icosphere(5)
    geometry = encode_geometry(sphere.vertices[:1024], Mesh(sphere.vertices, sphere.faces), max_elements)
    vertices, faces = decode_triples(geometry["vertices"]), decode_triples(geometry["faces"])
    assert len(vertices) + len(faces) <= max_elements
    assert min_faces <= len(faces) <= max_faces
    assert np.linalg.norm((vertices / 65535 - 0.5) * geometry["extents"], axis=1) == pytest.approx(1, abs=0.02)
