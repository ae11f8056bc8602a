from collections import Counter

import numpy as np
import pytest
import trimesh
from scipy import stats
from scipy.spatial import KDTree

from v2gcli.errors import InputError
from v2gcli.geometry.primitives import (
    CSG_OPERATIONS,
    MAX_LEAVES,
    PRIMITIVE_TYPE_NAMES,
    build_csg_mesh,
    generate_primitive_object,
    solids,
    trees,
)

UNION = ("union",)


def is_uniform(values, kinds):
    counts = list(Counter(values).values())
    return len(counts) == kinds and stats.chisquare(counts).pvalue > 1e-3


def assert_agrees_with_manifold(sample):
    """The points are distributed, oriented and labelled like points drawn by area from the boolean's mesh."""
    vertices, faces, types, instances = build_csg_mesh(sample.tree, segments=96)
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    reference, face_indices = trimesh.sample.sample_surface(mesh, 40_000, seed=0)
    distances, nearest = KDTree(reference).query(sample.points)
    nearest_faces = face_indices[nearest]
    assert distances.max() < 3 * np.sqrt(mesh.area / len(reference)) + 0.005
    assert (types[nearest_faces] == sample.types).mean() > 0.97
    assert (instances[nearest_faces] == sample.instances).mean() > 0.97
    assert ((mesh.face_normals[nearest_faces] * sample.normals).sum(axis=1) > 0.99).mean() > 0.94
    cells = KDTree(reference[:25])
    expected = np.bincount(cells.query(reference)[1]) / len(reference) * len(sample.points)
    assert stats.chisquare(np.bincount(cells.query(sample.points)[1], minlength=25), expected).pvalue > 1e-5


@pytest.mark.parametrize(("leaves", "shapes"), [(3, 2), (4, 5), (6, 42)])
def test_tree_shapes_are_uniform(leaves, shapes):
    state = solids.make_random_state(0, leaves)
    assert is_uniform((trees.sample_tree_structure(state, leaves).tobytes() for _ in range(8000)), shapes)


@pytest.mark.slow
def test_sizes_types_operations_and_rotations_are_uniform():
    sample = np.array(
        [generate_primitive_object(0, index, count=8, leaves=(1, 6), ops=CSG_OPERATIONS).tree for index in range(1500)]
    )
    kinds = sample[..., trees.KIND_COLUMN]
    is_leaf = (kinds >= 0) & (kinds < trees.UNION)
    assert is_uniform(is_leaf.sum(axis=1), 6)
    # Redrawing empty objects skews larger trees, so look where none can be empty.
    unions = np.array(
        [generate_primitive_object(0, index, count=8, leaves=(2, 2), ops=UNION).tree for index in range(1500)]
    )
    assert is_uniform(unions[:, :2, trees.KIND_COLUMN].ravel(), 5)
    for entries in unions[:, 0, trees.AXES_COLUMN :].T:
        assert stats.kstest(entries, stats.uniform(-1, 2).cdf).pvalue > 1e-3
    state, codes = solids.make_random_state(0, 0), np.arange(trees.UNION, trees.DIFFERENCE + 1)
    assert is_uniform((trees.sample_csg_tree(state, 2, codes)[2, trees.KIND_COLUMN] for _ in range(1500)), 3)


@pytest.mark.parametrize("kind", range(5), ids=PRIMITIVE_TYPE_NAMES)
def test_each_primitive_is_sampled_by_area(kind):
    singles = (generate_primitive_object(1, index, count=4000, leaves=(1, 1), ops=UNION) for index in range(100))
    assert_agrees_with_manifold(next(sample for sample in singles if sample.types[0] == kind))


@pytest.mark.parametrize("ops", [*((name,) for name in CSG_OPERATIONS), CSG_OPERATIONS], ids="+".join)
@pytest.mark.parametrize("index", range(4))
@pytest.mark.slow
def test_points_and_labels_agree_with_manifolds_solids(ops, index):
    assert_agrees_with_manifold(generate_primitive_object(2, index, count=2000, leaves=(2, 6), ops=ops))


def test_joining_points_are_uniform_in_the_solid():
    tree = generate_primitive_object(3, 0, count=8, leaves=(4, 4), ops=UNION).tree
    solid = trimesh.Trimesh(*build_csg_mesh(tree, segments=96)[:2], process=False)
    state, tree = solids.make_random_state(0, 0), tree.astype(float)
    points = np.array([trees.sample_interior_point(state, tree, 6)[1] for _ in range(10_000)])
    assert np.allclose(points.mean(axis=0), solid.center_mass, atol=0.012)
    assert points.var(axis=0).sum() == pytest.approx(solid.moment_inertia.trace() / 2 / solid.volume, rel=0.025)


def test_a_union_is_connected():
    for index in range(10):
        vertices, faces, _, _ = build_csg_mesh(
            generate_primitive_object(4, index, count=8, leaves=(3, 6), ops=UNION).tree
        )
        components = trimesh.Trimesh(vertices, faces, process=False).split(only_watertight=False)
        assert sum(component.volume > 0 for component in components) == 1


def test_an_object_depends_on_its_seed_and_index_alone():
    def generate_object(seed, index):
        return generate_primitive_object(seed, index, count=64, leaves=(1, MAX_LEAVES), ops=CSG_OPERATIONS)

    sample = generate_object(5, 7)
    assert not np.array_equal(sample.points, generate_object(7, 5).points)
    assert np.array_equal(sample.points, generate_object(5, 7).points)
    assert sample.tree.shape == (2 * MAX_LEAVES - 1, trees.TREE_COLUMN_COUNT)
    assert np.abs(sample.points.mean(axis=0)).max() < 1e-6
    assert np.linalg.norm(sample.points, axis=1).max() == pytest.approx(1)
    assert np.allclose(np.linalg.norm(sample.normals, axis=1), 1)


@pytest.mark.parametrize(
    "options",
    [{"leaves": (0, 3)}, {"leaves": (4, 2)}, {"leaves": (1, 99)}, {"ops": ("xor",)}, {"ops": ()}, {"count": 1}],
)
def test_impossible_settings_are_rejected(options):
    with pytest.raises(InputError):
        generate_primitive_object(0, 0, **{"count": 8, "leaves": (1, 6), "ops": UNION, **options})
