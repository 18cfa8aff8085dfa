"""What a scene holds, and where. Placement n depends only on the settings, the sources and n."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TypeVar

import cv2
import numpy as np

from fastfill.data.plan import candidates, stream
from fastfill.errors import InputError
from fastfill.io.boxes import Box, bounds
from fastfill.paste.blends import Patch
from fastfill.paste.config import PasteConfig
from fastfill.paste.sources import Background, Backgrounds, Cutout, Cutouts, Instance, resized

TRIES = 20  # for a usable cut-out, and for a place at each size
SHRINKS = (1, 0.7, 0.5, 0.35)  # factors on the side, each of which halves the area
MAX_ENLARGEMENT = 2  # times its size in its source image; more would paste a blur

T = TypeVar("T", Cutout, Background)


@dataclass
class Placement:
    """A scene before blending: its background, and the objects on it from back to front."""

    background: np.ndarray
    source: str
    """The background's file name."""
    instances: list[Instance] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """Objects "pasted", "shrunk" to fit and "skipped", and labels "dropped" because nothing of them shows."""
    faults: list[str] = field(default_factory=list)
    """A line for each unusable file that was drawn."""


def place_objects(
    number: int, config: PasteConfig, backgrounds: Backgrounds, objects: Cutouts, distractors: Cutouts | None
) -> Placement:
    """Draw the background, objects and distractors of scene `number`, and a place for each."""
    placement = _empty_scene(number, config, backgrounds)
    areas = [int(each.mask.sum()) for each in placement.instances]  # before anything hid them
    kinds = ("object", objects, config.per_scene), ("distractor", distractors, config.distractors_per_scene)
    for kind, cutouts, (low, high) in kinds:
        random = stream(config.seed, number, kind)
        for _ in range(random.integers(low, high + 1) if cutouts else 0):
            assert cutouts is not None
            draws = (_usable(cutouts[int(random.integers(len(cutouts)))], placement.faults) for _ in range(TRIES))
            cutout = next(filter(None, draws), None)
            patch = cutout and _place(cutout, placement, areas, config, random)
            if not cutout or not patch:
                placement.counts["skipped"] += 1
                continue
            placement.patches.append(patch)
            placement.instances = [_hidden(each, patch) for each in placement.instances]
            if kind == "object":
                placement.counts["pasted"] += 1
                placement.instances.append(Instance(cutout.category, patch.box, patch.mask, pasted=True))
                areas.append(int(patch.mask.sum()))
    _keep_visible(placement, Box(0, 0, *placement.background.shape[1::-1]))
    return placement


def _usable(item: T | str, faults: list[str]) -> T | None:
    if not isinstance(item, str):
        return item
    faults.extend([item] if item else [])
    return None


def _empty_scene(number: int, config: PasteConfig, backgrounds: Backgrounds) -> Placement:
    """Draw a random window of a background. Each background comes up once before any comes up again."""
    faults: list[str] = []
    for index in candidates(config.seed, number, len(backgrounds.images)):
        if background := _usable(backgrounds[index], faults):
            break
    else:
        raise InputError(f"no background can be read any more; {faults[0]}")
    height, width = background.pixels.shape[:2]
    size = config.size or (width, height)
    x, y = stream(config.seed, number, "window").integers([width - size[0] + 1, height - size[1] + 1]).tolist()
    window = Box(x, y, x + size[0], y + size[1])
    name = backgrounds.images.path(index).name
    placement = Placement(background.pixels[window.slices], name, background.instances, faults=faults)
    _keep_visible(placement, window)
    return placement


def _keep_visible(placement: Placement, window: Box) -> None:
    """Cut the instances to `window`, tighten their boxes and drop those of which nothing is left."""
    kept = []
    for each in placement.instances:
        inside = each.box.overlap(window)
        if min(inside.shape) > 0 and (tight := bounds(each.mask, inside.within(each.box))):
            box = tight.within(window.within(each.box))
            kept.append(replace(each, box=box, mask=np.ascontiguousarray(each.mask[tight.slices])))
    placement.counts["dropped"] += len(placement.instances) - len(kept)
    placement.instances = kept


def _hidden(instance: Instance, patch: Patch) -> Instance:
    both = instance.box.overlap(patch.box)
    if min(both.shape) <= 0:
        return instance
    mask = instance.mask.copy()
    mask[both.within(instance.box).slices] &= ~patch.mask[both.within(patch.box).slices]
    return replace(instance, mask=mask)


def _place(
    cutout: Cutout, placement: Placement, areas: list[int], config: PasteConfig, random: np.random.Generator
) -> Patch | None:
    """Try places, then smaller sizes, until the truncation and the occlusion are within their limits."""
    frame = Box(0, 0, *placement.background.shape[1::-1])
    scale, angle = random.uniform(*config.scale), random.uniform(-config.rotation, config.rotation)
    flip, table = random.random() < 0.5 and config.flip, _lighting(config.lighting, random)
    side = scale * cutout.side if config.own_size else min(scale * min(frame.shape), MAX_ENLARGEMENT * cutout.side)
    factor = side / max(cutout.pixels.shape[:2])
    fit = min(1, *(np.array(frame.shape) / _extent(cutout.pixels.shape, angle) / factor))
    for shrink in SHRINKS:
        if (whole := _transformed(cutout.pixels, factor * fit * shrink, angle, flip)) is None:
            return None
        sides = np.array(whole.box.shape)
        outside = (config.truncation * sides).astype(int)
        least = (1 - config.truncation) ** 2 * np.count_nonzero(whole.mask)
        if (sides - 2 * outside > frame.shape).any():
            continue
        for _ in range(TRIES):
            y, x = random.integers(-outside, frame.shape - sides + outside + 1).tolist()
            box = Box(x, y, x + whole.box.shape[1], y + whole.box.shape[0])
            shown = box.overlap(frame)
            part = shown.within(box).slices
            patch = Patch.cut(whole.colour[part], whole.mask[part], shown.x0, shown.y0)
            if patch and np.count_nonzero(patch.mask) >= least and _leaves_enough(patch, placement, areas, config):
                placement.counts["shrunk"] += int(fit * shrink < 1)
                return replace(patch, colour=cv2.LUT(patch.colour, table))
    return None


def _leaves_enough(patch: Patch, placement: Placement, areas: list[int], config: PasteConfig) -> bool:
    return all(
        each.crowd or np.count_nonzero(_hidden(each, patch).mask) >= (1 - config.occlusion) * area
        for each, area in zip(placement.instances, areas, strict=True)
    )


def _extent(shape: tuple[int, ...], angle: float) -> np.ndarray:
    """Return the height and width of an image's bounding box once it is rotated."""
    cos, sin = abs(math.cos(math.radians(angle))), abs(math.sin(math.radians(angle)))
    return np.array([shape[0] * cos + shape[1] * sin, shape[0] * sin + shape[1] * cos])


def _transformed(pixels: np.ndarray, factor: float, angle: float, flip: bool) -> Patch | None:
    """Resize, rotate and flip a cut-out. Its alpha is premultiplied, so that nothing around it bleeds in."""
    pixels = resized(cv2.flip(pixels, 1) if flip else pixels, factor)
    if angle:
        (height, width), (tall, wide) = pixels.shape[:2], np.ceil(_extent(pixels.shape, angle)).astype(int).tolist()
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, 1)
        matrix[:, 2] += (wide - width) / 2, (tall - height) / 2
        pixels = cv2.warpAffine(pixels, matrix, (wide, tall), flags=cv2.INTER_CUBIC)
    colour, alpha = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), cv2.extractChannel(pixels, 3)
    return Patch.cut(cv2.divide(colour, cv2.merge([alpha] * 3), scale=255), alpha > 127)


def _lighting(strength: float, random: np.random.Generator) -> np.ndarray:
    """Draw a look-up table, uint8 [256, 1, 3], of an exposure, a gamma and a warm or cool cast."""
    exposure, gamma, warmth = np.exp(random.uniform(-strength, strength, 3) * (1, 1, 0.25))
    levels = np.linspace(0, 1, 256)[:, None, None] ** gamma * exposure * (warmth, 1, 1 / warmth)
    return np.rint(255 * levels.clip(0, 1)).astype(np.uint8)
