"""Calibration, `unknown`, other poses, --rotate any and --keep-size, on small models that really learn."""

import csv

import laspy
import numpy as np
import pytest

import v2gcli
from tests.inference.commands import use_onnx_backend
from tests.support import load_demo_samples, parse_json_lines, run_cli, write_dataset, write_off
from v2gcli.geometry.frames import rotate_from_z_up, sample_rotation_matrix
from v2gcli.geometry.normalisation import sample_and_normalise
from v2gcli.stages.prerequisites import count_reserved_calibration_samples
from v2gcli.store import arrays
from v2gcli.store.model_config import OOD_DETECTOR_FILE, POSE_DISCRIMINATOR_FILE, WEIGHTS_FILE
from v2gcli.store.shapes import ShapesReader
from v2gcli.training.runs import select_calibration_indices

pytestmark = pytest.mark.slow

TRAINING_CLASSES, OOD_CLASS = ("lamp", "mug", "table"), "chair"
QUICK = {"method": "none", "student_arg": {"size": "small"}, "epochs": 45, "batch_size": 16}


@pytest.fixture(scope="module")
def root_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("unknown")


@pytest.fixture(scope="module")
def shapes(root_directory):
    directory = write_dataset(root_directory / "data", TRAINING_CLASSES, train=30, test=10)
    return v2gcli.import_shapes(directory, points=256, artifacts=root_directory / "store")


@pytest.fixture(scope="module")
def trained(root_directory, shapes):
    return v2gcli.distill(shapes, set={"copies": 0}, artifacts=root_directory / "store", **QUICK)


def load_test_clouds(*names):
    """The shapes that the test split has, or would have."""
    samples = [sample.shape for name in names for sample in load_demo_samples(name)[0][30:40]]
    return np.stack(
        [sample_and_normalise(shape.vertices, shape.faces, count=256, up="z", seed=0).points for shape in samples]
    )


def compute_fraction(predictions, predicate):
    return np.mean(
        [
            predicate(prediction, true_label)
            for prediction, true_label in zip(predictions, np.repeat(TRAINING_CLASSES, 10), strict=True)
        ]
    )


def test_in_distribution_shapes_are_accepted_and_ood_shapes_rejected(trained):
    model = v2gcli.load_model(trained)
    assert (
        compute_fraction(
            model.predict(load_test_clouds(*TRAINING_CLASSES)),
            lambda prediction, true_label: prediction.label == true_label and not prediction.unknown,
        )
        >= 0.85
    )
    ood = model.predict(load_test_clouds(OOD_CLASS))
    assert sum(prediction.unknown for prediction in ood) >= 4
    assert all(
        prediction.label in TRAINING_CLASSES and (prediction.novelty > 1) == prediction.unknown for prediction in ood
    )


def test_pose_search_classifies_y_up_and_randomly_rotated_shapes(trained):
    model, upright = v2gcli.load_model(trained), load_test_clouds(*TRAINING_CLASSES)
    y_up, rng = rotate_from_z_up(upright, "y"), np.random.default_rng(0)
    assert not any(prediction.turned for prediction in model.predict(upright))
    assert (
        compute_fraction(
            model.predict(y_up), lambda prediction, true_label: prediction.turned and prediction.label == true_label
        )
        >= 0.8
    )
    assert (
        compute_fraction(
            model.predict(y_up, turn=False), lambda prediction, _: prediction.unknown and not prediction.turned
        )
        >= 0.5
    )
    assert not any(prediction.turned for prediction in model.predict(y_up, up="z"))
    rotated = [cloud @ sample_rotation_matrix(rng) for cloud in upright]
    assert (
        compute_fraction(model.predict(rotated), lambda prediction, true_label: prediction.label == true_label) >= 0.8
    )


def test_eval_searches_poses_unless_disabled(root_directory, trained):
    y_up = v2gcli.import_shapes(root_directory / "data", points=256, up="y", artifacts=root_directory / "store")
    turned, fixed = (
        v2gcli.eval(trained, on=y_up, turn=turn, artifacts=root_directory / "store").summary for turn in (True, False)
    )
    assert turned["turned"] > 50 and fixed["turned"] == 0
    assert turned["accuracy"] > fixed["accuracy"]


def test_a_format_that_defines_its_up_axis_is_not_rotated_by_default(root_directory, trained, tmp_path):
    files = [tmp_path / name for name in ("0.las", "1.npy", "2.las", "3.npy")]
    for file, points in zip(files, rotate_from_z_up(load_test_clouds("table"), "y"), strict=False):
        if file.suffix == ".npy":
            np.save(file, points)
        else:
            cloud = laspy.LasData(laspy.LasHeader())
            cloud.x, cloud.y, cloud.z = 100 * points.T
            cloud.write(file)
    model, labels = v2gcli.load_model(trained), tmp_path / "labels.csv"
    assert [prediction.turned for prediction in model.predict(files)] == [False, True, False, True]
    assert all(prediction.turned for prediction in model.predict(files, turn=True))
    labels.write_text("file,label\n" + "".join(f"{file.name},table\n" for file in files))
    assert v2gcli.eval(trained, on=labels, split="all", artifacts=root_directory / "store").summary["turned"] == 50


def test_the_command_and_its_table_say_unknown_and_turned(trained, tmp_path):
    model = v2gcli.load_model(trained)
    most_novel = max(load_test_clouds(OOD_CLASS), key=lambda cloud: model.predict(cloud).novelty)
    files = {"foreign.npy": most_novel, "lying.npy": rotate_from_z_up(load_test_clouds("table")[0], "y")}
    for name, cloud in files.items():
        np.save(tmp_path / name, cloud)
    ood, y_up = parse_json_lines(run_cli("predict", trained.path, *files, cwd=tmp_path))
    assert (ood["unknown"], y_up["unknown"], y_up["turned"], y_up["label"]) == (True, False, True, "table")
    run_cli("predict", trained.path, "lying.npy", "--no-turn", "--out", "answers.csv", cwd=tmp_path)
    (row,) = csv.DictReader((tmp_path / "answers.csv").read_text("utf-8-sig").splitlines())
    assert (row["unknown"], row["turned"]) == ("True", "False")


def test_eval_answers_as_predict_does_and_scores_the_classes_that_the_model_lacks(root_directory, trained, tmp_path):
    directory = write_dataset(tmp_path / "more", (*TRAINING_CLASSES, OOD_CLASS), train=30, test=10)
    report = v2gcli.eval(trained, on=directory, precision="float32", artifacts=root_directory / "store")
    summary = report.summary
    run_cli("report", report.path, "--out", tmp_path / "report.html", "--artifacts", root_directory / "store")
    assert f"it calls {summary['foreign_unknown']:.1f}% unknown" in (tmp_path / "report.html").read_text()
    predictions = v2gcli.load_model(trained).predict(load_test_clouds(*TRAINING_CLASSES))
    assert summary["unknown"] == pytest.approx(
        100 * compute_fraction(predictions, lambda prediction, _: prediction.unknown), abs=0.01
    )
    assert summary["foreign"] == 10
    assert summary["unknown_auroc"] > 80
    # Label smoothing alone would hold every score under 87.
    assert summary["calibration_error"] < 10 < np.mean([prediction.score for prediction in predictions]) - 80


def test_the_onnx_file_has_the_same_novelty(trained, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    run_cli("export", trained.path, tmp_path / "model.onnx")
    clouds = load_test_clouds("mug", OOD_CLASS)
    (novelty,) = runtime.InferenceSession(tmp_path / "model.onnx").run(["novelty"], {"points": clouds.astype(float)})
    expected = [prediction.novelty for prediction in v2gcli.load_model(trained).predict(clouds, turn=False)]
    assert np.median(np.abs(novelty / expected - 1)) < 0.01


def test_calibration_samples_are_not_augmented_and_test_samples_do_not_affect_the_model(
    root_directory, shapes, tmp_path
):
    table = ShapesReader(shapes.path).table
    calibration_indices = select_calibration_indices(
        shapes, table.get_split_indices("train"), count_reserved_calibration_samples(shapes, 0.1)
    )
    assert len(calibration_indices) == 18
    assert np.isin(calibration_indices, table.get_split_indices("train")).all()

    def train_student(source):
        return v2gcli.distill(source, artifacts=root_directory / "store", **QUICK | {"epochs": 2})

    model = train_student(shapes)
    assert not np.isin(
        arrays.open_array(model.get_parent("copies").path, "radii")[:], table.radii[calibration_indices].astype("f4")
    ).any()
    fewer = write_dataset(tmp_path / "fewer", TRAINING_CLASSES, train=30, test=2)
    other = train_student(v2gcli.import_shapes(fewer, points=256, artifacts=root_directory / "store"))
    for name in (WEIGHTS_FILE, OOD_DETECTOR_FILE, POSE_DISCRIMINATOR_FILE):
        assert (model.path / name).read_bytes() == (other.path / name).read_bytes()


def test_a_validation_split_spares_the_training_shapes_and_too_few_labels_are_not_calibrated(
    root_directory, shapes, tiny
):
    assert (
        count_reserved_calibration_samples(
            v2gcli.import_shapes(shapes, val_fraction=0.2, artifacts=root_directory / "store"), 0.1
        )
        == 0
    )
    process = run_cli("predict", tiny.model.path, next(tiny.data_directory.rglob("*.off")))
    assert "never predicts unknown" in process.stderr
    assert [parse_json_lines(process)[0][name] for name in ("unknown", "turned", "novelty")] == [False, False, None]


def test_rotate_any_is_pose_invariant_through_every_interface(root_directory, shapes, tiny, tmp_path):
    teacher = v2gcli.train_teacher(shapes, rotate="any", artifacts=root_directory / "store", **tiny.probe_settings)
    assert teacher.get_parent("views").settings["frame"] == "principal"
    settings = QUICK | {"method": "vafp", "epochs": 25, "set": {"copies": 64}}
    trained = v2gcli.distill(teacher, rotate="any", artifacts=root_directory / "store", **settings)
    assert trained.get_parent("visibility").settings["frame"] == "principal"
    model, upright = v2gcli.load_model(trained), load_test_clouds(*TRAINING_CLASSES)
    rotated = (upright @ sample_rotation_matrix(np.random.default_rng(0))).astype(np.float32)
    predictions = model.predict(rotated)
    assert (
        compute_fraction(
            predictions, lambda prediction, true_label: prediction.label == true_label and not prediction.turned
        )
        >= 0.85
    )
    assert (
        compute_fraction(
            model.predict(rotated, with_teacher=True), lambda prediction, true_label: prediction.label == true_label
        )
        >= 0.85
    )
    distances = np.linalg.norm(model.embed(rotated) - model.embed(upright), axis=1)
    assert np.median(distances) < 0.02 * np.linalg.norm(model.embed(upright).std(0))
    runtime = pytest.importorskip("onnxruntime")
    run_cli("export", trained.path, tmp_path / "model.onnx")
    (scores,) = runtime.InferenceSession(tmp_path / "model.onnx").run(["scores"], {"points": rotated.astype(float)})
    assert np.median(np.abs(scores.max(1) - [prediction.score for prediction in predictions])) < 0.1


def test_keep_size_tells_rods_by_their_thickness_whatever_their_length(tmp_path):
    corners = np.indices((2, 2, 2)).reshape(3, -1).T
    quads = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
    faces = [face for a, b, c, d in quads for face in ((a, b, c), (a, c, d))]
    rng = np.random.default_rng(0)
    for side in (4, 5, 6):
        for index, length in enumerate(side * np.exp(rng.uniform(1, 4, 24))):
            split = "test" if index < 8 else "train"
            write_off(tmp_path / "rods" / f"M{side}" / split / f"{index}.off", corners * [side, side, length], faces)
    shapes = v2gcli.import_shapes(tmp_path / "rods", points=256)
    assert v2gcli.distill(shapes, keep_size=True, **QUICK | {"epochs": 40}).summary["accuracy"] >= 95


def test_threaded_onnx_predictions_equal_torch_predictions(trained, monkeypatch):
    clouds = np.concatenate([load_test_clouds(OOD_CLASS), rotate_from_z_up(load_test_clouds("table"), "y")])
    torch_results = v2gcli.load_model(trained, threads=1).predict(clouds)
    use_onnx_backend(monkeypatch)
    monkeypatch.setattr("v2gcli.inference.torch_backend.TorchNetwork", None)
    onnx_results = v2gcli.load_model(trained, threads=2).predict(clouds)
    assert [(prediction.label, prediction.turned) for prediction in onnx_results] == [
        (prediction.label, prediction.turned) for prediction in torch_results
    ]
    assert [prediction.novelty for prediction in onnx_results] == pytest.approx(
        [prediction.novelty for prediction in torch_results], rel=1e-3
    )
