import torch
from torch import nn

from tests.models.students.reference.common import ConvBlock, ReferenceOutput, build_knn_graph, gather_points


def compute_edge_features(x, graph):
    """(batch, channels, points) to (batch, 2 x channels, points, k)."""
    rows = x.mT.contiguous()
    neighbours = gather_points(rows, graph)
    centres = rows[:, :, None].expand_as(neighbours)
    return torch.cat([neighbours - centres, centres], 3).permute(0, 3, 1, 2).contiguous()


class ReferenceDGCNN(nn.Module):
    def __init__(self, segmentation=False, activation="leaky", pooling="max_mean"):
        super().__init__()
        self.segmentation, self.max_only = segmentation, segmentation or pooling == "max"
        slope = 0.2 if activation == "leaky" else 0
        if segmentation:
            blocks = [[(6, 64), (64, 64)], [(128, 64), (64, 64)], [(128, 64)]]
        else:
            blocks = [[(6, 64)], [(128, 64)], [(128, 128)], [(256, 256)]]
        self.blocks = nn.ModuleList(
            nn.Sequential(*(ConvBlock(*channel_counts, axes=2, slope=slope, bias=False) for channel_counts in block))
            for block in blocks
        )
        self.embedding = ConvBlock(192 if segmentation else 512, 1024, slope=slope, bias=False)

    def forward(self, points):
        x, outputs = points.mT, []
        for block in self.blocks:
            x = block(compute_edge_features(x, build_knn_graph(x.mT, 40 if self.segmentation else 20))).max(3).values
            outputs.append(x)
        x = self.embedding(torch.cat(outputs, 1))
        return ReferenceOutput(x.max(2).values if self.max_only else torch.cat([x.max(2).values, x.mean(2)], 1), x)
