"""Distinguishing shape files from the other files of a source, and reading them."""

import hashlib
import io
import re
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from v2gcli.datasets.batched_arrays import has_npz_points
from v2gcli.datasets.files import SourceFile
from v2gcli.datasets.index import ContentKey, Sample, ShapeRef
from v2gcli.datasets.label_table import infer_text_schema
from v2gcli.datasets.naming import (
    COORDINATE_FILE,
    GZIP_SUFFIX,
    POINTCEPT_FIELDS,
    format_count,
    get_base_name,
    get_suffix,
    is_coordinate_file,
)
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.io.errors import prefix_errors, translate_library_errors
from v2gcli.io.file_types import GLTF_SUFFIXES, SHAPE_SUFFIXES, get_format_suffix, list_buffer_files
from v2gcli.io.point_fields import make_point_cloud
from v2gcli.io.readers import check_file_header, parse_shape
from v2gcli.io.text_tables import COLMAP_CAMERA_PATTERN
from v2gcli.structures.shape import Shape

_HEAD_BYTES = 4096
TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
_DOCUMENTATION_PATTERN = re.compile(
    r"(read_?me|licen[cs]e|copying|notice|change(s|log)|citation|authors|notes?)\.", re.IGNORECASE
)
_LABEL_TABLE_HINT_PATTERN = re.compile(rb"\.[a-z]|file|path|fname|label|class|categor")
_NUMBER_PAIR_PATTERN = re.compile(rb"[-+.\deE]*\d[\s,;|\"']+[-+]?\.?\d")
_INVALID_POINT_PATTERN = re.compile(rb"(?i)\b(nan|inf)\W+(nan|inf)\b")
_NUMBER_TOKEN_PATTERN = re.compile(rb"(?<![\w.])\d*\.?\d+(?:[eE][-+]?\d+)?(?!\w)")


def is_shape_file(file: SourceFile) -> bool:
    """Return whether `file` contains a shape. The suffix decides, but a text file must also have numeric rows."""
    suffix = get_format_suffix(file.name)
    if suffix not in SHAPE_SUFFIXES or is_point_data_file(file):
        return False
    if suffix not in TEXT_SUFFIXES:
        return suffix != ".npz" or has_npz_points(file)
    if is_documentation(file.name) or file.name.lower().endswith("_labels.txt"):
        return False
    head = file.read_head(_HEAD_BYTES)
    if file.name.lower().endswith(GZIP_SUFFIX):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
        except zlib.error:
            return True  # Reported when the shape is read.
    head = head.replace(b"\0", b"")
    if COLMAP_CAMERA_PATTERN.match(head):
        return False
    # An empty file or a Git LFS pointer is a damaged cloud, so it is reported and not ignored.
    if not head.strip() or head.startswith(b"version https://git-lfs"):
        return True
    if (
        _LABEL_TABLE_HINT_PATTERN.search(head.lower())
        and (schema := infer_text_schema(head))
        and (schema.header or not schema.by_stem)
    ):
        return False
    lines = [line for line in head.splitlines() if line.strip(b" \t,;") and not line.startswith((b"#", b"//"))]
    lines = [line for line in lines[: -1 if len(lines) > 20 else None] if not _INVALID_POINT_PATTERN.search(line)]
    return 2 * sum(map(_is_point_line, lines[-20:])) >= len(lines[-20:])


def is_point_data_file(file: SourceFile) -> bool:
    """Return whether `file` has per-point data of a Pointcept sample, such as `color.npy` beside `coord.npy`."""
    is_other_array = get_suffix(file.name) == ".npy" and not is_coordinate_file(file.name)
    return is_other_array and file.resolve_sibling(COORDINATE_FILE).exists()


def is_documentation(name: str) -> bool:
    return _DOCUMENTATION_PATTERN.match(get_base_name(name)) is not None


def _is_point_line(line: bytes) -> bool:
    return bool(_NUMBER_PAIR_PATTERN.search(line)) and 2 * len(_NUMBER_TOKEN_PATTERN.findall(line)) > len(
        re.findall(rb"[^\s,;|]+", line)
    )


def make_file_ref(file: SourceFile, label: str | None, split: str | None) -> ShapeRef:
    """Return a lazy reference to the single shape in `file`."""
    return ShapeRef(file.name, label, split, partial(read_shape_file, file), ContentKey(list_file_dependencies(file)))


def list_file_dependencies(file: SourceFile) -> tuple[SourceFile, ...]:
    """Return the files that `read_shape_file` opens."""
    if get_suffix(file.name) in GLTF_SUFFIXES:
        with suppress(InputError), file.open_stream() as stream:  # Reported when the shape is read.
            return file, *(file.resolve_sibling(name) for name in list_buffer_files(stream))
    return file, *_find_attribute_files(file)


def _find_attribute_files(file: SourceFile) -> list[SourceFile]:
    """Return the per-point attribute files of a Pointcept sample; none for any other `file`."""
    siblings = map(file.resolve_sibling, POINTCEPT_FIELDS if is_coordinate_file(file.name) else ())
    return [sibling for sibling in siblings if sibling.exists()]


def _attach_attributes(shape: Shape, attribute_files: list[SourceFile]) -> Shape:
    """Return `shape` with the attributes in its Pointcept `attribute_files`, which also cover its invalid points."""
    row_count, fields = len(shape.vertices) + shape.placeholders, dict[str, np.ndarray]()
    for file in attribute_files:
        values, names = parse_npy_array(file.read_bytes(), file.name), POINTCEPT_FIELDS[get_base_name(file.name)]
        if values.shape[:1] != (row_count,) or values.size != row_count * len(names):
            raise InputError(
                f"{file.name}: its shape is {values.shape}, but {COORDINATE_FILE} needs {(row_count, len(names))}. "
                "Fix or remove it."
            )
        values = values.reshape(row_count, -1)
        fields.update(zip(names, (values if shape.measured is None else values[shape.measured]).T, strict=True))
    cloud = make_point_cloud(shape.vertices, list(fields), list(fields.values()).__getitem__)
    return replace(shape, attributes=shape.attributes | cloud.attributes)


def parse_npy_array(data: bytes, name: str) -> np.ndarray:
    """Parse the NPY file `name`, which must be numeric."""
    with prefix_errors(name), translate_library_errors("NPY"):
        values = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name}: its type is {values.dtype}. Save an array of numbers.")
    return values


def read_shape_file(file: SourceFile, label_field: str | None = None) -> Sample:
    """Parse `file`, with `label_field` as for `read_shape`. The digest covers its glTF buffers too."""
    file_size = file.get_size()
    with prefix_errors(file.name):
        check_file_header(file.name, file_size, file.read_head)
    data = file.read_bytes()
    digest = hashlib.sha256(data)

    def read_sibling(relative_path: str) -> bytes:
        content = file.resolve_sibling(relative_path).read_bytes()
        # Two glTF files can have identical JSON and different buffers.
        digest.update(content)
        return content

    shape = parse_shape(data, file.name, read_sibling, label_field=label_field)
    if attribute_files := _find_attribute_files(file):
        shape = _attach_attributes(shape, attribute_files)
    return Sample(shape, digest.hexdigest())


def raise_missing_file(name: str, listed_in: str) -> Sample:
    raise InputError(
        f"{name}: {listed_in} names it, but there is no such file. Restore it, or remove it from the list."
    )


def format_unlisted_warnings(files: list[SourceFile], list_name: str) -> list[str]:
    names = format_truncated_list(file.name for file in files)
    return [f"Ignored {format_count(len(files), 'shape')} not in {list_name}: {names}."] if files else []
