"""`gen-primitives`: random assemblies of primitives (Primitive3D, Algorithm 1), or man-made ones."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from v2gcli.config.pretraining import PrimitiveSettings
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact, ShapesInfo
from v2gcli.store.files import compute_json_digest
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

if TYPE_CHECKING:
    import numpy as np

    from v2gcli.geometry.primitives import PrimitiveObject


VERSION = 1


def run_command(run: StageRun, settings: PrimitiveSettings) -> Artifact:
    key_settings = settings.get_cache_key_values() | {
        "leaves": settings.parse_leaf_range(),
        "ops": sorted(set(settings.ops)),
    }
    if settings.style != "random":  # the default is omitted, so that existing keys stay valid
        key_settings["style"] = settings.style

    def build(workspace: Workspace) -> BuildResult:
        return build_primitives(run, workspace, settings)

    return run.get_or_build(BuildPlan("shapes", "gen-primitives", VERSION, key_settings), build, force=settings.force)


def build_primitives(run: StageRun, workspace: Workspace, settings: PrimitiveSettings) -> BuildResult:
    import numpy as np

    from v2gcli.geometry.primitives import PRIMITIVE_TYPE_NAMES
    from v2gcli.stages.shape_records import finalise_shapes_artifact
    from v2gcli.store import arrays
    from v2gcli.store.incremental import run_block_jobs
    from v2gcli.store.shapes import NO_LABEL, TRAIN, ShapesReader, ShapeTable

    count, output_directory = settings.count, workspace.output_directory
    for name, values in _stack_object_arrays([_generate_object(settings, 0)]).items():
        arrays.create_array(output_directory, name, (count, *values.shape[1:]), values.dtype)

    def make_job(rows: range) -> partial[list[list[float]]]:
        return partial(_generate_block, output_directory, rows, settings)

    bounding_spheres = np.concatenate(
        run_block_jobs(workspace, "Generating primitive objects", count, make_job, run.data_threads, run.scheduler)
    )
    arrays.require_arrays_written(output_directory, ShapesReader(output_directory).array_names)
    generator_settings = [settings.seed, settings.parse_leaf_range(), sorted(set(settings.ops))]
    if settings.style != "random":
        generator_settings = [settings.seed, settings.style]
    table = ShapeTable(
        names=[f"object_{index:06}" for index in range(count)],
        digests=[compute_json_digest([generator_settings, index]) for index in range(count)],
        labels=np.full(count, NO_LABEL),
        splits=np.full(count, TRAIN),
        centres=bounding_spheres[:, :3],
        radii=bounding_spheres[:, 3],
    )
    info = ShapesInfo(
        layouts=["primitives"], parts=[["primitive", name] for name in PRIMITIVE_TYPE_NAMES], points=settings.points
    )
    return finalise_shapes_artifact(workspace, table, info, BuildResult({}))


def _generate_object(settings: PrimitiveSettings, index: int) -> "PrimitiveObject":
    from v2gcli.geometry.primitives import generate_manmade, generate_primitive_object

    if settings.style == "manmade":
        return generate_manmade(settings.seed, index, count=settings.points)
    return generate_primitive_object(
        settings.seed, index, count=settings.points, leaves=settings.parse_leaf_range(), ops=settings.ops
    )


def _stack_object_arrays(objects: "list[PrimitiveObject]") -> "dict[str, np.ndarray]":
    import numpy as np

    attribute_names = {
        "points": "points",
        "normals": "normals",
        "parts": "types",
        "instances": "instances",
        "trees": "tree",
    }
    if objects[0].tree is None:
        del attribute_names["trees"]
    columns = {
        name: np.stack([getattr(primitive_object, field) for primitive_object in objects])
        for name, field in attribute_names.items()
    }
    return columns | {"normals": columns["normals"].astype(np.float16)}


def _generate_block(directory: Path, sample_indices: range, settings: PrimitiveSettings) -> list[list[float]]:
    """Generate and write one block of objects, and return each one's [x, y, z, radius]."""
    from v2gcli.store import arrays

    objects = [_generate_object(settings, index) for index in sample_indices]
    for name, values in _stack_object_arrays(objects).items():
        arrays.write_block(directory, name, sample_indices, values)
    return [[*primitive_object.centre.tolist(), primitive_object.radius] for primitive_object in objects]
