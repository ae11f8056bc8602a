"""A small, fast encoder based on DeLA (Chen et al., 2023, "Decoupled Local Aggregation for Point Cloud Learning").

Each stage encodes neighbourhood geometry once, then aggregates neighbours by max pooling alone, so that only one narrow
layer on the offsets runs per edge. Features are (batch, points, channels); a graph is (batch, centres, k) indices.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from v2gcli.errors import InputError
from v2gcli.models.students.encoder import Encoder, Encoding, PointDecoder
from v2gcli.models.students.layers import GlobalConcatLayer, check_choice, concatenate_features
from v2gcli.ops.backend import cast_to_autocast_dtype, promote_to_float32
from v2gcli.ops.layers import LinearBatchNormActivation, add_batch_norm_residual, linear, linear_relu
from v2gcli.ops.neighbours import (
    COVARIANCE_FEATURE_DIM,
    compute_covariance_features,
    compute_neighbour_offsets,
    find_nearest_neighbours,
    gather_masks,
    gather_points,
    interpolate_features,
    pool_offsets,
    sample_farthest_points,
)
from v2gcli.ops.pooling import embed_and_max_pool, pool_differences

LEAN_EDGE_CHANNELS = 32


def _build_batch_norm(num_channels: int, gain: float) -> nn.BatchNorm1d:
    """Build a BatchNorm whose weight is `gain`. A small gain starts a residual block near the identity."""
    norm = nn.BatchNorm1d(num_channels)
    nn.init.constant_(norm.weight, gain)
    return norm


class ResidualMLP(nn.Module):
    """x + gates * BN(W2 relu(W1 x + b)) at each point, where `gates` is the (batch,) drop-path scale or None."""

    def __init__(self, num_channels: int) -> None:
        super().__init__()
        self.expand = nn.Linear(num_channels, 2 * num_channels)
        self.contract = nn.Linear(2 * num_channels, num_channels, bias=False)
        self.norm = _build_batch_norm(num_channels, 0.2)

    def forward(self, features: Tensor, gates: Tensor | None) -> Tensor:
        hidden = linear_relu(features, self.expand.weight, self.expand.bias)
        return add_batch_norm_residual(linear(hidden, self.contract.weight), self.norm, features, gates)


class LocalAggregation(nn.Module):
    """DeLA's local aggregation: residual_i + gates * BN(max over neighbours j of (W x_j - W x_i)).

    The centres i are the first `graph.shape[1]` points.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=False)
        self.norm = _build_batch_norm(out_channels, 0.3)

    def forward(self, features: Tensor, graph: Tensor, residual: Tensor, gates: Tensor | None = None) -> Tensor:
        return add_batch_norm_residual(
            pool_differences(linear(features, self.linear.weight), graph), self.norm, residual, gates
        )


class ResidualBlocks(nn.ModuleList):
    """Two local aggregations between two MLPs. In training, a sample skips each with probability `drop_path`."""

    def __init__(self, num_channels: int, drop_path: float) -> None:
        super().__init__(
            [
                ResidualMLP(num_channels),
                LocalAggregation(num_channels, num_channels),
                LocalAggregation(num_channels, num_channels),
                ResidualMLP(num_channels),
            ]
        )
        self.drop_path = drop_path

    def forward(self, features: Tensor, graph: Tensor) -> Tensor:
        gates: list[Tensor | None] = [None] * len(self)
        if self.training and self.drop_path:
            keep_mask = torch.rand(len(self), len(features), device=features.device) >= self.drop_path
            gates = list(keep_mask / (1 - self.drop_path))
        for block, gate in zip(self, gates, strict=True):
            features = (
                block(features, gate) if isinstance(block, ResidualMLP) else block(features, graph, features, gate)
            )
        return features


class LeanStem(nn.Module):
    """The first stage, which encodes the local surface around each centre."""

    def __init__(self, out_channels: int, drop_path: float) -> None:
        super().__init__()
        self.edges = LinearBatchNormActivation(3, LEAN_EDGE_CHANNELS, bias=False)
        self.entry = LinearBatchNormActivation(
            LEAN_EDGE_CHANNELS + COVARIANCE_FEATURE_DIM + 3, out_channels, bias=False
        )
        self.blocks = ResidualBlocks(out_channels, drop_path)

    def forward(self, offsets: Tensor, centres: Tensor, graph: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return (batch, centres, out_channels) features.

        Args:
            offsets: (batch, centres, k, 3), from each centre to its neighbours in the input cloud.
            centres: (batch, centres, 3).
            graph: (batch, centres, k) indices into `centres`.
            residual: (batch, centres, out_channels), added before the residual blocks.
        """
        features = self.entry(
            _concatenate_stage_inputs(pool_offsets(offsets, self.edges), compute_covariance_features(offsets), centres)
        )
        return self.blocks(features if residual is None else features + residual, graph)


class LeanStage(nn.Module):
    """A downsampling stage, whose centres are a prefix of the previous stage's centres."""

    def __init__(self, in_channels: int, out_channels: int, drop_path: float) -> None:
        super().__init__()
        self.edges = LinearBatchNormActivation(3, LEAN_EDGE_CHANNELS, bias=False)
        self.entry = LinearBatchNormActivation(LEAN_EDGE_CHANNELS + in_channels + 3, out_channels, slope=1, bias=False)
        self.down = LocalAggregation(in_channels, out_channels)
        self.blocks = ResidualBlocks(out_channels, drop_path)

    def forward(self, fine_features: Tensor, fine_graph: Tensor, centres: Tensor, graph: Tensor) -> Tensor:
        centre_count = centres.shape[1]
        edge_features = pool_offsets(compute_neighbour_offsets(centres, centres, graph), self.edges)
        features = self.entry(_concatenate_stage_inputs(edge_features, fine_features[:, :centre_count], centres))
        return self.blocks(self.down(fine_features, fine_graph[:, :centre_count], features), graph)


def _concatenate_stage_inputs(edge_features: Tensor, features: Tensor, centres: Tensor) -> Tensor:
    """Concatenate along channels. `centres` is doubled to match the other inputs' magnitude in a unit-radius cloud."""
    return concatenate_features([cast_to_autocast_dtype(tensor) for tensor in (edge_features, features, 2 * centres)])


@dataclass(frozen=True)
class LeanArchitecture:
    """Layer sizes. `decoder_channels` has one entry per resolution, starting with that of the input cloud."""

    centre_counts: tuple[int, ...]
    stage_channels: tuple[int, ...]
    neighbour_count: int
    embed_dim: int
    decoder_channels: tuple[int, ...]


LEAN_ARCHITECTURES = {
    "small": LeanArchitecture((128, 48), (64, 96), 12, 256, (32, 64, 128)),
    "medium": LeanArchitecture((256, 64), (64, 128), 12, 512, (64, 128, 256)),
    "base": LeanArchitecture((256, 64, 24), (64, 128, 256), 12, 1024, (64, 128, 256, 256)),
    "large": LeanArchitecture((512, 192, 64), (64, 128, 256), 16, 768, (128, 128, 256, 512)),
}


class Lean(Encoder):
    """The `lean` encoder.

    Its anchors are the last stage's centres. The global embedding concatenates the max-pooled embedding and the mean of
    the last stage's features.

    Args:
        size: "small", "medium", "base" (which the recipes choose) or "large".
        drop_path: the probability that a training sample skips a residual block (stochastic depth).
    """

    def __init__(self, size: str = "medium", drop_path: float = 0.1) -> None:
        super().__init__()
        check_choice("lean", "size", size, LEAN_ARCHITECTURES)
        if not isinstance(drop_path, int | float) or not 0 <= drop_path < 1:
            raise InputError(f"lean's drop_path must be at least 0 and below 1, not {drop_path!r}.")
        self.architecture, self.drop_path = LEAN_ARCHITECTURES[size], drop_path
        stage_channels = self.architecture.stage_channels
        self.stages = nn.ModuleList([LeanStem(stage_channels[0], drop_path)])
        self.stages.extend(LeanStage(*channels, drop_path) for channels in pairwise(stage_channels))
        self.embed_dim, self.global_embed_dim = (
            self.architecture.embed_dim,
            self.architecture.embed_dim + stage_channels[-1],
        )
        self.embedding = LinearBatchNormActivation(stage_channels[-1], self.embed_dim, bias=False)

    def encode_points(self, points: Tensor, visible: Tensor | None) -> Encoding:
        points, k = promote_to_float32(points.detach()), self.architecture.neighbour_count
        centre_indices = sample_farthest_points(points, min(self.architecture.centre_counts[0], points.shape[1]))
        stem_centres = gather_points(points, centre_indices)
        centres = [stem_centres[:, :count] for count in self.architecture.centre_counts]
        graphs = [find_nearest_neighbours(stage_centres, stage_centres, k) for stage_centres in centres]
        stem, *stages = self.stages
        offsets = compute_neighbour_offsets(points, stem_centres, find_nearest_neighbours(stem_centres, points, k))
        features = [stem(offsets, stem_centres, graphs[0])]
        for stage, stage_centres, (fine_graph, graph) in zip(stages, centres[1:], pairwise(graphs), strict=True):
            features.append(stage(features[-1], fine_graph, stage_centres, graph))
        anchors = centre_indices[:, : self.architecture.centre_counts[-1]]
        visible = gather_masks(visible, anchors)
        pooled = embed_and_max_pool(features[-1], self.embedding, visible)
        return replace(
            Encoding.from_pooled(pooled, visible),
            global_embedding=concatenate_features([pooled[:, 0], promote_to_float32(features[-1]).mean(1)]),
            anchors=anchors,
            points=(points, *centres),
            features=tuple(features),
            graphs=tuple(graphs),
        )

    def build_point_decoder(self, context_dim: int) -> PointDecoder:
        return LeanDecoder(self.architecture, self.global_embed_dim + context_dim, self.drop_path)

    def build_pretext_decoder(self) -> PointDecoder:
        return ShallowDecoder(self.architecture, self.global_embed_dim)


class ShallowDecoder(PointDecoder):
    """The decoder for pretraining. It has no local aggregation, so local geometry must come from the encoder."""

    out_channels = 64

    def __init__(self, architecture: LeanArchitecture, global_embed_dim: int) -> None:
        super().__init__()
        self.joint = GlobalConcatLayer(architecture.stage_channels[-1] + global_embed_dim, 128, bias=False)
        self.head = LinearBatchNormActivation(128 + architecture.stage_channels[0], self.out_channels, bias=False)

    def decode_points(self, encoding: Encoding, context: Tensor | None) -> Tensor:
        points, finest, coarsest = encoding.points[0], encoding.points[1], encoding.points[-1]
        upsampled = interpolate_features(
            self.joint.forward_with_global(encoding.features[-1], encoding.global_embedding), coarsest, finest
        )
        return interpolate_features(self.head(concatenate_features([upsampled, encoding.features[0]])), finest, points)


class LeanDecoder(PointDecoder):
    """A U-Net decoder. The encoder has no features at the input resolution, so a second stem computes them."""

    out_channels = 128

    def __init__(self, architecture: LeanArchitecture, global_channels: int, drop_path: float) -> None:
        super().__init__()
        decoder_channels, self.neighbour_count = architecture.decoder_channels, architecture.neighbour_count
        self.joint = GlobalConcatLayer(
            architecture.stage_channels[-1] + global_channels, decoder_channels[-1], bias=False
        )
        self.lifts = nn.ModuleList(
            LinearBatchNormActivation(coarse, fine, slope=1, bias=False) for fine, coarse in pairwise(decoder_channels)
        )
        self.skips = nn.ModuleList(
            LinearBatchNormActivation(*channels, slope=1, bias=False)
            for channels in zip(architecture.stage_channels[:-1], decoder_channels[1:-1], strict=True)
        )
        self.blocks = nn.ModuleList(ResidualBlocks(num_channels, drop_path) for num_channels in decoder_channels[1:-1])
        self.stem = LeanStem(decoder_channels[0], drop_path)
        self.head = LinearBatchNormActivation(decoder_channels[0], self.out_channels, bias=False)

    def decode_points(self, encoding: Encoding, context: Tensor | None) -> Tensor:
        def upsample_features(features: Tensor, level: int) -> Tensor:
            return interpolate_features(self.lifts[level](features), encoding.points[level + 1], encoding.points[level])

        features = self.joint.forward_with_global(
            encoding.features[-1], concatenate_features([encoding.global_embedding, context])
        )
        for stage in reversed(range(len(self.blocks))):
            features = upsample_features(features, stage + 1) + self.skips[stage](encoding.features[stage])
            features = self.blocks[stage](features, encoding.graphs[stage])
        points = encoding.points[0]
        graph = find_nearest_neighbours(points, points, self.neighbour_count)
        return self.head(
            self.stem(compute_neighbour_offsets(points, points, graph), points, graph, upsample_features(features, 0))
        )
