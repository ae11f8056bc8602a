"""Formats that a native library converts in a worker process: STEP, and those that MeshLab reads.

These libraries print, crash or hang on corrupt files, and pymeshlab beside torch aborts at exit, so they are never
imported here. Starting a process costs far more than converting a small file, so workers are reused.
"""

import atexit
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from v2gcli.errors import InputError
from v2gcli.io.errors import make_parse_error, parse_unit_factor
from v2gcli.io.file_types import CONVERSION_TIMEOUT_SECONDS, MILLIMETRES_PER_METRE
from v2gcli.io.gltf import parse_gltf
from v2gcli.io.ply import parse_ply
from v2gcli.io.text import convert_to_utf8
from v2gcli.structures.shape import Shape

_WORKER_ARGUMENTS = ["-m", "v2gcli.io.converter_process"]
# A worker is replaced after reading this many bytes, which bounds the memory that its library leaks or retains.
_MAX_BYTES_PER_WORKER = 64 * 2**20


class _ConverterProcess:
    def __init__(self, library: str) -> None:
        self.bytes_read = 0
        self.timed_out = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", *_WORKER_ARGUMENTS, library],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)},
        )

    def convert_file(self, source: Path, target: Path) -> bool:
        """Return whether the worker wrote `target` and is still running."""
        assert self._process.stdin and self._process.stdout
        self.bytes_read += source.stat().st_size
        timer = threading.Timer(CONVERSION_TIMEOUT_SECONDS, self._handle_timeout)
        timer.daemon = True
        timer.start()
        try:
            self._process.stdin.write(json.dumps([str(source), str(target)]).encode() + b"\n")
            self._process.stdin.flush()
            response = self._process.stdout.readline()
        except OSError:
            return False
        finally:
            timer.cancel()
        if response and (error_message := json.loads(response)):
            raise InputError(error_message)
        return bool(response) and target.exists() and target.stat().st_size > 0

    def _handle_timeout(self) -> None:
        self.timed_out = True
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:  # closes the pipes, and waits
            pass


# Keyed by process id and library: a forked child must not share its parent's workers. Each busy thread holds one.
_idle_workers: dict[tuple[int, str], list[_ConverterProcess]] = defaultdict(list)
_worker_pool_lock = threading.Lock()


def convert_in_subprocess(library: str, data: bytes, suffix: str, target_suffix: str) -> bytes:
    """Convert `data`, a file of type `suffix`, to type `target_suffix` in a worker process of `library`."""
    with tempfile.TemporaryDirectory(prefix="v2g-") as directory:
        source, target = Path(directory, "source" + suffix), Path(directory, "target" + target_suffix)
        source.write_bytes(data)
        convert_file_in_subprocess(library, source, target)
        return target.read_bytes()


def convert_file_in_subprocess(library: str, source: Path, target: Path) -> None:
    """Convert the file at the absolute path `source` to `target` in a worker process of `library`."""
    with _worker_pool_lock:
        idle = _idle_workers[os.getpid(), library]
        idle_worker = idle.pop() if idle else None
    # A reused worker may fail because of earlier state, so a failure is retried in a new one.
    for worker in [idle_worker, None] if idle_worker else [None]:
        worker, converted = worker or _ConverterProcess(library), False
        try:
            converted = worker.convert_file(source, target)
        finally:
            if converted and worker.bytes_read < _MAX_BYTES_PER_WORKER:
                idle.append(worker)
            else:
                worker.close()
        if converted:
            return
        if worker.timed_out:
            raise InputError(
                f"{library} did not convert it within the limit of {CONVERSION_TIMEOUT_SECONDS} s; "
                "export it as STL or PLY"
            )
        target.unlink(missing_ok=True)
    raise InputError(f"{library} finds no shape in it; check the file, or export it as STL or PLY")


@atexit.register
def close_workers() -> None:
    with _worker_pool_lock:
        for (process_id, _), idle in _idle_workers.items():
            while idle and process_id == os.getpid():
                idle.pop().close()


# The fields of each VRML and X3D primitive, with their defaults.
_PRIMITIVE_DEFAULTS = {
    "Box": {"size": "2 2 2"},
    "Sphere": {"radius": "1"},
    "Cylinder": {"radius": "1", "height": "2", "side": "true", "top": "true", "bottom": "true"},
    "Cone": {"bottomRadius": "1", "height": "2", "side": "true", "bottom": "true"},
}
_UNSUPPORTED_NODES = "Extrusion|Text|Nurbs\\w*Surface|GeoElevationGrid|Disk2D|Rectangle2D"
_CIRCLE_SEGMENTS = 48
_WEB3D_CONVERSION_HINT = "open it in Blender or FreeCAD and export it as GLB or STL"
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|#[^\r\n]*')
_VRML_SOLID = re.compile(rf"\b({'|'.join(_PRIMITIVE_DEFAULTS)})\s*\{{([^{{}}]*)\}}")
_X3D_SOLID = re.compile(rf"<({'|'.join(_PRIMITIVE_DEFAULTS)})\b([^<>]*?)(?:/>|>(.*?)</\1\s*>)", re.DOTALL)


def tessellate_web3d_primitives(data: bytes) -> bytes:
    """Replace each Box, Sphere, Cylinder and Cone by an IndexedFaceSet, and reject the other built-in geometry.

    MeshLab silently drops most of these nodes.
    """
    text = convert_to_utf8(data).decode("latin-1")  # Only ASCII is parsed; other bytes round-trip unchanged.
    if text.lstrip().startswith("#VRML V1"):
        raise InputError(f"v2g does not read VRML 1.0; {_WEB3D_CONVERSION_HINT}")
    is_xml = text.lstrip().startswith("<")
    if is_xml:
        text = re.sub(r"(?s)<!--.*?-->", "", text)
    else:
        text = "#VRML V2.0 utf8\n" + _STRING_OR_COMMENT.sub(lambda match: '""' if match[1] else "", text)
    if re.search(r"<(Inline|ExternProtoDeclare)\b|\bInline\s*\{|\bEXTERNPROTO\b", text):
        raise InputError("the scene references other files, which are not opened; export it as one file")
    text = _X3D_SOLID.sub(_format_x3d_face_set, text) if is_xml else _VRML_SOLID.sub(_format_vrml_face_set, text)
    nodes = "|".join([_UNSUPPORTED_NODES, *_PRIMITIVE_DEFAULTS])
    if node := re.search(rf"<({nodes})\b" if is_xml else rf"\b({nodes})\s*\{{", text):
        raise InputError(f"the scene's {node[1]} node is not read; {_WEB3D_CONVERSION_HINT}")
    return text.encode("latin-1")


def _format_vrml_face_set(node_match: re.Match[str]) -> str:
    fields = re.findall(r"\b([a-z]\w*)\s+((?:TRUE|FALSE|IS)\b|[-+.\deE,\s]+(?<![eE]))", node_match[2])
    points, faces = _tessellate_primitive(node_match[1], dict(fields))
    return f"IndexedFaceSet {{ coord Coordinate {{ point [ {points} ] }} coordIndex [ {faces} ] }}"


def _format_x3d_face_set(node_match: re.Match[str]) -> str:
    fields = {name: value for name, _, value in re.findall(r"""(\w+)\s*=\s*(["'])(.*?)\2""", node_match[2], re.DOTALL)}
    if "USE" in fields:
        return f"<IndexedFaceSet {node_match[2]}/>"
    points, faces = _tessellate_primitive(
        node_match[1],
        dict.fromkeys(_PRIMITIVE_DEFAULTS[node_match[1]], "IS") if "<IS" in (node_match[3] or "") else fields,
    )
    name = f'DEF="{fields["DEF"]}"' if "DEF" in fields else ""
    return f'<IndexedFaceSet {name} coordIndex="{faces}"><Coordinate point="{points}"/></IndexedFaceSet>'


def _tessellate_primitive(node_type: str, overrides: dict[str, str]) -> tuple[str, str]:
    """Return the text of the `point` and `coordIndex` fields. A cylinder or cone is centred, with its axis along y."""
    import trimesh

    fields = {
        name: overrides.get(name, default).replace(",", " ").strip().lower()
        for name, default in _PRIMITIVE_DEFAULTS[node_type].items()
    }
    try:
        if node_type == "Box":
            mesh = trimesh.creation.box([float(side) for side in fields["size"].split()])
        elif node_type == "Sphere":
            mesh = trimesh.creation.icosphere(3, float(fields["radius"]))
        elif node_type == "Cylinder":
            mesh = trimesh.creation.cylinder(float(fields["radius"]), float(fields["height"]), _CIRCLE_SEGMENTS)
        else:
            mesh = trimesh.creation.cone(float(fields["bottomRadius"]), float(fields["height"]), _CIRCLE_SEGMENTS)
            mesh.vertices[:, 2] -= float(fields["height"]) / 2
    except (ValueError, IndexError) as error:
        raise InputError(
            f"a {node_type} node's size is not given in plain numbers; {_WEB3D_CONVERSION_HINT}"
        ) from error
    vertices, faces = mesh.vertices, mesh.faces
    if node_type in ("Cylinder", "Cone"):
        heights = vertices[faces, 2]
        sides = [
            "side" if low < high else "top" if low > 0 else "bottom"
            for low, high in zip(heights.min(1), heights.max(1), strict=True)
        ]
        vertices, faces = vertices[:, [1, 2, 0]], faces[[fields.get(side) != "false" for side in sides]]
    return " ".join(map(repr, vertices.ravel().tolist())), " ".join(f"{a} {b} {c} -1" for a, b, c in faces)


_STEP_STRING_OR_COMMENT = re.compile(rb"(?:'[^']*')+|/\*.*?\*/", re.DOTALL)
_STEP_ENTITY = re.compile(rb"#(\d+)\s*=([^;]*);")
_STEP_REFERENCE = re.compile(rb"#(\d+)")
# The item list of a representation, which follows its name.
_STEP_REPRESENTATION_ITEMS = re.compile(rb"REPRESENTATION\s*\(\s*(?:'\s*'|\$)\s*,\s*\(([^()]*)\)")


def remove_hidden_step_items(data: bytes) -> bytes:
    """Remove from every representation the items that an INVISIBILITY entity hides: by style, by layer or directly."""
    if b"INVISIBILITY" not in data:
        return data
    # Strings and comments are blanked at equal length, so that offsets into `text` are valid for `data`.
    text = _STEP_STRING_OR_COMMENT.sub(
        lambda match: (b"'%b'" if match[0].startswith(b"'") else b" %b ") % (b" " * (len(match[0]) - 2)), data
    )
    entities = {match[1]: match for match in _STEP_ENTITY.finditer(text)}
    pending_ids = [entity_id for entity_id, match in entities.items() if re.match(rb"\s*INVISIBILITY\b", match[2])]
    hidden_ids: set[bytes] = set()
    while pending_ids:
        if (entity_id := pending_ids.pop()) in hidden_ids or entity_id not in entities:
            continue
        hidden_ids.add(entity_id)
        body = entities[entity_id][2]
        references = _STEP_REFERENCE.findall(body)
        if re.match(rb"\s*(INVISIBILITY|PRESENTATION_LAYER_ASSIGNMENT)\b", body):
            pending_ids += references
        elif re.match(rb"\s*(OVER_RIDING_)?STYLED_ITEM\b", body):
            pending_ids += _STEP_REFERENCE.findall(body.partition(b")")[2])[:1]  # The item follows the styles.
        elif items := _STEP_REPRESENTATION_ITEMS.search(body):
            pending_ids += _STEP_REFERENCE.findall(items[1])
    # A placement may be shared with visible representations, and has no surface.
    hidden_ids -= {entity_id for entity_id in hidden_ids if b"AXIS2_PLACEMENT" in entities[entity_id][2]}
    output = bytearray(data)
    for items in _STEP_REPRESENTATION_ITEMS.finditer(text):
        visible_ids = [b"#" + item_id for item_id in _STEP_REFERENCE.findall(items[1]) if item_id not in hidden_ids]
        output[items.start(1) : items.end(1)] = b",".join(visible_ids).ljust(len(items[1]))
    return bytes(output)


def parse_step(data: bytes) -> Shape:
    """Tessellate a STEP model's visible bodies, in millimetres whatever its unit, and on its own axes."""
    if b"END-ISO-10303-21" not in data.upper():
        raise make_parse_error("the file lacks STEP's closing line, so it is truncated or not STEP")
    shape = parse_gltf(convert_in_subprocess("cascadio", remove_hidden_step_items(data), ".step", ".glb"))
    return replace(shape.convert_to_standard_unit(), up=None, attributes={})


def parse_with_meshlab(data: bytes, suffix: str) -> Shape:
    if suffix not in (".wrl", ".x3d"):
        return parse_ply(convert_in_subprocess("pymeshlab", data, suffix, ".ply"))
    scene = tessellate_web3d_primitives(data)
    shape = parse_ply(convert_in_subprocess("pymeshlab", scene, suffix, ".ply"))
    return replace(shape, up="y", unit_scale=_read_web3d_unit(scene) * MILLIMETRES_PER_METRE)


def _read_web3d_unit(scene: bytes) -> float:
    """Return the metres per unit, which is 1 unless an X3D `unit` statement sets it."""
    statement = re.search(
        rb"""<unit\b(?=[^>]*category\s*=\s*["']length)[^>]*conversionFactor\s*=\s*["']([^"']*)""", scene
    )
    return parse_unit_factor(statement[1].decode("latin-1")) if statement else 1.0
