"""Each student against its reference implementation, with the same weights."""

import pytest
import torch

from tests.models.students.clouds import make_box_clouds
from tests.models.students.reference import build_reference_student, copy_weights
from tests.models.students.reference.common import pool_visible
from tests.models.students.reference.foldingnet import ReferenceFoldingDecoder
from tests.ops.conftest import needs_cuda
from tests.ops.reference_check import (
    apply_reference_layers,
    assert_matches_reference,
    make_edge_case_masks,
    make_randomised_layer,
)
from v2gcli.models.students.foldingnet import FoldingDecoder
from v2gcli.models.students.layers import GlobalConcatLayer
from v2gcli.models.students.registry import build_encoder
from v2gcli.ops.neighbours import compute_canonical_order, gather_points

CASES = {
    "pointnet": ("pointnet", {}, False, 8, 40),
    "pointnet-full": ("pointnet", {"transforms": "full"}, False, 8, 40),
    "pointnet-none": ("pointnet", {"transforms": "none"}, False, 2, 40),
    "pointnet-embedding": ("pointnet", {"part_features": "embedding"}, True, 8, 40),
    "pointnet2": ("pointnet2", {}, False, 2, 136),
    "dgcnn": ("dgcnn", {}, False, 2, 48),
    "dgcnn-relu-max": ("dgcnn", {"activation": "relu", "pooling": "max"}, False, 2, 48),
    "dgcnn-segmentation": ("dgcnn", {}, True, 2, 64),
    "curvenet": ("curvenet", {}, False, 2, 120),
    "foldingnet": ("foldingnet", {}, False, 2, 48),
    "lean": ("lean", {"drop_path": 0}, False, 2, 270),
    "lean-small": ("lean", {"size": "small", "drop_path": 0}, False, 3, 32),
    "lean-large": ("lean", {"size": "large", "drop_path": 0}, False, 2, 200),
}


def perturb_weights(network):
    """Add noise to every weight, and negate a quarter of the BatchNorm scales."""
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            parameter += 0.01 * torch.randn_like(parameter)
            if name.endswith("norm.weight"):
                parameter[1::4] *= -1
    return network


def run_reference(reference, points, visible):
    output = reference(points)
    if output.anchors is not None:
        visible = visible.gather(2, output.anchors[:, None].expand(-1, visible.shape[1], -1))
    return (
        output.global_embedding,
        pool_visible(output.embedding.mT, visible),
        output.regularisation_loss,
        output.anchors,
        visible.any(2),
    )


def run_student(encoder, points, visible):
    encoding = encoder(points, visible)
    return (
        encoding.global_embedding,
        encoding.view_embeddings,
        encoding.regularisation_loss,
        encoding.anchors,
        encoding.view_mask,
    )


def compute_outputs_and_gradients(run, network, points, visible):
    *outputs, anchors, view_mask = run(network, points, visible)
    outputs = [output.cpu().double() for output in outputs if output is not None]
    generator = torch.Generator().manual_seed(1)
    sum((output * torch.randn(output.shape, generator=generator)).sum() for output in outputs).backward()
    gradients = [parameter.grad for _, parameter in sorted(network.named_parameters())]
    buffers = [buffer for _, buffer in sorted(network.named_buffers())]
    indices = [None if anchors is None else anchors.tolist(), view_mask.tolist()]
    return outputs + [buffer.cpu().double() for buffer in buffers], flatten_tensors(gradients), indices


def flatten_tensors(tensors):
    return torch.cat([tensor.cpu().double().flatten() for tensor in tensors])


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def compute_errors_against_reference(student, arguments, segmentation, batch, size, device, dtype):
    encoder = perturb_weights(build_encoder(student, arguments, segmentation=segmentation))
    reference = copy_weights(encoder, build_reference_student(student, arguments, segmentation=segmentation)).double()
    points, visible = make_box_clouds(batch, size), make_edge_case_masks(batch, size)
    points = gather_points(points, compute_canonical_order(points))  # The references do not sort their input.
    actual = compute_outputs_and_gradients(
        run_student, encoder.to(device, dtype), points.to(device, dtype), visible.to(device)
    )
    expected = compute_outputs_and_gradients(run_reference, reference, points.double(), visible)
    assert actual[2] == expected[2]
    return max(
        compute_relative_error(*pair) for pair in zip(actual[0], expected[0], strict=True)
    ), compute_relative_error(actual[1], expected[1])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.slow
def test_reference_backend_matches_in_float64(case, device_name):
    """Float64 selects the reference back end, and leaves no rounding to flip a ReLU, a maximum or a neighbour."""
    values, gradients = compute_errors_against_reference(*CASES[case], device_name, torch.float64)
    assert values < 1e-9 and gradients < 1e-9


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_cpu_kernels_match_up_to_rounding(case):
    values, gradients = compute_errors_against_reference(*CASES[case], "cpu", torch.float32)
    assert values < 2e-4 and gradients < 2e-2  # One flipped ReLU moves the gradient by about a hundredth.


@pytest.mark.parametrize(("student", "size"), [("pointnet2", 530), ("curvenet", 1040)])
@pytest.mark.slow
def test_large_clouds_are_downsampled_like_the_reference(student, size):
    encoder = perturb_weights(build_encoder(student, {})).double().eval()
    reference = copy_weights(encoder, build_reference_student(student, {}).double()).eval()
    points = make_box_clouds(1, size).double()
    order = compute_canonical_order(points)
    with torch.no_grad():
        actual, expected = encoder(points), reference(gather_points(points, order))
    assert (
        actual.anchors.equal(order.gather(1, expected.anchors))
        and compute_relative_error(actual.global_embedding, expected.global_embedding) < 1e-9
    )


def test_pointnet_decoder_can_use_the_distilled_embedding():
    encoder = perturb_weights(build_encoder("pointnet", {"part_features": "embedding"})).double()
    decoder, reference = (
        encoder.build_point_decoder(0).double(),
        copy_weights(encoder, build_reference_student("pointnet", {}).double()),
    )
    points = make_box_clouds(4, 40).double()
    output = reference(points)
    concatenated = torch.cat([output.embedding.mT, output.global_embedding[:, None].expand(-1, 40, -1)], 2)
    assert (
        compute_relative_error(
            decoder(encoder(points)), apply_reference_layers(concatenated, decoder.first, *decoder.rest)
        )
        < 1e-9
    )


def test_folding_decoder_matches_a_concatenation():
    decoder = FoldingDecoder(6).double()
    reference = copy_weights(decoder, ReferenceFoldingDecoder(6).double())
    code = torch.randn(2, 6, dtype=torch.float64)
    with torch.no_grad():
        assert decoder(code).shape == (2, 2025, 3) and compute_relative_error(decoder(code), reference(code)) < 1e-9


def test_global_concat_layer_matches_a_concatenation(device):
    def apply_reference(point_features, global_features, layer):
        return apply_reference_layers(
            torch.cat([point_features, global_features[:, None].expand(-1, point_features.shape[1], -1)], 2), layer
        )

    layer = GlobalConcatLayer(9, 12)
    layer.load_state_dict(make_randomised_layer(9, 12).state_dict())
    inputs = [torch.randn(3, 20, 4), torch.randn(3, 5)]
    assert_matches_reference(
        lambda point_features, global_features, layer: layer.forward_with_global(point_features, global_features),
        apply_reference,
        inputs,
        [layer],
        device=device,
    )
