"""Process-wide settings that a command makes as it starts."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading() -> Iterator[None]:
    """For the imports and models that a command keeps to its end, which the garbage collector then never visits.

    It would go over PyTorch's objects many times as they are made, and again at exit.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if collecting:
            gc.enable()


@atexit.register
def _release() -> None:
    if "triton" in sys.modules:  # its bindings print a page about leaks for what is not collected
        gc.unfreeze()
