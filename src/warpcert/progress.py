"""Progress bars and messages, on standard error.

Messages go through `logging`, under the name `warpcert`. Until `enable` is called, Python shows only the warnings.
"""

import logging
import sys
import time
from typing import Any, Self

_LOG_EVERY = 30.0
log = logging.getLogger(__name__)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Standard error is looked up each time, since a progress bar replaces it.
        print(printable(record.getMessage()), file=sys.stderr)


_TERMINAL = _Terminal()
_LIBRARY = logging.getLogger("warpcert")


def enable(on: bool = True) -> None:
    """Show progress bars and all messages, as the command line does.

    Args:
        on: False goes back to warnings alone.
    """
    if on:
        _LIBRARY.addHandler(_TERMINAL)
    else:
        _LIBRARY.removeHandler(_TERMINAL)
    _LIBRARY.setLevel(logging.INFO if on else logging.NOTSET)


def printable(text: str) -> str:
    """Names from users' files must not steer the terminal."""
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in text)


class Progress:
    """A bar with the time left on a terminal, and a line now and then in a log."""

    def __init__(self, title: str, total: float = 0) -> None:
        self.title, self.total = printable(title), total
        self.done = self.underway = 0.0
        self.started = self.logged = time.monotonic()
        self.bar: Any = None

    def __enter__(self) -> Self:
        if _TERMINAL in _LIBRARY.handlers and sys.stderr.isatty():
            from rich import console, progress

            columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
            columns += [progress.TaskProgressColumn(), progress.TimeRemainingColumn()]
            self.bar = progress.Progress(
                *columns,
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                refresh_per_second=2,
            )
            self.task = self.bar.add_task(self.title, total=self.total or None)
            self.bar.start()
        return self

    def advance(self, amount: float = 1, total: float = 0) -> None:
        self.done += amount
        self.total, self.underway = total or self.total, 0.0
        self.preview(0)

    def preview(self, amount: float) -> None:
        """Show work that is part of the next `advance`."""
        self.underway += amount
        shown = max(self.done, min(self.done + self.underway, 0.99 * self.total))
        if self.bar:
            self.bar.update(self.task, completed=shown, total=self.total or None)
        elif shown and self.total and (now := time.monotonic()) - self.logged > _LOG_EVERY:
            self.logged, left = now, (now - self.started) * (self.total / shown - 1)
            log.info(f"{self.title}: {shown / self.total:.0%}, {duration(left)} left")

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self.bar.stop()


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
