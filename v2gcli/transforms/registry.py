"""The transforms that a recipe enables."""

from collections.abc import Callable
from typing import Any

from v2gcli.config.recipe_values import TrainConfig
from v2gcli.structures.batch import PointBatch
from v2gcli.transforms.affine import (
    RandomFlip,
    RandomHeadingAlignment,
    RandomPcaAlignment,
    RandomRotation,
    RandomScale,
    RandomTranslation,
)
from v2gcli.transforms.scan_simulation import ScanSimulation

Transform = Callable[[PointBatch], PointBatch]

# In order of application: a field of TrainConfig, and the constructor that receives its value.
RECIPE_TRANSFORMS: dict[str, Callable[[Any], Transform]] = {
    "mirror": lambda _: RandomFlip(),
    "stretch": RandomScale,
    "rotate": RandomRotation,
    "scans": ScanSimulation,
    "principal_axes": lambda _: RandomPcaAlignment(),
    "align_heading": lambda _: RandomHeadingAlignment(),
    "shift": RandomTranslation,
}


def build_transforms(train_config: TrainConfig) -> list[Transform]:
    """Build the transforms whose field in `train_config` differs from its default."""
    return [
        constructor(value)
        for name, constructor in RECIPE_TRANSFORMS.items()
        if (value := getattr(train_config, name)) != getattr(TrainConfig, name)
    ]
