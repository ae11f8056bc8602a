from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from tests.models.students.reference.common import gather_points
from tests.ops.reference_check import apply_reference_layers, assert_matches_reference, make_randomised_layer
from v2gcli.ops.backend import use_reference_backend
from v2gcli.ops.edge_conv import apply_edge_convolution, mean_pool_edges, pool_edges
from v2gcli.ops.layers import HalfDropout, LinearBatchNormActivation, add_batch_norm_residual, linear_relu


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("slope", "bias", "channel_count"), [(0.0, True, 64), (0.2, False, 13), (1.0, False, 2)])
def test_layer_matches_torch(device, training, slope, bias, channel_count):
    layer = make_randomised_layer(5, channel_count, slope=slope, bias=bias)
    inputs = [torch.randn(3, 101, 5)]
    assert_matches_reference(
        lambda x, layer: layer(x), apply_reference_layers, inputs, [layer], device=device, training=training
    )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("gates", [None, torch.tensor([1.25, 0, 1.25])], ids=["ungated", "gated"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_residual_sum_matches_torch(device, three_threads, training, gates, dtype, tolerance):
    def compute_fused(values, residual, norm):
        return add_batch_norm_residual(
            values.to(dtype), norm, residual.to(dtype), None if gates is None else gates.to(device)
        )

    def compute_reference(values, residual, norm):
        return residual + norm(values.mT).mT * (1 if gates is None else gates[:, None, None])

    inputs, norm = [torch.randn(3, 150, 21) + 1, torch.randn(3, 150, 21)], make_randomised_layer(1, 21).norm
    assert_matches_reference(
        compute_fused, compute_reference, inputs, [norm], device=device, training=training, tolerance=tolerance
    )


def test_linear_relu_matches_torch(device, three_threads):
    inputs = [torch.randn(3, 150, 9), torch.randn(21, 9), torch.randn(21)]
    assert_matches_reference(linear_relu, lambda x, weight, bias: (x @ weight.T + bias).relu(), inputs, device=device)


def test_statistics_are_accurate_for_a_large_mean():
    normalised = LinearBatchNormActivation(4, 8, slope=1)(torch.randn(1000, 4) + 3000).detach()
    assert normalised.mean(0).abs().max() < 5e-3 and (normalised.std(0) - 1).abs().max() < 5e-3


def test_momentum_none_gives_a_cumulative_average(device):
    layer = make_randomised_layer(3, 4)
    layer.norm.momentum = None
    assert_matches_reference(
        lambda x, layer: layer(x) + layer(2 * x),
        lambda x, layer: apply_reference_layers(x, layer) + apply_reference_layers(2 * x, layer),
        [torch.randn(20, 3)],
        [layer],
        device=device,
    )


def test_single_value_is_rejected_in_training(device):
    with pytest.raises(ValueError, match="more than"):
        make_randomised_layer(3, 4).to(device)(torch.randn(1, 3, device=device))


@pytest.mark.parametrize("use_backend", [nullcontext, use_reference_backend])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_is_independent_unbiased_and_seeded(use_backend, dtype):
    features = torch.ones(3, 1001, 13, dtype=dtype, requires_grad=True)

    def apply_dropout(seed):
        torch.manual_seed(seed)
        with use_backend():
            return HalfDropout()(features)

    dropped = apply_dropout(0)
    dropped.sum().backward()
    assert dropped.dtype == dtype and dropped.unique().tolist() == [0, 2]
    assert (
        torch.equal(features.grad, dropped)
        and torch.equal(apply_dropout(0), dropped)
        and not torch.equal(apply_dropout(1), dropped)
    )
    signs = dropped.detach().float().flatten() - 1
    assert abs(signs.mean()) < 0.02
    assert all(abs((signs * signs.roll(gap)).mean()) < 0.02 for gap in (1, 8, 13))


def test_dropout_is_identity_in_evaluation():
    features = torch.randn(4, 5)
    assert torch.equal(HalfDropout().eval()(features), features)


def apply_fused_convolution(features, graph, *layers):
    return apply_edge_convolution(features, graph, layers)


def apply_reference_convolution(features, graph, *layers):
    neighbours = gather_points(features, graph)
    centres = features[:, :, None].expand_as(neighbours)
    return apply_reference_layers(torch.cat([neighbours - centres, centres], 3), *layers).max(2).values


def make_randomised_layers(*channel_counts, **options):
    return [make_randomised_layer(*pair, **options) for pair in pairwise(channel_counts)]


def make_padded_ball_indices(batch, points, centres, size):
    """Balls of 1 to `size` distinct points, padded with their first."""
    members = torch.rand(batch, centres, points).argsort(2)[:, :, :size]
    return torch.where(torch.arange(size) <= torch.randint(size, (batch, centres, 1)), members, members[:, :, :1])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("channel_counts", [(10, 13), (10, 64), (10, 16, 9)])
def test_edge_convolution_matches_materialised_edges(device, training, channel_counts):
    inputs = [torch.randn(3, 30, 5) + 2, torch.randint(30, (3, 30, 6))]
    layers = make_randomised_layers(*channel_counts, slope=0.2, bias=False)
    assert_matches_reference(
        apply_fused_convolution, apply_reference_convolution, inputs, layers, device=device, training=training
    )


@pytest.mark.parametrize("channel_counts", [(10, 13), (10, 16, 9)])
def test_tied_neighbours_get_the_gradient_once(device, channel_counts):
    def duplicate_input(convolution):
        return lambda features, *rest: convolution(features.repeat(1, 2, 1), *rest)

    inputs = [torch.randn(2, 6, 5), torch.randint(12, (2, 12, 8))]
    assert_matches_reference(
        duplicate_input(apply_fused_convolution),
        duplicate_input(apply_reference_convolution),
        inputs,
        make_randomised_layers(*channel_counts),
        device=device,
    )


def pool_fused_balls(points, centres, balls, *layers):
    weight = layers[0].linear.weight
    return pool_edges(points @ weight.T, -centres @ weight.T, balls, layers)


def pool_reference_balls(points, centres, balls, *layers):
    return apply_reference_layers(gather_points(points, balls) - centres[:, :, None], *layers).max(2).values


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("channel_counts", [(3, 12), (3, 12, 10, 20), (3, 64, 64, 128)])
def test_padding_counts_in_batch_statistics(device, training, channel_counts):
    inputs = [torch.randn(2, 40, 3), torch.randn(2, 15, 3), make_padded_ball_indices(2, 40, 15, 9)]
    assert_matches_reference(
        pool_fused_balls,
        pool_reference_balls,
        inputs,
        make_randomised_layers(*channel_counts),
        device=device,
        training=training,
    )


@pytest.mark.parametrize("channel_counts", [(3, 6), (3, 6, 5, 7)])
def test_edge_pooling_over_several_blocks_and_threads(three_threads, channel_counts):
    inputs = [torch.randn(5, 40, 3), torch.randn(5, 130, 3), make_padded_ball_indices(5, 40, 130, 9)]
    assert_matches_reference(pool_fused_balls, pool_reference_balls, inputs, make_randomised_layers(*channel_counts))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("centres", "channel_count"), [(12, 7), (200, 16)])
def test_mean_pool_edges_matches_materialised_edges(device, training, centres, channel_count):
    def compute_reference(source, target, graph, layer):
        return apply_reference_layers(
            functional.leaky_relu(gather_points(source, graph) + target[:, :, None], 0.2), layer
        ).mean(2)

    inputs = [
        torch.randn(2, 30, channel_count),
        torch.randn(2, centres, channel_count),
        torch.randint(30, (2, centres, 6)),
    ]
    assert_matches_reference(
        mean_pool_edges,
        compute_reference,
        inputs,
        [make_randomised_layer(channel_count, channel_count, slope=0.2)],
        device=device,
        training=training,
    )
