"""Filling holes in images."""

import os

import torch

from fastfill.errors import InputError
from fastfill.inpaint.inpainter import Inpainter
from fastfill.inpaint.loading import open_runtime
from fastfill.models.config import GENERATORS
from fastfill.models.file import NETWORKS
from fastfill.runtime import Runtime
from fastfill.runtime.pytorch import TorchRuntime

__all__ = ["Inpainter", "Runtime", "create", "load"]


def load(model: str | os.PathLike[str] | None = None, device: str | torch.device | None = None) -> Inpainter:
    """Open the bundled model, a .safetensors, .onnx or .engine file, a run's folder or a hub id ("owner/name")."""
    return Inpainter(open_runtime(model, device))


def create(preset: str, device: str | torch.device | None = None) -> Inpainter:
    """Create an untrained model of a preset."""
    if preset not in GENERATORS:
        raise InputError(f"unknown preset {preset!r}; choose from {', '.join(GENERATORS)}")
    config = GENERATORS[preset]
    network = next(network for network, kind in NETWORKS.values() if isinstance(config, kind))
    return Inpainter(TorchRuntime(network(config), device))
