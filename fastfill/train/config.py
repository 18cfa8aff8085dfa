"""Everything that defines a training run, and the presets. docs/train.md describes each setting."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from fastfill.data.plan import DataConfig
from fastfill.errors import InputError
from fastfill.models.config import GENERATORS, GatedConfig, GeneratorConfig, SegmenterConfig

PAPER_DISCRIMINATORS = ("image", "object", "semantic", "semantic_object")
PATCH_DISCRIMINATORS = ("projected", "patch", "sn_patch")
SECTIONS = {
    "cmgan": ("generator", "loss", "discriminator", "ablation"),
    "gated": ("gated", "loss", "discriminator"),
    "segmenter": ("segmenter", "augment"),
}
"""The settings that only some networks have. The first is the network's own configuration."""
_ALL_GUIDES = {"none": 0.3, "panoptic": 0.3, "semantic": 0.15, "instance-edge": 0.1, "edge": 0.15}


def _check(section: Any, prefix: str, **minimum: float) -> None:
    """Every number in `section` must be finite, and at least 0 or what `minimum` says."""
    for name in (f.name for f in fields(section)):
        value, low = getattr(section, name), minimum.get(name, 0)
        numbers = value if isinstance(value, tuple) else [value]
        if not all(low <= x < math.inf for x in numbers if isinstance(x, int | float)):
            raise InputError(f"{prefix}{name} must be finite and at least {low}, got {value}")


@dataclass(frozen=True)
class LossConfig:
    """Weights in the generator's loss. A term of weight 0 is not computed, and its network is not built."""

    image: float = 1.0
    object: float = 1.0
    semantic: float = 1.0
    semantic_object: float = 1.0
    projected: float = 0.0
    patch: float = 0.0
    sn_patch: float = 0.0
    matching: float = 0.0
    perceptual: tuple[float, ...] = (10.0, 10.0, 10.0, 10.0)  # one for each stage
    pixel: float = 0.0
    stages: float = 0.0  # L1 on the gated network's coarse and refined images, outside the hole too
    tokens: float = 0.0  # cosine distance of discriminator.backbone's patch tokens, which `projected` then takes too
    backbone: str = "openmmlab/upernet-convnext-tiny"
    r1: float = 10.0
    r1_every: int = 16  # steps
    warmup: int = 0  # images over which the discriminators' terms rise from 0
    hole_floor: float = 1.0  # per-pixel terms are divided by the hole's fraction of the image, but by no less than this
    shift: int = 0  # per-pixel terms see the image rolled by up to this many pixels

    def __post_init__(self) -> None:
        _check(self, "loss.", r1_every=1, hole_floor=0.001)
        if self.matching and not (self.projected or self.patch):
            raise InputError("loss.matching needs loss.projected or loss.patch, whose features it matches")
        if not (self.discriminators or self.pixel or self.stages or self.tokens or any(self.perceptual)):
            raise InputError("no loss is left to train with; give one a weight, or use labelled data for object terms")

    @property
    def discriminators(self) -> list[str]:
        return [name for name in PAPER_DISCRIMINATORS + PATCH_DISCRIMINATORS if getattr(self, name)]


@dataclass(frozen=True)
class DiscriminatorConfig:
    """The discriminators' widths, input sizes and frozen backbone."""

    width: int = 64
    max_width: int = 512
    embedding: int = 16
    object_size: int = 224
    semantic_size: int = 224
    backbone: str = "openai/clip-vit-base-patch32"
    projected_stages: int = 3
    projected_width: int = 48
    patch_width: int = 16
    sn_patch_width: int = 64

    def __post_init__(self) -> None:
        _check(self, "discriminator.", **{f.name: 8 if f.name.endswith("size") else 1 for f in fields(self)})


@dataclass(frozen=True)
class AugmentConfig:
    """The augmentation of a segmenter's samples, beyond that of `DataConfig`."""

    holes: float = 0.35  # the fraction of samples that keep their hole
    paste: float = 0.3  # the fraction that get things from another sample
    warp: float = 1.0  # strength of the random zoom, stretch and rotation
    dropout: float = 0.2  # the fraction of the backbone's channels that are dropped

    def __post_init__(self) -> None:
        _check(self, "augment.")
        if max(self.holes, self.paste, self.warp) > 1 or self.dropout >= 1:
            raise InputError("augment.holes, paste and warp must be at most 1, and augment.dropout under 1")


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimisers, their learning-rate schedule and the EMA of the generator."""

    muon: bool = False  # for the generator's convolutions, in place of Adam
    muon_decay: float = 0.0  # each step shrinks those convolutions by this fraction of the learning rate
    rate: float = 0.001
    discriminator_rate: float = 0.001
    fine_tune: float = 1.0  # multiplies the generator's learning rate when it starts from `init`
    betas: tuple[float, float] = (0.0, 0.99)
    warmup: int = 0  # images
    decay: float = 0.0  # the last fraction of the budget, over which the learning rates fall linearly to 0
    ema: int = 10_000  # half-life in images
    ema_ramp: float = 0.05  # the half-life is at most this fraction of the images seen; 0 turns the ramp off

    def __post_init__(self) -> None:
        _check(self, "optimizer.")
        if max(self.betas) >= 1 or self.decay > 1:
            raise InputError("optimizer.betas must be under 1, and optimizer.decay at most 1")


@dataclass(frozen=True)
class ValidationConfig:
    """The validation that runs at each checkpoint."""

    images: int = 256  # 0 turns validation off
    backbone: str = "facebook/dinov2-small"
    tolerance: float = 0.25  # a hole distance this fraction above the best one counts as divergence

    def __post_init__(self) -> None:
        _check(self, "validation.")


@dataclass(frozen=True)
class TrainConfig:
    """Every setting of a run. The defaults are the `paper` preset, and intervals count images."""

    network: str = "cmgan"  # a key of `SECTIONS`; the preset decides it
    images: int = 25_000_000  # 0 is no limit
    minutes: float = 0.0  # 0 is no limit
    batch: int = 32  # over all processes
    micro_batch: int = 4  # the most images in one forward pass of one process; 0 is no limit
    seed: int = 0
    init: str = ""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    save_every: int = 100_000
    log_every: int = 4_000
    generator: GeneratorConfig = GENERATORS["paper"]
    gated: GatedConfig = GENERATORS["gated"]
    segmenter: SegmenterConfig = SegmenterConfig()  # noqa: RUF009
    augment: AugmentConfig = AugmentConfig()
    data: DataConfig = field(default_factory=lambda: DataConfig(guides=_ALL_GUIDES, workers=4))
    loss: LossConfig = LossConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    validation: ValidationConfig = ValidationConfig()

    def __post_init__(self) -> None:
        if self.network not in SECTIONS:
            raise InputError(f"network must be one of {', '.join(SECTIONS)}, got {self.network!r}")
        _check(self, "", batch=1, save_every=1, log_every=1)
        if not (self.images or self.minutes):
            raise InputError("a run needs a budget: set images or minutes")
        if self.loss.stages and self.network != "gated":
            raise InputError("loss.stages is for the gated preset, whose network has two stages; see loss.pixel")

    @property
    def section(self) -> str:
        """The name of the setting that holds the network's configuration."""
        return SECTIONS[self.network][0]

    @property
    def architecture(self) -> Any:
        return getattr(self, self.section)


PRESETS = {
    "paper": TrainConfig(),
    "compact": TrainConfig(
        images=10_000,
        batch=8,
        micro_batch=0,
        save_every=2_000,
        log_every=200,
        generator=GENERATORS["compact"],
        data=DataConfig(
            size=128,
            masks={"comodgan": 0.3, "brush": 0.4, "object-aware": 0.3},
            guides={**_ALL_GUIDES, "none": 1.0},
            crop=(0.4, 1.0),
        ),
        loss=LossConfig(
            image=0.02,
            object=0.02,
            semantic=0.02,
            semantic_object=0.02,
            projected=0.1,
            patch=0.05,
            perceptual=(1.0, 1.5, 2.0),
            pixel=1.0,
            backbone="microsoft/resnet-18",
            r1=1.0,
            warmup=2_000,
            hole_floor=0.15,
            shift=16,
        ),
        discriminator=DiscriminatorConfig(
            width=16, max_width=64, embedding=4, object_size=56, semantic_size=56, backbone="facebook/dinov2-small"
        ),
        optimizer=OptimizerConfig(
            rate=0.008, discriminator_rate=0.004, fine_tune=0.25, betas=(0.5, 0.99), warmup=400, decay=0.5, ema=2_000
        ),
        validation=ValidationConfig(images=32),
    ),
    "gated": TrainConfig(
        network="gated",
        images=1_000_000,
        batch=16,
        micro_batch=8,
        save_every=16_000,
        log_every=800,
        data=DataConfig(size=256, masks={"brush": 0.5, "gap": 0.5}, crop=(0.25, 1.0)),
        loss=LossConfig(image=0, object=0, semantic=0, semantic_object=0, sn_patch=1.0, perceptual=(), stages=1.0),
        optimizer=OptimizerConfig(rate=0.0001, discriminator_rate=0.0001, betas=(0.5, 0.999), ema=0),
        validation=ValidationConfig(images=32),
    ),
    "segmenter": TrainConfig(
        network="segmenter",
        images=10_000,
        batch=8,
        micro_batch=0,
        save_every=2_000,
        log_every=200,
        data=DataConfig(size=336, masks={"comodgan": 0.3, "object-shaped": 0.5, "brush": 0.2}, jitter=0.25),
        optimizer=OptimizerConfig(
            muon=True, muon_decay=0.5, rate=0.002, fine_tune=0.25, betas=(0.9, 0.99), warmup=160, decay=0.6, ema=1_000
        ),
        validation=ValidationConfig(images=64),
    ),
}

ABLATIONS = {
    "adversarial": ("image",),
    "perceptual": ("image", "perceptual"),
    "object": ("image", "perceptual", "object"),
    "semantic": ("image", "perceptual", "semantic"),
    "full": ("perceptual", *PAPER_DISCRIMINATORS),
}
"""The rows of the paper's ablation, each with the terms of the loss that it keeps."""

ADJUSTABLE = (
    *("images", "minutes", "save_every", "log_every", "micro_batch"),
    *("data.loader", "data.workers", "data.cache_mb"),
)
"""The settings that may change when a run resumes."""
