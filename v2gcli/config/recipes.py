"""The recipe tables of teachers and students, and their resolution into training configurations.

Precedence, lowest first: the defaults in recipe_values.py, the matching rows here, the matching rows of the student's
`StudentSpec`, `--set`, and dedicated flags such as `--epochs`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from v2gcli.config.fields import format_flag
from v2gcli.config.recipe_values import (
    DistillConfig,
    EpochBudget,
    Override,
    ProbeConfig,
    RecipeTable,
    TeacherConfig,
    TrainConfig,
    UnlabelledConfig,
    When,
    merge_matching_overrides,
)
from v2gcli.config.registry import METHODS, STUDENTS, TASKS
from v2gcli.config.settings import (
    INIT_NONE,
    INIT_PRETRAINED,
    DistillSettings,
    StudentSettings,
    TeacherSettings,
    TrainingSettings,
)
from v2gcli.errors import InputError

PROBE_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
MOBILENET_BACKBONE = "mobilenetv2_100.ra_in1k"
VGG_BACKBONE = "vgg11_bn.tv_in1k"
LARGE_DATASET_SIZE = 4800
BEST_EPOCH_MULTIPLIER = 3  # --recipe best multiplies an EpochBudget's epoch count by this

# fmt: off
TEACHER_RECIPES = (
    Override(When.FAST,
             epochs=EpochBudget(9_600, 3, 20), batch_size=16, learning_rate=2e-3, warmup=0.1, weight_decay=0.05,
             stretch=1.25, shift=0.08, mirror=True, views_per_step=2, frozen_stride=4),
    Override(When.FAST, When.SCRATCH, learning_rate=3e-3, frozen_stride=0),
    Override(When.FAST, When.CLS,
             epochs=EpochBudget(16_800, 3, 20), views_per_step=3, readout=True, xrays=True, calibration_share=0.1),
    Override(When.FAST, When.PARTSEG, mirror=False),  # part labels may distinguish left from right
    Override(When.BEST, landmarks=8192),
    Override(When.PAPER,
             epochs=128, batch_size=32, optimizer="adam", learning_rate=1e-4, weight_decay=1e-5, views_per_step=1),
    Override(When.PAPER, When.CLS, batch_size=8, views_per_step=16),
    Override(When.PAPER, When.PARTSEG, from_autoencoder=True),
)

STUDENT_RECIPES = (
    Override(When.FAST,
             epochs=EpochBudget(20_000, 20, 100), batch_size=16, learning_rate=2e-3, warmup=0.05, weight_decay=0.05,
             smoothing=0.0, stretch=1.2, shift=0.05, task_weight=1.0, standardise=True),
    Override(When.FAST, When.RECON, learning_rate=5e-4),
    Override(When.FAST, When.PARTSEG, components=128, feature_weight=0.1, point_weight=0.5),
    Override(When.FAST, When.PARTSEG, When.CROPS, rotate="up", mirror=True),  # a scene has no front
    Override(When.FAST, When.PARTSEG, When.UNLABELLED, point_weight=2.0),
    Override(When.FAST, When.CLS,
             smoothing=0.2, temperature=2.0, components=256, feature_weight=2.0, shape_weight=8.0, logit_weight=0.5,
             refit_penalty=0.3, scans=1.0, calibration_share=0.1, unlabelled_share=0.75, rounds=1, labelled_phase=0.35),
    # With many labels or pseudo-labels the student can outperform its teacher, so distillation has less weight.
    Override(When.FAST, When.CLS, When.UNLABELLED, logit_weight=0.0, feature_weight=0.5, shape_weight=2.0),
    Override(When.FAST, When.CLS, When.LARGE, logit_weight=0.0, feature_weight=0.5, shape_weight=2.0),
    Override(When.FAST, When.CLS, When.ANY_POSE, principal_axes=True),
    # The teacher's images carry no scale, and random scaling would change the size that the student reads.
    Override(When.FAST, When.KEEP_SIZE, logit_weight=0.0, stretch=1.0),
    Override(When.PAPER, optimizer="sgd", learning_rate=0.1, stretch=1.5, shift=0.2),
    Override(When.PAPER, When.INIT, learning_rate=0.01),
    Override(When.PAPER, When.CLS, epochs=350, batch_size=24, weight_decay=5e-4),
    Override(When.PAPER, When.CLS, When.INIT, epochs=250, batch_size=32, weight_decay=1e-4),
    Override(When.PAPER, When.PARTSEG, epochs=200, weight_decay=1e-4, stretch=1.2, shift=0.1),
    Override(When.PAPER, When.RECON,
             epochs=330, batch_size=16, optimizer="adam", learning_rate=1e-4, schedule="flat", weight_decay=1e-6,
             stretch=1.0, shift=0.0),
)
# fmt: on

# The choices of --teacher, and `frozen`: the plain feature extractor that --frozen gives where it is not `dense`.
TeacherKind = Literal["probe", "finetune", "dense", "frozen"]
_PROBE_VALUE_NAMES = {entry.name for entry in fields(ProbeConfig)}


@dataclass(frozen=True)
class StudentRecipe:
    training: TrainConfig
    distillation: DistillConfig
    unlabelled: UnlabelledConfig


def collect_recipe_conditions(
    settings: TrainingSettings, task: str, extra_conditions: Mapping[When, bool]
) -> set[When]:
    """Return the conditions of `settings.recipe` and `task`, and the `extra_conditions` that are true."""
    recipes = {When.FAST, When.BEST} if settings.recipe == "best" else {When(settings.recipe)}
    return {*recipes, When(task), *(condition for condition, is_true in extra_conditions.items() if is_true)}


def resolve_recipe_values(
    table: RecipeTable, student: str | None, conditions: set[When], train_count: int
) -> dict[str, Any]:
    """Merge the matching rows of `table` and of `student`, and convert an `EpochBudget` to an epoch count."""
    values = merge_matching_overrides([*table, *_get_student_overrides(student)], conditions)
    if isinstance(budget := values["epochs"], EpochBudget):
        multiplier = BEST_EPOCH_MULTIPLIER if When.BEST in conditions else 1
        values["epochs"] = budget.compute_epoch_count(train_count) * multiplier
    return values


def _get_student_overrides(student: str | None) -> RecipeTable:
    return STUDENTS[student].recipe if student in STUDENTS else ()


def collect_overrides(settings: TrainingSettings, rotated: bool) -> dict[str, Any]:
    """Return the user's overrides of recipe values. `rotated` (shapes imported in any pose) implies --rotate any."""
    names = [entry.name for group in settings.recipe_values for entry in fields(group)]
    set_values = {name.replace("-", "_"): value for name, value in (settings.set or {}).items()}
    if unknown := sorted(set_values.keys() - set(names)):
        raise InputError(f"--set {unknown[0]}: this stage's recipe has no such value. It has {', '.join(names)}.")
    flags = {name: getattr(settings, name, None) for name in names}
    flag_values = {name: value for name, value in flags.items() if value is not None and value is not False}
    return ({"rotate": "any"} if rotated else {}) | set_values | flag_values


def resolve_student_arguments(settings: StudentSettings, student: str, task: str) -> dict[str, Any]:
    """Return the student's constructor arguments: the recipe's, overridden by --student-arg."""
    values = merge_matching_overrides(_get_student_overrides(student), collect_recipe_conditions(settings, task, {}))
    return values.get("arguments", {}) | dict(settings.student_arg or {})


def resolve_student_recipe(
    settings: DistillSettings, train_count: int, rotated: bool, unlabelled_count: int = 0, *, is_cropped: bool = False
) -> StudentRecipe:
    """Resolve the recipe of `settings`, whose `student` and `task` must be set.

    Args:
        train_count: the number of training samples of the task.
        rotated: whether the shapes were imported in random poses.
        unlabelled_count: the number of additional unlabelled samples.
        is_cropped: whether the samples are crops of large clouds.
    """
    assert settings.task is not None
    overrides = collect_overrides(settings, rotated)
    extra_conditions = {
        When.ANY_POSE: overrides.get("rotate") == "any",
        When.CROPS: is_cropped,
        When.LARGE: train_count >= LARGE_DATASET_SIZE,
        When.UNLABELLED: unlabelled_count >= train_count,
        When.KEEP_SIZE: bool(settings.list_required_inputs()),
        When.INIT: settings.init not in (None, INIT_PRETRAINED, INIT_NONE),
        When.PRETRAINED: settings.init == INIT_PRETRAINED,
    }
    conditions = collect_recipe_conditions(settings, settings.task, extra_conditions)
    values = resolve_recipe_values(STUDENT_RECIPES, settings.student, conditions, train_count)
    if METHODS[settings.method].needs_logits:
        values["logit_weight"] = values.get("logit_weight") or 1.0
    values |= overrides
    unlabelled = UnlabelledConfig().apply_overrides(values)
    if 0 < unlabelled_count < train_count:  # a small unlabelled set gets a proportionally smaller part of each batch
        fraction = max(unlabelled.unlabelled_share * unlabelled_count / train_count, 0.05)
        unlabelled = replace(unlabelled, unlabelled_share=round(fraction, 3))
    return StudentRecipe(TrainConfig().apply_overrides(values), DistillConfig().apply_overrides(values), unlabelled)


def resolve_teacher_kind(settings: TeacherSettings) -> TeacherKind:
    """Return the kind that --teacher names or, without it, the first that no other option contradicts."""
    conflicts = _find_teacher_conflicts(settings)
    for kind, options in conflicts.items():
        if kind == settings.teacher and options:
            raise InputError(f"--teacher {kind} cannot be combined with {' or '.join(options)}")
        if kind == settings.teacher:
            return kind
    if settings.frozen:
        return "dense" if TASKS[settings.task].predicts_parts and settings.recipe != "paper" else "frozen"
    return "finetune" if conflicts["probe"] else "probe"


def _find_teacher_conflicts(settings: TeacherSettings) -> dict[TeacherKind, list[str]]:
    """For each choice of --teacher, list the options in `settings` that contradict it."""
    task, overrides = TASKS[settings.task], collect_overrides(settings, False)
    options = {
        name: f"--set {name}" if getattr(settings, name, None) is None else f"{format_flag(name)} {value}"
        for name, value in overrides.items()
    }
    probe_options = [options[name] for name in options if name in _PROBE_VALUE_NAMES]
    training_options = [
        options[name]
        for name, value in overrides.items()
        if name not in _PROBE_VALUE_NAMES and (name, value) != ("rotate", "any")
    ]
    needs_training = ["--recipe paper"] * (settings.recipe == "paper") + ["--no-pretrained"] * (not settings.pretrained)
    frozen, wrong_task = ["--frozen"] * settings.frozen, f"--task {settings.task}"
    return {
        "probe": [wrong_task] * (not task.predicts_class) + frozen + needs_training + training_options,
        "finetune": frozen + probe_options,
        "dense": [f"{wrong_task} (it needs --task partseg)"] * (not task.predicts_parts)
        + needs_training
        + [*options.values()],
    }


def is_probe_teacher(settings: TeacherSettings) -> bool:
    """Whether the teacher is a frozen backbone with a kernel ridge classifier."""
    return resolve_teacher_kind(settings) == "probe"


def get_default_backbone(settings: TeacherSettings) -> str:
    if resolve_teacher_kind(settings) in ("probe", "dense") and settings.weights is None:
        return PROBE_BACKBONE
    is_paper_single_view = settings.recipe == "paper" and not TASKS[settings.task].predicts_class
    return VGG_BACKBONE if is_paper_single_view else MOBILENET_BACKBONE


def resolve_teacher_recipe(
    settings: TeacherSettings, train_count: int, rotated: bool
) -> tuple[TrainConfig, TeacherConfig, ProbeConfig]:
    """Resolve a teacher's recipe. `train_count` and `rotated` are as for `resolve_student_recipe`."""
    conditions = collect_recipe_conditions(settings, settings.task, {When.SCRATCH: not settings.pretrained})
    overrides, kind = collect_overrides(settings, rotated), resolve_teacher_kind(settings)
    if kind != "probe" and (unused := overrides.keys() & _PROBE_VALUE_NAMES):
        raise InputError(f"--set {min(unused)} is for --teacher probe, and these options select a {kind} teacher")
    values = resolve_recipe_values(TEACHER_RECIPES, None, conditions, train_count) | overrides
    return (
        TrainConfig().apply_overrides(values),
        TeacherConfig().apply_overrides(values),
        ProbeConfig().apply_overrides(values),
    )
