"""Supported file types, size limits, and a glTF model's external buffers. Imports no heavy library."""

import json
import posixpath
from typing import IO, Any
from urllib.parse import unquote

from v2gcli.errors import InputError
from v2gcli.io.text import convert_to_utf8

# Raise this when a file that could be read before would give another shape: it is part of each record's cache key.
READER_VERSION = 3

GLTF_SUFFIXES = frozenset({".glb", ".gltf"})
MESH_SUFFIXES = GLTF_SUFFIXES | {".off", ".obj", ".ply", ".stl"}
POINT_TABLE_SUFFIXES = frozenset({".xyz", ".xyzn", ".xyzrgb", ".pts", ".txt", ".csv", ".tsv", ".asc"})
HDF5_SUFFIXES = frozenset({".h5", ".hdf5"})
ARRAY_SUFFIXES = HDF5_SUFFIXES | {".npy", ".npz"}
STEP_SUFFIXES = frozenset({".step", ".stp"})
MESHLAB_SUFFIXES = frozenset({".3ds", ".e57", ".wrl", ".x3d"})
LAS_SUFFIXES = frozenset({".las", ".laz"})
SCAN_SUFFIXES = LAS_SUFFIXES | {".pcd", ".ptx"}
ZIPPED_SUFFIXES = frozenset({".3mf", ".npz"})
SHAPE_SUFFIXES: frozenset[str] = (
    MESH_SUFFIXES
    | {".3mf", ".dae", ".drc"}
    | POINT_TABLE_SUFFIXES
    | SCAN_SUFFIXES
    | ARRAY_SUFFIXES
    | STEP_SUFFIXES
    | MESHLAB_SUFFIXES
)
# The suffixes of compressed formats, each with that of its content. Any format may also be followed by `.gz`.
COMPRESSED_SUFFIXES = {".stpz": ".stp", ".wrz": ".wrl", ".x3dz": ".x3d"}
# The extras' modules, and the files that may need each.
OPTIONAL_READERS = {"cascadio": STEP_SUFFIXES, "pymeshlab": MESHLAB_SUFFIXES, "DracoPy": GLTF_SUFFIXES | {".drc"}}

_CONVERSION_HINTS = {
    "open it in Blender and export it as GLB or OBJ": ".fbx .usd .usda .usdc .usdz .blend .abc",
    "export it from its program as GLB or OBJ": ".max .c4d .ma .mb .skp .3dm .lwo .ztl .vox .binvox .dwg .rvt",
    "export it from its CAD program as STEP or STL": (
        ".sldprt .sldasm .ipt .iam .catpart .catproduct .prt .f3d .x_t .x_b .sat .jt .3dxml"
    ),
    "open it in FreeCAD and export it as STEP or STL": ".iges .igs .brep .fcstd .scad .amf .dxf .ifc",
    "open it in ParaView and save it as PLY": ".vtk .vtp .vtu",
    "export its points from its program as PLY, LAS or E57": ".splat .ksplat .spz .rcp .rcs .fls",
    "they do not say how many values a point has, so save it as NPY. For KITTI's four: "
    "np.save('scan.npy', np.fromfile('scan.bin', 'f4').reshape(-1, 4)). COLMAP can write its points as TXT": ".bin",
}
# 3D formats that v2g does not read, each with a conversion hint.
UNREAD_FORMATS = {suffix: hint for hint, suffixes in _CONVERSION_HINTS.items() for suffix in suffixes.split()}

MAX_FILE_BYTES = 4 * 2**30
MAX_FACES = 50_000_000
MAX_VERTICES = 3 * MAX_FACES  # STL stores each face's own corners.
MAX_POLYGON_CORNERS = 10_000  # Ear clipping takes quadratic time.
MAX_INSTANCES = 1_000_000
MAX_COORDINATE = 1e18  # Its square still fits a float32.
CONVERSION_TIMEOUT_SECONDS = 600

MILLIMETRES_PER_METRE = 1000.0
_COLUMN_ROLES = ("x", "y", "z", "lon", "lat", "intensity", "red", "green", "blue", "nx", "ny", "nz", "label")


def get_format_suffix(name: str) -> str:
    """Return the lower-case suffix that selects a file's reader: `.obj` for `a.OBJ` and for `a.obj.gz`."""
    stem, suffix = posixpath.splitext(name.lower())
    if suffix == ".gz" and (inner_suffix := posixpath.splitext(stem)[1]) in SHAPE_SUFFIXES:
        return inner_suffix
    return COMPRESSED_SUFFIXES.get(suffix, suffix)


def is_compressed_shape_file(name: str) -> bool:
    return get_format_suffix(name) != posixpath.splitext(name.lower())[1]


def parse_column_roles(columns: str) -> dict[str, str]:
    """Parse the value of --columns into the name or number of the column that has each role.

    The value is `X,Y,Z`, or `ROLE=COLUMN` pairs, or the first followed by the second: `4,5,6,intensity=2`.
    """
    roles: dict[str, str] = {}
    for position, item in enumerate(columns.split(",")):
        role, _, column = item.rpartition("=")
        role = role.strip().lower() or "xyz"[position : position + 1]
        if role not in _COLUMN_ROLES or role in roles or not column.strip():
            roles = {}
            break
        roles[role] = column.strip()
    if roles.keys() & {"x", "y", "z", "lon", "lat"} not in ({"x", "y", "z"}, {"lon", "lat", "z"}):
        raise InputError(
            f"--columns {columns!r} is not valid; give x, y and z by name or number, as in 4,5,6 or lon=2,lat=1,z=3, "
            f"then any of {', '.join(f'{role}=' for role in _COLUMN_ROLES[5:])}"
        )
    return roles


def parse_gltf_json(data: bytes) -> Any:
    """Parse a model's JSON. The reader and the cache key both use this, so they find the same buffers."""
    return json.loads(convert_to_utf8(data).rstrip(b"\0").decode(errors="replace"))


def decode_buffer_uri(uri: str) -> str:
    return posixpath.normpath(unquote(uri).replace("\\", "/"))


def list_buffer_files(stream: IO[bytes]) -> list[str]:
    """List a glTF model's external buffers, relative to its directory. Only the JSON chunk of a GLB is read."""
    head = stream.read(20)
    is_binary = head.startswith(b"glTF")
    text = stream.read(int.from_bytes(head[12:16], "little")) if is_binary else head + stream.read(MAX_FILE_BYTES)
    try:
        uris = [buffer.get("uri", "data:") for buffer in parse_gltf_json(text).get("buffers", [])]
        paths = [decode_buffer_uri(uri) for uri in uris if not uri.startswith("data:")]
        return [path for path in paths if not path.startswith(("/", "../"))]  # The reader rejects the others.
    except (InputError, ValueError, AttributeError, TypeError, RecursionError):
        return []  # The reader reports the error.
