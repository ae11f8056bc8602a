import numpy as np
import pytest
from scipy.spatial import ConvexHull

from tests.geometry.helpers import cast_rays, make_normalised_demo_shape, project_points
from v2gcli.geometry.cameras import get_camera_positions
from v2gcli.geometry.visibility import compute_flip_radius_factor, compute_visibility_masks
from v2gcli.rendering.renderer import render_mesh


def compute_reference_mask(points, camera):
    """In as many dimensions as the points have."""
    rays = points - camera
    distances = np.linalg.norm(rays, axis=1, keepdims=True)
    flipped = rays * (2 * compute_flip_radius_factor(len(points)) * distances.max() / distances - 1)
    return np.isin(np.arange(len(points)), ConvexHull([*flipped, 0 * camera]).vertices)


def compute_reference_masks(points, views):
    return np.array([compute_reference_mask(points, camera) for camera in get_camera_positions(views)])


@pytest.mark.parametrize(("label", "count"), [("chair", 1024), ("mug", 2048), ("lamp", 512), ("bench", 16)])
def test_masks_match_scipys_hull(label, count):
    points = make_normalised_demo_shape(label, count=count).points
    assert np.array_equal(compute_visibility_masks(points, 16), compute_reference_masks(points, 16))


def test_a_lattice_full_of_ties_matches_scipys_hull():
    points = np.stack(np.meshgrid(*[np.linspace(-0.5, 0.5, 9)] * 3), axis=-1).reshape(-1, 3)
    assert np.array_equal(compute_visibility_masks(points, 16), compute_reference_masks(points, 16))


@pytest.mark.parametrize("label", ["chair", "vase"])
def test_masks_mostly_agree_with_ray_casting(label):
    shape = make_normalised_demo_shape(label)
    hits = [cast_rays(eye, shape.points - eye, shape.vertices, shape.faces)[0] for eye in get_camera_positions(4)]
    assert (compute_visibility_masks(shape.points, 4) == (np.array(hits) > 0.99)).mean() > 0.85


def test_visible_points_land_on_the_object_in_their_own_view():
    shape = make_normalised_demo_shape("chair", 2)
    shade, proximity, _ = render_mesh(shape.vertices, shape.faces, views=12, size=224, shading="depth").colour.T
    column, row, depth = project_points(shape.points, 12, 224).transpose(2, 0, 1)
    pixels, visible = (
        (column.astype(int), row.astype(int), np.arange(12)[:, None]),
        compute_visibility_masks(shape.points, 12),
    )
    at_the_surface = depth < 3.5 - proximity[pixels] / 127.5 + 0.05
    assert (shade[pixels][visible] > 0).mean() > 0.97
    assert at_the_surface[visible].mean() > 0.93
    assert at_the_surface[np.roll(visible, 6, axis=0)].mean() < 0.6


@pytest.mark.parametrize("noise", [0, 1e-7])
def test_a_flat_cloud_seen_edge_on_shows_its_near_edge(noise):
    points = np.random.default_rng(0).uniform(-0.7, 0.7, (500, 3)) * (1, noise, 1)
    masks = compute_visibility_masks(points, 4)
    assert masks[1].mean() > 0.95
    assert (masks[0] == compute_reference_mask(points[:, ::2], get_camera_positions(4)[0, ::2])).mean() > 0.99


def test_a_line_is_fully_visible_from_the_side_and_one_point_from_its_end():
    masks = compute_visibility_masks(np.linspace(-0.4, 0.4, 100)[:, None] * get_camera_positions(4)[0], 4)
    assert np.flatnonzero(masks[0]).tolist() == [99]
    assert masks[1].all()


def test_coincident_points_get_the_same_mask():
    points = make_normalised_demo_shape("mug", count=200).points
    assert np.array_equal(
        compute_visibility_masks(np.tile(points, (3, 1)), 6), np.tile(compute_visibility_masks(points, 6), 3)
    )
    assert compute_visibility_masks(np.zeros((5, 3)), 4).all()


@pytest.mark.parametrize("gap", [1e-7, 1e-10, 1e-13, 1e-15])
def test_near_duplicates_do_not_break_the_hull(gap):
    points = make_normalised_demo_shape("mug", count=200).points.astype(float)
    near_duplicates = points + gap * np.random.default_rng(0).normal(size=(5, 200, 3))
    is_visible = compute_visibility_masks(near_duplicates.reshape(-1, 3), 12).reshape(12, 5, 200).any(axis=1)
    assert is_visible[compute_visibility_masks(points, 12)].mean() > 0.99
    assert is_visible.mean() < 0.8
