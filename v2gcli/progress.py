"""Progress reporting for library code. Nothing is printed until the command line installs a reporter."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

AdvanceCallback = Callable[[int], None]


class ProgressReporter:
    """The default reporter: it sends messages to the `v2gcli` logger and draws no bars."""

    def log_info(self, message: str) -> None:
        logging.getLogger("v2gcli").info(message)

    @contextmanager
    def open_progress_bar(self, description: str, total: int, completed: int) -> Iterator[AdvanceCallback]:
        yield lambda steps: None


_reporter = ProgressReporter()


def set_reporter(reporter: ProgressReporter) -> None:
    global _reporter
    _reporter = reporter


def log_info(message: str) -> None:
    """Report a plain-text message to the user."""
    _reporter.log_info(message)


def open_progress_bar(description: str, total: int, completed: int = 0) -> AbstractContextManager[AdvanceCallback]:
    """Open a bar of `total` steps. The context manager yields a function that advances it by a step count."""
    return _reporter.open_progress_bar(description, total, completed)


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    with open_progress_bar(description, total) as advance:
        for item in items:
            yield item
            advance(1)
