"""The discriminators' inputs, and every term of the loss. Each term is a mean over the images of a batch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill import ops
from fastfill.data.loader import Batch
from fastfill.models import discriminators as networks
from fastfill.models.backbones import Pyramid, Transformer
from fastfill.models.discriminators import DiscriminatorOutput, View
from fastfill.ops.checks import no_autocast
from fastfill.train.config import TrainConfig

LEVELS = {
    "image": "frame",
    "semantic": "frame",
    "object": "crop",
    "semantic_object": "crop",
    "projected": "patches",
    "patch": "patches",
    "sn_patch": "patches",
}
"""The view that each discriminator takes: the whole image, the crop of one object, or the image as patches."""


class Backbones(nn.Module):
    """The frozen networks that the configured terms need."""

    def __init__(self, config: TrainConfig) -> None:
        super().__init__()
        loss, sizes = config.loss, config.discriminator
        stages = max((i + 1 for i, weight in enumerate(loss.perceptual) if weight), default=0)
        stages = max(stages, sizes.projected_stages if loss.projected else 0)
        self.pyramid = Pyramid(loss.backbone, stages) if stages else None
        wanted = loss.semantic or loss.semantic_object or loss.tokens
        self.token = Transformer(sizes.backbone, sizes.semantic_size) if wanted else None


def build_discriminator(name: str, config: TrainConfig, backbones: Backbones) -> nn.Module:
    """Build the discriminator `name`, one of `LEVELS`, at the configured sizes."""
    d, masks = config.discriminator, 2 if LEVELS[name] == "crop" else 1
    if name in ("image", "object"):
        size = d.object_size if name == "object" else config.data.size
        return networks.ResidualDiscriminator(size, masks, d.width, d.max_width, d.embedding)
    if name == "patch":
        return networks.PatchDiscriminator(d.patch_width)
    if name == "sn_patch":
        return networks.SNPatchDiscriminator(d.sn_patch_width)
    if name == "projected":
        assert backbones.pyramid is not None
        tokens = backbones.token.map_widths if backbones.token and config.loss.tokens else []
        widths = backbones.pyramid.widths[: d.projected_stages] + tokens
        return networks.ProjectedDiscriminator(widths, d.projected_width)
    assert backbones.token is not None
    return networks.SemanticDiscriminator(
        d.semantic_size, masks, d.width, d.max_width, d.embedding, backbones.token.width
    )


class Losses:
    """Computes the terms for one batch. `shift` (rows, columns) rolls the image under the per-pixel terms.

    A strided network is blind to some patterns that repeat with its stride, and a generator that always meets
    it in the same phase learns to draw them as grids.
    """

    def __init__(self, config: TrainConfig, backbones: Backbones, batch: Batch, shift: Tensor) -> None:
        self.config, self.backbones, self.batch, self.shift = config.loss, backbones, batch, shift
        self.levels = {LEVELS[name] for name in self.config.discriminators}
        self.hole = self._rolled(batch.hole)
        self._hole_weight = 1 / batch.hole.mean((1, 2, 3)).clamp_min(self.config.hole_floor)
        self._hole_fractions: dict[torch.Size, Tensor] = {}
        if "crop" in self.levels:
            self.size = size = config.discriminator.object_size
            self.crop_masks = ops.crop_nearest(torch.cat([batch.hole, batch.instance], 1), batch.boxes, size)
            self.crop_guide = ops.crop_nearest(batch.guide, batch.boxes, size)

    def _rolled(self, x: Tensor) -> Tensor:
        for axis, shift in zip((2, 3), self.shift, strict=True) if self.config.shift else ():
            x = x.index_select(axis, (torch.arange(x.shape[axis], device=x.device) - shift) % x.shape[axis])
        return x

    def _view(self, level: str, image: Tensor) -> View:
        if level == "frame":
            return View(image, self.batch.hole, self.batch.guide)
        return View(ops.crop_resize(image, self.batch.boxes, self.size), self.crop_masks, self.crop_guide)

    def views(self, image: Tensor) -> dict[str, View]:
        """Return the view of `image` [N, 3, S, S] at each level, with the backbones' features, for all terms to use."""
        views = {level: self._view(level, image) for level in sorted(self.levels - {"patches"})}
        transformer = self.backbones.token
        levels = [LEVELS[name] for name in ("semantic", "semantic_object") if getattr(self.config, name)]
        if transformer and levels:
            for level, token in zip(levels, transformer(*(views[k].image for k in levels)), strict=True):
                views[level] = views[level]._replace(features=[token])
        image = self._rolled(image)
        maps = self.backbones.pyramid(image) if self.backbones.pyramid else []
        tokens = transformer.maps(image) if transformer and self.config.tokens else []
        return views | {"patches": View(image, self.hole, features=maps, tokens=tokens)}

    def _pixel_mean(self, values: Tensor) -> Tensor:
        return (values.mean((1, 2, 3), dtype=torch.float32) * self._hole_weight).mean()

    def mean(self, level: str, values: list[Tensor]) -> Tensor:
        """Average values at a discriminator's logits.

        A patch counts by its fraction of hole, so nothing outside the hole is called fake, and an image without
        an object does not count at that level.
        """
        if level == "patches":
            return torch.stack([self._pixel_mean(v * self._hole_fraction(v.shape[2:])) for v in values]).mean()
        per_image = values[0].flatten()
        return (per_image * self.batch.has_object if level == "crop" else per_image).mean()

    def _hole_fraction(self, size: torch.Size) -> Tensor:
        if size not in self._hole_fractions:
            self._hole_fractions[size] = F.adaptive_avg_pool2d(self.hole, (size[0], size[1]))
        return self._hole_fractions[size]

    def discriminator_loss(self, level: str, output: DiscriminatorOutput, *, real: bool) -> Tensor:
        """Compute a discriminator's hinge or logistic loss from its `output` on real or on fake images."""
        if output.hinge:
            (logits,) = output.logits
            return F.relu(1 - logits if real else 1 + logits).mean() / 2
        return self.mean(level, [F.softplus(-logits if real else logits) for logits in output.logits])

    def generator_loss(self, level: str, output: DiscriminatorOutput) -> Tensor:
        """Compute the generator's adversarial loss from a discriminator's `output` on fake images."""
        return -output.logits[0].mean() if output.hinge else self.discriminator_loss(level, output, real=True)

    def distance(self, fake: Tensor, real: Tensor) -> Tensor:
        """Compute the L1 distance of two [N, C, H, W] maps, with each image weighted by 1 / its hole's fraction."""
        return self._pixel_mean((fake - real).abs())

    def reconstruction(self, fake: View, real: View) -> dict[str, Tensor]:
        """Compute the weighted pixel, perceptual and token terms."""
        terms = {}
        if self.config.pixel:
            terms["pixel"] = self.config.pixel * self.distance(fake.image, real.image)
        stages = zip(self.config.perceptual, fake.features, real.features, strict=False)
        if distances := [weight * self.distance(a, b) for weight, a, b in stages if weight]:
            terms["perceptual"] = torch.stack(distances).sum()
        # At unit RMS, half the mean square of a difference is 1 - cosine.
        if cosines := [self._pixel_mean((a - b).square()) / 2 for a, b in zip(fake.tokens, real.tokens, strict=True)]:
            terms["tokens"] = self.config.tokens * torch.stack(cosines).mean()
        return terms

    def r1(self, level: str, discriminator: nn.Module, features: list[Tensor]) -> Tensor:
        """Compute ‖M ⊙ ∇D(x)‖² at the real image, through the crop. The backbone's `features` are held constant."""
        image = self.batch.image.detach().requires_grad_()
        (logits,) = discriminator(self._view(level, image)._replace(features=features)).logits
        with no_autocast(image):
            (gradient,) = torch.autograd.grad(logits.sum(), image, create_graph=True)
        penalty = (gradient * self.batch.hole).square().sum((1, 2, 3))
        # The logits join in so that every parameter gets a gradient, which DDP waits for.
        return self.mean(level, [penalty + 0 * logits.flatten()])
