"""The fine-tuned teachers of MV-V2GD: multi-view classifier (Fig. 3), U-Net (Fig. 4) and auto-encoder (Fig. 5)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from v2gcli.models.network import build_dense_layer
from v2gcli.models.teachers.backbone import Backbone, FeaturePyramidBackbone
from v2gcli.models.teachers.base import TEACHER_EMBED_DIM, Teacher, TeacherOutput
from v2gcli.ops.backend import disable_autocast


class LinearProbe(nn.Linear):
    """Maps the (batch, views, channels) embeddings of all cameras to (batch, classes), with weights per camera."""

    def __init__(self, num_views: int, num_classes: int) -> None:
        super().__init__(num_views * TEACHER_EMBED_DIM, num_classes)

    def forward(self, teacher_embeddings: Tensor) -> Tensor:
        with disable_autocast(teacher_embeddings):
            return super().forward(teacher_embeddings.flatten(1).float())


class MultiViewClassifier(Teacher):
    """The `classify` layer is shared by global and view embeddings. `linear_probe` replaces it for global logits."""

    def __init__(self, backbone: Backbone, num_classes: int, linear_probe: LinearProbe | None = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.view_layer = build_dense_layer(backbone.embed_dim, TEACHER_EMBED_DIM)
        self.shape_layer = build_dense_layer(TEACHER_EMBED_DIM, TEACHER_EMBED_DIM)
        self.classify = nn.Linear(TEACHER_EMBED_DIM, num_classes)
        self.readout = linear_probe

    def extract_view_features(self, images: Tensor) -> Tensor:
        return self.view_layer(self.backbone(images))

    def extract_features(self, images: Tensor) -> TeacherOutput:
        pooled = super().extract_features(images)
        global_embedding = self.shape_layer(pooled.shape)
        logits = self.classify(global_embedding) if self.readout is None else self.readout(pooled.views)
        return TeacherOutput(pooled.views, global_embedding, logits)


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Sequential:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _resize_feature_maps(feature_maps: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(feature_maps, like.shape[-2:], mode="bilinear")


class SpatialGate(nn.Module):
    """x (1 + gate), with a gate for each pixel, made from its channels' mean and maximum."""

    def __init__(self, kernel_size: int) -> None:
        super().__init__()
        self.gate = nn.Conv2d(2, 1, kernel_size, padding=kernel_size // 2)

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps * (1 + self.gate(torch.stack([feature_maps.mean(1), feature_maps.amax(1)], 1)).sigmoid())


class ChannelGate(nn.Module):
    """x (1 + gate), with a gate for each channel, made from its pixels' mean and maximum."""

    def __init__(self, num_channels: int) -> None:
        super().__init__()
        hidden = max(num_channels // 8, 4)
        self.gate = nn.Sequential(nn.Linear(num_channels, hidden), nn.ReLU(), nn.Linear(hidden, num_channels))

    def forward(self, feature_maps: Tensor) -> Tensor:
        gate = self.gate(feature_maps.mean((2, 3))) + self.gate(feature_maps.amax((2, 3)))
        return feature_maps * (1 + gate.sigmoid()[..., None, None])


class AttentionEncoder(nn.Module):
    """A backbone with a gate after each stage, and the last stage projected to TEACHER_EMBED_DIM channels."""

    def __init__(self, backbone: FeaturePyramidBackbone) -> None:
        super().__init__()
        self.backbone = backbone
        *finer, last = backbone.stage_channels
        spatial = [SpatialGate(7), SpatialGate(5)][: max(len(finer) - 1, 0)]
        self.gates = nn.ModuleList([*spatial, *map(ChannelGate, backbone.stage_channels[len(spatial) :])])
        for layer, gate in zip(backbone.stage_output_layers, self.gates, strict=True):
            if layer is not None:  # the gate goes inside the backbone, so that the next stage reads the gated map
                layer.register_forward_hook(lambda _layer, _inputs, maps, gate=gate: gate(maps))
        self.widen = nn.Identity() if last == TEACHER_EMBED_DIM else _build_conv_block(last, TEACHER_EMBED_DIM, 1)
        self.stage_channels = [*finer, TEACHER_EMBED_DIM]

    def forward(self, images: Tensor) -> list[Tensor]:
        stages = zip(self.backbone(images), self.backbone.stage_output_layers, self.gates, strict=True)
        *finer, last = (gate(maps) if layer is None else maps for maps, layer, gate in stages)
        return [*finer, self.widen(last)]


class SingleViewTeacher(Teacher):
    """A view's embedding is the spatial mean of the last stage."""

    def __init__(self, backbone: FeaturePyramidBackbone) -> None:
        super().__init__()
        self.encoder = AttentionEncoder(backbone)

    def extract_view_features(self, images: Tensor) -> Tensor:
        return self.encoder(images)[-1].mean((2, 3))


class AutoEncoder(SingleViewTeacher):
    """Reconstructs an image from its embedding alone."""

    def __init__(self, backbone: FeaturePyramidBackbone, channels: int, size: int) -> None:
        super().__init__(backbone)
        channel_counts, initial_size = (128, 64, 32, 16, 16), -(-size // 16)
        layers = [
            nn.Linear(TEACHER_EMBED_DIM, channel_counts[0] * initial_size**2),
            nn.Unflatten(1, (channel_counts[0], initial_size, initial_size)),
        ]
        for inputs, outputs in pairwise(channel_counts):
            layers += [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]
        self.decoder = nn.Sequential(
            *layers, nn.ReLU(inplace=True), nn.Conv2d(channel_counts[-1], channels, 3, padding=1)
        )

    def forward(self, images: Tensor) -> Tensor:
        return _resize_feature_maps(self.decoder(self.extract_view_features(images)), images)


class UNet(SingleViewTeacher):
    """Labels each pixel as background (0) or a part (its index + 1)."""

    def __init__(self, backbone: FeaturePyramidBackbone, num_classes: int, num_parts: int) -> None:
        super().__init__(backbone)
        *skips, top_channels = self.encoder.stage_channels
        self.category = nn.Embedding(num_classes, 64)
        outputs = [max(32, min(skip, 256)) for skip in reversed(skips)]
        self.bottleneck = _build_conv_block(top_channels + 64, 2 * outputs[0], 1)
        inputs = [2 * outputs[0], *outputs[:-1]]
        self.decoder = nn.ModuleList(
            _build_conv_block(in_channels + skip, output)
            for in_channels, skip, output in zip(inputs, reversed(skips), outputs, strict=True)
        )
        self.label = nn.Conv2d(outputs[-1], num_parts + 1, 1)

    def forward(self, images: Tensor, categories: Tensor) -> Tensor:
        """Map (images, channels, size, size) and (images,) to logits (images, parts + 1, size, size)."""
        *skips, maps = self.encoder(images)
        category = self.category(categories)[..., None, None].expand(-1, -1, *maps.shape[-2:])
        maps = self.bottleneck(torch.cat([maps, category.to(maps.dtype)], 1))
        for layer, skip in zip(self.decoder, reversed(skips), strict=True):
            maps = layer(torch.cat([_resize_feature_maps(maps, skip), skip], 1))
        return _resize_feature_maps(self.label(maps), images)
