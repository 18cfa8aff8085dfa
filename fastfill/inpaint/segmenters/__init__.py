"""Segmenters, which find an image's layout: their interface, and the choice between its implementations."""

import os
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from fastfill.errors import InputError
from fastfill.inpaint.loading import MODEL_FILE
from fastfill.inpaint.segmenters.dino_head import KernelSegmenter
from fastfill.inpaint.segmenters.hub import HubSegmenter
from fastfill.io.panoptic import Panoptic
from fastfill.models.file import BUNDLED_SEGMENTER, load_head
from fastfill.models.hub import is_hub_id
from fastfill.models.segmenter import Tokens
from fastfill.runtime.devices import choose_device

__all__ = ["Segmenter", "load_segmenter", "locate"]


class Segmenter(Protocol):
    def segment(self, pixels: np.ndarray, hole: np.ndarray | None = None) -> Panoptic:
        """Return the layout of uint8 [H, W, 3] RGB pixels. Any thread may call this.

        Where bool [H, W] `hole` is true the pixels do not count, and the layout is predicted from around them.
        """


def load_segmenter(
    name: str | os.PathLike[str] | None = None, device: str | torch.device | None = None, threshold: float | None = None
) -> Segmenter:
    """Open the bundled segmenter, a model file, a training run's folder, or a Hugging Face model by id or folder.

    `threshold` replaces the model's own least score for a thing.
    """
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"a segmenter's threshold must be from 0 to 1, got {threshold}")
    chosen, place = choose_device(device), locate(name)
    if isinstance(place, str) or place.is_dir():
        return HubSegmenter(str(place), chosen, threshold)
    head = load_head(place)
    return KernelSegmenter(head, Tokens(head.config), chosen, threshold)


def locate(name: str | os.PathLike[str] | None) -> Path | str:
    """Return the file of one of fastfill's heads, the folder of a Hugging Face model, or such a model's id."""
    path = BUNDLED_SEGMENTER if name is None else Path(name).expanduser()
    if path.is_dir():
        return path if (path / "config.json").is_file() else path / MODEL_FILE
    return str(name) if is_hub_id(name) else path
