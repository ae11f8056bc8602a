"""COLLADA (DAE), through pycollada."""

import io
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np

from v2gcli.errors import InputError
from v2gcli.io.assembly import MeshInstances, check_instance_count, merge_instances, triangulate_polygons
from v2gcli.io.errors import make_parse_error, parse_unit_factor, translate_library_errors
from v2gcli.io.file_types import MILLIMETRES_PER_METRE
from v2gcli.io.text import convert_to_utf8
from v2gcli.io.tokeniser import normalise_nan_tokens
from v2gcli.structures.shape import Shape

# Elements that do not affect the geometry. pycollada rejects a file for an error in any of them.
_IGNORED_COLLADA_TAGS = re.compile(
    r"library_(images|effects|materials|animations|lights|cameras)|instance_(light|camera)|bind_material"
    r"|asset|extra|lines|linestrips"
)
_COLLADA_PRIMITIVE_TAGS = ("triangles", "tristrips", "trifans", "polylist", "polygons")
_COLLADA_NUMERIC_TAGS = ("float_array", "matrix", "translate", "rotate", "scale", "lookat", "bind_shape_matrix")


def parse_collada(data: bytes) -> Shape:
    """Parse the default scene as one shape, with skins in their bind pose."""
    import collada

    with translate_library_errors("COLLADA"):
        # Only its ASCII matters, and exporters often put names in another encoding than they declare.
        root = ElementTree.fromstring(normalise_nan_tokens(convert_to_utf8(data)).lstrip().decode("latin-1"))
        up_axis = root.findtext("{*}asset/{*}up_axis", "Y_UP").strip().lower()
        unit = root.find("{*}asset/{*}unit")
        metres_per_unit = 1.0 if unit is None else parse_unit_factor(unit.get("meter", "1"))
        _strip_non_geometry(root)
        document = collada.Collada(io.BytesIO(ElementTree.tostring(root)))
        meshes = [
            _build_collada_instances(primitive, np.array(transforms))
            for geometry, transforms in _collect_world_transforms(document).items()
            for primitive in geometry.primitives
            if primitive.vertex is not None
        ]
        if not meshes and root.find(".//{*}vertices") is not None:
            meshes = _build_collada_clouds(document)
        shape = merge_instances(meshes, up_axis[0] if up_axis[:1] in ("x", "z") else "y")
        return replace(shape, unit_scale=metres_per_unit * MILLIMETRES_PER_METRE)


def _get_local_tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _strip_non_geometry(root: ElementTree.Element) -> None:
    """Remove the ignored elements, and reject those that pycollada would skip or read as zeros."""
    positions = {
        source_input.get("source") for source_input in root.iterfind(".//{*}vertices/{*}input[@semantic='POSITION']")
    }
    for parent in list(root.iter()):
        for child in list(parent):
            is_empty = _get_local_tag(child) in _COLLADA_PRIMITIVE_TAGS and not "".join(child.itertext()).strip()
            if _IGNORED_COLLADA_TAGS.fullmatch(_get_local_tag(child)) or is_empty:
                parent.remove(child)
    for element in root.iter():
        name = _get_local_tag(element)
        if name == "ph":
            raise InputError("it has polygons with holes; export it again as triangles")
        if name == "geometry" and (element.find("{*}brep") is not None):
            raise InputError("it holds free-form surfaces; export it as triangles")
        if name.startswith("instance_") and not element.get("url", "#").startswith("#"):
            raise InputError("the scene references other files, which are not opened; export it as one file")
        if name in _COLLADA_NUMERIC_TAGS and element.text and "," in element.text and "." not in element.text:
            element.text = element.text.replace(",", ".")  # as exporters write under a European locale
        is_positions = name == "source" and f"#{element.get('id')}" in positions
        if is_positions and "nan" in element.findtext("{*}float_array", "").lower():
            raise make_parse_error("some of its coordinates are NaN")


def _collect_world_transforms(document: Any) -> dict[Any, list[np.ndarray]]:
    """Return the (4, 4) world transforms of each geometry's instances."""
    scene = document.scene or next(iter(document.scenes), None)
    if scene is None:
        return {geometry: [np.eye(4)] for geometry in document.geometries}
    counts: dict[int, int] = {}
    check_instance_count(sum(_count_scene_nodes(node, counts) for node in scene.nodes))
    transforms = defaultdict(list)
    pending = [(node, np.eye(4)) for node in reversed(scene.nodes)]
    while pending:
        node, parent = pending.pop()
        if hasattr(node, "children"):
            world = parent @ node.matrix
            pending += [(child, world) for child in reversed(node.children)]
        elif hasattr(node, "geometry"):
            transforms[node.geometry].append(parent)
        elif hasattr(node.controller, "bind_shape_matrix"):
            transforms[node.controller.geometry].append(parent @ node.controller.bind_shape_matrix)
        else:
            transforms[node.controller.source_geometry].append(parent)
    return transforms


def _count_scene_nodes(node: Any, counts: dict[int, int]) -> int:
    """Count the nodes under `node`, memoised in `counts`. Nested instancing can give billions from a small file."""
    if id(node) not in counts:
        counts[id(node)] = 1 + sum(_count_scene_nodes(child, counts) for child in getattr(node, "children", ()))
    return counts[id(node)]


def _build_collada_instances(primitive: Any, transforms: np.ndarray) -> MeshInstances:
    vertices, corners = primitive.vertex.astype(np.float64), primitive.vertex_index.astype(np.int64)
    if not hasattr(primitive, "vcounts"):
        triangles, polygons = corners, None
    elif primitive.vcounts.min() < 0 or primitive.vcounts.sum() != corners.size:
        raise make_parse_error("a list of polygons does not have the corner count that it declares")
    else:
        triangles, polygons = triangulate_polygons(vertices, corners, primitive.vcounts)
    if triangles.size and triangles.min() < 0:
        raise make_parse_error("a face uses a negative vertex index")
    # Primitives share their mesh's vertices, which must not count once for each.
    used_indices, new_indices = np.unique(triangles, return_inverse=True)
    return MeshInstances(vertices[used_indices], new_indices.reshape(-1, 3), transforms, polygons)


def _build_collada_clouds(document: Any) -> list[MeshInstances]:
    return [
        MeshInstances(source["POSITION"].data.astype(np.float64), np.empty((0, 3), np.int64), np.array(transforms))
        for geometry, transforms in _collect_world_transforms(document).items()
        for source in geometry.sourceById.values()
        if isinstance(source, dict)
    ]
