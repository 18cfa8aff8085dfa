"""What the commands say to the user. It goes to stderr, which leaves stdout to results."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fastfill.files import naming


def say(message: str) -> None:
    """Print a line as it is: no markup, no wrapping. A live progress bar moves down to make room."""
    print(message, file=sys.stderr)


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
