"""Real size, attributes, headings, ground and scenes, from files to predictions."""

import json
from functools import cache
from itertools import product

import numpy as np
import pytest

import v2gcli
from tests.support import CLASSES, load_demo_samples
from v2gcli.cli.main import v2g
from v2gcli.errors import InputError
from v2gcli.geometry.frames import compute_heading_axes
from v2gcli.geometry.measurements import MEASUREMENT_COLUMNS, stack_measurements
from v2gcli.geometry.normalisation import preprocess_shape, summarise_attributes
from v2gcli.inference.onnx_backend import create_runtime_session
from v2gcli.store.artifact import SamplingConfig
from v2gcli.structures.shape import Shape

CLOSED_FORM = {"method": "none", "epochs": 0, "set": {"scans": 0}}


@cache
def sample_cloud(label, index):
    """Return 256 points of a demo shape, with a radius of 1 and its base at z = 0."""
    points = preprocess_shape(load_demo_samples(label)[0][index].shape, SamplingConfig(points=256)).points
    return points.astype(np.float64) - [0, 0, points[:, 2].min()]


def make_heading_rotation(angle):
    return np.array([[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]])


def add_ground(points, seed=0):
    """Add 400 points of a noisy ground, on a slope of 3 degrees."""
    rng = np.random.default_rng(seed)
    horizontal = rng.uniform(points[:, :2].min(0) - 1, points[:, :2].max(0) + 1, (400, 2))
    ground = np.column_stack([horizontal, rng.normal(-0.08, 0.005, 400) + 0.05 * horizontal[:, 0]])
    return np.concatenate([points, ground])


def write_cloud(path, points, intensity=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if intensity is not None:
        points = np.column_stack([points, intensity * np.random.default_rng(0).uniform(0.8, 1.2, len(points))])
    np.savetxt(path, points, "%.5f", ",", header=",".join(["x", "y", "z", "intensity"][: points.shape[1]]), comments="")
    return path


def import_clouds(directory, make_cloud, labels, count=20, **settings):
    """Import the (points, intensity) of `make_cloud(label, index)`. A quarter of each class is the test split."""
    for label in labels:
        for index in range(count):
            path = directory / "data" / label / ("train" if index % 4 else "test") / f"{index}.csv"
            write_cloud(path, *make_cloud(label, index))
    return v2gcli.import_shapes(directory / "data", points=256, artifacts=directory / "store", **settings)


def make_sensor_cloud(label, index):
    """Classes differ in shape (lamp), in size alone (large) or in intensity alone (bright)."""
    points = sample_cloud("lamp" if label == "lamp" else "chair", index) @ np.diag([1, 1 + 0.01 * len(label), 1])
    rng = np.random.default_rng([index, len(label)])
    return points * rng.uniform(0.9, 1.1) * (2 if label == "large" else 1), 180 if label == "bright" else 40


@pytest.fixture(scope="module")
def sensor_shapes(tmp_path_factory):
    return import_clouds(tmp_path_factory.mktemp("sensor"), make_sensor_cloud, ["lamp", "large", "bright", "ordinary"])


@pytest.fixture(scope="module")
def sensor_model(sensor_shapes):
    return v2gcli.distill(sensor_shapes, artifacts=sensor_shapes.path.parent, **CLOSED_FORM)


def test_attribute_statistics_are_those_of_the_inliers():
    points = np.concatenate([sample_cloud("chair", 0), [[500, 0, 0]]])
    intensity = np.append(np.linspace(0, 0.5, 256), 1).astype(np.float32)[:, None]
    attributes = {
        "intensity": intensity,
        "colour": np.zeros((257, 3), np.float32),
        "normal": np.tile([0, 1.0, 0], (257, 1)),
    }
    shape = Shape(points, attributes=attributes, up="y")
    statistics = summarise_attributes(shape, preprocess_shape(shape, SamplingConfig(points=256)))
    (measurements,) = stack_measurements(np.ones(1), statistics[None])
    assert measurements[MEASUREMENT_COLUMNS["intensity"]] == pytest.approx([0.25, 0.05, 0.15, 0.35, 0.45])
    assert np.isnan(measurements[MEASUREMENT_COLUMNS["colour"]]).all()
    assert measurements[MEASUREMENT_COLUMNS["normal"]][:5] == pytest.approx(1)


def test_heading_axes_undo_any_heading():
    points = np.random.default_rng(0).uniform(-1, 1, (2000, 3)) * [2, 0.5, 5]
    for angle in (0, 0.7, np.pi / 2, 2.5):
        rotated = points @ make_heading_rotation(angle)
        axes = compute_heading_axes(rotated)
        assert np.linalg.det(axes) == pytest.approx(1)
        assert np.abs(rotated @ axes) == pytest.approx(np.abs(points), abs=0.05)


@pytest.mark.slow
def test_size_and_intensity_are_chosen_where_they_separate_classes(sensor_shapes, sensor_model):
    assert sensor_shapes.info.attributes == ["intensity"]
    assert (sensor_model.summary["inputs"], sensor_model.summary["accuracy"]) == (["size", "intensity"], 100)
    shape_only = v2gcli.distill(sensor_shapes, keep_size=False, attributes="none", **CLOSED_FORM)
    assert "inputs" not in shape_only.summary
    assert shape_only.summary["accuracy"] <= 70


@pytest.mark.slow
def test_nothing_is_chosen_where_only_the_shape_matters(tmp_path):
    def make_cloud(label, index):
        rng = np.random.default_rng([index, CLASSES.index(label)])
        return sample_cloud(label, index) * rng.uniform(1, 5), rng.uniform(20, 200)

    model = v2gcli.distill(import_clouds(tmp_path, make_cloud, CLASSES), **CLOSED_FORM)
    assert not model.summary.keys() & {"inputs", "heading"}


@pytest.mark.slow
def test_a_query_without_an_input_is_classified_by_shape(sensor_model, tmp_path):
    model, (points, intensity) = v2gcli.load_model(sensor_model), make_sensor_cloud("lamp", 0)
    queries = {"all": (points, intensity), "plain": (points,), "mm": (1000 * points, intensity), "km": (points / 1000,)}
    predictions = model.predict([write_cloud(tmp_path / f"{name}.csv", *query) for name, query in queries.items()])
    assert [prediction.ignored_inputs for prediction in predictions] == [
        (),
        ("intensity",),
        ("size",),
        ("size", "intensity"),
    ]
    assert {(prediction.label, prediction.unknown) for prediction in predictions} == {("lamp", False)}
    assert model.predict(1000 * points).scores == pytest.approx(predictions[-1].scores, abs=0.5)


@pytest.mark.slow
def test_an_exported_file_answers_as_for_a_query_without_attributes(sensor_shapes, tmp_path):
    from v2gcli.inference.onnx_export import write_onnx

    options = {"student": "pointnet", "method": "none", "epochs": 1, "set": {"align_heading": True}}
    model = v2gcli.distill(sensor_shapes, keep_size=True, attributes="intensity", **options)
    write_onnx(model, None, tmp_path / "model.onnx", tmp_path / "classes.txt")
    clouds, predictor = np.stack([scale * sample_cloud("chair", 0) for scale in (1, 2, 1000)]), v2gcli.load_model(model)
    scores = create_runtime_session((tmp_path / "model.onnx").read_bytes(), 1).run(["scores"], {"points": clouds})[0]
    expected = [[result.scores[name] for name in predictor.classes] for result in predictor.predict(clouds, turn=False)]
    assert scores == pytest.approx(np.array(expected), abs=0.05)


@pytest.mark.slow
def test_the_teacher_reads_the_inputs_when_it_labels_unlabelled_shapes(sensor_shapes, tiny, monkeypatch):
    from v2gcli.training.pseudo_labels import PseudoClassLoader

    teacher_logits, set_pseudo_labels = [], PseudoClassLoader.set_pseudo_labels

    def record_logits(loader, member_outputs, runtime):
        teacher_logits.append(member_outputs[-1].logits)
        set_pseudo_labels(loader, member_outputs, runtime)

    monkeypatch.setattr(PseudoClassLoader, "set_pseudo_labels", record_logits)
    store = {"artifacts": sensor_shapes.path.parent}
    shapes = v2gcli.import_shapes(sensor_shapes, train_size=32, **store)
    teacher = v2gcli.train_teacher(v2gcli.render(shapes, size=32, views=4, **store), **tiny.probe_settings, **store)
    options = {"keep_size": True, "attributes": "intensity", "epochs": 0, "set": {"scans": 0}}
    model = v2gcli.distill(teacher, unlabelled="rest", **options, **store)
    names = json.loads((model.get_parent("unlabelled_shapes").path / "index.json").read_text())["names"]
    predicted = np.array(shapes.info.classes)[teacher_logits[0].argmax(1)]
    assert np.mean(predicted == [name.split("/")[0] for name in names]) >= 0.9


@pytest.mark.slow
def test_random_headings_are_aligned(tmp_path):
    def make_cloud(label, index):
        """The classes differ in the direction of a shear, relative to the long axis."""
        rng = np.random.default_rng([index, len(label)])
        points = sample_cloud("chair", index) * [2, 1, 1]
        points[:, int(label == "across")] += 0.5 * points[:, 2]
        return (points @ make_heading_rotation(rng.uniform(0, 2 * np.pi)),)

    model = v2gcli.distill(import_clouds(tmp_path, make_cloud, ["along", "across"], 24), **CLOSED_FORM)
    assert model.summary["heading"] == "aligned"
    (points,), predictor = make_cloud("along", 0), v2gcli.load_model(model)
    first, second = predictor.embed([points, points @ make_heading_rotation(2)])
    assert np.linalg.norm(first - second) < 0.02 * np.linalg.norm(first)


@pytest.mark.slow
def test_ground_is_removed_from_queries_and_a_scene_is_unknown(sensor_model, tmp_path):
    model, points = v2gcli.load_model(sensor_model), make_sensor_cloud("lamp", 0)[0]
    clean, on_ground = model.predict([points, add_ground(points)])
    assert (clean.ground_points, on_ground.label, on_ground.unknown) == (0, "lamp", False)
    assert on_ground.ground_points == pytest.approx(400, abs=10)
    assert model.predict(add_ground(points), ground="keep").ground_points == 0
    scene = model.predict(add_ground(np.concatenate([points + np.array([0, 3 * index, 0]) for index in range(8)])))
    assert (scene.scene, scene.unknown, clean.scene) == (True, True, False)

    for label, index in product(["lamp", "large"], [0, 4]):
        write_cloud(tmp_path / "new" / label / f"{index}.csv", add_ground(make_sensor_cloud(label, index)[0], index))
    report = v2gcli.eval(sensor_model, on=tmp_path / "new", split="all")
    assert report.summary["accuracy"] == 100
    assert report.get_parent("shapes").summary["ground_points"] == pytest.approx(1600, abs=50)


@pytest.mark.parametrize(
    ("ground", "has_ground", "is_removed_on_import", "is_removed_from_queries"),
    [
        ("auto", True, False, False),
        ("remove", True, True, True),
        ("auto", False, False, True),
        ("keep", False, False, False),
    ],
)
def test_ground_option_of_import(tmp_path, ground, has_ground, is_removed_on_import, is_removed_from_queries):
    def make_cloud(label, index):
        return (add_ground(sample_cloud(label, index)) if has_ground else sample_cloud(label, index),)

    shapes = import_clouds(tmp_path, make_cloud, ["chair", "lamp"], 3, ground=ground)
    assert ("ground_points" in shapes.summary) == is_removed_on_import
    assert shapes.info.removes_ground == is_removed_from_queries


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], "auto"), (["--keep-size"], True), (["--no-keep-size"], False), (["--keep-size", "auto"], "auto")],
)
def test_keep_size_flag_does_not_consume_the_input(arguments, expected):
    context = v2g.commands["distill"].make_context("distill", [*arguments, "data"])
    assert (context.params["keep_size"], context.params["arguments"]) == (expected, ("data",))


def test_unavailable_attributes_are_reported(sensor_shapes):
    with pytest.raises(InputError, match=r"--attributes colour: some or all of these shapes lack it.* have: intensity"):
        v2gcli.distill(sensor_shapes, attributes="colour", **CLOSED_FORM)
    with pytest.raises(InputError, match="--attributes must be auto, none, or some of"):
        v2gcli.distill(sensor_shapes, attributes="auto,colour")
