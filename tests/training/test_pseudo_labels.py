import torch

from v2gcli.training.pseudo_labels import EnsembleMemberOutput, compute_pseudo_labels, find_nearest_labels

LABELS = torch.arange(40) % 4


def simulate_member(true_labels, noise, seed):
    """A network whose calibrated logits have Gaussian noise, and whose features are those logits."""
    all_labels = torch.cat([LABELS, true_labels])
    evidence = torch.eye(4)[all_labels] + noise * torch.randn(
        len(all_labels), 4, generator=torch.Generator().manual_seed(seed)
    )
    return EnsembleMemberOutput(evidence, evidence[len(LABELS) :] / noise**2)


def compute_accuracy(predicted, true_labels):
    return float((predicted == true_labels).float().mean())


def test_an_ensemble_with_independent_errors_beats_each_member():
    true_labels = torch.arange(2000) % 4
    members = [simulate_member(true_labels, 0.6, seed) for seed in (0, 1)]
    single_accuracy = max(
        compute_accuracy(compute_pseudo_labels([member], LABELS)[0][:, 0], true_labels) for member in members
    )
    assert compute_accuracy(compute_pseudo_labels(members, LABELS)[0][:, 0], true_labels) > single_accuracy + 0.08


def test_label_shift_is_corrected_and_sampling_is_rebalanced():
    true_labels = torch.cat([torch.zeros(1700, dtype=torch.long), 1 + torch.arange(300) % 3])
    member = simulate_member(true_labels, 0.5, 0)
    classes, scores, weights = compute_pseudo_labels([member], LABELS)
    assert compute_accuracy(classes[:, 0], true_labels) > compute_accuracy(member.logits.argmax(1), true_labels) + 0.05
    assert weights[true_labels == 0].sum() / weights.sum() < 0.75
    torch.testing.assert_close(scores.sum(1), torch.ones(2000))


def test_a_teacher_without_class_scores_gives_only_its_features():
    true_labels = torch.arange(400) % 4
    student, teacher = (
        simulate_member(true_labels, 1.0, 0),
        EnsembleMemberOutput(simulate_member(true_labels, 0.1, 1).features, None),
    )
    single_accuracy, joint_accuracy = (
        compute_accuracy(compute_pseudo_labels(members, LABELS)[0][:, 0], true_labels)
        for members in ([student], [student, teacher])
    )
    assert joint_accuracy > single_accuracy + 0.02
    assert compute_accuracy(find_nearest_labels([teacher], LABELS), true_labels) == 1


def test_the_member_with_more_weight_decides_a_disagreement():
    true_labels = torch.arange(400) % 4
    correct = simulate_member(true_labels, 0.2, 0)
    incorrect = EnsembleMemberOutput(correct.features, correct.logits.roll(1, 1))
    for weight, minimum, maximum in ((2.0, 0.95, 1), (0.5, 0, 0.05)):
        predicted = compute_pseudo_labels(
            [incorrect, EnsembleMemberOutput(correct.features, correct.logits, weight)], LABELS
        )[0][:, 0]
        assert minimum <= compute_accuracy(predicted, true_labels) <= maximum
