"""Time and memory of each stage at the usual number of shapes, and at ten times that.

The shapes are small, so that two cores finish in minutes; the options make them larger.
"""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np

from tests.benchmarks.measure import measure_command
from tests.support import BACKBONE


def write_clouds(directory, count, points):
    """Ellipsoids of ten classes, in the HDF5 layout, with a hundredth of them for testing."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for number, start in enumerate(range(0, count, count // 100)):
        labels = np.arange(start, start + count // 100) % 10
        clouds = rng.normal(size=(len(labels), points, 3)).astype(np.float32)
        clouds /= np.linalg.norm(clouds, axis=2, keepdims=True)
        clouds[:, :, 0] *= 0.1 + labels[:, None] / 10
        with h5py.File(directory / f"{'train' if number else 'test'}{number}.h5", "w") as file:
            file["data"], file["label"] = clouds, labels


def run_stages(count, options):
    with tempfile.TemporaryDirectory() as scratch:
        write_clouds(Path(scratch) / "clouds", count, options.points)
        stages = {
            "import": ["--points", options.points],
            "render": ["--size", options.size, "--views", options.views, "--splat", "ball"],
            "visibility": ["--views", options.views],
            "train-teacher": ["--backbone", BACKBONE, "--no-pretrained", "--epochs", 1, "--batch-size", 128],
            "extract-teacher-feats": [],
            "distill": ["--student=pointnet", "--student-arg=transforms=none", "--epochs", 1, "--batch-size", 128],
        }
        inputs, results = [Path(scratch) / "clouds"], {}
        for stage, flags in stages.items():
            results[stage] = measure_command(stage, *inputs, *flags, "--artifacts", Path(scratch) / "store")
            inputs = [result.path for result in results.values()]
        return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"count": 12_000, "points": 64, "views": 4, "size": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    baseline, tenfold = (run_stages(count, options) for count in (options.count, 10 * options.count))
    print(f"{options.count:,} against {10 * options.count:,} shapes")
    print(f"{'stage':<24}{'CPU seconds':>20}{'ratio':>8}{'peak MB':>18}")
    for stage, small in baseline.items():
        large = tenfold[stage]
        times = f"{small.cpu_seconds:>10.1f}{large.cpu_seconds:>10.1f}{large.cpu_seconds / small.cpu_seconds:>8.1f}"
        print(f"{stage:<24}{times}{small.peak_megabytes:>9.0f}{large.peak_megabytes:>9.0f}")


if __name__ == "__main__":
    main()
