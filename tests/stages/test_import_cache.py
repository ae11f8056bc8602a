"""An import is rebuilt when its input changes, and a shape is parsed again only when its own input does."""

import numpy as np
import pytest
import trimesh

import v2gcli
from tests.io.box import VERTICES
from tests.io.test_gltf import Model
from v2gcli.io.readers import read_shape
from v2gcli.stages.shape_reading import FIXED_FORMAT_AXES
from v2gcli.store.shapes import ShapesReader


@pytest.mark.parametrize(
    ("buffer_name", "encoding"),
    [("box.dat", "utf-8"), ("box", "utf-8"), (".data/box", "utf-8"), ("box.dat", "utf-16"), ("box.dat", "latin-1")],
)
def test_an_edited_gltf_buffer_is_read_again_whatever_its_name(tmp_path, buffer_name, encoding):
    (buffer_path := tmp_path / "data" / buffer_name).parent.mkdir(parents=True)
    (tmp_path / "data/box.gltf").write_text(
        Model().encode(buffer_name).replace('"2.0"', '"2.0", "copyright": "©"'), encoding
    )
    radii = []
    for scale in (1, 3):
        buffer_path.write_bytes(Model(np.array(VERTICES) * scale).data)
        radii.append(ShapesReader(v2gcli.import_shapes(tmp_path / "data", points=64).path).table.radii[0])
    assert radii[1] == pytest.approx(3 * radii[0], rel=1e-3)


def test_renaming_a_modelnet_class_parses_no_file(tmp_path):
    for number, name in enumerate(["bed/train/bed", "bed/test/bed", "desk/train/desk", "desk/test/desk"]):
        (path := tmp_path / f"data/{name}_{number:04}.off").parent.mkdir(parents=True)
        trimesh.creation.box((1, 2, 3 + number)).export(path)
    assert v2gcli.import_shapes(tmp_path / "data", points=64).info.layouts == ["ModelNet"]
    (tmp_path / "data/desk").rename(tmp_path / "data/table")
    renamed = v2gcli.import_shapes(tmp_path / "data", points=64)
    assert (renamed.info.classes, renamed.manifest["run"]["computed"]) == (["bed", "table"], 0)
    assert v2gcli.import_shapes(tmp_path / "data", points=64, up="y").manifest["run"]["computed"] == 4


@pytest.mark.parametrize(("suffix", "default_up", "other_up"), [(".glb", "y", "z"), (".stl", "z", "y")])
def test_passing_the_default_up_axis_parses_no_file(tmp_path, suffix, default_up, other_up):
    trimesh.creation.box((1, 2, 3)).export(path := tmp_path / f"box{suffix}")
    imports = [v2gcli.import_shapes(path, points=64, up=up) for up in (None, default_up, other_up)]
    assert [shapes.manifest["run"]["computed"] for shapes in imports] == [1, 0, 1]


def test_the_row_keys_assume_the_axis_that_each_reader_declares(tmp_path):
    for suffix in (".off", ".obj", ".ply", ".stl", ".glb"):
        trimesh.creation.box((1, 2, 3)).export(path := tmp_path / f"box{suffix}")
        assert read_shape(path).up == FIXED_FORMAT_AXES[suffix]
