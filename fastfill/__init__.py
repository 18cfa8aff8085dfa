"""Guided image inpainting on fused kernels. Names load on first use, so that importing this is free."""

import importlib
from typing import TYPE_CHECKING, Any

from fastfill.errors import InputError

if TYPE_CHECKING:
    from fastfill import metrics, ops, paste, train
    from fastfill.inpaint import Inpainter, create, load
    from fastfill.inpaint.editor import Editor
    from fastfill.io.fill_config import FillConfig
    from fastfill.io.guide_files import read_guide
    from fastfill.io.guides import Guide

__version__ = "0.3.0"
__all__ = [
    "Editor",
    "FillConfig",
    "Guide",
    "Inpainter",
    "InputError",
    "create",
    "load",
    "metrics",
    "ops",
    "paste",
    "read_guide",
    "train",
]

_PACKAGES = ("metrics", "ops", "paste", "train")
_HOMES = {
    "Editor": "inpaint.editor",
    "FillConfig": "io.fill_config",
    "Guide": "io.guides",
    "Inpainter": "inpaint",
    "create": "inpaint",
    "load": "inpaint",
    "read_guide": "io.guide_files",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"fastfill.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"fastfill.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fastfill' has no attribute {name!r}")
