"""Custom encoders: one that prints, a non-deterministic one, and one that cannot be traced."""

import torch
from torch import nn


class Talkative(nn.Module):
    def __init__(self):
        super().__init__()
        print("building")
        self.layers = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 16))

    def forward(self, points):
        print("running")
        return self.layers(points)


class Noisy(Talkative):
    def forward(self, points):
        return self.layers(points + torch.rand_like(points))


class Branching(Talkative):
    def forward(self, points):
        return self.layers(points if points.mean() > 0 else -points)
