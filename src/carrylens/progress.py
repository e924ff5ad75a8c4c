"""A progress bar with the time remaining, on standard error."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from math import inf
from threading import Event

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

# Takes the share of the whole job that has just been done.
Advance = Callable[[float], None]

_SECONDS_BETWEEN_LINES = 20
_INTERRUPTED = Event()


def remember_interrupts() -> None:
    """Make Ctrl-C stop the process at its next step of progress, at the latest.

    Now and then a library drops the exception that Ctrl-C raises, and the work would go on as if nothing was pressed.
    """

    def interrupt(*_: object) -> None:
        _INTERRUPTED.set()
        raise KeyboardInterrupt

    # A shell starts its background jobs with Ctrl-C ignored.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)


def ignore(share: float) -> None:
    """Serve as the `Advance` of work that nobody watches."""


def part_of(advance: Advance, size: float) -> Advance:
    """Return the `Advance` of a step that makes up `size` of the job."""
    return lambda share: advance(share * size)


class Meter:
    """A live bar in a terminal or a notebook, and a plain line now and then in a log."""

    def __init__(self, bar: Progress, label: str, quiet: bool) -> None:
        self.label = label
        self._bar = bar
        self._quiet = quiet
        self._lines = bar.disable and not quiet
        self._task = bar.add_task(label, total=1.0, left="")
        self._ends_at: float | None = None
        self._done = 0.0
        self._printed = time.monotonic()

    @contextmanager
    def step(self, size: float) -> Iterator[Advance]:
        """Enter a step that makes up `size` of the job, and counts as whole at its end whatever it has reported."""
        end = self._done + size
        self.advance(0.0)
        yield part_of(self.advance, size)
        self.advance(end - self._done)

    def advance(self, share: float) -> None:
        if _INTERRUPTED.is_set():
            raise KeyboardInterrupt
        self._done = min(1.0, self._done + share)
        self._bar.update(self._task, completed=self._done)
        seconds = self._bar.tasks[0].time_remaining if self._ends_at is None else self._ends_at - time.monotonic()
        left = "" if seconds is None else f"about {timedelta(seconds=max(0, round(seconds)))} left"
        self._bar.update(self._task, description=self.label, left=left)
        if self._lines and time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            self.say(f"{self._done:4.0%}  {self.label}  {left}")

    def expect(self, seconds: float) -> None:
        """Set the time left, for a job that knows it better than its share done so far can tell."""
        self._ends_at = time.monotonic() + seconds

    def say(self, line: str) -> None:
        """Print a line that stays, above the bar."""
        if not self._quiet:
            self._bar.console.print(line, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def meter(label: str, quiet: bool = False) -> Iterator[Meter]:
    console = Console(stderr=True)
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()]
    live = (console.is_terminal or console.is_jupyter) and not quiet
    with Progress(
        *columns,
        TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
        disable=not live,
        speed_estimate_period=inf,
    ) as bar:
        yield Meter(bar, label, quiet)


def say(line: str, quiet: bool) -> None:
    """Print a line on standard error, as a meter does."""
    with meter("", quiet) as progress:
        progress.say(line)
