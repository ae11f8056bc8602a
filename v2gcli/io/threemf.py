"""3MF: the items of the build as one shape, with the production extension and slicers' volume types."""

import io
import posixpath
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from v2gcli.errors import InputError
from v2gcli.io.assembly import MeshInstances, check_instance_count, merge_instances
from v2gcli.io.errors import check_unpacked_size, make_parse_error, quote_excerpt, translate_library_errors
from v2gcli.structures.shape import Shape

_MILLIMETRES_PER_UNIT = {"micron": 1e-3, "millimeter": 1, "centimeter": 10, "inch": 25.4, "foot": 304.8, "meter": 1e3}
_PATH_ATTRIBUTE = "{http://schemas.microsoft.com/3dmanufacturing/production/2015/06}path"
# The extensions that are implemented, or that leave an object's triangles as its surface.
_SUPPORTED_NAMESPACES = re.compile(
    r"https?://schemas\.(microsoft\.com/3dmanufacturing|3mf\.io/3dmanufacturing)/"
    r"(core|production|material|slice|trianglesets)/.*"
)
_UNSUPPORTED_GEOMETRY = ("beamlattice", "booleanshape", "displacementmesh", "levelset", "mirrormesh")
_EXPORT_HINT = "export it from its program as STL, or as 3MF with plain meshes"
_NON_MODEL_TYPES = ("support", "solidsupport", "other")
# PrusaSlicer types ranges of an object's triangles. OrcaSlicer and Bambu Studio type an object's components.
_PRUSA_CONFIG, _ORCA_CONFIG = "metadata/slic3r_pe_model.config", "metadata/model_settings.config"
_POSITIVE_TYPES, _NEGATIVE_TYPES = ("ModelPart", "normal_part"), ("NegativeVolume", "negative_part")


@dataclass(frozen=True)
class _ModelPart:
    """One model file of the package: its root element, its objects by id, and the millimetres per unit."""

    root: Element
    objects: dict[str, Element]
    unit_scale: float


class _Package:
    """Resolves objects to instances, in the unit of the root model."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._member_names = {_normalise_part_path(name): name for name in archive.namelist()}
        self._parts: dict[str, _ModelPart] = {}
        self._instances: dict[tuple[str, str], list[MeshInstances]] = {}
        targets = [
            relationship.attrib["Target"]
            for relationship in self._parse_optional_member("_rels/.rels")
            if relationship.get("Type", "").endswith("/3dmodel")
        ]
        self._root_path = _normalise_part_path(targets[0] if targets else "3D/3dmodel.model")
        self.root_part = self._load_part(self._root_path)
        self._slicer_objects = {
            element.get("id"): element
            for path in (_PRUSA_CONFIG, _ORCA_CONFIG)
            for element in self._parse_optional_member(path).iterfind("object")
        }

    def _parse_optional_member(self, path: str) -> Element:
        if path not in self._member_names:
            return Element("absent")
        return ElementTree.fromstring(self._archive.read(self._member_names[path]))

    def _load_part(self, path: str) -> _ModelPart:
        if path not in self._parts:
            if path not in self._member_names:
                raise make_parse_error(f"the package lacks its model part {quote_excerpt(path)}")
            with self._archive.open(self._member_names[path]) as stream:
                parser = ElementTree.iterparse(stream, ["start-ns"])
                namespaces = dict(declaration for _, declaration in parser)
            root = parser.root  # type: ignore[attr-defined]
            for prefix in root.get("requiredextensions", "").split():
                if not _SUPPORTED_NAMESPACES.fullmatch(namespace := namespaces.get(prefix, prefix)):
                    name = quote_excerpt(namespace.rpartition("3dmanufacturing/")[2])
                    raise InputError(f"it requires the 3MF extension {name}, which is not supported; {_EXPORT_HINT}")
            objects = {element.get("id"): element for element in root.iterfind("{*}resources/{*}object")}
            self._parts[path] = _ModelPart(root, objects, _MILLIMETRES_PER_UNIT[root.get("unit", "millimeter")])
        return self._parts[path]

    def resolve_build(self) -> list[MeshInstances]:
        """Return the instances of the build's items. A slicer's unprintable items count only if no other exists."""
        items = self.root_part.root.findall("{*}build/{*}item")
        printable_items = [item for item in items if item.get("printable") not in ("0", "false")]
        return self._resolve_references(printable_items or items, self._root_path)

    def _resolve_references(self, references: Sequence[Element], path: str) -> list[MeshInstances]:
        """Resolve `item` or `component` elements of the part at `path`."""
        instances, instance_count = [], 0
        for reference in references:
            matrix = np.eye(4)
            if reference.get("transform"):
                matrix[:3] = np.array(reference.attrib["transform"].split(), float).reshape(4, 3).T
                matrix[:3, 3] *= self._get_relative_scale(path)
            target_path = _normalise_part_path(reference.get(_PATH_ATTRIBUTE) or path)
            for mesh in self._resolve_object(target_path, reference.attrib["objectid"]):
                instance_count += len(mesh.transforms)
                check_instance_count(instance_count)
                instances.append(replace(mesh, transforms=matrix @ mesh.transforms))
        return _group_instances(instances)

    def _get_relative_scale(self, path: str) -> float:
        return self._load_part(path).unit_scale / self.root_part.unit_scale

    def _resolve_object(self, path: str, object_id: str) -> list[MeshInstances]:
        if (path, object_id) not in self._instances:
            element = self._load_part(path).objects.get(object_id)
            if element is None:
                raise make_parse_error(f"it references object {quote_excerpt(object_id)}, which it does not define")
            is_model = element.get("type") not in _NON_MODEL_TYPES
            self._instances[path, object_id] = self._build_object(path, element) if is_model else []
        return self._instances[path, object_id]

    def _build_object(self, path: str, element: Element) -> list[MeshInstances]:
        for child in (*element, *element.iterfind("{*}mesh/*")):
            if (tag := child.tag.rpartition("}")[2]) in _UNSUPPORTED_GEOMETRY:
                raise InputError(f"it uses the 3MF extension element {tag!r}, which is not supported; {_EXPORT_HINT}")
        config = self._slicer_objects.get(element.get("id")) if path == self._root_path else None
        config = Element("absent") if config is None else config
        if (mesh := element.find("{*}mesh")) is not None:
            positive, negative = _split_volumes(_parse_mesh(mesh, self._get_relative_scale(path)), config)
        else:
            part_types = {part.get("id"): part.get("subtype", "normal_part") for part in config.iterfind("part")}
            components, negative = [], []
            for component in element.iterfind("{*}components/{*}component"):
                part_type = part_types.get(component.get("objectid"), "normal_part")
                if part_type in _POSITIVE_TYPES:
                    components.append(component)
                elif part_type in _NEGATIVE_TYPES:
                    negative += self._resolve_negative_component(component, path)
            positive = self._resolve_references(components, path)
        return _subtract_volumes(positive, negative) if positive and negative else positive

    def _resolve_negative_component(self, component: Element, path: str) -> list[MeshInstances]:
        """Slicers give the object of a negative part the type `other`, which would exclude it."""
        target_path = _normalise_part_path(component.get(_PATH_ATTRIBUTE) or path)
        self._load_part(target_path).objects[component.attrib["objectid"]].set("type", "model")
        return self._resolve_references([component], path)


def parse_3mf(data: bytes) -> Shape:
    """Parse the build, without supports and modifiers, and with negative volumes subtracted."""
    with translate_library_errors("3MF"):
        check_unpacked_size(data)
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            package = _Package(archive)
            meshes = package.resolve_build()
        if not meshes:
            raise InputError("its build has no object of type `model`; export it again with the part in the build")
        return replace(merge_instances(meshes, "z"), unit_scale=float(package.root_part.unit_scale))


def _normalise_part_path(path: str) -> str:
    """Part names are case-insensitive and percent-encoded."""
    return posixpath.normpath(unquote(path).lstrip("/")).lower()


def _group_instances(instances: list[MeshInstances]) -> list[MeshInstances]:
    """Join the entries that share a mesh, so that the list's length is bounded by the number of meshes."""
    groups: dict[int, list[MeshInstances]] = {}
    for mesh in instances:
        groups.setdefault(id(mesh.triangles), []).append(mesh)
    return [
        replace(group[0], transforms=np.concatenate([mesh.transforms for mesh in group])) for group in groups.values()
    ]


def _parse_mesh(mesh: Element, scale: float) -> MeshInstances:
    vertices = [float(vertex.attrib[axis]) for vertex in mesh.iterfind("*/{*}vertex") for axis in "xyz"]
    faces = [int(face.attrib[corner]) for face in mesh.iterfind("*/{*}triangle") for corner in ("v1", "v2", "v3")]
    return MeshInstances(
        np.array(vertices).reshape(-1, 3) * scale, np.array(faces, np.int64).reshape(-1, 3), np.eye(4)[None]
    )


def _split_volumes(mesh: MeshInstances, config: Element) -> tuple[list[MeshInstances], list[MeshInstances]]:
    """Return the positive and the negative volumes of a mesh, by the triangle ranges of PrusaSlicer's `config`."""
    volumes = config.findall("volume")
    positive, negative = [] if volumes else [mesh], []
    for volume in volumes:
        metadata = {entry.get("key"): entry.get("value") for entry in volume.iterfind("metadata")}
        volume_type = metadata.get(
            "volume_type", "ParameterModifier" if metadata.get("modifier") == "1" else "ModelPart"
        )
        triangles = mesh.triangles[int(volume.attrib["firstid"]) : int(volume.attrib["lastid"]) + 1]
        if volume_type in _POSITIVE_TYPES:
            positive.append(replace(mesh, triangles=triangles))
        elif volume_type in _NEGATIVE_TYPES:
            negative.append(replace(mesh, triangles=triangles))
    return positive, negative


def _subtract_volumes(positive: list[MeshInstances], negative: list[MeshInstances]) -> list[MeshInstances]:
    import manifold3d

    def convert_to_solid(mesh: MeshInstances) -> manifold3d.Manifold:
        shape = merge_instances([mesh], "z")
        vertices, indices = np.unique(shape.vertices, axis=0, return_inverse=True)
        try:
            return manifold3d.Manifold(manifold3d.Mesh64(vertices, indices.ravel()[shape.faces].astype(np.uint64)))
        except manifold3d.ManifoldError as error:
            raise InputError(
                "its negative volume cannot be subtracted, because a mesh is not a closed manifold; "
                "repair it, or export the part from the slicer as STL"
            ) from error

    def compute_union(meshes: list[MeshInstances]) -> manifold3d.Manifold:
        return manifold3d.Manifold.batch_boolean([convert_to_solid(mesh) for mesh in meshes], manifold3d.OpType.Add)

    result = (compute_union(positive) - compute_union(negative)).to_mesh64()
    return [
        MeshInstances(np.array(result.vert_properties[:, :3]), np.array(result.tri_verts, np.int64), np.eye(4)[None])
    ]
