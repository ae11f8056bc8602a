"""Preprocessing: from a file's geometry to a cleaned mesh and a fixed number of points in the canonical frame."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from v2gcli.errors import InputError
from v2gcli.geometry.frames import compute_centre_and_radius, rotate_to_z_up
from v2gcli.geometry.ground import MIN_SCENE_OBJECTS, compute_ground_mask, count_objects
from v2gcli.geometry.kernel_math import find_first_occurrences
from v2gcli.geometry.measurements import compute_attribute_statistics
from v2gcli.geometry.moment_invariants import compute_moment_invariants
from v2gcli.geometry.outliers import compute_inlier_face_mask, compute_inlier_mask
from v2gcli.geometry.sampling import (
    compute_triangle_areas,
    normalise_to_unit_box,
    sample_mesh_fps,
    sample_mesh_poisson_disk,
    select_resampling_indices,
    upsample_points,
)
from v2gcli.geometry.up_axis import LayoutUpAxis, resolve_up_axis
from v2gcli.store.artifact import SamplingConfig

SAMPLERS = {"builtin": sample_mesh_fps, "meshlab": sample_mesh_poisson_disk}
_DENSE_CLOUD_FACTOR = 16  # a cloud with this many times the requested points is not checked for repeated points


class ShapeLike(Protocol):
    """What `read_shape` returns."""

    @property
    def vertices(self) -> np.ndarray: ...
    @property
    def faces(self) -> np.ndarray: ...
    @property
    def up(self) -> str | None: ...
    @property
    def placeholders(self) -> int: ...
    @property
    def attributes(self) -> dict[str, np.ndarray]: ...


@dataclass
class NormalisedShape:
    """A shape in the canonical frame: `rotation @ rotate_to_z_up((source - centre) / radius)`.

    Attributes:
        points: (count, 3) float32; their mean is 0 and their largest norm 1.
        source_indices: (count,) the input's triangle, or for a cloud its point, that each point came from.
        vertices: (v, 3) float32, welded; empty for a cloud. They may lie outside the unit sphere.
        faces: (f, 3) int32.
        face_indices: (f,) indices into the input's triangles.
        centre: (3,) float64, in the source's coordinates.
        radius: in the source's units.
        up: the source's axis that was taken as up.
        inlier_mask: for a cloud (n,), True for inliers; empty for a mesh.
        dropped_points: how many of a cloud's points, or of a mesh's vertices, were outliers or invalid.
        ground_points: how many of a cloud's points were removed as ground. They are not inliers.
    """

    points: np.ndarray
    source_indices: np.ndarray
    vertices: np.ndarray
    faces: np.ndarray
    face_indices: np.ndarray
    centre: np.ndarray
    radius: float
    up: str
    inlier_mask: np.ndarray
    dropped_points: int
    ground_points: int = 0


def preprocess_shape(
    shape: ShapeLike,
    sampling: SamplingConfig,
    *,
    up: str | None = None,
    layout_up: LayoutUpAxis | None = None,
    rotation: np.ndarray | None = None,
) -> NormalisedShape:
    """Sample and normalise a shape as every command does. The seed is fixed, so a file always gives the same points.

    Args:
        up: what the user passed as --up.
        layout_up: the up axis of the data set that the shape is in, where its layout has one.
        rotation: (3, 3), applied to the upright shape.
    """
    normalised = sample_and_normalise(
        shape.vertices,
        shape.faces,
        count=sampling.points,
        up=up or resolve_up_axis(sampling, layout_up, shape.up),
        seed=0,
        sampler=sampling.sampler,
        rotation=rotation,
        keep_strays=sampling.keep_strays,
        upsamples=sampling.upsamples,
        removes_ground=sampling.removes_ground,
    )
    return replace(normalised, dropped_points=normalised.dropped_points + shape.placeholders)


def compute_shape_invariants(shape: ShapeLike, normalised: NormalisedShape) -> np.ndarray:
    """Compute a shape's moment invariants. A cloud's use all its inliers, as rounding can change which are sampled."""
    vertices = normalised.vertices
    if not len(normalised.faces) and normalised.inlier_mask.sum() != len(normalised.points):
        vertices = (shape.vertices.compress(normalised.inlier_mask, axis=0) - normalised.centre) / normalised.radius
    return compute_moment_invariants(normalised.points, normalised.radius, vertices, normalised.faces)


def summarise_attributes(
    shape: ShapeLike, normalised: NormalisedShape, rotation: np.ndarray | None = None
) -> np.ndarray:
    """Return `compute_attribute_statistics` at the sampled points. A mesh's sample has its triangle's mean values.

    Args:
        rotation: the one that `preprocess_shape` was given.
    """
    indices = normalised.source_indices
    attributes = {
        name: values[shape.faces[indices]].mean(1) if len(shape.faces) else values[indices]
        for name, values in shape.attributes.items()
    }
    if "normal" in attributes:
        upright = rotate_to_z_up(attributes["normal"], normalised.up)
        attributes["normal"] = upright if rotation is None else upright @ rotation.T
    return compute_attribute_statistics(normalised.points, attributes)


def detect_scene(shape: ShapeLike, normalised: NormalisedShape) -> bool:
    """Whether the shape has many separate objects. A cloud's are counted on all its inliers, since some are small."""
    points = normalised.points.astype(np.float64)
    if not len(shape.faces):
        points = rotate_to_z_up(shape.vertices.compress(normalised.inlier_mask, axis=0), normalised.up)
    return count_objects(points) >= MIN_SCENE_OBJECTS


def sample_and_normalise(
    vertices: np.ndarray,
    faces: np.ndarray,
    *,
    count: int,
    up: str,
    seed: int,
    sampler: str = "builtin",
    rotation: np.ndarray | None = None,
    keep_strays: bool = False,
    upsamples: bool = False,
    removes_ground: bool = False,
) -> NormalisedShape:
    """Clean, sample and normalise one mesh, or one cloud if there are no faces.

    The points alone define the frame, so that a mesh and a cloud taken from it agree.

    Args:
        vertices: (V, 3), in any unit.
        faces: (F, 3) indices into `vertices`; F is 0 for a cloud.
        count: the number of points to return.
        rotation: (3, 3), applied to the upright shape.
        keep_strays: skip outlier removal.
        upsamples: interpolate new points for a sparse cloud, instead of repeating its points.
        removes_ground: remove the ground under a cloud, if it has one.

    Raises:
        InputError: the shape has no extent. The message has no file name; the caller adds it.
    """
    vertices, ground_count = np.asarray(vertices, np.float64), 0
    if len(faces):
        vertices, faces, face_indices, dropped_count = _clean_mesh(vertices, faces, keep_strays)
        inlier_mask = np.empty(0, bool)
        vertices, box_centre, box_scale = normalise_to_unit_box(vertices)
        points, sampled_faces = SAMPLERS[sampler](vertices, faces, face_indices, count, seed)
        source_indices = face_indices[sampled_faces]
    else:
        _check_finite_coordinates(vertices)
        inlier_mask, ground_count = _clean_cloud(vertices, up, keep_strays, removes_ground)
        inlier_indices = np.flatnonzero(inlier_mask)
        dropped_count = len(vertices) - len(inlier_indices) - ground_count
        points, sampled_indices = _resample_cloud(
            vertices if inlier_mask.all() else vertices.take(inlier_indices, axis=0), count, upsamples
        )
        source_indices = inlier_indices[sampled_indices]
        points, box_centre, box_scale = normalise_to_unit_box(points)
        vertices, faces, face_indices = np.empty((0, 3)), np.empty((0, 3), np.int32), np.empty(0, np.int64)

    mean, radius = compute_centre_and_radius(points)
    if radius == 0:
        raise InputError("all its points are in one place, so it has no shape; check how it was exported")

    def convert_to_canonical_frame(box_coordinates: np.ndarray) -> np.ndarray:
        upright = rotate_to_z_up((box_coordinates - mean) / radius, up)
        return (upright if rotation is None else upright @ rotation.T).astype(np.float32)

    return NormalisedShape(
        points=convert_to_canonical_frame(points),
        source_indices=source_indices,
        vertices=convert_to_canonical_frame(vertices),
        faces=faces,
        face_indices=face_indices,
        centre=box_centre + mean * box_scale,
        radius=float(radius) * box_scale,
        up=up,
        inlier_mask=inlier_mask,
        dropped_points=dropped_count,
        ground_points=ground_count,
    )


def _clean_cloud(cloud: np.ndarray, up: str, keep_outliers: bool, removes_ground: bool) -> tuple[np.ndarray, int]:
    """Return the (P,) mask of the points that are neither ground nor outliers, and the number of ground points."""
    if removes_ground and (is_ground := compute_ground_mask(rotate_to_z_up(cloud, up))).any():
        inlier_mask = ~is_ground
        inlier_mask[~is_ground] = _clean_cloud(cloud[~is_ground], up, keep_outliers, False)[0]
        return inlier_mask, int(is_ground.sum())
    return np.ones(len(cloud), bool) if keep_outliers else compute_inlier_mask(cloud), 0


def _resample_cloud(cloud: np.ndarray, point_count: int, upsamples: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `point_count` points, and the index of each one's source point in `cloud`."""
    if (
        upsamples
        and len(cloud) < _DENSE_CLOUD_FACTOR * point_count
        and (upsampled := upsample_points(cloud, point_count))
    ):
        return upsampled
    indices = select_resampling_indices(cloud, point_count)
    return cloud[indices], indices


def _check_finite_coordinates(vertices: np.ndarray) -> None:
    if len(vertices) == 0:
        raise InputError("it has no points; check how it was exported")
    if not np.isfinite(vertices).all():
        raise InputError("some of its coordinates are NaN or infinite; remove those points")


def _clean_mesh(
    vertices: np.ndarray, faces: np.ndarray, keep_outliers: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Weld equal vertices, and remove duplicate and degenerate faces, outlier components and unreferenced vertices.

    Returns:
        The vertices, the faces, the faces' indices in the input, and the number of outlier vertices.
    """
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise InputError(f"a face names a vertex outside the {len(vertices):,} that it has; export it again")
    vertices, faces = _remove_unreferenced_vertices(vertices, find_first_occurrences(vertices)[faces])
    _check_finite_coordinates(vertices)
    a, b, c = faces.T.astype(np.int64)
    lowest, highest = np.minimum(np.minimum(a, b), c), np.maximum(np.maximum(a, b), c)
    is_first = find_first_occurrences(np.stack([lowest, a + b + c, highest], axis=1)) == np.arange(len(faces))
    areas = compute_triangle_areas(normalise_to_unit_box(vertices)[0], faces)
    face_indices = np.flatnonzero(is_first & (areas > 0))
    if len(face_indices) == 0:
        raise InputError("none of its faces has any area; export it as a surface, or as points without faces")
    vertices, faces = _remove_unreferenced_vertices(vertices, faces.take(face_indices, axis=0))
    if keep_outliers:
        return vertices, faces, face_indices, 0
    inlier_mask = compute_inlier_face_mask(normalise_to_unit_box(vertices)[0], faces, areas[face_indices])
    if inlier_mask.all():
        return vertices, faces, face_indices, 0
    inlier_vertices, faces = _remove_unreferenced_vertices(vertices, faces[inlier_mask])
    return inlier_vertices, faces, face_indices[inlier_mask], len(vertices) - len(inlier_vertices)


def _remove_unreferenced_vertices(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_referenced = np.zeros(len(vertices), bool)
    is_referenced[faces] = True
    return vertices.compress(is_referenced, axis=0), (np.cumsum(is_referenced, dtype=np.int32) - 1).take(faces)
