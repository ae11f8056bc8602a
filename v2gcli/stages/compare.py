"""`compare`: students and methods over paired seeds, and their gains with confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from v2gcli.config.recipe_values import DistillConfig
from v2gcli.config.recipes import resolve_student_recipe
from v2gcli.config.registry import BASELINE_METHOD, METHODS, TASKS
from v2gcli.config.settings import (
    INIT_NONE,
    UNLABELLED_NONE,
    CompareSettings,
    DistillSettings,
    EvalSettings,
    StudentTaskSettings,
)
from v2gcli.errors import InputError
from v2gcli.stages.distill import get_or_train_student, resolve_student_settings, resolve_task, validate_student_run
from v2gcli.stages.evaluate import evaluate_network
from v2gcli.stages.import_shapes import resolve_input_shapes
from v2gcli.stages.parameter_grid import GridValue, apply_to_run, apply_to_settings, parse_grid
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

VERSION = 4
SELF_TRAINING, SCRATCH = "self-training", "scratch"


@dataclass(frozen=True)
class ComparisonVariant:
    """One compared configuration.

    Attributes:
        baseline: the name of the variant that its gain is measured against.
        self_training: for a distilled variant, the one with the same unlabelled samples and no teacher, if any.
        runs: its settings for each seed.
        stage_run: the inputs, and the options of the stages that it builds as dependencies.
    """

    name: str
    baseline: str
    self_training: str | None
    runs: list[DistillSettings]
    stage_run: StageRun


def build_comparison_variants(run: StageRun, settings: CompareSettings) -> list[ComparisonVariant]:
    """Return the variants in table order, after validating all of them. Data is imported, but nothing is trained."""
    for name, values in {"--methods": settings.methods, "--student": settings.student}.items():
        if len(set(values)) < len(values):
            raise InputError(f"{name} must name each one once, not {','.join(values)}")
    grid = parse_grid(settings.vary)
    upstream_names = [grid_value.name for grid_value in grid[0] if grid_value.is_upstream]
    if upstream_names and not any(METHODS[method].uses_teacher for method in settings.methods):
        raise InputError(f"--vary {upstream_names[0]} changes the teacher, but --methods {BASELINE_METHOD} has none")
    shapes = resolve_input_shapes(run)
    task = resolve_task(run, shapes, settings)
    if not TASKS[task].needs_labels:
        raise InputError("compare scores labels, which --task recon does not predict; use eval-svm on each model")
    _resolve_split(shapes, settings)
    method_settings = _list_method_settings(shapes, settings, task)
    seeds = range(settings.seed, settings.seed + settings.seeds)
    has_scratch = BASELINE_METHOD in method_settings and settings.init is None and not settings.vary
    variants: dict[str, ComparisonVariant] = {}
    for student in settings.student or (None,):
        prefix = f"{student} " if len(settings.student) > 1 else ""
        first_name = prefix + (BASELINE_METHOD if BASELINE_METHOD in method_settings else settings.methods[0])
        if has_scratch:
            scratch = replace(method_settings[BASELINE_METHOD], student=student)
            if resolve_student_settings(replace(scratch, task=task)).init != INIT_NONE:
                runs = [replace(scratch, init=INIT_NONE, seed=seed) for seed in seeds]
                variants[prefix + SCRATCH] = ComparisonVariant(prefix + SCRATCH, first_name, None, runs, run)
        for (method_name, shared), grid_values in product(method_settings.items(), grid):
            uses_teacher = METHODS[shared.method].uses_teacher
            varied = _make_method_settings(
                apply_to_settings(replace(shared, student=student), grid_values), shared.method
            )
            name = prefix + method_name + _format_suffix(grid_values, uses_teacher)
            has_self_training = SELF_TRAINING in method_settings and uses_teacher
            variants[name] = ComparisonVariant(
                name,
                prefix + method_name + _format_suffix(grid[0], uses_teacher) if settings.vary else first_name,
                prefix + SELF_TRAINING + _format_suffix(grid_values, False) if has_self_training else None,
                [replace(varied, seed=seed) for seed in seeds],
                apply_to_run(run, shapes, replace(varied, task=task), grid_values) if uses_teacher else run,
            )
    for variant in variants.values():
        validate_student_run(variant.stage_run, shapes, variant.runs[0])
    return list(variants.values())


def _format_suffix(grid_values: Sequence[GridValue], uses_teacher: bool) -> str:
    """Return the end of a variant's name. Upstream values are omitted without a teacher, so such variants merge."""
    return "".join(f" {entry.name}={entry.value}" for entry in grid_values if uses_teacher or not entry.is_upstream)


def _resolve_split(shapes: Artifact, settings: CompareSettings) -> str:
    split = settings.split or ("val" if shapes.summary.get("val") else "test")
    if settings.vary and split != "val":
        raise InputError("--vary chooses a setting, which the test split must not do: import with --val-fraction 0.2")
    if not shapes.summary.get(split):
        raise InputError(f"{shapes.name} has no {split} shapes to compare the methods on")
    return split


def _list_method_settings(shapes: Artifact, settings: CompareSettings, task: str) -> dict[str, DistillSettings]:
    """Return each method's settings by name. With unlabelled shapes, the baseline also gets a self-training entry."""
    shared = DistillSettings(**{entry.name: getattr(settings, entry.name) for entry in fields(StudentTaskSettings)})
    method_settings = {method: _make_method_settings(shared, method) for method in settings.methods}
    has_unlabelled = settings.unlabelled != UNLABELLED_NONE and bool(
        settings.unlabelled or shapes.info.unlabelled_train
    )
    if BASELINE_METHOD not in method_settings or not has_unlabelled:
        return method_settings
    baseline_settings = method_settings.pop(BASELINE_METHOD)
    rounds = resolve_student_recipe(replace(baseline_settings, task=task), 1, False).unlabelled.rounds
    return (
        {BASELINE_METHOD: replace(baseline_settings, unlabelled=UNLABELLED_NONE)}
        | ({SELF_TRAINING: baseline_settings} if rounds else {})
        | method_settings
    )


def _make_method_settings(shared: DistillSettings, method: str) -> DistillSettings:
    """Return `shared` for `method`, without the settings that only other methods use."""
    unused = {entry.name for entry in fields(DistillConfig)} if not METHODS[method].uses_teacher else set()
    if not METHODS[method].needs_masks:
        unused.add("random_view")
    overrides = {name: value for name, value in (shared.set or {}).items() if name.replace("-", "_") not in unused}
    flags = {entry.name: entry.default for entry in fields(shared) if entry.name in unused}
    return replace(shared, method=method, force=False, set=overrides or None, **flags)  # type: ignore[arg-type]


def run_command(run: StageRun, settings: CompareSettings) -> Artifact:
    variants = build_comparison_variants(run, settings)
    shapes = resolve_input_shapes(run)
    split = _resolve_split(shapes, settings)

    def get_scored_artifact(network: Artifact) -> Artifact:
        if network.summary.get("split") == split:
            return network
        student = network.settings.get("student")
        return evaluate_network(
            run.create_auxiliary_run(), network, EvalSettings(split=split, device=settings.device, student=student)
        )

    # Distilled runs go first, so that a teacher's failure is reported before the baselines are trained.
    distilled_first = sorted(variants, key=lambda variant: not METHODS[variant.runs[0].method].uses_teacher)
    models = {
        f"{variant.name} {run_settings.seed}": get_or_train_student(variant.stage_run, shapes, run_settings)
        for variant in distilled_first
        for run_settings in variant.runs
    }
    parents = {"shapes": shapes} | {role: get_scored_artifact(model) for role, model in models.items()}
    distilled = {model.parents["teacher"]["key"]: model for model in models.values() if "teacher" in model.parents}
    # With an upstream --vary, no single teacher describes the comparison.
    teacher = next(iter(distilled.values())).get_parent("teacher") if len(distilled) == 1 else None
    if teacher is not None and "accuracy" in teacher.summary and teacher.parents["shapes"]["key"] == shapes.key:
        parents["teacher"] = get_scored_artifact(teacher)
    hashed = {
        "student": ",".join(dict.fromkeys(model.settings["student"] for model in models.values())),
        "methods": [variant.name for variant in variants],
        "seeds": [run_settings.seed for run_settings in variants[0].runs],
        "split": split,
        "vary": dict(settings.vary or {}),
    }

    def build_artifact(workspace: Workspace) -> BuildResult:
        return build_comparison(workspace, parents, variants, split)

    return run.get_or_build(
        BuildPlan("report", "compare", VERSION, hashed, parents), build_artifact, force=settings.force
    )


def compute_paired_gain(scores: np.ndarray, baseline: np.ndarray) -> tuple[float, list[float] | None]:
    """The mean difference over paired seeds, and its 95% Student's t interval; one seed gives none."""
    from scipy import stats

    differences = scores - baseline
    gain = float(differences.mean())
    if len(differences) < 2:
        return round(gain, 2), None
    margin = float(stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences))
    return round(gain, 2), [round(gain - margin, 2), round(gain + margin, 2)]


def build_comparison(
    workspace: Workspace, parents: dict[str, Artifact], variants: Sequence[ComparisonVariant], split: str
) -> BuildResult:
    summaries = {
        variant.name: [parents[f"{variant.name} {run_settings.seed}"].summary for run_settings in variant.runs]
        for variant in variants
    }
    first_summary, baseline = summaries[variants[0].name][0], variants[0].baseline
    metric = "accuracy" if "accuracy" in first_summary else "instance_miou"
    scores = {name: np.array([summary[metric] for summary in runs]) for name, runs in summaries.items()}
    results: dict[str, dict[str, Any]] = {}
    for variant in variants:
        variant_scores = scores[variant.name]
        std = round(float(variant_scores.std(ddof=1)), 2) if len(variant_scores) > 1 else None
        result = results[variant.name] = {
            "scores": variant_scores.tolist(),
            "mean": round(float(variant_scores.mean()), 2),
            "spread": std,
        }
        if variant.name != variant.baseline:
            result["baseline"] = variant.baseline
            result["gain"], result["interval"] = compute_paired_gain(variant_scores, scores[variant.baseline])
        if variant.self_training:
            gain, interval = compute_paired_gain(variant_scores, scores[variant.self_training])
            result["over_self_training"] = {"gain": gain, "interval": interval}
    summary = {
        "metric": metric,
        "split": split,
        "n": first_summary["n"],
        "seeds": len(variants[0].runs),
        "baseline": baseline,
    }
    if metric == "accuracy" and "teacher" in parents:
        summary["teacher_accuracy"] = parents["teacher"].summary["accuracy"]
        if not METHODS[next(variant for variant in variants if variant.name == baseline).runs[0].method].uses_teacher:
            summary["teacher_is_better"] = summary["teacher_accuracy"] > results[baseline]["mean"]
    _plot_comparison(workspace.output_directory / "compare.png", scores, summary)
    return BuildResult(summary | {"methods": results})


def _plot_comparison(path: Path, scores: dict[str, np.ndarray], summary: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    column_width = max(1.2, 0.09 * max(len(word) for name in scores for word in name.split()))  # inches
    figure = Figure(figsize=(2.5 + column_width * len(scores), 4), layout="constrained")
    axes = figure.subplots()
    table = np.stack(list(scores.values()))
    seed_lines = axes.plot(list(scores), table, "o-", color="0.65", linewidth=0.8, markersize=4)
    seed_lines[0].set_label("one seed")
    axes.plot(list(scores), table.mean(1), "_", color="C0", markersize=36, markeredgewidth=3, label="mean")
    if "teacher_accuracy" in summary:
        axes.axhline(summary["teacher_accuracy"], color="C1", linestyle="--", label="teacher")
    axes.set(ylabel=f"{summary['split']} {summary['metric'].replace('_', ' ')} (%)", xmargin=0.3)
    axes.set_xticks(range(len(scores)), [name.replace(" ", "\n") for name in scores], parse_math=False)
    axes.legend(frameon=False, markerscale=0.5)
    figure.savefig(path, dpi=130)
