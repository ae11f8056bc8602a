import io
import zipfile
from functools import cache

import numpy as np
import pytest
import trimesh

from tests.geometry.helpers import make_normalised_demo_shape, make_normalised_shape
from v2gcli.geometry.ground import MIN_SCENE_OBJECTS, compute_ground_mask, count_objects

LABELS = ["chair", "lamp", "mug", "table", "vase"]


@cache
def load_demo_points(label, point_count=1024):
    points = make_normalised_demo_shape(label, count=point_count).points.astype(float)
    return points - (0, 0, points[:, 2].min())


def sample_ground(points, point_count=1000, *, margin=1.0, noise_std=0.005, slope_degrees=0.0):
    """Sample a plane that touches `points` from below and extends `margin` beyond their bounding box."""
    rng = np.random.default_rng(0)
    xy = rng.uniform(points[:, :2].min(0) - margin, points[:, :2].max(0) + margin, (point_count, 2))
    gradient = np.tan(np.radians(slope_degrees)) * np.array([0.6, 0.8])
    offset = (points[:, 2] - points[:, :2] @ gradient).min()
    return np.column_stack([xy, xy @ gradient + offset + rng.normal(0, noise_std, point_count)])


def make_scene(object_count):
    clouds = [load_demo_points(LABELS[index % 5], 256) for index in range(object_count)]
    return np.concatenate([cloud + 4 * np.array([index % 4, index // 4, 0]) for index, cloud in enumerate(clouds)])


def sample_box_on_plate(thickness):
    plate, box = trimesh.creation.box((4, 4, thickness)), trimesh.creation.box((1, 1, 2))
    mesh = plate + box.apply_translation((0, 0, 1))
    return make_normalised_shape(mesh.vertices, mesh.faces).points


GROUND_OPTIONS = {
    "exact": {"noise_std": 0.0},
    "noisy": {"noise_std": 0.02},
    "sloped": {"slope_degrees": 15},
    "sparse": {"point_count": 60},
    "dense": {"point_count": 40_000},
    "narrow": {"margin": 0.25},
}


@pytest.mark.parametrize("ground_kind", GROUND_OPTIONS)
@pytest.mark.parametrize("label", ["chair", "table"])
def test_the_ground_is_masked_and_the_object_is_not(label, ground_kind):
    points = load_demo_points(label)
    mask = compute_ground_mask(np.concatenate([points, sample_ground(points, **GROUND_OPTIONS[ground_kind])]))
    assert mask[: len(points)].mean() < 0.05
    assert mask[len(points) :].mean() > 0.98


@pytest.mark.parametrize(("scale", "offset"), [(1000, 0), (1e-3, 0), (1, (5e5, 4e6, 100))])
def test_the_mask_is_invariant_to_unit_origin_and_order(scale, offset):
    points = load_demo_points("chair")
    scan = np.concatenate([points, sample_ground(points)])
    expected = compute_ground_mask(scan)
    assert expected.any()
    assert np.array_equal(compute_ground_mask(scan[::-1] * scale + offset)[::-1], expected)


def test_a_few_outliers_do_not_hide_the_ground():
    points = load_demo_points("chair")
    outliers = [(3, 0, 2), (-2, 2.5, 1), (0, -3, -1), (1, 1, -0.5)]
    mask = compute_ground_mask(np.concatenate([points, sample_ground(points), outliers]))
    assert mask[len(points) : -4].mean() > 0.98
    assert mask[-4:].tolist() == [False, False, True, True]


@pytest.mark.parametrize("noise_std", [0, 0.01])
@pytest.mark.parametrize("label", LABELS)
def test_an_object_with_a_flat_base_has_no_ground(label, noise_std):
    points = load_demo_points(label)
    assert not compute_ground_mask(points + np.random.default_rng(0).normal(0, noise_std, points.shape)).any()


@pytest.mark.parametrize("thickness", [0.02, 0.1, 0.5])
def test_a_base_plate_with_two_faces_is_not_a_ground(thickness):
    assert not compute_ground_mask(sample_box_on_plate(thickness)).any()


@pytest.mark.parametrize(
    "compute_height",
    [
        lambda x, y, noise: 0 * noise,
        lambda x, y, noise: 0.2 * x + 0.02 * noise,
        lambda x, y, noise: 0.3 * np.sign(noise) * (abs(noise) > 2.3),
        lambda x, y, noise: 0.6 * (1 - np.maximum(abs(x), abs(y))) + 0.01 * noise,
        lambda x, y, noise: 0.05 * (np.hypot(x, y) < 0.3) + 0.01 * noise,
        lambda x, y, noise: 1.0 * (y > 0.7) * abs(noise),
    ],
    ids=["plane", "noisy slope", "plane with outliers on both sides", "hip roof", "low bump", "wall at one edge"],
)
def test_a_sheet_that_surrounds_no_object_is_not_a_ground(compute_height):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-1, 1, (2, 2000))
    assert not compute_ground_mask(np.column_stack([x, y, compute_height(x, y, rng.normal(size=2000))])).any()


@pytest.mark.parametrize("thickness", [0.0005, 0.002, 0.003])
def test_a_plate_of_negligible_thickness_is_a_ground(thickness):
    points = sample_box_on_plate(thickness)
    mask, heights = compute_ground_mask(points), points[:, 2] - points[:, 2].min()
    assert mask[heights < 0.0015].all()
    assert not mask[heights > 0.005].any()


def test_a_table_top_that_carries_an_object_is_not_a_ground():
    points = load_demo_points("mug")
    top = np.concatenate([points, sample_ground(points)])
    assert compute_ground_mask(top).any()
    assert not compute_ground_mask(np.concatenate([top, np.linspace(0, (0, 0, -2), 200)])).any()


def test_a_ceiling_and_a_wall_are_not_a_ground():
    points = load_demo_points("chair")
    scan = np.concatenate([points, sample_ground(points)])
    assert not compute_ground_mask(-scan).any()
    assert not compute_ground_mask(scan[:, [0, 2, 1]]).any()


@pytest.mark.parametrize(
    "points",
    [np.empty((0, 3)), np.eye(3), np.ones((100, 3)), np.linspace(0, (0, 0, 1), 100), np.linspace(0, (1, 1, 0), 100)],
    ids=["empty", "three points", "one repeated point", "vertical line", "horizontal line"],
)
def test_a_degenerate_cloud_has_no_ground_and_at_most_one_object(points):
    assert compute_ground_mask(points).tolist() == [False] * len(points)
    assert count_objects(points) == min(len(points), 1)


@pytest.mark.parametrize(("object_count", "margin"), [(1, 1.0), (2, 1.0), (10, 1.0), (10, 0.0)])
def test_the_objects_of_a_scene_are_counted_after_ground_removal(object_count, margin):
    objects = make_scene(object_count)
    scan = np.concatenate([objects, sample_ground(objects, 4000, margin=margin)])
    assert count_objects(scan) == 1
    assert count_objects(scan[~compute_ground_mask(scan)]) == object_count


def test_small_clusters_repeated_points_and_vertical_gaps_add_no_object():
    points = load_demo_points("chair")
    assert count_objects(np.concatenate([points, points[:5] * 0.01 + 5])) == 1
    assert count_objects(np.tile(points[:200], (10, 1))) == 1
    assert count_objects(np.concatenate([points, points + np.array([0, 0, 5])])) == 1


def test_real_lidar_objects_are_separated_from_a_simulated_ground(real_data):
    with zipfile.ZipFile(real_data / "dales-objects.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".xyz"))[::20]
        clouds = [np.loadtxt(io.BytesIO(archive.read(name)))[:, :3] for name in names]
    assert len(clouds) == 25
    for points in clouds:
        assert not compute_ground_mask(points).any()
        assert count_objects(points) < MIN_SCENE_OBJECTS
        ground = sample_ground(points, margin=1.5, noise_std=0.03, slope_degrees=5)
        mask = compute_ground_mask(np.concatenate([points, ground]))
        assert mask[: len(points)].mean() < 0.1
        assert mask[len(points) :].mean() > 0.98
