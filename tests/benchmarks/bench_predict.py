"""`predict` with a default-sized lean classifier, from a cold process: on a mesh and a cloud, and on 1,000 meshes.

The meshes are ModelNet10-subset.zip's in $V2G_TEST_DATA; without it, the demo's, which are far smaller.
"""

import argparse
import os
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from tests.benchmarks.measure import measure_command
from tests.support import write_dataset

COUNT = 1000


def write_meshes(directory):
    archive = Path(os.environ.get("V2G_TEST_DATA", "")) / "ModelNet10-subset.zip"
    if archive.exists():
        with zipfile.ZipFile(archive) as source:
            source.extractall(directory)
    else:
        write_dataset(directory, train=30, test=0)
    files = sorted(directory.rglob("*.off"))
    return [files[index * len(files) // COUNT] for index in range(COUNT)]


def train_small_model(scratch):
    """It has enough shapes to be calibrated, so that it searches for poses as a real one does."""
    dataset = write_dataset(scratch / "few", train=30, test=1)
    return measure_command("distill", dataset, "--method", "none", "--epochs", 2, "--artifacts", scratch / "store").path


def print_measurement(title, run, shapes=1):
    rate = f"; {shapes / run.seconds:.0f} a second, {shapes / run.cpu_seconds:.0f} a CPU second" if shapes > 1 else ""
    print(f"  {title:<16}{run.seconds:.2f} s, {run.cpu_seconds:.2f} s of CPU, {run.peak_megabytes:.0f} MB{rate}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a trained one; by default one is trained briefly, on a few generated shapes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        files = write_meshes(scratch / "meshes")
        model = options.model or train_small_model(scratch)
        sphere = np.random.default_rng(0).normal(size=(50_000, 3))
        np.savetxt(cloud := scratch / "cloud.xyz", sphere / np.linalg.norm(sphere, axis=1, keepdims=True), "%.6f")
        print("predict")
        for kind, file in ("cloud", cloud), ("mesh", files[0]):
            os.environ["NUMBA_CACHE_DIR"] = str(scratch / f"numba-{kind}")
            print_measurement(f"first {kind}", measure_command("predict", model, file))
            print_measurement(
                f"one {kind}",
                min((measure_command("predict", model, file) for _ in range(3)), key=lambda run: run.seconds),
            )
        print_measurement(f"{COUNT:,} meshes", measure_command("predict", model, *files, "--threads", 2), COUNT)


if __name__ == "__main__":
    main()
