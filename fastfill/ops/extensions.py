"""Loads the two compiled extensions, or says why one is missing."""

import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from fastfill.errors import InputError

_REINSTALL = "repeat your `pip install` of fastfill with `-v --force-reinstall --no-deps --no-cache-dir`"


def why_missing(extension: str, error: ImportError) -> str:
    """Say in one line why an extension does not import, from the log that a failed build leaves in its place."""
    log = Path(__file__).parents[1] / f"{extension}.log"
    if not log.exists():
        return "they were not built" if isinstance(error, ModuleNotFoundError) else str(error)
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    # ninja echoes the command that failed on the line after "FAILED:".
    output = [line for before, line in zip(["", *lines], lines, strict=False) if "FAILED:" not in before + line]
    causes = [line for line in output if re.search(r"error|fatal|not found|cannot|undefined", line, re.IGNORECASE)]
    return f"their build failed: {[*causes, *output, 'no output'][0].strip()}; see {log}"


def load_cuda() -> Any:
    """Import `fastfill._cuda`, or raise an ImportError that gives the cause and the fix."""
    try:
        return importlib.import_module("fastfill._cuda")
    except ImportError as error:
        if sys.platform != "linux":
            raise ImportError("the CUDA kernels are built only on Linux, so PyTorch runs their ops") from None
        fix = f"set FASTFILL_CUDA=1, which builds them even where no GPU is seen, and {_REINSTALL}"
        raise ImportError(f"the CUDA kernels are missing ({why_missing('_cuda', error)}); {fix}") from None


def _load_cpu() -> tuple[Any, str]:
    try:
        native = importlib.import_module("fastfill._cpu")
    except ImportError as error:
        if sys.platform == "win32":
            return None, "the native kernels are not built on Windows"
        fix = f"install a C++17 compiler and {_REINSTALL}"
        return None, f"the native kernels are missing ({why_missing('_cpu', error)}); {fix}"
    if wanted := os.environ.get("FASTFILL_ISA"):
        if wanted not in (available := native.instruction_sets()):
            raise InputError(f"FASTFILL_ISA is {wanted!r}, but this machine runs {', '.join(available)}")
        native.select(wanted)
    return native, ""


cpu, why_no_cpu = _load_cpu()
"""`fastfill._cpu`, or None with the cause and the fix."""
