"""A store written in format 2, which every later v2g must read completely. Never regenerate the archive.

It holds the forms that format 1 lacks, made from demo shapes. Its weights were rounded, so that they compress.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

import v2gcli
from tests.support import parse_json_lines, run_cli
from v2gcli.store.artifact import Artifact
from v2gcli.store.shapes import ShapesReader
from v2gcli.training.model_wrapper import TeacherWrapper


@pytest.fixture
def artifacts_by_stage(store):
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), store.parent)
    return {item.stage: item for item in (Artifact.open(directory) for directory in sorted(store.iterdir()))}


def read_array(artifact, name):
    return zarr.open(artifact.path / "arrays.zarr")[name][:]


def test_every_kind_is_listed_and_verifies(artifacts_by_stage):
    assert {line["kind"] for line in parse_json_lines(run_cli("ls"))} >= {"activations", "copies", "teacher", "model"}
    run_cli("verify")
    assert all(len(mesh.faces) for mesh in ShapesReader(artifacts_by_stage["import"].path).read_meshes([0, 1]))


@pytest.mark.slow
def test_calibrated_model_predictions_are_unchanged(artifacts_by_stage, store):
    expected = json.loads((store.parent / "answers.json").read_text())
    shapes = artifacts_by_stage["import"]
    actual = v2gcli.load_model(artifacts_by_stage["distill"]).predict(
        read_array(shapes, "points") * read_array(shapes, "radii")[:, None, None]
    )
    for name in ("score", "novelty"):  # rounding can change which of two equally near neighbours is taken
        assert np.median(np.abs(np.array([getattr(item, name) for item in actual]) / expected[name] - 1)) < 1e-3


@pytest.mark.slow
def test_probe_logits_are_unchanged_and_train_a_new_student(artifacts_by_stage):
    expected = read_array(artifacts_by_stage["extract-teacher-feats"], "logits")
    # The backbone was rounded after it gave these activations, so only the probe's head is compared.
    activations = torch.from_numpy(read_array(artifacts_by_stage["activations"], "features"))
    actual = TeacherWrapper.from_directory(artifacts_by_stage["train-teacher"].path).compute_class_logits(
        {"activations": activations}
    )
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())
    rebuilt = v2gcli.extract_teacher_feats(artifacts_by_stage["train-teacher"], precision="float32", force=True)
    assert read_array(rebuilt, "logits").shape == expected.shape
    assert (
        v2gcli.distill(rebuilt, rotate="any", epochs=1).get_parent("teacher").key
        == artifacts_by_stage["train-teacher"].key
    )
