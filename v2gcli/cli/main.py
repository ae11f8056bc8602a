"""The `v2g` command group, and the conversion of errors to exit codes."""

import atexit
import errno
import gc as garbage
import os
import signal
import sys
from typing import Any

import click

from v2gcli import progress
from v2gcli.cli.artifact_commands import export, fetch, gc, ls, verify
from v2gcli.cli.config_file import make_config_option
from v2gcli.cli.curation_commands import audit, report, similar, suggest
from v2gcli.cli.options import format_examples
from v2gcli.cli.predict_commands import embed, predict
from v2gcli.cli.report_commands import show, table
from v2gcli.cli.stage_commands import make_stage_command
from v2gcli.cli.terminal import TerminalReporter, escape_control_characters
from v2gcli.errors import V2GError
from v2gcli.stages.registry import STAGES
from v2gcli.version import VERSION


class SignalInterrupt(BaseException):
    """Ctrl-C or SIGTERM; its argument is the signal's number."""


class OrderedCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of a pipeline


@click.group(
    cls=OrderedCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=format_examples(
        "v2g render demo --size 112 | v2g distill --out model.jsonl", "v2g predict model.jsonl chair.off"
    ),
)
@click.version_option(VERSION, prog_name="v2g")
def v2g() -> None:
    """Turn a directory of 3D shapes into a better point-cloud network.

    Stages are joined by pipes. Each builds whatever it lacks upstream, and caches its work.
    """


for name, stage in STAGES.items():
    v2g.add_command(make_stage_command(name, stage))
for command in (suggest, audit, report, similar, predict, embed, export, fetch, show, table, ls, verify, gc):
    v2g.add_command(command)
for command in v2g.commands.values():
    command.params.append(make_config_option())


def _handle_stop_signal(signal_number: int, frame: Any) -> None:
    raise SignalInterrupt(signal_number)


def _exit_with_error(message: str, exit_code: int = 1) -> None:
    print(escape_control_characters(message), file=sys.stderr)
    sys.exit(exit_code)


def _format_os_error(error: OSError) -> str:
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{cause}. Free some space (see `v2g gc`) and run this again."
    return cause


def _is_out_of_memory(error: Exception) -> bool:
    """Detect allocation failures by message, since torch has an exception class only for GPU memory."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "alloc_failed")
    return isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in phrases)


def _skip_final_collection() -> None:
    """Freeze the heap, unless a nanobind extension is loaded: nanobind reports uncollected types as leaks."""
    if not any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type)):
        garbage.freeze()


def main() -> None:
    # Cycle collection of numba's and torch's objects, at import and at exit, takes a third of a short command's time.
    garbage.set_threshold(50_000)
    atexit.register(_skip_final_collection)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _handle_stop_signal)
    if int(os.environ.get("RANK", 0)) == 0:
        progress.set_reporter(TerminalReporter())
    try:
        v2g(prog_name="v2g")
    except V2GError as error:
        _exit_with_error(f"Error: {error}")
    except OSError as error:
        _exit_with_error(f"Error: {_format_os_error(error)}")
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        _exit_with_error("Error: out of memory. Try a smaller --batch-size, --points, --size or --threads.")
    except SignalInterrupt as interrupt:
        _exit_with_error(
            "Stopped. A stage keeps its work so far: run the same command to resume.", 128 + interrupt.args[0]
        )
