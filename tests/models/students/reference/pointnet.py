import torch
from torch import nn

from tests.models.students.reference.common import ConvBlock, ReferenceOutput, build_conv_blocks


class ReferenceTransformNet(nn.Module):
    def __init__(self, size, slim):
        super().__init__()
        self.local = build_conv_blocks(size, 64, 64 if slim else 128)
        self.embedding = ConvBlock(64, 256) if slim else ConvBlock(128, 1024)
        self.pooled = build_conv_blocks(256, 64, 64, axes=0) if slim else build_conv_blocks(1024, 512, 256, axes=0)
        self.entries = nn.Linear(64 if slim else 256, size * size)

    def forward(self, x):
        size = x.shape[1]
        entries = self.entries(self.pooled(self.embedding(self.local(x)).max(2).values))
        return entries.view(-1, size, size) + torch.eye(size, device=x.device)


class ReferencePointNet(nn.Module):
    def __init__(self, transforms="slim", part_features="aligned"):
        super().__init__()
        self.aligns = transforms != "none"
        if self.aligns:
            self.point_transform = ReferenceTransformNet(3, transforms == "slim")
            self.feature_transform = ReferenceTransformNet(64, transforms == "slim")
        self.first, self.second, self.embedding = ConvBlock(3, 64), ConvBlock(64, 128), ConvBlock(128, 1024)

    def forward(self, points):
        x, penalty = points.mT, None
        if self.aligns:
            x = (points @ self.point_transform(x)).mT
        x = self.first(x)
        if self.aligns:
            matrix = self.feature_transform(x)
            x = (x.mT @ matrix).mT
            penalty = 0.001 * (matrix @ matrix.mT - torch.eye(64, device=x.device)).norm(dim=(1, 2)).mean()
        x = self.embedding(self.second(x))
        return ReferenceOutput(x.max(2).values, x, regularisation_loss=penalty)
