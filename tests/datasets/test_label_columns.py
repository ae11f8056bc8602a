"""Choosing a label table's columns, and its other columns as metadata."""

import io
from datetime import datetime

import openpyxl
import pytest

import v2gcli
from tests.datasets.builders import format_table, get_labels_and_splits, make_random_clouds, write_dataset
from v2gcli.datasets.label_table import LabelColumns
from v2gcli.datasets.layout_detection import index_source
from v2gcli.datasets.merged_index import index_sources
from v2gcli.errors import InputError
from v2gcli.inference.inputs import list_shapes_in_paths
from v2gcli.stages.source_locations import find_unchanged_sources
from v2gcli.store.shapes import ShapesReader
from v2gcli.store.store import Store

MESH_NAMES = ["m/1001.off", "m/1002.off"]
EXPECTED = {"m/1001.off": ("bolt", "train"), "m/1002.off": ("nut", "test")}
PART_ROWS = [
    ["Artikel", "Description", "Family", "Material", "Mass (g)", "Revised", "Use"],
    [1001, "M4 x 10", "bolt", "steel", 1.5, datetime(2024, 3, 1), "train"],
    [1002, None, "nut", "brass", 2, datetime(2024, 4, 2), "test"],
]


def encode_table(name, rows, merged_ranges=()):
    if name.endswith(".csv"):
        return "".join(";".join("" if cell is None else str(cell) for cell in row) + "\n" for row in rows)
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell_range in merged_ranges:
        book.active.merge_cells(cell_range)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def write_table(directory, name, rows, merged_ranges=()):
    return write_dataset(write_dataset(directory, MESH_NAMES), {name: encode_table(name, rows, merged_ranges)}) / name


def add_file_suffixes(rows):
    return [[f"{row[0]}.off" if isinstance(row[0], int) else row[0], *row[1:]] for row in rows]


@pytest.mark.parametrize("name", ["parts.xlsx", "parts.csv"])
@pytest.mark.parametrize("as_directory", [False, True])
@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (PART_ROWS, LabelColumns("artikel", " FAMILY", "Use")),
        ([["Parts list", "2024"], [], *PART_ROWS], LabelColumns(label="Family")),
        (PART_ROWS, LabelColumns("1", "Family")),
        (PART_ROWS[1:], LabelColumns("1", "3", "7")),
        (add_file_suffixes(PART_ROWS), LabelColumns(label="3")),
        ([row[::-1] for row in PART_ROWS], LabelColumns("Artikel", "5")),
    ],
)
def test_columns_are_selected_by_name_or_number(tmp_path, name, as_directory, rows, columns):
    table = write_table(tmp_path, name, rows)
    assert get_labels_and_splits(index_source(tmp_path if as_directory else table, None, columns)) == EXPECTED


def test_selected_columns_override_the_standard_names(tmp_path):
    rows = [["file", "mesh", "label", "set", "fold"], ["a.step", "1001.off", "x", "bolt", "train"]]
    dataset_index = index_source(write_table(tmp_path, "t.csv", rows), None, LabelColumns("mesh", "set"))
    assert get_labels_and_splits(dataset_index) == {"m/1001.off": ("bolt", "train")}
    assert dataset_index.shape_refs[0].metadata == {"file": "a.step", "label": "x"}


@pytest.mark.parametrize("name", ["parts.xlsx", "parts.csv"])
@pytest.mark.parametrize("as_directory", [False, True])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (LabelColumns(), "--label-column"),
        (LabelColumns(label="Famly"), "--label-column 'Famly' is not among its columns: 1 'Artikel', 2 'Description'"),
        (LabelColumns(label="8"), "--label-column '8' is not among"),
        (LabelColumns("0", "3"), "--file-column '0' is not among"),
        (LabelColumns("1", "Artikel"), "--label-column 'Artikel' is also the file column"),
        (LabelColumns(label="Family", split="Material"), "'steel' is not a split.*--split-column"),
        (LabelColumns("Material", "Family"), "(none of the files|no column of it names).*--file-column"),
    ],
)
def test_column_errors_name_the_option(tmp_path, name, as_directory, columns, message):
    table = write_table(tmp_path, name, add_file_suffixes(PART_ROWS))
    with pytest.raises(InputError, match=message):
        index_source(tmp_path if as_directory else table, None, columns)


def test_prediction_needs_only_the_file_column(tmp_path):
    rows = [["Drawing", "Artikel", "Set", "Material"], ["a.step", 1001, "kit A", "steel"], ["b.step", 1002, "B", "tin"]]
    shape_refs = list_shapes_in_paths([write_table(tmp_path, "t.xlsx", rows)], file_column="Artikel")
    assert [shape_ref.path for shape_ref in shape_refs] == [tmp_path / name for name in MESH_NAMES]


def test_cloud_is_not_a_table_despite_label_column(tmp_path):
    write_dataset(tmp_path, {"a.csv": "x,y,z,kind\n" + format_table(make_random_clouds(1, channels=4)[0], ",")})
    assert list(get_labels_and_splits(index_source(tmp_path / "a.csv", None, LabelColumns(label="kind")))) == ["a.csv"]


def test_merged_cell_applies_to_every_row_that_it_spans(tmp_path):
    rows = [["Parts"], ["file", "label", "split"], ["1001.off", "bolt", "test"], [], ["1002.off"], ["3.off"]]
    table = write_table(write_dataset(tmp_path, ["3.off"]), "t.xlsx", rows, ["A1:C1", "B3:B5", "C3:C9"])
    assert get_labels_and_splits(index_source(table)) == dict.fromkeys(MESH_NAMES, ("bolt", "test")) | {
        "3.off": (None, "test")
    }


def test_other_columns_are_metadata(tmp_path):
    dataset_index = index_source(write_table(tmp_path, "t.xlsx", PART_ROWS), None, LabelColumns(label="Family"))
    assert [shape_ref.metadata for shape_ref in dataset_index.shape_refs] == [
        {"Description": "M4 x 10", "Material": "steel", "Mass (g)": "1.5", "Revised": "2024-03-01"},
        {"Material": "brass", "Mass (g)": "2", "Revised": "2024-04-02"},
    ]


def test_unit_and_total_rows_are_skipped_and_metadata_spaces_are_normalised(tmp_path):
    rows = [
        ["file", "label", "mass", "use"],
        [None, None, "kg"],
        ["1001.off", "bolt", 2, "M4\xa0only"],
        ["Total", None, 2],
    ]
    (shape_ref,) = index_source(write_table(tmp_path, "t.csv", rows)).shape_refs
    assert (shape_ref.name, shape_ref.metadata) == ("m/1001.off", {"mass": "2", "use": "M4 only"})


def test_metadata_is_retained_when_a_directory_gives_the_label(tmp_path):
    write_dataset(tmp_path / "set", ["bolt/a.off", "nut/b.off"])
    write_dataset(tmp_path, {"t.csv": "file,label,bin,bin\nset/bolt/a.off,,4,5\nset/nut/b.off,nut,6,\n"})
    dataset_indices = index_sources([tmp_path / "t.csv", tmp_path / "set"])
    assert {ref.label: ref.metadata for index in dataset_indices for ref in index.shape_refs} == {
        "bolt": {"bin": "4", "bin (4)": "5"},
        "nut": {"bin": "6"},
    }


@pytest.mark.slow
def test_import_stores_metadata_and_keys_only_the_options_that_are_set(tmp_path):
    options = {"points": 64, "artifacts": tmp_path / "store"}
    names = [f"{index}.off" for index in range(4)]
    table = "file,label,split,size\n" + "".join(f"{name},a,train,M{name[0]}\n" for name in names)
    directory = write_dataset(write_dataset(tmp_path / "set", names), {"t.csv": table})
    subset = ShapesReader(v2gcli.import_shapes(directory / "t.csv", train_size=2, **options).path)
    assert subset.metadata == [{"size": f"M{name[0]}"} for name in subset.table.names]
    assert len(subset.metadata) == 2

    shapes = v2gcli.import_shapes(directory / "t.csv", label_column=4, **options)
    assert (shapes.info.classes, shapes.settings["label_column"]) == (["M0", "M1", "M2", "M3"], "4")
    assert find_unchanged_sources(Store(options["artifacts"]), shapes) == [directory / "t.csv"]
    with pytest.raises(InputError, match="--label-column is for a label table, and these shapes are imported"):
        v2gcli.visibility(shapes, label_column="size", artifacts=options["artifacts"])

    (directory / "t.csv").unlink()
    shapes = v2gcli.import_shapes(directory, **options)
    assert not {"metadata", "file_column", "label_column", "split_column"} & set(shapes.settings)
    assert ShapesReader(shapes.path).metadata == [{}] * 4
    with pytest.raises(InputError, match=r"--label-column is for a label table, but .*set has none"):
        v2gcli.visibility(directory, label_column="size", artifacts=options["artifacts"])
