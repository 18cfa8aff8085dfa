"""Synthetic frames of a fixed camera: objects from different moments, each pasted where it was seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastfill.data.plan import stream
from fastfill.paste.blends import Composite, Patch, compose, gap_of
from fastfill.paste.config import StaticConfig
from fastfill.paste.static.camera import Camera
from fastfill.paste.static.footage import MOVING, STATIC, UNKNOWN

TRIES = 20  # for an object that fits


@dataclass(frozen=True, eq=False)
class Frame(Composite):
    labels: np.ndarray
    """uint8 [H, W]: `MOVING` on objects, `UNKNOWN` in the gap and `STATIC` elsewhere, whatever the blend."""
    skipped: int
    """Objects for which no draw fitted."""


def compose_frame(camera: Camera, config: StaticConfig, number: int) -> Frame:
    """Return frame `number`, which depends on no other. If its blend is "inpaint", it is still the hard paste."""
    patches, skipped = place_objects(camera.patches, config, stream(config.seed, number, "object"))
    image = compose(camera.background, patches, config.blend, stream(config.seed, number, "motion"))
    labels, gap = np.full(image.shape[:2], STATIC, np.uint8), gap_of(image.shape, patches, config.gap, 0)
    for patch in patches:
        labels[patch.box.slices][patch.mask] = MOVING
    labels[gap] = UNKNOWN
    return Frame(number, config.blend, image, gap, labels, skipped)


def place_objects(
    objects: Sequence[Patch], config: StaticConfig, random: np.random.Generator
) -> tuple[list[Patch], int]:
    """Draw objects, and return them from back to front with the count of those skipped. A lower one is nearer."""
    patches: list[Patch] = []
    wanted = int(random.integers(config.per_scene[0], config.per_scene[1] + 1))
    for _ in range(wanted):
        for index in random.integers(len(objects), size=TRIES):
            trial = sorted([*patches, objects[index]], key=lambda patch: patch.box.y1)
            if all(_hidden(patch, trial[i + 1 :]) <= config.occlusion for i, patch in enumerate(trial)):
                patches = trial
                break
    return patches, wanted - len(patches)


def _hidden(patch: Patch, nearer: Sequence[Patch]) -> float:
    """Return the fraction of `patch` that lies behind the `nearer` ones."""
    visible = patch.mask.copy()
    for other in nearer:
        if min((both := patch.box.overlap(other.box)).shape) > 0:
            visible[both.within(patch.box).slices] &= ~other.mask[both.within(other.box).slices]
    return 1 - np.count_nonzero(visible) / np.count_nonzero(patch.mask)
