"""Stored evaluation results, and their 95% confidence intervals in percent.

The intervals cover the sampling of the evaluated shapes, not the variation between training seeds.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from v2gcli.config.registry import BASELINE_METHOD
from v2gcli.errors import InputError
from v2gcli.evaluation.metrics import compute_confidence_bins, compute_expected_calibration_error
from v2gcli.stages.source_locations import find_unchanged_sources, list_locations
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import read_json
from v2gcli.store.model_config import HISTORY_FILE, SCORES_FILE, TeacherModelConfig
from v2gcli.store.store import Store

_BASELINE_MATCH_SETTINGS = ("student", "student_arg", "task", "seed", "keep_size", "pretrained_digest")


@dataclass(frozen=True)
class EvaluationResult:
    """A model's or a teacher's own scores, or those of an `eval` or `eval-svm` report."""

    artifact: Artifact
    name: str

    @cached_property
    def scores(self) -> dict[str, Any]:
        return read_json(self.artifact.path / SCORES_FILE)

    @cached_property
    def network(self) -> Artifact | None:
        return find_scored_network(self.artifact)

    @cached_property
    def shapes(self) -> Artifact | None:
        """The evaluated shapes, or None if they were deleted or rebuilt."""
        shapes = self.artifact.find_parent("shapes")
        return shapes if shapes and shapes.digest == self.artifact.parents["shapes"]["digest"] else None

    def was_fitted_to(self, shapes: Artifact) -> bool:
        """Whether the network, or the SVM of an `eval-svm` report, was fitted to the training split of `shapes`."""
        fitted = [self.network, self.artifact if self.artifact.stage == "eval-svm" else None]
        return any(_get_parent_key(artifact, "shapes") == shapes.key for artifact in filter(None, fitted))

    @property
    def is_classification(self) -> bool:
        return "predicted" in self.scores

    @cached_property
    def sample_scores(self) -> np.ndarray:
        """(shapes,) 1 for a correct class and 0 for a wrong one, or the mean IoU of the parts."""
        if self.is_classification:
            return np.equal(self.scores["truth"], self.scores["predicted"]).astype(float)
        return np.array(self.scores["iou"])

    def get_class_names(self, column: str) -> list[str]:
        return [self.scores["classes"][label] for label in self.scores[column]]

    @property
    def description(self) -> str:
        network = self.network
        if network is None:
            return "a network that is no longer in the store"
        settings = network.settings
        if network.kind == "teacher":
            return f"an image network, {settings['backbone']}"
        phrases = [settings["student"], "pretrained" if network.stage == "pretrain" else "with no teacher"]
        if settings.get("method", BASELINE_METHOD) != BASELINE_METHOD:
            phrases[1] = f"distilled by {settings['method']}"
        phrases += ["with unlabelled shapes"] * ("unlabelled" in settings)
        phrases += [f"{settings['training']['epochs']:,} epochs"]
        phrases += ["ensembled with its teacher"] * bool(self.artifact.summary.get("with_teacher"))
        return ", ".join(phrases + ["evaluated by a linear SVM"] * (self.artifact.stage == "eval-svm"))


def find_root_shapes(shapes: Artifact) -> Artifact:
    """Return the import that `shapes` is a subset of, as far as the store has its ancestors."""
    while "whole" in shapes.parents and (parent := shapes.find_parent("whole")):
        shapes = parent
    return shapes


def find_dataset_name(store: Store, shapes: Artifact) -> str:
    """Return the names of the files or directories that `shapes` were imported from."""
    root = find_root_shapes(shapes)
    sources = find_unchanged_sources(store, root) or next(iter(list_locations(store, root)), [])
    fallback = "generated primitives" if root.stage == "gen-primitives" else "an unnamed dataset"
    return ", ".join(getattr(source, "name", str(source)) for source in sources) or fallback


def read_training_curves(network: Artifact) -> dict[str, dict[str, dict[int, float]]] | None:
    """Return the values by chart title, series name and epoch. None for a teacher that is not trained in epochs."""
    if network.kind == "teacher" and (network.summary.get("frozen") or TeacherModelConfig.read(network.path).probe):
        return None
    charts: dict[str, dict[str, dict[int, float]]] = {}
    for record in read_json(network.path / HISTORY_FILE):
        for name in (name for name in record if name != "epoch"):
            title = "Objects kept" if name == "objects" else "Validation" if name[:4] == "val_" else "Training loss"
            label = "total" if name == "loss" else name.removeprefix("val_").replace("_", " ")
            charts.setdefault(title, {}).setdefault(label, {})[record["epoch"]] = record[name]
    if len(losses := charts.get("Training loss", {})) == 2:  # the total equals its only term
        charts["Training loss"] = {"total": losses["total"]}
    if "target" not in network.parents:
        charts.pop("Objects kept", None)
    return charts


def find_scored_network(artifact: Artifact) -> Artifact | None:
    if artifact.kind != "report":
        return artifact
    return artifact.find_parent("model" if "model" in artifact.parents else "teacher")


def load_evaluation_result(artifact: Artifact, name: str) -> EvaluationResult:
    if artifact.kind not in ("model", "teacher", "report"):
        raise InputError(f"{artifact.name} is a {artifact.kind} artifact. Name a model, a teacher or a report.")
    if not {"accuracy", "instance_miou"} & artifact.summary.keys() or not (artifact.path / SCORES_FILE).exists():
        raise InputError(
            f"{artifact.name} has no scores of classes or parts. `v2g eval --on DATA` scores a network on other "
            "shapes, and `v2g eval-svm` scores a model's features."
        )
    artifact.verify_checksums()
    return EvaluationResult(artifact, name)


def find_baseline_and_teacher_results(store: Store, result: EvaluationResult) -> list[EvaluationResult]:
    """Return the stored results of a distilled model's baselines and teacher on the same shapes and split."""
    model = result.network
    if model is None or model.kind != "model" or "teacher" not in model.parents:
        return []
    baselines = {
        "self-training" if "unlabelled" in other.settings else "baseline": other
        for other in store.list_artifacts("model")
        if other.settings.get("method") == BASELINE_METHOD
        and all(other.settings.get(name) == model.settings.get(name) for name in _BASELINE_MATCH_SETTINGS)
        and all(_get_parent_key(other, role) == _get_parent_key(model, role) for role in ("shapes", "init"))
    }
    evaluations = [report for report in store.list_artifacts("report") if report.stage == "eval"]
    results = []
    for name, network in (baselines | {"teacher": model.find_parent("teacher")}).items():
        network_evaluations = [
            report for report in evaluations if network and _get_scored_network_key(report) == network.key
        ]
        for scored in filter(None, [network, *network_evaluations]):
            has_same_shapes = _get_parent_key(scored, "shapes") == _get_parent_key(result.artifact, "shapes")
            if has_same_shapes and scored.summary.get("split") == result.scores["split"]:
                results.append(load_evaluation_result(scored, name))
                break
    return results


def _get_parent_key(artifact: Artifact, role: str) -> str | None:
    return artifact.parents.get(role, {}).get("key")


def _get_scored_network_key(report: Artifact) -> str | None:
    return _get_parent_key(report, "model") or _get_parent_key(report, "teacher")


class IntervalEstimate(NamedTuple):
    value: float
    low: float
    high: float


def estimate_proportion(success_count: int, count: int) -> IntervalEstimate | None:
    """Return a proportion with Wilson's interval; None if `count` is 0."""
    from scipy import stats

    if not count:
        return None
    interval = stats.binomtest(int(success_count), int(count)).proportion_ci(method="wilson")
    return IntervalEstimate(100 * success_count / count, 100 * interval.low, 100 * interval.high)


def estimate_mean(values: np.ndarray, lower_bound: float = 0) -> IntervalEstimate:
    """Return the mean of values from `lower_bound` to 1, with Student's t interval."""
    from scipy import stats

    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else np.inf
    return _make_clipped_estimate(values.mean(), margin, lower_bound)


def estimate_class_mean(values: np.ndarray, labels: np.ndarray) -> IntervalEstimate:
    """The mean of the classes' means, with a Clopper-Pearson interval at the effective sample size.

    The method is that of Korn and Graubard (1998), with each class as a stratum. Unlike a symmetric interval, it
    allows for the skew that small classes and scores near 100% cause.

    Args:
        values: (shapes,) scores from 0 to 1.
        labels: (shapes,) each shape's class.
    """
    from scipy import stats

    groups = [values[labels == label] for label in np.unique(labels)]
    # Two successes and two failures, divided among the classes, keep every variance above zero.
    pseudo_count = 2 / len(groups)
    sizes = np.array([len(group) for group in groups])
    sums = np.array([group.sum() for group in groups])
    means = (sums + pseudo_count) / (sizes + 2 * pseudo_count)
    mean_squares = (np.array([group @ group for group in groups]) + pseudo_count) / (sizes + 2 * pseudo_count)
    variances = (mean_squares - means**2) / np.maximum(sizes - 1, 1)
    if (is_single := sizes == 1).any():
        # One shape gives no variance, so such classes share one, from their smoothed pooled mean.
        pooled_mean = (sums[is_single].sum() + 2) / (is_single.sum() + 4)
        variances[is_single] = pooled_mean * (1 - pooled_mean)
    effective_size = means.mean() * (1 - means.mean()) * len(groups) ** 2 / variances.sum()
    value = float(np.mean(sums / sizes))
    successes, failures = value * effective_size, (1 - value) * effective_size
    low = stats.beta.ppf(0.025, successes, failures + 1) if successes > 0 else 0
    high = stats.beta.ppf(0.975, successes + 1, failures) if failures > 0 else 1
    return IntervalEstimate(100 * value, 100 * float(low), 100 * float(high))


def estimate_paired_change(before: np.ndarray, after: np.ndarray) -> IntervalEstimate:
    """Return the change in accuracy between two (shapes,) arrays of 0 and 1 (Agresti and Min, 2005)."""
    gained, lost, count = np.sum(after > before) + 0.5, np.sum(after < before) + 0.5, len(before) + 2
    centre, margin = (gained - lost) / count, 1.96 * np.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return IntervalEstimate(100 * float(np.mean(after - before)), *_make_clipped_estimate(centre, margin, -1)[1:])


def _make_clipped_estimate(value: float, margin: float, lower_bound: float) -> IntervalEstimate:
    return IntervalEstimate(
        *(100 * float(np.clip(bound, lower_bound, 1)) for bound in (value, value - margin, value + margin))
    )


class CalibrationBin(NamedTuple):
    sample_count: int
    confidence: float
    accuracy: IntervalEstimate


def compute_calibration(confidence: np.ndarray, is_correct: np.ndarray) -> tuple[list[CalibrationBin], float]:
    """Return the non-empty confidence bins, and the expected calibration error over them."""
    bins = []
    for bin_mask in compute_confidence_bins(confidence):
        accuracy = estimate_proportion(int(is_correct[bin_mask].sum()), int(bin_mask.sum()))
        assert accuracy is not None
        bins.append(CalibrationBin(int(bin_mask.sum()), 100 * float(confidence[bin_mask].mean()), accuracy))
    return bins, compute_expected_calibration_error(confidence, is_correct)
