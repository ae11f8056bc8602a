"""Primitive3D at the published scale: storing the objects, and ranking their features against a target's."""

import argparse
import resource
import tempfile
import time

import numpy as np
import psutil

from tests.benchmarks.measure import measure_command
from v2gcli.training.pruning import compute_adaptivity_scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"count": 150_000, "targets": 10_000, "width": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as store:
        stored = measure_command("gen-primitives", "--count", options.count, "--artifacts", store)
    print(
        f"{options.count:,} objects generated and stored in {stored.seconds:.0f} s ({stored.cpu_seconds:.0f} s of CPU)"
    )

    rng = np.random.default_rng(0)
    source, target = (rng.random((count, options.width), np.float32) for count in (options.count, options.targets))
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    compute_adaptivity_scores(source, target)
    seconds, extra_bytes = (
        time.perf_counter() - start,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before,
    )
    print(f"ranked against {options.targets:,} in {seconds:.0f} s, with {extra_bytes / 1e6:.0f} MB beyond the features")


if __name__ == "__main__":
    main()
