"""The error that the command line shows as one line, and what it says of a missing extra."""

import importlib
import re
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """Something that the user gave, or must install, is wrong. The message names the cause in one line.

    It names a setting in backticks, as Python spells it. The command line shows that as its option.
    """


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
    """Each extra's requirements on this platform, from the package's metadata. Uninstalled source has none."""
    from importlib import metadata

    from packaging.requirements import Requirement

    try:
        requirements = [Requirement(text) for text in metadata.requires("fastfill") or []]
    except metadata.PackageNotFoundError:
        return {}
    names = [name for each in requirements for name in re.findall(r'extra == "([\w-]+)"', str(each.marker))]

    def expanded(extra: str) -> Iterable[str]:
        for each in requirements:
            if not each.marker or not each.marker.evaluate({"extra": extra}) or each.marker.evaluate({"extra": ""}):
                continue
            if each.name == "fastfill":
                yield from (text for inner in sorted(each.extras) for text in expanded(inner))
            else:
                yield str(each).partition(";")[0].strip()

    return {extra: list(dict.fromkeys(expanded(extra))) for extra in dict.fromkeys(names)}
