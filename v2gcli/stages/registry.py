"""The registry of stages, by command name."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from v2gcli.config.pretraining import PretrainSettings, PrimitiveSettings, PruneSettings, SvmSettings
from v2gcli.config.settings import (
    CompareSettings,
    DistillSettings,
    EvalSettings,
    ExtractSettings,
    ImportSettings,
    RenderSettings,
    StageSettings,
    TeacherSettings,
    VisibilitySettings,
)

if TYPE_CHECKING:
    from v2gcli.store.artifact import Artifact


class Stage(NamedTuple):
    """A stage's declaration. `module`, in `v2gcli.stages`, is imported only when the stage runs."""

    module: str
    settings: type[StageSettings]
    help: str
    example: str
    takes_input: bool = True

    @property
    def command(self) -> Callable[..., "Artifact"]:
        return import_module(f"v2gcli.stages.{self.module}").run_command


STAGES = {
    "import": Stage(
        "import_shapes",
        ImportSettings,
        "Read meshes or clouds, and sample evenly spaced points.",
        "v2g import my-parts/ --up y --val-fraction 0.1",
    ),
    "gen-primitives": Stage(
        "gen_primitives",
        PrimitiveSettings,
        "Generate labelled random assemblies of primitives.",
        "v2g gen-primitives --count 5000 --out primitives.jsonl",
        takes_input=False,
    ),
    "render": Stage("render", RenderSettings, "Render each shape from several cameras.", "v2g render demo --size 112"),
    "visibility": Stage(
        "visibility", VisibilitySettings, "Find the points that each camera sees.", "v2g render demo | v2g visibility"
    ),
    "train-teacher": Stage(
        "train_teacher",
        TeacherSettings,
        "Fit or train the image teacher on the views.",
        "v2g render demo --size 112 | v2g train-teacher --backbone resnet18.a1_in1k",
    ),
    "extract-teacher-feats": Stage(
        "extract_teacher_feats",
        ExtractSettings,
        "Store the teacher's embedding of each view and shape.",
        "v2g train-teacher demo | v2g extract-teacher-feats",
    ),
    "distill": Stage(
        "distill",
        DistillSettings,
        "Train a point network by distillation from the teacher.",
        "v2g render demo --size 112 | v2g distill --out model.jsonl",
    ),
    "pretrain": Stage(
        "pretrain",
        PretrainSettings,
        "Pretrain a point network on primitives, or any shapes.",
        "v2g gen-primitives | v2g pretrain --student dgcnn --prune-to modelnet40",
    ),
    "prune": Stage(
        "prune",
        PruneSettings,
        "Keep the shapes most like a target data set.",
        "v2g pretrain primitives.jsonl | v2g prune --target demo --keep 1000",
    ),
    "eval": Stage(
        "evaluate", EvalSettings, "Score a model or a teacher on test shapes.", "v2g eval model.jsonl --on scans/"
    ),
    "eval-svm": Stage(
        "eval_svm",
        SvmSettings,
        "Score a linear SVM on a model's features.",
        "v2g pretrain primitives.jsonl | v2g eval-svm --on demo",
    ),
    "compare": Stage(
        "compare",
        CompareSettings,
        "Measure what distillation gains over the baseline.",
        "v2g render demo --size 112 | v2g compare --methods none,vafp --seeds 3",
    ),
}
