"""A very small one-class detector: a centre heatmap and box sizes, on the last two stages of a frozen ResNet-18."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill.models.backbones import Pyramid

STRIDE, WIDTH = 16, 64
STEPS, BATCH, LEARNING_RATE, WEIGHT_DECAY = 500, 16, 3e-3, 0.05


class Features:
    def __init__(self) -> None:
        self.body = Pyramid("microsoft/resnet-18", 4)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> list[Tensor]:
        """Compute the features of uint8 [N, 3, H, W] images: fp16 [N, h, w, C] at strides 16 and 32."""
        return [each.permute(0, 2, 3, 1).half().contiguous() for each in self.body(images / 127.5 - 1)[2:]]


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine, self.coarse = (nn.Conv2d(channels, WIDTH, 1) for channels in (256, 512))
        self.mix, self.out = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.Conv2d(WIDTH, 5, 1)
        self.out.bias.data = torch.tensor([-3.0, 0, 0, 1, 1.5])

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """Predict [N, 5, h, w]: a centre's logit, its offset in cells, and the logs of the box's sides in cells."""
        fine, coarse = (
            F.rms_norm(each.float(), each.shape[-1:], eps=1e-6).permute(0, 3, 1, 2) for each in (fine, coarse)
        )
        x = self.fine(fine) + F.interpolate(self.coarse(coarse), scale_factor=2, mode="bilinear")
        return self.out(self.mix(F.dropout2d(x.relu(), 0.1, self.training)).relu())

    @torch.no_grad()
    def detect(self, fine: Tensor, coarse: Tensor, most: int = 30) -> tuple[Tensor, Tensor]:
        """Return one image's strongest peaks: x, y, width and height as fractions of the frame, and their scores."""
        out = self(fine, coarse)[0]
        heat, frame = out[:1].sigmoid(), torch.tensor(out.shape[:0:-1])[:, None]
        scores, peaks = (heat * (heat == F.max_pool2d(heat, 3, 1, 1))).flatten().topk(most)
        centres, sides = (_cells(*out.shape[1:]) + out[1:3]).flatten(1)[:, peaks], out[3:].flatten(1)[:, peaks].exp()
        low, high = (((centres + half) / frame).clamp(0, 1) for half in (-sides / 2, sides / 2))
        return torch.cat([low, high - low]).T, scores


def _cells(height: int, width: int) -> Tensor:
    """Return [2, h, w]: the x and y of each cell's middle."""
    return torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")) + 0.5


def _targets(boxes: Tensor, height: int, width: int) -> Tensor:
    """Compute `Head`'s targets, with a heatmap for the logit, from boxes [N, K, 4]. Empty boxes are padding."""
    low, high = (boxes / STRIDE)[..., None, None].split(2, 2)
    sides, offsets = (high - low).clamp(min=0.1), (low + high) / 2 - _cells(height, width)
    heat = (offsets / (sides / 6).clamp(min=0.4)).square().sum(2).mul(-0.5).exp()
    heat = heat / heat.amax((2, 3), keepdim=True) * (high > low).all(2)
    heat, owner = heat.max(1, keepdim=True)
    shapes = torch.cat([offsets, sides.log().expand_as(offsets)], 2)
    return torch.cat([heat, shapes.take_along_dim(owner[:, :, None], 1)[:, 0]], 1)


def train(sets: list[dict[str, Tensor]], seed: int) -> Head:
    """Train a head on sets of "fine", "coarse" and "boxes" of the same placements. More sets add no steps."""
    torch.manual_seed(seed)
    head, count = Head().to(memory_format=torch.channels_last), len(sets[0]["boxes"])
    targets = _targets(sets[0]["boxes"], *sets[0]["fine"].shape[1:3])
    optimizer = torch.optim.AdamW(head.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEPS, pct_start=0.1)
    placements, uniforms = torch.randint(count, (STEPS, BATCH)), torch.rand(STEPS, BATCH)
    for rows, blends in zip(placements, (uniforms * len(sets)).long(), strict=True):
        pairs = list(zip(blends.tolist(), rows.tolist(), strict=True))
        out = head(*(torch.stack([sets[blend][key][row] for blend, row in pairs]) for key in ("fine", "coarse")))
        heat, shapes = targets[rows].split([1, 4], 1)
        misses = F.binary_cross_entropy_with_logits(out[:, :1], heat, reduction="none")
        focal = misses * (out[:, :1].sigmoid() - heat).square()
        offsets, sides = (out[:, 1:] - shapes).abs().split(2, 1)
        errors = offsets / shapes[:, 2:].exp().clamp(min=1) + sides / 2  # both as fractions of the box's sides
        optimizer.zero_grad()
        ((focal.sum() + 0.5 * (errors * heat).sum()) / heat.sum().clamp(min=1)).backward()
        optimizer.step()
        schedule.step()
    return head.eval()
