"""Randomised constructive solid geometry trees (Primitive3D, Algorithm 1), and their conversion to labelled meshes.

A tree is a (nodes, TREE_COLUMN_COUNT) array in post-order, so a subtree is a run of rows that ends at its root, and an
operation's right child is the row before it. Columns:

    KIND           a primitive (0-4), an operation (5-7), or UNUSED_NODE in rows past the root
    SUBTREE_START  the subtree's first row
    EXTENTS        a leaf's three half-extents
    POSITION       its centre
    AXES           its local X, Y and Z axes, three numbers each

An operation computes `right op left`, as the paper writes it.
"""

import operator

import numpy as np
from manifold3d import CrossSection, Manifold

from v2gcli.geometry.jit import jit_inline, jit_kernel
from v2gcli.geometry.kernel_math import Vector, add_vectors, dot, scale_vector, subtract_vectors
from v2gcli.geometry.primitives import solids

CSG_OPERATIONS = ("union", "intersection", "difference")
UNUSED_NODE, UNION, INTERSECTION, DIFFERENCE = -1, 5, 6, 7
KIND_COLUMN, SUBTREE_START_COLUMN, EXTENTS_COLUMN, POSITION_COLUMN, AXES_COLUMN, TREE_COLUMN_COUNT = 0, 1, 2, 5, 8, 17

# A subtree that this many points all miss counts as empty.
_VOLUME_TRIALS = 4000


@jit_inline
def read_node_vector(tree: np.ndarray, node: int, column: int) -> Vector:
    return tree[node, column], tree[node, column + 1], tree[node, column + 2]


@jit_inline
def _write_node_vector(tree: np.ndarray, node: int, column: int, value: Vector) -> None:
    tree[node, column], tree[node, column + 1], tree[node, column + 2] = value


@jit_inline
def _read_leaf_axes(tree: np.ndarray, leaf: int) -> tuple[Vector, Vector, Vector]:
    x, y = read_node_vector(tree, leaf, AXES_COLUMN), read_node_vector(tree, leaf, AXES_COLUMN + 3)
    return x, y, read_node_vector(tree, leaf, AXES_COLUMN + 6)


@jit_inline
def get_left_child(tree: np.ndarray, node: int) -> int:
    return int(tree[node - 1, SUBTREE_START_COLUMN]) - 1


@jit_inline
def rotate_leaf_to_world(tree: np.ndarray, leaf: int, direction: Vector) -> Vector:
    """Rotate `direction` from a leaf's local frame to the tree's frame."""
    x, y, z = _read_leaf_axes(tree, leaf)
    return add_vectors(
        add_vectors(scale_vector(x, direction[0]), scale_vector(y, direction[1])), scale_vector(z, direction[2])
    )


@jit_inline
def _is_inside_leaf(tree: np.ndarray, leaf: int, point: Vector) -> bool:
    offset = subtract_vectors(point, read_node_vector(tree, leaf, POSITION_COLUMN))
    x, y, z = _read_leaf_axes(tree, leaf)
    local = dot(x, offset), dot(y, offset), dot(z, offset)
    return solids.is_inside_primitive(int(tree[leaf, KIND_COLUMN]), read_node_vector(tree, leaf, EXTENTS_COLUMN), local)


@jit_inline
def is_inside_subtree(tree: np.ndarray, root: int, point: Vector) -> bool:
    """Whether a point is inside the solid. The stack of results is the bits of one integer."""
    stack = 0
    for node in range(int(tree[root, SUBTREE_START_COLUMN]), root + 1):
        kind = tree[node, KIND_COLUMN]
        if kind < UNION:
            stack = stack << 1 | int(_is_inside_leaf(tree, node, point))
        else:
            right, left = stack & 1, stack >> 1 & 1
            inside = right | left if kind == UNION else right & left if kind == INTERSECTION else right & ~left
            stack = stack >> 2 << 1 | inside
    return stack == 1


@jit_kernel
def sample_tree_structure(state: np.ndarray, leaf_count: int) -> np.ndarray:
    """Sample the SUBTREE_START column of a uniformly random tree with `leaf_count` leaves, by Rémy's algorithm.

    Each step picks any node, and gives it a new parent and a new sibling on a random side.
    """
    sizes = np.ones(2 * leaf_count - 1, np.int64)
    for count in range(1, len(sizes), 2):
        node = solids.sample_integer(state, count)
        size = sizes[node]
        for later in range(count - 1, node, -1):
            is_ancestor = later - sizes[later] < node
            sizes[later + 2] = sizes[later] + 2 * is_ancestor
        if solids.sample_integer(state, 2):
            sizes[node + 1] = 1
        else:
            for moved in range(node, node - size, -1):
                sizes[moved + 1] = sizes[moved]
            sizes[node - size + 1] = 1
        sizes[node + 2] = size + 2
    for node in range(len(sizes)):
        sizes[node] = node + 1 - sizes[node]
    return sizes


@jit_kernel
def sample_interior_point(state: np.ndarray, tree: np.ndarray, root: int) -> tuple[bool, Vector]:
    """Whether a subtree's solid has any volume, and a point uniform in it."""
    first = int(tree[root, SUBTREE_START_COLUMN])
    cumulative_volumes, total = np.empty(root + 1 - first), 0.0
    for node in range(first, root + 1):
        total += tree[node, EXTENTS_COLUMN] * tree[node, EXTENTS_COLUMN + 1] * tree[node, EXTENTS_COLUMN + 2]
        cumulative_volumes[node - first] = total
    for _ in range(_VOLUME_TRIALS):
        leaf = first + solids.sample_weighted_index(state, cumulative_volumes)
        a, b, h = read_node_vector(tree, leaf, EXTENTS_COLUMN)
        local = (
            solids.sample_uniform(state, -a, a),
            solids.sample_uniform(state, -b, b),
            solids.sample_uniform(state, -h, h),
        )
        point = add_vectors(rotate_leaf_to_world(tree, leaf, local), read_node_vector(tree, leaf, POSITION_COLUMN))
        # A point is accepted only from the first leaf that contains it, or overlaps would count twice.
        first_container = first
        while first_container <= leaf and not (
            tree[first_container, KIND_COLUMN] < UNION and _is_inside_leaf(tree, first_container, point)
        ):
            first_container += 1
        if first_container == leaf and is_inside_subtree(tree, root, point):
            return True, point
    return False, (0.0, 0.0, 0.0)


@jit_kernel
def sample_csg_tree(state: np.ndarray, leaf_count: int, operations: np.ndarray) -> np.ndarray:
    """A tree whose every operation joins its children at a point of each; no rows if one of them is empty."""
    subtree_starts = sample_tree_structure(state, leaf_count)
    tree = np.zeros((len(subtree_starts), TREE_COLUMN_COUNT))
    for node in range(len(tree)):
        tree[node, SUBTREE_START_COLUMN] = subtree_starts[node]
        if subtree_starts[node] == node:
            tree[node, KIND_COLUMN] = kind = solids.sample_integer(state, len(solids.PRIMITIVE_TYPE_NAMES))
            _write_node_vector(tree, node, EXTENTS_COLUMN, solids.sample_extents(state, kind))
            rotation = solids.sample_rotation(state)
            for entry in range(9):
                tree[node, AXES_COLUMN + entry] = rotation[entry // 3, entry % 3]
            continue
        tree[node, KIND_COLUMN] = operations[solids.sample_integer(state, len(operations))]
        left = get_left_child(tree, node)
        has_left, in_left = sample_interior_point(state, tree, left)
        has_right, in_right = sample_interior_point(state, tree, node - 1)
        if not (has_left and has_right):
            return tree[:0]
        for moved in range(subtree_starts[left], left + 1):
            position = add_vectors(read_node_vector(tree, moved, POSITION_COLUMN), subtract_vectors(in_right, in_left))
            _write_node_vector(tree, moved, POSITION_COLUMN, position)
    return tree


_BOOLEAN_OPERATORS = {UNION: operator.add, INTERSECTION: operator.xor, DIFFERENCE: operator.sub}


def build_csg_mesh(tree: np.ndarray, segments: int = 32) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The solid of a `PrimitiveObject.tree`, in its points' frame, with `segments` sides to a circle.

    Returns:
        (v, 3) float32 vertices, (f, 3) int32 faces wound outwards, and each face's uint8 type and instance.
    """
    stack: list[Manifold] = []
    labels: dict[int, tuple[int, int]] = {}
    for row in tree[tree[:, KIND_COLUMN] != UNUSED_NODE].astype(np.float64):
        kind = int(row[KIND_COLUMN])
        if kind in _BOOLEAN_OPERATORS:
            right, left = stack.pop(), stack.pop()
            stack.append(_BOOLEAN_OPERATORS[kind](right, left))
        else:
            leaf = _build_primitive_manifold(kind, row[EXTENTS_COLUMN : EXTENTS_COLUMN + 3], segments).as_original()
            labels[leaf.original_id()] = kind, len(labels)
            rotation, position = row[AXES_COLUMN:].reshape(3, 3).T, row[POSITION_COLUMN : POSITION_COLUMN + 3]
            stack.append(leaf.transform(np.column_stack([rotation, position])))
    mesh = stack.pop().to_mesh()
    run_labels = np.array([labels[original] for original in mesh.run_original_id], np.uint8).reshape(-1, 2)
    types, instances = np.repeat(run_labels.T, np.diff(np.array(mesh.run_index, np.int64) // 3), axis=1)
    return np.array(mesh.vert_properties[:, :3], np.float32), np.array(mesh.tri_verts, np.int32), types, instances


def _build_primitive_manifold(kind: int, extents: np.ndarray, segments: int) -> Manifold:
    a, b, h = extents.tolist()
    if kind == solids.SPHERE:
        return Manifold.sphere(a, segments)
    if kind == solids.BOX:
        return Manifold.cube((2 * a, 2 * b, 2 * h), True)
    if kind == solids.TORUS:
        return Manifold.revolve(CrossSection.circle(h, segments // 2).translate((a - h, 0)), segments)
    return Manifold.cylinder(2 * h, a, a if kind == solids.CYLINDER else 0.0, segments, True)
