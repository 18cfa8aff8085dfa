"""The choice between native kernels and the PyTorch reference."""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from fastfill.errors import InputError

BACKENDS = ("auto", "fused", "reference")
REINSTALL = "repeat your `pip install` of fastfill with `-v --force-reinstall --no-deps --no-cache-dir`"
GPU = "cuda"
GPU_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class NoKernel(InputError, RuntimeError):
    """The backend is "fused", and no kernel can run the op."""


def why_missing(extension: str, error: ImportError) -> str:
    """One line on why an extension module does not import, from the log that a failed build leaves in its place."""
    log = Path(__file__).parents[1] / f"{extension}.log"
    if not log.exists():
        return "they were not built" if isinstance(error, ModuleNotFoundError) else str(error)
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    # ninja echoes the command that failed on the line after "FAILED:".
    said = [line for before, line in zip(["", *lines], lines, strict=False) if "FAILED:" not in before + line]
    causes = [line for line in said if re.search(r"error|fatal|not found|cannot|undefined", line, re.IGNORECASE)]
    return f"their build failed: {[*causes, *said, 'no output'][0].strip()}; see {log}"


cpu: ModuleType | None
try:
    from fastfill.ops import cpu
except ImportError as error:
    cpu = None
    _NO_EXTENSION = (
        f"the native kernels are missing ({why_missing('_cpu', error)}); install a C++17 compiler and {REINSTALL}"
        if sys.platform != "win32"
        else "the native kernels are not built on Windows"
    )

# Process-wide rather than per thread, because autograd runs backward passes on threads of its own.
_backend = os.environ.get("FASTFILL_BACKEND") or "auto"


def _checked(name: str) -> str:
    if name not in BACKENDS:
        raise InputError(f"unknown backend {name!r}; FASTFILL_BACKEND and use_backend take {', '.join(BACKENDS)}")
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Within the block, run every op on `name`.

    "auto" takes a native kernel where there is one, "fused" raises where "auto" would fall back, and
    "reference" is plain PyTorch.
    """
    global _backend
    before, _backend = _backend, _checked(name)
    try:
        yield
    finally:
        _backend = before


def current() -> str:
    return _checked(_backend)


def kernels_for(x: Tensor) -> ModuleType | None:
    """The module of kernels that serves `x`, or None for the reference."""
    if current() == "reference":
        return None
    if ("cpu" if x.is_cpu else x.device.type) == GPU and x.dtype in GPU_DTYPES:
        from fastfill.ops import gpu  # which imports the ops, and they this module

        return gpu
    served = x.is_cpu and x.dtype == torch.float32
    if served and cpu is not None:
        return cpu
    if _backend == "fused":
        raise NoKernel(_NO_EXTENSION if served else f"there is no fused kernel for {x.dtype} on {x.device}")
    if served and not torch.compiler.is_compiling():
        warnings.warn(f"fastfill is running on plain PyTorch: {_NO_EXTENSION}", stacklevel=1)
    return None


def status() -> dict[str, str]:
    """Which kernels are active and, for those that are not, the cause and the fix."""
    from fastfill.ops import gpu

    return {"backend": current(), "CPU kernels": _NO_EXTENSION if cpu is None else cpu.describe(), **gpu.status()}
