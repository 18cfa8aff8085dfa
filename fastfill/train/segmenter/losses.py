"""What a segmenter learns from: augmented photos, their labels by cell, and the losses. Shapes are fixed throughout."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.io.categories import THINGS
from fastfill.models.segmenter import FINE, Prediction, by_cell, centres

BACKGROUND = 255  # the class of what lies between the things, in a photo that labels no stuff
IDS = 1024  # segment ids are folded into this range, of which the upper half is for pasted things
KERNELS = 48  # cells per photo whose masks are drawn
ZOOM, STRETCH, TURN = (0.75, 1.5), 0.15, 0.15
VISIBLE = 0.2  # a thing with less than this share outside the hole cannot be predicted, and counts as void


class Labels(NamedTuple):
    """[N, H, W] each."""

    ids: Tensor  # 0 where no mask is known: void, background and crowds
    classes: Tensor  # 0 is void

    @classmethod
    def of(cls, segments: Tensor, classes: Tensor) -> "Labels":
        """From a batch's segment ids and classes."""
        segments, classes = segments.int(), classes.int()
        things_only = (segments > 0).flatten(1).any(1) & ~((segments < 0) & _not_thing(classes)).flatten(1).any(1)
        crowd = (segments < 0) & (classes <= THINGS)
        ids = (segments % (IDS // 2)).masked_fill(crowd | (classes == 0), 0)
        return cls(ids, classes.masked_fill((segments == 0) & things_only[:, None, None], BACKGROUND))


def _not_thing(classes: Tensor) -> Tensor:
    return (classes == 0) | (classes > THINGS)


def paste(image: Tensor, labels: Labels, share: float) -> tuple[Tensor, Labels]:
    """Lay every other thing of the batch's previous photo over `share` of the photos."""
    ids, classes = (x.roll(1, 0) for x in labels)
    chosen, parity = torch.rand(2, len(image), 1, 1, device=image.device)
    over = (chosen < share) & (ids > 0) & (classes <= THINGS) & (ids % 2 == (parity < 0.5))
    pasted = Labels(torch.where(over, ids + IDS // 2, labels.ids), torch.where(over, classes, labels.classes))
    return torch.where(over[:, None], image.roll(1, 0), image), pasted


def warp(image: Tensor, labels: Labels, side: int, fine: int, strength: float) -> tuple[Tensor, Labels]:
    """Zoom, stretch, turn and shift, into images of `side` and labels of `fine` pixels. Beyond the photo is void."""
    zoom, stretch, turn, x, y = strength * (2 * torch.rand(5, len(image), device=image.device) - 1)
    low, high = map(math.log, ZOOM)
    zoom = (strength * (high + low) + zoom * (high - low)) / 2
    across, down = (-zoom + STRETCH * stretch).exp(), (-zoom - STRETCH * stretch).exp()
    cos, sin = (TURN * turn**3).cos(), (TURN * turn**3).sin()
    matrix = [across * cos, -down * sin, x * (1 - across), across * sin, down * cos, y * (1 - down)]
    theta = torch.stack(matrix, 1).view(-1, 2, 3)

    def sample(planes: Tensor, size: int, mode: str) -> Tensor:
        points = F.pad(2 * centres(1, 1, image.device, size) - 1, [0, 1], value=1.0)
        grid = (points[:, None] * theta[:, None]).sum(3).view(-1, size, size, 2)
        return F.grid_sample(planes, grid, mode, align_corners=False)

    return sample(image, side, "bilinear"), Labels(
        *sample(torch.stack(labels, 1).float(), fine, "nearest").long().unbind(1)
    )


def _sums(ids: Tensor, values: Tensor) -> Tensor:
    """The sum of `values` over the segment of each element of `ids`."""
    flat = ids.flatten(1)
    return values.new_zeros(len(ids), IDS).scatter_add_(1, flat, values.flatten(1)).gather(1, flat).view_as(ids)


def _area(ids: Tensor) -> Tensor:
    return _sums(ids, torch.ones_like(ids, dtype=torch.float32))


def hide(labels: Labels, hole: Tensor) -> Labels:
    """Make void the things that `hole` [N, 1, S, S] covers."""
    seen = 1 - F.interpolate(hole, labels.ids.shape[1:], mode="nearest-exact")[:, 0]
    hidden = (_sums(labels.ids, seen) < VISIBLE * _area(labels.ids)) & (labels.ids > 0) & (labels.classes <= THINGS)
    return Labels(*(x.masked_fill(hidden, 0) for x in labels))


def _owners(labels: Labels) -> tuple[Labels, Tensor]:
    """Each cell's labels [N, T] and their share of it. A small segment gets a cell with less than half."""
    area = _area(labels.ids).masked_fill(labels.ids == 0, labels.ids[0].numel() / 4)
    ids, classes, area = map(by_cell, (*labels, area))
    key = ids * 256 + classes
    share = (key[..., None] == key[..., None, :]).sum(3) / FINE**2
    best = (share * area**-0.2).argmax(2, keepdim=True)
    ids, classes, share = (x.gather(2, best)[..., 0] for x in (ids, classes, share))
    return Labels(ids, classes), share


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp_min(1e-6)


def _pick(x: Tensor, cells: Tensor) -> Tensor:
    return x.gather(1, cells[..., None].expand(-1, -1, x.shape[2]))


def segmenter_losses(prediction: Prediction, labels: Labels) -> dict[str, Tensor]:
    """The terms of the loss, to be summed, for labels at the size of the shared feature map."""
    owners, share = _owners(labels)
    cells = _area(owners.ids).masked_fill(owners.ids == 0, share.shape[1] / 4)
    logs = prediction.classes.log_softmax(3)
    index = (owners.classes - 1).clamp(0, logs.shape[3] - 1)[..., None, None].expand(-1, -1, 2, 1)
    right = torch.where(
        owners.classes[..., None] == BACKGROUND, logs[..., THINGS:].logsumexp(3), logs.gather(3, index)[..., 0]
    )
    # Small segments and the batch's rare classes weigh more.
    weights = (owners.classes > 0) * share * cells**-0.4
    commonness = _sums(owners.classes.view(1, -1), weights.view(1, -1)).view_as(weights)
    terms = {"classes": _mean(-right.mean(2), weights * (commonness + 1) ** -0.3)}

    # The cells of small segments are drawn more often, and those of things more often than those of stuff.
    odds = (owners.ids > 0) * share * cells**-0.65 * (1 + (owners.classes <= THINGS))
    steps = (torch.arange(KERNELS, device=odds.device) + torch.rand_like(odds[:, :1])) / KERNELS
    running = odds.cumsum(1)
    drawn = torch.searchsorted(running, steps * running[:, -1:]).clamp_max(odds.shape[1] - 1)
    ids, classes = (x.gather(1, drawn) for x in owners)
    weights = (ids > 0) * running[:, -1:].sqrt()

    target = (labels.ids.flatten(1)[:, None] == ids[..., None]).float()
    known = ((labels.ids > 0) | (labels.classes == BACKGROUND)).flatten(1)[:, None].float()
    logits = prediction.masks(_pick(prediction.kernels, drawn))
    area, mask = target.sum(2).clamp_min(1), logits.sigmoid() * known
    entropy = F.binary_cross_entropy_with_logits(logits, target, known, reduction="none").sum(2)
    common, both = (mask * target).sum(2), mask.sum(2) + area
    terms["masks"] = _mean(2 * (1 - 2 * common / both) + entropy * (area * target.shape[2]).rsqrt(), weights)

    overlap = (common / (both - common)).detach().clamp(0, 1)
    expected = prediction.quality.gather(1, drawn)
    terms["quality"] = _mean(F.binary_cross_entropy_with_logits(expected, overlap, reduction="none"), weights) / 2

    places = prediction.places[0, :, 2:].detach()
    centre, square = (target @ torch.cat([places, places.square()], 1) / area[..., None]).split(2, 2)
    size = ((square - centre.square()).clamp_min(0) + 0.05).sqrt()
    guess, log_size = _pick(prediction.boxes, drawn).split(2, 2)
    error = ((guess - centre).abs() / (size + 0.25) + (log_size - size.log()).abs()).mean(2)
    terms["boxes"] = _mean(error, weights * (classes <= THINGS)) / 2
    return terms
