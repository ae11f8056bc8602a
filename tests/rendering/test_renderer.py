from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trimesh
from scipy import ndimage

from tests.geometry.helpers import (
    compute_iou,
    load_demo_sample,
    make_box_mesh,
    make_normalised_demo_shape,
    make_normalised_shape,
    project_points,
    raycast_image,
)
from v2gcli.errors import InputError
from v2gcli.geometry.cameras import get_camera_rotations
from v2gcli.rendering.rasteriser import NEAR_PLANE
from v2gcli.rendering.renderer import render_mesh, render_points


def group_samples_by_pixel(samples):
    """(size, size, 4) from (2 size, 2 size)."""
    return np.stack([samples[row::2, column::2] for row in (0, 1) for column in (0, 1)], axis=-1)


def assert_matches_ray_casting(vertices, faces, face_parts, views, view):
    images = render_mesh(vertices, faces, views=views, size=32, shading="depth", face_parts=face_parts)
    depths, hits = map(group_samples_by_pixel, raycast_image(vertices, faces, views, view, 64, NEAR_PLANE))
    nearest = np.take_along_axis(hits, depths.argmin(axis=-1)[..., None], axis=-1)[..., 0]
    assert (nearest >= 0).sum() > 50
    assert np.array_equal(images.colour[view, ..., 0] > 0, nearest >= 0)
    assert (images.parts[view] == np.where(nearest >= 0, face_parts[nearest] + 1, 0)).mean() > 0.995
    assert np.abs(images.colour[view, ..., 1] - 255 * np.clip((3.5 - depths) / 2, 0, 1).mean(axis=-1)).max() <= 1


@pytest.mark.parametrize(("label", "views", "view"), [("chair", 12, 10), ("table", 16, 11), ("lamp", 6, 1)])
def test_silhouettes_parts_and_depths_match_ray_casting(label, views, view):
    shape = make_normalised_demo_shape(label, 1)
    assert_matches_ray_casting(
        shape.vertices, shape.faces, load_demo_sample(label, 1).parts[shape.face_indices], views, view
    )


@pytest.mark.parametrize("scale", [0.5, 3, 30])
def test_triangles_may_cross_each_other_the_border_and_the_camera(scale):
    vertices = np.random.default_rng(0).normal(size=(90, 3)) * scale
    for view in range(4):
        assert_matches_ray_casting(vertices, np.arange(90).reshape(-1, 3), np.arange(225, 255), 4, view)


def test_winding_is_immaterial():
    mug = make_normalised_demo_shape("mug")
    forward, backward = (render_mesh(mug.vertices, f, views=4, size=48).colour for f in (mug.faces, mug.faces[:, ::-1]))
    assert np.array_equal(forward, backward)


def test_a_boxs_sides_differ_in_grey_and_show_their_normals():
    vertices, faces = make_box_mesh((1, 1, 1))
    normals, sides = np.unique(trimesh.Trimesh(vertices, faces).face_normals.round(), axis=0, return_inverse=True)
    grey, depth, coloured, tinted = (
        render_mesh(vertices, faces, views=16, size=64, shading=shading, face_parts=sides)
        for shading in ("grey", "depth", "normals", "axes")
    )
    assert grey.colour.shape == (16, 64, 64, 1)
    for view, axes in enumerate(get_camera_rotations(16)):
        shades = []
        for side in np.unique(grey.parts[view])[1:] - 1:
            inside = ndimage.binary_erosion(grey.parts[view] == side + 1)
            shades.append(np.median(grey.colour[view][inside]))
            assert np.allclose(np.median(coloured.colour[view][inside], 0), 127.5 * (1 + axes @ normals[side]), atol=1)
            assert abs(np.median(depth.colour[view][inside, 2]) - 127.5 * (1 + normals[side, 2])) <= 1
            assert np.median(tinted.colour[view][inside], 0).argmax() == np.abs(normals[side]).argmax()
        assert np.diff(np.sort(shades)).min() > 25


def test_a_ball_is_a_shaded_sphere_at_the_right_position():
    point = np.array([[0.3, -0.4, 0.5]])
    sphere = trimesh.creation.icosphere(3, radius=0.06)
    ball = render_points(point, views=4, size=300).colour[..., 0].astype(float)
    mesh = render_mesh(sphere.vertices + point, sphere.faces, views=4, size=300).colour[..., 0]
    assert compute_iou(ball > 0, mesh > 0) > 0.9
    assert np.corrcoef(ball[mesh > 0], mesh[mesh > 0])[0, 1] > 0.85


@pytest.mark.parametrize("label", ["chair", "mug", "table"])
@pytest.mark.parametrize("sampling", ["even", "random"])
def test_surface_splats_look_more_like_the_mesh_than_balls_do(label, sampling):
    shape = make_normalised_demo_shape(label)
    parts, points, source_indices = load_demo_sample(label).parts, shape.points, shape.source_indices
    if sampling == "random":
        points, face_indices = trimesh.sample.sample_surface(trimesh.Trimesh(shape.vertices, shape.faces), 1024, seed=0)
        source_indices = shape.face_indices[face_indices]
    mesh = render_mesh(shape.vertices, shape.faces, views=6, size=110, face_parts=parts[shape.face_indices])
    ball, surface = (
        render_points(points, views=6, size=110, splat=splat, point_parts=parts[source_indices])
        for splat in ("ball", "surface")
    )
    ball_error, surface_error = (
        np.abs(rendered.colour.astype(int) - mesh.colour).mean() for rendered in (ball, surface)
    )
    assert surface_error < 0.6 * ball_error
    assert compute_iou(surface.parts > 0, mesh.parts > 0) > 0.8
    for rendered in (ball, surface):
        assert np.array_equal(rendered.parts > 0, rendered.colour[..., 0] > 0)
        assert (rendered.parts == mesh.parts)[(rendered.parts > 0) & (mesh.parts > 0)].mean() > 0.85


DEGENERATE_CLOUDS = {
    "one point": np.zeros((1, 3)),
    "two points, repeated": np.tile([[1.0, 0, 0], [-1, 0, 0]], (50, 1)),
    "a line": np.linspace((0, 0, -1), (0, 0, 1), 200),
    "a grid seen edge-on": np.stack(np.meshgrid(*np.linspace([-0.7] * 2, 0.7, 20).T, 0), -1).reshape(-1, 3)[
        :, [0, 2, 1]
    ],
    "a tiny cluster and an outlier": np.concatenate(
        [np.random.default_rng(0).normal(size=(200, 3)) * 1e-6, [(0, 0.6, 0.8)]]
    ),
    "noise": np.random.default_rng(0).uniform(-0.57, 0.57, size=(300, 3)),
}


@pytest.mark.parametrize("splat", ["ball", "surface"])
@pytest.mark.parametrize("cloud", DEGENERATE_CLOUDS)
def test_every_point_of_a_degenerate_cloud_is_drawn(cloud, splat):
    points = DEGENERATE_CLOUDS[cloud]
    rendered = render_points(points, views=16, size=64, splat=splat).colour[..., 0] > 0
    column, row, _ = project_points(points, 16, 64).astype(int).transpose(2, 0, 1)
    assert rendered[np.arange(16)[:, None], row, column].all()
    assert rendered.mean() < 0.6


@pytest.mark.parametrize(("parts", "cause"), [(np.full(12, 255), "0 to 254"), (np.zeros(5, int), "one for each")])
def test_labels_that_do_not_fit_are_rejected(parts, cause):
    with pytest.raises(InputError, match=cause):
        render_mesh(*make_box_mesh(), views=4, size=8, face_parts=parts)


def test_threads_give_the_same_bytes():
    def render_views(seed):
        shape = make_normalised_shape(*make_box_mesh(), seed=seed, count=256)
        return (
            render_mesh(shape.vertices, shape.faces, views=4, size=32).colour.tobytes(),
            render_points(shape.points, views=4, size=32, splat="surface").colour.tobytes(),
        )

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(render_views, range(16))) == list(map(render_views, range(16)))
