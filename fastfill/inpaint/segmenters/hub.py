"""Panoptic models of Hugging Face transformers: Mask2Former, MaskFormer, OneFormer, EoMT and DETR."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from fastfill.errors import InputError
from fastfill.inpaint.segmenters.segmentation import check, network_input, numbered, reduced
from fastfill.io.categories import CLASS_OF_ID, IDS, class_named, is_thing
from fastfill.io.panoptic import Panoptic
from fastfill.models.hub import load_whole, opening
from fastfill.models.segmenter import smooth_over
from fastfill.processes import Lock, PickledByValue

INPUT_SIDE = 1280  # a larger image is reduced to this many pixels squared before the model's own processor gets it


class HubSegmenter(PickledByValue):
    """Runs a model, and maps its labels to COCO's by name or else to void. `threshold` is a segment's least score."""

    def __init__(self, name: str, device: torch.device, threshold: float | None = None) -> None:
        model, self._processor = _open(name)
        self._model, self.device, self._lock = model.to(device), device, Lock()
        self._classes = classes_of(model.config.id2label)
        if not self._classes:
            raise InputError(f"{name}: none of its labels is named like a COCO class, such as person or sky")
        self._task = {"task_inputs": ["panoptic"]} if model.config.model_type == "oneformer" else {}
        self._finish = getattr(self._processor, "image_processor", self._processor).post_process_panoptic_segmentation
        self._options: dict[str, Any] = {} if threshold is None else {"threshold": threshold}
        if "label_ids_to_fuse" in inspect.signature(self._finish).parameters:
            self._options["label_ids_to_fuse"] = set()  # after fusing stuff it gives out ids that are already taken

    def segment(self, pixels: np.ndarray, hole: np.ndarray | None = None) -> Panoptic:
        check(pixels, hole)
        image, hidden = network_input(pixels, hole, reduced(pixels.shape, INPUT_SIDE))
        image = image if hidden is None else smooth_over(image, hidden)
        array = ((image[0] + 1) * 127.5).round().clamp(0, 255).byte().numpy()
        inputs = self._processor(images=[array], input_data_format="channels_first", return_tensors="pt", **self._task)
        with self._lock, torch.no_grad():
            outputs = self._model(**inputs.to(self.device))
            sizes: Any = [reduced(pixels.shape)]
            if self._task:  # OneFormer's processor needs torchvision to resize masks
                outputs.masks_queries_logits = F.interpolate(outputs.masks_queries_logits, sizes[0], mode="bilinear")
                sizes = None
            found = self._finish(outputs, target_sizes=sizes, **self._options)[0]

        ids = found["segmentation"].long().cpu().numpy() + 1  # void is -1 or 0, depending on the model
        table, segments, stuff = np.zeros(len(found["segments_info"]) + 2, np.int32), {}, dict[int, int]()
        for segment in sorted(found["segments_info"], key=lambda each: -each["score"]):
            if index := self._classes.get(segment["label_id"]):
                own = segment["id"] + 1
                table[own] = own if is_thing(index) else stuff.setdefault(index, own)
                segments[own] = IDS[index - 1], float(segment["score"])
        return numbered(table[ids], segments, pixels.shape)


def classes_of(labels: Mapping[int, str]) -> dict[int, int]:
    """Return {label: class} for the labels that have one. A name may list synonyms with commas between them."""
    named = {label: next(filter(None, map(class_named, name.split(","))), 0) for label, name in labels.items()}
    things = {label: index for label, index in named.items() if is_thing(index)}
    # DETR numbers its labels by COCO's category ids, and leaves some of them without a name.
    by_id = len(things) > 1 and all(IDS[index - 1] == label for label, index in things.items())
    classes = {label: index or (CLASS_OF_ID.get(label, 0) if by_id else 0) for label, index in named.items()}
    return {label: index for label, index in classes.items() if index}


def _open(name: str) -> tuple[Any, Any]:
    """Return the model and its processor."""
    with opening("segmenter", name) as (transformers, config):
        if type(config) not in transformers.MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING:
            raise ValueError(f"it is a {config.model_type} model, which makes no panoptic layouts")
        model = load_whole(transformers.AutoModelForUniversalSegmentation, name)
        return model, transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
