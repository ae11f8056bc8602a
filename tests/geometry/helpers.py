"""Test shapes, and a reference implementation of ray casting."""

import numpy as np
import trimesh

from v2gcli.datasets.demo import build_demo_index
from v2gcli.geometry.cameras import (
    CAMERA_DISTANCE,
    FIELD_OF_VIEW,
    compute_focal_length,
    get_camera_positions,
    get_camera_rotations,
)
from v2gcli.geometry.normalisation import sample_and_normalise

NO_FACES = np.empty((0, 3), np.int32)


def load_demo_sample(label, shape_index=0):
    return [shape_ref for shape_ref in build_demo_index().shape_refs if shape_ref.label == label][shape_index].read()


def make_normalised_shape(vertices, faces=NO_FACES, **options):
    return sample_and_normalise(vertices, faces, **{"count": 1024, "up": "z", "seed": 0, **options})


def make_normalised_demo_shape(label, shape_index=0, **options):
    shape = load_demo_sample(label, shape_index).shape
    return make_normalised_shape(shape.vertices, shape.faces, **options)


def make_box_mesh(extents=(1, 2, 3)):
    mesh = trimesh.creation.box(extents)
    return np.array(mesh.vertices), np.array(mesh.faces)


def cast_rays(origin, directions, vertices, faces, start=0.0):
    """Each ray's first hit beyond `start`, in lengths of its direction, and the face hit; inf and -1 for a miss."""
    a, b, c = (vertices[faces].astype(float) - origin).transpose(1, 0, 2)
    weights = np.stack([directions @ np.cross(u, v).T for u, v in ((b, c), (c, a), (a, b))])
    with np.errstate(divide="ignore", invalid="ignore"):
        along = (a * np.cross(b, c)).sum(axis=1) / weights.sum(axis=0)
    along[~(((weights >= 0).all(axis=0) | (weights <= 0).all(axis=0)) & (along > start))] = np.inf
    first = along.min(axis=1)
    return first, np.where(np.isfinite(first), along.argmin(axis=1), -1)


def raycast_image(vertices, faces, views, view, size, start=0.0):
    """(size, size) depths and faces at the pixels' centres, from nothing but the camera's position."""
    eye = get_camera_positions(views)[view]
    forward = -eye / np.linalg.norm(eye)
    right = np.cross(forward, (0, 0, 1))
    right /= np.linalg.norm(right)
    steps = ((np.arange(size) + 0.5) / size * 2 - 1) * np.tan(FIELD_OF_VIEW / 2)
    rays = forward + steps[None, :, None] * right + steps[:, None, None] * np.cross(forward, right)
    return [values.reshape(size, size) for values in cast_rays(eye, rays.reshape(-1, 3), vertices, faces, start)]


def compute_iou(a, b):
    return (a & b).sum() / (a | b).sum()


def project_points(points, views, size):
    """Where (n, 3) points fall in each image.

    Returns:
        (views, n, 3): column, row and depth along the camera's axis. Pixel i covers [i, i + 1), so the floor indexes.
    """
    right, up, towards = np.einsum("vij,nj->ivn", get_camera_rotations(views), points)
    depth = CAMERA_DISTANCE - towards
    scale = compute_focal_length(size) / depth
    return np.stack([size / 2 + right * scale, size / 2 - up * scale, depth], axis=-1)


def sample_surface_cloud(shape, count, rng):
    """Points drawn at random from a mesh's surface, centred and of unit radius."""
    mesh = trimesh.Trimesh(shape.vertices, shape.faces, process=False)
    points = np.array(trimesh.sample.sample_surface(mesh, count, seed=int(rng.integers(2**31)))[0])
    points -= points.mean(axis=0)
    return points / np.linalg.norm(points, axis=1).max()


def sample_ball_points(count, radius, rng):
    directions = rng.normal(size=(count, 3))
    return radius * directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.random((count, 1)) ** (1 / 3)
