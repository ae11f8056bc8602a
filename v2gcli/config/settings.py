"""The settings of the data, training, evaluation and curation commands."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from v2gcli.config.fields import InputPath, ValidatedSettings, declare_setting
from v2gcli.config.recipe_values import (
    DistillConfig,
    ProbeConfig,
    RecipeValues,
    TeacherConfig,
    TrainConfig,
    UnlabelledConfig,
)
from v2gcli.config.registry import METHODS, STUDENTS, TASKS
from v2gcli.errors import InputError

AXES = ("x", "y", "z")
AUTO, ATTRIBUTES_NONE = "auto", "none"
ATTRIBUTES = ("intensity", "colour", "normal")
GROUND_MODES = ("auto", "keep", "remove")
VIEW_COUNTS = (12, 16, 6, 4)
MAX_SEED = 2**32 - 1
STUDENT_CHOICES_HELP = f"{', '.join(STUDENTS)}, or your own package.module:Class"
TRUSTED_STUDENT_HELP = "Allow this package.module:Class to be imported, for a model that uses it."


@dataclass(frozen=True, kw_only=True)
class StageSettings(ValidatedSettings):
    artifacts: InputPath | None = declare_setting(
        None, "The store. [default: $V2G_ARTIFACTS, else ./artifacts]", hashed=False, metavar="DIRECTORY"
    )
    threads: int | None = declare_setting(
        None, "CPU threads. [default: $OMP_NUM_THREADS, else all cores]", low=1, hashed=False
    )
    scheduler: str | None = declare_setting(
        None, "Run data stages on this Dask cluster, which must share the file system.", hashed=False, metavar="ADDRESS"
    )
    force: bool = declare_setting(False, "Build this stage again, even if it is cached.", hashed=False)


COLUMN_OPTIONS = ("file_column", "label_column", "split_column", "columns", "point_labels")
POINT_LABELS_AUTO, POINT_LABELS_NONE = "auto", "none"
COLUMN_METAVAR = "NAME|NUMBER"
COLUMN_HELP = "The label table's column of {}, by name or 1-based number. [default: detected]"
CLOUD_COLUMNS_METAVAR = "X,Y,Z"
CLOUD_COLUMNS_HELP = (
    "A text cloud's coordinate columns, by name or 1-based number: 4,5,6, or lon=2,lat=1,z=3 for degrees. "
    "Attributes may follow, as in 4,5,6,intensity=2. [default: detected]"
)


@dataclass(frozen=True, kw_only=True)
class DataSettings(StageSettings):
    """The settings of a stage whose input can be a label table or text clouds. Only the import hashes them."""

    file_column: str | None = declare_setting(None, COLUMN_HELP.format("files"), hashed=False, metavar=COLUMN_METAVAR)
    label_column: str | None = declare_setting(None, COLUMN_HELP.format("labels"), hashed=False, metavar=COLUMN_METAVAR)
    split_column: str | None = declare_setting(None, COLUMN_HELP.format("splits"), hashed=False, metavar=COLUMN_METAVAR)
    columns: str | None = declare_setting(None, CLOUD_COLUMNS_HELP, hashed=False, metavar=CLOUD_COLUMNS_METAVAR)
    point_labels: str | None = declare_setting(
        None,
        "The per-point field or column that holds part labels, by name or 1-based number; auto finds one named label, "
        "class or classification. [default: auto for --task partseg and for shapes with no classes, else none]",
        hashed=False,
        metavar="FIELD|auto|none",
    )

    def get_column_options(self) -> dict[str, Any]:
        """Return the column options that are set, as text."""
        return {name: str(value) for name in COLUMN_OPTIONS if (value := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(DataSettings):
    device: str = declare_setting("auto", "auto, cpu, cuda or cuda:N.", hashed=False)
    precision: str = declare_setting(
        "auto", "auto is bfloat16 where the hardware has it.", choices=("auto", "float32", "bfloat16")
    )


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(NetworkSettings):
    recipe: str = declare_setting(
        "fast",
        "A preset of training values: quick, most accurate, or as published.",
        choices=("fast", "best", "paper"),
        hashed=False,
    )
    epochs: int | None = declare_setting(
        None, "Passes over the training shapes. [default: the recipe's]", low=0, hashed=False
    )
    batch_size: int | None = declare_setting(None, "Shapes per step. [default: the recipe's]", low=2, hashed=False)
    rotate: str | None = declare_setting(
        None,
        "Rotate training shapes about the up axis, or into any pose. [default: as imported]",
        choices=("none", "up", "any"),
        hashed=False,
    )
    set: Mapping[str, Any] | None = declare_setting(
        None, "Change one of the recipe's values, such as learning_rate=0.01.", hashed=False
    )
    seed: int = declare_setting(0, "Seeds the weights, the order and the augmentation.", low=0, high=MAX_SEED)
    tensorboard: InputPath | None = declare_setting(
        None, "Log each epoch's losses and scores in a subdirectory of this one.", hashed=False, metavar="DIRECTORY"
    )
    # The groups of values that `set` can change.
    recipe_values: ClassVar[tuple[type[RecipeValues], ...]] = ()


@dataclass(frozen=True, kw_only=True)
class StudentSettings(TrainingSettings):
    student_arg: Mapping[str, Any] | None = declare_setting(None, "An argument for the student's constructor.")


MIN_POINTS, MAX_POINTS = 64, 65_536


@dataclass(frozen=True, kw_only=True)
class ImportSettings(DataSettings):
    points: int | None = declare_setting(
        None, "Points per shape. [default: 1024; 2048 for part-labelled layouts]", low=MIN_POINTS, high=MAX_POINTS
    )
    up: str | None = declare_setting(
        None, "The files' up axis. [default: the layout's, else y for glTF, else z]", choices=AXES
    )
    variant: str | None = declare_setting(
        None, "Which variant to read, where a directory holds several.", metavar="NAME"
    )
    sampler: str = declare_setting("builtin", "How points are sampled from a mesh.", choices=("builtin", "meshlab"))
    rotate: str = declare_setting("none", "any puts each shape in a random pose, once.", choices=("none", "any"))
    keep_strays: bool = declare_setting(False, "Keep outlier points and loose triangles, as published benchmarks do.")
    ground: str = declare_setting(
        "auto",
        "A ground or floor under a point cloud. auto keeps it here and, if these shapes have none, has a model remove "
        "it from its queries.",
        choices=GROUND_MODES,
    )
    skip_bad: bool = declare_setting(False, "Skip the files that cannot be read, and record them.")
    train_size: int | None = declare_setting(
        None, "Keep this many training shapes, balanced by class.", low=2, hashed=False
    )
    val_fraction: float = declare_setting(
        0.0, "Hold this fraction of the training shapes out, for validation.", low=0, high=0.9, hashed=False
    )
    seed: int = declare_setting(0, "Seeds --train-size and --rotate.", low=0, high=MAX_SEED, hashed=False)

    @classmethod
    def from_stored(cls, stored_settings: Mapping[str, Any]) -> "ImportSettings":
        """Return the settings that index an import's sources again, given those in its manifest."""
        return cls(**{name: stored_settings[name] for name in ("variant", *COLUMN_OPTIONS) if name in stored_settings})


@dataclass(frozen=True, kw_only=True)
class VisibilitySettings(DataSettings):
    views: int | None = declare_setting(
        None, "Views per shape. [default: that of the input's views, else the layout's]", choices=VIEW_COUNTS
    )


@dataclass(frozen=True, kw_only=True)
class RenderSettings(DataSettings):
    views: int | None = declare_setting(
        None, "Views per shape. [default: 12; 16 for part-labelled layouts]", choices=VIEW_COUNTS
    )
    size: int = declare_setting(224, "Image size, in pixels.", low=32, high=1024)
    mode: str | None = declare_setting(
        None, "Render meshes, or the sampled points. [default: mesh, where there is one]", choices=("mesh", "points")
    )
    shading: str | None = declare_setting(
        None,
        "Lit grey, grey with depth, normals as colours, or a colour for each of the shape's axes. "
        "[default: axes for points rendered as a surface, else grey]",
        choices=("grey", "depth", "normals", "axes"),
    )
    splat: str = declare_setting(
        "surface", "Render points as a blended surface, or as the paper's balls.", choices=("surface", "ball")
    )
    renderer: str = declare_setting("builtin", "The mesh renderer.", choices=("builtin", "pyrender"))
    frame: str = declare_setting(
        "stored",
        "Render shapes in the canonical (Z-up) frame, or aligned to their principal axes.",
        choices=("stored", "principal"),
    )

    def get_cache_key_values(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super().get_cache_key_values().items()
            if (name, value) != ("frame", "stored")
        }


def get_render_frame(settings: Mapping[str, Any]) -> str:
    """Return the frame in the stored `settings` of a views or visibility artifact."""
    return settings.get("frame", "stored")


INIT_PRETRAINED, INIT_NONE = "pretrained", "none"
UNLABELLED_REST, UNLABELLED_NONE = "rest", "none"
_DEFAULT_STUDENT_HELP = "[default: that of --init, else lean; pointnet with --recipe paper]"


@dataclass(frozen=True, kw_only=True)
class TeacherSettings(TrainingSettings):
    recipe_values = (TrainConfig, TeacherConfig, ProbeConfig)
    task: str = declare_setting("cls", "Classify shapes, segment parts or reconstruct images.", choices=tuple(TASKS))
    teacher: str | None = declare_setting(
        None,
        "probe fits a kernel ridge classifier on a frozen backbone; finetune trains the backbone; dense extracts "
        "frozen per-point features for --task partseg. [default: dense with --task partseg --frozen; probe for "
        "--task cls with no training option; else finetune]",
        choices=("probe", "finetune", "dense"),
        hashed=False,
    )
    backbone: str | None = declare_setting(None, "Any timm model. [default: the recipe's]", metavar="TIMM_NAME")
    pretrained: bool = declare_setting(True, "Start from the backbone's published weights.")
    weights: InputPath | None = declare_setting(
        None, "Take the backbone's weights from this safetensors file.", hashed=False, metavar="FILE"
    )
    frozen: bool = declare_setting(False, "Use the pretrained backbone as a feature extractor, with no classifier.")


@dataclass(frozen=True, kw_only=True)
class ExtractSettings(NetworkSettings):
    on: InputPath | None = declare_setting(
        None, "Extract the features of these shapes, not the teacher's own.", hashed=False, metavar="DATA"
    )


@dataclass(frozen=True, kw_only=True)
class StudentTaskSettings(StudentSettings):
    """The settings that `distill` and `compare` share."""

    recipe_values = (TrainConfig, DistillConfig, UnlabelledConfig)
    task: str | None = declare_setting(
        None, "The student's task. [default: its teacher's, else cls]", choices=tuple(TASKS)
    )
    task_weight: float | None = declare_setting(
        None, "The task loss's weight against distillation (Eq. 6). [default: the recipe's]", low=0, hashed=False
    )
    random_view: bool = declare_setting(False, "Learn from one random view per step.", hashed=False)
    init: InputPath | None = declare_setting(
        None,
        "Start from the packaged encoder, from scratch, or from this model's encoder. [default: pretrained for lean]",
        hashed=False,
        metavar="pretrained|none|MODEL",
    )
    unlabelled: InputPath | None = declare_setting(
        None,
        "Shapes to learn from without labels, beside the source's own; rest is those that --train-size left out, "
        "and none leaves out the source's own.",
        hashed=False,
        metavar="DATA|rest|none",
    )
    keep_size: bool | str = declare_setting(
        AUTO,
        "Give the classifier each shape's real size; --no-keep-size never does. With auto, it gets the size if "
        "cross-validation on the labels shows a clear gain.",
        choices=(AUTO, True, False),
    )
    attributes: str = declare_setting(
        AUTO,
        "The per-point attributes that the classifier reads. auto is those that every file has, and that give a clear "
        "gain in cross-validation.",
        metavar=f"{AUTO}|{ATTRIBUTES_NONE}|{','.join(ATTRIBUTES)}",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        is_text = isinstance(self.attributes, str)
        names = self.attributes.replace(",", " ").split() if is_text else list(self.attributes)
        if names not in ([AUTO], [ATTRIBUTES_NONE]):
            if not names or not set(names) <= set(ATTRIBUTES):
                raise InputError(
                    f"--attributes must be auto, none, or some of {', '.join(ATTRIBUTES)}; not {self.attributes!r}"
                )
            names = [name for name in ATTRIBUTES if name in names]
        object.__setattr__(self, "attributes", ",".join(names))

    def list_required_inputs(self) -> list[str]:
        """Return the classifier's inputs that these settings name: `size`, and attributes."""
        return ["size"] * (self.keep_size is True) + [name for name in ATTRIBUTES if name in self.attributes]


@dataclass(frozen=True, kw_only=True)
class DistillSettings(StudentTaskSettings):
    student: str | None = declare_setting(None, f"{STUDENT_CHOICES_HELP}. {_DEFAULT_STUDENT_HELP}", metavar="NAME")
    method: str = declare_setting(
        "vafp", "The distillation method; none is the baseline, with no teacher.", choices=tuple(METHODS)
    )


@dataclass(frozen=True, kw_only=True)
class CompareSettings(StudentTaskSettings):
    student: tuple[str, ...] = declare_setting(
        (), f"One or more of {STUDENT_CHOICES_HELP}. {_DEFAULT_STUDENT_HELP}", metavar="NAME,..."
    )
    methods: tuple[str, ...] = declare_setting(
        ("none", "vafp"), "Gains are over none, or without it the first.", choices=tuple(METHODS)
    )
    vary: Mapping[str, Any] | None = declare_setting(
        None,
        "Compare these values on the validation shapes; repeat it for a grid. NAME is an option or --set value of "
        "distill, render or train-teacher (the first that has it, unless written STAGE.NAME), or student-arg.NAME.",
        metavar="NAME=A,B,C",
    )
    seeds: int = declare_setting(3, "Runs of each method, counting up from --seed.", low=1, high=100)
    split: str | None = declare_setting(
        None, "The shapes to score. [default: val where there is one, else test]", choices=("val", "test")
    )


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(NetworkSettings):
    """The settings of the stages that run a trained model."""

    student: str | None = declare_setting(None, TRUSTED_STUDENT_HELP, hashed=False, metavar="NAME")


@dataclass(frozen=True, kw_only=True)
class EvalSettings(ScoringSettings):
    on: InputPath | None = declare_setting(
        None, "Score these shapes, not the model's own.", hashed=False, metavar="DATA"
    )
    with_teacher: bool = declare_setting(False, "Score the ensemble of the student and its teacher.")
    turn: bool = declare_setting(
        True, "Try other poses of shapes that seem not to be upright, as `predict` does without --up."
    )
    robustness: bool = declare_setting(False, "Also score a classifier on noisy, partial, sparse and rotated samples.")
    split: str | None = declare_setting(
        None,
        "The shapes to score. [default: test; for --on data with no test split of its own, all that are new]",
        choices=("train", "val", "test", "all"),
    )


MAX_SUGGESTIONS = 5000
MAX_MATCHES = 1000
_FORCE_HELP = "Replace --out even if v2g did not write it. An input is never replaced."


@dataclass(frozen=True, kw_only=True)
class CurationSettings(NetworkSettings):
    up: str | None = declare_setting(None, "The files' up axis. [default: as for import]", choices=AXES)
    backbone: str | None = declare_setting(None, "Any timm model. [default: the probe teacher's]", metavar="TIMM_NAME")
    weights: InputPath | None = declare_setting(
        None, "Take the backbone's weights from this safetensors file.", metavar="FILE"
    )
    force: bool = declare_setting(False, _FORCE_HELP)


@dataclass(frozen=True, kw_only=True)
class SuggestSettings(CurationSettings):
    count: int = declare_setting(100, "How many shapes to label next.", low=1, high=MAX_SUGGESTIONS)
    seed: int = declare_setting(0, "Seeds the choice.", low=0, high=MAX_SEED)
    out: InputPath | None = declare_setting(
        None, "A page to label them on, or a table to fill in.", metavar="FILE.html|FILE.csv"
    )


@dataclass(frozen=True, kw_only=True)
class AuditSettings(CurationSettings):
    out: InputPath | None = declare_setting(
        None, "A page to correct the labels on, or a table of the findings.", metavar="FILE.html|FILE.csv"
    )


@dataclass(frozen=True, kw_only=True)
class SimilarSettings(CurationSettings):
    top_k: int = declare_setting(5, "Matches for each file.", low=1, high=MAX_MATCHES)
    model: InputPath | None = declare_setting(None, "Compare shapes by this trained model's outputs.", metavar="MODEL")
    student: str | None = declare_setting(None, TRUSTED_STUDENT_HELP, metavar="NAME")
    keep_size: bool = declare_setting(False, "Match real size too. All the files must be in one unit.")
    where: Mapping[str, Any] | None = declare_setting(
        None, "Match only shapes with this cell in the library's label table. Repeatable.", metavar="COLUMN=VALUE"
    )
    out: InputPath | None = declare_setting(
        None, "A page that draws the matches, or a table.", metavar="FILE.html|FILE.csv"
    )


@dataclass(frozen=True, kw_only=True)
class ReportSettings(StageSettings):
    out: InputPath = declare_setting("report.html", "The page.", metavar="FILE.html")
    force: bool = declare_setting(False, _FORCE_HELP)


def get_default_thread_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdigit() and int(requested) > 0:
        return int(requested)
    return _count_cpu_cores()


def _count_cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
