"""What decides the scenes. docs/paste.md describes each setting. This module does not import torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastfill.errors import InputError

BLENDS = ("none", "gaussian", "box", "motion", "poisson", "inpaint")
LONGEST_SIDE = 8192
WIDEST_GAP = 16
MOST_OBJECTS = 1000


@dataclass(frozen=True)
class PasteConfig:
    seed: int = 0
    size: tuple[int, int] | None = (640, 480)  # width and height; None keeps each background's own
    blend: tuple[str, ...] = ("inpaint",)  # every placement is rendered in each
    gap: int = 2  # the radius of the dilation and of the erosion
    per_scene: tuple[int, int] = (1, 4)
    distractors_per_scene: tuple[int, int] = (2, 4)
    scale: tuple[float, float] = (0.25, 0.6)  # an object's longer side over the scene's shorter one
    own_size: bool = False  # `scale` multiplies the object's size in its photo instead
    rotation: float = 30.0  # degrees, either way
    flip: bool = True
    lighting: float = 0.2
    truncation: float = 0.25  # the fraction of an object's width, and of its height, that may lie outside the frame
    occlusion: float = 0.75  # the fraction of an object's pixels that later ones may hide
    min_side: int = 6  # smaller sources are left out
    category: tuple[str, ...] = ()  # paste only these
    boxes: bool = False  # paste an object that has no mask as its whole box
    invert_masks: bool = False

    def __post_init__(self) -> None:
        for name in ("size", "blend", "per_scene", "distractors_per_scene", "scale", "category"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        blends = BLENDS if "all" in self.blend else self.blend
        counts = f"two counts from 0 to {MOST_OBJECTS}, the lower first"
        rules = {
            "size": (not self.size or all(16 <= n <= LONGEST_SIDE for n in self.size), f"16 to {LONGEST_SIDE} a side"),
            "blend": (self.blend and set(self.blend) <= {*BLENDS, "all"}, f"all, or some of {', '.join(BLENDS)}"),
            "gap": (1 <= self.gap <= WIDEST_GAP, f"from 1 to {WIDEST_GAP}"),
            "per_scene": (_is_range(self.per_scene, MOST_OBJECTS), counts),
            "distractors_per_scene": (_is_range(self.distractors_per_scene, MOST_OBJECTS), counts),
            "scale": (_is_range(self.scale, 100) and self.scale[0] > 0, "two numbers over 0, the lower first"),
            "rotation": (0 <= self.rotation <= 180, "from 0 to 180"),
            "lighting": (0 <= self.lighting <= 1, "from 0 to 1"),
            "truncation": (0 <= self.truncation < 1, "at least 0 and under 1"),
            "occlusion": (0 <= self.occlusion <= 1, "from 0 to 1"),
            "min_side": (1 <= self.min_side < math.inf, "at least 1"),
        }
        for name, (valid, rule) in rules.items():
            if not valid:
                raise InputError(f"{name.replace('_', '-')} must be {rule}, got {getattr(self, name)!r}")
        object.__setattr__(self, "blend", tuple(blend for blend in BLENDS if blend in blends))


def read_description(path: Path, command: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        return {"run": content.get("run")} | {part: dict(content[part]) for part in ("settings", "fingerprints")}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a {command}.json as fastfill {command} writes it") from error


def _is_range(pair: tuple[float, ...], most: float) -> bool:
    return len(pair) == 2 and 0 <= pair[0] <= pair[1] <= most
