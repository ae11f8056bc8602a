import numpy as np
import pytest
import torch
from scipy import stats

from tests.geometry.helpers import project_points
from v2gcli.errors import InputError
from v2gcli.geometry.cameras import CAMERA_RIGS, get_camera_positions
from v2gcli.geometry.frames import (
    OCTAHEDRAL_ROTATIONS,
    compute_log_sizes,
    compute_oriented_box_axes,
    compute_principal_axes,
    normalise_to_unit_sphere,
    rotate_from_z_up,
    rotate_to_frame,
    rotate_to_z_up,
    sample_rotation_matrix,
)


@pytest.mark.parametrize("up", "xyz")
def test_the_up_axis_rotates_to_z_without_mirroring(up):
    rotated = rotate_to_z_up(np.eye(3, dtype=np.float32), up)
    assert rotated.dtype == np.float32
    assert rotated["xyz".index(up)].tolist() == [0, 0, 1]
    assert np.linalg.det(rotated) == 1
    assert np.array_equal(rotate_from_z_up(rotated, up), np.eye(3))


def test_random_rotations_are_uniform():
    rng = np.random.default_rng(0)
    rotations = np.array([sample_rotation_matrix(rng) for _ in range(2000)])
    assert np.allclose(rotations @ rotations.transpose(0, 2, 1), np.eye(3))
    assert np.allclose(np.linalg.det(rotations), 1)
    for entries in rotations.reshape(-1, 9).T:
        assert stats.kstest(entries, stats.uniform(-1, 2).cdf).pvalue > 1e-3


@pytest.mark.parametrize(("views", "step", "heights"), [(12, 30, [1]), (16, 45, [1, -1]), (6, 60, [1]), (4, 90, [1])])
def test_rigs_are_the_papers(views, step, heights):
    x, y, z = get_camera_positions(views).T
    assert np.allclose(np.sqrt(x**2 + y**2 + z**2), 2.5)
    assert np.allclose(z, np.repeat(heights, 360 // step) * 1.25)
    assert (np.degrees(np.arctan2(y, x)).round() % 360).tolist() == list(range(0, 360, step)) * len(heights)


def test_an_unknown_rig_names_the_known_ones():
    with pytest.raises(InputError, match="12, 16, 6, 4"):
        get_camera_positions(7)


@pytest.mark.parametrize("views", CAMERA_RIGS)
def test_the_unit_sphere_just_fits_the_image(views):
    sphere = stats.uniform_direction(3).rvs(5000, random_state=0)
    pixels = project_points(sphere, views, 100)[..., :2]
    assert 0 < pixels.min() < 2
    assert 98 < pixels.max() < 100


def sample_skewed_cloud(rng, scales=(1, 0.6, 0.2)):
    points = rng.exponential(size=(500, 3)) * scales
    return points - points.mean(0)


def make_tube_points(height):
    angles = np.linspace(0, 2 * np.pi, 256, endpoint=False)
    return np.concatenate([np.column_stack([np.cos(angles), np.sin(angles), [z] * 256]) for z in (-height, height)])


@pytest.mark.parametrize("seed", range(5))
def test_the_axes_are_the_covariances_eigenvectors_and_rotate_with_the_cloud(seed):
    rng = np.random.default_rng(seed)
    points, rotation = sample_skewed_cloud(rng), sample_rotation_matrix(rng)
    axes = compute_principal_axes(points)
    np.testing.assert_allclose(np.abs(axes), np.abs(np.linalg.eigh(points.T @ points)[1][:, ::-1]), atol=1e-4)
    rotated = points @ rotation
    np.testing.assert_allclose(rotated @ compute_principal_axes(rotated), points @ axes, atol=1e-3)
    np.testing.assert_allclose(
        compute_principal_axes(torch.from_numpy(rotated)), compute_principal_axes(rotated), atol=1e-9
    )


@pytest.mark.parametrize(
    "points",
    [
        make_tube_points(0.1),
        make_tube_points(3),
        np.outer(np.linspace(-1, 1, 64), [0, 0, 1]),
        np.concatenate([np.eye(3), -np.eye(3)]),
    ],
    ids=["washer", "tube", "line", "octahedron"],
)
def test_ambiguous_axes_still_give_a_rotation_that_fits(points):
    axes = compute_principal_axes(points.astype(np.float32))
    np.testing.assert_allclose(axes.T @ axes, np.eye(3), atol=1e-4)
    assert np.linalg.det(axes) > 0
    variances = np.linalg.eigvalsh(np.cov(points.T, ddof=0))[::-1]
    np.testing.assert_allclose(np.cov((points @ axes).T, ddof=0), np.diag(variances), atol=1e-3)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_each_cloud_of_a_batch_is_normalised_to_the_unit_sphere(convert):
    unit_cloud = np.array([[1.0, 0, 0], [-0.5, 0.5, 0], [-0.5, -0.5, 0]])
    points, radii = normalise_to_unit_sphere(convert(np.stack([3 * unit_cloud + 7, np.ones((3, 3))])))
    np.testing.assert_allclose(points, [unit_cloud, np.zeros((3, 3))], atol=1e-12)
    assert radii[0].item() == pytest.approx(3)


def test_vertices_are_rotated_by_the_axes_of_the_reference_points():
    rng = np.random.default_rng(0)
    points = sample_skewed_cloud(rng) @ sample_rotation_matrix(rng)
    assert np.array_equal(rotate_to_frame(points, "stored"), points)
    np.testing.assert_allclose(rotate_to_frame(np.eye(3), "principal", points), compute_principal_axes(points))


def test_sizes_are_real_lengths_in_any_pose():
    tube = make_tube_points(3) @ sample_rotation_matrix(np.random.default_rng(0))
    radius, *lengths = np.exp(compute_log_sizes(tube[None] / 10**0.5, np.array([5 * 10**0.5]))[0, :4])
    np.testing.assert_allclose([radius, *lengths], [5 * 10**0.5, 30, 10, 10], rtol=2e-3)


def test_the_box_axes_follow_an_angle_bars_legs_and_not_its_diagonal():
    rng = np.random.default_rng(0)
    legs = rng.random((1024, 3)) * np.repeat([[6, 1, 0.1], [6, 0.1, 1]], 512, 0)
    points = (legs - legs.mean(0)) @ sample_rotation_matrix(rng)
    np.testing.assert_allclose(
        np.sort(np.ptp(points @ compute_oriented_box_axes(points), axis=0)), [1, 1, 6], atol=0.08
    )
    assert np.ptp(points @ compute_principal_axes(points), axis=0)[1] > 1.3
    assert len(np.unique(OCTAHEDRAL_ROTATIONS, axis=0)) == 24
