"""Listing a source's files, and path lists as `import` and `predict` read them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.datasets.builders import encode_hdf5, get_labels_and_splits, make_random_clouds, write_dataset
from v2gcli.datasets.inputs import StageInputs
from v2gcli.datasets.layout_detection import index_source
from v2gcli.datasets.sources import list_source_files
from v2gcli.errors import InputError
from v2gcli.inference.inputs import list_shapes_in_paths
from v2gcli.store.store import Store


def list_source_names(path):
    source_files = list_source_files(path)
    assert all(file.is_file() for _, file in source_files)
    return [name for name, _ in source_files]


def test_directory_lists_only_dataset_files(tmp_path):
    expected = ["a/1.OFF", "a/1.bin", "a/1.seg", "a/1_labels.txt", "labels.csv", "x_0_id2file.json"]
    ignored = [
        "a/1.png",
        "run.json",
        ".git/x.off",
        "__MACOSX/a.off",
        "a/._1.off",
        "out/.v2g-store",
    ]
    ignored += ["out/shapes-0123456789abcdef/x.npy"]
    assert list_source_names(write_dataset(tmp_path, ignored + expected)) == expected


def test_directory_symlinks_are_followed_without_cycles(tmp_path):
    write_dataset(tmp_path, ["set/a/1.off", "elsewhere/2.off", "outside.off"])
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/up").symlink_to(tmp_path)
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "set")
    (tmp_path / "set/self.off").symlink_to("self.off")
    assert list_source_names(tmp_path / "set") == ["a/1.off", "b/2.off"]


def test_archive_or_cloud_lists_only_itself(tmp_path):
    assert list_source_names(write_dataset(tmp_path / "set.zip", ["a.off"])) == ["set.zip"]
    assert list_source_names(write_dataset(tmp_path, {"scan.csv": "id,x,y,z,label\n1,0,0,0,4\n"}) / "scan.csv") == [
        "scan.csv"
    ]


def test_table_lists_its_files_and_their_buffers(tmp_path):
    gltf = json.dumps({"buffers": [{"uri": "b%201.dat"}, {"uri": "data:,"}]})
    files = {"t/l.csv": "A.off,x\n../b.gltf,y\ngone.off,y\n", "t/a.off": "", "t/c.off": "", "b.gltf": gltf}
    write_dataset(tmp_path, files | {"b 1.dat": ""})
    assert list_source_names(tmp_path / "t/l.csv") == ["../b 1.dat", "../b.gltf", "a.off", "l.csv"]
    assert list_source_names(tmp_path / "b.gltf") == ["b 1.dat", "b.gltf"]


def test_missing_path_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no such file or directory"):
        list_source_files(tmp_path / "gone")


@pytest.mark.slow
def test_cache_hit_imports_nothing_heavy():
    script = "import sys, v2gcli.datasets.sources, v2gcli.datasets.downloads; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "h5py", "pooch", "requests", "numba", "torch"} & set(modules)


NAMES = ["nut/M4.off", "screw/Screw M5x10 8,8.off", "screw/a;b,ü.off", "screw/M6 10,9.off"]


@pytest.mark.parametrize("names", [NAMES, NAMES[1:2], NAMES[::-1]])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(("suffix", "line"), [(".txt", "{}\n"), (".lst", "{}\r\n\r\n"), (".csv", '"{}"\n')])
def test_each_line_is_one_path(tmp_path, names, encoding, suffix, line):
    path = write_dataset(tmp_path, NAMES) / f"list{suffix}"
    path.write_bytes("".join(map(line.format, ["path", *names])).encode(encoding))
    shape_refs = list_shapes_in_paths([path])
    assert [shape.name for shape in shape_refs] == [str(tmp_path / name) for name in names]
    assert all(shape.read().is_mesh for shape in shape_refs)
    assert list(get_labels_and_splits(index_source(path))) == sorted(names)


def test_list_takes_classes_and_splits_from_the_directories(tmp_path):
    names = {"a/train/1,5.off": ("a", "train"), "b/test/1,5.off": ("b", "test")}
    write_dataset(write_dataset(tmp_path, list(names)), {"files.csv": "\n".join(names)})
    assert (
        get_labels_and_splits(index_source(tmp_path / "files.csv"))
        == get_labels_and_splits(index_source(tmp_path))
        == names
    )


def test_label_before_the_path_is_still_a_table(tmp_path):
    write_dataset(write_dataset(tmp_path, ["a.off", "b.off"]), {"l.txt": "nut,a.off\nbolt,b.off\n"})
    assert index_source(tmp_path / "l.txt").classes == ["bolt", "nut"]
    assert [shape.path.name for shape in list_shapes_in_paths([tmp_path / "l.txt"])] == ["a.off", "b.off"]


def test_non_utf8_file_name_is_resolved(tmp_path):
    write_dataset(write_dataset(tmp_path, [os.fsdecode(b"\xe9.off")]), {"l.txt": b"\xe9.off\n"})
    assert list_shapes_in_paths([tmp_path / "l.txt"])[0].read().is_mesh


def test_predict_uses_the_layout_up_axis(tmp_path):
    array_file = encode_hdf5(data=make_random_clouds(2), label=[0, 1])
    write_dataset(tmp_path, {"m/ply_data_test0.h5": array_file, "other/x.h5": array_file})
    write_dataset(tmp_path, {f"scans/{split}/test_objectdataset.h5": array_file for split in ("main_split", "split1")})
    for source, up in {"m": "y", "m/ply_data_test0.h5": "y", "scans": "y", "other": None}.items():
        assert {shape.layout_up and shape.layout_up.axis for shape in list_shapes_in_paths([tmp_path / source])} == {up}


@pytest.mark.parametrize("mode", [0o000, 0o444])
@pytest.mark.parametrize("source", [".", "locked", "locked/b.off", "labels.csv"])
def test_unreadable_directory_is_reported_as_such(tmp_path, monkeypatch, mode, source):
    write_dataset(write_dataset(tmp_path, ["open/a.off", "locked/b.off"]), {"labels.csv": "locked/b.off,x\n"})
    monkeypatch.chdir(tmp_path)
    store, user_id = Store(tmp_path / "store"), os.geteuid()
    tmp_path.chmod(0o755)
    Path("locked").chmod(mode)
    os.seteuid(user_id or 65534)  # Permissions do not apply to root.
    try:
        with pytest.raises(InputError, match="directory locked cannot be read: Permission denied"):
            list_source_files(*StageInputs.from_arguments(store, source).sources)
    finally:
        os.seteuid(user_id)
        Path("locked").chmod(0o755)
