import csv
import shutil

import numpy as np
import pytest

import v2gcli
from tests.support import run_cli, write_dataset
from v2gcli.evaluation.corruptions import CORRUPTIONS
from v2gcli.stages.compare import compute_paired_gain
from v2gcli.store.files import read_json


@pytest.mark.slow
def test_eval_agrees_with_training_and_saves_the_confusion_matrix(tiny):
    shared = tiny.report.summary.keys() - {"calibration_error"}
    assert [tiny.report.summary[name] for name in shared] == [tiny.model.summary[name] for name in shared]
    header, *rows = csv.reader((tiny.report.path / "confusion.csv").read_text().splitlines())
    assert header[1:] == [row[0] for row in rows] == ["chair", "lamp", "mug"]
    assert [sum(map(int, row[1:])) for row in rows] == [3, 3, 3]


@pytest.mark.slow
def test_classes_are_matched_by_name_and_the_rest_are_listed(tiny, tmp_path):
    data_directory = write_dataset(tmp_path / "other", ("bench", "lamp", "mug"))
    (data_directory / "mug").rename(data_directory / "MUG")
    expected_scores = read_json(tiny.report.path / "scores.json")["by_class"]
    report = v2gcli.eval(tiny.model, on=v2gcli.import_shapes(data_directory, points=128))
    assert (report.summary["n"], report.summary["unmatched_classes"]) == (6, ["bench"])
    assert read_json(report.path / "scores.json")["by_class"] == {
        name: expected_scores[name] for name in ("lamp", "mug")
    }
    assert v2gcli.eval(tiny.teacher, on=data_directory).summary["n"] == 6
    with pytest.raises(v2gcli.InputError, match="no test shapes in a class that the model knows"):
        v2gcli.eval(tiny.model, on=write_dataset(tmp_path / "foreign", ("bench", "vase"), 2, 1))


@pytest.mark.slow
def test_data_with_no_test_split_is_scored_except_for_training_shapes(tiny, tmp_path):
    report = v2gcli.eval(tiny.model, on=write_dataset(tmp_path / "loose", train=14, test=0, split=False))
    assert (report.summary["split"], report.summary["n"]) == ("new", 3 * (14 - 8))


@pytest.mark.slow
def test_a_model_copied_alone_can_be_scored(tiny, tmp_path):
    model_copy = shutil.copytree(tiny.model.path, tmp_path / "deep" / "elsewhere" / "model")
    assert (
        v2gcli.eval(model_copy, on=write_dataset(tmp_path / "data")).summary["accuracy"]
        == tiny.model.summary["accuracy"]
    )
    with pytest.raises(v2gcli.InputError, match="which is gone"):
        v2gcli.eval(model_copy)


@pytest.mark.slow
def test_auxiliary_data_takes_the_up_axis_of_the_training_files(tmp_path):
    model = v2gcli.distill(
        v2gcli.import_shapes(write_dataset(tmp_path / "own", train=2, test=1), points=64, up="x"),
        method="none",
        epochs=0,
    )
    other = v2gcli.eval(model, on=write_dataset(tmp_path / "other", train=3, test=1)).get_parent("shapes")
    assert (other.info.up, other.info.points) == ("x", 64)


@pytest.mark.slow
def test_parts_are_matched_by_name_too(tiny, tmp_path):
    expected_scores = read_json(tiny.part_model.path / "scores.json")["by_class"]
    report = v2gcli.eval(
        tiny.part_model,
        on=v2gcli.import_shapes(write_dataset(tmp_path / "mugs", ("mug",), parts=True), points=128, up="z"),
    )
    assert report.summary["instance_miou"] == expected_scores["mug"]["miou"]


def test_the_interval_is_students_t_on_paired_differences():
    # The differences are 1, 2 and 3: a standard error of 0.577, times 4.303.
    assert compute_paired_gain(np.array([81.0, 72, 93]), np.array([80.0, 70, 90])) == (2.0, [-0.48, 4.48])
    assert compute_paired_gain(np.array([81.0]), np.array([80.0])) == (1.0, None)


@pytest.mark.slow
def test_compare_pairs_seeds_and_reuses_runs(tiny):
    first = v2gcli.distill(tiny.descriptors, epochs=3, batch_size=4, seed=1)
    report = v2gcli.compare(tiny.descriptors, epochs=3, batch_size=4, seeds=2)
    methods = report.summary["methods"]
    assert report.parents["vafp 1"]["key"] == first.key
    assert methods["vafp"]["scores"][1] == first.summary["accuracy"]
    assert methods["vafp"]["gain"] == pytest.approx(methods["vafp"]["mean"] - methods["none"]["mean"], abs=0.02)
    assert (report.path / "compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("seed", range(3))
def test_each_corruption_does_what_its_name_says(seed):
    rng = np.random.default_rng(seed)
    sphere = rng.standard_normal((1000, 3))
    sphere = (sphere / np.linalg.norm(sphere, axis=1, keepdims=True)).astype(np.float32)
    cloud = {name: corrupt(sphere, rng) for name, corrupt in CORRUPTIONS.items()}
    assert len(cloud["strays"]) == 1006 and 1 < np.linalg.norm(cloud["strays"], axis=1).max() <= 2
    assert np.std(cloud["noise"] - sphere) == pytest.approx(0.03, rel=0.1)
    assert 200 < len(cloud["partial"]) < 600 and np.linalg.norm(cloud["partial"].mean(0)) > 0.4
    assert len(np.unique(cloud["sparse"], axis=0)) == 250
    rotations = {name: np.linalg.lstsq(sphere, cloud[name])[0] for name in ("tilt", "other_up", "any_pose")}
    assert [np.linalg.det(rotation) for rotation in rotations.values()] == pytest.approx([1, 1, 1], abs=1e-4)
    assert np.degrees(np.arccos(rotations["tilt"][2, 2])) == pytest.approx(20, abs=0.01)
    assert rotations["other_up"][2] == pytest.approx([0, 1, 0], abs=1e-5)


@pytest.mark.slow
def test_upright_model_is_robust_to_outliers_but_not_to_arbitrary_rotation(tiny, tmp_path):
    report = v2gcli.eval(tiny.model, robustness=True, split="all")
    accuracies = report.summary["robustness"]
    assert list(accuracies) == list(CORRUPTIONS)
    assert min(accuracies["strays"], accuracies["noise"]) > report.summary["accuracy"] - 15 > accuracies["any_pose"]
    assert "any_pose" in run_cli("eval", tiny.model.path, "--robustness", "--split", "all").stderr
    assert "robustness" not in tiny.report.summary


@pytest.mark.slow
def test_robustness_is_rejected_for_a_teacher(tiny):
    with pytest.raises(v2gcli.InputError, match="--robustness is for a classifier"):
        v2gcli.eval(tiny.teacher, robustness=True)
