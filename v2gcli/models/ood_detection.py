"""Out-of-distribution (OOD) detection by k-nearest-neighbour distance. This module does not import torch."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from v2gcli.errors import InputError
from v2gcli.geometry.frames import Array
from v2gcli.store.model_config import OOD_DETECTOR_FILE

OOD_NEIGHBOUR_COUNT = 3


@dataclass(frozen=True)
class FeatureBank:
    """Stored unit vectors in a projected feature space. The field names, with a subclass's, are the keys of its file.

    Attributes:
        centre: (channels,) the mean that the projection subtracts.
        basis: (channels, projected_dim) the projection matrix.
        known: (samples, projected_dim) unit vectors, which are stored as float16.
    """

    file_name: ClassVar[str]

    centre: Array
    basis: Array
    known: Array

    @classmethod
    def from_directory(cls, directory: Path) -> Self | None:
        """Load the file of the model in `directory`; None if the model has none."""
        path = directory / cls.file_name
        if not path.exists():
            return None
        try:
            return cls(**{name: array.astype(np.float32) for name, array in load_file(path).items()})
        except (OSError, TypeError, SafetensorError) as error:
            raise InputError(f"{path} cannot be loaded: {error}") from error

    def save_to_directory(self, directory: Path) -> None:
        arrays = asdict(self) | {"known": self.known.astype(np.float16)}
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, directory / self.file_name)

    def project_features(self, features: Array) -> Array:
        """Map (batch, channels) features to (batch, projected_dim) unit vectors."""
        projected = (features - self.centre) @ self.basis
        return projected / ((projected * projected).sum(1) ** 0.5).clip(min=1e-12)[:, None]

    def add_features(self, *features: np.ndarray) -> Self:
        """Return a copy with the (samples, channels) `features` in the bank, rounded as they are stored."""
        vectors = self.project_features(np.concatenate(features)).astype(np.float16).astype(np.float32)
        return replace(self, known=np.concatenate([self.known.reshape(-1, vectors.shape[1]), vectors]))


@dataclass(frozen=True)
class OodDetector(FeatureBank):
    """The mean cosine distance to the nearest training samples, in the whitened input space of the output layer.

    The bank has training shapes and their simulated scans. During ONNX export the fields are torch tensors.

    Attributes:
        limits: (2,) a typical distance of in-distribution shapes, and the distance above which a shape is rejected.
    """

    file_name = OOD_DETECTOR_FILE

    limits: Array

    def compute_knn_distances(self, hidden: Array) -> Array:
        """Return the (batch,) mean cosine distances from (batch, hidden_dim) features to their nearest neighbours."""
        cosines, k = self.project_features(hidden) @ self.known.T, min(OOD_NEIGHBOUR_COUNT, len(self.known))
        largest = np.partition(cosines, -k)[:, -k:] if isinstance(cosines, np.ndarray) else cosines.topk(k).values
        return (1 - largest.mean(1)).clip(min=1e-6)

    def convert_to_ood_scores(self, distances: Array) -> Array:
        """Divide k-NN distances by the rejection threshold. The result is the `novelty` output: above 1 is rejected."""
        return distances / self.limits[1]
