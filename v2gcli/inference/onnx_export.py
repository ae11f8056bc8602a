"""Export of a classifier or a segmentation model, with its preprocessing, as one verified ONNX file."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxscript import OnnxFunction
from torch import Tensor, nn

from v2gcli import progress
from v2gcli.datasets.index import compute_part_labels
from v2gcli.errors import InputError, V2GError
from v2gcli.geometry.frames import rotate_to_z_up
from v2gcli.geometry.measurements import SIZE, stack_measurements
from v2gcli.inference import onnx_preprocessing
from v2gcli.inference.onnx_backend import create_runtime_session
from v2gcli.inference.onnx_tracing import trace_module
from v2gcli.inference.predictor import Predictor
from v2gcli.inference.segmentation import list_categories
from v2gcli.io.output_paths import write_lines
from v2gcli.models.measurement_features import SizeFeatures
from v2gcli.models.ood_detection import OodDetector
from v2gcli.store.artifact import Artifact, SamplingConfig
from v2gcli.store.files import write_atomically

# Scores are in percent. An embedding's error is a fraction of its norm.
SCORE_TOLERANCE, EMBEDDING_TOLERANCE, NOVELTY_TOLERANCE, MIN_LABEL_AGREEMENT = 0.01, 1e-3, 0.01, 0.99
VERIFICATION_CLOUD_COUNT = 8
# Where two neighbours are equidistant up to rounding, each runtime may select another, so a few clouds may differ.
MAX_MISMATCH_COUNT = 2
_PREPROCESSING_OUTPUTS = ["samples", "radii", "centres", "source_indices"]


class ExportedNetwork(nn.Module):
    """The traced part of an exported model. Its (batch, points, 3) `samples` have the training files' up axis."""

    up_axis_rotation: Tensor

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.network = predictor.torch_network.module
        rotation = rotate_to_z_up(np.eye(3, dtype=np.float32), predictor.sampling.up)
        self.register_buffer("up_axis_rotation", torch.from_numpy(rotation))


class ExportedClassifier(ExportedNetwork):
    """Computes (batch, classes) scores, (batch, embed_dim) embeddings and, if calibrated, (batch,) OOD scores."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor)
        self.ood_arrays = nn.Module()
        for name, array in (asdict(predictor.ood_detector) if predictor.ood_detector else {}).items():
            self.ood_arrays.register_buffer(name, torch.from_numpy(array))

    def forward(self, samples: Tensor, radii: Tensor) -> tuple[Tensor, ...]:
        # The file's only input is coordinates, so its attributes are missing, as for any query that lacks them.
        points, measurements = samples @ self.up_axis_rotation, stack_measurements(radii)
        logits, embeddings, hidden = self.network.classify_points(points, measurements)
        if not (ood_arrays := dict(self.ood_arrays.named_buffers())):
            return 100 * logits.softmax(1), embeddings
        detector = OodDetector(**ood_arrays)
        return (
            100 * logits.softmax(1),
            embeddings,
            detector.convert_to_ood_scores(detector.compute_knn_distances(hidden)),
        )


class ExportedSegmenter(ExportedNetwork):
    """Computes (batch, points, parts) probabilities, which are zero for the parts of other categories."""

    class_indices: Tensor
    part_masks: Tensor

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor)
        config = predictor.student_config
        categories = list_categories(config)
        category_parts = [config.get_part_labels(config.classes.index(name)) for name in categories]
        part_masks = [[index in parts for index in range(len(config.parts))] for parts in category_parts]
        self.register_buffer("class_indices", torch.tensor([config.classes.index(name) for name in categories]))
        self.register_buffer("part_masks", torch.tensor(part_masks))

    def forward(self, samples: Tensor, category: Tensor | None = None) -> Tensor:
        category = torch.zeros_like(samples[:, 0, 0], dtype=torch.int64) if category is None else category
        logits = self.network({"points": samples @ self.up_axis_rotation, "labels": self.class_indices[category]})[0]
        return logits.masked_fill(~self.part_masks[category][:, None], -torch.inf).softmax(2)


def write_onnx(artifact: Artifact, trusted_student: str | None, output_path: Path, classes_path: Path) -> None:
    """Write the graph to `output_path`, and the name of each column of its `scores` to `classes_path`.

    Raises:
        V2GError: the model cannot be traced, or the graph disagrees with `predict`. Nothing is written then.
    """
    predictor = Predictor(artifact, trusted_student, "cpu")
    config = predictor.student_config
    if not (predictor.is_classifier or predictor.is_segmenter):
        raise InputError(
            f"only classifiers and segmentation models are exported as ONNX, and the task of {artifact.name} was "
            f"{config.task}. Export it as a bundle, to a name that ends in .zip."
        )
    if attributes := [name for name in config.input_ranges if name != SIZE]:
        progress.log_info(f"an ONNX file takes only coordinates, so it classifies without {' and '.join(attributes)}")
    progress.log_info(f"tracing {config.student}")
    model = _trace_network(predictor)
    _add_preprocessing(model, predictor.sampling)
    metadata = {"up": config.up, "artifact": artifact.name, "sampled_points": str(config.points)}
    column_names = predictor.classes
    if predictor.is_segmenter:
        _add_label_propagation(model, compute_part_labels(config.parts))
        column_names = ["/".join(part) for part in config.parts]
        metadata["categories"] = json.dumps(list_categories(config))
    helper.set_model_props(model, metadata | {"classes": json.dumps(column_names)})
    serialised = _inline_functions(model).SerializeToString()
    verify_onnx_outputs(serialised, predictor)
    with write_atomically(output_path) as graph_file, write_atomically(classes_path) as classes_file:
        graph_file.write_bytes(serialised)
        write_lines(classes_file, column_names)


def _trace_network(predictor: Predictor) -> onnx.ModelProto:
    config = predictor.student_config
    inputs = {"samples": torch.rand((2, config.points, 3), generator=torch.Generator().manual_seed(0))}
    module: nn.Module
    if predictor.is_segmenter:
        module, output_names = ExportedSegmenter(predictor), ["probabilities"]
        inputs |= {"category": torch.zeros(2, dtype=torch.int64)} if len(list_categories(config)) > 1 else {}
    else:
        module = ExportedClassifier(predictor)
        output_names = ["scores", "embedding", *(["novelty"] if predictor.ood_detector else [])]
        inputs["radii"] = torch.ones(2)
    try:
        return trace_module(module, list(inputs.values()), list(inputs), output_names, dynamic_batch=True)
    except Exception as error:  # tracing passes on whatever a user's encoder, or torch, raises
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise V2GError(
            f"{config.student} cannot be traced for any batch size: {cause}\n"
            "Its forward must use only torch's operators, and must not branch on its input's values or batch size."
        ) from error


def _make_function_call(
    model: onnx.ModelProto, function: Any, inputs: list[str], constants: dict[str, Any], outputs: list[str]
) -> onnx.NodeProto:
    """Return a node that calls `function` on `inputs` and then `constants`, which are added to `model`."""
    constants = {f"{function.name}.{name}": np.asarray(value) for name, value in constants.items()}
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    return helper.make_node(function.name, [*inputs, *constants], outputs, domain=function.opset.domain)


def _add_preprocessing(model: onnx.ModelProto, sampling: SamplingConfig) -> None:
    """Replace the graph's inputs `samples` and `radii` by `points`: (batch, any number, 3) raw float64 coordinates."""
    constants = {
        "sample_count": sampling.points,
        "removes_outliers": not sampling.keep_strays,
        "upsamples": sampling.upsamples,
        **onnx_preprocessing.tabulate_upsampling_draws(sampling.points),
    }
    graph, function = model.graph, onnx_preprocessing.preprocess_clouds
    graph.node.insert(0, _make_function_call(model, function, ["points"], constants, _PREPROCESSING_OUTPUTS))
    for graph_input in [graph_input for graph_input in graph.input if graph_input.name in _PREPROCESSING_OUTPUTS]:
        graph.value_info.append(graph_input)
        graph.input.remove(graph_input)
    graph.input.insert(0, helper.make_tensor_value_info("points", TensorProto.DOUBLE, ["batch", "point_count", 3]))


def _add_label_propagation(model: onnx.ModelProto, part_labels: np.ndarray) -> None:
    """Replace the graph's output `probabilities` by the `labels` and `scores` of every input point."""
    inputs, constants = ["points", *_PREPROCESSING_OUTPUTS, "probabilities"], {"labels": part_labels.astype(np.int64)}
    graph, function = model.graph, onnx_preprocessing.propagate_part_scores
    graph.node.append(_make_function_call(model, function, inputs, constants, ["labels", "scores"]))
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info("labels", TensorProto.INT64, ["batch", "point_count"]))
    graph.output.append(
        helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", "point_count", len(part_labels)])
    )


def _inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Expand the calls of `onnx_preprocessing`, so that the file has only standard operators."""
    functions = [value for value in vars(onnx_preprocessing).values() if isinstance(value, OnnxFunction)]
    for function in functions:
        model.functions.append(function.to_function_proto())
        del model.functions[-1].value_info[:]  # the annotations give no shapes
    model.opset_import.append(helper.make_opsetid(functions[0].opset.domain, functions[0].opset.version))
    model = onnx.inliner.inline_local_functions(model)
    del model.opset_import[-1]
    return model


def generate_verification_clouds(predictor: Predictor) -> np.ndarray:
    """Return (VERIFICATION_CLOUD_COUNT, points, 3) off-centre deformed ellipsoids, of sizes that the model knows."""
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((VERIFICATION_CLOUD_COUNT, predictor.sampling.points, 3))
    directions /= np.linalg.norm(directions, axis=2, keepdims=True)
    clouds = (directions + 0.3 * directions[..., ::-1] ** 2) * rng.uniform(0.3, 1, (VERIFICATION_CLOUD_COUNT, 1, 3))
    modules = predictor.torch_network.module.modules()
    radii = (module.get_radius_quantiles().numpy() for module in modules if isinstance(module, SizeFeatures))
    scales = rng.choice(next(radii, np.geomspace(0.01, 100)), (VERIFICATION_CLOUD_COUNT, 1, 1))
    return (clouds + rng.uniform(-5, 5, (VERIFICATION_CLOUD_COUNT, 1, 3))) * scales


def verify_onnx_outputs(serialised: bytes, predictor: Predictor) -> None:
    """Compare the graph with `predict` on batches of two sizes, neither of which is the traced size."""
    clouds, student = generate_verification_clouds(predictor), predictor.student_config.student
    inputs = {"points": clouds, "category": np.zeros(len(clouds), np.int64)}
    try:
        session = create_runtime_session(serialised, predictor.threads)
        names = [graph_input.name for graph_input in session.get_inputs()]
        batch_outputs = [
            session.run(None, {name: inputs[name][batch] for name in names}) for batch in (slice(1), slice(1, None))
        ]
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise V2GError(f"onnxruntime cannot run the exported {student}, so nothing was written: {error}") from error
    outputs = list(map(np.concatenate, zip(*batch_outputs, strict=True)))
    compare_outputs = _compare_part_labels if predictor.is_segmenter else _compare_class_outputs
    match_count = int(compare_outputs(predictor, clouds, outputs).sum())
    agreement = f"on {match_count} of {len(clouds)} verification clouds"
    if match_count < len(clouds) - MAX_MISMATCH_COUNT or not all(np.isfinite(output).all() for output in outputs):
        raise V2GError(
            f"onnxruntime agrees with predict only {agreement}, so nothing was written. "
            "An encoder must draw no random numbers in eval mode, and must process each cloud of a batch independently."
        )
    progress.log_info(f"onnxruntime agrees with predict {agreement}")


def _compare_class_outputs(predictor: Predictor, clouds: np.ndarray, outputs: list[np.ndarray]) -> np.ndarray:
    """Return whether each cloud's outputs are within the tolerances."""
    scores, embeddings, *novelty = outputs
    predictions, expected_embeddings = predictor.predict(clouds, turn=False), predictor.embed(clouds)
    expected_scores = [[prediction.scores[name] for name in predictor.classes] for prediction in predictions]
    errors, norms = np.linalg.norm([embeddings - expected_embeddings, expected_embeddings], axis=2)
    matches = (np.abs(scores - expected_scores).max(1) <= SCORE_TOLERANCE) & (errors <= EMBEDDING_TOLERANCE * norms)
    if novelty:
        expected_novelty = [prediction.novelty for prediction in predictions]
        matches &= np.isclose(novelty[0], expected_novelty, NOVELTY_TOLERANCE, NOVELTY_TOLERANCE)
    return matches


def _compare_part_labels(predictor: Predictor, clouds: np.ndarray, outputs: list[np.ndarray]) -> np.ndarray:
    """Return whether at least MIN_LABEL_AGREEMENT of each cloud's points have the expected label."""
    segmentations = predictor.predict(clouds, category=list_categories(predictor.student_config)[0])
    return (outputs[0] == [segmentation.labels for segmentation in segmentations]).mean(1) >= MIN_LABEL_AGREEMENT
