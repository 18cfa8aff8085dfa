"""The error that the command line shows as one line."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """Something that the user gave, or must install, is wrong. The message names the cause in one line."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'{error.name} is not installed; in the fastfill checkout run: pip install ".[{extra}]"'
        ) from error
