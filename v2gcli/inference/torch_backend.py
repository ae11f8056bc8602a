"""Inference with torch, on any device and for any encoder."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from v2gcli.models.network import NumpyClassifierAdapter, load_network
from v2gcli.models.torch_utils import choose_device


class TorchNetwork(NumpyClassifierAdapter):
    """A student in torch. Each method takes (batch, points, 3) float32 NumPy points in the canonical frame."""

    def __init__(self, directory: Path, trusted_student: str | None, device: str) -> None:
        self.device = choose_device(device)
        super().__init__(load_network(directory, trusted_student)[1].to(self.device))
        self.global_embed_dim = self.module.encoder.global_embed_dim

    @torch.no_grad()
    def compute_embeddings(self, points: np.ndarray) -> np.ndarray:
        """Return (batch, global_embed_dim) embeddings."""
        return self.module.embed_points(self._convert_to_tensor(points)).cpu().numpy()

    @torch.no_grad()
    def compute_part_logits(self, points: np.ndarray, category: int) -> np.ndarray:
        """Return (batch, points, parts) logits, for shapes whose class index is `category`."""
        labels = self._convert_to_tensor(np.full(len(points), category, np.int64))
        return self.module({"points": self._convert_to_tensor(points), "labels": labels})[0].cpu().numpy()

    def _convert_to_tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)
