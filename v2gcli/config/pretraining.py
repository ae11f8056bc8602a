"""The settings and recipes of Primitive3D's stages: `gen-primitives`, `pretrain`, `prune` and `eval-svm`."""

import math
import re
from dataclasses import dataclass

from v2gcli.config.fields import InputPath, declare_setting
from v2gcli.config.recipe_values import GRID_SIDE, EpochBudget, Override, PretextConfig, TrainConfig, When
from v2gcli.config.recipes import collect_overrides, collect_recipe_conditions, resolve_recipe_values
from v2gcli.config.settings import MAX_POINTS, MAX_SEED, MIN_POINTS, ScoringSettings, StageSettings, StudentSettings
from v2gcli.errors import InputError

MAX_LEAVES = 32
MAX_OBJECTS = 10_000_000


@dataclass(frozen=True, kw_only=True)
class PrimitiveSettings(StageSettings):
    count: int = declare_setting(150_000, "Objects.", low=1, high=MAX_OBJECTS)
    points: int = declare_setting(1024, "Points per object.", low=MIN_POINTS, high=MAX_POINTS)
    style: str = declare_setting(
        "random",
        "random joins primitives in random poses; manmade builds upright, symmetric assemblies.",
        choices=("random", "manmade"),
        hashed=False,
    )
    leaves: str = declare_setting(
        "1-6", "Primitives per object of --style random: a number or a range.", metavar="N|N-M"
    )
    ops: tuple[str, ...] = declare_setting(
        ("union",), "The operations that join them.", choices=("union", "intersection", "difference")
    )
    seed: int = declare_setting(0, "Object i depends only on this and i.", low=0, high=MAX_SEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.style != "random" and (self.leaves, self.ops) != (PrimitiveSettings.leaves, PrimitiveSettings.ops):
            raise InputError(f"--leaves and --ops apply only to --style random, not to --style {self.style}")

    def parse_leaf_range(self) -> tuple[int, int]:
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", str(self.leaves).strip())
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= MAX_LEAVES:
            raise InputError(f"--leaves must be a number or a rising range within 1-{MAX_LEAVES}, not {self.leaves!r}")
        return int(match[1]), int(match[2] or match[1])


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(StudentSettings):
    recipe_values = (TrainConfig, PretextConfig)
    student: str | None = declare_setting(
        None, "Any student of `distill`. [default: lean; dgcnn with --recipe paper]", metavar="NAME"
    )
    tasks: tuple[str, ...] = declare_setting(
        (),
        "What to learn. [default: type,instance,recon for primitives; else recon, with class if there are classes]",
        choices=("type", "instance", "recon", "class", "teacher"),
    )
    chamfer: str = declare_setting("augmented", "The reconstruction's distance.", choices=("augmented", "plain"))
    prune_to: InputPath | None = declare_setting(
        None, "Between epochs, drop the objects least similar to these shapes.", hashed=False, metavar="DATA"
    )
    prune_by: str = declare_setting(
        "mmd", "mmd is maximum mean discrepancy; random is the baseline.", choices=("mmd", "random"), hashed=False
    )
    keep_ratio: float = declare_setting(0.7, "The fraction that each pruning keeps.", low=0.01, high=1, hashed=False)
    min_size: int = declare_setting(10_000, "Pruning stops at this many objects.", low=2, hashed=False)


@dataclass(frozen=True, kw_only=True)
class PruneSettings(ScoringSettings):
    target: InputPath | None = declare_setting(None, "Keep the shapes most like these.", hashed=False, metavar="DATA")
    keep: int = declare_setting(10_000, "How many training shapes to keep.", low=1)
    by: str = declare_setting(
        "mmd", "mmd is maximum mean discrepancy; random is the baseline.", choices=("mmd", "random")
    )
    model: InputPath | None = declare_setting(
        None,
        "Rank with the features of the packaged encoder, or of this model. [default: the model in the input]",
        hashed=False,
        metavar="pretrained|MODEL",
    )
    seed: int = declare_setting(0, "Seeds --by random.", low=0, high=MAX_SEED)


@dataclass(frozen=True, kw_only=True)
class SvmSettings(ScoringSettings):
    on: InputPath | None = declare_setting(
        None, "The labelled shapes. [default: the model's own]", hashed=False, metavar="DATA"
    )
    split: str = declare_setting("test", "The shapes to score.", choices=("val", "test"))


PRETRAIN_RECIPES = (
    Override(optimizer="adam", smoothing=0.0),
    Override(When.FAST, epochs=EpochBudget(25_000, 5, 50), batch_size=16, warmup=0.03),
    Override(When.FAST, When.TEACHER_TARGETS, optimizer="adamw", weight_decay=0.03, scans=0.6),
    Override(When.PAPER, epochs=50, schedule="step", code_width=1024),
)


def resolve_pretrain_recipe(
    settings: PretrainSettings, train_count: int, points: int, rotated: bool
) -> tuple[TrainConfig, PretextConfig]:
    """Resolve the recipe for `train_count` clouds of `points` points, which are `rotated` if imported in any pose."""
    conditions = collect_recipe_conditions(settings, "pretrain", {When.TEACHER_TARGETS: "teacher" in settings.tasks})
    values = resolve_recipe_values(PRETRAIN_RECIPES, settings.student, conditions, train_count)
    if settings.recipe != "paper":  # a reconstruction has at most as many points as its input
        values["grid_side"] = min(math.isqrt(points), values.get("grid_side", GRID_SIDE))
    values |= collect_overrides(settings, rotated)
    return TrainConfig().apply_overrides(values), PretextConfig().apply_overrides(values)
