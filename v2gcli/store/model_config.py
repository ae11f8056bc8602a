"""The file names of a network's artifact, and `model.json`, which holds everything needed to rebuild the network.

Field names are keys on disk. A new field's default must reproduce the behaviour of models that were saved without it.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from v2gcli.errors import InputError
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import read_json, write_json

MODEL_CONFIG_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
OOD_DETECTOR_FILE = "familiarity.safetensors"
POSE_DISCRIMINATOR_FILE = "pose_discriminator.safetensors"
HISTORY_FILE = "history.json"
SCORES_FILE = "scores.json"
TRAINED_ON_FILE = "trained_on.json"
# The parent roles of a probe's backbone features: of the rendered views, and of the density projections.
HEAD_INPUT_ROLES = ("activations", "xrays")


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The fields common to students and teachers. `parts` holds the [class, part name] of each part label."""

    task: str
    classes: list[str]
    parts: list[list[str]]

    def write(self, directory: Path) -> None:
        write_json(directory / MODEL_CONFIG_FILE, asdict(self))

    def get_part_labels(self, category: int) -> list[int]:
        """Return the part labels of the class with index `category`, except that of its unlabelled points."""
        from v2gcli.structures.shape import UNLABELLED_PART  # Not at module level: it imports NumPy.

        return [
            label
            for label, (class_name, name) in enumerate(self.parts)
            if class_name == self.classes[category] and name != UNLABELLED_PART
        ]

    @classmethod
    def read(cls, directory: Path) -> Self:
        try:
            return cls(**read_json(directory / MODEL_CONFIG_FILE))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{directory}: {MODEL_CONFIG_FILE} is missing or damaged ({error})") from error


@dataclass(frozen=True, kw_only=True)
class StudentModelConfig(NetworkConfig):
    """The configuration of a point network.

    Attributes:
        segmentation: whether the encoder includes the student's segmentation trunk.
        points, up, overruled_up, sampler, keep_strays, upsamples, converts_units, removes_ground, rejects_scenes,
            point_labels, crop_size, whole_height: its training files' `SamplingConfig`.
        keep_size, extents: whether the shape's original radius, and also its extents, are inputs.
        input_ranges: for `size` and each attribute that is an input, the bounds outside which a query is classified
            without it. A model that has `keep_size` and no such entry always uses the size.
        aligns_heading: whether inputs are rotated about the up axis to their widest horizontal direction.
        any_pose: whether inputs are PCA-canonicalised (aligned to their principal axes).
        pretext: the pretraining tasks that have a head.
        code_width: the number of embedding channels that the pretraining decoder reads; 0 for all.
        teacher_weight: the weight of the teacher's logits under `--with-teacher`, from 0 to 1.
    """

    student: str
    arguments: dict[str, Any]
    segmentation: bool
    points: int
    up: str
    sampler: str
    overruled_up: list[str] = field(default_factory=list)
    keep_strays: bool = False
    upsamples: bool = False
    converts_units: bool = False
    removes_ground: bool = False
    rejects_scenes: bool = False
    point_labels: str | None = None
    crop_size: float = 0.0
    whole_height: float = 0.0
    keep_size: bool = False
    extents: bool = False
    input_ranges: dict[str, list[float]] = field(default_factory=dict)
    aligns_heading: bool = False
    any_pose: bool = False
    pretext: list[str] = field(default_factory=list)
    code_width: int = 0
    teacher_weight: float = 0.5

    @property
    def is_classifier(self) -> bool:
        return self.task == "cls" or "class" in self.pretext


@dataclass(frozen=True, kw_only=True)
class ProbeDimensions:
    """The dimensions of a kernel ridge probe.

    Attributes:
        size: the backbone's input size, in pixels.
        view_step, views: the stride through the camera rig, and the resulting number of views.
        middle_width, top_width: the channel counts of the backbone's middle and last feature maps.
        landmarks: the number of kernel landmarks.
        xrays: the number of density projections.
    """

    size: int
    view_step: int
    views: int
    middle_width: int
    top_width: int
    landmarks: int
    xrays: int = 0


@dataclass(frozen=True, kw_only=True)
class TeacherModelConfig(NetworkConfig):
    """The configuration of an image network.

    Attributes:
        frozen: whether it is a feature extractor with no classifier. False for a probe.
        render: the `RenderSettings` values of its input images.
        readout: whether a linear probe classifies the concatenated view features, instead of their maximum.
        averages_map: whether a feature extractor averages the last feature map, skipping any dense layers.
        probe: the dimensions, if it is a fixed backbone with a kernel ridge classifier.
    """

    backbone: str
    frozen: bool
    render: dict[str, Any]
    readout: bool = False
    averages_map: bool = False
    probe: ProbeDimensions | None = None

    @property
    def is_classifier(self) -> bool:
        return self.task == "cls" and not self.frozen

    @property
    def is_dense(self) -> bool:
        """Whether it is a feature extractor with per-point outputs."""
        return self.frozen and self.task == "partseg"

    def __post_init__(self) -> None:
        if isinstance(self.probe, dict):
            object.__setattr__(self, "probe", ProbeDimensions(**self.probe))


def get_camera_count(teacher_embeddings: Artifact) -> int:
    """Return the size of the camera rig behind `teacher_embeddings`, of which a probe may use only a subset."""
    return teacher_embeddings.summary.get("rig", teacher_embeddings.summary["views"])
