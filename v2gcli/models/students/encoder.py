"""The interfaces of point-cloud encoders and per-point decoders."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor, nn

from v2gcli.errors import InputError
from v2gcli.ops.backend import disable_autocast
from v2gcli.ops.neighbours import compute_canonical_order, gather_masks, gather_points
from v2gcli.ops.pooling import check_visibility_masks

MIN_ENCODER_POINTS = 32


@dataclass
class Encoding:
    """An encoder's output for a batch. Anchors are the points at which the last per-point embedding is computed.

    Attributes:
        global_embedding: (batch, global_embed_dim).
        view_embeddings: (batch, views, embed_dim), max-pooled over each view's visible anchors (MV-V2GD, Eq. 5), or
            zero if there are none. None without visibility masks.
        view_mask: (batch, views), True if the view has a visible anchor. None without visibility masks.
        anchors: (batch, anchors) indices into the input points. None if every point is an anchor.
        regularisation_loss: the encoder's regulariser, already weighted.
        points: (batch, points, 3) coordinates at each resolution, for the point decoder.
        features: intermediate features, for the point decoder.
        order: (batch, points), the input index of each point in `points`, `features` and `graphs`. None if the input
            was not reordered.
        graphs: (batch, points, k) neighbour indices at each resolution, for the point decoder.
        point_features: (batch, points, channels) in input order, set by the point decoder.
    """

    global_embedding: Tensor
    view_embeddings: Tensor | None = None
    view_mask: Tensor | None = None
    anchors: Tensor | None = None
    regularisation_loss: Tensor | None = None
    points: tuple[Tensor, ...] = ()
    features: tuple[Tensor, ...] = ()
    order: Tensor | None = None
    graphs: tuple[Tensor, ...] = ()
    point_features: Tensor | None = None

    @classmethod
    def from_pooled(cls, pooled: Tensor, visible: Tensor | None) -> "Encoding":
        """Build from (batch, 1 + views, embed_dim) maxima, the global one first, and the anchors' visibility masks."""
        if visible is None:
            return cls(pooled[:, 0])
        return cls(pooled[:, 0], pooled[:, 1:], visible.any(2))


class PointDecoder(nn.Module, ABC):
    """Computes features for every input point, to which a task applies its last linear layer."""

    out_channels: int

    def forward(self, encoding: Encoding, context: Tensor | None = None) -> Tensor:
        """Return (batch, points, out_channels) in input order.

        Args:
            context: (batch, context_dim), such as a one-hot category.
        """
        features = self.decode_points(encoding, context)
        encoding.point_features = (
            features if encoding.order is None else gather_points(features, encoding.order.argsort(1))
        )
        return encoding.point_features

    @abstractmethod
    def decode_points(self, encoding: Encoding, context: Tensor | None) -> Tensor:
        """Return (batch, points, out_channels) in the order of `encoding.points`."""


class Encoder(nn.Module, ABC):
    """A student's backbone.

    Attributes:
        embed_dim: the channels of the last per-point embedding, which is the one distilled.
        global_embed_dim: the channels of the global embedding.
        clip_norm: the maximum gradient norm, or None for no clipping.
        sorts_points: True if `encode_points` depends on point order, so that its input is sorted canonically.
    """

    embed_dim: int
    global_embed_dim: int
    clip_norm: float | None = None
    sorts_points = True

    def forward(self, points: Tensor, visible: Tensor | None = None) -> Encoding:
        """Encode (batch, points, 3) `points`. Given (batch, views, points) boolean `visible`, also pool per view."""
        _check_encoder_input(points, visible)
        if not self.sorts_points:
            return self.encode_points(points, visible)
        order = compute_canonical_order(points)
        encoding = self.encode_points(gather_points(points, order), gather_masks(visible, order))
        encoding.order = order
        if encoding.anchors is not None:
            encoding.anchors = order.gather(1, encoding.anchors)
        return encoding

    def encode_rotated_points(self, points: Tensor, rotations: Tensor) -> Encoding:
        """Encode each cloud times each of (poses, 3, 3) `rotations`, as a batch of batch * poses clouds.

        Points are sorted before rotation, so all poses of a cloud have the same order.
        """
        _check_encoder_input(points, None)
        sorted_points = gather_points(points, compute_canonical_order(points)) if self.sorts_points else points
        with disable_autocast(points):
            rotated_points = (sorted_points[:, None] @ rotations).flatten(0, 1)
        return self.encode_points(rotated_points, None)

    @abstractmethod
    def encode_points(self, points: Tensor, visible: Tensor | None) -> Encoding:
        """Implement `forward` for validated and, if `sorts_points`, sorted input."""

    @abstractmethod
    def build_point_decoder(self, context_dim: int) -> PointDecoder:
        """Build a decoder for this encoder's output. A `context_dim` of 0 means no context."""

    def build_pretext_decoder(self) -> PointDecoder:
        """Build the decoder for pretext tasks, which is discarded after pretraining."""
        return self.build_point_decoder(0)


def _check_encoder_input(points: Tensor, visible: Tensor | None) -> None:
    if points.dim() != 3 or points.shape[2] != 3:
        raise InputError(f"A student takes points of shape (batch, points, 3), not {tuple(points.shape)}.")
    if points.shape[1] < MIN_ENCODER_POINTS:
        raise InputError(
            f"A student needs at least {MIN_ENCODER_POINTS} points a shape, and got {points.shape[1]}. Raise --points."
        )
    if visible is not None:
        check_visibility_masks(points, visible)
