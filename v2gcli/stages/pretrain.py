"""`pretrain`: Primitive3D's multi-task learning (Eq. 2-4), with pruning between epochs (Algorithm 2)."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from v2gcli import progress
from v2gcli.config.pretraining import PretextConfig, PretrainSettings, resolve_pretrain_recipe
from v2gcli.config.recipe_values import TrainConfig
from v2gcli.config.recipes import resolve_student_arguments
from v2gcli.config.settings import TeacherSettings
from v2gcli.errors import InputError
from v2gcli.stages.import_shapes import resolve_auxiliary_shapes, resolve_input_shapes
from v2gcli.stages.prerequisites import (
    BackboneWeights,
    compute_student_digest,
    require_trainable,
    resolve_backbone_weights,
)
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

if TYPE_CHECKING:
    from v2gcli.training.data import RecordReader
    from v2gcli.training.runtime import Runtime


VERSION = 3


def run_command(run: StageRun, settings: PretrainSettings) -> Artifact:
    student = settings.student or ("dgcnn" if settings.recipe == "paper" else "lean")
    settings = replace(settings, student=student, student_arg=resolve_student_arguments(settings, student, "pretrain"))
    student_digest = compute_student_digest(student)
    shapes = resolve_input_shapes(run)
    settings = replace(settings, tasks=_resolve_pretext_tasks(shapes, settings.tasks))
    info = shapes.info
    train_config, pretext = resolve_pretrain_recipe(settings, info.train, info.points, info.rotated)
    hashed = (
        settings.get_cache_key_values()
        | student_digest
        | {"training": train_config.get_cache_key_values(), "pretext": pretext.get_cache_key_values()}
    )
    parents = {"shapes": shapes}
    weights = resolve_backbone_weights(run.store, TeacherSettings()) if "teacher" in settings.tasks else None
    if weights is not None:
        hashed |= {"backbone": weights.backbone, "weights_digest": weights.revision}
    if settings.prune_to is not None:
        parents["target"] = resolve_auxiliary_shapes(run, settings.prune_to, info.sampling)
        require_trainable(parents["target"], "recon")
        hashed["pruning"] = {name: getattr(settings, name) for name in ("prune_by", "keep_ratio", "min_size")}
        if info.train <= settings.min_size:
            progress.log_info(
                f"nothing will be pruned: --min-size is {settings.min_size:,}, and there are no more objects"
            )
    elif settings.prune_by != "mmd":
        raise InputError("--prune-by needs --prune-to")

    def build_artifact(workspace: Workspace) -> BuildResult:
        return build_pretrained_model(run, workspace, parents, settings, train_config, pretext, weights)

    return run.get_or_build(
        BuildPlan("model", "pretrain", VERSION, hashed, parents), build_artifact, force=settings.force, all_ranks=True
    )


def _resolve_pretext_tasks(shapes: Artifact, requested_tasks: tuple[str, ...]) -> tuple[str, ...]:
    is_primitives = shapes.info.layouts == ["primitives"]
    tasks = set(requested_tasks) or ({"type", "instance", "recon"} if is_primitives else {"recon"})
    if not requested_tasks and len(shapes.info.classes) > 1:
        tasks.add("class")
    if "instance" in tasks and not is_primitives:
        raise InputError("--tasks instance needs the shapes of gen-primitives")
    if "type" in tasks and not shapes.info.parts:
        raise InputError("--tasks type needs shapes with part labels, such as those of gen-primitives")
    require_trainable(shapes, "cls" if "class" in tasks else "recon")
    return tuple(sorted(tasks))


def build_pretrained_model(
    run: StageRun,
    workspace: Workspace,
    parents: dict[str, Artifact],
    settings: PretrainSettings,
    train_config: TrainConfig,
    pretext: PretextConfig,
    weights: BackboneWeights | None,
) -> BuildResult:
    import numpy as np

    from v2gcli.models.students.foldingnet import FoldingDecoder
    from v2gcli.training.data import RecordReader, Subset, TrainingSet, build_column_specs
    from v2gcli.training.loaders import PruningLoader
    from v2gcli.training.objectives import StudentObjective
    from v2gcli.training.pruning import compute_adaptivity_scores
    from v2gcli.training.runs import create_student, save_trained_network, select_training_indices
    from v2gcli.training.runtime import Runtime
    from v2gcli.training.scoring import Evaluator, extract_student_embeddings
    from v2gcli.training.tasks import PretextTasks
    from v2gcli.training.trainer import Trainer

    shapes, target = parents["shapes"], parents.get("target")
    with Runtime.open_context(settings.device, settings.precision, run.threads, distributed=True) as runtime:
        head_fields = {"pretext": list(settings.tasks), "code_width": pretext.code_width}
        student = create_student(shapes, settings, task="pretrain", segmentation=False, **head_fields)
        student.task = PretextTasks(student.model_config, pretext, augmented=settings.chamfer == "augmented")
        for module in student.network.modules():
            if isinstance(module, FoldingDecoder):
                module.grid_side = pretext.grid_side
        evaluator = Evaluator(student, RecordReader(shapes.path, student.get_column_specs(shapes.path)), runtime)
        train_indices = select_training_indices(shapes, needs_labels=False)
        records = evaluator.records if weights is None else _add_teacher_targets(evaluator.records, weights, runtime)
        dataset = TrainingSet(Subset(records, train_indices))
        dataset.cache_on_device(runtime.device, runtime.get_free_device_memory())
        loader = PruningLoader(dataset, train_config, settings.keep_ratio if target else 1.0, settings.min_size)
        objective = StudentObjective(student, train_config)
        target_records = RecordReader(target.path, build_column_specs(target.path, "points")) if target else None

        def prune_samples(epoch: int) -> dict[str, Any]:
            retained_indices = train_indices[loader.get_retained_indices()]
            if (
                target_records
                and epoch + 1 < train_config.epochs
                and loader.get_dataset_size(epoch + 1) < len(retained_indices)
            ):
                if settings.prune_by == "random":
                    scores = np.random.default_rng([settings.seed, epoch, len(retained_indices)]).random(
                        len(retained_indices)
                    )
                else:
                    source_embeddings = extract_student_embeddings(
                        student, evaluator.records, retained_indices, runtime
                    )
                    target_embeddings = extract_student_embeddings(
                        student, target_records, target_records.table.get_split_indices("train"), runtime
                    )
                    scores = compute_adaptivity_scores(source_embeddings, target_embeddings, runtime.device)
                loader.retain_top_samples(scores, loader.get_dataset_size(epoch + 1))
            return {"objects": len(retained_indices)}

        result = Trainer(
            objective, loader, train_config, runtime, workspace, settings.seed, prune_samples, settings.tensorboard
        ).fit(f"Pretraining {settings.student}")
        save_trained_network(workspace, evaluator, result.history, [(shapes.path, train_indices)])
        summary: dict[str, Any] = {"task": "pretrain", "student": settings.student, "tasks": ",".join(settings.tasks)}
        if result.history:
            summary["loss"] = round(result.history[-1]["loss"], 4)
            summary["objects_seen"] = sum(epoch["objects"] for epoch in result.history)
        return BuildResult(summary, run=result.run)


def _add_teacher_targets(records: "RecordReader", weights: BackboneWeights, runtime: "Runtime") -> "RecordReader":
    from v2gcli.models.teachers.probe import ProbeFeatureExtractor
    from v2gcli.models.torch_utils import use_seed
    from v2gcli.rendering import density_projection
    from v2gcli.training.teacher_targets import compute_teacher_targets

    with use_seed(0):
        extractor = ProbeFeatureExtractor(
            weights.backbone, density_projection.PROJECTION_SIZE, 1, weights.resolve_path()
        )
    points, targets = compute_teacher_targets(extractor, records.columns["points"], runtime)
    return records.with_arrays({"points": points, "teacher_targets": targets})
