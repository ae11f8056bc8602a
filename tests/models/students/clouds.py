"""Inputs for the students' tests and benchmark."""

import torch


def make_box_clouds(batch, points):
    """Return (batch, points, 3) unit-radius clouds on the faces of three boxes, about as dense as real shapes."""
    unit = 2 * torch.rand(batch, points, 3) - 1
    unit = unit / unit.abs().amax(2, keepdim=True)
    box = torch.arange(points) % 3
    clouds = unit * (0.05 + torch.rand(batch, 3, 3) ** 2.5)[:, box] + (torch.rand(batch, 3, 3) - 0.5)[:, box]
    clouds = clouds - clouds.mean(1, keepdim=True)
    return clouds / clouds.norm(dim=2).amax(1)[:, None, None]


def make_half_space_masks(clouds, views):
    """(batch, views, points): each view sees the half of a cloud that faces it."""
    return (clouds @ torch.randn(3, views)).mT > 0
