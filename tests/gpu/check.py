"""Run everything that a GPU can confirm, with no network, and write one report.

    python -m tests.gpu.check [--device cpu] [--data DIRECTORY] [--minutes 9.5]

A step that fails or times out does not stop the others. `--device cpu` is a dry run at small sizes.
This file imports only the standard library, since the offline bundle may hold the rest.
"""

import argparse
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / "out" / "offline-bundle.tar.xz"
SYSTEM_INFO_SCRIPT = """
import importlib.metadata, os, sys, torch
print("Python", sys.version.split()[0], "on", os.cpu_count(), "cores; CUDA", torch.version.cuda)
print(*(f"{d.name} {d.version}" for d in importlib.metadata.distributions() if d.name in sys.argv[2:]), sep=", ")
print(torch.cuda.get_device_properties(0) if sys.argv[1] == "cuda" else "A dry run: nothing here ran on a GPU.")
"""


@dataclass
class Step:
    title: str
    arguments: list[str]
    outcome: str = "not run"
    seconds: float = 0
    output: str = ""
    process: subprocess.Popen | None = None

    def run(self, environment, timeout):
        start = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            command = [sys.executable, "-u", *self.arguments]
            self.process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
            try:
                self.outcome = "FAILED" if self.process.wait(max(timeout, 0)) else "passed"
            except subprocess.TimeoutExpired:
                self.outcome = "TIMEOUT"
            finally:
                self.stop()
            log.seek(0)
            self.output, self.seconds = log.read().strip(), time.monotonic() - start
        print(f"{self.title}: {self.outcome}, {self.seconds:.0f} s", flush=True)

    def stop(self):
        """Kill the step's process group, since its workers would keep holding the GPU."""
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def plan_steps(device):
    """Return the steps that can run in parallel, and the benchmarks, which must run serially."""
    pytest = ["-m", "pytest", "-q", "--tb=short", "-rfE", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    files = ["tests/ops", "tests/models/students"]
    if device == "cuda":
        cuda_test_files = [
            path.relative_to(ROOT) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "cuda" in path.read_text()
        ]
        files += [str(path) for path in cuda_test_files if not any(map(path.is_relative_to, files))]
        workers = ["--numprocesses", str(max(1, min(6, (os.cpu_count() or 1) // 3)))]
        default_arguments, triton_arguments = (
            [*workers, *files, "-k", "cuda and not triton"],
            [*workers, *files, "-k", "cuda-triton"],
        )
        sizes, epoch_options = ["--batch", "128"], ["--repeats", "3", "--profile"]
    else:
        default_arguments, triton_arguments = [*files, "-k", "reference_backend"], ["tests/ops/test_triton.py"]
        sizes = ["--batch", "2", "--points", "128", "--repeats", "1"]
        epoch_options = ["--batch-sizes", "2", "--profile"]

    def build_benchmark_arguments(name):
        return ["-m", f"tests.benchmarks.bench_{name}", "--device", device, *sizes]

    parallel_steps = [  # The cases run in pytest's workers, since it replaces one that crashes.
        Step("Machine", ["-c", SYSTEM_INFO_SCRIPT, device, "torch", "triton", "timm", "numba"]),
        Step(
            "Every stage", [*pytest, "-rfEP", "--show-capture=stdout", "--numprocesses=1", "tests/gpu/stage_cases.py"]
        ),
        Step("Tests of the default operators", [*pytest, *default_arguments]),
        Step("Tests of the Triton kernels", [*pytest, *triton_arguments]),
    ]
    serial_steps = [
        Step("Each Triton kernel against plain torch", build_benchmark_arguments("triton")),
        Step(
            "Each student's step against its reference", [*build_benchmark_arguments("students"), "--both-in-bfloat16"]
        ),
        Step("Whole epochs", [*build_benchmark_arguments("epochs"), *epoch_options]),
    ]
    return parallel_steps, serial_steps


def run_steps(parallel_steps, serial_steps, environment, seconds, report_path):
    """Parallel steps may use 60% of `seconds`. Each serial step but the last may use 75% of the remaining time."""
    deadline, parallel_deadline = time.monotonic() + seconds, time.monotonic() + 0.6 * seconds
    pool = ThreadPoolExecutor(len(parallel_steps))
    try:
        list(pool.map(lambda step: step.run(environment, parallel_deadline - time.monotonic()), parallel_steps))
        for step in serial_steps:
            write_report([*parallel_steps, *serial_steps], report_path)  # In case this process is killed.
            step.run(environment, (deadline - time.monotonic()) * (1 if step is serial_steps[-1] else 0.75))
    finally:
        pool.shutdown(wait=False)
        for step in parallel_steps:
            step.stop()
        write_report([*parallel_steps, *serial_steps], report_path)


def write_report(steps, report_path):
    lines = ["# GPU check", "", "| Step | Outcome | Seconds |", "|---|---|---|"]
    lines += [f"| {step.title} | {step.outcome} | {step.seconds:.0f} |" for step in steps]
    failures = [line for step in steps for line in step.output.splitlines() if line.startswith(("FAILED ", "ERROR "))]
    sections = [("Failures", "\n".join(failures)), *((step.title, step.output) for step in steps)]
    for title, text in sections:
        lines += ["", f"## {title}", "", "````", text, "````"] if text else []
    report_path.parent.mkdir(parents=True, exist_ok=True)
    report_path.write_text("\n".join(lines) + "\n")


def unpack_bundle(bundle, directory):
    """Extract `bundle` into `directory`, and return the environment variables that point to its contents."""
    with tarfile.open(bundle) as archive:
        archive.extractall(directory, filter="data")
    expected_version, actual_version = (directory / "python-version").read_text(), "{}.{}".format(*sys.version_info)
    if expected_version != actual_version:
        sys.exit(
            f"{bundle} is for Python {expected_version}. "
            f"Make it again, with BUNDLE_FOR='--python-version {actual_version}'."
        )
    variables = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(directory / "packages")]),
        "HF_HUB_CACHE": str(directory / "hub"),
    }
    data = next(directory.glob("data/*"), None)
    return variables | ({"V2G_CHECK_DATA": str(data)} if data else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--data", type=Path, help="labelled shapes; by default the bundle's on a GPU, or else `demo`")
    parser.add_argument("--bundle", type=Path, default=BUNDLE if BUNDLE.exists() else None)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "gpu-report.md")
    options, start = parser.parse_args(), time.monotonic()
    for path in filter(None, (options.data, options.bundle)):
        if not path.exists():
            parser.error(f"{path} does not exist")
    has_cuda = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if options.device == "cuda" and subprocess.run(has_cuda).returncode:
        sys.exit("torch finds no CUDA device here. For a dry run on the CPU: make gpu-check DEVICE=cpu")
    parallel_steps, serial_steps = plan_steps(options.device)
    with tempfile.TemporaryDirectory() as temporary_directory:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "V2G_CHECK_DEVICE": options.device}
        environment |= unpack_bundle(options.bundle, Path(temporary_directory)) if options.bundle else {}
        if options.data:
            environment["V2G_CHECK_DATA"] = str(options.data.resolve())
        elif options.device == "cpu":  # A bundle's data is sized for a GPU.
            environment["V2G_CHECK_DATA"] = "demo"
        run_steps(
            parallel_steps, serial_steps, environment, 60 * options.minutes - (time.monotonic() - start), options.out
        )
    print(f"The report is {options.out}")
    sys.exit(any(step.outcome != "passed" for step in [*parallel_steps, *serial_steps]))


if __name__ == "__main__":
    main()
