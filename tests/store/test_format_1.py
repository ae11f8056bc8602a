"""A store written in format 1, which every later v2g must read completely. Never regenerate the archive.

It holds each kind of artifact, made from eight demo shapes. Its weights were rounded, so that they compress.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import v2gcli
from tests.support import parse_json_lines, run_cli
from v2gcli.store.artifact import Artifact
from v2gcli.store.shapes import ShapesReader


@pytest.fixture
def released(store):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), store.parent)
    return [Artifact.open(directory) for directory in sorted(store.iterdir())]


def filter_by_stage(released, stage):
    return [artifact for artifact in released if artifact.stage == stage]


def test_every_kind_is_listed_and_verifies(released):
    kinds = {"shapes", "views", "visibility", "teacher", "descriptors", "model", "features", "report"}
    assert {line["kind"] for line in parse_json_lines(run_cli("ls"))} == kinds
    run_cli("verify")


@pytest.mark.slow
def test_model_scores_are_unchanged(released):
    reports = filter_by_stage(released, "eval")
    assert len(reports) == 2
    for report in reports:
        expected = json.loads((report.path / "scores.json").read_text())
        rebuilt = v2gcli.eval(report.get_parent("model"), precision="float32", force=True)
        actual = json.loads((rebuilt.path / "scores.json").read_text())
        for name, value in expected.items():
            is_numeric = np.asarray(value).dtype.kind == "f"
            assert actual[name] == (pytest.approx(value, abs=0.05) if is_numeric else value), name


@pytest.mark.slow
def test_teacher_logits_and_student_embeddings_are_unchanged(released):
    (descriptors,) = filter_by_stage(released, "extract-teacher-feats")
    expected = zarr.open(descriptors.path / "arrays.zarr")["logits"][:]
    rebuilt = v2gcli.extract_teacher_feats(descriptors.get_parent("teacher"), precision="float32", force=True)
    np.testing.assert_allclose(zarr.open(rebuilt.path / "arrays.zarr")["logits"][:], expected, atol=0.01)

    (features,) = [artifact for artifact in filter_by_stage(released, "features") if artifact.summary["trained"]]
    points = zarr.open(features.get_parent("shapes").path / "arrays.zarr")["points"][:]
    embedded = v2gcli.load_model(features.get_parent("model")).embed(points)
    np.testing.assert_allclose(embedded, zarr.open(features.path / "arrays.zarr")["features"][:], atol=1e-3)


@pytest.mark.slow
def test_subset_keeps_meshes_and_reuses_rendered_views(released):
    parent_dataset = next(shapes for shapes in filter_by_stage(released, "import") if shapes.info.meshes)
    assert parent_dataset.info.train == parent_dataset.info.labelled_train == parent_dataset.summary["train"]
    subset = v2gcli.import_shapes(parent_dataset, train_size=2, val_fraction=0.3)
    old, new = ShapesReader(parent_dataset.path), ShapesReader(subset.path)
    rows = [old.table.names.index(name) for name in new.table.names]
    np.testing.assert_equal([*map(vars, new.read_meshes(range(len(rows))))], [*map(vars, old.read_meshes(rows))])
    for mode in ("mesh", "points"):
        computed_counts = [
            v2gcli.render(shapes, size=40, mode=mode).manifest["run"]["computed"] for shapes in (parent_dataset, subset)
        ]
        assert computed_counts == [parent_dataset.info.count, 0]


@pytest.mark.slow
def test_new_stages_accept_format_1_inputs(released):
    student = v2gcli.distill(filter_by_stage(released, "extract-teacher-feats"), epochs=1, seed=1)
    assert student.get_parent("visibility").key == filter_by_stage(released, "visibility")[0].key
    for shapes in filter_by_stage(released, "import") + filter_by_stage(released, "gen-primitives"):
        assert v2gcli.render(shapes, size=48, mode="mesh").summary["shapes"] == shapes.info.count


def test_manifests_are_migrated_on_load(released):
    for artifact in released:
        assert "digest" not in json.loads((artifact.path / "manifest.json").read_text())
        for role, link in artifact.parents.items():
            assert artifact.find_parent(role).manifest["digest"] == link["digest"]
    (primitives,) = filter_by_stage(released, "gen-primitives")
    assert primitives.info.train == primitives.info.unlabelled_train == primitives.info.count > 0
    assert ShapesReader(primitives.path).leakage_mask.tolist() == [False] * primitives.info.count
