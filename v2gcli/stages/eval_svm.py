"""`eval-svm`: the accuracy of a linear SVM on a model's embeddings, and on those of an untrained encoder."""

import numpy as np

from v2gcli.config.pretraining import SvmSettings
from v2gcli.errors import InputError
from v2gcli.evaluation.metrics import Scores, compute_classification_scores
from v2gcli.stages.evaluate import resolve_evaluation_shapes
from v2gcli.stages.prerequisites import require_trainable
from v2gcli.stages.run import StageRun
from v2gcli.stages.student_embeddings import get_or_build_student_embeddings
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import write_json
from v2gcli.store.model_config import SCORES_FILE
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

VERSION = 3


def run_command(run: StageRun, settings: SvmSettings) -> Artifact:
    model = run.get_primary_input("model")
    shapes = resolve_evaluation_shapes(run, model, settings.on)
    if not shapes.info.classes and settings.on is None:
        raise InputError("the model's training shapes have no classes; name labelled ones with --on DATA")
    require_trainable(shapes, "cls")
    if not shapes.summary.get(settings.split):
        raise InputError(f"{shapes.name} has no {settings.split} shapes to score")
    parents = {
        "shapes": shapes,
        "model": model,
        "features": get_or_build_student_embeddings(run, model, shapes, settings, trained=True),
        "untrained_features": get_or_build_student_embeddings(run, model, shapes, settings, trained=False),
    }

    def build(workspace: Workspace) -> BuildResult:
        return build_svm_report(run, workspace, parents, settings.split)

    return run.get_or_build(
        BuildPlan("report", "eval-svm", VERSION, settings.get_cache_key_values(), parents), build, force=settings.force
    )


def build_svm_report(run: StageRun, workspace: Workspace, parents: dict[str, Artifact], split: str) -> BuildResult:
    from threadpoolctl import threadpool_limits

    from v2gcli.evaluation.leakage import compute_split_leakage_mask, summarise_without_leakage
    from v2gcli.evaluation.svm import fit_svm
    from v2gcli.store import arrays
    from v2gcli.store.shapes import NO_LABEL, ShapesReader

    table, classes = ShapesReader(parents["shapes"].path).table, parents["shapes"].info.classes
    train_indices, scored_indices = (
        rows[table.labels[rows] != NO_LABEL]
        for rows in (table.get_split_indices("train"), table.get_split_indices(split))
    )
    if not len(scored_indices):
        raise InputError(f"none of the {split} shapes has a label")

    def fit_and_score(role: str) -> Scores:
        with threadpool_limits(run.threads):
            svm = fit_svm(arrays.read_rows(parents[role].path, "features", train_indices), table.labels[train_indices])
            predicted = svm.predict(arrays.read_rows(parents[role].path, "features", scored_indices))
        scores = compute_classification_scores(table.labels[scored_indices], predicted, None, classes)
        return Scores(scores.summary | {"scaling": svm.scaling, "C": svm.cost}, scores.details)

    trained, untrained = fit_and_score("features"), fit_and_score("untrained_features")
    summary = trained.summary | {
        "untrained_accuracy": untrained.summary["accuracy"],
        "n": len(scored_indices),
        "split": split,
    }
    true_labels, predicted = table.labels[scored_indices], np.array(trained.details["predicted"])
    summary |= summarise_without_leakage(
        compute_split_leakage_mask(parents["shapes"].path, scored_indices, labelled=True),
        lambda keep_mask: (
            compute_classification_scores(true_labels[keep_mask], predicted[keep_mask], None, classes).summary
        ),
    )
    details = trained.details | {"untrained": untrained.summary} | table.get_sample_metadata(scored_indices)
    write_json(workspace.output_directory / SCORES_FILE, summary | {"classes": classes} | details)
    return BuildResult(summary)
