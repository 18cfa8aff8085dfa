"""Image folders and COCO datasets behind one compact index."""

from __future__ import annotations

import hashlib
import json
import logging
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from fastfill.data.datasets.coco import instance_layout, panoptic_layout
from fastfill.data.datasets.discovery import open_coco, open_folder
from fastfill.data.datasets.source import Source
from fastfill.data.decoding import read_pixels
from fastfill.errors import InputError
from fastfill.io.panoptic import Panoptic
from fastfill.paths import PathLike, as_paths

log = logging.getLogger(__name__)


class Dataset:
    """Indexes any number of image folders and COCO datasets as one list of images."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.skipped: dict[str, str] = {}  # the unreadable files met so far, each with its cause
        self._starts = [0, *accumulate(map(len, sources))]

    @classmethod
    def open(cls, paths: PathLike | Iterable[PathLike], images: PathLike | None = None) -> Dataset:
        """Index folders and COCO JSON files. `images` is where JSON files find their images, if not beside them."""
        sources: list[Source] = []
        folder = Path(images) if images else None
        for path in as_paths(paths):
            if not path.exists():
                raise InputError(f"{path} does not exist")
            if not path.is_dir() and path.suffix.lower() != ".json":
                raise InputError(f"{path} is not a dataset; give a folder of photos or a COCO JSON file")
            found = open_folder(path, folder) if path.is_dir() else [open_coco(path, folder)]
            if not any(found):
                raise InputError(f"{path} holds no photos")
            sources += filter(None, found)
        if not sources:
            raise InputError("no dataset was given")
        return cls(sources)

    def __len__(self) -> int:
        return self._starts[-1]

    @cached_property
    def has_labels(self) -> bool:
        return any(source.labelled(i) for source in self.sources for i in range(len(source.records)))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the images' names, order and annotations. Moving the dataset does not change it."""
        digest = hashlib.sha256()
        for source in self.sources:
            for part in (source.names.data, source.records.data, repr(sorted(source.categories.items())).encode()):
                digest.update(part)
        return digest.hexdigest()[:16]

    def _locate(self, index: int) -> tuple[Source, int]:
        which = bisect_right(self._starts, index) - 1
        return self.sources[which], index - self._starts[which]

    def path(self, index: int) -> Path:
        source, index = self._locate(index)
        return source.path(index)

    def labelled(self, index: int) -> bool:
        source, index = self._locate(index)
        return source.labelled(index)

    def layout(self, index: int, shape: tuple[int, ...] | None = None) -> Panoptic | None:
        """Return an image's labels, or None. `shape` is the (H, W) of the upright image, which they must match."""
        source, index = self._locate(index)
        if not source.labelled(index):
            return None
        height, width, labels = json.loads(source.records[index])
        if source.panoptic:
            layout = panoptic_layout(labels, source.categories, source.panoptic)
        else:
            if not height or not width:
                height, width = shape or read_pixels(source.path(index)).shape[:2]
            layout = instance_layout(labels, source.categories, height, width)
        height, width = layout.ids.shape
        if shape and shape != (height, width):
            raise InputError(f"its labels are {width}x{height} but the upright photo is {shape[1]}x{shape[0]}")
        return layout

    def skip(self, path: str, cause: str) -> None:
        """Count an unreadable file, and name it the first time."""
        if path not in self.skipped:
            self.skipped[path] = cause
            log.warning("Skipping %s: %s (%d skipped so far)", path, cause, len(self.skipped))
