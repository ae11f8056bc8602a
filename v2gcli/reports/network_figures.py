"""Figures of teachers, models and reports: training curves, scores and example predictions."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from v2gcli.rendering.colours import build_part_legend
from v2gcli.reports.charts import MAX_CHART_CLASSES, BarChart, ConfusionMatrixChart, GainChart, ImagePanel, LineChart
from v2gcli.reports.data_figures import add_projection, read_stored_view
from v2gcli.reports.figure import FigureSpec, Gallery, Thumbnail
from v2gcli.reports.results import read_training_curves
from v2gcli.reports.shape_images import ShapeViewer, convert_view_to_rgb, select_stratified_indices
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import read_json
from v2gcli.store.model_config import SCORES_FILE, StudentModelConfig, TeacherModelConfig
from v2gcli.store.shapes import NO_LABEL

if TYPE_CHECKING:
    from v2gcli.reports.prediction_figures import ImagePredictionRenderer, PointPredictionRenderer


def add_classification_panels(figure_spec: FigureSpec, scores: dict[str, Any]) -> None:
    figure_spec.panels.append(_build_confusion_chart(scores))
    with figure_spec.skip_on_input_error("the mistakes"):
        _add_misclassification_gallery(figure_spec, scores)


def _build_confusion_chart(scores: dict[str, Any]) -> ConfusionMatrixChart:
    counts, classes = np.array(scores["confusion"]), scores["classes"]
    error_counts = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CHART_CLASSES])
    title = f"Confusion on {scores['n']:,} {scores['split']} shapes"
    if len(shown) < len(classes):
        title += f": the {len(shown)} most confused of {len(classes):,} classes"
    return ConfusionMatrixChart(
        title, [classes[label] for label in shown], counts[np.ix_(shown, shown)], counts.sum(1)[shown]
    )


def _rank_misclassifications(scores: dict[str, Any]) -> tuple[str, list[int]]:
    """Return a description of the order, and the positions of the errors in `scores` in that order."""
    pairs = list(zip(scores["truth"], scores["predicted"], strict=True))
    errors = [position for position, (true, predicted) in enumerate(pairs) if true != predicted]
    if scores["confidence"] is not None:
        return "the most confident first", sorted(errors, key=lambda position: -scores["confidence"][position])
    # An SVM gives no confidence. Order the errors round-robin over the (true, predicted) pairs.
    totals, occurrences, sort_keys = Counter(pairs), Counter[tuple[int, int]](), {}
    for position in errors:
        occurrences[pairs[position]] += 1
        sort_keys[position] = occurrences[pairs[position]], -totals[pairs[position]]
    return "the commonest kinds first", sorted(errors, key=sort_keys.__getitem__)


def _add_misclassification_gallery(figure_spec: FigureSpec, scores: dict[str, Any]) -> None:
    order, errors = _rank_misclassifications(scores)
    positions = errors[: figure_spec.gallery_size or 16]
    title = f"{len(positions)} of {len(errors):,} mistakes (true → predicted), {order}"
    if not errors:
        if scores["confidence"] is None:
            return
        positions = np.argsort(scores["confidence"], kind="stable")[: figure_spec.gallery_size or 8].tolist()
        title = "No mistakes; the least confident predictions (true → predicted)"
    viewer, views = ShapeViewer(figure_spec.get_verified_parent("shapes")), None
    if "views" in figure_spec.artifact.parents and "model" not in figure_spec.artifact.parents:
        with figure_spec.skip_on_input_error("the teacher's images"):
            views = figure_spec.get_verified_parent("views")
    thumbnails = []
    for position in positions:
        index = scores["rows"][position]
        image = (
            convert_view_to_rgb(read_stored_view(views, index))
            if views
            else viewer.render_image(index, ignore_parts=True)
        )
        true, predicted = (scores["classes"][scores[column][position]] for column in ("truth", "predicted"))
        confidence = "" if scores["confidence"] is None else f"{scores['confidence'][position]:.0%}, "
        thumbnails.append(Thumbnail(index, [image], f"{true} → {predicted}", confidence + viewer.get_file_name(index)))
    figure_spec.panels.append(Gallery(title, thumbnails))


_PRETEXT_IMAGE_TITLES = {"type": "predicted type", "instance": "instance embedding", "recon": "reconstruction"}


def add_network_panels(figure_spec: FigureSpec) -> None:
    network = figure_spec.artifact
    if network.summary.get("frozen"):
        _add_feature_extractor_panels(figure_spec)
        return
    if (curves := read_training_curves(network)) is not None:
        figure_spec.panels += [LineChart(title, series) for title, series in curves.items()]
        if not curves:
            figure_spec.warnings.append("Not shown: training curves. It was trained for no epochs.")
    task = network.summary["task"]
    if task == "pretrain":
        with figure_spec.skip_on_input_error("the model's predictions"):
            _add_pretext_gallery(figure_spec)
    elif (network.path / SCORES_FILE).exists() and figure_spec.input_shapes is None:
        add_score_panels(figure_spec, read_json(network.path / SCORES_FILE))
    elif task == "recon":
        with figure_spec.skip_on_input_error("input beside output"):
            _add_reconstruction_gallery(figure_spec, None)
    else:
        figure_spec.warnings.append(
            "Not shown: scores. Its shapes have no validation or test split; try `v2g eval --on`."
        )
        if task == "partseg":
            with figure_spec.skip_on_input_error("truth beside prediction"):
                _add_segmentation_galleries(figure_spec, None)
        elif network.kind == "teacher" and "activations" in network.parents:
            _add_feature_extractor_panels(figure_spec)


def add_score_panels(figure_spec: FigureSpec, scores: dict[str, Any]) -> None:
    """Add the panels for the stored `scores` of a network or a report."""
    if "confusion" in scores:
        add_classification_panels(figure_spec, scores)
    elif "iou" in scores:
        by_class = scores["by_class"]
        lowest = set(sorted(by_class, key=lambda name: by_class[name]["miou"])[:MAX_CHART_CLASSES])
        names = [name for name in by_class if name in lowest]
        title = "Score by category" + (f": the {len(names)} lowest" if len(names) < len(by_class) else "")
        figure_spec.panels.append(
            BarChart(title, names, {f"{scores['split']} mIoU": [by_class[name]["miou"] for name in names]})
        )
        with figure_spec.skip_on_input_error("truth beside prediction"):
            _add_segmentation_galleries(figure_spec, scores)
    else:
        with figure_spec.skip_on_input_error("input beside output"):
            _add_reconstruction_gallery(figure_spec, scores)


def _get_network_artifact(figure_spec: FigureSpec) -> Artifact:
    artifact = figure_spec.artifact
    return (
        figure_spec.get_verified_parent("model" if "model" in artifact.parents else "teacher")
        if artifact.kind == "report"
        else artifact
    )


def _create_prediction_renderer(
    figure_spec: FigureSpec, viewer: ShapeViewer
) -> "PointPredictionRenderer | ImagePredictionRenderer":
    from v2gcli.reports.prediction_figures import ImagePredictionRenderer, PointPredictionRenderer

    network = _get_network_artifact(figure_spec)
    return (PointPredictionRenderer if network.kind == "model" else ImagePredictionRenderer)(
        figure_spec, network, viewer
    )


def _list_held_out_samples(viewer: ShapeViewer, *, labelled: bool = False) -> dict[str, Any]:
    """List the shapes of the display split in the format of stored scores, for a network that has none."""
    indices = viewer.table.get_split_indices(viewer.get_display_split())
    indices = indices[viewer.table.labels[indices] != NO_LABEL] if labelled else indices
    return viewer.table.get_sample_metadata(indices) | {"split": viewer.get_display_split()}


def _add_segmentation_galleries(figure_spec: FigureSpec, scores: dict[str, Any] | None) -> None:
    viewer, network = ShapeViewer(figure_spec.get_verified_parent("shapes")), _get_network_artifact(figure_spec)
    model_config = (StudentModelConfig if network.kind == "model" else TeacherModelConfig).read(network.path)
    renderer = _create_prediction_renderer(figure_spec, viewer)
    scores = scores or _list_held_out_samples(viewer, labelled=True)
    columns = "Truth beside prediction" if network.kind == "model" else "A view, its truth and its prediction"
    selections = {
        f"{columns}, on {scores['split']} shapes": select_stratified_indices(
            np.array(scores["truth"]), figure_spec.gallery_size or 12
        )
    }
    if "iou" in scores:
        column_count = 4 if network.kind == "model" else 3
        selections["The lowest scores"] = np.argsort(scores["iou"], kind="stable")[
            : min(column_count, figure_spec.gallery_size or column_count)
        ]
    for title, positions in selections.items():
        thumbnails = []
        for position in positions:
            index = scores["rows"][position]
            caption_suffix = f"mIoU {100 * scores['iou'][position]:.1f}" if "iou" in scores else ""
            thumbnails.append(
                viewer.make_thumbnail(
                    index, renderer.render_segmentation(index, scores["truth"][position]), caption_suffix
                )
            )
        legend = build_part_legend(
            model_config.parts, {model_config.classes[scores["truth"][position]] for position in positions}
        )
        figure_spec.panels.append(Gallery(title, thumbnails, legend))


def _add_reconstruction_gallery(figure_spec: FigureSpec, scores: dict[str, Any] | None) -> None:
    viewer = ShapeViewer(figure_spec.input_shapes or figure_spec.get_verified_parent("shapes"))
    renderer, scores = _create_prediction_renderer(figure_spec, viewer), scores or _list_held_out_samples(viewer)
    error, thumbnails = next((name for name in ("chamfer", "pixel_error") if name in scores), None), []
    for position in select_stratified_indices(viewer.table.labels[scores["rows"]], figure_spec.gallery_size or 12):
        index = scores["rows"][position]
        caption_suffix = f"{error.replace('_', ' ')} {scores[error][position]:.3f}" if error else ""
        thumbnails.append(viewer.make_thumbnail(index, renderer.render_reconstruction(index), caption_suffix))
    figure_spec.panels.append(Gallery(f"Input beside output, on {scores['split']} shapes", thumbnails))


def _add_pretext_gallery(figure_spec: FigureSpec) -> None:
    """Primitive3D, Fig. 3."""
    from v2gcli.reports.prediction_figures import PointPredictionRenderer

    model, shapes = figure_spec.artifact, figure_spec.input_shapes
    if shapes is None and "target" in model.parents:
        with figure_spec.skip_on_input_error("the target's shapes"):
            shapes = figure_spec.get_verified_parent("target")
    viewer = ShapeViewer(shapes or figure_spec.get_verified_parent("shapes"))
    model_config = StudentModelConfig.read(model.path)
    renderer = PointPredictionRenderer(figure_spec, model, viewer)
    thumbnails = [
        viewer.make_thumbnail(index, *renderer.render_pretext_outputs(index))
        for index in viewer.select_samples(viewer.get_display_split(), figure_spec.gallery_size or 12)
    ]
    columns = ", ".join(
        ["Input", *(name for task, name in _PRETEXT_IMAGE_TITLES.items() if task in model_config.pretext)]
    )
    legend = build_part_legend(model_config.parts) if "type" in model_config.pretext else ()
    figure_spec.panels.append(Gallery(f"{columns}; on {viewer.get_display_split()} shapes", thumbnails, legend))


def _add_feature_extractor_panels(figure_spec: FigureSpec) -> None:
    """Add the input images and the embeddings of a teacher that has no curves or scores."""
    with figure_spec.skip_on_input_error("the teacher's images"):
        viewer, views = ShapeViewer(figure_spec.get_verified_parent("shapes")), figure_spec.get_verified_parent("views")
        indices = viewer.select_samples(viewer.get_display_split(), figure_spec.gallery_size or 16)
        thumbnails = [
            viewer.make_thumbnail(index, [convert_view_to_rgb(read_stored_view(views, index))]) for index in indices
        ]
        figure_spec.panels.append(
            Gallery(f"What the frozen backbone sees of {viewer.get_display_split()} shapes", thumbnails)
        )
    stored = figure_spec.run.store.list_artifacts("descriptors")
    embeddings = [artifact for artifact in stored if artifact.parents["teacher"]["key"] == figure_spec.artifact.key]
    if not embeddings:
        figure_spec.warnings.append("Not shown: its descriptors. `v2g extract-teacher-feats` makes them.")
        return
    with figure_spec.skip_on_input_error("its descriptors"):
        figure_spec.run.store.verify_artifact(embeddings[0])
        add_projection(figure_spec, embeddings[0])


def add_report_panels(figure_spec: FigureSpec) -> None:
    if figure_spec.artifact.stage == "compare":
        _add_comparison(figure_spec)
        return
    scores = read_json(figure_spec.artifact.path / SCORES_FILE)
    if "untrained" in scores:
        encoders = {"trained": scores, "untrained": scores["untrained"]}
        series = {
            f"{name} encoder": [encoder_scores["accuracy"], encoder_scores["class_accuracy"]]
            for name, encoder_scores in encoders.items()
        }
        figure_spec.panels.append(BarChart("A linear SVM's scores", ["accuracy", "class accuracy"], series))
    if "robustness" in scores:
        cases = {"clean": scores["accuracy"]} | scores["robustness"]
        figure_spec.panels.append(
            BarChart("Robustness", list(cases), {f"{scores['split']} accuracy": list(cases.values())})
        )
    add_score_panels(figure_spec, scores)


def _add_comparison(figure_spec: FigureSpec) -> None:
    summary = figure_spec.artifact.summary
    with Image.open(figure_spec.artifact.path / "compare.png") as plot:
        resized = plot.convert("RGB").resize((plot.width * 4 // 5, plot.height * 4 // 5), Image.Resampling.LANCZOS)
    figure_spec.panels.append(ImagePanel("Each seed's score", np.asarray(resized)))
    gains_by_baseline: dict[str, dict[str, tuple[float, list[float] | None]]] = {}
    for name, method in summary["methods"].items():
        if "gain" in method:
            gains = gains_by_baseline.setdefault(method.get("baseline", summary["baseline"]), {})
            gains[name] = method["gain"], method["interval"]
    for baseline, gains in gains_by_baseline.items():
        figure_spec.panels.append(GainChart(f"Gain over {baseline}, with its 95% interval", gains))
