"""Duplicate detection and train/test leakage. Duplicates have equal geometry, equal bytes or equal file stems."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from v2gcli.datasets.naming import strip_suffix
from v2gcli.datasets.splits import merge_groups
from v2gcli.geometry.moment_invariants import compute_moment_invariants, find_duplicate_groups, find_duplicate_pairs
from v2gcli.io.file_types import SHAPE_SUFFIXES, get_format_suffix
from v2gcli.store import arrays
from v2gcli.store.shapes import NO_LABEL, TRAIN, ShapesReader, ShapeTable, read_meshes


def load_moment_invariants(directory: Path) -> np.ndarray:
    """Return (N, INVARIANT_VECTOR_SIZE) invariants of a shapes artifact, computed if it stores none."""
    if arrays.has_array(directory, "signatures"):
        return arrays.open_array(directory, "signatures")[:]
    radii, invariants = arrays.open_array(directory, "radii")[:], []
    for sample_indices in arrays.split_into_blocks(len(radii)):
        samples = zip(
            sample_indices,
            arrays.read_rows(directory, "points", sample_indices),
            read_meshes(directory, sample_indices),
            strict=True,
        )
        for sample_index, points, mesh in samples:
            invariants.append(
                compute_moment_invariants(points, radii[sample_index], *([mesh.vertices, mesh.faces] if mesh else []))
            )
    return np.array(invariants)


def compute_duplicate_groups(
    table: ShapeTable, moment_invariants: np.ndarray, *, keep_size: bool = False
) -> np.ndarray:
    """Return (N,) group indices, equal for duplicates. Geometry is compared only within a class.

    Args:
        keep_size: treat a rescaled shape as distinct. By default it is a duplicate, because a network's input is
            normalised. Size is always compared in a class that only size defines.
    """
    groups = find_duplicate_groups(moment_invariants, table.labels, ignore_scale=not keep_size)
    if not keep_size and len(sample_indices := _find_size_defined_samples(table.labels, moment_invariants, groups)):
        groups[sample_indices] = len(groups) + find_duplicate_groups(
            moment_invariants[sample_indices], table.labels[sample_indices]
        )
    return merge_groups(groups, table.digests, _strip_shape_suffixes(table.names))


def _find_size_defined_samples(labels: np.ndarray, invariants: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the sample indices of each class that is one shape, also found in another class at another size.

    As a single duplicate group, such a class could have no held-out shape.

    Args:
        groups: (N,) the scale-invariant group of each sample, within its class.
    """
    first_indices = np.unique(groups, return_index=True)[1]
    first_indices = first_indices[labels[first_indices] != NO_LABEL]
    group_labels = labels[first_indices]
    is_only_group = np.bincount(group_labels)[group_labels] == 1
    if not is_only_group.any():
        return first_indices[:0]
    cross_class_groups = find_duplicate_groups(invariants[first_indices], ignore_scale=True)
    is_shared = np.bincount(cross_class_groups)[cross_class_groups] > 1
    return np.flatnonzero(np.isin(labels, group_labels[is_only_group & is_shared]))


def compute_leakage_mask(table: ShapeTable, duplicate_groups: np.ndarray, counted_mask: np.ndarray) -> np.ndarray:
    """Return (N,) bool, True for held-out samples with a training duplicate. Both must be in `counted_mask`."""
    is_train = table.splits == TRAIN
    return counted_mask & ~is_train & np.isin(duplicate_groups, duplicate_groups[counted_mask & is_train])


def select_leakage_free_unlabelled_indices(directory: Path) -> np.ndarray:
    """Return the indices of the unlabelled training samples that duplicate no held-out shape."""
    shapes = ShapesReader(directory)
    sample_indices = np.flatnonzero((shapes.table.splits == TRAIN) & (shapes.table.labels == NO_LABEL))
    return sample_indices[~compute_held_out_duplicate_mask(shapes, shapes, sample_indices, same_source=True)]


def compute_held_out_duplicate_mask(
    reference_shapes: ShapesReader, candidate_shapes: ShapesReader, sample_indices: np.ndarray, *, same_source: bool
) -> np.ndarray:
    """Return (len(sample_indices),) bool, True for candidates that duplicate a validation or test reference shape.

    The comparison is scale-invariant, since normalisation gives rescaled shapes identical points.

    Args:
        sample_indices: indices into `candidate_shapes`.
        same_source: both sets come from one import, so file stems are compared too.
    """
    held_out_indices = np.flatnonzero(reference_shapes.table.splits != TRAIN)
    if not len(held_out_indices) or not len(sample_indices):
        return np.zeros(len(sample_indices), bool)
    held_out_table, candidate_table = (
        reference_shapes.table.select_samples(held_out_indices),
        candidate_shapes.table.select_samples(sample_indices),
    )
    invariants = load_moment_invariants(reference_shapes.directory)
    candidate_invariants = (
        invariants if candidate_shapes is reference_shapes else load_moment_invariants(candidate_shapes.directory)
    )
    duplicate_mask = _compute_membership_mask(candidate_table.digests, held_out_table.digests)
    duplicate_mask[
        find_duplicate_pairs(candidate_invariants[sample_indices], invariants[held_out_indices], ignore_scale=True)[
            :, 0
        ]
    ] = True
    return (
        duplicate_mask
        | _compute_membership_mask(
            _strip_shape_suffixes(candidate_table.names), _strip_shape_suffixes(held_out_table.names)
        )
        if same_source
        else duplicate_mask
    )


def _strip_shape_suffixes(names: Sequence[str]) -> list[str]:
    return [strip_suffix(name) if get_format_suffix(name) in SHAPE_SUFFIXES else name for name in names]


def _compute_membership_mask(values: Sequence[str], reference_values: Sequence[str]) -> np.ndarray:
    reference_set = set(reference_values)
    return np.array([value in reference_set for value in values])
