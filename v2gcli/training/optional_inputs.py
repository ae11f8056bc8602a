"""Fitting a classifier's size and attribute inputs, and its behaviour on a query that lacks them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from v2gcli.geometry.measurements import compute_input_ranges, compute_usable_mask, get_batch_measurements
from v2gcli.models.measurement_features import OptionalInput
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.training.data import CLASSIFIER_COLUMNS, RecordReader, Subset, build_measurement_specs, convert_to_batch
from v2gcli.training.model_wrapper import StudentWrapper
from v2gcli.training.runs import select_training_indices
from v2gcli.training.runtime import Runtime
from v2gcli.training.scoring import extract_student_embeddings

_TEACHER_KERNEL_WEIGHT = 0.3  # the inputs' part of the squared length of a teacher's joined embedding


def read_input_ranges(shapes: Artifact, names: Sequence[str]) -> dict[str, list[float]]:
    """Return `compute_input_ranges` of the labelled training shapes."""
    if not names:
        return {}
    records = RecordReader(shapes.path, build_measurement_specs(shapes.path))
    return compute_input_ranges(get_batch_measurements(records[select_training_indices(shapes, True)]), names)


def list_optional_inputs(student: StudentWrapper) -> list[OptionalInput]:
    has_inputs = bool(student.model_config.input_ranges)
    return cast(list[OptionalInput], [*student.network.class_head.optional_inputs.values()]) if has_inputs else []


def _read_inputs(samples: Subset) -> tuple[Tensor, Tensor]:
    batch = convert_to_batch(samples.records.read_columns(samples.sample_indices, *CLASSIFIER_COLUMNS))
    return batch["points"], get_batch_measurements(batch)


def fit_input_quantiles(student: StudentWrapper, samples: Subset) -> None:
    """Set the thresholds of each input's encoding from training `samples`, in place."""
    for module in list_optional_inputs(student):
        module.features.fit_quantiles(*_read_inputs(samples))


@torch.no_grad()
def fit_imputation(student: StudentWrapper, samples: Subset, runtime: Runtime) -> np.ndarray | None:
    """Fit, in place, how the trained `student` imputes each input from its embedding.

    Returns:
        The (samples, hidden_dim) hidden features of `samples` with every input imputed; None if it has no inputs.
    """
    if not (modules := list_optional_inputs(student)):
        return None
    head = student.network.to(runtime.device).class_head
    embeddings = torch.from_numpy(extract_student_embeddings(student, *samples, runtime)).to(runtime.device)
    points, measurements = (values.to(runtime.device) for values in _read_inputs(samples))
    for module in modules:
        module.fit_imputation(embeddings, module.features(points, measurements))
    return head.layers[0](head.join_inputs(embeddings, points, torch.full_like(measurements, torch.nan))).cpu().numpy()


def join_teacher_embeddings(embeddings: Tensor, modules: Sequence[OptionalInput], directory: Path) -> Tensor:
    """Append the inputs' features to a teacher's (samples, channels) `embeddings`. Both have at most unit length.

    Args:
        directory: the `shapes` or `copies` artifact of the samples. An input that a sample cannot supply is zero.
    """
    names, chunks = [name for name in CLASSIFIER_COLUMNS if arrays.has_array(directory, name)], []
    for rows in arrays.split_into_blocks(len(embeddings)):
        batch = convert_to_batch({name: arrays.read_rows(directory, name, rows) for name in names})
        points, measurements = (
            values.to(modules[0].bounds.device).float() for values in (batch["points"], get_batch_measurements(batch))
        )
        features = (
            module.features(points, measurements).where(
                compute_usable_mask(measurements, module.name, module.bounds)[:, None], 0
            )
            for module in modules
        )
        chunks.append(functional.normalize(torch.cat([*features], 1)).to(embeddings.device))
    weight = _TEACHER_KERNEL_WEIGHT
    return torch.cat([(1 - weight) ** 0.5 * embeddings, weight**0.5 * torch.cat(chunks)], 1)


def add_shape_only_features(student: StudentWrapper, hidden: np.ndarray | None) -> None:
    """Add the result of `fit_imputation` to the OOD feature bank, so that a missing input does not cause rejection."""
    if hidden is not None and (detector := student.calibration.ood_detector):
        student.calibration = replace(student.calibration, ood_detector=detector.add_features(hidden))
