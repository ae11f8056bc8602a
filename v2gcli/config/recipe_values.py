"""The values that a recipe sets, and the rows of recipe tables. `--set NAME=VALUE` overrides any value."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum, auto
from typing import Any, Self

from v2gcli.config.fields import SettingSpec, ValidatedSettings, Value, declare_setting
from v2gcli.errors import InputError

GRID_SIDE = 45


def declare_added_setting(default: Value, help: str, **spec_options: Any) -> Value:
    """Declare a value that is hashed only when it differs from `default`, so that existing cache keys stay valid."""
    return field(default=default, metadata={"declared": SettingSpec(help, **spec_options), "added": True})


@dataclass(frozen=True, kw_only=True)
class RecipeValues(ValidatedSettings):
    @staticmethod
    def format_option_name(name: str) -> str:
        return f"--set {name}"

    @classmethod
    def validate_override(cls, name: str, value: Any) -> None:
        """Raise `InputError` unless `value` has the type and the range of the field `name`."""
        entry = cls.__dataclass_fields__[name]
        if type(value) is not entry.type and (type(value), entry.type) != (int, float):
            raise InputError(f"--set {name} takes {getattr(entry.type, '__name__', '')} values, not {value!r}")
        entry.metadata["declared"].validate_value(cls.format_option_name(name), value)

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with the `overrides` that name a field of this class; ignore the others."""
        values = {name: value for name, value in overrides.items() if name in self.__dataclass_fields__}
        for name, value in values.items():
            self.validate_override(name, value)
        return replace(self, **values)

    def get_cache_key_values(self) -> dict[str, Any]:
        defaults = {entry.name: entry.default for entry in fields(self) if entry.metadata.get("added")}
        return {
            name: value
            for name, value in super().get_cache_key_values().items()
            if (name, value) not in defaults.items()
        }


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RecipeValues):
    """The optimiser, its schedule and the augmentations, which are disabled at their defaults."""

    epochs: int = declare_setting(100, "Passes over the labelled training shapes.", low=0)
    batch_size: int = declare_setting(32, "Shapes per step, over all processes.", low=2)
    optimizer: str = declare_setting("adamw", "SGD has momentum 0.9.", choices=("adamw", "adam", "sgd"))
    learning_rate: float = declare_setting(1e-3, "The peak learning rate.", low=0)
    schedule: str = declare_setting(
        "cosine", "step multiplies by 0.7 every ten epochs.", choices=("cosine", "step", "flat")
    )
    final_rate: float = declare_setting(0.01, "The final learning rate, as a fraction of the peak.", low=0, high=1)
    warmup: float = declare_setting(0.0, "Learning-rate warm-up, as a fraction of the run.", low=0, high=0.5)
    weight_decay: float = declare_setting(0.0, "AdamW does not decay biases and norms.", low=0)
    smoothing: float = declare_setting(0.2, "Label smoothing.", low=0, high=1)
    point_share: float = declare_setting(
        1.0, "The fraction of a shape's points that a student sees per step.", low=0.05, high=1
    )
    refit_penalty: float = declare_added_setting(
        0.0, "A classifier's last layer is fitted again by ridge regression; 0 is off.", low=0
    )
    head_penalty: float = declare_added_setting(
        0.0, "A classifier's head starts from a ridge regression on the frozen encoder; 0 is off.", low=0
    )
    copies: int = declare_added_setting(
        0, "The maximum number of precomputed augmented samples.", low=0, high=1_000_000
    )
    copy_share: float = declare_added_setting(
        0.0, "The augmented samples' fraction of a batch's labelled shapes.", low=0, high=0.95
    )
    calibration_share: float = declare_added_setting(
        0.0,
        "Without a validation split, a classifier calibrates on this fraction of its labels; 0 is off.",
        low=0,
        high=0.5,
    )
    mirror: bool = declare_added_setting(False, "Flip shapes left to right, at random.")
    stretch: float = declare_added_setting(1.0, "Each axis is scaled by 1/stretch to stretch.", low=1)
    rotate: str = declare_added_setting("none", "Random rotations.", choices=("none", "up", "any"))
    scans: float = declare_added_setting(
        0.0, "Scan simulation, as a multiple of the default fraction of corrupted shapes.", low=0, high=4
    )
    principal_axes: bool = declare_added_setting(False, "A classifier aligns shapes to their principal axes.")
    align_heading: bool = declare_added_setting(
        False, "A classifier turns shapes about the up axis to their widest direction. Unless set, it is chosen."
    )
    shift: float = declare_added_setting(0.0, "The maximum translation along each axis.", low=0)


def compute_logit_scale(smoothing: float) -> float:
    """Return the factor that compensates a student's logits for label `smoothing`, for ensembling with a teacher."""
    return 1 + 2.5 * smoothing


@dataclass(frozen=True, kw_only=True)
class TeacherConfig(RecipeValues):
    """The training of an image network."""

    views_per_step: int = declare_setting(16, "At most this many of a shape's views per step, drawn at random.", low=1)
    head_rate: float = declare_setting(1.0, "The new layers' learning rate, as a multiple of the backbone's.", low=0)
    frozen_stride: int = declare_setting(0, "Pretrained layers down to this stride are frozen.", low=0)
    from_autoencoder: bool = declare_setting(False, "A segmenting teacher starts from the image auto-encoder.")
    readout: bool = declare_setting(
        False, "A classifier ends by fitting a linear probe on its concatenated view features."
    )


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(RecipeValues):
    """The probe teacher: a frozen backbone, and kernel ridge regression on its features."""

    most_views: int = declare_setting(8, "With more views than this, every second or third is used.", low=1)
    picture_size: int = declare_setting(112, "Larger images are resized to this.", low=32, high=1024)
    xrays: bool = declare_added_setting(False, "Use six density projections (X-rays) of the points, beside the views.")
    ridge_penalty: float = declare_setting(0.01, "The regression's penalty.", low=1e-6)
    landmarks: int = declare_setting(
        3072, "At most this many training shapes span the kernel (Nyström).", low=2, high=16_384
    )


@dataclass(frozen=True, kw_only=True)
class DistillConfig(RecipeValues):
    """The distillation losses."""

    task_weight: float = declare_setting(0.1, "The task loss's weight beside the teacher's losses.", low=0)
    logit_weight: float = declare_setting(0.0, "The weight of the teacher's class scores.", low=0)
    temperature: float = declare_setting(4.0, "Softens both networks' class scores.", low=0.1)
    logit_smoothing: float = declare_setting(0.0, "Label smoothing for the teacher's class scores.", low=0, high=1)
    standardise: bool = declare_setting(False, "Give each target channel zero mean and unit variance.")
    random_view: bool = declare_setting(False, "Learn from one random view per step.")
    feature_weight: float = declare_added_setting(
        1.0, "The weight of the teacher embeddings that --method matches.", low=0
    )
    shape_weight: float = declare_added_setting(
        0.0, "For vafp, the weight of the global embedding beside the view embeddings.", low=0
    )
    point_weight: float = declare_added_setting(
        0.0, "For vafp on parts, the weight of the per-point embeddings.", low=0
    )
    components: int = declare_added_setting(
        0, "Regress this many principal components of the teacher embeddings; 0 matches all channels.", low=0
    )


@dataclass(frozen=True, kw_only=True)
class UnlabelledConfig(RecipeValues):
    """Semi-supervised training."""

    unlabelled_share: float = declare_setting(
        0.5, "The fraction of each batch that is unlabelled.", low=0.05, high=0.95
    )
    rounds: int = declare_setting(0, "Rounds of pseudo-labelling; 0 leaves them to the teacher.", low=0, high=20)
    labelled_phase: float = declare_setting(0.3, "The fraction of the run before the first round.", low=0, high=0.95)


@dataclass(frozen=True, kw_only=True)
class PretextConfig(RecipeValues):
    """The losses of Primitive3D's Eq. 2-4."""

    instance_weight: float = declare_setting(0.05, "The instance loss's weight (alpha).", low=0)
    recon_weight: float = declare_setting(0.2, "The reconstruction loss's weight (beta).", low=0)
    grid_side: int = declare_setting(GRID_SIDE, "A reconstruction has this many points, squared.", low=2, high=256)
    code_width: int = declare_added_setting(
        0, "The decoder reads this many channels of the global embedding; 0 for all.", low=0
    )
    teacher_weight: float = declare_added_setting(
        1.0, "The weight of the loss on the frozen teacher's features.", low=0
    )


class When(StrEnum):
    """The conditions under which an `Override` applies."""

    FAST = auto()  # --recipe fast, and --recipe best, which extends it
    BEST = auto()
    PAPER = auto()
    CLS = auto()  # each task has a member of its name
    PARTSEG = auto()
    RECON = auto()
    PRETRAIN = auto()
    LARGE = auto()  # at least LARGE_DATASET_SIZE training shapes
    UNLABELLED = auto()  # at least as many unlabelled shapes as labelled ones
    ANY_POSE = auto()  # --rotate any, in training or at import
    CROPS = auto()  # the shapes are crops of large clouds
    KEEP_SIZE = auto()  # the size or an attribute is an input
    INIT = auto()  # --init MODEL
    PRETRAINED = auto()  # --init pretrained
    SCRATCH = auto()  # --no-pretrained
    TEACHER_TARGETS = auto()  # pretrain --tasks teacher


@dataclass(frozen=True)
class EpochBudget:
    """An epoch count that depends on the training set's size, so that about `total_samples` samples are processed."""

    total_samples: int
    min_epochs: int
    max_epochs: int

    def compute_epoch_count(self, train_count: int) -> int:
        return max(self.min_epochs, min(self.max_epochs, round(self.total_samples / max(train_count, 1))))


_GROUP_BY_VALUE_NAME = {entry.name: group for group in RecipeValues.__subclasses__() for entry in fields(group)}


class Override:
    """One row of a recipe table. An undeclared name or an invalid value raises when the row is created.

    Args:
        conditions: the row applies if all of them hold.
        values: fields of any `RecipeValues` class. `epochs` may be an `EpochBudget`, and `arguments` holds keyword
            arguments for the student's constructor.
    """

    def __init__(self, *conditions: When, **values: Any) -> None:
        self.conditions, self.values = frozenset(map(When, conditions)), values
        for name, value in values.items():
            if name == "arguments" or (name == "epochs" and isinstance(value, EpochBudget)):
                continue
            if name not in _GROUP_BY_VALUE_NAME:
                raise TypeError(f"no RecipeValues class declares {name!r}")
            _GROUP_BY_VALUE_NAME[name].validate_override(name, value)


RecipeTable = Sequence[Override]


def merge_matching_overrides(table: RecipeTable, conditions: Collection[When]) -> dict[str, Any]:
    """Merge the values of the rows whose conditions all hold. A later row takes precedence."""
    return {name: value for row in table if row.conditions.issubset(conditions) for name, value in row.values.items()}
