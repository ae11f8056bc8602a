"""One box, as scanners, CAD programs and spreadsheets leave it."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.io.box import BOX_FILES, assert_rejected, compute_area, compute_volume, require_module
from v2gcli.cli.main import SignalInterrupt
from v2gcli.datasets.layout_detection import index_source
from v2gcli.errors import InputError
from v2gcli.geometry.normalisation import preprocess_shape
from v2gcli.inference.inputs import list_shapes_in_paths
from v2gcli.io import errors
from v2gcli.io.errors import translate_library_errors
from v2gcli.io.file_types import SHAPE_SUFFIXES
from v2gcli.io.readers import read_shape
from v2gcli.store.artifact import SamplingConfig


@pytest.mark.parametrize("suffix", sorted(SHAPE_SUFFIXES))
def test_every_format_rejects_lfs_pointers_html_and_empty_files(suffix):
    assert_rejected((BOX_FILES / "bad/lfs_pointer.off").read_bytes(), suffix, "git lfs pull")
    assert_rejected((BOX_FILES / "bad/html_page.off").read_bytes(), suffix, "web page")
    assert_rejected(b"", suffix, "empty")


def test_a_wrong_suffix_is_named():
    assert_rejected("1 2 3", ".docx", "not that of a supported format")
    assert_rejected((BOX_FILES / "ply_ascii.ply").read_bytes(), ".txt", r"rename it to end in \.ply")


def test_paths_that_are_not_files(tmp_path):
    (tmp_path / "directory.off").mkdir()
    os.mkfifo(tmp_path / "pipe.off")
    for name, cause in (("absent.off", "No such file"), ("directory.off", "not a file"), ("pipe.off", "not a file")):
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_shape(tmp_path / name)


def test_a_file_past_the_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(errors, "MAX_FILE_BYTES", 100)
    with pytest.raises(InputError, match="155 bytes, over the limit of 100"):
        read_shape(BOX_FILES / "off_plain.off")


@pytest.mark.parametrize("error", [SignalInterrupt, KeyboardInterrupt, MemoryError])
def test_interrupts_and_memory_errors_propagate(error):
    with pytest.raises(error), translate_library_errors("LAS"):
        raise error


@pytest.mark.parametrize("error", [IndexError, type("PanicException", (BaseException,), {})])
def test_other_library_exceptions_become_input_errors(error):
    with pytest.raises(InputError, match="not valid LAS"), translate_library_errors("LAS"):
        raise error


MANIFEST = json.loads((BOX_FILES / "manifest.json").read_text())
# Of the files that the manifest lets a reader accept or reject, these are rejected.
AMBIGUOUS_FILES = {"ply_named_off.off", "stl_ascii_no_endsolid.stl"}


@pytest.mark.parametrize("name", MANIFEST["files"])
def test_matches_the_manifest(name):
    expected = MANIFEST["files"][name]["expect"]
    if expected == "refuse" or name in AMBIGUOUS_FILES:
        assert expected.endswith("refuse")
        with pytest.raises(InputError, match=rf"{name}: .+; .+"):
            read_shape(BOX_FILES / name)
        return
    shape = read_shape(BOX_FILES / name)
    assert (shape.vertices.dtype, shape.faces.dtype) == (np.float64, np.int32)
    assert shape.up == ("y" if name.startswith("gl") else None)
    np.testing.assert_allclose([shape.vertices.min(0), shape.vertices.max(0)], MANIFEST["bounds"], atol=1e-6)
    if expected.startswith("points"):
        assert (len(shape.vertices), shape.is_mesh) == (MANIFEST["n_points"], False)
        return
    assert compute_area(shape) == pytest.approx(MANIFEST["area"] * (2 if "double_sided" in name else 1))
    if name not in ("off_double_sided.off", "off_mixed_winding.off"):
        assert compute_volume(shape) == pytest.approx(MANIFEST["volume"])


FIELD_FILES = Path(__file__).parent / "field-files"
FILES = json.loads((FIELD_FILES / "manifest.json").read_text())["files"]
TABLES = [name for name in FILES if FILES[name]["kind"] == "labels"]
# Of the files that the manifest lets a reader accept or reject, these are rejected, each with this remedy.
REJECTED_FILES = {
    "fbx.fbx": "Blender",
    "usd.usda": "Blender",
    "wrl_v1.wrl": "VRML 1.0; open it in",
    "x3d_extrusion.x3d": "Extrusion node is not read; open it in",
    "lidar_bin.bin": "np.fromfile",
}
EXTRAS = {"web3d_primitive.wrl": "pymeshlab", "draco.glb": "DracoPy"}


@pytest.mark.parametrize("name", sorted(FILES.keys() - TABLES - REJECTED_FILES.keys()))
def test_a_shape_file_matches_the_manifest(name):
    if name in EXTRAS:
        require_module(EXTRAS[name])
    expected, path = FILES[name], FIELD_FILES / name
    (entry,), (shape_ref,) = index_source(path).shape_refs, list_shapes_in_paths([path])
    for shape in (read_shape(path), entry.read().shape, shape_ref.read()):
        points = shape.vertices
        assert shape.is_mesh == (expected["kind"] == "mesh")
        assert len(points) == expected.get("count", len(points))
        if shape.is_mesh:
            assert compute_area(shape) == pytest.approx(expected["area"], rel=1e-3)
        if expected.get("through") == "import":
            points = points[preprocess_shape(shape, SamplingConfig(points=1024)).source_indices]
        np.testing.assert_allclose(np.ptp(points, axis=0), expected["extents"], atol=2e-3)


@pytest.mark.parametrize("name", REJECTED_FILES)
def test_a_rejection_gives_a_remedy(name):
    assert FILES[name]["or_refuse"]
    (entry,) = index_source(FIELD_FILES / name).shape_refs
    with pytest.raises(InputError, match=f"{name}: .*{REJECTED_FILES[name]}"):
        entry.read()


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("by_directory", [False, True])
def test_a_table_matches_the_manifest(tmp_path, name, by_directory):
    for linked_name in (name, "meshes"):
        (tmp_path / linked_name).symlink_to(FIELD_FILES / linked_name)
    index = index_source(tmp_path if by_directory else tmp_path / name)
    assert Counter(entry.split for entry in index.shape_refs) == {
        split: FILES[name][split] for split in ("train", "test")
    }
    assert index.classes in (["boulon", "écrou"], ["hex bolt", "wing nut"])
    assert [entry.label for entry in index.shape_refs] == index.classes * 3
    assert all(entry.read().shape.is_mesh for entry in index.shape_refs)
