import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from tests.reports.helpers import (
    compose_test_figure,
    copy_artifacts,
    filter_panels,
    get_gallery_indices,
    read_stored_array,
)
from tests.support import BACKBONE, QUICK_TEACHER, write_dataset
from v2gcli import InputError
from v2gcli.evaluation.metrics import compute_classification_scores
from v2gcli.rendering.colours import BACKGROUND_COLOUR, get_part_colours
from v2gcli.reports.charts import MAX_CHART_CLASSES, BarChart, ConfusionMatrixChart, GainChart, LineChart, ScatterChart
from v2gcli.reports.figure import Gallery
from v2gcli.reports.network_figures import (
    _add_misclassification_gallery,
    _build_confusion_chart,
    _rank_misclassifications,
)
from v2gcli.reports.prediction_figures import map_embeddings_to_colours
from v2gcli.reports.shape_images import ShapeViewer, render_cloud_image
from v2gcli.store.files import read_json
from v2gcli.store.shapes import ShapesReader
from v2gcli.training.model_wrapper import StudentWrapper

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def with_val(tiny):
    return tiny.run_stage("import_shapes", tiny.shapes, val_fraction=0.5)


@pytest.fixture(scope="module")
def undertrained_model(tiny, with_val):
    return tiny.run_stage(
        "distill",
        with_val,
        method="none",
        init="none",
        epochs=2,
        set={"learning_rate": 1e-6, "refit_penalty": 0},
        precision="float32",
    )


def run_model(model, shapes, rows):
    batch = {
        "points": read_stored_array(shapes, "points")[rows],
        "labels": ShapesReader(shapes.path).table.labels[rows],
    }
    with torch.no_grad():
        return StudentWrapper.from_directory(model.path, None).network(
            {k: torch.from_numpy(v) for k, v in batch.items()}
        )[0]


def test_the_worst_mistakes_are_the_most_confident_wrong_validation_shapes(undertrained_model, with_val):
    viewer = ShapeViewer(with_val)
    val = viewer.table.get_split_indices("val")
    confidence, predicted = (
        values.numpy() for values in run_model(undertrained_model, with_val, val).softmax(1).max(1)
    )
    errors = {val[position]: position for position in np.flatnonzero(predicted != viewer.table.labels[val])}
    figure_spec = compose_test_figure(undertrained_model, count=3)
    (gallery,), (confusion,) = filter_panels(figure_spec, Gallery), filter_panels(figure_spec, ConfusionMatrixChart)
    assert len(errors) > 3
    highest = np.sort(confidence[list(errors.values())])[::-1][:3]
    assert np.allclose([confidence[errors[row]] for row in get_gallery_indices(gallery)], highest, atol=1e-4)
    for thumbnail in gallery.thumbnails:
        assert thumbnail.caption == (
            f"{viewer.get_class_name(thumbnail.sample_index)} → "
            f"{viewer.classes[predicted[errors[thumbnail.sample_index]]]}"
        )
        assert np.array_equal(thumbnail.images[0], viewer.render_image(thumbnail.sample_index, ignore_parts=True))
    assert (confusion.counts.sum(), confusion.counts.trace()) == (len(val), len(val) - len(errors))


def test_mistakes_are_ranked_by_confidence_or_else_by_kind():
    scores = {"truth": [0, 2, 1, 1, 1, 0], "predicted": [0, 0, 2, 2, 2, 1]}
    assert _rank_misclassifications(scores | {"confidence": [1, 0.5, 0.6, 0.9, 0.4, 0.7]})[1] == [3, 5, 2, 1, 4]
    assert _rank_misclassifications(scores | {"confidence": None})[1] == [2, 1, 5, 3, 4]


def test_without_errors_the_least_confident_predictions_are_drawn(undertrained_model):
    figure_spec = compose_test_figure(undertrained_model, count=2)
    scores = read_json(undertrained_model.path / "scores.json")
    _add_misclassification_gallery(
        figure_spec, scores | {"predicted": scores["truth"], "confidence": np.linspace(1, 0.5, scores["n"])}
    )
    assert figure_spec.panels[-1].title.startswith("No mistakes")
    assert get_gallery_indices(figure_spec.panels[-1]) == scores["rows"][::-1][:2]


def test_with_no_held_out_shapes_the_heading_says_train(tiny, tmp_path):
    shapes = tiny.run_stage("import_shapes", write_dataset(tmp_path, train=2, test=0, parts=True), points=64, up="z")
    figure_spec = compose_test_figure(
        tiny.run_stage("distill", shapes, task="partseg", method="none", epochs=1), count=1
    )
    assert [gallery.title for gallery in filter_panels(figure_spec, Gallery)] == [
        "Truth beside prediction, on train shapes"
    ]
    assert "no validation or test split" in figure_spec.warnings[0]


def test_of_too_many_classes_the_most_confused_are_drawn():
    classes, truth = [f"c{number}" for number in range(200)], np.arange(200)
    scores = compute_classification_scores(truth, np.where(truth == 190, 150, truth), None, classes).details
    chart = _build_confusion_chart(scores | {"classes": classes, "n": 200, "split": "test"})
    assert len(chart.names) == MAX_CHART_CLASSES
    assert "of 200 classes" in chart.title
    assert chart.counts[chart.names.index("c190"), chart.names.index("c150")] == 1


def test_curves_follow_the_history(undertrained_model):
    history = read_json(undertrained_model.path / "history.json")
    loss, validation = filter_panels(compose_test_figure(undertrained_model, count=1), LineChart)
    assert loss.series["total"] == {1: history[0]["loss"], 2: history[1]["loss"]}
    assert validation.series["accuracy"][2] == undertrained_model.summary["accuracy"]


def test_missing_parents_omit_only_their_panels(undertrained_model, with_val, tiny, tmp_path):
    figure_spec = compose_test_figure(copy_artifacts(tmp_path, undertrained_model))
    assert [type(panel) for panel in figure_spec.panels] == [LineChart, LineChart, ConfusionMatrixChart]
    assert len(figure_spec.warnings) == 1
    assert f"{with_val.name}, which is gone" in figure_spec.warnings[0]
    assert [type(panel) for panel in compose_test_figure(copy_artifacts(tmp_path, tiny.part_model)).panels] == [
        LineChart,
        BarChart,
    ]


def test_a_teachers_errors_use_its_stored_views(tiny):
    teacher = tiny.run_stage("train_teacher", tiny.views, epochs=0, **QUICK_TEACHER)
    figure_spec = compose_test_figure(teacher, count=1)
    (thumbnail,) = filter_panels(figure_spec, Gallery)[0].thumbnails
    assert (thumbnail.images[0] == read_stored_array(tiny.views, "pictures")[thumbnail.sample_index, 1]).all()
    assert "no epochs" in figure_spec.warnings[0]


def test_segmentation_shows_ground_truth_and_prediction(tiny):
    figure_spec = compose_test_figure(tiny.part_model, count=3)
    scores, parts = read_json(tiny.part_model.path / "scores.json"), tiny.shapes.info.parts
    (stratified, lowest), viewer = filter_panels(figure_spec, Gallery), ShapeViewer(tiny.shapes)
    assert filter_panels(figure_spec, BarChart)[0].series == {
        "test mIoU": [category["miou"] for category in scores["by_class"].values()]
    }
    assert [scores["iou"][scores["rows"].index(row)] for row in get_gallery_indices(lowest)] == sorted(scores["iou"])[
        :3
    ]
    outputs = run_model(tiny.part_model, tiny.shapes, get_gallery_indices(stratified)).numpy()
    for thumbnail, logits in zip(stratified.thumbnails, outputs, strict=True):
        is_in_category = [owner == viewer.get_class_name(thumbnail.sample_index) for owner, _ in parts]
        labellings = (
            viewer.read_sample_array("parts", thumbnail.sample_index),
            np.where(is_in_category, logits, -np.inf).argmax(1),
        )
        expected_images = [
            render_cloud_image(
                viewer.read_sample_array("points", thumbnail.sample_index), labels, get_part_colours(parts)
            )
            for labels in labellings
        ]
        assert np.array_equal(thumbnail.images, expected_images)


def test_a_report_on_renumbered_parts_draws_the_same_images(tiny, tmp_path):
    mugs = write_dataset(tmp_path, ["mug"], parts=True)
    report = tiny.run_stage("eval", tiny.part_model, on=tiny.run_stage("import_shapes", mugs, points=128, up="z"))
    expected = {
        thumbnail.detail: thumbnail.images
        for thumbnail in filter_panels(compose_test_figure(tiny.part_model), Gallery)[0].thumbnails
    }
    thumbnails = filter_panels(compose_test_figure(report), Gallery)[0].thumbnails
    assert len(thumbnails) == 3
    assert all(np.array_equal(thumbnail.images, expected[thumbnail.detail]) for thumbnail in thumbnails)


@pytest.mark.parametrize("task", ["partseg", "recon"])
def test_a_teachers_outputs_are_shown_with_its_views(tiny, task):
    teacher = tiny.run_stage("train_teacher", tiny.views, task=task, epochs=1, **QUICK_TEACHER)
    for thumbnail in filter_panels(compose_test_figure(teacher, count=3), Gallery)[0].thumbnails:
        view, *_, output = thumbnail.images
        assert (view == read_stored_array(tiny.views, "pictures")[thumbnail.sample_index, 1]).all()
        assert output.shape == view.shape
        assert not np.array_equal(output, view)
        if task == "partseg":
            assert np.array_equal(
                (output != BACKGROUND_COLOUR).any(2),
                read_stored_array(tiny.views, "parts")[thumbnail.sample_index, 1] > 0,
            )


def test_reconstruction_input_beside_output(tiny, with_val):
    model = tiny.run_stage("distill", with_val, task="recon", method="none", epochs=0)
    (thumbnail,) = filter_panels(compose_test_figure(model, count=1), Gallery)[0].thumbnails
    assert thumbnail.sample_index in ShapesReader(with_val.path).table.get_split_indices("val")
    clouds = (
        read_stored_array(with_val, "points")[thumbnail.sample_index],
        run_model(model, with_val, [thumbnail.sample_index])[0].numpy(),
    )
    assert np.array_equal(thumbnail.images, [render_cloud_image(cloud) for cloud in clouds])


def test_a_pretrained_model_runs_on_the_named_target_or_training_shapes(tiny, with_val):
    gallery = filter_panels(compose_test_figure(tiny.pretrained, on=with_val, count=3), Gallery)[0]
    assert set(get_gallery_indices(gallery)) <= set(ShapesReader(with_val.path).table.get_split_indices("val"))
    row, colours = gallery.thumbnails[0].sample_index, get_part_colours(tiny.primitives.info.parts)
    types = run_model(tiny.pretrained, with_val, [row])["type"][0].argmax(1).numpy()
    assert np.array_equal(
        gallery.thumbnails[0].images[1], render_cloud_image(read_stored_array(with_val, "points")[row], types, colours)
    )

    with_target = tiny.run_stage(
        "pretrain", tiny.primitives, student="pointnet", tasks="type", epochs=0, prune_to=tiny.shapes
    )
    assert filter_panels(compose_test_figure(with_target, count=1), Gallery)[0].thumbnails[0].detail.endswith(".off")
    assert (
        filter_panels(compose_test_figure(tiny.pretrained, count=1), Gallery)[0]
        .thumbnails[0]
        .caption.startswith("object_")
    )


def test_separated_instances_get_distinct_colours():
    instances = np.arange(300) % 3
    colours = map_embeddings_to_colours(3 * np.eye(8)[instances] + np.random.default_rng(0).normal(0, 0.01, (300, 8)))
    assert all(set(colours[instances == instance]).isdisjoint(colours[instances != instance]) for instance in range(3))
    assert len(set(map_embeddings_to_colours(np.ones((5, 8))))) == 1


def test_a_custom_encoder_runs_only_when_it_is_named(tiny, tmp_path, monkeypatch):
    (tmp_path / "shown_encoder.py").write_text(
        "import torch\nclass Own(torch.nn.Linear):\n    def __init__(self):\n        super().__init__(3, 8)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = tiny.run_stage("distill", tiny.shapes, task="partseg", method="none", epochs=0, student="shown_encoder:Own")
    untrusted = compose_test_figure(model, count=1)
    assert not filter_panels(untrusted, Gallery)
    assert "--student shown_encoder:Own" in untrusted.warnings[-1]
    assert filter_panels(compose_test_figure(model, count=1, student="shown_encoder:Own"), Gallery)


def test_on_is_rejected_for_a_classifier(undertrained_model, tiny):
    with pytest.raises(InputError, match="v2g eval MODEL --on DATA"):
        compose_test_figure(undertrained_model, on=tiny.shapes)


def test_a_feature_extractor_shows_its_views_and_embeddings(tiny, tmp_path):
    save_file(timm.create_model(BACKBONE).state_dict(), tmp_path / "weights.safetensors")
    teacher = tiny.run_stage(
        "train_teacher", tiny.views, frozen=True, backbone=BACKBONE, weights=tmp_path / "weights.safetensors"
    )
    assert "extract-teacher-feats" in compose_test_figure(teacher).warnings[0]
    tiny.run_stage("extract_teacher_feats", teacher)
    assert [type(panel) for panel in compose_test_figure(teacher).panels] == [Gallery, ScatterChart]


def test_reports_draw_their_own_scores(tiny):
    bars, summary = filter_panels(compose_test_figure(tiny.svm_report), BarChart)[0], tiny.svm_report.summary
    assert [values[0] for values in bars.series.values()] == [summary["accuracy"], summary["untrained_accuracy"]]
    methods = tiny.comparison.summary["methods"]
    assert filter_panels(compose_test_figure(tiny.comparison), GainChart)[0].gains == {
        name: (methods[name]["gain"], methods[name]["interval"]) for name in ("scratch", "vafp")
    }
    confusion = filter_panels(compose_test_figure(tiny.report), ConfusionMatrixChart)[0]
    assert confusion.counts.tolist() == read_json(tiny.report.path / "scores.json")["confusion"]


def test_a_probe_shows_its_scores_and_backbone_features(tiny):
    figure_spec = compose_test_figure(tiny.probe)
    assert figure_spec.warnings == []
    assert figure_spec.panels[0].title.startswith("Confusion on 9 test shapes")
    (scatter,) = compose_test_figure(tiny.probe.get_parent("activations")).panels
    assert scatter.title.startswith("The activations of 33 of 33 shapes")


def test_running_a_network_restores_the_torch_thread_count(tiny, monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr("v2gcli.config.settings.get_default_thread_count", lambda: before + 1)
    assert filter_panels(compose_test_figure(tiny.pretrained, count=1), Gallery)
    assert torch.get_num_threads() == before
