"""Helpers for numba kernels: 3-vectors as tuples, which stay in registers, and integer hashing."""

import math

import numpy as np

from v2gcli.geometry.jit import jit_in_place, jit_inline

Vector = tuple[float, float, float]


@jit_inline
def load_vector(array: np.ndarray, index: int) -> Vector:
    return np.float64(array[index, 0]), np.float64(array[index, 1]), np.float64(array[index, 2])


@jit_inline
def store_vector(array: np.ndarray, index: int, a: Vector) -> None:
    array[index, 0], array[index, 1], array[index, 2] = a


@jit_inline
def add_vectors(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@jit_inline
def subtract_vectors(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@jit_inline
def scale_vector(a: Vector, factor: float) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@jit_inline
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_inline
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@jit_inline
def normalise_vector(a: Vector) -> Vector:
    """Scale `a` to unit length. The zero vector is unchanged."""
    return scale_vector(a, 1 / math.sqrt(dot(a, a) + 1e-300))


@jit_inline
def rotate_vector(rotation: np.ndarray, a: Vector) -> Vector:
    return dot(load_vector(rotation, 0), a), dot(load_vector(rotation, 1), a), dot(load_vector(rotation, 2), a)


@jit_inline
def hash_splitmix64(value: np.uint64) -> np.uint64:
    """SplitMix64 (Steele et al., 2014)."""
    value = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@jit_inline
def convert_hash_to_uniform(bits: np.uint64) -> float:
    """Map a 64-bit hash to a float in [0, 1)."""
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53


def find_first_occurrences(rows: np.ndarray) -> np.ndarray:
    """For each of the (N, 3) `rows`, return the index of the first equal row, in linear time."""
    # Adding zero converts -0.0 to 0.0, so that equal numbers have equal bits.
    bits = np.add(rows, 0.0, dtype=np.float64, order="C").view(np.uint64)
    hash_table, first_indices = (
        np.full(1 << (2 * len(rows) - 1).bit_length(), -1, np.int32),
        np.empty(len(rows), np.int32),
    )
    _fill_first_occurrences(bits, hash_table, first_indices)
    return first_indices


@jit_in_place
def _fill_first_occurrences(rows: np.ndarray, hash_table: np.ndarray, first_indices: np.ndarray) -> None:
    slot_count = len(hash_table)
    for row in range(len(rows)):
        a, b, c = rows[row, 0], rows[row, 1], rows[row, 2]
        slot = np.int64(hash_splitmix64(hash_splitmix64(hash_splitmix64(a) ^ b) ^ c) >> np.uint64(1)) & (slot_count - 1)
        while hash_table[slot] >= 0:
            stored_row = hash_table[slot]
            if rows[stored_row, 0] == a and rows[stored_row, 1] == b and rows[stored_row, 2] == c:
                break
            slot = (slot + 1) & (slot_count - 1)
        if hash_table[slot] < 0:
            hash_table[slot] = row
        first_indices[row] = hash_table[slot]
