import numpy as np
import pytest
from scipy.spatial import KDTree

from tests.support import load_demo_samples
from v2gcli.geometry.augmentation import Surface, generate_augmented_sample, simplify_mesh
from v2gcli.geometry.normalisation import sample_and_normalise
from v2gcli.structures.shape import Mesh


def load_demo_surface(name):
    shape = load_demo_samples(name)[0][0].shape
    normalised = sample_and_normalise(shape.vertices, shape.faces, count=512, up="z", seed=0)
    return Surface(normalised.points, Mesh(normalised.vertices, normalised.faces))


def sample_mesh_densely(mesh, count=20_000):
    corners, rng = mesh.vertices[mesh.faces], np.random.default_rng(0)
    areas = np.linalg.norm(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]), axis=1).astype(float)
    return np.einsum(
        "pc,pcd->pd",
        rng.dirichlet([1, 1, 1], count),
        corners[rng.choice(len(areas), count, p=areas / areas.sum())],
    )


@pytest.mark.parametrize("seed", range(8))
def test_an_augmented_sample_is_normalised_and_its_mesh_matches_its_points(seed):
    source, donor = load_demo_surface("chair"), load_demo_surface("lamp")
    augmented, donor_fraction = generate_augmented_sample(source, donor, seed % 2, np.random.default_rng(seed))
    assert augmented.points.shape == source.points.shape
    assert np.linalg.norm(augmented.points, axis=1).max() == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(augmented.points.mean(0), 0, atol=1e-5)
    on_mesh = sample_mesh_densely(augmented.mesh)
    assert np.quantile(KDTree(on_mesh).query(augmented.points)[0], 0.95) < 0.06
    assert np.quantile(KDTree(augmented.points).query(on_mesh)[0], 0.95) < 0.12
    cloud, cloud_donor_fraction = generate_augmented_sample(
        Surface(source.points), Surface(donor.points), seed % 2, np.random.default_rng(seed)
    )
    assert (cloud.points.tolist(), cloud.mesh, cloud_donor_fraction) == (
        augmented.points.tolist(),
        None,
        donor_fraction,
    )


def test_the_returned_fraction_counts_the_donors_points():
    source, donor = (
        Surface(np.tile(np.float32([0, 0, 1]), (100, 1))),
        Surface(np.tile(np.float32([0, 0, -1]), (100, 1))),
    )
    samples = [generate_augmented_sample(source, donor, False, np.random.default_rng(seed)) for seed in range(20)]
    assert 5 < sum(donor_fraction > 0 for _, donor_fraction in samples) < 18
    assert all(
        np.sum(augmented.points[:, 2] < 0) == round(100 * donor_fraction)
        for augmented, donor_fraction in samples
        if donor_fraction
    )


def test_a_large_mesh_is_simplified_within_a_cell():
    side = np.linspace(-0.5, 0.5, 300, dtype=np.float32)
    vertices = np.stack([*np.meshgrid(side, side), np.zeros((300, 300), np.float32)], 2).reshape(-1, 3)
    corner = (np.arange(299)[:, None] * 300 + np.arange(299)).ravel()
    faces = np.concatenate([corner[:, None] + [0, 1, 300], corner[:, None] + [1, 301, 300]])
    simplified = simplify_mesh(Mesh(vertices, faces))
    assert len(simplified.faces) < len(faces) / 10
    assert KDTree(sample_mesh_densely(simplified)).query(vertices[::50])[0].max() < 0.03
