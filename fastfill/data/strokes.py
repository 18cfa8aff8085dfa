"""Brush strokes and boxes, drawn for a whole batch at once.

A box, and a line segment with round ends, is convex, so it meets each pixel row in one span. Marking where spans
open and close and summing along the row draws any number of shapes, at a cost per row instead of per pixel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastfill.data.plan import uniforms


@dataclass(frozen=True)
class Style:
    """A published mask recipe. Ranges include both ends, and lengths are pixels of a square of side `frame`."""

    frame: int
    strokes: tuple[int, int]
    segments: tuple[int, int]
    width: tuple[int, int]
    boxes: tuple[tuple[int, float], ...] = ()  # (the maximum count, their longest side as a fraction of the frame)
    flip: bool = False


COMODGAN = Style(512, (0, 19), (4, 17), (12, 47), boxes=((9, 0.5), (4, 1.0)), flip=True)
COMODGAN_BOXES = Style(512, (0, 0), (4, 17), (12, 47), boxes=COMODGAN.boxes)
DEEPFILL = Style(256, (1, 3), (4, 11), (12, 39))


def draw(style: Style, streams: Sequence[np.random.Generator], size: int, device: torch.device) -> Tensor:
    """Draw a random mask from each stream, as bool [N, size, size]."""
    return rasterize(*_segments(style, streams), *_boxes(style, streams), len(streams), size, device)


def _integers(uniform: np.ndarray, low: int, high: int) -> np.ndarray:
    return low + np.floor(uniform * (high - low + 1))


def _segments(style: Style, streams: Sequence[np.random.Generator]) -> tuple[np.ndarray, np.ndarray]:
    """Return [K, 5] of x0, y0, x1, y1, radius as fractions of the frame, and the sample that owns each."""
    strokes, segments, frame = style.strokes[1], style.segments[1], style.frame
    count, flip_x, flip_y = uniforms(streams, 3, 1).transpose(1, 0, 2)
    below, above, x, y, length, width = uniforms(streams, 6, strokes).transpose(1, 0, 2)
    angles = uniforms(streams, segments, strokes).transpose(1, 0, 2)
    normal = np.stack([stream.standard_normal((segments, strokes)) for stream in streams], 1)

    mean = frame * math.sqrt(2) / 8
    heading = 2 * math.pi / 5 + 2 * math.pi / 15 * (angles * (below + above) - below)
    heading[::2] *= -1
    steps = np.stack([np.cos(heading), np.sin(heading)], -1) * (mean + mean // 2 * normal).clip(0, 2 * mean)[..., None]
    path = [np.floor(np.stack([x, y], -1) * frame)]
    for step in steps:
        path.append(np.floor(np.minimum(np.maximum(path[-1] + step, 0), frame)))
    points = (np.stack(path) + 0.5) / frame  # [segments + 1, N, strokes, 2]
    if style.flip:
        points = np.where(np.stack([flip_x, flip_y], -1) < 0.5, 1 - points, points)

    used = np.arange(strokes) < _integers(count, *style.strokes)
    step, owner, stroke = np.nonzero(used & (np.arange(segments)[:, None, None] < _integers(length, *style.segments)))
    radius = _integers(width, *style.width)[owner, stroke] / (2 * frame)
    return np.column_stack([points[step, owner, stroke], points[step + 1, owner, stroke], radius]), owner


def _boxes(style: Style, streams: Sequence[np.random.Generator]) -> tuple[np.ndarray, np.ndarray]:
    """Return [K, 4] of x0, y0, x1, y1 as fractions of the frame, and the sample that owns each."""
    boxes, owners = [np.empty((0, 4))], [np.empty(0, np.int64)]
    for max_boxes, longest in style.boxes:
        owner, box = np.nonzero(np.arange(max_boxes) < _integers(uniforms(streams, 1), 0, max_boxes))
        centre, side = uniforms(streams, max_boxes, 2, 2)[owner, box].transpose(1, 0, 2)
        boxes.append(np.hstack([centre - side * longest / 2, centre + side * longest / 2]))
        owners.append(owner)
    return np.concatenate(boxes), np.concatenate(owners)


def rasterize(
    segments: np.ndarray,
    segment_owners: np.ndarray,
    boxes: np.ndarray,
    box_owners: np.ndarray,
    count: int,
    size: int,
    device: torch.device,
) -> Tensor:
    """Return bool [count, size, size], true where a pixel's centre lies in one of its sample's shapes."""

    def columns(shapes: np.ndarray) -> Tensor:
        return torch.from_numpy((shapes.T * size).astype(np.float32)).to(device)[..., None]

    rows = torch.arange(size, device=device)
    y = rows + 0.5

    x0, y0, x1, y1, radius = columns(segments)
    dx, dy = x1 - x0, torch.where(y1 == y0, 1e-6, y1 - y0)
    lean = radius * dx * dy.sign() / (dx * dx + dy * dy).sqrt()
    below, ends = y - y0, []
    for side in (-1, 1):  # of the discs along the segment, the one at t reaches furthest to this side on each row
        t = ((below + side * lean) / dy).clamp_(0, 1)
        reach = radius * radius - (below - t * dy).square_()
        ends.append((x0 + t * dx + side * reach.clamp_min(0).sqrt_()) * (reach > 0))
    left, top, right, bottom = columns(boxes)
    inside = (y >= top) & (y < bottom)

    owners = torch.from_numpy(np.concatenate([segment_owners, box_owners])).to(device)
    starts = (owners[:, None] * size + rows) * (size + 1)
    marks = torch.zeros(count * size * (size + 1), dtype=torch.int16, device=device)
    for mark, spans in ((1, (ends[0], left * inside)), (-1, (ends[1], right * inside))):
        index = torch.cat(spans).add_(0.5).clamp_(0, size).long().add_(starts).flatten()
        marks.scatter_add_(0, index, marks.new_full((1,), mark).expand_as(index))
    return marks.view(count, size, size + 1).cumsum(2, dtype=torch.int16)[..., :size].bool()
