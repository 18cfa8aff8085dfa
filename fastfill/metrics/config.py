"""The settings of an evaluation. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from fastfill.errors import InputError
from fastfill.models.config import GUIDE_KINDS
from fastfill.paths import PathLike

DINO = "facebook/dinov2-small"
INCEPTION = "inception-2015-12-05"
MASKS = {"comodgan": ("comodgan", 1.0), "object": ("object-shaped", 1.0), "brush": ("brush", 0.2)}
"""Each kind of hole's random mask, and the largest fraction of the image that it covers. Brush holes average 12%."""


@dataclass(frozen=True)
class EvaluateConfig:
    masks: Sequence[str] = tuple(MASKS)
    """The kinds of hole, from `MASKS`. One string may list them with commas."""
    guide: str = "none"
    """The kind of true guide that the model is given."""
    size: int = 512
    """The side to which each image's central square is resized."""
    limit: int | None = None
    """Score this many images, spread over the datasets."""
    seed: int = 0
    """Chooses the holes and the model's noise."""
    features: str = INCEPTION
    """The network for FID, U-IDS and P-IDS: Inception, or a Hugging Face vision model's id or folder."""
    distance_network: str = DINO
    """The vision transformer for the hole distance, by id or folder."""
    photos: PathLike | None = None
    """Where a COCO JSON file's images are, if not beside it."""
    export: PathLike | None = None
    """Score nothing, and write the holed images and their masks to this folder, for another tool to fill."""
    fills: PathLike | None = None
    """Score this folder of another tool's fills of an export, in place of a model."""
    sheet: PathLike | None = None
    """Save a contact sheet of the first cases to this .png or .jpg file."""
    overwrite: bool = False
    """Let an export replace files that fastfill did not write."""

    def __post_init__(self) -> None:
        masks = map(str.strip, self.masks.split(",")) if isinstance(self.masks, str) else self.masks
        object.__setattr__(self, "masks", tuple(dict.fromkeys(masks)))
        if not self.masks:
            raise InputError(f"`masks` must name at least one of {', '.join(MASKS)}")
        for name, kinds in [(self.guide, GUIDE_KINDS), *((name, tuple(MASKS)) for name in self.masks)]:
            if name not in kinds:
                raise InputError(f"{name!r} is not one of {', '.join(kinds)}")
        if not isinstance(self.size, Integral) or not 16 <= self.size <= 4096:
            raise InputError(f"`size` must be a whole number from 16 to 4096, got {self.size!r}")
        if self.limit is not None and (not isinstance(self.limit, Integral) or self.limit < 1):
            raise InputError(f"`limit` must be a positive whole number, got {self.limit!r}")
        if not isinstance(self.seed, Integral):
            raise InputError(f"`seed` must be a whole number, got {self.seed!r}")
        if self.guide != "none" and (self.export or self.fills):
            raise InputError("`guide` applies to a model, not to `export` or `fills`")
        if self.export and self.sheet:
            raise InputError("`export` scores nothing; give `sheet` with `fills` afterwards")

    def check_model(self, model: object) -> None:
        """Refuse more than one of a model, an export and another tool's fills."""
        if sum(choice is not None for choice in (model, self.export, self.fills)) > 1:
            raise InputError("give only one of `model`, `export` and `fills`")
