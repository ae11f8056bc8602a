"""The inputs of a student's training run. `distill` plans with them, so this module must not import torch."""

from dataclasses import dataclass, field
from pathlib import Path

from v2gcli.store.artifact import Artifact

MIN_CALIBRATION_SAMPLES = 5


@dataclass
class StudentInputs:
    """The artifacts and sample counts that a student is trained from.

    Attributes:
        primary: by role, the `shapes` and, with a teacher, the `teacher`, its `descriptors` and their `visibility`.
        init: the model whose encoder initialises the student's.
        init_weights: the file of the packaged encoder, if that initialises it instead.
        unlabelled: as `primary` for --unlabelled, without the `teacher`; or empty.
        augmented_samples: the offline augmentations of the labelled samples.
        primary_unlabelled_count: the number of unlabelled samples of the primary shapes that are used.
        has_logits: the teacher's logits are valid for the student's classes.
        can_calibrate: there are enough labels for a calibration split.
        reserved_calibration_count: the number of training samples reserved for it; 0 if it is the validation split.
    """

    primary: dict[str, Artifact]
    init: Artifact | None
    init_weights: Path | None = None
    unlabelled: dict[str, Artifact] = field(default_factory=dict)
    augmented_samples: Artifact | None = None
    primary_unlabelled_count: int = 0
    has_logits: bool = False
    can_calibrate: bool = False
    reserved_calibration_count: int = 0

    @property
    def unlabelled_count(self) -> int:
        return self.primary_unlabelled_count + (self.unlabelled["shapes"].info.count if self.unlabelled else 0)

    def collect_parents(self) -> dict[str, Artifact]:
        """Return every artifact by its role in the model's manifest."""
        unlabelled = {f"unlabelled_{role}": artifact for role, artifact in self.unlabelled.items()}
        optional = {"init": self.init, "copies": self.augmented_samples}
        return self.primary | unlabelled | {role: artifact for role, artifact in optional.items() if artifact}
