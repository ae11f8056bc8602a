import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import v2gcli
from tests.cli.test_predict import read_ply_labels
from tests.inference.commands import run_command
from v2gcli.geometry.frames import rotate_to_z_up
from v2gcli.geometry.stored_meshes import load_meshes
from v2gcli.inference import array_export
from v2gcli.io.output_paths import UniqueNameGenerator, sanitise_file_name
from v2gcli.store import arrays
from v2gcli.store.shapes import SPLITS, ShapesReader

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """An empty working directory, and blocks so small that the tiny set needs several."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for name, value in {"SAMPLES_PER_FILE": 10, "_COPY_BLOCK_BYTES": 9000, "_HDF5_CHUNK_BYTES": 4000}.items():
        monkeypatch.setattr(array_export, name, value)


def read_array(artifact, name):
    return arrays.open_array(artifact.path, name)[:]


def test_shapes_round_trip_through_the_modelnet_layout(tiny, capfd):
    shapes = tiny.run_stage("import_shapes", tiny.shapes, val_fraction=0.25)
    run_command(capfd, "export", "-", "out", stdin=json.dumps(shapes.to_stream_record()))
    assert Path("out/train_files.txt").read_text().split() == ["ply_data_train0.h5", "ply_data_train1.h5"]
    with h5py.File("out/ply_data_train0.h5") as file:
        assert [file[name].shape for name in ("data", "label", "pid")] == [(10, 128, 3), (10, 1), (10, 128)]
    reimported = v2gcli.import_shapes("out", points=128)
    before, after = ShapesReader(shapes.path).table, ShapesReader(reimported.path).table
    rows = [after.names.index(name) for name in before.names]
    assert reimported.info.classes == shapes.info.classes
    assert np.allclose(read_array(reimported, "points")[rows], read_array(shapes, "points"), atol=1e-5)
    for name in ("labels", "splits", "parts"):
        assert np.array_equal(read_array(reimported, name)[rows], read_array(shapes, name))


def test_shapes_round_trip_through_one_file_with_splits_and_classes(tiny, capfd):
    run_command(capfd, "export", tiny.shapes.path, "all.h5")
    reimported = v2gcli.import_shapes("all.h5", points=128)
    before, after = ShapesReader(tiny.shapes.path).table, ShapesReader(reimported.path).table
    assert (reimported.info.classes, after.names) == (tiny.shapes.info.classes, before.names)
    assert np.array_equal(after.splits, before.splits)


def test_primitives_get_their_published_layout(tiny, capfd):
    run_command(capfd, "export", tiny.primitives.path, "p.h5")
    with h5py.File("p.h5") as file:
        assert np.array_equal(
            rotate_to_z_up(file["normal"][:], file.attrs["up"]), read_array(tiny.primitives, "normals")
        )
        assert np.array_equal(file["sem_label"], read_array(tiny.primitives, "parts") + 1)
        assert np.array_equal(file["ins_label"], read_array(tiny.primitives, "instances"))
    reimported = v2gcli.import_shapes("p.h5", points=128)
    assert np.allclose(read_array(reimported, "points"), read_array(tiny.primitives, "points"), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "names"),
    [("views", ["pictures", "parts"]), ("visibility", ["visible"]), ("descriptors", ["views", "shape", "logits"])],
)
def test_arrays_are_exported_with_shape_names(tiny, capfd, kind, names):
    artifact, table = getattr(tiny, kind), ShapesReader(tiny.shapes.path).table
    run_command(capfd, "export", artifact.key, "x.h5", "--artifacts", tiny.store)
    with h5py.File("x.h5") as file:
        assert all(np.array_equal(file[name], read_array(artifact, name)) and file[name].chunks for name in names)
        assert list(file["names"].asstr()) == table.names
        assert list(file["split"].asstr()) == [SPLITS[split] for split in table.splits]
        assert [file["classes"].asstr()[label] for label in file["label"][:, 0]] == [
            n.split("/")[0] for n in table.names
        ]


def test_features_are_copied(tiny, capfd):
    features = tiny.svm_report.get_parent("features")
    run_command(capfd, "export", features.path, "x.h5")
    with h5py.File("x.h5") as file:
        assert np.array_equal(file["features"], read_array(features, "features"))


@pytest.mark.parametrize(("kind", "stem"), [("shapes", "chair/test/chair_10"), ("primitives", "train/object_000000")])
def test_meshes_and_clouds_become_labelled_ply(tiny, capfd, kind, stem):
    shapes = getattr(tiny, kind)
    row = [Path(name).stem for name in ShapesReader(shapes.path).table.names].index(Path(stem).name)
    for export_format in ("ply", "ply-points"):
        run_command(capfd, "export", shapes.path, export_format, "--format", export_format)
        assert len(list(Path(export_format).rglob("*.ply"))) == shapes.info.count
    (mesh,), written = load_meshes(shapes.path, [row]), v2gcli.read_shape(f"ply/{stem}.ply")
    assert np.array_equal(written.vertices[written.faces], mesh.vertices[mesh.faces])
    assert np.array_equal(read_ply_labels(Path(f"ply/{stem}.ply"), "face"), mesh.parts)
    assert np.array_equal(v2gcli.read_shape(f"ply-points/{stem}.ply").vertices, read_array(shapes, "points")[row])
    assert np.array_equal(read_ply_labels(Path(f"ply-points/{stem}.ply"), "vertex"), read_array(shapes, "parts")[row])


def test_file_names_are_sanitised_and_unique():
    names = UniqueNameGenerator()
    reserved_names = [
        names.reserve_name(sanitise_file_name(text)) for text in ("a-2", "a", "A", "..", "nuts/bolts", "nuts:bolts")
    ]
    assert reserved_names == ["a-2", "a", "A-3", "_", "nuts_bolts", "nuts_bolts-2"]


def test_force_replaces_an_earlier_export_and_nothing_else(tiny, capfd):
    run_command(capfd, "export", tiny.shapes.path, "out")
    assert "--force" in run_command(capfd, "export", tiny.primitives.path, "out", expect_success=False).stderr
    run_command(capfd, "export", tiny.primitives.path, "out", "--force")
    assert not Path("out/ply_data_test0.h5").exists()
    Path("out/notes.md").write_text("existing")
    assert "notes.md" in run_command(capfd, "export", tiny.shapes.path, "out", "--force", expect_success=False).stderr
    assert Path("out/notes.md").read_text() == "existing"


@pytest.mark.parametrize(
    ("kind", "out", "existing_name"),
    [("views", "x.h5", "x.h5"), ("model", "x.onnx", "x.classes.txt"), ("model", "x.zip", "x.zip")],
)
def test_existing_file_is_replaced_only_with_force(tiny, capfd, kind, out, existing_name):
    Path(existing_name).write_text("existing")
    assert "--force" in run_command(capfd, "export", getattr(tiny, kind).path, out, expect_success=False).stderr
    assert [path.read_text() for path in Path().iterdir()] == ["existing"]


def test_a_full_disk_leaves_nothing(tiny, capfd, monkeypatch):
    def fail_writing(path, *_, **__):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("v2gcli.io.ply.write_ply", fail_writing)
    assert (
        "No space"
        in run_command(capfd, "export", tiny.shapes.path, "out", "--format", "ply", expect_success=False).stderr
    )
    assert not list(Path().iterdir())


@pytest.mark.parametrize("out", ["x.h5", "directory"])
def test_a_missing_chunk_is_not_exported_as_zeros(tiny, capfd, tmp_path, out):
    directory = shutil.copytree(tiny.shapes.path, tmp_path / "copy")
    (directory / "arrays.zarr/points/c.0.0.0").unlink()
    assert "is missing" in run_command(capfd, "export", directory, out, expect_success=False).stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("pretrained", ["x.onnx"], "only classifiers"),
        ("model", ["x.h5"], "end in .onnx"),
        ("teacher", ["x.onnx"], "end in .zip"),
        ("model", ["x.onnx", "--format", "bundle"], "end in .zip"),
        ("report", ["x.h5"], "cannot be exported"),
        ("views", ["x"], "end in .h5"),
        ("views", ["x", "--format", "ply"], "as hdf5"),
        ("shapes", ["x.ply"], "to a directory"),
        ("shapes", ["x.h5", "--format", "ply"], "a directory's name"),
        ("shapes", ["."], "working directory"),
        ("data_directory", ["x.h5"], "not an artifact"),
    ],
)
def test_invalid_arguments_are_reported(tiny, capfd, kind, arguments, message):
    assert message in run_command(capfd, "export", Path(getattr(tiny, kind)), *arguments, expect_success=False).stderr
    assert not list(Path().iterdir())


def test_backbone_features_are_exported(tiny, capfd):
    activations = tiny.probe.get_parent("activations")
    run_command(capfd, "export", activations.path, "x.h5")
    with h5py.File("x.h5") as file:
        assert np.array_equal(file["features"], read_array(activations, "features"))
