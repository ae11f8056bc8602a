import struct

import numpy as np
import pytest
import trimesh

from tests.io.box import FACES, POINTS, QUADS, VERTICES, assert_box, assert_rejected, parse_content
from v2gcli.io.ply import write_ply
from v2gcli.io.readers import read_shape

ENCODINGS = {"ascii": None, "binary_little_endian": "<", "binary_big_endian": ">"}
XYZ = "element vertex 8\nproperty double x\nproperty float32 y\nproperty short z\n"
XYZ_RECORDS = [("dfh", x, y, int(z)) for x, y, z in VERTICES.tolist()]
parametrize_encoding = pytest.mark.parametrize("encoding", ENCODINGS)


def encode_ply(encoding, header, records):
    """Each record is a struct format and its values."""
    order = ENCODINGS[encoding]
    body = [
        struct.pack(order + codes, *values) if order else " ".join(map(str, values)).encode() + b"\n"
        for codes, *values in records
    ]
    return f"ply\nformat {encoding} 1.0\ncomment no end_header yet\n{header}end_header\n".encode() + b"".join(body)


def encode_box_with_extra_elements(encoding):
    """Faces before vertices, lists around the indices, and elements that are not geometry."""
    header = (
        "element camera 1\nproperty float focus\nelement face 7\nproperty list uchar float texcoord\n"
        f"property list int ushort vertex_index\nproperty uchar red\n{XYZ}element edge 0\nproperty int a\n"
    )
    polygons = [*FACES[:2].tolist(), *QUADS[1:].tolist()]
    faces = [
        (f"B{n}fi{len(polygon)}HB", n, *[0.5] * n, len(polygon), *polygon, 9) for n, polygon in enumerate(polygons)
    ]
    return encode_ply(encoding, header, [("f", 35.0), *faces, *XYZ_RECORDS])


@parametrize_encoding
def test_any_order_of_elements_and_properties(encoding):
    shape = parse_content(encode_box_with_extra_elements(encoding), ".ply")
    np.testing.assert_array_equal(shape.vertices, VERTICES)
    np.testing.assert_array_equal(shape.faces, FACES)
    assert shape.polygons.tolist() == [0, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6]


@parametrize_encoding
def test_strips_keep_their_winding_across_restarts(encoding):
    strips = [[index for a, b, c, d in part.tolist() for index in (a, b, d, c, -1)] for part in (QUADS[:3], QUADS[3:])]
    records = [(f"i{len(strip)}i", len(strip), *strip) for strip in (strips[0][:-1], strips[1])]
    header = XYZ + "element tristrips 2\nproperty list int int vertex_indices\n"
    assert_box(parse_content(encode_ply(encoding, header, XYZ_RECORDS + records), ".ply"))


@parametrize_encoding
def test_counts_that_do_not_fit_are_rejected(encoding):
    assert_rejected(
        encode_ply(encoding, XYZ, XYZ_RECORDS[:7]), ".ply", "declares 8 'vertex' records, the file ends after 7"
    )
    assert_rejected(encode_ply(encoding, XYZ, XYZ_RECORDS * 2), ".ply", "after the last record")
    assert_rejected(encode_ply(encoding, XYZ.replace(" z", " w"), XYZ_RECORDS), ".ply", "no property 'z'")
    header = XYZ + "element face 1\nproperty list int int vertex_indices\n"
    for count in (-1, 2**31 - 1):
        assert_rejected(encode_ply(encoding, header, [*XYZ_RECORDS, ("4i", count, 0, 1, 2)]), ".ply", "declares|count")


def test_binary_data_may_start_with_a_line_feed():
    header = "element vertex 1\nproperty uchar x\nproperty uchar y\nproperty uchar z\n"
    assert parse_content(encode_ply("binary_big_endian", header, [("3B", 10, 13, 10)]), ".ply").vertices.tolist() == [
        [10, 13, 10]
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("faces", [None, FACES], ids=["cloud", "mesh"])
def test_written_files_read_back_here_and_in_trimesh(tmp_path, dtype, faces):
    vertices = (POINTS[:8] + 4e6).astype(dtype)
    count = 8 if faces is None else 12
    colours, labels = np.arange(3 * count, dtype=np.uint8).reshape(-1, 3), np.arange(count) - 1
    write_ply(tmp_path / "a.ply", vertices, faces, colours=colours, labels=labels)
    shape, reference = read_shape(tmp_path / "a.ply"), trimesh.load(tmp_path / "a.ply", process=False)
    np.testing.assert_array_equal(shape.vertices, vertices)
    assert shape.faces.tolist() == ([] if faces is None else faces.tolist())
    records = reference.metadata["_ply_raw"]["vertex" if faces is None else "face"]["data"]
    np.testing.assert_array_equal(records["label"], labels)
    np.testing.assert_array_equal((reference.colors if faces is None else reference.visual.face_colors)[:, :3], colours)


def test_labels_must_match_the_faces(tmp_path):
    with pytest.raises(ValueError, match="8 values for 12 face"):
        write_ply(tmp_path / "a.ply", VERTICES, FACES, labels=np.arange(8))
