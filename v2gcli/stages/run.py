"""One invocation of a stage: its inputs, its store and its output artifacts.

Under torchrun, rank 0 holds the build lock and writes, and signals the other ranks when they take part in a build.
"""

import copy
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from v2gcli import progress
from v2gcli.config.fields import InputPath
from v2gcli.config.settings import (
    POINT_LABELS_AUTO,
    DataSettings,
    StageSettings,
    _count_cpu_cores,
    get_default_thread_count,
)
from v2gcli.datasets.inputs import StageInputs
from v2gcli.errors import InputError
from v2gcli.store.artifact import Artifact
from v2gcli.store.plan import BuildPlan
from v2gcli.store.store import Builder, Store
from v2gcli.store.workspace import BuildResult, Workspace

Settings = TypeVar("Settings", bound=StageSettings)
# By stage name, the setting values for a stage that is built as a dependency of the requested one.
StageOptions = Mapping[str, Mapping[str, Any]]
# Log labels of the stages that process a whole data set, with the split that each reads. Per-shape stages log their own
# counts, through `write_cached_records` and `run_block_jobs`.
_BUILD_LABELS = {
    "train-teacher": ("Training the teacher", "train"),
    "distill": ("Training the student", "train"),
    "pretrain": ("Pretraining the student", "train"),
    "eval-svm": ("Fitting linear SVMs", "train"),
    "compare": ("Comparing the trained models", None),
    "index": ("Building the search index", "all"),
}


def _log_build_start(plan: BuildPlan) -> None:
    if plan.stage not in _BUILD_LABELS:
        return
    label, split = _BUILD_LABELS[plan.stage]
    if split == "all":
        label += f": {plan.parents['shapes'].info.count:,} shapes"
    elif split == "train":
        label += f": {plan.parents['shapes'].summary['train']:,} shapes in the training split"
    progress.log_info(label)


def _is_under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


class StageRun:
    """The context that a stage shares with the stages that it builds as dependencies."""

    def __init__(self, settings: StageSettings, inputs: StageInputs, stage_options: StageOptions | None = None) -> None:
        self.store = Store(settings.artifacts)
        self.threads = settings.threads or get_default_thread_count()
        # torchrun sets OMP_NUM_THREADS=1 for each process, but the first runs the data stages while the others wait.
        self.data_threads = settings.threads or (_count_cpu_cores() if _is_under_torchrun() else self.threads)
        self.scheduler = settings.scheduler
        self.device: str = getattr(settings, "device", "cpu")
        # Published results use the benchmarks' clouds without outlier removal.
        self.keep_outliers = getattr(settings, "recipe", None) == "paper"
        self.column_options = settings.get_column_options() if isinstance(settings, DataSettings) else {}
        self.default_point_labels = POINT_LABELS_AUTO if getattr(settings, "task", None) == "partseg" else None
        self.inputs = inputs
        self.stage_options = stage_options or {}
        self.output_artifacts: list[Artifact] = []

    def apply_stage_options(self, stage: str, defaults: Settings) -> Settings:
        """Return `defaults` overridden by the --config table of `stage`, which this run builds as a dependency."""
        options = dict(self.stage_options.get(stage, {}))
        if getattr(defaults, "device", "auto") != "auto":  # The requested command's --device takes precedence.
            options.pop("device", None)
        return replace(defaults, **(options | self.column_options if stage == "import" else options))

    def get_or_build(
        self, plan: BuildPlan, build: Builder, *, force: bool = False, resume_key: Any = None, all_ranks: bool = False
    ) -> Artifact:
        """Find or build an artifact, and add it to the stream.

        Args:
            all_ranks: under torchrun, whether every rank runs `build`, instead of rank 0 only.
        """

        def log_and_build(workspace: Workspace) -> BuildResult:
            _log_build_start(plan)
            return build(workspace)

        if _is_under_torchrun():
            artifact = get_or_build_distributed(
                self.store, plan, log_and_build, self.device, force=force, resume_key=resume_key, all_ranks=all_ranks
            )
        else:
            artifact = self.store.get_or_build(plan, log_and_build, force=force, resume_key=resume_key)
        self.output_artifacts.append(artifact)
        return artifact

    def create_auxiliary_run(self, source: InputPath | None = None) -> "StageRun":
        """Return a run on the same store with `source` as its input. Its outputs are not added to the stream."""
        auxiliary_run = copy.copy(self)
        auxiliary_run.inputs = StageInputs() if source is None else StageInputs.from_arguments(self.store, source)
        auxiliary_run.output_artifacts, auxiliary_run.column_options = [], {}
        return auxiliary_run

    def get_primary_input(self, *kinds: str) -> Artifact:
        """Return the last input, which must be of one of `kinds`."""
        expected = " or ".join(kinds)
        if self.inputs.sources:
            raise InputError(f"{self.inputs.sources[0]} is data, but a {expected} artifact is needed here")
        if not self.inputs.artifacts:
            raise InputError(f"no input: name a {expected} artifact")
        primary_input = self.inputs.artifacts[-1]
        if primary_input.kind not in kinds:
            raise InputError(
                f"{primary_input.name} is a {primary_input.kind} artifact, but a {expected} artifact is needed here"
            )
        return primary_input

    def resolve_auxiliary_model(self, source: InputPath) -> Artifact:
        return self.create_auxiliary_run(source).get_primary_input("model")

    def find_input(
        self, kind: str, shapes: Artifact, predicate: Callable[[Artifact], bool] = lambda _: True
    ) -> Artifact | None:
        """Return the latest input, or input's parent, that is a `kind` artifact of `shapes` and satisfies `predicate`.

        Raise InputError if such an artifact was deleted or is stale, so that it is never silently replaced by defaults.
        """
        for input_artifact in reversed(self.inputs.artifacts):
            if input_artifact.parents.get("shapes", {}).get("key") != shapes.key:
                continue
            candidate = (
                input_artifact
                if input_artifact.kind == kind
                else input_artifact.get_parent(kind)
                if kind in input_artifact.parents
                else None
            )
            if candidate is not None and candidate.parents["shapes"]["key"] == shapes.key and predicate(candidate):
                candidate.get_parent("shapes")  # raises if it is stale
                if input_artifact is not self.inputs.artifacts[-1]:
                    self.inputs.require_resolved(kind)
                return candidate
        shapes_keys = {
            input_artifact.parents.get("shapes", {}).get("key", input_artifact.key)
            for input_artifact in self.inputs.artifacts
        }
        if shapes.key in shapes_keys:
            self.inputs.require_resolved(kind)
        return None

    def find_optional_input(
        self, kind: str, shapes: Artifact, predicate: Callable[[Artifact], bool]
    ) -> Artifact | None:
        """Search as `find_input` does, but skip deleted and stale artifacts instead of raising."""
        for input_artifact in reversed(self.inputs.artifacts):
            with suppress(InputError):
                if candidate := self.create_auxiliary_run(input_artifact).find_input(kind, shapes, predicate):
                    return candidate
        return None


_JOIN_BUILD_MESSAGE = "join"


@cache
def _get_control_group(device: str) -> Any:
    import torch.distributed as distributed

    from v2gcli.training.runtime import initialise_process_group

    initialise_process_group(device)
    # Other ranks may wait for hours while rank 0 renders, which would exceed the training group's timeout.
    return distributed.new_group(backend="gloo", timeout=timedelta(days=30))


def _broadcast_message(device: str, message: Any = None) -> Any:
    import torch.distributed as distributed

    messages = [message]
    distributed.broadcast_object_list(messages, src=0, group=_get_control_group(device))
    return messages[0]


def get_or_build_distributed(
    store: Store, plan: BuildPlan, build: Builder, device: str, *, force: bool, resume_key: Any, all_ranks: bool
) -> Artifact:
    import torch.distributed as distributed

    def build_on_rank_zero(workspace: Workspace) -> BuildResult:
        if all_ranks:
            _broadcast_message(device, _JOIN_BUILD_MESSAGE)
        return build(workspace)

    _get_control_group(device)
    if distributed.get_rank() == 0:
        return _broadcast_message(
            device, store.get_or_build(plan, build_on_rank_zero, force=force, resume_key=resume_key)
        )
    while (message := _broadcast_message(device)) == _JOIN_BUILD_MESSAGE:
        build(store.get_workspace(plan.name))
    return message
