"""Training checkpoints as safetensors, and TensorBoard logging."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from v2gcli.errors import import_extra
from v2gcli.models.torch_utils import load_weights, read_tensors, write_tensors


@dataclass
class TrainingProgress:
    """The position of a run. `sums` accumulates the current epoch's losses."""

    epoch: int = 0
    step: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0


def save_checkpoint(
    path: Path, module: nn.Module, optimiser: torch.optim.Optimizer, training_progress: TrainingProgress
) -> None:
    tensors = {f"module.{name}": tensor for name, tensor in module.state_dict().items()}
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser.{index}.{name}": tensor for name, tensor in state.items()}
    write_tensors(path, tensors, {"position": json.dumps(asdict(training_progress))})


def load_checkpoint(path: Path, module: nn.Module, optimiser: torch.optim.Optimizer) -> TrainingProgress:
    load_weights(module, path, "module.")
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in read_tensors(path, "optimiser.").items():
        index, name = key.split(".")
        parameter = parameters[int(index)]
        # A fused optimiser needs its state laid out in memory as its parameter is.
        has_parameter_shape = tensor.shape == parameter.shape
        state[int(index)][name] = torch.empty_like(parameter).copy_(tensor) if has_parameter_shape else tensor.clone()
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    with safe_open(path, "pt") as file:
        return TrainingProgress(**json.loads(file.metadata()["position"]))


ScalarLogger = Callable[[Mapping[str, Any]], None]


@contextmanager
def open_scalar_logger(directory: Path | None) -> Iterator[ScalarLogger]:
    """Yield a function that logs one record of a run's history. It does nothing if `directory` is None."""
    if directory is None:
        yield lambda record: None
        return
    import_extra("tensorboard", "tensorboard", "--tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    # A run starts by logging its whole history, so the events of an interrupted attempt are purged.
    with closing(SummaryWriter(directory, purge_step=1, flush_secs=10)) as writer:

        def log_record(record: Mapping[str, Any]) -> None:
            for name in record.keys() - {"epoch"}:
                tag = name.replace("_", "/", 1) if name.startswith("val_") else f"train/{name}"
                writer.add_scalar(tag, record[name], record["epoch"])

        yield log_record
