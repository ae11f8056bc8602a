"""Replaying a training step as one CUDA graph, since launching its small kernels takes longer than running them."""

import functools
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from v2gcli.structures.batch import PointBatch

Step = Callable[[PointBatch], dict[str, Tensor]]

# Training replays its steps only once `make gpu-check`, which always does, has shown them correct on a GPU.
IS_CAPTURE_VALIDATED = False
# Eager calls create the optimiser's state and compile the Triton kernels, neither of which can be captured.
WARMUP_STEPS = 2
_CAPTURE_LOCK = threading.Lock()  # a process may have only one capture in progress


class CapturedStep:
    """Runs `step` eagerly WARMUP_STEPS times, and then replays it. A batch with other shapes starts this again.

    Random operators read the CUDA generator's state at each replay, so seeding works as it does eagerly.

    Args:
        step: must not synchronise with the host. Any state that it reads must be updated in place.
        device: the CUDA device that it runs on.
    """

    def __init__(self, step: Step, device: torch.device) -> None:
        self._step, self._device = step, device
        self._inputs: PointBatch = {}
        self._outputs: dict[str, Tensor] = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._warmup_count = 0

    def __call__(self, batch: PointBatch) -> dict[str, Tensor]:
        """Return the step's outputs, which the next call overwrites."""
        if _get_shapes(batch) != _get_shapes(self._inputs):
            self._inputs = {name: torch.empty_like(tensor, device=self._device) for name, tensor in batch.items()}
            self._graph, self._warmup_count = None, 0
        for name, tensor in batch.items():
            self._inputs[name].copy_(tensor, non_blocking=True)
        if self._warmup_count < WARMUP_STEPS:
            self._warmup_count += 1
            return self._run_eagerly()
        if self._graph is None:
            self._graph = self._capture_graph()
        self._graph.replay()
        return self._outputs

    def _run_eagerly(self) -> dict[str, Tensor]:
        """Warm up on the capture stream, since libraries allocate their workspaces by stream."""
        stream = _get_capture_stream(self._device)
        with _CAPTURE_LOCK:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._outputs = self._step(self._inputs)
            torch.cuda.current_stream().wait_stream(stream)
        return self._outputs

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(self._device)
        # thread_local lets the data loader's threads pin memory during the capture.
        with _CAPTURE_LOCK, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = self._step(self._inputs)
        return graph


def _get_shapes(batch: PointBatch) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in batch.items()}


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
