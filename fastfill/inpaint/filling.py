"""Filling one image: crop it, run the network and composite the result, the same way for every runtime."""

import operator
from dataclasses import replace

import numpy as np
import torch

from fastfill.errors import InputError
from fastfill.inpaint.alpha import fill_alpha, fill_channel
from fastfill.inpaint.crops import Crop, choose_crops
from fastfill.inpaint.noise import normals
from fastfill.io.boxes import bounds
from fastfill.io.guides import Guide
from fastfill.io.images import Photo
from fastfill.io.masks import check_hole
from fastfill.io.panoptic import spread
from fastfill.models.detail import matching_zoom, restore_detail
from fastfill.models.detail.filters import Known, repeated
from fastfill.runtime import Runtime

GREY_TOLERANCE = 2.5 / 255  # lossy formats leave the channels of a grey image up to two levels apart


def fill_photo(
    runtime: Runtime,
    photo: Photo,
    hole: np.ndarray,
    guide: Guide | None = None,
    seed: int = 0,
    solid: np.ndarray | None = None,
) -> tuple[Photo, list[Crop]]:
    """Fill the bool [H, W] `hole`. Return the result and the crops that it took, whose scales tell any upscaling.

    Alpha is continued from around the hole, except that it becomes opaque where bool [H, W] `solid` is true.
    """
    check_hole(hole, photo)
    _check_guide(runtime, guide, hole.shape)
    crops = choose_crops(hole, runtime.config.size, runtime.config.multiple)
    random = np.random.default_rng(operator.index(seed) % 2**64)
    out, todo = Photo(photo.pixels.copy(), photo.mode), hole.copy()
    changed = hole if out.alpha is None else fill_alpha(out.alpha, hole, out.white)
    if out.alpha is not None and solid is not None:
        out.alpha[solid & hole] = out.white
    # A guide may ask for colour in a grey part of a colour image.
    may_be_grey = photo.mode.startswith("RGB") and (guide is None or _is_grey(photo.colour, ~hole, photo.white))
    for crop in crops:
        core, window = crop.core.slices, crop.window.slices
        # Earlier fills count as known, so that a hole cut in two is continued across the cut. What is clear
        # does not count: its colour is arbitrary, and most often black.
        known = ~todo[window]
        if out.alpha is not None and (visible := known & (out.alpha[window] > 0)).any():
            known = visible
        zoom = matching_zoom(todo[core], crop.window.shape, crop.scale)
        source = Known(out.colour[window], known, out.white, zoom)
        guide_maps = None if guide is None else guide.planes(crop.window, crop.shape)
        rough = _run_network(runtime, *source.reduced(crop.shape), guide_maps, random)
        if may_be_grey and _is_grey(out.colour[window], known, out.white):
            rough[:] = rough.mean(2, keepdims=True)
        guide_maps = None if guide is None else guide.planes(crop.window, source.weight.shape[:2])
        fill = restore_detail(source, rough, guide_maps, crop.core.within(crop.window), random)
        np.copyto(out.colour[core], fill, where=repeated(todo[core].view(np.uint8), fill.shape[2]).view(bool))
        todo[core] = False
    if out.alpha is not None:
        _hide_under_alpha(out, changed)
    if photo.extra is not None:
        photo = replace(photo, extra=(extra := photo.extra.copy()))
        for channel in np.moveaxis(extra, 2, 0):
            fill_channel(channel, hole, photo.white)
    return photo.edited(out.pixels, changed), crops


def _check_guide(runtime: Runtime, guide: Guide | None, shape: tuple[int, ...]) -> None:
    if guide is not None and not isinstance(guide, Guide):
        raise InputError(f"the guide must be a fastfill.Guide, got {type(guide).__name__}")
    kind, trained = "none" if guide is None else guide.kind, runtime.config.guides
    if kind not in trained:
        raise InputError(f"this model was not trained for the guide kind {kind!r}; it takes: {', '.join(trained)}")
    if guide is not None:
        guide.check_size(shape)


def _run_network(
    runtime: Runtime, colour: np.ndarray, known: np.ndarray, guide: np.ndarray | None, random: np.random.Generator
) -> np.ndarray:
    """Return the network's fill of [h, w, C] `colour`, for grey, RGB or CMYK."""
    height, width, channels = colour.shape
    x = np.multiply(colour.transpose(2, 0, 1), 2, order="C")
    x -= 1
    x *= known.astype(np.float32)
    if channels == 4:  # two images, of the coloured inks and of the black, so that no separation is redone
        x = -x[[0, 1, 2, 3, 3, 3]]
    hole = torch.from_numpy((~known).astype(np.float32))[None, None]
    guide_maps = None if guide is None else torch.from_numpy(guide)[None]
    latent = torch.from_numpy(random.standard_normal((1, runtime.config.latent), np.float32))
    noise = torch.from_numpy(normals(random, (1, 2, height, width)))
    images = torch.from_numpy(x.repeat(3, 0) if channels == 1 else x).view(-1, 3, height, width)
    y = torch.cat([runtime(image[None], hole, guide_maps, latent, noise) for image in images])
    check_finite(y)
    if channels == 4:
        y = -torch.cat([y[:1], y[1:].mean(1, keepdim=True)], 1)
    elif channels == 1:
        y = y.mean(1, keepdim=True)
    rough = np.multiply(y[0].numpy().transpose(1, 2, 0), 0.5, order="C")
    rough += 0.5
    return rough.clip(0, 1, out=rough)


def check_finite(fill: torch.Tensor) -> None:
    """Refuse a network's output that holds a NaN or an infinity."""
    if not fill.sum().isfinite():
        raise InputError("the model gave values that are not finite; its weights are damaged or training diverged")


def _is_grey(colour: np.ndarray, known: np.ndarray, white: int) -> bool:
    """Tell whether the `known` pixels of RGB `colour` have no hue. A sparse sample settles it for most images."""
    sparse = np.s_[:: max(len(known) // 32, 1), :: max(known.shape[1] // 32, 1)]
    for part in (sparse, np.s_[:]):
        red, green, blue = np.moveaxis(colour[part], 2, 0)
        chroma = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
        if ((chroma > GREY_TOLERANCE * white) & known[part]).any():
            return False
    return True


def _hide_under_alpha(photo: Photo, hole: np.ndarray) -> None:
    """Give the clear part of the hole the colour of the clear pixels nearby, or its shape would show without alpha."""
    assert photo.alpha is not None
    clear = photo.alpha == 0
    if tight := bounds(clear & hole):
        near = tight.grown(1, hole.shape).slices
        photo.colour[near] = spread(photo.colour[near], (clear & ~hole)[near], (clear & hole)[near])
