"""A model's global embedding of each shape, cached for `eval-svm` and `prune`."""

from functools import partial

from v2gcli.config.settings import ScoringSettings
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.model_config import StudentModelConfig
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace

VERSION = 2


def get_or_build_student_embeddings(
    run: StageRun, model: Artifact, shapes: Artifact, settings: ScoringSettings, *, trained: bool
) -> Artifact:
    """Return the embeddings. If not `trained`, use a new encoder with the model's architecture and seed."""
    key_settings: dict[str, object] = {"precision": settings.precision}
    parents = {"shapes": shapes}
    if trained:
        parents["model"] = model
    else:
        model_config = StudentModelConfig.read(model.path)
        key_settings |= {name: getattr(model_config, name) for name in ("student", "arguments", "segmentation")}
        key_settings |= {name: model.settings.get(name) for name in ("seed", "student_digest")}

    def build(workspace: Workspace) -> BuildResult:
        return build_student_embeddings(run, workspace, model, shapes, settings, trained)

    return run.create_auxiliary_run().get_or_build(
        BuildPlan("features", "features", VERSION, key_settings, parents), build
    )


def build_student_embeddings(
    run: StageRun, workspace: Workspace, model: Artifact, shapes: Artifact, settings: ScoringSettings, trained: bool
) -> BuildResult:
    import numpy as np
    import torch

    from v2gcli.store import arrays
    from v2gcli.store.incremental import run_block_jobs
    from v2gcli.training.model_wrapper import StudentWrapper
    from v2gcli.training.runtime import Runtime

    model_wrapper = StudentWrapper.from_directory(model.path, settings.student)
    if not trained:
        model_wrapper = StudentWrapper.from_config(model_wrapper.model_config, model.settings["seed"])
    count, embed_dim = shapes.info.count, model_wrapper.network.encoder.global_embed_dim
    arrays.create_array(workspace.output_directory, "features", (count, embed_dim), np.float32)
    with Runtime.open_context(settings.device, settings.precision, run.threads) as runtime:
        network = model_wrapper.network.to(runtime.device).eval()

        def embed_block(rows: range) -> None:
            points = torch.from_numpy(arrays.read_rows(shapes.path, "points", rows)).to(runtime.device)
            with torch.no_grad(), runtime.autocast():
                embeddings = torch.cat(
                    [network.embed_points(batch) for batch in points.split(model_wrapper.batch_size)]
                )
            arrays.write_block(workspace.output_directory, "features", rows, embeddings.cpu().numpy())

        title = "Extracting student embeddings" + ("" if trained else " (untrained baseline)")
        run_block_jobs(workspace, title, count, lambda rows: partial(embed_block, rows), threads=1)
    arrays.require_arrays_written(workspace.output_directory, ["features"])
    return BuildResult({"shapes": count, "width": embed_dim, "trained": trained}, run=runtime.get_metadata())
