"""Subsets of a `shapes` artifact: --train-size, --val-fraction and the unlabelled set."""

from dataclasses import replace

from v2gcli import progress
from v2gcli.config.settings import ImportSettings
from v2gcli.errors import InputError
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

VERSION = 3


def get_or_build_selection(run: StageRun, parent_dataset: Artifact, settings: ImportSettings) -> Artifact:
    key_settings = {"train_size": settings.train_size, "val_fraction": settings.val_fraction}
    if settings.train_size is not None:
        key_settings["seed"] = settings.seed

    def build(workspace: Workspace) -> BuildResult:
        return build_selection(run, workspace, parent_dataset, settings)

    return run.get_or_build(
        BuildPlan("shapes", "select", VERSION, key_settings, {"whole": parent_dataset}), build, force=settings.force
    )


def get_or_build_unlabelled_set(run: StageRun, shapes: Artifact, candidates: Artifact | None) -> Artifact:
    """Return `candidates`, or the shapes that --train-size excluded, without labels or held-out duplicates."""
    is_rest = candidates is None
    if candidates is None:
        if shapes.stage != "select" or shapes.settings["train_size"] is None:
            raise InputError("--unlabelled rest means the shapes that --train-size left out; import with --train-size")
        candidates = shapes.get_parent("whole")
    if candidates.info.points != shapes.info.points:
        raise InputError(
            f"the unlabelled shapes have {candidates.info.points} points, the labelled ones "
            f"{shapes.info.points}. Import both with the same --points."
        )

    def build(workspace: Workspace) -> BuildResult:
        return build_unlabelled_set(run, workspace, candidates, shapes, is_rest)

    return run.get_or_build(
        BuildPlan("shapes", "pool", VERSION, {"rest": is_rest}, {"whole": candidates, "labelled": shapes}), build
    )


def build_selection(
    run: StageRun, workspace: Workspace, parent_dataset: Artifact, settings: ImportSettings
) -> BuildResult:
    import numpy as np

    from v2gcli.datasets.duplicates import compute_duplicate_groups, load_moment_invariants
    from v2gcli.datasets.splits import compute_group_digests, compute_holdout_mask, sample_balanced_indices
    from v2gcli.stages.shape_records import copy_samples, finalise_shapes_artifact
    from v2gcli.store.shapes import TRAIN, VAL, ShapesReader

    table = ShapesReader(parent_dataset.path).table
    counted_mask = table.compute_counted_mask(parent_dataset.info.classes)
    if settings.val_fraction:
        candidate_indices = np.flatnonzero(counted_mask & (table.splits == TRAIN))
        training_table, groups = (
            table.select_samples(candidate_indices),
            compute_duplicate_groups(table, load_moment_invariants(parent_dataset.path)),
        )
        digests = compute_group_digests(training_table.digests, groups[candidate_indices])
        splits = table.splits.copy()
        splits[
            candidate_indices[compute_holdout_mask(digests, training_table.labels, settings.val_fraction, "val")]
        ] = VAL
        table = replace(table, splits=splits)
    rows = np.arange(len(table))
    if settings.train_size is not None:
        candidate_indices = np.flatnonzero(counted_mask & (table.splits == TRAIN))
        if settings.train_size > len(candidate_indices):
            workspace.discard_files()
            raise InputError(
                f"--train-size {settings.train_size:,}: there are only {len(candidate_indices):,} training shapes"
            )
        training_table = table.select_samples(candidate_indices)
        selected_indices = candidate_indices[
            sample_balanced_indices(training_table.digests, training_table.labels, settings.train_size, settings.seed)
        ]
        rows = np.union1d(selected_indices, np.setdiff1d(rows, candidate_indices))
    progress.log_info(f"Selecting a subset: {len(rows):,} of {len(table):,} shapes")
    checksums = copy_samples(run, workspace, parent_dataset, rows)
    skipped = {"skipped": parent_dataset.summary["skipped"]} if "skipped" in parent_dataset.summary else {}
    return finalise_shapes_artifact(
        workspace, table.select_samples(rows), parent_dataset.info, BuildResult(skipped, checksums=checksums)
    )


def build_unlabelled_set(
    run: StageRun, workspace: Workspace, candidates: Artifact, labelled: Artifact, is_rest: bool
) -> BuildResult:
    import numpy as np

    from v2gcli.datasets.duplicates import compute_held_out_duplicate_mask
    from v2gcli.stages.shape_records import copy_samples, finalise_shapes_artifact
    from v2gcli.store.shapes import NO_LABEL, TRAIN, ShapesReader

    candidate_reader, labelled_reader = ShapesReader(candidates.path), ShapesReader(labelled.path)
    rows = candidate_reader.table.get_split_indices("train" if is_rest else "all")
    if is_rest:
        labelled_keys = set(zip(labelled_reader.table.names, labelled_reader.table.digests, strict=True))
        rows = np.array(
            [
                row
                for row in rows
                if (candidate_reader.table.names[row], candidate_reader.table.digests[row]) not in labelled_keys
            ],
            int,
        )
    is_duplicate = compute_held_out_duplicate_mask(labelled_reader, candidate_reader, rows, same_source=is_rest)
    progress.log_info(
        f"Selecting unlabelled data: {len(rows):,} shapes "
        f"({is_duplicate.sum():,} excluded as duplicates of validation or test shapes)"
    )
    rows = rows[~is_duplicate]
    if not len(rows):
        workspace.discard_files()
        raise InputError("--unlabelled: no shapes are left to learn from")
    checksums = copy_samples(run, workspace, candidates, rows)
    table = replace(
        candidate_reader.table.select_samples(rows),
        labels=np.full(len(rows), NO_LABEL),
        splits=np.full(len(rows), TRAIN),
    )
    info = replace(candidates.info, classes=[], made_split=False)
    return finalise_shapes_artifact(
        workspace, table, info, BuildResult({"held_out_copies": int(is_duplicate.sum())}, checksums=checksums)
    )
