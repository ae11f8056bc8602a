"""Labelled clouds sampled directly on the surface of a random CSG tree's solid, without a mesh."""

import math
from dataclasses import dataclass

import numpy as np

from v2gcli.config.pretraining import MAX_LEAVES
from v2gcli.errors import InputError
from v2gcli.geometry.jit import jit_inline, jit_kernel
from v2gcli.geometry.kernel_math import (
    Vector,
    add_vectors,
    dot,
    load_vector,
    scale_vector,
    store_vector,
    subtract_vectors,
)
from v2gcli.geometry.primitives import solids, trees
from v2gcli.geometry.primitives.trees import (
    EXTENTS_COLUMN,
    KIND_COLUMN,
    POSITION_COLUMN,
    SUBTREE_START_COLUMN,
    read_node_vector,
)

# A solid that keeps less than one part in this many of its primitives' surface counts as empty.
_MAX_TRIALS_PER_SAMPLE = 500


@dataclass
class PrimitiveObject:
    """One object, normalised like any other shape.

    Attributes:
        points: (count, 3) float32, uniform by area; their mean is 0 and their largest norm 1.
        normals: (count, 3) float32, unit, pointing out of the solid.
        types: (count,) uint8 indices into PRIMITIVE_TYPE_NAMES.
        instances: (count,) uint8 leaf numbers, from 0. A hidden leaf leaves a gap.
        centre: (3,) float64, the points' mean before normalising.
        radius: their largest distance from it.
        tree: (2 x leaves[1] - 1, 17) float32, in the points' frame, for `build_csg_mesh`. None if man-made.
    """

    points: np.ndarray
    normals: np.ndarray
    types: np.ndarray
    instances: np.ndarray
    centre: np.ndarray
    radius: float
    tree: np.ndarray | None


def generate_primitive_object(
    seed: int, index: int, *, count: int, leaves: tuple[int, int], ops: tuple[str, ...]
) -> PrimitiveObject:
    """Generate object `index` of the series of `seed`, with `count` points and leaves[0] to leaves[1] primitives."""
    if not 1 <= leaves[0] <= leaves[1] <= MAX_LEAVES:
        raise InputError(f"Leaves must be a rising range within 1-{MAX_LEAVES}, not {leaves[0]}-{leaves[1]}.")
    if not ops or not set(ops) <= set(trees.CSG_OPERATIONS):
        raise InputError(f"Operations must be some of {', '.join(trees.CSG_OPERATIONS)}, not '{','.join(ops)}'.")
    if count < 2:
        raise InputError(f"An object needs at least 2 points, not {count}.")
    operations = np.array([trees.UNION + code for code, name in enumerate(trees.CSG_OPERATIONS) if name in ops])
    state = solids.make_random_state(seed, index)
    # Drawn once, so that redrawing empty objects does not favour small trees.
    leaf_count = leaves[0] + solids.sample_integer(state, leaves[1] - leaves[0] + 1)

    points, normals, nodes = np.empty((count, 3)), np.empty((count, 3), np.float32), np.empty(count, np.int64)
    tree = trees.sample_csg_tree(state, leaf_count, operations)
    while len(tree) == 0 or not _sample_csg_surface(state, tree, points, normals, nodes):
        tree = trees.sample_csg_tree(state, leaf_count, operations)

    centre, radius = normalise_points(points)
    stored = np.zeros((2 * leaves[1] - 1, trees.TREE_COLUMN_COUNT), np.float32)
    tree[:, POSITION_COLUMN : POSITION_COLUMN + 3] -= centre
    tree[:, EXTENTS_COLUMN : POSITION_COLUMN + 3] /= radius
    stored[: len(tree)], stored[len(tree) :, KIND_COLUMN] = tree, trees.UNUSED_NODE
    types = tree[:, KIND_COLUMN].astype(np.uint8)
    instances = (np.cumsum(tree[:, KIND_COLUMN] < trees.UNION) - 1).astype(np.uint8)
    return PrimitiveObject(
        points.astype(np.float32), normals, types[nodes], instances[nodes], np.array(centre), radius, stored
    )


@jit_inline
def _classify_surface_point(tree: np.ndarray, leaf: int, point: Vector) -> float:
    """For a point on a leaf's surface: 0 if an operation above removes it, else the sign of its outward normal."""
    side = 1.0
    for node in range(leaf + 1, len(tree)):
        if tree[node, SUBTREE_START_COLUMN] > leaf:
            continue
        kind, left = tree[node, KIND_COLUMN], trees.get_left_child(tree, node)
        is_subtracted = kind == trees.DIFFERENCE and leaf <= left
        must_be_inside = kind == trees.INTERSECTION or is_subtracted
        if trees.is_inside_subtree(tree, node - 1 if leaf <= left else left, point) != must_be_inside:
            return 0.0
        if is_subtracted:
            side = -side
    return side


@jit_kernel
def _sample_csg_surface(
    state: np.ndarray, tree: np.ndarray, points: np.ndarray, normals: np.ndarray, leaf_indices: np.ndarray
) -> bool:
    """Rejection-sample the solid's surface from all the primitives, by area. Returns False if the solid is empty."""
    cumulative_areas, total = np.empty(len(tree)), 0.0
    for node in range(len(tree)):
        if tree[node, KIND_COLUMN] < trees.UNION:
            total += solids.compute_primitive_area(
                int(tree[node, KIND_COLUMN]), read_node_vector(tree, node, EXTENTS_COLUMN)
            )
        cumulative_areas[node] = total
    accepted_count = trial_count = 0
    while accepted_count < len(points):
        trial_count += 1
        if trial_count > _MAX_TRIALS_PER_SAMPLE * (accepted_count + 8):
            return False
        leaf = solids.sample_weighted_index(state, cumulative_areas)
        local_point, normal = solids.sample_primitive_surface(
            state, int(tree[leaf, KIND_COLUMN]), read_node_vector(tree, leaf, EXTENTS_COLUMN)
        )
        point = add_vectors(
            trees.rotate_leaf_to_world(tree, leaf, local_point), read_node_vector(tree, leaf, POSITION_COLUMN)
        )
        side = _classify_surface_point(tree, leaf, point)
        if side != 0:
            store_vector(points, accepted_count, point)
            store_vector(normals, accepted_count, scale_vector(trees.rotate_leaf_to_world(tree, leaf, normal), side))
            leaf_indices[accepted_count] = leaf
            accepted_count += 1
    return True


@jit_kernel
def normalise_points(points: np.ndarray) -> tuple[Vector, float]:
    """Normalise in place, and return the centre and radius.

    This rounds differently from `normalise_to_unit_sphere`, and a seed's objects depend on that rounding.
    """
    centre, farthest = (0.0, 0.0, 0.0), 0.0
    for point in range(len(points)):
        centre = add_vectors(centre, scale_vector(load_vector(points, point), 1 / len(points)))
    for point in range(len(points)):
        offset = subtract_vectors(load_vector(points, point), centre)
        farthest = max(farthest, dot(offset, offset))
    radius = math.sqrt(farthest)
    for point in range(len(points)):
        store_vector(points, point, scale_vector(subtract_vectors(load_vector(points, point), centre), 1 / radius))
    return centre, radius
