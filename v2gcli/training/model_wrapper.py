"""A network with its model config and task: creation, loading and batched evaluation."""

from pathlib import Path

import numpy as np
import torch

from v2gcli.config.settings import get_render_frame
from v2gcli.geometry.measurements import SIZE, get_batch_measurements
from v2gcli.models.network import NumpyClassifierAdapter, PointNetwork, build_network, load_network
from v2gcli.models.prediction import Calibration, PoseSearchOutput, predict_with_pose_search
from v2gcli.models.teachers.backbone import Backbone, FeaturePyramidBackbone
from v2gcli.models.teachers.base import (
    DENSE_IMAGE_SIZE,
    DenseFeatureExtractor,
    FeatureExtractorTeacher,
    Teacher,
    TeacherOutput,
)
from v2gcli.models.teachers.probe import KernelRidgeProbe
from v2gcli.models.torch_utils import load_weights, use_seed
from v2gcli.store.model_config import HEAD_INPUT_ROLES, WEIGHTS_FILE, StudentModelConfig, TeacherModelConfig
from v2gcli.structures.batch import PointBatch
from v2gcli.training.data import build_column_specs, build_measurement_specs, convert_images_to_float
from v2gcli.training.tasks import STUDENT_TASKS, TEACHER_TASKS, ClassificationTask, predict_top_class

PIXELS_PER_BATCH = 600_000  # small batches stay in a CPU's cache


class StudentWrapper:
    def __init__(
        self, model_config: StudentModelConfig, network: PointNetwork, calibration: Calibration | None = None
    ) -> None:
        self.calibration, self.search_poses = calibration or Calibration(), not model_config.any_pose
        self.model_config, self.network = model_config, network
        self.task = STUDENT_TASKS[model_config.task](model_config)
        self.batch_size = max(1, 32 * 1024 // model_config.points)

    @classmethod
    def from_config(cls, model_config: StudentModelConfig, seed: int) -> "StudentWrapper":
        return cls(model_config, build_network(model_config, seed))

    @classmethod
    def from_directory(cls, directory: Path, trusted_student: str | None) -> "StudentWrapper":
        return cls(*load_network(directory, trusted_student), Calibration.from_directory(directory))

    def get_column_specs(self, shapes: Path, views: Path | None = None) -> dict[str, tuple[Path, str]]:
        return self.get_input_specs(shapes) | build_column_specs(shapes, *self.task.arrays)

    def get_input_specs(self, shapes: Path) -> dict[str, tuple[Path, str]]:
        """Return the columns of the network's inputs, without the task's labels."""
        reads_attributes = self.model_config.input_ranges.keys() - {SIZE}
        return build_column_specs(shapes, "points") | (build_measurement_specs(shapes) if reads_attributes else {})

    def compute_sample_results(self, batch: PointBatch) -> np.ndarray:
        if isinstance(self.task, ClassificationTask):
            output = self.predict_with_pose_search(batch)
            return np.column_stack(
                [predict_top_class(torch.from_numpy(output.logits)), output.ood_scores, output.is_rotated]
            )
        return self.task.compute_sample_results(self.network(batch)[0], batch)

    def predict_with_pose_search(self, batch: PointBatch) -> PoseSearchOutput:
        inputs = batch["points"], get_batch_measurements(batch), self.search_poses & ~batch["has_declared_up"]
        return predict_with_pose_search(
            NumpyClassifierAdapter(self.network), self.calibration, *(values.cpu().numpy() for values in inputs)
        )


class TeacherWrapper:
    """A teacher whose backbone is loaded from `weights`, if given, and whose other layers are seeded by `seed`."""

    def __init__(self, model_config: TeacherModelConfig, weights: Path | None = None, seed: int = 0) -> None:
        self.model_config = model_config
        self.task = TEACHER_TASKS[model_config.task](model_config)
        size = model_config.render["size"]
        with use_seed(seed):
            self.network = self._build_teacher(weights)
        self.network.to(memory_format=torch.channels_last)
        self.batch_size = max(1, PIXELS_PER_BATCH // (model_config.render["views"] * size**2))

    def _build_teacher(self, weights: Path | None) -> Teacher | KernelRidgeProbe:
        model_config = self.model_config
        if model_config.probe is not None:
            return KernelRidgeProbe(
                model_config.backbone,
                model_config.probe,
                len(model_config.classes),
                get_render_frame(model_config.render),
                weights,
            )
        if model_config.is_dense:
            size = min(model_config.render["size"], DENSE_IMAGE_SIZE)
            return DenseFeatureExtractor(FeaturePyramidBackbone(model_config.backbone, size, weights), size)
        if model_config.frozen:
            return FeatureExtractorTeacher(
                (FeaturePyramidBackbone if model_config.averages_map else Backbone)(
                    model_config.backbone, model_config.render["size"], weights
                )
            )
        return self.task.build_teacher(weights)

    @classmethod
    def from_directory(cls, directory: Path) -> "TeacherWrapper":
        wrapper = cls(TeacherModelConfig.read(directory))
        load_weights(wrapper.network, directory / WEIGHTS_FILE)
        if isinstance(wrapper.network, KernelRidgeProbe):
            wrapper.network.features.backbone.fuse_batch_norms()
        wrapper.network.eval()
        return wrapper

    def get_column_specs(self, shapes: Path, views: Path | None = None) -> dict[str, tuple[Path, str]]:
        assert views is not None
        points = {"points": (shapes, "points")} if self.model_config.probe else {}
        return {name: (views, name) for name in ("pictures", *self.task.arrays)} | points

    def compute_class_logits(self, batch: PointBatch) -> torch.Tensor:
        """Return (batch, classes) logits from stored `pictures` and `points`, or a probe's stored backbone features."""
        logits = self.run_classifier(batch).logits
        assert logits is not None
        return logits

    def run_classifier(self, batch: PointBatch) -> TeacherOutput:
        """As `compute_class_logits`, with the embeddings too."""
        if isinstance(self.network, KernelRidgeProbe):
            stored_features = [batch[role] for role in HEAD_INPUT_ROLES if role in batch]
            features = stored_features or self.network.extract_backbone_features(
                convert_images_to_float(batch["pictures"]), batch["points"]
            )
            return self.network.head(*features)
        return self.network.extract_features(convert_images_to_float(batch["pictures"]))

    def compute_sample_results(self, batch: PointBatch) -> np.ndarray:
        if isinstance(self.task, ClassificationTask):
            return predict_top_class(self.compute_class_logits(batch))
        return self.task.compute_sample_results(
            self.network, batch | {"pictures": convert_images_to_float(batch["pictures"])}
        )


ModelWrapper = StudentWrapper | TeacherWrapper
