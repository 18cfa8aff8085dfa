"""The process-wide settings that training needs, made for the length of a block."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from fastfill.errors import require
from fastfill.processes import stop_openmp_threads


@contextmanager
def training_settings() -> Iterator[None]:
    """Flush denormals, let cuDNN time its algorithms and silence transformers. Restore all three afterwards."""
    logging = require("transformers", "train").logging
    with ExitStack() as restore:
        # Its reports list the unused heads of every backbone. We raise our own error for missing weights.
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        restore.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = True  # shapes are fixed
        restore.callback(_flush_denormals, sys.float_info.min / 2 == 0)  # PyTorch has no getter
        _flush_denormals(True)  # tiny gradients and Adam moments would otherwise slow a CPU many times over
        yield


def _flush_denormals(flush: bool) -> None:
    """PyTorch sets the mode of this thread only. OpenMP's threads inherit it as they start, so they are restarted."""
    torch.set_flush_denormal(flush)
    stop_openmp_threads()
