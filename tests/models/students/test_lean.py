"""Tests specific to the lean student. test_reference.py compares it with its reference implementation."""

import copy

import pytest
import torch
from torch import nn

from tests.models.students.clouds import make_box_clouds
from tests.models.students.test_reference import compute_relative_error, flatten_tensors, perturb_weights
from v2gcli.errors import InputError
from v2gcli.models.students.lean import LEAN_ARCHITECTURES, Lean, ResidualBlocks


@pytest.mark.parametrize(("size", "points"), [*((size, 32) for size in LEAN_ARCHITECTURES), ("small", 65_536)])
def test_smallest_and_largest_clouds_are_encoded(size, points):
    encoder, cloud = Lean(size), make_box_clouds(2, points)
    encoding = encoder(cloud, cloud.mT > 0)
    assert encoding.global_embedding.shape == (2, encoder.global_embed_dim) and encoding.view_embeddings.shape == (
        2,
        3,
        encoder.embed_dim,
    )
    assert encoding.global_embedding.isfinite().all() and encoding.anchors.shape == (
        2,
        min(points, LEAN_ARCHITECTURES[size].centre_counts[-1]),
    )


@pytest.mark.parametrize("extent", [(1, 1, 0), (1, 0, 0), (0, 0, 0)], ids=["flat", "line", "point"])
def test_degenerate_clouds_give_finite_gradients(device, extent):
    encoder = Lean().to(device)
    decoder = encoder.build_point_decoder(0).to(device)
    decoder(encoder((make_box_clouds(2, 80) * torch.tensor(extent)).to(device))).square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in [*encoder.parameters(), *decoder.parameters()])


@pytest.mark.parametrize("size", LEAN_ARCHITECTURES)
def test_decoder_kernels_match_the_float64_reference(size):
    encoder, points = Lean(size, drop_path=0), make_box_clouds(4, 150)
    modules, results = perturb_weights(nn.ModuleList([encoder, encoder.build_point_decoder(2)])), []
    for dtype in (torch.float32, torch.float64):
        encoder, decoder = networks = copy.deepcopy(modules).to(dtype)
        features = decoder(encoder(points.to(dtype)), torch.eye(4, 2, dtype=dtype))
        features.sin().sum().backward()
        results.append((features.double(), flatten_tensors([parameter.grad for parameter in networks.parameters()])))
    values, gradients = map(compute_relative_error, *results)
    assert values < 2e-4 and gradients < 2e-2


def test_bfloat16_gradient_approximates_float32():
    encoder, points, weights, gradients = Lean(drop_path=0), make_box_clouds(8, 300), torch.randn(8, 640), []
    for use_bfloat16 in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            loss = (encoder(points).global_embedding * weights).sum()
        gradients.append(flatten_tensors(torch.autograd.grad(loss, list(encoder.parameters()))))
    assert 0.9 < torch.cosine_similarity(*gradients, dim=0) < 1 - 1e-6


def test_drop_path_skips_blocks_per_sample_in_training_only():
    blocks, features, graph = ResidualBlocks(16, 0.5), torch.randn(400, 6, 16), torch.randint(6, (400, 6, 3))
    compute_skipped_fraction = lambda: (blocks(features, graph) == features).flatten(1).all(1).float().mean()  # noqa: E731
    assert 0.03 < compute_skipped_fraction() < 0.11  # One shape in sixteen skips all four.
    blocks.eval()
    assert compute_skipped_fraction() == 0


@pytest.mark.parametrize("arguments", [{"size": "huge"}, {"size": ["small"]}, {"drop_path": 1}, {"drop_path": "some"}])
def test_invalid_argument_is_named_in_the_error(arguments):
    with pytest.raises(InputError, match=f"lean's {next(iter(arguments))} must be"):
        Lean(**arguments)
