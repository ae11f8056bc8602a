"""Inference with ONNX Runtime, since importing torch takes far longer than classifying a few files.

A network is defined only in torch. `onnx_tracing` converts it to a graph without weights, on the first use of each
architecture. The graph is cached, and a model's weights are supplied when a session is created.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from v2gcli import progress
from v2gcli.datasets.downloads import get_cache_directory
from v2gcli.errors import InputError
from v2gcli.geometry.frames import (
    AXIS_FLIP_ROTATIONS,
    HEADING_FLIP_ROTATIONS,
    OCTAHEDRAL_ROTATIONS,
    compute_heading_axes,
    compute_principal_axes,
)
from v2gcli.geometry.measurements import stack_measurements
from v2gcli.geometry.sampling import sample_farthest_points_from_first
from v2gcli.models.prediction import ClassifierOutput, average_over_poses
from v2gcli.store.artifact import SamplingConfig
from v2gcli.store.files import compute_json_digest, read_json, write_atomically, write_json
from v2gcli.store.model_config import WEIGHTS_FILE, StudentModelConfig

# Serialised ONNX, and JSON metadata whose `weights` names the initialisers that a session must be given.
TracedGraph = tuple[bytes, dict[str, Any]]

# The package's source files that determine a graph.
_GRAPH_SOURCE_PATTERNS = (
    *(
        "models/**/*.py",
        "ops/*.py",
        "geometry/frames.py",
        "geometry/measurements.py",
        "rendering/density_projection.py",
    ),
    *("inference/onnx_tracing.py", "curation/index_builder.py"),
)
_SORT_KEY_DIRECTION = 100 * np.sqrt([2, 3, 5])  # as in `compute_canonical_order`
_DISTANCE_CHUNK_SIZE, _INDEX_CACHE_SIZE = 1 << 15, 32


def is_torch_imported() -> bool:
    """Whether the import is already paid for, in which case ONNX Runtime saves no time."""
    return "torch" in sys.modules


def create_runtime_session(graph: bytes, threads: int, initialisers: dict[str, np.ndarray] | None = None) -> Any:
    """Create an `onnxruntime.InferenceSession` on the CPU, with the graph's external `initialisers` by name."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in (initialisers or {}).items()}
    if values:
        options.add_external_initializers(list(values), list(values.values()))
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class OnnxSession:
    """A traced graph with one model's weights. Each call runs on one thread, and any thread may call it."""

    def __init__(self, graph: TracedGraph, weights: dict[str, np.ndarray]) -> None:
        serialised, self.metadata = graph
        self._session = create_runtime_session(
            serialised, 1, {name: weights[name] for name in self.metadata["weights"]}
        )
        input_names = {graph_input.name for graph_input in self._session.get_inputs()}
        self._weight_inputs = {name: weights[name] for name in input_names & weights.keys()}

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        feed = {f"input_{index}": values for index, values in enumerate(inputs)}
        return self._session.run(None, feed | self._weight_inputs)


def load_onnx_session(
    name: str, architecture: dict[str, Any], weights_path: Path, trace_graph: Callable[[], TracedGraph]
) -> OnnxSession | None:
    """Create a session from the cached graph of `architecture`, calling `trace_graph` if there is none.

    Args:
        name: the architecture's name, for log messages.
        architecture: JSON values that determine the graph, given the package's source code.

    Returns:
        None if the caller must use torch, because the cache is not writable or the network cannot be converted.
    """
    cache_directory = Path(os.environ.get("V2G_GRAPH_CACHE") or get_cache_directory() / "graphs")
    graph_path = cache_directory / f"{compute_json_digest([architecture, _hash_graph_sources()])[:32]}.onnx"
    metadata_path = graph_path.with_suffix(".json")
    try:
        weights = load_file(weights_path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{weights_path}: these weights cannot be loaded: {error}") from error
    # A missing or corrupt entry is traced again. ONNX Runtime's errors have no base class of their own.
    with suppress(Exception):
        metadata = read_json(metadata_path)
        return None if "error" in metadata else OnnxSession((graph_path.read_bytes(), metadata), weights)
    with suppress(OSError):
        cache_directory.mkdir(parents=True, exist_ok=True)
    if not os.access(cache_directory, os.W_OK):
        return None
    progress.log_info(f"converting {name} to ONNX, once for this architecture; later commands start without torch")
    try:
        graph = trace_graph()
    except InputError:
        raise
    except Exception as error:  # whatever the network, the exporter or ONNX Runtime raises
        progress.log_info(f"{name} cannot be converted to ONNX ({type(error).__name__}), so it runs in torch")
        write_json(metadata_path, {"error": str(error)})
        return None
    with write_atomically(graph_path) as temporary_path:
        temporary_path.write_bytes(graph[0])
    write_json(metadata_path, graph[1])
    return OnnxSession(graph, weights)


def _hash_graph_sources() -> str:
    package_directory = Path(__file__).parent.parent
    paths = (path for pattern in _GRAPH_SOURCE_PATTERNS for path in sorted(package_directory.glob(pattern)))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def load_onnx_network(directory: Path, model_config: StudentModelConfig) -> "OnnxNetwork | None":
    """Load a model that has a built-in student. Returns None where `load_onnx_session` does."""

    def trace_graph() -> TracedGraph:
        from v2gcli.inference.onnx_tracing import trace_student

        return trace_student(directory)

    ignored_fields = {field.name for field in fields(SamplingConfig)} | {"teacher_weight"}
    architecture = {name: value for name, value in asdict(model_config).items() if name not in ignored_fields}
    # A classifier's output layer is a graph input, so that one graph serves any number of classes.
    class_count = None if model_config.is_classifier else len(model_config.classes)
    architecture |= {"points": model_config.points, "classes": class_count, "parts": len(model_config.parts)}
    architecture["input_ranges"] = sorted(model_config.input_ranges)  # the bounds are among the weights
    session = load_onnx_session(model_config.student, architecture, directory / WEIGHTS_FILE, trace_graph)
    return OnnxNetwork(session, model_config) if session else None


class OnnxNetwork:
    """A student in ONNX Runtime, with the methods of `TorchNetwork`. The graph takes one cloud at a time.

    Farthest-point sampling and neighbour searches on coordinates are slow as ONNX operators, and are the same for all
    poses of a cloud. So they run here, as the graph's `searches` metadata lists them, and their indices are inputs.
    """

    def __init__(self, session: OnnxSession, model_config: StudentModelConfig) -> None:
        self._session, self._config = session, model_config
        self.global_embed_dim: int = session.metadata["global_embed_dim"]
        # The pose search passes a cloud several times.
        self._get_cached_indices = lru_cache(_INDEX_CACHE_SIZE)(self._compute_indices)

    def classify_points(self, points: np.ndarray, measurements: np.ndarray) -> ClassifierOutput:
        if self._config.any_pose:
            points, flips = points @ compute_principal_axes(points), AXIS_FLIP_ROTATIONS
        elif self._config.aligns_heading:
            points, flips = points @ compute_heading_axes(points), HEADING_FLIP_ROTATIONS
        else:
            flips = OCTAHEDRAL_ROTATIONS[:1]
        return average_over_poses(self._classify_poses(points, measurements, flips), len(flips))

    def classify_rotated_points(
        self, points: np.ndarray, measurements: np.ndarray, rotations: np.ndarray
    ) -> ClassifierOutput:
        if not self._config.aligns_heading:
            return self._classify_poses(points, measurements, rotations)
        return self.classify_points(np.concatenate(points[:, None] @ rotations), measurements.repeat(len(rotations), 0))

    def _classify_poses(self, points: np.ndarray, measurements: np.ndarray, rotations: np.ndarray) -> ClassifierOutput:
        embeddings, logits, hidden = self._run_graph(points, measurements, rotations)
        return ClassifierOutput(logits, embeddings, hidden)

    def compute_embeddings(self, points: np.ndarray) -> np.ndarray:
        measurements = stack_measurements(np.ones(len(points)))
        if self._config.is_classifier:
            return self.classify_points(points, measurements).embeddings
        return self._run_graph(points, measurements, OCTAHEDRAL_ROTATIONS[:1])[0]

    def compute_part_logits(self, points: np.ndarray, category: int) -> np.ndarray:
        return self._run_graph(points, stack_measurements(np.ones(len(points))), OCTAHEDRAL_ROTATIONS[:1], category)[1]

    def _run_graph(
        self, points: np.ndarray, measurements: np.ndarray, rotations: np.ndarray, category: int = 0
    ) -> list[np.ndarray]:
        """Return the outputs of `StudentGraph`, with a row for each cloud in each rotation."""
        outputs = []
        for cloud, values in zip(points.astype(np.float32), measurements.astype(np.float32), strict=True):
            order, *indices = self._get_cached_indices(cloud.tobytes())
            shared_inputs = cloud[None], values[None], np.array([category], np.int64), order, *indices
            outputs += [self._session(rotation.astype(np.float32), *shared_inputs) for rotation in rotations]
        return [np.concatenate(rows) for rows in zip(*outputs, strict=True)]

    def _compute_indices(self, cloud_bytes: bytes) -> list[np.ndarray]:
        """Return the cloud's (1, points) canonical order, followed by the result of each search."""
        cloud = np.frombuffer(cloud_bytes, np.float32).reshape(-1, 3)
        keys = (cloud * _SORT_KEY_DIRECTION).sum(axis=1)
        order = np.argsort(keys - np.floor(keys))
        return [indices[None] for indices in (order, *run_searches(cloud[order], self._session.metadata["searches"]))]


def run_searches(cloud: np.ndarray, searches: Sequence[dict[str, Any]]) -> list[np.ndarray]:
    """Run the searches that `onnx_tracing.SearchRecorder` recorded on a (points, 3) cloud, and return their indices."""
    point_sets, results = [cloud], []
    for search in searches:
        operands = [point_sets[set_index][:length] for set_index, length in search["operands"]]
        if search["operator"] == "sample_farthest_points":
            results.append(sample_farthest_points_from_first(operands[0], search["count"]))
            point_sets.append(operands[0][results[-1]])
        else:
            results.append(_find_nearest_neighbours(operands[0], operands[1], search["count"]))
    return results


def _find_nearest_neighbours(queries: np.ndarray, points: np.ndarray, k: int) -> np.ndarray:
    """Return (queries, k) indices, nearest first. As in the torch operator, the lowest index wins a tie."""
    columns, chunks = np.ascontiguousarray(points.T), []
    chunk_size = max(1, _DISTANCE_CHUNK_SIZE // len(points))
    for start in range(0, len(queries), chunk_size):
        x, y, z = (columns[axis] - queries[start : start + chunk_size, axis, None] for axis in range(3))
        # The bits of a non-negative float32 sort as its value does.
        keys = (x * x + y * y + z * z).view(np.int32).astype(np.int64) << 32 | np.arange(len(points))
        keys.partition(k - 1, axis=1)
        chunks.append(np.sort(keys[:, :k]) & 0xFFFFFFFF)
    return np.concatenate(chunks)
