"""`eval`: a report of a model's or a teacher's scores, reliability and robustness.

Classes and parts are matched by name. A classifier's `sample_results` are (N, 4): the predicted class, its confidence,
the OOD score, and whether the pose search rotated the shape.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from v2gcli import progress
from v2gcli.config.fields import InputPath
from v2gcli.config.settings import EvalSettings
from v2gcli.datasets.index import match_parts
from v2gcli.datasets.naming import match_classes
from v2gcli.errors import InputError
from v2gcli.evaluation.metrics import compute_expected_calibration_error, convert_to_percent
from v2gcli.inference.ensemble import get_ensemble_teacher
from v2gcli.io.text import write_csv
from v2gcli.stages.extract_teacher_feats import resolve_teacher_views
from v2gcli.stages.import_shapes import resolve_auxiliary_shapes
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact, SamplingConfig
from v2gcli.store.bundle import read_sampling_config
from v2gcli.store.files import write_json
from v2gcli.store.model_config import SCORES_FILE, NetworkConfig, StudentModelConfig, TeacherModelConfig
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace
from v2gcli.structures.shape import UNLABELLED_PART

if TYPE_CHECKING:
    from v2gcli.training.model_wrapper import ModelWrapper
    from v2gcli.training.runtime import Runtime
    from v2gcli.training.scoring import Evaluator


VERSION = 6


def run_command(run: StageRun, settings: EvalSettings) -> Artifact:
    return evaluate_network(run, run.get_primary_input("model", "teacher"), settings)


def resolve_evaluation_shapes(run: StageRun, network: Artifact, on: InputPath | None) -> Artifact:
    """Return the shapes that `on` names, sampled as the network's training data was; by default, that data."""
    if on is None:
        return network.get_parent("shapes")
    return resolve_auxiliary_shapes(run, on, read_sampling_config(network))


def evaluate_network(run: StageRun, network: Artifact, settings: EvalSettings) -> Artifact:
    is_model = network.kind == "model"
    if (
        (StudentModelConfig.read(network.path).task == "pretrain")
        if is_model
        else TeacherModelConfig.read(network.path).frozen
    ):
        raise InputError(f"{network.name} was not trained to predict labels. Score a model's features with eval-svm.")
    if settings.robustness and (
        settings.with_teacher or not is_model or StudentModelConfig.read(network.path).task != "cls"
    ):
        raise InputError("--robustness is for a classifier that `distill` made, without --with-teacher")
    networks = {network.kind: network} | ({"teacher": get_ensemble_teacher(network)} if settings.with_teacher else {})
    shapes = resolve_evaluation_shapes(run, network, settings.on)
    parents = {"shapes": shapes} | networks
    if "teacher" in networks:
        parents["views"] = resolve_teacher_views(run, networks["teacher"], shapes)
    has_given_test_split = shapes.summary["test"] and not shapes.info.made_split
    is_other_dataset = shapes.key != network.parents["shapes"]["key"]
    split = settings.split or ("new" if is_other_dataset and not has_given_test_split else "test")

    def build(workspace: Workspace) -> BuildResult:
        return build_evaluation_report(run, workspace, network, parents, split, settings)

    plan = BuildPlan("report", "eval", VERSION, settings.get_cache_key_values() | {"split": split}, parents)
    return run.get_or_build(plan, build, force=settings.force, all_ranks=True)


def compute_rejection_rate(sample_results: np.ndarray) -> float:
    """Return the percentage of samples whose OOD score exceeds the threshold of 1."""
    return convert_to_percent(np.mean(sample_results[:, 2] > 1))


def compute_reliability_metrics(
    evaluator: "Evaluator", sample_results: np.ndarray, sample_indices: np.ndarray, ood_indices: np.ndarray
) -> dict[str, Any]:
    """Return calibration and OOD metrics. `ood_indices` are the samples of classes that the model does not have."""
    predicted, confidence, ood_scores, was_rotated = sample_results.T
    summary = {
        "calibration_error": compute_expected_calibration_error(
            confidence, predicted == evaluator.records.table.labels[sample_indices]
        )
    }
    if not ood_scores.any():
        return summary
    summary |= {"unknown": compute_rejection_rate(sample_results), "turned": convert_to_percent(was_rotated.mean())}
    if not len(ood_indices):
        return summary
    from sklearn.metrics import roc_auc_score

    ood_results = evaluator.compute_sample_results(ood_indices, title="Scoring other classes")
    auroc = roc_auc_score(
        np.repeat([0, 1], [len(sample_indices), len(ood_indices)]), np.concatenate([ood_scores, ood_results[:, 2]])
    )
    return summary | {
        "foreign": len(ood_indices),
        "foreign_unknown": compute_rejection_rate(ood_results),
        "unknown_auroc": convert_to_percent(auroc),
    }


def build_evaluation_report(
    run: StageRun,
    workspace: Workspace,
    network: Artifact,
    parents: dict[str, Artifact],
    split: str,
    settings: EvalSettings,
) -> BuildResult:
    from v2gcli.inference.teacher import StudentTeacherEnsemble
    from v2gcli.training.model_wrapper import ModelWrapper, StudentWrapper, TeacherWrapper
    from v2gcli.training.runtime import Runtime

    with Runtime.open_context(settings.device, settings.precision, run.threads, distributed=True) as runtime:
        model_wrapper: ModelWrapper
        if network.kind == "teacher":
            model_wrapper = TeacherWrapper.from_directory(network.path)
        elif settings.with_teacher:
            model_wrapper = StudentTeacherEnsemble(network, parents["teacher"], settings.student, runtime)
        else:
            model_wrapper = StudentWrapper.from_directory(network.path, settings.student)
        if isinstance(model_wrapper, StudentWrapper):
            model_wrapper.search_poses &= settings.turn
        summary, details = _score_network(network, model_wrapper, parents, split, runtime, settings.robustness)
    summary |= {"with_teacher": True} if settings.with_teacher else {}
    if runtime.is_main_process:
        write_json(workspace.output_directory / SCORES_FILE, summary | details)
        if confusion := details.get("confusion"):
            rows = ([name, *row] for name, row in zip(model_wrapper.model_config.classes, confusion, strict=True))
            write_csv(
                workspace.output_directory / "confusion.csv",
                [["true / predicted", *model_wrapper.model_config.classes], *rows],
            )
    return BuildResult(summary, run=runtime.get_metadata())


def _score_network(
    network: Artifact,
    model_wrapper: "ModelWrapper",
    parents: dict[str, Artifact],
    split: str,
    runtime: "Runtime",
    with_corruptions: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the report's summary and details."""
    from v2gcli.evaluation.leakage import compute_split_leakage_mask, summarise_without_leakage
    from v2gcli.store.shapes import NO_LABEL
    from v2gcli.training.data import RecordReader
    from v2gcli.training.model_wrapper import StudentWrapper
    from v2gcli.training.scoring import Evaluator

    shapes, views = parents["shapes"], parents.get("views")
    needs_parts = "parts" in model_wrapper.task.arrays
    if needs_parts and not shapes.info.parts:
        raise InputError(f"{shapes.name} has no part labels to score against")
    records = RecordReader(shapes.path, model_wrapper.get_column_specs(shapes.path, views.path if views else None))
    labels, unmatched = match_classes(shapes.info.classes, model_wrapper.model_config.classes)
    had_label = records.table.labels != NO_LABEL
    records.table = replace(records.table, labels=np.append(labels, NO_LABEL)[records.table.labels])
    evaluator = Evaluator(model_wrapper, records, runtime)
    sample_indices = evaluator.get_split_indices("all" if split == "new" else split)
    summary: dict[str, Any] = {"skipped": shapes.summary["skipped"]} if "skipped" in shapes.summary else {}
    if unmatched and model_wrapper.task.needs_labels:
        progress.log_info(f"left out, since the {network.kind} has no such class: {', '.join(unmatched)}")
        summary["unmatched_classes"] = unmatched
    if not len(sample_indices):
        raise InputError(
            f"{shapes.name} has no {split} shapes in a class that the {network.kind} knows "
            f"({', '.join(model_wrapper.model_config.classes)}); --split chooses other shapes"
        )
    leakage_mask = np.zeros(len(sample_indices), bool)
    if split in ("val", "test") and _is_training_dataset(network, shapes):
        keep_size = getattr(model_wrapper.model_config, "keep_size", False)
        leakage_mask = compute_split_leakage_mask(
            shapes.path, sample_indices, labelled=model_wrapper.task.needs_labels, keep_size=keep_size
        )
    elif split in ("val", "test", "new"):
        split_size, sample_indices = (
            len(sample_indices),
            _exclude_training_samples(network, shapes, sample_indices, split),
        )
        summary |= {"trained_on": split_size - len(sample_indices)} if len(sample_indices) < split_size else {}
    part_label_map = _map_part_labels(shapes, labels, model_wrapper.model_config, bool(views)) if needs_parts else None

    def load_samples(sample_indices: np.ndarray) -> dict[str, np.ndarray]:
        values = records[sample_indices]
        return values if part_label_map is None else values | {"parts": part_label_map[values["parts"]]}

    progress.log_info(f"Scoring the {network.kind}: {len(sample_indices):,} shapes (split: {split})")
    sample_results = evaluator.compute_sample_results(sample_indices, load_samples, f"Scoring {split}")
    scores = evaluator.summarise_results(sample_results, sample_indices, split)
    summary |= summarise_without_leakage(
        leakage_mask,
        lambda keep_mask: (
            evaluator.summarise_results(sample_results[keep_mask], sample_indices[keep_mask], split).summary
        ),
    )
    details = scores.details
    if isinstance(model_wrapper, StudentWrapper) and model_wrapper.model_config.task == "cls":
        split_indices = records.table.get_split_indices("all" if split == "new" else split)
        ood_indices = split_indices[(had_label & (records.table.labels == NO_LABEL))[split_indices]]
        summary |= compute_reliability_metrics(evaluator, sample_results, sample_indices, ood_indices)
    if with_corruptions:
        summary["robustness"], rejection_rates = evaluate_robustness(evaluator, sample_indices, split)
        details = details | ({"robustness_unknown": rejection_rates} if "unknown" in summary else {})
    return scores.summary | summary, details


def _is_training_dataset(network: Artifact, shapes: Artifact) -> bool:
    """Return whether the network was trained on the training split of `shapes`, or on a subset of it."""
    if network.parents["shapes"]["key"] == shapes.key:
        return True
    training_shapes = network.find_parent("shapes")
    return (
        training_shapes is not None
        and training_shapes.stage == "select"
        and training_shapes.parents["whole"]["key"] == shapes.key
    )


def _exclude_training_samples(
    network: Artifact, shapes: Artifact, sample_indices: np.ndarray, split: str
) -> np.ndarray:
    from v2gcli.evaluation.leakage import compute_training_membership

    is_trained_on = compute_training_membership(network, shapes.path, sample_indices)
    if is_trained_on.all():
        raise InputError(
            f"the {network.kind} learnt from all {len(sample_indices):,} of these shapes, or from duplicates, "
            "so their score would not measure generalisation. --split all scores them anyway."
        )
    if split == "new":
        progress.log_info(f"this data has no test split: scoring all but the {is_trained_on.sum():,} shapes trained on")
    elif is_trained_on.any():
        progress.log_info(
            f"left out {is_trained_on.sum():,} {split} shapes: the {network.kind} learnt from them or from duplicates"
        )
    return sample_indices[~is_trained_on]


def _map_part_labels(
    shapes: Artifact, labels: np.ndarray, model_config: NetworkConfig, has_background: bool
) -> np.ndarray:
    """Return the network's label for each part label of `shapes`. `labels` maps class indices likewise."""
    from v2gcli.store.shapes import NO_LABEL

    part_label_map = [0] if has_background else []
    for data_index, (category, part) in enumerate(shapes.info.parts):
        label = labels[shapes.info.classes.index(category)]
        index = (
            0
            if label == NO_LABEL
            else match_parts(shapes.info.parts, model_config.parts, model_config.classes[label])[data_index]
        )
        if index is None and part == UNLABELLED_PART:
            index = len(model_config.parts)  # in no category, so it is not scored
        if index is None:
            raise InputError(f"the network knows no part {part} of a {category}, so the labels cannot be compared")
        part_label_map.append(0 if label == NO_LABEL else index + has_background)
    return np.array(part_label_map, np.uint8)


def evaluate_robustness(
    evaluator: "Evaluator", sample_indices: np.ndarray, split: str
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the accuracy and the rejection rate under each corruption, both in percent.

    Each corrupted cloud is filtered, sampled and normalised as in `predict`, from a format that defines no up axis.
    """
    from v2gcli.evaluation.corruptions import CORRUPTIONS, Corruption
    from v2gcli.geometry.normalisation import preprocess_shape
    from v2gcli.io.assembly import make_cloud

    model_config, table = evaluator.model_wrapper.model_config, evaluator.records.table
    assert isinstance(model_config, StudentModelConfig)

    def load_corrupted_samples(corrupt: Corruption, batch_indices: np.ndarray) -> dict[str, np.ndarray]:
        values = evaluator.records[batch_indices] | {"has_declared_up": np.zeros(len(batch_indices), bool)}
        for position, row in enumerate(batch_indices):
            rng = np.random.default_rng(int(table.digests[row][:16], 16))
            cloud = corrupt(values["points"][position], rng)
            normalised = preprocess_shape(make_cloud(cloud), SamplingConfig.from_attributes(model_config), up="z")
            values["points"][position] = normalised.points
            values["radii"][position] *= normalised.radius
        return values

    results_by_corruption = {
        name: evaluator.compute_sample_results(
            sample_indices, partial(load_corrupted_samples, corrupt), f"Scoring {name}"
        )
        for name, corrupt in CORRUPTIONS.items()
    }
    accuracy = {
        name: evaluator.summarise_results(results, sample_indices, split).summary["accuracy"]
        for name, results in results_by_corruption.items()
    }
    return accuracy, {name: compute_rejection_rate(results) for name, results in results_by_corruption.items()}
