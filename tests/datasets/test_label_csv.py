import io

import openpyxl
import pytest

from tests.datasets.builders import (
    format_table,
    get_labels_and_splits,
    make_off_text,
    make_random_clouds,
    write_and_index_dataset,
    write_dataset,
)
from tests.inference.commands import run_command
from v2gcli.datasets.layout_detection import index_source
from v2gcli.datasets.sources import list_source_files
from v2gcli.errors import InputError

MESHES = {"m/a.off": make_off_text(1), "m/b.off": make_off_text(2)}
EXPECTED = {"m/a.off": ("bolt", "train"), "m/b.off": ("hex nut", "test")}
FORMS = {
    "clean": "file,label,split\nm/a.off,bolt,train\nm/b.off,hex nut,test\n",
    "no header": "m/a.off,bolt,train\nm/b.off,hex nut,test",
    "excel": "\ufeffsep=;\r\nFile Name;Class;Set;\r\nm\\a.off;bolt;Training;\r\n;;;\r\n.\\m\\b.off;hex nut;TEST;\r\n",
    "title and tabs": "Parts, 2024\n\nsplit\tcategory\tpath\ntrain\tbolt\tm/a.off\ntest\thex nut\tm/b.off\n# end\n",
    "pandas": ',file,label,split,mass\n0,"m/a.off", "bolt" ,train,1\n1,m/b.off,hex nut,test,2\n',
    "other headings": "teil,art,menge\rm/a.off,bolt,train\rm/b.off,hex nut,test\r",
    "case, no extension": "file,label,split\nM/A,bolt,train\nm/B.OFF,hex nut,test\n",
    "bare stems": "id,label,split\na,bolt,train\nb,hex nut,test\n",
    "bare stems, no header": "a;bolt;train\nb;hex nut;test\n",
    "bare stems, other columns": "mass,Part No.,category,set\n1.5,a,bolt,train\n2.5,b,hex nut,test\n",
    "bare names": "file,label,split\na.off,bolt,train\nB.off,hex nut,test\n",
    "odd spaces": "file,label,split\nm/a.off,bolt\u200b,train\xa0\nm/b.off,hex\xa0 nut,test\n",
    "unicode text": "file\tlabel\tsplit\r\nm/a.off\tbolt\ttrain\r\nm/b.off\thex nut\ttest\r\n".encode("utf-16"),
    "windows": "Größen\nfile;label;split\nm/a.off;bolt;train\nm/b.off;hex\xa0nut;test\n".encode("cp1252"),
    "from a chat": "```\nfile,label,split\nm/a.off,bolt,\uff54\uff52\uff41\uff49\uff4e\nm/b.off,hex\tnut,test\n```\n",
    "repeated": "file,label,split\nm/a.off,bolt,train\nfile,label,split\nm/a.off,Bolt,train\nm/b.off,hex nut,test\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_table_formatting_variants_are_parsed(tmp_path, form):
    dataset_index = index_source(write_dataset(tmp_path, MESHES | {"labels.csv": FORMS[form]}) / "labels.csv")
    assert get_labels_and_splits(dataset_index) == EXPECTED
    assert dataset_index.shape_refs[1].read().shape.vertices.max() == 2


@pytest.mark.parametrize("form", [form for form in FORMS if form != "other headings"])
def test_table_inside_an_archive_is_used(tmp_path, form):
    files = MESHES | {"labels.csv": FORMS[form], "m/c.off": make_off_text()}
    dataset_index = write_and_index_dataset(tmp_path / "set.zip", {f"set/{name}": data for name, data in files.items()})
    assert get_labels_and_splits(dataset_index) == {f"set/{name}": assignment for name, assignment in EXPECTED.items()}
    assert dataset_index.ignored_file_counts == {".off": 1}
    assert "set/m/c.off" in dataset_index.messages[-1]


@pytest.mark.parametrize(
    "listed_name", ["a.off", "set/m/a.off", "C:\\Users\\me\\m\\a.off", "/data/m/a.off", "../m/a.off"]
)
def test_paths_with_another_prefix_are_resolved(tmp_path, listed_name):
    dataset_index = write_and_index_dataset(
        tmp_path, {"set/m/a.off": make_off_text(), "set/meta/l.csv": f"file,label\n{listed_name},7\n"}
    )
    assert get_labels_and_splits(dataset_index) == {"set/m/a.off": ("7", None)}


def encode_workbook(**sheets):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "on", "the", "parts"])
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("source", ["", "l.xlsx"])
def test_workbook_is_parsed(tmp_path, source):
    rows = [["Parts"], [], [None, "id", "class", "split"], [None, 7, 1.0, "train"], [None, 12.0, "#N/A", None]]
    write_dataset(
        tmp_path,
        {
            "m/0007.off": make_off_text(),
            "m/12.off": make_off_text(),
            "l.xlsx": encode_workbook(parts=rows),
            "~$l.xlsx": "lock",
        },
    )
    assert get_labels_and_splits(index_source(tmp_path / source)) == {
        "m/0007.off": ("1", "train"),
        "m/12.off": (None, None),
    }


def test_worksheet_titles_give_splits(tmp_path):
    first, second = [["m/a.off", "bolt"]], [["m/b.off", "hex nut"]]
    assert (
        get_labels_and_splits(
            write_and_index_dataset(tmp_path, MESHES | {"l.xlsx": encode_workbook(train=first, test=second)})
        )
        == EXPECTED
    )
    with pytest.raises(InputError, match="the sheets old, new all label shapes"):
        write_and_index_dataset(tmp_path, {"l.xlsx": encode_workbook(old=first, new=second)})


def test_whitespace_separated_table_allows_spaces_in_paths(tmp_path):
    write_dataset(
        tmp_path, {"m/a b.off": make_off_text(), "m/c.off": make_off_text(), "labels.txt": "m/a b.off  3\nm/c.off 10\n"}
    )
    for source in (tmp_path, tmp_path / "labels.txt"):
        assert get_labels_and_splits(index_source(source)) == {"m/a b.off": ("3", None), "m/c.off": ("10", None)}


def test_unlabelled_directory_need_not_be_listed_in_the_table(tmp_path):
    dataset_index = write_and_index_dataset(
        tmp_path, MESHES | {"l.csv": FORMS["clean"], "unlabelled/c.off": make_off_text(), "old/d.off": make_off_text()}
    )
    assert get_labels_and_splits(dataset_index) == EXPECTED | {"unlabelled/c.off": (None, None)}


def test_leading_unlabelled_rows_are_indexed(tmp_path):
    write_dataset(
        tmp_path, MESHES | {"m/c.off": make_off_text(), "l.csv": "m/c.off,\nm/a.off,'-x\nm/b.off,Unlabelled\n"}
    )
    assert [shape_ref.label for shape_ref in index_source(tmp_path / "l.csv").shape_refs] == ["-x", None, None]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.xls", b"\xd0\xcf\x11\xe0", r"reads no labels from \.xls"),
        ("annotations.json", '{"a": "bolt"}', r"reads no labels from \.json"),
        ("parts.xlsx", b"PK\x03\x04 cut", "cannot be read as a workbook"),
        ("parts.csv", FORMS["other headings"], "no column is named label"),
        ("parts.csv", "id,label\nx,bolt\ny,nut\n", "no column of it names the shape files"),
        ("train.txt", "m/a.off 0\nm/b.off 1\n", "pass the table itself"),
        ("labels.txt", "bolt\nnut\n", "no column of it names the shape files"),
    ],
)
def test_table_that_cannot_be_read_does_not_leave_the_shapes_unlabelled(tmp_path, name, content, message):
    with pytest.raises(InputError, match=rf"{name}.*{message}.*move it out"):
        write_and_index_dataset(tmp_path / "flat", MESHES | {name: content})
    assert name in [source_name for source_name, _ in list_source_files(tmp_path / "flat")]
    assert write_and_index_dataset(
        tmp_path / "sorted", MESHES | {"n/c.off": make_off_text(), name: content}
    ).classes == ["m", "n"]


def test_table_of_class_numbers_is_not_a_label_table(tmp_path):
    files = {f"{label}/{number}.off": make_off_text() for label in "ab" for number in (0, 1)}
    assert write_and_index_dataset(tmp_path, files | {"classes.csv": "id,label\n0,x\n1,y\n"}).classes == ["a", "b"]


@pytest.mark.parametrize("header", ["id,x,y,z,label\n", "n,east,north,up,class\n"])
def test_cloud_with_point_labels_is_not_a_label_table(tmp_path, header):
    write_dataset(tmp_path, {"1.csv": header + "".join(f"{row},0.5,{row}.5,2.5,wall\n" for row in range(5))})
    assert (
        list(get_labels_and_splits(index_source(tmp_path)))
        == list(get_labels_and_splits(index_source(tmp_path / "1.csv")))
        == ["1.csv"]
    )


def test_per_split_tables_are_concatenated(tmp_path):
    files = MESHES | {"train.csv": "m/a.off,bolt", "test.csv": "m/b.off,hex nut"}
    assert get_labels_and_splits(write_and_index_dataset(tmp_path, files)) == EXPECTED


def test_two_tables_are_variants(tmp_path):
    write_dataset(tmp_path, MESHES | {"coarse.csv": "m/a.off,part", "fine.csv": FORMS["clean"]})
    with pytest.raises(InputError, match=r"coarse\.csv\n  fine\.csv"):
        index_source(tmp_path)
    assert get_labels_and_splits(index_source(tmp_path, "fine.csv")) == EXPECTED


def test_unrelated_tables_do_not_relabel_class_directories(tmp_path):
    files = {
        "a/1.off": make_off_text(),
        "b/1.csv": "File,scan\n" + format_table(make_random_clouds(1)[0], ","),
        "sizes.csv": "file,bytes\na/1.off,9",
    }
    dataset_index = write_and_index_dataset(tmp_path, files)
    assert (dataset_index.classes, dataset_index.ignored_file_counts) == (["a", "b"], {".csv": 1})
    assert "Ignored sizes.csv: no column is named label" in dataset_index.messages[-1]


def test_table_of_splits_keeps_the_class_directories(tmp_path):
    dataset_index = write_and_index_dataset(
        tmp_path,
        {"a/1.off": make_off_text(), "b/1.off": make_off_text(), "s.csv": "file,split\na/1.off,val\nb/1.off,test"},
    )
    assert get_labels_and_splits(dataset_index) == {"a/1.off": ("a", "val"), "b/1.off": ("b", "test")}


def test_absent_file_fails_when_read(tmp_path):
    dataset_index = write_and_index_dataset(tmp_path, MESHES | {"l.csv": "m/a.off,x\nm/b.off,\nz.off,y\n"})
    assert [shape_ref.label for shape_ref in dataset_index.shape_refs] == ["x", None, "y"]
    with pytest.raises(InputError, match=r"z\.off: l\.csv, line 3 names it"):
        dataset_index.shape_refs[2].read()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label,split\nm/a.off,x,trian\n", "line 2: 'trian' is not a split"),
        ("m/a.off,x\nm/a.off,y\n", "line 2: m/a.off has another label or split in l.csv, line 1"),
        ("m/a.off,x,1\n", "which of the columns 2, 3"),
        ("file,label\nm/a.off,nut, hex\n", "3 cells under 2 headings"),
        ('file,label\nm/a.off,"x\nm/b.off,y\n', "quote"),
        ("file,label\n,x\nm/a.off,y\n", "line 2: the file's name is missing"),
        ("file,label\nm/a.off,x\0\n", "control character"),
        ("file,label\n", "names no files"),
        ("file,label\nq.off,x\n", "none of the files"),
        ("file,label\na.off,x\n", "could be m/a.off, n/a.off"),
        ("m/a.off,стул\nm/b.off,кровать\n".encode("cp1251"), "Save it as UTF-8"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        write_and_index_dataset(tmp_path, MESHES | {"n/a.off": make_off_text(), "l.csv": table})


@pytest.mark.parametrize("source", ["", "l.csv"])
def test_table_with_no_splits_keeps_those_of_the_directories(tmp_path, source):
    names = ["train/a.off", "train/b.off", "test/c.off"]
    write_dataset(write_dataset(tmp_path, names), {"l.csv": "file,label\ntrain/a.off,x\ntrain/b.off,y\ntest/c.off,x\n"})
    assert [get_labels_and_splits(index_source(tmp_path / source))[name][1] for name in names] == [
        "train",
        "train",
        "test",
    ]
    write_dataset(tmp_path, {"l.csv": "file,label,split\ntrain/a.off,x,val\ntrain/b.off,y,\ntest/c.off,x,\n"})
    assert [get_labels_and_splits(index_source(tmp_path / source))[name][1] for name in names] == ["val", None, None]


@pytest.mark.slow
def test_saved_predictions_never_replace_the_labels(tiny, tmp_path, capfd):
    truth = get_labels_and_splits(write_and_index_dataset(tmp_path, ["bolt/a.off", "nut/b.off"]))
    run_command(capfd, "predict", tiny.model.path, tmp_path, "--top-k", 2, "--out", tmp_path / "answers.csv")
    dataset_index = index_source(tmp_path)
    assert get_labels_and_splits(dataset_index) == truth
    assert "answers.csv: it holds a model's predictions" in dataset_index.messages[-1]
    assert set(index_source(tmp_path / "answers.csv").classes) <= set(tiny.shapes.info.classes)


def test_numeric_labels_and_missing_values_are_normalised(tmp_path):
    rows = {"#8": "7", "a": "7.0", "b": "7", "c": "NULL", "d": "n/a", "e": "<NA>", "f": "Na"}
    table = "id,label\n# a comment, of two cells\n" + "".join(f"{stem},{label}\n" for stem, label in rows.items())
    dataset_index = write_and_index_dataset(
        tmp_path, {f"{stem}.off": make_off_text() for stem in rows} | {"l.csv": table}
    )
    assert [shape_ref.label for shape_ref in dataset_index.shape_refs] == ["7", "7", "7", None, None, None, "Na"]
