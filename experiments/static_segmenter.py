"""A foreground segmenter small enough to train in half a minute on one core, for experiments/static.py."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill import ops
from fastfill.models.layers import Conv
from fastfill.paste.static.footage import MOVING, UNKNOWN

WIDTHS = (16, 32, 32)
CROP, BATCH, LEARNING_RATE = 48, 16, 0.05
THRESHOLD = 0.7  # above a half, because nothing in the gap teaches it where an object ends


class Segmenter(nn.Module):
    """A U-Net on 2x2 patches. As in the paper, it sees one frame and no background model."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = Conv(12, WIDTHS[0], 3)
        self.downs = nn.ModuleList(
            nn.Sequential(Conv(fine, coarse, 3, down=2), Conv(coarse, coarse, 3)) for fine, coarse in pairwise(WIDTHS)
        )
        self.narrows = nn.ModuleList(Conv(coarse, fine, 3) for fine, coarse in pairwise(WIDTHS))
        self.last, self.head = Conv(WIDTHS[0], WIDTHS[0], 3), Conv(WIDTHS[0], 4, 1, act=ops.LINEAR)

    def forward(self, frame: Tensor) -> Tensor:
        maps = [self.stem(F.pixel_unshuffle(frame, 2))]
        for down in self.downs:
            maps.append(down(maps[-1]))
        x = maps.pop()
        for narrow in reversed(self.narrows):
            x = maps.pop() + ops.upsample2d(narrow(x))
        return F.pixel_shuffle(self.head(self.last(x)), 2)[:, 0]

    @torch.no_grad()
    def segment(self, frame: np.ndarray) -> np.ndarray:
        height, width = frame.shape[:2]
        padded = F.pad(_scaled(np.stack([frame])), [0, -width % 8, 0, -height % 8], "replicate")
        return self(padded)[0, :height, :width].sigmoid().numpy() > THRESHOLD


def _scaled(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def _augmented(frame: Tensor) -> Tensor:
    """Add what a real frame has and a median lacks: changing light, and noise both blotchy and fine."""
    n = len(frame)

    def field(channels: int, cell: int, most: float) -> Tensor:
        coarse = torch.randn(n, channels, CROP // cell, CROP // cell) * torch.rand(n, 1, 1, 1) * most
        return F.interpolate(coarse, CROP, mode="bilinear")

    return (frame + 1) * (1 + field(1, 16, 0.15)) - 1 + field(3, 4, 0.08) + field(1, 1, 0.05)


def train(frames: np.ndarray, labels: np.ndarray, steps: int, seed: int) -> Segmenter:
    """Fit a segmenter to uint8 frames [N, H, W, 3] and CDnet's labels. Half of the crops are centred on a seam."""
    torch.manual_seed(seed)
    random, network = np.random.default_rng(seed), Segmenter()
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, (0.9, 0.99), fused=True)
    outlines = np.argwhere(labels == UNKNOWN)
    for step in range(steps):
        centres = random.integers(labels.shape, size=(BATCH, 3))
        centres[::2] = outlines[random.integers(len(outlines), size=BATCH // 2)]
        corners = (centres[:, 1:] - CROP // 2).clip(0, np.subtract(labels.shape[1:], CROP))
        crops = [np.s_[n, y : y + CROP, x : x + CROP] for n, (y, x) in zip(centres[:, 0], corners, strict=True)]
        truth = torch.from_numpy(np.stack([labels[crop] for crop in crops]))
        logits = network(_augmented(_scaled(np.stack([frames[crop] for crop in crops]))))
        F.binary_cross_entropy_with_logits(logits, (truth == MOVING).float(), (truth != UNKNOWN).float()).backward()
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 20, 1, 2 * (1 - step / steps))
        optimizer.step()
        optimizer.zero_grad()
    return network
