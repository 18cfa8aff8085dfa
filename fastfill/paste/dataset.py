"""The scene generator, as a PyTorch dataset."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastfill.data.plan import stream
from fastfill.errors import InputError
from fastfill.paste.blends import Composite, compose, gap_of
from fastfill.paste.config import PasteConfig
from fastfill.paste.labelled_images import LabelledImages
from fastfill.paste.placement import Placement, place_objects
from fastfill.paste.rendering import Renderer
from fastfill.paste.sources import Backgrounds, Cutouts, Instance
from fastfill.paths import PathLike

Sample = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True, eq=False)
class Scene(Composite):
    """One placement in one blend. `source`, `counts` and `faults` are the placement's."""

    index: int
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
            raise InputError(f"`count` must be at least 1, got {count}")
        self.config = config = config or PasteConfig()
        if config.fine_tune:
            raise InputError("`fine_tune` needs an output folder; call fastfill.paste.generate, or give `model`")
        self.count, self.epoch = count, 0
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
        inpaints = "inpaint" in config.blend
        self.renderer = Renderer(model, device, inpaints=inpaints, width=2 * config.gap, seed=config.seed)
        self._latest: tuple[int, Placement] | None = None  # its other blends come next

    def __len__(self) -> int:
        return self.count * len(self.config.blend)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        return [self._sample(scene) for scene in self.renderer.fill([self.unfilled(index) for index in indices])]

    def set_epoch(self, epoch: int) -> None:
        """Go on to the next `count` placements. Call it before the epoch's workers start."""
        self.epoch = epoch

    @staticmethod
    def collate(samples: list[Sample]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        """Return a list of images and a list of targets, as detectors take them."""
        return [image for image, _ in samples], [target for _, target in samples]

    def batches(self, size: int, workers: int = 0) -> Iterator[tuple[list[Tensor], list[dict[str, Tensor]]]]:
        """Yield one epoch. Workers place the objects; with a GPU, this process fills each batch's seams at once."""
        for scenes in self.renderer.batches(self.unfilled, range(len(self)), size, workers):
            yield self.collate([self._sample(scene) for scene in scenes])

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
            number=number,
            blend=blend,
            image=image,
            gap=gap,
            index=index,
            instances=placement.instances,
            source=placement.source,
            counts=placement.counts,
            faults=placement.faults,
        )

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
