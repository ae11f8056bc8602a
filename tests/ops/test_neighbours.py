"""Sampling, ball query, nearest neighbours and what is built on them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.students.reference import common as reference
from tests.models.students.reference.lean import compute_covariance_features as compute_reference_covariance_features
from tests.ops.reference_check import apply_reference_layers, assert_matches_reference, make_randomised_layer
from v2gcli.ops.backend import use_reference_backend
from v2gcli.ops.neighbours import (
    ball_query,
    compute_canonical_order,
    compute_chamfer_distance,
    compute_covariance_features,
    compute_neighbour_offsets,
    find_nearest_neighbours,
    gather_points,
    interpolate_features,
    pool_offsets,
    sample_farthest_points,
)


def make_grid_points(batch, count):
    """Points with many equal distances and some duplicates, all exact in float32."""
    return torch.randint(-4, 5, (batch, count, 3)) / 8


def compute_distances(a, b):
    return (a[:, :, None] - b[:, None]).norm(dim=3)


parametrize_clouds = pytest.mark.parametrize(
    "make_points", [make_grid_points, lambda *size: torch.rand(*size, 3)], ids=["ties", "random"]
)


@parametrize_clouds
def test_canonical_order_is_permutation_invariant(device, make_points):
    points = make_points(2, 300).to(device)
    shuffled = points[:, torch.randperm(300)]
    assert gather_points(points, compute_canonical_order(points)).equal(
        gather_points(shuffled, compute_canonical_order(shuffled))
    )


def test_canonical_order_prefix_is_an_unbiased_sample():
    points = torch.rand(8, 1000, 3)
    first = gather_points(points, compute_canonical_order(points)[:, :200])
    assert (first.mean(1) - 0.5).abs().max() < 0.08 and first.std(1).min() > 0.25


@parametrize_clouds
@pytest.mark.parametrize(("size", "count"), [(150, 40), (33, 33), (5, 1)])
def test_farthest_points_match_the_reference(device, make_points, size, count):
    points = make_points(3, size)
    assert sample_farthest_points(points.to(device), count).cpu().equal(reference.sample_farthest_points(points, count))


@pytest.mark.slow
def test_farthest_points_export_as_one_loop_for_any_batch():
    class Sampler(torch.nn.Module):
        def forward(self, points):
            return sample_farthest_points(points, 40)

    with use_reference_backend():
        exported = torch.export.export(Sampler(), (torch.rand(2, 90, 3),), dynamic_shapes=({0: torch.export.Dim("b")},))
    points = torch.rand(5, 90, 3)
    assert (
        exported.module()(points).equal(reference.sample_farthest_points(points, 40)) and len(exported.graph.nodes) < 40
    )


@parametrize_clouds
@pytest.mark.parametrize(("size", "radius", "count"), [(150, 0.25, 8), (700, 0.125, 4), (10, 0.5, 16)])
def test_ball_query_matches_a_sort(device, make_points, size, radius, count):
    points = make_points(2, size)
    centres = points[:, ::2] if size < 700 else points
    indices = ball_query(points.to(device), centres.to(device), radius, count)
    assert indices.cpu().equal(reference.ball_query(points.double(), centres.double(), radius, count))


@pytest.mark.parametrize("count", [1, 3, 20, 40])
@pytest.mark.parametrize(
    "make_points",
    [
        lambda: make_grid_points(2, 130),
        lambda: torch.randn(2, 601, 16),
        lambda: torch.randn(2, 100, 3) + 1000,
        lambda: torch.rand(1, 200, 1).sort(1).values,
        lambda: torch.ones(1, 70, 3),
        lambda: torch.randn(2, 7, 3),
    ],
    ids=["ties", "wide", "far from the origin", "sorted", "coincident", "few"],
)
def test_nearest_neighbours_are_sorted_by_distance(device, make_points, count):
    points = make_points()
    indices = find_nearest_neighbours(points.to(device), points.to(device), count).cpu()
    pair_distances = compute_distances(points, points).square()
    torch.testing.assert_close(
        pair_distances.gather(2, indices), pair_distances.sort(2).values[:, :, :count], rtol=1e-4, atol=1e-5
    )
    assert indices.sort(2).values.diff(dim=2).all()


@pytest.mark.slow
def test_onnx_search_breaks_ties_like_the_kernels():
    runtime = pytest.importorskip("onnxruntime")

    class Search(torch.nn.Module):
        def forward(self, points):
            return find_nearest_neighbours(points, points, 12)

    points = make_grid_points(2, 300) / 3 + 0.1
    with use_reference_backend():
        graph = torch.onnx.export(torch.export.export(Search().eval(), (points,)), verbose=False).model_proto
    (indices,) = runtime.InferenceSession(graph.SerializeToString()).run(None, {"points": points.numpy()})
    assert torch.from_numpy(indices).equal(Search()(points))


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 45), st.integers(0, 2**31))
@settings(max_examples=60, deadline=None, derandomize=True)
def test_spatial_kernels_break_ties_by_lowest_index(size, query_count, count, seed):
    torch.manual_seed(seed)
    points, queries = make_grid_points(2, size), make_grid_points(2, query_count)
    expected = compute_distances(queries, points).argsort(dim=2, stable=True)
    assert find_nearest_neighbours(queries, points, count).equal(expected[:, :, :count])
    assert sample_farthest_points(points, count).equal(reference.sample_farthest_points(points, count))


def test_nan_coordinates_give_indices_in_range(device):
    points = torch.rand(2, 90, 3, device=device)
    points[0, ::3] = points[1] = torch.nan
    results = [sample_farthest_points(points, 30), ball_query(points, points, 0.3, 5)]
    for indices in [*results, find_nearest_neighbours(points, points, 1), find_nearest_neighbours(points, points, 20)]:
        assert indices.min() >= 0 and indices.max() < 90


def test_interpolation_weights_the_three_nearest(device):
    points, queries = torch.rand(2, 20, 3), torch.rand(2, 50, 3)
    queries[:, :5] = points[:, :5]
    pair_distances, nearest = compute_distances(queries.double(), points.double()).sort(2)
    weights = torch.nn.functional.normalize(1 / (pair_distances[:, :, :3].square() + 1e-8), p=1, dim=2)
    assert_matches_reference(
        lambda features: interpolate_features(features, points.to(device), queries.to(device)),
        lambda features: (reference.gather_points(features, nearest[:, :, :3]) * weights[..., None]).sum(2),
        [torch.randn(2, 20, 6)],
        device=device,
    )


@pytest.mark.parametrize("augmented", [True, False])
def test_chamfer_matches_brute_force(device, augmented):
    def compute_brute_force_chamfer(a, b):
        means = torch.stack([compute_distances(a, b).amin(2).mean(1), compute_distances(a, b).amin(1).mean(1)])
        return means.amax(0) if augmented else means.sum(0)

    inputs = [torch.rand(3, 75, 3), torch.rand(3, 50, 3)]
    assert_matches_reference(
        lambda a, b: compute_chamfer_distance(a, b, augmented=augmented),
        compute_brute_force_chamfer,
        inputs,
        device=device,
    )


def test_chamfer_matches_hand_computed_values_with_finite_gradients(device):
    a = torch.tensor([[[0.0, 0, 0], [0, 3, 4]]], device=device, requires_grad=True)
    b = torch.tensor([[[0.0, 0, 0], [0, 0, -3], [-3, 0, 0]]], device=device)
    assert compute_chamfer_distance(a, b, augmented=True).item() == pytest.approx(2.5)
    total = compute_chamfer_distance(a, b, augmented=False)
    total.backward()
    assert total.item() == pytest.approx(2.5 + 2) and a.grad.isfinite().all()


def test_offsets_are_neighbour_minus_centre(device, three_threads):
    points, centres, graph = torch.rand(4, 30, 3), torch.rand(4, 9, 3), torch.randint(30, (4, 9, 5))
    offsets = compute_neighbour_offsets(points.to(device), centres.to(device), graph.to(device))
    assert offsets.cpu().equal(reference.gather_points(points, graph) - centres[:, :, None])


@pytest.mark.parametrize("extent", [(1, 1, 1), (1, 1, 0), (1, 0, 0), (0, 0, 0)], ids=["solid", "flat", "line", "point"])
def test_covariance_features_match_the_matrix_form(device, extent):
    offsets = (0.1 * torch.randn(2, 50, 12, 3) * torch.tensor(extent)) @ torch.linalg.qr(torch.randn(3, 3)).Q
    actual = compute_covariance_features(offsets.to(device)).cpu()
    torch.testing.assert_close(
        actual, compute_reference_covariance_features(offsets.double()).mT.float(), rtol=0, atol=1e-3
    )


def test_covariance_features_of_a_plane_contain_its_normal(device):
    normal = torch.tensor([0.6, 0, 0.8])
    offsets = torch.randn(1, 1, 200, 3)
    offsets -= (offsets @ normal)[..., None] * normal
    outer = compute_covariance_features(offsets.to(device))[0, 0, 6:12].cpu() / 2
    torch.testing.assert_close(outer, torch.tensor([0.36, 0, 0.64, 0, 0.48, 0]), rtol=0, atol=5e-3)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("width", "slope", "bias"), [(32, 0.0, False), (16, 0.2, True), (7, 0.0, False)])
def test_pooled_offsets_match_materialised_edges(device, three_threads, training, width, slope, bias):
    offsets = torch.randn(3, 140, 5, 3) / 10 + 0.03
    assert_matches_reference(
        lambda layer: pool_offsets(offsets.to(device), layer),
        lambda layer: apply_reference_layers(offsets.double(), layer).max(2).values,
        [],
        [make_randomised_layer(3, width, slope=slope, bias=bias)],
        device=device,
        training=training,
        tolerance=3e-4,
    )
