"""Splits that keep duplicates together, and the separate counting of unlabelled shapes."""

import shutil

import numpy as np
import pytest
import trimesh

import v2gcli
from tests.support import write_off
from v2gcli.config.settings import StageSettings
from v2gcli.datasets.duplicates import load_moment_invariants, select_leakage_free_unlabelled_indices
from v2gcli.datasets.inputs import StageInputs
from v2gcli.stages.import_shapes import resolve_auxiliary_shapes
from v2gcli.stages.run import StageRun
from v2gcli.stages.subset import get_or_build_unlabelled_set
from v2gcli.store import arrays
from v2gcli.store.artifact import SamplingConfig
from v2gcli.store.files import read_json
from v2gcli.store.shapes import NO_LABEL, SPLITS, TRAIN, ShapesReader
from v2gcli.training.runs import select_calibration_indices


def make_box(number):
    """Return a box whose proportions depend on `number`."""
    return trimesh.creation.box((10, 13 + number, 50 + 3 * number))


def save_mesh(path, mesh):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_off(path, mesh.vertices, mesh.faces) if path.suffix == ".off" else mesh.export(path)


def remesh_in_inches(mesh):
    return mesh.subdivide().apply_scale(1 / 25.4)


def import_small_clouds(source, **settings):
    return v2gcli.import_shapes(source, points=64, **settings)


def read_splits(shapes):
    table = ShapesReader(shapes.path).table
    return {name: SPLITS[split] for name, split in zip(table.names, table.splits, strict=True)}


def write_label_table(directory, rows):
    """Write `rows` of (file, label, split), of which the last two may be blank."""
    (directory / "labels.csv").write_text("file,label,split\n" + "".join(",".join(row) + "\n" for row in rows))
    return directory / "labels.csv"


def create_empty_run():
    return StageRun(StageSettings(), StageInputs())


@pytest.mark.parametrize("kind", ["geometry", "suffix"])
def test_generated_splits_keep_duplicates_together(tmp_path, kind):
    pairs = []
    for number in range(40):
        first = f"{'ab'[number % 2]}/{number}.off"
        second = first.replace(".off", "-inches.stl" if kind == "geometry" else ".obj")
        save_mesh(tmp_path / "data" / first, make_box(number))
        duplicate = remesh_in_inches(make_box(number)) if kind == "geometry" else make_box(number + 100)
        save_mesh(tmp_path / "data" / second, duplicate)
        pairs.append((first, second))
    shapes = import_small_clouds(tmp_path / "data", val_fraction=0.3)
    splits = read_splits(shapes)
    assert [splits[first] for first, _ in pairs] == [splits[second] for _, second in pairs]
    assert set(splits.values()) == set(SPLITS)
    assert "training_twins" not in shapes.summary


def test_neighbouring_proportions_are_split_freely_and_a_class_of_one_shape_is_not(tmp_path, caplog):
    caplog.set_level("INFO")
    for number in range(30):
        save_mesh(tmp_path / f"data/longer/{number}.off", trimesh.creation.box((5, 8, 40 + number)))
        save_mesh(tmp_path / f"data/larger/{number}.off", make_box(0).apply_scale(1.03**number))
    counts = read_json(import_small_clouds(tmp_path / "data").path / "census.json")["classes"]
    assert 2 <= counts["longer"]["test"] <= 12
    assert counts["larger"]["test"] == 0
    assert "duplicates of one shape: 1\n  larger" in caplog.text


def test_classes_that_only_size_defines_are_split_by_size(tmp_path):
    for number in range(60):
        save_mesh(
            tmp_path / f"data/{'small' if number < 30 else 'large'}/{number}.off",
            make_box(0).apply_scale(1.013**number),
        )
    shapes = import_small_clouds(tmp_path / "data")
    assert all(2 <= counts["test"] <= 12 for counts in read_json(shapes.path / "census.json")["classes"].values())
    assert "training_twins" not in shapes.summary


@pytest.mark.slow
def test_every_scale_of_a_shape_is_in_one_split_and_on_one_side_of_the_calibration_hold_out(tmp_path):
    for number in range(30):
        for scale in (1, 1.3, 1.7, 2.2, 3.1, 4.3):
            save_mesh(tmp_path / f"data/{'abc'[number % 3]}/{number}_{scale}.off", make_box(number).apply_scale(scale))
    shapes = import_small_clouds(tmp_path / "data", val_fraction=0.2)
    table = ShapesReader(shapes.path).table
    subsets = table.splits.copy()
    subsets[select_calibration_indices(shapes, table.get_split_indices("train"), 20)] = len(SPLITS)
    assert len({(name.partition("_")[0], subset) for name, subset in zip(table.names, subsets, strict=True)}) == 30
    assert len(set(subsets)) == 4


@pytest.mark.parametrize("keep_size", [False, True])
@pytest.mark.slow
def test_a_scaled_copy_of_a_training_shape_is_leakage_unless_the_model_sees_size(tmp_path, keep_size):
    for number in range(8):
        save_mesh(tmp_path / f"data/{'ab'[number % 2]}/train/{number}.off", make_box(number))
    for directory in ("data/a/test", "other/a", "other/b"):
        save_mesh(tmp_path / directory / "scaled.off", make_box(0).apply_scale(1.7))
        save_mesh(tmp_path / directory / "new.off", make_box(20))
    shapes = import_small_clouds(tmp_path / "data")
    model = v2gcli.distill(shapes, method="none", student="pointnet", epochs=1, keep_size=keep_size)
    for summary in (model.summary, v2gcli.eval(model).summary):
        assert summary.get("training_twins", 0) == (0 if keep_size else 1)
    assert v2gcli.eval(model, on=tmp_path / "other").summary.get("trained_on", 0) == (0 if keep_size else 2)


def test_given_split_is_kept_and_its_leakage_is_marked(tmp_path):
    for number in range(4):
        save_mesh(tmp_path / f"data/box/train/{number}.off", make_box(number))
    save_mesh(tmp_path / "data/box/test/new.off", make_box(9))
    save_mesh(tmp_path / "data/box/test/old.stl", remesh_in_inches(make_box(2)))
    save_mesh(tmp_path / "data/other/test/same.stl", make_box(1))
    shapes = import_small_clouds(tmp_path / "data")
    stored = ShapesReader(shapes.path)
    assert (shapes.summary["train"], shapes.summary["test"], shapes.summary["training_twins"]) == (4, 3, 1)
    assert np.array(stored.table.names)[stored.leakage_mask].tolist() == ["box/test/old.stl"]
    assert read_json(shapes.path / "census.json")["training_twins"] == {"box/test/old.stl": "box/train/2.off"}
    selections = [v2gcli.import_shapes(shapes, train_size=2, seed=seed) for seed in range(4)]
    has_duplicate = ["box/train/2.off" in read_splits(selection) for selection in selections]
    assert [ShapesReader(selection.path).leakage_mask.any() for selection in selections] == has_duplicate
    assert set(has_duplicate) == {True, False}


def test_shape_without_a_split_inherits_its_duplicates_split(tmp_path):
    rows = []
    for number in range(12):
        save_mesh(tmp_path / f"{number}.off", make_box(number))
        save_mesh(tmp_path / f"{number}-again.stl", make_box(number))
        rows += [(f"{number}.off", "box", SPLITS[number % 3]), (f"{number}-again.stl", "box", "")]
    splits = read_splits(import_small_clouds(write_label_table(tmp_path, rows)))
    assert [splits[f"{number}-again.stl"] for number in range(12)] == [*SPLITS] * 4


@pytest.fixture
def partly_labelled(tmp_path):
    """12 training and 2 test shapes; 20 unlabelled ones, and 4 more that must not be learnt from."""
    rows = [(f"{n}.off", "ab"[n % 2] * (n < 14), "test" if n < 2 else "train" * (n < 14)) for n in range(34)]
    for number, (name, _, _) in enumerate(rows):
        save_mesh(tmp_path / name, make_box(number))
    shutil.copy(tmp_path / "0.off", tmp_path / "copy.off")
    save_mesh(tmp_path / "scaled.stl", make_box(1).subdivide().apply_scale(1.7))
    save_mesh(tmp_path / "1.obj", make_box(60))
    save_mesh(tmp_path / "for-testing.off", make_box(70))
    unsafe = [("copy.off", "", ""), ("scaled.stl", "", ""), ("1.obj", "", ""), ("for-testing.off", "", "test")]
    return write_label_table(tmp_path, rows + unsafe)


def test_unlabelled_shapes_are_counted_apart_and_stay_through_a_selection(partly_labelled):
    parent_dataset = import_small_clouds(partly_labelled)
    assert parent_dataset.summary == {"train": 12, "test": 2, "unlabelled": 24, "classes": 2, "points": 64}
    assert read_json(parent_dataset.path / "census.json")["unlabelled"] == 24
    subset = v2gcli.import_shapes(parent_dataset, train_size=4, val_fraction=0.4)
    table = ShapesReader(subset.path).table
    assert (subset.summary["train"], subset.summary["unlabelled"]) == (4, 24)
    assert subset.summary["val"] == len(table.get_split_indices("val")) > 0
    assert np.sum((table.labels == NO_LABEL) & (table.splits == TRAIN)) == 23


def test_duplicates_of_held_out_shapes_are_excluded_from_training(partly_labelled):
    shapes = import_small_clouds(partly_labelled)
    names = ShapesReader(shapes.path).table.names
    assert {names[row] for row in select_leakage_free_unlabelled_indices(shapes.path)} == {
        f"{n}.off" for n in range(14, 34)
    }
    assert (shapes.info.train, shapes.info.labelled_train, shapes.info.unlabelled_train) == (35, 12, 20)


def test_unlabelled_set_excludes_bad_files_and_held_out_duplicates(partly_labelled, tmp_path, store, caplog):
    shapes = import_small_clouds(partly_labelled)
    save_mesh(tmp_path / "pool/0.off", make_box(80))
    save_mesh(tmp_path / "pool/a.ply", remesh_in_inches(make_box(0)))
    (tmp_path / "pool/b.off").write_text("OFF\n8 12 0\n")
    caplog.set_level("INFO")
    for is_cached in (False, True):
        caplog.clear()
        candidates = resolve_auxiliary_shapes(create_empty_run(), tmp_path / "pool", shapes.info.sampling)
        assert (candidates.summary["skipped"], candidates.cached) == (1, is_cached)
        assert "bad files" in caplog.text
    assert not list(store.glob(".work/*"))
    unlabelled_set = get_or_build_unlabelled_set(create_empty_run(), shapes, candidates)
    assert (ShapesReader(unlabelled_set.path).table.names, unlabelled_set.summary["held_out_copies"]) == (["0.off"], 1)
    assert v2gcli.visibility(candidates).manifest["run"]["computed"] == 2
    assert v2gcli.visibility(unlabelled_set).manifest["run"]["computed"] == 0


def test_clean_auxiliary_input_has_the_same_key_as_its_import(partly_labelled):
    assert (
        resolve_auxiliary_shapes(
            create_empty_run(), partly_labelled, SamplingConfig(points=64, upsamples=True, converts_units=True)
        ).key
        == import_small_clouds(partly_labelled).key
    )


def test_missing_moment_invariants_are_recomputed(partly_labelled):
    directory = import_small_clouds(partly_labelled).path
    stored = load_moment_invariants(directory)
    shutil.rmtree(directory / arrays.ZARR_GROUP / "signatures")
    np.testing.assert_array_equal(load_moment_invariants(directory), stored)
