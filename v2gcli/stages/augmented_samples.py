"""Offline augmentation of the labelled training shapes, with a probe teacher's targets for each augmented sample.

The samples' meshes and images are not stored.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from v2gcli.config.settings import RenderSettings
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.model_config import TeacherModelConfig
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

if TYPE_CHECKING:
    import numpy as np

    from v2gcli.geometry.augmentation import Surface
    from v2gcli.training.runtime import Runtime


VERSION = 2


def get_or_build_augmented_samples(
    run: StageRun, shapes: Artifact, count: int, calibration_count: int, teacher: Artifact | None, device: str
) -> Artifact:
    """Return `count` augmented samples. Their points do not depend on `teacher`.

    Args:
        calibration_count: the number of labelled samples reserved for calibration, which are not augmented.
        teacher: supplies embeddings only if it is a probe, since a fine-tuned teacher is too slow.
    """
    parents = {"shapes": shapes}
    if teacher is not None and TeacherModelConfig.read(teacher.path).probe:
        parents["teacher"] = teacher
    plan = BuildPlan(
        "copies",
        "copies",
        VERSION,
        {"count": count} | ({"held_back": calibration_count} if calibration_count else {}),
        parents,
    )

    def build_artifact(workspace: Workspace) -> BuildResult:
        return build_augmented_samples(run, workspace, plan, device)

    return run.create_auxiliary_run().get_or_build(plan, build_artifact)


_MESH_CACHE_SIZE = 2048
TargetExtractor = Callable[[list["Surface"]], dict[str, "np.ndarray"]]


def build_augmented_samples(run: StageRun, workspace: Workspace, plan: BuildPlan, device: str) -> BuildResult:
    import numpy as np

    from v2gcli.geometry.augmentation import Surface, generate_augmented_sample, simplify_mesh
    from v2gcli.geometry.stored_meshes import load_meshes
    from v2gcli.store import arrays
    from v2gcli.store.arrays import RowReader
    from v2gcli.store.incremental import run_block_jobs
    from v2gcli.store.shapes import ShapesReader
    from v2gcli.training.runs import select_calibration_indices, select_training_indices
    from v2gcli.training.runtime import Runtime

    shapes, teacher, count = plan.parents["shapes"], plan.parents.get("teacher"), plan.settings["count"]
    table, points = ShapesReader(shapes.path).table, RowReader(shapes.path, "points")
    train_indices = select_training_indices(shapes, needs_labels=True)
    train_indices = np.setdiff1d(
        train_indices, select_calibration_indices(shapes, train_indices, plan.settings.get("held_back", 0))
    )
    base_indices, partner_indices = _sample_splice_pairs(train_indices, table.labels, count)
    with (
        Runtime.open_context(device, "auto", run.data_threads) as runtime,
        ThreadPoolExecutor(run.data_threads) as executor,
    ):
        extract_targets, renders_meshes = (
            _make_target_extractor(teacher, runtime, executor) if teacher else (lambda _: {}, False)
        )

        @lru_cache(_MESH_CACHE_SIZE)
        def load_surface(sample_index: int) -> Surface:
            mesh = load_meshes(shapes.path, [sample_index])[0] if renders_meshes else None
            return Surface(points[[sample_index]][0], mesh and simplify_mesh(mesh))

        def generate_sample(index: int) -> tuple[Surface, float]:
            is_same_class = table.labels[base_indices[index]] == table.labels[partner_indices[index]]
            return generate_augmented_sample(
                load_surface(base_indices[index]),
                load_surface(partner_indices[index]),
                is_same_class,
                np.random.default_rng(index),
            )

        def write_samples(indices: range) -> list[float]:
            samples, partner_fractions = zip(*executor.map(generate_sample, indices), strict=True)
            for name, values in (
                {"points": np.stack([sample.points for sample in samples])} | extract_targets([*samples])
            ).items():
                arrays.create_array(workspace.output_directory, name, (count, *values.shape[1:]), values.dtype)
                arrays.write_block(workspace.output_directory, name, indices, values)
            return [*partner_fractions]

        partner_fractions = run_block_jobs(
            workspace, "Augmenting shapes", count, lambda indices: partial(write_samples, indices), threads=1
        )
    columns = {
        "labels": table.labels[base_indices],
        "other_labels": table.labels[partner_indices],
        "other_shares": np.concatenate(partner_fractions),
    }
    for name, values in (columns | {"radii": table.radii[base_indices]}).items():
        arrays.write_array(
            workspace.output_directory, name, values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
        )
    return BuildResult({"shapes": count, "described": teacher is not None}, run=runtime.get_metadata())


def _sample_splice_pairs(
    sample_indices: "np.ndarray", labels: "np.ndarray", count: int
) -> "tuple[np.ndarray, np.ndarray]":
    """Return `count` base indices, equally frequent, and their splice partners, half of which are of the same class."""
    import numpy as np

    rng = np.random.default_rng(0)
    base_indices = np.sort(np.resize(rng.permutation(sample_indices), count))
    by_class = sample_indices[np.argsort(labels[sample_indices], kind="stable")]
    class_starts, class_ends = (
        np.searchsorted(labels[by_class], labels[base_indices], side) for side in ("left", "right")
    )
    return base_indices, np.where(
        rng.random(count) < 0.5, by_class[rng.integers(class_starts, class_ends)], rng.choice(sample_indices, count)
    )


def _make_target_extractor(
    teacher: Artifact, runtime: "Runtime", executor: ThreadPoolExecutor
) -> tuple[TargetExtractor, bool]:
    """Return a function that computes samples' teacher embeddings and masks, and whether it renders meshes."""
    import numpy as np
    import torch

    from v2gcli.geometry.augmentation import Surface
    from v2gcli.geometry.cameras import CAMERA_RIGS
    from v2gcli.geometry.visibility import compute_visibility_masks
    from v2gcli.inference.teacher import compute_image_batch_size
    from v2gcli.models.teachers.probe import KernelRidgeProbe
    from v2gcli.rendering.renderer import render_shape
    from v2gcli.training.data import convert_images_to_float
    from v2gcli.training.model_wrapper import TeacherWrapper

    teacher_wrapper = TeacherWrapper.from_directory(teacher.path)
    network, probe, camera_count = (
        teacher_wrapper.network.to(runtime.device),
        teacher_wrapper.model_config.probe,
        teacher_wrapper.model_config.render["views"],
    )
    assert isinstance(network, KernelRidgeProbe) and probe is not None
    render_settings = replace(RenderSettings(**teacher_wrapper.model_config.render), renderer="builtin")
    if CAMERA_RIGS.get(probe.views) == CAMERA_RIGS[camera_count]._replace(
        azimuths=probe.views
    ):  # render only the views that the probe uses
        render_settings, network.features.view_step = replace(render_settings, views=probe.views), 1
    batch_size = compute_image_batch_size(runtime, probe.views * probe.size**2)

    def extract_targets(samples: list[Surface]) -> dict[str, np.ndarray]:
        images = np.stack(
            [
                *executor.map(
                    lambda sample: render_shape(sample.mesh, sample.points, None, render_settings).colour, samples
                )
            ]
        )
        points = np.stack([sample.points for sample in samples])
        batches = (torch.from_numpy(array).to(runtime.device).split(batch_size) for array in (images, points))
        with torch.no_grad(), runtime.autocast():
            features = [
                network.extract_backbone_features(convert_images_to_float(image_batch), point_batch)
                for image_batch, point_batch in zip(*batches, strict=True)
            ]
        output = network.head(*map(torch.cat, zip(*features, strict=True)))
        targets = {name: values.half().cpu().numpy() for name, values in vars(output).items() if values is not None}
        return targets | {
            "visible": np.stack(
                [
                    *executor.map(
                        lambda sample: compute_visibility_masks(sample.points, camera_count, render_settings.frame),
                        samples,
                    )
                ]
            )
        }

    return extract_targets, render_settings.mode == "mesh"
