"""The vectorised parts of surfel fitting, against SciPy."""

import numpy as np
import pytest
from scipy.spatial import ConvexHull, KDTree

from v2gcli.geometry.neighbours import build_knn_graph
from v2gcli.rendering.surfels import CLIP_LINE_COUNT, fit_clip_lines

CLOUDS = {
    "random": lambda rng, count: rng.uniform(-1, 1, (count, 3)),
    "a grid, full of ties": lambda rng, count: np.argwhere(np.ones((12, 12, 21)))[:count] / 32,
    "a tiny cluster and outliers": lambda rng, count: (
        rng.normal(size=(count, 3)) * np.where(rng.random((count, 1)) < 0.9, 1e-6, 1)
    ),
}


@pytest.mark.parametrize("count", [1, 7, 24, 33, 3000])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_neighbours_match_a_kd_tree(cloud, count):
    points, k = np.ascontiguousarray(CLOUDS[cloud](np.random.default_rng(count), count)), min(24, count)
    neighbours = build_knn_graph(points, k)
    assert neighbours[:, 0].tolist() == list(range(count))
    assert all(len(set(row)) == k for row in neighbours.tolist())
    distances = np.linalg.norm(points[neighbours] - points[:, None], axis=2)
    assert np.allclose(distances, KDTree(points).query(points, range(1, k + 1))[0], rtol=1e-4, atol=0)


def test_clip_lines_are_the_nearest_edges_of_the_convex_outline():
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (300, 3)) * (1, 1, 0.02)
    neighbours, normals = build_knn_graph(points, 24), np.tile([0.0, 0, 1], (300, 1))
    clip_lines = fit_clip_lines(points, neighbours, normals, np.full(300, 0.03), np.full(300, 0.33))
    for point, neighbour_indices, point_lines in zip(points, neighbours, clip_lines, strict=True):
        offsets = points[neighbour_indices] - point
        projected = offsets[(np.linalg.norm(offsets, axis=1) <= 0.33) & (np.abs(offsets[:, 2]) <= 0.03), :2]
        backward = -max(projected, key=np.linalg.norm) / np.linalg.norm(projected, axis=1).max()
        expected = np.vstack([ConvexHull(projected).equations * (1, 1, -1), [*backward, (projected @ backward).max()]])
        assert np.allclose(point_lines[:, 3], np.sort(expected[:, 2])[:CLIP_LINE_COUNT])
        assert np.abs(point_lines[:, None, [0, 1, 3]] - expected).max(axis=2).min(axis=1).max() < 1e-9
