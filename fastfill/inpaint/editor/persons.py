"""Finding persons with DETR, for `anonymize`."""

import math
import os
from typing import Any, Protocol

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from fastfill.io.boxes import Box
from fastfill.models.backbones import IMAGENET, FoldedResNet, Normalise
from fastfill.models.hub import load_whole, opening
from fastfill.processes import Lock, PickledByValue
from fastfill.runtime.devices import choose_device

DETR = "facebook/detr-resnet-50"
SIDE = 768  # the network sees about this many pixels, squared
LONGEST = 2.0  # an image with a greater aspect ratio is searched in tiles
CLOSER = 2.0  # a tile of at least this many times `SIDE` is also searched in quarters
OVERLAP = 0.2  # of neighbouring tiles, as a fraction of their side
CONFIDENT = 0.9  # the least score of a confident box
SAME_PERSON = 0.9, 0.2  # the overlap with a likelier box at which a confident box, and any other, is a duplicate
BOX_MARGIN = 0.1  # around a person's box, as a fraction of each of its sides
TIMM_RESNETS = {"resnet50": {"depths": [3, 4, 6, 3]}, "resnet101": {"depths": [3, 4, 23, 3]}}


class Detector(Protocol):
    def detect(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find candidate persons in uint8 [H, W, 3] RGB. Return boxes [N, 4] as (x0, y0, x1, y1), and scores [N]."""


class DetrDetector(PickledByValue):
    """Runs a DETR with a ResNet backbone, given by Hugging Face id or folder. Any thread may use it."""

    def __init__(
        self, name: str | os.PathLike[str] = DETR, device: str | torch.device | None = None, side: int = SIDE
    ) -> None:
        self.device, self.side, self._lock = choose_device(device), side, Lock()
        model, self._person = _load(os.fspath(name))
        model.model.backbone.model = _Backbone(model.model.backbone.model)
        self._model, self._normalise = model.to(self.device), Normalise(*IMAGENET).to(self.device)

    def detect(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        boxes, scores = zip(
            *(self._detect_in(pixels, part) for part in views(pixels.shape[:2], self.side)), strict=True
        )
        return np.concatenate(boxes), np.concatenate(scores)

    def _detect_in(self, pixels: np.ndarray, part: Box) -> tuple[np.ndarray, np.ndarray]:
        height, width = part.shape
        scale = self.side / math.sqrt(height * width)
        size = [max(round(side * scale / 32), 1) * 32 for side in (width, height)]
        crop = cv2.resize(pixels[part.slices], size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
        image = torch.from_numpy(crop).to(self.device).permute(2, 0, 1)[None] / 127.5 - 1
        with self._lock, torch.no_grad():
            found = self._model(pixel_values=self._normalise(image))
        centres, sides = np.split(found.pred_boxes[0].cpu().numpy() * np.tile([width, height], 2), 2, 1)
        boxes = np.hstack([centres - sides / 2, centres + sides / 2]) + np.tile(part[:2], 2)
        return boxes, found.logits[0].softmax(1)[:, self._person].cpu().numpy()


def views(shape: tuple[int, ...], side: int) -> list[Box]:
    """Return the tiles that the network runs on. Small persons in a large image show only in smaller tiles."""

    def spans(length: int, count: int) -> list[tuple[int, int]]:
        each = math.ceil(length / (count - (count - 1) * OVERLAP))
        return [(start, start + each) for start in np.linspace(0, length - each, count).round().astype(int).tolist()]

    rows, columns = (min(math.ceil(length / min(shape) / LONGEST), 8) for length in shape)
    large = math.prod(shape) / (rows * columns) >= (CLOSER * side) ** 2
    return [
        Box(x0, y0, x1, y1)
        for zoom in ((1, 2) if large else (1,))
        for y0, y1 in spans(shape[0], rows * zoom)
        for x0, x1 in spans(shape[1], columns * zoom)
    ]


def count_persons(boxes: np.ndarray, scores: np.ndarray) -> int:
    """Count the persons that [N, 4] `boxes` with [N] `scores` show. One may be boxed several times, or in part."""
    order = np.argsort(-scores)
    boxes, limits = boxes[order], np.where(scores[order, None] >= CONFIDENT, *SAME_PERSON)
    corners = np.maximum(boxes[:, None, :2], boxes[:, :2]), np.minimum(boxes[:, None, 2:], boxes[:, 2:])
    overlap = (corners[1] - corners[0]).clip(0).prod(2)
    repeats = overlap >= limits * np.minimum.outer(overlap.diagonal(), overlap.diagonal())
    return int((~np.tril(repeats, -1).any(1)).sum())


def box_mask(boxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a bool mask of `shape` that covers the [N, 4] `boxes`, each with its margin."""
    mask, margins = np.zeros(shape, bool), BOX_MARGIN * (boxes[:, 2:] - boxes[:, :2])
    wide = np.hstack([np.floor(boxes[:, :2] - margins), np.ceil(boxes[:, 2:] + margins)]).clip(0).astype(int)
    for x0, y0, x1, y1 in wide.tolist():
        mask[y0:y1, x0:x1] = True
    return mask


class _Backbone(nn.Module):
    """DETR's ResNet on the fused convolution."""

    def __init__(self, resnet: Any) -> None:
        super().__init__()
        for module in resnet.modules():
            if hasattr(module, "running_var"):
                module.eps = 1e-5  # DETR's frozen batch norm has it in its code
        self.body = FoldedResNet(resnet, len(resnet.encoder.stages))

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.body(image)[-1:]


def _load(name: str) -> tuple[Any, int]:
    """Return the model with all of its weights, and its label for a person."""
    with opening("person detector", name) as (transformers, config):
        renames = None
        if config.model_type != "detr":
            raise ValueError(f"it is a {config.model_type} model, and a DETR is needed")
        if (timm_name := getattr(config.backbone_config, "backbone", None)) in TIMM_RESNETS and not config.dilation:
            config.backbone_config = transformers.ResNetConfig(out_features=["stage4"], **TIMM_RESNETS[timm_name])
            renames = _timm_renames()
        if config.backbone_config.model_type != "resnet":
            raise ValueError("its backbone is not a plain ResNet")
        labels = {label.lower(): int(index) for index, label in config.id2label.items()}
        if "person" not in labels:
            raise ValueError('it has no label "person"')
        model = load_whole(transformers.DetrForObjectDetection, name, config=config, key_mapping=renames)
        return model, labels["person"]


def _timm_renames() -> dict[str, str]:
    """The published DETRs name a timm ResNet. Renamed, its weights fit transformers' own, and timm is not needed."""
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    renames = {}
    for old, new in (("conv", "convolution"), ("bn", "normalization")):
        renames[rf"model\.{old}1\."] = f"model.embedder.embedder.{new}."
        parts |= {f"{old}{layer + 1}": f"layer.{layer}.{new}" for layer in range(3)}
    return renames | {
        rf"model\.layer{stage + 1}\.(\d+)\.{old}\.": rf"model.encoder.stages.{stage}.layers.\1.{new}."
        for stage in range(4)
        for old, new in parts.items()
    }
