"""The papers' Make targets, at smoke scale."""

import shlex
import subprocess
from pathlib import Path

import pytest

from tests.datasets.public_sets import write_public_datasets
from tests.inference.commands import run_command
from tests.support import COMMAND, check_command, write_dataset
from v2gcli.store.artifact import Artifact

ROOT = Path(__file__).parent.parent


def run_make(*arguments, command=shlex.join(COMMAND)):  # noqa: B008
    return subprocess.run(
        ["make", "-C", ROOT, f"V2G={command}", *map(str, arguments)], capture_output=True, text=True, input=""
    )


def list_planned_commands(*arguments):
    """Return the arguments after `v2g` of each command that `make papers` would run."""
    plan = run_make("--dry-run", "papers", *arguments, command="v2g")
    assert (plan.returncode, plan.stderr) == (0, "")
    lines = [line.removesuffix(">/dev/null") for line in plan.stdout.splitlines() if line.startswith("v2g ")]
    return [shlex.split(line)[1:] for line in lines]


def test_every_target_at_every_scale_is_made_of_real_commands(tmp_path):
    for scale in ("paper", "small", "smoke"):
        commands = list_planned_commands(f"SCALE={scale}", f"OUT={tmp_path}")
        assert sum(argv[0] == "table" for argv in commands) == 16
        for argv in commands:
            settings = check_command(argv)
            if argv[0] == "import":
                assert settings.keep_strays == (scale == "paper")


@pytest.mark.parametrize("scale", ["smoke", "paper"])
@pytest.mark.slow
def test_public_layouts_import_with_each_targets_flags(tmp_path, capfd, scale):
    sources = write_public_datasets(tmp_path / "public data")
    variables = [f"{name}={path}" for name, path in sources.items()]
    commands = list_planned_commands(f"SCALE={scale}", f"OUT={tmp_path}", "LABEL_COUNTS=16", *variables)
    expected = {
        sources["MODELNET40"]: ("ModelNet", 3, 0),
        sources["SHAPENET"]: ("ShapeNetCore", 3, 0),
        sources["SHAPENETPART"]: ("ShapeNetPart", 16, 50),
        sources["SCANOBJECTNN"]: ("ScanObjectNN", 15, 0),
        sources["SCANNET10"]: ("ScanNet10", 10, 0),
    }
    imports = [argv for argv in commands if argv[0] == "import"]
    assert {Path(argv[1]) for argv in imports} == set(expected)
    for argv in imports:
        shapes = Artifact.open(Path(run_command(capfd, *argv).lines[-1]["path"]))
        assert (*shapes.info.layouts, len(shapes.info.classes), len(shapes.info.parts)) == expected[Path(argv[1])]
        assert shapes.summary["train"] >= 16
        assert shapes.summary["test"] >= 3


@pytest.mark.slow
def test_table_is_cached_tracks_new_files_and_leaves_no_output_on_failure(tmp_path):
    data, out = write_dataset(tmp_path / "data", train=4, test=1), tmp_path / "out"
    options = "-j2", "SCALE=smoke", f"OUT={out}", f"MODELNET40={data}", "SUBSET="
    first = run_make("v2gd-table6", *options)
    assert first.returncode == 0, first.stderr
    assert [line.split(" | ")[2] for line in first.stdout.splitlines() if "-points |" in line] == [
        "91.2",
        "93.0",
        "93.5",
    ]

    def read_modification_times():
        return {file.name: file.stat().st_mtime_ns for file in out.iterdir()}

    before = read_modification_times()
    assert "distill" not in run_make("v2gd-table6", *options).stdout
    assert read_modification_times() == before

    (data / "mug/train/mug_0.off").unlink()
    run_make(out / "points-views.jsonl", *options)
    assert read_modification_times()["points-views.jsonl"] > before["points-views.jsonl"]
    assert run_make(out / "pointnet-none.jsonl", *options, "STUDENT=--batch-size 0").returncode != 0
    assert "pointnet-none.jsonl" not in read_modification_times()
