"""What `render | visibility` costs in time and disk after small edits of a large directory, beside its first run."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.measure import measure_command
from tests.support import write_off
from v2gcli.datasets.demo import build_demo_index

ADDED_FILE_COUNT = 30


def write_meshes(directory, numbers, samples):
    """The demo set's meshes, each scaled differently, in class directories with no split."""
    for number in numbers:
        label, shape = samples[number % len(samples)]
        scale = np.random.default_rng(number).uniform(0.7, 1.3, 3)
        write_off(directory / label / f"{number}.off", shape.vertices * scale, shape.faces)


def measure_disk_megabytes(directory):
    files = (os.lstat(f"{parent}/{name}") for parent, _, names in os.walk(directory) for name in [".", *names])
    return sum({status.st_ino: status.st_blocks * 512 for status in files}.values()) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"count": 10_000, "views": 12, "size": 224}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    samples = [(entry.label, entry.read().shape) for entry in build_demo_index().shape_refs]
    with tempfile.TemporaryDirectory() as scratch:
        data, store = Path(scratch) / "data", Path(scratch) / "store"

        def run_pipeline(source, store):
            flags = "--views", options.views, "--threads", 1, "--artifacts", store
            views = measure_command("render", source, "--size", options.size, *flags)
            return views.cpu_seconds + measure_command("visibility", views.path, *flags).cpu_seconds

        # numba compiles here, if it has yet to.
        write_meshes(Path(scratch) / "few", range(2), samples)
        run_pipeline(Path(scratch) / "few", Path(scratch) / "other")
        first_class = data / samples[0][0]
        edits = {
            "first run": lambda: write_meshes(data, range(options.count), samples),
            f"{ADDED_FILE_COUNT} new files": lambda: write_meshes(
                data, range(options.count, options.count + ADDED_FILE_COUNT), samples
            ),
            "a class renamed": lambda: first_class.rename(data / "renamed"),
            "no change": lambda: None,
        }
        seconds, sizes = [], [0.0]
        print(f"{options.count:,} meshes\n{'':<20}{'CPU seconds':>12}{'of first':>10}{'MB added':>10}{'of first':>10}")
        for name, edit in edits.items():
            edit()
            seconds.append(run_pipeline(data, store))
            sizes.append(measure_disk_megabytes(store))
            time, disk = seconds[-1], sizes[-1] - sizes[-2]
            print(f"{name:<20}{time:>12.1f}{time / seconds[0]:>10.1%}{disk:>10.1f}{disk / sizes[1]:>10.1%}")


if __name__ == "__main__":
    main()
