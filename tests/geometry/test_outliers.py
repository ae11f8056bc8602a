import numpy as np
import pytest
import trimesh
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from tests.geometry.helpers import (
    load_demo_sample,
    make_box_mesh,
    make_normalised_shape,
    sample_ball_points,
    sample_surface_cloud,
)
from v2gcli.geometry.neighbours import label_connected_components, label_euclidean_clusters, query_sorted_knn
from v2gcli.geometry.normalisation import preprocess_shape
from v2gcli.geometry.outliers import compute_inlier_mask
from v2gcli.io.assembly import make_cloud
from v2gcli.store.artifact import SamplingConfig

LABELS = ["chair", "jug", "lamp", "table"]
FAR = np.array([40.0, -7.0, 3.0])


def sample_scan(label, count=20_000):
    return sample_surface_cloud(load_demo_sample(label).shape, count, np.random.default_rng(0))


def test_the_searches_match_brute_force():
    points = np.random.default_rng(0).normal(size=(400, 3))
    points = points[points[:, 0].argsort()]
    distances = cdist(points, points)
    neighbour_indices, squared_distances = query_sorted_knn(points, np.arange(400), 9)
    assert np.array_equal(neighbour_indices, distances.argsort(axis=1)[:, :9])
    assert np.allclose(squared_distances, np.sort(distances, axis=1)[:, :9] ** 2)
    expected = connected_components(distances <= 0.35)[1]
    assert np.array_equal(np.unique(label_euclidean_clusters(points, 0.35), return_inverse=True)[1], expected)


def test_components_match_scipy():
    faces = np.random.default_rng(0).integers(300, size=(90, 3))
    edges = np.zeros((300, 300), bool)
    edges[faces[:, :1], faces] = True
    expected = connected_components(edges, directed=False)[1]
    assert np.array_equal(np.unique(label_connected_components(300, faces), return_inverse=True)[1], expected)


OUTLIERS = {
    "one outlier": lambda rng: FAR + np.array([[0, 3.0, 0]]),
    "an outlier at the largest coordinate": lambda rng: np.full((1, 3), 1e30),
    "one zero": lambda rng: np.zeros((1, 3)),
    "many zeros": lambda rng: np.zeros((30_000, 3)),
    "another invalid value": lambda rng: np.full((9_000, 3), -9999.0),
    "a small far cluster": lambda rng: FAR + np.array([3, 0, 0]) + sample_ball_points(200, 0.1, rng),
    "two clusters": lambda rng: FAR + np.concatenate([sample_ball_points(50, 0.05, rng) + side for side in (2, -30)]),
}


@pytest.mark.parametrize("outlier_kind", OUTLIERS)
@pytest.mark.parametrize("label", LABELS)
def test_a_scan_with_outliers_gets_the_clean_scans_points(label, outlier_kind):
    rng = np.random.default_rng(1)
    clean, extra = sample_scan(label) + FAR, OUTLIERS[outlier_kind](rng)
    dirty = rng.permutation(np.concatenate([clean, extra]))
    normalised = make_normalised_shape(dirty)
    assert normalised.dropped_points == len(extra)
    assert np.array_equal(normalised.points, make_normalised_shape(clean, keep_strays=True).points)
    assert np.allclose(
        dirty[normalised.source_indices], normalised.points * normalised.radius + normalised.centre, atol=1e-5
    )
    assert make_normalised_shape(dirty, keep_strays=True).radius > 1.5 * normalised.radius


@pytest.mark.parametrize(("count", "outlier_count"), [(20_000, 20), (20_000, 200), (1024, 6)])
@pytest.mark.parametrize("label", LABELS)
def test_scattered_outliers_are_dropped_unless_they_lie_by_the_surface(label, count, outlier_count):
    clean, extra = sample_scan(label, count), sample_ball_points(outlier_count, 2, np.random.default_rng(2))
    inlier_mask = compute_inlier_mask(np.concatenate([clean, extra]))
    assert inlier_mask[:count].all()
    assert cdist(extra[inlier_mask[count:]], clean).min(axis=1).max(initial=0) < (0.4 if outlier_count > 20 else 0.3)


@pytest.mark.parametrize("label", LABELS)
def test_a_point_just_off_a_dense_surface_is_dropped_only_among_other_outliers(label):
    clean = sample_scan(label, 50_000)
    bump = [clean[clean[:, 2].argmax()] + np.array([0, 0, 0.1])]
    assert compute_inlier_mask(np.concatenate([bump, clean])).all()
    outliers = sample_ball_points(50, 2, np.random.default_rng(2))
    assert not compute_inlier_mask(np.concatenate([bump, clean, outliers]))[0]


def test_zeros_within_the_shape_are_invalid_only_if_they_alone_repeat():
    grid = np.stack(np.meshgrid(range(-9, 10), range(-9, 10), [0.0]), axis=-1).reshape(-1, 3)
    assert compute_inlier_mask(grid).all()
    assert compute_inlier_mask(np.tile(grid, (3, 1))).all()
    padded = np.concatenate([grid + 0.5, np.zeros((5, 3))])
    assert compute_inlier_mask(padded).tolist() == [True] * len(grid) + [False] * 5


def subsample_one_side(points, step):
    return np.concatenate([points[points[:, 0] < 0], points[points[:, 0] >= 0][::step]])


INLIER_VARIANTS = {
    "clean": lambda points: points,
    "sparse": lambda points: points[:150],
    "a wire": lambda points: np.concatenate(
        [points, points[points[:, 2].argmax()] + np.linspace(0, (0, 0, 1.5), 25)],
    ),
    "a sparse far side": lambda points: subsample_one_side(points, 40),
    "two components": lambda points: np.concatenate([points, points[:2000] + 6]),
    "a sparse second component": lambda points: np.concatenate([points, points[:500] + np.array([2.5, 0, 0])]),
    "a small component nearby": lambda points: np.concatenate(
        [points, points[:100] * 0.05 + points[points[:, 2].argmax()] + (0, 0, 0.3)]
    ),
    "many small components": lambda points: points * 0.02 + np.repeat(points[:100], 200, axis=0),
    "flat": lambda points: points * (1, 0, 1),
    "a line": lambda points: points * (0, 0, 1),
}


@pytest.mark.parametrize("kind", INLIER_VARIANTS)
@pytest.mark.parametrize("label", LABELS)
def test_inlier_components_are_kept(label, kind):
    assert compute_inlier_mask(INLIER_VARIANTS[kind](sample_scan(label))).all()


def test_a_ground_that_gets_sparser_with_range_is_kept_and_an_outlier_above_it_is_not():
    ranges, angles = np.meshgrid(1 / np.tan(np.linspace(0.05, 1.4, 60)), np.linspace(0, 6.28, 90))
    floor = np.stack([ranges * np.cos(angles), ranges * np.sin(angles), np.ones_like(ranges)], axis=-1).reshape(-1, 3)
    assert np.flatnonzero(~compute_inlier_mask(np.concatenate([floor, [(0, 0, 60)]]))).tolist() == [len(floor)]


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_unit_does_not_matter(scale):
    points = np.concatenate([sample_scan("chair", 2000), [(3, 0, 0)]])
    assert np.flatnonzero(~compute_inlier_mask(points * scale)).tolist() == [2000]


def test_invalid_points_are_counted_with_the_outliers():
    rows = np.concatenate([sample_scan("jug", 2000), [(3, 0, 0)], np.full((7, 3), np.nan)])
    assert preprocess_shape(make_cloud(rows), SamplingConfig(points=256)).dropped_points == 8
    assert preprocess_shape(make_cloud(rows), SamplingConfig(points=256, keep_strays=True)).dropped_points == 7


def concatenate_meshes(*meshes):
    combined = trimesh.util.concatenate([trimesh.Trimesh(*mesh, process=False) for mesh in meshes])
    return np.array(combined.vertices), np.array(combined.faces)


def make_translated_box(extents, offset):
    vertices, faces = make_box_mesh(extents)
    return vertices + offset, faces


@pytest.mark.parametrize(("side", "distance"), [(0.1, 6), (0.02, 3.5), (0.1, 1e4)])
def test_a_small_component_far_from_a_mesh_is_dropped(side, distance):
    dirty = concatenate_meshes(make_box_mesh(), make_translated_box([side] * 3, (distance, 0, 0)))
    normalised = make_normalised_shape(*dirty)
    assert (normalised.dropped_points, normalised.face_indices.tolist(), len(normalised.vertices)) == (
        8,
        list(range(12)),
        8,
    )
    assert np.array_equal(normalised.points, make_normalised_shape(*make_box_mesh()).points)
    assert len(make_normalised_shape(*dirty, keep_strays=True).faces) == 24


@pytest.mark.parametrize(
    "components",
    [
        [make_translated_box((0.001, 0.001, 20), (0, 0, 11.5))],
        [make_translated_box((1, 1, 1), (30, 0, 0))],
        [make_translated_box((0.05, 0.05, 0.05), (0, 0, 1.8))],
        [make_translated_box((0.05, 0.05, 0.05), (0, 0, 1.5 + 0.4 * step)) for step in range(20)],
    ],
    ids=["a wire", "a second component", "a knob", "beads"],
)
def test_a_meshs_inlier_components_are_kept(components):
    assert make_normalised_shape(*concatenate_meshes(make_box_mesh(), *components)).dropped_points == 0
