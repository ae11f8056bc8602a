"""The indexed dataset that `suggest` and `audit` read, and classification and neighbour search on its embeddings."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from v2gcli import progress
from v2gcli.config.settings import CurationSettings
from v2gcli.curation.index import (
    EmbeddingIndex,
    get_or_build_image_index,
    resolve_dataset_shapes,
    resolve_index_backbone,
)
from v2gcli.datasets.duplicates import compute_duplicate_groups
from v2gcli.datasets.splits import sample_balanced_indices
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.shapes import ShapesReader, ShapeTable
from v2gcli.training.probe import KernelRidge


@dataclass(frozen=True)
class IndexedDataset:
    """A `shapes` artifact with an embedding of each shape."""

    index: EmbeddingIndex

    @classmethod
    def open(cls, run: StageRun, settings: CurationSettings) -> Self:
        weights = resolve_index_backbone(run, settings)
        index = get_or_build_image_index(run, resolve_dataset_shapes(run, settings.up), weights, settings)
        run.store.verify_artifact(index.artifact)
        return cls(index)

    @property
    def shapes(self) -> Artifact:
        return self.index.shapes

    @cached_property
    def table(self) -> ShapeTable:
        return ShapesReader(self.shapes.path).table

    @cached_property
    def duplicate_groups(self) -> np.ndarray:
        """(shapes,) group numbers. Duplicates have the same number, whatever their labels and scales."""
        return self.compute_groups(keep_size=False)

    def compute_groups(self, *, keep_size: bool) -> np.ndarray:
        """Group duplicates across classes. With `keep_size`, each size of a part has a separate group."""
        unlabelled = replace(self.table, labels=np.zeros(len(self.table), int))
        return compute_duplicate_groups(unlabelled, self.index.moment_invariants, keep_size=keep_size)


_MAX_LANDMARKS, _CLASSIFIER_CHUNK_SIZE = 2048, 4096


class EmbeddingClassifier:
    """A kernel ridge classifier of embeddings. Scores are near 1 for the true class and near 0 for the others.

    Args:
        embeddings: (N, D) float32.
        labels: (N,) class indices.
        penalty: the ridge regularisation.
    """

    def __init__(self, embeddings: np.ndarray, labels: np.ndarray, class_count: int, penalty: float) -> None:
        self._embeddings, self._labels = torch.from_numpy(embeddings), torch.from_numpy(labels).long()
        landmarks = sample_balanced_indices(list(map(str, range(len(labels)))), labels, _MAX_LANDMARKS, seed=0)
        self._ridge = KernelRidge(self._embeddings, self._labels, class_count, self._embeddings[landmarks], penalty)

    def compute_scores(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the (N, classes) scores of (N, D) embeddings."""
        return torch.cat(
            [self._ridge.predict_scores(chunk) for chunk in torch.from_numpy(embeddings).split(_CLASSIFIER_CHUNK_SIZE)]
        ).numpy()

    def compute_leave_one_out_scores(self) -> np.ndarray:
        """Return each training sample's (N, classes) scores from the labels of all other samples."""
        blocks = list(
            zip(self._embeddings.split(_CLASSIFIER_CHUNK_SIZE), self._labels.split(_CLASSIFIER_CHUNK_SIZE), strict=True)
        )
        tracked_blocks = progress.track_progress(blocks, "Checking labels", len(blocks))
        return torch.cat([self._ridge.predict_leave_one_out(*block) for block in tracked_blocks]).numpy()


_MAX_SIMILARITY_ELEMENTS = 1 << 24


def find_cosine_neighbours(
    queries: np.ndarray,
    references: np.ndarray,
    neighbour_count: int,
    groups: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the `neighbour_count` references nearest to each query.

    Args:
        queries: (Q, D) unit vectors.
        references: (R, D) unit vectors.
        groups: (Q,) and (R,) group numbers. A pair in the same group has the cosine -1.

    Returns:
        (Q, K) cosines in descending order, and (Q, K) indices into `references`.
    """
    neighbour_count = min(neighbour_count, len(references))
    chunk_size = max(1, _MAX_SIMILARITY_ELEMENTS // len(references))
    cosines = np.empty((len(queries), neighbour_count), np.float32)
    indices = np.empty((len(queries), neighbour_count), np.int64)
    for start in range(0, len(queries), chunk_size):
        chunk = slice(start, start + chunk_size)
        block = queries[chunk] @ references.T
        if groups is not None:
            np.putmask(block, groups[0][chunk, None] == groups[1], -1)
        cosines[chunk], indices[chunk] = (tensor.numpy() for tensor in torch.from_numpy(block).topk(neighbour_count))
    return cosines, indices
