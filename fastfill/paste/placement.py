"""What a scene holds, and where. Layout n depends only on the settings, the sources and n."""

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
SHRINKS = (1, 0.7, 0.5, 0.35)
MOST_ENLARGED = 2  # times its size in its photo; more would paste a blur

T = TypeVar("T", Cutout, Background)


@dataclass
class Layout:
    background: np.ndarray
    source: str
    """The background's file name."""
    instances: list[Instance] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """Objects "pasted", "shrunk" to fit and "skipped", and labels "dropped" because nothing of them shows."""
    faults: list[str] = field(default_factory=list)
    """A line for each unusable file that was drawn."""


def lay_out(
    number: int, config: PasteConfig, backgrounds: Backgrounds, objects: Cutouts, distractors: Cutouts | None
) -> Layout:
    layout = _empty_scene(number, config, backgrounds)
    areas = [int(each.mask.sum()) for each in layout.instances]  # before anything hid them
    kinds = ("object", objects, config.per_scene), ("distractor", distractors, config.distractors_per_scene)
    for kind, cutouts, (low, high) in kinds:
        random = stream(config.seed, number, kind)
        for _ in range(random.integers(low, high + 1) if cutouts else 0):
            assert cutouts is not None
            draws = (_noted(cutouts[int(random.integers(len(cutouts)))], layout.faults) for _ in range(TRIES))
            cutout = next(filter(None, draws), None)
            patch = cutout and _place(cutout, layout, areas, config, random)
            if not cutout or not patch:
                layout.counts["skipped"] += 1
                continue
            layout.patches.append(patch)
            layout.instances = [_hidden(each, patch) for each in layout.instances]
            if kind == "object":
                layout.counts["pasted"] += 1
                layout.instances.append(Instance(cutout.category, patch.box, patch.mask, pasted=True))
                areas.append(int(patch.mask.sum()))
    _keep_visible(layout, Box(0, 0, *layout.background.shape[1::-1]))
    return layout


def _noted(item: T | str, faults: list[str]) -> T | None:
    if not isinstance(item, str):
        return item
    faults.extend([item] if item else [])
    return None


def _empty_scene(number: int, config: PasteConfig, backgrounds: Backgrounds) -> Layout:
    """A random window of a background. Each background comes up once before any comes up again."""
    faults: list[str] = []
    for index in candidates(config.seed, number, len(backgrounds.photos)):
        if background := _noted(backgrounds[index], faults):
            break
    else:
        raise InputError(f"no background can be read any more; {faults[0]}")
    height, width = background.pixels.shape[:2]
    size = config.size or (width, height)
    x, y = stream(config.seed, number, "window").integers([width - size[0] + 1, height - size[1] + 1]).tolist()
    window = Box(x, y, x + size[0], y + size[1])
    name = backgrounds.photos.path(index).name
    layout = Layout(background.pixels[window.slices], name, background.instances, faults=faults)
    _keep_visible(layout, window)
    return layout


def _keep_visible(layout: Layout, window: Box) -> None:
    """Cut the instances to `window`, tighten their boxes and drop those of which nothing is left."""
    kept = []
    for each in layout.instances:
        inside = each.box.overlap(window)
        if min(inside.shape) > 0 and (tight := bounds(each.mask, inside.within(each.box))):
            box = tight.within(window.within(each.box))
            kept.append(replace(each, box=box, mask=np.ascontiguousarray(each.mask[tight.slices])))
    layout.counts["dropped"] += len(layout.instances) - len(kept)
    layout.instances = kept


def _hidden(instance: Instance, patch: Patch) -> Instance:
    both = instance.box.overlap(patch.box)
    if min(both.shape) <= 0:
        return instance
    mask = instance.mask.copy()
    mask[both.within(instance.box).slices] &= ~patch.mask[both.within(patch.box).slices]
    return replace(instance, mask=mask)


def _place(
    cutout: Cutout, layout: Layout, areas: list[int], config: PasteConfig, random: np.random.Generator
) -> Patch | None:
    """Try places, then smaller sizes, until the truncation and the occlusion are within their limits."""
    frame = Box(0, 0, *layout.background.shape[1::-1])
    scale, angle = random.uniform(*config.scale), random.uniform(-config.rotation, config.rotation)
    flip, table = random.random() < 0.5 and config.flip, _lighting(config.lighting, random)
    side = scale * cutout.side if config.own_size else min(scale * min(frame.shape), MOST_ENLARGED * cutout.side)
    factor = side / max(cutout.pixels.shape[:2])
    fit = min(1, *(np.array(frame.shape) / _extent(cutout.pixels.shape, angle) / factor))
    for shrink in SHRINKS:
        if (whole := _posed(cutout.pixels, factor * fit * shrink, angle, flip)) is None:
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
            if patch and np.count_nonzero(patch.mask) >= least and _leaves_enough(patch, layout, areas, config):
                layout.counts["shrunk"] += int(fit * shrink < 1)
                return replace(patch, colour=cv2.LUT(patch.colour, table))
    return None


def _leaves_enough(patch: Patch, layout: Layout, areas: list[int], config: PasteConfig) -> bool:
    return all(
        each.crowd or np.count_nonzero(_hidden(each, patch).mask) >= (1 - config.occlusion) * area
        for each, area in zip(layout.instances, areas, strict=True)
    )


def _extent(shape: tuple[int, ...], angle: float) -> np.ndarray:
    """The height and width of a picture's box once it is turned."""
    cos, sin = abs(math.cos(math.radians(angle))), abs(math.sin(math.radians(angle)))
    return np.array([shape[0] * cos + shape[1] * sin, shape[0] * sin + shape[1] * cos])


def _posed(pixels: np.ndarray, factor: float, angle: float, flip: bool) -> Patch | None:
    """Resampled with its colours multiplied by alpha, so that nothing around the object bleeds into it."""
    pixels = resized(cv2.flip(pixels, 1) if flip else pixels, factor)
    if angle:
        (height, width), (tall, wide) = pixels.shape[:2], np.ceil(_extent(pixels.shape, angle)).astype(int).tolist()
        turn = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, 1)
        turn[:, 2] += (wide - width) / 2, (tall - height) / 2
        pixels = cv2.warpAffine(pixels, turn, (wide, tall), flags=cv2.INTER_CUBIC)
    colour, alpha = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), cv2.extractChannel(pixels, 3)
    return Patch.cut(cv2.divide(colour, cv2.merge([alpha] * 3), scale=255), alpha > 127)


def _lighting(strength: float, random: np.random.Generator) -> np.ndarray:
    """A look-up table, uint8 [256, 1, 3], of an exposure, a gamma and a warm or cool cast."""
    exposure, gamma, warmth = np.exp(random.uniform(-strength, strength, 3) * (1, 1, 0.25))
    levels = np.linspace(0, 1, 256)[:, None, None] ** gamma * exposure * (warmth, 1, 1 / warmth)
    return np.rint(255 * levels.clip(0, 1)).astype(np.uint8)
