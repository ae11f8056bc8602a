"""Data loaders: point clouds for students, with optional pruning, and multi-view images for teachers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from v2gcli.config.recipe_values import TrainConfig
from v2gcli.store.arrays import ViewReader
from v2gcli.structures.batch import PointBatch
from v2gcli.training.data import RecordReader, TrainingSet, convert_images_to_float, convert_to_batch
from v2gcli.training.sampling import IndexSampler, compute_steps_per_epoch
from v2gcli.training.trainer import TrainingDataLoader
from v2gcli.transforms.affine import warp_images
from v2gcli.transforms.registry import Transform, build_transforms
from v2gcli.transforms.scan_simulation import RandomSubsample

# The final fraction of the run that uses every point, as a multiple of `point_share`.
_FULL_RESOLUTION_FRACTION = 0.4


class PointCloudLoader(TrainingDataLoader):
    """Loads augmented batches of `dataset`. An epoch has the steps of one pass over its labelled samples.

    Args:
        pre_transforms: transforms that run before the recipe's.
    """

    def __init__(
        self, dataset: TrainingSet, train_config: TrainConfig, pre_transforms: Sequence[Transform] = ()
    ) -> None:
        super().__init__()
        self.dataset, self.config = dataset, train_config
        self.pre_transforms, self.transforms = pre_transforms, build_transforms(train_config)

    def get_step_count(self, epoch: int) -> int:
        return compute_steps_per_epoch(len(self.dataset.labelled_indices), self.config.batch_size)

    def build_samplers(self, epoch: int) -> list[IndexSampler]:
        return self.build_labelled_samplers(
            min(self.config.batch_size, len(self.dataset.labelled_indices) + len(self.dataset.augmented_indices))
        )

    def build_labelled_samplers(self, sample_count: int) -> list[IndexSampler]:
        """Divide `sample_count` batch slots between labelled and augmented samples, by `copy_share`."""
        augmented_count = min(round(sample_count * self.config.copy_share), sample_count - 1)
        if not (augmented_count and len(self.dataset.augmented_indices)):
            return [IndexSampler(self.dataset.labelled_indices, sample_count)]
        return [
            IndexSampler(self.dataset.labelled_indices, sample_count - augmented_count),
            IndexSampler(self.dataset.augmented_indices, augmented_count),
        ]

    def is_full_resolution(self, epoch: int) -> bool:
        return epoch >= (1 - _FULL_RESOLUTION_FRACTION * self.config.point_share) * self.config.epochs

    def add_pseudo_labels(self, batch: PointBatch) -> PointBatch:
        return batch

    def load_batch(self, indices: np.ndarray, rng: np.random.Generator, full_resolution: bool) -> PointBatch:
        return self.dataset.load_batch(indices)

    def augment_batch(self, batch: PointBatch, full_resolution: bool) -> PointBatch:
        batch = self.dataset.add_cached_columns(batch)
        subsampling: list[Transform] = [] if full_resolution else [RandomSubsample(self.config.point_share)]
        for transform in [*self.pre_transforms, *subsampling, *self.transforms]:
            batch = transform(batch)
        return batch


class PruningLoader(PointCloudLoader):
    """Shrinks its dataset by `keep_ratio` per epoch, down to `min_size` samples (Primitive3D, Algorithm 2)."""

    kept: Tensor  # (samples,) mask; the name is a checkpoint key

    def __init__(self, dataset: TrainingSet, train_config: TrainConfig, keep_ratio: float, min_size: int) -> None:
        super().__init__(dataset, train_config)
        self.keep_ratio, self.min_size = keep_ratio, min_size
        self.register_buffer("kept", torch.ones(len(dataset), dtype=torch.uint8))

    def get_dataset_size(self, epoch: int) -> int:
        size = len(self.dataset)
        for _ in range(epoch):
            size = min(size, max(int(self.keep_ratio * size + 1e-9), self.min_size))
        return size

    def get_step_count(self, epoch: int) -> int:
        return compute_steps_per_epoch(self.get_dataset_size(epoch), self.config.batch_size)

    def get_retained_indices(self) -> np.ndarray:
        return np.flatnonzero(self.kept.cpu().numpy())

    def build_samplers(self, epoch: int) -> list[IndexSampler]:
        indices = self.get_retained_indices()
        return [IndexSampler(indices, min(self.config.batch_size, len(indices)))]

    def retain_top_samples(self, scores: np.ndarray, count: int) -> None:
        """Keep the `count` samples with the highest `scores`, which are aligned with `get_retained_indices()`."""
        self.kept[torch.from_numpy(self.get_retained_indices()[np.argsort(-scores, kind="stable")[count:]])] = 0


class MultiViewImageLoader(TrainingDataLoader):
    """Loads `pictures` (batch, views, channels, size, size) in [0, 1].

    Args:
        views_per_step: the maximum number of views of each sample in a batch.
        pools_views: the teacher predicts from several views at once. If false, sampling is class-balanced.
    """

    def __init__(
        self,
        records: RecordReader,
        sample_indices: np.ndarray,
        train_config: TrainConfig,
        views_per_step: int,
        pools_views: bool,
    ) -> None:
        super().__init__()
        self.records, self.sample_indices, self.config = records.copy_with_columns({}), sample_indices, train_config
        self.view_count = records.columns["pictures"].shape[1]
        per_view_columns = [name for name in ("pictures", "parts") if name in records.columns]
        self._readers = {
            name: ViewReader(self.records.columns.pop(name), train_config.epochs) for name in per_view_columns
        }
        self.views_per_step, self.pools_views = views_per_step, pools_views

    def get_step_count(self, epoch: int) -> int:
        return compute_steps_per_epoch(len(self.sample_indices), self.config.batch_size)

    def build_samplers(self, epoch: int) -> list[IndexSampler]:
        _, classes, counts = np.unique(
            self.records.table.labels[self.sample_indices], return_inverse=True, return_counts=True
        )
        weights = None if self.pools_views else 1 / counts[classes]
        return [IndexSampler(self.sample_indices, min(self.config.batch_size, len(self.sample_indices)), weights)]

    def load_batch(self, indices: np.ndarray, rng: np.random.Generator, full_resolution: bool) -> PointBatch:
        view_count = self.view_count
        count = view_count if self.pools_views and full_resolution else min(self.views_per_step, view_count)
        # Evenly spaced views from a random offset cover most of a shape.
        view_indices = (
            rng.integers(view_count, size=(len(indices), 1)) + np.arange(count) * view_count // count
        ) % view_count
        images = {name: reader.read_views(indices, view_indices) for name, reader in self._readers.items()}
        return convert_to_batch(self.records[indices] | images)

    def augment_batch(self, batch: PointBatch, full_resolution: bool) -> PointBatch:
        return warp_images(batch | {"pictures": convert_images_to_float(batch["pictures"])}, self.config)
