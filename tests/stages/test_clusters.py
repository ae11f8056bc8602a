"""Several processes under torchrun, and data stages on a local Dask cluster."""

import os
import socket
import subprocess
import sys
import threading

import pytest
from distributed import LocalCluster

import v2gcli
from tests.stages.test_crash_recovery import wait_for_progress
from tests.support import parse_json_lines
from v2gcli.config.settings import StageSettings
from v2gcli.datasets.inputs import StageInputs
from v2gcli.stages.run import StageRun
from v2gcli.store.files import read_json
from v2gcli.store.shapes import ShapesReader
from v2gcli.store.store import Store


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(find_free_port())]
    command = [*launcher, *address, "-m", "v2gcli", *map(str, arguments), "--device", "cpu"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    process = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=loopback, timeout=300
    )
    assert process.returncode == 0, process.stderr
    return parse_json_lines(process)


@pytest.mark.slow
def test_two_processes_train_one_model_that_loads_anywhere(tiny):
    lines = run_torchrun("distill", tiny.teacher.path, "--epochs", 15, "--batch-size", 8)
    assert [line["kind"] for line in lines] == ["teacher", "descriptors", "visibility", "model"]
    model = Store().find_artifact(lines[-1]["key"])
    scores = read_json(model.path / "scores.json")
    assert model.manifest["run"]["processes"] == 2
    assert (
        scores["rows"] == ShapesReader(tiny.shapes.path).table.get_split_indices("test").tolist()
    )  # nine, so they share unevenly
    assert scores["accuracy"] > 75
    single_process_scores = read_json(v2gcli.eval(model).path / "scores.json")
    assert single_process_scores["predicted"] == scores["predicted"]
    assert single_process_scores["confidence"] == pytest.approx(scores["confidence"], abs=2e-4)


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_local_bytes(store, tmp_path):
    def build_data_artifacts(**options):
        shapes = v2gcli.import_shapes("demo", points=128, **options)
        artifacts = v2gcli.render(shapes, size=32, views=4, **options), v2gcli.visibility(shapes, **options)
        return [artifact.manifest["files"] for artifact in (shapes, *artifacts)]

    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        worker_pid = cluster.workers[0].pid
        killer = threading.Thread(
            target=lambda: (wait_for_progress(store, lambda: True), os.kill(worker_pid, 9)), daemon=True
        )
        killer.start()
        remote = build_data_artifacts(scheduler=cluster.scheduler_address)
        assert not killer.is_alive()
    assert remote == build_data_artifacts(artifacts=tmp_path / "local")


def test_under_torchrun_the_data_stages_get_every_core(monkeypatch):
    monkeypatch.setattr("v2gcli.stages.run._count_cpu_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def get_thread_counts(**settings):
        run = StageRun(StageSettings(**settings), StageInputs())
        return run.threads, run.data_threads

    assert get_thread_counts() == (1, 1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (get_thread_counts(), get_thread_counts(threads=3)) == ((1, 8), (3, 3))


def test_a_bad_scheduler_address_gets_a_message(tiny):
    with pytest.raises(v2gcli.InputError, match="no Dask scheduler answers"):
        v2gcli.visibility(tiny.shapes, scheduler="nonsense://127.0.0.1")
