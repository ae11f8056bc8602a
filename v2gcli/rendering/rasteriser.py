"""Surface shading, and Z-buffer rasterisation of triangles and spheres with 2 x 2 samples per pixel.

A sample is one int64, so that the depth test is a maximum. From the top: 24 bits of inverse depth, 8 of part + 1, and
30 of colour, in three fields wide enough for a pixel's four samples to be summed in place. Background is 0.
"""

import math

import numpy as np

from v2gcli.geometry.cameras import CAMERA_DISTANCE
from v2gcli.geometry.jit import jit_inline, jit_kernel
from v2gcli.geometry.kernel_math import (
    Vector,
    add_vectors,
    cross,
    dot,
    load_vector,
    normalise_vector,
    rotate_vector,
    scale_vector,
    store_vector,
    subtract_vectors,
)

SHADINGS = ("grey", "depth", "normals", "axes")
SHADING_GREY, SHADING_DEPTH, SHADING_NORMALS, SHADING_AXES = range(4)
SHADING_CHANNELS = {"grey": 1, "depth": 3, "normals": 3, "axes": 3}

# In camera space. From above and to one side, so that no two faces of a box look alike.
LIGHT_DIRECTION = (-0.45, 0.65, 0.61)
# No surface is black, which is the background's colour.
_MIN_INTENSITY = 0.15


@jit_inline
def transform_to_camera(camera_rotation: np.ndarray, points: np.ndarray, point: int) -> Vector:
    """Transform `points[point]` to camera space, where depth is -z."""
    x, y, z = rotate_vector(camera_rotation, load_vector(points, point))
    return x, y, z - CAMERA_DISTANCE


@jit_inline
def orient_normal_to_camera(normal: Vector, position: Vector) -> Vector:
    """Flip `normal` to face the camera. Both vectors are in camera space."""
    return scale_vector(normal, -1.0 if dot(normal, position) > 0 else 1.0)


@jit_inline
def convert_depth_to_proximity(depth: float) -> float:
    """1 at the front of the unit sphere and 0 at its back."""
    return min(max((CAMERA_DISTANCE + 1 - depth) / 2, 0.0), 1.0)


@jit_inline
def _project_normal_on_axis(normal: Vector, camera_rotation: np.ndarray, axis: int) -> float:
    """Return a camera-space normal's component along a world axis."""
    return (
        normal[0] * camera_rotation[0, axis]
        + normal[1] * camera_rotation[1, axis]
        + normal[2] * camera_rotation[2, axis]
    )


@jit_inline
def _compute_axis_tint(normal: Vector, camera_rotation: np.ndarray, axis: int) -> float:
    """Return a tint that grows with the absolute cosine between `normal` and a world axis."""
    return min(0.25 + 0.75 * abs(_project_normal_on_axis(normal, camera_rotation, axis)), 1.0)


@jit_inline
def shade_surface(shading: int, normal: Vector, depth: float, camera_rotation: np.ndarray) -> Vector:
    """Three channels in [0, 1], of which grey uses the first, for a unit normal that faces the camera."""
    if shading == SHADING_NORMALS:
        return (1 + normal[0]) / 2, (1 + normal[1]) / 2, (1 + normal[2]) / 2
    shade = min(max(0.45 + 0.55 * dot(normal, LIGHT_DIRECTION), _MIN_INTENSITY), 1.0)
    if shading == SHADING_AXES:
        red = _compute_axis_tint(normal, camera_rotation, 0)
        green = _compute_axis_tint(normal, camera_rotation, 1)
        blue = _compute_axis_tint(normal, camera_rotation, 2)
        return scale_vector((red, green, blue), 0.4 + 0.6 * shade)
    return shade, convert_depth_to_proximity(depth), (1 + _project_normal_on_axis(normal, camera_rotation, 2)) / 2


NEAR_PLANE = 0.25
_DEPTH_SHIFT, _PART_SHIFT, _CHANNEL_BITS = 39, 30, 10
_INVERSE_DEPTH_UNIT = NEAR_PLANE * (2**24 - 2)
_COLOUR_MASK = 2**_PART_SHIFT - 1


@jit_inline
def _pack_colour_and_label(colour: Vector, label: int) -> int:
    red, green, blue = int(colour[0] * 255 + 0.5), int(colour[1] * 255 + 0.5), int(colour[2] * 255 + 0.5)
    return red | green << _CHANNEL_BITS | blue << 2 * _CHANNEL_BITS | int(np.int64(label)) << _PART_SHIFT


@jit_inline
def _project_to_screen(position: Vector, focal: float, width: int) -> Vector:
    """Column and row, with samples at whole numbers, and the inverse depth in the buffer's units."""
    inverse, middle = -1 / position[2], (width - 1) / 2
    return middle + position[0] * focal * inverse, middle - position[1] * focal * inverse, inverse * _INVERSE_DEPTH_UNIT


@jit_inline
def _ceil_to_sample_index(coordinate: float, width: int) -> int:
    return math.ceil(min(max(coordinate, 0.0), float(width)))


@jit_inline
def _rasterise_triangle(samples: np.ndarray, a: Vector, b: Vector, c: Vector, payload: int) -> None:
    """Each edge is walked from its upper end, so triangles that share it leave no crack."""
    width = len(samples)
    if a[1] > b[1]:
        a, b = b, a
    if b[1] > c[1]:
        b, c = c, b
    if a[1] > b[1]:
        a, b = b, a
    ab, ac, bc = subtract_vectors(b, a), subtract_vectors(c, a), subtract_vectors(c, b)
    plane = cross(ab, ac)
    if plane[2] == 0:
        return
    per_column, per_row = -plane[0] / plane[2], -plane[1] / plane[2]
    long_slope, upper_slope, lower_slope = ac[0] / ac[1], ab[0] / ab[1], bc[0] / bc[1]
    for row in range(_ceil_to_sample_index(a[1], width), _ceil_to_sample_index(c[1], width)):
        long_edge = a[0] + (row - a[1]) * long_slope
        short_edge = a[0] + (row - a[1]) * upper_slope if row < b[1] else b[0] + (row - b[1]) * lower_slope
        first = _ceil_to_sample_index(min(long_edge, short_edge), width)
        end = _ceil_to_sample_index(max(long_edge, short_edge), width)
        if first < end:
            # Fixed point, with the fraction in the bits that the payload then takes over.
            inverse = int((a[2] + (row - a[1]) * per_row + (first - a[0]) * per_column) * 2.0**_DEPTH_SHIFT)
            step = int(min(max(per_column, -(2.0**23)), 2.0**23) * 2.0**_DEPTH_SHIFT)
            for column in range(np.uint64(first), np.uint64(end)):
                samples[row, column] = max(samples[row, column], inverse >> _DEPTH_SHIFT << _DEPTH_SHIFT | payload)
                inverse += step


@jit_kernel
def _rasterise_clipped_triangle(
    samples: np.ndarray, corners: tuple[Vector, Vector, Vector], focal: float, payload: int
) -> None:
    """Draw the part of a camera-space triangle that lies beyond the near plane."""
    polygon = np.empty((4, 3))
    count = 0
    for corner in range(3):
        start, end = corners[corner], corners[(corner + 1) % 3]
        if start[2] <= -NEAR_PLANE:
            store_vector(polygon, count, _project_to_screen(start, focal, len(samples)))
            count += 1
        if (start[2] <= -NEAR_PLANE) != (end[2] <= -NEAR_PLANE):
            crossing = add_vectors(
                start, scale_vector(subtract_vectors(end, start), (-NEAR_PLANE - start[2]) / (end[2] - start[2]))
            )
            store_vector(polygon, count, _project_to_screen(crossing, focal, len(samples)))
            count += 1
    for corner in range(2, count):
        _rasterise_triangle(
            samples, load_vector(polygon, 0), load_vector(polygon, corner - 1), load_vector(polygon, corner), payload
        )


@jit_kernel
def compute_face_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """(faces, 3) unit normals, by the right-hand rule."""
    normals = np.empty((len(faces), 3))
    for face in range(len(faces)):
        i, j, k = faces[face, 0], faces[face, 1], faces[face, 2]
        a, b, c = load_vector(vertices, i), load_vector(vertices, j), load_vector(vertices, k)
        store_vector(normals, face, normalise_vector(cross(subtract_vectors(b, a), subtract_vectors(c, a))))
    return normals


@jit_inline
def _is_between_samples(a: float, b: float, c: float) -> bool:
    return np.ceil(min(a, b, c)) == np.ceil(max(a, b, c))


@jit_kernel
def rasterise_triangles(
    samples: np.ndarray,
    vertices: np.ndarray,
    faces: np.ndarray,
    normals: np.ndarray,
    labels: np.ndarray,
    camera_rotation: np.ndarray,
    focal: float,
    shading: int,
) -> None:
    """Draw both sides of each face, flat-shaded, into (width, width) samples."""
    positions, screen = np.empty((len(vertices), 3)), np.empty((len(vertices), 3))
    for vertex in range(len(vertices)):
        store_vector(positions, vertex, transform_to_camera(camera_rotation, vertices, vertex))
        store_vector(screen, vertex, _project_to_screen(load_vector(positions, vertex), focal, len(samples)))
    for face in range(len(faces)):
        i, j, k = faces[face, 0], faces[face, 1], faces[face, 2]
        a, b, c = load_vector(screen, i), load_vector(screen, j), load_vector(screen, k)
        is_unclipped = max(positions[i, 2], positions[j, 2], positions[k, 2]) <= -NEAR_PLANE
        if is_unclipped and (_is_between_samples(a[0], b[0], c[0]) or _is_between_samples(a[1], b[1], c[1])):
            continue
        normal = orient_normal_to_camera(
            rotate_vector(camera_rotation, load_vector(normals, face)), load_vector(positions, i)
        )
        payload = _pack_colour_and_label(
            shade_surface(shading, normal, -positions[i, 2], camera_rotation), labels[face]
        )
        if is_unclipped:
            _rasterise_triangle(samples, a, b, c, payload)
        else:
            corners = load_vector(positions, i), load_vector(positions, j), load_vector(positions, k)
            _rasterise_clipped_triangle(samples, corners, focal, payload)


@jit_kernel
def rasterise_spheres(
    samples: np.ndarray,
    points: np.ndarray,
    radius: float,
    labels: np.ndarray,
    camera_rotation: np.ndarray,
    focal: float,
    shading: int,
) -> None:
    """Draw a shaded sphere at each point, into (width, width) samples."""
    width = len(samples)
    for point in range(len(points)):
        position = transform_to_camera(camera_rotation, points, point)
        depth = -position[2]
        if depth < NEAR_PLANE + radius:
            continue
        x, y, inverse_depth = _project_to_screen(position, focal, width)
        # Never so small as to fall between samples.
        screen_radius = max(radius * focal / depth, 0.75)
        depth_range = inverse_depth * radius / depth
        for row in range(
            _ceil_to_sample_index(y - screen_radius, width), _ceil_to_sample_index(y + screen_radius, width)
        ):
            up = (y - row) / screen_radius
            half_chord = screen_radius * math.sqrt(max(1 - up * up, 0.0))
            for column in range(
                _ceil_to_sample_index(x - half_chord, width), _ceil_to_sample_index(x + half_chord, width)
            ):
                if samples[row, column] >> _DEPTH_SHIFT > inverse_depth + depth_range:
                    continue
                right = (column - x) / screen_radius
                forward = math.sqrt(max(1 - up * up - right * right, 0.0))
                payload = _pack_colour_and_label(
                    shade_surface(shading, (right, up, forward), depth, camera_rotation), labels[point]
                )
                samples[row, column] = max(
                    samples[row, column], int(inverse_depth + depth_range * forward) << _DEPTH_SHIFT | payload
                )


@jit_inline
def _decode_proximity(sample: int) -> float:
    return convert_depth_to_proximity(_INVERSE_DEPTH_UNIT / (sample >> _DEPTH_SHIFT))


@jit_kernel
def resolve_samples(samples: np.ndarray, shading: int, colour: np.ndarray, parts: np.ndarray) -> None:
    """Average `samples` into a black (size, size, channels) image, and clear them. The nearest gives the part."""
    for row in range(len(colour)):
        for column in range(len(colour)):
            y, x = 2 * row, 2 * column
            a, b, c, d = samples[y, x], samples[y, x + 1], samples[y + 1, x], samples[y + 1, x + 1]
            if a | b | c | d == 0:
                continue
            samples[y, x] = samples[y, x + 1] = samples[y + 1, x] = samples[y + 1, x + 1] = 0
            total = (a & _COLOUR_MASK) + (b & _COLOUR_MASK) + (c & _COLOUR_MASK) + (d & _COLOUR_MASK)
            for channel in range(colour.shape[2]):
                colour[row, column, channel] = ((total >> channel * _CHANNEL_BITS & 2**_CHANNEL_BITS - 1) + 2) >> 2
            if shading == SHADING_DEPTH:
                proximity = _decode_proximity(a) + _decode_proximity(b) + _decode_proximity(c) + _decode_proximity(d)
                colour[row, column, 1] = int(proximity * (255 / 4) + 0.5)
            parts[row, column] = max(a, b, c, d) >> _PART_SHIFT & 255
