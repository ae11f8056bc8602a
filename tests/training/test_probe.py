import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge

from v2gcli.models.teachers.probe import KernelRidgeHead
from v2gcli.store.model_config import ProbeDimensions
from v2gcli.training.calibration import fit_inverse_temperature
from v2gcli.training.probe import fit_embedding_projections, fit_kernel_ridge_classifier


def make_clusters(count, classes, noise):
    generator = torch.Generator().manual_seed(0)
    labels = np.arange(count) % classes
    centres = torch.randn(classes, 2, 22, generator=generator)
    return centres[labels] + noise * torch.randn(count, 2, 22, generator=generator), labels


def fit_head(features, labels, landmarks=None):
    landmarks = np.arange(landmarks or len(labels))
    sizes = ProbeDimensions(size=32, view_step=1, views=2, middle_width=2, top_width=4, landmarks=len(landmarks))
    head = KernelRidgeHead(sizes, labels.max() + 1)
    fit_embedding_projections(head, features)
    return head, fit_kernel_ridge_classifier(head, lambda indices: [features[indices]], labels, landmarks, 0.03)


def test_with_all_landmarks_the_probe_equals_kernel_ridge_and_leave_one_out_is_exact():
    features, labels = make_clusters(90, 4, 2.5)
    head, leave_one_out_accuracy = fit_head(features[:60], labels[:60])
    output = head(features)
    kernel, targets = (output.shape @ output.shape[:60].T - 1).exp().double().numpy(), np.eye(4)[labels] - 1 / 4

    def predict_reference(train_indices, query_indices):
        return (
            KernelRidge(0.03, kernel="precomputed")
            .fit(kernel[train_indices][:, train_indices], targets[train_indices])
            .predict(kernel[query_indices][:, train_indices])
        )

    expected, actual = predict_reference(np.arange(60), np.arange(60, 90)), output.logits[60:].numpy()
    np.testing.assert_allclose(actual / np.abs(actual).mean(), expected / np.abs(expected).mean(), atol=0.02)
    is_correct = [
        predict_reference(np.delete(np.arange(60), index), [index]).argmax() == labels[index] for index in range(60)
    ]
    assert 0.3 < leave_one_out_accuracy == pytest.approx(np.mean(is_correct)) and leave_one_out_accuracy < 1


@pytest.mark.parametrize("landmarks", [None, 100])
def test_probe_scores_are_calibrated_on_new_samples(landmarks):
    features, labels = make_clusters(3000, 10, 2.5)
    confidence, predicted = (
        fit_head(features[:600], labels[:600], landmarks)[0](features[600:]).logits.softmax(1).max(1)
    )
    accuracy = np.mean(predicted.numpy() == labels[600:])
    assert 0.5 < accuracy < 0.9
    assert float(confidence.mean()) == pytest.approx(accuracy, abs=0.05)


def test_duplicates_and_perfect_scores_give_finite_results():
    head, _ = fit_head(torch.ones(4, 2, 22), np.array([0, 0, 0, 1]))
    assert head(torch.ones(1, 2, 22)).logits.argmax() == 0
    assert 2 < fit_inverse_temperature(torch.eye(2).repeat(10, 1), torch.arange(20) % 2) < 5
