"""The interface of a teacher, and the teachers that are a frozen backbone alone."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from v2gcli.geometry.cameras import CAMERA_DISTANCE, compute_focal_length, get_camera_rotations
from v2gcli.models.teachers.backbone import Backbone, FeaturePyramidBackbone, downsample_images
from v2gcli.ops.backend import disable_autocast

TEACHER_EMBED_DIM = 512
POINT_EMBED_DIM = 48
DENSE_IMAGE_SIZE = 112  # larger images are downsampled to this size


@dataclass
class TeacherOutput:
    """A teacher's outputs. The field names are the array names of a `descriptors` artifact.

    Attributes:
        views: (batch, views, channels) view embeddings.
        shape: (batch, channels) global embeddings.
        logits: (batch, classes), if it classifies.
        points: (batch, points, channels) per-point embeddings, if it is dense.
    """

    views: Tensor
    shape: Tensor
    logits: Tensor | None = None
    points: Tensor | None = None


class Teacher(nn.Module):
    def extract_features(self, images: Tensor) -> TeacherOutput:
        """Embed (batch, views, channels, size, size) `images` in [0, 1]."""
        views = self.extract_view_features(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        return TeacherOutput(views, views.amax(1))

    def extract_view_features(self, images: Tensor) -> Tensor:
        """Map (images, channels, size, size) to (images, embedding channels)."""
        raise NotImplementedError


class FeatureExtractorTeacher(Teacher):
    """A frozen pretrained backbone (MV-V2GD, Table 3).

    A `FeaturePyramidBackbone` gives the average of its last convolution map (Sec. 3.2); a plain one, timm's own
    features.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def extract_view_features(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        return features[-1].mean((2, 3)) if isinstance(features, list) else features


class DenseFeatureExtractor(Teacher):
    """A frozen backbone whose feature maps are back-projected onto the visible points.

    A view's embedding is the mean of the last feature map; a point's is sampled from the two preceding maps.
    """

    projection: Tensor

    def __init__(self, backbone: FeaturePyramidBackbone, size: int) -> None:
        super().__init__()
        self.backbone, self.size = backbone, size
        # A random projection keeps distances, and unlike a fitted one, leaves each shape's rows independent of the set.
        self.register_buffer(
            "projection", torch.nn.init.orthogonal_(torch.empty(sum(backbone.stage_channels[-3:-1]), POINT_EMBED_DIM))
        )

    def extract_view_features(self, images: Tensor) -> Tensor:
        return self._extract_feature_maps(images)[-1].mean((2, 3))

    def extract_point_features(self, images: Tensor, points: Tensor, visible: Tensor) -> TeacherOutput:
        """As `extract_features`, with each point's mean feature over the views where it is visible, or zero.

        Args:
            points: (batch, points, 3).
            visible: (batch, views, points), for all cameras.
        """
        *_, fine, middle, top = self._extract_feature_maps(images.flatten(0, 1))
        views = top.mean((2, 3)).unflatten(0, images.shape[:2])
        with disable_autocast(points):
            maps = torch.cat([fine.float(), functional.interpolate(middle.float(), fine.shape[2:], mode="bilinear")], 1)
            maps = torch.einsum("pchw,cd->pdhw", maps, self.projection)
            image_coordinates = project_to_image_coordinates(points, images.shape[1]).flatten(0, 1)[:, None]
            sampled = functional.grid_sample(maps, image_coordinates, padding_mode="border", align_corners=False)
            view_weights = functional.normalize(visible.float(), p=1, dim=1)
            point_features = (sampled[:, :, 0].unflatten(0, images.shape[:2]) * view_weights[:, :, None]).sum(1).mT
        return TeacherOutput(views, views.amax(1), points=point_features)

    def _extract_feature_maps(self, images: Tensor) -> list[Tensor]:
        return self.backbone(downsample_images(images, self.size))


def project_to_image_coordinates(points: Tensor, num_views: int) -> Tensor:
    """(batch, points, 3) to (batch, views, points, 2): x to the right and y down, from -1 to 1 across an image."""
    x, y, z = (points[:, None] @ torch.from_numpy(get_camera_rotations(num_views)).to(points).mT).unbind(3)
    return torch.stack([x, -y], 3) * (compute_focal_length(2) / (CAMERA_DISTANCE - z))[..., None]
