import torch
from torch import nn

from tests.models.students.reference.common import (
    ConvBlock,
    ReferenceOutput,
    ball_query,
    build_conv_blocks,
    gather_points,
    sample_farthest_points,
)


class ReferenceSetAbstraction(nn.Module):
    def __init__(self, centres, radius, neighbours, channel_counts):
        super().__init__()
        self.centres, self.radius, self.neighbours = centres, radius, neighbours
        self.layers = build_conv_blocks(*channel_counts, axes=2)

    def forward(self, points, features):
        centre_indices = sample_farthest_points(points, min(self.centres, points.shape[1]))
        centres = gather_points(points, centre_indices)
        ball_indices = ball_query(points, centres, self.radius, self.neighbours)
        edges = gather_points(points, ball_indices) - centres[:, :, None]
        if features is not None:
            edges = torch.cat([edges, gather_points(features.mT, ball_indices)], 3)
        return centre_indices, centres, self.layers(edges.permute(0, 3, 2, 1)).max(2).values


class ReferencePointNet2(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = ReferenceSetAbstraction(512, 0.2, 32, (3, 64, 64, 128))
        self.coarse = ReferenceSetAbstraction(128, 0.4, 64, (131, 128, 128, 256))
        self.whole, self.embedding = build_conv_blocks(259, 256, 512), ConvBlock(512, 1024)

    def forward(self, points):
        fine_indices, points, x = self.fine(points, None)
        coarse_indices, points, x = self.coarse(points, x)
        x = self.embedding(self.whole(torch.cat([points.mT, x], 1)))
        return ReferenceOutput(x.max(2).values, x, fine_indices.gather(1, coarse_indices))
