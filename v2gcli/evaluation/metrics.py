"""Classification, segmentation and calibration metrics, in percent."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Scores:
    """`summary` goes in the stream; `details` in scores.json."""

    summary: dict[str, Any]
    details: dict[str, Any]


def convert_to_percent(fraction: Any) -> float:
    return round(100 * float(fraction), 2)


def compute_confusion_matrix(true_labels: np.ndarray, predicted: np.ndarray, num_classes: int) -> np.ndarray:
    """Return the (true class, predicted class) sample counts."""
    return np.bincount(true_labels * num_classes + predicted, minlength=num_classes**2).reshape(
        num_classes, num_classes
    )


def compute_classification_scores(
    true_labels: np.ndarray, predicted: np.ndarray, confidence: np.ndarray | None, classes: list[str]
) -> Scores:
    """Score (samples,) predictions. `class_accuracy` is the mean recall of the classes that have samples."""
    confusion = compute_confusion_matrix(true_labels, predicted, len(classes))
    counts = confusion.sum(1)
    recalls = {label: confusion[label, label] / counts[label] for label in np.flatnonzero(counts)}
    summary = {
        "accuracy": convert_to_percent(np.mean(true_labels == predicted)),
        "class_accuracy": convert_to_percent(np.mean([*recalls.values()])),
    }
    details = {
        "by_class": {
            classes[label]: {"n": int(counts[label]), "accuracy": convert_to_percent(recalls[label])}
            for label in recalls
        },
        "confusion": confusion.tolist(),
        "predicted": predicted.tolist(),
        "confidence": None if confidence is None else confidence.round(4).tolist(),
    }
    return Scores(summary, details)


def compute_shape_iou(true_labels: np.ndarray, predicted: np.ndarray, parts: np.ndarray) -> float:
    """The mean IoU over a category's `parts`. A part absent from both truth and prediction scores 1."""
    is_true, is_predicted = true_labels.reshape(-1, 1) == parts, predicted.reshape(-1, 1) == parts
    overlaps, unions = (is_true & is_predicted).sum(0), (is_true | is_predicted).sum(0)
    return float(np.where(unions > 0, overlaps / np.maximum(unions, 1), 1.0).mean())


def count_part_overlaps(true_labels: np.ndarray, predicted: np.ndarray, part_count: int) -> np.ndarray:
    """Return (3, part_count): the correctly predicted, the true and the predicted points of each part."""
    label_sets = true_labels[true_labels == predicted], true_labels, predicted
    return np.stack([np.bincount(labels, minlength=part_count) for labels in label_sets])


def compute_pooled_scores(overlaps: np.ndarray, part_names: list[str]) -> dict[str, Any]:
    """Score all points together, from their (3, parts) `overlaps`. A part neither true nor predicted is omitted."""
    correct_counts, true_counts, predicted_counts = overlaps
    unions = true_counts + predicted_counts - correct_counts
    ious = {part_names[part]: correct_counts[part] / unions[part] for part in np.flatnonzero(unions)}
    return {
        "point_accuracy": convert_to_percent(correct_counts.sum() / max(true_counts.sum(), 1)),
        "pooled_miou": convert_to_percent(sum(ious.values()) / max(len(ious), 1)),
        "pooled_iou": {name: convert_to_percent(iou) for name, iou in ious.items()},
    }


def compute_segmentation_scores(categories: np.ndarray, ious: np.ndarray, classes: list[str]) -> Scores:
    """Instance mIoU averages the shapes; class mIoU averages the categories' means."""
    category_ious = {classes[label]: ious[categories == label] for label in np.unique(categories)}
    means = [values.mean() for values in category_ious.values()]
    by_class = {
        name: {"n": len(values), "miou": convert_to_percent(values.mean())} for name, values in category_ious.items()
    }
    return Scores(
        {"instance_miou": convert_to_percent(ious.mean()), "class_miou": convert_to_percent(np.mean(means))},
        {"by_class": by_class, "iou": ious.round(4).tolist()},
    )


def compute_confidence_bins(confidence: np.ndarray) -> list[np.ndarray]:
    """Return a (samples,) mask for each non-empty bin of width 0.1."""
    bin_indices = np.minimum(confidence * 10, 9).astype(int)
    return [bin_indices == bin_index for bin_index in np.unique(bin_indices)]


def compute_expected_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the mean over bins, weighted by sample count, of the gap between confidence and accuracy."""
    return convert_to_percent(
        sum(
            abs(np.sum(confidence[bin_mask] - is_correct[bin_mask])) for bin_mask in compute_confidence_bins(confidence)
        )
        / len(is_correct)
    )
