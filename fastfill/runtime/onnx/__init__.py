"""ONNX files in ONNX Runtime: fastfill's own exports, and other projects' inpainters."""

from pathlib import Path

import torch

from fastfill.runtime.exported import ExportedRuntime
from fastfill.runtime.onnx.exports import OnnxRuntime, find_header, read_onnx, without_rounding
from fastfill.runtime.onnx.foreign import ForeignRuntime
from fastfill.runtime.onnx.session import Session


def open_onnx(path: Path, device: str | torch.device | None = None) -> ExportedRuntime:
    """Open an ONNX file of either kind."""
    model = read_onnx(path)
    if find_header(model) is not None:
        return OnnxRuntime(path, without_rounding(model), device)
    del model
    return ForeignRuntime(path, Session(path, path.read_bytes(), device))
