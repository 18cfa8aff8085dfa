"""A segmenter's augmentations, its targets for each cell, and its losses. Shapes are fixed throughout."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.io.categories import THINGS
from fastfill.models.segmenter import FINE, Prediction, by_cell, centres

BACKGROUND = 255  # the class of what lies between the things, in an image that labels no stuff
IDS = 1024  # segment ids are folded into this range, of which the upper half is for pasted things
KERNELS = 48  # cells per image that are sampled for the mask loss; more lower its variance, and cost memory
ZOOM, STRETCH, ROTATION = (0.75, 1.5), 0.15, 0.15  # at full strength: a range, a log ratio and radians
VISIBLE = 0.2  # a thing with less than this fraction outside the hole cannot be predicted, and counts as void


class Labels(NamedTuple):
    """Per-pixel targets, [N, H, W] each."""

    ids: Tensor  # 0 where no mask is known: void, background and crowds
    classes: Tensor  # 0 is void

    @classmethod
    def of(cls, segments: Tensor, classes: Tensor) -> "Labels":
        """Build targets from a batch's segment ids and classes, [N, H, W] each."""
        segments, classes = segments.int(), classes.int()
        things_only = (segments > 0).flatten(1).any(1) & ~((segments < 0) & _not_thing(classes)).flatten(1).any(1)
        crowd = (segments < 0) & (classes <= THINGS)
        ids = (segments % (IDS // 2)).masked_fill(crowd | (classes == 0), 0)
        return cls(ids, classes.masked_fill((segments == 0) & things_only[:, None, None], BACKGROUND))


def _not_thing(classes: Tensor) -> Tensor:
    return (classes == 0) | (classes > THINGS)


def copy_paste(image: Tensor, labels: Labels, probability: float) -> tuple[Tensor, Labels]:
    """With `probability`, paste every second thing of the batch's previous image onto each of `image` [N, 3, H, W]."""
    ids, classes = (x.roll(1, 0) for x in labels)
    chosen, parity = torch.rand(2, len(image), 1, 1, device=image.device)
    over = (chosen < probability) & (ids > 0) & (classes <= THINGS) & (ids % 2 == (parity < 0.5))
    pasted = Labels(torch.where(over, ids + IDS // 2, labels.ids), torch.where(over, classes, labels.classes))
    return torch.where(over[:, None], image.roll(1, 0), image), pasted


def warp(image: Tensor, labels: Labels, side: int, fine: int, strength: float) -> tuple[Tensor, Labels]:
    """Apply a random affine warp, giving images of `side` and labels of `fine` pixels. Outside the image is void."""
    zoom, stretch, angle, x, y = strength * (2 * torch.rand(5, len(image), device=image.device) - 1)
    low, high = map(math.log, ZOOM)
    zoom = (strength * (high + low) + zoom * (high - low)) / 2
    across, down = (-zoom + STRETCH * stretch).exp(), (-zoom - STRETCH * stretch).exp()
    cos, sin = (ROTATION * angle**3).cos(), (ROTATION * angle**3).sin()
    matrix = [across * cos, -down * sin, x * (1 - across), across * sin, down * cos, y * (1 - down)]
    theta = torch.stack(matrix, 1).view(-1, 2, 3)

    def sample(maps: Tensor, size: int, mode: str) -> Tensor:
        points = F.pad(2 * centres(1, 1, image.device, size) - 1, [0, 1], value=1.0)
        grid = (points[:, None] * theta[:, None]).sum(3).view(-1, size, size, 2)
        return F.grid_sample(maps, grid, mode, align_corners=False)

    return sample(image, side, "bilinear"), Labels(
        *sample(torch.stack(labels, 1).float(), fine, "nearest").long().unbind(1)
    )


def _segment_sums(ids: Tensor, values: Tensor) -> Tensor:
    """Return the sum of `values` over the segment of each element of `ids`."""
    flat = ids.flatten(1)
    return values.new_zeros(len(ids), IDS).scatter_add_(1, flat, values.flatten(1)).gather(1, flat).view_as(ids)


def _area(ids: Tensor) -> Tensor:
    return _segment_sums(ids, torch.ones_like(ids, dtype=torch.float32))


def drop_hidden(labels: Labels, hole: Tensor) -> Labels:
    """Make void the things that `hole` [N, 1, S, S] covers."""
    seen = 1 - F.interpolate(hole, labels.ids.shape[1:], mode="nearest-exact")[:, 0]
    covered = _segment_sums(labels.ids, seen) < VISIBLE * _area(labels.ids)
    hidden = covered & (labels.ids > 0) & (labels.classes <= THINGS)
    return Labels(*(x.masked_fill(hidden, 0) for x in labels))


def _cell_labels(labels: Labels) -> tuple[Labels, Tensor]:
    """Return each cell's labels [N, T] and the fraction that they cover. A small segment can win with under half."""
    area = _area(labels.ids).masked_fill(labels.ids == 0, labels.ids[0].numel() / 4)
    ids, classes, area = map(by_cell, (*labels, area))
    key = ids * 256 + classes
    fraction = (key[..., None] == key[..., None, :]).sum(3) / FINE**2
    best = (fraction * area**-0.2).argmax(2, keepdim=True)
    ids, classes, fraction = (x.gather(2, best)[..., 0] for x in (ids, classes, fraction))
    return Labels(ids, classes), fraction


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp_min(1e-6)


def _gather_cells(x: Tensor, cells: Tensor) -> Tensor:
    return x.gather(1, cells[..., None].expand(-1, -1, x.shape[2]))


def segmenter_losses(prediction: Prediction, labels: Labels) -> dict[str, Tensor]:
    """Compute the terms of the loss, to be summed, for labels at the size of the shared feature map."""
    cell, fraction = _cell_labels(labels)
    cell_counts = _area(cell.ids).masked_fill(cell.ids == 0, fraction.shape[1] / 4)
    log_probabilities = prediction.classes.log_softmax(3)
    index = (cell.classes - 1).clamp(0, log_probabilities.shape[3] - 1)[..., None, None].expand(-1, -1, 2, 1)
    any_stuff, labelled = log_probabilities[..., THINGS:].logsumexp(3), log_probabilities.gather(3, index)[..., 0]
    log_likelihood = torch.where(cell.classes[..., None] == BACKGROUND, any_stuff, labelled)
    # Small segments and the batch's rare classes weigh more. Exponents of -1 would make them count equally.
    weights = (cell.classes > 0) * fraction * cell_counts**-0.4
    frequency = _segment_sums(cell.classes.view(1, -1), weights.view(1, -1)).view_as(weights)
    terms = {"classes": _mean(-log_likelihood.mean(2), weights * (frequency + 1) ** -0.3)}

    # The cells of small segments are sampled more often, and those of things more often than those of stuff.
    priority = (cell.ids > 0) * fraction * cell_counts**-0.65 * (1 + (cell.classes <= THINGS))
    steps = (torch.arange(KERNELS, device=priority.device) + torch.rand_like(priority[:, :1])) / KERNELS
    cumulative = priority.cumsum(1)
    sampled = torch.searchsorted(cumulative, steps * cumulative[:, -1:]).clamp_max(priority.shape[1] - 1)
    ids, classes = (x.gather(1, sampled) for x in cell)
    weights = (ids > 0) * cumulative[:, -1:].sqrt()

    target = (labels.ids.flatten(1)[:, None] == ids[..., None]).float()
    known = ((labels.ids > 0) | (labels.classes == BACKGROUND)).flatten(1)[:, None].float()
    logits = prediction.masks(_gather_cells(prediction.kernels, sampled))
    area, mask = target.sum(2).clamp_min(1), logits.sigmoid() * known
    entropy = F.binary_cross_entropy_with_logits(logits, target, known, reduction="none").sum(2)
    intersection, total = (mask * target).sum(2), mask.sum(2) + area
    terms["masks"] = _mean(2 * (1 - 2 * intersection / total) + entropy * (area * target.shape[2]).rsqrt(), weights)

    iou = (intersection / (total - intersection)).detach().clamp(0, 1)
    expected = prediction.quality.gather(1, sampled)
    terms["quality"] = _mean(F.binary_cross_entropy_with_logits(expected, iou, reduction="none"), weights) / 2

    places = prediction.places[0, :, 2:].detach()
    centre, square = (target @ torch.cat([places, places.square()], 1) / area[..., None]).split(2, 2)
    size = ((square - centre.square()).clamp_min(0) + 0.05).sqrt()
    predicted_centre, log_size = _gather_cells(prediction.boxes, sampled).split(2, 2)
    error = ((predicted_centre - centre).abs() / (size + 0.25) + (log_size - size.log()).abs()).mean(2)
    terms["boxes"] = _mean(error, weights * (classes <= THINGS)) / 2
    return terms
