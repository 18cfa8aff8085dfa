"""Synthetic frames of a fixed camera: objects from different moments, each pasted where it was seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fastfill.data.plan import stream
from fastfill.paste.blends import Patch, compose, gap_of
from fastfill.paste.config import PasteConfig
from fastfill.paste.static.footage import MOVING, STATIC, UNKNOWN

if TYPE_CHECKING:
    from fastfill.paste.seams import SeamFiller
    from fastfill.paste.static.camera import Camera

TRIES = 20  # for an object that fits


@dataclass(frozen=True, eq=False)
class Frame:
    number: int
    image: np.ndarray
    labels: np.ndarray
    """uint8 [H, W]: `MOVING` on objects, `UNKNOWN` in the gap and `STATIC` elsewhere, whatever the blend."""
    skipped: int
    """Objects for which no draw fitted."""


def render(camera: "Camera", numbers: Sequence[int], config: PasteConfig, filler: "SeamFiller | None") -> list[Frame]:
    """Frame n depends only on n, the camera, the model and `config`'s seed, blend, gap, per_scene and occlusion."""
    (blend,), frames = config.blend, []
    objects = [patch for patches in camera.objects.values() for patch in patches]
    for number in numbers:
        patches, skipped = place_objects(objects, config, stream(config.seed, number, "object"))
        image = compose(camera.background, patches, blend, stream(config.seed, number, "motion"))
        labels = np.full(image.shape[:2], STATIC, np.uint8)
        for patch in patches:
            labels[patch.box.slices][patch.mask] = MOVING
        labels[gap_of(image.shape, patches, config.gap, 0)] = UNKNOWN
        frames.append(Frame(number, image, labels, skipped))
    if blend == "inpaint":
        assert filler is not None
        streams = [stream(config.seed, number, "seams") for number in numbers]
        filler([frame.image for frame in frames], [frame.labels == UNKNOWN for frame in frames], streams)
    return frames


def place_objects(
    objects: Sequence[Patch], config: PasteConfig, random: np.random.Generator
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
