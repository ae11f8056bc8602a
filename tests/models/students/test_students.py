"""The behaviour that all students share."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from tests.models.students.clouds import make_box_clouds, make_half_space_masks
from tests.ops.operator_counter import OperatorCounter
from v2gcli.errors import InputError
from v2gcli.models.students.foldingnet import FoldingDecoder
from v2gcli.models.students.registry import STUDENTS, build_encoder
from v2gcli.ops.backend import use_reference_backend

parametrize_students = pytest.mark.parametrize("student", STUDENTS)
parametrize_encoders = pytest.mark.parametrize(
    ("student", "segmentation"), [*((name, False) for name in STUDENTS), ("dgcnn", True)]
)


def count_parameters(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def build_mlp(*channel_counts, biases):
    layers = [
        nn.Linear(a, b, bias=bias) for a, b, bias in zip(channel_counts, channel_counts[1:], biases, strict=False)
    ]
    return nn.ModuleList([*layers, *map(nn.BatchNorm1d, channel_counts[1:-1])])


@pytest.mark.parametrize(
    ("student", "arguments", "head", "published"),
    [
        ("pointnet", {"transforms": "full"}, lambda: build_mlp(1024, 512, 256, 40, biases=[1, 1, 1]), 3_471_473),
        ("pointnet2", {}, lambda: build_mlp(1024, 512, 256, 40, biases=[1, 1, 1]), 1_475_688),
        ("dgcnn", {}, lambda: build_mlp(2048, 512, 256, 40, biases=[0, 1, 1]), 1_809_576),
        ("curvenet", {}, lambda: build_mlp(2048, 512, 40, biases=[0, 1]), 2_140_672),
        ("foldingnet", {}, lambda: FoldingDecoder(512), 957_696 + 1_056_262),
    ],
)
def test_parameter_count_matches_the_paper(student, arguments, head, published):
    assert count_parameters(build_encoder(student, arguments), head()) == published


def test_slim_pointnet_parameter_count_matches_mv_v2gd():
    heads = build_mlp(1024, 512, 40, biases=[0, 0]), nn.Linear(1024, 512, bias=False), nn.BatchNorm1d(512)
    assert count_parameters(build_encoder("pointnet", {}), *heads) == 1_570_313


@parametrize_students
@pytest.mark.slow
def test_overfits_a_small_batch(student):
    encoder, points, labels = build_encoder(student, {}), make_box_clouds(4, 32), torch.arange(4)
    head = nn.Sequential(
        nn.BatchNorm1d(encoder.global_embed_dim), nn.Linear(encoder.global_embed_dim, 4)
    ).requires_grad_(False)
    optimiser = torch.optim.Adam(encoder.parameters(), lr=1e-3)  # The head is fixed, so the encoder must learn.
    for _ in range(40):
        loss = functional.cross_entropy(head(encoder(points).global_embedding), labels)
        if loss < 0.1:
            break
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.1


def build_calibrated_modules(student, segmentation, points):
    """Return an encoder and decoder in evaluation mode, with BatchNorm statistics estimated from `points`."""
    encoder = build_encoder(student, {}, segmentation=segmentation)
    modules = nn.ModuleList([encoder, encoder.build_point_decoder(0)])
    for module in modules.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.momentum = 0.9
    with torch.no_grad():
        modules[1](encoder(points))
    return modules.eval()


@parametrize_encoders
def test_evaluation_is_invariant_to_batch_and_point_order(student, segmentation):
    points = (make_box_clouds(3, 140) * 16).round() / 16  # A grid is full of ties.
    visible = make_half_space_masks(points, 2)
    encoder, decoder = build_calibrated_modules(student, segmentation, points)
    order = torch.randperm(140)
    with torch.inference_mode():
        batched, single = encoder(points, visible), encoder(points[1:2, order], visible[1:2, :, order])
        pairs = [
            (batched.global_embedding, single.global_embedding),
            (batched.view_embeddings, single.view_embeddings),
            (decoder(batched)[:, order], decoder(single)),
        ]
    for batched_output, single_output in pairs:
        torch.testing.assert_close(single_output, batched_output[1:2], rtol=1e-3, atol=1e-3)
    assert not torch.allclose(pairs[2][0][1, order], pairs[2][0][1], rtol=1e-3, atol=1e-3)
    if batched.anchors is not None:
        assert points[1, batched.anchors[1]].equal(points[1, order[single.anchors[0]]])


def compute_training_loss(encoder, decoder, points, visible, context):
    encoding = encoder(points, visible)
    outputs = [
        encoding.global_embedding,
        encoding.view_embeddings,
        encoding.regularisation_loss,
        decoder(encoding, context),
    ]
    return encoding, outputs[-1], sum(output.float().sin().mean() for output in outputs if output is not None)


@parametrize_encoders
@pytest.mark.slow
def test_bfloat16_trains_every_parameter_and_keeps_float32_statistics(device, student, segmentation):
    encoder = build_encoder(student, {}, segmentation=segmentation).to(device)
    decoder = encoder.build_point_decoder(3).to(device)
    points, context = make_box_clouds(2, 32).to(device), torch.eye(2, 3, device=device)
    with torch.autocast(device, torch.bfloat16):
        encoding, point_features, loss = compute_training_loss(encoder, decoder, points, points.mT > 0, context)
    loss.backward()
    assert encoding.global_embedding.shape == (2, encoder.global_embed_dim) and encoding.view_embeddings.shape == (
        2,
        3,
        encoder.embed_dim,
    )
    assert encoding.point_features is point_features
    assert (
        encoding.global_embedding.dtype == encoding.view_embeddings.dtype == torch.float32
        and point_features.shape
        == (
            2,
            32,
            decoder.out_channels,
        )
    )
    assert all(parameter.grad.isfinite().all() for parameter in [*encoder.parameters(), *decoder.parameters()])
    assert all(buffer.dtype != torch.bfloat16 and buffer.isfinite().all() for buffer in encoder.buffers())


@parametrize_encoders
def test_bfloat16_output_approximates_float32(device, student, segmentation):
    encoder, points = (
        build_encoder(student, {}, segmentation=segmentation).to(device).eval(),
        make_box_clouds(1, 32).to(device),
    )
    with torch.no_grad():
        exact = encoder(points).global_embedding
        with torch.autocast(device, torch.bfloat16):
            approximate = encoder(points).global_embedding
    assert (approximate - exact).norm() < 0.03 * exact.norm()


@parametrize_encoders
def test_global_embedding_depends_on_every_parameter(student, segmentation):
    """DistributedDataParallel waits for a gradient of each."""
    encoder = build_encoder(student, {}, segmentation=segmentation)
    encoding = encoder(make_box_clouds(2, 32))
    encoding.global_embedding.sum().backward()
    assert encoding.view_embeddings is None and encoding.view_mask is None
    assert [name for name, parameter in encoder.named_parameters() if parameter.grad is None] == []


@parametrize_students
@pytest.mark.slow
def test_multithreaded_step_is_bitwise_reproducible(three_threads, student):
    encoder, points = build_encoder(student, {}), make_box_clouds(4, 40)
    first = nn.ModuleList([encoder, encoder.build_point_decoder(0)])
    second = copy.deepcopy(first)
    for modules in (first, second):
        torch.manual_seed(1)
        compute_training_loss(*modules, points, points.mT > 0, None)[2].backward()
    assert all(a.grad.equal(b.grad) for a, b in zip(first.parameters(), second.parameters(), strict=True))
    assert all(a.equal(b) for a, b in zip(first.buffers(), second.buffers(), strict=True))


@pytest.mark.parametrize("student", ["pointnet2", "curvenet"])
def test_points_beyond_the_first_level_are_decoded(student):
    encoder = build_encoder(student, {}).eval()
    with torch.no_grad():
        assert encoder.build_point_decoder(0).eval()(encoder(make_box_clouds(1, 1100))).shape == (1, 1100, 128)


@parametrize_students
def test_reference_backend_reads_no_tensor_values(student):
    """Export needs that, and fake tensors have none to read."""
    encoder = build_encoder(student, {}).eval()
    with FakeTensorMode(allow_non_fake_inputs=True), use_reference_backend(), torch.no_grad():
        assert encoder(torch.empty(2, 32, 3)).global_embedding.shape == (2, encoder.global_embed_dim)


@parametrize_encoders
@pytest.mark.slow
def test_device_step_never_synchronises_and_has_few_operators(monkeypatch, student, segmentation):
    """Meta tensors have no values, so `item`, `nonzero` and boolean indexing all fail on them."""
    with torch.device("meta"):
        encoder = build_encoder(student, {}, segmentation=segmentation)
        decoder, points, context = encoder.build_point_decoder(3), torch.empty(2, 1024, 3), torch.empty(2, 3)
    with OperatorCounter(monkeypatch) as counter:
        compute_training_loss(encoder, decoder, points, points.mT > 0, context)[2].backward()
    assert counter.operator_count < (4000 if student == "curvenet" else 1000)


@pytest.mark.parametrize(
    ("points", "visible", "message"),
    [
        (torch.zeros(2, 3, 64), None, r"\(batch, points, 3\), not \(2, 3, 64\)"),
        (torch.zeros(2, 8, 3), None, "at least 32 points"),
        (torch.zeros(2, 64, 3), torch.zeros(2, 4, 60, dtype=torch.bool), r"\(2, views, 64\)"),
        (torch.zeros(2, 64, 3), torch.zeros(2, 4, 64), "booleans"),
    ],
)
def test_invalid_input_raises_a_specific_error(points, visible, message):
    with pytest.raises(InputError, match=message):
        build_encoder("pointnet", {})(points, visible)


@pytest.mark.parametrize(
    ("student", "argument"), [("pointnet", "part_features"), ("dgcnn", "activation"), ("dgcnn", "pooling")]
)
def test_unknown_choice_is_named_in_the_error(student, argument):
    with pytest.raises(InputError, match=f"{student}'s {argument} must be one of .*, not 'other'"):
        build_encoder(student, {argument: "other"})


def test_foldingnet_codewords_are_distinct_under_autocast():
    torch.manual_seed(0)
    encoder, points = (
        build_encoder("foldingnet", {}, segmentation=False).eval(),
        torch.randn(8, 128, 3) * torch.rand(8, 1, 3),
    )
    codewords = encoder(points).global_embedding
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(encoder(points).global_embedding, codewords)
    assert codewords.std(0).mean() > 0.1 * codewords.mean(0).abs().mean()
