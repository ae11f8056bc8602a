import torch
from torch import nn

from tests.models.students.reference.common import ReferenceOutput, build_knn_graph, gather_neighbours, gather_points


def build_pointwise_conv(in_channels, out_channels):
    return nn.Conv1d(in_channels, out_channels, 1)


class ReferenceFoldingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.local = nn.Sequential(
            build_pointwise_conv(12, 64),
            nn.ReLU(),
            build_pointwise_conv(64, 64),
            nn.ReLU(),
            build_pointwise_conv(64, 64),
            nn.ReLU(),
        )
        self.first_graph = nn.Sequential(build_pointwise_conv(64, 64), build_pointwise_conv(64, 128), nn.ReLU())
        self.second_graph, self.embedding = build_pointwise_conv(128, 128), build_pointwise_conv(128, 1024)
        self.codeword = nn.Sequential(nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 512))

    def forward(self, points):
        graph = build_knn_graph(points, 16)
        patches = gather_points(points, graph)
        patches = patches - patches.mean(2, keepdim=True)
        covariance = (patches[..., None] * patches[..., None, :]).mean(2).flatten(2)
        x = self.local(torch.cat([points, covariance], 2).mT)
        x = self.first_graph(gather_neighbours(x, graph).max(3).values)
        x = self.embedding(self.second_graph(gather_neighbours(x, graph).max(3).values))
        return ReferenceOutput(self.codeword(x.max(2).values), x)


class ReferenceFoldingLayer(nn.Module):
    def __init__(self, in_channels):
        super().__init__()
        self.first = build_pointwise_conv(in_channels, 512)
        self.middle, self.last = build_pointwise_conv(512, 512), build_pointwise_conv(512, 3)

    def forward(self, x, code):
        x = self.first(torch.cat([x, code[:, :, None].expand(-1, -1, x.shape[2])], 1))
        return self.last(self.middle(x.relu()).relu())


class ReferenceFoldingDecoder(nn.Module):
    def __init__(self, code_width):
        super().__init__()
        self.first, self.second = ReferenceFoldingLayer(2 + code_width), ReferenceFoldingLayer(3 + code_width)

    def forward(self, code):
        side = torch.linspace(-0.3, 0.3, 45).to(code)
        grid = torch.stack(torch.meshgrid(side, side, indexing="ij")).flatten(1).expand(len(code), -1, -1)
        return self.second(self.first(grid, code), code).mT
