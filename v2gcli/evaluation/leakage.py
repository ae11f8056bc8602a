"""Train/test leakage. A network's directory stores its training samples' digests and moment invariants."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from v2gcli import progress
from v2gcli.datasets.duplicates import compute_duplicate_groups, compute_leakage_mask, load_moment_invariants
from v2gcli.geometry.moment_invariants import INVARIANT_VECTOR_SIZE, find_duplicate_pairs
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import read_json, write_json
from v2gcli.store.migrations import list_unrecorded_training_subsets
from v2gcli.store.model_config import TRAINED_ON_FILE, StudentModelConfig
from v2gcli.store.shapes import NO_LABEL, ShapesReader

TRAINED_ON_INVARIANTS_FILE = "trained_on.npy"
_SHORT_DIGEST_LENGTH = 16  # hexadecimal digits

SampleSubset = tuple[Path, np.ndarray]  # a shapes artifact's directory, and sample indices
SampleFingerprints = tuple[list[str], np.ndarray]  # short digests, and moment invariants


def write_training_membership(
    directory: Path, training_subsets: Sequence[SampleSubset], ancestor_networks: Sequence[Artifact] = ()
) -> None:
    """Record in `directory` the fingerprints of `training_subsets` and of `ancestor_networks`' training samples."""
    digests, invariants = _concatenate_fingerprints(
        [*map(_fingerprint_subset, training_subsets), *map(_load_training_fingerprints, ancestor_networks)]
    )
    write_json(directory / TRAINED_ON_FILE, list(dict.fromkeys(digests)))
    np.save(directory / TRAINED_ON_INVARIANTS_FILE, np.unique(invariants, axis=0))


def compute_training_membership(network: Artifact, shapes: Path, sample_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the `sample_indices` whose bytes or geometry occur in the training data of `network`.

    A duplicate at another scale counts, unless size is an input of the network.
    """
    keep_size = network.kind == "model" and StudentModelConfig.read(network.path).keep_size
    training_digests, training_invariants = _load_training_fingerprints(network)
    digests, invariants = _fingerprint_subset((shapes, sample_indices))
    membership_mask = np.isin(digests, training_digests)
    membership_mask[find_duplicate_pairs(invariants, training_invariants, ignore_scale=not keep_size)[:, 0]] = True
    return membership_mask


def compute_split_leakage_mask(
    shapes: Path, sample_indices: np.ndarray, *, labelled: bool, keep_size: bool = False
) -> np.ndarray:
    """Return a mask of the held-out `sample_indices` that have a duplicate in the training split of `shapes`.

    Args:
        labelled: count only labelled training samples.
        keep_size: size is an input of the network, so a sample at another scale is not a duplicate.
    """
    table = ShapesReader(shapes).table
    eligible_mask = table.labels != NO_LABEL if labelled else np.ones(len(table), bool)
    return compute_leakage_mask(
        table, compute_duplicate_groups(table, load_moment_invariants(shapes), keep_size=keep_size), eligible_mask
    )[sample_indices]


def summarise_without_leakage(
    leakage_mask: np.ndarray, summarise: Callable[[np.ndarray], dict[str, Any]]
) -> dict[str, Any]:
    """Return the summary fields that exclude leaked samples, if any. `summarise` scores the samples of a mask."""
    if not leakage_mask.any():
        return {}
    scores = {} if leakage_mask.all() else summarise(~leakage_mask)
    leakage_free_scores = {f"{name}_without_twins": value for name, value in scores.items() if isinstance(value, float)}
    first_score = "".join(
        f"; {name.replace('_', ' ')} is {value}" for name, value in list(leakage_free_scores.items())[:1]
    )
    progress.log_info(
        f"{leakage_mask.sum():,} of the {len(leakage_mask):,} scored shapes "
        f"have a duplicate among the training shapes{first_score}"
    )
    return {"training_twins": int(leakage_mask.sum())} | leakage_free_scores


def _fingerprint_subset(subset: SampleSubset) -> SampleFingerprints:
    directory, sample_indices = subset
    digests, invariants = ShapesReader(directory).table.digests, load_moment_invariants(directory)
    return [digests[index][:_SHORT_DIGEST_LENGTH] for index in sample_indices], invariants[sample_indices]


def _load_training_fingerprints(network: Artifact) -> SampleFingerprints:
    digests = read_json(network.path / TRAINED_ON_FILE) if (network.path / TRAINED_ON_FILE).exists() else []
    if (network.path / TRAINED_ON_INVARIANTS_FILE).exists():
        return digests, np.load(network.path / TRAINED_ON_INVARIANTS_FILE)
    recovered = map(_fingerprint_subset, list_unrecorded_training_subsets(network))
    return _concatenate_fingerprints([(digests, np.empty((0, INVARIANT_VECTOR_SIZE), np.float32)), *recovered])


def _concatenate_fingerprints(fingerprints: Sequence[SampleFingerprints]) -> SampleFingerprints:
    invariants = [np.empty((0, INVARIANT_VECTOR_SIZE), np.float32), *(vectors for _, vectors in fingerprints)]
    return [digest for digests, _ in fingerprints for digest in digests], np.concatenate(invariants)
