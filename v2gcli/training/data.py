"""Reading stored columns (points, masks, teacher embeddings and images) as batches."""

from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from v2gcli.config.fields import InputPath
from v2gcli.config.settings import get_render_frame
from v2gcli.errors import InputError
from v2gcli.store.arrays import RowReader, has_array
from v2gcli.store.artifact import Artifact
from v2gcli.store.model_config import get_camera_count
from v2gcli.store.shapes import ShapesReader
from v2gcli.structures.batch import PointBatch

_MAX_DEVICE_MEMORY_FRACTION = 0.4  # of a GPU's free memory
_TRANSFER_CHUNK_SIZE = 1024

# The columns that a classifier reads. The last is present only if it has an attribute as an input.
CLASSIFIER_COLUMNS = ("points", "radii", "attribute_statistics")

Columns = Mapping[str, tuple[Path, str]]  # batch key -> (artifact directory, array name)


class RecordReader:
    """Reads, by sample index, `labels`, `radii` and each stored array in `columns`."""

    def __init__(self, shapes: Path, columns: Columns) -> None:
        self.shapes = ShapesReader(shapes)
        self.table = self.shapes.table
        self.columns: dict[str, Any] = {name: RowReader(*location) for name, location in columns.items()}

    def copy_with_columns(self, columns: Columns) -> "RecordReader":
        return self.with_arrays({name: RowReader(*location) for name, location in columns.items()})

    def with_arrays(self, arrays: Mapping[str, RowReader | np.ndarray]) -> "RecordReader":
        """Return a copy with the columns in `arrays` added or replaced."""
        reader = copy(self)
        reader.columns = self.columns | dict(arrays)
        return reader

    def __getitem__(self, sample_indices: np.ndarray) -> dict[str, np.ndarray]:
        return self.read_columns(sample_indices, *self.columns)

    def read_columns(self, sample_indices: np.ndarray, *names: str) -> dict[str, np.ndarray]:
        """Read `labels`, `radii` and only the columns in `names`."""
        metadata = {
            "labels": self.table.labels[sample_indices].astype(np.int64),
            "radii": self.table.radii[sample_indices].astype(np.float32),
        }
        return metadata | {name: column[sample_indices] for name, column in self.columns.items() if name in names}


class AugmentedSampleReader:
    """As `RecordReader`, for a `copies` artifact. `columns` exist only if a teacher computed targets for it."""

    def __init__(self, directory: Path, columns: Mapping[str, str]) -> None:
        array_names = {name: name for name in ("points", "labels", "other_labels", "other_shares", "radii")} | dict(
            columns
        )
        self.columns: dict[str, Any] = {
            name: RowReader(directory, array) for name, array in array_names.items() if has_array(directory, array)
        }

    def __getitem__(self, sample_indices: np.ndarray) -> dict[str, np.ndarray]:
        return self.read_columns(sample_indices, *self.columns)

    def read_columns(self, sample_indices: np.ndarray, *names: str) -> dict[str, np.ndarray]:
        return {name: column[sample_indices] for name, column in self.columns.items() if name in names}


def build_column_specs(shapes: Path, *names: str) -> dict[str, tuple[Path, str]]:
    return {name: (shapes, name) for name in names}


def build_measurement_specs(shapes: Path) -> dict[str, tuple[Path, str]]:
    """Return the column that `get_batch_measurements` reads beside `radii`. Generated shapes do not have it."""
    return build_column_specs(shapes, "attribute_statistics") if has_array(shapes, "attribute_statistics") else {}


def convert_to_batch(values: Mapping[str, np.ndarray]) -> PointBatch:
    return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in values.items()}


def convert_images_to_float(images: Tensor) -> Tensor:
    """Convert uint8 (..., size, size, channels) to float (..., channels, size, size) in [0, 1]."""
    return images.movedim(-1, -3).float() / 255


def select_view_masks(visible: Tensor, teacher_embeddings: Tensor) -> Tensor:
    """Select from (..., cameras, points) masks the evenly spaced cameras of (..., views, channels) embeddings."""
    return visible[..., :: visible.shape[-2] // teacher_embeddings.shape[-2], :]


class DistillationDataset(Dataset[PointBatch]):
    """Points, visibility masks and teacher embeddings, for a custom training loop.

    An item has `points` (N, 3), `visible` (views, N), `descriptors` (views, channels) and `label` (-1 for none).

    Args:
        descriptors: the result of `extract_teacher_feats`, or its directory.
        visibility: the result of `visibility` for the same shapes and cameras, or its directory.
        split: train, val, test or all.
    """

    def __init__(self, descriptors: InputPath, visibility: InputPath, split: str = "train") -> None:
        embeddings, masks = Artifact.open(Path(descriptors)), Artifact.open(Path(visibility))
        if (embeddings.kind, masks.kind) != ("descriptors", "visibility"):
            raise InputError(f"descriptors and visibility are needed, not {embeddings.kind} and {masks.kind}")
        shapes = embeddings.get_parent("shapes")
        expected = shapes.key, get_camera_count(embeddings), get_render_frame(embeddings.summary)
        if (masks.get_parent("shapes").key, masks.summary["views"], get_render_frame(masks.settings)) != expected:
            raise InputError(f"{masks.name} and {embeddings.name} are of different shapes or cameras")
        for artifact in (shapes, embeddings, masks):
            artifact.verify_checksums()
        columns = {"visible": (masks.path, "visible"), "descriptors": (embeddings.path, "views")}
        self.classes: list[str] = shapes.info.classes
        self._records = RecordReader(shapes.path, build_column_specs(shapes.path, "points") | columns)
        self._sample_indices = self._records.table.get_split_indices(split)

    def __len__(self) -> int:
        return len(self._sample_indices)

    def __getitem__(self, index: int) -> PointBatch:
        item = {
            name: values[0] for name, values in convert_to_batch(self._records[self._sample_indices[[index]]]).items()
        }
        return {
            "points": item["points"],
            "visible": select_view_masks(item["visible"], item["descriptors"]),
            "descriptors": item["descriptors"].float(),
            "label": item["labels"],
        }


class ColumnSource(Protocol):
    def __getitem__(self, sample_indices: np.ndarray) -> dict[str, np.ndarray]: ...
    def read_columns(self, sample_indices: np.ndarray, *names: str) -> dict[str, np.ndarray]: ...


class Subset(NamedTuple):
    records: ColumnSource
    sample_indices: np.ndarray


class TrainingSet:
    """The concatenation of subsets. A column that a subset lacks is zero for its samples, or NaN for statistics.

    Attributes:
        labelled_indices, unlabelled_indices, augmented_indices: the index range of each kind of sample.
    """

    def __init__(self, labelled: Subset, unlabelled: Sequence[Subset] = (), augmented: Subset | None = None) -> None:
        self._subsets = [labelled, *unlabelled, *([augmented] if augmented else [])]
        self._subset_offsets = np.cumsum([0, *(len(sample_indices) for _, sample_indices in self._subsets)])
        self.labelled_indices, self.unlabelled_indices, self.augmented_indices = np.split(
            np.arange(len(self)), self._subset_offsets[[1, 1 + len(unlabelled)]]
        )
        self._example = {
            name: example
            for records, sample_indices in self._subsets
            for name, example in records[sample_indices[:1]].items()
        }
        self._device_cache: PointBatch = {}

    def __len__(self) -> int:
        return int(self._subset_offsets[-1])

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return self.read_columns(indices, *self._example)

    def read_columns(self, indices: np.ndarray, *names: str) -> dict[str, np.ndarray]:
        values = {
            name: np.full(
                (len(indices), *example.shape[1:]), np.nan if name == "attribute_statistics" else 0, example.dtype
            )
            for name, example in self._example.items()
            if name in names
        }
        for start, (records, sample_indices) in zip(self._subset_offsets, self._subsets, strict=False):
            in_subset = (start <= indices) & (indices < start + len(sample_indices))
            subset_values = records.read_columns(sample_indices[indices[in_subset] - start], *names)
            for name in subset_values.keys() & names:
                values[name][in_subset] = subset_values[name]
        return values

    def cache_on_device(self, device: torch.device, free_bytes: int) -> None:
        """Copy every column to `device`, if they fit in _MAX_DEVICE_MEMORY_FRACTION of `free_bytes`."""
        if (
            len(self) * sum(example.nbytes for example in self._example.values())
            > _MAX_DEVICE_MEMORY_FRACTION * free_bytes
        ):
            return
        for name, example in convert_to_batch(self._example).items():
            self._device_cache[name] = torch.empty((len(self), *example.shape[1:]), dtype=example.dtype, device=device)
        for start in range(0, len(self), _TRANSFER_CHUNK_SIZE):
            indices = np.arange(start, min(start + _TRANSFER_CHUNK_SIZE, len(self)))
            for name, values in convert_to_batch(self[indices]).items():
                self._device_cache[name][start : start + len(values)] = values

    def load_batch(self, indices: np.ndarray) -> PointBatch:
        """Return the host's part of a batch: `indices`, and the columns unless they are cached on the device."""
        return convert_to_batch({"indices": indices} | ({} if self._device_cache else self[indices]))

    def add_cached_columns(self, batch: PointBatch) -> PointBatch:
        """Add the device-cached columns to a `batch` that is on the device."""
        return batch | {name: column[batch["indices"]] for name, column in self._device_cache.items()}
