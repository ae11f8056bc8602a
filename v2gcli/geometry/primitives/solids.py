"""The five primitives in their local frames, and random number generation inside kernels.

A primitive is defined by the half-extents of its box, and round ones are symmetric about Z. A random state is a (1,)
uint64 array.
"""

import math

import numpy as np

from v2gcli.geometry.frames import convert_quaternion_to_matrix
from v2gcli.geometry.jit import jit_inline, jit_kernel
from v2gcli.geometry.kernel_math import (
    Vector,
    convert_hash_to_uniform,
    dot,
    hash_splitmix64,
    normalise_vector,
    scale_vector,
)

_jit_quaternion_to_matrix = jit_kernel(convert_quaternion_to_matrix)


def make_random_state(seed: int, index: int) -> np.ndarray:
    """Return the initial random state of object `index` in the series of `seed`."""
    return np.random.SeedSequence([int(seed) % 2**64, int(index)]).generate_state(1, np.uint64)


@jit_inline
def sample_uniform(state: np.ndarray, low: float, high: float) -> float:
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    return low + (high - low) * convert_hash_to_uniform(hash_splitmix64(state[0]))


@jit_inline
def sample_integer(state: np.ndarray, count: int) -> int:
    """Sample uniformly from 0 to `count` - 1."""
    return int(sample_uniform(state, 0.0, 1.0) * count)


@jit_inline
def sample_weighted_index(state: np.ndarray, cumulative_weights: np.ndarray) -> int:
    """Sample an index with a probability proportional to its weight."""
    threshold, index = sample_uniform(state, 0.0, cumulative_weights[-1]), 0
    for step in range(len(cumulative_weights) - 1):
        index += cumulative_weights[step] <= threshold
    return index


@jit_kernel
def sample_rotation(state: np.ndarray) -> np.ndarray:
    """Uniform on SO(3), from a quaternion uniform in the unit ball."""
    quaternion, squared_length = np.empty(4), 0.0
    while not 1e-6 < squared_length <= 1:
        squared_length = 0.0
        for axis in range(4):
            quaternion[axis] = sample_uniform(state, -1.0, 1.0)
            squared_length += quaternion[axis] ** 2
    return _jit_quaternion_to_matrix(quaternion)


PRIMITIVE_TYPE_NAMES = ("sphere", "box", "cylinder", "cone", "torus")
SPHERE, BOX, CYLINDER, CONE, TORUS = range(5)

# The paper leaves its ranges out; these are the released generator's.
_MIN_SIDE_LENGTH = 0.2
_TORUS_RADIUS_RATIO_RANGE = (1 / 7, 0.6)
_SCALE_RANGE = (0.5, 2.0)


@jit_inline
def sample_extents(state: np.ndarray, kind: int) -> Vector:
    """Proportions that just fit the unit ball, times a scale."""
    scale = sample_uniform(state, _SCALE_RANGE[0], _SCALE_RANGE[1])
    if kind == SPHERE:
        return scale, scale, scale
    if kind == TORUS:
        ratio = sample_uniform(state, _TORUS_RADIUS_RATIO_RANGE[0], _TORUS_RADIUS_RATIO_RANGE[1])
        return scale, scale, scale * ratio / (1 + ratio)
    x, z = sample_uniform(state, _MIN_SIDE_LENGTH, 1.0), sample_uniform(state, _MIN_SIDE_LENGTH, 1.0)
    if kind == BOX:
        return scale_vector(normalise_vector((x, sample_uniform(state, _MIN_SIDE_LENGTH, 1.0), z)), scale)
    return scale_vector((x, x, z), scale / math.sqrt(x * x + z * z))


@jit_inline
def is_inside_primitive(kind: int, extents: Vector, point: Vector) -> bool:
    (a, b, h), (x, y, z) = extents, point
    if kind == SPHERE:
        return dot(point, point) < a * a
    if abs(z) >= h:
        return False
    if kind == BOX:
        return abs(x) < a and abs(y) < b
    if kind == TORUS:
        return (math.sqrt(x * x + y * y) - (a - h)) ** 2 + z * z < h * h
    radius = a if kind == CYLINDER else a * (h - z) / (2 * h)
    return x * x + y * y < radius * radius


@jit_inline
def compute_primitive_area(kind: int, extents: Vector) -> float:
    a, b, h = extents
    if kind == SPHERE:
        return 4 * math.pi * a * a
    if kind == BOX:
        return 8 * (a * b + b * h + h * a)
    if kind == CYLINDER:
        return 2 * math.pi * a * (a + 2 * h)
    if kind == CONE:
        return math.pi * a * (a + math.sqrt(a * a + 4 * h * h))
    return 4 * math.pi**2 * (a - h) * h


@jit_inline
def sample_primitive_surface(state: np.ndarray, kind: int, extents: Vector) -> tuple[Vector, Vector]:
    """A point, uniform by area, and its outward normal."""
    if kind == BOX:
        return _sample_box_surface(state, extents)
    radius, z, outward, upward = _sample_revolution_profile(state, kind, extents[0], extents[2])
    cos, sin = _sample_unit_circle(state)
    return (radius * cos, radius * sin, z), (outward * cos, outward * sin, upward)


@jit_inline
def _sample_unit_circle(state: np.ndarray) -> tuple[float, float]:
    """By rejection, which is quicker than a sine and rounds alike on every platform."""
    x = y = 0.0
    while not 1e-12 < x * x + y * y <= 1:
        x, y = sample_uniform(state, -1.0, 1.0), sample_uniform(state, -1.0, 1.0)
    length = math.sqrt(x * x + y * y)
    return x / length, y / length


@jit_inline
def _sample_box_surface(state: np.ndarray, extents: Vector) -> tuple[Vector, Vector]:
    a, b, h = extents
    u, v = sample_uniform(state, -1.0, 1.0), sample_uniform(state, -1.0, 1.0)
    face = sample_uniform(state, -1.0, 1.0) * (b * h + a * h + a * b)
    side = math.copysign(1.0, face)
    if abs(face) < b * h:
        return (side * a, u * b, v * h), (side, 0.0, 0.0)
    if abs(face) < b * h + a * h:
        return (u * a, side * b, v * h), (0.0, side, 0.0)
    return (u * a, v * b, side * h), (0.0, 0.0, side)


@jit_inline
def _sample_revolution_profile(state: np.ndarray, kind: int, a: float, h: float) -> tuple[float, float, float, float]:
    """The radius and height of a point on a round primitive, and the same two components of its normal."""
    if kind == TORUS:
        while True:
            cos, sin = _sample_unit_circle(state)
            # The outer side of the tube has more area than the inner.
            if sample_uniform(state, 0.0, a) < a - h + h * cos:
                return a - h + h * cos, h * sin, cos, sin
    along = sample_uniform(state, -1.0, 1.0)
    if kind == SPHERE:
        outward = math.sqrt(1 - along * along)
        return a * outward, a * along, outward, along
    radial_fraction = math.sqrt(abs(along))
    if kind == CYLINDER:
        if sample_uniform(state, 0.0, a + 2 * h) < a:
            return a * radial_fraction, math.copysign(h, along), 0.0, math.copysign(1.0, along)
        return a, h * along, 1.0, 0.0
    slant = math.sqrt(a * a + 4 * h * h)
    if sample_uniform(state, 0.0, a + slant) < a:
        return a * radial_fraction, -h, 0.0, -1.0
    return a * radial_fraction, h - 2 * h * radial_fraction, 2 * h / slant, a / slant
