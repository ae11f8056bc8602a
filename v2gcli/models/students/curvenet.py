"""CurveNet (Xiang et al., ICCV 2021, "Walk in the Cloud: Learning Curves for Point Clouds Shape Analysis").

Curves are learned walks on the k-NN graph; every point then attends to them.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from v2gcli.models.students.encoder import Encoder, Encoding, PointDecoder
from v2gcli.models.students.layers import FeaturePropagation, concatenate_features
from v2gcli.ops.backend import disable_autocast, promote_to_float32
from v2gcli.ops.edge_conv import compute_edge_affine, mean_pool_edges, pool_edges
from v2gcli.ops.layers import LinearBatchNormActivation, apply_leaky_relu
from v2gcli.ops.neighbours import (
    ball_query,
    find_nearest_neighbours,
    gather_masks,
    gather_points,
    interpolate_features,
    sample_farthest_points,
)
from v2gcli.ops.pooling import embed_and_mean_pool, pool_neighbours

CURVE_COUNT, CURVE_LENGTH = 100, 5
CURVENET_NEGATIVE_SLOPE = 0.2


class CurveWalk(nn.Module):
    """Curve grouping: start at the top-scoring points, and step to the neighbour with the highest policy logit.

    The curve descriptor is a moving average with a learned momentum: r_i = b r_(i-1) + (1 - b) s_i.
    """

    def __init__(self, num_channels: int) -> None:
        super().__init__()
        self.start = nn.Linear(num_channels, 1, bias=False)
        self.policy = nn.Linear(2 * num_channels, 1, bias=False)
        self.policy_norm = nn.BatchNorm1d(1)
        self.momentum = LinearBatchNormActivation(2 * num_channels, 2, slope=1, bias=False)

    def forward(self, features: Tensor, graph: Tensor) -> Tensor:
        """Map (batch, points, C) features and a (batch, points, k) graph without self loops to (batch, curves, length,
        C).
        """
        with disable_autocast(features):  # bfloat16 rounding would create ties in the argmax.
            features = promote_to_float32(features)
            scores = self.start(features)
            features = features * scores.sigmoid()
            point_indices = scores[:, :, 0].topk(min(CURVE_COUNT, features.shape[1])).indices
            descriptor = gather_points(features, point_indices)
            steps: list[Tensor] = []
            for _ in range(CURVE_LENGTH):
                if steps:
                    momentum_weights = self.momentum(concatenate_features([steps[-1], descriptor])).softmax(2)
                    descriptor = momentum_weights[:, :, :1] * steps[-1] + momentum_weights[:, :, 1:] * descriptor
                candidate_indices = gather_points(graph, point_indices)
                candidates = gather_points(features, candidate_indices)
                logits = self._score_candidates(candidates, descriptor)
                if steps:
                    logits = logits * _compute_crossover_suppression(
                        descriptor.detach(), steps[-1].detach(), candidates.detach()
                    )
                choice = logits.argmax(2, keepdim=True)
                point_indices = candidate_indices.gather(2, choice)[:, :, 0]
                # Straight-through estimator: the argmax's value, with the gradient of the softmax-weighted mean.
                probabilities = logits.softmax(2)
                weights = (probabilities - probabilities.detach()).scatter_add(
                    2, choice, torch.ones_like(probabilities[:, :, :1])
                )
                steps.append((weights[:, :, :, None] * candidates).sum(2))
            return torch.stack(steps, 2)

    def _score_candidates(self, candidates: Tensor, descriptor: Tensor) -> Tensor:
        """Return (batch, curves, k) logits of each candidate's features concatenated with its curve's descriptor."""
        candidate_weight, descriptor_weight = self.policy.weight[0].chunk(2)
        logits = candidates @ candidate_weight + (descriptor @ descriptor_weight)[:, :, None]
        return self.policy_norm(logits.flatten(1)[:, None]).view(logits.shape)


def _compute_crossover_suppression(descriptor: Tensor, current: Tensor, candidates: Tensor) -> Tensor:
    """Return (batch, curves, k) weights clamp(1 + cos(angle between the curve's direction and the step), 0, 1)."""
    direction, steps = (current - descriptor)[:, :, None], candidates - current[:, :, None]
    norm_products = torch.linalg.vector_norm(direction, dim=3) * torch.linalg.vector_norm(steps, dim=3)
    return (1 + (direction * steps).sum(3) / norm_products.clamp(min=1e-8)).clamp(0, 1)


class CurveAttention(nn.Module):
    """Curve aggregation: each point attends to features pooled along each curve, and across curves at each step."""

    def __init__(self, num_channels: int) -> None:
        super().__init__()
        key_dim = num_channels // 2
        self.importance = nn.Linear(num_channels, 1, bias=False)
        self.query = nn.Linear(num_channels, key_dim, bias=False)
        self.curve_key, self.curve_value = (
            nn.Linear(num_channels, key_dim, bias=False),
            nn.Linear(key_dim, key_dim, bias=False),
        )
        self.step_key, self.step_value = (
            nn.Linear(num_channels, key_dim, bias=False),
            nn.Linear(key_dim, key_dim, bias=False),
        )
        self.mix = LinearBatchNormActivation(2 * key_dim, num_channels, slope=1, bias=False)

    def forward(self, features: Tensor, curves: Tensor) -> Tensor:
        """Map (batch, points, C) features and (batch, curves, length, C) curves to (batch, points, C)."""
        importance, queries = self.importance(curves), self.query(features)
        curve_keys = self.curve_key((curves * importance.softmax(2)).sum(2))
        step_keys = self.step_key((curves * importance.softmax(1)).sum(1))
        curve_context = _compute_attention(queries, curve_keys, self.curve_value(curve_keys))
        step_context = _compute_attention(queries, step_keys, self.step_value(step_keys))
        return apply_leaky_relu(
            features + self.mix(concatenate_features([curve_context, step_context])), CURVENET_NEGATIVE_SLOPE
        )


def _compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    # With the points on the last axis, the softmax vectorises however few the keys are.
    return (values.mT @ functional.softmax(keys @ queries.mT, 1)).mT


CURVENET_NEIGHBOUR_COUNT = 20
CURVENET_STEM_CHANNELS = 32
# Per resolution: the point count, the ball-query radius for downsampling, and the channels of each pair of blocks.
CURVENET_LEVELS = ((1024, 0.05, (64, 128)), (256, 0.1, (256,)), (64, 0.2, (512,)))


class CurveBlock(nn.Module):
    """A curve intervened convolution: a residual bottleneck with optional curves and a mean over neighbours."""

    def __init__(self, in_channels: int, bottleneck_channels: int, out_channels: int, *, curves: bool) -> None:
        super().__init__()
        self.narrow = LinearBatchNormActivation(
            in_channels, bottleneck_channels, slope=CURVENET_NEGATIVE_SLOPE, bias=False
        )
        self.walk = CurveWalk(bottleneck_channels) if curves else None
        self.attention = CurveAttention(bottleneck_channels) if curves else None
        self.position = LinearBatchNormActivation(9, bottleneck_channels, slope=1, bias=False)
        self.edge = LinearBatchNormActivation(
            bottleneck_channels, bottleneck_channels, slope=CURVENET_NEGATIVE_SLOPE, bias=False
        )
        self.widen = LinearBatchNormActivation(bottleneck_channels, out_channels, slope=1, bias=False)
        self.shortcut = (
            LinearBatchNormActivation(in_channels, out_channels, slope=1, bias=False)
            if in_channels != out_channels
            else nn.Identity()
        )

    def forward(self, points: Tensor, features: Tensor, graph: Tensor) -> Tensor:
        """Return (batch, points, out_channels). Column 0 of the (batch, points, k + 1) `graph` is the point itself."""
        hidden = self.narrow(features)
        if self.walk is not None and self.attention is not None:
            hidden = self.attention(hidden, self.walk(hidden, graph[:, :, 1:]))
        # An edge is leaky_relu(x_j - x_i + position(p_i, p_j, p_j - p_i)): a term of j plus a term of i.
        graph = graph[:, :, :CURVENET_NEIGHBOUR_COUNT]
        source, target = _compute_position_terms(points, self.position)
        scale, shift = compute_edge_affine(source, target, graph, self.position)
        hidden = mean_pool_edges(
            hidden.addcmul(source, scale), (shift - hidden).addcmul(target, scale), graph, self.edge
        )
        return apply_leaky_relu(self.widen(hidden) + self.shortcut(features), CURVENET_NEGATIVE_SLOPE)


def _compute_position_terms(points: Tensor, layer: LinearBatchNormActivation) -> tuple[Tensor, Tensor]:
    """Factor W (p_i, p_j, p_j - p_i) into a source term of neighbour j and a target term of centre i."""
    centre_weight, neighbour_weight, offset_weight = layer.linear.weight.chunk(3, 1)
    with disable_autocast(points):
        return functional.linear(points, neighbour_weight + offset_weight), functional.linear(
            points, centre_weight - offset_weight
        )


class CurveNet(Encoder):
    """The global embedding concatenates max and mean pooling. The anchors are the last level's 64 centres."""

    embed_dim, global_embed_dim = 1024, 2048
    clip_norm = 1.0

    def __init__(self) -> None:
        super().__init__()
        self.stem = LinearBatchNormActivation(9, CURVENET_STEM_CHANNELS, slope=CURVENET_NEGATIVE_SLOPE, bias=False)
        self.levels = nn.ModuleList()
        in_channels = CURVENET_STEM_CHANNELS
        for level, (_, _, channel_counts) in enumerate(CURVENET_LEVELS):
            blocks = nn.ModuleList()
            for out_channels in channel_counts:
                blocks.append(CurveBlock(in_channels, in_channels // 2, out_channels, curves=level == 0))
                blocks.append(CurveBlock(out_channels, out_channels // 4, out_channels, curves=level == 0))
                in_channels = out_channels
            self.levels.append(blocks)
        self.embedding = LinearBatchNormActivation(in_channels, self.embed_dim, bias=False)

    def encode_points(self, points: Tensor, visible: Tensor | None) -> Encoding:
        point_count = points.shape[1]
        centre_indices = sample_farthest_points(
            points,
            max([centre_count for centre_count, _, _ in CURVENET_LEVELS if centre_count < point_count], default=1),
        )
        graph = find_nearest_neighbours(points, points, CURVENET_NEIGHBOUR_COUNT + 1)
        features = pool_edges(
            *_compute_position_terms(points, self.stem), graph[:, :, :CURVENET_NEIGHBOUR_COUNT], [self.stem]
        )
        anchors, level_points, level_features = None, [points], []
        for (centre_count, radius, _), blocks in zip(CURVENET_LEVELS, self.levels, strict=True):
            centres = level_points[-1]
            if centre_count < point_count:
                anchors = centre_indices[:, :centre_count]
                centres = gather_points(points, anchors)
                features = pool_neighbours(
                    features, ball_query(level_points[-1], centres, radius, CURVENET_NEIGHBOUR_COUNT)
                )
                graph = find_nearest_neighbours(centres, centres, CURVENET_NEIGHBOUR_COUNT + 1)
            for block in blocks.children():
                features = block(centres, features, graph)
            level_points.append(centres)
            level_features.append(features)
        if anchors is not None:
            visible = gather_masks(visible, anchors)
        pooled, mean = embed_and_mean_pool(features, self.embedding, visible)
        return replace(
            Encoding.from_pooled(pooled, visible),
            global_embedding=concatenate_features([pooled[:, 0], mean]),
            anchors=anchors,
            points=tuple(level_points),
            features=tuple(level_features),
        )

    def build_point_decoder(self, context_dim: int) -> PointDecoder:
        full_channels, fine_channels, coarse_channels = (channel_counts[-1] for _, _, channel_counts in CURVENET_LEVELS)
        return CurveNetDecoder((full_channels, fine_channels, coarse_channels), self.global_embed_dim, context_dim)


class CurveNetDecoder(FeaturePropagation):
    """Feature propagation that first upsamples to the input cloud, if it is larger than the first level."""

    def decode_points(self, encoding: Encoding, context: Tensor | None) -> Tensor:
        (points, first_points, *coarser_points), (first_features, *coarser_features) = (
            encoding.points,
            encoding.features,
        )
        if first_points.shape[1] < points.shape[1]:
            first_features = interpolate_features(first_features, first_points, points)
        return super().decode_points(
            replace(encoding, points=(points, *coarser_points), features=(first_features, *coarser_features)), context
        )
