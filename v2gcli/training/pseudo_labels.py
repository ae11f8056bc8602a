"""Pseudo-labels from the ensemble of a student and its teacher, and the semi-supervised loaders that use them.

The networks' calibrated logits are averaged. The unlabelled set's class priors are then estimated by EM (Saerens et
al., 2002), and each sample's scores are averaged with those of its nearest neighbours in both networks' features.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from v2gcli.config.recipe_values import TrainConfig, UnlabelledConfig, compute_logit_scale
from v2gcli.store.shapes import NO_LABEL
from v2gcli.structures.batch import PointBatch
from v2gcli.training.data import TrainingSet
from v2gcli.training.loaders import PointCloudLoader
from v2gcli.training.model_wrapper import StudentWrapper
from v2gcli.training.runtime import Runtime
from v2gcli.training.sampling import IndexSampler
from v2gcli.training.scoring import classify_samples, extract_student_embeddings, map_batches
from v2gcli.training.tasks import predict_part_labels
from v2gcli.transforms.registry import Transform

# A pseudo-label keeps only its top classes, so that its size does not grow with the classes.
PSEUDO_LABEL_TOP_K = 4
TEACHER_ENSEMBLE_WEIGHT = 2.0  # with few labels, the teacher is more accurate than the student
_SMOOTHING_NEIGHBOUR_COUNT = 10
_EM_STEPS = 10
_PSEUDO_LABEL_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class EnsembleMemberOutput:
    """One network's outputs for the training samples, labelled ones first.

    Attributes:
        features: (samples, channels).
        logits: (unlabelled samples, classes), approximately calibrated; None if it has no logits for these classes.
        weight: the weight of its logits in the average.
    """

    features: Tensor
    logits: Tensor | None
    weight: float = 1.0


def compute_pseudo_labels(
    member_outputs: Sequence[EnsembleMemberOutput], labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute pseudo-labels from `member_outputs` and the (labelled samples,) `labels`.

    Returns:
        The (unlabelled samples, k) top classes and their scores, and (unlabelled samples,) sampling weights.
    """
    logits = torch.stack(
        [member.weight * member.logits.float() for member in member_outputs if member.logits is not None]
    ).sum(0)
    scores = (logits / sum(member.weight for member in member_outputs if member.logits is not None)).softmax(1)
    one_hot_labels = functional.one_hot(labels, scores.shape[1]).float()
    scores = _correct_label_shift(scores, one_hot_labels.mean(0))
    features = _concatenate_member_features(member_outputs)
    scores = (scores + _average_neighbour_scores(features, torch.cat([one_hot_labels, scores]), len(labels))) / 2
    top_scores, top_classes = scores.square().topk(min(PSEUDO_LABEL_TOP_K, scores.shape[1]))
    # Inverse-root class frequencies keep a majority class from dominating the batches.
    counts = torch.bincount(top_classes[:, 0]).float()
    return top_classes, functional.normalize(top_scores, p=1), counts[top_classes[:, 0]].rsqrt()


def find_nearest_labels(member_outputs: Sequence[EnsembleMemberOutput], labels: Tensor) -> Tensor:
    """Return, for each unlabelled sample, the label of the nearest labelled sample in feature space."""
    labelled, unlabelled = _concatenate_member_features(member_outputs).tensor_split([len(labels)])
    return torch.cat([labels[(chunk @ labelled.T).argmax(1)] for chunk in unlabelled.split(_PSEUDO_LABEL_CHUNK_SIZE)])


def _concatenate_member_features(member_outputs: Sequence[EnsembleMemberOutput]) -> Tensor:
    return torch.cat([functional.normalize(member.features - member.features.mean(0)) for member in member_outputs], 1)


def _correct_label_shift(scores: Tensor, training_priors: Tensor) -> Tensor:
    """Adapt (samples, classes) `scores` from `training_priors` to the samples' own class priors, by EM."""
    corrected = scores
    for _ in range(_EM_STEPS):
        corrected = functional.normalize(scores * corrected.mean(0) / training_priors.clamp(min=1e-6), p=1)
    return corrected


def _average_neighbour_scores(features: Tensor, scores: Tensor, start_index: int) -> Tensor:
    """Return the mean scores of the nearest other samples, for each sample from `start_index` on."""
    neighbour_count = max(1, min(_SMOOTHING_NEIGHBOUR_COUNT, len(scores) // (4 * scores.shape[1])))
    means = []
    for start in range(start_index, len(features), _PSEUDO_LABEL_CHUNK_SIZE):
        similarities = features[start : start + _PSEUDO_LABEL_CHUNK_SIZE] @ features.T
        similarities.diagonal(start).fill_(-torch.inf)
        means.append(scores[similarities.topk(neighbour_count).indices].mean(1))
    return torch.cat(means)


class SemiSupervisedLoader(PointCloudLoader):
    """Fills `unlabelled_share` of each batch with unlabelled samples.

    Each pseudo-labelling round restarts the learning-rate schedule, and a subclass then updates the pseudo-labels.

    Args:
        has_targets: the unlabelled samples have per-point teacher embeddings, so they are used from the first epoch.
    """

    def __init__(
        self,
        dataset: TrainingSet,
        train_config: TrainConfig,
        config: UnlabelledConfig,
        model_wrapper: StudentWrapper,
        pre_transforms: Sequence[Transform] = (),
        has_targets: bool = False,
    ) -> None:
        super().__init__(dataset, train_config, [self.add_pseudo_labels, *pre_transforms])
        self.model_wrapper = model_wrapper
        size = min(train_config.batch_size, len(dataset))
        self._unlabelled_count = min(max(round(size * config.unlabelled_share), 1), size - 1)
        self._labelled_count = size - self._unlabelled_count
        starts = np.linspace(config.labelled_phase, 1, config.rounds, endpoint=False) * train_config.epochs
        self.restart_epochs = tuple(sorted({max(round(start), 1) for start in starts if start} - {train_config.epochs}))
        has_first_phase = config.rounds and config.labelled_phase and not has_targets
        self.unlabelled_start_epoch = min(self.restart_epochs, default=train_config.epochs) if has_first_phase else 0

    def build_samplers(self, epoch: int) -> list[IndexSampler]:
        if epoch < self.unlabelled_start_epoch:
            return super().build_samplers(epoch)
        return [
            *self.build_labelled_samplers(self._labelled_count),
            IndexSampler(self.dataset.unlabelled_indices, self._unlabelled_count, self.get_sampling_weights()),
        ]

    def get_sampling_weights(self) -> np.ndarray | None:
        return None

    def update_pseudo_labels(self, runtime: Runtime, teacher_outputs: Sequence[EnsembleMemberOutput]) -> None:
        """`teacher_outputs` is empty in self-training."""
        raise NotImplementedError

    def get_indices_and_labels(self, runtime: Runtime) -> tuple[np.ndarray, Tensor]:
        """Return the labelled indices followed by the unlabelled ones, and the labels of the former."""
        labels = torch.from_numpy(self.dataset.read_columns(self.dataset.labelled_indices, "labels")["labels"]).to(
            runtime.device
        )
        return np.concatenate([self.dataset.labelled_indices, self.dataset.unlabelled_indices]), labels


class PseudoClassLoader(SemiSupervisedLoader):
    """Adds `pseudo_labels` (batch, classes) to each batch; they are zero for labelled samples."""

    top_classes: Tensor
    top_scores: Tensor
    pool_chances: Tensor  # the unlabelled samples' sampling weights; the name is a checkpoint key

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.num_classes = len(self.model_wrapper.model_config.classes)
        self.register_buffer("top_scores", torch.zeros(len(self.dataset), min(PSEUDO_LABEL_TOP_K, self.num_classes)))
        self.register_buffer("top_classes", self.top_scores.long())
        self.register_buffer("pool_chances", torch.ones(len(self.dataset.unlabelled_indices)))

    def get_sampling_weights(self) -> np.ndarray:
        return self.pool_chances.double().cpu().numpy()

    def add_pseudo_labels(self, batch: PointBatch) -> PointBatch:
        classes, scores = self.top_classes[batch["indices"]], self.top_scores[batch["indices"]]
        return batch | {
            "pseudo_labels": scores.new_zeros(len(scores), self.num_classes).scatter_add_(1, classes, scores)
        }

    def update_pseudo_labels(self, runtime: Runtime, teacher_outputs: Sequence[EnsembleMemberOutput]) -> None:
        indices, labels = self.get_indices_and_labels(runtime)
        logits, features, _ = classify_samples(self.model_wrapper, self.dataset, indices, runtime, "Pseudo-labelling")
        student = EnsembleMemberOutput(features, logits[len(labels) :] * compute_logit_scale(self.config.smoothing))
        self.set_pseudo_labels([student, *teacher_outputs], runtime)

    def set_pseudo_labels(self, member_outputs: Sequence[EnsembleMemberOutput], runtime: Runtime) -> None:
        classes, scores, weights = compute_pseudo_labels(member_outputs, self.get_indices_and_labels(runtime)[1])
        self.top_classes[self.dataset.unlabelled_indices] = classes
        self.top_scores[self.dataset.unlabelled_indices] = scores
        self.pool_chances.copy_(weights)


class PseudoPartLoader(SemiSupervisedLoader):
    """Gives an unlabelled sample the category of its nearest labelled one, and part labels from the student."""

    categories: Tensor
    parts: Tensor

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.register_buffer("categories", torch.full((len(self.dataset),), NO_LABEL))
        self.register_buffer(
            "parts", torch.zeros(len(self.dataset), self.model_wrapper.model_config.points, dtype=torch.uint8)
        )

    def add_pseudo_labels(self, batch: PointBatch) -> PointBatch:
        is_unlabelled, indices = batch["labels"] == NO_LABEL, batch["indices"]
        return batch | {
            "labels": torch.where(is_unlabelled, self.categories[indices], batch["labels"]),
            "parts": torch.where(is_unlabelled[:, None], self.parts[indices], batch["parts"]),
        }

    def update_pseudo_labels(self, runtime: Runtime, teacher_outputs: Sequence[EnsembleMemberOutput]) -> None:
        network, unlabelled_indices = self.model_wrapper.network, self.dataset.unlabelled_indices
        indices, labels = self.get_indices_and_labels(runtime)
        features = torch.from_numpy(extract_student_embeddings(self.model_wrapper, self.dataset, indices, runtime)).to(
            runtime.device
        )
        self.categories[unlabelled_indices] = find_nearest_labels(
            [EnsembleMemberOutput(features, None), *teacher_outputs], labels
        )
        categories = self.categories.cpu().numpy()

        def load_columns(indices: np.ndarray) -> dict[str, np.ndarray]:
            return {"points": self.dataset.read_columns(indices, "points")["points"], "labels": categories[indices]}

        def predict_parts(batch: PointBatch) -> np.ndarray:
            samples = zip(network(batch)[0], batch["labels"].tolist(), strict=True)
            return np.array(
                [
                    predict_part_labels(self.model_wrapper.model_config, logits, category)
                    for logits, category in samples
                ],
                np.uint8,
            )

        parts = map_batches(
            predict_parts,
            load_columns,
            unlabelled_indices,
            self.model_wrapper.batch_size,
            runtime,
            "Pseudo-labelling parts",
        )
        self.parts[unlabelled_indices] = torch.from_numpy(parts).to(runtime.device)


PSEUDO_LABEL_LOADERS: dict[str, type[SemiSupervisedLoader]] = {"cls": PseudoClassLoader, "partseg": PseudoPartLoader}
