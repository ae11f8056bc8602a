"""The table that `suggest` and `audit` write, read back by `import` after the library has changed."""

import csv
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import v2gcli
from tests.curation.test_suggest import fill_in_labels
from tests.inference.commands import run_command
from v2gcli import InputError
from v2gcli.inference.inputs import list_shapes_in_paths
from v2gcli.store import arrays
from v2gcli.store.shapes import ShapesReader

pytestmark = pytest.mark.slow

NAMES = [f"{name}_{number}.off" for name in ("chair", "mug") for number in range(3)]


@pytest.fixture
def project(library, tmp_path, monkeypatch):
    """A working directory with six unlabelled meshes in `parts`."""
    (tmp_path / "project/parts").mkdir(parents=True)
    for name in NAMES:
        shutil.copy(library.directory / name, tmp_path / "project/parts")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def write_labels(library, source="parts", out="labels.csv", **settings):
    """Run `suggest`, and label its four shapes."""
    library.run_command("suggest", source, count=4, out=out, **settings)
    fill_in_labels(Path(out))
    return Path(out)


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def get_file_names(shapes):
    return sorted(name.rpartition("/")[2] for name in ShapesReader(shapes.path).table.names)


def read_points(shapes):
    reader = ShapesReader(shapes.path)
    order = np.argsort([name.rpartition("/")[2] for name in reader.table.names])
    return arrays.open_array(shapes.path, "points")[:][order]


@pytest.mark.parametrize("source", ["parts", "parts.zip"])
def test_the_up_axis_survives_two_rounds_and_applies_to_new_files(library, project, source):
    shutil.make_archive("parts", "zip", "parts")
    second = write_labels(library, write_labels(library, source, up="y"), "second.csv")
    shutil.copy(library.directory / "lamp_0.off", "parts")
    shutil.make_archive("parts", "zip", "parts")
    shapes, expected = library.import_shapes(second), v2gcli.import_shapes(source, up="y")
    assert (shapes.info.up, shapes.info.count) == ("y", 7)
    np.testing.assert_array_equal(read_points(shapes), read_points(expected))
    np.testing.assert_array_equal(read_points(library.import_shapes([second, source])), read_points(expected))
    np.testing.assert_array_equal(
        read_points(v2gcli.import_shapes(second, up="z")), read_points(library.import_shapes(source))
    )


def test_the_import_table_of_a_config_file_reaches_the_labels(library, project, capfd):
    Path("run.toml").write_text('[import]\nup = "y"\n')
    run_command(capfd, "suggest", "parts", "--out", "labels.csv", "--config", "run.toml", *library.options)
    assert {row["up_axis"] for row in read_rows("labels.csv")} == {"y"}
    assert {shape.layout_up.axis for shape in list_shapes_in_paths(["labels.csv"])} == {"y"}


@pytest.mark.parametrize(
    ("out", "sources"),
    [
        ("labels.csv", ["labels.csv"]),
        ("labels.csv", ["labels.csv", "parts"]),
        ("labels.csv", ["parts", "labels.csv"]),
        ("labels.csv", ["."]),
        ("parts/labels.csv", ["parts/labels.csv"]),
        ("parts/labels.csv", ["parts"]),
        ("tables/labels.csv", ["tables/labels.csv"]),
    ],
)
def test_a_new_file_is_imported_once_and_a_bad_one_stays_out(library, project, out, sources):
    Path("parts/empty.off").touch()
    write_labels(library, out=out)
    assert get_file_names(library.import_shapes(sources)) == NAMES
    shutil.copy(library.directory / "lamp_0.off", "parts")
    shapes = library.import_shapes(sources)
    assert get_file_names(shapes) == sorted([*NAMES, "lamp_0.off"])
    assert (shapes.summary["unlabelled"], shapes.summary["classes"]) == (3, 2)

    library.run_command("suggest", sources, out="../next.csv")
    shutil.copy(library.directory / "lamp_1.off", "parts")
    assert get_file_names(library.import_shapes("../next.csv")) == sorted([*NAMES, "lamp_0.off", "lamp_1.off"])


def test_a_table_with_no_library_lists_only_its_rows_and_overrides_the_directory(library, project):
    for name in NAMES:
        (directory := Path("sorted", name.partition("_")[0])).mkdir(parents=True, exist_ok=True)
        shutil.copy(library.directory / name, directory)
    Path("labels.csv").write_text(f"file,label\n{project}/sorted/mug/mug_0.off,cup\n")
    assert get_file_names(library.import_shapes("labels.csv")) == ["mug_0.off"]
    shapes = library.import_shapes(["sorted", "labels.csv"])
    labels = [shapes.info.classes[label] for label in ShapesReader(shapes.path).table.labels]
    assert sorted(labels) == ["chair", "chair", "chair", "cup", "mug", "mug"]
    Path("other.csv").write_text("file,label\nsorted/mug/mug_0.off,jug\n")
    with pytest.raises(InputError, match="labelled cup in one table and jug in another"):
        library.import_shapes(["labels.csv", "other.csv"])


@pytest.mark.parametrize("source", ["parts", "parts.zip"])
def test_a_moved_project_still_imports(library, project, tmp_path, monkeypatch, source):
    shutil.make_archive("parts", "zip", "parts")
    assert str(tmp_path) not in write_labels(library, project / source).read_text()
    monkeypatch.chdir(tmp_path)
    assert get_file_names(library.import_shapes(project.rename(tmp_path / "moved") / "labels.csv")) == NAMES


def test_a_table_moved_away_from_an_external_library_still_imports(library, project, tmp_path):
    table = write_labels(library, out="tables/labels.csv")
    assert get_file_names(library.import_shapes(table.rename(tmp_path / "labels.csv"))) == NAMES


@pytest.mark.parametrize("name", ["-a.off", "=b.off", "#c.off"])
def test_a_name_that_starts_like_a_formula_or_a_comment_is_read_back(library, project, name):
    shutil.copy(library.directory / "lamp_0.off", Path("parts", name))
    library.run_command("suggest", "parts", out="parts/labels.csv")
    assert f"./{name}" in [row["file"] for row in read_rows("parts/labels.csv")]
    assert get_file_names(library.import_shapes("parts/labels.csv")) == sorted([name, *NAMES])


def test_an_excluded_row_of_an_archive_stays_out(library, project):
    with zipfile.ZipFile("parts.zip", "w") as archive:
        for name in NAMES:
            archive.write(f"parts/{name}", name)
    rows = "mug_0.off,mug,,parts.zip,parts.zip\nmug_1.off,cup,excluded,parts.zip,parts.zip\n"
    Path("labels.csv").write_text(f"file,label,split,inside,library_path\n{rows}")
    shapes = library.import_shapes("labels.csv")
    assert (get_file_names(shapes), shapes.info.classes) == ([name for name in NAMES if name != "mug_1.off"], ["mug"])


@pytest.mark.parametrize(("cells", "message"), [(",w", "line 2: up_axis is 'w'"), ("excluded,", "every row")])
def test_an_invalid_table_is_rejected(library, project, cells, message):
    Path("labels.csv").write_text(f"file,label,split,up_axis\nparts/mug_0.off,mug,{cells}\n")
    with pytest.raises(InputError, match=message):
        library.import_shapes("labels.csv")


def test_other_columns_survive_two_rounds(library, project):
    rows = "".join(f"parts/{name},,steel {index},high\n" for index, name in enumerate(NAMES))
    Path("start.csv").write_text(f"file,label,material,priority\n{rows}")
    library.run_command("suggest", "start.csv", count=2, out="first.csv")
    library.run_command("suggest", "first.csv", count=2, out="second.csv")
    assert Path("second.csv").read_text().startswith("file,label,split,material,priority,labelling_order,suggested")
    assert sorted((row["file"], row["material"], row["priority"]) for row in read_rows("second.csv")) == [
        (f"parts/{name}", f"steel {index}", "high") for index, name in enumerate(NAMES)
    ]
