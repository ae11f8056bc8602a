"""Every command and public function on a small and a large input, each from a cold process.

    python -m tests.benchmarks.bench_interfaces [--counts 32 1000] [--only predict read_shape ...]

Commands and functions have a store each, so both do the work. A stage's inputs are there already, and so is the index
that `similar` uses, which `suggest` builds. `again` is the same call once more, which for a stage is a cache hit. With
an empty numba cache, the small input's times include compiling. It needs the default teacher's weights (`v2g fetch`).
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.interfaces import INTERFACE_CALLS, PYTHON_SNIPPETS
from tests.benchmarks.measure import measure_process
from tests.support import CLASSES, COMMAND, load_demo_samples, write_off
from v2gcli.stages.registry import STAGES

COMMANDS = {call.command: call for call in INTERFACE_CALLS}
FUNCTIONS = {call.function: call for call in INTERFACE_CALLS if call.function}


def write_inputs(directory, count, is_large):
    """The demo's shapes, each scaled differently so that none is a duplicate."""
    rng, data, pool = np.random.default_rng(0), directory / "data", directory / "pool"
    pool.mkdir(parents=True)
    for index in range(count):
        name = CLASSES[index % len(CLASSES)]
        shape = rng.choice(load_demo_samples(name)[0]).shape
        file = data / name / ("train" if index % 5 else "test") / f"{index}.off"
        write_off(file, shape.vertices * rng.uniform(0.7, 1.4, 3), shape.faces)
        shutil.copy(file, pool)
    np.savetxt(scan := directory / "scan.xyz", rng.normal(size=(1000 * count, 3)), "%.6f")
    shapes = data if is_large else file
    return {"data": data, "pool": pool, "count": count, "file": file, "shapes": shapes, "scan": scan}


class Session(dict):
    """One store's calls. Its items fill their placeholders, and a stage that is missing is run."""

    def __init__(self, inputs, out):
        super().__init__(inputs, out=out)
        out.mkdir()

    def __missing__(self, stage):
        self.run_command(stage)
        return self[stage]

    def run_command(self, name, again=False):
        replace = ["--force"] if again and name in ("embed", "export") else []
        run = self._run([*COMMAND, *COMMANDS[name].build_arguments(self), *replace])
        if name in STAGES:
            self[name] = run.path
        return run

    def run_function(self, name, again=False):
        call = FUNCTIONS.get(name)
        code = call.build_python_source(self) if call else PYTHON_SNIPPETS[name].format_map(self)
        is_stage = call and call.command in STAGES
        run = self._run([sys.executable, "-c", "import v2gcli\n" + (f"print({code}.path)" if is_stage else code)])
        if is_stage:
            self[call.command] = run.last_line
        return run

    def _run(self, command):
        return measure_process(command, os.environ | {"V2G_ARTIFACTS": str(self["out"] / "store")}, quiet=True)


def print_row(title, name, runners):
    runs = [run(name) for run in runners]
    cells = "".join(f"{run.cpu_seconds:9.2f}{run.seconds:9.2f}{run.peak_megabytes:7.0f}" for run in runs)
    again = f"{runners[-1](name, again=True).cpu_seconds:9.2f}" if name not in PYTHON_SNIPPETS else ""
    print(f"{title:<30}{cells}{again}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--counts", type=int, nargs=2, default=[32, 1000], help="meshes in each input")
    parser.add_argument("--only", nargs="+", choices=[*{**COMMANDS, **FUNCTIONS, **PYTHON_SNIPPETS}], metavar="NAME")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = Path(temporary_directory, "small"), Path(temporary_directory, "large")
        inputs = [
            write_inputs(*arguments) for arguments in zip(directories, options.counts, (False, True), strict=True)
        ]
        print(f"{'':30}" + "".join(f"{f'{count:,} meshes':>25}" for count in options.counts) + f"{'again':>9}")
        print(f"{'':30}" + f"{'CPU s':>9}{'elapsed':>9}{'MB':>7}" * 2 + f"{'CPU s':>9}")
        for kind, prefix, names in ("command", "v2g ", COMMANDS), ("function", "v2gcli.", FUNCTIONS | PYTHON_SNIPPETS):
            sessions = [
                Session(session_inputs, directory / kind)
                for session_inputs, directory in zip(inputs, directories, strict=True)
            ]
            for name in names:
                if options.only is None or name in options.only:
                    print_row(prefix + name, name, [getattr(session, f"run_{kind}") for session in sessions])


if __name__ == "__main__":
    main()
