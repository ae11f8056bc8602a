import struct

import numpy as np
import pytest

from tests.io.box import POINTS, assert_rejected, format_lines, parse_content

parametrize_encoding = pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])


def compress_lzf(data):
    compressed, position = b"", 0
    while position < len(data):
        length, source = 2, -1
        while length < min(264, len(data) - position):
            match_index = data.rfind(data[position : position + length + 1], max(0, position - 8192), position + length)
            if match_index < 0:
                break
            length, source = length + 1, match_index
        if source < 0:
            token, length = bytes([0, data[position]]), 1
        else:
            high, low = divmod(position - source - 1, 256)
            token = bytes([(length - 2) << 5 | high, low] if length < 9 else [7 << 5 | high, length - 9, low])
        compressed, position = compressed + token, position + length
    return compressed


def encode_pcd(encoding, points=POINTS, height=1):
    header = (
        "# .PCD v0.7\nVERSION 0.7\nFIELDS tags z x y\nSIZE 2 8 8 8\nTYPE U F F F\nCOUNT 3 1 1 1\n"
        f"WIDTH {len(points) // height}\nHEIGHT {height}\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(points)}\n"
        f"DATA {encoding}\n"
    )
    if encoding == "ascii":
        return (header + format_lines("7 7 7 {2} {0} {1}", points)).encode()
    if encoding == "binary":
        return header.encode() + b"".join(struct.pack("<3H3d", 7, 7, 7, z, x, y) for x, y, z in points)
    decompressed = b"\7\0" * 3 * len(points) + points.T[[2, 0, 1]].tobytes()
    compressed = compress_lzf(decompressed)
    return header.encode() + struct.pack("<II", len(compressed), len(decompressed)) + compressed


@parametrize_encoding
def test_fields_in_any_order(encoding):
    np.testing.assert_array_equal(parse_content(encode_pcd(encoding), ".pcd").vertices, POINTS)


@parametrize_encoding
def test_only_an_organised_cloud_may_mark_an_invalid_point_in_z_alone(encoding):
    points = np.insert(POINTS, [0, 5, 5, 20], [1, 2, np.nan], axis=0)
    np.testing.assert_array_equal(parse_content(encode_pcd(encoding, points, height=4), ".pcd").vertices, POINTS)
    assert_rejected(encode_pcd(encoding, points), ".pcd", "point 1 is at")


@parametrize_encoding
def test_corruption_is_rejected(encoding):
    assert_rejected(encode_pcd(encoding)[:-60], ".pcd", "the file ends after")
    assert_rejected(encode_pcd(encoding).replace(b"POINTS 20", b"POINTS 2000000000"), ".pcd", "over the limit")
    assert_rejected(encode_pcd(encoding).replace(b"U F F F", b"U F F"), ".pcd", "are inconsistent")
