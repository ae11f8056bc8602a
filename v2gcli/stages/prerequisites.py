"""Inputs of a training plan that are resolved before any long computation.

These are sample counts, the source digest of a custom student, and the revision of a pretrained backbone.
"""

import ast
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from v2gcli.config.recipes import get_default_backbone
from v2gcli.config.registry import STUDENTS
from v2gcli.config.settings import TeacherSettings
from v2gcli.errors import InputError
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import compute_file_digest, compute_json_digest
from v2gcli.store.store import Store, compute_fingerprint
from v2gcli.training.student_inputs import MIN_CALIBRATION_SAMPLES


def require_trainable(shapes: Artifact, task: str) -> None:
    """Raise InputError unless `shapes` has the labels and the number of training samples that `task` needs."""
    if task == "cls" and len(shapes.info.classes) < 2:
        raise InputError(
            f"classification needs two or more classes, and {shapes.name} has {len(shapes.info.classes)}. "
            "Put the files in class directories, or list them in a CSV of file and label; --task recon needs no labels."
        )
    if task == "partseg" and not (shapes.info.parts and shapes.info.classes):
        raise InputError(
            f"--task partseg needs classes with part labels, and {shapes.name} has none. "
            "If a field of the files holds them, import them with --point-labels FIELD."
        )
    if count_training_samples(shapes, task) < 2:
        raise InputError(
            f"training needs two or more shapes, and {shapes.name} has {count_training_samples(shapes, task)}"
        )


def count_training_samples(shapes: Artifact, task: str) -> int:
    return shapes.info.labelled_train if task in ("cls", "partseg") else shapes.info.train


def count_calibration_samples(shapes: Artifact, fraction: float) -> int:
    """Return the size of the calibration split for `fraction` of the labels; 0 if there are too few labels."""
    label_count = shapes.info.labelled_train
    count = min(max(round(fraction * label_count), min(20, label_count // 5)), 500)
    return count if fraction and count >= MIN_CALIBRATION_SAMPLES else 0


def count_reserved_calibration_samples(shapes: Artifact, fraction: float) -> int:
    """Return how many calibration samples come from the training split; 0 if the validation split is large enough."""
    count = count_calibration_samples(shapes, fraction)
    return 0 if shapes.summary.get("val", 0) >= max(count / 2, MIN_CALIBRATION_SAMPLES) else count


def compute_student_digest(student: str) -> dict[str, str]:
    """Return the cache-key entry of a custom student: a digest of its sources, found without importing them.

    Editing the sources therefore retrains the model. A built-in student has no entry.
    """
    if student in STUDENTS:
        return {}
    module, _, name = student.partition(":")
    if not name or not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"--student must be one of {', '.join(STUDENTS)} or package.module:Class; not {student!r}")
    root = _find_import_root(module.partition(".")[0])
    if root is None or (_find_module_file(root, module) is None):
        raise InputError(f"--student {student}: no Python source for {module} in this directory or on the import path")
    # In site-packages, follow imports only within the student's package: its siblings are third-party libraries.
    installed_package = module.partition(".")[0] if root.name in ("site-packages", "dist-packages") else None
    digests: dict[str, str] = {}
    pending_modules = [module]
    while pending_modules:
        module_name = pending_modules.pop()
        top_level_name = module_name.partition(".")[0]
        file = (
            _find_module_file(root, module_name)
            if installed_package in (None, top_level_name) and top_level_name != "v2gcli"
            else None
        )
        if file is not None and module_name not in digests:
            digests[module_name] = compute_file_digest(file)
            pending_modules += _list_imported_modules(file, module_name)
    return {"student_digest": compute_json_digest(digests)}


def _find_import_root(top_level_package: str) -> Path | None:
    spec = PathFinder.find_spec(top_level_package, [str(Path.cwd()), *sys.path]) or find_spec(top_level_package)
    if spec is None:
        return None
    location = next(iter(spec.submodule_search_locations or []), spec.origin)
    return Path(location).parent if location else None


def _find_module_file(root: Path, module: str) -> Path | None:
    base = root.joinpath(*module.split("."))
    return next((file for file in (base / "__init__.py", base.with_suffix(".py")) if module and file.is_file()), None)


def _list_imported_modules(file: Path, module: str) -> list[str]:
    """Return every imported name in `file` that may be a module, and the package that contains `module`."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}: {error.msg}") from error
    package = module.split(".") if file.name == "__init__.py" else module.split(".")[:-1]
    names = [module.rpartition(".")[0]]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else []
            base = [*start, node.module] if node.module else start
            names += [".".join(base)] + [".".join([*base, alias.name]) for alias in node.names]
    return names


@dataclass(frozen=True)
class BackboneWeights:
    """Pretrained weights. `revision` is a hub commit, or the digest of the user's `file`."""

    backbone: str
    revision: str
    file: Path | None = None

    def resolve_path(self) -> Path:
        from v2gcli.models.teachers.hub import download_weights

        return self.file or download_weights(self.backbone, self.revision)[0]


def resolve_backbone_weights(store: Store, settings: TeacherSettings) -> BackboneWeights | None:
    """Return the teacher's initial weights, or None if not pretrained. A store pins each revision at first use."""
    backbone = settings.backbone or get_default_backbone(settings)
    if not settings.pretrained:
        if settings.frozen or settings.weights is not None:
            raise InputError("--no-pretrained goes with neither --frozen nor --weights")
        return None
    if settings.weights is not None:
        file = Path(settings.weights).expanduser()
        return BackboneWeights(backbone, compute_fingerprint(store, file, [("weights", file)]).digest, file)
    revision = store.get_memo("weights", backbone)
    if revision is None:
        from v2gcli.models.teachers.hub import download_weights

        revision = download_weights(backbone)[1]
        store.set_memo("weights", backbone, revision)
    return BackboneWeights(backbone, revision)
