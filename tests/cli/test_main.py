"""Help, --config, protection of existing outputs, and the messages for exhausted disk space or memory."""

import inspect
import json
import os
import resource
import shlex
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path
from unittest import mock

import click
import pytest
import torch
from click.testing import CliRunner

import v2gcli
from tests.inference.commands import run_command
from tests.support import check_command, run_cli, write_dataset
from v2gcli import InputError
from v2gcli.cli.main import v2g as group
from v2gcli.stages.registry import STAGES
from v2gcli.store.artifact import Artifact


@pytest.mark.parametrize("name", group.commands)
def test_every_commands_help_has_an_example_of_it(name):
    example = CliRunner().invoke(group, [name, "--help"]).output.partition("Example:")[2]
    assert f"v2g {name}" in example


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "v2gcli", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"numpy", "rich", "torch"})


def test_the_shell_completes_commands_and_choices():
    def complete_command(arguments):
        completion_variables = {
            "_V2G_COMPLETE": "bash_complete",
            "COMP_WORDS": arguments,
            "COMP_CWORD": str(arguments.count(" ")),
        }
        return run_cli(env=os.environ | completion_variables).stdout.split()

    assert complete_command("v2g dis") == ["plain,distill"]
    assert complete_command("v2g distill --method v") == ["plain,vafp"]


@pytest.mark.parametrize("name", STAGES)
def test_each_stage_is_a_function_with_the_commands_options(name):
    function = getattr(v2gcli, "import_shapes" if name == "import" else name.replace("-", "_"))
    options = {option.name for option in group.commands[name].params} - {"arguments", "out", "config", "dry_run"}
    assert inspect.signature(function).parameters.keys() - {"source"} == options


@pytest.mark.parametrize("name", STAGES)
def test_a_command_with_no_options_has_the_functions_defaults(name):
    assert check_command([name]) == STAGES[name].settings()


CONFIG = """
[render]
size = 112

[Train_Teacher]
pretrained = false

[distill]
batch-size = 8
keep_size = true
student-arg = { size = "large" }
set = { learning_rate = 0.002, mirror = true }

[compare]
methods = ["none", "logit"]
vary = { epochs = [1, 2] }
"""


def parse_options(name, *arguments):
    return group.commands[name].make_context(name, list(map(str, arguments)), parent=click.Context(group)).params


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_command_reads_its_config_table(tmp_path, encoding):
    (file := tmp_path / "run.toml").write_text(CONFIG, encoding, newline="\r\n")
    flags = "--batch-size 8 --keep-size --student-arg size=large --set learning_rate=0.002 --set mirror=true"
    assert parse_options("distill", "--config", file) == parse_options("distill", *flags.split())
    assert parse_options("train-teacher", "--config", file) == parse_options("train-teacher", "--no-pretrained")
    assert parse_options("compare", "--config", file) == parse_options(
        "compare", *flags.split(), "--methods", "none,logit", "--vary", "epochs=[1,2]"
    )
    assert parse_options("ls", "--config", file) == parse_options("ls")


def test_the_command_line_wins_value_by_value(tmp_path):
    (file := tmp_path / "run.toml").write_text(CONFIG)
    options = parse_options("distill", "--batch-size", 4, "--set", "mirror=false", "--config", file)
    assert (options["batch_size"], options["set"]) == (4, {"learning_rate": 0.002, "mirror": False})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size = 112", "size is not a command's table"),
        ("[distil]", "distil is not a command's table"),
        ("[distill]\nepoch = 3", r"\[distill\] has no option epoch"),
        ("[render]\nsize = {a = 1}", "takes one value"),
        ("[render", "not TOML"),
        pytest.param("#" * (2 << 20), "1 MB at most", id="long"),
    ],
)
def test_an_error_in_any_table_is_reported(tmp_path, text, message):
    (file := tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        parse_options("render", "--config", file)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with 12 meshes in `data`, and an [import] table in `run.toml`."""
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data", classes=("chair", "mug"), train=5, test=1)
    (tmp_path / "run.toml").write_text('[import]\nup = "y"\npoints = 64\nval-fraction = 0.3\nout = "shapes.jsonl"\n')
    return tmp_path


def append_config(text):
    with Path("run.toml").open("a") as file:
        file.write(text)


def test_render_imports_with_the_import_table(project, capfd):
    shapes, views = run_command(capfd, "render", "data", "--size", 32, "--config", "run.toml").lines
    expected = v2gcli.import_shapes("data", up="y", points=64, val_fraction=0.3)
    assert (shapes["key"], expected.info.up) == (expected.key, "y")
    assert shapes["summary"]["val"] >= 2
    assert not (project / "shapes.jsonl").exists()
    stream = run_command(capfd, "import", "data", "--config", "run.toml").stdout
    assert (
        run_command(capfd, "render", "--size", 32, "--config", "run.toml", stdin=stream).lines[-1]["key"]
        == views["key"]
    )


@pytest.mark.slow
def test_distill_builds_the_same_artifacts_as_a_pipeline(project, tiny, capfd):
    teacher_options = "".join(f"{name} = {json.dumps(str(value))}\n" for name, value in tiny.probe_settings.items())
    append_config(
        f'[render]\nsize = 32\nviews = 4\nshading = "depth"\n[train-teacher]\n{teacher_options}'
        'set = { xrays = false }\n[extract-teacher-feats]\nprecision = "float32"\n'
        '[distill]\nepochs = 1\nstudent = "pointnet"\n'
    )
    direct = {line["kind"]: line["key"] for line in run_command(capfd, "distill", "data", "--config", "run.toml").lines}
    result = run_command(capfd, "import", "data", "--config", "run.toml")
    for command in ("render", "train-teacher", "extract-teacher-feats", "distill"):
        result = run_command(capfd, command, "--config", "run.toml", stdin=result.stdout)
    assert {line["kind"]: line["key"] for line in result.lines} == direct
    assert all(line["cached"] for line in result.lines)
    lines = run_command(capfd, "extract-teacher-feats", "data", "--config", "run.toml").lines
    assert lines[-1]["key"] == direct["descriptors"]


def test_compare_takes_defaults_from_the_distill_table(project, capfd):
    append_config("[distill]\nepochs = 7\nbatch-size = 4\nset = { mirror = true }\n[compare]\nbatch-size = 6\n")
    result = run_command(
        capfd, "compare", "data", "--methods", "none", "--seeds", 1, "--dry-run", "--config", "run.toml"
    )
    arguments = shlex.split(result.stdout)
    values = [arguments[arguments.index(flag) + 1] for flag in ("--epochs", "--batch-size", "--set", "--config")]
    assert values[:3] == ["7", "6", "mirror=true"]
    assert tomllib.loads(Path(values[3]).read_text()) == {"import": {"up": "y", "points": 64, "val_fraction": 0.3}}


@pytest.mark.slow
def test_auxiliary_input_takes_only_the_up_axis_from_the_import_table(project, tiny, capfd):
    report = Artifact.open(
        Path(
            run_command(capfd, "eval", tiny.model.path, "--on", "data", "--split", "all", "--config", "run.toml").lines[
                -1
            ]["path"]
        )
    )
    shapes = report.get_parent("shapes")
    assert (shapes.info.up, shapes.info.points, shapes.summary.get("val")) == ("y", tiny.shapes.info.points, None)


@pytest.mark.slow
def test_help_lists_what_set_takes():
    assert "shape_weight" in run_cli("distill", "--help").stdout
    assert "most_views" in run_cli("train-teacher", "--help").stdout
    assert "--set" not in run_cli("render", "--help").stdout


USERS_FILES = {
    "labels": '{"key": "a.off", "label": "chair"}\n',
    "paths": '{"kind": "mesh", "key": "a", "path": "a.off"}\n',
    "prose": 'the "key" is under the mat\n',
    "a stream with notes": "STREAM\nthe run for the paper\n",
    "a stream with records": 'STREAM\n{"key": "a.off", "path": "a.off"}\n',
    "a table": "### Mine\n\n| a | b |\n| --- | --- |\n| 1 | 2 |\n",
}


@pytest.mark.parametrize("kind", USERS_FILES)
def test_out_does_not_overwrite_a_user_file(tiny, tmp_path, capfd, kind):
    out = tmp_path / "mine.jsonl"
    out.write_text(text := USERS_FILES[kind].replace("STREAM", json.dumps(tiny.shapes.to_stream_record())))
    assert (
        "not a saved stream"
        in run_command(capfd, "import", tiny.shapes.path, "--out", out, expect_success=False).stderr
    )
    assert (
        "not a saved table"
        in run_command(capfd, "table", "--row", "a", "x", "-", "--out", out, expect_success=False).stderr
    )
    assert out.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_out_replaces_a_stream_however_a_shell_saved_it(tiny, tmp_path, capfd, encoding):
    out = tmp_path / "saved.jsonl"
    out.write_text(json.dumps(tiny.views.to_stream_record()) + "\r\n", encoding=encoding)
    run_command(capfd, "import", tiny.shapes.path, "--out", out)
    assert json.loads(out.read_text())["key"] == tiny.shapes.key


@pytest.mark.parametrize(("name", "limit"), [("all.h5", 500), ("all.h5", 30_000), ("directory", 30_000)])
@pytest.mark.slow
def test_a_full_disk_gets_a_message_and_leaves_no_hdf5(tiny, tmp_path, name, limit):
    (tmp_path / "out").mkdir()
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
    result = run_cli(
        "export", tiny.shapes.path, tmp_path / "out" / name, expect_success=False, preexec_fn=limit_file_size
    )
    assert (result.returncode, "Free some space" in result.stderr) == (1, True)
    assert list((tmp_path / "out").iterdir()) == []


def exhaust_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize("allocate", [lambda *_: torch.empty(2**60, dtype=torch.uint8), exhaust_gpu])
def test_running_out_of_memory_in_torch_gets_a_message(capfd, allocate):
    with mock.patch("v2gcli.cli.stage_commands.run_stage", allocate):
        assert "out of memory. Try" in run_command(capfd, "distill", "demo", expect_success=False).stderr


def test_other_torch_errors_are_not_reported_as_out_of_memory(capfd):
    mismatch = mock.patch("v2gcli.cli.stage_commands.run_stage", lambda *_: torch.ones(2) @ torch.ones(3))
    with mismatch, pytest.raises(RuntimeError):
        run_command(capfd, "distill", "demo")


@pytest.mark.slow
def test_every_kernel_loads_and_runs_where_no_cache_can_be_written(tmp_path):
    """Root may write anywhere, so the permission error is injected where numba probes a directory."""
    script = """
import importlib, pathlib, tempfile, numpy, v2gcli
def raise_permission_error(*arguments, **options): raise PermissionError(13, "read-only")
tempfile.TemporaryFile = raise_permission_error
root = pathlib.Path(v2gcli.__file__).parent
for file in root.rglob("*.py"):
    if "jit" in file.read_text() and "triton" not in file.parts:
        importlib.import_module(".".join(file.relative_to(root.parent).with_suffix("").parts))
from v2gcli.geometry.neighbours import _union_groups, label_connected_components
assert label_connected_components(4, numpy.array([[1, 2, 3]])).tolist() == [0, 1, 1, 1]
assert _union_groups.stats.cache_path is None
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"HOME": str(tmp_path)})
