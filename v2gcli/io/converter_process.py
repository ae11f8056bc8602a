"""The converter's worker process: `python -m v2gcli.io.converter_process cascadio|lazrs|pymeshlab`.

Each request on standard input is a JSON line [source, target]. The response is null, or why the library cannot load.
A failed conversion terminates the process, since the library's state is then undefined.
"""

import json
import os
import sys
from pathlib import Path

from v2gcli.errors import InputError, import_extra

# Relative to each edge's length, so that a part is meshed alike at any size.
_LINEAR_TOLERANCE = 0.005
_ANGULAR_TOLERANCE = 0.3
_LAS_CHUNK_POINTS = 2**20


def convert_step_to_glb(source: str, target: str) -> None:
    sys.modules["trimesh"] = None  # type: ignore[assignment]  # cascadio would spend half a second importing it.
    cascadio = import_extra("cascadio", "step", "reading STEP files")
    cascadio.step_to_glb(source, target, _LINEAR_TOLERANCE, _ANGULAR_TOLERANCE, tol_relative=True)


def convert_mesh_to_ply(source: str, target: str) -> None:
    meshes = import_extra("pymeshlab", "meshlab", f"reading .{source.rpartition('.')[2]} files").MeshSet()
    meshes.load_new_mesh(source)
    meshes.generate_by_merging_visible_meshes(mergevertices=False, alsounreferenced=True)
    meshes.save_current_mesh(target, save_textures=False)


def decompress_laz_records(source: str, target: str) -> None:
    """Write only the point records, as an uncompressed LAS file stores them."""
    import laspy

    with (
        laspy.open(source, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False) as reader,
        Path(target).open("wb") as stream,
    ):
        stream.writelines(chunk.array.tobytes() for chunk in reader.chunk_iterator(_LAS_CHUNK_POINTS))


def serve_conversions(library: str) -> None:
    convert = {"cascadio": convert_step_to_glb, "lazrs": decompress_laz_records, "pymeshlab": convert_mesh_to_ply}[
        library
    ]
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The libraries print.
    for line in sys.stdin:
        try:
            convert(*json.loads(line))
            print("null", file=responses, flush=True)
        except InputError as error:
            print(json.dumps(str(error)), file=responses, flush=True)


if __name__ == "__main__":
    serve_conversions(sys.argv[1])
