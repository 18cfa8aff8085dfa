"""Choosing a device."""

import warnings

import torch

from fastfill.errors import InputError

_FORKED = 'CUDA cannot be used in a forked process; start processes with multiprocessing.get_context("spawn")'


def forked_after_cuda() -> bool:
    """Return whether this process was forked from one that had started CUDA, which then cannot be used here."""
    return torch.cuda._is_in_bad_fork()


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named device, or refuse one that is absent. The default is a usable CUDA GPU, or else the CPU."""
    if name is None:
        if forked_after_cuda() and torch.cuda.is_available():
            warnings.warn(f"fastfill is running on the CPU: {_FORKED}", RuntimeWarning, stacklevel=1)
            return torch.device("cpu")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"unknown device {name!r}; use cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return device
    if device.type == "cuda" and forked_after_cuda():
        raise InputError(_FORKED)
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
        raise InputError(f"device {device} is not available; `fastfill doctor` lists the ones that are")
    return device
