"""Data set statistics for `import`: class counts, duplicates, ignored files, and changes since the previous import."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from v2gcli import progress
from v2gcli.datasets.duplicates import compute_leakage_mask
from v2gcli.errors import format_truncated_list
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.store.shapes import NO_LABEL, SPLITS, TABLE_FILES, TRAIN, ShapesReader, ShapeTable

_MAX_LOGGED_EXAMPLES = 5


def compute_dataset_statistics(
    directory: Path,
    table: ShapeTable,
    duplicate_groups: np.ndarray,
    classes: list[str],
    ignored_suffix_counts: dict[str, int],
    skipped: list[str],
) -> dict[str, Any]:
    """Log a summary and return the contents of census.json.

    Args:
        directory: the shapes artifact being built.
        duplicate_groups: (N,) from `compute_duplicate_groups`.
        skipped: the error message of each unreadable file.
    """
    counts = count_samples_by_class(table, classes)
    indices_by_digest = defaultdict(list)
    counted_mask = table.compute_counted_mask(classes)
    for sample_index in np.flatnonzero(counted_mask):
        indices_by_digest[table.digests[sample_index]].append(sample_index)

    def find_conflicting_duplicates(column: np.ndarray) -> list[list[str]]:
        conflicts = (
            sample_indices
            for sample_indices in indices_by_digest.values()
            if len(sample_indices) > 1 and len(set(column[sample_indices])) > 1
        )
        return [[table.names[sample_index] for sample_index in sample_indices] for sample_indices in conflicts]

    split_conflicts, label_conflicts = (
        find_conflicting_duplicates(table.splits),
        find_conflicting_duplicates(table.labels),
    )
    nonempty_splits = [split for split in SPLITS if counted_mask[table.get_split_indices(split)].any()]
    if counts:
        cells = (f"{name} {'/'.join(str(count[split]) for split in nonempty_splits)}" for name, count in counts.items())
        progress.log_info(f"classes ({'/'.join(nonempty_splits)}): {', '.join(cells)}")
    if unlabelled_count := int(np.sum(~counted_mask)):
        progress.log_info(f"unlabelled: {unlabelled_count:,} shapes")
    if ignored_suffix_counts:
        progress.log_info(
            "ignored: " + ", ".join(f"{count:,} {suffix}" for suffix, count in sorted(ignored_suffix_counts.items()))
        )
    _log_examples("classes with no training shape", [name for name, count in counts.items() if not count["train"]])
    single_shape_classes = [
        name
        for label, (name, count) in enumerate(counts.items())
        if count["train"] > 1 and not count["test"] and len(set(duplicate_groups[table.labels == label])) == 1
    ]
    _log_examples("classes with no test shape, since each consists of duplicates of one shape", single_shape_classes)
    train_name_by_group = {
        duplicate_groups[sample_index]: table.names[sample_index]
        for sample_index in np.flatnonzero(counted_mask & (table.splits == TRAIN))
    }
    leaked_samples = {
        table.names[sample_index]: train_name_by_group[duplicate_groups[sample_index]]
        for sample_index in np.flatnonzero(compute_leakage_mask(table, duplicate_groups, counted_mask))
    }
    _log_examples(
        "held-out shapes with a training duplicate",
        [f"{name} = {duplicate}" for name, duplicate in leaked_samples.items()],
    )
    _log_examples("identical files with different labels", [" = ".join(names) for names in label_conflicts])
    dropped = arrays.open_array(directory, "dropped_points")[:]
    dropped_counts = {
        table.names[sample_index]: int(dropped[sample_index])
        for sample_index in np.argsort(-dropped, kind="stable")
        if dropped[sample_index]
    }
    _log_examples(
        "shapes with outliers or invalid points dropped",
        [f"{name}: {count:,} points" for name, count in dropped_counts.items()],
    )
    _log_examples("bad files skipped", skipped)
    return {
        "classes": counts,
        "unlabelled": unlabelled_count,
        "training_twins": leaked_samples,
        "identical_across_splits": split_conflicts,
        "identical_across_classes": label_conflicts,
        "dropped_points": dropped_counts,
        "unread": ignored_suffix_counts,
        "skipped": skipped,
    }


def count_samples_by_class(table: ShapeTable, classes: list[str]) -> dict[str, dict[str, int]]:
    """Return the sample count of each class, by split."""
    return {
        name: dict(zip(SPLITS, np.bincount(table.splits[table.labels == label], minlength=3).tolist(), strict=True))
        for label, name in enumerate(classes)
    }


def _log_examples(title: str, examples: list[str]) -> None:
    if examples:
        remainder = (
            [f"... and {len(examples) - _MAX_LOGGED_EXAMPLES:,} more, in census.json"]
            if len(examples) > _MAX_LOGGED_EXAMPLES
            else []
        )
        progress.log_info("\n  ".join([f"{title}: {len(examples):,}", *examples[:_MAX_LOGGED_EXAMPLES], *remainder]))


def log_dataset_changes(previous_import: Artifact, table: ShapeTable, classes: list[str]) -> None:
    """Log how `table` differs from that of `previous_import`, unless the latter fails its checksums."""
    if next(previous_import.iter_integrity_errors(*TABLE_FILES), None):
        return
    changes = diff_shape_tables(ShapesReader(previous_import.path).table, previous_import.info.classes, table, classes)
    if lines := [
        f"{len(names):,} {change}: {format_truncated_list(names)}" for change, names in changes.items() if names
    ]:
        progress.log_info("\n  ".join([f"since {previous_import.name}:", *lines]))


def diff_shape_tables(
    old: ShapeTable, old_classes: list[str], new: ShapeTable, classes: list[str]
) -> dict[str, list[str]]:
    """Return shape names by kind of change. A renamed shape is matched by its digest."""
    changes: dict[str, list[str]] = {
        change: [] for change in ("added", "edited", "removed", "renamed", "relabelled", "moved to another split")
    }
    old_index_by_name, new_names = {name: sample_index for sample_index, name in enumerate(old.names)}, set(new.names)
    removed_by_digest = defaultdict(list)
    for sample_index, name in enumerate(old.names):
        if name not in new_names:
            removed_by_digest[old.digests[sample_index]].append(sample_index)
    for sample_index, (name, digest) in enumerate(zip(new.names, new.digests, strict=True)):
        old_index = (
            old_index_by_name[name]
            if name in old_index_by_name
            else removed_by_digest[digest].pop(0)
            if removed_by_digest[digest]
            else None
        )
        if old_index is None:
            changes["added"].append(name)
            continue
        is_changed = {
            "edited": old.digests[old_index] != digest,
            "relabelled": _get_class_name(old, old_index, old_classes) != _get_class_name(new, sample_index, classes),
            "moved to another split": old.splits[old_index] != new.splits[sample_index],
        }
        for change in [change for change, applies in is_changed.items() if applies] or ["renamed"] * (
            name not in old_index_by_name
        ):
            changes[change].append(name)
    changes["removed"] = sorted(
        old.names[sample_index] for sample_indices in removed_by_digest.values() for sample_index in sample_indices
    )
    return changes


def _get_class_name(table: ShapeTable, sample_index: int, classes: list[str]) -> str | None:
    return None if table.labels[sample_index] == NO_LABEL else classes[table.labels[sample_index]]
