"""Finding a model by its name, and opening it in the runtime that suits its file."""

import os
from pathlib import Path

import torch

from fastfill.errors import InputError, require
from fastfill.models.file import load_model
from fastfill.models.hub import is_hub_id
from fastfill.runtime import Runtime
from fastfill.runtime.onnx import open_onnx
from fastfill.runtime.pytorch import TorchRuntime
from fastfill.runtime.tensorrt.engine import open_engine

MODEL_FILE = "model.safetensors"  # in a training run's folder, and in a hub repository
_EXPORTS = {".onnx": open_onnx, ".engine": open_engine}


def open_runtime(model: str | os.PathLike[str] | None, device: str | torch.device | None) -> Runtime:
    """Open any model that `fastfill.load` takes."""
    path = None if model is None else model_path(model)
    if path is not None and path.suffix.lower() in _EXPORTS:
        if not path.is_file():
            raise InputError(f"{path}: no such model file")
        return _EXPORTS[path.suffix.lower()](path, device)
    return TorchRuntime(load_model(path), device)


def model_path(model: str | os.PathLike[str]) -> Path:
    """Return the file that a path, a run's folder or a hub id names, and download it if need be."""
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
