"""The Point Cloud Library's PCD (ascii, binary and binary_compressed), and Leica's PTX."""

import re
import struct
from dataclasses import dataclass, replace

import numpy as np

from v2gcli.geometry.jit import jit_in_place
from v2gcli.io.assembly import make_cloud
from v2gcli.io.errors import (
    check_element_counts,
    check_file_size,
    make_parse_error,
    make_truncation_error,
    quote_excerpt,
)
from v2gcli.io.point_fields import make_point_cloud
from v2gcli.io.text import convert_to_utf8
from v2gcli.io.tokeniser import TokenisedLines, normalise_nan_tokens, tokenise_lines
from v2gcli.structures.shape import Shape

_PCD_DATA_LINE = re.compile(rb"(?i)[\r\n][ \t]*DATA[ \t]+(ascii|binary_compressed|binary)[ \t]*(\r\n|\n|\r|\Z)")
_PCD_DTYPES = {"f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
_MAX_PCD_HEADER_BYTES = 2**16
_MAX_PCD_COLUMNS = 2**16
_LZF_MAX_RATIO = 88


@dataclass(frozen=True)
class PcdHeader:
    """The layout of a PCD file. A field of COUNT n is n columns.

    Attributes:
        encoding: ascii, binary or binary_compressed.
        size: the header's length in bytes.
        column_names: the first column of each field has the field's name, and the others "".
        field_sizes: the bytes per point of each field.
    """

    encoding: str
    size: int
    point_count: int
    is_organised: bool
    column_names: list[str]
    column_dtypes: list[np.dtype]
    field_sizes: list[int]


def parse_pcd(data: bytes, label_field: str | None = None) -> Shape:
    data = convert_to_utf8(data)
    header = parse_pcd_header(data)
    if header.point_count == 0:
        return make_cloud(np.empty((0, 3)))
    axes = [header.column_names.index(axis) for axis in "xyz"]
    if header.encoding == "ascii":
        lines = tokenise_pcd_records(data, header)
        points = lines.read_columns(axes)
        cloud = make_point_cloud(
            points, header.column_names, lambda index: lines.values[lines.starts + index], label_field
        )
    else:
        records = read_pcd_records(data, header)

        def read_column(index: int) -> np.ndarray:
            offset, dtype = sum(dtype.itemsize for dtype in header.column_dtypes[:index]), header.column_dtypes[index]
            return records[:, offset : offset + dtype.itemsize].view(dtype)[:, 0]

        points = np.stack([read_column(axis) for axis in axes], axis=1)
        cloud = make_point_cloud(points, header.column_names, read_column, label_field)
    # In an organised cloud, some drivers mark an invalid pixel in z alone.
    return make_cloud(cloud, np.isfinite(points).all(axis=1) if header.is_organised else None)


def parse_pcd_header(data: bytes) -> PcdHeader:
    end = _PCD_DATA_LINE.search(data[:_MAX_PCD_HEADER_BYTES])
    if not end:
        raise make_parse_error("the header has no line `DATA ascii`, `DATA binary` or `DATA binary_compressed`")
    lines = [line.decode("latin-1").lower().split() for line in data[: end.start()].splitlines()]
    entries = {words[0]: words[1:] for words in lines if len(words) > 1}

    def parse_integers(key: str, default: list[str] | None = None) -> list[int]:
        words = entries.get(key, default)
        if not words or not all(re.fullmatch(r"[0-9]{1,12}", word) for word in words):
            raise make_parse_error(f"the header's {key.upper()} line is missing or does not hold integers")
        return [int(word) for word in words]

    names = entries.get("fields") or entries.get("columns", [])
    if not {"x", "y", "z"} <= set(names):
        raise make_parse_error(f"the header's FIELDS ({quote_excerpt(' '.join(names))}) lack x, y or z")
    sizes, counts = parse_integers("size", ["4"] * len(names)), parse_integers("count", ["1"] * len(names))
    type_codes = entries.get("type", ["f"] * len(names))
    types = [f"{type_code}{size}" for type_code, size in zip(type_codes, sizes, strict=False)]
    if not (
        len(names) == len(sizes) == len(type_codes) == len(counts)
        and set(types) <= _PCD_DTYPES
        and all(counts[names.index(axis)] for axis in "xyz")
        and sum(counts) <= _MAX_PCD_COLUMNS
    ):
        raise make_parse_error("the header's FIELDS, SIZE, TYPE and COUNT are inconsistent")
    height = parse_integers("height", ["1"])[0]
    point_count = parse_integers("points")[0] if "points" in entries else parse_integers("width")[0] * height
    check_element_counts(vertex_count=point_count)
    return PcdHeader(
        encoding=end[1].decode().lower(),
        size=end.end(),
        point_count=point_count,
        is_organised=height > 1,
        column_names=["" if i else name for name, count in zip(names, counts, strict=True) for i in range(count)],
        column_dtypes=[np.dtype("<" + code) for code, count in zip(types, counts, strict=True) for _ in range(count)],
        field_sizes=[size * count for size, count in zip(sizes, counts, strict=True)],
    )


def tokenise_pcd_records(data: bytes, header: PcdHeader) -> TokenisedLines:
    """Return the records of an ascii PCD file, one per line."""
    lines = replace(tokenise_lines(normalise_nan_tokens(data), header.size), text=data)
    if len(lines) < header.point_count:
        raise make_truncation_error(header.point_count, len(lines), "points")
    if len(lines) > header.point_count:
        raise lines.make_extra_line_error(header.point_count, "point")
    column_count = len(header.column_names)
    lines.check_lines(lines.field_counts == column_count, f"does not have the header's {column_count} values")
    return lines


def read_pcd_records(data: bytes, header: PcdHeader) -> np.ndarray:
    """Return the records of a binary or compressed PCD file as (points, record size) uint8."""
    body, point_count, record_size = (
        np.frombuffer(data, np.uint8)[header.size :],
        header.point_count,
        sum(header.field_sizes),
    )
    if header.encoding == "binary":
        if len(body) // record_size < point_count:
            raise make_truncation_error(point_count, len(body) // record_size, "points")
        return body[: point_count * record_size].reshape(point_count, record_size)
    if len(body) < 8:
        raise make_truncation_error(point_count, 0, "points")
    compressed_size, size = struct.unpack_from("<II", data, header.size)
    compressed = body[8:][:compressed_size]
    if len(compressed) < compressed_size:
        raise make_truncation_error(compressed_size, len(compressed), "compressed bytes")
    check_file_size(size)
    if size != point_count * record_size or size > _LZF_MAX_RATIO * compressed_size:
        raise make_parse_error("the size of the compressed data does not match the header")
    decompressed = np.empty(size, np.uint8)
    if not _decompress_lzf(compressed, decompressed):
        raise make_parse_error("the compressed data is corrupt")
    # The decompressed data is ordered by field, not by point.
    fields = np.split(decompressed, point_count * np.cumsum(header.field_sizes[:-1]))
    return np.hstack([field.reshape(point_count, -1) for field in fields if field.size])


@jit_in_place
def _decompress_lzf(compressed: np.ndarray, output: np.ndarray) -> bool:
    """Fill `output` from runs of literal bytes and references to earlier output; False if they do not fit."""
    read = written = 0
    while read + 1 < len(compressed):
        control = compressed[read]
        read += 1
        if control < 32:
            length = control + 1
            if read + length > len(compressed) or written + length > len(output):
                return False
            for step in range(length):
                output[written + step] = compressed[read + step]
            read += length
        else:
            length = (control >> 5) + 2
            if length == 9:
                length += compressed[read]
                read += 1
            if read == len(compressed):
                return False
            distance = ((control & 31) << 8) + compressed[read] + 1
            read += 1
            if distance > written or written + length > len(output):
                return False
            for step in range(length):
                output[written + step] = output[written + step - distance]
        written += length
    return read == len(compressed) and written == len(output)


_PTX_HEADER_FIELD_COUNTS = [1, 1, 3, 3, 3, 3, 4, 4, 4, 4]
_PTX_FIELDS = ["x", "y", "z", "intensity", "red", "green", "blue"]


def parse_ptx(data: bytes) -> Shape:
    """Parse all scans, each registered by its matrix. A beam with no return is written as 0 0 0."""
    text = convert_to_utf8(data)
    lines = replace(tokenise_lines(normalise_nan_tokens(text)), text=text)
    points, valid_masks = [np.empty((0, 3))], [np.empty(0, bool)]
    starts, field_count = [np.empty(0, np.int64)], len(_PTX_FIELDS)
    while len(lines):
        count, matrix = _parse_ptx_header(lines)
        lines = lines[len(_PTX_HEADER_FIELD_COUNTS) :]
        if len(lines) < count:
            raise make_truncation_error(count, len(lines), "points")
        starts.append(lines.starts[:count])
        field_count = lines.field_counts[:count].min(initial=field_count)
        local, lines = lines[:count].read_columns([0, 1, 2]), lines[count:]
        is_invalid = ~np.isfinite(local).any(axis=1) | ~local.any(axis=1)
        if not np.isfinite(local[~is_invalid]).all():
            raise make_parse_error("a point has a coordinate that is not finite")
        points.append(local @ matrix[:3] + matrix[3])
        valid_masks.append(~is_invalid)
    first_fields = np.concatenate(starts)
    names = _PTX_FIELDS[:field_count] if len(first_fields) else []
    cloud = make_point_cloud(np.concatenate(points), names, lambda index: lines.values[first_fields + index])
    return replace(make_cloud(cloud, np.concatenate(valid_masks)), up="z")


def _parse_ptx_header(lines: TokenisedLines) -> tuple[int, np.ndarray]:
    """Return the scan's point count, and the (4, 3) matrix that maps a row [x, y, z, 1] to world coordinates."""
    header = lines[: len(_PTX_HEADER_FIELD_COUNTS)]
    sizes = header[:2].read_columns([0])[:, 0]
    if header.field_counts.tolist() != _PTX_HEADER_FIELD_COUNTS or not ((sizes >= 0) & (sizes % 1 == 0)).all():
        raise lines.make_line_error(
            0, "does not start a PTX scan's header: its columns, rows, position, axes and matrix"
        )
    return int(sizes[0]) * int(sizes[1]), header[6:].read_columns([0, 1, 2])
