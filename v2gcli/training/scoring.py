"""Running a trained network over stored samples, and scoring its outputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from v2gcli import progress
from v2gcli.evaluation.metrics import Scores
from v2gcli.geometry.measurements import get_batch_measurements
from v2gcli.models.prediction import ClassifierOutput
from v2gcli.ops.backend import disable_autocast
from v2gcli.store.shapes import NO_LABEL
from v2gcli.structures.batch import PointBatch
from v2gcli.training.data import CLASSIFIER_COLUMNS, ColumnSource, RecordReader, convert_to_batch
from v2gcli.training.model_wrapper import ModelWrapper, StudentWrapper
from v2gcli.training.runtime import Runtime
from v2gcli.training.sampling import prefetch_batches
from v2gcli.transforms.registry import Transform

_VALIDATION_COUNT = 8


def map_batches(
    function: Callable[[PointBatch], np.ndarray],
    load_columns: Callable[[np.ndarray], dict[str, np.ndarray]],
    sample_indices: np.ndarray,
    batch_size: int,
    runtime: Runtime,
    title: str,
) -> np.ndarray:
    """Apply `function` to batches of `sample_indices`, and concatenate its results in order.

    Each process handles one contiguous shard, and all return the complete result.

    Args:
        load_columns: reads the arrays of some sample indices, on a prefetching thread.
        title: the progress bar's title.
    """
    rank_indices = np.array_split(sample_indices, runtime.world_size)[runtime.rank]
    batches = [rank_indices[start : start + batch_size] for start in range(0, len(rank_indices), batch_size)]
    results = []
    with torch.no_grad(), runtime.autocast(), progress.open_progress_bar(title, len(rank_indices)) as advance:
        for values in prefetch_batches(load_columns, batches):
            results.append(function(runtime.move_to_device(convert_to_batch(values))))
            advance(len(results[-1]))
    return np.concatenate(runtime.gather_objects(results))


def extract_student_embeddings(
    model_wrapper: StudentWrapper, records: ColumnSource, sample_indices: np.ndarray, runtime: Runtime
) -> np.ndarray:
    """Return the encoder's (samples, channels) global embeddings."""
    network = model_wrapper.network.eval()

    def embed_batch(batch: PointBatch) -> np.ndarray:
        return network.embed_points(batch["points"]).cpu().numpy()

    return map_batches(
        embed_batch,
        lambda indices: records.read_columns(indices, "points"),
        sample_indices,
        model_wrapper.batch_size,
        runtime,
        "Encoding shapes",
    )


def classify_samples(
    model_wrapper: StudentWrapper,
    records: ColumnSource,
    sample_indices: np.ndarray,
    runtime: Runtime,
    title: str,
    transform: Transform | None = None,
) -> ClassifierOutput:
    """Classify samples without pose search, after the optional `transform`. The outputs are on the device."""
    network = model_wrapper.network.eval()

    def classify_batch(batch: PointBatch) -> np.ndarray:
        with disable_autocast(batch["points"]):
            batch = transform(batch) if transform else batch
        return torch.cat(network.classify_points(batch["points"], get_batch_measurements(batch)), 1).cpu().numpy()

    outputs = map_batches(
        classify_batch,
        lambda indices: records.read_columns(indices, *CLASSIFIER_COLUMNS),
        sample_indices,
        model_wrapper.batch_size,
        runtime,
        title,
    )
    split_indices = np.cumsum([len(model_wrapper.model_config.classes), network.encoder.global_embed_dim]).tolist()
    return ClassifierOutput(*torch.from_numpy(outputs).to(runtime.device).tensor_split(split_indices, 1))


@dataclass
class Evaluator:
    """Scores a model on samples of `records`, whose labels must use the model's class indices."""

    model_wrapper: ModelWrapper
    records: RecordReader
    runtime: Runtime

    def get_split_indices(self, split: str) -> np.ndarray:
        indices = self.records.table.get_split_indices(split)
        return (
            indices[self.records.table.labels[indices] != NO_LABEL] if self.model_wrapper.task.needs_labels else indices
        )

    def evaluate_samples(self, sample_indices: np.ndarray, split: str) -> Scores:
        return self.summarise_results(
            self.compute_sample_results(sample_indices, title=f"Scoring {split}"), sample_indices, split
        )

    def compute_sample_results(
        self, sample_indices: np.ndarray, load_columns: Any = None, title: str = "Scoring"
    ) -> np.ndarray:
        self.model_wrapper.network.to(self.runtime.device).eval()
        load_columns, declared_up_mask = load_columns or self.records.__getitem__, self.records.shapes.declared_up_mask
        return map_batches(
            self.model_wrapper.compute_sample_results,
            lambda indices: {"has_declared_up": declared_up_mask[indices]} | load_columns(indices),
            sample_indices,
            self.model_wrapper.batch_size,
            self.runtime,
            title,
        )

    def summarise_results(self, sample_results: np.ndarray, sample_indices: np.ndarray, split: str) -> Scores:
        wrapper, table = self.model_wrapper, self.records.table
        scores = wrapper.task.summarise_results(sample_results, table.labels[sample_indices], wrapper.model_config)
        return replace(
            scores,
            summary=scores.summary | {"n": len(sample_indices), "split": split},
            details={"classes": wrapper.model_config.classes}
            | scores.details
            | table.get_sample_metadata(sample_indices),
        )

    def build_validation_callback(
        self, epochs: int, validation_count: int = _VALIDATION_COUNT
    ) -> Callable[[int], dict[str, Any]]:
        """Return an `after_epoch` callback that scores the validation split up to `validation_count` times.

        The scores are for the training curves only; no checkpoint is selected by them.
        """
        indices, period = self.get_split_indices("val"), max(1, -(-epochs // validation_count))

        def run_validation(epoch: int) -> dict[str, Any]:
            if not len(indices) or (epoch + 1) % period or epoch + 1 == epochs:
                return {}
            return build_validation_record(self.evaluate_samples(indices, "val"))

        return run_validation


def build_validation_record(scores: Scores) -> dict[str, Any]:
    metrics = {name: value for name, value in scores.summary.items() if isinstance(value, float)}
    return {f"val_{name}": value for name, value in metrics.items() if not name.endswith("_without_twins")}
