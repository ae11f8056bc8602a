"""The steps that training runs share: selecting samples, creating a student, and scoring and saving the result."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from v2gcli import progress
from v2gcli.config.pretraining import PretrainSettings
from v2gcli.config.settings import DistillSettings
from v2gcli.datasets.duplicates import (
    compute_duplicate_groups,
    load_moment_invariants,
    select_leakage_free_unlabelled_indices,
)
from v2gcli.datasets.splits import compute_group_digests, hash_to_uniform
from v2gcli.evaluation.leakage import (
    SampleSubset,
    compute_split_leakage_mask,
    summarise_without_leakage,
    write_training_membership,
)
from v2gcli.evaluation.metrics import Scores
from v2gcli.models.torch_utils import save_weights
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import write_json
from v2gcli.store.model_config import HISTORY_FILE, SCORES_FILE, WEIGHTS_FILE, StudentModelConfig
from v2gcli.store.shapes import NO_LABEL, ShapesReader
from v2gcli.store.workspace import BuildResult, Workspace
from v2gcli.training.model_wrapper import StudentWrapper
from v2gcli.training.scoring import Evaluator, build_validation_record
from v2gcli.training.trainer import TrainingResult

_MIN_TRAINING_SAMPLES_PER_CLASS = 2


def select_training_indices(shapes: Artifact, needs_labels: bool) -> np.ndarray:
    """Return the labelled training indices and, unless `needs_labels`, unlabelled ones with no held-out duplicate."""
    table = ShapesReader(shapes.path).table
    indices = table.get_split_indices("train")
    labelled = indices[table.labels[indices] != NO_LABEL]
    return labelled if needs_labels else np.union1d(labelled, select_leakage_free_unlabelled_indices(shapes.path))


def save_trained_network(
    workspace: Workspace,
    evaluator: Evaluator,
    history: list[dict[str, Any]],
    training_subsets: Sequence[SampleSubset],
    ancestor_networks: Sequence[Artifact] = (),
) -> None:
    """Write the model config, weights, history and training-set membership, on the main process only."""
    if evaluator.runtime.is_main_process:
        evaluator.model_wrapper.model_config.write(workspace.output_directory)
        save_weights(evaluator.model_wrapper.network, workspace.output_directory / WEIGHTS_FILE)
        write_json(workspace.output_directory / HISTORY_FILE, history)
        write_training_membership(workspace.output_directory, training_subsets, ancestor_networks=ancestor_networks)


def finalise_training(
    workspace: Workspace,
    evaluator: Evaluator,
    fit_result: TrainingResult,
    summary: dict[str, Any],
    training_subsets: Sequence[SampleSubset],
    ancestor_networks: Sequence[Artifact] = (),
) -> BuildResult:
    """Score and save a trained network, and return `summary` with its scores.

    Args:
        training_subsets: the samples that it was trained on. The first subset's shapes supply the held-out split.
        ancestor_networks: the networks that it was initialised or distilled from.
    """
    scores, history = _score_held_out_split(evaluator, training_subsets[0][0]), fit_result.history
    if scores is None and evaluator.model_wrapper.task.needs_labels:
        progress.log_info("these shapes have no validation or test split, so there is no score")
    if scores is not None and scores.summary["split"] == "val" and history:
        history = [*history[:-1], history[-1] | build_validation_record(scores)]
    save_trained_network(workspace, evaluator, history, training_subsets, ancestor_networks)
    if scores is not None and evaluator.runtime.is_main_process:
        write_json(workspace.output_directory / SCORES_FILE, scores.summary | scores.details)
    return BuildResult(summary | (scores.summary if scores else {}), run=fit_result.run)


def _score_held_out_split(evaluator: Evaluator, shapes: Path) -> Scores | None:
    """Score the validation split or, only if there is none, the test split."""
    split = next((split for split in ("val", "test") if len(evaluator.get_split_indices(split))), None)
    if split is None:
        return None
    indices = evaluator.get_split_indices(split)
    sample_results = evaluator.compute_sample_results(indices, title=f"Scoring {split}")
    scores = evaluator.summarise_results(sample_results, indices, split)
    keep_size = getattr(evaluator.model_wrapper.model_config, "keep_size", False)
    leakage_mask = compute_split_leakage_mask(
        shapes, indices, labelled=evaluator.model_wrapper.task.needs_labels, keep_size=keep_size
    )
    leakage_free_summary = summarise_without_leakage(
        leakage_mask,
        lambda keep_mask: evaluator.summarise_results(sample_results[keep_mask], indices[keep_mask], split).summary,
    )
    return Scores(scores.summary | leakage_free_summary, scores.details)


def select_calibration_indices(shapes: Artifact, labelled_indices: np.ndarray, count: int) -> np.ndarray:
    """Select about `count` of `labelled_indices` by content hash.

    Duplicates are selected together, and each class keeps _MIN_TRAINING_SAMPLES_PER_CLASS groups for training.
    """
    if not count:
        return labelled_indices[:0]
    table = ShapesReader(shapes.path).table
    labelled, duplicate_groups = (
        table.select_samples(labelled_indices),
        compute_duplicate_groups(table, load_moment_invariants(shapes.path)),
    )
    sort_keys = hash_to_uniform(
        compute_group_digests(labelled.digests, duplicate_groups[labelled_indices]), "calibration"
    )
    reserved_for_training = np.concatenate(
        [
            np.unique(sort_keys[labelled.labels == label])[-_MIN_TRAINING_SAMPLES_PER_CLASS:]
            for label in np.unique(labelled.labels)
        ]
    )
    return labelled_indices[np.isin(sort_keys, np.sort(sort_keys[~np.isin(sort_keys, reserved_for_training)])[:count])]


def create_student(
    shapes: Artifact, settings: DistillSettings | PretrainSettings, **config_fields: Any
) -> StudentWrapper:
    """Create an untrained student for `shapes`. `config_fields` are further fields of `StudentModelConfig`."""
    assert settings.student is not None
    info = shapes.info
    config_fields |= {"classes": info.classes, "parts": info.parts} | asdict(info.sampling)
    return StudentWrapper.from_config(
        StudentModelConfig(student=settings.student, arguments=dict(settings.student_arg or {}), **config_fields),
        settings.seed,
    )
