"""Primitive3D clouds a second, sampled analytically and by manifold3d's booleans, on the same trees and one thread.

python -m tests.benchmarks.bench_primitives
"""

import time

import numpy as np
import trimesh

from v2gcli.geometry.primitives import CSG_OPERATIONS, build_csg_mesh, generate_primitive_object

OBJECTS, POINTS, LEAVES = 300, 1024, (1, 6)


def sample_by_booleans(tree):
    vertices, faces, types, instances = build_csg_mesh(tree)
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    points, face_indices = trimesh.sample.sample_surface(mesh, POINTS, seed=0)
    return points, mesh.face_normals[face_indices], types[face_indices], instances[face_indices]


def measure_throughput(function, items):
    """Items a second of CPU time, after one call that loads the kernels, and the results."""
    function(items[0])
    start = time.process_time()
    results = [function(item) for item in items]
    return len(items) / (time.process_time() - start), results


def main():
    print(f"{OBJECTS} objects of {LEAVES[0]}-{LEAVES[1]} leaves, {POINTS} points each; objects a second")
    for ops in (("union",), CSG_OPERATIONS):
        analytic, objects = measure_throughput(
            lambda index, ops=ops: generate_primitive_object(0, index, count=POINTS, leaves=LEAVES, ops=ops),
            np.arange(OBJECTS),
        )
        booleans, _ = measure_throughput(sample_by_booleans, [primitive_object.tree for primitive_object in objects])
        print(f"{','.join(ops):30} v2g {analytic:6.0f}  manifold3d {booleans:5.0f}  ratio {analytic / booleans:.1f}x")


if __name__ == "__main__":
    main()
