"""Time a training step of each student against its float32 reference, and compare their peak memory.

    python -m tests.benchmarks.bench_students [--students dgcnn ...] [--threads 2] [--repeats 5]

A step is the forward pass, a classifier, the backward pass and SGD. Each network runs in a fresh process with the same
threads and allocator settings. The time is the best of the repeats; the memory is how far the steps raise the peak.
The last columns are v2g's step again: distilling 12 views, labelling parts, and then on a CPU with torch's BLAS for
the fused operators' matmul kernels, or on a GPU with every Triton kernel.
"""

import math
import multiprocessing
import resource
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import torch

from tests.benchmarks.steps import (
    STUDENT_CASES,
    TrainingStep,
    build_step_parser,
    measure_minimum_seconds,
    prepare_benchmark,
)
from v2gcli.ops.backend import use_triton
from v2gcli.training.runtime import has_bfloat16


def get_peak_bytes(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure_step(case, use_reference, dtype, options):
    """Return a step's seconds and bytes and, unless `use_reference`, the seconds of the last columns."""
    points, visible = prepare_benchmark(options)
    step = TrainingStep(case, dtype, options.device, use_reference=use_reference)
    step(points[:2, :80])  # Loads the kernels and makes the optimiser's state.
    before = get_peak_bytes(options.device)
    seconds = measure_minimum_seconds(lambda: step(points), options)
    memory = get_peak_bytes(options.device) - before
    if use_reference:
        return seconds, memory
    parts = TrainingStep(case, dtype, options.device, parts=True)
    variant_times = [
        measure_minimum_seconds(lambda: step(points, visible), options),
        measure_minimum_seconds(lambda: parts(points), options),
    ]
    try:
        with use_triton() if options.device == "cuda" else patch("v2gcli.ops.cpu.matmul.CPU_CAPABILITY", "DEFAULT"):
            return seconds, memory, *variant_times, measure_minimum_seconds(lambda: step(points), options)
    except Exception:  # An unvalidated kernel's failure must not discard the other measurements.
        traceback.print_exc()
        return seconds, memory, *variant_times, math.nan


def measure_in_subprocess(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["v2gcli.models.students.registry", "torch._dynamo"])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(measure_step, *arguments).result()


def print_comparison(case, reference_dtype, dtypes, options):
    """Print the student's rows, and return whether every measurement succeeded."""
    reference_seconds, reference_bytes = measure_in_subprocess(case, True, reference_dtype, options)
    for dtype in dtypes:
        seconds, peak, *variant_times = measure_in_subprocess(case, False, dtype, options)
        print(
            f"{case:15}{str(dtype).removeprefix('torch.'):9}"
            f"{reference_seconds * 1e3:8.1f}{seconds * 1e3:8.1f}{reference_seconds / seconds:8.1f}x"
            f"{reference_bytes / 1e6:8.0f}{peak / 1e6:7.0f}{peak / max(reference_bytes, 1):8.2f}",
            *(f"{variant_seconds * 1e3:9.1f}" for variant_seconds in variant_times),
            flush=True,
        )
    return not math.isnan(variant_times[-1])


def main():
    parser = build_step_parser(__doc__, list(STUDENT_CASES))
    parser.add_argument("--both-in-bfloat16", action="store_true", help="the references too, and no float32")
    options = parser.parse_args()
    print(f"{options.device}, {options.threads} threads, batch {options.batch}, {options.points} points")
    dtypes = [torch.bfloat16] if options.both_in_bfloat16 else [torch.float32, torch.bfloat16]
    if not has_bfloat16(torch.device(options.device)):
        print("bfloat16 is not measured: this hardware has no bfloat16 instructions.")
        dtypes = [torch.float32]
    print(f"{'':24}{'ms a step':^25}{'peak MB':^23}{'ms a step':^30}")
    print(
        f"{'student':24}{'plain':>8}{'v2g':>8}{'faster':>9}{'plain':>8}{'v2g':>7}{'ratio':>8}",
        *(f"{name:>9}" for name in ("12 views", "parts", "Triton" if options.device == "cuda" else "BLAS")),
    )
    failed = []
    for case in options.students:
        try:
            failed += [] if print_comparison(case, dtypes[0], dtypes, options) else [case]
        except Exception:
            traceback.print_exc()
            failed.append(case)
    sys.exit("\n".join(f"FAILED {case}'s step" for case in failed) or 0)


if __name__ == "__main__":
    main()
