"""Conversion of torch modules to ONNX graphs, for `export` and for the graph cache of `onnx_backend`."""

import logging
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from v2gcli.errors import V2GError
from v2gcli.geometry.measurements import stack_measurements
from v2gcli.inference.onnx_backend import OnnxSession, TracedGraph
from v2gcli.models.network import PointNetwork, load_network
from v2gcli.ops import reference
from v2gcli.ops.backend import override_operators, use_reference_backend
from v2gcli.ops.neighbours import compute_canonical_order, gather_points
from v2gcli.store.model_config import StudentModelConfig

ONNX_OPSET = 18
_SEARCH_OPERATORS = ("sample_farthest_points", "find_nearest_neighbours")
_RELATIVE_TOLERANCE = 0.01  # of an output's largest magnitude; some networks round to float16


@contextmanager
def _suppress_exporter_logs() -> Iterator[None]:
    """The exporter logs and warns about its internals. Its failures are raised, and its result is verified."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def trace_module(
    module: nn.Module,
    inputs: Sequence[Tensor],
    input_names: Sequence[str],
    output_names: Sequence[str] | None = None,
    *,
    dynamic_batch: bool = False,
) -> onnx.ModelProto:
    """Convert `module` to ONNX, with the reference implementation of each operator.

    Args:
        inputs: example arguments.
        dynamic_batch: the first dimension of every input may vary. It must be 2 or more in `inputs`.
    """
    from onnxscript import optimizer
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    dynamic_shapes = ({0: torch.export.Dim("batch")},) * len(inputs) if dynamic_batch else None
    with use_reference_backend(), _suppress_exporter_logs(), torch.no_grad():
        # Given the module itself, torch.onnx would try slower tracing modes, and fall back to a fixed batch size.
        exported = torch.export.export(module.eval(), tuple(inputs), dynamic_shapes=dynamic_shapes, strict=False)
        program = torch.onnx.export(
            exported,
            input_names=input_names,
            output_names=output_names,
            dynamic_shapes=dynamic_shapes,
            opset_version=ONNX_OPSET,
            optimize=False,  # its rewriting is slow, and a runtime does the same when it loads the graph
            verbose=False,
        )
        assert program is not None
        # Weights keep their names only if no node that reads one is folded.
        weights = set(program.model.graph.initializers.values())
        optimizer.fold_constants(
            program.model,
            onnx_shape_inference=True,
            should_fold=lambda node: None if weights.isdisjoint(node.inputs) else False,
        )
    optimizer.remove_unused_nodes(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # each node's stack trace has this machine's paths
    return program.model_proto


def trace_without_weights(
    module: nn.Module, inputs: Sequence[Tensor], *, prefix: str = "", input_weights: Collection[str] = ()
) -> TracedGraph:
    """Convert `module` to a graph for `OnnxSession`, and verify it against torch on `inputs`.

    Args:
        prefix: of the keys in the module's state dict, and absent from those in the weights file.
        input_weights: weights that become graph inputs. Their first dimension may vary, and sessions do not copy them.
    """
    weights = {name.removeprefix(prefix): tensor.numpy() for name, tensor in module.state_dict().items()}
    model = trace_module(module, inputs, [f"input_{index}" for index in range(len(inputs))])
    graph, external_names = model.graph, []
    for node in graph.node:
        node.input[:] = [name.removeprefix(prefix) for name in node.input]
    for tensor in list(graph.initializer):
        tensor.name = tensor.name.removeprefix(prefix)
        if tensor.name in input_weights:
            shape = [None, *tensor.dims[1:]]
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, shape))
            graph.initializer.remove(tensor)
        elif tensor.name in weights:
            onnx.external_data_helper.set_external_data(tensor, "weights")
            tensor.ClearField("raw_data")
            external_names.append(tensor.name)
    del graph.value_info[:]
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    traced_graph = model.SerializeToString(), {"weights": external_names}

    with use_reference_backend(), torch.no_grad():
        expected_outputs = module(*inputs)
    outputs = OnnxSession(traced_graph, weights)(*(tensor.numpy() for tensor in inputs))
    for output, expected in zip(outputs, expected_outputs, strict=True):
        if not np.abs(output - expected.numpy()).max() <= _RELATIVE_TOLERANCE * float(expected.abs().max()):
            raise V2GError("the outputs of ONNX Runtime differ from those of torch")
    return traced_graph


class SearchRecorder:
    """Records the searches of one forward pass whose operands are the input cloud or farthest-point samples of it.

    Attributes:
        searches: each has its `operator`, its `count`, and `operands` as [point set, length of its prefix]. Point set 0
            is the cloud, and each farthest-point sample appends one.
        indices: the result of each search.
        is_recorded: for every call of a search operator, whether it is in `searches`.
    """

    def __init__(self, cloud: Tensor) -> None:
        self.searches: list[dict[str, Any]] = []
        self.indices: list[Tensor] = []
        self.is_recorded: list[bool] = []
        self._point_sets = [cloud]

    def record_search(self, operator: str, *arguments: Any) -> Tensor:
        *tensors, count = arguments
        indices, operands = getattr(reference, operator)(*arguments), list(map(self._find_point_set, tensors))
        self.is_recorded.append(None not in operands)
        if self.is_recorded[-1]:
            self.searches.append({"operator": operator, "count": count, "operands": operands})
            self.indices.append(indices)
            if operator == "sample_farthest_points":
                self._point_sets.append(gather_points(tensors[0], indices))
        return indices

    def _find_point_set(self, points: Tensor) -> list[int] | None:
        length = points.shape[1]
        matches = (index for index, point_set in enumerate(self._point_sets) if point_set[:, :length].equal(points))
        return next(([index, length] for index in matches), None)


class StudentGraph(nn.Module):
    """A student on one cloud in one rotation, with the cloud's order and the results of its searches as inputs.

    The outputs are the embedding, followed by a classifier's logits and hidden features or a segmenter's logits.
    """

    def __init__(self, network: PointNetwork, model_config: StudentModelConfig) -> None:
        super().__init__()
        self.network, self.model_config = network, model_config
        self.is_recorded: list[bool] = []

    def forward(
        self, rotation: Tensor, points: Tensor, measurements: Tensor, labels: Tensor, order: Tensor, *indices: Tensor
    ) -> tuple[Tensor, ...]:
        is_recorded, recorded_indices = iter(self.is_recorded), iter(indices)

        def replay_search(operator: str, *arguments: Any) -> Tensor:
            return next(recorded_indices) if next(is_recorded) else getattr(reference, operator)(*arguments)

        with override_operators({name: partial(replay_search, name) for name in _SEARCH_OPERATORS}):
            return self.run_network(rotation, points, measurements, labels, order)

    def run_network(
        self, rotation: Tensor, points: Tensor, measurements: Tensor, labels: Tensor, order: Tensor
    ) -> tuple[Tensor, ...]:
        encoding = self.network.encoder.encode_points(gather_points(points, order) @ rotation, None)
        encoding.order = order
        if self.model_config.is_classifier:
            logits, embeddings, hidden = self.network.classify_encoding(encoding, points, measurements)
            return embeddings, logits, hidden
        if self.model_config.task == "partseg":
            return encoding.global_embedding, self.network.head(encoding, {"labels": labels})
        return (encoding.global_embedding,)


def trace_student(directory: Path) -> TracedGraph:
    """Convert the architecture of the model in `directory` to a graph for `OnnxNetwork`."""
    model_config, network = load_network(directory, None)
    module = StudentGraph(network, model_config).eval()
    points = torch.rand((1, model_config.points, 3), generator=torch.Generator().manual_seed(0)) - 0.5
    with use_reference_backend(), torch.no_grad():
        order = compute_canonical_order(points)
        inputs = torch.eye(3), points, stack_measurements(torch.ones(1)), torch.zeros(1, dtype=torch.int64), order
        recorder = SearchRecorder(gather_points(points, order))
        with override_operators({name: partial(recorder.record_search, name) for name in _SEARCH_OPERATORS}):
            module.run_network(*inputs)
    module.is_recorded = recorder.is_recorded
    output_layer = set(network.class_head.output_layer.parameters()) if model_config.is_classifier else set()
    input_weights = [name for name, parameter in network.named_parameters() if parameter in output_layer]
    serialised, metadata = trace_without_weights(
        module, [*inputs, *recorder.indices], prefix="network.", input_weights=input_weights
    )
    return serialised, metadata | {"searches": recorder.searches, "global_embed_dim": network.encoder.global_embed_dim}
