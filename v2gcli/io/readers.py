"""Reads a mesh or a point cloud from any supported file."""

import errno
import gzip
import io
import os
import re
import stat
import zipfile
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path

import numpy as np

from v2gcli.errors import InputError
from v2gcli.io import file_types
from v2gcli.io.arrays import parse_hdf5, parse_npy, parse_npz
from v2gcli.io.collada import parse_collada
from v2gcli.io.conversion import parse_step, parse_with_meshlab
from v2gcli.io.errors import (
    check_file_content,
    check_file_size,
    check_unpacked_size,
    prefix_errors,
    quote_excerpt,
    translate_library_errors,
)
from v2gcli.io.gltf import parse_draco, parse_gltf
from v2gcli.io.las import parse_las
from v2gcli.io.mesh_formats import check_stl_header, parse_obj, parse_off, parse_stl
from v2gcli.io.ply import parse_ply
from v2gcli.io.point_cloud_formats import parse_pcd, parse_ptx
from v2gcli.io.text_tables import parse_cloud_table
from v2gcli.io.threemf import parse_3mf
from v2gcli.structures.shape import Shape

_PARSERS = {
    ".off": parse_off,
    ".obj": parse_obj,
    ".stl": parse_stl,
    ".3mf": parse_3mf,
    ".dae": parse_collada,
    ".drc": parse_draco,
    ".ptx": parse_ptx,
    **dict.fromkeys(file_types.STEP_SUFFIXES, parse_step),
}
# The parsers of formats with named fields, which also take the label field.
_FIELD_PARSERS = {
    ".ply": parse_ply,
    ".pcd": parse_pcd,
    ".npy": parse_npy,
    ".npz": parse_npz,
    **dict.fromkeys(file_types.LAS_SUFFIXES, parse_las),
    **dict.fromkeys(file_types.HDF5_SUFFIXES, parse_hdf5),
}
_default_columns: ContextVar[str | None] = ContextVar("default_columns", default=None)
_DECOMPRESSION_CHUNK_BYTES = 2**20
_MAGIC_PATTERNS = {
    (".ply",): re.compile(rb"ply\s+format (ascii|binary)"),
    (".off",): re.compile(rb"[CN]*OFF\s*\d+ \d+ \d+\s"),
    (".glb", ".gltf"): re.compile(rb"glTF\x02\0\0\0"),
    (".npy",): re.compile(rb"\x93NUMPY"),
    (".las", ".laz"): re.compile(rb"LASF"),
    (".h5", ".hdf5"): re.compile(rb"\x89HDF\r\n"),
}


def read_shape(path: str | os.PathLike, *, columns: str | None = None, label_field: str | None = None) -> Shape:
    """Read a file's geometry, in its own coordinates, with its per-point attributes and labels.

    Args:
        columns: the coordinate columns of a text cloud, as for --columns. Other formats ignore it.
        label_field: the name, or the number from 1, of the field that holds per-point labels. By default it is a field
            named `label`, `class`, `classification` or similar, if there is one.

    Raises:
        InputError: if it cannot be read; the message names the file, the cause and the remedy.
    """
    read_sibling = partial(_read_sibling_file, Path(path))
    return parse_shape(read_file_bytes(path), os.fspath(path), read_sibling, columns=columns, label_field=label_field)


def parse_shape(
    data: bytes,
    name: str,
    read_sibling: Callable[[str], bytes] | None = None,
    *,
    columns: str | None = None,
    label_field: str | None = None,
) -> Shape:
    """As `read_shape`, for a file's contents.

    Args:
        name: selects the format by its suffix, and prefixes each message.
        read_sibling: reads a file named relative to this one, raising InputError or OSError if it is absent.
    """
    suffix = file_types.get_format_suffix(name)
    with prefix_errors(name), np.errstate(all="ignore"):  # Non-finite coordinates raise InputError instead.
        data = decompress_file(data, name)
        _check_format(data, suffix)
        if suffix in file_types.POINT_TABLE_SUFFIXES:
            return parse_cloud_table(data, label_field, columns or _default_columns.get())
        if suffix in _FIELD_PARSERS:
            return _FIELD_PARSERS[suffix](data, label_field)
        if label_field is not None:
            raise InputError(f"{suffix} files have no field {quote_excerpt(label_field)}; save the labels in PLY")
        if suffix in file_types.GLTF_SUFFIXES:
            return parse_gltf(data, read_sibling)
        if suffix in file_types.MESHLAB_SUFFIXES:
            return parse_with_meshlab(data, suffix)
        return _PARSERS[suffix](data)


def read_with_columns[Result](read: Callable[[], Result], columns: str | None) -> Result:
    """Call a lazy reference's `read`, with `columns` as the default for each text cloud that it parses."""
    token = _default_columns.set(columns)
    try:
        return read()
    finally:
        _default_columns.reset(token)


def decompress_file(data: bytes, name: str) -> bytes:
    """Decompress a file whose `name` marks it as compressed. A `.stpZ` file is a gzip stream or a zip of one file.

    Data that is neither is returned unchanged, since a browser may decompress a download without renaming it.
    """
    if not file_types.is_compressed_shape_file(name) or not data.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        return data
    with translate_library_errors("compressed data"):
        if data.startswith(b"PK"):
            check_unpacked_size(data)
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                members = [member for member in archive.infolist() if not member.is_dir()]
                if len(members) != 1:
                    raise InputError(f"it is a zip of {len(members)} files where one is expected; unpack it first")
                return archive.read(members[0])
        with gzip.open(io.BytesIO(data)) as stream, io.BytesIO() as output:
            while chunk := stream.read(_DECOMPRESSION_CHUNK_BYTES):
                output.write(chunk)
                check_file_size(output.tell())
            return output.getvalue()


def check_file_header(name: str, file_size: int, read_head: Callable[[int], bytes]) -> None:
    """Reject a binary STL over the face limit before it is read. `read_head` returns the file's first bytes."""
    if file_size > file_types.MAX_FACES and name.lower().endswith(".stl"):
        check_stl_header(read_head(1024)[:1024], file_size)


def _check_format(data: bytes, suffix: str) -> None:
    if suffix in file_types.UNREAD_FORMATS:
        raise InputError(f"v2g does not read {suffix} files; {file_types.UNREAD_FORMATS[suffix]}")
    if suffix not in file_types.SHAPE_SUFFIXES:
        supported = " ".join(sorted(file_types.SHAPE_SUFFIXES))
        raise InputError(
            f"the suffix {quote_excerpt(suffix)} is not that of a supported format; convert it to one of {supported}"
        )
    check_file_content(data, zipped=suffix in file_types.ZIPPED_SUFFIXES)
    for suffixes, signature in _MAGIC_PATTERNS.items():
        if suffix not in suffixes and signature.match(data):
            raise InputError(f"its contents are those of a {suffixes[0]} file; rename it to end in {suffixes[0]}")


def read_file_bytes(path: str | os.PathLike) -> bytes:
    """Read a regular file within the size limits, or raise an InputError that names it."""
    with prefix_errors(os.fspath(path)):
        try:
            return _read_regular_file(Path(path))
        except OSError as error:
            raise InputError(f"{error.strerror}; check the path and its permissions") from error


def _read_regular_file(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # A pipe or a device might never end.
        raise OSError(errno.EINVAL, "a directory or a device, not a file")
    check_file_size(status.st_size)
    with path.open("rb") as stream:
        check_file_header(path.name, status.st_size, stream.peek)
        return stream.read()


def _read_sibling_file(model_path: Path, relative_path: str) -> bytes:
    target = Path(os.path.realpath(model_path.parent / relative_path))
    # A model that is itself a link, as in download caches, keeps its buffers beside the link or beside its target.
    if not any(
        target.is_relative_to(directory) for directory in (model_path.parent.resolve(), model_path.resolve().parent)
    ):
        raise InputError("a link that leads out of the model's directory; copy the file there instead")
    return _read_regular_file(target)
