"""`train-teacher`: fine-tune an image network on the rendered views, or fit a probe on a frozen backbone."""

from dataclasses import replace
from pathlib import Path

from v2gcli.config.recipe_values import ProbeConfig, TeacherConfig, TrainConfig
from v2gcli.config.recipes import get_default_backbone, resolve_teacher_kind, resolve_teacher_recipe
from v2gcli.config.registry import TASKS
from v2gcli.config.settings import RenderSettings, TeacherSettings, get_render_frame
from v2gcli.errors import InputError
from v2gcli.stages.backbone_features import make_probe_dimensions, prepare_probe_inputs, select_head_inputs
from v2gcli.stages.import_shapes import resolve_input_shapes
from v2gcli.stages.prerequisites import (
    BackboneWeights,
    count_reserved_calibration_samples,
    count_training_samples,
    require_trainable,
    resolve_backbone_weights,
)
from v2gcli.stages.render import get_or_render_views
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.model_config import WEIGHTS_FILE, TeacherModelConfig
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

VERSION = 3


def run_command(run: StageRun, settings: TeacherSettings) -> Artifact:
    resolve_backbone_weights(run.store, settings)  # an unreachable download is reported before any shape is imported
    return get_or_train_teacher(run, resolve_input_shapes(run), settings)


def get_or_train_teacher(run: StageRun, shapes: Artifact, settings: TeacherSettings) -> Artifact:
    """Return the teacher of `shapes` and `settings`, building it and its inputs unless they are cached."""
    kind, backbone = resolve_teacher_kind(settings), settings.backbone or get_default_backbone(settings)
    settings = replace(settings, backbone=backbone, frozen=kind in ("dense", "frozen"))
    weights = resolve_backbone_weights(run.store, settings)
    train_config, teacher_config, probe_config = resolve_teacher_recipe(
        settings, count_training_samples(shapes, settings.task), shapes.info.rotated
    )
    if weights is not None and kind == "probe":
        return _get_or_fit_probe(run, shapes, settings, probe_config, weights, train_config.rotate == "any")
    hashed: dict[str, object] = {"backbone": settings.backbone, "frozen": True}
    if kind == "dense":
        hashed["task"] = settings.task
    if not settings.frozen:
        require_trainable(shapes, settings.task)
        hashed = settings.get_cache_key_values() | {
            "training": train_config.get_cache_key_values(),
            "teaching": teacher_config.get_cache_key_values(),
        }
    hashed["weights_digest"] = weights.revision if weights else None

    splat = "ball" if settings.recipe == "paper" else RenderSettings().splat
    render_settings = run.apply_stage_options("render", RenderSettings(splat=splat))
    views = run.find_input("views", shapes) or get_or_render_views(run, shapes, render_settings)
    if kind == "dense" and get_render_frame(views.settings) != "stored":
        raise InputError("--teacher dense needs views in the stored frame; render without --frame")
    parents = {"shapes": shapes, "views": views}
    if teacher_config.from_autoencoder and TASKS[settings.task].predicts_parts and not settings.frozen:
        parents["autoencoder"] = get_or_train_teacher(run, shapes, replace(settings, task="recon", force=False))

    def build_artifact(workspace: Workspace) -> BuildResult:
        return build_teacher(
            run, workspace, parents, settings, train_config, teacher_config, weights.resolve_path() if weights else None
        )

    plan = BuildPlan("teacher", "train-teacher", VERSION, hashed, parents)
    return run.get_or_build(plan, build_artifact, force=settings.force, all_ranks=True)


def _get_or_fit_probe(
    run: StageRun,
    shapes: Artifact,
    settings: TeacherSettings,
    config: ProbeConfig,
    weights: BackboneWeights,
    pca_canonicalise: bool,
) -> Artifact:
    require_trainable(shapes, "cls")
    parents = prepare_probe_inputs(run, shapes, weights, config, settings, pca_canonicalise)
    hashed = settings.get_cache_key_values() | {
        "probe": config.get_cache_key_values(),
        "weights_digest": weights.revision,
    }

    def build_artifact(workspace: Workspace) -> BuildResult:
        return build_probe(run, workspace, parents, settings, config, weights.resolve_path())

    return run.get_or_build(
        BuildPlan("teacher", "train-teacher", VERSION, hashed, parents), build_artifact, force=settings.force
    )


def build_teacher(
    run: StageRun,
    workspace: Workspace,
    parents: dict[str, Artifact],
    settings: TeacherSettings,
    train_config: TrainConfig,
    teacher_config: TeacherConfig,
    weights: Path | None,
) -> BuildResult:
    import numpy as np

    from v2gcli.models.teachers.backbone import Backbone
    from v2gcli.models.torch_utils import load_weights, save_weights
    from v2gcli.training.data import RecordReader
    from v2gcli.training.loaders import MultiViewImageLoader
    from v2gcli.training.model_wrapper import TeacherWrapper
    from v2gcli.training.objectives import TeacherObjective
    from v2gcli.training.runs import finalise_training, select_calibration_indices, select_training_indices
    from v2gcli.training.runtime import Runtime
    from v2gcli.training.scoring import Evaluator
    from v2gcli.training.trainer import Trainer

    shapes, views, kind = parents["shapes"], parents["views"], resolve_teacher_kind(settings)
    with Runtime.open_context(settings.device, settings.precision, run.threads, distributed=True) as runtime:
        assert settings.backbone is not None
        model_config = TeacherModelConfig(
            task="cls" if kind == "frozen" else settings.task,
            classes=shapes.info.classes,
            parts=shapes.info.parts,
            backbone=settings.backbone,
            frozen=settings.frozen,
            averages_map=settings.frozen and settings.backbone.startswith("vgg"),  # timm's VGG features are fc7's
            render=views.settings,
        )
        teacher = TeacherWrapper(model_config, weights, 0 if settings.frozen else settings.seed)
        if settings.frozen:
            if runtime.is_main_process:
                model_config.write(workspace.output_directory)
                save_weights(teacher.network, workspace.output_directory / WEIGHTS_FILE)
            return BuildResult({"teacher": kind, "backbone": model_config.backbone, "frozen": True})

        if "autoencoder" in parents:
            load_weights(
                teacher.network.get_submodule("encoder"), parents["autoencoder"].path / WEIGHTS_FILE, "encoder."
            )
        if weights is not None and teacher_config.frozen_stride:
            backbone = next(module for module in teacher.network.modules() if isinstance(module, Backbone))
            backbone.freeze_early_layers(teacher_config.frozen_stride)
        evaluator = Evaluator(
            teacher, RecordReader(shapes.path, teacher.get_column_specs(shapes.path, views.path)), runtime
        )
        train_indices = select_training_indices(shapes, teacher.task.needs_labels)
        # Its features would carry the labels of the samples that its students calibrate on.
        reserved_count = count_reserved_calibration_samples(shapes, train_config.calibration_share)
        train_indices = np.setdiff1d(train_indices, select_calibration_indices(shapes, train_indices, reserved_count))
        loader = MultiViewImageLoader(
            evaluator.records, train_indices, train_config, teacher_config.views_per_step, teacher.task.pools_views
        )
        objective = TeacherObjective(teacher, train_config, teacher_config)
        # Validation is expensive, since it uses all views of each shape.
        run_validation = evaluator.build_validation_callback(train_config.epochs, validation_count=2)
        result = Trainer(
            objective, loader, train_config, runtime, workspace, settings.seed, run_validation, settings.tensorboard
        ).fit("Training the teacher")
        if teacher_config.readout and teacher.task.pools_views:
            from v2gcli.training.post_training import attach_linear_probe  # scikit-learn is slow to import

            attach_linear_probe(evaluator, train_indices)
        summary = {"task": model_config.task, "teacher": kind, "backbone": model_config.backbone}
        return finalise_training(workspace, evaluator, result, summary, [(shapes.path, train_indices)])


def build_probe(
    run: StageRun,
    workspace: Workspace,
    parents: dict[str, Artifact],
    settings: TeacherSettings,
    config: ProbeConfig,
    weights: Path,
) -> BuildResult:
    import numpy as np
    import torch

    from v2gcli.datasets.splits import sample_balanced_indices
    from v2gcli.evaluation.metrics import convert_to_percent
    from v2gcli.models.teachers.probe import KernelRidgeProbe
    from v2gcli.training.data import RecordReader
    from v2gcli.training.model_wrapper import TeacherWrapper
    from v2gcli.training.probe import MAX_STATISTICS_SAMPLES, fit_embedding_projections, fit_kernel_ridge_classifier
    from v2gcli.training.runs import finalise_training, select_training_indices
    from v2gcli.training.runtime import Runtime
    from v2gcli.training.scoring import Evaluator
    from v2gcli.training.trainer import TrainingResult

    shapes, activations = parents["shapes"], parents["activations"]
    records = RecordReader(
        shapes.path, {role: (stored.path, "features") for role, stored in select_head_inputs(parents).items()}
    )
    train_indices, all_train_indices = (select_training_indices(shapes, needs_labels) for needs_labels in (True, False))
    labelled = records.table.select_samples(train_indices)
    landmarks = sample_balanced_indices(labelled.digests, labelled.labels, config.landmarks, settings.seed)
    model_config = TeacherModelConfig(
        task="cls",
        classes=shapes.info.classes,
        parts=shapes.info.parts,
        backbone=activations.settings["backbone"],
        frozen=False,
        render=parents["views"].settings,
        probe=make_probe_dimensions(parents, len(landmarks)),
    )
    with Runtime.open_context(settings.device, settings.precision, run.threads) as runtime:
        teacher = TeacherWrapper(model_config, weights)
        assert isinstance(teacher.network, KernelRidgeProbe)
        head = teacher.network.head.to(runtime.device)

        def load_features(indices: np.ndarray) -> list[torch.Tensor]:
            return [torch.from_numpy(column[indices]).to(runtime.device) for column in records.columns.values()]

        statistics_indices = np.random.default_rng(settings.seed).permutation(all_train_indices)[
            :MAX_STATISTICS_SAMPLES
        ]
        fit_embedding_projections(head, *load_features(statistics_indices))
        accuracy = fit_kernel_ridge_classifier(
            head,
            lambda indices: load_features(train_indices[indices]),
            labelled.labels,
            landmarks,
            config.ridge_penalty,
        )
        summary = {
            "task": "cls",
            "teacher": "probe",
            "backbone": model_config.backbone,
            "leave_one_out_accuracy": convert_to_percent(accuracy),
        }
        evaluator, result = Evaluator(teacher, records, runtime), TrainingResult([], runtime.get_metadata())
        return finalise_training(
            workspace, evaluator, result, summary, [(shapes.path, np.union1d(train_indices, statistics_indices))]
        )
