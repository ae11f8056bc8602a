"""Drawing clouds of 1,024 points as surfaces at 112 px, in CPU time on one thread; and how like their meshes they look.

With --against, another checkout of v2g draws the same clouds, for a ratio. The shapes are the demo's.
"""

import argparse
import os
import subprocess
import sys
import time

import numpy as np

from v2gcli.datasets.demo import build_demo_index
from v2gcli.geometry.normalisation import sample_and_normalise
from v2gcli.rendering.renderer import render_mesh, render_points

SIZE, RIGS = 112, (6, 12)


def measure_rendering():
    """Milliseconds a shape for each rig, and the mean difference from the meshes' images, out of 255."""
    read = (entry.read().shape for entry in build_demo_index().shape_refs[::12])
    shapes = [sample_and_normalise(shape.vertices, shape.faces, count=1024, up="z", seed=0) for shape in read]

    def render_shape(shape, views):
        return render_points(shape.points, views=views, size=SIZE, shading="axes", splat="surface").colour

    def compute_image_error(shape):
        mesh = render_mesh(shape.vertices, shape.faces, views=6, size=SIZE, shading="axes").colour
        return np.abs(render_shape(shape, 6).astype(int) - mesh).mean()

    def measure_milliseconds(views):
        start = time.process_time()
        for shape in shapes:
            render_shape(shape, views)
        return (time.process_time() - start) * 1000 / len(shapes)

    mean_error = np.mean([compute_image_error(shape) for shape in shapes])
    return [*(min(measure_milliseconds(views) for _ in range(7)) for views in RIGS), mean_error]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="DIRECTORY")
    parser.add_argument("--raw", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    *times, error = measure_rendering()
    if options.raw:
        print(*times, error)
        return
    print(
        *(f"{views} views: {current_ms:.2f} ms;" for views, current_ms in zip(RIGS, times, strict=True)),
        f"error {error:.3f}",
    )
    if options.against:
        environment = os.environ | {"PYTHONPATH": options.against}
        *baseline_times, error = map(
            float, subprocess.check_output([sys.executable, __file__, "--raw"], env=environment).split()
        )
        ratios = (
            f"{baseline_ms:.2f} ms, {baseline_ms / current_ms:.1f}x;"
            for current_ms, baseline_ms in zip(times, baseline_times, strict=True)
        )
        print(f"{options.against}:", *ratios, f"error {error:.3f}")


if __name__ == "__main__":
    main()
