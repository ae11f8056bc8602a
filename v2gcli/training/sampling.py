"""Sampling, sharding and prefetching of fixed-size batches."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class IndexSampler:
    """Draws `samples_per_batch` of `indices` per batch: shuffled, or with replacement if `weights` are given."""

    indices: np.ndarray
    samples_per_batch: int
    weights: np.ndarray | None = None

    def sample_indices(self, steps: int, rng: np.random.Generator) -> np.ndarray:
        """Return (steps, samples_per_batch) indices. Without `weights`, no index repeats until all have been drawn."""
        if self.weights is not None:
            return rng.choice(self.indices, (steps, self.samples_per_batch), p=self.weights / self.weights.sum())
        return np.resize(rng.permutation(self.indices), (steps, self.samples_per_batch))


def compute_steps_per_epoch(count: int, batch_size: int) -> int:
    """Return the steps of one pass over `count` samples. The last batch is padded with the first samples."""
    return -(-count // batch_size)


def sample_batches(samplers: Sequence[IndexSampler], steps: int, rng: np.random.Generator) -> np.ndarray:
    return np.concatenate([sampler.sample_indices(steps, rng) for sampler in samplers], 1)


def shard_batch(batch: np.ndarray, rank: int, processes: int) -> np.ndarray:
    """Return the shard of process `rank`. Indices are repeated so that all shards have one size, at least 2."""
    return np.resize(batch, processes * max(2, -(-len(batch) // processes)))[rank::processes]


def prefetch_batches[Key, Loaded](
    load: Callable[[Key], Loaded], keys: Iterable[Key], prefetch_count: int = 2
) -> Generator[Loaded, None, None]:
    """Yield `load(key)` for each of `keys` in order, loading `prefetch_count` ahead on threads."""
    with ThreadPoolExecutor(prefetch_count) as executor:
        pending: deque[Future[Loaded]] = deque()
        for key in keys:
            pending.append(executor.submit(load, key))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
