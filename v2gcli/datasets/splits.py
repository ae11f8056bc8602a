"""Splits and subsets by content hash, so that duplicates share a split and new files do not move existing ones."""

import hashlib
from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def hash_to_uniform(digests: Sequence[str], salt: str) -> np.ndarray:
    """Map each digest deterministically to a float in [0, 1)."""
    hashes = (hashlib.sha256(f"{salt} {digest}".encode()).digest() for digest in digests)
    return np.array([int.from_bytes(value[:6]) / 2**48 for value in hashes])


def merge_groups(*columns: Sequence[str] | np.ndarray) -> np.ndarray:
    """Return (N,) connected-component indices, where samples that are equal in any of the (N,) `columns` are linked."""
    sample_indices = np.arange(len(columns[0]))
    first_indices = []
    for column in columns:
        first_index_by_value: dict[str | int, int] = {}
        first_indices += [
            first_index_by_value.setdefault(value, sample_index) for sample_index, value in enumerate(column)
        ]
    adjacency = coo_array(
        (np.ones(len(first_indices), bool), (np.tile(sample_indices, len(columns)), first_indices)),
        shape=(len(sample_indices),) * 2,
    )
    return connected_components(adjacency, directed=False)[1]


def compute_group_digests(digests: Sequence[str], groups: np.ndarray) -> list[str]:
    """Replace each digest by the minimum of its group, so that a group gets one random draw."""
    min_digests: dict[int, str] = {}
    for group, digest in zip(groups.tolist(), digests, strict=True):
        min_digests[group] = min(digest, min_digests.get(group, digest))
    return [min_digests[group] for group in groups.tolist()]


def compute_holdout_mask(digests: Sequence[str], labels: np.ndarray, fraction: float, salt: str) -> np.ndarray:
    """Return (N,) bool that holds out about `fraction` of each class, by each sample's hash.

    Every class keeps at least one training sample and, if it has two distinct digests, holds out at least one.
    """
    draws = hash_to_uniform(digests, salt)
    held_out_draws = set(draws[draws < fraction])
    draws_by_class = [np.unique(draws[labels == label]) for label in np.unique(labels)]
    for class_draws in draws_by_class:
        if len(class_draws) > 1 and held_out_draws.isdisjoint(class_draws):
            held_out_draws.add(class_draws[0])
    for class_draws in draws_by_class:
        if held_out_draws.issuperset(class_draws):
            held_out_draws.remove(class_draws[-1])
    return np.isin(draws, list(held_out_draws))


def sample_balanced_indices(digests: Sequence[str], labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return `size` sorted indices, taken round-robin from the classes. Samples of one `seed` are nested."""
    order = np.argsort(hash_to_uniform(digests, f"sample {seed}"), kind="stable")
    return np.sort(order[interleave_classes(labels[order])[:size]])


def interleave_classes(labels: np.ndarray) -> np.ndarray:
    """Return a permutation of (N,) `labels` that lists each class's first sample, then each one's second, and so on."""
    order = np.argsort(labels, kind="stable")
    ranks_in_class = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return order[np.lexsort((order, ranks_in_class))]
