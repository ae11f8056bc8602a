"""Running a v2g command, and measuring it."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

from tests.support import COMMAND


@dataclass
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    last_line: str

    @property
    def path(self):
        return json.loads(self.last_line)["path"]


def measure_command(*arguments):
    return measure_process([*COMMAND, *map(str, arguments)])


def measure_process(command, environment=None, *, quiet=False):
    """With `quiet`, its standard error is shown only if it fails."""
    with tempfile.TemporaryFile("w+") as stderr_file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr_file if quiet else None}
        start = time.perf_counter()
        with subprocess.Popen(command, env=environment, text=True, **streams) as process:
            last_line = process.stdout.read().strip().rpartition("\n")[2]
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            stderr_file.seek(0)
            sys.exit(f"{stderr_file.read()}This failed: {shlex.join(command)[:300]}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Measurement(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak, last_line)
