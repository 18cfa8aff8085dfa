"""What the commands say to the user. It goes to stderr, which leaves stdout to results."""

import functools
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from fastfill.io.files import naming
from fastfill.progress import Callback, Event

LOG_SECONDS = 30  # the longest silence of a task, where there is no terminal for its bar


def say(message: str) -> None:
    """Print a line, with no markup or wrapping. A setting that the library names as `a_b` is spelt --a-b."""
    print(re.sub(r"(?<![^\s(])`([a-z_]+)`", lambda name: "--" + name[1].replace("_", "-"), message), file=sys.stderr)


def show(result: str) -> None:
    """Print a result on stdout, which may be a file on a full disk."""
    try:
        with naming("standard output"):
            print(result, flush=True)
    except OSError:
        with suppress(OSError):
            sys.stdout.close()  # or Python would try again as it exits
        raise


def describe(error: Exception) -> str:
    """Return an error's cause in one line."""
    named = isinstance(error, OSError) and (error.filename2 or error.filename)
    text = f"{named}: {error.strerror}" if isinstance(error, OSError) and named else str(error)
    return " ".join(text.splitlines())


def hush_transformers() -> None:
    """Silence transformers, before it is imported. It would list unused weights; we refuse missing ones ourselves."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():  # in a terminal, a download is worth its bar
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@contextmanager
def reporting() -> Iterator[Callback]:
    """Yield a job's `progress` callback. A task gets a bar in a terminal, and in a log a line for each tenth."""
    with ExitStack() as stack:
        advance = _bars(stack) if sys.stderr.isatty() else _log_lines()
        yield lambda event: advance(event) if event.task else say(event.message)


def _bars(stack: ExitStack) -> Callback:
    @functools.cache
    def display() -> Any:  # on first use, since most fills have no task and importing rich takes time
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        name, status = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
        columns = name, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), status
        return stack.enter_context(Progress(*columns, console=Console(stderr=True), transient=True))

    bar = functools.cache(lambda task: display().add_task(task, status=""))
    return lambda event: display().update(
        bar(event.task), completed=event.done, total=event.total, status=event.message
    )


def _log_lines() -> Callback:
    logged = dict[str, tuple[int, float]]()  # the tenth and the time of each task's last line

    def advance(event: Event) -> None:
        fraction, now = event.done / (event.total or 1), time.monotonic()
        tenth, then = logged.setdefault(event.task, (int(10 * fraction), now))
        if int(10 * fraction) > tenth or now - then > LOG_SECONDS:
            logged[event.task] = int(10 * fraction), now
            count = f"{event.done:,}/{event.total:,}" if isinstance(event.done, int) else f"{fraction:.0%}"
            say(f"{event.task} {count} {event.message}".rstrip())

    return advance
