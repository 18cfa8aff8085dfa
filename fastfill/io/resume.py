"""The check that keeps a job from resuming into a folder that other settings began."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fastfill.errors import InputError

Settings = Mapping[str, Any]


def differences(old: Settings, new: Settings, prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """Return the dotted name of each setting that differs, with both values."""
    found: dict[str, tuple[Any, Any]] = {}
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            found |= differences(before, after, f"{prefix}{key}.")
        elif before != after:
            found[prefix + key] = (before, after)
    return found


def check_unchanged(
    folder: Path, old: Settings, new: Settings, adjustable: Collection[str] = (), advice: str = "Use another folder"
) -> None:
    """Refuse to go on in `folder` if a setting that is not `adjustable` differs. Both are as JSON would give them."""
    changes = {name: pair for name, pair in differences(old, new).items() if name not in adjustable}
    if changes:
        listed = "; ".join(f"{name} was {before!r} and is now {after!r}" for name, (before, after) in changes.items())
        raise InputError(f"{folder} was begun with other settings: {listed}. {advice}")
