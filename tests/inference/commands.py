"""Helpers that run commands in this process, since a subprocess would spend seconds importing torch."""

import json
import shlex
import signal
import sys
import tempfile
from dataclasses import dataclass
from unittest import mock

import torch

from v2gcli import progress
from v2gcli.cli.main import main


@dataclass
class CommandResult:
    stdout: str
    stderr: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


def run_command(capfd, *arguments, stdin="", expect_success=True, terminal=False):
    """As `tests.support.run_cli`. The process's signal handlers, reporter and threads are restored."""
    capfd.readouterr()
    threads = torch.get_num_threads()
    # As in a real process, standard output is descriptor 1, which the command may redirect.
    with tempfile.TemporaryFile("w+", newline="") as input_file, open(1, "w", closefd=False) as output:
        output.isatty = lambda: terminal
        input_file.buffer.write(stdin.encode() if isinstance(stdin, str) else stdin)
        input_file.seek(0)
        with (
            mock.patch.multiple(sys, argv=["v2g", *map(str, arguments)], stdin=input_file, stdout=output),
            mock.patch.object(signal, "signal"),
            mock.patch.object(progress, "_reporter", progress.ProgressReporter()),
        ):
            try:
                main()
            except SystemExit as system_exit:
                exit_code = system_exit.code
    torch.set_num_threads(threads)
    result = CommandResult(*capfd.readouterr())
    assert (exit_code == 0) == expect_success, result.stderr
    return result


def run_pipeline(capfd, pipeline, extra_options=None):
    """Run a shell pipeline with `extra_options` by command name, and return the last command's name and result."""
    result = CommandResult("", "")
    for command in pipeline.split(" | "):
        _, name, *arguments = shlex.split(command, comments=True)
        result = run_command(capfd, name, *arguments, *(extra_options or {}).get(name, ()), stdin=result.stdout)
    return name, result


def get_sample_file(tiny, name="chair", number=8):
    """Return one of the tiny set's test meshes."""
    return tiny.data_directory / name / "test" / f"{name}_{number}.off"


def use_onnx_backend(monkeypatch):
    """Select back ends as a process does that has not imported torch."""
    for module in ("inference.predictor", "curation.index"):
        monkeypatch.setattr(f"v2gcli.{module}.is_torch_imported", lambda: False)
