import json
import os
import pty
import resource
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import BACKBONE, COMMAND, QUICK_TEACHER, parse_json_lines, run_cli, write_dataset

TEACHER = f"train-teacher --backbone {BACKBONE} --no-pretrained --epochs 1"
HEAVY_MODULES = ("torch", "numba", "zarr", "timm", "scipy")


def run_shell_pipeline(*stages, command=COMMAND):
    script = " | ".join(f"{shlex.join(command)} {stage}" for stage in stages)
    return subprocess.run(["bash", "-o", "pipefail", "-c", script], capture_output=True, text=True, input="")


def list_built_kinds(process):
    assert process.returncode == 0, process.stderr
    return [line["kind"] for line in parse_json_lines(process) if not line["cached"]]


@pytest.fixture
def data_directory(tmp_path):
    return write_dataset(tmp_path / "data", train=2, test=1)


@pytest.mark.slow
def test_the_main_job_is_cached_and_reruns_only_what_is_below_a_change(data_directory):
    start = f"import {data_directory} --points 64", "render --size 32 --views 4"
    short = run_shell_pipeline(*start, TEACHER, "distill --epochs 1")
    assert list_built_kinds(short) == ["shapes", "views", "teacher", "descriptors", "visibility", "model"]
    assert "Rendering views: 9 shapes (0 cached)" in short.stderr
    assert "Training the student: 6 shapes in the training split" in short.stderr
    assert not any(line["key"][:6] in short.stderr for line in parse_json_lines(short))
    assert all(line.keys() == {"kind", "key", "path", "cached", "summary"} for line in parse_json_lines(short))

    explicit_stages = *start, "visibility", TEACHER, "extract-teacher-feats", "distill --epochs 1"
    rerun = run_shell_pipeline(*explicit_stages, command=[sys.executable, "-X", "importtime", "-m", "v2gcli"])
    assert list_built_kinds(rerun) == []
    assert parse_json_lines(rerun)[-1]["key"] == parse_json_lines(short)[-1]["key"]
    imported = {line.rpartition("|")[2].strip() for line in rerun.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint(HEAVY_MODULES)

    assert list_built_kinds(run_shell_pipeline(start[0], "render --size 40 --views 4", "visibility")) == ["views"]
    shutil.copy(data_directory / "mug/train/mug_0.off", data_directory / "mug/train/more.off")
    changed = run_shell_pipeline(*start, "visibility")
    assert list_built_kinds(changed) == ["shapes", "views", "visibility"]
    assert "Reading shapes: 10 shapes (10 cached)" in changed.stderr


@pytest.mark.slow
def test_lines_are_found_by_key_appear_once_and_are_forwarded_unchanged(tiny):
    custom_line = json.dumps(tiny.views.to_stream_record() | {"path": "/moved", "mine": "é"}, separators=(",", ":"))
    process = run_cli("visibility", "--artifacts", tiny.store, stdin=f"\ufeff{custom_line}\r\n\r\n{custom_line}\n")
    first, second = process.stdout.splitlines()
    assert first == custom_line
    assert json.loads(second)["summary"]["views"] == 4


@pytest.mark.slow
def test_a_line_from_other_shapes_is_not_used(tiny):
    stream = "".join(f"{json.dumps(artifact.to_stream_record())}\n" for artifact in (tiny.views, tiny.primitives))
    assert parse_json_lines(run_cli("visibility", stdin=stream))[-1]["summary"]["views"] == 12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "standard input is empty"),
        ("chair.off\n", "line 1, is not from a v2g stage"),
        ("[1, 2]\n", "is not from a v2g stage"),
        ('{"kind": "views", "key": "0123456789abcdef", "path": "/gone"}\n', "Run the stage that made it again"),
    ],
)
def test_empty_or_invalid_input_gets_one_short_message(text, message):
    process = run_cli("distill", stdin=text, expect_success=False)
    assert message in process.stderr
    assert (process.stdout, len(process.stderr.splitlines())) == ("", 1)


def test_arguments_win_over_a_pipe_and_say_so(tiny):
    process = run_cli("import", tiny.shapes.path, stdin="ignored")
    assert "unread" in process.stderr
    assert [line["key"] for line in parse_json_lines(process)] == [tiny.shapes.key]


@pytest.mark.slow
def test_out_changes_only_with_the_stream_and_never_after_a_failure(data_directory, tmp_path):
    out = tmp_path / "streams" / "shapes.jsonl"
    run_cli("import", tmp_path / "absent", "--out", out, expect_success=False)
    assert not out.exists()
    first = run_cli("import", data_directory, "--out", out)
    written = out.stat().st_mtime_ns
    run_cli("import", data_directory, "--out", out)
    assert (out.stat().st_mtime_ns, out.read_text()) == (written, first.stdout)
    assert parse_json_lines(run_cli("import", out, "--train-size", 3, "--out", out))[-1]["summary"]["train"] == 3
    assert len(out.read_text().splitlines()) == 2
    assert (
        "is not a saved stream"
        in run_cli(
            "import", data_directory, "--out", data_directory / "mug/train/mug_0.off", expect_success=False
        ).stderr
    )


@pytest.mark.slow
def test_a_terminal_gets_a_summary_and_bars_and_names_stay_text(data_directory):
    (data_directory / "mug").rename(data_directory / "[red]mug\x1b[2J")
    reader, writer = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "import", data_directory],
        stdin=writer,
        stdout=writer,
        stderr=writer,
        env=os.environ | {"TERM": "xterm"},
    ):
        os.close(writer)
        terminal_output = b""
        with pytest.raises(OSError, match="Input/output"):  # how a terminal ends
            while True:
                terminal_output += os.read(reader, 4096) or pytest.skip("this system's terminals end quietly")
    assert b"train 6, test 3" in terminal_output
    assert b"Reading shapes" in terminal_output
    assert rb"[red]mug\x1b[2J" in terminal_output
    assert b'"kind"' not in terminal_output


def test_a_closed_pipe_gets_a_message(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([*COMMAND, "import", tiny.shapes.path], stdout=writer, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith("Error: the next command closed the pipe")


@pytest.mark.slow
def test_a_full_disk_gets_a_message_and_the_next_run_finishes(tiny, store):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    arguments = "render", tiny.views.path, "--size", 32, "--views", 4
    assert "Free some space" in run_cli(*arguments, expect_success=False, preexec_fn=fill_disk).stderr
    assert not list(store.glob("views-*"))
    run_cli(*arguments)
    assert json.loads((store / tiny.views.name / "manifest.json").read_text())["files"] == tiny.views.manifest["files"]


@pytest.mark.slow
def test_concurrent_pipelines_build_an_artifact_once(tiny):
    command = [*COMMAND, "render", tiny.shapes.path, "--size", "64"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(json.loads(run.communicate()[0].splitlines()[-1])["cached"] for run in runs) == [False, True]


@pytest.mark.slow
def test_a_dry_runs_commands_make_the_runs_that_compare_needs(tiny):
    store = "--artifacts", tiny.store
    keys = {link["key"] for role, link in tiny.comparison.parents.items() if role[-1].isdigit()}
    commands = run_cli(
        "compare", tiny.descriptors.path, "--epochs", 1, "--seeds", 2, "--dry-run", *store
    ).stdout.splitlines()
    models = [parse_json_lines(run_cli(*shlex.split(command)[1:]))[-1] for command in commands]
    assert {model["key"] for model in models} == keys
    assert all(model["cached"] for model in models)


@pytest.mark.slow
def test_compare_says_when_the_teacher_is_no_better(tiny):
    untrained = tiny.run_stage("train_teacher", tiny.views, epochs=0, set={"readout": False}, **QUICK_TEACHER)
    tiny.run_stage("compare", untrained, epochs=8, batch_size=4, seeds=1)
    process = run_cli(
        "compare", untrained.path, "--epochs", 8, "--batch-size", 4, "--seeds", 1, "--artifacts", tiny.store
    )
    assert "scores no better than the student trained alone" in process.stderr
    assert parse_json_lines(process)[-1]["kind"] == "report"


@pytest.mark.slow
def test_table_sets_scores_beside_published_ones(tiny):
    row = run_cli("table", "--row", "a|b", tiny.report.path, "50").stdout.splitlines()[4]
    score = tiny.report.summary["accuracy"]
    assert row.startswith(rf"| a\|b | {score:.1f} | 50 | {score - 50:+.1f} | 9 test shapes |")


@pytest.mark.slow
def test_table_replaces_only_a_table(tiny, tmp_path):
    out = tmp_path / "table.md"
    for published in ("50", "60"):
        printed = run_cli("table", "--row", "a", tiny.report.path, published, "--out", out).stdout
        assert out.read_text().strip() == printed.strip()
    out.write_text(annotated := printed + "My own remarks.\n")
    assert (
        "not a saved table"
        in run_cli("table", "--row", "a", tiny.report.path, "-", "--out", out, expect_success=False).stderr
    )
    assert out.read_text() == annotated
