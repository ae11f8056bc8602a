"""Upright, mostly symmetric assemblies that imitate man-made and natural objects, for pretraining.

An object is a body of a random form and a few construction operators, whose probabilities depend on that form.
"""

import math

import numpy as np

from v2gcli.errors import InputError
from v2gcli.geometry.jit import jit_helper, jit_in_place
from v2gcli.geometry.kernel_math import Vector, add_vectors, load_vector, normalise_vector, scale_vector, store_vector
from v2gcli.geometry.primitives import lofts, operators, solids
from v2gcli.geometry.primitives.assembly import (
    Assembly,
    Face,
    X,
    Y,
    Z,
    add_loft,
    add_solid,
    get_face,
    mirror_parts,
    repeat_radially,
    sample_flag,
    sample_size,
)
from v2gcli.geometry.primitives.lofts import CUTTER, DETAIL, INSTANCE, ROLE, SOLID, TYPE, Profile, Section
from v2gcli.geometry.primitives.objects import PrimitiveObject, normalise_points
from v2gcli.geometry.primitives.solids import sample_uniform
from v2gcli.geometry.sampling import select_resampling_indices

_MAX_PARTS = 256
_OVERSAMPLING = 4
_EVEN_FRACTION, _HIDDEN_REMOVED_FRACTION, _BENT_FRACTION, _FREE_HEADING_FRACTION = 0.6, 0.55, 0.1, 0.15

BLOCK, SLAB, PANEL, CONTAINER, REVOLVED, ELONGATED, ORGANIC, EXTRUDED = range(8)
ATTACH, SUPPORTS, COLUMN, WALLS, GRID, HOLES, DISCS, FINS, TUBE, HELIX, BRANCHES, LIMBS = range(12)
_BODY_CUMULATIVE_WEIGHTS = np.cumsum([16.0, 23.0, 9.0, 10.0, 18.0, 9.0, 7.0, 8.0])
# Per body, the operators' weights, in the order above.
_OPERATOR_WEIGHTS = np.array(
    [
        [30.0, 14, 3, 12, 18, 10, 5, 0, 4, 0.3, 1, 0.5],
        [18, 36, 8, 30, 4, 3, 1, 0, 2, 0.5, 0.5, 0],
        [34, 8, 20, 2, 18, 12, 1, 0, 4, 0, 0, 0],
        [28, 22, 4, 12, 8, 4, 3, 0, 10, 0, 4, 0],
        [16, 5, 18, 0, 1, 3, 0, 2, 18, 3, 18, 0.5],
        [14, 2, 2, 1, 2, 3, 12, 55, 2, 0.5, 0, 2],
        [8, 2, 3, 0, 0, 0, 0, 4, 4, 1, 28, 30],
        [25, 10, 6, 4, 8, 26, 14, 2, 3, 0.5, 0, 0],
    ]
)
_OPERATOR_CUMULATIVE_WEIGHTS = np.cumsum(_OPERATOR_WEIGHTS, axis=1)
# The first operator is drawn by squared weights, so that it is more often typical of the body.
_FIRST_OPERATOR_CUMULATIVE_WEIGHTS = np.cumsum(_OPERATOR_WEIGHTS**2, axis=1)
# Per body, the range of the number of operators.
_OPERATOR_COUNTS = np.array([[1, 6], [2, 6], [1, 5], [0, 4], [0, 2.8], [3, 8], [1, 3], [1, 5]])


def generate_manmade(seed: int, index: int, *, count: int) -> PrimitiveObject:
    """Generate object `index` of the series of `seed`, with `count` points and Z up. Its `tree` is None."""
    if count < 2:
        raise InputError(f"An object needs at least 2 points, not {count}.")
    state = solids.make_random_state(seed, index)
    assembly = Assembly(state, np.empty((_MAX_PARTS, lofts.COLUMN_COUNT)), np.zeros(1, np.int64))
    is_sampled = False
    while not is_sampled:
        is_even, removes_hidden = _build_assembly(assembly)
        parts, sample_count = assembly.parts[: assembly.size[0]], count * _OVERSAMPLING if is_even else count
        points, normals = np.empty((2, sample_count, 3))
        part_indices = np.empty(sample_count, np.int64)
        is_sampled = len(parts) < _MAX_PARTS and lofts.sample_surface(
            state, parts, removes_hidden, points, normals, part_indices
        )
    _bend_and_rotate(state, points, normals)
    if is_even:
        indices = select_resampling_indices(points, count)
        points, normals, part_indices = points[indices], normals[indices], part_indices[indices]
    centre, radius = normalise_points(points)
    types, instances = parts[:, TYPE].astype(np.uint8)[part_indices], parts[:, INSTANCE].astype(np.uint8)[part_indices]
    return PrimitiveObject(
        points.astype(np.float32), normals.astype(np.float32), types, instances, np.array(centre), radius, None
    )


@jit_helper
def _add_body(assembly: Assembly, body: int) -> None:
    """Add the first part, centred on the origin, with half-extents of up to about 1."""
    x, y, z = sample_size(assembly, 0.4, 1.2), sample_size(assembly, 0.35, 1.1), sample_size(assembly, 0.25, 1.3)
    choice, axis, wall = sample_uniform(assembly.state, 0.0, 1.0), Z, 0.0
    section, profile = Section.SQUARE, Profile.STRAIGHT
    if body == SLAB:
        x, y, z = sample_size(assembly, 0.5, 1.6), sample_size(assembly, 0.45, 1.1), sample_size(assembly, 0.02, 0.25)
        y = x if choice < 0.2 else y
    elif body == PANEL:
        x, y, z = sample_size(assembly, 0.4, 1.3), sample_size(assembly, 0.015, 0.15), sample_size(assembly, 0.5, 1.3)
        axis = Y if choice < 0.55 else Z
    elif body == CONTAINER:
        wall = sample_size(assembly, 0.015, 0.08)
        if choice < 0.55:
            axis, y, z = (0.0, -1.0, 0.0), sample_size(assembly, 0.15, 0.5), sample_size(assembly, 0.5, 1.4)
        else:
            z = sample_size(assembly, 0.2, 0.7)
            section = Section.SQUARE if choice < 0.75 else Section.ROUNDED
            profile = Profile.STRAIGHT if sample_flag(assembly, 0.5) else Profile.CONVEX
    elif body == REVOLVED:
        x = y = sample_size(assembly, 0.3, 0.8)
        z = x * sample_size(assembly, 0.35, 4.0)
        section = Section.CIRCLE if sample_flag(assembly, 0.87) else Section.POLYGON
        profile = Profile.WAVY if choice < 0.42 else Profile.STEPPED if choice < 0.56 else Profile.TAPERED
        if 0.7 < choice <= 0.9:
            profile, z = Profile.CONVEX, x * sample_size(assembly, 0.25, 1.6)
        elif choice > 0.9:
            profile = Profile.STRAIGHT if choice < 0.97 else Profile.TORUS
        wall = sample_size(assembly, 0.01, 0.07) if profile != Profile.TORUS and sample_flag(assembly, 0.55) else 0.0
    elif body == ELONGATED:
        axis, x, y = Y, sample_size(assembly, 0.06, 0.38), 1.0
        z = x * sample_size(assembly, 0.55, 1.2)
        section, profile = Section.CIRCLE if x < 0.2 else Section.ROUNDED, Profile.STREAMLINED
    elif body == ORGANIC:
        x, y, z = sample_size(assembly, 0.22, 0.4), sample_size(assembly, 0.15, 0.28), sample_size(assembly, 0.3, 0.6)
        if choice < 0.35:
            axis, y, z = Y, z, y
        section, profile = Section.CIRCLE, Profile.ELLIPSOID
    elif body == EXTRUDED:
        axis = X if choice < 0.55 else Z
        x, y, z = sample_size(assembly, 0.15, 0.8), sample_size(assembly, 0.6, 1.3), sample_size(assembly, 0.1, 0.9)
        section = Section.STEPPED if choice < 0.7 else Section.OUTLINE if choice < 0.88 else Section.POLYGON
    width, height, depth = (y, z, x) if axis[0] else (x, z, y) if axis[1] else (x, y, z)
    start, end = scale_vector(axis, -depth), scale_vector(axis, depth)
    if body <= PANEL:
        add_solid(assembly, start, end, width, height, 0.3)
        return
    part = assembly.parts[add_loft(assembly, start, end, width, height, section, profile)]
    part[ROLE] = SOLID
    if wall:
        lofts.open_top(part, wall / width, wall / height, wall / depth)
    if body == CONTAINER and section == Section.SQUARE and profile == Profile.STRAIGHT:
        operators.add_dividers(assembly, get_face(assembly, assembly.size[0] - 1, axis), wall / 2)


@jit_helper
def _sample_face_normal(assembly: Assembly, body: int, operator: int) -> Vector:
    """The normal of the face that `operator` is applied to."""
    choice, down, front = sample_uniform(assembly.state, 0.0, 1.0), (0.0, 0.0, -1.0), (0.0, -1.0, 0.0)
    if operator == SUPPORTS:
        return down if choice < 0.93 else Z
    if operator == COLUMN:
        return down if choice < (0.4 if body == REVOLVED else 0.8) else Z
    if operator in (WALLS, HELIX, BRANCHES):
        return Z
    if operator in (DISCS, FINS, LIMBS):
        return Z if operator == FINS and choice < 0.25 else X
    if operator == TUBE:
        return X if choice < 0.4 else Y if choice < 0.7 else Z
    if operator in (GRID, HOLES):
        return (
            Z if choice < (0.9 if body == SLAB else 0.05 if body == PANEL else 0.3) else front if choice < 0.85 else X
        )
    return Z if choice < 0.38 else down if choice < 0.6 else front if choice < 0.75 else Y if choice < 0.83 else X


@jit_helper
def _apply_operator(assembly: Assembly, operator: int, face: Face) -> None:
    if operator == ATTACH:
        operators.add_block(assembly, face)
    elif operator == SUPPORTS:
        operators.add_supports(assembly, face)
    elif operator == COLUMN:
        operators.add_column(assembly, face)
    elif operator == WALLS:
        operators.add_walls(assembly, face)
    elif operator in (GRID, HOLES):
        operators.add_grid(assembly, face, DETAIL if operator == GRID else CUTTER)
    elif operator == DISCS:
        operators.add_discs(assembly, face)
    elif operator == FINS:
        operators.add_fins(assembly, face)
    elif operator == TUBE:
        operators.add_tube(assembly, face)
    elif operator == HELIX:
        operators.add_helix(assembly, face)
    elif operator == BRANCHES:
        operators.add_branches(assembly, face)
    else:
        down = (0.0, 0.0, -1.0)
        operators.add_limb(assembly, get_face(assembly, face.parent, down), down)
        is_upright = face.height > face.width
        if sample_flag(assembly, 0.85):
            operators.add_lobe(assembly, get_face(assembly, face.parent, Z if is_upright else Y))
        if sample_flag(assembly, 0.9 if is_upright else 0.15):
            direction = normalise_vector((1.0, 0.0, sample_uniform(assembly.state, -3.0, 0.5)))
            operators.add_limb(assembly, face, direction)


@jit_in_place
def _build_assembly(assembly: Assembly) -> tuple[bool, bool]:
    """Replace the assembly's parts. Returns whether to space points evenly, and whether to remove hidden faces."""
    state, parts, size = assembly
    size[0] = 0
    body = solids.sample_weighted_index(state, _BODY_CUMULATIVE_WEIGHTS)
    _add_body(assembly, body)
    for index in range(size[0]):
        parts[index, INSTANCE] = min(index, 1)
    is_mirrored_in_x, is_mirrored_in_y = sample_flag(assembly, 0.85), body != ELONGATED and sample_flag(assembly, 0.15)
    is_radial, origin, used_operators = sample_flag(assembly, 0.3 if body == REVOLVED else 0.03), (0.0, 0.0, 0.0), 0
    for step in range(int(sample_uniform(state, _OPERATOR_COUNTS[body, 0], _OPERATOR_COUNTS[body, 1]))):
        weights = _OPERATOR_CUMULATIVE_WEIGHTS if step else _FIRST_OPERATOR_CUMULATIVE_WEIGHTS
        operator, first = solids.sample_weighted_index(state, weights[body]), size[0]
        # SUPPORTS excludes COLUMN, and BRANCHES excludes LIMBS. Few operators can be repeated.
        mask = 1 << (SUPPORTS if operator == COLUMN else BRANCHES if operator == LIMBS else operator)
        if used_operators & mask and operator not in (ATTACH, GRID, HOLES, FINS):
            continue
        used_operators |= mask
        parent = int(sample_uniform(state, 0.0, 1.0) * first)
        if parts[parent, ROLE] != SOLID or operator not in (ATTACH, GRID, HOLES, TUBE) or sample_flag(assembly, 0.4):
            parent = 0
        _apply_operator(assembly, operator, get_face(assembly, parent, _sample_face_normal(assembly, body, operator)))
        mean = origin
        for index in range(first, size[0]):
            parts[index, INSTANCE] = step + 2
            mean = add_vectors(mean, scale_vector(lofts.get_frame(parts[index])[0], 1 / (size[0] - first)))
        if operator in (BRANCHES, HELIX):
            continue
        if is_radial and abs(mean[0]) + abs(mean[1]) > 0.01:
            repeat_radially(assembly, first, sample_size(assembly, 2.0, 7.0), origin)
            continue
        if abs(mean[0]) > 0.01 and operator != SUPPORTS and (is_mirrored_in_x or operator in (DISCS, FINS, LIMBS)):
            mirror_parts(assembly, first, X, origin)
        if abs(mean[1]) > 0.01 and is_mirrored_in_y and operator != LIMBS:
            mirror_parts(assembly, first, Y, origin)
    return sample_flag(assembly, _EVEN_FRACTION), sample_flag(assembly, _HIDDEN_REMOVED_FRACTION)


@jit_in_place
def _bend_and_rotate(state: np.ndarray, points: np.ndarray, normals: np.ndarray) -> None:
    """Sometimes add a quadratic in x or z to y, and then rotate about Z to a random heading."""
    x_curvature = z_curvature = 0.0
    if sample_uniform(state, 0.0, 1.0) < _BENT_FRACTION:
        curvature = sample_uniform(state, -0.25, 0.25)
        x_curvature, z_curvature = (curvature, 0.0) if sample_uniform(state, 0.0, 1.0) < 0.65 else (0.0, curvature / 2)
    quarter_turns = sample_uniform(state, 0.0, 4.0)
    if sample_uniform(state, 0.0, 1.0) >= _FREE_HEADING_FRACTION:
        quarter_turns = float(int(quarter_turns))
    cos, sin = math.cos(quarter_turns * math.pi / 2), math.sin(quarter_turns * math.pi / 2)
    for index in range(len(points)):
        (x, y, z), (a, b, c) = load_vector(points, index), load_vector(normals, index)
        y += x_curvature * x * x + z_curvature * z * z
        a, b, c = normalise_vector((a - 2 * x_curvature * x * b, b, c - 2 * z_curvature * z * b))
        store_vector(points, index, (cos * x - sin * y, sin * x + cos * y, z))
        store_vector(normals, index, (cos * a - sin * b, sin * a + cos * b, c))
