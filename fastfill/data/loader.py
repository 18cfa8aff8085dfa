"""Endless training batches: files are read on the host, and holes and guides made on the training device."""

import importlib.util
import logging
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
import torch.utils.data
from torch import Tensor

from fastfill.data import dali
from fastfill.data.datasets import Dataset
from fastfill.data.edges import canny
from fastfill.data.plan import DataConfig, choose, stream, uniforms
from fastfill.data.random_masks import Masks, pick_object, tight_boxes
from fastfill.data.samples import Reader, Samples
from fastfill.data.workers import map_in_workers
from fastfill.errors import InputError
from fastfill.io.guides import NO_LINE, PLANES, mark_boundaries

log = logging.getLogger(__name__)


class Batch(NamedTuple):
    """N training samples of S x S pixels, on the training device."""

    image: Tensor  # float [N, 3, S, S] in [-1, 1], channels-last
    hole: Tensor  # float [N, 1, S, S], 1 in the hole
    guide: Tensor  # uint8 [N, 3, S, S]
    instance: Tensor  # float [N, 1, S, S]: one random thing that touches the hole, or zeros
    boxes: Tensor  # float [N, 4]: that thing's x0, y0, x1, y1, or the whole image
    has_object: Tensor  # float [N]
    segments: Tensor  # int16 [N, S, S], as a dataset's `Panoptic.ids`
    classes: Tensor  # uint8 [N, S, S]


def batches(
    dataset: Dataset,
    config: DataConfig,
    *,
    batch: int,
    seed: int = 0,
    start: int = 0,
    rank: int = 0,
    world: int = 1,
    device: torch.device | str = "cpu",
) -> Iterator[Batch]:
    """Yield `rank`'s shard of the samples `start`, `start + 1`, ..., which `world` ranks take `batch` at a time.

    Unreadable files are replaced by others, and listed in `dataset.skipped`.
    """
    device = torch.empty(0, device=device).device  # with its index
    # Small batches are made several at a time, or the cost of calling each tensor operation would outweigh its work.
    # Larger groups spread that cost further, and hold more memory.
    max_samples, max_pixels = (256, 2**23) if device.type == "cuda" else (32, 2**19)
    group_size = max(1, min(max_samples, max_pixels // config.size**2) // batch)
    offsets = [step * world * batch + slot for step in range(group_size) for slot in range(batch)]
    starts = range(start + rank * batch, sys.maxsize, group_size * world * batch)
    decoder = _decoder(config, len(offsets), device)
    reads = _Reads(Reader(dataset, config, seed, decode=decoder is None), offsets)
    assembled = map(_Assembler(dataset, config, seed, device, decoder), map_in_workers(reads, starts, config.workers))
    groups = _prefetch(assembled, device) if device.type == "cuda" else assembled
    return (Batch(*parts) for group in groups for parts in zip(*(x.split(batch) for x in group), strict=True))


def _decoder(config: DataConfig, batch: int, device: torch.device) -> dali.Decoder | None:
    """Return DALI's decoder, or None for the PyTorch loader, which "auto" also takes if DALI fails to start."""
    if not _use_dali(config, device):
        return None
    try:
        return dali.Decoder(batch, config.size, device, max(config.workers, 1))
    except InputError as error:
        if config.loader == "dali":
            raise
        log.warning("using the PyTorch loader: %s", error)
        return None


def _use_dali(config: DataConfig, device: torch.device) -> bool:
    if config.loader != "auto":
        return config.loader == "dali"
    return device.type == "cuda" and all(map(importlib.util.find_spec, ("nvidia", "nvidia.dali")))


class _Reads(torch.utils.data.Dataset):
    def __init__(self, reader: Reader, offsets: list[int]) -> None:
        self.reader, self.offsets = reader, offsets

    def __getitem__(self, first: int) -> Samples | InputError:
        try:
            return self.reader.read([first + offset for offset in self.offsets])
        except InputError as error:
            return error  # raised in a worker, its one line would be buried in a traceback


class _Assembler:
    """Turns the samples that were read on the host into a batch on the device."""

    def __init__(
        self, dataset: Dataset, config: DataConfig, seed: int, device: torch.device, decoder: dali.Decoder | None
    ) -> None:
        self.dataset, self.config, self.seed, self.device, self.decoder = dataset, config, seed, device, decoder
        self.masks = Masks(dataset, config.size, device)
        self.unlabelled_guides = {kind: w for kind in ("edge", "none") if (w := config.guides.get(kind))} or {"none": 1}

    def __call__(self, samples: Samples | InputError) -> Batch:
        if isinstance(samples, InputError):
            raise samples
        samples, pixels = self._pixels(samples)
        for path, cause in samples.skipped.items():
            self.dataset.skip(path, cause)
        segments, classes = samples.segments.to(self.device), samples.classes.to(self.device)
        things = segments.clamp_min(0)
        hole = self._holes(samples, things)
        random = uniforms((stream(self.seed, i, "batch") for i in samples.indices), 5).T
        kinds = np.where(
            samples.labelled, *(choose(w, random[0]) for w in (self.config.guides, self.unlabelled_guides))
        )
        which, *colour = torch.from_numpy(random[1:]).to(self.device)
        instance = pick_object(things, hole, which)
        image = to_image(pixels)
        if self.config.jitter:
            image = _jitter(image, *(1 + self.config.jitter * (2 * u.float().view(-1, 1, 1, 1) - 1) for u in colour))
        return Batch(
            image=image,
            hole=hole[:, None].float(),
            guide=make_guides(kinds.tolist(), pixels, segments, classes),
            instance=instance[:, None].float(),
            boxes=tight_boxes(instance),
            has_object=instance.view(torch.uint8).amax((1, 2)).float(),
            segments=segments,
            classes=classes,
        )

    def _pixels(self, samples: Samples) -> tuple[Samples, Tensor]:
        size = self.config.size
        pixels = torch.empty(len(samples.indices), size, size, 3, dtype=torch.uint8, device=self.device)
        if self.decoder and samples.jpegs:
            decoded = self.decoder(list(samples.jpegs.values()))
            if decoded is None:  # Pillow decides which file is unreadable, as in the PyTorch loader
                again = Reader(self.dataset, self.config, self.seed).read(samples.indices)
                if again.skipped.keys() <= samples.skipped.keys():
                    log.warning("DALI failed on sound files, which Pillow decoded instead: %s", self.decoder.failure)
                return self._pixels(again)
            pixels[list(samples.jpegs)] = decoded.to(self.device)
        if samples.images:
            pixels[list(samples.images)] = torch.from_numpy(np.stack(list(samples.images.values()))).to(self.device)
        return samples, pixels

    def _holes(self, samples: Samples, things: Tensor) -> Tensor:
        holes = torch.empty_like(things, dtype=torch.bool)
        for kind in set(samples.mask_kinds.tolist()):
            slots = np.flatnonzero(samples.mask_kinds == kind).tolist()
            if kind == "folder":
                holes[slots] = torch.from_numpy(np.stack([samples.holes[slot] for slot in slots])).to(self.device)
            else:
                streams = [stream(self.seed, samples.indices[slot], "mask") for slot in slots]
                holes[slots] = self.masks(kind, streams, things[slots])
        return holes


def to_image(pixels: Tensor) -> Tensor:
    """Convert uint8 [N, H, W, 3] to float [N, 3, H, W] in [-1, 1], channels-last."""
    return pixels.permute(0, 3, 1, 2).float().div_(127.5).sub_(1)


def _jitter(image: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    image = image.contiguous()  # broadcasting over three interleaved channels is several times slower
    grey = 0.299 * image[:, :1] + 0.587 * image[:, 1:2] + 0.114 * image[:, 2:]
    gain = contrast * brightness  # contrast scales around mid-grey, and brightness around black
    image.mul_(saturation * gain).add_(grey * ((1 - saturation) * gain) + (brightness - 1)).clamp_(-1, 1)
    return image.contiguous(memory_format=torch.channels_last)


def make_guides(kinds: list[str], pixels: Tensor, segments: Tensor, classes: Tensor) -> Tensor:
    """Make each sample's true guide, uint8 [N, 3, S, S], from `pixels` [N, S, S, 3] and [N, S, S] labels."""
    guides = classes.new_zeros(len(kinds), 3, *classes.shape[1:])
    with_classes, with_boundaries, with_edges = (
        [slot for slot, kind in enumerate(kinds) if plane in PLANES[kind]] for plane in range(3)
    )
    if with_classes:
        guides[with_classes, 0] = classes[with_classes]
    if with_boundaries:
        chosen = segments[with_boundaries]
        guides[with_boundaries, 1] = (
            NO_LINE + mark_boundaries(chosen, torch.zeros_like(chosen, dtype=torch.bool)).byte()
        )
    if with_edges:
        guides[with_edges, 2] = NO_LINE + canny(pixels[with_edges]).byte()
    return guides


def _prefetch(groups: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Make the next batch in a thread and on a stream of its own, so that its waits never stall the training step."""
    side = torch.cuda.Stream(device, priority=-1)

    def make() -> Batch:
        with torch.cuda.device(device), torch.cuda.stream(side):
            batch = next(groups)
        side.synchronize()
        return batch

    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(make)
        while True:
            batch, pending = pending.result(), thread.submit(make)
            for tensor in batch:
                tensor.record_stream(torch.cuda.current_stream(device))
            yield batch
