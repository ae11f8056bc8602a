"""`--with-teacher`: the ensemble of a classifier and its teacher, whose errors differ."""

from typing import TYPE_CHECKING

import numpy as np

from v2gcli.config.recipe_values import compute_logit_scale
from v2gcli.errors import InputError
from v2gcli.store.artifact import Artifact
from v2gcli.store.model_config import OOD_DETECTOR_FILE, StudentModelConfig, TeacherModelConfig

if TYPE_CHECKING:
    from v2gcli.models.prediction import PoseSearchOutput


def get_ensemble_teacher(model: Artifact) -> Artifact:
    """Return the teacher that can be ensembled with `model`.

    Raises:
        InputError: the model has no teacher, or its teacher is missing or does not predict the same classes.
    """
    if model.kind != "model" or (model_config := StudentModelConfig.read(model.path)).task != "cls":
        raise InputError(f"--with-teacher is for classifiers that `distill` made, and {model.name} is not one")
    if "teacher" not in model.parents:
        raise InputError(f"--with-teacher: {model.name} was trained without a teacher")
    if model.find_parent("teacher") is None:
        raise InputError(
            f"--with-teacher: teacher-{model.parents['teacher']['key']} is missing. "
            f"Copy its directory beside {model.path}, or run the pipeline again."
        )
    teacher = model.get_parent("teacher")
    teacher_config = TeacherModelConfig.read(teacher.path)
    if not teacher_config.is_classifier or teacher_config.classes != model_config.classes:
        raise InputError(f"--with-teacher: {teacher.name} was not trained on this model's classes")
    return teacher


def compute_ensemble_logits(
    model: Artifact, student_output: "PoseSearchOutput", teacher_logits: np.ndarray
) -> np.ndarray:
    """Return the (batch, classes) mean of the calibrated student's logits and the teacher's, by `teacher_weight`.

    A shape that the pose search rotated gets the student's logits alone, since the teacher saw it unrotated.
    """
    is_calibrated = (model.path / OOD_DETECTOR_FILE).exists()
    logit_scale = 1 if is_calibrated else compute_logit_scale(model.settings["training"]["smoothing"])
    student_logits, weight = logit_scale * student_output.logits, StudentModelConfig.read(model.path).teacher_weight
    mean_logits = (1 - weight) * student_logits + weight * teacher_logits
    return np.where(student_output.is_rotated[:, None], student_logits, mean_logits)
