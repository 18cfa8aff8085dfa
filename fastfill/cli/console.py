"""What the commands say to the user. It goes to stderr, which leaves stdout to results."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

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
    """An error's cause in one line."""
    named = isinstance(error, OSError) and (error.filename2 or error.filename)
    text = f"{named}: {error.strerror}" if isinstance(error, OSError) and named else str(error)
    return " ".join(text.splitlines())


def hush_transformers() -> None:
    """Call before it is imported. Its reports list weights that go unused; missing ones are an error of ours."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():  # in a terminal, a download is worth its bar
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@contextmanager
def reporting() -> Iterator[Callback]:
    """Yield a job's `progress` callback. A task gets a bar in a terminal, and in a log a line for each tenth."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console, tasks, logged = Console(stderr=True), dict[str, TaskID](), dict[str, tuple[int, float]]()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, TextColumn("{task.fields[status]}", markup=False), console=console, transient=True)

    def report(event: Event) -> None:
        if not event.task:
            say(event.message)
        elif console.is_terminal:
            bar.start()
            if event.task not in tasks:
                tasks[event.task] = bar.add_task(event.task, status="")
            bar.update(tasks[event.task], completed=event.done, total=event.total, status=event.message)
        else:
            tenth, now = int(10 * event.done / (event.total or 1)), time.monotonic()
            last, then = logged.setdefault(event.task, (tenth, now))
            if tenth > last or now - then > LOG_SECONDS:
                logged[event.task] = tenth, now
                count = f"{event.done:,}/{event.total:,}" if isinstance(event.done, int) else f"{tenth}0%"
                say(f"{event.task} {count} {event.message}".rstrip())

    try:
        yield report
    finally:
        if tasks:
            bar.stop()


@contextmanager
def progress(total: int, shown: bool) -> Iterator[Callable[[], object]]:
    """Yields the function that counts a photo: on a bar in a terminal, and with a line each tenth in a log."""
    if not shown:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def advance() -> None:
            bar.advance(task)
            if not console.is_terminal and (done := int(bar.tasks[0].completed)) % -(-total // 10) == 0:
                say(f"{done}/{total}")

        yield advance
