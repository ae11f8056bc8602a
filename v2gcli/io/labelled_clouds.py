"""Writes a copy of a point-cloud file, in its own format, with a label and a confidence for each valid point."""

import codecs
import gzip
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from v2gcli.errors import InputError
from v2gcli.io import file_types
from v2gcli.io.arrays import convert_to_channels_last, read_npy_array
from v2gcli.io.errors import prefix_errors
from v2gcli.io.las import LasFile
from v2gcli.io.ply import BinaryRecords, parse_ply_header, read_ply_elements
from v2gcli.io.point_cloud_formats import parse_pcd_header, read_pcd_records, tokenise_pcd_records
from v2gcli.io.point_fields import CONFIDENCE_FIELD, cast_labels, find_field, find_label_field
from v2gcli.io.readers import decompress_file, parse_shape, read_file_bytes
from v2gcli.io.text import convert_to_utf8
from v2gcli.io.text_tables import detect_column_layout, detect_numeric_table, parse_colmap_points
from v2gcli.io.tokeniser import TOKEN_DECIMAL_COMMA, WHITESPACE, TokenisedLines
from v2gcli.store.files import write_atomically
from v2gcli.structures.shape import UNLABELLED

WRITABLE_SUFFIXES = file_types.POINT_TABLE_SUFFIXES | file_types.LAS_SUFFIXES | {".ply", ".pcd", ".npy"}


@dataclass(frozen=True)
class _OutputField:
    """A field to write.

    Attributes:
        index: the existing field that it overwrites at the valid rows; None to append it.
        values: (rows in the file,) int32 or float32, with a fill value at the invalid rows.
    """

    name: str
    index: int | None
    values: np.ndarray


@dataclass(frozen=True)
class _Annotation:
    """What to add to a file. `valid_mask` is (rows in the file,); `labels` and `confidences` are (valid rows,)."""

    valid_mask: np.ndarray
    labels: np.ndarray
    confidences: np.ndarray
    label_field: str | None

    def make_output_fields(self, names: Sequence[str]) -> list[_OutputField]:
        """Return the label field and the confidence field for a file whose fields are `names`."""
        labels, confidences = np.full(len(self.valid_mask), UNLABELLED, np.int32), np.zeros(len(self.valid_mask), "f4")
        label_name = re.sub(r"\W+", "_", self.label_field or "label")
        labels[self.valid_mask] = cast_labels(self.labels, labels.dtype, label_name)
        confidences[self.valid_mask] = self.confidences
        return [
            _OutputField(label_name, find_label_field(names, self.label_field), labels),
            _OutputField(CONFIDENCE_FIELD, find_field(names, CONFIDENCE_FIELD), confidences),
        ]


def write_labelled_cloud(
    source_path: Path,
    output_path: Path,
    labels: np.ndarray,
    confidences: np.ndarray,
    *,
    label_field: str | None = None,
    columns: str | None = None,
) -> None:
    """Copy a cloud to `output_path`, atomically, with new labels and a `label_confidence` field.

    The labels overwrite the file's label field, or go in a new one. Every other field is unchanged, and so are the
    invalid rows, whose new fields are UNLABELLED and 0. LAS and LAZ are streamed, and the output's suffix chooses
    between them. Compressed PCD is written as binary PCD, and UTF-16 text as UTF-8.

    Args:
        source_path: a cloud with one of WRITABLE_SUFFIXES.
        labels: (n,) integers, one for each vertex that `read_shape` returns.
        confidences: (n,).
        label_field: the field to overwrite or create; by default, the one that `read_shape` takes labels from.
        columns: as for `read_shape`.
    """
    if len(labels) != len(confidences):
        raise ValueError(f"{len(labels)} labels but {len(confidences)} confidences")
    suffix = file_types.get_format_suffix(source_path.name)
    if source_path.suffix.lower() in file_types.LAS_SUFFIXES:
        with (
            LasFile(source_path, label_field) as source,
            write_atomically(output_path) as temporary_path,
            temporary_path.open("wb") as stream,
            prefix_errors(str(source_path)),
        ):
            source.write_labels(stream, labels, confidences, compress=output_path.suffix.lower() == ".laz")
        return
    data = read_file_bytes(source_path)
    shape = parse_shape(data, str(source_path), columns=columns)
    with prefix_errors(str(source_path)):
        if shape.is_mesh or suffix not in WRITABLE_SUFFIXES - file_types.LAS_SUFFIXES:
            raise _make_unsupported_error("a mesh" if shape.is_mesh else f"a {''.join(source_path.suffixes[-2:])} file")
        if len(labels) != len(shape.vertices):
            raise ValueError(f"{len(labels)} labels for {len(shape.vertices)} valid points")
        valid_mask = np.ones(len(labels), bool) if shape.measured is None else shape.measured
        annotation, data = (
            _Annotation(valid_mask, labels, confidences, label_field),
            decompress_file(data, source_path.name),
        )
        if suffix in file_types.POINT_TABLE_SUFFIXES:
            output = _annotate_table(data, annotation, columns)
        else:
            output = {".ply": _annotate_ply, ".pcd": _annotate_pcd, ".npy": _annotate_npy}[suffix](data, annotation)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(gzip.compress(output, mtime=0) if output_path.suffix.lower() == ".gz" else output)


def _make_unsupported_error(description: str) -> InputError:
    return InputError(f"labels cannot be added to {description}; convert it to a PLY, PCD, LAS or text point cloud")


def _annotate_binary_records(
    records: np.ndarray, dtypes: Sequence[np.dtype], fields: list[_OutputField], valid_mask: np.ndarray, byte_order: str
) -> bytes:
    """Write `fields` into (rows, record size) uint8 `records`, whose existing fields have `dtypes`."""
    blocks = [records.copy()]
    for field in fields:
        if field.index is None:
            blocks.append(field.values.astype(byte_order + field.values.dtype.str[1:])[:, None].view(np.uint8))
        else:
            offset, dtype = sum(dtype.itemsize for dtype in dtypes[: field.index]), dtypes[field.index].base
            values = cast_labels(field.values[valid_mask], dtype, field.name)
            blocks[0][valid_mask, offset : offset + dtype.itemsize] = values[:, None].view(np.uint8)
    return np.hstack(blocks).tobytes()


def _annotate_text_records(
    text: bytes,
    records: TokenisedLines,
    fields: list[_OutputField],
    valid_mask: np.ndarray,
    separator: int = WHITESPACE,
    column_count: int | None = None,
) -> list[bytes]:
    """Return the lines of `text`, with `fields` written into those of `records`, after their first `column_count`."""
    lines, delimiter = text.splitlines(keepends=True), bytes([separator])
    # The tokenised text may differ from `text` in its byte offsets, but not in its line numbers.
    line_ends = np.cumsum([len(line) for line in records.text.splitlines(keepends=True)])
    line_indices = np.searchsorted(line_ends, records.offsets, "right").tolist()
    field_pattern = re.compile(
        rb'(?:"[^"]*"|[^\s"#]|(?<=\.)#)+'
        if separator == WHITESPACE
        else rb'(?:^|(?<=%b))(?:"[^"]*"|(?!(?<=\d) *#)[^%b\r\n])*' % (re.escape(delimiter), re.escape(delimiter))
    )
    column_count = column_count or int(records.field_counts[0])
    has_decimal_comma = separator != ord(",") and (records.token_types == TOKEN_DECIMAL_COMMA).any()
    row_texts = zip(*(_format_values(field.values, bool(has_decimal_comma)) for field in fields), strict=True)
    for line_index, texts, is_valid in zip(line_indices, row_texts, valid_mask.tolist(), strict=True):
        line = lines[line_index]
        spans = [match.span() for match in field_pattern.finditer(line)]
        end = spans[column_count - 1][1]
        appended = b"".join(delimiter + text for field, text in zip(fields, texts, strict=True) if field.index is None)
        edits = [(end, end, appended)]
        if is_valid:
            edits += [(*spans[f.index], text) for f, text in zip(fields, texts, strict=True) if f.index is not None]
        for start, stop, replacement in sorted(edits, reverse=True):
            line = line[:start] + replacement + line[stop:]
        lines[line_index] = line
    return lines


def _format_values(values: np.ndarray, has_decimal_comma: bool) -> list[bytes]:
    if values.dtype.kind != "f":
        return [b"%d" % value for value in values.tolist()]
    return [(b"%.4f" % value).replace(b".", b"," if has_decimal_comma else b".") for value in values.tolist()]


def _annotate_table(data: bytes, annotation: _Annotation, columns: str | None) -> bytes:
    if columns is None and parse_colmap_points(data) is not None:
        raise _make_unsupported_error("COLMAP's points")
    table = detect_numeric_table(data)
    layout = detect_column_layout(table, columns)
    fields = annotation.make_output_fields(layout.names)
    column_count = max(table.find_nonempty_columns()[-1], *(i for i, name in enumerate(layout.names) if name)) + 1
    lines = _annotate_text_records(
        convert_to_utf8(data), table.lines, fields, annotation.valid_mask, table.separator, column_count
    )
    if layout.header_index is not None:
        line, delimiter = lines[layout.header_index], bytes([table.separator])
        delimiter = delimiter if delimiter in line else b"," if b"," in line else b" "
        end = len(line.rstrip(b"\r\n " + delimiter))
        new_names = b"".join(delimiter + field.name.encode() for field in fields if field.index is None)
        lines[layout.header_index] = line[:end] + new_names + line[end:]
    return (codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b"") + b"".join(lines)


def _annotate_ply(data: bytes, annotation: _Annotation) -> bytes:
    data = convert_to_utf8(data)
    header, vertex = parse_ply_header(data), read_ply_elements(data)["vertex"]
    properties = vertex.element.properties
    if any(ply_property.count_dtype is not None for ply_property in properties):
        raise _make_unsupported_error("vertices with list properties")
    if vertex.element.count != len(annotation.valid_mask):
        raise _make_unsupported_error("a cloud that also has faces")
    fields = annotation.make_output_fields([ply_property.name for ply_property in properties])
    if isinstance(vertex, BinaryRecords):
        records = np.frombuffer(data, np.uint8)[vertex.start : vertex.end].reshape(vertex.element.count, -1)
        dtypes = [ply_property.dtype for ply_property in properties]
        body = _annotate_binary_records(records, dtypes, fields, annotation.valid_mask, header.byte_order)
        data = data[: vertex.start] + body + data[vertex.end :]
    else:
        data = b"".join(
            _annotate_text_records(data, vertex.lines, fields, annotation.valid_mask, WHITESPACE, len(properties))
        )
    declaration = re.search(
        rb"(?is)[\r\n][ \t]*element\s+vertex\s.*?(\r\n|\n|\r)(?=[ \t]*(element|end_header)\b)", data
    )
    assert declaration
    new_lines = b"".join(
        b"property %b %b%b"
        % (b"float" if field.values.dtype.kind == "f" else b"int", field.name.encode(), declaration[1])
        for field in fields
        if field.index is None
    )
    return data[: declaration.end()] + new_lines + data[declaration.end() :]


def _annotate_pcd(data: bytes, annotation: _Annotation) -> bytes:
    data = convert_to_utf8(data)
    header = parse_pcd_header(data)
    fields = annotation.make_output_fields(header.column_names)
    if header.encoding == "ascii":
        lines = _annotate_text_records(data, tokenise_pcd_records(data, header), fields, annotation.valid_mask)
        body = b"".join(lines)[header.size :]
    else:
        body = _annotate_binary_records(
            read_pcd_records(data, header), header.column_dtypes, fields, annotation.valid_mask, "<"
        )
    text = re.sub(rb"(?i)(DATA[ \t]+binary)_compressed", rb"\1", data[: header.size])
    for field in fields:
        if field.index is None:
            type_code = b"F" if field.values.dtype.kind == "f" else b"I"
            for keyword, word in {
                b"FIELDS|COLUMNS": field.name.encode(),
                b"SIZE": b"4",
                b"TYPE": type_code,
                b"COUNT": b"1",
            }.items():
                text = re.sub(rb"(?i)((?:^|[\r\n])[ \t]*(?:%b)[ \t][^\r\n]*)" % keyword, rb"\1 " + word, text)
    return text + body


def _annotate_npy(data: bytes, annotation: _Annotation) -> bytes:
    """Records gain named fields. A plain array gains two channels, and a dtype that holds them and its own values."""
    array = read_npy_array(data)
    valid_mask = annotation.valid_mask
    if array.dtype.names:
        names = list(array.dtype.names)
        fields = annotation.make_output_fields(names)
        new_fields = [(field.name, field.values.dtype) for field in fields if field.index is None]
        output = np.zeros(array.shape, [*((name, array.dtype[name]) for name in names), *new_fields])
        output[names] = array
        channels = [output.reshape(-1)[name] for name in output.dtype.names or ()]
    else:
        source = convert_to_channels_last(array)
        names = [""] * source.shape[-1]
        fields = annotation.make_output_fields(names)
        new_count = sum(field.index is None for field in fields)
        output = np.zeros((*source.shape[:-1], len(names) + new_count), np.result_type(array.dtype, np.float32))
        output[..., : len(names)] = source
        channels = list(output.reshape(len(valid_mask), -1).T)
        output = output if source.shape == array.shape else output.swapaxes(-1, -2)
    new_channels = iter(channels[len(names) :])
    for field in fields:
        channel, rows = (
            (next(new_channels), slice(None)) if field.index is None else (channels[field.index], valid_mask)
        )
        channel[rows] = cast_labels(field.values[rows], channel.dtype, field.name)
    np.save(stream := io.BytesIO(), output)
    return stream.getvalue()
