from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


class ReferenceOutput(NamedTuple):
    global_embedding: torch.Tensor
    embedding: torch.Tensor
    anchors: torch.Tensor | None = None
    regularisation_loss: torch.Tensor | None = None


class ConvBlock(nn.Module):
    """Convolution, normalisation and activation of (batch, channels) and `axes` more axes."""

    def __init__(self, in_channels, out_channels, axes=1, slope=0.0, bias=True):
        super().__init__()
        if axes == 0:
            self.linear = nn.Linear(in_channels, out_channels, bias=bias)
        else:
            self.linear = (nn.Conv1d if axes == 1 else nn.Conv2d)(in_channels, out_channels, 1, bias=bias)
        self.norm = (nn.BatchNorm2d if axes == 2 else nn.BatchNorm1d)(out_channels)
        self.slope = slope

    def forward(self, x):
        x = self.norm(self.linear(x))
        if self.slope == 1:
            return x
        return functional.leaky_relu(x, self.slope) if self.slope else functional.relu(x)


def build_conv_blocks(*channel_counts, **options):
    return nn.Sequential(*(ConvBlock(a, b, **options) for a, b in pairwise(channel_counts)))


def gather_points(features, indices):
    """(batch, points, channels) at (batch, ...) indices."""
    batch = torch.arange(len(features), device=features.device).view(-1, *[1] * (indices.dim() - 1))
    return features[batch, indices]


def gather_neighbours(x, indices):
    """(batch, channels, points) at (batch, centres, k) indices, as (batch, channels, centres, k)."""
    return gather_points(x.transpose(1, 2).contiguous(), indices).permute(0, 3, 1, 2)


def compute_squared_distances(a, b):
    return a.square().sum(2)[:, :, None] - 2 * a @ b.mT + b.square().sum(2)[:, None]


@torch.no_grad()
def build_knn_graph(points, k):
    return compute_squared_distances(points, points).topk(min(k, points.shape[1]), largest=False).indices


def sample_farthest_points(points, count):
    indices = torch.zeros(len(points), count, dtype=torch.int64, device=points.device)
    min_distances = torch.full_like(points[:, :, 0], torch.inf)
    for step in range(1, count):
        min_distances = min_distances.minimum(
            (points - gather_points(points, indices[:, step - 1 : step])).square().sum(2)
        )
        indices[:, step] = min_distances.argmax(1)
    return indices


def ball_query(points, centres, radius, count):
    point_count = points.shape[1]
    members = (
        torch.arange(max(point_count, count), device=points.device).clamp(max=point_count).repeat(*centres.shape[:2], 1)
    )
    members[:, :, :point_count][compute_squared_distances(centres, points) > radius**2] = point_count
    members = members.sort(2).values[:, :, :count]
    return torch.where(members == point_count, members[:, :, :1], members)


def pool_visible(features, visible):
    """(batch, anchors, channels) and (batch, views, anchors) to (batch, views, channels)."""
    masked = torch.where(visible[..., None], features[:, None], -torch.inf)
    return torch.where(visible.any(2, keepdim=True), masked.max(2).values, 0)


def pool_neighbours(features, graph):
    return gather_points(features, graph).max(2).values


def pool_differences(features, graph):
    return (gather_points(features, graph) - features[:, : graph.shape[1], None]).max(2).values
