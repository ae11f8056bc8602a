"""Resolves a classifier's automatic inputs: real size, attributes and heading alignment.

The choice is part of the model's cache key. It is memoised, so that planning a cached model does not import torch.
"""

from dataclasses import replace

from v2gcli import progress
from v2gcli.config.recipes import collect_overrides
from v2gcli.config.registry import TASKS
from v2gcli.config.settings import ATTRIBUTES, ATTRIBUTES_NONE, AUTO, DistillSettings
from v2gcli.models.pretrained import PACKAGED_WEIGHTS
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import compute_file_digest

VERSION = 1
_MIN_LABELLED_SHAPES = 16  # fewer cannot show a clear gain
_POSE_VALUES = {"rotate", "principal_axes", "align_heading"}
_LOG_PHRASES = {"heading": "aligned headings", "size": "real size"}


def resolve_classifier_inputs(run: StageRun, shapes: Artifact, settings: DistillSettings) -> DistillSettings:
    """Return `settings` with no `auto` in `keep_size` and `attributes`, and with `align_heading` set if it helps."""
    inputs = settings.list_required_inputs()
    if candidates := _list_candidate_inputs(shapes, settings):
        selected = _select_memoised_inputs(run, shapes, candidates, inputs)
        inputs = [*inputs, *selected]
        used, unused = (
            ", ".join(_LOG_PHRASES.get(name, name) for name in candidates if (name in selected) == is_selected)
            for is_selected in (True, False)
        )
        outcomes = [f"using {used}"] * bool(used) + [f"no clear gain from {unused}"] * bool(unused)
        progress.log_info(f"by cross-validation on the training labels: {'; '.join(outcomes)}")
    return replace(
        settings,
        keep_size="size" in inputs,
        attributes=",".join(name for name in inputs if name in ATTRIBUTES) or ATTRIBUTES_NONE,
        set={**(settings.set or {}), "align_heading": True} if "heading" in inputs else settings.set,
    )


def _list_candidate_inputs(shapes: Artifact, settings: DistillSettings) -> list[str]:
    """The published recipe has none: its networks read only the normalised points."""
    is_classifier = settings.task is not None and TASKS[settings.task].predicts_class
    if not is_classifier or settings.recipe == "paper" or shapes.info.labelled_train < _MIN_LABELLED_SHAPES:
        return []
    has_pose_option = bool(_POSE_VALUES & collect_overrides(settings, shapes.info.rotated).keys())
    return (
        ["heading"] * (not has_pose_option)
        + ["size"] * (settings.keep_size == AUTO)
        + shapes.info.attributes * (settings.attributes == AUTO)
    )


def _select_memoised_inputs(run: StageRun, shapes: Artifact, candidates: list[str], required: list[str]) -> list[str]:
    memo_key = f"{VERSION} {shapes.key} {compute_file_digest(PACKAGED_WEIGHTS)} {candidates} {required}"
    selected = run.store.get_memo("inputs", memo_key)
    if selected is None:
        from v2gcli.training.input_selection import select_inputs

        shapes.verify_checksums()
        selected = select_inputs(shapes, candidates, required, run.threads)
        run.store.set_memo("inputs", memo_key, selected)
    return selected
