"""Scores that compare one fill with its real image, and so mean something on a handful of images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.errors import InputError
from fastfill.metrics.config import DINO
from fastfill.metrics.features import HubNetwork


class HoleScores:
    """Computes scores inside the hole, one per image.

    - distance: 1 - cosine between the patch tokens of fill and real image, each weighted by its fraction of hole.
    - texture: the fill's mean gradient magnitude over the real image's; under 1 is blurry, over 1 noisy.
    - psnr: in dB, at most 100.
    """

    def __init__(self, device: torch.device | str = "cpu", network: str = DINO) -> None:
        self.device, self.network = device, HubNetwork(network, device)
        patch = getattr(self.network.model.config, "patch_size", None)
        if not isinstance(patch, int) or hasattr(self.network.model.config, "depths"):  # a pyramid merges its patches
            raise InputError(f"the hole distance needs a plain vision transformer such as {DINO}, not {network}")
        self._side = 224 // patch

    @torch.no_grad()
    def __call__(self, fill: Tensor, real: Tensor, hole: Tensor) -> dict[str, Tensor]:
        """Return each score, as [N].

        `fill` is [N, 3, H, W] in [-1, 1], `real` is the same or one image for all, and `hole` is [N, 1, H, W].
        """
        fill, real, hole = (x.to(self.device, torch.float32) for x in (fill.clamp(-1, 1), real, hole))
        side = self._side
        tokens = [self.network.outputs(x).last_hidden_state[:, -side * side :] for x in (fill, real)]
        distance = 1 - F.cosine_similarity(tokens[0], tokens[1], dim=2)
        floor = 0.1 / 127.5  # a tenth of a grey level: a flat fill of a flat hole scores 1, not 0 / 0
        detail = [_mean(_gradient(x), hole[..., :-1, :-1]) + floor for x in (fill, real)]
        error = _mean((fill - real).square().mean(1), hole)
        return {
            "distance": _mean(distance, F.adaptive_avg_pool2d(hole, side)),
            "texture": detail[0] / detail[1],
            "psnr": -10 * (error / 4).clamp_min(1e-10).log10(),
        }


def _gradient(images: Tensor) -> Tensor:
    grey = images.mean(1)
    return torch.hypot(grey[:, 1:, :-1] - grey[:, :-1, :-1], grey[:, :-1, 1:] - grey[:, :-1, :-1])


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values.flatten(1) * weights.flatten(1)).sum(1) / weights.flatten(1).sum(1).clamp_min(1e-12)
