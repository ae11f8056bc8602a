import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh

import v2gcli
from tests.support import write_dataset
from v2gcli import InputError
from v2gcli.config.settings import DistillSettings, StageSettings
from v2gcli.datasets.inputs import StageInputs
from v2gcli.stages import shape_reading
from v2gcli.stages.import_shapes import resolve_auxiliary_shapes, resolve_input_shapes
from v2gcli.stages.run import StageRun
from v2gcli.store import arrays
from v2gcli.store.files import read_json
from v2gcli.store.shapes import ShapesReader


@pytest.fixture
def data_directory(tmp_path):
    return write_dataset(tmp_path / "data", train=3, test=1)


def import_small_clouds(source, **settings):
    return v2gcli.import_shapes(source, **{"points": 64} | settings)


def read_points(shapes):
    return arrays.open_array(shapes.path, "points")[:]


def test_shapes_are_normalised_and_the_source_frame_is_recoverable(data_directory):
    shapes = import_small_clouds(data_directory)
    points, table = read_points(shapes), ShapesReader(shapes.path).table
    assert shapes.summary == {"train": 9, "test": 3, "classes": 3, "points": 64}
    np.testing.assert_allclose(points.mean(1), 0, atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(points, axis=2).max(1), 1, atol=1e-6)
    for row, mesh in enumerate(ShapesReader(shapes.path).read_meshes(range(12))):
        original = v2gcli.read_shape(data_directory / table.names[row]).vertices
        np.testing.assert_allclose(
            mesh.vertices.max(0) * table.radii[row] + table.centres[row], original.max(0), atol=1e-5
        )


def test_zip_and_directory_give_the_same_points(data_directory, tmp_path):
    archive = shutil.make_archive(tmp_path / "data", "zip", data_directory)
    np.testing.assert_array_equal(
        read_points(import_small_clouds(archive)), read_points(import_small_clouds(data_directory))
    )


def test_key_depends_on_contents_but_not_on_path_or_mtime(data_directory, tmp_path):
    first = import_small_clouds(data_directory)
    file = data_directory / "mug/train/mug_0.off"
    file.touch()
    assert import_small_clouds(data_directory).cached
    assert import_small_clouds(shutil.copytree(data_directory, tmp_path / "copy")).key == first.key
    status = file.stat()
    file.write_text(file.read_text().replace("5", "6", 1).replace("OFF\n6", "OFF\n5")[:-1] + " ")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (
        import_small_clouds(data_directory, skip_bad=True).key
        != import_small_clouds(tmp_path / "copy", skip_bad=True).key
    )


def test_a_default_that_is_spelled_out_changes_no_key(data_directory):
    assert v2gcli.import_shapes(data_directory).key == v2gcli.import_shapes(data_directory, points=1024).key


def test_every_bad_file_is_listed_and_skip_bad_goes_on_without_them(data_directory, store):
    good = import_small_clouds(data_directory)
    (data_directory / "chair/train/a_cut.off").write_text("OFF\n8 12 0\n0 0 0\n")
    (data_directory / "lamp/test/a_dot.xyz").write_text("1 1 1\n1 1 1\n")
    with pytest.raises(InputError, match=r"(?s)2 of 14 files.*chair/train/a_cut.off.*lamp/test/a_dot.xyz.*--skip-bad"):
        import_small_clouds(data_directory)
    assert list(store.glob("shapes-*")) == [good.path]
    with_skipped_files = import_small_clouds(data_directory, skip_bad=True)
    assert (
        with_skipped_files.summary["skipped"] == len(read_json(with_skipped_files.path / "census.json")["skipped"]) == 2
    )
    np.testing.assert_array_equal(read_points(with_skipped_files), read_points(good))
    assert v2gcli.render(with_skipped_files, size=32).digest == v2gcli.render(good, size=32).digest


def test_missing_path_and_empty_directory_are_rejected(tmp_path):
    with pytest.raises(InputError, match="nowhere: no such file or directory"):
        import_small_clouds(tmp_path / "nowhere")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty"):
        import_small_clouds(tmp_path / "empty")


def test_duplicates_across_splits_are_reported(data_directory):
    shutil.copy(data_directory / "mug/train/mug_0.off", data_directory / "mug/test/again.off")
    shapes = import_small_clouds(data_directory)
    assert shapes.summary["identical_across_splits"] == 1
    assert sorted(*read_json(shapes.path / "census.json")["identical_across_splits"])[0] == "mug/test/again.off"


def test_without_split_directories_every_class_is_split(tmp_path):
    table = ShapesReader(
        import_small_clouds(write_dataset(tmp_path / "data", train=20, test=0, split=False)).path
    ).table
    assert (
        set(table.labels[table.get_split_indices("train")])
        == set(table.labels[table.get_split_indices("test")])
        == {0, 1, 2}
    )


def test_a_selection_holds_its_rows_points_parts_and_meshes(tiny):
    subset = v2gcli.import_shapes(tiny.shapes, train_size=9, val_fraction=0.25)
    subset_reader, parent_reader = ShapesReader(subset.path), ShapesReader(tiny.shapes.path)
    assert np.bincount(subset_reader.table.labels[subset_reader.table.get_split_indices("train")]).tolist() == [3, 3, 3]
    assert subset.summary["val"] >= 3
    assert subset.summary["test"] == 9
    rows = [parent_reader.table.names.index(name) for name in subset_reader.table.names]
    np.testing.assert_array_equal(read_points(subset), read_points(tiny.shapes)[rows])
    for mesh, original in zip(
        subset_reader.read_meshes(range(len(rows))), parent_reader.read_meshes(rows), strict=True
    ):
        np.testing.assert_array_equal(mesh.parts, original.parts)
    with pytest.raises(InputError, match="only 24 training shapes"):
        v2gcli.import_shapes(tiny.shapes, train_size=25)


def test_several_sources_share_one_numbering(tmp_path):
    first = write_dataset(tmp_path / "one", ("chair", "mug"), 2, 1)
    second = write_dataset(tmp_path / "two", ("lamp", "mug"), 2, 1)
    shapes = import_small_clouds([first, second])
    table = ShapesReader(shapes.path).table
    assert [shapes.info.classes[label] for label in table.labels] == [name.split("/")[1] for name in table.names]


def test_the_names_of_several_sources_are_in_the_key(tmp_path):
    train_source, other = (
        write_dataset(tmp_path / name, ("mug", "lamp"), n, 0, False) for name, n in (("train", 3), ("test", 1))
    )
    assert import_small_clouds([train_source, other]).summary["test"] == 2
    assert import_small_clouds([train_source.rename(tmp_path / "val"), other]).summary["val"] == 6


def test_meshes_and_clouds_mix(data_directory):
    np.savetxt(data_directory / "mug/train/scan.xyz", np.random.default_rng(0).normal(size=(40, 3)) + 1e6)
    shapes = import_small_clouds(data_directory)
    assert (shapes.info.count, shapes.info.meshes) == (13, 12)
    assert arrays.open_array(v2gcli.render(shapes, size=32).path, "pictures")[:].reshape(13 * 12, -1).any(1).all()


def test_a_source_that_changes_while_it_is_read_leaves_nothing(data_directory, store, monkeypatch):
    read = shape_reading._read_shape_record

    def read_and_change(*arguments):
        (data_directory / "mug/train/late.off").write_bytes((data_directory / "mug/train/mug_0.off").read_bytes())
        return read(*arguments)

    monkeypatch.setattr(shape_reading, "_read_shape_record", read_and_change)
    with pytest.raises(InputError, match="changed while it was being read"):
        import_small_clouds(data_directory)
    assert not [*store.glob("shapes-*"), *store.glob(".work/*")]


@pytest.mark.slow
def test_data_stages_give_the_same_bytes_on_any_number_of_threads(tiny, tmp_path):
    digests = []
    for threads in (1, 3):
        options = {"threads": threads, "artifacts": tmp_path / str(threads)}
        shapes = import_small_clouds(tiny.data_directory, rotate="any", **options)
        artifacts = [v2gcli.render(shapes, size=32, **options), v2gcli.visibility(shapes, **options)]
        digests.append(
            [artifact.digest for artifact in (shapes, *artifacts, v2gcli.gen_primitives(count=70, **options))]
        )
    assert digests[0] == digests[1]


@pytest.mark.slow
def test_the_extras_draw_and_sample_in_the_same_frame(data_directory, opengl):
    pytest.importorskip("pymeshlab", exc_type=ImportError)

    def render_silhouettes(shapes, **settings):
        return arrays.open_array(v2gcli.render(shapes, size=48, views=4, **settings).path, "pictures")[:] > 0

    builtin_masks = render_silhouettes(import_small_clouds(data_directory, points=1024))
    extras_masks = render_silhouettes(
        import_small_clouds(data_directory, points=1024, sampler="meshlab"), renderer="pyrender"
    )
    assert (builtin_masks & extras_masks).sum() / (builtin_masks | extras_masks).sum() > 0.8


def test_outliers_are_dropped_and_counted_unless_keep_strays_is_set(data_directory):
    cloud = np.random.default_rng(0).uniform(size=(500, 3))
    np.savetxt(data_directory / "mug/train/scan.xyz", [*cloud, (9, 9, 9), (np.nan,) * 3])

    def read_scan_radius(shapes):
        table = ShapesReader(shapes.path).table
        return table.radii[table.names.index("mug/train/scan.xyz")]

    clean, published = import_small_clouds(data_directory), import_small_clouds(data_directory, keep_strays=True)
    assert (clean.summary["dropped_points"], published.summary["dropped_points"]) == (2, 1)
    assert read_json(clean.path / "census.json")["dropped_points"] == {"mug/train/scan.xyz": 2}
    assert read_scan_radius(clean) < 1 < 10 < read_scan_radius(published)
    for recipe, keeps_outliers in (("fast", False), ("paper", True)):
        run = StageRun(DistillSettings(recipe=recipe), StageInputs(sources=[data_directory]))
        primary_shapes = resolve_input_shapes(run)
        assert (read_scan_radius(primary_shapes) > 10, primary_shapes.info.keep_strays) == (
            keeps_outliers,
            keeps_outliers,
        )
        assert resolve_auxiliary_shapes(run, data_directory, primary_shapes.info.sampling).key == primary_shapes.key


def test_auxiliary_input_inherits_an_overridden_format_axis(tmp_path):
    (tmp_path / "glbs").mkdir()
    trimesh.creation.box((1, 2, 4)).export(tmp_path / "glbs/box.glb")
    declared, overruling = import_small_clouds(tmp_path / "glbs"), import_small_clouds(tmp_path / "glbs", up="z")
    assert (declared.info.overruled_up, overruling.info.overruled_up) == ([], ["format y"])
    assert not np.array_equal(read_points(declared), read_points(overruling))
    run = StageRun(StageSettings(), StageInputs())
    for primary_shapes in (declared, overruling):
        auxiliary_shapes = resolve_auxiliary_shapes(run, tmp_path / "glbs", primary_shapes.info.sampling)
        np.testing.assert_array_equal(read_points(auxiliary_shapes), read_points(primary_shapes))
    assert (run.output_artifacts, run.inputs) == ([], StageInputs())


def test_files_skipped_for_a_missing_extra_are_read_once_it_is_installed(tmp_path, monkeypatch):
    pytest.importorskip("DracoPy")
    data_directory = write_dataset(tmp_path / "data", train=2, test=1)
    shutil.copy(Path(__file__).parents[1] / "io/field-files/draco.glb", data_directory / "mug/train")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "DracoPy", None)
        assert v2gcli.import_shapes(data_directory, points=64, skip_bad=True).summary["skipped"] == 1
    assert "skipped" not in v2gcli.import_shapes(data_directory, points=64, skip_bad=True).summary
