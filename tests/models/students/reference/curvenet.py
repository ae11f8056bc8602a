import torch
from torch import nn
from torch.nn import functional

from tests.models.students.reference.common import (
    ConvBlock,
    ReferenceOutput,
    ball_query,
    build_knn_graph,
    gather_neighbours,
    gather_points,
    sample_farthest_points,
)


def build_bias_free_conv(in_channels, out_channels):
    return nn.Conv1d(in_channels, out_channels, 1, bias=False)


def compute_position_features(points, graph):
    """(batch, 9, points, k)."""
    neighbours = gather_points(points, graph)
    centres = points[:, :, None].expand_as(neighbours)
    return torch.cat([centres, neighbours, neighbours - centres], 3).permute(0, 3, 1, 2).contiguous()


class ReferenceCurveWalk(nn.Module):
    def __init__(self, out_channels):
        super().__init__()
        self.start = build_bias_free_conv(out_channels, 1)
        self.policy, self.policy_norm = nn.Conv2d(2 * out_channels, 1, 1, bias=False), nn.BatchNorm2d(1)
        self.momentum = ConvBlock(2 * out_channels, 2, slope=1, bias=False)

    def forward(self, x, graph):
        gate = self.start(x).sigmoid()
        x = x * gate
        point_indices = gate[:, 0].topk(min(100, x.shape[2])).indices
        descriptor, current, steps = gather_points(x.mT, point_indices).mT, None, []
        for _ in range(5):
            if current is not None:
                momentum_weights = self.momentum(torch.cat([current, descriptor], 1)).softmax(1)
                descriptor = (torch.stack([current, descriptor], 1) * momentum_weights[:, :, None]).sum(1)
            candidate_indices = gather_points(graph, point_indices)
            candidates = gather_neighbours(x, candidate_indices)
            logits = self.policy_norm(
                self.policy(torch.cat([candidates, descriptor[..., None].expand_as(candidates)], 1))
            )
            if current is not None:
                direction, displacements = (
                    (current - descriptor)[..., None].detach(),
                    (candidates - current[..., None]).detach(),
                )
                cosine = (direction * displacements).sum(1) / (direction.norm(dim=1) * displacements.norm(dim=1)).clamp(
                    min=1e-8
                )
                logits = logits * (1 + cosine).clamp(0, 1)[:, None]
            soft = logits.softmax(3)
            choice = soft.argmax(3, keepdim=True)
            hard = torch.zeros_like(soft).scatter(3, choice, 1)
            current = (candidates * ((hard - soft).detach() + soft)).sum(3)
            point_indices = candidate_indices.gather(2, choice[:, 0])[:, :, 0]
            steps.append(current)
        return torch.stack(steps, 3)


class ReferenceCurveAttention(nn.Module):
    def __init__(self, out_channels):
        super().__init__()
        key_dim = out_channels // 2
        self.importance, self.query = (
            nn.Conv2d(out_channels, 1, 1, bias=False),
            build_bias_free_conv(out_channels, key_dim),
        )
        self.curve_key, self.curve_value = (
            build_bias_free_conv(out_channels, key_dim),
            build_bias_free_conv(key_dim, key_dim),
        )
        self.step_key, self.step_value = (
            build_bias_free_conv(out_channels, key_dim),
            build_bias_free_conv(key_dim, key_dim),
        )
        self.mix = ConvBlock(out_channels, out_channels, slope=1, bias=False)

    def forward(self, x, curves):
        importance, queries = self.importance(curves), self.query(x).mT
        curve_keys = self.curve_key((curves * importance.softmax(3)).sum(3))
        step_keys = self.step_key((curves * importance.softmax(2)).sum(2))
        curve_context = (queries @ curve_keys).softmax(2) @ self.curve_value(curve_keys).mT
        step_context = (queries @ step_keys).softmax(2) @ self.step_value(step_keys).mT
        return functional.leaky_relu(x + self.mix(torch.cat([curve_context, step_context], 2).mT), 0.2)


class ReferenceCurveBlock(nn.Module):
    def __init__(self, in_channels, out_channels, curves):
        super().__init__()
        bottleneck_channels = in_channels // (4 if in_channels == out_channels else 2)
        self.narrow = ConvBlock(in_channels, bottleneck_channels, slope=0.2, bias=False)
        self.walk, self.attention = (
            (ReferenceCurveWalk(bottleneck_channels), ReferenceCurveAttention(bottleneck_channels))
            if curves
            else (None, None)
        )
        self.position = ConvBlock(9, bottleneck_channels, axes=2, slope=1, bias=False)
        self.edge = ConvBlock(bottleneck_channels, bottleneck_channels, axes=2, slope=0.2, bias=False)
        self.widen = ConvBlock(bottleneck_channels, out_channels, slope=1, bias=False)
        self.shortcut = (
            nn.Identity() if in_channels == out_channels else ConvBlock(in_channels, out_channels, slope=1, bias=False)
        )

    def forward(self, points, features):
        x, graph = self.narrow(features), build_knn_graph(points, 21)
        if self.walk is not None:
            x = self.attention(x, self.walk(x, graph[:, :, 1:]))
        graph = graph[:, :, :20]
        edges = (gather_neighbours(x, graph) - x[..., None]).contiguous() + self.position(
            compute_position_features(points, graph)
        )
        x = self.edge(functional.leaky_relu(edges, 0.2)).mean(3)
        return functional.leaky_relu(self.widen(x) + self.shortcut(features), 0.2)


class ReferenceCurveNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = ConvBlock(9, 32, axes=2, slope=0.2, bias=False)
        levels = [[(32, 64), (64, 64), (64, 128), (128, 128)], [(128, 256), (256, 256)], [(256, 512), (512, 512)]]
        self.levels = nn.ModuleList(
            nn.ModuleList(ReferenceCurveBlock(*channel_counts, curves=level is levels[0]) for channel_counts in level)
            for level in levels
        )
        self.embedding = ConvBlock(512, 1024, bias=False)

    def forward(self, points):
        x, anchors = self.stem(compute_position_features(points, build_knn_graph(points, 20))).max(3).values, None
        for count, radius, blocks in zip((1024, 256, 64), (0.05, 0.1, 0.2), self.levels, strict=True):
            if count < points.shape[1]:
                centre_indices = sample_farthest_points(points, count)
                centres = gather_points(points, centre_indices)
                points, x = centres, gather_neighbours(x, ball_query(points, centres, radius, 20)).max(3).values
                anchors = centre_indices if anchors is None else anchors.gather(1, centre_indices)
            for block in blocks:
                x = block(points, x)
        x = self.embedding(x)
        return ReferenceOutput(torch.cat([x.max(2).values, x.mean(2)], 1), x, anchors)
