import json
import os
import sys

import pytest
from matplotlib.figure import Figure
from PIL import Image

from tests.reports.helpers import copy_artifacts
from tests.support import parse_json_lines, run_cli
from v2gcli import InputError
from v2gcli.cli.report_commands import show
from v2gcli.reports.provenance import collect_lineage

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def close_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)


def test_a_stream_gives_one_record_and_a_figure_without_torch(tiny, tmp_path):
    stream = "".join(json.dumps(artifact.to_stream_record()) + "\n" for artifact in (tiny.shapes, tiny.model))
    process = run_cli("show", stdin=stream, cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    (line,) = parse_json_lines(process)
    assert (line["key"], line["summary"], line["settings"]) == (tiny.model.key, tiny.model.summary, tiny.model.settings)
    assert sorted(entry["kind"] for entry in line["lineage"]) == [
        "descriptors",
        "shapes",
        "teacher",
        "views",
        "visibility",
    ]
    assert [str(path) for path in tmp_path.iterdir()] == [line["picture"]] == [f"{tmp_path}/{tiny.model.name}.png"]
    assert Image.open(line["picture"]).format == "PNG"
    imported = {text.rpartition("|")[2].strip() for text in process.stderr.splitlines()}
    assert "matplotlib.figure" in imported
    assert not imported & {"torch", "matplotlib.pyplot"}


def test_a_terminal_gets_text_with_no_codes_from_a_path(tiny, tmp_path, capfd, monkeypatch):
    views = copy_artifacts(tmp_path / "[red]\x1b[2J", tiny.views)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show.main([str(views.path), "--out", str(tmp_path / "new/figure.PNG")], standalone_mode=False)
    out = capfd.readouterr().out
    assert "\x1b[2J" not in out
    assert all(text in out for text in (r"[red]\x1b[2J", "shading", tiny.shapes.key, "gone", "new/figure.PNG"))
    assert Image.open(tmp_path / "new/figure.PNG").format == "PNG"


def test_on_imports_its_data_and_builds_nothing_else(tiny, tmp_path, store, capfd):
    arguments = [tiny.pretrained.path, "--on", tiny.data_directory, "--count", 1, "--out", tmp_path / "figure.png"]
    show.main(list(map(str, arguments)), standalone_mode=False)
    assert json.loads(capfd.readouterr().out)["missing"] == []
    assert [path.name.partition("-")[0] for path in store.glob("[!.]*")] == ["shapes"]


def test_invalid_output_paths_are_rejected(tiny, tmp_path, monkeypatch):
    shapes = copy_artifacts(tmp_path, tiny.shapes)
    (tmp_path / "link").symlink_to(shapes.path / "arrays.zarr")
    monkeypatch.chdir(shapes.path)
    before = sorted(tmp_path.rglob("*"))
    for arguments, message in [
        ([shapes.path], "inside the artifact"),
        ([shapes.path, "--out", tmp_path / "link/figure.png"], "inside the artifact"),
        ([shapes.path, "--out", tmp_path / "model.jsonl"], "ends in .png"),
        (["demo"], "v2g import demo"),
    ]:
        with pytest.raises(InputError, match=message):
            show.main(list(map(str, arguments)), standalone_mode=False)
    assert sorted(tmp_path.rglob("*")) == before


def test_lineage_reports_each_ancestors_state(tiny, tmp_path):
    model = copy_artifacts(tmp_path, tiny.teacher, tiny.views, tiny.shapes, tiny.descriptors, tiny.model)
    (tmp_path / tiny.descriptors.name / "manifest.json").write_text("{")
    (tmp_path / tiny.views.name / "manifest.json").write_text(json.dumps(tiny.views.manifest | {"digest": "other"}))
    entries = {entry["kind"]: entry for entry in collect_lineage(model)}
    states = {"shapes": "present", "teacher": "present", "descriptors": "damaged", "visibility": "gone"}
    assert {kind: entry["state"] for kind, entry in entries.items()} == states | {"views": "rebuilt"}
    assert (entries["views"]["of"], entries["teacher"]["settings"]) == (tiny.teacher.key, tiny.teacher.settings)


def test_only_a_generated_figure_is_replaced(tiny, tmp_path):
    def run_show(name, *options):
        show.main(
            [str(tiny.shapes.path), "--count", "1", "--out", str(tmp_path / name), *options], standalone_mode=False
        )

    Image.new("RGB", (4, 4)).save(tmp_path / "photo.png")
    Figure().savefig(tmp_path / "plot.png")
    (tmp_path / "text.png").write_text("notes")
    for name in ("photo.png", "plot.png", "text.png"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(InputError, match="not a figure that v2g generated"):
            run_show(name)
        assert (tmp_path / name).read_bytes() == before
    run_show("photo.png", "--force")
    run_show("photo.png")
    assert Image.open(tmp_path / "photo.png").width > 4
