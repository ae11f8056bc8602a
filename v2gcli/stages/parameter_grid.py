"""`compare --vary`: the grid of values, and how each value changes a run or the stages that it builds."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, get_args

from v2gcli.config.fields import parse_setting_value
from v2gcli.config.settings import DataSettings, DistillSettings, ImportSettings, RenderSettings, TeacherSettings
from v2gcli.datasets.inputs import StageInputs
from v2gcli.errors import InputError
from v2gcli.stages.distill import find_input_teacher, make_teacher_settings
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact

DISTILL, RENDER, TRAIN_TEACHER = "distill", "render", "train-teacher"
# A name without a stage belongs to the first of these that has it.
_STAGE_SETTINGS = {DISTILL: DistillSettings, RENDER: RenderSettings, TRAIN_TEACHER: TeacherSettings}
_RESERVED_OPTIONS = ("method", "student", "seed")
# These change the scored shapes or the metric, or do not change a model.
_FIXED_OPTIONS = {"task", *(entry.name for entry in fields(DataSettings))}


@dataclass(frozen=True)
class GridValue:
    """One value of one --vary option.

    Attributes:
        name: the option as the user wrote it.
        option: the field of the settings of `stage`.
        key: the entry of that field, if it is a mapping (`set` or `student_arg`).
    """

    name: str
    stage: str
    option: str
    key: str | None
    value: Any

    @property
    def is_upstream(self) -> bool:
        return self.stage != DISTILL

    def make_override(self, current: Any) -> dict[str, Any]:
        """Return the field's new value by name, given its `current` value."""
        return {self.option: self.value if self.key is None else {**(current or {}), self.key: self.value}}


def parse_grid(vary: Mapping[str, Any] | None) -> list[tuple[GridValue, ...]]:
    """Return every combination of the values in `vary`; the last option changes fastest. No option gives [()]."""
    axes: dict[tuple[str, str, str | None], list[GridValue]] = {}
    for name, values in (vary or {}).items():
        target = _resolve_option(name)
        if target in axes:
            raise InputError(f"--vary {axes[target][0].name} and --vary {name} name the same option")
        if isinstance(values, str):
            values = [parse_setting_value(text.strip()) for text in values.split(",")]
        if not isinstance(values, list | tuple) or len({repr(value) for value in values}) < max(len(values), 2):
            raise InputError(f"--vary {name} needs two or more different values, as in learning_rate=0.001,0.003")
        axes[target] = [GridValue(name, *target, value) for value in values]
        for grid_value in axes[target]:
            _validate_value_type(grid_value)
    return list(product(*axes.values()))


def _resolve_option(name: str) -> tuple[str, str, str | None]:
    """Return the stage, option and key of `name`, which is OPTION, STAGE.OPTION or student-arg.NAME."""
    prefix, _, suffix = name.replace("-", "_").rpartition(".")
    if prefix == "student_arg" and suffix:
        return DISTILL, prefix, suffix
    for stage, settings in _STAGE_SETTINGS.items():
        if prefix not in ("", stage.replace("-", "_")):
            continue
        if stage == DISTILL and suffix in _RESERVED_OPTIONS:
            raise InputError(f"--vary {name}: compare varies that itself; see --methods, --student and --seeds")
        if suffix in {entry.name for entry in fields(settings)} - _FIXED_OPTIONS:
            return stage, suffix, None
        if any(entry.name == suffix for group in getattr(settings, "recipe_values", ()) for entry in fields(group)):
            return stage, "set", suffix
    if suffix in _FIXED_OPTIONS | {entry.name for entry in fields(ImportSettings)}:
        raise InputError(f"--vary {name}: all variants share the task, the store and the imported shapes")
    raise InputError(
        f"--vary {name} is not an option or a --set value of {', '.join(_STAGE_SETTINGS)}, nor student-arg.NAME. "
        "`v2g STAGE --help` lists them."
    )


def _validate_value_type(grid_value: GridValue) -> None:
    if grid_value.key is not None:
        return
    option_type = next(
        entry.type for entry in fields(_STAGE_SETTINGS[grid_value.stage]) if entry.name == grid_value.option
    )
    accepted_types, value = get_args(option_type) or (option_type,), grid_value.value
    if type(value) not in accepted_types and not (type(value) is int and float in accepted_types):
        raise InputError(f"--vary {grid_value.name}: {value!r} is not a value of that option")


def apply_to_settings(settings: DistillSettings, grid_values: Sequence[GridValue]) -> DistillSettings:
    """Return `settings` with the `grid_values` that are options of `distill`."""
    for grid_value in grid_values:
        if not grid_value.is_upstream:
            settings = replace(settings, **grid_value.make_override(getattr(settings, grid_value.option)))
    return settings


def apply_to_run(
    run: StageRun, shapes: Artifact, settings: DistillSettings, grid_values: Sequence[GridValue]
) -> StageRun:
    """Return a run that builds the views and the teacher of `settings` with the upstream `grid_values`.

    The other options come from the input's views and the --config tables.
    """
    upstream_values = [grid_value for grid_value in grid_values if grid_value.is_upstream]
    if not upstream_values:
        return run
    if teacher := find_input_teacher(run, shapes):
        raise InputError(
            f"--vary {upstream_values[0].name} needs a new teacher for each value, but the input has {teacher.name}. "
            "Pass shapes or views, and give the teacher's options in a [train-teacher] table of --config."
        )
    varied_run, tables = copy.copy(run), {stage: dict(table) for stage, table in run.stage_options.items()}
    stages = {grid_value.stage for grid_value in upstream_values}
    if RENDER in stages and (views := run.find_input("views", shapes)):
        varied_run.inputs, tables[RENDER] = StageInputs([shapes]), dict(views.settings)
    # Any table turns off the default of a frozen teacher for --task partseg, so that default is made explicit.
    if TRAIN_TEACHER in stages and not tables.get(TRAIN_TEACHER):
        is_kind_varied = any(grid_value.option == "teacher" for grid_value in upstream_values)
        tables[TRAIN_TEACHER] = {"frozen": make_teacher_settings(run, settings).frozen and not is_kind_varied}
    for grid_value in upstream_values:
        table = tables.setdefault(grid_value.stage, {})
        table |= grid_value.make_override(table.get(grid_value.option))
    varied_run.stage_options = tables
    return varied_run
