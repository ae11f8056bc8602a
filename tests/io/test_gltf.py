import base64
import json

import numpy as np
import pytest
import trimesh

from tests.io.box import FACES, QUADS, VERTICES, assert_box, assert_rejected, compute_volume, parse_content
from v2gcli.errors import InputError
from v2gcli.io.readers import read_shape

COMPONENTS = {"int8": 5120, "uint8": 5121, "int16": 5122, "uint16": 5123, "uint32": 5125, "float32": 5126}


class Model:
    """A glTF of one node with one primitive, for tests to alter."""

    def __init__(self, vertices=VERTICES, dtype="f4", **accessor):
        self.data, self.node = b"", {"mesh": 0}
        self.json = {"asset": {"version": "2.0"}, "accessors": [], "bufferViews": [], "nodes": [self.node]}
        positions = self.add_accessor(vertices, dtype, **accessor)
        self.primitive = {
            "attributes": {"POSITION": positions},
            "indices": self.add_accessor(FACES.reshape(-1, 1), "u1"),
        }
        self.json |= {"meshes": [{"primitives": [self.primitive]}], "scenes": [{"nodes": [0]}]}

    def add_view(self, array):
        self.json["bufferViews"].append({"buffer": 0, "byteOffset": len(self.data), "byteLength": array.nbytes})
        self.data += array.tobytes()
        return {"bufferView": len(self.json["bufferViews"]) - 1, "componentType": COMPONENTS[array.dtype.name]}

    def add_accessor(self, values, dtype="f4", **accessor):
        array = np.array(values, dtype)
        accessor_type = {1: "SCALAR", 16: "MAT4"}.get(array.shape[1], f"VEC{array.shape[1]}")
        self.json["accessors"].append(self.add_view(array) | {"count": len(array), "type": accessor_type} | accessor)
        return len(self.json["accessors"]) - 1

    def encode(self, uri=None):
        uri = uri or "data:application/octet-stream;base64," + base64.b64encode(self.data).decode()
        return json.dumps(self.json | {"buffers": [{"uri": uri, "byteLength": len(self.data)}]})


def make_strided():
    model = Model(np.column_stack([np.full(8, 9), VERTICES]), type="VEC3", byteOffset=4)
    model.json["bufferViews"][0]["byteStride"] = 16
    return model


def make_quantised():
    model = Model((VERTICES > 0) * 32767, "i2", normalized=True)
    model.node["scale"] = [1, 2, 3]
    model.json["extensionsRequired"] = ["KHR_mesh_quantization", "KHR_texture_basisu"]
    return model


def make_sparse():
    model = Model(np.vstack([VERTICES[:7], [9, 9, 9]]))
    changes = {"indices": model.add_view(np.array([7], "u2")), "values": model.add_view(VERTICES[7:].astype("f4"))}
    model.json["accessors"][0]["sparse"] = changes | {"count": 1}
    return model


def make_mirrored():
    model = Model()
    model.node["matrix"] = [-1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 1, 0, 0, 1]
    return model


def make_strips_beside_lines():
    model = Model()
    strips = [{"mode": 5, "indices": model.add_accessor(quad[[0, 1, 3, 2], None], "u4")} for quad in QUADS]
    wire = {"mode": 1, "attributes": {"POSITION": model.add_accessor(VERTICES * 9)}}
    model.json["meshes"][0]["primitives"] = [model.primitive | strip for strip in strips] + [wire]
    return model


def make_second_scene():
    model = Model()
    model.json["nodes"].append({"mesh": 0, "scale": [9, 9, 9]})
    model.json |= {"scenes": [{"nodes": [1]}, {"nodes": [0]}], "scene": 1}
    return model


def make_no_scene():
    model = Model(VERTICES / 2)
    model.json["nodes"].append({"children": [0], "scale": [2, 2, 2]})
    del model.json["scenes"]
    return model


def make_morphed():
    model = Model(VERTICES / 2)
    model.primitive["targets"] = [{"POSITION": model.add_accessor(VERTICES)}]
    model.json["meshes"][0]["weights"] = [0.5]
    return model


def make_skinned():
    model = Model(VERTICES / 2 + 1)
    inverse_bind = np.eye(4)
    inverse_bind[:3, 3] = -1
    model.node |= {"skin": 0, "scale": [9, 9, 9]}
    model.json["nodes"].append({"scale": [2, 2, 2]})
    model.json["scenes"][0]["nodes"].append(1)
    model.json["skins"] = [{"joints": [1], "inverseBindMatrices": model.add_accessor(inverse_bind.T.reshape(1, 16))}]
    joints, weights = model.add_accessor(np.zeros((8, 4)), "u1"), model.add_accessor(np.full((8, 4), 0.25))
    model.primitive["attributes"] |= {"JOINTS_0": joints, "WEIGHTS_0": weights}
    return model


def make_instanced(instance_count=2):
    model = Model()
    translations = model.add_accessor(np.arange(instance_count)[:, None] * [5, 0, 0])
    model.node["extensions"] = {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": translations}}}
    return model


FORMS = [
    make_strided,
    make_quantised,
    make_sparse,
    make_mirrored,
    make_strips_beside_lines,
    make_second_scene,
    make_no_scene,
    make_morphed,
    make_skinned,
]


@pytest.mark.parametrize("form", FORMS)
def test_valid_forms_are_parsed(form):
    assert_box(parse_content(form().encode(), ".gltf"))


def test_instances():
    shape = parse_content(make_instanced().encode(), ".gltf")
    np.testing.assert_array_equal(shape.vertices, np.vstack([VERTICES, VERTICES + np.array([5, 0, 0])]))
    assert compute_volume(shape) == pytest.approx(12)


def test_points():
    model = Model()
    model.primitive["mode"] = 0
    shape = parse_content(model.encode(), ".gltf")
    assert (shape.vertices.tolist(), shape.is_mesh, shape.up) == (VERTICES.tolist(), False, "y")


@pytest.mark.parametrize(("point_count", "is_mesh"), [(3, True), (8, True), (200, False)])
def test_of_a_mesh_and_points_the_larger_is_the_shape(point_count, is_mesh):
    model = Model()
    points = {
        "attributes": {"POSITION": model.add_accessor(np.random.default_rng(0).random((point_count, 3)))},
        "mode": 0,
    }
    model.json["meshes"][0]["primitives"].append(points)
    shape = parse_content(model.encode(), ".gltf")
    assert (shape.is_mesh, len(shape.vertices)) == (is_mesh, 8 if is_mesh else point_count)


def test_draco():
    draco = pytest.importorskip("DracoPy")
    compressed = draco.encode(VERTICES / [1, 2, 3], FACES, quantization_bits=20)
    model = Model()
    model.node["scale"] = [1, 2, 3]
    for accessor in model.json["accessors"]:
        del accessor["bufferView"]
    stored = {
        "bufferView": model.add_view(np.frombuffer(compressed, "u1"))["bufferView"],
        "attributes": {"POSITION": 0},
    }
    model.primitive["extensions"] = {"KHR_draco_mesh_compression": stored}
    assert_box(parse_content(model.encode(), ".gltf"))
    assert_box(parse_content(draco.encode(VERTICES, FACES, quantization_bits=20), ".drc"))
    assert parse_content(draco.encode(VERTICES), ".drc").vertices.shape == (8, 3)
    assert_rejected(compressed[:30], ".drc", "not valid Draco")


def test_nested_transforms_match_trimesh(tmp_path):
    model, generator = Model(), np.random.default_rng(0)
    model.json["nodes"] += [{"children": [0]}, {"children": [1]}]
    model.json["scenes"][0]["nodes"] = [2]
    for node in model.json["nodes"]:
        quaternion = generator.normal(size=4)
        node["rotation"] = (quaternion / np.linalg.norm(quaternion)).tolist()
        node["translation"], node["scale"] = generator.uniform(1, 2, (2, 3)).tolist()
    (path := tmp_path / "a.gltf").write_text(model.encode())
    np.testing.assert_allclose(read_shape(path).vertices, trimesh.load_mesh(path, process=False).vertices, atol=1e-6)


def test_buffers_come_only_from_the_models_directory(tmp_path):
    model, path = Model(), tmp_path / "model" / "a.gltf"
    (path.parent / "my data").mkdir(parents=True)
    for target in (path.parent / "my data" / "a.bin", tmp_path / "outside.bin"):
        target.write_bytes(model.data)
    (path.parent / "link.bin").symlink_to(tmp_path / "outside.bin")
    for uri in ("my%20data/a.bin", ".\\my data\\a.bin"):
        path.write_text(model.encode(uri))
        assert_box(read_shape(path))
    outside = tmp_path / "outside.bin"
    for uri in ("../outside.bin", "my data/%2e%2e/../outside.bin", str(outside), outside.as_uri(), "link.bin"):
        path.write_text(model.encode(uri))
        with pytest.raises(InputError, match="the model's directory"):
            read_shape(path)
    assert_rejected(model.encode("a.bin"), ".gltf", "separate file")


def test_invalid_files_are_rejected():
    cyclic, overrun, oversized = Model(), Model(count=9), make_instanced(1000)
    cyclic.node["children"] = [0]
    oversized.json["accessors"][1]["count"] = 3_000_000
    without_data = Model(count=100_000_000)
    del without_data.json["accessors"][0]["bufferView"]
    assert_rejected(without_data.encode(), ".gltf", "stores almost none")
    assert_rejected(cyclic.encode(), ".gltf", "appears twice")
    assert_rejected(overrun.encode(), ".gltf", "reaches outside")
    assert_rejected(oversized.encode(), ".gltf", "faces, over the limit")
    assert_rejected(Model(VERTICES[:7]).encode(), ".gltf", "beyond the 7")
    assert_rejected("[" * 100_000, ".gltf", "not valid glTF")
