"""The scene generator, as a PyTorch dataset."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from fastfill.data.datasets import PathLike
from fastfill.data.plan import stream
from fastfill.data.workers import map_in_workers
from fastfill.errors import InputError
from fastfill.inpaint import load
from fastfill.paste.blends import compose, gap_of
from fastfill.paste.config import PasteConfig
from fastfill.paste.labelled_images import LabelledImages
from fastfill.paste.placement import Placement, place_objects
from fastfill.paste.seams import SeamFiller
from fastfill.paste.sources import Backgrounds, Cutouts, Instance

Sample = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True, eq=False)
class Scene:
    """One placement in one blend. `source`, `counts` and `faults` are the placement's."""

    index: int
    number: int
    blend: str
    image: np.ndarray
    gap: np.ndarray
    instances: list[Instance]
    source: str
    counts: dict[str, int]
    faults: list[str]


class PasteDataset(Dataset[Sample]):
    """Makes `count` placements, each in every blend of `config`: the scenes that `generate` writes.

    A sample is a uint8 [3, H, W] image and a dict of "boxes" (x0, y0, x1, y1), "labels" (ids of `categories`), "masks",
    "area", "iscrowd", "ignore" (the gap) and "image_id". A DataLoader's workers fill seams on the CPU; `batches` fills
    them on the GPU if there is one.
    """

    def __init__(
        self,
        objects: PathLike,
        backgrounds: PathLike,
        count: int,
        config: PasteConfig | None = None,
        *,
        distractors: PathLike | None = None,
        photos: PathLike | None = None,
        model: PathLike | None = None,
        device: str | None = None,
    ) -> None:
        if count < 1:
            raise InputError(f"count must be at least 1, got {count}")
        self.config = config = config or PasteConfig()
        self.count, self.model, self.device, self.epoch = count, model, device, 0
        photos = None if photos is None else Path(photos)
        self.objects = Cutouts(
            LabelledImages(_part(objects, "objects_dir"), photos, cutouts=True), config, config.category
        )
        self.backgrounds = Backgrounds(LabelledImages(_part(backgrounds, "backgrounds"), photos), config)
        self.categories = _numbered(self.backgrounds.images.categories, self.objects.categories)
        self.distractors = None
        if distractors is not None:
            found = LabelledImages(_part(distractors, "distractor_objects_dir"), photos, cutouts=True)
            others = tuple(name for name in found.categories if name not in self.categories)
            if found.categories and not others:  # one of a labelled category would be a missing label
                name = next(iter(found.categories))
                raise InputError(
                    f"{distractors} has only labelled categories, such as {name!r}; distractors need others"
                )
            self.distractors = Cutouts(found, config, others)
        self._fillers: dict[tuple[PathLike | None, str | None], SeamFiller] = {}  # by model and device
        self._latest: tuple[int, Placement] | None = None  # its other blends come next

    def __len__(self) -> int:
        return self.count * len(self.config.blend)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        return [self._sample(scene) for scene in self._filled([self.unfilled(index) for index in indices])]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out a model on the GPU, or every worker that gets this dataset would start CUDA."""
        return {**self.__dict__, "_fillers": {key: each for key, each in self._fillers.items() if not each.on_gpu}}

    def set_epoch(self, epoch: int) -> None:
        """Go on to the next `count` placements. Call it before the epoch's workers start."""
        self.epoch = epoch

    @staticmethod
    def collate(samples: list[Sample]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        """Return a list of images and a list of targets, as detectors take them."""
        return [image for image, _ in samples], [target for _, target in samples]

    def batches(self, size: int, workers: int = 0) -> Iterator[tuple[list[Tensor], list[dict[str, Tensor]]]]:
        """Yield one epoch. Workers place the objects; with a GPU, this process fills each batch's seams at once."""
        for scenes in self.scenes(range(len(self)), size, workers):
            yield self.collate([self._sample(scene) for scene in scenes])

    def scenes(self, indices: Sequence[int], size: int, workers: int) -> Iterator[list[Scene]]:
        """Yield the finished scenes of `indices`, in order and `size` at a time."""
        on_gpu = self.on_gpu
        chunks = (indices[start : start + size] for start in range(0, len(indices), size))
        for result in map_in_workers(_Chunks(self, fill=not on_gpu), chunks, workers):
            if isinstance(result, InputError):
                raise result
            yield self._filled(result) if on_gpu else result

    @property
    def on_gpu(self) -> bool:
        """Whether seams are filled on a GPU. This loads the model, if any blend needs one."""
        return "inpaint" in self.config.blend and self.filler.on_gpu

    @property
    def filler(self) -> SeamFiller:
        key = self.model, "cpu" if get_worker_info() else self.device
        if key not in self._fillers:
            self._fillers[key] = SeamFiller(load(*key).runtime, 2 * self.config.gap)
        return self._fillers[key]

    def unfilled(self, index: int) -> Scene:
        """Return scene `index`. If its blend is "inpaint", it is still the hard paste."""
        config, index = self.config, range(len(self))[index]
        number, which = divmod(index + self.epoch * len(self), len(config.blend))
        if (latest := self._latest) is None or latest[0] != number:
            self._latest = latest = (
                number,
                place_objects(number, config, self.backgrounds, self.objects, self.distractors),
            )
        placement, blend = latest[1], config.blend[which]
        image = compose(placement.background, placement.patches, blend, stream(config.seed, number, "motion"))
        gap = gap_of(image.shape, placement.patches, config.gap, config.gap)
        return Scene(
            index, number, blend, image, gap, placement.instances, placement.source, placement.counts, placement.faults
        )

    def _filled(self, scenes: list[Scene]) -> list[Scene]:
        if todo := [scene for scene in scenes if scene.blend == "inpaint"]:
            streams = [stream(self.config.seed, scene.number, "seams") for scene in todo]
            threads = torch.get_num_threads()
            torch.set_num_threads(1)  # as in a worker: the kernels' choice of method, and so their rounding, follows it
            try:
                self.filler([scene.image for scene in todo], [scene.gap for scene in todo], streams)
            finally:
                torch.set_num_threads(threads)
        return scenes

    def _sample(self, scene: Scene) -> Sample:
        for fault in scene.faults:
            warnings.warn(f"left out: {fault}", stacklevel=1)
        instances = scene.instances
        masks = np.zeros((len(instances), *scene.gap.shape), bool)
        for mask, each in zip(masks, instances, strict=True):
            mask[each.box.slices] = each.mask
        return torch.from_numpy(scene.image).permute(2, 0, 1), {
            "boxes": torch.tensor([each.box for each in instances], dtype=torch.float32).view(-1, 4),
            "labels": torch.tensor([self.categories[each.category] for each in instances], dtype=torch.int64),
            "masks": torch.from_numpy(masks),
            "area": torch.tensor([np.count_nonzero(each.mask) for each in instances], dtype=torch.float32),
            "iscrowd": torch.tensor([each.crowd for each in instances], dtype=torch.int64),
            "ignore": torch.from_numpy(scene.gap),
            "image_id": torch.tensor(scene.index + 1),
        }


@dataclass
class _Chunks(Dataset[list[Scene] | InputError]):
    dataset: PasteDataset
    fill: bool

    def __getitem__(self, indices: Iterable[int]) -> list[Scene] | InputError:
        try:
            scenes = [self.dataset.unfilled(int(index)) for index in indices]
            return self.dataset._filled(scenes) if self.fill else scenes
        except InputError as error:  # a DataLoader would wrap it in a traceback
            return error


def _part(source: PathLike, name: str) -> Path:
    """The root of a Cut, Paste and Learn dataset stands for its folder `name`."""
    return Path(source, name) if Path(source, "objects_dir").is_dir() else Path(source)


def _numbered(*sources: dict[str, int | None]) -> dict[str, int]:
    """Give each name the id that its file gave it if that is free, and otherwise a new one. Ids are in rising order."""
    ids: dict[str, int] = {}
    for name, wanted in (pair for source in sources for pair in source.items()):
        if name not in ids and wanted is not None and wanted not in ids.values():
            ids[name] = wanted
    for name in sorted({name for source in sources for name in source} - ids.keys()):
        ids[name] = max(ids.values(), default=0) + 1
    return dict(sorted(ids.items(), key=lambda pair: pair[1]))
