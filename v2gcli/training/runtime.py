"""The execution context of a network: device, precision, threads and distributed rank."""

import atexit
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from v2gcli.models.torch_utils import choose_device
from v2gcli.ops.allocator import disable_malloc_trimming
from v2gcli.ops.contention import use_adaptive_wait_policy
from v2gcli.structures.batch import PointBatch


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native there; emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


def initialise_process_group(device: str) -> None:
    """Join torchrun's other processes, unless the caller has."""
    if not torch.distributed.is_initialized():
        torch_device = choose_device(device)
        if torch_device.type == "cuda":
            torch.cuda.set_device(torch_device)
        torch.distributed.init_process_group("nccl" if torch_device.type == "cuda" else "gloo")
        atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    threads: int
    rank: int = 0
    world_size: int = 1

    @classmethod
    @contextmanager
    def open_context(
        cls, device: str, precision: str, threads: int, *, distributed: bool = False
    ) -> Iterator["Runtime"]:
        """Yield a runtime, and then restore the thread count and CUDA device. `distributed` joins torchrun's group."""
        torch_device, previous_threads = choose_device(device), torch.get_num_threads()
        if precision == "auto":
            precision = "bfloat16" if has_bfloat16(torch_device) else "float32"
        disable_malloc_trimming()
        try:
            with (
                torch.cuda.device(torch_device) if torch_device.type == "cuda" else nullcontext(),
                use_adaptive_wait_policy(threads),
            ):
                torch.set_num_threads(threads)
                if distributed and int(os.environ.get("WORLD_SIZE", 1)) > 1:
                    initialise_process_group(device)
                    yield cls(
                        torch_device,
                        precision,
                        threads,
                        torch.distributed.get_rank(),
                        torch.distributed.get_world_size(),
                    )
                else:
                    yield cls(torch_device, precision, threads)
        finally:
            torch.set_num_threads(previous_threads)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")

    def wrap_data_parallel(self, module: nn.Module) -> nn.Module:
        """The module, with its gradients averaged over the processes."""
        return module if self.world_size == 1 else nn.parallel.DistributedDataParallel(module)

    def get_free_device_memory(self) -> int:
        """Return the free memory in bytes; 0 on a CPU, where the data stays on disk."""
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else 0

    def pin_memory(self, batch: PointBatch) -> PointBatch:
        """Pin `batch` on CUDA, so that its transfer does not block the host."""
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):
            return {name: values.pin_memory() for name, values in batch.items()}

    def move_to_device(self, batch: PointBatch) -> PointBatch:
        return {name: values.to(self.device, non_blocking=True) for name, values in batch.items()}

    def gather_objects(self, items: list[Any]) -> list[Any]:
        """Return the concatenated `items` of all processes, in rank order."""
        if self.world_size == 1:
            return items
        gathered: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(gathered, items)
        return [item for rank_items in gathered for item in rank_items]

    def get_metadata(self) -> dict[str, Any]:
        """Return the manifest's record of this runtime."""
        return {
            "device": str(self.device),
            "precision": self.precision,
            "threads": self.threads,
            "processes": self.world_size,
            "torch": str(torch.__version__),
        }
