"""`extract-teacher-feats`: the teacher's embedding of each view and shape.

A probe computes them from cached backbone features; other teachers read the rendered images.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from v2gcli.config.settings import ExtractSettings, TeacherSettings
from v2gcli.stages.backbone_features import (
    get_or_build_backbone_features,
    get_or_build_density_features,
    select_head_inputs,
)
from v2gcli.stages.import_shapes import resolve_auxiliary_shapes, resolve_input_shapes
from v2gcli.stages.render import render_with_teacher_settings
from v2gcli.stages.run import StageRun
from v2gcli.stages.train_teacher import get_or_train_teacher
from v2gcli.stages.visibility import get_or_build_visibility
from v2gcli.store.artifact import Artifact
from v2gcli.store.model_config import WEIGHTS_FILE, TeacherModelConfig
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

if TYPE_CHECKING:
    import torch

    from v2gcli.models.teachers.base import TeacherOutput


VERSION = 2


def run_command(run: StageRun, settings: ExtractSettings) -> Artifact:
    shapes = resolve_input_shapes(run)
    teacher_settings = run.apply_stage_options("train-teacher", TeacherSettings(device=settings.device))
    teacher = run.find_input("teacher", shapes) or get_or_train_teacher(run, shapes, teacher_settings)
    if settings.on is not None:
        shapes = resolve_auxiliary_shapes(run, settings.on, shapes.info.sampling)
    return get_or_build_teacher_embeddings(run, teacher, shapes, settings)


def resolve_teacher_views(run: StageRun, teacher: Artifact, shapes: Artifact) -> Artifact:
    """Return views of `shapes` with the render settings that `teacher` was trained on."""
    if teacher.parents["shapes"]["key"] == shapes.key and teacher.find_parent("views"):  # a bundle has no views
        return teacher.get_parent("views")
    return render_with_teacher_settings(
        run.create_auxiliary_run(), shapes, TeacherModelConfig.read(teacher.path).render
    )


def get_or_build_teacher_embeddings(
    run: StageRun, teacher: Artifact, shapes: Artifact, settings: ExtractSettings
) -> Artifact:
    parents = {"shapes": shapes, "views": resolve_teacher_views(run, teacher, shapes), "teacher": teacher}
    model_config = TeacherModelConfig.read(teacher.path)
    if model_config.is_dense:
        parents["visibility"] = get_or_build_visibility(
            run.create_auxiliary_run(), shapes, model_config.render["views"]
        )
    if probe := model_config.probe:
        feature_settings = replace(settings, precision=teacher.settings["precision"], force=False)
        parents["activations"] = get_or_build_backbone_features(
            run, parents["views"], teacher, probe.size, probe.view_step, feature_settings
        )
        if probe.xrays:
            parents["xrays"] = get_or_build_density_features(
                run, parents["views"], teacher, probe.size, feature_settings
            )
    plan = BuildPlan("descriptors", "extract-teacher-feats", VERSION, settings.get_cache_key_values(), parents)

    def build(workspace: Workspace) -> BuildResult:
        return build_teacher_embeddings(run, workspace, plan, settings)

    return run.get_or_build(plan, build, force=settings.force)


def build_teacher_embeddings(
    run: StageRun, workspace: Workspace, plan: BuildPlan, settings: ExtractSettings
) -> BuildResult:
    import numpy as np
    from torch import Tensor

    from v2gcli.inference.teacher import compute_image_batch_size, map_stored_arrays
    from v2gcli.store import arrays
    from v2gcli.store.incremental import write_cached_records
    from v2gcli.store.record_cache import ArrayColumn, compute_row_digests
    from v2gcli.store.shapes import ShapesReader
    from v2gcli.training.runtime import Runtime

    shapes, views, teacher = (plan.parents[role] for role in ("shapes", "views", "teacher"))
    sources = [(views, "pictures")]
    if "activations" in plan.parents:
        sources = [(features, "features") for features in select_head_inputs(plan.parents).values()]
    elif "visibility" in plan.parents:
        sources += [(shapes, "points"), (plan.parents["visibility"], "visible")]
    camera_count = views.summary["views"]
    with Runtime.open_context(settings.device, settings.precision, run.threads) as runtime:
        network = _load_teacher_extractor(teacher, runtime.device)

        def extract_embeddings(*batch: Tensor) -> dict[str, Tensor]:
            return {name: values for name, values in vars(network(*batch)).items() if values is not None}

        pixel_count = camera_count * views.summary["size"] ** 2
        batch_size = (
            arrays.BLOCK_SIZE if "activations" in plan.parents else compute_image_batch_size(runtime, pixel_count)
        )
        job = partial(
            map_stored_arrays,
            extract_embeddings,
            [(source.path, array) for source, array in sources],
            batch_size,
            runtime,
        )
        first_record = next(job([0]))
        write_result = write_cached_records(
            run.store,
            workspace,
            "Extracting teacher embeddings",
            settings=[plan.stage, plan.version, teacher.manifest["files"][WEIGHTS_FILE], runtime.precision],
            content_digests=[
                " ".join(digests) for digests in zip(*(compute_row_digests(*source) for source in sources), strict=True)
            ],
            names=ShapesReader(shapes.path).table.names,
            columns=[ArrayColumn(name, row.shape, np.float16) for name, row in first_record.items()],
            make_job=lambda rows: partial(job, rows),
        )
    count, width = first_record["views"].shape
    summary = {"shapes": shapes.info.count, "views": count, "width": width} | (
        {"rig": camera_count} if count < camera_count else {}
    )
    summary |= {name: value for name, value in views.settings.items() if name == "frame"}
    return write_result.to_build_result(summary, run=runtime.get_metadata())


def _load_teacher_extractor(teacher: Artifact, device: "torch.device") -> "Callable[..., TeacherOutput]":
    from v2gcli.models.teachers.base import DenseFeatureExtractor
    from v2gcli.models.teachers.probe import KernelRidgeHead
    from v2gcli.models.torch_utils import load_weights
    from v2gcli.training.data import convert_images_to_float
    from v2gcli.training.model_wrapper import TeacherWrapper

    model_config = TeacherModelConfig.read(teacher.path)
    if model_config.probe is None:
        network = TeacherWrapper.from_directory(teacher.path).network.to(device)
        extract_features: Any = (
            network.extract_point_features if isinstance(network, DenseFeatureExtractor) else network.extract_features
        )
        return lambda images, *point_inputs: extract_features(convert_images_to_float(images), *point_inputs)
    head = KernelRidgeHead(model_config.probe, len(model_config.classes))
    load_weights(head, teacher.path / WEIGHTS_FILE, "head.")
    return head.to(device)
