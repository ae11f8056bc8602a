"""A short run of every stage that uses a device, for `make gpu-check`. What the cases print goes into its report."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

import v2gcli
from tests.support import QUICK_TEACHER, parse_json_lines
from v2gcli.config.registry import STUDENTS

DEVICE = os.environ.get("V2G_CHECK_DEVICE", "cuda")
SHORT_TRAINING = {"epochs": 15, "batch_size": 8, "device": DEVICE}
CHANCE_ACCURACY = 100 / 3


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_trained_on_device(artifact):
    assert artifact.manifest["run"]["device"].startswith(DEVICE)
    return artifact


@pytest.fixture(scope="module")
def teacher(tiny):
    return assert_trained_on_device(tiny.run_stage("train_teacher", tiny.views, **SHORT_TRAINING, **QUICK_TEACHER))


@pytest.fixture(scope="module")
def descriptors(tiny, teacher):
    return tiny.run_stage("extract_teacher_feats", teacher, device=DEVICE)


@pytest.fixture(scope="module")
def pretrained(tiny):
    return assert_trained_on_device(
        tiny.run_stage("pretrain", tiny.primitives, student="lean", epochs=2, device=DEVICE)
    )


def test_default_pipeline():
    """With the real backbone and, if there are any, real shapes. The other cases use a few generated ones."""
    data = os.environ.get("V2G_CHECK_DATA", "demo")
    labels, size, views, epochs = (1200, 112, 6, 40) if DEVICE == "cuda" else (120, 32, 4, 15)
    threads = {"threads": max(1, os.cpu_count() // 2)}
    shapes = v2gcli.import_shapes(data, **threads)
    if shapes.summary["train"] > labels:
        shapes = v2gcli.import_shapes(shapes, train_size=labels, **threads)
    probe_teacher = v2gcli.train_teacher(
        v2gcli.render(shapes, size=size, views=views, **threads), device=DEVICE, **threads
    )
    model = assert_trained_on_device(v2gcli.distill(probe_teacher, epochs=epochs, device=DEVICE, **threads))
    run, accuracy = model.manifest["run"], model.summary["accuracy"]
    on_cpu = v2gcli.eval(model, device="cpu", precision="float32", force=True, **threads).summary["accuracy"]
    shapes_per_second = epochs * shapes.summary["train"] / max(run["training_seconds"], 0.1)
    print(f"{shapes.summary}\nteacher {probe_teacher.summary['accuracy']}; student {accuracy}, and {on_cpu} on the CPU")
    print(f"{shapes_per_second:.0f} shapes a second, beside the check's other steps; {run}")
    assert accuracy > 2 * 100 / shapes.summary["classes"] and abs(on_cpu - accuracy) <= 2


def test_finetuned_teacher(tiny, teacher):
    assert tiny.run_stage("eval", teacher, device=DEVICE).summary["accuracy"] > 1.5 * CHANCE_ACCURACY


@pytest.mark.parametrize("student", STUDENTS)
def test_student_learns_and_matches_the_cpu(tiny, descriptors, student):
    model = assert_trained_on_device(tiny.run_stage("distill", descriptors, student=student, **SHORT_TRAINING))
    assert model.summary["accuracy"] > 1.5 * CHANCE_ACCURACY
    files = sorted(tiny.data_directory.glob("*/test/*.off"))
    on_device, on_cpu = (v2gcli.load_model(model, device=device) for device in (DEVICE, "cpu"))
    assert len(on_device.predict(files)) == len(files)
    actual, expected = on_device.embed(files), on_cpu.embed(files)
    assert np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.02


@pytest.mark.parametrize("method", ["vafp", "feature", "logit", "none"])
def test_each_method_with_unlabelled_shapes(tiny, method):
    source = tiny.run_stage("import_shapes", tiny.shapes, train_size=12)
    if method != "none":
        views = tiny.run_stage("render", source, size=32, views=4)
        source = tiny.run_stage("train_teacher", views, device=DEVICE, **tiny.probe_settings)
    model = assert_trained_on_device(
        tiny.run_stage("distill", source, method=method, unlabelled="rest", **SHORT_TRAINING)
    )
    assert model.summary["accuracy"] > 1.5 * CHANCE_ACCURACY


def test_any_rotation_and_keep_size(tiny):
    model = assert_trained_on_device(
        tiny.run_stage("distill", tiny.shapes, method="none", rotate="any", keep_size=True, **SHORT_TRAINING)
    )
    summary = tiny.run_stage("eval", model, robustness=True, device=DEVICE).summary
    assert summary["robustness"]["any_pose"] > 1.5 * CHANCE_ACCURACY


def test_part_segmentation(tiny):
    teacher = assert_trained_on_device(
        tiny.run_stage("train_teacher", tiny.views, task="partseg", **SHORT_TRAINING | {"epochs": 2}, **QUICK_TEACHER)
    )
    assert assert_trained_on_device(tiny.run_stage("distill", teacher, **SHORT_TRAINING)).summary["instance_miou"] > 50


def test_reconstruction(tiny, descriptors):
    model = assert_trained_on_device(
        tiny.run_stage("distill", descriptors, task="recon", student="foldingnet", **SHORT_TRAINING | {"epochs": 1})
    )
    assert np.isfinite(model.summary["chamfer"])


def test_pruning_and_svm(tiny, pretrained):
    assert tiny.run_stage("prune", pretrained, target=tiny.shapes, keep=20, device=DEVICE).summary["train"] == 20
    assert (
        tiny.run_stage("eval_svm", pretrained, on=tiny.shapes, device=DEVICE).summary["accuracy"]
        > 1.5 * CHANCE_ACCURACY
    )


def test_comparison(tiny, descriptors):
    pytest.importorskip("matplotlib", reason="the offline bundle leaves it out")
    assert tiny.run_stage("compare", descriptors, epochs=1, seeds=2, device=DEVICE).kind == "report"


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="there is only one GPU")
def test_two_processes(tiny, descriptors):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    command = ["--nproc-per-node=2", "-m", "v2gcli", "distill", descriptors.path, "--epochs=15", "--batch-size=8"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    process = subprocess.run([*launcher, *command, "--device", DEVICE], env=loopback, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert parse_json_lines(process)[-1]["summary"]["accuracy"] > 1.5 * CHANCE_ACCURACY
