import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from v2gcli.rendering.density_projection import PROJECTION_SIZE, canonicalise_yaw, render_density_projections


def sample_skewed_cloud(seed, count=1024):
    points = np.random.default_rng(seed).random((count, 3)) ** 2 * [1.0, 0.5, 0.7]
    points[:, 0] += 0.4 * points[:, 2]
    return (points - points.mean(0)).astype(np.float32)


def compute_mean_difference(first, second):
    return np.abs(first - second).mean()


@pytest.mark.parametrize("count", [300, 2048])
def test_projections_are_blurred_histograms_of_the_points(count):
    points = sample_skewed_cloud(0, count)
    x, y, z = (2 * (points - points.min(0)) / np.ptp(points, axis=0) - 1).T
    for actual, (depth, up, right) in zip(
        render_density_projections(points)[:3], [(y, z, x), (x, z, y), (z, y, x)], strict=True
    ):
        edges = [(-1.00001, 1.00001), (-1.08, 1.08), (-1.08, 1.08)]
        counts, sigma = (
            np.histogramdd([depth, -up, right], (3, PROJECTION_SIZE, PROJECTION_SIZE), edges)[0],
            0.027 * PROJECTION_SIZE,
        )
        density = gaussian_filter(counts, (0, sigma, sigma), mode="constant") * 2 * np.pi * sigma**2
        assert compute_mean_difference(actual, 1 - np.exp(-400 * density / count)) < 1e-3


@pytest.mark.parametrize("seed", range(4))
def test_the_first_three_leave_out_proportions_and_the_others_heading(seed):
    points, rotation = sample_skewed_cloud(seed), Rotation.from_euler("z", 1 + 1.3 * seed).as_matrix()
    original, stretched, rotated = map(render_density_projections, (points, points * [2, 1, 0.5], points @ rotation))
    assert (
        compute_mean_difference(original[:3], stretched[:3])
        < 1e-3
        < 0.02
        < compute_mean_difference(original[3:], stretched[3:])
    )
    assert (
        compute_mean_difference(original[3:], rotated[3:])
        < 1e-3
        < 0.02
        < compute_mean_difference(original[:3], rotated[:3])
    )


@pytest.mark.parametrize("seed", range(4))
def test_yaw_canonicalisation_never_mirrors(seed):
    points = sample_skewed_cloud(seed) * [(-1) ** seed, (-1) ** (seed // 2), 1]
    assert np.linalg.det(np.linalg.lstsq(points, canonicalise_yaw(points))[0]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("extent", [(1, 1, 0), (0, 0, 1), (0, 0, 0)])
def test_a_plane_a_line_and_a_point_are_drawn(extent):
    images = render_density_projections(sample_skewed_cloud(0) * extent)
    assert np.isfinite(images).all() and (images.max((1, 2, 3)) > 0.5).all()


def test_in_the_principal_frame_projections_ignore_the_pose():
    poses = sample_skewed_cloud(0), sample_skewed_cloud(0) @ Rotation.random(rng=0).as_matrix()
    principal, stored = (
        compute_mean_difference(*(render_density_projections(first, frame=frame) for first in poses))
        for frame in ("principal", "stored")
    )
    assert principal < 1e-3 < 0.02 < stored


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("frame", ["stored", "principal"])
def test_a_batch_of_tensors_is_projected_as_each_array_is(device, frame):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    clouds = np.stack([sample_skewed_cloud(seed) * np.float32([(-1) ** seed, 1, 1]) for seed in range(4)])
    actual = render_density_projections(torch.from_numpy(clouds).to(device), frame=frame)
    assert actual.device.type == device
    assert (
        compute_mean_difference(
            actual.cpu().numpy(), np.stack([render_density_projections(cloud, frame=frame) for cloud in clouds])
        )
        < 1e-4
    )
