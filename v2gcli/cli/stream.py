"""The pipe protocol: what a stage reads from standard input and writes to standard output."""

import json
import os
import stat
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from v2gcli import progress
from v2gcli.cli.terminal import escape_control_characters, format_summary
from v2gcli.datasets.inputs import MAX_STREAM_BYTES, StageInputs
from v2gcli.errors import InputError, V2GError
from v2gcli.io.text import decode_head, decode_text
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import write_atomically
from v2gcli.store.store import Store

_STDIN_NOTICE_DELAY_SECONDS = 2.0
_LINE_FIELDS = {"kind", "key", "path", "cached", "summary"}


def read_inputs(command: str, store: Store, arguments: Sequence[str]) -> StageInputs:
    """Resolve `arguments`, or standard input if there are none. `command` is the name used in messages."""
    if not arguments and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError(f"{command} has no input: name one, or pipe a stage into it. See `v2g {command} --help`.")
    if arguments and "-" not in arguments:
        warn_unread_pipe(command)
    inputs = StageInputs()
    for argument in arguments or ["-"]:
        if argument == "-":
            inputs.add_stream(store, read_standard_input(command), "standard input", Path.cwd())
        else:
            inputs.add_argument(store, argument)
    return inputs


def warn_unread_pipe(command: str) -> None:
    if sys.stdin is not None and stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode):
        progress.log_info(f"{command}: leaving the pipe on standard input unread; an argument of - reads it")


def read_standard_input(command: str) -> bytes:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("torchrun's processes cannot share standard input; give the input as arguments")
    notice = threading.Timer(_STDIN_NOTICE_DELAY_SECONDS, progress.log_info, [f"{command}: waiting for standard input"])
    notice.start()
    try:
        return sys.stdin.buffer.read(MAX_STREAM_BYTES + 1)
    finally:
        notice.cancel()


def build_stream_lines(run: StageRun, output_artifact: Artifact) -> list[str]:
    """Return the input lines unchanged, then a line per built or reused artifact, with `output_artifact` last."""
    lines = {key: run.inputs.stream_lines[key] for key in run.inputs.missing}
    lines |= {
        input_artifact.key: run.inputs.stream_lines.get(input_artifact.key)
        or json.dumps(input_artifact.to_stream_record())
        for input_artifact in run.inputs.artifacts
    }
    for artifact in [*run.output_artifacts, output_artifact]:
        if artifact.key not in lines or not artifact.cached:
            lines[artifact.key] = json.dumps(artifact.to_stream_record())
    last = lines.pop(output_artifact.key)
    return [*lines.values(), last]


def print_stream(lines: list[str]) -> None:
    if not sys.stdout.isatty():
        try:
            print("\n".join(lines), flush=True)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails again
            raise V2GError("the next command closed the pipe without reading it; this stage's work is kept") from None
        return
    for line in map(json.loads, lines):
        state = "cached" if line.get("cached") else "built"
        print(
            escape_control_characters(
                f"{line.get('kind'):<12}{line['key']}  {state:<8}{format_summary(line.get('summary', {}))}"
            )
        )
    print(escape_control_characters(json.loads(lines[-1])["path"]))


def save_stream(path: Path, lines: list[str], output_artifact: Artifact) -> None:
    """Write `lines` to `path`, unless only their `cached` flags differ, so that Make rebuilds no dependent target."""
    text = "".join(f"{line}\n" for line in lines)
    validate_stream_output(path)  # again, since the stage may have run for hours
    if not (
        output_artifact.cached
        and path.is_file()
        and _normalise_cached_flags(decode_head(path.read_bytes())) == _normalise_cached_flags(text)
    ):
        with write_atomically(path) as temporary:
            temporary.write_text(text)


def validate_stream_output(path: Path) -> None:
    """Reject an existing `path` unless it is a saved stream, because --out replaces it."""
    if path.exists() and not _is_saved_stream(path):
        raise InputError(f"--out {path} exists and is not a saved stream; name another file")


def _is_saved_stream(path: Path) -> bool:
    """Return whether the file is empty, or every line names an artifact and the last has all of a stage's fields."""
    if not path.is_file() or path.stat().st_size > MAX_STREAM_BYTES:
        return False
    try:
        lines = [json.loads(line) for line in decode_text(path.read_bytes(), str(path)).split("\n") if line.strip()]
    except (ValueError, RecursionError):
        return False
    if not all(isinstance(line, dict) and {"key", "path"} <= line.keys() for line in lines):
        return False
    return not lines or lines[-1].keys() >= _LINE_FIELDS


def _normalise_cached_flags(text: str) -> str:
    return text.replace('"cached": false', '"cached": true')


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect file descriptor 1, so that prints from libraries or a custom student cannot corrupt the stream."""
    sys.stdout.flush()
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)
