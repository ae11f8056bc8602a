"""`prune`: keep the shapes that minimise the distance to a target data set (Primitive3D, Lemma 2)."""

from typing import TYPE_CHECKING

from v2gcli import progress
from v2gcli.config.pretraining import PruneSettings
from v2gcli.config.settings import INIT_PRETRAINED, DistillSettings
from v2gcli.errors import InputError
from v2gcli.stages.distill import get_or_train_student
from v2gcli.stages.import_shapes import resolve_auxiliary_shapes, resolve_input_shapes
from v2gcli.stages.prerequisites import require_trainable
from v2gcli.stages.run import StageRun
from v2gcli.stages.student_embeddings import get_or_build_student_embeddings
from v2gcli.store.artifact import Artifact
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

if TYPE_CHECKING:
    import numpy as np


VERSION = 1


def run_command(run: StageRun, settings: PruneSettings) -> Artifact:
    shapes = resolve_input_shapes(run)
    if settings.keep > shapes.info.train:
        raise InputError(f"--keep {settings.keep:,}: there are only {shapes.info.train:,} training shapes")
    parents = {"whole": shapes}
    key_settings = {"keep": settings.keep, "by": settings.by}
    if settings.by == "random":
        key_settings["seed"] = settings.seed
    else:
        model = _resolve_ranking_model(run, shapes, settings)
        if settings.target is None:
            raise InputError("prune needs --target DATA, the data set that the selected shapes should resemble")
        parents["target"] = resolve_auxiliary_shapes(run, settings.target, shapes.info.sampling)
        require_trainable(parents["target"], "recon")
        for role in ("whole", "target"):
            parents[f"{role}_features"] = get_or_build_student_embeddings(
                run, model, parents[role], settings, trained=True
            )

    def build(workspace: Workspace) -> BuildResult:
        return build_pruned_shapes(run, workspace, parents, settings)

    return run.get_or_build(BuildPlan("shapes", "prune", VERSION, key_settings, parents), build, force=settings.force)


def _resolve_ranking_model(run: StageRun, shapes: Artifact, settings: PruneSettings) -> Artifact:
    if settings.model == INIT_PRETRAINED:
        # Reconstruction needs no labels, and 0 epochs leave the packaged encoder unchanged.
        untrained = DistillSettings(task="recon", method="none", init=INIT_PRETRAINED, epochs=0, device=settings.device)
        return get_or_train_student(run.create_auxiliary_run(), shapes, untrained)
    if settings.model is not None:
        return run.resolve_auxiliary_model(settings.model)
    models = [artifact for artifact in run.inputs.artifacts if artifact.kind == "model"]
    if not models or models[-1] is not run.inputs.artifacts[-1]:
        run.inputs.require_resolved("model")
    if not models:
        raise InputError(
            "prune ranks shapes by a model's features: pipe `pretrain` into it, or pass --model MODEL or pretrained"
        )
    return models[-1]


def build_pruned_shapes(
    run: StageRun, workspace: Workspace, parents: dict[str, Artifact], settings: PruneSettings
) -> BuildResult:
    """Store the selected shapes and two arrays.

    `ranking` holds the parent dataset's training indices from best to worst, and `nearest` the index of the target
    shape that is closest to each.
    """
    import numpy as np

    from v2gcli.stages.shape_records import copy_samples, finalise_shapes_artifact
    from v2gcli.store import arrays
    from v2gcli.store.shapes import TRAIN, ShapesReader

    parent_dataset = parents["whole"]
    table = ShapesReader(parent_dataset.path).table
    train_indices = table.get_split_indices("train")
    progress.log_info(f"Pruning: keeping {settings.keep:,} of {len(train_indices):,} training shapes")
    if settings.by == "random":
        ranking = np.random.default_rng(settings.seed).permutation(train_indices)
    else:
        ranking, nearest = _rank_by_adaptivity(run, parents, train_indices, settings)
        arrays.write_array(workspace.output_directory, "nearest", nearest)
    rows = np.union1d(ranking[: settings.keep], np.flatnonzero(table.splits != TRAIN))
    checksums = copy_samples(run, workspace, parent_dataset, rows)
    arrays.write_array(workspace.output_directory, "ranking", ranking)
    build_result = BuildResult({"dropped": len(train_indices) - settings.keep}, checksums=checksums)
    return finalise_shapes_artifact(workspace, table.select_samples(rows), parent_dataset.info, build_result)


def _rank_by_adaptivity(
    run: StageRun, parents: dict[str, Artifact], train_indices: "np.ndarray", settings: PruneSettings
) -> "tuple[np.ndarray, np.ndarray]":
    import numpy as np

    from v2gcli.store import arrays
    from v2gcli.store.shapes import ShapesReader
    from v2gcli.training.pruning import compute_adaptivity_scores, find_nearest_targets
    from v2gcli.training.runtime import Runtime

    target_indices = ShapesReader(parents["target"].path).table.get_split_indices("train")
    source_features = arrays.open_array(parents["whole_features"].path, "features").oindex[train_indices]
    target_features = arrays.open_array(parents["target_features"].path, "features").oindex[target_indices]
    with Runtime.open_context(settings.device, "float32", run.threads) as runtime:
        order = np.argsort(-compute_adaptivity_scores(source_features, target_features, runtime.device), kind="stable")
        return train_indices[order], target_indices[
            find_nearest_targets(source_features, target_features, runtime.device)
        ][order]
