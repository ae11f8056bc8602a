"""The mesh formats Wavefront OBJ, OFF and STL."""

import re

import numpy as np

from v2gcli.errors import InputError
from v2gcli.io.assembly import make_mesh
from v2gcli.io.errors import check_element_counts, make_parse_error, make_truncation_error
from v2gcli.io.point_fields import make_point_cloud
from v2gcli.io.text import convert_to_utf8
from v2gcli.io.tokeniser import TOKEN_TEXT, TokenisedLines, tokenise_lines
from v2gcli.structures.shape import PointCloud, Shape

# Only numbers and the keywords v and f continue: a comment or a Windows path may simply end in a backslash.
_LINE_CONTINUATION_PATTERN = re.compile(
    rb"(?:^|(?<=\r))(?:(?:[ \t]*+[a-z0-9]++(?=[ \t]))?[-+\d.eE/ \t]*+\\[ \t]*+(?:\r\n?|\n))++", re.M
)
_COLOUR_FIELDS, _NORMAL_FIELDS = ["red", "green", "blue"], ["nx", "ny", "nz"]
_LINE_JOIN_TABLE = bytes.maketrans(b"\\\r\n", b"   ")


def parse_obj(data: bytes) -> Shape:
    """Parse vertices and faces. Material files are never opened."""
    text = convert_to_utf8(data)
    if b"\0" in text:
        raise make_parse_error("the file holds binary data, but OBJ is text")
    if re.search(rb"\\[ \t]*+[\r\n]", text):
        text = _LINE_CONTINUATION_PATTERN.sub(lambda lines: lines[0].translate(_LINE_JOIN_TABLE), text)
    lines = tokenise_lines(text, ignore_after_slash=True)
    first, second = lines.get_lowercase_bytes(0), lines.get_lowercase_bytes(1)
    is_vertex, is_face = ((first == ord(keyword)) & (second == ord(" ")) for keyword in "vf")
    lacks_separator = np.isin(first, list(b"vf")) & np.isin(second, list(b"-.,0123456789"))
    lines.check_lines(
        ~lacks_separator & (lines.token_types[lines.starts] == TOKEN_TEXT), "does not start with an OBJ keyword"
    )
    if ((first == ord("s")) & (second == ord("u"))).any():
        raise InputError("the file holds free-form surfaces; export it as polygons")

    vertex_lines = lines[is_vertex]
    vertices = vertex_lines.read_columns([1, 2, 3])
    face_lines = lines[is_face]
    sizes = face_lines.field_counts - 1
    face_lines.check_lines(sizes >= 3, "is a face of fewer than three corners")
    corners = _parse_obj_face_indices(face_lines, sizes, np.cumsum(is_vertex)[is_face], len(vertices))
    cloud = _attach_vertex_fields(vertices, vertex_lines, 4, _COLOUR_FIELDS)
    normal_lines = lines[(first == ord("v")) & (second == ord("n"))]
    # Faces index normals separately, so only a cloud's correspond to its vertices.
    if not len(corners) and len(normal_lines) == len(vertices):
        normals = _attach_vertex_fields(vertices, normal_lines, 1, _NORMAL_FIELDS)
        cloud = PointCloud(vertices, cloud.attributes | normals.attributes)
    return make_mesh(cloud, corners, sizes)


def _attach_vertex_fields(
    vertices: np.ndarray, lines: TokenisedLines, first_column: int, names: list[str]
) -> PointCloud:
    """Read the fields `names` from `first_column` on, if every one of `lines` has them."""
    if not names or not len(lines) or lines.field_counts.min() < first_column + len(names):
        return PointCloud(vertices)
    return make_point_cloud(vertices, names, lambda index: lines.values[lines.starts + first_column + index])


def _parse_obj_face_indices(
    face_lines: TokenisedLines, sizes: np.ndarray, vertices_before: np.ndarray, vertex_count: int
) -> np.ndarray:
    """Return zero-based vertex indices. OBJ's are one-based or, if negative, relative to the latest vertex."""
    file_indices = face_lines.read_index_lists(1, sizes)
    corners = file_indices - 1
    if (file_indices < 0).any():
        corners = np.where(file_indices < 0, file_indices + np.repeat(vertices_before, sizes), corners)
    for corner in np.flatnonzero((corners < 0) | (corners >= vertex_count))[:1]:
        line_index = int(np.searchsorted(np.cumsum(sizes), corner, "right"))
        raise face_lines.make_line_error(
            line_index, f"uses vertex {file_indices[corner]:,}, but the vertices are 1 to {vertex_count:,}"
        )
    return corners


# No space need follow: many of ModelNet's headers read "OFF3514 3546 0".
_OFF_KEYWORD_PATTERN = re.compile(
    rb"(?:\s|#[^\r\n]*+)*+(?P<prefix>(?:ST|[CN])*)(?P<homogeneous>4)?n?OFF(?P<binary>\s+BINARY)?", re.IGNORECASE
)


def parse_off(data: bytes) -> Shape:
    """Parse text OFF, with any of the keyword prefixes ST, C, N, 4 and n."""
    text = convert_to_utf8(data)
    keyword = _OFF_KEYWORD_PATTERN.match(text)
    if keyword and keyword["binary"]:
        raise InputError("binary OFF is not supported; save it as text OFF or as PLY")
    lines = tokenise_lines(text, keyword.end() if keyword else 0)
    if len(lines) and lines.field_counts[0] == 1 and lines.values[0] == 3:  # nOFF and Qhull first give the dimension.
        lines = lines[1:]
    vertex_count, face_count, edge_count = _parse_off_counts(lines)

    vertex_lines, face_lines = lines[1 : 1 + vertex_count], lines[1 + vertex_count : 1 + vertex_count + face_count]
    if len(vertex_lines) < vertex_count:
        raise make_truncation_error(vertex_count, len(vertex_lines), "vertices")
    if len(face_lines) < face_count:
        raise make_truncation_error(face_count, len(face_lines), "faces")
    extra_lines = lines[1 + vertex_count + face_count :]
    if len(extra_lines) and not (len(extra_lines) == edge_count and (extra_lines.field_counts == 2).all()):
        raise extra_lines.make_extra_line_error(0, "face")

    vertices = vertex_lines.read_columns([0, 1, 2])
    if keyword and keyword["homogeneous"]:
        vertices /= vertex_lines.read_columns([3])
    sizes = face_lines.read_list_lengths(0)
    prefix = keyword["prefix"].upper() if keyword else b""
    names = _NORMAL_FIELDS * (b"N" in prefix) + _COLOUR_FIELDS * (b"C" in prefix)
    cloud = _attach_vertex_fields(vertices, vertex_lines, 4 if keyword and keyword["homogeneous"] else 3, names)
    return make_mesh(cloud, face_lines.read_index_lists(1, sizes), sizes)


def _parse_off_counts(lines: TokenisedLines) -> tuple[int, int, int]:
    if len(lines) == 0:
        raise make_parse_error("the file ends before the counts of vertices and faces")
    counts = lines.values[lines.starts[0] :][: lines.field_counts[0]].tolist()
    if len(counts) not in (2, 3) or not all(count >= 0 and count.is_integer() for count in counts):
        raise lines.make_line_error(0, "is not an OFF header with the counts of vertices and faces")
    vertex_count, face_count, edge_count = map(int, [*counts, 0][:3])
    check_element_counts(vertex_count, face_count)
    return vertex_count, face_count, edge_count


_STL_HEADER_BYTES = 84
_STL_FACET_DTYPE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
# Binary headers often begin with "solid" too, so a facet keyword is required as well.
_ASCII_STL_PATTERN = re.compile(rb"\s*(solid[^\0]*?[\r\n]\s*)?(facet\s+normal|endsolid)[^\0]*$", re.IGNORECASE)


def check_stl_header(head: bytes, file_size: int) -> None:
    """Reject a binary STL over the face limit from `head`, its first kilobyte, before the rest is read."""
    stored_count = (file_size - _STL_HEADER_BYTES) // _STL_FACET_DTYPE.itemsize
    declared_count = int.from_bytes(head[80:_STL_HEADER_BYTES], "little")
    if declared_count <= stored_count and (declared_count == stored_count or not _is_ascii_stl(head)):
        check_element_counts(face_count=declared_count or stored_count)


def parse_stl(data: bytes) -> Shape:
    """Parse binary or text STL. Vertices are not merged: each face has its own three."""
    declared_count = int.from_bytes(data[80:_STL_HEADER_BYTES], "little")
    if len(data) != _STL_HEADER_BYTES + declared_count * _STL_FACET_DTYPE.itemsize and _is_ascii_stl(data[:1024]):
        return _parse_ascii_stl(convert_to_utf8(data).rstrip(b"\0"))
    if len(data) < _STL_HEADER_BYTES:
        raise make_parse_error("the file is neither text STL nor long enough to be binary STL")
    stored_count, extra_bytes = divmod(len(data) - _STL_HEADER_BYTES, _STL_FACET_DTYPE.itemsize)
    if declared_count == 0 and extra_bytes == 0:  # Streaming exporters leave the count at 0.
        declared_count = stored_count
    if stored_count < declared_count:
        raise make_truncation_error(declared_count, stored_count, "faces")
    if stored_count > declared_count and data[_STL_HEADER_BYTES + declared_count * _STL_FACET_DTYPE.itemsize :].strip(
        b"\0 \r\n"
    ):
        raise make_parse_error(
            f"the header declares {declared_count:,} faces, but the file has room for {stored_count:,}"
        )
    check_element_counts(face_count=declared_count)
    vertices = np.frombuffer(data, _STL_FACET_DTYPE, declared_count, _STL_HEADER_BYTES)["corners"].reshape(-1, 3)
    return make_mesh(vertices, np.arange(len(vertices)))


def _is_ascii_stl(head: bytes) -> bool:
    try:
        return _ASCII_STL_PATTERN.match(convert_to_utf8(head)) is not None
    except InputError:  # A binary header that happens to start like UTF-16.
        return False


def _parse_ascii_stl(text: bytes) -> Shape:
    lines = tokenise_lines(text)
    first, fourth = lines.get_lowercase_bytes(0), lines.get_lowercase_bytes(3)
    if len(lines) == 0 or not re.match(rb"(?i)end\s*solid", lines.get_line(-1)):
        raise make_parse_error("the file ends without `endsolid`, so it is probably truncated")
    is_facet = (first == ord("f")) & (fourth == ord("e"))
    is_vertex = (first == ord("v")) & (fourth == ord("t"))
    facet_lines, vertex_lines = lines[is_facet], lines[is_vertex]
    facet_indices = np.cumsum(is_facet)[is_vertex] - 1
    vertex_lines.check_lines(facet_indices >= 0, "is outside any facet")
    sizes = np.bincount(facet_indices, minlength=len(facet_lines))
    facet_lines.check_lines(sizes >= 3, "starts a facet of fewer than three `vertex` lines")
    loop_count = np.count_nonzero(is_vertex[1:] & ~is_vertex[:-1])
    if loop_count != len(facet_lines):
        raise make_parse_error(f"there are {len(facet_lines):,} facets but {loop_count:,} runs of vertices")
    return make_mesh(vertex_lines.read_columns([1, 2, 3]), np.arange(len(vertex_lines)), sizes)
