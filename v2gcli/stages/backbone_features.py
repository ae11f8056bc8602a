"""A fixed backbone's features of each view or density projection. They depend on no label, so are cached per shape."""

from dataclasses import replace
from functools import partial
from typing import Any

from v2gcli.config.recipe_values import ProbeConfig
from v2gcli.config.settings import NetworkSettings, RenderSettings, get_render_frame
from v2gcli.stages.prerequisites import BackboneWeights
from v2gcli.stages.render import get_or_render_views, render_if_configured
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.model_config import HEAD_INPUT_ROLES, WEIGHTS_FILE, ProbeDimensions
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

VERSION = 2


def compute_view_step(camera_count: int, max_views: int) -> int:
    """Return the smallest stride that divides `camera_count` and selects at most `max_views` cameras."""
    return next(
        step for step in range(1, camera_count + 1) if camera_count % step == 0 and camera_count // step <= max_views
    )


def get_or_build_backbone_features(
    run: StageRun,
    views: Artifact,
    weights: BackboneWeights | Artifact,
    size: int,
    view_step: int,
    settings: NetworkSettings,
) -> Artifact:
    """Return the features of every `view_step`-th view. `weights` are pretrained weights, or a teacher holding them."""
    parents = {"shapes": views.get_parent("shapes"), "views": views}
    return _get_or_build_features_artifact(run, parents, weights, {"size": size, "view_step": view_step}, settings)


def get_or_build_density_features(
    run: StageRun, views: Artifact, weights: BackboneWeights | Artifact, size: int, settings: NetworkSettings
) -> Artifact:
    """Return the features of the shapes' density projections, in the frame of `views`, for backbone input `size`."""
    projection_settings = {"size": size, "xray_frame": get_render_frame(views.settings)}
    return _get_or_build_features_artifact(
        run, {"shapes": views.get_parent("shapes")}, weights, projection_settings, settings
    )


def _get_or_build_features_artifact(
    run: StageRun,
    parents: dict[str, Artifact],
    weights: BackboneWeights | Artifact,
    extra_settings: dict[str, Any],
    settings: NetworkSettings,
) -> Artifact:
    key_settings = {
        "backbone": weights.settings["backbone"] if isinstance(weights, Artifact) else weights.backbone,
        "weights_digest": weights.settings["weights_digest"] if isinstance(weights, Artifact) else weights.revision,
        **extra_settings,
        "precision": settings.precision,
    }
    plan = BuildPlan("activations", "activations", VERSION, key_settings, parents)

    def build(workspace: Workspace) -> BuildResult:
        return build_backbone_features(run, workspace, plan, weights, settings)

    return run.create_auxiliary_run().get_or_build(plan, build)


def prepare_probe_inputs(
    run: StageRun,
    shapes: Artifact,
    weights: BackboneWeights,
    config: ProbeConfig,
    settings: NetworkSettings,
    pca_canonicalise: bool = False,
) -> dict[str, Artifact]:
    """Return a probe's parents by role: the shapes, their views and their backbone features."""
    views = run.find_input("views", shapes) or render_if_configured(run, shapes)
    if views is None or (pca_canonicalise and get_render_frame(views.settings) != "principal"):
        render_settings = RenderSettings(**views.settings) if views else _get_minimal_render_settings(shapes, config)
        frame = "principal" if pca_canonicalise else "stored"
        views = get_or_render_views(
            run, shapes, replace(render_settings, size=min(render_settings.size, config.picture_size), frame=frame)
        )
    size = min(config.picture_size, views.settings["size"])
    step = compute_view_step(views.settings["views"], config.most_views)
    parents = {
        "shapes": shapes,
        "views": views,
        "activations": get_or_build_backbone_features(run, views, weights, size, step, settings),
    }
    return parents | (
        {"xrays": get_or_build_density_features(run, views, weights, size, settings)} if config.xrays else {}
    )


def _get_minimal_render_settings(shapes: Artifact, config: ProbeConfig) -> RenderSettings:
    """Return settings that render only the views that the probe reads."""
    used_view_count = shapes.info.views // compute_view_step(shapes.info.views, config.most_views)
    return RenderSettings(
        size=config.picture_size, views=6 if (shapes.info.views, used_view_count) == (12, 6) else None
    )


def select_head_inputs(parents: dict[str, Artifact]) -> dict[str, Artifact]:
    """Return the backbone features among `parents`, in the order of the probe head's arguments."""
    return {role: parents[role] for role in HEAD_INPUT_ROLES if role in parents}


def make_probe_dimensions(parents: dict[str, Artifact], landmark_count: int) -> ProbeDimensions:
    """Return the dimensions of a probe on `parents`, the result of `prepare_probe_inputs`."""
    features = parents["activations"]
    return ProbeDimensions(
        **{name: features.settings[name] for name in ("size", "view_step")},
        **{name: features.summary[name] for name in ("views", "middle_width", "top_width")},
        landmarks=landmark_count,
        xrays=parents["xrays"].summary["xrays"] if "xrays" in parents else 0,
    )


def build_backbone_features(
    run: StageRun, workspace: Workspace, plan: BuildPlan, weights: BackboneWeights | Artifact, settings: NetworkSettings
) -> BuildResult:
    import numpy as np
    import torch

    from v2gcli.inference.teacher import compute_image_batch_size, map_stored_arrays
    from v2gcli.models.teachers.probe import ProbeFeatureExtractor
    from v2gcli.models.torch_utils import load_weights, use_seed
    from v2gcli.rendering import density_projection
    from v2gcli.store.incremental import write_cached_records
    from v2gcli.store.record_cache import ArrayColumn, compute_row_digests
    from v2gcli.store.shapes import ShapesReader
    from v2gcli.training.data import convert_images_to_float
    from v2gcli.training.runtime import Runtime

    shapes, views = plan.parents["shapes"], plan.parents.get("views")
    backbone, size = plan.settings["backbone"], plan.settings["size"]
    with use_seed(0):
        network = ProbeFeatureExtractor(
            backbone, size, 1, weights.resolve_path() if isinstance(weights, BackboneWeights) else None
        )
    if isinstance(weights, Artifact):
        load_weights(network, weights.path / WEIGHTS_FILE, "features.")
    network.backbone.fuse_batch_norms()
    if views is None:
        source, array, summary_key = shapes, "points", "xrays"
        image_count, feature_dim = density_projection.PROJECTION_COUNT, network.feature_dim - network.top_channels
    else:
        image_count = views.summary["views"] // plan.settings["view_step"]
        source, array, summary_key, feature_dim = views, "pictures", "views", network.feature_dim

    def extract_features(batch: torch.Tensor) -> dict[str, torch.Tensor]:
        if views is None:
            return {
                "features": network.extract_density_features(
                    network.render_density_projections(batch, plan.settings["xray_frame"])
                )
            }
        return {"features": network(convert_images_to_float(batch[:, :: plan.settings["view_step"]]))}

    with Runtime.open_context(settings.device, settings.precision, run.threads) as runtime:
        network.to(runtime.device).to(memory_format=torch.channels_last).eval()
        batch_size = compute_image_batch_size(runtime, image_count * size**2)
        write_result = write_cached_records(
            run.store,
            workspace,
            "Extracting backbone features" + ("" if views else " of density projections"),
            settings=[plan.stage, plan.version, plan.settings, runtime.precision, runtime.device.type],
            content_digests=compute_row_digests(source, array),
            names=ShapesReader(shapes.path).table.names,
            columns=[ArrayColumn("features", (image_count, feature_dim), np.float16)],
            make_job=lambda rows: partial(
                map_stored_arrays, extract_features, [(source.path, array)], batch_size, runtime, rows
            ),
        )
    widths = {"middle_width": network.middle_channels, "top_width": network.top_channels}
    return write_result.to_build_result(
        {"shapes": shapes.info.count, summary_key: image_count} | widths, run=runtime.get_metadata()
    )
