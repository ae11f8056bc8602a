"""The targets of `pretrain --tasks teacher`: a frozen backbone's features of each cloud's density projections.

They are computed once, before scans are simulated, so the encoder learns to give a scan the features of the whole,
clean shape.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from v2gcli import progress
from v2gcli.geometry.frames import normalise_to_unit_sphere
from v2gcli.models.measurement_features import regularise_std
from v2gcli.models.network import TEACHER_COMPONENTS
from v2gcli.models.teachers.probe import POOLED_GRID_SIZE, ProbeFeatureExtractor
from v2gcli.models.torch_utils import use_seed
from v2gcli.rendering.density_projection import canonicalise_yaw, project_density
from v2gcli.store.arrays import RowReader
from v2gcli.training.runtime import Runtime
from v2gcli.training.sampling import prefetch_batches
from v2gcli.transforms.affine import RandomRotation, rotate_about_z, sample_random_signs, sample_uniform

# For each set of three projections: whether the heading is canonical, and `project_density`'s stretch.
POSES = ((False, 0.0), (False, 1.0), (True, 0.5))
_FIT_SAMPLE_COUNT = 4096
_MAX_SCALE, _WARP_AMPLITUDE = 1.2, 0.06
_WARP_PROBABILITY, _FREE_HEADING_PROBABILITY, _FREE_POSE_PROBABILITY = 0.15, 0.15, 0.05


def vary_shapes(points: Tensor) -> Tensor:
    """Scale, flip, warp and rotate (B, P, 3) `points` into new shapes of zero mean and unit radius."""
    batch_size = len(points)

    def sample_mask(probability: float) -> Tensor:
        return sample_uniform(0, 1, (batch_size, 1, 1), points) < probability

    points = _flip_horizontally(points) * _MAX_SCALE ** sample_uniform(-1, 1, (batch_size, 1, 3), points)
    extents = (2 * points.abs().amax(1, keepdim=True)).clamp(max=1)  # so that a thin shape stays thin
    amplitudes = sample_mask(_WARP_PROBABILITY) * _WARP_AMPLITUDE * extents * torch.randn_like(extents)
    points = points + amplitudes * (3 * points + sample_uniform(0, 2 * math.pi, (batch_size, 1, 3), points)).sin()
    quarter_turns = sample_uniform(0, 4, (batch_size, 1, 1), points)
    quarter_turns = torch.where(sample_mask(_FREE_HEADING_PROBABILITY), quarter_turns, quarter_turns.floor())
    points = rotate_about_z(points, quarter_turns.flatten() * math.pi / 2)
    points = torch.where(
        sample_mask(_FREE_POSE_PROBABILITY), RandomRotation("any")({"points": points})["points"], points
    )
    return normalise_to_unit_sphere(points)[0]


def _flip_horizontally(points: Tensor) -> Tensor:
    return points * functional.pad(sample_random_signs((len(points), 1, 2), points), (0, 1), value=1.0)


@torch.no_grad()
def compute_teacher_targets(
    extractor: ProbeFeatureExtractor, points: RowReader, runtime: Runtime
) -> tuple[np.ndarray, np.ndarray]:
    """Vary each stored cloud once, and compute the leading principal components of its features.

    Args:
        extractor: the frozen backbone.
        points: (N, P, 3) stored clouds. The first _FIT_SAMPLE_COUNT determine the components.
        runtime: where the backbone runs.

    Returns:
        The (N, P, 3) varied clouds, and their (N, TEACHER_COMPONENTS) float16 targets.
    """
    extractor.backbone.fuse_batch_norms()
    extractor.to(runtime.device).to(memory_format=torch.channels_last).eval()
    shape_count, batch_size = points.shape[0], 512 if runtime.device.type == "cuda" else 8
    clouds, targets = np.empty(points.shape, np.float32), np.empty((shape_count, TEACHER_COMPONENTS), np.float16)
    chunks = np.split(np.arange(shape_count), range(_FIT_SAMPLE_COUNT, shape_count, _FIT_SAMPLE_COUNT))
    projection = None
    with progress.open_progress_bar("Extracting teacher features", shape_count) as advance:
        for indices, stored in zip(chunks, prefetch_batches(points.__getitem__, chunks), strict=True):
            with use_seed(int(indices[0]), runtime.device):
                varied = vary_shapes(torch.from_numpy(stored).to(runtime.device))
                maps = torch.cat([_extract_features(extractor, batch, runtime) for batch in varied.split(batch_size)])
                projection = projection or _TargetProjection(maps)
            clouds[indices], targets[indices] = varied.cpu().numpy(), projection(maps).cpu().numpy()
            advance(len(indices))
    return clouds, targets


def _extract_features(extractor: ProbeFeatureExtractor, points: Tensor, runtime: Runtime) -> Tensor:
    """(B, P, 3) to (B, poses, 3, channels, GRID²)."""
    canonical, size = canonicalise_yaw(points), extractor.density_projection_size
    images = [project_density(canonical if is_canonical else points, stretch, size) for is_canonical, stretch in POSES]
    with runtime.autocast():
        return (
            extractor.extract_density_features(torch.cat(images, 1))
            .float()
            .view(len(points), len(POSES), 3, -1, POOLED_GRID_SIZE**2)
        )


class _TargetProjection:
    """Principal components, each divided by the root of its standard deviation, so that the leading ones count most."""

    def __init__(self, maps: Tensor) -> None:
        self._mean = maps.mean(0)
        std = (maps - self._mean).square().mean((0, 2, 4), keepdim=True).sqrt()[0]
        self._std = regularise_std(std)
        vectors = self._normalise_maps(maps)
        self._offset = vectors.mean(0)
        vectors = vectors - self._offset
        _, singular_values, axes = torch.svd_lowrank(vectors, min(TEACHER_COMPONENTS, *vectors.shape), niter=2)
        basis = axes / singular_values.clamp(min=1e-3 * singular_values[0] + 1e-12).sqrt()
        basis = functional.pad(basis, (0, TEACHER_COMPONENTS - basis.shape[1]))
        self._basis = basis / (vectors @ basis).std().clamp(min=1e-6)

    def __call__(self, maps: Tensor) -> Tensor:
        return (self._normalise_maps(maps) - self._offset) @ self._basis

    def _normalise_maps(self, maps: Tensor) -> Tensor:
        """Standardise each channel, and give each pose unit length."""
        return functional.normalize(((maps - self._mean) / self._std).flatten(2), dim=2).flatten(1)
