"""The Triton kernels against the reference implementations. test_triton.py runs this under Triton's interpreter."""

import os

import pytest
import torch
from torch import nn

from tests.models.students.reference import common as reference
from tests.ops import test_pooling
from tests.ops.reference_check import assert_matches_reference, make_edge_case_masks, make_randomised_layer
from tests.ops.test_neighbours import compute_distances, make_grid_points, parametrize_clouds
from v2gcli.ops.backend import use_triton
from v2gcli.ops.neighbours import ball_query, find_nearest_neighbours, sample_farthest_points
from v2gcli.ops.pooling import pool_differences, pool_neighbours
from v2gcli.ops.triton import search


@pytest.fixture(autouse=True)
def use_triton_interpreter():
    assert os.environ.get("TRITON_INTERPRET") == "1"
    with use_triton():
        yield


@parametrize_clouds
@pytest.mark.parametrize(("size", "count"), [(150, 20), (16, 16), (5, 1)])
def test_farthest_points(make_points, size, count):
    points = make_points(2, size)
    assert sample_farthest_points(points, count).equal(reference.sample_farthest_points(points, count))


@parametrize_clouds
@pytest.mark.parametrize(("size", "radius", "count"), [(150, 0.25, 6), (10, 0.5, 20)])
def test_ball_query(make_points, size, radius, count):
    points = make_points(2, size)
    expected = reference.ball_query(points.double(), points[:, ::4].double(), radius, count)
    assert ball_query(points, points[:, ::4], radius, count).equal(expected)


def test_spatial_nearest_neighbours_break_ties_by_lowest_index():
    points, queries = make_grid_points(2, 130), make_grid_points(2, 21)
    assert find_nearest_neighbours(queries, points, 7).equal(
        compute_distances(queries, points).argsort(dim=2, stable=True)[..., :7]
    )


@pytest.mark.parametrize(("size", "count"), [(70, 5), (6, 9)])
def test_nearest_neighbours_by_features(monkeypatch, size, count):
    monkeypatch.setattr(search, "_SCORE_CHUNK_SIZE", 1500)
    points, queries = torch.randn(2, size, 9) + 50, torch.randn(2, 37, 9) + 50
    assert find_nearest_neighbours(queries, points, count).equal(
        compute_distances(queries, points).argsort(2)[:, :, :count]
    )


def test_oversized_clouds_fall_back_to_the_reference_backend(monkeypatch):
    monkeypatch.setattr(search, "MAX_KERNEL_POINTS", 16)
    monkeypatch.setattr(search, "launch_kernel", None)
    points = torch.rand(2, 40, 3)
    assert sample_farthest_points(points, 9).equal(reference.sample_farthest_points(points, 9))
    assert find_nearest_neighbours(points, points, 4).equal(reference.build_knn_graph(points, 4))
    assert ball_query(points, points, 0.4, 4).equal(reference.ball_query(points, points, 0.4, 4))


def test_nan_coordinates_give_indices_in_range():
    points = torch.rand(2, 20, 3)
    points[0, ::3] = points[1] = torch.nan
    for indices in (
        sample_farthest_points(points, 6),
        ball_query(points, points, 0.3, 5),
        find_nearest_neighbours(points, points, 18),
    ):
        assert indices.min() >= 0 and indices.max() < 20


@pytest.mark.parametrize("kind", ["negative", "tied"])
@pytest.mark.parametrize(
    "implementations", [(pool_neighbours, reference.pool_neighbours), (pool_differences, reference.pool_differences)]
)
def test_neighbour_pooling(kind, implementations):
    assert_matches_reference(
        *implementations, [test_pooling.FEATURES[kind]().repeat(1, 1, 4), torch.randint(37, (3, 19, 4))]
    )


@pytest.mark.parametrize("kind", ["training", "evaluation", "linear"])
def test_embed_and_pool(kind):
    layer = nn.Linear(35, 70) if kind == "linear" else make_randomised_layer(35, 70, slope=0.2)
    inputs = [torch.randn(2, 75, 35) + 1, make_edge_case_masks(2, 75)]
    assert_matches_reference(
        test_pooling.pool_fused, test_pooling.pool_reference, inputs, [layer], training=kind == "training"
    )


def test_embed_and_max_pool_breaks_ties_by_lowest_index():
    features, layer = make_grid_points(1, 40).repeat(1, 2, 1).requires_grad_(), nn.Linear(3, 50)
    layer.weight.data = make_grid_points(1, 50)[0]  # The products are exact.
    test_pooling.pool_fused(features, None, layer).sum().backward()
    assert features.grad[:, :40].any() and not features.grad[:, 40:].any()
