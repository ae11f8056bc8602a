import numpy as np
import pytest
import trimesh
from trimesh import creation

from tests.geometry.helpers import NO_FACES, make_normalised_shape
from v2gcli.curation.chirality import Congruence, classify_congruence
from v2gcli.curation.index import ShapeGeometry
from v2gcli.geometry.frames import sample_rotation_matrix


def make_boxes(*boxes):
    return trimesh.util.concatenate([creation.box(bounds=bounds) for bounds in boxes])


def make_bracket():
    """Three arms of different lengths along the three axes, which no plane reflects onto themselves."""
    return make_boxes([(0, 0, 0), (9, 1, 1)], [(0, 1, 0), (1, 6, 1)], [(8, 0, 1), (9, 1, 4)])


def make_marked_plate():
    """A plate whose only chiral feature has 0.01% of its area."""
    return make_boxes([(0, 0, 0), (100, 60, 4)], [(80, 10, 4), (80.5, 10.5, 4.5)])


def mirror_mesh(mesh):
    return mesh.copy().apply_transform(np.diag([1, -1, 1, 1]))


def convert_to_geometry(mesh, seed=None, *, as_cloud=False):
    """With `seed`, the mesh is rotated at random."""
    vertices = trimesh.sample.sample_surface(mesh, 4000, seed=seed or 0)[0] if as_cloud else mesh.vertices
    rotation = np.eye(3) if seed is None else sample_rotation_matrix(np.random.default_rng(seed))
    return ShapeGeometry.from_normalised_shape(
        make_normalised_shape(np.array(vertices) @ rotation, NO_FACES if as_cloud else np.array(mesh.faces), count=1024)
    )


@pytest.mark.parametrize("make_mesh", [make_bracket, make_marked_plate])
def test_equal_meshes_are_distinguished_by_handedness_in_any_pose(make_mesh):
    mesh = make_mesh()
    assert classify_congruence(convert_to_geometry(mesh), convert_to_geometry(mesh, 1)) is Congruence.RIGID
    assert (
        classify_congruence(convert_to_geometry(mesh), convert_to_geometry(mirror_mesh(mesh), 1)) is Congruence.MIRRORED
    )


@pytest.mark.parametrize("as_cloud", [False, True])
def test_different_samplings_are_distinguished_by_handedness(as_cloud):
    original, remeshed = convert_to_geometry(make_bracket(), as_cloud=as_cloud), make_bracket().subdivide()
    assert classify_congruence(original, convert_to_geometry(remeshed, 2, as_cloud=as_cloud)) is Congruence.APPROXIMATE
    assert (
        classify_congruence(original, convert_to_geometry(mirror_mesh(remeshed), 2, as_cloud=as_cloud))
        is Congruence.MIRRORED
    )


@pytest.mark.parametrize(
    "mesh", [creation.box((1, 2, 3)), creation.cylinder(1, 5, sections=48), creation.cone(2, 3), creation.icosphere(2)]
)
def test_the_mirror_image_of_a_symmetric_shape_is_a_copy(mesh):
    assert classify_congruence(convert_to_geometry(mesh), convert_to_geometry(mirror_mesh(mesh), 3)) is Congruence.RIGID
    assert (
        classify_congruence(convert_to_geometry(mesh), convert_to_geometry(mirror_mesh(mesh).subdivide(), 3))
        is Congruence.APPROXIMATE
    )
