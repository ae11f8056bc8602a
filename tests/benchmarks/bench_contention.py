"""The wall time of a training step on all cores against one thread, with and without busy processes.

With OMP_WAIT_POLICY=PASSIVE set, the "spinning" column measures the passive wait policy instead.
"""

import subprocess
import sys
import time
from contextlib import nullcontext

import torch

from tests.benchmarks.steps import TrainingStep, build_step_parser, prepare_benchmark
from v2gcli.ops.contention import use_adaptive_wait_policy
from v2gcli.training.runtime import has_bfloat16


def measure_mean_seconds(step, points, threads, adaptive):
    torch.set_num_threads(threads)
    with use_adaptive_wait_policy(threads) if adaptive else nullcontext():
        for seconds in (0.5, 1.5):  # The first is a warm-up.
            steps, start = 0, time.perf_counter()
            while time.perf_counter() - start < seconds:
                step(points)
                steps += 1
        return (time.perf_counter() - start) / steps


def main():
    parser = build_step_parser(__doc__, ["lean", "pointnet"])
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1], help="how many busy programs to start")
    parser.set_defaults(batch=32, repeats=3)
    options = parser.parse_args()
    points = prepare_benchmark(options)[0].cpu()
    variants = {"1 thread": (1, False), "spinning": (options.threads, False), "adapting": (options.threads, True)}
    print(f"ms a step; {options.threads} threads, batch {options.batch}, {options.points} points")
    print(f"{'student':12}{'busy':>5}", *(f"{variant:>9}" for variant in variants))
    for case in options.students:
        step = TrainingStep(case, torch.bfloat16 if has_bfloat16(points.device) else torch.float32, "cpu")
        for count in options.busy:
            busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
            try:
                times = [
                    [measure_mean_seconds(step, points, *variant) for variant in variants.values()]
                    for _ in range(options.repeats)
                ]
            finally:
                for process in busy:
                    process.kill()
                    process.wait()
            print(f"{case:12}{count:5}", *(f"{1e3 * seconds:9.1f}" for seconds in torch.tensor(times).median(0).values))


if __name__ == "__main__":
    main()
