"""Runs a `SegmenterHead`, and turns its kernels into segments."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.inpaint.segmenters.segmentation import check, network_input, numbered, reduced
from fastfill.io.categories import IDS, THINGS
from fastfill.io.panoptic import Panoptic
from fastfill.models.segmenter import FINE, Prediction, SegmenterHead, Tokens
from fastfill.processes import Lock, PickledByValue

# These were chosen by the bundled head's PQ on 140 of its training photos.
THRESHOLD = 0.35  # the least score of a thing
SEED = 0.3  # a cell's kernel takes part if it lies in a thing with this probability
FUSE = 0.3  # kernels whose masks overlap by this IoU draw the same thing
COVERED = 0.35  # a thing is dropped if better ones cover this fraction of it
STUFF_CELLS = 4  # the fewest cells of a class of stuff
VOID = -3.0  # the log probability under which a pixel belongs to no stuff


class KernelSegmenter(PickledByValue):
    """Runs one of fastfill's heads on its backbone. Things that score under `threshold` are left out."""

    def __init__(
        self, head: SegmenterHead, tokens: Tokens, device: torch.device, threshold: float | None = None
    ) -> None:
        self.head, self.tokens, self.device = head.to(device), tokens.to(device), device
        self.threshold = THRESHOLD if threshold is None else threshold
        self._lock = Lock()

    def segment(self, pixels: np.ndarray, hole: np.ndarray | None = None) -> Panoptic:
        check(pixels, hole)
        patch, (height, width) = self.tokens.patch, pixels.shape[:2]
        cells = (self.head.config.size / patch) ** 2
        rows = max(1, round(min(math.sqrt(cells * height / width), cells)))
        columns = max(1, round(min(math.sqrt(cells * width / height), cells)))
        image, hidden = network_input(pixels, hole, (rows * patch, columns * patch))
        with self._lock, torch.no_grad():
            inputs = self.tokens(image.to(self.device), None if hidden is None else hidden.to(self.device))
            prediction = Prediction(*(x.cpu() for x in self.head(*inputs)))
        return decode(prediction, rows, (height, width), self.threshold)


def decode(prediction: Prediction, rows: int, shape: tuple[int, int], threshold: float = THRESHOLD) -> Panoptic:
    """Return the layout, of size `shape`, of the one image in `prediction`, which is `rows` cells high."""
    probabilities = _pooled(prediction, prediction.kernels[0], prediction.classes[0].mean(1).softmax(1), rows)
    things, thing_classes, thing_scores = _things(prediction, probabilities, rows, threshold)
    stuff, stuff_classes, stuff_scores = _stuff(prediction, probabilities, rows)
    # Stuff divides the pixels that no thing takes, so the best of it is put at the logit where a thing's mask ends.
    rest = F.pad(stuff, [0, 0, 1, 0], value=VOID)
    logits = torch.cat([rest - rest.amax(0), things]).T.reshape(1, FINE * rows, -1, 1 + len(stuff) + len(things))
    logits = F.interpolate(logits.contiguous().permute(0, 3, 1, 2), reduced(shape), mode="bilinear")
    ids = logits[0].permute(1, 2, 0).numpy().argmax(2)
    categories = [IDS[index] for index in stuff_classes + thing_classes]
    return numbered(ids, dict(enumerate(zip(categories, stuff_scores + thing_scores, strict=True), 1)), shape)


def _masks(prediction: Prediction, kernels: Tensor, rows: int, step: int) -> Tensor:
    """Return the logits of `kernels` at every `step`th pixel of the shared map."""
    pixels = torch.arange(prediction.features.shape[1]).view(FINE * rows, -1)
    return prediction.masks(kernels[None], pixels[step // 2 :: step, step // 2 :: step].flatten())[0]


def _pooled(prediction: Prediction, kernels: Tensor, probabilities: Tensor, rows: int) -> Tensor:
    """Average the cells' class probabilities under each kernel's mask. One cell alone is often wrong."""
    return (2 * F.logsigmoid(_masks(prediction, kernels, rows, FINE)).clamp_min(-20)).softmax(1) @ probabilities


def _things(
    prediction: Prediction, probabilities: Tensor, rows: int, threshold: float
) -> tuple[Tensor, list[int], list[float]]:
    """Return logits [K, P], classes and scores. The kernels of cells that draw the same mask are fused into one."""
    thing, quality = probabilities[:, :THINGS].sum(1), prediction.quality[0].sigmoid()
    weights, order = (quality * thing * (thing > SEED)).sort(descending=True, stable=True)
    weights, order = weights[weights > 0], order[weights > 0]
    kernels = prediction.kernels[0, order]
    masks = (_masks(prediction, kernels, rows, 2) > 0).float()
    common, area = masks @ masks.T, masks.sum(1)
    alike = (common >= FUSE * (area + area[:, None] - common).clamp_min(1)).fill_diagonal_(True).numpy()
    groups, free = np.zeros_like(alike), np.ones(len(alike), bool)
    for leader in range(len(alike)):
        if free[leader]:
            groups[leader] = alike[leader] & free
            free &= ~alike[leader]
    fractions = F.normalize(torch.from_numpy(groups[groups.any(1)]) * weights, p=1, dim=1)
    fused = fractions @ kernels
    pooled = _pooled(prediction, fused, probabilities[:, :THINGS], rows)
    certainty, classes = pooled.max(1)
    # What is surely a thing counts even if its class is in doubt, or the stuff around it would swallow it.
    scores = (certainty * pooled.sum(1)).sqrt() * (fractions @ quality[order])
    best = scores.argsort(descending=True, stable=True)[: int((scores >= threshold).sum())]
    logits = prediction.masks(fused[None, best])[0]
    kept, taken = [], np.zeros(logits.shape[1], bool)
    for index, mask in enumerate((logits > 0).numpy()):
        if np.count_nonzero(mask & taken) < COVERED * np.count_nonzero(mask):
            kept.append(index)
            taken |= mask
    return logits[kept], classes[best[kept]].tolist(), scores[best[kept]].tolist()


def _stuff(prediction: Prediction, probabilities: Tensor, rows: int) -> tuple[Tensor, list[int], list[float]]:
    """Return log probabilities [K, P], classes and scores. A class has one kernel, the mean over its cells."""
    members = F.one_hot(probabilities.argmax(1), probabilities.shape[1]).T * probabilities.T
    classes = THINGS + ((members[THINGS:] > 0).sum(1) >= min(STUFF_CELLS, len(probabilities))).nonzero()[:, 0]
    if not len(classes):
        return probabilities.new_empty(0, prediction.features.shape[1]), [], []
    fractions = F.normalize(members[classes], p=1, dim=1)
    logits = prediction.masks((fractions @ prediction.kernels[0])[None])[0]
    prior = F.interpolate(probabilities.T[classes].view(1, len(classes), rows, -1), scale_factor=FINE, mode="bilinear")
    logs = (F.logsigmoid(logits) + prior[0].flatten(1).clamp_min(1e-6).log()) / 2
    return logs, classes.tolist(), (fractions * probabilities.T[classes]).sum(1).tolist()
