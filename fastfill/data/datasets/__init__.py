"""Photo folders and COCO datasets behind one compact index."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from fastfill.data.datasets import coco
from fastfill.errors import InputError
from fastfill.io.images import DECODER_ERRORS, check_size
from fastfill.io.orientation import Orientation
from fastfill.io.panoptic import Panoptic

log = logging.getLogger(__name__)

SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".hif", ".avif",
    ".ppm", ".pgm", ".pbm",
)  # fmt: skip
FOREIGN = (".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw")  # photos that fastfill does not decode
ANNOTATIONS = ("panoptic.json", "instances.json", "annotations.json", "_annotations.coco.json")  # the first one wins
UNREADABLE = DECODER_ERRORS

PathLike = str | os.PathLike[str]


class Packed:
    """A list of byte strings in one buffer: 8 bytes of overhead each, and no objects for a forked worker to copy."""

    def __init__(self) -> None:
        self.data, self.ends = bytearray(), array("q", [0])

    def append(self, item: bytes) -> None:
        self.data += item
        self.ends.append(len(self.data))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(self.data[self.ends[index] : self.ends[index + 1]])


@dataclass
class Source:
    """The photos under one folder, with a label record for each if they came with a COCO file."""

    root: Path
    names: Packed = field(default_factory=Packed)
    records: Packed = field(default_factory=Packed)
    categories: coco.Categories = field(default_factory=dict)
    panoptic: Path | None = None  # the folder of label PNGs

    def __len__(self) -> int:
        return len(self.names)

    def path(self, index: int) -> Path:
        return self.root / os.fsdecode(self.names[index])

    def labelled(self, index: int) -> bool:
        return bool(self.records) and not self.records[index].endswith(b"[]]")


class Dataset:
    """Any number of photo folders and COCO datasets, as one numbered list of photos."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.skipped: dict[str, str] = {}  # the unreadable files met so far, each with its cause
        self._starts = [0, *accumulate(map(len, sources))]

    @classmethod
    def open(cls, paths: PathLike | Iterable[PathLike], images: PathLike | None = None) -> Dataset:
        """Index folders and COCO JSON files. `images` is where JSON files find their photos, if not beside them."""
        sources: list[Source] = []
        for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
            if not path.exists():
                raise InputError(f"{path} does not exist")
            if not path.is_dir() and path.suffix.lower() != ".json":
                raise InputError(f"{path} is not a dataset; give a folder of photos or a COCO JSON file")
            found = _open_folder(path, images) if path.is_dir() else [_open_coco(path, images)]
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
        """Changes with the photos' names, order or annotations, but not when the dataset is moved."""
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
        """A photo's labels, if it has any, checked against the (H, W) of the upright photo."""
        source, index = self._locate(index)
        if not source.labelled(index):
            return None
        height, width, labels = json.loads(source.records[index])
        if source.panoptic:
            layout = coco.panoptic_layout(labels, source.categories, source.panoptic)
        else:
            if not height or not width:
                height, width = shape or read_pixels(source.path(index)).shape[:2]
            layout = coco.instance_layout(labels, source.categories, height, width)
        height, width = layout.ids.shape
        if shape and shape != (height, width):
            raise InputError(f"its labels are {width}x{height} but the upright photo is {shape[1]}x{shape[0]}")
        return layout

    def skip(self, path: str, cause: str) -> None:
        """Count an unreadable file, and name it the first time."""
        if path not in self.skipped:
            self.skipped[path] = cause
            log.warning("Skipping %s: %s (%d skipped so far)", path, cause, len(self.skipped))


def read_pixels(path: Path) -> np.ndarray:
    """uint8 [H, W, 3], upright."""
    return read_reduced(path, lambda height, width: 1)[0]


def read_reduced(path: Path, reduction: Callable[[int, int], int]) -> tuple[np.ndarray, tuple[int, int]]:
    """The upright pixels, `reduction(H, W)` times smaller, which a JPEG decodes to much faster; and the full (H, W)."""
    with path.open("rb") as file:  # given the path, Pillow scrambles a grey TIFF that is stored on its side
        try:
            image: Image.Image = Image.open(file)
        except UnidentifiedImageError as error:
            raise InputError("not an image") from error
        except Image.DecompressionBombError as error:
            raise InputError(str(error)) from error
        check_size(*image.size)
        (width, height), factor = image.size, reduction(image.height, image.width)
        jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)  # a HEIC would give its thumbnail for a draft
        drafted = jpeg and factor > 1 and image.draft(None, (width // factor, height // factor))
        image.load()
        rgb = image
        if rgb.mode.startswith("I"):  # Pillow would clip 16-bit grey
            rgb = Image.fromarray((np.asarray(rgb) >> 8).astype(np.uint8))
        if rgb.mode != "RGB":
            rgb = rgb.convert("RGBA").convert("RGB")
        orientation = Orientation.of(image)
        pixels = orientation.upright(np.array(rgb))
        if drafted:
            return pixels, (width, height) if orientation.transpose else (height, width)
    return np.array(Image.fromarray(pixels).reduce(factor)) if factor > 1 else pixels, pixels.shape[:2]


def walk_files(root: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """`os.walk` in a fixed order, through links but into each folder once, without hidden files."""
    seen = set()
    for folder, children, files in os.walk(root, onerror=_unlistable, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(name for name in children if not name.startswith((".", "__MACOSX", "@eaDir")))
        yield folder, children, sorted(name for name in files if not name.startswith("."))


def _unlistable(error: OSError) -> None:
    log.warning("Skipping %s: %s", error.filename, error.strerror)


def first_named(files: list[str], patterns: Iterable[str]) -> str | None:
    """The JSON file that matches the earliest of the lower-case `patterns`, in any letter case."""
    documents = [name for name in files if name.lower().endswith(".json")]
    return next((name for pattern in patterns for name in documents if fnmatch(name.lower(), pattern)), None)


def _open_folder(root: Path, images: PathLike | None = None) -> list[Source]:
    """Loose photos at any depth, and the COCO datasets among them, whose label PNGs must not pass for photos."""
    sources, foreign = [loose := Source(root)], Counter[str]()
    for folder, children, files in walk_files(root):
        if document := first_named(files, ANNOTATIONS):
            sources.append(_open_coco(Path(folder, document), images, masks_needed=False))
            children.clear()
            continue
        if official := first_named(files, ("instances_*.json", "panoptic_*.json")):
            raise InputError(f"{root} holds COCO annotations; give the one to use, such as {Path(folder, official)}")
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        for name in files:
            if name.lower().endswith(SUFFIXES):
                loose.names.append(os.fsencode(prefix + name))
            elif name.lower().endswith(FOREIGN):
                foreign[Path(name).suffix.lower()] += 1
    for suffix, count in foreign.items():
        log.warning("Leaving out %d %s files in %s; convert them to JPEG to use them", count, suffix, root)
    return sources


def _open_coco(path: Path, images: PathLike | None, masks_needed: bool = True) -> Source:
    annotations = coco.Annotations(path)
    if annotations.maskless:
        if masks_needed:
            raise InputError(f"{path} has no masks for its images (boxes only?); give the folder of photos instead")
        log.warning("%s has no masks for its images (boxes only?), so they count as unlabelled", path)
    source = Source(path.parent, categories=annotations.categories)
    for name, record in annotations.records():
        source.names.append(os.fsencode(name))
        source.records.append(record)
    if not source:
        return source
    probes = probed(len(source))
    source.root = photo_folder(path, [os.fsdecode(source.names[i]) for i in probes], images)
    if annotations.panoptic:
        names = [label[0].replace("\\", "/") for i in probes for label in json.loads(source.records[i])[2]]
        folders = [path.with_suffix(""), path.parent / "panoptic"]
        source.panoptic = _folder_holding(names, folders, f"the label PNGs of {path}") if names else folders[0]
    return source


def probed(count: int) -> range:
    """The few of a COCO file's photos that are looked for, to tell where all of them are."""
    return range(0, count, -(-count // 64))


def photo_folder(path: Path, names: list[str], images: PathLike | None) -> Path:
    """Where the COCO file `path` has its photos, of which `names` are some. `images` is the place, if one was given."""
    # The official release keeps the photos of annotations/panoptic_val2017.json in val2017/ or images/val2017/.
    split, above = path.stem.rpartition("_")[2], path.absolute().parent.parent
    roots = [path.parent / "images", path.parent, above / split, above / "images" / split, above / "images"]
    return _folder_holding(names, [Path(images)] if images else roots, f"the photos of {path}")


def _folder_holding(names: list[str], folders: list[Path], what: str) -> Path:
    for folder in folders:
        if any((folder / name).is_file() for name in names):
            return folder
    raise InputError(f"cannot find {what}: {names[0]} is not in {folders[0]}")
