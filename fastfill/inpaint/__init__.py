"""Filling holes in photos."""

import os
from pathlib import Path

import torch

from fastfill.errors import InputError, require
from fastfill.inpaint.inpainter import Inpainter
from fastfill.models.config import GENERATORS
from fastfill.models.file import NETWORKS, load_model
from fastfill.models.hub import is_hub_id
from fastfill.runtime import Runtime
from fastfill.runtime.onnx import open_onnx
from fastfill.runtime.pytorch import TorchRuntime
from fastfill.runtime.tensorrt.engine import open_engine

__all__ = ["Inpainter", "Runtime", "create", "load"]

MODEL_FILE = "model.safetensors"  # in a training run's folder, and in a hub repository
_EXPORTS = {".onnx": open_onnx, ".engine": open_engine}


def load(model: str | os.PathLike[str] | None = None, device: str | torch.device | None = None) -> Inpainter:
    """Open the bundled model, a .safetensors, .onnx or .engine file, a run's folder or a hub id ("owner/name")."""
    path = None if model is None else model_path(model)
    if path is not None and path.suffix.lower() in _EXPORTS:
        if not path.is_file():
            raise InputError(f"{path}: no such model file")
        return Inpainter(_EXPORTS[path.suffix.lower()](path, device))
    return Inpainter(TorchRuntime(load_model(path), device))


def create(preset: str, device: str | torch.device | None = None) -> Inpainter:
    """An untrained model."""
    if preset not in GENERATORS:
        raise InputError(f"unknown preset {preset!r}; choose from {', '.join(GENERATORS)}")
    config = GENERATORS[preset]
    network = next(network for network, kind in NETWORKS.values() if isinstance(config, kind))
    return Inpainter(TorchRuntime(network(config), device))


def model_path(model: str | os.PathLike[str]) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path / MODEL_FILE
    if not is_hub_id(model):
        return path
    hub = require("huggingface_hub", "hub")
    try:
        return Path(hub.hf_hub_download(model, MODEL_FILE))
    except Exception as error:  # the hub's errors, and its HTTP client's, share no narrower base
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{model}: no such file, and the hub gave no {MODEL_FILE} for that id ({cause})") from error
