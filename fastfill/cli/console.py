"""What the commands say to the user. It goes to stderr, which leaves stdout to results."""

import sys


def say(message: str) -> None:
    """Print a line as it is: no markup, no wrapping. A live progress bar moves down to make room."""
    print(message, file=sys.stderr)


def describe(error: Exception) -> str:
    """An error's cause in one line."""
    named = isinstance(error, OSError) and (error.filename2 or error.filename)
    text = f"{named}: {error.strerror}" if isinstance(error, OSError) and named else str(error)
    return " ".join(text.splitlines())
