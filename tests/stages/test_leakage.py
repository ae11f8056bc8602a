"""`predict` and `eval --on` see files as `import` did, and no score counts a training shape as a new one."""

import shutil

import h5py
import numpy as np
import pytest
import trimesh

import v2gcli
from tests.support import write_dataset
from v2gcli.geometry.frames import rotate_from_z_up
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import read_json
from v2gcli.store.shapes import ShapesReader

pytestmark = pytest.mark.slow

QUICK_STUDENT = {"method": "none", "student": "pointnet", "epochs": 1}


def convert_mesh(file, target, scale=1.0):
    target.parent.mkdir(parents=True, exist_ok=True)
    trimesh.load_mesh(file, process=False).subdivide().apply_scale(scale).export(target)


def embed_stored_points(model, shapes):
    """Return the names of imported shapes, and the embeddings of their stored points."""
    points = arrays.open_array(shapes.path, "points")[:]
    return ShapesReader(shapes.path).table.names, model.embed(points, up="z", keep_strays=True)


@pytest.mark.parametrize("up", [None, "z", "x"])
def test_gltf_files_have_the_same_up_axis_as_at_import(tiny, tmp_path, up):
    for file in tiny.data_directory.glob("*/*/*_[08].off"):
        convert_mesh(file, tmp_path / "glbs" / file.relative_to(tiny.data_directory).with_suffix(".glb"))
    shapes = v2gcli.import_shapes(tmp_path / "glbs", points=64, up=up)
    trained = v2gcli.distill(shapes, **QUICK_STUDENT)
    model = v2gcli.load_model(trained)
    names, expected = embed_stored_points(model, shapes)
    assert np.allclose(model.embed([tmp_path / "glbs" / name for name in names]), expected, atol=1e-4)
    reimported = v2gcli.eval(trained, on=tmp_path / "glbs").get_parent("shapes")
    assert np.array_equal(*(arrays.open_array(artifact.path, "points")[:] for artifact in (shapes, reimported)))


def test_up_axis_for_other_formats_does_not_affect_gltf(tiny, tmp_path):
    convert_mesh(tiny.data_directory / "chair/test/chair_8.off", tmp_path / "chair.glb")
    model = v2gcli.load_model(tiny.model)
    assert np.array_equal(model.embed(tmp_path / "chair.glb"), model.embed(tmp_path / "chair.glb", up="y"))


def test_modelnet_hdf5_directory_is_y_up_for_a_z_up_model(tiny, tmp_path):
    data_directory, points = tmp_path / "modelnet40_ply_hdf5_2048", arrays.open_array(tiny.shapes.path, "points")[:4]
    data_directory.mkdir()
    (data_directory / "shape_names.txt").write_text("chair\nlamp\n")
    for split, rows in (("test", slice(0, 2)), ("train", slice(2, 4))):
        with h5py.File(data_directory / f"ply_data_{split}0.h5", "w") as file:
            file["data"], file["label"] = rotate_from_z_up(points[rows], "y"), [[0], [1]]
    model = v2gcli.load_model(tiny.model)
    assert np.allclose(model.embed(data_directory), model.embed(points), atol=1e-4)
    assert np.allclose(model.embed(data_directory / "ply_data_test0.h5"), model.embed(points[:2]), atol=1e-4)


def test_other_data_is_sampled_as_the_training_files_were(tmp_path):
    pytest.importorskip("pymeshlab", exc_type=ImportError)
    training_directory = write_dataset(tmp_path / "own", train=1, test=1)
    shapes = v2gcli.import_shapes(training_directory, points=64, sampler="meshlab", keep_strays=True)
    other = v2gcli.eval(v2gcli.distill(shapes, **QUICK_STUDENT), on=write_dataset(tmp_path / "other", train=2, test=1))
    assert other.get_parent("shapes").info.sampling == shapes.info.sampling


@pytest.mark.parametrize("is_copied", [False, True])
def test_training_shapes_in_a_test_directory_are_excluded_in_any_format(tiny, tmp_path, is_copied):
    data_directory = write_dataset(tmp_path / "other", train=0, test=0)
    for name in ("chair", "lamp", "mug"):
        train, test = tiny.data_directory / name / "train", data_directory / name / "test"
        convert_mesh(train / f"{name}_0.off", test / "in inches.stl", 1 / 25.4)
        shutil.copy(train / f"{name}_1.off", test / "copied.off")
        shutil.copy(tiny.data_directory / name / f"test/{name}_8.off", test / "new.off")
    model = Artifact.open(shutil.copytree(tiny.model.path, tmp_path / "a/b/model")) if is_copied else tiny.model
    report = v2gcli.eval(model, on=data_directory)
    assert (report.summary["n"], report.summary["trained_on"]) == (3, 6)
    assert all(name.endswith("new.off") for name in read_json(report.path / "scores.json")["names"])
    assert v2gcli.eval(model, on=data_directory, split="all").summary["n"] == 9
    for file in data_directory.rglob("new.off"):
        file.unlink()
    with pytest.raises(v2gcli.InputError, match="learnt from all 6"):
        v2gcli.eval(model, on=data_directory)


def test_unlabelled_training_shapes_are_excluded(tiny, tmp_path):
    unsplit_directory = write_dataset(tmp_path / "loose", train=14, test=0, split=False)
    (tmp_path / "pool").mkdir()
    for file in unsplit_directory.glob("*/*_1[12].off"):
        shutil.copy(file, tmp_path / "pool")
    model = tiny.run_stage("distill", tiny.teacher, unlabelled=tmp_path / "pool", epochs=1, batch_size=8)
    summary = v2gcli.eval(model, on=unsplit_directory).summary
    assert (summary["split"], summary["n"], summary["trained_on"]) == ("new", 3 * (14 - 8 - 2), 3 * (8 + 2))


def test_given_split_is_also_scored_without_leaked_shapes(tmp_path):
    data_directory = write_dataset(tmp_path / "data", train=3, test=2)
    for name in ("chair", "mug"):
        convert_mesh(data_directory / name / f"train/{name}_0.off", data_directory / name / "test/duplicate.obj", 1000)
    report = v2gcli.eval(
        v2gcli.distill(v2gcli.import_shapes(data_directory, points=64), **QUICK_STUDENT | {"epochs": 3})
    )
    scores = read_json(report.path / "scores.json")
    is_correct = np.equal(scores["truth"], scores["predicted"])[["duplicate" not in name for name in scores["names"]]]
    assert (report.summary["n"], report.summary["training_twins"]) == (8, 2)
    assert report.summary["accuracy_without_twins"] == pytest.approx(100 * is_correct.mean(), abs=0.01)
    assert report.summary["accuracy_without_twins"] != report.summary["accuracy"]
