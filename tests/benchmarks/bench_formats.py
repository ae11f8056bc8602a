"""Reading time against trimesh (meshes) and np.loadtxt (tables), in CPU time on one thread.

With V2G_TEST_DATA set, it also reads the ModelNet10 meshes there.
"""

import io
import os
import time
import zipfile
from pathlib import Path

import numpy as np
import trimesh

from tests.io.test_conversion import encode_step_box
from v2gcli.io.conversion import close_workers
from v2gcli.io.readers import parse_shape


def read_with_baseline(data, name):
    if name.endswith(".csv"):
        return np.loadtxt(io.BytesIO(data), delimiter=",")
    return trimesh.load_mesh(io.BytesIO(data), file_type=name[-3:], process=False)


def measure_milliseconds(read, files, name):
    read(files[0], name)
    start = time.process_time()
    for data in files:
        read(data, name)
    return 1000 * (time.process_time() - start) / len(files)


def iterate_cases():
    if directory := os.environ.get("V2G_TEST_DATA"):
        with zipfile.ZipFile(Path(directory, "ModelNet10-subset.zip")) as archive:
            yield "ModelNet10.off", [archive.read(name) for name in archive.namelist() if name.endswith(".off")][::12]
    sphere = trimesh.creation.icosphere(7)
    for name, kind, options in [
        ("sphere.obj", "obj", {}),
        ("sphere text.stl", "stl_ascii", {}),
        ("sphere binary.stl", "stl", {}),
        ("sphere text.ply", "ply", {"encoding": "ascii"}),
        ("sphere binary.ply", "ply", {}),
        ("sphere.glb", "glb", {}),
    ]:
        data = sphere.export(file_type=kind, **options)
        yield name, [data.encode() if isinstance(data, str) else data]
    np.savetxt(table := io.BytesIO(), np.random.default_rng(0).normal(size=(10_000, 6)), "%.6f", ",")
    yield "10,000 x 6.csv", [table.getvalue()] * 20


def measure_step_milliseconds(count, keep_process):
    """CPU time a file, the converter's included."""
    data = encode_step_box(".MILLI.").encode()
    start = sum(os.times()[:4])
    for _ in range(count):
        parse_shape(data, "box.step")
        if not keep_process:
            close_workers()
    close_workers()
    return 1000 * (sum(os.times()[:4]) - start) / count


def main():
    persistent_ms, fresh_ms = measure_step_milliseconds(200, True), measure_step_milliseconds(10, False)
    print(
        f"200 small STEP files: {persistent_ms:.1f} ms each; "
        f"with a process for each, {fresh_ms:.0f} ms  {fresh_ms / persistent_ms:.0f}x"
    )
    for name, files in iterate_cases():
        v2g_ms, baseline_ms = (
            measure_milliseconds(parse_shape, files, name),
            measure_milliseconds(read_with_baseline, files, name),
        )
        size = np.mean([len(data) for data in files]) / 1e6
        print(
            f"{name:20} {size:6.2f} MB  v2g {v2g_ms:7.1f} ms  other {baseline_ms:7.1f} ms  {baseline_ms / v2g_ms:5.1f}x"
        )


if __name__ == "__main__":
    main()
