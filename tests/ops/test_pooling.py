import pytest
import torch
from torch import nn

from tests.models.students.reference import common as reference
from tests.ops.reference_check import (
    apply_reference_layers,
    assert_matches_reference,
    make_edge_case_masks,
    make_randomised_layer,
)
from v2gcli.errors import InputError
from v2gcli.ops.pooling import (
    embed_and_max_pool,
    embed_and_mean_pool,
    pool_differences,
    pool_neighbours,
    pool_visible,
    sum_neighbours,
)

FEATURES = {
    "mixed": lambda: torch.randn(3, 37, 21),
    "negative": lambda: -1 - torch.rand(3, 37, 21),
    "tied": lambda: torch.randint(-2, 1, (3, 37, 21)).float(),
}


@pytest.mark.parametrize("kind", FEATURES)
def test_pool_visible_matches_a_dense_mask(device, kind):
    assert_matches_reference(
        pool_visible, reference.pool_visible, [FEATURES[kind](), make_edge_case_masks(3, 37)], device=device
    )


def test_empty_views_give_zeros_and_no_gradient(device):
    features = torch.randn(2, 9, 4, device=device, requires_grad=True)
    pooled = pool_visible(features, torch.zeros(2, 3, 9, dtype=torch.bool, device=device))
    pooled.sum().backward()
    assert pooled.shape == (2, 3, 4) and not pooled.any() and not features.grad.any()


@pytest.mark.parametrize("kind", FEATURES)
@pytest.mark.parametrize("k", [1, 7, 256, 300])
@pytest.mark.parametrize(
    "implementations", [(pool_neighbours, reference.pool_neighbours), (pool_differences, reference.pool_differences)]
)
def test_neighbour_pooling_matches_a_gather(device, implementations, kind, k):
    assert_matches_reference(*implementations, [FEATURES[kind](), torch.randint(37, (3, 11, k))], device=device)


def test_neighbour_pooling_in_bfloat16(device):
    """Small integers are exact in bfloat16."""
    inputs = [torch.randint(-50, 50, (3, 37, 32)).float(), torch.randint(37, (3, 11, 7))]
    pool_in_bfloat16 = lambda x, graph: pool_differences(x.bfloat16(), graph)  # noqa: E731
    assert_matches_reference(pool_in_bfloat16, reference.pool_differences, inputs, device=device, tolerance=1e-2)


@pytest.mark.parametrize("out_channels", [21, 32])
def test_sum_neighbours_with_constant_weights(device, three_threads, out_channels):
    graph, weights = torch.randint(37, (4, 11, 3)), torch.rand(4, 11, 3)
    assert_matches_reference(
        lambda x: sum_neighbours(x, graph.to(device), weights.to(device)),
        lambda x: (reference.gather_points(x, graph) * weights[..., None]).sum(2),
        [torch.randn(4, 37, out_channels)],
        device=device,
    )


def test_sum_neighbours_matches_a_gather(device):
    inputs = [torch.randn(3, 37, 21), torch.randint(37, (3, 11, 3)), torch.rand(3, 11, 3)]
    assert_matches_reference(
        sum_neighbours,
        lambda x, indices, w: (reference.gather_points(x, indices) * w[..., None]).sum(2),
        inputs,
        device=device,
    )


def test_mismatched_masks_are_rejected():
    with pytest.raises(InputError, match=r"\(2, views, 9\)"):
        pool_visible(torch.randn(2, 9, 4), torch.ones(2, 3, 12, dtype=torch.bool))


def pool_fused(features, visible, layer):
    return embed_and_max_pool(features, layer, visible)


def pool_reference(features, visible, layer):
    embedded = layer(features) if isinstance(layer, nn.Linear) else apply_reference_layers(features, layer)
    return torch.cat([embedded.max(1, keepdim=True).values, reference.pool_visible(embedded, visible)], 1)


def pool_fused_with_mean(features, visible, layer):
    pooled, mean = embed_and_mean_pool(features, layer, visible)
    return torch.cat([pooled, mean[:, None]], 1)


def pool_reference_with_mean(features, visible, layer):
    embedded = apply_reference_layers(features, layer)
    pooled = [
        embedded.max(1, keepdim=True).values,
        reference.pool_visible(embedded, visible),
        embedded.mean(1, keepdim=True),
    ]
    return torch.cat(pooled, 1)


parametrize_pooling = pytest.mark.parametrize(
    "implementations",
    [(pool_fused, pool_reference), (pool_fused_with_mean, pool_reference_with_mean)],
    ids=["max", "mean"],
)


@parametrize_pooling
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("in_channels", "out_channels", "slope"), [(7, 13, 0.2), (72, 320, 0.0), (128, 320, 0.0)])
def test_fused_pooling_matches_the_reference(device, implementations, training, in_channels, out_channels, slope):
    inputs = [torch.randn(3, 45, in_channels).relu(), make_edge_case_masks(3, 45)]
    assert_matches_reference(
        *implementations,
        inputs,
        [make_randomised_layer(in_channels, out_channels, slope=slope)],
        device=device,
        training=training,
    )


@parametrize_pooling
def test_duplicate_points_get_the_gradient_once(device, implementations):
    def duplicate_input(pool):
        return lambda features, visible, layer: pool(features.repeat(1, 2, 1), visible, layer)

    inputs = [torch.randn(2, 20, 6), make_edge_case_masks(2, 40)]
    assert_matches_reference(
        *map(duplicate_input, implementations), inputs, [make_randomised_layer(6, 16)], device=device
    )


@parametrize_pooling
def test_fused_pooling_on_several_threads(three_threads, implementations):
    assert_matches_reference(
        *implementations, [torch.randn(5, 30, 6), make_edge_case_masks(5, 30)], [make_randomised_layer(6, 16)]
    )


def test_fused_pooling_accepts_a_linear_layer(device):
    assert_matches_reference(
        pool_fused,
        pool_reference,
        [torch.randn(3, 45, 7), make_edge_case_masks(3, 45)],
        [nn.Linear(7, 12)],
        device=device,
    )


def test_covariance_is_accurate_for_a_large_mean():
    inputs = [torch.randn(2, 300, 4) + 100, make_edge_case_masks(2, 300)]
    assert_matches_reference(pool_fused, pool_reference, inputs, [make_randomised_layer(4, 8, slope=1)], tolerance=1e-3)


def test_per_point_embedding_is_not_saved_for_backward():
    features, sizes = torch.randn(2, 500, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda tensor: tensor):
        embed_and_max_pool(features, make_randomised_layer(8, 256), make_edge_case_masks(2, 500))
    assert max(sizes) == features.numel()
