"""Ranking samples by how much each reduces the MMD to a target set (Primitive3D, Sec. 4.2), in bounded memory."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from v2gcli import progress

MMD_KERNEL_COUNT = 5  # Gaussians of 4, 2, 1, 1/2 and 1/4 times the mean squared distance
_MMD_BLOCK_SIZE = 2048
_CPU = torch.device("cpu")


def compute_adaptivity_scores(source: np.ndarray, target: np.ndarray, device: torch.device = _CPU) -> np.ndarray:
    """Return Lemma 2's score of each (m, channels) `source` sample; a higher one is closer to (n, channels) `target`.

    score(x) = mean_j k(x, t_j) - sum_i k(x, x_i) / (m - 1)
    """
    centre, bandwidth = _compute_centre_and_bandwidth(source, target)
    target_sums, source_sums = torch.zeros(2, len(source), dtype=torch.float64, device=device)
    block_count = -(-len(source) // _MMD_BLOCK_SIZE)
    with progress.open_progress_bar("Ranking", block_count * (block_count + 1) // 2) as advance:
        for rows, block in _iterate_centred_blocks(source, centre, device):
            for _, other_block in _iterate_centred_blocks(target, centre, device):
                target_sums[rows] += _compute_multiscale_kernel(block, other_block, bandwidth).sum(1)
            # The kernel is symmetric, so each pair of blocks is visited once.
            for columns, other_block in _iterate_centred_blocks(source, centre, device, rows.start):
                values = _compute_multiscale_kernel(block, other_block, bandwidth)
                source_sums[rows] += values.sum(1)
                if columns != rows:
                    source_sums[columns] += values.sum(0)
                advance(1)
    return (target_sums / len(target) - source_sums / max(len(source) - 1, 1)).cpu().numpy()


def find_nearest_targets(source: np.ndarray, target: np.ndarray, device: torch.device = _CPU) -> np.ndarray:
    """Return the index of the nearest (n, channels) `target` for each (m, channels) `source` sample."""
    centre, nearest_indices = target.mean(0), []
    for _, block in _iterate_centred_blocks(source, centre, device):
        distances = [
            _compute_squared_distances(block, other_block)
            for _, other_block in _iterate_centred_blocks(target, centre, device)
        ]
        nearest_indices.append(torch.cat(distances, 1).argmin(1).cpu().numpy())
    return np.concatenate(nearest_indices)


def _compute_centre_and_bandwidth(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the mean of both sets together, and their mean squared pairwise distance."""
    count = len(source) + len(target)
    centre = ((source.sum(0, np.float64) + target.sum(0, np.float64)) / count).astype(np.float32)
    sum_of_squares = sum(
        float(block.square().sum())
        for part in (source, target)
        for _, block in _iterate_centred_blocks(part, centre, _CPU)
    )
    return centre, 2 * sum_of_squares / (count - 1) or 1.0


def _iterate_centred_blocks(
    features: np.ndarray, centre: np.ndarray, device: torch.device, start_index: int = 0
) -> Iterator[tuple[slice, Tensor]]:
    for start in range(start_index, len(features), _MMD_BLOCK_SIZE):
        rows = slice(start, start + _MMD_BLOCK_SIZE)
        yield rows, torch.from_numpy(features[rows] - centre).to(device, torch.float32)


def _compute_squared_distances(left: Tensor, right: Tensor) -> Tensor:
    products = torch.addmm(right.square().sum(1), left, right.T, alpha=-2)
    return products.add_(left.square().sum(1, keepdim=True)).clamp_(min=0)


def _compute_multiscale_kernel(left: Tensor, right: Tensor, bandwidth: float) -> Tensor:
    gaussian = _compute_squared_distances(left, right).mul_(-1 / (4 * bandwidth)).exp_()
    total = gaussian.clone()
    for _ in range(MMD_KERNEL_COUNT - 1):
        total += gaussian.square_()  # squaring a Gaussian halves its bandwidth
    return total
