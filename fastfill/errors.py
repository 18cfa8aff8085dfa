"""The error that the command line shows as one line, and what it says of a missing extra."""

import importlib
import re
from collections import defaultdict
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """Something that the user gave, or must install, is wrong. The message names the cause in one line."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to get the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is not installed; for the {extra} extra run: {install_line(extra)}") from error


def install_line(extra: str) -> str:
    """It names the extra's own packages, so it holds wherever fastfill came from, and builds no kernel again."""
    listed = extras().get(extra)
    return pip_line(listed) if listed else f'pip install ".[{extra}]" in the folder of fastfill\'s source'


def pip_line(requirements: Iterable[str]) -> str:
    return "pip install " + " ".join(f'"{requirement}"' for requirement in requirements)


def extras() -> dict[str, list[str]]:
    """Each extra's requirements, from the installed package's metadata. Source that is not installed has none."""
    from importlib import metadata

    try:
        requirements = metadata.requires("fastfill") or []
    except metadata.PackageNotFoundError:
        return {}
    own = defaultdict[str, list[str]](list)
    for requirement in requirements:
        if found := re.fullmatch(r"(.+?)(?:;| and) extra == '([\w-]+)'", requirement.replace('"', "'")):
            own[found[2]].append(found[1])

    def expanded(extra: str) -> Iterable[str]:
        for requirement in own[extra]:
            inner = re.match(r"fastfill\[([\w-]+)\]", requirement)
            yield from expanded(inner[1]) if inner else [requirement]

    return {extra: list(dict.fromkeys(expanded(extra))) for extra in list(own)}
