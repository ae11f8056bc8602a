"""Saved streams and imported shapes, after `gc` and after their project has moved."""

import json
import shutil

import pytest

import v2gcli
from tests.inference.commands import run_command
from tests.store.test_store import make_builder, make_plan
from tests.support import write_dataset
from v2gcli.config.settings import StageSettings
from v2gcli.datasets.inputs import StageInputs
from v2gcli.stages.run import StageRun
from v2gcli.store.plan import BuildPlan
from v2gcli.store.store import Store


@pytest.fixture
def project(tmp_path, monkeypatch, capfd):
    """A directory with data, the default store, and a model whose stream names views that it was not built from."""
    monkeypatch.delenv("V2G_ARTIFACTS")
    write_dataset(tmp_path / "project/parts", train=2, test=1)
    monkeypatch.chdir(tmp_path / "project")
    shapes = run_command(capfd, "import", "parts", "--points", 64)
    views = run_command(capfd, "render", "--size", 32, "--views", 4, stdin=shapes.stdout)
    options = "--method", "none", "--student", "pointnet", "--epochs", 0, "--out", "streams/model.jsonl"
    run_command(capfd, "distill", *options, stdin=views.stdout)
    return tmp_path / "project"


def predict_label(capfd, project):
    (line,) = run_command(capfd, "predict", project / "streams/model.jsonl", project / "parts/mug/test/mug_2.off").lines
    return line["label"], line["score"]


@pytest.mark.parametrize("options", [(), ("--all",)])
@pytest.mark.slow
def test_a_saved_model_predicts_after_gc(project, capfd, options):
    expected = predict_label(capfd, project)
    run_command(capfd, "gc", "--delete", *options)
    assert not list(project.glob("artifacts/views-*"))
    assert predict_label(capfd, project) == expected
    assert "no longer exists" in run_command(capfd, "verify", "streams/model.jsonl").stderr


@pytest.mark.slow
def test_a_deleted_line_is_forwarded_and_is_never_replaced_by_defaults(project, capfd):
    run_command(capfd, "gc", "--delete")
    evaluation = run_command(capfd, "eval", "streams/model.jsonl")
    assert sorted(line["kind"] for line in evaluation.lines) == ["model", "report", "shapes", "views"]
    assert (
        "Run the stage that made it again"
        in run_command(capfd, "visibility", stdin=evaluation.stdout, expect_success=False).stderr
    )
    views = run_command(capfd, "render", "--size", 32, "--views", 4, stdin=evaluation.stdout)
    assert run_command(capfd, "visibility", stdin=views.stdout).lines[-1]["summary"]["views"] == 4


@pytest.mark.slow
def test_a_deleted_line_does_not_affect_a_search_for_other_shapes(project, capfd):
    run_command(capfd, "gc", "--delete")
    run = StageRun(StageSettings(), StageInputs.from_arguments(Store(), "streams/model.jsonl"))
    assert run.find_input("views", v2gcli.import_shapes("parts", points=96)) is None


@pytest.mark.slow
def test_a_moved_project_is_usable_from_another_directory(project, capfd, tmp_path, monkeypatch):
    expected = predict_label(capfd, project)
    (tmp_path / "archive").mkdir()
    moved = project.rename(tmp_path / "archive/renamed")
    monkeypatch.chdir(tmp_path)
    assert predict_label(capfd, moved) == expected
    evaluation = run_command(capfd, "eval", moved / "streams/model.jsonl")
    assert run_command(capfd, "visibility", stdin=evaluation.stdout).lines[-1]["summary"]["views"] == 4


def test_a_deleted_last_line_is_an_error_though_an_earlier_model_exists(capfd):
    store = Store()
    first, last = (store.get_or_build(make_plan("model", seed=seed), make_builder("weights")) for seed in (0, 1))
    shutil.rmtree(last.path)
    stream = "".join(f"{json.dumps(model.to_stream_record())}\n" for model in (first, last))
    assert (
        f"line 2: model {last.key} is neither"
        in run_command(capfd, "verify", "-", stdin=stream, expect_success=False).stderr
    )


def list_deleted_kinds(capfd, *options):
    return sorted(
        line["path"].rpartition("/")[2].partition("-")[0] for line in run_command(capfd, "gc", *options).lines
    )


@pytest.mark.parametrize("change", ["deleted", "emptied", "one file deleted"])
@pytest.mark.slow
def test_gc_all_keeps_shapes_that_cannot_be_rebuilt(project, capfd, change):
    assert list_deleted_kinds(capfd, "--all") == ["shapes", "views"]
    if change == "one file deleted":
        (project / "parts/mug/train/mug_0.off").unlink()
    else:
        shutil.rmtree(project / "parts")
    if change == "emptied":
        (project / "parts").mkdir()
    assert list_deleted_kinds(capfd, "--all", "--delete") == ["views"]
    assert run_command(capfd, "eval", "streams/model.jsonl").lines[-1]["summary"]["n"] == 3


@pytest.mark.slow
def test_gc_all_finds_a_source_that_moved_with_the_store(project, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    assert list_deleted_kinds(capfd, "--all") == ["shapes", "views"]


def test_gc_deletes_a_superseded_import_but_not_the_only_copy_of_a_source(tmp_path, capfd):
    data_directory = write_dataset(tmp_path / "data", train=2, test=1)
    superseded = v2gcli.import_shapes(data_directory, points=64)
    (data_directory / "mug/train/mug_0.off").unlink()
    assert [line["path"] for line in run_command(capfd, "gc", "--delete").lines] == [str(superseded.path)]

    (data_directory / "labels.csv").write_text("file,label\nmug/train/mug_1.off,mug\nlamp/train/lamp_1.off,lamp\n")
    only_copy = v2gcli.import_shapes(data_directory / "labels.csv", points=64)
    for name in ("mug", "lamp"):
        shutil.rmtree(data_directory / name)
    assert f"keeping {only_copy.name}" in run_command(capfd, "gc", "--delete").stderr
    assert only_copy.path.exists()
    run_command(capfd, "gc", only_copy.key, "--delete")
    assert not only_copy.path.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("shown_kind", "deleted_kind"), [("views", "visibility"), ("visibility", "views")])
def test_show_draws_a_stream_whose_companion_artifact_was_deleted(tiny, tmp_path, capfd, shown_kind, deleted_kind):
    shapes = v2gcli.import_shapes(tiny.data_directory, points=64)
    artifacts = {"views": v2gcli.render(shapes, size=32, views=4), "visibility": v2gcli.visibility(shapes, views=4)}
    stream = "".join(f"{json.dumps(artifacts[kind].to_stream_record())}\n" for kind in (deleted_kind, shown_kind))
    shutil.rmtree(artifacts[deleted_kind].path)
    (line,) = run_command(capfd, "show", "--count", 1, "--out", tmp_path / "figure.png", stdin=stream).lines
    assert (line["key"], line["missing"]) == (artifacts[shown_kind].key, [])
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_an_optional_input_is_found_despite_a_later_line_whose_parent_was_deleted():
    store = Store()
    shapes = store.get_or_build(make_plan(), make_builder("shapes"))
    views, deleted_views = (
        store.get_or_build(make_plan("views", shapes, size=size), make_builder("")) for size in (1, 2)
    )
    teacher_plan = BuildPlan("teacher", "test", 1, {}, {"shapes": shapes, "views": deleted_views})
    teacher = store.get_or_build(teacher_plan, make_builder("weights"))
    shutil.rmtree(deleted_views.path)
    run = StageRun(StageSettings(), StageInputs(artifacts=[views, teacher]))
    assert run.find_optional_input("views", shapes, lambda _: True).key == views.key
    with pytest.raises(v2gcli.InputError, match="which is gone"):
        run.find_input("views", shapes)
