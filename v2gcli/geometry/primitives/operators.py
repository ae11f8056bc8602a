"""Generic construction operators, each of which adds lofts to a face of an assembly's existing part."""

import math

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
from v2gcli.geometry.primitives.assembly import (
    Assembly,
    Face,
    Y,
    Z,
    add_ellipsoid,
    add_loft,
    add_rod,
    add_solid,
    add_tube_segment,
    find_contact,
    get_face_point,
    mirror_parts,
    repeat_in_row,
    repeat_radially,
    sample_direction,
    sample_extent,
    sample_flag,
    sample_rod_section,
    sample_size,
)
from v2gcli.geometry.primitives.lofts import CUTTER, ROLE, Profile, Section
from v2gcli.geometry.primitives.solids import sample_uniform


@jit_helper
def add_block(assembly: Assembly, face: Face) -> None:
    """A solid, plate or rod against the face, sometimes repeated in a row or as steps."""
    (width, a), (height, b) = sample_extent(assembly, face.width), sample_extent(assembly, face.height)
    median_extent = max(min(face.width, face.height), min(max(face.width, face.height), face.depth))
    length, first = sample_size(assembly, 0.04, 1.3) * min(1.0, 2 * median_extent), assembly.size[0]
    start = get_face_point(
        face, a, b, dot(subtract_vectors(find_contact(assembly, face, a, b), face.centre), face.normal)
    )
    add_solid(assembly, start, add_vectors(start, scale_vector(face.normal, length)), width, height, 0.45)
    if sample_flag(assembly, 0.1) and length < 0.4:
        step = add_vectors(
            scale_vector(face.normal, length * sample_size(assembly, 1.0, 2.0)), scale_vector(face.v, height)
        )
        repeat_in_row(assembly, first, sample_size(assembly, 2.0, 10.0), step)
    elif a != 0 and width < 0.35 * face.width:
        count = int(sample_uniform(assembly.state, 1.0, 5.0))
        repeat_in_row(assembly, first, float(count), scale_vector(face.u, -2 * a * face.width / max(1, count - 1)))


@jit_helper
def add_supports(assembly: Assembly, face: Face) -> None:
    """Rods at the face's corners, or slabs at two sides, with optional braces and a second plate."""
    length, radius, first = sample_size(assembly, 0.15, 2.0), sample_size(assembly, 0.025, 0.11), assembly.size[0]
    if face.depth < 0.25:
        length = sample_uniform(assembly.state, 0.5, 1.9)
    radius = min(radius, 0.4 * face.width, 0.4 * face.height)
    inset = 1.0 if sample_flag(assembly, 0.6) else sample_uniform(assembly.state, 0.65, 1.0)
    a, b, section = inset - radius / face.width, inset - radius / face.height, sample_rod_section(assembly)
    level = length * sample_uniform(assembly.state, 0.4, 0.97)
    if sample_flag(assembly, 0.3):
        width = radius * 0.6 if sample_flag(assembly, 0.6) else face.width * sample_size(assembly, 0.15, 0.4)
        a = inset - width / face.width
        start, end = get_face_point(face, a, 0.0, 0.0), get_face_point(face, a, 0.0, length)
        add_solid(assembly, start, end, width, face.height * inset, 0.15)
        if width < 2 * radius or sample_flag(assembly, 0.5):
            mirror_parts(assembly, first, face.u, face.centre)
        else:
            start, end = get_face_point(face, -0.95, 0.0, 0.0), get_face_point(face, -0.95, 0.0, length)
            add_solid(assembly, start, end, 0.05 * face.width, face.height * inset, 0.0)
    else:
        start, splay = find_contact(assembly, face, a, b), max(0.0, sample_uniform(assembly.state, -0.5, 0.3))
        outward = add_vectors(scale_vector(face.u, splay * length), scale_vector(face.v, splay * length))
        end = add_vectors(add_vectors(start, outward), scale_vector(face.normal, length))
        choice = sample_uniform(assembly.state, 0.0, 1.0)
        profile = Profile.STRAIGHT if choice < 0.7 else Profile.TAPERED if choice < 0.85 else Profile.WAVY
        add_loft(assembly, start, end, radius, radius, section, profile)
        joint = add_vectors(start, scale_vector(subtract_vectors(end, start), level / length))
        for axis in (face.u, face.v):
            if sample_flag(assembly, 0.28):
                middle = subtract_vectors(joint, scale_vector(axis, dot(axis, subtract_vectors(joint, face.centre))))
                add_rod(assembly, joint, middle, 0.7 * radius, section)
        mirror_parts(assembly, first, face.u, face.centre)
        mirror_parts(assembly, first, face.v, face.centre)
    if sample_flag(assembly, 0.2):
        start, end = get_face_point(face, 0.0, 0.0, level), get_face_point(face, 0.0, 0.0, level + 0.04)
        add_solid(assembly, start, end, face.width * inset, face.height * inset, 0.0)


@jit_helper
def add_column(assembly: Assembly, face: Face) -> None:
    """A central rod that ends in a solid, an open shell or radial spokes."""
    length, radius = sample_size(assembly, 0.25, 2.5), sample_size(assembly, 0.03, 0.2)
    start, end = find_contact(assembly, face, 0.0, 0.0), get_face_point(face, 0.0, 0.0, length)
    profile = Profile.STRAIGHT if sample_flag(assembly, 0.65) else Profile.WAVY
    add_loft(assembly, start, end, radius, radius, Section.CIRCLE, profile)
    extent, first = max(face.width, face.height, 0.4) * sample_uniform(assembly.state, 0.4, 1.1), assembly.size[0]
    if face.normal[2] and sample_flag(assembly, 0.3):
        tip = add_vectors(end, (0.0, extent, face.normal[2] * extent * sample_size(assembly, 0.03, 1.2)))
        add_rod(assembly, end, tip, min(radius, 0.05), sample_rod_section(assembly))
        repeat_radially(assembly, first, sample_uniform(assembly.state, 3.0, 6.5), end)
    elif face.normal[2] >= 0 and sample_flag(assembly, 0.5):
        tip = add_vectors(end, scale_vector(face.normal, extent * sample_size(assembly, 0.6, 1.8)))
        part = assembly.parts[add_loft(assembly, tip, end, extent, extent, Section.CIRCLE, Profile.TAPERED)]
        lofts.open_top(part, 0.02, 0.02, 0.02)
    else:
        tip = add_vectors(end, scale_vector(face.normal, sample_size(assembly, 0.03, 0.2)))
        add_solid(assembly, end, tip, extent, extent * min(1.0, sample_size(assembly, 0.5, 2.0)), 0.75)


@jit_helper
def _add_panel(assembly: Assembly, start: Vector, end: Vector, span: Vector, thickness: float) -> None:
    """A plate or a lattice from `start` to `end`, whose half-span `span` is along X or Y."""
    length, first = math.sqrt(dot(span, span)), assembly.size[0]
    if thickness > 0.07 or sample_flag(assembly, 0.6):
        width, height = (length, thickness) if span[0] else (thickness, length)
        add_solid(assembly, start, end, width, height, 0.35 if span[0] else 0.2)
        return
    section, bar_count = sample_rod_section(assembly), int(sample_size(assembly, 2.0, 10.0))
    add_rod(assembly, subtract_vectors(start, span), subtract_vectors(end, span), thickness * 0.7, section)
    repeat_in_row(assembly, first, float(bar_count), scale_vector(span, 2 / (bar_count - 1)))
    first, rail_count = assembly.size[0], sample_size(assembly, 1.0, 7.0 if bar_count < 4 else 3.0)
    width = thickness * sample_size(assembly, 0.7, 3.0)
    add_loft(
        assembly, subtract_vectors(end, span), add_vectors(end, span), thickness * 0.7, width, section, Profile.STRAIGHT
    )
    repeat_in_row(assembly, first, rail_count, scale_vector(subtract_vectors(start, end), 1 / rail_count))


@jit_helper
def add_walls(assembly: Assembly, face: Face) -> None:
    """Panels along one to four edges of a horizontal face."""
    thickness = min(sample_size(assembly, 0.025, 0.22), 0.4 * face.width, 0.4 * face.height)
    length, lean = sample_uniform(assembly.state, 0.3, 1.9), max(0.0, sample_uniform(assembly.state, -0.35, 0.35))
    b = 1 - thickness / face.height
    start, end = get_face_point(face, 0.0, b, 0.0), get_face_point(face, 0.0, b + lean * length / face.height, length)
    _add_panel(assembly, start, end, scale_vector(face.u, face.width), thickness)
    if sample_flag(assembly, 0.2):
        end = get_face_point(face, 0.0, -b, length * min(1.0, sample_size(assembly, 0.2, 1.5)))
        _add_panel(assembly, get_face_point(face, 0.0, -b, 0.0), end, scale_vector(face.u, face.width), thickness)
    if sample_flag(assembly, 0.45):
        a, first = 1 - thickness / face.width, assembly.size[0]
        end = get_face_point(face, a, 0.0, length * min(1.0, sample_size(assembly, 0.3, 1.1)))
        _add_panel(assembly, get_face_point(face, a, 0.0, 0.0), end, scale_vector(face.v, face.height), thickness)
        mirror_parts(assembly, first, face.u, face.centre)


@jit_helper
def add_dividers(assembly: Assembly, face: Face, wall: float) -> None:
    """Parallel or crossing plates in a container that is open at `face`."""
    for is_vertical in (False, True):
        count, first = int(sample_size(assembly, 1.0, 4.0 if is_vertical else 8.0) + 0.4), assembly.size[0]
        if count > 1:
            a, b = (2 / count - 1, 0.0) if is_vertical else (0.0, 2 / count - 1)
            width, height = (wall, face.height) if is_vertical else (face.width, wall)
            start, end = get_face_point(face, a, b, -2 * face.depth), get_face_point(face, a, b, 0.0)
            add_loft(assembly, start, end, width, height, Section.SQUARE, Profile.STRAIGHT)
            step = scale_vector(face.u, face.width) if is_vertical else scale_vector(face.v, face.height)
            repeat_in_row(assembly, first, count - 1.0, scale_vector(step, 2 / count))


@jit_helper
def add_grid(assembly: Assembly, face: Face, role: float) -> None:
    """A grid of small protrusions, or with `role` CUTTER of holes or pockets."""
    limit = 3.5 if role == CUTTER else 5.0 if sample_flag(assembly, 0.8) else 10.0
    columns, rows, first = (
        int(sample_size(assembly, 1.0, limit)),
        int(sample_size(assembly, 1.0, limit)),
        assembly.size[0],
    )
    coverage, fill = sample_uniform(assembly.state, 0.7, 0.97), sample_uniform(assembly.state, 0.3, 0.95)
    width, height = fill * coverage * face.width / columns, fill * coverage * face.height / rows
    section = Section.SQUARE if sample_flag(assembly, 0.6) else Section.ROUNDED
    if sample_flag(assembly, 0.4 if role == CUTTER else 0.2):
        section, width, height = Section.CIRCLE, min(width, height), min(width, height)
    a, b = coverage * (1 / columns - 1), coverage * (1 / rows - 1)
    low, high = -0.01, sample_size(assembly, 0.015, 0.12)
    if role == CUTTER:
        low, high = -face.depth * sample_size(assembly, 0.3, 3.0), 0.01
        if sample_flag(assembly, 0.25) and rows == 1:
            b = math.copysign(1.0, sample_uniform(assembly.state, -1.0, 1.0))
    start, end = get_face_point(face, a, b, low), get_face_point(face, a, b, high)
    assembly.parts[add_loft(assembly, start, end, width, height, section, Profile.STRAIGHT), ROLE] = role
    repeat_in_row(assembly, first, float(columns), scale_vector(face.u, 2 * coverage * face.width / columns))
    repeat_in_row(assembly, first, float(rows), scale_vector(face.v, 2 * coverage * face.height / rows))


@jit_helper
def add_discs(assembly: Assembly, face: Face) -> None:
    """A row of discs or tori along the lower edge of a vertical face."""
    radius, first = face.width * sample_size(assembly, 0.13, 0.4), assembly.size[0]
    thickness, a = radius * sample_size(assembly, 0.08, 0.45), -sample_uniform(assembly.state, 0.55, 0.8)
    start = get_face_point(face, a, -1.0, -min(face.depth + thickness, 1.6 * thickness))
    profile = Profile.STRAIGHT if sample_flag(assembly, 0.6) else Profile.TORUS
    end = add_vectors(start, scale_vector(face.normal, 2 * thickness))
    add_loft(assembly, start, end, radius, radius, Section.CIRCLE, profile)
    count = 2.0 if sample_flag(assembly, 0.8) else 3.0
    repeat_in_row(assembly, first, count, scale_vector(face.u, -2 * a * face.width / (count - 1)))


@jit_helper
def add_fins(assembly: Assembly, face: Face) -> None:
    """A tapered, swept plate whose chord is along Y, sometimes with a streamlined solid on it."""
    span, position = sample_uniform(assembly.state, 0.3, 1.25), sample_uniform(assembly.state, -0.35, 0.35)
    if face.normal[2] or sample_flag(assembly, 0.35):
        span, position = 0.4 * span, sample_uniform(assembly.state, 0.65, 0.85)
    a, b = (0.0, position) if face.normal[2] else (position, 0.0)
    start, chord = get_face_point(face, a, b, -face.depth), span * sample_size(assembly, 0.12, 0.5)
    w = scale_vector(
        normalise_vector(add_vectors(face.normal, scale_vector(Z, sample_uniform(assembly.state, -0.05, 0.2)))),
        (span + face.depth) / 2,
    )
    part = assembly.parts[
        add_loft(assembly, start, add_vectors(start, w), 1.0, 1.0, sample_rod_section(assembly), Profile.SWEPT)
    ]
    thickness = chord * sample_size(assembly, 0.03, 0.12)
    lofts.set_frame(
        part, add_vectors(start, w), scale_vector(normalise_vector(cross(Y, w)), thickness), scale_vector(Y, chord), w
    )
    if sample_flag(assembly, 0.3):
        start, radius = add_vectors(start, add_vectors(scale_vector(w, 0.8), (0.0, -chord, -0.2 * chord))), 0.25 * chord
        add_ellipsoid(assembly, start, add_vectors(start, scale_vector(Y, 2 * chord)), radius)


@jit_helper
def add_tube(assembly: Assembly, face: Face) -> None:
    """A tube along a cubic Bezier curve, which returns to the face or ends freely."""
    extent, radius = sample_size(assembly, 0.3, 1.2), sample_size(assembly, 0.02, 0.09)
    b = sample_uniform(assembly.state, 0.3, 0.9)
    start, end = find_contact(assembly, face, 0.0, b), find_contact(assembly, face, 0.0, -b)
    offset = scale_vector(face.normal, extent)
    second, third = add_vectors(start, offset), add_vectors(end, offset)
    is_free = sample_flag(assembly, 0.4)
    if is_free:
        third = add_vectors(
            second, add_vectors(scale_vector(face.normal, 0.5 * extent), scale_vector(face.v, -extent * b))
        )
        offset = scale_vector(face.normal, extent * sample_uniform(assembly.state, -0.8, 0.5))
        end = add_vectors(third, add_vectors(offset, scale_vector(face.v, -extent)))
    previous = start
    for step in range(1, 11):
        t, s = step / 10, 1 - step / 10
        point = add_vectors(scale_vector(start, s * s * s), scale_vector(second, 3 * s * s * t))
        point = add_vectors(point, add_vectors(scale_vector(third, 3 * s * t * t), scale_vector(end, t * t * t)))
        add_tube_segment(assembly, previous, point, radius)
        previous = point
    if is_free and sample_flag(assembly, 0.5):
        size = extent * sample_size(assembly, 0.12, 0.4)
        tip = add_vectors(end, scale_vector(normalise_vector(subtract_vectors(end, third)), 2 * size))
        add_solid(assembly, end, tip, size, size, 0.9)


@jit_helper
def add_helix(assembly: Assembly, face: Face) -> None:
    """A coiled tube, or a helical sequence of radial plates."""
    radius, has_plates = max(face.width, face.height) * sample_size(assembly, 0.6, 1.5), sample_flag(assembly, 0.4)
    rise, thickness = sample_size(assembly, 0.02, 0.1) * (1 + has_plates), sample_size(assembly, 0.02, 0.07)
    previous = face.centre
    for step in range(int(sample_size(assembly, 10.0, 24.0 if has_plates else 60.0))):
        axis_point = get_face_point(face, 0.0, 0.0, rise * step)
        x, y = radius * math.cos(step / 2), radius * math.sin(step / 2)
        point = add_vectors(axis_point, add_vectors(scale_vector(face.u, x), scale_vector(face.v, y)))
        if has_plates:
            add_loft(assembly, axis_point, point, 0.2 * radius, 0.4 * thickness, Section.SQUARE, Profile.STRAIGHT)
        else:
            add_tube_segment(assembly, previous, point, thickness)
        previous = point


@jit_helper
def add_branches(assembly: Assembly, face: Face) -> None:
    """Stems that branch breadth-first, with a leaf-like patch or an ellipsoid on each terminal one."""
    first, jitter, length = assembly.size[0], sample_size(assembly, 0.4, 1.5), sample_size(assembly, 0.4, 1.6)
    start, radius = get_face_point(face, 0.0, 0.0, -0.3 * face.depth), sample_size(assembly, 0.012, 0.06)
    stem_count = int(sample_size(assembly, 1.0, 9.0))
    for _ in range(stem_count):
        direction = sample_direction(assembly, face.normal, 0.1 if stem_count == 1 else 0.6 * jitter)
        add_tube_segment(
            assembly,
            start,
            add_vectors(start, scale_vector(direction, length * sample_size(assembly, 0.7, 1.3))),
            radius,
        )
    limit = min(first + int(sample_size(assembly, 4.0, 45.0)), len(assembly.parts) - 1)
    while assembly.size[0] < limit:
        centre, u, _, w = lofts.get_frame(assembly.parts[first])
        for child in range(int(sample_uniform(assembly.state, 2.0, 4.0))):
            start = add_vectors(centre, scale_vector(w, sample_uniform(assembly.state, 0.0, 1.0) if child else 1.0))
            offset = scale_vector(sample_direction(assembly, normalise_vector(w), jitter), math.sqrt(dot(w, w)) * 1.5)
            add_tube_segment(assembly, start, add_vectors(start, offset), 0.7 * math.sqrt(dot(u, u)))
        first += 1
    size, aspect = sample_size(assembly, 0.25, 1.1), sample_size(assembly, 0.08, 0.5)
    is_flat, leaf_count = sample_flag(assembly, 0.85), int(sample_size(assembly, 1.0, 6.0))
    for index in range(first, assembly.size[0]):
        centre, _, _, w = lofts.get_frame(assembly.parts[index])
        start, width = add_vectors(centre, w), size * (aspect if is_flat else 0.35)
        for _leaf in range(leaf_count):
            mean = subtract_vectors(normalise_vector(w), scale_vector(Z, 0.4))
            end = add_vectors(start, scale_vector(sample_direction(assembly, mean, 1.0 + leaf_count / 4), size))
            add_loft(assembly, start, end, width, 0.005 if is_flat else width, Section.SQUARE, Profile.ELLIPSOID)


@jit_helper
def add_lobe(assembly: Assembly, face: Face) -> None:
    """An ellipsoid that overlaps the face."""
    radius = min(face.width, face.height) * sample_uniform(assembly.state, 0.55, 1.0)
    start = find_contact(assembly, face, 0.0, 0.0 if face.normal[2] else 0.6)
    offset = scale_vector(
        normalise_vector(add_vectors(face.normal, scale_vector(Z, 0.7))),
        radius * sample_uniform(assembly.state, 2.0, 3.2),
    )
    add_ellipsoid(assembly, subtract_vectors(start, scale_vector(offset, 0.1)), add_vectors(start, offset), radius)


@jit_helper
def add_limb(assembly: Assembly, face: Face, direction: Vector) -> None:
    """An articulated chain of capsules that starts near `direction`."""
    a, b = (0.55, 0.0) if face.normal[2] else (0.0, 0.75)
    if face.normal[2] and face.height > 1.3 * face.width:
        b = 0.65
    start, first = find_contact(assembly, face, a, b), assembly.size[0]
    radius = min(face.width, face.height, face.depth) * sample_uniform(assembly.state, 0.3, 0.65)
    length = max(face.width, face.height, face.depth) * sample_size(assembly, 0.75, 1.5)
    jitter = sample_size(assembly, 0.1, 0.8)
    for _ in range(int(sample_uniform(assembly.state, 2.0, 3.5))):
        direction = sample_direction(assembly, direction, jitter)
        end, overlap = add_vectors(start, scale_vector(direction, length)), scale_vector(direction, radius)
        add_ellipsoid(assembly, subtract_vectors(start, overlap), add_vectors(end, overlap), radius)
        start, radius, length = end, 0.78 * radius, 0.85 * length
    if face.normal[2] and b:
        mirror_parts(assembly, first, face.v, face.centre)
