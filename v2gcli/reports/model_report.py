"""`report`: the values of each section of the page, and their assembly."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from v2gcli.config.fields import InputPath
from v2gcli.config.settings import ReportSettings
from v2gcli.datasets.inputs import StageInputs
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.reports import results as statistics
from v2gcli.reports.html import save_page, validate_output_path
from v2gcli.reports.previews import render_stored_thumbnails
from v2gcli.reports.provenance import ReproductionScript
from v2gcli.reports.results import (
    EvaluationResult,
    find_baseline_and_teacher_results,
    find_dataset_name,
    find_root_shapes,
    load_evaluation_result,
    read_training_curves,
)
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.shapes import NO_LABEL, SPLITS, TEST, ShapesReader
from v2gcli.store.store import Store

MAX_REPORT_CLASSES, MAX_REPORT_IMAGES = 50, 2000
_WORST_SEGMENTATION_COUNT, _TOP_CONFUSION_COUNT, _WEAKEST_CLASS_COUNT = 36, 8, 3
# The correct predictions that get a thumbnail: at least this many in all, and in each class.
_CORRECT_IMAGE_COUNT, _CORRECT_IMAGES_PER_CLASS = 300, 12
_CONFIDENCE_THRESHOLDS = (0.5, 0.7, 0.9)
Section = dict[str, Any]


def build_data_section(store: Store, shapes: Artifact, results: list[EvaluationResult]) -> Section:
    """Counts by class: of each split if one of `results` was fitted to `shapes`, else of the scored shapes."""
    table, info, root_shapes = ShapesReader(shapes.path).table, shapes.info, find_root_shapes(shapes)
    labelled = table.labels != NO_LABEL
    counts = np.zeros((len(info.classes), len(SPLITS)), int)
    np.add.at(counts, (table.labels[labelled], table.splits[labelled]), 1)
    totals = dict(zip(SPLITS, counts.sum(0).tolist(), strict=True))
    class_sizes, test_counts = counts.sum(1), counts[:, TEST]
    test_percentages = (100 * test_counts[class_sizes > 0] / class_sizes[class_sizes > 0]).tolist()
    scored_count = None
    if not any(result.was_fitted_to(shapes) for result in results):
        is_scored = np.zeros(len(table), bool)
        for result in results:
            if result.shapes is not None and result.shapes.key == shapes.key:
                is_scored[result.scores["rows"]] = True
        scored_count = int(is_scored.sum())
        counts = np.column_stack([np.bincount(table.labels[is_scored & labelled], minlength=len(counts)), class_sizes])
    return {
        "name": find_dataset_name(store, shapes),
        "scored_count": scored_count,
        "test_percentages": test_percentages,
        "info": info,
        "summary": root_shapes.summary | shapes.summary,
        "totals": totals,
        "unlabelled": int(np.sum(~labelled)),
        "classes": dict(zip(info.classes, counts.tolist(), strict=True)),
    }


def build_score_row(result: EvaluationResult) -> Section:
    sample_scores = result.sample_scores
    overall = (
        statistics.estimate_proportion(sample_scores.sum(), len(sample_scores))
        if result.is_classification
        else statistics.estimate_mean(sample_scores)
    )
    return {
        "result": result,
        "overall": overall,
        "by_class": statistics.estimate_class_mean(sample_scores, np.array(result.scores["truth"])),
    }


def build_detail_section(store: Store, result: EvaluationResult, result_index: int) -> Section:
    curves = result.network and read_training_curves(result.network)
    section = {
        "result": result,
        "overview": format_overview(store, result),
        "weakest": find_weakest_classes(result.get_class_names("truth"), result.sample_scores),
        "curves": list(filter(None, (build_line_chart(title, series) for title, series in (curves or {}).items()))),
        "robustness": result.artifact.summary.get("robustness"),
    }
    if result.is_classification:
        return section | _build_classification_section(result, result_index)
    return section | _build_segmentation_section(result)


def format_overview(store: Store, result: EvaluationResult) -> str:
    """Describe what the network does and how it was trained, in sentences that follow its name."""
    classes, network = result.scores["classes"], result.network
    class_names = format_truncated_list(classes, 6)
    if result.is_classification:
        text = f"sorts 3D shapes into {len(classes):,} classes: {class_names}."
    else:
        text = f"labels the parts of 3D shapes: {class_names}."
    if network is None:
        return text
    settings, shapes = network.settings, network.find_parent("shapes")
    if network.kind == "teacher":
        text += f" It is a neural network that reads rendered images ({settings['backbone']})"
    else:
        text += f" It is a neural network that reads point clouds ({settings['student']})"
    text += f", trained on {network.manifest['run']['finished'][:10]}"
    if shapes is not None:
        count = shapes.info.labelled_train or shapes.info.train
        noun = "labelled shapes" if shapes.info.labelled_train else "shapes"
        text += f" with {count:,} {noun} from {find_dataset_name(store, shapes)}"
    if network.kind == "model" and (
        teacher := network.find_parent("teacher") if "teacher" in network.parents else None
    ):
        text += f", and guided by an image network ({teacher.settings['backbone']}), its teacher"
    if result.artifact.stage == "eval-svm":
        text += ". A linear classifier (SVM) was then fitted to its features"
    return text + "."


def find_weakest_classes(truth: list[str], sample_scores: np.ndarray) -> dict[str, tuple[int, float]]:
    """Return the shape count and the percentage score of the lowest few classes that are below the overall score."""
    names, labels, counts = np.unique(truth, return_inverse=True, return_counts=True)
    means = np.bincount(labels, sample_scores) / counts
    return {
        str(names[label]): (int(counts[label]), 100 * float(means[label]))
        for label in np.lexsort([-counts, means])[:_WEAKEST_CLASS_COUNT]
        if means[label] < sample_scores.mean() - 1e-9
    }


def build_line_chart(title: str, series: dict[str, dict[int, float]]) -> Section | None:
    """Return the ticks and the points of curves by epoch, as fractions of the axes. None if no value is finite."""
    curves = {
        name: [(epoch, value) for epoch, value in values.items() if value is not None and np.isfinite(value)]
        for name, values in series.items()
    }
    points = np.array([point for curve in curves.values() for point in curve])
    if not len(points):
        return None
    (first_epoch, low), (last_epoch, high) = points.min(0), points.max(0)
    y_ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(*((low, high) if high > low else (0, high or 1)))
    x_ticks = MaxNLocator(8, steps=[1, 2, 5, 10], integer=True).tick_values(0, last_epoch)
    origin, spans = np.array([first_epoch, y_ticks[0]]), np.array([max(last_epoch - first_epoch, 1), np.ptp(y_ticks)])
    return {
        "title": title,
        "x_ticks": [((x - origin[0]) / spans[0], f"{x:g}") for x in x_ticks if first_epoch <= x <= last_epoch],
        "y_ticks": [((y - origin[1]) / spans[1], f"{y:g}") for y in y_ticks],
        "series": {name: ((curve - origin) / spans).tolist() for name, curve in curves.items() if curve},
    }


def list_confusion_samples(result: EvaluationResult) -> Section:
    """Return every scored shape for report.js, the least confident first.

    Some correct predictions of each class get an image. Those of the errors are in the gallery of mistakes.
    """
    scores = result.scores
    confidence = scores["confidence"] or [None] * len(scores["truth"])
    positions = sorted(range(len(confidence)), key=lambda position: confidence[position] or 0)
    class_counts, ranks = Counter[int](), {}
    for position in positions:
        if result.sample_scores[position]:
            class_counts[scores["truth"][position]] += 1
            ranks[position] = class_counts[scores["truth"][position]]
    image_count = min(max(_CORRECT_IMAGE_COUNT, _CORRECT_IMAGES_PER_CLASS * len(class_counts)), MAX_REPORT_IMAGES)
    indices = [scores["rows"][position] for position in sorted(ranks, key=ranks.__getitem__)[:image_count]]
    images = render_stored_thumbnails(result.shapes, indices) if result.shapes else {}
    samples = [
        {
            "position": position,
            "name": scores["names"][position],
            "truth": scores["truth"][position],
            "predicted": scores["predicted"][position],
            "confidence": confidence[position],
            "image": images.get(scores["rows"][position]),
        }
        for position in positions
    ]
    return {"classes": scores["classes"], "samples": samples}


def _build_classification_section(result: EvaluationResult, result_index: int) -> Section:
    scores, names = result.scores, result.scores["classes"]
    counts = np.array(scores["confusion"])
    truth = result.get_class_names("truth")
    predicted = result.get_class_names("predicted")
    correct_counts, true_counts, predicted_counts = counts.diagonal(), counts.sum(1), counts.sum(0)
    shown = np.sort(np.argsort(2 * correct_counts - true_counts - predicted_counts, kind="stable")[:MAX_REPORT_CLASSES])
    errors = np.flatnonzero(result.sample_scores == 0)
    confidence = scores["confidence"] and np.array(scores["confidence"])
    section: Section = {
        "classes": [
            (
                name,
                count,
                statistics.estimate_proportion(correct_count, predicted_count),
                statistics.estimate_proportion(correct_count, count),
            )
            for name, correct_count, count, predicted_count in zip(
                names, correct_counts, true_counts, predicted_counts, strict=True
            )
        ],
        "confusion": [(int(label), names[label], counts[label, shown].tolist(), true_counts[label]) for label in shown],
        "top_confusions": Counter((truth[position], predicted[position]) for position in errors).most_common(
            _TOP_CONFUSION_COUNT
        ),
        "calibration": None,
        "rejections": result.artifact.summary if "unknown" in result.artifact.summary else None,
    }
    if confidence is not None:
        errors = errors[np.argsort(-confidence[errors], kind="stable")]
        bins, error = statistics.compute_calibration(confidence, result.sample_scores)
        confident_scores = {
            100 * threshold: result.sample_scores[confidence >= threshold] for threshold in _CONFIDENCE_THRESHOLDS
        }
        thresholds = [
            (
                threshold,
                100 * len(is_correct) / len(truth),
                statistics.estimate_proportion(is_correct.sum(), len(is_correct)),
            )
            for threshold, is_correct in confident_scores.items()
        ]
        section["calibration"] = {
            "bins": bins,
            "error": error,
            "thresholds": thresholds,
            "confidence": 100 * confidence.mean(),
        }
    captions = {
        position: (
            f"{truth[position]} → {predicted[position]}",
            "" if confidence is None else f"{confidence[position]:.0%} confident",
        )
        for position in errors.tolist()
    }
    return section | {"gallery": _build_gallery_section(result, captions, f"sample-{result_index}-")}


def _build_segmentation_section(result: EvaluationResult) -> Section:
    truth, ious = np.array(result.get_class_names("truth")), result.sample_scores
    worst = np.argsort(ious, kind="stable")[:_WORST_SEGMENTATION_COUNT].tolist()
    return {
        "classes": [
            (name, np.sum(truth == name), statistics.estimate_mean(ious[truth == name])) for name in np.unique(truth)
        ],
        "gallery": _build_gallery_section(
            result, {position: (f"mIoU {100 * ious[position]:.1f}", truth[position]) for position in worst}
        ),
    }


def build_change_section(
    before: EvaluationResult, after: EvaluationResult, *, include_galleries: bool
) -> Section | None:
    """Compare two results on the shapes that both scored under the same label. Return None if there are none."""
    if before.is_classification != after.is_classification:
        return None
    positions = {identity: position for position, identity in enumerate(_list_sample_identities(before))}
    pairs = [
        (positions[identity], position)
        for position, identity in enumerate(_list_sample_identities(after))
        if identity in positions
    ]
    if not pairs:
        return None
    old, new = before.sample_scores[[pair[0] for pair in pairs]], after.sample_scores[[pair[1] for pair in pairs]]
    change = (
        statistics.estimate_paired_change(old, new)
        if after.is_classification
        else statistics.estimate_mean(new - old, lower_bound=-1)
    )
    section: Section = {"before": before, "after": after, "shapes": len(pairs), "change": change, "galleries": {}}
    if include_galleries and after.is_classification:
        truth = after.get_class_names("truth")
        old_classes = before.get_class_names("predicted")
        new_classes = after.get_class_names("predicted")
        kinds: dict[str, dict] = {"Now right": {}, "Now wrong": {}, "Wrong in another way": {}}
        for first, second in pairs:
            if old_classes[first] != new_classes[second]:
                kind = {new_classes[second]: "Now right", old_classes[first]: "Now wrong"}.get(
                    truth[second], "Wrong in another way"
                )
                kinds[kind][second] = f"{old_classes[first]} → {new_classes[second]}", f"labelled {truth[second]}"
        section["galleries"] = {kind: _build_gallery_section(after, captions) for kind, captions in kinds.items()}
    return section


def _list_sample_identities(result: EvaluationResult) -> list[tuple[str, str]]:
    """Return each scored shape's digest, or its name if the shapes were deleted, with its class."""
    names = result.scores["names"]
    if result.shapes is not None:
        digests, occurrences = ShapesReader(result.shapes.path).table.digests, Counter[str]()
        names = []
        for digest in (digests[index] for index in result.scores["rows"]):
            occurrences[digest] += 1
            names.append(f"{digest} {occurrences[digest]}")
    return list(zip(names, result.get_class_names("truth"), strict=True))


def _build_gallery_section(
    result: EvaluationResult, captions: dict[int, tuple[str, str]], id_prefix: str = ""
) -> Section:
    """`captions` maps a position in the scores to a title and a subtitle. With `id_prefix`, each image has an id."""
    indices = {position: result.scores["rows"][position] for position in list(captions)[:MAX_REPORT_IMAGES]}
    images = render_stored_thumbnails(result.shapes, indices.values()) if result.shapes else {}
    figures = [
        (
            images.get(index),
            id_prefix and f"{id_prefix}{position}",
            result.scores["names"][position],
            *captions[position],
        )
        for position, index in indices.items()
    ]
    return {"total": len(captions), "figures": figures}


MAX_REPORT_ARTIFACTS = 8


def write_report(named_inputs: Sequence[tuple[InputPath, StageInputs]], settings: ReportSettings) -> Path:
    """Write the report, and return its path.

    Args:
        named_inputs: each command-line argument with its resolved inputs, of which the last artifact is reported.
    """
    if not 0 < len(named_inputs) <= MAX_REPORT_ARTIFACTS:
        raise InputError(f"name 1 to {MAX_REPORT_ARTIFACTS} models, teachers or reports; `v2g table` lists more")
    run = StageRun(settings, StageInputs())
    output_path = validate_output_path(run, settings.out, settings.force, (".html",))
    assert output_path is not None
    named = _assign_display_names(
        run.store,
        [
            (argument, StageRun(settings, inputs).get_primary_input("model", "teacher", "report"))
            for argument, inputs in named_inputs
        ],
    )
    comparisons = [artifact for artifact in named.values() if artifact.stage == "compare"]
    results = [
        load_evaluation_result(artifact, name) for name, artifact in named.items() if artifact.stage != "compare"
    ]
    results = results or [_load_first_run_result(comparisons[0])]
    keys = {result.artifact.key for result in results}
    references = [
        (
            result,
            [other for other in find_baseline_and_teacher_results(run.store, result) if other.artifact.key not in keys],
        )
        for result in results
    ]
    others = list({other.artifact.key: other for _, related in references for other in related}.values())
    gains = (
        build_change_section(other, result, include_galleries=False)
        for result, related in references
        for other in related
    )
    changes = [(*pair, build_change_section(*pair, include_galleries=True)) for pair in pairwise(results)]
    datasets = [_find_training_shapes(result) for result in results] + [result.shapes for result in results]
    script = ReproductionScript(run.store)
    for artifact in [*named.values(), *(other.artifact for other in others)]:
        script.add_artifact(artifact)
    save_page(
        output_path,
        "report.html",
        scores=[build_score_row(result) for result in [*results, *others]],
        gains=list(filter(None, gains)),
        lacks_baseline=not comparisons and _is_baseline_missing([*results, *others]),
        comparisons=[comparison.summary for comparison in comparisons],
        changes=changes,
        data=[list_confusion_samples(result) if result.is_classification else None for result in results],
        datasets=[
            build_data_section(run.store, shapes, results)
            for shapes in {shapes.key: shapes for shapes in datasets if shapes}.values()
        ],
        details=[build_detail_section(run.store, result, index) for index, result in enumerate(results)],
        commands=script.lines,
    )
    return output_path


def _assign_display_names(store: Store, primary_inputs: list[tuple[InputPath, Artifact]]) -> dict[str, Artifact]:
    """Name each artifact by the stem of its stream or bundle, and else by its network and its training data."""
    named: dict[str, Artifact] = {}
    for argument, artifact in {artifact.key: (argument, artifact) for argument, artifact in primary_inputs}.values():
        path = Path(argument)
        stem = path.stem if path.suffix in (".jsonl", ".zip") else _format_network_name(store, artifact)
        names = (f"{stem} ({number})" if number > 1 else stem for number in range(1, len(named) + 2))
        named[next(name for name in names if name not in named)] = artifact
    return named


def _format_network_name(store: Store, artifact: Artifact) -> str:
    network = None if artifact.stage == "compare" else statistics.find_scored_network(artifact)
    if network is None:
        return "the model"
    name = f"{network.settings['student']} model" if network.kind == "model" else "image teacher"
    shapes = network.find_parent("shapes")
    return f"{name} of {find_dataset_name(store, shapes)}" if shapes else name


def _load_first_run_result(comparison: Artifact) -> EvaluationResult:
    """Load the last method's first seed, so that the report of a comparison also has example errors."""
    method, seed = comparison.settings["methods"][-1], comparison.settings["seeds"][0]
    return load_evaluation_result(comparison.get_parent(f"{method} {seed}"), f"{method}, seed {seed}")


def _find_training_shapes(result: EvaluationResult) -> Artifact | None:
    shapes = result.network and result.network.find_parent("shapes")
    return shapes if shapes and shapes.info.labelled_train else None


def _is_baseline_missing(results: list[EvaluationResult]) -> bool:
    models = [result.network for result in results if result.network and result.network.stage == "distill"]
    return bool(models) and all("teacher" in model.parents for model in models)
