"""Builds a Shape from parsed arrays: validation, polygon triangulation and merging of a scene's instances."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from v2gcli.errors import InputError
from v2gcli.geometry.jit import jit_helper, jit_in_place
from v2gcli.io.errors import check_element_counts, make_parse_error
from v2gcli.io.file_types import MAX_COORDINATE, MAX_INSTANCES, MAX_POLYGON_CORNERS
from v2gcli.io.point_fields import normalise_normals
from v2gcli.structures.shape import PointCloud, Shape


@jit_helper
def _project_polygon(vertices: np.ndarray, polygon_indices: np.ndarray, projected: np.ndarray) -> None:
    """Fill `projected`, (corners, 2), with the polygon's anticlockwise projection along its dominant normal axis."""
    origin = polygon_indices[0]
    normal_axis, max_area = 0, 0.0
    for axis in range(3):
        u, v = (axis + 1) % 3, (axis + 2) % 3
        area = 0.0
        for corner in range(1, len(polygon_indices) - 1):
            a, b = polygon_indices[corner], polygon_indices[corner + 1]
            area += (vertices[a, u] - vertices[origin, u]) * (vertices[b, v] - vertices[origin, v])
            area -= (vertices[a, v] - vertices[origin, v]) * (vertices[b, u] - vertices[origin, u])
        if abs(area) > abs(max_area):
            normal_axis, max_area = axis, area
    for corner in range(len(polygon_indices)):
        projected[corner, 0] = vertices[polygon_indices[corner], (normal_axis + 1) % 3] * np.sign(max_area)
        projected[corner, 1] = vertices[polygon_indices[corner], (normal_axis + 2) % 3]


@jit_helper
def _compute_orientation(projected: np.ndarray, a: int, b: int, c: int) -> float:
    """Return a positive value if a, b, c are anticlockwise, and zero if they are collinear within rounding error."""
    left = (projected[b, 0] - projected[a, 0]) * (projected[c, 1] - projected[a, 1])
    right = (projected[b, 1] - projected[a, 1]) * (projected[c, 0] - projected[a, 0])
    return left - right if abs(left - right) > 1e-9 * (abs(left) + abs(right)) else 0.0


@jit_helper
def _is_coincident(projected: np.ndarray, a: int, b: int) -> bool:
    return projected[a, 0] == projected[b, 0] and projected[a, 1] == projected[b, 1]


@jit_helper
def _is_fan_valid(projected: np.ndarray, size: int) -> bool:
    """Whether no triangle of the fan from corner 0 is inverted, in which case the fan tiles the polygon."""
    first, corner = np.int64(0), np.int64(1)  # numba compiles a specialisation for each literal argument
    while corner < size - 1 and _compute_orientation(projected, first, corner, corner + 1) >= 0:
        corner += 1
    return corner == size - 1


@jit_helper
def _is_ear(projected: np.ndarray, next_indices: np.ndarray, a: int, b: int, c: int) -> bool:
    orientation = _compute_orientation(projected, a, b, c)
    if orientation <= 0:
        return orientation == 0
    other = next_indices[c]
    while other != a:
        # A polygon with a hole passes twice through the ends of the bridge to it.
        repeated = (
            _is_coincident(projected, other, a)
            or _is_coincident(projected, other, b)
            or _is_coincident(projected, other, c)
        )
        if (
            not repeated
            and min(
                _compute_orientation(projected, a, b, other),
                _compute_orientation(projected, b, c, other),
                _compute_orientation(projected, c, a, other),
            )
            >= 0
        ):
            return False
        other = next_indices[other]
    return True


def fill_polygon_triangles(
    vertices: np.ndarray, vertex_indices: np.ndarray, polygon_sizes: np.ndarray, triangles: np.ndarray
) -> None:
    """Triangulate each polygon into `size - 2` triangles of its winding: by a fan if valid, else by ear clipping.

    Args:
        vertices: (n, 3).
        vertex_indices: (sum of sizes,) the polygons' vertex indices, one polygon after another.
        polygon_sizes: (polygons,).
        triangles: (sum of max(size - 2, 0), 3), which is filled in.
    """
    _clip_ears(
        vertices,
        vertex_indices,
        polygon_sizes,
        triangles,
        np.empty((polygon_sizes.max(), 2)),
        np.empty(polygon_sizes.max(), np.int64),
    )


@jit_in_place
def _clip_ears(
    vertices: np.ndarray,
    vertex_indices: np.ndarray,
    polygon_sizes: np.ndarray,
    triangles: np.ndarray,
    projected: np.ndarray,
    next_indices: np.ndarray,
) -> None:
    first = triangle_count = 0
    for size in polygon_sizes:
        polygon_indices = vertex_indices[first : first + size]
        first += size
        if size < 3:
            continue
        _project_polygon(vertices, polygon_indices, projected)
        for corner in range(size):
            next_indices[corner] = (corner + 1) % size
        use_fan = _is_fan_valid(projected, size)
        a, remaining, failure_count = np.int64(0), size, 0
        while remaining > 2:
            b = next_indices[a]
            c = next_indices[b]
            # A self-intersecting polygon can have no ears, and has no valid triangulation.
            use_fan = use_fan or failure_count > remaining
            if use_fan or remaining == 3 or _is_ear(projected, next_indices, a, b, c):
                triangles[triangle_count, 0], triangles[triangle_count, 1], triangles[triangle_count, 2] = (
                    polygon_indices[a],
                    polygon_indices[b],
                    polygon_indices[c],
                )
                next_indices[a] = c
                triangle_count, remaining, failure_count = triangle_count + 1, remaining - 1, 0
            else:
                a, failure_count = b, failure_count + 1


_MAX_MARKER_FACES = 8
_MAX_AMBIGUOUS_FACES = 64
_MIN_CLOUD_POINTS = 100


def make_cloud(points: np.ndarray | PointCloud, valid_mask: np.ndarray | None = None) -> Shape:
    """Build a cloud without its invalid points: the rows in which no coordinate is finite.

    Args:
        points: (n, 3) coordinates, or a PointCloud.
        valid_mask: (n,) False at further invalid points, for a format that marks them in another way.
    """
    cloud = _convert_to_float64(points)
    if len(cloud.points) == 0:
        raise make_parse_error("the file holds no points or faces")
    check_element_counts(vertex_count=len(cloud.points))
    if not (finite := np.isfinite(cloud.points)).all():
        valid_mask = finite.any(axis=1) & (True if valid_mask is None else valid_mask)
    if valid_mask is None or valid_mask.all():
        _check_coordinate_range(cloud.points, np.True_)
        valid_mask = None
    elif valid_mask.any():
        _check_coordinate_range(cloud.points, valid_mask)
        cloud = cloud.select_points(valid_mask)
    else:
        raise InputError("it has no valid point: every row is non-finite or hidden; check how it was exported")
    return Shape(cloud.points, measured=valid_mask, attributes=cloud.attributes, point_labels=cloud.labels)


def make_mesh(
    vertices: np.ndarray | PointCloud,
    vertex_indices: np.ndarray,
    polygon_sizes: np.ndarray | None = None,
    *,
    allow_unreferenced_points: bool = True,
) -> Shape:
    """Build a mesh without its unreferenced vertices, or a cloud if there are no faces.

    Args:
        vertices: (n, 3) coordinates, or a PointCloud.
        vertex_indices: zero-based vertex indices, one polygon after another.
        polygon_sizes: (polygons,) each polygon's corner count; None if all are triangles.
        allow_unreferenced_points: whether the format stores a cloud as vertices that no face references.
    """
    if vertex_indices.size == 0 or (polygon_sizes is not None and polygon_sizes.max() < 3):
        return make_cloud(vertices)
    cloud = _convert_to_float64(vertices)
    faces, polygons = triangulate_polygons(cloud.points, vertex_indices, polygon_sizes)
    check_element_counts(len(cloud.points), len(faces))

    used_mask = np.zeros(len(cloud.points), bool)
    used_mask[faces] = True
    if allow_unreferenced_points and _is_cloud_with_marker(used_mask, len(faces)):
        return make_cloud(cloud.select_points(~used_mask))
    _check_coordinate_range(cloud.points, used_mask)
    if not used_mask.all():
        cloud, faces = cloud.select_points(used_mask), (np.cumsum(used_mask) - 1).take(faces)
    if not (_has_area(cloud.points, faces[:16]) or _has_area(cloud.points, faces)):
        raise InputError("every face has zero area, so there is no surface; check the model and export it again")
    faces = faces.astype(np.int32, order="C")
    return Shape(cloud.points, faces, polygons, attributes=cloud.attributes, point_labels=cloud.labels)


def triangulate_strip(strip: np.ndarray) -> np.ndarray:
    """Convert a strip of (n,) vertex indices to (n - 2, 3) triangles of consistent winding."""
    first = np.arange(len(strip) - 2)
    odd = first % 2
    return np.stack([strip[first], strip[first + 1 + odd], strip[first + 2 - odd]], axis=1)


def _convert_to_float64(points: np.ndarray | PointCloud) -> PointCloud:
    cloud = points if isinstance(points, PointCloud) else PointCloud(points)
    with np.errstate(invalid="ignore", over="ignore"):  # Corrupt binary data holds signalling NaNs.
        return PointCloud(np.require(cloud.points, np.float64, ["C", "W", "A"]), cloud.attributes, cloud.labels)


def _check_coordinate_range(vertices: np.ndarray, used_mask: np.ndarray | np.bool_) -> None:
    in_range = np.abs(vertices) <= MAX_COORDINATE
    if in_range.all():
        return
    for index in np.flatnonzero(~in_range.all(axis=1) & used_mask)[:1]:
        raise InputError(
            f"point {index + 1:,} is at {tuple(vertices[index].tolist())}, but coordinates must be finite numbers "
            f"within {MAX_COORDINATE:g}; fix or remove it"
        )


def _is_cloud_with_marker(used_mask: np.ndarray, face_count: int) -> bool:
    """Whether the faces are only a camera marker in a cloud, not a submesh that retains a scene's vertices."""
    if face_count > _MAX_AMBIGUOUS_FACES or (unused_count := np.count_nonzero(~used_mask)) < max(
        _MIN_CLOUD_POINTS, 20 * int(used_mask.sum())
    ):
        return False
    if face_count > _MAX_MARKER_FACES:
        raise InputError(
            f"it holds {face_count} faces and {unused_count:,} unreferenced points, and either could be the shape; "
            "remove the faces or the unused points"
        )
    return True


def triangulate_polygons(
    vertices: np.ndarray, vertex_indices: np.ndarray, polygon_sizes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return (m, 3) triangles and (m,) their polygon indices, which are None if every polygon is a triangle.

    The parameters are those of `make_mesh`.
    """
    for index in (vertex_indices.min(), vertex_indices.max()):
        if not 0 <= index < len(vertices):
            raise make_parse_error(
                f"a face uses vertex {index:,} (counting from 0), but there are {len(vertices):,} vertices"
            )
    if polygon_sizes is None or (polygon_sizes == 3).all():
        return vertex_indices.reshape(-1, 3), None
    if polygon_sizes.max() > MAX_POLYGON_CORNERS:
        raise InputError(
            f"a face has {polygon_sizes.max():,} corners, over the limit of {MAX_POLYGON_CORNERS:,}; export it "
            "as triangles"
        )
    polygon_sizes = polygon_sizes.astype(np.int64)
    triangle_counts = np.maximum(polygon_sizes - 2, 0)
    check_element_counts(face_count=int(triangle_counts.sum()))
    triangles = np.empty((triangle_counts.sum(), 3), np.int64)
    fill_polygon_triangles(vertices, vertex_indices.astype(np.int64).ravel(), polygon_sizes, triangles)
    return triangles, np.repeat(np.arange(len(polygon_sizes), dtype=np.int32), triangle_counts)


def _has_area(vertices: np.ndarray, faces: np.ndarray) -> bool:
    u, v = (vertices[faces[:, corner]] - vertices[faces[:, 0]] for corner in (1, 2))
    left, right = u * v[:, [1, 2, 0]], v * u[:, [1, 2, 0]]
    return bool((np.abs(left - right) > 1e-12 * np.abs(left)).any())


@dataclass(frozen=True)
class MeshInstances:
    """A mesh or a cloud, and the world transform of each of its instances.

    Attributes:
        vertices: (n, 3).
        triangles: (m, 3).
        transforms: (instances, 4, 4).
        polygons: (m,) the source polygon of each triangle; None if every polygon is a triangle.
        attributes: as `PointCloud.attributes`.
    """

    vertices: np.ndarray
    triangles: np.ndarray
    transforms: np.ndarray
    polygons: np.ndarray | None = None
    attributes: dict[str, np.ndarray] = field(default_factory=dict)


def check_instance_count(count: int) -> None:
    if count > MAX_INSTANCES:
        raise InputError(f"the scene has over {MAX_INSTANCES:,} instances, the limit; export a simpler one")


def merge_instances(meshes: Sequence[MeshInstances], up: str) -> Shape:
    """Merge all instances into one shape. A mirrored instance's winding is reversed, so its normals point outward."""
    check_element_counts(
        sum(len(mesh.vertices) * len(mesh.transforms) for mesh in meshes),
        sum(len(mesh.triangles) * len(mesh.transforms) for mesh in meshes),
    )
    vertices, faces, vertex_count = [np.empty((0, 3))], [np.empty((0, 3), np.int64)], 0
    for mesh in meshes:
        if mesh.triangles.size and not 0 <= mesh.triangles.min() <= mesh.triangles.max() < len(mesh.vertices):
            raise make_parse_error(f"a face uses a vertex beyond the {len(mesh.vertices):,} of its mesh")
        linear, translation = mesh.transforms[:, :3, :3], mesh.transforms[:, None, :3, 3]
        mirrored = np.linalg.det(linear)[:, None, None] < 0
        vertex_offsets = vertex_count + len(mesh.vertices) * np.arange(len(linear))[:, None, None]
        vertices.append((mesh.vertices @ linear.swapaxes(1, 2) + translation).reshape(-1, 3))
        faces.append((np.where(mirrored, mesh.triangles[:, [0, 2, 1]], mesh.triangles) + vertex_offsets).reshape(-1, 3))
        vertex_count += len(vertices[-1])
    cloud = PointCloud(np.concatenate(vertices), _merge_attributes(meshes))
    shape = make_mesh(cloud, np.concatenate(faces), allow_unreferenced_points=False)
    return replace(shape, polygons=_merge_polygon_indices(meshes), up=up)


def _merge_attributes(meshes: Sequence[MeshInstances]) -> dict[str, np.ndarray]:
    """Concatenate, over all instances, the attributes that every mesh has."""

    def transform_attribute(mesh: MeshInstances, name: str) -> np.ndarray:
        if name != "normal":
            return np.tile(mesh.attributes[name], (len(mesh.transforms), 1))
        # Normals transform by the inverse transpose.
        inverses = np.linalg.pinv(np.nan_to_num(mesh.transforms[:, :3, :3], posinf=0, neginf=0))
        return normalise_normals((mesh.attributes[name] @ inverses).reshape(-1, 3))

    names = [name for name in meshes[0].attributes if all(name in mesh.attributes for mesh in meshes)] if meshes else []
    return {name: np.concatenate([transform_attribute(mesh, name) for mesh in meshes]) for name in names}


def _merge_polygon_indices(meshes: Sequence[MeshInstances]) -> np.ndarray | None:
    if all(mesh.polygons is None for mesh in meshes):
        return None
    starts_face = [
        np.ones(len(mesh.triangles), bool) if mesh.polygons is None else np.diff(mesh.polygons, prepend=-1) > 0
        for mesh in meshes
    ]
    tiled = [np.tile(starts, len(mesh.transforms)) for starts, mesh in zip(starts_face, meshes, strict=True)]
    return np.cumsum(np.concatenate(tiled), dtype=np.int32) - 1
