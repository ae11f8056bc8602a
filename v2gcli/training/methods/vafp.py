"""Matching each view's teacher embedding from the points visible in that view (MV-V2GD, Eq. 4 and 5)."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from v2gcli.config.recipe_values import DistillConfig
from v2gcli.models.network import PointNetwork
from v2gcli.models.students.encoder import Encoding
from v2gcli.structures.batch import PointBatch
from v2gcli.training.data import select_view_masks
from v2gcli.training.methods.matching import (
    GLOBAL_EMBEDDING_COLUMN,
    LogitMatching,
    build_distillation_loss,
    compute_global_embedding_loss,
)


class VisibilityAwareProjection(LogitMatching):
    """The encoder does the pooling of `DistillationLoss.forward`, so that the anchors' embedding is never stored."""

    def __init__(self, config: DistillConfig, network: PointNetwork, samples: Mapping[str, Tensor]) -> None:
        super().__init__(config, network, samples)
        self.view_loss = build_distillation_loss(config, network.encoder.embed_dim, samples["view_descriptors"])
        if config.shape_weight:
            self.shape_loss = build_distillation_loss(
                config, network.encoder.global_embed_dim, samples["shape_descriptors"]
            )
        if config.point_weight:
            point_dim, point_targets = (
                network.get_submodule("head.label").in_features,
                samples["point_descriptors"][:, ::32],
            )
            self.point_loss = build_distillation_loss(config, cast(int, point_dim), point_targets[point_targets.any(2)])

    @classmethod
    def get_column_specs(cls, config: DistillConfig) -> dict[str, tuple[str, str]]:
        column_specs = {"view_descriptors": ("descriptors", "views"), "visible": ("visibility", "visible")}
        if config.point_weight:
            column_specs["point_descriptors"] = ("descriptors", "points")
        return (
            super().get_column_specs(config) | column_specs | (GLOBAL_EMBEDDING_COLUMN if config.shape_weight else {})
        )

    def prepare_batch(self, batch: PointBatch) -> PointBatch:
        view_targets = batch["view_descriptors"]
        visible = select_view_masks(batch["visible"], view_targets)
        if self.config.random_view:
            view_index = torch.randint(view_targets.shape[1], (1,), device=view_targets.device)
            visible, view_targets = visible.index_select(1, view_index), view_targets.index_select(1, view_index)
        return batch | {"visible": visible, "view_descriptors": view_targets}

    def forward(self, output: Any, encoding: Encoding, batch: PointBatch) -> dict[str, Tensor]:
        assert encoding.view_embeddings is not None
        distance = self.view_loss.compute_pooled_loss(
            encoding.view_embeddings, batch["view_descriptors"], encoding.view_mask
        )
        losses = {"features": self.config.feature_weight * distance}
        if self.config.shape_weight:
            distance = compute_global_embedding_loss(self.shape_loss, encoding, batch)
            losses["shape_features"] = self.config.shape_weight * distance
        if weight := self.config.point_weight:
            assert encoding.point_features is not None
            targets = batch["point_descriptors"]
            losses["point_features"] = weight * self.point_loss.compute_pooled_loss(
                encoding.point_features, targets, targets.any(2)
            )
        return losses | super().forward(output, encoding, batch)
