"""The built-in tasks, students and distillation methods, with the facts that a stage needs before it imports torch."""

from dataclasses import dataclass

from v2gcli.config.recipe_values import EpochBudget, Override, RecipeTable, When


@dataclass(frozen=True)
class TaskSpec:
    """What a task predicts. Its losses and metrics are in its `Task` classes, in training/tasks.py.

    Attributes:
        predicts_class: it outputs class logits for each shape.
        predicts_parts: it outputs part logits for each point or pixel.
    """

    predicts_class: bool = False
    predicts_parts: bool = False

    @property
    def needs_labels(self) -> bool:
        return self.predicts_class or self.predicts_parts


TASKS = {"cls": TaskSpec(predicts_class=True), "partseg": TaskSpec(predicts_parts=True), "recon": TaskSpec()}


@dataclass(frozen=True)
class StudentSpec:
    """A built-in student.

    Attributes:
        encoder: `module:Class` within models/students/.
        segmentation_encoder: likewise, if the student has a different encoder for part segmentation.
        recipe: rows that are applied after those in recipes.py.
    """

    encoder: str
    segmentation_encoder: str | None = None
    recipe: RecipeTable = ()


# fmt: off
_LEAN_RECIPE = (
    Override(When.FAST, batch_size=32, learning_rate=3e-3, arguments={"size": "base"}),
    Override(When.FAST, When.CLS, epochs=EpochBudget(120_000, 60, 200), stretch=1.15, copies=12_000, copy_share=0.75),
    Override(When.FAST, When.CLS, When.UNLABELLED, epochs=EpochBudget(240_000, 60, 1000), stretch=1.35),
    Override(When.FAST, When.CLS, When.LARGE, epochs=EpochBudget(600_000, 20, 60), stretch=1.3, copy_share=0.35),
    Override(When.FAST, When.CLS, When.PRETRAINED,
             epochs=EpochBudget(12_000, 3, 30), learning_rate=1e-3, stretch=1.15, copies=0, head_penalty=0.3,
             labelled_phase=0.0),
    Override(When.FAST, When.CLS, When.PRETRAINED, When.UNLABELLED, epochs=EpochBudget(24_000, 4, 200)),
    Override(When.FAST, When.CLS, When.PRETRAINED, When.LARGE, epochs=EpochBudget(60_000, 3, 12)),
    Override(When.FAST, When.KEEP_SIZE, stretch=1.0, copies=0),
    Override(When.FAST, When.PARTSEG, epochs=EpochBudget(45_000, 20, 400), batch_size=16, learning_rate=4e-3),
    Override(When.FAST, When.PARTSEG, When.CROPS, epochs=EpochBudget(12_000, 5, 100), batch_size=8),
    Override(When.FAST, When.PRETRAIN,
             epochs=EpochBudget(200_000, 5, 50), stretch=1.25, recon_weight=20.0, grid_side=12),
    Override(When.FAST, When.TEACHER_TARGETS, batch_size=64, learning_rate=5e-3, stretch=1.0),
)
# fmt: on
# Only PointNet subsamples its input: it has no neighbourhoods, whose radius would change with the point density.
_POINTNET_RECIPE = (
    Override(When.FAST, When.CLS, epochs=EpochBudget(96_000, 20, 80), batch_size=32, point_share=0.25),
    Override(When.FAST, When.CLS, When.LARGE, point_share=0.5),
    Override(When.FAST, When.PARTSEG, epochs=EpochBudget(48_000, 20, 100), point_share=0.5),
    Override(When.FAST, When.RECON, epochs=EpochBudget(48_000, 20, 100), point_share=0.5),
    Override(When.PAPER, When.CLS, epochs=500, batch_size=64),
    Override(When.PAPER, When.PARTSEG, smoothing=0.05, arguments={"part_features": "embedding"}),
)
_DGCNN_RECIPE = (
    Override(When.PAPER, When.CLS, arguments={"activation": "relu", "pooling": "max"}),
    Override(When.PAPER, When.PARTSEG, epochs=250, task_weight=1.0),
)

STUDENTS = {
    "lean": StudentSpec("lean:Lean", recipe=_LEAN_RECIPE),
    "pointnet": StudentSpec("pointnet:PointNet", recipe=_POINTNET_RECIPE),
    "pointnet2": StudentSpec("pointnet2:PointNet2"),
    "dgcnn": StudentSpec("dgcnn:DGCNN", "dgcnn:SegmentationDGCNN", recipe=_DGCNN_RECIPE),
    "curvenet": StudentSpec("curvenet:CurveNet"),
    "foldingnet": StudentSpec("foldingnet:FoldingNet"),
}


@dataclass(frozen=True)
class MethodSpec:
    """A distillation method.

    Attributes:
        class_path: `module:Class` within training/methods/; None for the baseline, which has no teacher.
        needs_masks: it reads the visibility masks.
        needs_logits: its only loss is on the teacher's logits.
    """

    class_path: str | None
    needs_masks: bool = False
    needs_logits: bool = False

    @property
    def uses_teacher(self) -> bool:
        return self.class_path is not None


BASELINE_METHOD = "none"
METHODS = {
    "vafp": MethodSpec("vafp:VisibilityAwareProjection", needs_masks=True),
    "feature": MethodSpec("matching:FeatureMatching"),
    "logit": MethodSpec("matching:LogitMatching", needs_logits=True),
    BASELINE_METHOD: MethodSpec(None),
}
