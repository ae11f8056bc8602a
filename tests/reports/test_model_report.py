import html
import json
import re
import shlex
import shutil

import numpy as np
import pytest

import v2gcli
from tests.inference.commands import run_command
from tests.support import write_dataset
from v2gcli.reports import results
from v2gcli.store.files import read_json


def read_page_text(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page.read_text())).split())


@pytest.fixture(scope="module")
def baseline(tiny):
    """Untrained, so that it makes mistakes."""
    return tiny.run_stage("distill", tiny.shapes, student="pointnet", method="none", epochs=0)


@pytest.mark.slow
def test_the_page_has_scores_errors_and_changed_predictions(tiny, baseline, visit, tmp_path):
    page = visit(tiny.run_stage("report", [baseline, tiny.model], out=tmp_path / "report.html"))
    before, after = (read_json(model.path / "scores.json") for model in (baseline, tiny.model))
    predictions = list(zip(before["names"], before["truth"], before["predicted"], after["predicted"], strict=True))
    corrected = [name for name, truth, old, new in predictions if old != truth == new]
    assert corrected
    assert f"Now right: {len(corrected)}" in page.inner_text(".changes")
    assert page.locator(".changes figure .name").all_text_contents()[: len(corrected)] == corrected
    mistakes = page.locator(".mistakes").first.locator("figure .name").all_text_contents()
    assert set(mistakes) == {name for name, truth, old, _ in predictions if old != truth}
    cells = page.locator(".confusion").first.locator("tbody td").all_text_contents()
    assert [int(cell or 0) for cell in cells] == np.ravel(before["confusion"]).tolist()
    predicted_class = before["predicted"][0]
    precision = 100 * before["confusion"][predicted_class][predicted_class] / before["predicted"].count(predicted_class)
    row = page.locator(".by-class").first.locator("tbody tr").nth(predicted_class)
    assert row.locator("td").nth(1).inner_text().startswith(f"{precision:.1f}")
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert page.locator(".robustness").count() == 0


@pytest.mark.slow
def test_stored_baseline_and_teacher_results_are_included(tiny, baseline, tmp_path):
    text = read_page_text(tiny.run_stage("report", tiny.report, out=tmp_path / "report.html"))
    assert re.search(r"points against baseline \(95% interval", text)
    assert "points against teacher" in text
    without_baseline = read_page_text(v2gcli.report(tiny.model, out=tmp_path / "report.html"))  # in another store
    assert "No baseline without a teacher has been scored" in without_baseline


@pytest.mark.slow
def test_robustness_is_shown_without_the_shapes_artifact(tiny, tmp_path):
    copy = shutil.copytree(tiny.report.path, tmp_path / tiny.report.name)
    manifest = read_json(copy / "manifest.json")
    manifest["summary"]["robustness"] = {"other_up": 12.5}
    (copy / "manifest.json").write_text(json.dumps(manifest))
    text = read_page_text(v2gcli.report(copy, out=tmp_path / "report.html"))
    assert "other up12.5" in text
    assert "which is gone" in text


@pytest.mark.parametrize("name", ["report", "comparison", "svm_report", "part_model"])
@pytest.mark.slow
def test_the_commands_reproduce_the_artifact(tiny, tmp_path, monkeypatch, capfd, name):
    monkeypatch.chdir(tmp_path)
    artifact = getattr(tiny, name)
    page = tiny.run_stage("report", artifact, out="report.html")
    keys = []
    for line in re.findall(r"<pre>(.*?)</pre>", page.read_text()):
        record = run_command(capfd, *shlex.split(html.unescape(line))[1:], "--artifacts", tiny.store).lines[-1]
        assert record["cached"], line
        keys.append(record["key"])
    assert artifact.key in keys


@pytest.mark.slow
def test_unscored_artifacts_and_user_pages_are_rejected(tiny, tmp_path):
    (user_page := tmp_path / "own.html").write_text("<p>mine</p>")
    for source, out, message in (
        (tiny.shapes, "a.html", "is a shapes artifact"),
        (tiny.run_stage("train_teacher", tiny.views, frozen=True, **tiny.probe_settings), "a.html", "has no scores"),
        (tiny.model, user_page, "already there"),
    ):
        with pytest.raises(v2gcli.InputError, match=message):
            tiny.run_stage("report", source, out=tmp_path / out)


def test_intervals_have_95_percent_coverage():
    rng, labels, is_covered = np.random.default_rng(0), np.repeat(range(4), [60, 30, 10, 10]), []
    recalls = np.array([0.95, 0.8, 0.9, 0.6])
    for _ in range(400):
        is_correct = (rng.random(110) < recalls[labels]).astype(float)
        other = np.where(rng.random(110) < 0.2, 0.0, is_correct)
        estimates = results.estimate_class_mean(is_correct, labels), results.estimate_paired_change(other, is_correct)
        truths = 100 * recalls.mean(), 20 * recalls[labels].mean()
        is_covered.append(
            [estimate.low <= truth <= estimate.high for estimate, truth in zip(estimates, truths, strict=True)]
        )
    assert np.abs(np.mean(is_covered, 0) - 0.95).max() < 0.035
    assert results.estimate_proportion(10, 10) == pytest.approx((100, 72.25, 100), abs=0.01)


@pytest.mark.parametrize(
    ("class_sizes", "recalls", "max_width"),
    [
        ([60, 30, 10, 10], [0.95, 0.8, 0.9, 0.6], 23),
        ([40] * 10, np.linspace(0.8, 0.99, 10), 7),
        ([1, 2, 2, 3, 4, 5, 8, 20, 40, 60], [0.5, 0.6, 0.7, 0.6, 0.8, 0.8, 0.9, 0.95, 0.95, 0.97], 38),
        ([1] * 6 + [30] * 4, [0.6] * 6 + [0.95] * 4, 52),
        ([2] * 20, [0.7] * 20, 34),
        ([5] * 10, [0.97] * 10, 15),
    ],
)
def test_class_mean_interval_has_nominal_coverage(class_sizes, recalls, max_width):
    trial_count, rng = 1000, np.random.default_rng(0)
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    trials = (rng.random((trial_count, len(labels))) < np.asarray(recalls)[labels]).astype(float)
    _, lows, highs = np.transpose([results.estimate_class_mean(outcomes, labels) for outcomes in trials])
    expected = 100 * np.mean(recalls)
    standard_error = np.sqrt(0.95 * 0.05 / trial_count)
    assert np.mean((lows <= expected) & (expected <= highs)) >= 0.95 - standard_error
    assert np.mean(highs - lows) < max_width


def test_class_mean_interval_covers_the_mean_of_fractional_scores():
    rng, labels = np.random.default_rng(0), np.repeat(range(3), [40, 10, 4])
    alphas = np.array([9.0, 4.0, 2.0])
    _, lows, highs = np.transpose(
        [results.estimate_class_mean(rng.beta(alphas[labels], 1), labels) for _ in range(300)]
    )
    expected = 100 * np.mean(alphas / (alphas + 1))
    assert np.mean((lows <= expected) & (expected <= highs)) >= 0.95


def get_data_sections(page):
    sections = re.findall(r'<section class="data">(.*?)</section>', page.read_text(), re.DOTALL)
    return [" ".join(html.unescape(re.sub(r"<[^>]*>", " ", section)).split()) for section in sections]


@pytest.mark.parametrize(("has_split", "expected_count"), [(False, 11), (True, 3)])
@pytest.mark.slow
def test_evaluation_data_is_not_described_as_training_data(tmp_path, has_split, expected_count):
    shapes = v2gcli.import_shapes(write_dataset(tmp_path / "own", train=2, test=1), points=64)
    model = v2gcli.distill(shapes, student="pointnet", method="none", epochs=0)
    data_directory = write_dataset(tmp_path / "field", ["mug"], train=11, test=3, split=has_split)
    for path in data_directory.rglob("mug_[012].off"):  # the model's own shapes
        path.unlink()
    page = v2gcli.report(v2gcli.eval(model, on=data_directory), out=tmp_path / "report.html")
    training_section, evaluation_section = get_data_sections(page)
    assert "Data: own 9 shapes in 3 classes: 6 for training" in training_section
    assert f"{expected_count} were scored" in evaluation_section
    assert evaluation_section.endswith(f"mug {expected_count} / 11")
    assert not re.search("[Tt]raining|drew", evaluation_section)


@pytest.mark.slow
def test_the_stated_test_fraction_is_that_of_the_counts(tmp_path):
    shapes = v2gcli.import_shapes(write_dataset(tmp_path / "data", train=7, test=0, split=False), points=64)
    model = v2gcli.distill(shapes, student="pointnet", method="none", epochs=0)
    (section,) = get_data_sections(v2gcli.report(model, out=tmp_path / "report.html"))
    percentages = [round(100 * int(count) / 7) for count in re.findall(r"\d+ / 0 / (\d+)", section)]
    assert len(percentages) == 3
    stated_range = re.search(r"Test shapes are (.*?) of each class", section)[1]
    assert stated_range == " to ".join(f"{value}%" for value in sorted({min(percentages), max(percentages)}))


@pytest.mark.slow
def test_commands_name_the_first_source_that_is_still_unchanged(tmp_path):
    project = tmp_path / "project"
    original = write_dataset(project / "original", train=2, test=1)
    store = project / "artifacts"
    shapes = v2gcli.import_shapes(original, points=64, artifacts=store)
    model = v2gcli.distill(shapes, student="pointnet", method="none", epochs=0, artifacts=store)
    for name in ("backup", "deleted"):
        assert v2gcli.import_shapes(shutil.copytree(original, project / name), points=64, artifacts=store).cached

    def get_imported_path():
        page = v2gcli.report(model.key, out=tmp_path / "report.html", artifacts=project / "artifacts")
        return re.search(r"v2g import (\S+)", read_page_text(page))[1]

    assert get_imported_path() == str(original)
    shutil.rmtree(project / "deleted")
    project = project.rename(tmp_path / "moved")
    assert get_imported_path() == str(project / "original")
    (project / "original/mug/train/mug_0.off").unlink()
    assert get_imported_path() == str(project / "backup")
    shutil.rmtree(project / "backup")
    assert get_imported_path() == "DATA"


def test_calibration_error_weighs_each_bin_by_its_shapes():
    bins, error = results.compute_calibration(np.array([1.0, 1.0, 1.0, 0.55]), np.array([1.0, 1.0, 0.0, 1.0]))
    assert [entry.sample_count for entry in bins] == [1, 3]
    assert error == pytest.approx((45 + 100) / 4)
