from itertools import combinations

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

from tests.reports.helpers import compose_test_figure
from v2gcli.reports.charts import BarChart, ConfusionMatrixChart, ScatterChart
from v2gcli.reports.figure import (
    Gallery,
    Thumbnail,
    escape_missing_glyphs,
    lay_out_figure,
    measure_text_width,
    truncate_text,
    use_figure_style,
)
from v2gcli.reports.show import save_figure

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = ["$x^$", r"$\nosuch$", "_hidden", "стул", "椅子", "桌子", "कुर्सी", "red\x1b[31m\n", "bad\udcff", "long" * 60]


def draw_panels(*panels):
    """Return the figure, and each text on it with its bounding box."""
    with use_figure_style():
        figure = lay_out_figure("title", " ".join(NAMES), NAMES, panels)
        figure.draw_without_rendering()
        texts = [*figure.texts]
        for axes in figure.axes:
            texts += [*axes.texts, *(axes.get_xticklabels() if axes.axison else [])]
        return figure, [(text.get_text(), text.get_window_extent()) for text in texts if text.get_text()]


@pytest.mark.slow
def test_any_name_stays_text_and_stays_on_the_page():
    count, image = len(NAMES), np.zeros((8, 8, 3), np.uint8)
    rows = np.arange(count)
    with matplotlib.rc_context({"text.usetex": True}):
        figure, boxes = draw_panels(
            BarChart("bars", NAMES, {"train": [1] * count}, is_stacked=True),
            ConfusionMatrixChart("confusion", NAMES, np.eye(count, dtype=int), np.ones(count)),
            Gallery("gallery", [Thumbnail(0, [image], name, name) for name in NAMES]),
            ScatterChart("scatter", rows, np.stack([rows, rows], 1), rows, rows > 4, NAMES),
        )
    texts = [text for text, _ in boxes]
    assert all(texts.count(name) >= 6 for name in NAMES[:4])
    assert all(text.isprintable() for text in texts)
    assert [text for text, box in boxes if figure.bbox.count_contains(box.corners()) < 4] == []
    assert len({escape_missing_glyphs(name) for name in NAMES}) == count


def test_a_long_name_keeps_both_ends():
    truncated = truncate_text("bracket_" + "x" * 80 + "_M8", 120)
    assert truncated.startswith("brack")
    assert truncated.endswith("_M8")
    assert measure_text_width(truncated) <= 120


@pytest.mark.slow
def test_no_texts_overlap_in_a_matrix_of_forty_classes():
    counts = 100 * np.eye(40, dtype=int) + 12 * np.eye(40, k=1, dtype=int)
    figure, boxes = draw_panels(
        ConfusionMatrixChart("confusion", [f"night_stand_{n}" for n in range(40)], counts, counts.sum(1))
    )
    assert not any(first.overlaps(second) for (_, first), (_, second) in combinations(boxes, 2))
    cells = {text.get_position(): text.get_text() for text in figure.axes[0].texts if type(text) is Text}
    assert (cells[1, 0], cells[0, 0]) == ("12", "100")  # a row is a true class


def test_a_gallery_puts_each_image_above_its_caption(tiny, tmp_path):
    figure_spec = compose_test_figure(tiny.shapes, count=1)
    figure_spec.panels = [
        Gallery("g", [Thumbnail(n, [np.full((8, 8, 3), 10 * n, np.uint8)], f"#{n}") for n in range(11)])
    ]
    figure = save_figure(figure_spec, "", tmp_path / "figure.png")
    pixels = np.asarray(Image.open(tmp_path / "figure.png"))[::-1]
    captions = {text.get_text(): text.get_position() for text in figure.texts}
    for number in range(11):
        x, y = map(int, captions[f"#{number}"])
        assert (pixels[y + 30 : y + 190, x : x + 170, :3] == 10 * number).all()


@pytest.mark.parametrize("name", ["visibility", "descriptors", "model", "svm_report", "comparison"])
@pytest.mark.slow
def test_every_panel_reaches_the_file(tiny, name, tmp_path):
    figure_spec = compose_test_figure(getattr(tiny, name), count=1)
    figure = save_figure(figure_spec, "", tmp_path / "figure.png")
    assert not figure_spec.warnings
    assert set() < {panel.title for panel in figure_spec.panels} <= {text.get_text() for text in figure.texts}
    assert Image.open(tmp_path / "figure.png").size == tuple(figure.bbox.size.round())


def test_a_failed_write_leaves_the_old_file(tiny, tmp_path, monkeypatch):
    def raise_write_error(figure, path, **options):
        path.write_bytes(b"half")
        raise OSError("no space")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", raise_write_error)
    (tmp_path / "figure.png").write_bytes(b"old")
    with pytest.raises(OSError, match="no space"):
        save_figure(compose_test_figure(tiny.shapes, count=1), "", tmp_path / "figure.png")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"figure.png": b"old"}
