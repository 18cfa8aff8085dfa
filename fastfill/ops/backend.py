"""The choice between native kernels and the PyTorch reference."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fastfill.errors import InputError
from fastfill.ops import extensions

BACKENDS = ("auto", "fused", "reference")
GPU = "cuda"
GPU_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class NoKernel(InputError, RuntimeError):
    """Raised when the backend is "fused" and no kernel can run the op."""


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
    """Return the name of the backend in use."""
    return _checked(_backend)


def target(x: Tensor) -> str | None:
    """Return whose kernels serve `x`: "cpu", "gpu", or None for the reference."""
    if current() == "reference":
        return None
    if ("cpu" if x.is_cpu else x.device.type) == GPU and x.dtype in GPU_DTYPES:
        return "gpu"
    served = x.is_cpu and x.dtype == torch.float32
    if served and extensions.cpu is not None:
        return "cpu"
    if _backend == "fused":
        raise NoKernel(extensions.why_no_cpu if served else f"there is no fused kernel for {x.dtype} on {x.device}")
    if served and not torch.compiler.is_compiling():
        warnings.warn(f"fastfill is running on plain PyTorch: {extensions.why_no_cpu}", stacklevel=1)
    return None
