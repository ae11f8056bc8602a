"""Device selection, seeded random generators, and weights as safetensors."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from v2gcli.errors import InputError
from v2gcli.store.files import write_atomically

_GENERATOR_LOCK = threading.RLock()


def choose_device(name: str) -> torch.device:
    """Resolve --device. Under torchrun, each local rank takes one device, counting up from cuda:N."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if name != "auto" and (kind != "cuda" or not (index.isdigit() or not index)):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N; not {name!r}")
    device_index, device_count = int(index or 0) + int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if device_index >= device_count:
        raise InputError(
            f"--device {name} needs cuda:{device_index}, and torch sees {device_count} CUDA devices; pass --device cpu"
        )
    return torch.device("cuda", device_index)


@contextmanager
def use_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators within the block, and restore them afterwards. A lock serialises concurrent threads."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index])
    with _GENERATOR_LOCK:
        states = [generator.get_state() for generator in generators]
        try:
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    contiguous = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    with write_atomically(path) as temporary:
        temporary.write_bytes(save(contiguous, metadata))


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """The file's tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in load_file(path).items() if name.startswith(prefix)}


def save_weights(module: nn.Module, path: Path) -> None:
    write_tensors(path, module.state_dict())


def load_weights(module: nn.Module, path: Path, prefix: str = "") -> None:
    try:
        module.load_state_dict(read_tensors(path, prefix))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{path}: these weights cannot be loaded: {' '.join(str(error).split())[:300]}") from error
