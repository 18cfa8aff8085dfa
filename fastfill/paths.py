"""Paths as callers give them."""

import os
from collections.abc import Iterable
from pathlib import Path

PathLike = str | os.PathLike[str]


def as_paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return one path, or several, as a list."""
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))
