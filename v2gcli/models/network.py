"""A student network: an encoder and a task's head. Each head maps the encoding and the batch to the task's output.

The attribute names of these modules are the keys of the stored weights.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from v2gcli.config.registry import STUDENTS
from v2gcli.errors import InputError
from v2gcli.geometry.frames import (
    AXIS_FLIP_ROTATIONS,
    HEADING_FLIP_ROTATIONS,
    compute_heading_axes,
    compute_principal_axes,
)
from v2gcli.geometry.measurements import SIZE, get_batch_measurements, stack_measurements
from v2gcli.models.measurement_features import SizeFeatures, ThermometerEncoding, build_optional_inputs
from v2gcli.models.prediction import ClassifierOutput, average_over_poses
from v2gcli.models.students.encoder import Encoder, Encoding
from v2gcli.models.students.foldingnet import FoldingDecoder
from v2gcli.models.students.registry import build_encoder
from v2gcli.models.torch_utils import load_weights, use_seed
from v2gcli.ops.backend import disable_autocast
from v2gcli.store.model_config import WEIGHTS_FILE, StudentModelConfig

INSTANCE_EMBED_DIM = 8
TEACHER_COMPONENTS = 384


def build_dense_layer(in_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_features, out_features, bias=False), nn.BatchNorm1d(out_features), nn.ReLU())


class ClassificationHead(nn.Module):
    """Computes (batch, classes) logits from the global embedding and, optionally, the shapes' measurements.

    Args:
        size: the size features of a model that always uses them.
        input_ranges: as in `StudentModelConfig`.
    """

    def __init__(
        self,
        encoder: Encoder,
        num_classes: int,
        size: SizeFeatures | None = None,
        input_ranges: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        super().__init__()
        self.size, self.optional_inputs = size, build_optional_inputs(input_ranges or {}, encoder.global_embed_dim)
        encodings = [module for module in self.modules() if isinstance(module, ThermometerEncoding)]
        in_features = encoder.global_embed_dim + sum(encoding.out_channels for encoding in encodings)
        self.layers = nn.Sequential(build_dense_layer(in_features, 512), nn.Dropout(0.3), nn.Linear(512, num_classes))

    @property
    def output_layer(self) -> nn.Linear:
        return cast(nn.Linear, self.layers[2])

    @property
    def hidden_linear(self) -> nn.Linear:
        return cast(nn.Linear, self.layers.get_submodule("0.0"))

    @property
    def hidden_norm(self) -> nn.BatchNorm1d:
        return cast(nn.BatchNorm1d, self.layers.get_submodule("0.1"))

    def join_inputs(self, global_embedding: Tensor, points: Tensor, measurements: Tensor) -> Tensor:
        """Return the (batch, channels) inputs of the hidden layer."""
        features = [] if self.size is None else [self.size(points, measurements)]
        features += [module(global_embedding, points, measurements) for module in self.optional_inputs.values()]
        return torch.cat([global_embedding, *features], 1)

    def compute_hidden_features(self, encoding: Encoding, points: Tensor, measurements: Tensor) -> Tensor:
        return self.layers[1](self.layers[0](self.join_inputs(encoding.global_embedding, points, measurements)))

    def forward(self, encoding: Encoding, batch: Mapping[str, Tensor]) -> Tensor:
        points = batch["points"]
        measurements = get_batch_measurements(batch) if "radii" in batch else _make_missing_measurements(points)
        return self.output_layer(self.compute_hidden_features(encoding, points, measurements))


def _make_missing_measurements(points: Tensor) -> Tensor:
    return stack_measurements(torch.full_like(points[:, 0, 0], torch.nan))


def _build_classification_head(encoder: Encoder, model_config: StudentModelConfig) -> ClassificationHead:
    always_uses_size = model_config.keep_size and SIZE not in model_config.input_ranges
    size = SizeFeatures(model_config.extents) if always_uses_size else None
    return ClassificationHead(encoder, len(model_config.classes), size, model_config.input_ranges)


class PartSegmentationHead(nn.Module):
    """Computes (batch, points, parts) logits, conditioned on the batch's one-hot `labels` (zero if unlabelled)."""

    def __init__(self, encoder: Encoder, num_classes: int, num_parts: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.decoder = encoder.build_point_decoder(num_classes)
        self.label = nn.Linear(self.decoder.out_channels, num_parts)

    def forward(self, encoding: Encoding, batch: Mapping[str, Tensor]) -> Tensor:
        category = batch["labels"][:, None] == torch.arange(self.num_classes, device=batch["labels"].device)
        return self.label(self.decoder(encoding, category.float()))


class FoldingHead(nn.Module):
    """Reconstructs (batch, grid points, 3) from the global embedding's first `code_width` channels; 0 for all."""

    def __init__(self, encoder: Encoder, code_width: int = 0) -> None:
        super().__init__()
        self.code_width = min(code_width or encoder.global_embed_dim, encoder.global_embed_dim)
        self.decoder = FoldingDecoder(self.code_width)

    def forward(self, encoding: Encoding, batch: Mapping[str, Tensor]) -> Tensor:
        return self.decoder(encoding.global_embedding[:, : self.code_width])


class TeacherHead(nn.Module):
    """Regresses the teacher's features, (batch, TEACHER_COMPONENTS), from the global embedding."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            build_dense_layer(encoder.global_embed_dim, 1024), nn.Linear(1024, TEACHER_COMPONENTS)
        )

    def forward(self, encoding: Encoding, batch: Mapping[str, Tensor]) -> Tensor:
        return self.layers(encoding.global_embedding)


class PretextHeads(nn.Module):
    """Computes the output of each pretraining task, by task name.

    They are `type` (batch, points, types) and `instance` (batch, points, INSTANCE_EMBED_DIM), which share one point
    decoder; `recon` (batch, grid points, 3); `class` (batch, classes); and `teacher` (batch, TEACHER_COMPONENTS).
    """

    def __init__(self, encoder: Encoder, model_config: StudentModelConfig) -> None:
        super().__init__()
        point_channels = {"type": len(model_config.parts), "instance": INSTANCE_EMBED_DIM}
        self.decoder = encoder.build_pretext_decoder() if point_channels.keys() & model_config.pretext else None
        self.by_point, self.by_shape = nn.ModuleDict(), nn.ModuleDict()
        for task in model_config.pretext:
            if task in point_channels and self.decoder is not None:
                self.by_point[f"{task}_head"] = nn.Linear(self.decoder.out_channels, point_channels[task])
            elif task == "teacher":
                self.by_shape["teacher_head"] = TeacherHead(encoder)
            elif task == "recon":
                self.by_shape["recon_head"] = FoldingHead(encoder, model_config.code_width)
            else:
                self.by_shape[f"{task}_head"] = ClassificationHead(encoder, len(model_config.classes))

    def forward(self, encoding: Encoding, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = {name: head(encoding, batch) for name, head in self.by_shape.items()}
        if self.decoder is not None:
            features = self.decoder(encoding)
            outputs |= {name: head(features) for name, head in self.by_point.items()}
        return {name.removesuffix("_head"): output for name, output in outputs.items()}


# By `StudentModelConfig.task`.
HEAD_BUILDERS: dict[str, Callable[[Encoder, StudentModelConfig], nn.Module]] = {
    "cls": _build_classification_head,
    "partseg": lambda encoder, config: PartSegmentationHead(encoder, len(config.classes), len(config.parts)),
    "recon": lambda encoder, config: FoldingHead(encoder),
    "pretrain": PretextHeads,
}


class PointNetwork(nn.Module):
    """An encoder and a head.

    `points` are (batch, points, 3) in the canonical frame, and `measurements` are as `stack_measurements` returns them.

    Args:
        uses_pca_alignment: rotate each cloud to its principal axes, and average over the axes' four sign choices.
        aligns_heading: likewise, but only about the up axis, which leaves two choices.
    """

    axis_flip_rotations: Tensor
    heading_flip_rotations: Tensor

    def __init__(
        self, encoder: Encoder, head: nn.Module, uses_pca_alignment: bool = False, aligns_heading: bool = False
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.uses_pca_alignment, self.aligns_heading = uses_pca_alignment, aligns_heading
        self.register_buffer("heading_flip_rotations", torch.tensor(HEADING_FLIP_ROTATIONS), persistent=False)
        self.register_buffer("axis_flip_rotations", torch.tensor(AXIS_FLIP_ROTATIONS), persistent=False)

    def forward(self, batch: Mapping[str, Tensor]) -> tuple[Any, Encoding]:
        """Return the head's output and the encoding, for a batch's `points` and optional `visible` masks."""
        encoding = self.encoder(batch["points"], batch.get("visible"))
        return self.head(encoding, batch), encoding

    @property
    def class_head(self) -> ClassificationHead:
        return next(module for module in self.head.modules() if isinstance(module, ClassificationHead))

    def classify_points(self, points: Tensor, measurements: Tensor) -> ClassifierOutput:
        """Run the classification head, which a model pretrained on classes also has. The outputs are float32."""
        if not (self.uses_pca_alignment or self.aligns_heading):
            return self.classify_encoding(self.encoder(points), points, measurements)
        with disable_autocast(points):
            aligned = points @ (compute_principal_axes if self.uses_pca_alignment else compute_heading_axes)(points)
        flips = self.axis_flip_rotations if self.uses_pca_alignment else self.heading_flip_rotations
        return average_over_poses(self._classify_poses(aligned, measurements, flips), len(flips))

    def classify_rotated_points(self, points: Tensor, measurements: Tensor, rotations: Tensor) -> ClassifierOutput:
        """Classify each cloud times each of (poses, 3, 3) `rotations`. The outputs have batch x poses rows."""
        if not self.aligns_heading:
            return self._classify_poses(points, measurements, rotations)
        with disable_autocast(points):
            rotated = (points[:, None] @ rotations).flatten(0, 1)
        return self.classify_points(rotated, measurements.repeat_interleave(len(rotations), 0))

    def _classify_poses(self, points: Tensor, measurements: Tensor, rotations: Tensor) -> ClassifierOutput:
        repeated = (
            values[:, None].expand(-1, len(rotations), *values.shape[1:]).flatten(0, 1)
            for values in (points, measurements)
        )
        return self.classify_encoding(self.encoder.encode_rotated_points(points, rotations), *repeated)

    def embed_points(self, points: Tensor) -> Tensor:
        """Return the (batch, global_embed_dim) float32 embeddings."""
        if self.uses_pca_alignment or self.aligns_heading:
            return self.classify_points(points, _make_missing_measurements(points)).embeddings
        return self.encoder(points).global_embedding.float()

    def classify_encoding(self, encoding: Encoding, points: Tensor, measurements: Tensor) -> ClassifierOutput:
        """Run the classification head on an `encoding` of `points`, whose extents are among the size features."""
        head = self.class_head
        hidden = head.compute_hidden_features(encoding, points, measurements)
        return ClassifierOutput(head.output_layer(hidden).float(), encoding.global_embedding.float(), hidden.float())


class NumpyClassifierAdapter:
    """Adapts a `PointNetwork` to the `Classifier` protocol, which takes and returns NumPy arrays."""

    def __init__(self, module: PointNetwork) -> None:
        self.module = module

    def classify_points(self, points: np.ndarray, measurements: np.ndarray) -> ClassifierOutput:
        return self._call_with_tensors(self.module.classify_points, points, measurements)

    def classify_rotated_points(
        self, points: np.ndarray, measurements: np.ndarray, rotations: np.ndarray
    ) -> ClassifierOutput:
        return self._call_with_tensors(self.module.classify_rotated_points, points, measurements, rotations)

    @torch.no_grad()
    def _call_with_tensors(self, method: Callable[..., ClassifierOutput], *arrays: np.ndarray) -> ClassifierOutput:
        output = method(*(torch.from_numpy(values).to(self.module.axis_flip_rotations.device) for values in arrays))
        return ClassifierOutput(*(values.cpu().numpy() for values in output))


def build_network(model_config: StudentModelConfig, seed: int) -> PointNetwork:
    """Build the network that `model_config` specifies, with weights initialised from `seed`."""
    with use_seed(seed):
        encoder = build_encoder(model_config.student, model_config.arguments, segmentation=model_config.segmentation)
        return PointNetwork(
            encoder,
            HEAD_BUILDERS[model_config.task](encoder, model_config),
            model_config.any_pose,
            model_config.aligns_heading,
        )


def load_network(directory: Path, trusted_student: str | None) -> tuple[StudentModelConfig, PointNetwork]:
    """Load the model in `directory`, in evaluation mode.

    Args:
        trusted_student: the `package.module:Class` that the user named. No other custom encoder is imported.
    """
    model_config = StudentModelConfig.read(directory)
    if model_config.student not in STUDENTS and model_config.student != trusted_student:
        raise InputError(
            f"{directory} uses the encoder {model_config.student}, and loading it would run that code. "
            f"If you trust it, pass --student {model_config.student}"
        )
    network = build_network(model_config, 0)
    load_weights(network, directory / WEIGHTS_FILE)
    return model_config, network.eval()
