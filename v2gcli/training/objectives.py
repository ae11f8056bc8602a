"""The training objectives of students and teachers."""

import torch
from torch import Tensor

from v2gcli.config.recipe_values import TeacherConfig, TrainConfig
from v2gcli.config.registry import STUDENTS
from v2gcli.structures.batch import PointBatch
from v2gcli.training.cuda_graph import IS_CAPTURE_VALIDATED
from v2gcli.training.methods.base import DistillationMethod
from v2gcli.training.model_wrapper import StudentWrapper, TeacherWrapper
from v2gcli.training.trainer import Objective

# Beside a closed-form head only the alignment layers start at random, and a short run leaves them little time.
_ALIGNMENT_LEARNING_RATE_FACTOR = 15.0


class StudentObjective(Objective):
    """task_weight * task loss + the distillation losses + the encoder's regularisation loss (MV-V2GD, Eq. 6)."""

    def __init__(
        self, model_wrapper: StudentWrapper, train_config: TrainConfig, method: DistillationMethod | None = None
    ) -> None:
        super().__init__()
        self.network, self.task = model_wrapper.network, model_wrapper.task
        self.train_config, self.method = train_config, method
        self.clip_norm = model_wrapper.network.encoder.clip_norm
        # A custom encoder may synchronise with the host.
        self.is_capturable = IS_CAPTURE_VALIDATED and model_wrapper.model_config.student in STUDENTS

    def get_learning_rate_factor(self, parameter_name: str) -> float:
        if self.train_config.head_penalty and parameter_name.startswith("method."):
            return _ALIGNMENT_LEARNING_RATE_FACTOR
        return self.task.get_learning_rate_factor(parameter_name)

    def forward(self, batch: PointBatch) -> dict[str, Tensor]:
        output, encoding = self.network(batch)
        losses = self.task.compute_losses(output, batch, self.train_config)
        total = torch.stack([*losses.values()]).sum()
        if self.method is not None:
            distillation_losses = self.method(output, encoding, batch)
            total = self.method.config.task_weight * total + sum(distillation_losses.values())
            losses |= distillation_losses
        if encoding.regularisation_loss is not None:
            total = total + encoding.regularisation_loss
        return {"loss": total} | losses


class TeacherObjective(Objective):
    def __init__(self, model_wrapper: TeacherWrapper, train_config: TrainConfig, config: TeacherConfig) -> None:
        super().__init__()
        self.network, self.task = model_wrapper.network, model_wrapper.task
        self.train_config, self.config = train_config, config

    def get_learning_rate_factor(self, parameter_name: str) -> float:
        return 1.0 if ".backbone." in parameter_name else self.config.head_rate

    def forward(self, batch: PointBatch) -> dict[str, Tensor]:
        losses = self.task.compute_losses(self.network, batch, self.train_config)
        return {"loss": torch.stack([*losses.values()]).sum()} | losses
