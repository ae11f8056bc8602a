"""The training loop.

Every random draw derives from the seed, the epoch and the step, so a run that is resumed from any step ends with the
weights of an uninterrupted one. A step never synchronises: losses are read back once an epoch and at checkpoints.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from v2gcli import progress
from v2gcli.config.recipe_values import TrainConfig
from v2gcli.errors import V2GError
from v2gcli.models.torch_utils import use_seed
from v2gcli.store.workspace import Workspace
from v2gcli.structures.batch import PointBatch
from v2gcli.training.checkpoint import TrainingProgress, load_checkpoint, open_scalar_logger, save_checkpoint
from v2gcli.training.cuda_graph import CapturedStep, Step
from v2gcli.training.optimiser import build_optimiser, compute_schedule_factor, set_learning_rates
from v2gcli.training.runtime import Runtime
from v2gcli.training.sampling import IndexSampler, prefetch_batches, sample_batches, shard_batch

CHECKPOINT_SECONDS = 30.0
_BATCH_NORM_UPDATE_BATCHES = 16


class Objective(nn.Module):
    """A network and its losses. All state that a resumed run needs must be in its parameters and buffers.

    Attributes:
        is_capturable: its step never synchronises with the host, so it can be replayed as a CUDA graph.
    """

    clip_norm: float | None = None
    is_capturable = False

    def forward(self, batch: PointBatch) -> dict[str, Tensor]:
        """Return the total `loss`, which is minimised, and its terms, which are recorded."""
        raise NotImplementedError

    def get_learning_rate_factor(self, parameter_name: str) -> float:
        return 1.0


class TrainingDataLoader(nn.Module):
    """Provides each step's batch. Its buffers are saved in checkpoints.

    Attributes:
        restart_epochs: the epochs at which the learning-rate schedule restarts.
    """

    restart_epochs: tuple[int, ...] = ()

    def get_step_count(self, epoch: int) -> int:
        raise NotImplementedError

    def build_samplers(self, epoch: int) -> list[IndexSampler]:
        raise NotImplementedError

    def is_full_resolution(self, epoch: int) -> bool:
        """Whether this epoch sees all of a shape's points or views, as evaluation does."""
        return False

    def load_batch(self, indices: np.ndarray, rng: np.random.Generator, full_resolution: bool) -> PointBatch:
        """Read a batch on the host, on a prefetching thread."""
        raise NotImplementedError

    def augment_batch(self, batch: PointBatch, full_resolution: bool) -> PointBatch:
        """Transform a batch on the device, with torch's generator seeded."""
        raise NotImplementedError


@dataclass(frozen=True)
class TrainingResult:
    """`history` has each epoch's mean losses and whatever `after_epoch` returned; `run` is for the manifest."""

    history: list[dict[str, Any]]
    run: dict[str, Any]


@dataclass
class Trainer:
    """Minimises `objective`, with checkpoints in `workspace`.

    Attributes:
        after_epoch: receives the epoch index, and returns further entries of its history record.
        tensorboard: the parent directory of the run's TensorBoard logs.
    """

    objective: Objective
    data_loader: TrainingDataLoader
    train_config: TrainConfig
    runtime: Runtime
    workspace: Workspace
    seed: int
    after_epoch: Callable[[int], dict[str, Any]]
    tensorboard: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        self._state = nn.ModuleDict({"objective": self.objective, "feed": self.data_loader}).to(self.runtime.device)
        self._optimiser = build_optimiser(self.objective, self.train_config, self.objective.get_learning_rate_factor)
        self._replicated_objective = self.runtime.wrap_data_parallel(self.objective)
        self._checkpoint_path = self.workspace.scratch_directory / "checkpoint.safetensors"
        self._progress = TrainingProgress()
        self._loss_sums: dict[str, Tensor] = {}
        self._updates: dict[bool, Step] = {}  # by full_resolution; only the latest is kept, since a graph holds memory

    def fit(self, title: str) -> TrainingResult:
        """Train for the remaining epochs, resuming from any checkpoint. `title` names the progress bar."""
        if self._checkpoint_path.exists():
            self._progress = load_checkpoint(self._checkpoint_path, self._state, self._optimiser)
            self._loss_sums = {
                name: torch.tensor(total, device=self.runtime.device) for name, total in self._progress.sums.items()
            }
            progress.log_info(f"resuming from epoch {self._progress.epoch + 1}, step {self._progress.step + 1}")
        start_time = self._last_checkpoint_time = time.monotonic()
        self._data_wait_seconds = 0.0
        step_counts = [self.data_loader.get_step_count(epoch) for epoch in range(self.train_config.epochs)]
        completed_steps = sum(step_counts[: self._progress.epoch]) + self._progress.step
        log_directory = (
            Path(self.tensorboard, self.workspace.root.name)
            if self.tensorboard and self.runtime.is_main_process
            else None
        )
        with (
            progress.open_progress_bar(title, sum(step_counts), completed_steps) as advance,
            open_scalar_logger(log_directory) as log_record,
        ):
            logged_count = 0
            while self._progress.epoch < self.train_config.epochs:
                self._run_epoch(advance)
                for record in self._progress.history[logged_count:]:
                    log_record(record)
                logged_count = len(self._progress.history)
        wait_percent = round(100 * self._data_wait_seconds / max(time.monotonic() - start_time, 1e-9), 2)
        self._save_checkpoint()
        run = {"training_seconds": round(self._progress.seconds, 1), "data_wait_percent": wait_percent}
        return TrainingResult(self._progress.history, self.runtime.get_metadata() | run)

    def run_step(self, batch: PointBatch, learning_rate_factor: float, full_resolution: bool) -> None:
        """Update the weights once from a loaded `batch`, at `learning_rate_factor` times the peak learning rate."""
        set_learning_rates(self._optimiser, learning_rate_factor)
        if full_resolution not in self._updates:
            update = partial(self._update_weights, full_resolution=full_resolution)
            runtime = self.runtime
            is_captured = runtime.device.type == "cuda" and runtime.world_size == 1 and self.objective.is_capturable
            self._updates = {full_resolution: CapturedStep(update, runtime.device) if is_captured else update}
        losses = self._updates[full_resolution](batch)
        self._loss_sums = {name: self._loss_sums.get(name, 0.0) + loss for name, loss in losses.items()}

    def _update_weights(self, batch: PointBatch, full_resolution: bool) -> dict[str, Tensor]:
        """Run the transforms, the forward and backward passes and the optimiser, and return the detached losses."""
        batch = self.data_loader.augment_batch(self.runtime.move_to_device(batch), full_resolution)
        with self.runtime.autocast():
            losses = self._replicated_objective(batch)
        self._optimiser.zero_grad(set_to_none=True)
        losses["loss"].backward()
        if self.objective.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.objective.parameters(), self.objective.clip_norm)
        self._optimiser.step()
        return {name: loss.detach().float() for name, loss in losses.items()}

    def _run_epoch(self, advance: progress.AdvanceCallback) -> None:
        state, runtime, loader = self._progress, self.runtime, self.data_loader
        step_count, full_resolution = loader.get_step_count(state.epoch), loader.is_full_resolution(state.epoch)
        batches = sample_batches(
            loader.build_samplers(state.epoch), step_count, np.random.default_rng([self.seed, state.epoch])
        )
        cycle_start, cycle_end = next(
            pair for pair in pairwise([0, *loader.restart_epochs, self.train_config.epochs]) if state.epoch < pair[1]
        )
        cycle_config = replace(self.train_config, epochs=cycle_end - cycle_start)

        def load_step(step: int) -> tuple[int, PointBatch]:
            rng = np.random.default_rng([self.seed, state.epoch, step + 1, runtime.rank])
            indices = shard_batch(batches[step], runtime.rank, runtime.world_size)
            return int(rng.integers(2**63)), runtime.pin_memory(loader.load_batch(indices, rng, full_resolution))

        self._replicated_objective.train()
        with closing(prefetch_batches(load_step, range(state.step, step_count))) as loaded, _defer_signals() as signals:
            while state.step < step_count and not signals:
                wait_start = time.monotonic()
                step_seed, batch = next(loaded)
                self._data_wait_seconds += time.monotonic() - wait_start
                factor = compute_schedule_factor(
                    cycle_config, state.epoch - cycle_start + (state.step + 0.5) / step_count
                )
                with use_seed(step_seed, runtime.device):
                    self.run_step(batch, factor, full_resolution)
                state.step += 1
                advance(1)
                if signals or time.monotonic() - self._last_checkpoint_time > CHECKPOINT_SECONDS:
                    self._save_checkpoint()
        if state.step < step_count:
            return  # the signal's handler returned, so training continues
        mean_losses = {name: total / step_count for name, total in self._read_losses().items()}
        if state.epoch + 1 == cycle_end:
            self._update_batch_norm_statistics()
        self._broadcast_buffers()
        record = {"epoch": state.epoch + 1} | mean_losses | self.after_epoch(state.epoch)
        self._progress = TrainingProgress(state.epoch + 1, history=[*state.history, record], seconds=state.seconds)
        self._loss_sums = {}

    def _update_batch_norm_statistics(self) -> None:
        """Re-estimate the BatchNorm statistics with the final weights of a schedule.

        The running averages lag behind the weights, which degrades a short run, and may have been estimated on fewer
        views or points than evaluation uses.
        """
        epoch, loader, runtime = self._progress.epoch, self.data_loader, self.runtime
        rng = np.random.default_rng([self.seed, epoch, 0, 1])
        batches = sample_batches(
            loader.build_samplers(epoch), min(loader.get_step_count(epoch), _BATCH_NORM_UPDATE_BATCHES), rng
        )
        momenta = {module: module.momentum for module in self.objective.modules() if isinstance(module, _BatchNorm)}
        with use_seed(self.seed, runtime.device), torch.no_grad():
            for count, indices in enumerate(batches, 1):
                for norm in momenta:
                    norm.momentum = 1 / count
                batch = loader.augment_batch(runtime.move_to_device(loader.load_batch(indices, rng, True)), True)
                with runtime.autocast():
                    self.objective(batch)
        for norm, momentum in momenta.items():
            norm.momentum = momentum

    def _read_losses(self) -> dict[str, float]:
        sums = {name: float(total) for name, total in self._loss_sums.items()}
        if not all(map(math.isfinite, sums.values())):
            self._raise_divergence_error()
        return sums

    def _raise_divergence_error(self) -> None:
        if self.runtime.is_main_process:
            self.workspace.discard_files()
        raise V2GError(
            f"the loss turned NaN or infinite in epoch {self._progress.epoch + 1}, so nothing is kept. Try a lower "
            f"learning rate, such as --set learning_rate={self.train_config.learning_rate / 10:g}, or "
            "--precision float32."
        )

    def _save_checkpoint(self) -> None:
        self._progress.sums = self._read_losses()
        if not all(parameter.isfinite().all() for parameter in self.objective.parameters()):
            self._raise_divergence_error()
        self._progress.seconds += time.monotonic() - self._last_checkpoint_time
        if self.runtime.is_main_process:
            save_checkpoint(self._checkpoint_path, self._state, self._optimiser, self._progress)
        self._last_checkpoint_time = time.monotonic()

    def _broadcast_buffers(self) -> None:
        """Give every process rank 0's BatchNorm statistics, so that all score the same network."""
        if self.runtime.world_size > 1:
            for buffer in self.objective.buffers():
                torch.distributed.broadcast(buffer, src=0)


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Defer SIGINT and SIGTERM until the block ends, so that a checkpoint falls between two steps."""
    received: list[int] = []
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in signal_numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
