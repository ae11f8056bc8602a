"""The probe teacher: a kernel ridge classifier on a frozen backbone's middle and top features.

The middle feature map keeps the spatial layout that the pooled top features lose. The backbone embeds density
projections of the points as well as the rendered views.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from v2gcli.models.teachers.backbone import FeaturePyramidBackbone, downsample_images
from v2gcli.models.teachers.base import TEACHER_EMBED_DIM, TeacherOutput
from v2gcli.ops.backend import disable_autocast
from v2gcli.rendering import density_projection
from v2gcli.store.model_config import ProbeDimensions

POOLED_GRID_SIZE = 3  # the middle map is average-pooled to this size
# Fractions of the global vector's squared norm: the middle maps, the top features, and the middle maps' view maximum.
_FEATURE_GROUP_WEIGHTS = (0.5, 0.2, 0.3)
_DENSITY_PROJECTION_WEIGHT = 0.65  # the view features divide the remainder as above


class ProbeFeatureExtractor(nn.Module):
    """Maps (batch, cameras, channels, size, size) in [0, 1] to float16 (batch, views, feature_dim).

    Only every `view_step`-th camera is used, and its image is downsampled to `size`.
    """

    def __init__(self, backbone: str, size: int, view_step: int, weights: Path | None) -> None:
        super().__init__()
        self.backbone, self.size, self.view_step = FeaturePyramidBackbone(backbone, size, weights), size, view_step
        self.middle_channels, self.top_channels = self.backbone.stage_channels[-2:]
        self.feature_dim = POOLED_GRID_SIZE**2 * self.middle_channels + self.top_channels
        self.density_projection_size = size if self.backbone.has_fixed_size else density_projection.PROJECTION_SIZE

    def forward(self, images: Tensor) -> Tensor:
        selected_views = images[:, :: self.view_step]
        *_, middle, top = self.backbone(downsample_images(selected_views.flatten(0, 1), self.size))
        return (
            torch.cat([_pool_to_grid(middle), top.float().mean((2, 3))], 1)
            .half()
            .unflatten(0, selected_views.shape[:2])
        )

    def render_density_projections(self, points: Tensor, frame: str) -> Tensor:
        """Project (batch, points, 3) `points` at the backbone's input size. `frame` is that of the views."""
        with disable_autocast(points):
            return density_projection.render_density_projections(points, self.density_projection_size, frame)

    def extract_density_features(self, images: Tensor) -> Tensor:
        """Map density projections to float16 (batch, projections, POOLED_GRID_SIZE² * middle_channels)."""
        return (
            _pool_to_grid(self.backbone.extract_penultimate_stage(images.flatten(0, 1)))
            .half()
            .unflatten(0, images.shape[:2])
        )


def _pool_to_grid(feature_maps: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(feature_maps.float(), POOLED_GRID_SIZE).flatten(1)


class PcaProjection(nn.Module):
    """Projects onto principal components, in order of decreasing variance."""

    centre: Tensor
    basis: Tensor

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("basis", torch.zeros(in_features, TEACHER_EMBED_DIM))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre) @ self.basis


class KernelRidgeHead(nn.Module):
    """Maps backbone features to embeddings and calibrated logits. training/probe.py fits it.

    The buffer names are state_dict keys: `spread` is a standard deviation, and `xray_*` is for density projections.
    """

    centre: Tensor
    spread: Tensor
    maximum_centre: Tensor
    xray_centre: Tensor
    xray_spread: Tensor
    landmarks: Tensor
    coefficients: Tensor

    def __init__(self, probe: ProbeDimensions, num_classes: int) -> None:
        super().__init__()
        middle_dim = POOLED_GRID_SIZE**2 * probe.middle_width
        feature_dim = middle_dim + probe.top_width
        self.group_channels = [middle_dim, probe.top_width]
        self.register_buffer("centre", torch.zeros(probe.views, feature_dim))
        self.register_buffer("spread", torch.ones(probe.views, feature_dim))
        self.register_buffer("maximum_centre", torch.zeros(middle_dim))
        if probe.xrays:
            self.register_buffer("xray_centre", torch.zeros(probe.xrays, middle_dim))
            self.register_buffer("xray_spread", torch.ones(probe.xrays, middle_dim))
        self.view_projection = PcaProjection(feature_dim)
        self.shape_projection = PcaProjection(probe.views * feature_dim + (1 + probe.xrays) * middle_dim)
        self.register_buffer("landmarks", torch.zeros(probe.landmarks, TEACHER_EMBED_DIM))
        self.register_buffer("coefficients", torch.zeros(probe.landmarks, num_classes))

    def standardise_features(self, features: Tensor) -> list[Tensor]:
        """Return the standardised middle and top features, each (batch, views, channels)."""
        return list(((features.float() - self.centre) / self.spread).split(self.group_channels, 2))

    def compute_view_vectors(self, features: Tensor) -> Tensor:
        return _concatenate_normalised_groups(
            self.standardise_features(features), (1 - _FEATURE_GROUP_WEIGHTS[1], _FEATURE_GROUP_WEIGHTS[1])
        )

    def compute_global_vectors(self, features: Tensor, density_features: Tensor | None = None) -> Tensor:
        """Return (batch, channels) unit vectors: the weighted concatenation of all feature groups."""
        middle, top = self.standardise_features(features)
        groups = [middle.flatten(1), top.flatten(1), middle.amax(1) - self.maximum_centre]
        if density_features is None:
            return _concatenate_normalised_groups(groups, _FEATURE_GROUP_WEIGHTS)
        pose_count = density_projection.PROJECTION_POSE_COUNT
        groups += ((density_features.float() - self.xray_centre) / self.xray_spread).flatten(1).chunk(pose_count, 1)
        weights = [weight * (1 - _DENSITY_PROJECTION_WEIGHT) for weight in _FEATURE_GROUP_WEIGHTS]
        return _concatenate_normalised_groups(groups, weights + [_DENSITY_PROJECTION_WEIGHT / pose_count] * pose_count)

    def forward(self, features: Tensor, density_features: Tensor | None = None) -> TeacherOutput:
        with disable_autocast(features):
            global_embedding = self.shape_projection(self.compute_global_vectors(features, density_features))
            view_embeddings = self.view_projection(self.compute_view_vectors(features))
            return TeacherOutput(
                view_embeddings,
                global_embedding,
                compute_gaussian_kernel(global_embedding, self.landmarks) @ self.coefficients,
            )


def compute_gaussian_kernel(embeddings: Tensor, landmarks: Tensor) -> Tensor:
    """Return the (embeddings, landmarks) matrix exp(cosine - 1), a Gaussian kernel on unit vectors."""
    return (embeddings @ landmarks.T - 1).exp()


def _concatenate_normalised_groups(groups: list[Tensor], group_weights: Sequence[float]) -> Tensor:
    return torch.cat(
        [
            weight**0.5 * functional.normalize(group, dim=-1)
            for group, weight in zip(groups, group_weights, strict=True)
        ],
        -1,
    )


class KernelRidgeProbe(nn.Module):
    """The feature extractor and the head. Unlike a `Teacher`, it needs a shape's points as well as its images."""

    def __init__(
        self, backbone: str, probe: ProbeDimensions, num_classes: int, frame: str, weights: Path | None
    ) -> None:
        super().__init__()
        self._density_projection_frame = frame if probe.xrays else None
        self.features = ProbeFeatureExtractor(backbone, probe.size, probe.view_step, weights)
        self.head = KernelRidgeHead(probe, num_classes)

    def extract_backbone_features(self, images: Tensor, points: Tensor) -> list[Tensor]:
        """Return the head's inputs for (batch, cameras, channels, size, size) `images` and (batch, points, 3)."""
        if self._density_projection_frame is None:
            return [self.features(images)]
        return [
            self.features(images),
            self.features.extract_density_features(
                self.features.render_density_projections(points, self._density_projection_frame)
            ),
        ]
