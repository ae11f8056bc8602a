"""Log messages, progress bars and tables. User text is never interpreted as markup or terminal escape codes."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from v2gcli.progress import AdvanceCallback, ProgressReporter

_LOG_INTERVAL_SECONDS = 30


def escape_control_characters(text: object) -> str:
    """Return `text` with each non-printable character, except newline, as its Python escape."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in str(text))


class TerminalReporter(ProgressReporter):
    """Draws progress bars if standard error is a terminal; otherwise logs progress every _LOG_INTERVAL_SECONDS."""

    def log_info(self, message: str) -> None:
        print(escape_control_characters(message), file=sys.stderr, flush=True)

    @contextmanager
    def open_progress_bar(self, description: str, total: int, completed: int) -> Iterator[AdvanceCallback]:
        if not sys.stderr.isatty():
            yield self._make_logging_callback(description, total, completed)
            return
        bars = self._rich_progress
        task = bars.add_task(escape_control_characters(description), total=total, completed=completed)
        bars.start()
        try:
            yield lambda steps: bars.advance(task, steps)
        finally:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()

    @cached_property
    def _rich_progress(self) -> Any:
        from rich import progress
        from rich.console import Console

        return progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )

    def _make_logging_callback(self, description: str, total: int, initial_count: int) -> AdvanceCallback:
        start_time = last_log_time = time.monotonic()
        completed_count = initial_count

        def advance(steps: int) -> None:
            nonlocal completed_count, last_log_time
            completed_count += steps
            if (now := time.monotonic()) - last_log_time > _LOG_INTERVAL_SECONDS and completed_count > initial_count:
                last_log_time = now
                remaining_seconds = round(
                    (now - start_time) * (total - completed_count) / (completed_count - initial_count)
                )
                minutes, seconds = divmod(remaining_seconds, 60)
                self.log_info(f"{description}: {completed_count:,} of {total:,}, {minutes}:{seconds:02} left")

        return advance


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, stderr: bool = False) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(Text(escape_control_characters(name)), overflow="fold") for name in header),
        box=None,
        header_style="bold",
    )
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    Console(stderr=stderr).print(table)


def print_json_line(record: Mapping[str, Any]) -> None:
    """One line of JSON Lines."""
    print(json.dumps(record), flush=True)


def format_summary(summary: Mapping[str, Any]) -> str:
    """Format the scalar values of `summary` on one line."""
    values = {name: value for name, value in summary.items() if not isinstance(value, list | dict)}
    return ", ".join(f"{name} {value:,}" if type(value) is int else f"{name} {value}" for name, value in values.items())
