"""The interface of a distillation method."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from v2gcli.config.recipe_values import DistillConfig
from v2gcli.config.registry import METHODS
from v2gcli.models.network import PointNetwork
from v2gcli.models.students.encoder import Encoding
from v2gcli.structures.batch import PointBatch


class DistillationMethod(nn.Module):
    """Declares the stored columns that it reads, and computes its loss terms.

    Args:
        samples: its columns for a sample of the training set, to determine channel counts and statistics.
    """

    def __init__(self, config: DistillConfig, network: PointNetwork, samples: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def get_column_specs(cls, config: DistillConfig) -> dict[str, tuple[str, str]]:
        """Return, by batch key, each column's artifact role (`descriptors` or `visibility`) and array name."""
        return {}

    def prepare_batch(self, batch: PointBatch) -> PointBatch:
        """Transform `batch` before the augmentations and the student run."""
        return batch

    def forward(self, output: Any, encoding: Encoding, batch: PointBatch) -> dict[str, Tensor]:
        """Return the weighted loss terms by name, given the head's `output` and the encoder's `encoding`."""
        raise NotImplementedError


def import_method_class(name: str) -> type[DistillationMethod] | None:
    """Import the class of the method `name`; return None for the baseline."""
    class_path = METHODS[name].class_path
    if class_path is None:
        return None
    module, _, attribute = class_path.partition(":")
    return getattr(import_module(f"v2gcli.training.methods.{module}"), attribute)
