"""`visibility`: a mask of the points that each camera sees."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from v2gcli.config.settings import VisibilitySettings, get_render_frame
from v2gcli.stages.import_shapes import resolve_input_shapes
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

VERSION = 1


def run_command(run: StageRun, settings: VisibilitySettings) -> Artifact:
    shapes = resolve_input_shapes(run)
    rendered_views = run.find_input("views", shapes)
    views = settings.views or (rendered_views.settings["views"] if rendered_views else shapes.info.views)
    return get_or_build_visibility(
        run, shapes, views, get_render_frame(rendered_views.settings if rendered_views else {}), force=settings.force
    )


def get_or_build_visibility(
    run: StageRun, shapes: Artifact, views: int, frame: str = "stored", *, force: bool = False
) -> Artifact:
    def build(workspace: Workspace) -> BuildResult:
        return build_visibility_masks(run, workspace, shapes, views, frame)

    key_settings = {"views": views} | ({} if frame == "stored" else {"frame": frame})
    return run.get_or_build(
        BuildPlan("visibility", "visibility", VERSION, key_settings, {"shapes": shapes}), build, force=force
    )


def build_visibility_masks(
    run: StageRun, workspace: Workspace, shapes: Artifact, views: int, frame: str
) -> BuildResult:
    import numpy as np

    from v2gcli.store import arrays
    from v2gcli.store.incremental import write_cached_records
    from v2gcli.store.record_cache import ArrayColumn, compute_row_digests
    from v2gcli.store.shapes import ShapesReader

    count, points = shapes.info.count, shapes.info.points
    write_result = write_cached_records(
        run.store,
        workspace,
        "Finding visible points",
        settings=["visibility", VERSION, *([] if frame == "stored" else [frame])],
        content_digests=compute_row_digests(shapes, "points"),
        names=ShapesReader(shapes.path).table.names,
        columns=[ArrayColumn("visible", (views, points), bool), ArrayColumn("visible_counts", (), np.int32)],
        make_job=lambda rows: partial(_compute_visibility_records, shapes.path, rows, views, frame),
        threads=run.data_threads,
        scheduler=run.scheduler,
    )
    visible_count = int(arrays.open_array(workspace.output_directory, "visible_counts")[:].sum())
    return write_result.to_build_result(
        {"shapes": count, "views": views, "visible": round(100 * visible_count / (count * views * points), 2)}
    )


def _compute_visibility_records(
    source: Path, sample_indices: list[int], views: int, frame: str
) -> Iterator[dict[str, Any]]:
    from v2gcli.geometry.visibility import compute_visibility_masks
    from v2gcli.store import arrays

    for points in arrays.read_rows(source, "points", sample_indices):
        mask = compute_visibility_masks(points, views, frame)
        yield {"visible": mask, "visible_counts": mask.sum()}
