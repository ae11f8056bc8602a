"""`render`: images of each shape from a rig of cameras."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from v2gcli import progress
from v2gcli.config.settings import RenderSettings
from v2gcli.errors import InputError
from v2gcli.stages.import_shapes import resolve_input_shapes
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

VERSION = 2


def run_command(run: StageRun, settings: RenderSettings) -> Artifact:
    return get_or_render_views(run, resolve_input_shapes(run), settings)


def get_or_render_views(run: StageRun, shapes: Artifact, settings: RenderSettings) -> Artifact:
    settings = resolve_render_settings(shapes, settings)

    def build(workspace: Workspace) -> BuildResult:
        return build_views(run, workspace, shapes, settings)

    return run.get_or_build(
        BuildPlan("views", "render", VERSION, settings.get_cache_key_values(), {"shapes": shapes}),
        build,
        force=settings.force,
    )


def render_if_configured(run: StageRun, shapes: Artifact) -> Artifact | None:
    """Return the views that the [render] table of --config describes, or None if there is no such table."""
    if not run.stage_options.get("render"):
        return None
    return get_or_render_views(run, shapes, run.apply_stage_options("render", RenderSettings()))


def render_with_teacher_settings(run: StageRun, shapes: Artifact, render_settings: dict[str, Any]) -> Artifact:
    """Render `shapes` with a teacher's `render_settings`, drawing points if they have no meshes."""
    if render_settings["mode"] == "mesh" and not shapes.info.meshes:
        progress.log_info("the teacher learnt from meshes, but these shapes are clouds: it will see drawn points")
        render_settings = render_settings | {"mode": "points", "renderer": "builtin"}
    return get_or_render_views(run, shapes, RenderSettings(**render_settings))


def resolve_render_settings(shapes: Artifact, settings: RenderSettings) -> RenderSettings:
    has_meshes = shapes.info.meshes > 0
    mode = settings.mode or ("mesh" if has_meshes else "points")
    if mode == "mesh" and not has_meshes:
        raise InputError("--mode mesh: these shapes are point clouds. Leave --mode out, or pass --mode points.")
    shading = settings.shading or ("axes" if (mode, settings.splat) == ("points", "surface") else "grey")
    if settings.renderer == "pyrender" and (mode != "mesh" or shading != "grey"):
        raise InputError("--renderer pyrender draws only grey meshes; use the built-in renderer for the rest")
    return replace(settings, mode=mode, shading=shading, views=settings.views or shapes.info.views)


def build_views(run: StageRun, workspace: Workspace, shapes: Artifact, settings: RenderSettings) -> BuildResult:
    import numpy as np

    from v2gcli.rendering.rasteriser import SHADING_CHANNELS
    from v2gcli.store.incremental import write_cached_records
    from v2gcli.store.record_cache import ArrayColumn
    from v2gcli.store.shapes import ShapesReader

    info = shapes.info
    assert settings.views is not None and settings.shading is not None
    image_shape = (settings.views, settings.size, settings.size)
    columns = [ArrayColumn("pictures", (*image_shape, SHADING_CHANNELS[settings.shading]), np.uint8)]
    if info.parts:
        columns.append(ArrayColumn("parts", image_shape, np.uint8))
    if settings.mode == "mesh" and (cloud_count := info.count - info.meshes):
        progress.log_info(f"{cloud_count:,} of the {info.count:,} shapes are clouds, and are drawn as points")
    write_result = write_cached_records(
        run.store,
        workspace,
        "Rendering views",
        settings=["render", VERSION, settings.get_cache_key_values()],
        content_digests=_compute_render_digests(shapes, settings),
        names=ShapesReader(shapes.path).table.names,
        columns=columns,
        make_job=lambda rows: partial(_render_samples, shapes.path, rows, bool(info.parts), settings),
        threads=1 if settings.renderer == "pyrender" else run.data_threads,  # a GL context belongs to one thread
        scheduler=run.scheduler,
    )
    return write_result.to_build_result(
        {"shapes": info.count, "views": settings.views, "size": settings.size, "mode": settings.mode}
    )


def _compute_render_digests(shapes: Artifact, settings: RenderSettings) -> list[str]:
    """Return a digest of each shape's rendered geometry: its mesh, or else its points and part labels."""
    from v2gcli.geometry.stored_meshes import compute_mesh_digests
    from v2gcli.store.record_cache import compute_row_digests

    meshes = compute_mesh_digests(shapes) if settings.mode == "mesh" else [None] * shapes.info.count
    names = ["points", "parts"] if shapes.info.parts else ["points"]
    clouds = [] if all(meshes) else [compute_row_digests(shapes, name) for name in names]
    return [mesh or " ".join(cloud) for mesh, *cloud in zip(meshes, *clouds, strict=True)]


def _render_samples(
    source: Path, sample_indices: list[int], has_parts: bool, settings: RenderSettings
) -> Iterator[dict[str, Any]]:
    from v2gcli.geometry.stored_meshes import load_meshes
    from v2gcli.rendering.renderer import render_shape
    from v2gcli.store import arrays

    meshes = load_meshes(source, sample_indices) if settings.mode == "mesh" else [None] * len(sample_indices)
    points = arrays.read_rows(source, "points", sample_indices)
    parts = arrays.read_rows(source, "parts", sample_indices) if has_parts else [None] * len(sample_indices)
    for mesh, cloud, labels in zip(meshes, points, parts, strict=True):
        images = render_shape(mesh, cloud, labels, settings)
        yield {"pictures": images.colour, "parts": images.parts}
