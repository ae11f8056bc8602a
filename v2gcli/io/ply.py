"""PLY meshes and clouds: a reader of text and of both byte orders, and a binary writer."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from v2gcli.geometry.jit import jit_in_place
from v2gcli.io.assembly import make_cloud, make_mesh, triangulate_strip
from v2gcli.io.errors import check_element_counts, make_parse_error, make_truncation_error, quote_excerpt
from v2gcli.io.point_fields import MIN_SPLAT_OPACITY, find_label_field, make_point_cloud, read_labels
from v2gcli.io.text import convert_to_utf8
from v2gcli.io.tokeniser import TokenisedLines, tokenise_lines
from v2gcli.structures.shape import PointCloud, Shape

_PLY_TYPE_ALIASES = {
    "i1": "char int8",
    "u1": "uchar uint8",
    "i2": "short int16",
    "u2": "ushort uint16",
    "i4": "int int32",
    "u4": "uint uint32",
    "i8": "int64",
    "u8": "uint64",
    "f2": "half float16",
    "f4": "float float32",
    "f8": "double float64",
}
_PLY_DTYPES = {name: code for code, names in _PLY_TYPE_ALIASES.items() for name in names.split()}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_MAX_PLY_HEADER_BYTES = 2**20


@dataclass(frozen=True)
class PlyProperty:
    """One value of each record or, with a `count_dtype`, a list of them."""

    name: str
    dtype: np.dtype
    count_dtype: np.dtype | None = None


@dataclass(frozen=True)
class PlyElement:
    name: str
    count: int
    properties: list[PlyProperty] = field(default_factory=list)


@dataclass(frozen=True)
class PlyHeader:
    """`byte_order` is NumPy's code, "=" for text; `size` is the header's length in bytes."""

    byte_order: str
    elements: list[PlyElement]
    size: int


def parse_ply_header(data: bytes) -> PlyHeader:
    start = re.match(rb"(?i)\s*ply[ \t]*(\r\n|\n|\r)", data)
    if not start:
        raise make_parse_error(f"the file starts with {quote_excerpt(data[:20])}, not with `ply`")
    # The first line's ending is tried first, as binary data may itself start with a line feed.
    end = re.search(rb"(?i)[\r\n][ \t]*end_header[ \t]*(%b|\r?\n|\r|\Z)" % start[1], data[:_MAX_PLY_HEADER_BYTES])
    if not end:
        raise make_parse_error("the header has no `end_header` line")
    order = ""
    elements: list[PlyElement] = []
    for line in data[start.end() : end.start()].splitlines():
        match line.decode("latin-1").lower().split():
            case ["format", encoding, *_] if encoding in _BYTE_ORDERS:
                order = _BYTE_ORDERS[encoding]
            case ["element", name, count] if order and re.fullmatch(r"[0-9]{1,18}", count):
                elements.append(PlyElement(name, int(count)))
            case ["property", "list", length, item, name] if (
                elements and _is_integer_type(length) and item in _PLY_DTYPES
            ):
                types = np.dtype(order + _PLY_DTYPES[item]), np.dtype(order + _PLY_DTYPES[length])
                elements[-1].properties.append(PlyProperty(name, *types))
            case ["property", item, name, *_] if elements and item in _PLY_DTYPES:
                elements[-1].properties.append(PlyProperty(name, np.dtype(order + _PLY_DTYPES[item])))
            case ["format" | "element" | "property", *_]:
                raise make_parse_error(f"the header line {quote_excerpt(line)} is not valid PLY at that position")
    for element in elements:
        check_element_counts(element.count * (element.name == "vertex"), element.count * (element.name == "face"))
    return PlyHeader(order, elements, end.end())


def _is_integer_type(type_name: str) -> bool:
    return type_name in _PLY_DTYPES and _PLY_DTYPES[type_name][0] != "f"


class TextRecords:
    """The element whose records are the first of `lines`."""

    def __init__(self, element: PlyElement, lines: TokenisedLines) -> None:
        if len(lines) < element.count:
            raise make_truncation_error(element.count, len(lines), f"{quote_excerpt(element.name)} records")
        self.element, self.lines = element, lines[: element.count]
        self.lines.check_lines(
            self.lines.field_counts >= self._get_property_column(len(element.properties)), "has too few values"
        )

    def read_scalars(self, index: int) -> np.ndarray:
        """Return the (records,) values of the scalar property at `index`."""
        return self.lines.read_columns([0], column_offset=self._get_property_column(index))[:, 0]

    def read_field(self, index: int) -> np.ndarray:
        """As `read_scalars`, but text that is not a number, such as a normal of `1.#QNAN`, gives NaN."""
        values = self.lines.values[self.lines.starts + self._get_property_column(index)]
        is_integer = self.element.properties[index].dtype.kind != "f" and (values % 1 == 0).all()
        return values.astype(np.int64) if is_integer else values

    def read_lists(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated integers of the list property at `index`, and the (records,) list lengths."""
        column = self._get_property_column(index)
        sizes = self.lines.read_list_lengths(column)
        return self.lines.read_index_lists(column + 1, sizes), sizes

    def _get_property_column(self, index: int) -> int | np.ndarray:
        column: int | np.ndarray = 0
        for preceding_property in self.element.properties[:index]:
            column = (
                column + 1 + (0 if preceding_property.count_dtype is None else self.lines.read_list_lengths(column))
            )
        return column


class BinaryRecords:
    """The element whose records run from byte `start` to `end`."""

    def __init__(self, element: PlyElement, data: bytes, start: int) -> None:
        self.element, self._data, self.start = element, data, start
        properties = element.properties
        self._item_bytes = np.array([ply_property.dtype.itemsize for ply_property in properties])
        self._count_bytes = np.array(
            [
                0 if ply_property.count_dtype is None else ply_property.count_dtype.itemsize
                for ply_property in properties
            ]
        )
        self._big_endian = any(
            ply_property.count_dtype is not None and ply_property.count_dtype.str[0] == ">"
            for ply_property in properties
        )
        self._is_fixed_size = not self._count_bytes.any()
        self._min_record_bytes = int(np.where(self._count_bytes, self._count_bytes, self._item_bytes).sum())

        record_count = min((len(data) - start) // self._min_record_bytes, element.count)
        self.end = start + record_count * self._min_record_bytes
        if not self._is_fixed_size:
            offsets, _, self.end = self._locate_property(0, record_count)
            record_count = len(offsets)
        if record_count < element.count:
            raise make_truncation_error(element.count, record_count, f"{quote_excerpt(element.name)} records")

    def read_scalars(self, index: int) -> np.ndarray:
        """Return the (records,) values of the scalar property at `index`."""
        if self._is_fixed_size:
            first = self.start + int(self._item_bytes[:index].sum())
            return self._make_byte_strided_view(index)[first : self.end : self._min_record_bytes]
        return self._make_byte_strided_view(index)[self._locate_property(index, self.element.count)[0]]

    read_field = read_scalars

    def read_lists(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated integers of the list property at `index`, and the (records,) list lengths."""
        if self.element.properties[index].dtype.kind == "f":
            raise make_parse_error("the faces' vertex indices are not declared as integers")
        offsets, sizes, _ = self._locate_property(index, self.element.count)
        step = self._item_bytes[index]
        positions = np.repeat(offsets - (np.cumsum(sizes) - sizes) * step, sizes)
        positions += np.arange(0, len(positions) * step, step)
        return self._make_byte_strided_view(index)[positions].astype(np.int64), sizes

    def _make_byte_strided_view(self, index: int) -> np.ndarray:
        """View the file as the property's dtype with a stride of 1, so that an index is a byte offset."""
        dtype = self.element.properties[index].dtype
        return np.ndarray(len(self._data) - dtype.itemsize + 1, dtype, self._data, strides=(1,))

    def _locate_property(self, index: int, count: int) -> tuple[np.ndarray, np.ndarray, int]:
        data = np.frombuffer(self._data, np.uint8)
        offsets, sizes = np.empty(count, np.int64), np.empty(count, np.int64)
        layout = self._item_bytes, self._count_bytes, self._big_endian
        record_count, end = _scan_binary_records(data, self.start, *layout, index, offsets, sizes)
        return offsets[:record_count], sizes[:record_count], end


@jit_in_place
def _scan_binary_records(
    data: np.ndarray,
    position: int,
    item_bytes: np.ndarray,
    count_bytes: np.ndarray,
    big_endian: bool,
    property_index: int,
    offsets: np.ndarray,
    sizes: np.ndarray,
) -> tuple[int, int]:
    """Fill one property's byte offset and length per record. Return the count of complete records, and their end."""
    for record in range(len(offsets)):
        for index in range(len(item_bytes)):
            width = count_bytes[index]
            if position + width > len(data):
                return record, position
            size = 0 if width else 1
            for byte_index in range(width):
                size = min(
                    size * 256 + data[position + (byte_index if big_endian else width - 1 - byte_index)], len(data)
                )
            if index == property_index:
                offsets[record], sizes[record] = position + width, size
            position += width + size * item_bytes[index]
        if position > len(data):
            return record, position
    return len(offsets), position


PlyRecords = TextRecords | BinaryRecords
_SPLATS_PER_CHUNK = 256


def parse_ply(data: bytes, label_field: str | None = None) -> Shape:
    """Parse a mesh or a cloud. `label_field` may be a property of the faces or of the vertices."""
    records = read_ply_elements(convert_to_utf8(data))
    if "vertex" not in records:
        raise make_parse_error("the header declares no vertices")
    vertex, face = records["vertex"], records.get("face")
    names = _list_scalar_names(vertex)
    if "chunk" in records and "packed_position" in names:
        return _decode_packed_splats(vertex, records["chunk"], label_field)
    polygon_labels = None
    if face and find_label_field(_list_scalar_names(face), label_field) is not None:
        polygon_labels, label_field = read_labels(_list_scalar_names(face), face.read_field, label_field), None
    cloud = make_point_cloud(_read_scalar_properties(vertex, ["x", "y", "z"]), names, vertex.read_field, label_field)
    if face:
        shape = make_mesh(cloud, *_read_vertex_indices(face))
        if polygon_labels is None or not shape.is_mesh:
            return shape
        return replace(shape, face_labels=polygon_labels if shape.polygons is None else polygon_labels[shape.polygons])
    if "tristrips" in records:
        return _make_mesh_from_strips(cloud, *_read_vertex_indices(records["tristrips"]))
    if "opacity" in names and "scale_0" in names:  # Gaussian splats, whose opacity is a logit.
        opacities = 1 / (1 + np.exp(-vertex.read_field(names.index("opacity")).astype(np.float64)))
        return make_cloud(cloud, opacities >= MIN_SPLAT_OPACITY)
    return make_cloud(cloud)


def _list_scalar_names(records: PlyRecords) -> list[str]:
    """Return each property's name, or "" for a list property."""
    return [item.name if item.count_dtype is None else "" for item in records.element.properties]


def read_ply_elements(data: bytes) -> dict[str, PlyRecords]:
    """Return the records of each non-empty element, by its name."""
    header = parse_ply_header(data)
    elements = [element for element in header.elements if element.count and element.properties]
    records: dict[str, PlyRecords] = {}
    if header.byte_order == "=":
        lines = tokenise_lines(data, header.size)
        for element in elements:
            records[element.name], lines = TextRecords(element, lines), lines[element.count :]
        if len(lines):
            raise lines.make_extra_line_error(0, "record")
    else:
        position = header.size
        for element in elements:
            records[element.name] = binary = BinaryRecords(element, data, position)
            position = binary.end
        if len(data) - position > 1 and data[position:].strip(b"\0 \r\n"):
            raise make_parse_error(
                f"{len(data) - position:,} bytes come after the last record that the header declares"
            )
    return records


def _find_property_index(element: PlyElement, names: list[str], is_list: bool) -> int:
    for index, ply_property in enumerate(element.properties):
        if ply_property.name in names and (ply_property.count_dtype is not None) == is_list:
            return index
    raise make_parse_error(f"the {quote_excerpt(element.name)} element has no property {quote_excerpt(names[0])}")


def _read_scalar_properties(records: PlyRecords, names: list[str]) -> np.ndarray:
    return np.stack(
        [records.read_scalars(_find_property_index(records.element, [name], is_list=False)) for name in names], axis=1
    )


def _decode_packed_splats(vertex: PlyRecords, chunk: PlyRecords, label_field: str | None) -> Shape:
    """Decode compressed Gaussian splats, whose x, y and z take 11, 10 and 11 bits, within the bounds of their chunk."""
    packed = _read_scalar_properties(vertex, ["packed_position"]).astype(np.int64)
    low, high = (
        _read_scalar_properties(chunk, [f"{end}_{axis}" for axis in "xyz"]).astype(np.float64) for end in ("min", "max")
    )
    chunks = np.arange(len(packed)) // _SPLATS_PER_CHUNK
    if chunks[-1] >= len(low):
        raise make_parse_error(f"{len(packed):,} splats have the bounds of only {len(low):,} chunks")
    steps = np.array([2047, 1023, 2047])
    points = low[chunks] + (packed >> np.array([21, 11, 0]) & steps) / steps * (high - low)[chunks]
    names = _list_scalar_names(vertex)
    cloud = make_point_cloud(points, names, vertex.read_field, label_field)
    if "packed_color" not in names:
        return make_cloud(cloud)
    rgba = _read_scalar_properties(vertex, ["packed_color"]).astype(np.int64) >> np.array([24, 16, 8, 0]) & 255
    colours = rgba[:, :3] / 255
    if "min_r" in _list_scalar_names(chunk):
        low, high = (
            _read_scalar_properties(chunk, [f"{end}_{channel}" for channel in "rgb"]) for end in ("min", "max")
        )
        colours = low[chunks] + colours * (high - low)[chunks]
    cloud.attributes["colour"] = np.nan_to_num(colours).clip(0, 1).astype(np.float32)
    # A file with no opacity at all has only positions.
    return make_cloud(cloud, rgba[:, 3] > 0 if rgba[:, 3].any() else None)


def _read_vertex_indices(records: PlyRecords) -> tuple[np.ndarray, np.ndarray]:
    names = ["vertex_indices", "vertex_index", "vertex_indexes", "vertex_ids", "vertex_list", "indices"]
    return records.read_lists(_find_property_index(records.element, names, is_list=True))


def _make_mesh_from_strips(vertices: PointCloud, indices: np.ndarray, sizes: np.ndarray) -> Shape:
    """Triangulate strips. Each list is a strip, and the index -1 restarts it."""
    check_element_counts(face_count=len(indices) // 3)
    indices = np.insert(indices, np.cumsum(sizes) - sizes, -1)
    positions = np.arange(len(indices))
    latest_restart = np.maximum.accumulate(np.where(indices == -1, positions, 0))
    triangles = triangulate_strip(indices)
    needs_flip = latest_restart[: len(triangles)] % 2 == 0
    triangles[needs_flip] = triangles[needs_flip][:, [0, 2, 1]]
    return make_mesh(vertices, triangles[(triangles != -1).all(axis=1)])


_PLY_TYPE_BY_DTYPE = {"<f4": "float", "<f8": "double", "<i4": "int", "|u1": "uchar"}


def write_ply(
    path: str | os.PathLike,
    vertices: np.ndarray,
    faces: np.ndarray | None = None,
    *,
    colours: np.ndarray | None = None,
    labels: np.ndarray | None = None,
) -> None:
    """Write a mesh or, with no faces, a cloud.

    Args:
        vertices: (n, 3); float64 is written as double and the rest as float.
        faces: (m, 3) vertex indices.
        colours: uint8 RGB, (m, 3) for a mesh and (n, 3) for a cloud.
        labels: integers, (m,) for a mesh and (n,) for a cloud.
    """
    vertices = np.asarray(vertices)
    coordinates = vertices.astype("<f8" if vertices.dtype == np.float64 else "<f4")
    elements = {"vertex": dict(zip("xyz", coordinates.T, strict=True))}
    if faces is not None and len(faces):
        elements["face"] = {"vertex_indices": np.asarray(faces).astype("<i4")}
    labelled_properties = elements.get("face", elements["vertex"])
    if colours is not None:
        labelled_properties.update(zip(("red", "green", "blue"), np.asarray(colours).astype("u1").T, strict=True))
    if labels is not None:
        labelled_properties["label"] = np.asarray(labels).astype("<i4")

    encoded = [_encode_ply_element(name, properties) for name, properties in elements.items()]
    header = "ply\nformat binary_little_endian 1.0\n" + "".join(lines for lines, _ in encoded) + "end_header\n"
    Path(path).write_bytes(b"".join([header.encode(), *(records for _, records in encoded)]))


def _encode_ply_element(element: str, properties: dict[str, np.ndarray]) -> tuple[str, bytes]:
    """Return an element's header lines and binary records. A property of shape (count, k) is a list."""
    count = len(next(iter(properties.values())))
    lines, columns = f"element {element} {count}\n", []
    for name, values in properties.items():
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} values for {count} {element} records")
        lines += f"property {'list uchar ' if values.ndim == 2 else ''}{_PLY_TYPE_BY_DTYPE[values.dtype.str]} {name}\n"
        if values.ndim == 2:
            columns.append(np.full((count, 1), values.shape[1], np.uint8))
        columns.append(np.ascontiguousarray(values if values.ndim == 2 else values[:, None]).view(np.uint8))
    return lines, np.hstack(columns).tobytes()
