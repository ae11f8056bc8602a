"""The losses and metrics of each task, for students and for teachers.

Classification, part segmentation and reconstruction are MV-V2GD's Sec. 4.1-4.3. The pretext tasks are Primitive3D's
Eq. 2-4, with class supervision (its Table 2) and regression of a teacher's features.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from v2gcli.config.pretraining import MAX_LEAVES, PretextConfig
from v2gcli.config.recipe_values import TrainConfig
from v2gcli.evaluation.metrics import (
    Scores,
    compute_classification_scores,
    compute_pooled_scores,
    compute_segmentation_scores,
    compute_shape_iou,
    count_part_overlaps,
)
from v2gcli.models.teachers.backbone import Backbone, FeaturePyramidBackbone
from v2gcli.models.teachers.base import Teacher
from v2gcli.models.teachers.finetuned import AutoEncoder, LinearProbe, MultiViewClassifier, UNet
from v2gcli.ops.backend import disable_autocast
from v2gcli.ops.neighbours import compute_chamfer_distance
from v2gcli.rendering.rasteriser import SHADING_CHANNELS
from v2gcli.store.model_config import NetworkConfig, StudentModelConfig, TeacherModelConfig
from v2gcli.store.shapes import NO_LABEL
from v2gcli.structures.batch import PointBatch
from v2gcli.structures.shape import UNLABELLED_PART

_PULL_MARGIN, _PUSH_MARGIN, _CENTRE_WEIGHT = 0.5, 3.0, 0.001  # of the discriminative loss


class Task:
    """What a network learns, and how it is scored."""

    needs_labels = True
    arrays: tuple[str, ...] = ()  # the stored arrays that it reads beside the points or the images

    def summarise_results(self, sample_results: np.ndarray, labels: np.ndarray, model_config: NetworkConfig) -> Scores:
        """Compute scores from the per-sample results and the (samples,) `labels`."""
        raise NotImplementedError


class StudentTask(Task):
    def __init__(self, model_config: StudentModelConfig) -> None:
        self.model_config = model_config

    def get_learning_rate_factor(self, parameter_name: str) -> float:
        """A parameter's learning rate, as a multiple of the recipe's."""
        return 1.0

    def compute_losses(self, output: Any, batch: PointBatch, train_config: TrainConfig) -> dict[str, Tensor]:
        """Return the weighted loss terms by name. Their sum is the task loss."""
        raise NotImplementedError

    def compute_sample_results(self, output: Any, batch: PointBatch) -> np.ndarray:
        """Return one row per sample, for `summarise_results`."""
        raise NotImplementedError


class TeacherTask(Task):
    """Its batches hold `pictures` (batch, views, channels, size, size) in [0, 1]."""

    pools_views = False  # whether it predicts from several views of a shape at once

    def __init__(self, model_config: TeacherModelConfig) -> None:
        self.model_config = model_config

    def build_teacher(self, weights: Path | None) -> Teacher:
        """Build an untrained teacher, whose backbone is loaded from `weights` if that is given."""
        raise NotImplementedError

    def compute_losses(self, teacher: Any, batch: PointBatch, train_config: TrainConfig) -> dict[str, Tensor]:
        raise NotImplementedError

    def compute_sample_results(self, teacher: Any, batch: PointBatch) -> np.ndarray:
        raise NotImplementedError


def compute_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Return the mean cross-entropy over the entries of `labels` that are not NO_LABEL."""
    total = functional.cross_entropy(
        logits.float(), labels, ignore_index=NO_LABEL, label_smoothing=smoothing, reduction="sum"
    )
    return total / (labels != NO_LABEL).sum().clamp(min=1)


def build_soft_targets(batch: PointBatch, num_classes: int) -> Tensor:
    """Return (batch, classes) targets: one-hot labels, mixed for spliced samples; pseudo-labels; or zeros."""
    class_indices = torch.arange(num_classes, device=batch["labels"].device)
    targets = (batch["labels"][:, None] == class_indices).float()
    if "other_labels" in batch:
        targets = targets.lerp(
            (batch["other_labels"][:, None] == class_indices).float(), batch["other_shares"][:, None]
        )
    return targets + batch.get("pseudo_labels", 0)


def predict_top_class(logits: Tensor) -> np.ndarray:
    """Return the predicted class and its probability, as (batch, 2), from (batch, classes) `logits`."""
    confidence, label = logits.float().softmax(1).max(1)
    return torch.stack([label.float(), confidence], 1).cpu().numpy()


class ClassificationTask(Task):
    def summarise_results(self, sample_results: np.ndarray, labels: np.ndarray, model_config: NetworkConfig) -> Scores:
        return compute_classification_scores(
            labels, sample_results[:, 0].astype(np.int64), sample_results[:, 1].astype(np.float64), model_config.classes
        )


class PointClassificationTask(ClassificationTask, StudentTask):
    def compute_losses(self, output: Tensor, batch: PointBatch, train_config: TrainConfig) -> dict[str, Tensor]:
        targets = build_soft_targets(batch, output.shape[1])
        losses = functional.cross_entropy(
            output.float(), targets, label_smoothing=train_config.smoothing, reduction="none"
        )
        sample_weights = targets.sum(1)
        return {"task": (losses * sample_weights).sum() / sample_weights.sum().clamp(min=1)}


class ViewClassificationTask(ClassificationTask, TeacherTask):
    pools_views = True

    def build_teacher(self, weights: Path | None) -> MultiViewClassifier:
        render, classes = self.model_config.render, len(self.model_config.classes)
        readout = LinearProbe(render["views"], classes) if self.model_config.readout else None
        return MultiViewClassifier(Backbone(self.model_config.backbone, render["size"], weights), classes, readout)

    def compute_losses(
        self, teacher: MultiViewClassifier, batch: PointBatch, train_config: TrainConfig
    ) -> dict[str, Tensor]:
        output, labels = teacher.extract_features(batch["pictures"]), batch["labels"]
        assert output.logits is not None
        view_logits = teacher.classify(output.views.flatten(0, 1))
        return {
            "shape": compute_cross_entropy(output.logits, labels, train_config.smoothing),
            "views": compute_cross_entropy(
                view_logits, labels.repeat_interleave(output.views.shape[1]), train_config.smoothing
            ),
        }


def get_category_parts(model_config: NetworkConfig, category: int) -> np.ndarray:
    return np.array(model_config.get_part_labels(category), np.int64)


def predict_part_labels(model_config: NetworkConfig, logits: Tensor, category: int) -> np.ndarray:
    """Return the (...) argmax of (..., parts) `logits` among the parts of `category`."""
    category_parts = get_category_parts(model_config, category)
    return category_parts[logits[..., torch.from_numpy(category_parts)].argmax(-1).cpu().numpy()]


def _score_part_logits(model_config: NetworkConfig, logits: Tensor, true_labels: Tensor, category: int) -> np.ndarray:
    """Return a shape's IoU, then its flattened `count_part_overlaps`. Points in no part of `category` are ignored."""
    labels, category_parts = true_labels.cpu().numpy(), get_category_parts(model_config, category)
    is_labelled = np.isin(labels, category_parts)
    labels, predicted = labels[is_labelled], predict_part_labels(model_config, logits, category)[is_labelled]
    overlaps = count_part_overlaps(labels, predicted, len(model_config.parts))
    return np.append(compute_shape_iou(labels, predicted, category_parts), overlaps)


def _mask_unlabelled_points(labels: Tensor, model_config: NetworkConfig, offset: int = 0) -> Tensor:
    """Return int64 `labels`, which are part indices plus `offset`, with NO_LABEL for UNLABELLED_PART."""
    labels = labels.long()
    for index, (_, name) in enumerate(model_config.parts, offset):
        if name == UNLABELLED_PART:
            labels = labels.masked_fill(labels == index, NO_LABEL)
    return labels


class SegmentationTask(Task):
    arrays = ("parts",)

    def summarise_results(self, sample_results: np.ndarray, labels: np.ndarray, model_config: NetworkConfig) -> Scores:
        scores = compute_segmentation_scores(labels, sample_results[:, 0], model_config.classes)
        part_names = ["/".join(part) if len(model_config.classes) > 1 else part[1] for part in model_config.parts]
        pooled_scores = compute_pooled_scores(sample_results[:, 1:].sum(0).reshape(3, -1), part_names)
        return Scores(scores.summary | pooled_scores, scores.details)


class PointSegmentationTask(SegmentationTask, StudentTask):
    def compute_losses(self, output: Tensor, batch: PointBatch, train_config: TrainConfig) -> dict[str, Tensor]:
        parts = _mask_unlabelled_points(batch["parts"], self.model_config)
        parts = parts.masked_fill(batch["labels"][:, None] == NO_LABEL, NO_LABEL)
        return {"task": compute_cross_entropy(output.flatten(0, 1), parts.flatten(), train_config.smoothing)}

    def compute_sample_results(self, output: Tensor, batch: PointBatch) -> np.ndarray:
        samples = zip(output, batch["parts"], batch["labels"].tolist(), strict=True)
        return np.array(
            [
                _score_part_logits(self.model_config, logits, true_labels, category)
                for logits, true_labels, category in samples
            ]
        )


class ViewSegmentationTask(SegmentationTask, TeacherTask):
    """A teacher's IoU is computed over the foreground pixels of all views."""

    def build_teacher(self, weights: Path | None) -> UNet:
        backbone = FeaturePyramidBackbone(self.model_config.backbone, self.model_config.render["size"], weights)
        return UNet(backbone, len(self.model_config.classes), len(self.model_config.parts))

    def compute_losses(self, teacher: UNet, batch: PointBatch, train_config: TrainConfig) -> dict[str, Tensor]:
        parts = _mask_unlabelled_points(batch["parts"].flatten(0, 1), self.model_config, offset=1)  # 0 is background
        return {"pixels": compute_cross_entropy(_compute_pixel_logits(teacher, batch), parts, 0.0)}

    def compute_sample_results(self, teacher: UNet, batch: PointBatch) -> np.ndarray:
        pixel_logits = _compute_pixel_logits(teacher, batch).movedim(1, -1).unflatten(0, batch["parts"].shape[:2])
        samples = zip(pixel_logits[..., 1:], batch["parts"], batch["labels"].tolist(), strict=True)
        return np.array(
            [
                _score_part_logits(
                    self.model_config, logits[true_labels > 0], true_labels[true_labels > 0] - 1, category
                )
                for logits, true_labels, category in samples
            ]
        )


def _compute_pixel_logits(teacher: UNet, batch: PointBatch) -> Tensor:
    return teacher(batch["pictures"].flatten(0, 1), batch["labels"].repeat_interleave(batch["pictures"].shape[1]))


class ReconstructionTask(Task):
    needs_labels = False
    metric_name: str

    def summarise_results(self, sample_results: np.ndarray, labels: np.ndarray, model_config: NetworkConfig) -> Scores:
        return Scores(
            {self.metric_name: round(float(sample_results.mean()), 5)},
            {self.metric_name: sample_results.round(5).tolist()},
        )


class PointReconstructionTask(ReconstructionTask, StudentTask):
    metric_name = "chamfer"

    def compute_losses(self, output: Tensor, batch: PointBatch, train_config: TrainConfig) -> dict[str, Tensor]:
        return {"task": compute_chamfer_distance(output.float(), batch["points"], augmented=True).mean()}

    def compute_sample_results(self, output: Tensor, batch: PointBatch) -> np.ndarray:
        return compute_chamfer_distance(output.float(), batch["points"], augmented=True).double().cpu().numpy()


class ViewReconstructionTask(ReconstructionTask, TeacherTask):
    metric_name = "pixel_error"

    def build_teacher(self, weights: Path | None) -> AutoEncoder:
        size, channels = self.model_config.render["size"], SHADING_CHANNELS[self.model_config.render["shading"]]
        return AutoEncoder(FeaturePyramidBackbone(self.model_config.backbone, size, weights), channels, size)

    def compute_losses(self, teacher: AutoEncoder, batch: PointBatch, train_config: TrainConfig) -> dict[str, Tensor]:
        return {"pixels": _compute_pixel_errors(teacher, batch["pictures"]).mean()}

    def compute_sample_results(self, teacher: AutoEncoder, batch: PointBatch) -> np.ndarray:
        return _compute_pixel_errors(teacher, batch["pictures"]).double().cpu().numpy()


def _compute_pixel_errors(teacher: AutoEncoder, images: Tensor) -> Tensor:
    reconstructions = teacher(images.flatten(0, 1)).unflatten(0, images.shape[:2])
    return (reconstructions.float() - images).abs().flatten(1).mean(1)


def compute_discriminative_loss(embeddings: Tensor, instances: Tensor) -> Tensor:
    """Pull points to their instance's centre, and push centres apart (De Brabandere et al., 2017).

    Args:
        embeddings: (batch, points, channels).
        instances: (batch, points) instance indices below MAX_LEAVES, not necessarily contiguous.
    """
    membership = functional.one_hot(instances.long(), MAX_LEAVES).float()
    sizes = membership.sum(1)
    present = (sizes > 0).float()
    counts = present.sum(1)
    with disable_autocast(embeddings):
        centres = membership.mT @ embeddings.float() / sizes.clamp(min=1)[..., None]
        pull_errors = (
            (torch.linalg.vector_norm(embeddings - membership @ centres, dim=2) - _PULL_MARGIN).relu().square()
        )
    pull = ((membership * pull_errors[..., None]).sum(1) / sizes.clamp(min=1)).sum(1) / counts
    pairs = present[:, :, None] * present[:, None] * (1 - torch.eye(MAX_LEAVES, device=present.device))
    centre_distances = torch.linalg.vector_norm(centres[:, :, None] - centres[:, None], dim=3)
    push = (pairs * (_PUSH_MARGIN - centre_distances).relu().square()).sum((1, 2)) / pairs.sum((1, 2)).clamp(min=1)
    centre_norms = torch.linalg.vector_norm(centres, dim=2).sum(1) / counts
    return (pull + push + _CENTRE_WEIGHT * centre_norms).mean()


class PretextTasks(StudentTask):
    needs_labels = False

    def __init__(
        self, model_config: StudentModelConfig, weights: PretextConfig | None = None, *, augmented: bool = True
    ) -> None:
        super().__init__(model_config)
        self.weights, self.augmented = weights or PretextConfig(), augmented
        label_arrays = {"type": "parts", "instance": "instances"}
        self.arrays = tuple(array for task, array in label_arrays.items() if task in model_config.pretext)

    def get_learning_rate_factor(self, parameter_name: str) -> float:
        """A folding layer has thousands of positive inputs, so a full step would shift all its outputs together."""
        return 0.1 if ".recon_head." in parameter_name and parameter_name.endswith(".first.weight") else 1.0

    def compute_losses(
        self, output: dict[str, Tensor], batch: PointBatch, train_config: TrainConfig
    ) -> dict[str, Tensor]:
        losses = {}
        if "type" in output:
            parts = _mask_unlabelled_points(batch["parts"].flatten(), self.model_config)
            losses["type"] = compute_cross_entropy(output["type"].flatten(0, 1), parts, train_config.smoothing)
        if "instance" in output:
            losses["instance"] = self.weights.instance_weight * compute_discriminative_loss(
                output["instance"], batch["instances"]
            )
        if "recon" in output:
            distances = compute_chamfer_distance(output["recon"], batch["points"], augmented=self.augmented)
            losses["recon"] = self.weights.recon_weight * distances.mean()
        if "class" in output:
            losses["class"] = compute_cross_entropy(output["class"], batch["labels"], train_config.smoothing)
        if "teacher" in output:
            error = functional.mse_loss(output["teacher"].float(), batch["teacher_targets"].float())
            losses["teacher"] = self.weights.teacher_weight * error
        return losses


STUDENT_TASKS: dict[str, type[StudentTask]] = {
    "cls": PointClassificationTask,
    "partseg": PointSegmentationTask,
    "recon": PointReconstructionTask,
    "pretrain": PretextTasks,
}
TEACHER_TASKS: dict[str, type[TeacherTask]] = {
    "cls": ViewClassificationTask,
    "partseg": ViewSegmentationTask,
    "recon": ViewReconstructionTask,
}
