"""A panoptic head after Panoptic FCN (arXiv 2012.00720), on the patch tokens of a frozen DINOv2.

A *cell* is one of the backbone's patches. Each cell predicts the class of the segment that it lies in, and a kernel
that draws this segment when it is applied to one shared feature map, which is `FINE` times finer than the cells.
Lengths are in cells.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill.errors import InputError
from fastfill.io.categories import NAMES
from fastfill.models.backbones import IMAGENET, Normalise, load_backbone
from fastfill.models.config import SegmenterConfig
from fastfill.ops.checks import no_autocast
from fastfill.ops.prefill import push_pull

FINE = 4
TAPS = 4  # the backbone is read after each quarter of its layers
_DETAIL, _KEY = 32, 16  # channels of the fine image features, and of the upsampler's keys
_HEADS, _HEAD = 4, 32  # attention heads, and the channels of each
_GEOMETRY = (1, 2, 4, 1)  # what follows the weights in a kernel: bias, centre, log inverse radii, falloff


class Prediction(NamedTuple):
    """The head's outputs for N images of T cells and P = FINE² T fine pixels, both row by row. All is fp32."""

    classes: Tensor  # [N, T, 2, 133]: the logits of a linear probe on the backbone, and of the head
    kernels: Tensor  # [N, T, D + 8]
    quality: Tensor  # [N, T]: logit of the overlap that the kernel's mask is expected to have with its segment
    boxes: Tensor  # [N, T, 4]: a thing's centre x, y, and the logs of its standard deviations
    features: Tensor  # [N, P, D]
    places: Tensor  # [N, P, 4]: the centre of the thing that each pixel lies in, and the pixel's own x, y

    def masks(self, kernels: Tensor, pixels: Tensor | slice = slice(None)) -> Tensor:
        """Return the mask logits [N, K, P] of kernels [N, K, D + 8], which may be means of several cells' kernels.

        They fall off with distance from the kernel's centre, which tells like things apart without much training.
        """
        features, places = self.features[:, pixels], self.places[:, pixels]
        weights, bias, centre, sharpness, falloff = kernels.split([features.shape[2], *_GEOMETRY], 2)
        centre, precision = centre.repeat(1, 1, 2), (2 * sharpness).exp()
        distance = torch.baddbmm(
            (precision * centre.square()).sum(2, keepdim=True),
            torch.cat([precision, -2 * precision * centre], 2),
            torch.cat([places.square(), places], 2).mT,
        )
        return torch.baddbmm(bias, weights, features.mT).addcmul(falloff, distance.clamp_min(0).log1p(), value=-1)


def centres(rows: int, columns: int, device: torch.device, per_cell: int = 1) -> Tensor:
    """Return x, y [rows * columns * per_cell², 2] of the centres of the cells, or of their parts."""
    y, x = ((torch.arange(n * per_cell, device=device) + 0.5) / per_cell for n in (rows, columns))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).flatten(0, 1)


def smooth_over(image: Tensor, hole: Tensor) -> Tensor:
    """Interpolate the surrounding colours into the hole, since a pretrained network takes a blank one for an object.

    `image` is [N, 3, H, W] and `hole` [N, 1, H, W].
    """
    height, width = image.shape[2:]
    known, keep = (F.pad(x, [0, -width % 16, 0, -height % 16]) for x in (image * (1 - hole), 1 - hole))
    with no_autocast(image):
        return push_pull(known, keep, 4)[..., :height, :width]


class Tokens(nn.Module):
    """Runs a segmenter's frozen backbone. The model file names the backbone, and does not hold its weights."""

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__()
        name = config.backbone
        self.body = load_backbone(name, "segmenter's backbone", ["dinov2"])
        self.normalise = Normalise(*IMAGENET)
        self.patch: int = self.body.config.patch_size
        if (width := self.body.config.hidden_size) != config.features:
            raise InputError(f"{name} is {width} wide, and segmenter.features is {config.features}")

    @torch.no_grad()
    def forward(self, image: Tensor, hole: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the inputs of `SegmenterHead`, for images [N, 3, H, W] in [-1, 1] whose sides are whole cells."""
        rows, columns = (side // self.patch for side in image.shape[2:])
        image, hole = (image, torch.zeros_like(image[:, :1])) if hole is None else (smooth_over(image, hole), hole)
        layers = self.body(pixel_values=self.normalise(image), output_hidden_states=True).hidden_states
        taps = torch.stack([layers[(len(layers) - 1) * (i + 1) // TAPS][:, 1:] for i in range(TAPS)], 2)
        taps = F.layer_norm(self.body.layernorm(taps), taps.shape[3:])
        # A few channels are twenty times as large as the rest, so take asinh; PyTorch's own is slow on a CPU.
        taps = F.layer_norm(taps.square().add_(1).sqrt_().add_(taps).log_(), taps.shape[3:])
        small = F.interpolate(torch.cat([image, hole], 1), (2 * FINE * rows, 2 * FINE * columns), mode="bilinear")
        return taps.view(len(image), rows, columns, -1).permute(0, 3, 1, 2), small


def _norm(x: Tensor) -> Tensor:
    return F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]).permute(0, 3, 1, 2)


def _rows(x: Tensor) -> Tensor:
    """[N, C, H, W] -> [N, H W, C]"""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _zero_linear(cin: int, cout: int) -> nn.Linear:
    layer = nn.Linear(cin, cout)
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


class _Local(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 5, padding=2, groups=width)
        self.expand, self.reduce = nn.Conv2d(width, 2 * width, 1), nn.Conv2d(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.reduce(F.gelu(self.expand(_norm(x + self.mix(x)))))


class _Peers(nn.Module):
    """Attention among cells that look alike. Each also learns in which direction its peers lie."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.keys, self.values = nn.Conv2d(width, _HEADS * _HEAD, 1), nn.Conv2d(width, _HEADS * (_HEAD - 2), 1)
        self.out = nn.Conv2d(_HEADS * _HEAD, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        (count, _, rows, columns), normal = x.shape, _norm(x)
        keys, values = (_rows(f(normal)).unflatten(2, (_HEADS, -1)).transpose(1, 2) for f in (self.keys, self.values))
        places = centres(rows, columns, x.device)
        places = (places - places.mean(0)).to(values.dtype)
        keys = F.normalize(keys, dim=3).to(values.dtype)
        values = torch.cat([values, places.expand(count, _HEADS, -1, -1)], 3)
        found = F.scaled_dot_product_attention(keys, keys, values, scale=10.0) - F.pad(places, [_HEAD - 2, 0])
        return x + self.out(found.transpose(1, 2).reshape(count, rows, columns, -1).permute(0, 3, 1, 2))


def _around(x: Tensor, rows: int) -> Tensor:
    """[N, T, C] -> [N, T, 9, C]: the 3x3 cells around each."""
    grid = F.pad(x.unflatten(1, (rows, -1)).permute(0, 3, 1, 2), [1, 1, 1, 1], "replicate").permute(0, 2, 3, 1)
    columns = grid.shape[2] - 2
    return torch.stack([grid[:, i : i + rows, j : j + columns] for i in range(3) for j in range(3)], 3).flatten(1, 2)


def by_cell(x: Tensor) -> Tensor:
    """Group fine pixels [N, H, W, ...] by cell, as [N, T, FINE², ...]."""
    return x.unflatten(2, (-1, FINE)).unflatten(1, (-1, FINE)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


class _Upsample(nn.Module):
    """Each fine pixel is a mean of the 3x3 cells around it, weighted by nearness and by how alike they look."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(_DETAIL, _KEY)
        self.key, self.shape = _zero_linear(width, _KEY), _zero_linear(width, FINE**2 * 9)

    def forward(self, values: Tensor, cells: Tensor, detail: Tensor) -> Tensor:
        """[N, T, C] -> [N, H, W, C], given the cells' features [N, T, width] and detail [N, _DETAIL, H, W]."""
        rows = detail.shape[2] // FINE
        queries = self.query(by_cell(detail.permute(0, 2, 3, 1)))
        keys = _around(queries.mean(2) + self.key(cells), rows)
        offsets = centres(1, 1, cells.device, FINE)[:, None] + 1 - centres(3, 3, cells.device)
        logits = self.shape(cells).unflatten(2, (-1, 9)) - 2 * offsets.square().sum(2)
        logits = logits + 2 * queries @ keys.mT - keys.square().sum(3)[:, :, None]
        fine = logits.softmax(3) @ _around(values, rows)
        return fine.unflatten(2, (FINE, FINE)).unflatten(1, (rows, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


class SegmenterHead(nn.Module):
    """Predicts each cell's class and mask kernel, and the feature map that the kernels apply to."""

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__()
        self.config, width, depth = config, config.width, config.kernel
        self.squeeze, self.hidden = nn.Conv2d(TAPS * config.features, width, 1), nn.Conv2d(1, width, 3, padding=1)
        self.trunk = nn.Sequential(*(_Peers(width) if i % 3 == 1 else _Local(width) for i in range(config.blocks)))
        self.probe, self.classify = _zero_linear(2 * config.features, len(NAMES)), _zero_linear(width, len(NAMES))
        self.values, self.weights, self.geometry = (
            nn.Linear(width, depth),
            _zero_linear(width, depth),
            _zero_linear(width, 9),
        )
        self.stem = nn.Sequential(nn.Conv2d(4, _DETAIL, 4, 2, 1), nn.GELU(), nn.Conv2d(_DETAIL, _DETAIL, 3, padding=1))
        self.upsample = _Upsample(width)
        self.refine = nn.Sequential(
            nn.Conv2d(depth + _DETAIL, _DETAIL, 1),
            nn.GELU(),
            nn.Conv2d(_DETAIL, _DETAIL, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(_DETAIL, depth, 1),
        )

    def forward(self, tokens: Tensor, image: Tensor, dropout: float = 0) -> Prediction:
        """Predict from the outputs of `Tokens`: [N, TAPS * features, rows, columns], and the small image and hole."""
        rows, columns = tokens.shape[2:]
        tokens = F.dropout2d(tokens, dropout) if dropout else tokens
        cells = self.squeeze(tokens) + self.hidden(F.avg_pool2d(image[:, 3:], 2 * FINE))
        cells = _rows(_norm(self.trunk(cells))).float()
        detail = self.stem(4 * image.contiguous(memory_format=torch.channels_last))
        probe = self.probe(_rows(tokens[:, -self.probe.in_features :])).float()
        with no_autocast(tokens):  # positions need more than bf16's eight bits
            classes = torch.stack([probe, self.classify(F.dropout(cells, dropout))], 2)
            bias, shift, size, radii, falloff, quality = self.geometry(cells).split([1, 2, 2, 2, 1, 1], 2)
            size = 3 * torch.tanh(size / 3)
            centre = centres(rows, columns, tokens.device) + shift * size.detach().exp()
            values = self.values(cells)
            weights = (values + self.weights(cells)) * self.config.kernel**-0.5
            sharpness = (torch.tanh(radii)[..., None] - size[:, :, None]).flatten(2) - 0.5
            kernels = torch.cat([weights, bias, centre, sharpness, 2 * F.softplus(falloff + 0.5)], 2)
            fine = self.upsample(torch.cat([values, centre], 2), cells, detail.float())
        features, votes = fine[..., :-2].permute(0, 3, 1, 2), fine[..., -2:].flatten(1, 2)
        features = features + self.refine(torch.cat([features.to(detail.dtype), detail], 1))
        places = torch.cat([votes, centres(rows, columns, tokens.device, FINE).expand_as(votes)], 2)
        return Prediction(classes, kernels, quality[..., 0], torch.cat([centre, size], 2), _rows(features), places)
