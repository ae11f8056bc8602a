"""PointNet (Qi et al., CVPR 2017, "Deep Learning on Point Sets for 3D Classification and Segmentation")."""

from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor, nn

from v2gcli.models.students.encoder import Encoder, Encoding, PointDecoder
from v2gcli.models.students.layers import GlobalConcatDecoder, build_shared_mlp, check_choice
from v2gcli.ops.backend import disable_autocast, promote_to_float32
from v2gcli.ops.layers import LinearBatchNormActivation, apply_batch_norm, compute_batched_matmul
from v2gcli.ops.pooling import embed_and_max_pool, pool_cloud_and_views

# The channels of three layers before max pooling, and of two after it.
TRANSFORM_NET_CHANNELS = {"slim": (64, 64, 256, 64, 64), "full": (64, 128, 1024, 512, 256), "none": None}
ORTHOGONALITY_WEIGHT = 0.001


class TransformNet(nn.Module):
    """A T-Net: predicts a (batch, size, size) matrix from (batch, points, size) features, initially the identity."""

    def __init__(self, size: int, channel_counts: tuple[int, ...]) -> None:
        super().__init__()
        self.local = build_shared_mlp(size, *channel_counts[:2])
        self.embedding = LinearBatchNormActivation(channel_counts[1], channel_counts[2])
        self.pooled = build_shared_mlp(*channel_counts[2:])
        self.entries = nn.Linear(channel_counts[-1], size * size)
        nn.init.zeros_(self.entries.weight)
        nn.init.zeros_(self.entries.bias)

    def forward(self, features: Tensor) -> Tensor:
        size = features.shape[2]
        pooled = embed_and_max_pool(self.local(features), self.embedding)[:, 0]
        residual = promote_to_float32(self.entries(self.pooled(pooled))).view(-1, size, size)
        return residual + torch.eye(size, device=pooled.device)


class PointNet(Encoder):
    """The maximum over points of a shared MLP (Eq. 1). Every point is an anchor.

    Args:
        transforms: the T-Nets that align points and features: "slim" as in MV-V2GD, "full" as in the paper, or "none".
        part_features: the point decoder's input: the 64 "aligned" features, as in the paper, or the distilled
            "embedding", as in MV-V2GD's code.
    """

    embed_dim = global_embed_dim = 1024
    sorts_points = False

    def __init__(self, transforms: str = "slim", part_features: str = "aligned") -> None:
        super().__init__()
        check_choice("pointnet", "transforms", transforms, TRANSFORM_NET_CHANNELS)
        check_choice("pointnet", "part_features", part_features, ("aligned", "embedding"))
        self.decodes_embedding = part_features == "embedding"
        channel_counts = TRANSFORM_NET_CHANNELS[transforms]
        self.point_transform = TransformNet(3, channel_counts) if channel_counts else None
        self.first = LinearBatchNormActivation(3, 64)
        self.feature_transform = TransformNet(64, channel_counts) if channel_counts else None
        self.second = LinearBatchNormActivation(64, 128)
        self.embedding = LinearBatchNormActivation(128, self.embed_dim)

    def encode_points(self, points: Tensor, visible: Tensor | None) -> Encoding:
        local_features, _ = _apply_transform_net(points, self.point_transform, self.first)
        hidden, matrix = _apply_transform_net(local_features, self.feature_transform, self.second)
        if self.decodes_embedding:
            features: tuple[Tensor, ...] = (self.embedding(hidden),)
            pooled = pool_cloud_and_views(features[0], visible)
        else:
            features = (local_features,) if matrix is None else (local_features, matrix)
            pooled = embed_and_max_pool(hidden, self.embedding, visible)
        penalty = None if matrix is None else ORTHOGONALITY_WEIGHT * _compute_orthogonality_loss(matrix)
        return replace(Encoding.from_pooled(pooled, visible), regularisation_loss=penalty, features=features)

    def build_point_decoder(self, context_dim: int) -> PointDecoder:
        if self.decodes_embedding:
            return GlobalConcatDecoder(self.embed_dim, self.global_embed_dim, context_dim)
        return PointNetDecoder(64, self.global_embed_dim, context_dim)


class PointNetDecoder(GlobalConcatDecoder):
    """Computes the aligned features first, since the encoder folds the alignment into its weights."""

    def decode_points(self, encoding: Encoding, context: Tensor | None) -> Tensor:
        return super().decode_points(
            replace(encoding, features=(reduce(compute_batched_matmul, encoding.features),)), context
        )


def _apply_transform_net(
    features: Tensor, transform: TransformNet | None, layer: LinearBatchNormActivation
) -> tuple[Tensor, Tensor | None]:
    """Return layer(features @ matrix) and the T-Net's matrix, which is folded into the layer's weight."""
    if transform is None:
        return layer(features), None
    matrix = transform(features)
    projected = compute_batched_matmul(features, matrix @ layer.linear.weight.T)
    return apply_batch_norm(projected, layer.norm, layer.slope, bias=layer.linear.bias), matrix


def _compute_orthogonality_loss(matrix: Tensor) -> Tensor:
    """Return the batch mean of the Frobenius norm of A A^T - I (Eq. 2, not squared)."""
    with disable_autocast(matrix):
        residual = matrix @ matrix.mT - torch.eye(matrix.shape[1], device=matrix.device)
    return torch.linalg.vector_norm(residual, dim=(1, 2)).mean()
