"""glTF 2, GLB and Draco: a document's buffers and accessors, and its default scene as one shape."""

import base64
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from v2gcli.errors import InputError, import_extra
from v2gcli.io.assembly import MeshInstances, check_instance_count, make_mesh, merge_instances, triangulate_strip
from v2gcli.io.errors import (
    check_element_counts,
    check_file_content,
    make_parse_error,
    make_truncation_error,
    prefix_errors,
    quote_excerpt,
    translate_library_errors,
)
from v2gcli.io.file_types import MILLIMETRES_PER_METRE, decode_buffer_uri, parse_gltf_json
from v2gcli.io.point_fields import MIN_SPLAT_OPACITY, normalise_colours, normalise_normals
from v2gcli.structures.shape import PointCloud, Shape


def decode_draco(data: bytes) -> Any:
    """Decode Draco data with the `draco` extra. A decoded cloud has no `faces` attribute."""
    draco = import_extra("DracoPy", "draco", "reading Draco-compressed geometry")
    with translate_library_errors("Draco"):
        return draco.decode(data)


def parse_draco(data: bytes) -> Shape:
    geometry = decode_draco(data)
    with translate_library_errors("Draco"):
        attributes = {}
        for name, values, normalise in (
            ("colour", getattr(geometry, "colors", None), normalise_colours),
            ("normal", getattr(geometry, "normals", None), normalise_normals),
        ):
            if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1] >= 3:
                attributes[name] = normalise(values[:, :3])
        return make_mesh(
            PointCloud(np.reshape(geometry.points, (-1, 3)), attributes),
            np.asarray(getattr(geometry, "faces", []), np.int64),
        )


Json = dict[str, Any]
SiblingReader = Callable[[str], bytes]

_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
DRACO_EXTENSION = "KHR_draco_mesh_compression"
# The extensions that are implemented, and those that do not affect geometry.
_SUPPORTED_EXTENSIONS = re.compile(
    rf"{DRACO_EXTENSION}|KHR_mesh_quantization|EXT_mesh_gpu_instancing|KHR_node_visibility|KHR_gaussian_splatting"
    r"|CESIUM_RTC|\w+?_(materials?|texture|lights?|techniques?|blend|xmp|animation|audio|physics|interactivity"
    r"|node_hoverability|node_selectability|mesh_features|structural_metadata)(_\w+)?"
)
_SPLAT_OPACITY_ATTRIBUTE = "KHR_gaussian_splatting:OPACITY"
_UNSUPPORTED_VERSION_MESSAGE = "only glTF 2 is supported; export it again as glTF 2.0"


class GltfDocument:
    def __init__(self, data: bytes, read_sibling: SiblingReader | None) -> None:
        chunks = _split_glb_chunks(data) if data.startswith(b"glTF") else {b"JSON": memoryview(data)}
        self.json: Json = parse_gltf_json(bytes(chunks[b"JSON"]))
        self._binary_chunk, self._read_sibling = chunks.get(b"BIN\0"), read_sibling
        self._size = len(data)
        self._buffers: dict[int, memoryview] = {}
        self._decompressed: dict[int, np.ndarray] = {}
        if not str(self.json["asset"]["version"]).startswith("2"):
            raise InputError(_UNSUPPORTED_VERSION_MESSAGE)
        for extension in self.json.get("extensionsRequired", []):
            if not _SUPPORTED_EXTENSIONS.fullmatch(extension):
                raise InputError(
                    f"it requires the glTF extension {quote_excerpt(extension)}, which is not supported; "
                    "export it again without that extension (for compression, use Draco)"
                )

    def get_item(self, collection: str, index: int) -> Json:
        items = self.json.get(collection, [])
        if not 0 <= index < len(items):
            raise make_parse_error(f"it refers to item {index} of `{collection}`, which has {len(items)}")
        return items[index]

    def decompress_primitive(self, primitive: Json) -> None:
        """Fill the accessors of a primitive that is Draco-compressed and has no uncompressed fallback."""
        draco_extension, positions = (
            primitive.get("extensions", {}).get(DRACO_EXTENSION),
            primitive["attributes"]["POSITION"],
        )
        if (
            not draco_extension
            or positions in self._decompressed
            or "bufferView" in self.get_item("accessors", positions)
        ):
            return
        size = self.get_item("bufferViews", draco_extension["bufferView"])["byteLength"]
        mesh = decode_draco(self._read_buffer_view(draco_extension, size, 1, np.dtype("u1")).tobytes())
        for name, number in draco_extension["attributes"].items():
            self._decompressed[primitive["attributes"][name]] = mesh.get_attribute_by_unique_id(number)["data"]
        if hasattr(mesh, "faces"):
            if "indices" not in primitive:
                primitive["indices"] = len(self.json["accessors"])
                self.json["accessors"].append({"type": "SCALAR"})
            self._decompressed[primitive["indices"]] = np.reshape(mesh.faces, (-1, 1))

    def read_floats(self, index: int, component_count: int) -> np.ndarray:
        """Read an accessor as (count, component_count) float64, with normalised integers scaled to [-1, 1]."""
        buffer_data = self._read_accessor(index, component_count)
        if self.get_item("accessors", index).get("normalized") and buffer_data.dtype.kind != "f":
            return np.maximum(buffer_data / np.iinfo(buffer_data.dtype).max, -1.0)
        return buffer_data.astype(np.float64)

    def read_integers(self, index: int, component_count: int) -> np.ndarray:
        """Read an accessor as (count, component_count) int64."""
        return self._read_accessor(index, component_count).astype(np.int64, casting="safe")

    def _read_accessor(self, index: int, component_count: int) -> np.ndarray:
        accessor = self.get_item("accessors", index)
        if _COMPONENT_COUNTS[accessor["type"]] != component_count:
            raise make_parse_error(f"accessor {index} has the wrong type for its use")
        if index in self._decompressed:
            return self._decompressed[index].reshape(-1, component_count)
        count, dtype = accessor["count"], np.dtype(_COMPONENT_DTYPES[accessor["componentType"]])
        check_element_counts(vertex_count=count)
        if "bufferView" in accessor:
            values = self._read_buffer_view(accessor, count, component_count, dtype)
        elif count > self._size + sum(map(len, self._buffers.values())):
            raise make_parse_error(f"accessor {index} declares {count:,} values and stores almost none")
        elif "sparse" in accessor or not any(accessor.get("min", []) + accessor.get("max", [])):
            values = np.zeros((count, component_count), dtype)
        else:
            raise make_parse_error(f"accessor {index} has no data")
        if sparse := accessor.get("sparse"):
            index_dtype = np.dtype(_COMPONENT_DTYPES[sparse["indices"]["componentType"]])
            sparse_indices = self._read_buffer_view(sparse["indices"], sparse["count"], 1, index_dtype)[:, 0]
            values = values.copy()
            values[sparse_indices] = self._read_buffer_view(sparse["values"], sparse["count"], component_count, dtype)
        return values

    def _read_buffer_view(self, source: Json, count: int, component_count: int, dtype: np.dtype) -> np.ndarray:
        view = self.get_item("bufferViews", source["bufferView"])
        start, offset = view.get("byteOffset", 0), source.get("byteOffset", 0)
        buffer_data = self._load_buffer(view["buffer"])[start : start + view["byteLength"]]
        size = component_count * dtype.itemsize
        stride = view.get("byteStride") or size
        if min(start, offset, count) < 0 or stride < size or offset + (count - 1) * stride + size > len(buffer_data):
            raise make_parse_error(f"an accessor reaches outside buffer view {source['bufferView']}")
        return np.ndarray((count, component_count), dtype, buffer_data, offset, (stride, dtype.itemsize))

    def _load_buffer(self, index: int) -> memoryview:
        if index not in self._buffers:
            buffer = self.get_item("buffers", index)
            buffer_data = memoryview(self._read_uri(buffer["uri"])) if "uri" in buffer else self._binary_chunk
            if buffer_data is None:
                raise make_parse_error(f"buffer {index} has no data")
            if len(buffer_data) < buffer["byteLength"]:
                raise make_truncation_error(buffer["byteLength"], len(buffer_data), f"bytes in buffer {index}")
            self._buffers[index] = buffer_data
        return self._buffers[index]

    def _read_uri(self, uri: str) -> bytes:
        if uri.startswith("data:"):
            return base64.b64decode(unquote(uri.partition(";base64,")[2]) + "==")
        path = decode_buffer_uri(uri)
        remedy = "put the buffer beside the model and name it by a relative path, or export as GLB"
        if re.match(r"[A-Za-z][\w+.-]*:|/|\.\.(/|$)", path):
            raise InputError(
                f"its buffer {quote_excerpt(uri)} lies outside the model's directory and is not opened; {remedy}"
            )
        if self._read_sibling is None:
            raise InputError(f"its buffer {quote_excerpt(path)} is a separate file that did not come with it; {remedy}")
        with prefix_errors(f"its buffer {quote_excerpt(path)}"):
            try:
                data = self._read_sibling(path)
            except OSError as error:
                raise InputError(f"{error.strerror or 'cannot be read'}; {remedy}") from error
            check_file_content(data)
        return data


def _split_glb_chunks(data: bytes) -> dict[bytes, memoryview]:
    version, size = struct.unpack_from("<II", data, 4)
    if version != 2:
        raise InputError(_UNSUPPORTED_VERSION_MESSAGE)
    if len(data) < size:
        raise make_truncation_error(size, len(data), "bytes")
    chunks: dict[bytes, memoryview] = {}
    position = 12
    while position + 8 <= size and len(chunks) < 2:
        length, chunk_type = struct.unpack_from("<I4s", data, position)
        if chunk_type in chunks:
            raise make_parse_error("the GLB repeats a chunk")
        chunks[chunk_type] = memoryview(data)[position + 8 : position + 8 + length]
        position += 8 + length
    return chunks


_MODE_POINTS, _MODE_TRIANGLES, _MODE_TRIANGLE_STRIP, _MODE_TRIANGLE_FAN = 0, 4, 5, 6
_IDENTITY_TRS = {"translation": [0, 0, 0], "rotation": [0, 0, 0, 1], "scale": [1, 1, 1]}
# The exceptions that a wrong or missing JSON value causes.
_MALFORMED_GLTF_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
    struct.error,
)


@dataclass(frozen=True)
class _ScenePrimitive:
    """A primitive, its node, and the (instances, 4, 4) world transforms of its instances."""

    primitive: Json
    node: Json
    transforms: np.ndarray

    @property
    def mode(self) -> int:
        return self.primitive.get("mode", _MODE_TRIANGLES)


def parse_gltf(data: bytes, read_sibling: SiblingReader | None = None) -> Shape:
    """Parse the default scene in its initial pose. `read_sibling` reads an external buffer by relative path."""
    try:
        document = GltfDocument(data, read_sibling)
        world_matrices = _compute_world_matrices(document)
        scene_primitives = _select_surfaces_or_points(document, _collect_scene_primitives(document, world_matrices))
        _check_scene_size(document, scene_primitives)
        shape = merge_instances(
            [_build_gltf_instances(document, scene_primitive, world_matrices) for scene_primitive in scene_primitives],
            "y",
        )
        return replace(shape, unit_scale=MILLIMETRES_PER_METRE)
    except InputError:
        raise
    except _MALFORMED_GLTF_ERRORS as error:
        raise make_parse_error(f"not valid glTF ({type(error).__name__}: {quote_excerpt(str(error))})") from error


def _select_surfaces_or_points(
    document: GltfDocument, scene_primitives: list[_ScenePrimitive]
) -> list[_ScenePrimitive]:
    """Select the dominant primitive type: a cloud may include camera meshes, and a mesh a few isolated points."""

    def count_vertices(scene_primitives: list[_ScenePrimitive]) -> int:
        positions = [
            document.get_item("accessors", scene_primitive.primitive["attributes"]["POSITION"])
            for scene_primitive in scene_primitives
        ]
        return sum(accessor["count"] for accessor in positions)

    surfaces = [scene_primitive for scene_primitive in scene_primitives if scene_primitive.mode >= _MODE_TRIANGLES]
    points = [scene_primitive for scene_primitive in scene_primitives if scene_primitive.mode == _MODE_POINTS]
    return points if not surfaces or count_vertices(points) > 2 * count_vertices(surfaces) else surfaces


def _build_gltf_instances(
    document: GltfDocument, scene_primitive: _ScenePrimitive, world_matrices: dict[int, np.ndarray]
) -> MeshInstances:
    document.decompress_primitive(scene_primitive.primitive)
    points = _read_morphed_positions(document, scene_primitive)
    if _is_skinned(scene_primitive.node, scene_primitive.primitive):
        points = _apply_skinning(document, scene_primitive, points, world_matrices)
    cloud = PointCloud(points, _read_gltf_attributes(document, scene_primitive, len(points)))
    opacity_accessor = scene_primitive.primitive["attributes"].get(_SPLAT_OPACITY_ATTRIBUTE)
    if opacity_accessor is not None and scene_primitive.mode == _MODE_POINTS:
        cloud = cloud.select_points(document.read_floats(opacity_accessor, 1)[:, 0] >= MIN_SPLAT_OPACITY)
    triangles = _read_gltf_triangles(document, scene_primitive, len(points))
    return MeshInstances(cloud.points, triangles, scene_primitive.transforms, attributes=cloud.attributes)


def _read_gltf_attributes(
    document: GltfDocument, scene_primitive: _ScenePrimitive, point_count: int
) -> dict[str, np.ndarray]:
    """Read vertex colours and normals. Those that cannot be read are omitted, as the geometry does not need them."""
    primitive, attributes = scene_primitive.primitive, {}
    semantics = {"COLOR_0": ("colour", normalise_colours)}
    if not _is_skinned(scene_primitive.node, primitive):
        semantics["NORMAL"] = "normal", normalise_normals
    for semantic, (name, normalise) in semantics.items():
        with suppress(InputError, KeyError):
            index = primitive["attributes"][semantic]
            values = document.read_floats(index, _COMPONENT_COUNTS[document.get_item("accessors", index)["type"]])
            if len(values) == point_count and values.shape[1] >= 3 and values.any():
                attributes[name] = normalise(values[:, :3])
    return attributes


def _compute_world_matrices(document: GltfDocument) -> dict[int, np.ndarray]:
    """Return each scene node's (4, 4) world matrix, by node index in depth-first order."""
    if document.json.get("scenes"):
        roots = document.get_item("scenes", document.json.get("scene", 0)).get("nodes", [])
    else:
        nodes = document.json.setdefault("nodes", [{"mesh": mesh} for mesh in range(len(document.json["meshes"]))])
        roots = sorted(set(range(len(nodes))) - {child for node in nodes for child in node.get("children", [])})
    world_matrices: dict[int, np.ndarray] = {}
    pending = [(root, np.eye(4)) for root in reversed(roots)]
    while pending:
        index, parent = pending.pop()
        if index in world_matrices:
            raise make_parse_error(f"node {index} appears twice in the scene's tree")
        node = document.get_item("nodes", index)
        if "matrix" in node:
            local = np.array(node["matrix"], float).reshape(4, 4).T
        else:
            local = _compose_trs_matrices(
                *(np.array([node.get(key, value)], float) for key, value in _IDENTITY_TRS.items())
            )[0]
        world_matrices[index] = parent @ local
        pending += [(child, world_matrices[index]) for child in reversed(node.get("children", []))]
    return world_matrices


def _compose_trs_matrices(translation: np.ndarray, rotation: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Compose (n, 4, 4) matrices from (n, 3) translations, (n, 4) xyzw quaternions and (n, 3) scales, broadcast."""
    x, y, z, w = (rotation / np.linalg.norm(rotation, axis=1, keepdims=True)).T
    cross = np.array([[0 * x, -z, y], [z, 0 * x, -x], [-y, x, 0 * x]]).transpose(2, 0, 1)
    matrices = np.tile(np.eye(4), (max(len(translation), len(rotation), len(scale)), 1, 1))
    matrices[:, :3, :3] = (np.eye(3) + 2 * w[:, None, None] * cross + 2 * cross @ cross) * scale[:, None]
    matrices[:, :3, 3] = translation
    return matrices


def _collect_scene_primitives(document: GltfDocument, world_matrices: dict[int, np.ndarray]) -> list[_ScenePrimitive]:
    scene_primitives, instance_count = [], 0
    hidden_indices = set()
    for index, matrix in world_matrices.items():
        node = document.get_item("nodes", index)
        # Parents precede their children, which inherit invisibility.
        if index in hidden_indices or not node.get("extensions", {}).get("KHR_node_visibility", {}).get(
            "visible", True
        ):
            hidden_indices.update(node.get("children", []))
            continue
        if "mesh" not in node:
            continue
        primitives = document.get_item("meshes", node["mesh"])["primitives"]
        instances = node.get("extensions", {}).get("EXT_mesh_gpu_instancing", {}).get("attributes", {})
        counts = [document.get_item("accessors", accessor)["count"] for accessor in instances.values()]
        instance_count += max([1, *counts]) * max(1, len(primitives))
        check_instance_count(instance_count)
        transforms = matrix @ _read_instance_matrices(document, instances) if instances else matrix[None]
        for primitive in primitives:
            if "POSITION" in primitive["attributes"]:
                # Only the joints transform a skinned mesh.
                scene_primitives.append(
                    _ScenePrimitive(primitive, node, np.eye(4)[None] if _is_skinned(node, primitive) else transforms)
                )
    return scene_primitives


def _read_instance_matrices(document: GltfDocument, attributes: Json) -> np.ndarray:
    return _compose_trs_matrices(
        *(
            document.read_floats(attributes[key.upper()], len(value))
            if key.upper() in attributes
            else np.array([value])
            for key, value in _IDENTITY_TRS.items()
        )
    )


def _check_scene_size(document: GltfDocument, scene_primitives: list[_ScenePrimitive]) -> None:
    """Check the element limits before reading, since a small file can instance a large mesh many times."""
    vertices = faces = 0
    for scene_primitive in scene_primitives:
        positions = scene_primitive.primitive["attributes"]["POSITION"]
        corners = document.get_item("accessors", scene_primitive.primitive.get("indices", positions))["count"]
        vertices += len(scene_primitive.transforms) * document.get_item("accessors", positions)["count"]
        faces += len(scene_primitive.transforms) * {_MODE_POINTS: 0, _MODE_TRIANGLES: corners // 3}.get(
            scene_primitive.mode, corners - 2
        )
        check_element_counts(vertices, faces)


def _read_morphed_positions(document: GltfDocument, scene_primitive: _ScenePrimitive) -> np.ndarray:
    points = document.read_floats(scene_primitive.primitive["attributes"]["POSITION"], 3)
    weights = scene_primitive.node.get("weights") or document.get_item("meshes", scene_primitive.node["mesh"]).get(
        "weights", []
    )
    for weight, target in zip(weights, scene_primitive.primitive.get("targets", []), strict=False):
        if weight and "POSITION" in target:
            points += weight * document.read_floats(target["POSITION"], 3)
    return points


def _is_skinned(node: Json, primitive: Json) -> bool:
    return "skin" in node and "JOINTS_0" in primitive["attributes"]


def _apply_skinning(
    document: GltfDocument, scene_primitive: _ScenePrimitive, points: np.ndarray, world_matrices: dict[int, np.ndarray]
) -> np.ndarray:
    skin, attributes = document.get_item("skins", scene_primitive.node["skin"]), scene_primitive.primitive["attributes"]
    matrices = np.array([world_matrices[joint] for joint in skin["joints"]])
    if "inverseBindMatrices" in skin:
        matrices @= (
            document.read_floats(skin["inverseBindMatrices"], 16).reshape(-1, 4, 4).swapaxes(1, 2)[: len(matrices)]
        )
    blend = np.zeros((len(points), 3, 4))
    for name in [name for name in attributes if name.startswith("JOINTS_")]:
        joints = document.read_integers(attributes[name], 4)
        weights = document.read_floats(attributes[name.replace("JOINTS", "WEIGHTS")], 4)
        for slot in range(4):
            blend += weights[:, slot, None, None] * matrices[joints[:, slot], :3]
    return np.einsum("nij,nj->ni", blend[:, :, :3], points) + blend[:, :, 3]


def _read_gltf_triangles(document: GltfDocument, scene_primitive: _ScenePrimitive, point_count: int) -> np.ndarray:
    if scene_primitive.mode == _MODE_POINTS:
        return np.empty((0, 3), np.int64)
    indexed = "indices" in scene_primitive.primitive
    corners = (
        document.read_integers(scene_primitive.primitive["indices"], 1)[:, 0] if indexed else np.arange(point_count)
    )
    if scene_primitive.mode == _MODE_TRIANGLE_STRIP and DRACO_EXTENSION not in scene_primitive.primitive.get(
        "extensions", {}
    ):
        return triangulate_strip(corners)
    if scene_primitive.mode == _MODE_TRIANGLE_FAN:
        return np.stack(np.broadcast_arrays(corners[:1], corners[1:-1], corners[2:]), axis=1)
    if scene_primitive.mode not in (_MODE_TRIANGLES, _MODE_TRIANGLE_STRIP) or len(corners) % 3:
        raise make_parse_error(f"a mesh's {len(corners):,} corners are not a multiple of three")
    return corners.reshape(-1, 3)
