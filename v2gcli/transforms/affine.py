"""Random affine transforms of point clouds, which preserve the order of the points, and of images."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from v2gcli.config.recipe_values import TrainConfig
from v2gcli.geometry.frames import compute_heading_axes, compute_principal_axes
from v2gcli.structures.batch import PointBatch


def sample_uniform(low: float, high: float, shape: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.empty(shape, device=like.device).uniform_(low, high)


def sample_random_signs(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.where(sample_uniform(0, 1, shape, like) < 0.5, -1.0, 1.0)


@dataclass(frozen=True)
class RandomFlip:
    """Negate the x coordinates of each cloud with probability 0.5."""

    def __call__(self, batch: PointBatch) -> PointBatch:
        points = batch["points"]
        scales = functional.pad(sample_random_signs((len(points), 1, 1), points), (0, 2), value=1.0)
        return batch | {"points": points * scales}


@dataclass(frozen=True)
class RandomScale:
    """Scale each axis of each cloud by a uniform factor in [1 / max_factor, max_factor]."""

    max_factor: float

    def __call__(self, batch: PointBatch) -> PointBatch:
        points = batch["points"]
        factors = sample_uniform(1 / self.max_factor, self.max_factor, (len(points), 1, 3), points)
        return batch | {"points": points * factors}


@dataclass(frozen=True)
class RandomTranslation:
    """Translate each cloud along each axis by a uniform offset in [-max_offset, max_offset]."""

    max_offset: float

    def __call__(self, batch: PointBatch) -> PointBatch:
        points = batch["points"]
        offsets = sample_uniform(-self.max_offset, self.max_offset, (len(points), 1, 3), points)
        return batch | {"points": points + offsets}


@dataclass(frozen=True)
class RandomRotation:
    """Rotate each cloud uniformly: about the z axis if `mode` is "up", and over SO(3) if it is "any"."""

    mode: Literal["up", "any"]

    def __call__(self, batch: PointBatch) -> PointBatch:
        points = batch["points"]
        if self.mode == "up":
            angles = 2 * sample_uniform(0, math.pi, (len(points),), points)
            return batch | {"points": rotate_about_z(points, angles)}
        quaternions = functional.normalize(torch.randn(len(points), 4, device=points.device), dim=1)
        return batch | {"points": points @ convert_quaternions_to_matrices(quaternions)}


@dataclass(frozen=True)
class RandomPcaAlignment:
    """Align each cloud to the principal axes of a randomly sheared version of it, with random signs.

    The shear and the signs make training cover every orientation that ambiguous axes can give at inference.
    """

    shear_std: float = 0.03

    def __call__(self, batch: PointBatch) -> PointBatch:
        points = batch["points"] - batch["points"].mean(1, keepdim=True)
        shear = self.shear_std * torch.randn(len(points), 3, 3, device=points.device)
        signs = sample_random_signs((len(points), 1, 2), points)
        signs = torch.cat([signs, signs.prod(2, keepdim=True)], 2)  # keeps the determinant at 1
        return batch | {"points": points @ (compute_principal_axes(points + points @ shear) * signs)}


@dataclass(frozen=True)
class RandomHeadingAlignment:
    """As `RandomPcaAlignment`, but only about the up axis."""

    shear_std: float = 0.05

    def __call__(self, batch: PointBatch) -> PointBatch:
        points = batch["points"] - batch["points"].mean(1, keepdim=True)
        shear = self.shear_std * torch.randn(len(points), 3, 3, device=points.device)
        signs = functional.pad(sample_random_signs((len(points), 1, 1), points).expand(-1, -1, 2), (0, 1), value=1.0)
        return batch | {"points": points @ (compute_heading_axes(points + points @ shear) * signs)}


def rotate_about_z(points: Tensor, angles: Tensor) -> Tensor:
    """Rotate (batch, points, 3) `points` about the z axis by (batch,) `angles`, in radians."""
    zeros = torch.zeros_like(angles)
    quaternions = torch.stack([(angles / 2).cos(), zeros, zeros, (angles / 2).sin()], 1)
    return points @ convert_quaternions_to_matrices(quaternions)


def convert_quaternions_to_matrices(quaternions: Tensor) -> Tensor:
    """Convert (n, 4) unit quaternions, real part first, to (n, 3, 3) matrices that right-multiply row vectors."""
    real, axis = quaternions[:, None, :1], quaternions[:, None, 1:].expand(-1, 3, -1)
    basis = torch.eye(3, device=quaternions.device).expand_as(axis)
    doubled_cross = 2 * torch.linalg.cross(axis, basis)
    return basis + real * doubled_cross + torch.linalg.cross(axis, doubled_cross)


def warp_images(batch: PointBatch, train_config: TrainConfig) -> PointBatch:
    """Apply a random affine warp to each image and its part labels.

    `batch` has `pictures` (batch, views, channels, size, size) and, optionally, `parts` (batch, views, size, size).
    """
    leading_shape, images = batch["pictures"].shape[:2], batch["pictures"].flatten(0, 1)
    grid = functional.affine_grid(
        _sample_affine_matrices(images, train_config), list(images.shape), align_corners=False
    )
    warped = {"pictures": functional.grid_sample(images, grid, align_corners=False)}
    if "parts" in batch:
        parts = batch["parts"].flatten(0, 1)[:, None].float()
        warped["parts"] = functional.grid_sample(parts, grid, mode="nearest", align_corners=False)[:, 0]
    return batch | {name: values.unflatten(0, leading_shape) for name, values in warped.items()}


def _sample_affine_matrices(images: Tensor, train_config: TrainConfig) -> Tensor:
    """Return (images, 2, 3) matrices. The cameras already cover the up axis, so only --rotate any rotates images."""
    count = len(images)
    angles = sample_uniform(0, 2 * math.pi if train_config.rotate == "any" else 0, (count,), images)
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(count, 2, 2)
    scales = sample_uniform(1 / train_config.stretch, train_config.stretch, (count, 2, 1), images)
    if train_config.mirror:
        scales[:, 0] *= sample_random_signs((count, 1), images)
    return torch.cat(
        [scales * rotations, sample_uniform(-train_config.shift, train_config.shift, (count, 2, 1), images)], 2
    )
