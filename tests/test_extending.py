"""The new student, method and transform of docs/extending.md, added to a copy of the package as the page says."""

import os
import re
import shutil
from pathlib import Path

import pytest

import v2gcli
from tests.support import parse_json_lines, run_cli
from tests.test_docs import ROOT, read_code_blocks
from v2gcli.store.files import read_json

PAGE = ROOT / "docs/extending.md"
IMPORTS = """from dataclasses import dataclass
import torch
from torch import nn
from v2gcli.models.students.lean import Lean
from v2gcli.training.methods.base import DistillationMethod
"""
TRANSFORM_IMPORT = "from v2gcli.transforms.noise import RandomJitter\n"
# Each table's file, and the line that an entry can follow.
TABLES = {
    "STUDENTS": ("config/registry.py", "STUDENTS = {\n", ","),
    "METHODS": ("config/registry.py", "METHODS = {\n", ","),
    "TrainConfig": ("config/recipe_values.py", "class TrainConfig(RecipeValues):\n", ""),
    "RECIPE_TRANSFORMS": ("transforms/registry.py", "Transform]] = {\n", ","),
}


@pytest.mark.slow
def test_the_documented_student_method_and_transform_train(tiny, tmp_path):
    package = shutil.copytree(Path(v2gcli.__file__).parent, tmp_path / "v2gcli")
    for name, code in re.findall(
        r"^# (\S+\.py)\n(.*?)(?=^# |\Z)", read_code_blocks(PAGE, "python")[2], re.DOTALL | re.MULTILINE
    ):
        (package / name).write_text(IMPORTS + code)
    for table, entry in re.findall(
        r"^\| `(STUDENTS|METHODS|TrainConfig|RECIPE_TRANSFORMS)` \| `(.*)` \|$", PAGE.read_text(), re.MULTILINE
    ):
        name, line, comma = TABLES[table]
        file = package / name
        file.write_text(file.read_text().replace(line, f"{line}    {entry}{comma}\n"))
    registry = package / "transforms/registry.py"
    registry.write_text(TRANSFORM_IMPORT + registry.read_text())
    flags = "--student", "wide", "--method", "cosine", "--set", "jitter=0.01", "--epochs", 2, "--batch-size", 8
    process = run_cli(
        "distill", tiny.descriptors.path, *flags, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    model = v2gcli.Artifact.open(Path(parse_json_lines(process)[-1]["path"]))
    first, second = read_json(model.path / "history.json")
    assert second["cosine"] < first["cosine"]
    assert (model.settings["training"]["jitter"], model.settings["training"]["learning_rate"]) == (0.01, 1e-3)
