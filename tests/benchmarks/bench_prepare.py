"""Preparing meshes (read, 1,024 points, 12 views at 224 px, masks, stored) against the usual libraries.

Both sides get the same meshes and one thread. The meshes are a sample of ModelNet10-subset.zip in $V2G_TEST_DATA;
without it, the demo's, which are far smaller.
"""

import os

os.environ.setdefault("PYOPENGL_PLATFORM", "egl")
os.environ["LP_NUM_THREADS"] = "1"  # Mesa's software rasteriser
os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import tempfile
import time
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pymeshlab
import pyrender
import trimesh
from scipy.spatial import ConvexHull

import v2gcli
from tests.support import write_dataset
from v2gcli.geometry.cameras import get_camera_positions

POINTS, VIEWS, SIZE = 1024, 12, 224


def write_meshes(directory, count):
    archive = Path(os.environ.get("V2G_TEST_DATA", "")) / "ModelNet10-subset.zip"
    if not archive.exists():
        write_dataset(directory, train=count // 3, test=0)
        return "demo"
    with zipfile.ZipFile(archive) as source:
        names = sorted(name for name in source.namelist() if name.endswith(".off"))
        source.extractall(directory, names[:: len(names) // count][:count])
    return "ModelNet10"


def prepare_with_v2g(directory, store):
    options = {"artifacts": store, "threads": 1}
    shapes = v2gcli.import_shapes(directory, points=POINTS, **options)
    v2gcli.visibility(v2gcli.render(shapes, views=VIEWS, size=SIZE, **options), **options)


def prepare_with_libraries(files, output, renderer):
    with h5py.File(output, "w") as stored:
        for file in files:
            mesh = trimesh.load_mesh(file)
            mesh.apply_translation(-mesh.centroid)
            mesh.apply_scale(1 / np.linalg.norm(mesh.vertices, axis=1).max())
            points = sample_poisson_disk(mesh)
            arrays = {"points": points, "pictures": render_views(mesh, renderer), "visible": compute_visibility(points)}
            for name, values in arrays.items():
                stored.create_dataset(f"{file.stem}/{name}", data=values, compression="lzf")


def sample_poisson_disk(mesh):
    meshes = pymeshlab.MeshSet()
    meshes.add_mesh(pymeshlab.Mesh(mesh.vertices, mesh.faces))
    meshes.generate_sampling_poisson_disk(samplenum=POINTS, exactnumflag=True)
    return meshes.current_mesh().vertex_matrix()


def render_views(mesh, renderer):
    scene = pyrender.Scene(bg_color=[0, 0, 0])
    scene.add(pyrender.Mesh.from_trimesh(mesh, smooth=False))
    camera = scene.add(pyrender.PerspectiveCamera(np.radians(48)))
    scene.add(pyrender.DirectionalLight(intensity=3), parent_node=camera)
    images = []
    for position in get_camera_positions(VIEWS):
        back = position / np.linalg.norm(position)
        right = np.cross([0, 0, 1], back) / np.linalg.norm(back[:2])
        scene.set_pose(
            camera, np.vstack([np.column_stack([right, np.cross(back, right), back, position]), [0, 0, 0, 1]])
        )
        images.append(renderer.render(scene, pyrender.RenderFlags.SKIP_CULL_FACES)[0][..., 0])
    return np.stack(images)


def compute_visibility(points):
    visible = np.zeros((VIEWS, len(points) + 1), bool)
    for view, position in enumerate(get_camera_positions(VIEWS)):
        distances = np.linalg.norm(points - position, axis=1, keepdims=True)
        flipped = (points - position) * (2 * 10**1.5 * distances.max() / distances - 1)
        visible[view, ConvexHull(np.vstack([flipped, np.zeros(3)])).vertices] = True
    return visible[:, :-1]


def measure_seconds(function):
    start = time.perf_counter(), time.process_time()
    function()
    return np.array([time.perf_counter(), time.process_time()]) - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--meshes", type=int, default=96)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        origin = write_meshes(scratch / "meshes", parser.parse_args().meshes)
        files, renderer = sorted(scratch.glob("meshes/**/*.off")), pyrender.OffscreenRenderer(SIZE, SIZE)
        # Neither side is charged for its imports or its first compilation.
        prepare_with_v2g(files[0], scratch / "warm")
        prepare_with_libraries(files[:1], scratch / "warm.h5", renderer)
        v2g_times = measure_seconds(lambda: prepare_with_v2g(scratch / "meshes", scratch / "store")) * 1000 / len(files)
        baseline_times = (
            measure_seconds(lambda: prepare_with_libraries(files, scratch / "usual.h5", renderer)) * 1000 / len(files)
        )
    print(f"Preparing {len(files)} {origin} meshes, in ms a mesh")
    for clock, v2g_ms, baseline_ms in zip(("elapsed", "CPU"), v2g_times, baseline_times, strict=True):
        print(
            f"  {clock:<8} v2g {v2g_ms:.1f}, "
            f"trimesh + pymeshlab + pyrender + scipy {baseline_ms:.1f}: {baseline_ms / v2g_ms:.1f}x"
        )


if __name__ == "__main__":
    main()
