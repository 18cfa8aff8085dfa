"""The test cases of an evaluation: the centre of each image under seeded holes, the same for every tool."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fastfill.data.datasets import Dataset
from fastfill.data.decoding import read_pixels
from fastfill.data.edges import canny
from fastfill.data.plan import Crop, stream
from fastfill.data.random_masks import Masks
from fastfill.data.samples import crop_image, crop_labels
from fastfill.errors import InputError
from fastfill.inpaint import Inpainter
from fastfill.io.guides import PLANES, Guide
from fastfill.io.images import DECODER_ERRORS
from fastfill.io.ledger import Outputs
from fastfill.metrics.config import MASKS
from fastfill.progress import Reporter
from fastfill.ranks import Ranks


@dataclass(frozen=True)
class Case:
    """One image under one hole."""

    name: str
    masks: str  # a key of MASKS
    photo: np.ndarray  # uint8 [H, W, 3]
    hole: np.ndarray  # bool [H, W]
    guide: Guide | None = None
    seed: int = 0
    index: int = 0  # of the image in its dataset

    @property
    def holed(self) -> np.ndarray:
        """What a tool may see: the image, black in the hole."""
        return self.photo * ~self.hole[..., None]

    def composite(self, fill: np.ndarray) -> np.ndarray:
        """Return the image with `fill` in its hole."""
        return np.where(self.hole[..., None], fill, self.photo)


Tool = Callable[[Case], np.ndarray]
"""Returns a case's fill, as uint8 [H, W, 3]."""


class Cases:
    """Yields each readable image's cases, one per kind of hole. A hole depends on the seed and the image's index."""

    def __init__(
        self,
        dataset: Dataset,
        masks: Sequence[str] = tuple(MASKS),
        *,
        size: int = 512,
        seed: int = 0,
        guide: str = "none",
        limit: int | None = None,
    ) -> None:
        self.dataset, self.masks, self.size, self.seed, self.guide = dataset, masks, size, seed, guide
        self._needs_labels = bool({0, 1} & set(PLANES[guide]))
        usable = [i for i in range(len(dataset)) if not self._needs_labels or dataset.labelled(i)]
        if not usable:
            raise InputError(f"a {guide} guide needs labels, and this dataset has none; only edge works without")
        count = min(limit or len(usable), len(usable))
        self._indices = [usable[i * len(usable) // count] for i in range(count)]  # spread over every folder
        # In every file name, so that fills made for other holes can never be scored against these.
        self.tag = hashlib.sha256(f"{dataset.fingerprint} {size} {seed}".encode()).hexdigest()[:6]

    def __len__(self) -> int:
        return len(self._indices)

    def names(self) -> Iterator[str]:
        """Yield the name of every case, without reading an image."""
        return (self._name(index, masks) for index in self._indices for masks in self.masks)

    def _name(self, index: int, masks: str) -> str:
        return f"{index:06d}-{masks}-{self.tag}"

    def __iter__(self) -> Iterator[list[Case]]:
        return self.divided(Ranks(), Reporter(None), "")

    def divided(self, ranks: Ranks, reporter: Reporter, task: str) -> Iterator[list[Case]]:
        """Yield the cases of this rank's images. Afterwards `dataset.skipped` has every rank's unreadable ones."""
        draw = Masks(self.dataset, self.size, torch.device("cpu"))
        no_things, skipped = torch.zeros(1, self.size, self.size, dtype=torch.int16), []
        indices = ranks.split(self._indices)
        for index in reporter.track(task, indices, len(indices)):
            try:
                photo, guide = self._read(index)
            except DECODER_ERRORS as error:
                skipped.append((index, path := str(self.dataset.path(index)), str(error)))
                self.dataset.skip(path, str(error))
                continue
            cases = []
            for name in self.masks:
                (kind, most), random = MASKS[name], stream(self.seed, index, name)
                hole = draw(kind, [random], no_things, most)[0].numpy()
                seed = int(random.integers(2**31))
                cases.append(Case(self._name(index, name), name, photo, hole, guide, seed, index))
            yield cases
        skipped = sorted(chain(*ranks.gather(skipped)))
        self.dataset.skipped = {path: cause for _, path, cause in skipped}
        if len(skipped) == len(self):
            raise InputError("none of the photos could be read")

    def _read(self, index: int) -> tuple[np.ndarray, Guide | None]:
        pixels = read_pixels(self.dataset.path(index))
        crop = Crop.centre(*pixels.shape[:2])
        photo = crop_image(pixels, crop, self.size)
        if self._needs_labels and (layout := self.dataset.layout(index, pixels.shape[:2])):
            segments, planes = crop_labels(layout.ids, crop, self.size), PLANES[self.guide]
            return photo, Guide(layout.classes[segments] if 0 in planes else None, segments if 1 in planes else None)
        return photo, Guide(edges=canny(torch.from_numpy(photo)[None])[0].numpy()) if self.guide == "edge" else None


def filler(model: Inpainter) -> Tool:
    """Return a tool that calls the model's public `fill`, which is never shown the pixels in the hole."""
    return lambda case: model.fill(case.holed, case.hole, case.guide, case.seed)


class Export:
    """Writes cases for another tool: images/NAME.png, black in the hole, and masks/NAME.png, white in the hole."""

    def __init__(self, cases: Cases, folder: Path, overwrite: bool = False) -> None:
        self.folder = folder
        self._outputs = Outputs((path for name in cases.names() for path in self._files(name)), overwrite)

    def _files(self, name: str) -> list[Path]:
        return [self.folder / kind / f"{name}.png" for kind in ("images", "masks")]

    def write(self, cases: Sequence[Case]) -> None:
        for case in cases:
            for path, pixels in zip(self._files(case.name), (case.holed, case.hole * np.uint8(255)), strict=True):
                with self._outputs.writing(path) as scratch:
                    Image.fromarray(pixels).save(scratch, "PNG", compress_level=1)


class SavedFills:
    """Reads another tool's fills of exported cases. A file's name must contain its case's name."""

    def __init__(self, folder: Path) -> None:
        self.folder, files = folder, Dataset.open(folder)
        self._paths: dict[str, Path] = {}
        for path in map(files.path, range(len(files))):
            name = re.search(r"\d{6,}-[a-z]+-[0-9a-f]{6}", path.name)
            if name and self._paths.setdefault(name[0], path) != path:
                raise InputError(f"{self._paths[name[0]]} and {path} fill the same case; keep only fills in {folder}")

    def __call__(self, case: Case) -> np.ndarray:
        if case.name not in self._paths:
            raise InputError(
                f"{self.folder} has no fill named {case.name}; "
                "use the dataset, `masks`, `size`, `seed` and `limit` of the `export` that it was made from"
            )
        path = self._paths[case.name]
        try:
            fill = read_pixels(path)
        except DECODER_ERRORS as error:  # skipping it would score this tool on other images than its rivals
            raise InputError(f"cannot read the fill {path}: {error}") from error
        if fill.shape != case.photo.shape:
            raise InputError(f"{path} is {fill.shape[1]}x{fill.shape[0]}; its photo was {len(case.photo)} px square")
        return fill
