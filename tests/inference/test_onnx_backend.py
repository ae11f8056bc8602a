import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import v2gcli
from tests.geometry.helpers import make_normalised_demo_shape
from tests.inference.commands import get_sample_file, use_onnx_backend
from tests.support import parse_json_lines, run_cli
from v2gcli.config.registry import STUDENTS
from v2gcli.geometry.frames import UP_AXIS_ROTATIONS
from v2gcli.geometry.measurements import stack_measurements
from v2gcli.inference import onnx_tracing, predictor
from v2gcli.inference.onnx_backend import OnnxNetwork, load_onnx_network
from v2gcli.inference.torch_backend import TorchNetwork
from v2gcli.models.network import build_network
from v2gcli.models.students import curvenet
from v2gcli.models.torch_utils import save_weights
from v2gcli.store.model_config import WEIGHTS_FILE, StudentModelConfig

pytestmark = pytest.mark.slow

SAMPLING = {"points": 256, "up": "z", "sampler": "builtin"}
POINTNET = StudentModelConfig(
    task="cls", classes=list("abcde"), parts=[], student="pointnet", arguments={}, segmentation=False, **SAMPLING
)
PARTS = {"task": "partseg", "segmentation": True, "parts": [["a", "x"], ["b", "y"], ["b", "z"]]}
VARIANTS = {
    **{student: {"student": student} for student in STUDENTS},
    "lean": {"student": "lean", "arguments": {"size": "large"}, "keep_size": True},
    "any pose": {"any_pose": True, "keep_size": True, "extents": True},
    "scans": {"aligns_heading": True, "keep_size": True, "input_ranges": {"size": [1, 9], "intensity": [-9, 9]}},
    "parts": {"student": "lean", "arguments": {"size": "small"}, **PARTS},
    "pretrained": {"task": "pretrain", "pretext": ["recon"]},
}


def write_model(directory, model_config, seed=0):
    """Save a network whose vectors are perturbed as if by training: no gain is 1, and some are negative."""
    network, generator = build_network(model_config, seed), torch.Generator().manual_seed(seed)
    for name, values in network.state_dict().items():
        if values.ndim == 1:
            noise = torch.randn(values.shape, generator=generator)
            values.copy_(noise.mul(0.3).exp() if name.endswith("running_var") else values + 0.5 * noise)
    model_config.write(directory)
    save_weights(network, directory / WEIGHTS_FILE)
    return directory


def make_clouds(with_ties=False):
    clouds = [make_normalised_demo_shape(label, count=256).points for label in ("chair", "mug")]
    if with_ties:
        clouds += [np.tile(clouds[0][:64], (4, 1)), np.argwhere(np.ones((16, 16, 1))) / 16 - 0.5]
    return np.array(clouds, np.float32)


def assert_backends_agree(directory, model_config):
    def compute_outputs(network):
        outputs = [network.compute_embeddings(points)]
        if model_config.is_classifier:
            outputs += network.classify_points(points, measurements)
            outputs += network.classify_rotated_points(points, measurements, UP_AXIS_ROTATIONS)
        return outputs + ([network.compute_part_logits(points, 1)] if model_config.parts else [])

    points = make_clouds(with_ties=model_config.student == "lean")
    measurements = stack_measurements(np.linspace(0.5, 2, len(points), dtype=np.float32))
    measurements[0, 1:] = 0.4  # only the first cloud has attributes
    onnx_network, torch_network = load_onnx_network(directory, model_config), TorchNetwork(directory, None, "cpu")
    assert onnx_network.global_embed_dim == torch_network.global_embed_dim
    for actual, expected in zip(compute_outputs(onnx_network), compute_outputs(torch_network), strict=True):
        assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
        assert np.abs(actual - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("variant", VARIANTS)
def test_onnx_outputs_equal_torch_outputs(tmp_path, monkeypatch, variant):
    if variant == "curvenet":  # the same operators in less tracing time, and so another graph than the shared cache's
        monkeypatch.setattr(curvenet, "CURVE_LENGTH", 2)
        monkeypatch.setenv("V2G_GRAPH_CACHE", str(tmp_path / "graphs"))
    model_config = replace(POINTNET, **VARIANTS[variant])
    assert_backends_agree(write_model(tmp_path, model_config), model_config)


def test_graph_is_reused_for_other_weights_and_classes(tmp_path, monkeypatch):
    load_onnx_network(write_model(tmp_path / "first", POINTNET), POINTNET)
    monkeypatch.setattr(onnx_tracing, "trace_student", lambda directory: pytest.fail("traced again"))
    model_config = replace(POINTNET, classes=["x", "y"], up="y", teacher_weight=0.2)
    assert_backends_agree(write_model(tmp_path / "second", model_config, seed=1), model_config)


def test_corrupt_cached_graph_is_traced_again(tmp_path, monkeypatch):
    monkeypatch.setenv("V2G_GRAPH_CACHE", str(tmp_path / "graphs"))
    load_onnx_network(write_model(tmp_path, POINTNET), POINTNET)
    (graph_path,) = (tmp_path / "graphs").glob("*.onnx")
    graph_path.write_bytes(b"truncated")
    assert_backends_agree(tmp_path, POINTNET)


def test_torch_is_selected_where_onnx_runtime_does_not_pay_or_work(tiny, tmp_path, monkeypatch):
    def select_backend(shape_count):
        return type(v2gcli.load_model(tiny.model).select_network(shape_count))

    def fail_tracing(directory):
        trace_calls.append(directory)
        raise NotImplementedError

    assert select_backend(1) is TorchNetwork
    use_onnx_backend(monkeypatch)
    assert (select_backend(1), select_backend(predictor.MIN_TORCH_SHAPES)) == (OnnxNetwork, TorchNetwork)
    trace_calls = []
    monkeypatch.setattr(onnx_tracing, "trace_student", fail_tracing)
    (tmp_path / "file").touch()
    for cache_directory in ("file/graphs", "graphs", "graphs"):
        monkeypatch.setenv("V2G_GRAPH_CACHE", str(tmp_path / cache_directory))
        assert select_backend(1) is TorchNetwork
    assert len(trace_calls) == 1


def test_predict_imports_neither_torch_nor_training_code(tiny, tmp_path):
    model = v2gcli.load_model(tiny.model)
    load_onnx_network(tiny.model.path, model.model_config)
    directory = shutil.copytree(tiny.model.path, tmp_path / "model")
    result = run_cli("predict", directory, get_sample_file(tiny), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"torch", "onnx", "v2gcli.training", "zarr", "h5py", "scipy.spatial"}
    assert parse_json_lines(result)[0]["score"] == pytest.approx(model.predict(get_sample_file(tiny)).score, abs=0.01)
