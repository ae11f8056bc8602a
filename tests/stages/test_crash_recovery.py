"""Stages that are killed or stopped, and then run again."""

import multiprocessing
import random
import signal
import subprocess
import time

import pytest

import v2gcli
from tests.support import COMMAND, QUICK_TEACHER, parse_json_lines, run_cli
from v2gcli.store.store import Store

pytestmark = pytest.mark.slow

# Preloading these modules in the fork server saves each run several seconds of imports.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["timm", "torch._dynamo", "v2gcli.training.scoring", __name__])


def run_stage(stage, source, settings):
    from v2gcli.training import trainer

    trainer.CHECKPOINT_SECONDS = 0
    getattr(v2gcli, stage)(*source, threads=1, **settings)


def list_progress_files(store):
    paths = [*store.glob(".work/*/scratch/*/*.json"), *store.glob(".work/*/scratch/checkpoint.safetensors")]
    return {(path, path.stat().st_mtime_ns) for path in paths if path.exists()}


def wait_for_progress(store, is_alive):
    before = list_progress_files(store)
    while is_alive() and list_progress_files(store) <= before:
        time.sleep(0.002)


@pytest.fixture(scope="module")
def cases(tiny):
    primitives = tiny.run_stage("gen_primitives", count=400, points=128)
    pruning = {"student": "pointnet", "tasks": "type", "prune_to": tiny.shapes, "min_size": 20, "batch_size": 8}
    return {
        "import_shapes": (["demo"], {"points": 128}),
        "gen_primitives": ([], {"count": 1200, "points": 128}),
        "render": ([primitives], {"size": 32, "views": 4, "mode": "points"}),
        "visibility": ([primitives], {}),
        "train_teacher": ([tiny.views], {"epochs": 6, "batch_size": 8, **QUICK_TEACHER}),
        "distill": ([[tiny.visibility, tiny.descriptors]], {"epochs": 3, "batch_size": 8}),
        "pretrain": ([tiny.primitives], {"epochs": 3, **pruning}),
        "prune": ([primitives], {"keep": 390, "by": "random"}),
    }


@pytest.mark.parametrize(
    "stage",
    ["import_shapes", "gen_primitives", "render", "visibility", "train_teacher", "distill", "pretrain", "prune"],
)
def test_killed_and_resumed_stage_matches_an_uninterrupted_run(cases, stage, store, tmp_path):
    source, settings = cases[stage]
    check_kills(stage, source, settings, store, tmp_path)


def test_killed_and_resumed_embedding_extraction_matches_an_uninterrupted_run(tiny, store, tmp_path):
    shapes = v2gcli.import_shapes("demo", points=64)
    v2gcli.render(shapes, **tiny.views.settings)
    check_kills("extract_teacher_feats", [tiny.teacher], {"on": shapes}, store, tmp_path)


def check_kills(stage, source, settings, store, tmp_path):
    rng = random.Random(stage)
    for _ in range(2):
        process = PROCESSES.Process(target=run_stage, args=(stage, source, settings | {"artifacts": store}))
        process.start()
        wait_for_progress(store, process.is_alive)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.join()
    resumed, uninterrupted = (
        getattr(v2gcli, stage)(*source, threads=1, artifacts=store_root, **settings)
        for store_root in (store, tmp_path / "uninterrupted")
    )
    assert resumed.manifest["run"]["resumed"]
    assert resumed.manifest["files"] == uninterrupted.manifest["files"]
    assert Store(store).list_unfinished_builds() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_data_stage_and_keeps_its_blocks(number, store):
    arguments = ["gen-primitives", "--count", "200000", "--points", "64", "--threads", "2"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        wait_for_progress(store, lambda: process.poll() is None)
        process.send_signal(number)
        output, errors = process.communicate()
    assert (process.returncode, output) == (128 + number, "")
    assert errors.splitlines()[-1].startswith("Stopped. A stage keeps its work")
    assert 0 < len(list_progress_files(store)) < 1000


def test_sigterm_checkpoints_training_at_the_next_step(tiny, store, tmp_path, monkeypatch):
    (tmp_path / "stopping.py").write_text(
        "import os, signal, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self):\n"
        "        super().__init__(3, 8)\n"
        "        self.calls = 0\n"
        "    def forward(self, points):\n"
        "        print('chatter')\n"
        "        self.calls += self.training\n"
        "        if self.calls == 5 and os.environ.get('STOP'):\n"
        "            os.kill(os.getpid(), signal.SIGTERM)\n"
        "        return super().forward(points)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOP", "1")
    flags = "--student", "stopping:Net", "--method", "none", "--epochs", 3, "--batch-size", 8, "--threads", 1
    assert run_cli("distill", tiny.shapes.path, *flags, expect_success=False).returncode == 128 + signal.SIGTERM
    monkeypatch.delenv("STOP")
    process = run_cli("distill", tiny.shapes.path, *flags)
    assert "resuming from epoch 2, step 3" in process.stderr
    settings = {"student": "stopping:Net", "method": "none", "epochs": 3, "batch_size": 8, "threads": 1}
    uninterrupted = v2gcli.distill(tiny.shapes, artifacts=tmp_path / "uninterrupted", **settings)
    assert Store(store).find_artifact(parse_json_lines(process)[-1]["key"]).digest == uninterrupted.digest
