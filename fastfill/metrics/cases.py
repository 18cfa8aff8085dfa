"""The test cases of an evaluation: the centre of each photo under seeded holes, the same for every tool."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fastfill.data.datasets import UNREADABLE, Dataset, read_pixels
from fastfill.data.edges import canny
from fastfill.data.plan import Crop, stream
from fastfill.data.random_masks import Masks
from fastfill.data.samples import cut_labels, cut_photo
from fastfill.errors import InputError
from fastfill.inpaint import Inpainter
from fastfill.io.guides import KINDS, PLANES, Guide
from fastfill.io.ledger import Outputs

# name -> (mask kind, largest share of the photo); brush holes then average 12%
MASKS = {"comodgan": ("comodgan", 1.0), "object": ("object-shaped", 1.0), "brush": ("brush", 0.2)}


@dataclass(frozen=True)
class Case:
    name: str
    masks: str  # a key of MASKS
    photo: np.ndarray  # uint8 [H, W, 3]
    hole: np.ndarray  # bool [H, W]
    guide: Guide | None = None
    seed: int = 0

    @property
    def holed(self) -> np.ndarray:
        """What a tool may see: the photo, black in the hole."""
        return self.photo * ~self.hole[..., None]

    def composite(self, fill: np.ndarray) -> np.ndarray:
        return np.where(self.hole[..., None], fill, self.photo)


class Cases:
    """Yields each readable photo's cases, one per kind of mask. A hole depends on the seed and the photo's number."""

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
        for name, kinds in [(guide, KINDS), *((name, tuple(MASKS)) for name in masks)]:
            if name not in kinds:
                raise InputError(f"{name!r} is not one of {', '.join(kinds)}")
        self.dataset, self.size, self.seed, self.guide = dataset, size, seed, guide
        self.masks = tuple(dict.fromkeys(masks))
        self._needs_labels = bool({0, 1} & set(PLANES[guide]))
        photos = [i for i in range(len(dataset)) if not self._needs_labels or dataset.labelled(i)]
        if not photos:
            raise InputError(f"a {guide} guide needs labels, and this dataset has none; only edge works without")
        count = min(limit or len(photos), len(photos))
        self._photos = [photos[i * len(photos) // count] for i in range(count)]  # spread over every folder
        # In every file name, so that fills made for other holes can never be scored against these.
        self.tag = hashlib.sha256(f"{dataset.fingerprint} {size} {seed}".encode()).hexdigest()[:6]

    def __len__(self) -> int:
        return len(self._photos)

    def names(self) -> Iterator[str]:
        """Of every case, without reading a photo."""
        return (self._name(index, masks) for index in self._photos for masks in self.masks)

    def _name(self, index: int, masks: str) -> str:
        return f"{index:06d}-{masks}-{self.tag}"

    def __iter__(self) -> Iterator[list[Case]]:
        draw = Masks(self.dataset, self.size, torch.device("cpu"))
        no_things, read = torch.zeros(1, self.size, self.size, dtype=torch.int16), 0
        for index in self._photos:
            try:
                photo, guide = self._read(index)
            except UNREADABLE as error:
                self.dataset.skip(str(self.dataset.path(index)), str(error))
                continue
            read += 1
            cases = []
            for name in self.masks:
                (kind, most), random = MASKS[name], stream(self.seed, index, name)
                hole = draw(kind, [random], no_things, most)[0].numpy()
                cases.append(Case(self._name(index, name), name, photo, hole, guide, int(random.integers(2**31))))
            yield cases
        if not read:
            raise InputError("none of the photos could be read")

    def _read(self, index: int) -> tuple[np.ndarray, Guide | None]:
        pixels = read_pixels(self.dataset.path(index))
        crop = Crop.centre(*pixels.shape[:2])
        photo = cut_photo(pixels, crop, self.size)
        if self._needs_labels and (layout := self.dataset.layout(index, pixels.shape[:2])):
            segments, planes = cut_labels(layout.ids, crop, self.size), PLANES[self.guide]
            return photo, Guide(layout.classes[segments] if 0 in planes else None, segments if 1 in planes else None)
        return photo, Guide(edges=canny(torch.from_numpy(photo)[None])[0].numpy()) if self.guide == "edge" else None


def filler(model: Inpainter) -> Callable[[Case], np.ndarray]:
    """Fill through the public interface, which never sees the pixels in the hole."""
    return lambda case: model.fill(case.holed, case.hole, case.guide, case.seed)


class Export:
    """What another tool needs: images/NAME.png, black in the hole, and masks/NAME.png, white in the hole."""

    def __init__(self, cases: Cases, folder: Path, overwrite: bool = False) -> None:
        self.folder = folder
        self._outputs = Outputs((path for name in cases.names() for path in self._files(name)), overwrite)

    def _files(self, name: str) -> list[Path]:
        return [self.folder / kind / f"{name}.png" for kind in ("images", "masks")]

    def write(self, case: Case) -> None:
        for path, pixels in zip(self._files(case.name), (case.holed, case.hole * np.uint8(255)), strict=True):
            with self._outputs.writing(path) as scratch:
                Image.fromarray(pixels).save(scratch, "PNG", compress_level=1)


class SavedFills:
    """Another tool's fills of exported cases. A file's name must contain its case's name."""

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
                "use the dataset, --masks, --size, --seed and --limit of the --export that it was made from"
            )
        path = self._paths[case.name]
        try:
            fill = read_pixels(path)
        except UNREADABLE as error:  # skipping it would score this tool on other photos than its rivals
            raise InputError(f"cannot read the fill {path}: {error}") from error
        if fill.shape != case.photo.shape:
            raise InputError(f"{path} is {fill.shape[1]}x{fill.shape[0]}; its photo was {len(case.photo)} px square")
        return fill
