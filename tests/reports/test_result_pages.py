"""The pages of `report` and `similar` in Chromium, with fabricated scores and matches."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import v2gcli
from v2gcli.config.settings import SimilarSettings
from v2gcli.curation.similar import Match, RetrievalResult, _save_match_page
from v2gcli.datasets.inputs import StageInputs
from v2gcli.reports.model_report import build_line_chart, find_weakest_classes
from v2gcli.reports.previews import build_stored_previews
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import read_json

pytestmark = pytest.mark.slow
both_widths = pytest.mark.parametrize("viewport_width", [640, 1366])
CLASSES = ["socket_screw", "flat_washer", "<b>angle</b>"]
CONFUSION = np.array([[900, 3, 0], [0, 700, 10], [380, 0, 7]])
LOSSES = [3.0, 2.0, 1.5, 1.0]


@pytest.fixture(scope="module")
def report_path(tiny, tmp_path_factory):
    """The report of an untrained model, whose scores and history are replaced by those of 2,000 shapes."""
    directory = tmp_path_factory.mktemp("report")
    model = tiny.run_stage("distill", tiny.shapes, student="pointnet", method="none", epochs=0)
    store = shutil.copytree(tiny.store, directory / "store")
    truth, predicted = np.divmod(np.repeat(range(9), CONFUSION.ravel()), 3)
    scores = read_json(model.path / "scores.json") | {
        "classes": CLASSES,
        "n": 2000,
        "rows": [position % 33 for position in range(2000)],
        "names": [f"part_{position}.stl" for position in range(2000)],
        "truth": truth.tolist(),
        "predicted": predicted.tolist(),
        "confidence": np.linspace(0.4, 1, 2000).tolist(),
        "confusion": CONFUSION.tolist(),
    }
    history = [{"epoch": epoch, "loss": loss, "val_accuracy": 90 - 9 * loss} for epoch, loss in enumerate(LOSSES, 1)]
    (store / model.name / "scores.json").write_text(json.dumps(scores))
    (store / model.name / "history.json").write_text(json.dumps(history))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Artifact, "verify_checksums", lambda *arguments: None)
        return v2gcli.report(model.key, out=directory / "report.html", artifacts=store)


def test_the_report_opens_with_the_model_and_its_weakest_class(report_path, visit):
    page = visit(report_path)
    assert page.inner_text("h1") == "Report: pointnet model of data"
    overview = page.inner_text(".overview")
    assert "into 3 classes: socket_screw, flat_washer, <b>angle</b>." in overview
    assert "24 labelled shapes from data" in overview
    assert page.inner_text(".weakest") == "Its weakest class is <b>angle</b> (2% right of 387)."
    assert page.locator("tr.weak th").all_inner_texts() == ["<b>angle</b> weak"]


def test_the_loss_curve_follows_the_history(report_path, visit):
    curves = visit(report_path).locator(".curves figure")
    assert curves.locator("figcaption").all_inner_texts() == ["Training loss", "Validation"]
    points = np.array(
        [pair.split(",") for pair in curves.locator("polyline").first.get_attribute("points").split()], float
    )
    ticks = {
        text.text_content(): float(text.get_attribute("y")) - 4 for text in curves.first.locator("text[x='-8']").all()
    }
    assert points[:, 0].tolist() == [0, 120, 240, 360]
    assert points[:, 1] == pytest.approx([ticks[f"{loss:g}"] for loss in LOSSES], abs=0.1)


@pytest.mark.parametrize("values", [{1: 2.0}, {1: 0.0, 2: 0.0}, {1: 1.0, 2: float("nan")}])
def test_a_degenerate_curve_stays_inside_its_axes(values):
    points = np.array(build_line_chart("loss", {"total": values})["series"]["total"])
    assert ((points >= 0) & (points <= 1)).all()


def test_equal_classes_have_no_weakest():
    assert find_weakest_classes(["a", "a", "b", "b"], np.array([1.0, 0, 0, 1])) == {}


@both_widths
def test_a_confusion_cell_shows_its_shapes(report_path, visit):
    page = visit(report_path)
    for predicted, first_position, count in ((1, 900, 3), (2, 1993, 7)):
        page.get_by_role("button", name=str(count), exact=True).click()
        assert page.inner_text("#cell-title").endswith(f"predicted as {CLASSES[predicted]}")
        expected = [f"part_{position}.stl" for position in range(first_position, first_position + count)]
        assert page.locator("#cell-shapes .name").all_text_contents() == expected
        assert page.locator("#cell-shapes img[src^='data:image']").count() == count
        page.click("#cell .close")


@both_widths
def test_tables_keep_names_on_one_line_and_the_page_fits(report_path, visit):
    page = visit(report_path)
    line_counts = page.evaluate("""[...document.querySelectorAll(".by-class tbody th, #scores b, .confusion .name")]
        .map((cell) => {
            const range = new Range();
            range.selectNode(cell.firstChild);
            return range.getClientRects().length;
        })""")
    assert line_counts == [1] * 10
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_page_and_its_thumbnails_follow_the_system_theme(report_path, visit):
    page, brightness = visit(report_path), {}
    page.locator(".mistakes").scroll_into_view_if_needed()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        pixels = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("L"))
        brightness[scheme] = np.mean(pixels > 200)
    assert brightness["light"] > 0.75
    assert brightness["dark"] < 0.05


@both_widths
def test_similar_shows_the_library_the_matches_and_the_failures(tiny, visit, tmp_path):
    settings, path = SimilarSettings(artifacts=tiny.store, where={"thread": "M8"}), tmp_path / "matches.html"
    result = RetrievalResult("scan.ply", [Match("<i>screw</i>.stl", 0.9, [], {"thread": "<b>M8</b>"})])
    previews = build_stored_previews(tiny.shapes, [0, 1], 1)
    failures = ["<bad>.off: the file is empty"]
    _save_match_page(
        path, StageRun(settings, StageInputs()), tiny.shapes, [(result, previews[0], [1])], failures, 7, settings
    )
    page = visit(path)
    assert page.inner_text("h1") == "Similar shapes in data"
    assert page.inner_text("#scope").startswith("The nearest of 7 shapes with thread = M8,")
    assert page.locator("#failures li").all_inner_texts() == failures
    match = page.locator("figure").nth(1)
    assert match.locator(".metadata").text_content() == "thread: <b>M8</b>"
    assert list(map(float, match.locator(".dimensions").text_content().split()[::2])) == previews[1].dimensions
    match.locator(".enlarge").click()
    assert page.inner_text("#viewer-name") == "<i>screw</i>.stl"
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
