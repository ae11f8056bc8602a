"""An assembly of lofts, and the basic steps that build one: sampling sizes, adding parts and copying them."""

import math
from typing import NamedTuple

import numpy as np

from v2gcli.geometry.jit import jit_helper
from v2gcli.geometry.kernel_math import (
    Vector,
    add_vectors,
    cross,
    dot,
    normalise_vector,
    scale_vector,
    subtract_vectors,
)
from v2gcli.geometry.primitives import lofts
from v2gcli.geometry.primitives.lofts import DETAIL, ROLE, SOLID, Profile, Section
from v2gcli.geometry.primitives.solids import sample_uniform

X, Y, Z = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)


class Assembly(NamedTuple):
    """A random state, (capacity, COLUMN_COUNT) lofts, and the (1,) number in use. The last row absorbs overflow."""

    state: np.ndarray
    parts: np.ndarray
    size: np.ndarray


class Face(NamedTuple):
    """A side of a parent's bounding box: unit vectors, and the box's half-extents along them. `v` is Z if it can be."""

    parent: int
    centre: Vector
    u: Vector
    v: Vector
    normal: Vector
    width: float
    height: float
    depth: float


@jit_helper
def sample_size(assembly: Assembly, low: float, high: float) -> float:
    """Log-uniform between `low` and `high`."""
    return low * (high / low) ** sample_uniform(assembly.state, 0.0, 1.0)


@jit_helper
def sample_flag(assembly: Assembly, probability: float) -> bool:
    return sample_uniform(assembly.state, 0.0, 1.0) < probability


@jit_helper
def sample_direction(assembly: Assembly, mean: Vector, jitter: float) -> Vector:
    x, y = sample_uniform(assembly.state, -jitter, jitter), sample_uniform(assembly.state, -jitter, jitter)
    return normalise_vector(add_vectors(mean, (x, y, sample_uniform(assembly.state, -jitter, jitter))))


@jit_helper
def sample_extent(assembly: Assembly, limit: float) -> tuple[float, float]:
    """A half-extent, and an offset as a fraction of `limit`: full, centred, flush with an edge, or anywhere."""
    if sample_flag(assembly, 0.35):
        return limit * (1.0 if sample_flag(assembly, 0.7) else sample_size(assembly, 1.0, 1.5)), 0.0
    fraction, choice = sample_size(assembly, 0.12, 0.9), sample_uniform(assembly.state, -1.0, 1.0)
    offset = 0.0 if abs(choice) < 0.55 else math.copysign(1.0, choice) if abs(choice) < 0.9 else 10 * choice % 2 - 1
    return limit * fraction, offset * (1 - fraction)


@jit_helper
def get_face(assembly: Assembly, parent: int, normal: Vector) -> Face:
    centre, a, b, c = lofts.get_frame(assembly.parts[parent])
    u, v = Y if normal[0] else X, Y if normal[2] else Z
    width = abs(dot(a, u)) + abs(dot(b, u)) + abs(dot(c, u))
    height = abs(dot(a, v)) + abs(dot(b, v)) + abs(dot(c, v))
    depth = abs(dot(a, normal)) + abs(dot(b, normal)) + abs(dot(c, normal))
    return Face(parent, add_vectors(centre, scale_vector(normal, depth)), u, v, normal, width, height, depth)


@jit_helper
def get_face_point(face: Face, a: float, b: float, elevation: float) -> Vector:
    """The point `elevation` above face coordinates (`a`, `b`), which span [-1, 1]."""
    offset = add_vectors(scale_vector(face.u, a * face.width), scale_vector(face.v, b * face.height))
    return add_vectors(add_vectors(face.centre, offset), scale_vector(face.normal, elevation))


@jit_helper
def find_contact(assembly: Assembly, face: Face, a: float, b: float) -> Vector:
    """The parent's surface below face coordinates (`a`, `b`), which move inwards while they miss it."""
    for shrink in range(6):
        for step in range(24):
            point = get_face_point(face, a * (1 - shrink / 6), b * (1 - shrink / 6), -face.depth * (step / 16 + 0.001))
            if lofts.count_enclosures(assembly.parts[face.parent], point):
                return point
    return get_face_point(face, 0.0, 0.0, -face.depth)


@jit_helper
def _append_row(assembly: Assembly) -> int:
    assembly.size[0] = min(assembly.size[0] + 1, len(assembly.parts))
    return assembly.size[0] - 1


@jit_helper
def add_loft(
    assembly: Assembly, start: Vector, end: Vector, width: float, height: float, section: Section, profile: Profile
) -> int:
    """Append a DETAIL from `start` to `end`, with `width` along X where possible, and return its row."""
    row, w = _append_row(assembly), scale_vector(subtract_vectors(end, start), 0.5)
    part, axis = assembly.parts[row], normalise_vector(w)
    reference = Y if abs(axis[0]) > 0.8 else X
    u = normalise_vector(subtract_vectors(reference, scale_vector(axis, dot(reference, axis))))
    v = cross(axis, u)
    signed_height = math.copysign(height, v[2] + 0.01 * v[1])
    lofts.set_frame(part, add_vectors(start, w), scale_vector(u, width), scale_vector(v, signed_height), w)
    lofts.sample_section(assembly.state, part, section)
    lofts.sample_profile(assembly.state, part, profile)
    part[ROLE] = DETAIL
    return row


@jit_helper
def add_rod(assembly: Assembly, start: Vector, end: Vector, radius: float, section: Section) -> None:
    add_loft(assembly, start, end, radius, radius, section, Profile.STRAIGHT)


@jit_helper
def add_ellipsoid(assembly: Assembly, start: Vector, end: Vector, radius: float) -> None:
    add_loft(assembly, start, end, radius, radius, Section.CIRCLE, Profile.ELLIPSOID)


@jit_helper
def add_tube_segment(assembly: Assembly, start: Vector, end: Vector, radius: float) -> None:
    """A cylinder whose caps are degenerate."""
    part = assembly.parts[add_loft(assembly, start, end, radius, radius, Section.CIRCLE, Profile.STRAIGHT)]
    part[lofts.RINGS + 1] = part[lofts.RINGS + 2] = 1.0
    part[lofts.RING_COUNT] -= 1


@jit_helper
def sample_rod_section(assembly: Assembly) -> Section:
    return Section.SQUARE if sample_flag(assembly, 0.55) else Section.CIRCLE


@jit_helper
def add_solid(
    assembly: Assembly, start: Vector, end: Vector, width: float, height: float, curved_probability: float
) -> int:
    """Append a SOLID of a random form, which is a plain box with probability 1 - `curved_probability`."""
    section, profile = Section.SQUARE, Profile.STRAIGHT
    if sample_flag(assembly, curved_probability):
        choice = sample_uniform(assembly.state, 0.0, 1.0)
        if height < 0.15 * width and choice > 0.8:
            section = Section.CORRUGATED
        elif choice < 0.2:
            section = Section.STEPPED if choice < 0.09 else Section.OUTLINE if choice < 0.15 else Section.POLYGON
        elif choice < 0.34:
            profile = Profile.TAPERED if choice < 0.27 else Profile.BOWED
        elif choice < 0.62:
            section, profile = Section.ROUNDED, Profile.ELLIPSOID if choice < 0.48 else Profile.STRAIGHT
        else:
            section = Section.CIRCLE
            if choice > 0.78:
                profile = Profile.TAPERED if choice < 0.86 else Profile.WAVY if choice < 0.92 else Profile.ELLIPSOID
            if 0.5 < width / height < 2:
                width = height = min(width, height)
    row = add_loft(assembly, start, end, width, height, section, profile)
    part = assembly.parts[row]
    if profile == Profile.BOWED and height > 0.2 * width:
        lofts.sample_profile(assembly.state, part, Profile.STRAIGHT)
    if profile == Profile.STRAIGHT and min(width, height) > 0.2 and sample_flag(assembly, 0.25 * curved_probability):
        wall = sample_size(assembly, 0.03, 0.3)
        lofts.open_top(part, wall, wall * min(2.0, width / height), 2 * wall)
    part[ROLE] = SOLID
    return row


@jit_helper
def _transform_vector(vector: Vector, scale: Vector, angle: float) -> Vector:
    x, y, cos, sin = vector[0] * scale[0], vector[1] * scale[1], math.cos(angle), math.sin(angle)
    return cos * x - sin * y, sin * x + cos * y, vector[2] * scale[2]


@jit_helper
def copy_parts(assembly: Assembly, first: int, last: int, scale: Vector, angle: float, shift: Vector) -> None:
    """Append copies of parts `first` to `last` - 1: scaled, rotated about Z by `angle`, and then shifted."""
    for index in range(first, last):
        part = assembly.parts[_append_row(assembly)]
        for column in range(len(part)):
            part[column] = assembly.parts[index, column]
        centre, u, v, w = lofts.get_frame(part)
        u, v = _transform_vector(u, scale, angle), _transform_vector(v, scale, angle)
        centre = add_vectors(_transform_vector(centre, scale, angle), shift)
        lofts.set_frame(part, centre, u, v, _transform_vector(w, scale, angle))


@jit_helper
def repeat_in_row(assembly: Assembly, first: int, count: float, step: Vector) -> None:
    last = assembly.size[0]
    for copy in range(1, int(count)):
        copy_parts(assembly, first, last, (1.0, 1.0, 1.0), 0.0, scale_vector(step, float(copy)))


@jit_helper
def repeat_radially(assembly: Assembly, first: int, count: float, centre: Vector) -> None:
    """Repeat the parts from `first` about the vertical through `centre`, int(`count`) times in all."""
    last, scale = assembly.size[0], (1.0, 1.0, 1.0)
    for copy in range(1, int(count)):
        angle = 2 * math.pi * copy / int(count)
        copy_parts(
            assembly, first, last, scale, angle, subtract_vectors(centre, _transform_vector(centre, scale, angle))
        )


@jit_helper
def mirror_parts(assembly: Assembly, first: int, normal: Vector, centre: Vector) -> None:
    """Reflect the parts from `first` in the plane through `centre` whose `normal` is X, Y or Z."""
    scale = subtract_vectors((1.0, 1.0, 1.0), scale_vector(normal, 2.0))
    copy_parts(assembly, first, assembly.size[0], scale, 0.0, scale_vector(normal, 2 * dot(normal, centre)))
