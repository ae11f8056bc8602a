"""Scan simulation and subsampling. No tensor's shape depends on its values, so nothing synchronises with the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from v2gcli.geometry.frames import normalise_to_unit_sphere
from v2gcli.ops.neighbours import find_nearest_neighbours, gather_points
from v2gcli.structures.batch import POINT_AXES, PointBatch
from v2gcli.transforms.affine import convert_quaternions_to_matrices, sample_uniform

_MIN_SUBSAMPLED_POINTS = 256


@dataclass(frozen=True)
class RandomSubsample:
    """Keep a random `fraction` of the points, and at least _MIN_SUBSAMPLED_POINTS, at equal indices in every cloud."""

    fraction: float

    def __call__(self, batch: PointBatch) -> PointBatch:
        total = batch["points"].shape[1]
        count = max(round(total * self.fraction), _MIN_SUBSAMPLED_POINTS)
        if count >= total:
            return batch
        indices = torch.rand(total, device=batch["points"].device).argsort()[:count]
        axes = {name: axis for name, axis in POINT_AXES.items() if name in batch}
        return batch | {name: batch[name].index_select(axis, indices) for name, axis in axes.items()}


_MAX_JITTER_STD, _MAX_TILT_RADIANS = 0.04, math.radians(28)
_MAX_OUTLIER_FRACTION, _OUTLIER_STD = 0.01, 0.1
_DROPOUT_KEEP_RANGE = (0.15, 0.6)
_ELEVATION_RANGE = (math.radians(-5), math.radians(65))
_CURVATURE_RANGE = (8.0, 24.0)
_RAY_JITTER_STD, _RESAMPLING_NEIGHBOUR_COUNT, _MASKED_POINT_OFFSET = 0.06, 8, 100.0


@dataclass(frozen=True)
class ScanSimulation:
    """Apply each corruption to an independent random subset of the batch: `strength` times its CORRUPTION_FRACTIONS."""

    strength: float

    def __call__(self, batch: PointBatch) -> PointBatch:
        for corruption, fraction in CORRUPTION_FRACTIONS.items():
            count = math.ceil(self.strength * fraction * len(batch["points"]) - 0.25)
            batch = corrupt_random_samples(batch, corruption, count)
        return batch


def corrupt_random_samples(batch: PointBatch, corruption: Callable[[PointBatch], PointBatch], count: int) -> PointBatch:
    """Apply `corruption` to `count` random samples, and normalise them again as `predict` would."""
    if not count:
        return batch
    indices = torch.rand(len(batch["points"]), device=batch["points"].device).argsort()[:count]
    corrupted = corruption({name: batch[name][indices] for name in ("radii", *POINT_AXES) if name in batch})
    points, radii = normalise_to_unit_sphere(corrupted["points"])
    corrupted |= {"points": points, "radii": corrupted["radii"] * radii}
    return batch | {name: batch[name].index_copy(0, indices, values) for name, values in corrupted.items()}


def apply_occlusion(batch: PointBatch) -> PointBatch:
    """Keep the points that are visible from a random camera above the horizon, and resample the others.

    Paraboloids descend onto the cloud along the line of sight, and the first points that they touch are visible. With
    the square root of the depth as the third coordinate, this is a nearest-neighbour search.
    """
    points = batch["points"]
    batch_size = len(points)
    view_rotations = _build_horizontal_axis_rotations(
        sample_uniform(0, 2 * math.pi, (batch_size,), points),
        math.pi / 2 - sample_uniform(*_ELEVATION_RANGE, (batch_size,), points),
    )
    image_coordinates, height = (points @ view_rotations.mT).split([2, 1], 2)
    depth = (height.amax(1, keepdim=True) - height) / sample_uniform(*_CURVATURE_RANGE, (batch_size, 1, 1), points)
    queries = functional.pad(image_coordinates + _RAY_JITTER_STD * torch.randn_like(image_coordinates), (0, 1))
    visible_indices = find_nearest_neighbours(queries, torch.cat([image_coordinates, depth.sqrt()], 2), 2).flatten(1)
    return _resample_dropped_points(
        batch, torch.zeros_like(points[..., 0], dtype=torch.bool).scatter_(1, visible_indices, True)
    )


def apply_point_dropout(batch: PointBatch) -> PointBatch:
    points = batch["points"]
    return _resample_dropped_points(
        batch,
        sample_uniform(0, 1, points.shape[:2], points) < sample_uniform(*_DROPOUT_KEEP_RANGE, (len(points), 1), points),
    )


def add_jitter(batch: PointBatch) -> PointBatch:
    points = batch["points"]
    return batch | {
        "points": points + torch.randn_like(points) * sample_uniform(0, _MAX_JITTER_STD, (len(points), 1, 1), points)
    }


def add_outliers(batch: PointBatch) -> PointBatch:
    """Displace up to _MAX_OUTLIER_FRACTION of the points, by too little for outlier removal to detect them."""
    points = batch["points"]
    outlier_mask = sample_uniform(0, 1, (*points.shape[:2], 1), points) < sample_uniform(
        0, _MAX_OUTLIER_FRACTION, (len(points), 1, 1), points
    )
    return batch | {"points": points + outlier_mask * _OUTLIER_STD * torch.randn_like(points)}


def apply_random_tilt(batch: PointBatch) -> PointBatch:
    points = batch["points"]
    rotations = _build_horizontal_axis_rotations(
        sample_uniform(0, 2 * math.pi, (len(points),), points),
        sample_uniform(0, _MAX_TILT_RADIANS, (len(points),), points),
    )
    return batch | {"points": points @ rotations}


CORRUPTION_FRACTIONS = {
    apply_occlusion: 0.18,
    apply_point_dropout: 0.06,
    add_jitter: 0.18,
    add_outliers: 0.03,
    apply_random_tilt: 0.25,
}


def _build_horizontal_axis_rotations(headings: Tensor, angles: Tensor) -> Tensor:
    """Return (n, 3, 3) rotations by `angles` about the horizontal axes at `headings`, both (n,) in radians."""
    axes = torch.stack([headings.cos(), headings.sin(), torch.zeros_like(headings)], 1)
    half_angles = angles[:, None] / 2
    return convert_quaternions_to_matrices(torch.cat([half_angles.cos(), half_angles.sin() * axes], 1))


def _resample_dropped_points(batch: PointBatch, keep_mask: Tensor) -> PointBatch:
    """Replace the points outside the (batch, points) `keep_mask` by interpolating between neighbouring kept points."""
    points = batch["points"]
    point_indices, keep_counts = (
        torch.arange(points.shape[1], device=points.device),
        keep_mask.sum(1, keepdim=True).clamp(min=1),
    )
    source_indices = (
        (torch.rand_like(points[..., 0]) - keep_mask.float()).argsort(1).gather(1, point_indices % keep_counts)
    )
    source_points = gather_points(points, source_indices)
    neighbours = find_nearest_neighbours(
        source_points, points + _MASKED_POINT_OFFSET * ~keep_mask[..., None], _RESAMPLING_NEIGHBOUR_COUNT
    )
    ranks = (
        sample_uniform(0, 1, (*keep_mask.shape, 2), points)
        * keep_counts.clamp(max=_RESAMPLING_NEIGHBOUR_COUNT)[..., None]
    ).long()
    offsets = gather_points(points, neighbours.gather(2, ranks)) - source_points[:, :, None]
    weights = sample_uniform(0, 0.5, (*keep_mask.shape, 2, 1), points) * (point_indices >= keep_counts)[..., None, None]
    gathered = {
        name: _gather_along_point_axis(batch[name], source_indices, axis)
        for name, axis in POINT_AXES.items()
        if name in batch
    }
    return batch | gathered | {"points": source_points + (weights * offsets).sum(2)}


def _gather_along_point_axis(values: Tensor, source_indices: Tensor, axis: int) -> Tensor:
    shape = [len(source_indices), *[1] * (values.dim() - 1)]
    shape[axis] = source_indices.shape[1]
    return values.gather(axis, source_indices.view(shape).expand_as(values))
