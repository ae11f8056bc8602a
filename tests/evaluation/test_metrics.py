import numpy as np
import pytest
import torch

from v2gcli.evaluation.metrics import compute_classification_scores, compute_segmentation_scores, compute_shape_iou
from v2gcli.store.model_config import NetworkConfig
from v2gcli.training.tasks import predict_part_labels


def test_class_accuracy_averages_the_classes_that_have_shapes():
    scores = compute_classification_scores(np.array([0, 0, 0, 2]), np.array([0, 0, 0, 1]), None, ["a", "b", "c"])
    assert scores.summary == {"accuracy": 75.0, "class_accuracy": 50.0}
    assert scores.details["confusion"] == [[3, 0, 0], [0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("predicted", "expected"),
    [
        ([4, 4, 5, 5], 1.0),  # part 6 is absent from both, and scores 1
        ([4, 5, 5, 5], (1 / 2 + 2 / 3 + 1) / 3),
        ([4, 4, 5, 6], (1 + 1 / 2 + 0) / 3),  # absent but predicted, it scores 0
        ([5, 5, 4, 4], 1 / 3),
    ],
)
def test_iou_matches_hand_computed_values(predicted, expected):
    assert compute_shape_iou(np.array([4, 4, 5, 5]), np.array(predicted), np.array([4, 5, 6])) == pytest.approx(
        expected
    )


def test_instance_miou_averages_shapes_and_class_miou_categories():
    scores = compute_segmentation_scores(np.array([0, 0, 0, 2]), np.array([1.0, 0.8, 0.6, 0.2]), ["a", "b", "c"])
    assert scores.summary == {"instance_miou": 65.0, "class_miou": 50.0}
    assert scores.details["by_class"] == {"a": {"n": 3, "miou": 80.0}, "c": {"n": 1, "miou": 20.0}}


def test_part_prediction_is_restricted_to_the_category():
    model_config = NetworkConfig(
        task="partseg", classes=["mug", "cap"], parts=[["mug", "cup"], ["cap", "peak"], ["cap", "crown"]]
    )
    assert predict_part_labels(model_config, torch.tensor([[9.0, 1, 2], [9, 2, 1]]), 1).tolist() == [2, 1]
