"""Lofts, the parts of a man-made object: a polygonal section that is scaled and offset along an axis.

A loft is one float64 row. Its local coordinates span about [-1, 1] on three orthogonal half-axes, and its rings
(z, x scale, y scale, y offset) place copies of its section. Rings that turn back in z give hollow parts and tori.
"""

import math
from enum import IntEnum

import numpy as np

from v2gcli.geometry.jit import jit_helper, jit_inline, jit_kernel
from v2gcli.geometry.kernel_math import (
    Vector,
    add_vectors,
    cross,
    dot,
    normalise_vector,
    scale_vector,
    store_vector,
    subtract_vectors,
)
from v2gcli.geometry.primitives import solids
from v2gcli.geometry.primitives.solids import sample_uniform

MAX_CORNERS, MAX_RINGS = 24, 32
TYPE, INSTANCE, ROLE, CORNER_COUNT, RING_COUNT, CORNERS = range(12, 18)  # the frame occupies columns 0 to 11
RINGS = CORNERS + 2 * MAX_CORNERS
COLUMN_COUNT = RINGS + 4 * MAX_RINGS
# A DETAIL occludes nothing. A SOLID occludes, and can be a parent of other parts. A CUTTER is subtracted.
DETAIL, SOLID, CUTTER = 0.0, 1.0, 2.0
_MAX_TRIALS_PER_POINT = 20


# Enumerations, because numba compiles a function again for each integer constant that is passed to it.
class Section(IntEnum):
    SQUARE = 0
    CIRCLE = 1
    ROUNDED = 2
    POLYGON = 3
    OUTLINE = 4
    STEPPED = 5
    CORRUGATED = 6


class Profile(IntEnum):
    STRAIGHT = 0
    TAPERED = 1
    ELLIPSOID = 2
    WAVY = 3
    STEPPED = 4
    STREAMLINED = 5
    BOWED = 6
    SWEPT = 7
    TORUS = 8
    CONVEX = 9


@jit_inline
def get_frame(part: np.ndarray) -> tuple[Vector, Vector, Vector, Vector]:
    """The centre and the three half-axes."""
    centre, u = (part[0], part[1], part[2]), (part[3], part[4], part[5])
    return centre, u, (part[6], part[7], part[8]), (part[9], part[10], part[11])


@jit_helper
def set_frame(part: np.ndarray, centre: Vector, u: Vector, v: Vector, w: Vector) -> None:
    for axis in range(3):
        part[axis], part[3 + axis], part[6 + axis], part[9 + axis] = centre[axis], u[axis], v[axis], w[axis]


@jit_helper
def _add_corner(part: np.ndarray, x: float, y: float) -> None:
    column = CORNERS + 2 * int(part[CORNER_COUNT])
    part[column], part[column + 1] = x, y
    part[CORNER_COUNT] += 1


@jit_helper
def _add_ring(part: np.ndarray, z: float, x_scale: float, y_scale: float, y_offset: float) -> None:
    column = RINGS + 4 * int(part[RING_COUNT])
    part[column], part[column + 1], part[column + 2], part[column + 3] = z, x_scale, y_scale, y_offset
    part[RING_COUNT] += 1


@jit_inline
def _get_ring(part: np.ndarray, ring: int) -> tuple[float, float, float, float]:
    column = RINGS + 4 * ring
    return part[column], part[column + 1], part[column + 2], part[column + 3]


@jit_helper
def sample_section(state: np.ndarray, part: np.ndarray, section: Section) -> None:
    """Write a counter-clockwise polygon. All but STEPPED and CORRUGATED ones are symmetric in x."""
    part[CORNER_COUNT] = 0
    if section == Section.CORRUGATED:
        frequency, thickness = sample_uniform(state, 1.0, 16.0), sample_uniform(state, 0.02, 0.4)
        for corner in range(24):
            x = min(corner, 23 - corner) / 5.5 - 1
            _add_corner(part, x, (1 - thickness) * math.cos(frequency * x) + math.copysign(thickness, corner - 11.5))
        return
    if section == Section.STEPPED:
        _add_corner(part, -1.0, -1.0)
        _add_corner(part, 1.0, -1.0)
        step_count = int(sample_uniform(state, 2.0, 5.0))
        slope, right = max(0.0, sample_uniform(state, -0.3, 0.45)), 1.0
        if sample_uniform(state, 0.0, 1.0) < 0.15:  # equal steps
            step_count = int(sample_uniform(state, 3.0, 12.0))
            for step in range(step_count):
                _add_corner(part, 1 - 2 * step / step_count, 2 * (step + 1) / step_count - 1)
                _add_corner(part, 1 - 2 * (step + 1) / step_count, 2 * (step + 1) / step_count - 1)
            return
        highest = int(sample_uniform(state, 0.0, 1.0) * step_count)
        for step in range(step_count):
            left = -1.0 if step == step_count - 1 else right - (right + 1) * sample_uniform(state, 0.15, 0.7)
            height = 1.0 if step == highest else sample_uniform(state, -0.85, 0.6)
            inset = slope * (right - left) * (0.7 if step == highest else 0.15)
            _add_corner(part, right - inset, height)
            _add_corner(part, left + inset, height)
            right = left
        return
    count, power, radius, notch = 20, 1.0, 1.0, 0.0
    if section == Section.SQUARE:
        count, power = 4, 0.0
    elif section == Section.ROUNDED:
        power = sample_uniform(state, 0.15, 0.7)
    elif section == Section.POLYGON:
        count = int(sample_uniform(state, 3.0, 9.0))
        if sample_uniform(state, 0.0, 1.0) < 0.3:
            count, notch = 2 * count + 8, sample_uniform(state, 0.1, 0.5)
    second = third = fourth = 0.0
    if section == Section.OUTLINE:
        second, third = sample_uniform(state, -0.3, 0.3), sample_uniform(state, -0.2, 0.2)
        fourth = sample_uniform(state, -0.15, 0.15)
    for corner in range(count):
        angle = 2 * math.pi * (corner + (0.0 if notch else 0.5)) / count
        if section == Section.OUTLINE:
            radius = 0.9 + second * math.cos(2 * angle) + third * math.cos(3 * angle) + fourth * math.cos(4 * angle)
        x, y, scale = math.sin(angle), -math.cos(angle), radius - notch * (corner % 2)
        _add_corner(part, scale * math.copysign(abs(x) ** power, x), scale * math.copysign(abs(y) ** power, y))


@jit_helper
def sample_profile(state: np.ndarray, part: np.ndarray, profile: Profile) -> None:
    """Write the rings of a closed surface, and the nearest of the five primitive types. The section is set first."""
    part[RING_COUNT] = 0
    if profile == Profile.TORUS:
        _, u, _, w = get_frame(part)
        tube = min(0.45, math.sqrt(dot(w, w) / dot(u, u)))
        for ring in range(9):
            scale = 1 - tube + tube * math.cos(math.pi * ring / 4)
            _add_ring(part, math.sin(math.pi * (ring % 8) / 4), scale, scale, 0.0)
        part[TYPE] = solids.TORUS
        return
    part[TYPE] = solids.CONE
    if profile == Profile.STRAIGHT or profile == Profile.BOWED:
        part[TYPE] = solids.BOX if part[CORNER_COUNT] < 12 else solids.CYLINDER
    elif profile == Profile.ELLIPSOID or profile == Profile.STREAMLINED:
        part[TYPE] = solids.SPHERE
    a, b, c = sample_uniform(state, 0.0, 1.0), sample_uniform(state, 0.0, 1.0), sample_uniform(state, 0.0, 1.0)
    frequency, phase = sample_uniform(state, 1.0, 4.5), sample_uniform(state, 0.0, 2 * math.pi)
    count = 2 if profile == Profile.STRAIGHT or profile == Profile.TAPERED or profile == Profile.SWEPT else 12
    if profile == Profile.STEPPED:
        count = 2 * int(2 + 3 * a)
    scale, z = 1.0, -1.0
    _add_ring(part, -1.0, 0.0, 0.0, 0.0)
    for ring in range(count):
        t, y_factor, y_offset = ring / (count - 1), 1.0, 0.0
        if profile == Profile.STEPPED:
            if ring % 2 == 1:
                z = 1.0 if ring == count - 1 else z + (1 - z) * sample_uniform(state, 0.1, 0.75)
            elif ring > 0:
                scale = sample_uniform(state, 0.2, 1.0)
                z += (1 - z) * b * 0.4
        else:
            z = 2 * t - 1
        if profile == Profile.TAPERED:
            scale = 1 - (t if b < 0.5 else 1 - t) * min(1.0, 0.1 + a * a * 1.1)
        elif profile == Profile.SWEPT:
            scale, y_offset = 1 - t * (0.2 + 0.7 * a), t * (2.6 * b - 0.3)
        elif profile == Profile.ELLIPSOID:
            power = min(1.0, 0.2 + 1.3 * a)
            z = math.copysign(abs(math.cos(math.pi * t)) ** power, z)
            scale = abs(math.sin(math.pi * t)) ** power
        elif profile == Profile.CONVEX:
            arc = math.pi * max(0.5, 0.15 + 0.7 * c)
            z = 2 * (1 - math.cos(t * arc)) / (1 - math.cos(arc)) - 1
            scale = 0.7 * a + (1 - 0.7 * a) * math.sin(t * arc)
        elif profile == Profile.WAVY:
            wave = 0.5 + 0.5 * math.sin(frequency * z + phase)
            neck = 1 / (1 + math.exp((0.45 + 0.4 * c - t) * 18)) if b < 0.4 else 0.0
            scale = (1 - 0.75 * a * wave) * (1 - neck) + neck * (0.18 + 0.6 * b)
        elif profile == Profile.STREAMLINED:
            z = -math.cos(math.pi * t)
            scale = abs(math.sin(math.pi * t ** (0.7 + 0.6 * b))) ** (0.25 + a)
            y_factor = 1 - 0.45 * c * (0.5 + 0.5 * math.sin(frequency * z + phase))
            y_offset = (y_factor - 1) * scale
        elif profile == Profile.BOWED:
            y_offset = (z * z - 0.5) * (6 * a - 3) + b * b * math.sin(3 * frequency * z)
        _add_ring(part, z, scale, scale * y_factor, y_offset)
    _add_ring(part, 1.0, 0.0, 0.0, _get_ring(part, count)[3])
    part[RINGS + 3] = part[RINGS + 7]  # each cap has the y offset of its ring


@jit_helper
def open_top(part: np.ndarray, x_wall: float, y_wall: float, floor: float) -> None:
    """Replace the top cap by an inner surface, with wall and floor thicknesses in local units."""
    part[RING_COUNT] -= 1
    for ring in range(int(part[RING_COUNT]) - 1, -1, -1):
        z, x_scale, y_scale, y_offset = _get_ring(part, ring)
        _add_ring(part, max(z, floor - 1), max(0.0, x_scale - x_wall), max(0.0, y_scale - y_wall), y_offset)


@jit_helper
def count_enclosures(part: np.ndarray, point: Vector) -> int:
    """How many walls surround `point` at its z: odd inside the material, and 0 outside the outer wall."""
    centre, u, v, w = get_frame(part)
    offset = subtract_vectors(point, centre)
    z = dot(offset, w) / dot(w, w)
    if abs(z) >= 1:
        return 0
    x, y, count = dot(offset, u) / dot(u, u), dot(offset, v) / dot(v, v), 0
    if abs(x) > 1.5:
        return 0
    for ring in range(int(part[RING_COUNT]) - 1):
        low, high = _get_ring(part, ring), _get_ring(part, ring + 1)
        if (low[0] > z) == (high[0] > z):
            continue
        t = (z - low[0]) / (high[0] - low[0])
        section_x = x / (low[1] + t * (high[1] - low[1]) + 1e-12)
        section_y = (y - low[3] - t * (high[3] - low[3])) / (low[2] + t * (high[2] - low[2]) + 1e-12)
        end, crossings = CORNERS + 2 * int(part[CORNER_COUNT]), 0
        x0, y0 = part[end - 2], part[end - 1]
        for column in range(CORNERS, end, 2):
            x1, y1 = part[column], part[column + 1]
            if (y0 > section_y) != (y1 > section_y):
                crossings += section_x < x0 + (section_y - y0) * (x1 - x0) / (y1 - y0)
            x0, y0 = x1, y1
        count += crossings % 2
    return count


@jit_inline
def _get_vertex(part: np.ndarray, ring: int, corner: int) -> Vector:
    z, x_scale, y_scale, y_offset = _get_ring(part, ring)
    x, y = part[CORNERS + 2 * corner] * x_scale, part[CORNERS + 2 * corner + 1] * y_scale + y_offset
    centre, u, v, w = get_frame(part)
    return add_vectors(add_vectors(centre, scale_vector(u, x)), add_vectors(scale_vector(v, y), scale_vector(w, z)))


@jit_helper
def _get_triangle(part: np.ndarray, triangle: int) -> tuple[Vector, Vector, Vector]:
    """A vertex and the two edges from it, counter-clockwise from outside in a right-handed frame."""
    corner_count = int(part[CORNER_COUNT])
    ring, corner, upper = triangle // 2 // corner_count, triangle // 2 % corner_count, triangle % 2
    following = corner + 1 if corner + 1 < corner_count else 0
    first, second = (following, corner) if upper else (corner, following)
    origin = _get_vertex(part, ring + upper, first)
    along = subtract_vectors(_get_vertex(part, ring + upper, second), origin)
    return origin, along, subtract_vectors(_get_vertex(part, ring + 1 - upper, second), origin)


@jit_helper
def _is_visible(
    parts: np.ndarray, occluders: np.ndarray, part_index: int, point: Vector, normal: Vector, removes_hidden: bool
) -> bool:
    offset = scale_vector(normal, 1e-4)
    outside, inside = add_vectors(point, offset), subtract_vectors(point, offset)
    is_supported = parts[part_index, ROLE] != CUTTER
    # A cap is a triangle fan, which extends outside a concave section.
    is_cap = abs(dot(normal, normalise_vector(get_frame(parts[part_index])[3]))) > 1 - 1e-9
    if is_cap and is_supported and count_enclosures(parts[part_index], inside) % 2 == 0:
        return False
    for index in occluders:
        if index == part_index:
            continue
        if parts[index, ROLE] == CUTTER:
            if count_enclosures(parts[index], outside) % 2:
                return False
        elif parts[part_index, ROLE] == CUTTER:
            is_supported = is_supported or count_enclosures(parts[index], inside) % 2 == 1
        elif removes_hidden and count_enclosures(parts[index], outside) % 2:
            return False
    return is_supported


@jit_helper
def _search_sorted(sorted_values: np.ndarray, value: float) -> int:
    low, high = 0, len(sorted_values) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if sorted_values[middle] <= value else (low, middle)
    return low


@jit_kernel
def sample_surface(
    state: np.ndarray,
    parts: np.ndarray,
    removes_hidden: bool,
    points: np.ndarray,
    normals: np.ndarray,
    part_indices: np.ndarray,
) -> bool:
    """Fill (n, 3) `points` and `normals`, uniformly by area, and (n,) `part_indices`.

    With `removes_hidden`, no point is inside a SOLID part. Returns False if too little surface is left.
    """
    ends, occluders = np.empty(len(parts), np.float64), np.empty(len(parts), np.int64)
    triangle_count = occluder_count = 0
    for index in range(len(parts)):
        triangle_count += int(2 * parts[index, CORNER_COUNT] * (parts[index, RING_COUNT] - 1))
        ends[index], occluders[occluder_count] = triangle_count, index
        occluder_count += parts[index, ROLE] != DETAIL
    cumulative_areas, total, start = np.empty(triangle_count, np.float64), 0.0, 0
    for index in range(len(parts)):
        for triangle in range(int(ends[index]) - start):
            _, along, across = _get_triangle(parts[index], triangle)
            normal = cross(along, across)
            total += math.sqrt(dot(normal, normal))
            cumulative_areas[start + triangle] = total
        start = int(ends[index])
    accepted_count = np.int64(0)
    for _trial in range(_MAX_TRIALS_PER_POINT * len(points)):
        triangle = _search_sorted(cumulative_areas, sample_uniform(state, 0.0, total))
        part_index = _search_sorted(ends, float(triangle))
        part = parts[part_index]
        origin, along, across = _get_triangle(part, triangle - (int(ends[part_index - 1]) if part_index else 0))
        a, b = sample_uniform(state, 0.0, 1.0), sample_uniform(state, 0.0, 1.0)
        a, b = (1 - a, 1 - b) if a + b > 1 else (a, b)
        point = add_vectors(origin, add_vectors(scale_vector(along, a), scale_vector(across, b)))
        _, u, v, w = get_frame(part)
        is_flipped = (dot(cross(u, v), w) < 0) != (part[ROLE] == CUTTER)
        normal = scale_vector(normalise_vector(cross(along, across)), -1.0 if is_flipped else 1.0)
        if _is_visible(parts, occluders[:occluder_count], part_index, point, normal, removes_hidden):
            store_vector(points, accepted_count, point)
            store_vector(normals, accepted_count, normal)
            part_indices[accepted_count] = part_index
            accepted_count += 1
            if accepted_count == len(points):
                return True
    return False
