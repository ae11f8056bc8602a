"""Rendering of one shape from every camera of a rig, on a black background."""

import math
from dataclasses import dataclass

import numpy as np

from v2gcli.config.settings import RenderSettings
from v2gcli.errors import InputError
from v2gcli.geometry.cameras import compute_focal_length, get_camera_rotations
from v2gcli.geometry.frames import rotate_to_frame
from v2gcli.geometry.kernel_math import find_first_occurrences
from v2gcli.rendering import rasteriser
from v2gcli.rendering.rasteriser import SHADING_CHANNELS, SHADINGS
from v2gcli.rendering.splatting import allocate_accumulation_buffer, resolve_surfels, splat_surfels
from v2gcli.rendering.surfels import fit_surfels
from v2gcli.structures.shape import Mesh

MAX_PARTS = 255


@dataclass
class RenderedViews:
    """One shape's views.

    Attributes:
        colour: (views, size, size, channels) uint8. "grey" has one channel; "depth" has shade, proximity and the
            normal's upward component; "normals" has the camera-space normal that faces the camera; "axes" has
            the shade, tinted by how squarely the surface faces each of the shape's own axes.
        parts: (views, size, size) uint8, if parts were given: 0 for background, else part + 1. Never blended.
    """

    colour: np.ndarray
    parts: np.ndarray | None = None


def render_shape(
    mesh: Mesh | None, points: np.ndarray, parts: np.ndarray | None, settings: RenderSettings
) -> RenderedViews:
    """Render `mesh`, or if it is None the (P, 3) `points` with their (P,) `parts`. `settings` must be resolved."""
    views, size, shading = settings.views, settings.size, settings.shading
    assert views is not None and shading is not None
    if mesh is None:
        points = rotate_to_frame(points, settings.frame)
        return render_points(points, views=views, size=size, shading=shading, splat=settings.splat, point_parts=parts)
    vertices = rotate_to_frame(mesh.vertices, settings.frame, points)
    if settings.renderer == "pyrender":
        from v2gcli.rendering.pyrender_backend import render_mesh_pyrender

        return render_mesh_pyrender(vertices, mesh.faces, views=views, size=size, face_parts=mesh.parts)
    return render_mesh(vertices, mesh.faces, views=views, size=size, shading=shading, face_parts=mesh.parts)


def render_mesh(
    vertices: np.ndarray,
    faces: np.ndarray,
    *,
    views: int,
    size: int,
    shading: str = "grey",
    face_parts: np.ndarray | None = None,
) -> RenderedViews:
    """Render (V, 3) `vertices` in the canonical frame and (F, 3) `faces`, anti-aliased and two-sided."""
    vertices, faces = np.array(vertices, np.float64, order="C"), np.array(faces, np.int32, order="C")
    labels, normals = encode_pixel_labels(face_parts, len(faces)), rasteriser.compute_face_normals(vertices, faces)
    colour, parts = _allocate_images(views, size, shading)
    samples, shading_index = np.zeros((2 * size, 2 * size), np.int64), SHADINGS.index(shading)
    for view, rotation in enumerate(get_camera_rotations(views)):
        rasteriser.rasterise_triangles(
            samples, vertices, faces, normals, labels, rotation, compute_focal_length(2 * size), shading_index
        )
        rasteriser.resolve_samples(samples, shading_index, colour[view], parts[view])
    return RenderedViews(colour, None if face_parts is None else parts)


def render_points(
    points: np.ndarray,
    *,
    views: int,
    size: int,
    shading: str = "grey",
    splat: str = "ball",
    point_parts: np.ndarray | None = None,
) -> RenderedViews:
    """Render (P, 3) `points` in the canonical frame as spheres ("ball"; MV-V2GD, Fig. 6) or surfels ("surface")."""
    render_splats = {"ball": _render_sphere_splats, "surface": _render_surfel_splats}[splat]
    is_distinct = find_first_occurrences(points) == np.arange(len(points))
    labels = None if point_parts is None else encode_pixel_labels(point_parts, len(points))[is_distinct]
    colour, parts = _allocate_images(views, size, shading)
    points = np.array(points.compress(is_distinct, axis=0), np.float64, order="C")
    render_splats(points, labels, SHADINGS.index(shading), colour, parts)
    return RenderedViews(colour, None if point_parts is None else parts)


def encode_pixel_labels(parts: np.ndarray | None, count: int) -> np.ndarray:
    """Return the (count,) uint8 pixel values of faces or points in a label image: `parts` + 1, or 1 without parts."""
    if parts is None:
        return np.ones(count, np.uint8)
    if len(parts) != count:
        raise InputError(f"There are {len(parts):,} part labels for {count:,} faces or points. Give one for each.")
    if ((parts < 0) | (parts >= MAX_PARTS)).any():
        raise InputError(f"Images hold part labels from 0 to {MAX_PARTS - 1}. Merge or renumber the parts.")
    return (parts + 1).astype(np.uint8)


def _allocate_images(views: int, size: int, shading: str) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros((views, size, size, SHADING_CHANNELS[shading]), np.uint8), np.zeros((views, size, size), np.uint8)


def _render_sphere_splats(
    points: np.ndarray, labels: np.ndarray | None, shading_index: int, colour: np.ndarray, parts: np.ndarray
) -> None:
    views, size = parts.shape[:2]
    # Evenly spaced spheres on a typical shape just touch.
    radius = min(1 / math.sqrt(len(points)), 0.06)
    labels = encode_pixel_labels(None, len(points)) if labels is None else labels
    samples = np.zeros((2 * size, 2 * size), np.int64)
    for view, rotation in enumerate(get_camera_rotations(views)):
        rasteriser.rasterise_spheres(
            samples, points, radius, labels, rotation, compute_focal_length(2 * size), shading_index
        )
        rasteriser.resolve_samples(samples, shading_index, colour[view], parts[view])


def _render_surfel_splats(
    points: np.ndarray, labels: np.ndarray | None, shading_index: int, colour: np.ndarray, parts: np.ndarray
) -> None:
    views, size = parts.shape[:2]
    surfels, accumulator = fit_surfels(points), allocate_accumulation_buffer(size)
    for view, rotation in enumerate(get_camera_rotations(views)):
        splat_surfels(accumulator, size, points, surfels, labels, rotation, compute_focal_length(size), shading_index)
        resolve_surfels(accumulator, colour[view], parts[view])
