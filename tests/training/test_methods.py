import pytest
import torch

import v2gcli
from v2gcli.training.methods.matching import MaskedBatchNorm, compute_logit_distillation_loss


def test_the_loss_is_eq_4_and_5_as_a_mean_and_skips_empty_views():
    torch.manual_seed(0)
    features, descriptors = torch.randn(3, 20, 6) - 2, torch.rand(3, 4, 5)
    visible = torch.rand(3, 4, 20) < 0.4
    visible[1, 2] = False
    loss = v2gcli.DistillationLoss(6, 5)
    pairs = [(shape, view) for shape in range(3) for view in range(4) if visible[shape, view].any()]
    pooled = torch.stack([features[shape][visible[shape, view]].amax(0) for shape, view in pairs])
    expected = (loss.align(pooled).relu() - torch.stack([descriptors[pair] for pair in pairs])).abs().mean()
    assert len(pairs) == 11
    torch.testing.assert_close(loss(features, visible, descriptors), expected)


def test_a_batch_that_no_view_sees_gives_zero_and_a_gradient():
    loss, features = v2gcli.DistillationLoss(6, 5), torch.randn(2, 9, 6, requires_grad=True)
    value = loss(features, torch.zeros(2, 3, 9, dtype=torch.bool), torch.rand(2, 3, 5))
    value.backward()
    assert value == 0
    assert all(parameter.grad is not None for parameter in loss.parameters())


def test_standardised_targets_make_the_teachers_units_irrelevant():
    features, visible, descriptors = torch.randn(4, 9, 6), torch.ones(4, 3, 9, dtype=torch.bool), torch.rand(4, 3, 5)
    values = []
    for targets in (descriptors, 50 * descriptors + 7):
        torch.manual_seed(0)
        loss = v2gcli.DistillationLoss(6, 5)
        loss.standardise(targets)
        values.append(loss(features, visible, targets))
    torch.testing.assert_close(*values)


def test_a_standardised_loss_is_the_same_when_reloaded():
    features, visible, descriptors = torch.randn(4, 9, 6), torch.ones(4, 3, 9, dtype=torch.bool), torch.rand(4, 3, 5)
    saved, loaded = v2gcli.DistillationLoss(6, 5), v2gcli.DistillationLoss(6, 5)
    saved.standardise(descriptors)
    loaded.load_state_dict(saved.state_dict())
    aligned = saved.align(features.amax(1).repeat_interleave(3, 0))
    targets = ((descriptors - descriptors.mean((0, 1))) / descriptors.std((0, 1))).flatten(0, 1)
    torch.testing.assert_close(loaded(features, visible, descriptors), (aligned - targets).abs().mean())


def test_components_are_the_directions_in_which_descriptors_vary_most():
    torch.manual_seed(0)
    axes, leading_components = torch.linalg.qr(torch.randn(8, 8))[0], torch.randn(500, 2)
    descriptors = torch.cat([leading_components, 0.1 * torch.randn(500, 6)], 1) @ axes + 3
    loss = v2gcli.DistillationLoss(2, 8, components=2)
    loss.standardise(descriptors)
    optimiser = torch.optim.Adam(loss.parameters(), 0.05)
    for _ in range(200):
        optimiser.zero_grad()
        loss.compute_pooled_loss(leading_components, descriptors).backward()
        optimiser.step()
    assert (
        loss.compute_pooled_loss(leading_components, descriptors)
        < 0.01
        < 1
        < loss.compute_pooled_loss(leading_components.roll(1, 0), descriptors)
    )


def test_masked_batch_norm_is_batch_norm_of_the_selected_rows():
    torch.manual_seed(0)
    features, keep_mask = torch.randn(12, 5, requires_grad=True), torch.rand(12) < 0.6
    masked, reference, weights = MaskedBatchNorm(5), torch.nn.BatchNorm1d(5), torch.randn(5)
    outputs = masked(features, keep_mask.float())[keep_mask], reference(features[keep_mask])
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad((output @ weights).cos().sum(), features) for output in outputs))
    torch.testing.assert_close(
        (masked.running_mean, masked.running_var), (reference.running_mean, reference.running_var)
    )


def test_the_logit_loss_is_the_softened_divergence():
    student, teacher = torch.tensor([[0.0, 0.0]]), 2 * torch.tensor([[0.75, 0.25]]).log()
    assert float(compute_logit_distillation_loss(student, teacher, 2.0)) == pytest.approx(4 * 0.130812, abs=1e-5)


def test_a_one_hot_teacher_gives_the_gradient_of_smoothed_cross_entropy():
    torch.manual_seed(0)
    student, labels = torch.randn(6, 5, requires_grad=True), torch.arange(6) % 5
    distillation_loss = compute_logit_distillation_loss(student, 1000 * torch.eye(5)[labels], 1.0, smoothing=0.2)
    label_loss = torch.nn.functional.cross_entropy(student, labels, label_smoothing=0.2)
    torch.testing.assert_close(*(torch.autograd.grad(loss, student) for loss in (distillation_loss, label_loss)))


@pytest.mark.slow
def test_the_public_dataset_serves_a_custom_loop(tiny):
    dataset = v2gcli.DistillationDataset(tiny.descriptors, tiny.visibility)
    batch = next(iter(torch.utils.data.DataLoader(dataset, batch_size=24)))
    assert (len(dataset), dataset.classes) == (24, ["chair", "lamp", "mug"])
    assert batch["label"].bincount().tolist() == [8, 8, 8]
    encoder, loss = torch.nn.Linear(3, 16), v2gcli.DistillationLoss(16, 512)
    loss(encoder(batch["points"]), batch["visible"], batch["descriptors"]).backward()
    assert encoder.weight.grad.abs().sum() > 0
    with pytest.raises(v2gcli.InputError, match="different shapes or cameras"):
        v2gcli.DistillationDataset(tiny.descriptors, v2gcli.visibility(tiny.shapes, views=6))
