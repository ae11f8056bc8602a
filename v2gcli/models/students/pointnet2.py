"""PointNet++ with single-scale grouping (Qi et al., NeurIPS 2017, Section 3.2)."""

from dataclasses import replace
from typing import cast

from torch import Tensor, nn
from torch.nn import functional

from v2gcli.models.students.encoder import Encoder, Encoding, PointDecoder
from v2gcli.models.students.layers import FeaturePropagation, build_shared_mlp, concatenate_features
from v2gcli.ops.backend import disable_autocast
from v2gcli.ops.edge_conv import pool_edges
from v2gcli.ops.layers import LinearBatchNormActivation
from v2gcli.ops.neighbours import ball_query, gather_masks, gather_points, sample_farthest_points
from v2gcli.ops.pooling import embed_and_max_pool

FINE_CENTRE_COUNT, COARSE_CENTRE_COUNT = 512, 128


class SetAbstraction(nn.Module):
    """A set abstraction level: the maximum of MLP(p_j - centre, features_j) over the points j within `radius`."""

    def __init__(self, radius: float, neighbour_count: int, in_channels: int, channel_counts: tuple[int, ...]) -> None:
        super().__init__()
        self.radius, self.neighbour_count = radius, neighbour_count
        self.layers = build_shared_mlp(3 + in_channels, *channel_counts)

    def forward(self, points: Tensor, features: Tensor | None, centres: Tensor) -> Tensor:
        """Map (batch, points, 3), (batch, points, in_channels) and (batch, centres, 3) to (batch, centres, C)."""
        layers = cast(list[LinearBatchNormActivation], list(self.layers))
        weight = layers[0].linear.weight
        with disable_autocast(points):  # Offsets are small differences of these terms, which bfloat16 cannot resolve.
            source = functional.linear(concatenate_features([points, features]), weight)
            target = functional.linear(centres, -weight[:, :3])
        return pool_edges(source, target, ball_query(points, centres, self.radius, self.neighbour_count), layers)


class PointNet2(Encoder):
    """The anchors are the second level's 128 centres."""

    embed_dim = global_embed_dim = 1024

    def __init__(self) -> None:
        super().__init__()
        self.fine = SetAbstraction(0.2, 32, 0, (64, 64, 128))
        self.coarse = SetAbstraction(0.4, 64, 128, (128, 128, 256))
        self.whole = build_shared_mlp(3 + 256, 256, 512)
        self.embedding = LinearBatchNormActivation(512, self.embed_dim)

    def encode_points(self, points: Tensor, visible: Tensor | None) -> Encoding:
        centre_indices = sample_farthest_points(points, min(FINE_CENTRE_COUNT, points.shape[1]))
        fine_points = gather_points(points, centre_indices)
        anchors, coarse_points = centre_indices[:, :COARSE_CENTRE_COUNT], fine_points[:, :COARSE_CENTRE_COUNT]
        fine = self.fine(points, None, fine_points)
        coarse = self.coarse(fine_points, fine, coarse_points)
        visible = gather_masks(visible, anchors)
        pooled = embed_and_max_pool(self.whole(concatenate_features([coarse_points, coarse])), self.embedding, visible)
        return replace(
            Encoding.from_pooled(pooled, visible),
            anchors=anchors,
            points=(points, fine_points, coarse_points),
            features=(points, fine, coarse),
        )

    def build_point_decoder(self, context_dim: int) -> PointDecoder:
        return FeaturePropagation((3, 128, 256), self.global_embed_dim, context_dim)
