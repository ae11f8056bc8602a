"""Losses on teacher embeddings (MV-V2GD, Eq. 4 and 5), and the logit and feature baselines (its Sec. 4.4)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from v2gcli.config.recipe_values import DistillConfig
from v2gcli.models.network import PointNetwork
from v2gcli.models.students.encoder import Encoding
from v2gcli.ops.backend import disable_autocast
from v2gcli.ops.pooling import pool_visible
from v2gcli.structures.batch import PointBatch
from v2gcli.training.methods.base import DistillationMethod


class MaskedBatchNorm(nn.BatchNorm1d):
    """BatchNorm over the rows of weight 1. Unlike selecting them, it keeps shapes fixed and never synchronises."""

    def forward(self, features: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is None or not self.training:
            return super().forward(features)
        assert self.running_mean is not None and self.running_var is not None and self.momentum is not None
        count = weights.sum()
        normalised_weights = (weights / count.clamp(min=1))[:, None]
        mean = (normalised_weights * features).sum(0)
        centred = features - mean
        variance = (normalised_weights * centred.square()).sum(0)
        with torch.no_grad():
            momentum = self.momentum * (count > 1)
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)
        return torch.addcmul(self.bias, centred, self.weight * (variance + self.eps).rsqrt())


class DistillationLoss(nn.Module):
    """Visibility-aware feature projection (MV-V2GD, Eq. 4 and 5). It has parameters: give them to your optimiser.

    Args:
        components: match this many of the descriptors' principal components, by squared error, once `standardise`
            has found them. By default, it matches the descriptors themselves, by L1 distance.
    """

    centre: Tensor
    spread: Tensor
    basis: Tensor | None

    def __init__(self, student_width: int, teacher_width: int, components: int = 0) -> None:
        super().__init__()
        width = min(components, teacher_width) or teacher_width
        self.align = nn.Sequential(nn.Linear(student_width, width, bias=False), MaskedBatchNorm(width))
        self.register_buffer("centre", torch.zeros(teacher_width))
        self.register_buffer("spread", torch.ones(width))
        self.register_buffer("basis", torch.eye(teacher_width, width) if components else None)

    def standardise(self, descriptors: Tensor) -> None:
        """Standardise all later targets by the mean and standard deviation of (..., channels) `descriptors`.

        A principal component is divided by the square root of its standard deviation, so leading ones weigh more.
        """
        samples = descriptors.flatten(0, -2).float()
        self.centre.copy_(samples.mean(0))
        std = samples.std(0)
        if self.basis is not None:
            variances, axes = torch.linalg.eigh(samples.T.double().cov())
            self.basis.copy_(axes.flip(1)[:, : len(self.spread)])
            component_stds = variances.flip(0)[: len(self.spread)].clamp(min=0).sqrt()
            std = (component_stds * component_stds.mean()).sqrt()
        self.spread.copy_(std.clamp(min=0.1 * float(std.mean()) + 1e-6))  # do not amplify constant channels

    def forward(self, features: Tensor, visible: Tensor, descriptors: Tensor) -> Tensor:
        """The mean over shapes, views and channels. A view that sees no anchor is left out.

        Args:
            features: (batch, anchors, student width).
            visible: (batch, views, anchors), boolean.
            descriptors: (batch, views, teacher width).
        """
        return self.compute_pooled_loss(pool_visible(features, visible), descriptors, visible.any(-1))

    def compute_pooled_loss(
        self, pooled: Tensor, teacher_embeddings: Tensor, valid_mask: Tensor | None = None
    ) -> Tensor:
        """As `forward`, from pooled (..., student width) features and an optional (...) `valid_mask`."""
        linear, norm = self.align
        projected = linear(pooled.flatten(0, -2)).float()
        weights = projected.new_ones(len(projected)) if valid_mask is None else valid_mask.flatten().float()
        with disable_autocast(projected):
            aligned, targets = norm(projected, weights), teacher_embeddings.flatten(0, -2).float() - self.centre
            if self.basis is not None:
                errors = (aligned - targets @ self.basis / self.spread).square()
            else:
                # The published alignment ends in a ReLU, as its targets do. Standardised ones have both signs.
                aligned = torch.where((self.spread != 1).any(), aligned, aligned.relu())
                errors = (aligned - targets / self.spread).abs()
            return errors.mean(1) @ weights / weights.sum().clamp(min=1)


def compute_logit_distillation_loss(
    student_logits: Tensor, teacher_logits: Tensor, temperature: float, smoothing: float = 0.0
) -> Tensor:
    """Return T² KL(teacher || student) at temperature T (Hinton et al., 2015), from (batch, classes) logits.

    `smoothing` is label smoothing of the teacher's distribution. All-zero `teacher_logits` mark a sample without
    targets, which is excluded.
    """
    probabilities = functional.softmax(teacher_logits.float() / temperature, 1)
    targets = (1 - smoothing) * probabilities + smoothing / teacher_logits.shape[1]
    log_probabilities = functional.log_softmax(student_logits.float() / temperature, 1)
    divergences = functional.kl_div(log_probabilities, targets, reduction="none").sum(1)
    valid_mask = teacher_logits.bool().any(1)
    return (divergences * valid_mask).sum() / valid_mask.sum().clamp(min=1) * temperature**2


class LogitMatching(DistillationMethod):
    """Matches the teacher's logits if `logit_weight` is positive. The other methods extend it."""

    @classmethod
    def get_column_specs(cls, config: DistillConfig) -> dict[str, tuple[str, str]]:
        return {"logits": ("descriptors", "logits")} if config.logit_weight else {}

    def forward(self, output: Any, encoding: Encoding, batch: PointBatch) -> dict[str, Tensor]:
        config = self.config
        if not config.logit_weight:
            return {}
        loss = compute_logit_distillation_loss(output, batch["logits"], config.temperature, config.logit_smoothing)
        return {"logits": config.logit_weight * loss}


GLOBAL_EMBEDDING_COLUMN = {"shape_descriptors": ("descriptors", "shape")}


def build_distillation_loss(config: DistillConfig, student_dim: int, teacher_embeddings: Tensor) -> DistillationLoss:
    loss = DistillationLoss(student_dim, teacher_embeddings.shape[-1], config.components if config.standardise else 0)
    if config.standardise:
        loss.standardise(teacher_embeddings)
    return loss


def compute_global_embedding_loss(loss: DistillationLoss, encoding: Encoding, batch: PointBatch) -> Tensor:
    """Match the global embeddings. An all-zero teacher embedding marks a sample without targets, which is excluded."""
    targets = batch["shape_descriptors"]
    return loss.compute_pooled_loss(encoding.global_embedding, targets, targets.any(1))


class FeatureMatching(LogitMatching):
    def __init__(self, config: DistillConfig, network: PointNetwork, samples: Mapping[str, Tensor]) -> None:
        super().__init__(config, network, samples)
        self.loss = build_distillation_loss(config, network.encoder.global_embed_dim, samples["shape_descriptors"])

    @classmethod
    def get_column_specs(cls, config: DistillConfig) -> dict[str, tuple[str, str]]:
        return super().get_column_specs(config) | GLOBAL_EMBEDDING_COLUMN

    def forward(self, output: Any, encoding: Encoding, batch: PointBatch) -> dict[str, Tensor]:
        distance = compute_global_embedding_loss(self.loss, encoding, batch)
        return {"features": self.config.feature_weight * distance} | super().forward(output, encoding, batch)
