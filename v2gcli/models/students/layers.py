"""Layers and decoders that several students share."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from v2gcli.errors import InputError
from v2gcli.models.students.encoder import Encoding, PointDecoder
from v2gcli.ops.layers import HalfDropout, LinearBatchNormActivation, apply_batch_norm, linear
from v2gcli.ops.neighbours import interpolate_features


def build_shared_mlp(*channel_counts: int, slope: float = 0.0, bias: bool = True) -> nn.Sequential:
    """Build a per-point MLP with a linear, BatchNorm and activation layer between consecutive `channel_counts`."""
    return nn.Sequential(
        *(
            LinearBatchNormActivation(in_channels, out_channels, slope=slope, bias=bias)
            for in_channels, out_channels in pairwise(channel_counts)
        )
    )


def check_choice(student: str, argument: str, value: object, choices: Collection[str]) -> None:
    """Raise InputError unless `value`, the student's constructor `argument`, is in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{student}'s {argument} must be one of {', '.join(choices)}, not {value!r}.")


def concatenate_features(tensors: Sequence[Tensor | None]) -> Tensor:
    """Concatenate `tensors` along the last axis, skipping None."""
    return torch.cat([tensor for tensor in tensors if tensor is not None], -1)


class GlobalConcatLayer(LinearBatchNormActivation):
    """A layer on concatenated point and global features. The global term is computed once per cloud."""

    def forward_with_global(self, point_features: Tensor, global_features: Tensor) -> Tensor:
        """Map (batch, points, C) and (batch, in_channels - C) features to (batch, points, out_channels)."""
        point_weight, global_weight = self.linear.weight.split([point_features.shape[2], global_features.shape[1]], 1)
        projected = linear(point_features, point_weight) + linear(global_features, global_weight)[:, None]
        return apply_batch_norm(projected, self.norm, self.slope, bias=self.linear.bias)


class GlobalConcatDecoder(PointDecoder):
    """PointNet's segmentation head (Qi et al., 2017, Fig. 2): an MLP on point features and the global embedding."""

    out_channels = 128

    def __init__(self, local_channels: int, global_embed_dim: int, context_dim: int) -> None:
        super().__init__()
        self.first = GlobalConcatLayer(local_channels + global_embed_dim + context_dim, 512)
        self.rest = build_shared_mlp(512, 256, self.out_channels)

    def decode_points(self, encoding: Encoding, context: Tensor | None) -> Tensor:
        return self.rest(
            self.first.forward_with_global(
                concatenate_features(encoding.features), concatenate_features([encoding.global_embedding, context])
            )
        )


class FeaturePropagation(PointDecoder):
    """PointNet++'s decoder (Qi et al., 2017, Eq. 2): interpolation with skip connections over three resolutions.

    Args:
        channel_counts: the channels of the encoding's full-resolution, fine and coarse features.
    """

    out_channels = 128

    def __init__(self, channel_counts: tuple[int, int, int], global_embed_dim: int, context_dim: int) -> None:
        super().__init__()
        full_channels, fine_channels, coarse_channels = channel_counts
        self.joint = GlobalConcatLayer(coarse_channels + global_embed_dim + context_dim, 256)
        self.coarse = LinearBatchNormActivation(256, 256)
        self.fine = build_shared_mlp(fine_channels + 256, 256, 128)
        self.full = build_shared_mlp(full_channels + 128, 128, 128, 128)
        self.head = nn.Sequential(LinearBatchNormActivation(128, self.out_channels), HalfDropout())

    def decode_points(self, encoding: Encoding, context: Tensor | None) -> Tensor:
        points, fine_points, coarse_points = encoding.points
        full, fine, coarse = encoding.features
        coarse = self.coarse(
            self.joint.forward_with_global(coarse, concatenate_features([encoding.global_embedding, context]))
        )
        fine = self.fine(concatenate_features([fine, interpolate_features(coarse, coarse_points, fine_points)]))
        return self.head(self.full(concatenate_features([full, interpolate_features(fine, fine_points, points)])))
