"""Train a point-cloud network from a directory of 3D shapes. Public names are imported on first access."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from v2gcli.errors import InputError, V2GError
from v2gcli.version import VERSION as __version__

if TYPE_CHECKING:
    from v2gcli.api import (
        audit,
        compare,
        distill,
        eval,
        eval_svm,
        extract_teacher_feats,
        gen_primitives,
        import_shapes,
        pretrain,
        prune,
        render,
        report,
        similar,
        suggest,
        train_teacher,
        visibility,
    )
    from v2gcli.inference.predictor import load_model
    from v2gcli.io.readers import read_shape
    from v2gcli.store.artifact import Artifact
    from v2gcli.training.data import DistillationDataset
    from v2gcli.training.methods.matching import DistillationLoss

__all__ = [
    "Artifact",
    "DistillationDataset",
    "DistillationLoss",
    "InputError",
    "V2GError",
    "__version__",
    "audit",
    "compare",
    "distill",
    "eval",
    "eval_svm",
    "extract_teacher_feats",
    "gen_primitives",
    "import_shapes",
    "load_model",
    "pretrain",
    "prune",
    "read_shape",
    "render",
    "report",
    "similar",
    "suggest",
    "train_teacher",
    "visibility",
]

_LAZY_IMPORT_MODULES = {
    "Artifact": "store.artifact",
    "DistillationDataset": "training.data",
    "DistillationLoss": "training.methods.matching",
    "load_model": "inference.predictor",
    "read_shape": "io.readers",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'v2gcli' has no attribute {name!r}")
    return getattr(import_module(f"v2gcli.{_LAZY_IMPORT_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
