"""Training a student. Of the teacher, only stored embeddings and logits are read, never its images or network."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from v2gcli import progress
from v2gcli.config.recipe_values import TrainConfig
from v2gcli.config.recipes import StudentRecipe
from v2gcli.config.registry import TASKS
from v2gcli.config.settings import DistillSettings
from v2gcli.datasets.duplicates import select_leakage_free_unlabelled_indices
from v2gcli.datasets.splits import sample_balanced_indices
from v2gcli.evaluation.leakage import compute_training_membership
from v2gcli.geometry.measurements import SIZE
from v2gcli.models.measurement_features import OptionalInput
from v2gcli.models.torch_utils import load_weights, use_seed
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.store.model_config import WEIGHTS_FILE, StudentModelConfig, TeacherModelConfig
from v2gcli.store.workspace import BuildResult, Workspace
from v2gcli.training.closed_form import ClosedFormClassifier
from v2gcli.training.data import (
    AugmentedSampleReader,
    Columns,
    RecordReader,
    Subset,
    TrainingSet,
    convert_to_batch,
)
from v2gcli.training.loaders import PointCloudLoader
from v2gcli.training.methods.base import DistillationMethod, import_method_class
from v2gcli.training.model_wrapper import StudentWrapper
from v2gcli.training.objectives import StudentObjective
from v2gcli.training.optional_inputs import (
    add_shape_only_features,
    fit_imputation,
    fit_input_quantiles,
    join_teacher_embeddings,
    list_optional_inputs,
    read_input_ranges,
)
from v2gcli.training.post_training import CalibrationSet, calibrate_classifier
from v2gcli.training.probe import KernelRidge, fit_calibrated_ridge
from v2gcli.training.pseudo_labels import (
    PSEUDO_LABEL_LOADERS,
    TEACHER_ENSEMBLE_WEIGHT,
    EnsembleMemberOutput,
    PseudoClassLoader,
    SemiSupervisedLoader,
)
from v2gcli.training.runs import create_student, finalise_training, select_calibration_indices, select_training_indices
from v2gcli.training.runtime import Runtime
from v2gcli.training.scoring import Evaluator
from v2gcli.training.student_inputs import MIN_CALIBRATION_SAMPLES, StudentInputs
from v2gcli.training.trainer import Trainer

_MAX_STATISTICS_SAMPLES = 2048
_LOGIT_CHUNK_SIZE = 4096

ColumnSpecs = dict[str, tuple[str, str]]  # batch key -> (artifact role, array name)


@dataclass(frozen=True)
class _StoredSubset:
    """Training samples, and by role the artifacts that store their columns."""

    artifacts: dict[str, Artifact]
    sample_indices: np.ndarray

    def resolve_columns(self, column_specs: ColumnSpecs) -> Columns:
        return {name: (self.artifacts[role].path, array) for name, (role, array) in column_specs.items()}


def train_student(
    workspace: Workspace, inputs: StudentInputs, settings: DistillSettings, recipe: StudentRecipe, threads: int
) -> BuildResult:
    """Train, calibrate, score and save a student. `settings` must have its `student` and `task` resolved."""
    shapes, train_config = inputs.primary["shapes"], recipe.training
    with Runtime.open_context(settings.device, settings.precision, threads, distributed=True) as runtime:
        student = _initialise_student(inputs, settings, train_config)
        evaluator = Evaluator(student, RecordReader(shapes.path, student.get_column_specs(shapes.path)), runtime)
        train_indices = select_training_indices(shapes, student.task.needs_labels)
        calibration_indices = _select_unseen_calibration_indices(inputs, train_indices)
        subsets = _collect_training_subsets(inputs, np.setdiff1d(train_indices, calibration_indices))
        has_unlabelled = len(subsets) > 1
        statistics_subset = Subset(evaluator.records, _sample_statistics_indices(subsets[0].sample_indices))
        fit_input_quantiles(student, statistics_subset)

        method_class, method = import_method_class(settings.method), None
        column_specs = method_class.get_column_specs(recipe.distillation) if method_class else {}
        teacher_arguments = inputs, evaluator.records, subsets[0].sample_indices, runtime
        teacher_logits = _TeacherLogits(*teacher_arguments, list_optional_inputs(student))
        dataset = _build_training_set(subsets, inputs, evaluator, column_specs, teacher_logits)
        if method_class is not None:
            samples = convert_to_batch(dataset[_sample_teacher_target_indices(dataset, inputs.augmented_samples)])
            with use_seed(settings.seed + 1):
                method = method_class(recipe.distillation, student.network, samples)
        dataset.cache_on_device(runtime.device, runtime.get_free_device_memory())
        loader = _build_loader(dataset, student, method, recipe, has_unlabelled).to(runtime.device)
        run_validation = evaluator.build_validation_callback(train_config.epochs)

        def load_teacher_outputs() -> list[EnsembleMemberOutput]:
            has_logits = inputs.has_logits and teacher_logits.reads_all_inputs
            return _load_teacher_outputs(subsets, teacher_logits if has_logits else None, runtime)

        closed_form = None
        if train_config.head_penalty:
            closed_form = ClosedFormClassifier(student, dataset, train_config, runtime)
            if isinstance(loader, PseudoClassLoader) and not recipe.unlabelled.labelled_phase:
                loader.set_pseudo_labels([closed_form.predict_unlabelled(), *load_teacher_outputs()], runtime)
            closed_form.fit_head(loader)

        def finish_epoch(epoch: int) -> dict[str, Any]:
            if isinstance(loader, SemiSupervisedLoader) and epoch + 1 in loader.restart_epochs:
                loader.update_pseudo_labels(runtime, load_teacher_outputs())
            return run_validation(epoch)

        objective = StudentObjective(student, train_config, method)
        trainer = Trainer(
            objective, loader, train_config, runtime, workspace, settings.seed, finish_epoch, settings.tensorboard
        )
        result = trainer.fit(f"Training {settings.student}")
        summary: dict[str, Any] = {"task": settings.task, "student": settings.student, "method": settings.method}
        if TASKS[student.model_config.task].predicts_class and (train_config.epochs or closed_form):
            # --with-teacher runs the stored teacher, which reads only images.
            image_logits = _TeacherLogits(*teacher_arguments) if student.model_config.input_ranges else teacher_logits
            calibration_set = _make_calibration_set(inputs, evaluator, calibration_indices, image_logits)
            if closed_form:
                is_frozen = not train_config.epochs or (
                    calibration_set and closed_form.restore_if_better(calibration_set)
                )
                summary["encoder"] = "frozen" if is_frozen else "fine-tuned"
            shape_only_features = fit_imputation(student, statistics_subset, runtime)
            if train_config.calibration_share and calibration_set is None:
                progress.log_info(
                    "there are too few held-out labels to calibrate on, so this model will never answer unknown"
                )
            if calibration_set or train_config.refit_penalty or has_unlabelled:
                calibrate_classifier(student, loader, calibration_set, train_config, runtime)
            add_shape_only_features(student, shape_only_features)
        if runtime.is_main_process:
            student.calibration.save_to_directory(workspace.output_directory)

        if student.model_config.input_ranges:
            summary["inputs"] = list(student.model_config.input_ranges)
        if train_config.align_heading:
            summary["heading"] = "aligned"
        if has_unlabelled:
            summary["unlabelled"] = len(dataset.unlabelled_indices)
        if inputs.unlabelled:
            summary["held_out_copies"] = inputs.unlabelled["shapes"].summary["held_out_copies"]
        trained_on = [(subset.artifacts["shapes"].path, subset.sample_indices) for subset in subsets]
        trained_on.append((shapes.path, calibration_indices))
        ancestors = [network for network in (inputs.init, inputs.primary.get("teacher")) if network]
        return finalise_training(workspace, evaluator, result, summary, trained_on, ancestors)


def _initialise_student(inputs: StudentInputs, settings: DistillSettings, train_config: TrainConfig) -> StudentWrapper:
    assert settings.task is not None
    init, input_ranges = inputs.init, read_input_ranges(inputs.primary["shapes"], settings.list_required_inputs())
    student = create_student(
        inputs.primary["shapes"],
        settings,
        task=settings.task,
        segmentation=StudentModelConfig.read(init.path).segmentation if init else TASKS[settings.task].predicts_parts,
        keep_size=SIZE in input_ranges,
        extents=SIZE in input_ranges,
        input_ranges=input_ranges,
        aligns_heading=train_config.align_heading and not train_config.principal_axes,
        any_pose=train_config.principal_axes,
    )
    if init:
        load_weights(student.network.encoder, init.path / WEIGHTS_FILE, "encoder.")
    elif inputs.init_weights:
        load_weights(student.network.encoder, inputs.init_weights)
    return student


def _select_unseen_calibration_indices(inputs: StudentInputs, train_indices: np.ndarray) -> np.ndarray:
    """Reserve calibration samples, except those whose labels could reach the student through another network."""
    shapes, teacher = inputs.primary["shapes"], inputs.primary.get("teacher")
    indices = select_calibration_indices(shapes, train_indices, inputs.reserved_calibration_count)
    reserved_count = len(indices)
    supervised_networks = (
        [inputs.init] if inputs.init and StudentModelConfig.read(inputs.init.path).is_classifier else []
    )
    if teacher and (config := TeacherModelConfig.read(teacher.path)).is_classifier and not config.probe:
        supervised_networks.append(teacher)
    for network in supervised_networks if len(indices) else ():
        indices = indices[~compute_training_membership(network, shapes.path, indices)]
    return indices if len(indices) >= min(MIN_CALIBRATION_SAMPLES, reserved_count) else indices[:0]


class _TeacherLogits:
    """The teacher's logits, free of the calibration samples' labels.

    A probe teacher's embeddings depend on no label, so its kernel ridge classifier is fitted again without them.

    Args:
        labelled_indices: the samples of `records` whose labels the student trains on.
        optional_inputs: the student's size and attribute inputs, which that classifier then reads too.
    """

    def __init__(
        self,
        inputs: StudentInputs,
        records: RecordReader,
        labelled_indices: np.ndarray,
        runtime: Runtime,
        optional_inputs: Sequence[OptionalInput] = (),
    ) -> None:
        self._optional_inputs = optional_inputs
        self._inputs, self._table, self._indices, self._device = inputs, records.table, labelled_indices, runtime.device

    def compute_logits(self, artifact: Artifact) -> np.ndarray:
        """Return the (samples, classes) float16 logits of a `descriptors` or `copies` artifact."""
        if self._ridge is None:
            return np.asarray(arrays.open_array(artifact.path, "logits")[:])
        chunks = self._read_embeddings(artifact).split(_LOGIT_CHUNK_SIZE)
        return torch.cat([self._ridge.predict_scores(chunk) for chunk in chunks]).half().cpu().numpy()

    @property
    def reads_all_inputs(self) -> bool:
        """False for a fine-tuned teacher of a student that reads more than the shape."""
        return not self._optional_inputs or self._ridge is not None

    @cached_property
    def _ridge(self) -> KernelRidge | None:
        teacher = self._inputs.primary["teacher"]
        if not (self._inputs.reserved_calibration_count or self._optional_inputs) or "probe" not in teacher.settings:
            return None
        config, labelled = teacher.settings["probe"], self._table.select_samples(self._indices)
        embeddings = self._read_embeddings(self._inputs.primary["descriptors"])[self._indices]
        labels = torch.from_numpy(labelled.labels).long().to(self._device)
        landmarks = sample_balanced_indices(labelled.digests, labelled.labels, config["landmarks"], seed=0)
        num_classes = len(self._inputs.primary["shapes"].info.classes)
        return fit_calibrated_ridge(embeddings, labels, num_classes, landmarks, config["ridge_penalty"])[0]

    def _read_embeddings(self, artifact: Artifact) -> torch.Tensor:
        embeddings = torch.from_numpy(arrays.open_array(artifact.path, "shape")[:]).to(self._device).float()
        if not self._optional_inputs:
            return embeddings
        samples = artifact if artifact.kind == "copies" else artifact.get_parent("shapes")
        return join_teacher_embeddings(embeddings, self._optional_inputs, samples.path)


def _sample_statistics_indices(sample_indices: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(sample_indices)[:_MAX_STATISTICS_SAMPLES]


def _sample_teacher_target_indices(dataset: TrainingSet, augmented_samples: Artifact | None) -> np.ndarray:
    """Sample among the indices of `dataset` that have teacher embeddings, which augmented samples may lack."""
    has_embeddings = augmented_samples is not None and augmented_samples.summary["described"]
    count = len(dataset) if has_embeddings else len(dataset) - len(dataset.augmented_indices)
    return _sample_statistics_indices(np.arange(count))


def _collect_training_subsets(inputs: StudentInputs, sample_indices: np.ndarray) -> list[_StoredSubset]:
    """Return the task's `sample_indices`, then the primary shapes' unlabelled samples, then those of --unlabelled."""
    subsets = [_StoredSubset(inputs.primary, sample_indices)]
    if inputs.primary_unlabelled_count:
        unlabelled_indices = select_leakage_free_unlabelled_indices(inputs.primary["shapes"].path)
        subsets.append(_StoredSubset(inputs.primary, unlabelled_indices))
    if inputs.unlabelled:
        subsets.append(_StoredSubset(inputs.unlabelled, np.arange(inputs.unlabelled["shapes"].info.count)))
    return subsets


def _build_training_set(
    subsets: list[_StoredSubset],
    inputs: StudentInputs,
    evaluator: Evaluator,
    column_specs: ColumnSpecs,
    teacher_logits: _TeacherLogits,
) -> TrainingSet:
    student = evaluator.model_wrapper
    assert isinstance(student, StudentWrapper)

    def open_records(subset: _StoredSubset) -> RecordReader:
        shapes, is_primary = subset.artifacts["shapes"].path, subset.artifacts is inputs.primary
        records = evaluator.records if is_primary else RecordReader(shapes, student.get_input_specs(shapes))
        records = records.copy_with_columns(subset.resolve_columns(column_specs))
        if "logits" not in column_specs:
            return records
        return records.with_arrays({"logits": teacher_logits.compute_logits(subset.artifacts["descriptors"])})

    labelled, *unlabelled = (Subset(open_records(subset), subset.sample_indices) for subset in subsets)
    if (augmented := inputs.augmented_samples) is None:
        return TrainingSet(labelled, unlabelled)
    reader = AugmentedSampleReader(augmented.path, {name: array for name, (_, array) in column_specs.items()})
    if "logits" in reader.columns:
        reader.columns["logits"] = teacher_logits.compute_logits(augmented)
    return TrainingSet(labelled, unlabelled, Subset(reader, np.arange(augmented.summary["shapes"])))


def _build_loader(
    dataset: TrainingSet,
    student: StudentWrapper,
    method: DistillationMethod | None,
    recipe: StudentRecipe,
    has_unlabelled: bool,
) -> PointCloudLoader:
    pre_transforms = [method.prepare_batch] if method else []
    if not has_unlabelled:
        return PointCloudLoader(dataset, recipe.training, pre_transforms)
    loader_class = PSEUDO_LABEL_LOADERS[student.model_config.task] if recipe.unlabelled.rounds else SemiSupervisedLoader
    has_point_targets = method is not None and recipe.distillation.point_weight > 0
    return loader_class(dataset, recipe.training, recipe.unlabelled, student, pre_transforms, has_point_targets)


def _load_teacher_outputs(
    subsets: list[_StoredSubset], teacher_logits: _TeacherLogits | None, runtime: Runtime
) -> list[EnsembleMemberOutput]:
    """Return the teacher's outputs for pseudo-labelling; an empty list if there is no teacher."""
    if "descriptors" not in subsets[0].artifacts:
        return []

    def concatenate_on_device(chunks: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(chunks)).to(runtime.device).float()

    sources = [(subset.artifacts["descriptors"], subset.sample_indices) for subset in subsets]
    embeddings = concatenate_on_device([arrays.read_rows(stored.path, "shape", indices) for stored, indices in sources])
    logits = None
    if teacher_logits:
        logits = concatenate_on_device(
            [teacher_logits.compute_logits(stored)[indices] for stored, indices in sources[1:]]
        )
    return [EnsembleMemberOutput(embeddings, logits, TEACHER_ENSEMBLE_WEIGHT)]


def _make_calibration_set(
    inputs: StudentInputs, evaluator: Evaluator, reserved_indices: np.ndarray, teacher_logits: _TeacherLogits
) -> CalibrationSet | None:
    """Return the reserved training samples or, if none were reserved, a sample of the validation split."""
    is_reserved = inputs.reserved_calibration_count > 0
    indices = reserved_indices if is_reserved else _sample_statistics_indices(evaluator.get_split_indices("val"))
    if not inputs.can_calibrate or not len(indices):
        return None
    logits = teacher_logits.compute_logits(inputs.primary["descriptors"])[indices] if inputs.has_logits else None
    labels = evaluator.records.table.labels[indices]
    return CalibrationSet(Subset(evaluator.records, indices), labels, is_reserved, logits)
