"""The networks' configurations. This module does not import torch."""

from dataclasses import dataclass
from typing import Any, ClassVar

GUIDE_KINDS = ("none", "panoptic", "semantic", "instance-edge", "edge")


@dataclass(frozen=True)
class GeneratorConfig:
    """The architecture of a cascaded-modulation generator."""

    size: int = 512
    """The working size in pixels. The network takes any size, and is at its best near this one."""
    widths: tuple[int, ...] = (48, 96, 192, 384, 384, 384, 384, 384)
    """Channels at each scale, from the finest; each scale is half the one before."""
    spectral: tuple[int, ...] = (16, 48, 96, 192, 192, 192, 192, 192)
    """How many of those channels take the encoder's Fourier path."""
    code: int = 768
    """Width of the global code s."""
    latent: int = 512
    """Width of the latent z and of the mapping network."""
    mapping_layers: int = 8
    embedding: int = 16
    """Width of the guide's class embedding."""
    patch: int = 1
    """Side of the square of pixels that one position of the finest scale stands for: 1 or 2."""
    prefill: bool = False
    """Start from a smooth interpolation of the hole, and predict the difference."""
    guides: tuple[str, ...] = GUIDE_KINDS
    """The kinds of guide that the weights were trained for."""

    def __post_init__(self) -> None:
        counts = (self.size, self.code, self.latent, self.embedding, *self.widths)
        if min(counts) < 1 or self.mapping_layers < 0:
            raise ValueError("size, code, latent, embedding and widths must be positive")
        if not 2 <= len(self.widths) <= 10 or len(self.spectral) != len(self.widths):
            raise ValueError("widths and spectral must list the same 2 to 10 scales")
        if not all(2 <= s < w for s, w in zip(self.spectral, self.widths, strict=True)):
            raise ValueError("each spectral count must be at least 2, and less than its width")
        if self.patch not in (1, 2):
            raise ValueError(f"patch must be 1 or 2, got {self.patch}")

    @property
    def multiple(self) -> int:
        """Inputs are padded to a multiple of this."""
        return self.patch << (len(self.widths) - 1)


@dataclass(frozen=True)
class GatedConfig:
    """The architecture of a gated-convolution generator."""

    size: int = 256
    """The working size in pixels."""
    width: int = 24
    """Channels at full resolution. The coarser scales have twice and four times as many."""
    guides: tuple[str, ...] = ("none",)

    latent: ClassVar[int] = 1
    """The network is deterministic. It takes a latent, and ignores it, so that runtimes treat all networks alike."""
    multiple: ClassVar[int] = 8

    def __post_init__(self) -> None:
        if self.size < 1 or self.width < 2:
            raise ValueError("size must be positive, and width at least 2")
        if self.guides != ("none",):
            raise ValueError("the gated network takes no guide")


@dataclass(frozen=True)
class SegmenterConfig:
    """The architecture of a panoptic head, and the backbone that it reads."""

    size: int = 336
    """An image is resized to about this many pixels squared, keeping its shape."""
    backbone: str = "facebook/dinov2-small"
    """A DINOv2 model, by Hugging Face id or folder."""
    features: int = 384
    """The backbone's width."""
    width: int = 192
    blocks: int = 6
    kernel: int = 48
    """Channels of the shared feature map."""

    def __post_init__(self) -> None:
        if min(self.size, self.features, self.width, self.blocks, self.kernel) < 1:
            raise ValueError("size, features, width, blocks and kernel must be positive")


GENERATORS: dict[str, Any] = {
    "paper": GeneratorConfig(),
    "compact": GeneratorConfig(
        size=256,
        widths=(32, 48, 96, 128, 128),
        spectral=(16, 16, 32, 64, 64),
        code=128,
        latent=64,
        mapping_layers=2,
        embedding=8,
        patch=2,
        prefill=True,
    ),
    "gated": GatedConfig(),
}
