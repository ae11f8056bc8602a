"""`compare`: the scratch variant, grids of --vary, and the validation that --dry-run shares with a run."""

import shlex
import sys

import pytest

import v2gcli
from tests.inference.commands import run_command
from tests.support import BACKBONE, check_command
from v2gcli import InputError
from v2gcli.reports.provenance import ReproductionScript
from v2gcli.store.artifact import Artifact
from v2gcli.store.store import Store

pytestmark = pytest.mark.slow

VECTOR_ENCODER = """
from torch import nn

class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 16)

    def forward(self, points):
        return super().forward(points).relu().amax(1)
"""


@pytest.fixture
def shapes(tiny):
    """Shapes with a validation split."""
    return tiny.run_stage("import_shapes", tiny.shapes, val_fraction=0.3)


@pytest.fixture
def vector_student(tmp_path, monkeypatch):
    (tmp_path / "vector_encoder.py").write_text(VECTOR_ENCODER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "vector_encoder:Net"
    sys.modules.pop("vector_encoder", None)


def parse_dry_run(capfd, *arguments):
    """Return the settings of each command that a dry run prints."""
    lines = run_command(capfd, "compare", *arguments, "--dry-run").stdout.splitlines()
    return [check_command(shlex.split(line)[1:]) for line in lines]


def test_scratch_is_listed_first_and_measured_against_the_baseline(tiny, capfd):
    arguments = [tiny.shapes.path, "--methods", "none", "--epochs", 0, "--seeds", 1, "--artifacts", tiny.store]
    result = run_command(capfd, "compare", *arguments)
    report = Artifact.open(tiny.store / result.lines[-1]["path"])
    scratch, baseline = report.summary["methods"].values()
    assert list(report.summary["methods"]) == ["scratch", "none"]
    assert report.summary["baseline"] == scratch["baseline"] == "none" and "gain" not in baseline
    assert scratch["gain"] == pytest.approx(scratch["mean"] - baseline["mean"], abs=0.011)
    assert ["pretrained_digest" in report.get_parent(f"{name} 0").settings for name in ("scratch", "none")] == [0, 1]
    row = next(line for line in result.stderr.splitlines() if line.split()[:1] == ["scratch"])
    assert row.split()[-2:] == [f"{scratch['gain']:+.2f}", "none"]
    assert [settings.init for settings in parse_dry_run(capfd, *arguments)] == ["none", None]
    assert [settings.init for settings in parse_dry_run(capfd, *arguments, "--student", "pointnet")] == [None]


def test_repeated_vary_gives_every_combination_for_every_seed(tiny, shapes, capfd):
    vary = "--vary", "batch-size=4,8", "--vary", "learning_rate=0.1,0.2"
    runs = parse_dry_run(capfd, shapes.path, "--methods", "none", "--seeds", 2, *vary, "--artifacts", tiny.store)
    assert [(settings.seed, settings.batch_size, settings.set["learning_rate"]) for settings in runs] == [
        (seed, batch_size, learning_rate) for seed in (0, 1) for batch_size in (4, 8) for learning_rate in (0.1, 0.2)
    ]


def test_upstream_options_get_a_teacher_each_and_a_dry_run_makes_the_same_models(
    tiny, shapes, vector_student, tmp_path, capfd
):
    config = tmp_path / "teacher.toml"
    config.write_text(f'[train-teacher]\nbackbone = "{BACKBONE}"\npretrained = false\nepochs = 0\n')
    views = tiny.run_stage("render", shapes, size=32, views=4)
    arguments = [views.path, "--methods", "none,feature", "--student", vector_student, "--epochs", 1, "--seeds", 1]
    arguments += ["--vary", "views=4,6", "--vary", "train-teacher.readout=false,true"]
    arguments += ["--config", config, "--artifacts", tiny.store]
    commands = run_command(capfd, "compare", *arguments, "--dry-run").stdout.splitlines()
    report = Artifact.open(tiny.store / run_command(capfd, "compare", *arguments).lines[-1]["path"])

    grid = [(count, readout) for count in (4, 6) for readout in (False, True)]
    names = [f"feature views={count} train-teacher.readout={readout}" for count, readout in grid]
    methods = report.summary["methods"]
    assert list(methods) == ["none", *names]
    assert [result.get("baseline") for result in methods.values()] == [None, None, *[names[0]] * 3]
    assert "teacher_accuracy" not in report.summary
    for name, (count, readout) in zip(names, grid, strict=True):
        teacher = report.get_parent(f"{name} 0").get_parent("teacher")
        assert teacher.get_parent("views").settings == views.settings | {"views": count}
        assert (teacher.settings["backbone"], teacher.settings["teaching"]["readout"]) == (BACKBONE, readout)
    keys = [run_command(capfd, *shlex.split(command)[1:]).lines[-1]["key"] for command in commands]
    assert keys == [report.parents[f"{name} 0"]["key"] for name in methods]

    script = ReproductionScript(Store(tiny.store))
    script.add_artifact(report)
    assert check_command(shlex.split(script.lines[-1])[1:]).vary == {
        "views": "4,6",
        "train-teacher.readout": "false,true",
    }
    with pytest.raises(InputError, match="needs a new teacher for each value"):
        v2gcli.compare(teacher, vary={"views": [4, 6]})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task recon", "use eval-svm"),
        ("--vary epochs=1,2 --split test", "the test split must not"),
        ("--vary learning_rat=1,2", "not an option or a --set value"),
        ("--vary points=64,128", "share the task, the store and the imported shapes"),
        ("--vary views=4,5", "--views must be one of"),
        ("--vary views=4,6 --vary render.views=4,12", "name the same option"),
        ("--vary views=4,6 --methods none", "changes the teacher"),
        ("--vary teacher=probe,dense --vary train-teacher.epochs=1,2", "--teacher probe cannot be combined"),
        ("--set learning_rat=1", "has no such value"),
        ("--student lean,pointnet3 --methods none", "--student must be one of"),
        ("--student-arg depth=3", "check --student-arg"),
        ("--student vector_encoder:Net --methods vafp", "one vector per shape"),
        ("--student pointnet --init pretrained", "--init pretrained needs"),
        ("--attributes intensity", "lack it"),
        ("--unlabelled absent --methods vafp", "no such file"),
    ],
)
@pytest.mark.usefixtures("vector_student")
def test_a_dry_run_and_a_run_reject_the_same_options_before_training(shapes, store, capfd, flags, message):
    for mode in (["--dry-run"], []):
        result = run_command(capfd, "compare", shapes.path, *flags.split(), *mode, expect_success=False)
        assert message in result.stderr and not result.stdout
    assert not list(store.glob("*/manifest.json"))
