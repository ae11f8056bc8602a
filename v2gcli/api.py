"""The Python API: one function per command, whose keyword arguments are the fields of its settings class."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, TypeVar

from v2gcli.config import pretraining
from v2gcli.config import settings as stage_settings
from v2gcli.config.fields import InputPath
from v2gcli.config.settings import AuditSettings, ReportSettings, SimilarSettings, StageSettings, SuggestSettings
from v2gcli.datasets.inputs import StageInputs
from v2gcli.stages.registry import STAGES
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.store import Store

if TYPE_CHECKING:
    from v2gcli.curation.audit import Finding
    from v2gcli.curation.suggest import Suggestion


Sources = InputPath | Sequence[InputPath]


def _create_run(source: Sources, settings: StageSettings) -> StageRun:
    return StageRun(settings, StageInputs.from_arguments(Store(settings.artifacts), source))


def _call_stage(name: str, source: Sources, settings: StageSettings) -> Artifact:
    return STAGES[name].command(_create_run(source, settings), settings)


def _format_docstring(summary: str, settings: type[StageSettings]) -> str:
    arguments = (f"    {field.name}: {field.metadata['declared'].help}" for field in fields(settings))
    return "\n".join([summary, "", "Args:", *arguments])


def _set_stage_signature(function: Any, name: str, *leading_parameters: inspect.Parameter) -> None:
    stage = STAGES[name]
    parameters = inspect.signature(stage.settings).parameters.values()
    function.__name__ = function.__qualname__ = "import_shapes" if name == "import" else name.replace("-", "_")
    function.__signature__ = inspect.Signature([*leading_parameters, *parameters], return_annotation=Artifact)
    function.__doc__ = _format_docstring(stage.help, stage.settings)


def _make_stage_function[**Settings](
    name: str, settings: Callable[Settings, StageSettings]
) -> Callable[Concatenate[Sources, Settings], Artifact]:
    def call_stage(source: Sources, /, *args: Settings.args, **kwargs: Settings.kwargs) -> Artifact:
        return _call_stage(name, source, settings(*args, **kwargs))

    _set_stage_signature(
        call_stage, name, inspect.Parameter("source", inspect.Parameter.POSITIONAL_ONLY, annotation=Sources)
    )
    return call_stage


def _make_inputless_stage_function[**Settings](
    name: str, settings: Callable[Settings, StageSettings]
) -> Callable[Settings, Artifact]:
    def call_stage(*args: Settings.args, **kwargs: Settings.kwargs) -> Artifact:
        return _call_stage(name, [], settings(*args, **kwargs))

    _set_stage_signature(call_stage, name)
    return call_stage


import_shapes = _make_stage_function("import", stage_settings.ImportSettings)
gen_primitives = _make_inputless_stage_function("gen-primitives", pretraining.PrimitiveSettings)
render = _make_stage_function("render", stage_settings.RenderSettings)
visibility = _make_stage_function("visibility", stage_settings.VisibilitySettings)
train_teacher = _make_stage_function("train-teacher", stage_settings.TeacherSettings)
extract_teacher_feats = _make_stage_function("extract-teacher-feats", stage_settings.ExtractSettings)
distill = _make_stage_function("distill", stage_settings.DistillSettings)
pretrain = _make_stage_function("pretrain", pretraining.PretrainSettings)
prune = _make_stage_function("prune", pretraining.PruneSettings)
eval = _make_stage_function("eval", stage_settings.EvalSettings)
eval_svm = _make_stage_function("eval-svm", pretraining.SvmSettings)
compare = _make_stage_function("compare", stage_settings.CompareSettings)


Function = TypeVar("Function", bound=Callable[..., Any])


def _declare_settings(settings: type[StageSettings]) -> Callable[[Function], Function]:
    """Return a decorator that expands `**settings` in a function's signature and docstring."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        parameters = inspect.signature(settings).parameters.values()
        function.__signature__ = signature.replace(parameters=[*list(signature.parameters.values())[:-1], *parameters])
        function.__doc__ = _format_docstring(inspect.getdoc(function) or "", settings)
        return function

    return decorate


@_declare_settings(SuggestSettings)
def suggest(source: Sources, /, **settings: Any) -> "list[Suggestion]":
    """Select the shapes to label next. Each has its `file` and, once labels exist, a `suggested` class."""
    from v2gcli.curation.suggest import suggest_samples

    validated_settings = SuggestSettings(**settings)
    return suggest_samples(_create_run(source, validated_settings), validated_settings)


@_declare_settings(AuditSettings)
def audit(source: Sources, /, **settings: Any) -> "list[Finding]":
    """Find duplicates, probable label errors and anomalies, most probable first."""
    from v2gcli.curation.audit import audit_dataset

    validated_settings = AuditSettings(**settings)
    return audit_dataset(_create_run(source, validated_settings), validated_settings)


@_declare_settings(SimilarSettings)
def similar(library: Sources, shapes: Any, /, **settings: Any) -> Any:
    """Return the nearest `matches` in `library` to one shape, or a list for several (as `predict` does)."""
    from v2gcli.curation.similar import find_similar_shapes
    from v2gcli.inference.inputs import collect_results, resolve_shape_inputs

    validated_settings, (queries, is_single_query) = SimilarSettings(**settings), resolve_shape_inputs(shapes)
    results: list[Any] = collect_results(
        find_similar_shapes(_create_run(library, validated_settings), queries, validated_settings)
    )
    return results[0] if is_single_query else results


@_declare_settings(ReportSettings)
def report(source: Sources, /, **settings: Any) -> Path:
    """Write an HTML page on a model, a teacher or a report, or on a list of them, and return its path."""
    from v2gcli.reports.model_report import write_report

    validated_settings = ReportSettings(**settings)
    sources: Any = source if isinstance(source, list | tuple) else [source]
    return write_report(
        [(argument, _create_run(argument, validated_settings).inputs) for argument in sources], validated_settings
    )
