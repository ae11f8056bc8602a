import torch
from torch import nn

from tests.models.students.reference.common import (
    ConvBlock,
    ReferenceOutput,
    compute_squared_distances,
    gather_neighbours,
    gather_points,
    sample_farthest_points,
)

LEAN_ARCHITECTURES = {
    "small": ((128, 48), (64, 96), 12, 256),
    "medium": ((256, 64), (64, 128), 12, 512),
    "large": ((512, 192, 64), (64, 128, 256), 16, 768),
}
UPPER_TRIANGLE_INDICES = [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]


def find_nearest_neighbours(centres, points, k):
    return compute_squared_distances(centres, points).topk(k, largest=False).indices


def compute_covariance_features(offsets):
    """(batch, centres, k, 3) to (batch, 17, centres)."""
    mean = offsets.mean(2, keepdim=True)
    covariance = torch.einsum("bcki,bckj->bcij", offsets - mean, offsets - mean) / offsets.shape[2]
    trace = torch.einsum("bcii->bc", covariance)[..., None] + 1e-8
    covariance = covariance / trace[..., None]
    adjugate = torch.linalg.cross(covariance.roll(-1, 2), covariance.roll(-2, 2))
    normal = adjugate / (torch.einsum("bcii->bc", adjugate)[..., None, None] + 1e-3)
    determinant = (covariance[:, :, :1] * adjugate[:, :, :1]).sum(3)
    parts = [
        3 * covariance[..., *UPPER_TRIANGLE_INDICES],
        2 * normal[..., *UPPER_TRIANGLE_INDICES],
        54 * determinant,
        2 * mean[:, :, 0] / trace.sqrt(),
    ]
    return torch.cat([*parts, trace.sqrt().log() + 2.5], 2).mT


class ReferenceResidualMLP(nn.Module):
    def __init__(self, out_channels):
        super().__init__()
        self.expand, self.contract = (
            nn.Conv1d(out_channels, 2 * out_channels, 1),
            nn.Conv1d(2 * out_channels, out_channels, 1, bias=False),
        )
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, x, graph):
        return self.norm(self.contract(self.expand(x).relu()))


class ReferenceLocalAggregation(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.linear, self.norm = nn.Conv1d(in_channels, out_channels, 1, bias=False), nn.BatchNorm1d(out_channels)

    def forward(self, x, graph):
        x = self.linear(x)
        return self.norm((gather_neighbours(x, graph) - x[:, :, : graph.shape[1], None]).max(3).values)


class ReferenceLeanStage(nn.Module):
    def __init__(self, in_channels, out_channels, first):
        super().__init__()
        self.edges = ConvBlock(3, 32, axes=2, bias=False)
        self.entry = ConvBlock(32 + in_channels + 3, out_channels, slope=0 if first else 1, bias=False)
        self.down = None if first else ReferenceLocalAggregation(in_channels, out_channels)
        self.blocks = nn.ModuleList(
            [
                ReferenceResidualMLP(out_channels),
                ReferenceLocalAggregation(out_channels, out_channels),
                ReferenceLocalAggregation(out_channels, out_channels),
                ReferenceResidualMLP(out_channels),
            ]
        )


class ReferenceLean(nn.Module):
    """Without drop-path."""

    def __init__(self, size="medium", drop_path=0):
        super().__init__()
        self.counts, stage_channels, self.k, embed_dim = LEAN_ARCHITECTURES[size]
        pairs = zip((17, *stage_channels), stage_channels, strict=False)
        self.stages = nn.ModuleList(ReferenceLeanStage(*pair, first=index == 0) for index, pair in enumerate(pairs))
        self.embedding = ConvBlock(stage_channels[-1], embed_dim, bias=False)

    def forward(self, points):
        anchors = torch.arange(points.shape[1], device=points.device).expand(len(points), -1)
        x = None
        for stage, count in zip(self.stages, self.counts, strict=True):
            centre_indices = sample_farthest_points(points, min(count, points.shape[1]))
            centres, anchors = gather_points(points, centre_indices), anchors.gather(1, centre_indices)
            fine_graph, graph = (
                find_nearest_neighbours(centres, points, self.k),
                find_nearest_neighbours(centres, centres, self.k),
            )
            offsets = (gather_points(points, fine_graph) if x is None else gather_points(centres, graph)) - centres[
                :, :, None
            ]
            edges = stage.edges(offsets.permute(0, 3, 1, 2)).max(3).values
            entry_features = stage.entry(
                torch.cat(
                    [
                        edges,
                        compute_covariance_features(offsets) if x is None else gather_points(x.mT, centre_indices).mT,
                        2 * centres.mT,
                    ],
                    1,
                )
            )
            x, points = entry_features if x is None else entry_features + stage.down(x, fine_graph), centres
            for block in stage.blocks:
                x = x + block(x, graph)
        embedding = self.embedding(x)
        return ReferenceOutput(torch.cat([embedding.max(2).values, x.mean(2)], 1), embedding, anchors)
