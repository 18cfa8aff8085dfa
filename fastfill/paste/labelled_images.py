"""Images and their instances, however they were labelled: by COCO or YOLO files, mask files or an alpha channel."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coder

from fastfill.data.datasets import coco, yolo
from fastfill.data.datasets.discovery import (
    ANNOTATIONS,
    FOREIGN,
    SUFFIXES,
    first_named,
    photo_folder,
    probed,
    walk_files,
)
from fastfill.data.datasets.source import Packed
from fastfill.errors import InputError
from fastfill.io.boxes import Box
from fastfill.io.mask_names import MaskNames
from fastfill.io.masks import read_hole

HELD_OUT = {"val", "valid", "validation", "test"}
PHOTO_AND_MASK = [[suffix, ".png"] for suffix in (".jpg", ".jpeg", ".heic", ".heif", ".hif", ".avif")]

Folders = tuple[str, ...]  # the folders above a photo, which are also those above its masks


class Label(NamedTuple):
    shape: Any
    """COCO polygons or run lengths, or a dict with "box", "yolo", "panoptic", "file" or "alpha"."""
    category: str
    crowd: bool = False

    @property
    def kind(self) -> str:
        if isinstance(self.shape, dict) and len(self.shape) == 1:
            ((kind, value),) = self.shape.items()
            return "box" if kind == "yolo" and len(value) == 4 else kind
        return "coco"


class LabelledImages:
    """Indexes `source`: an image, a COCO JSON file, or a folder with images and labelled datasets at any depth.

    With `cutouts`, each loose image is one object, named by its folder. `photos` is where COCO files find their images.
    """

    def __init__(self, source: Path, photos: Path | None = None, cutouts: bool = False) -> None:
        self.source, self.root = source, (source if source.is_dir() else source.parent).absolute()
        self.categories: dict[str, int | None] = {}  # each name's id, where its file gave one
        self.notes: list[str] = []
        self._paths, self._records, self._digest = Packed(), Packed(), hashlib.sha256()
        if source.is_dir():
            self._add_folder(photos, cutouts)
        elif not source.exists():
            raise InputError(f"{source} does not exist")
        elif source.suffix.lower() == ".json":
            self._add_coco(source.absolute(), photos)
        elif source.suffix.lower() in SUFFIXES:
            self._add(source.absolute(), [Label({"alpha": None}, source.stem)] if cutouts else [])
        else:
            raise InputError(f"{source} is not a folder, an image or a COCO JSON file")
        if not len(self):
            raise InputError(f"{source} holds no images" + "".join(f"; {note}" for note in self.notes[:1]))
        self.fingerprint = self._digest.hexdigest()[:16]  # of names, file sizes and labels; moving the folder keeps it
        del self._digest  # which cannot be pickled for a worker

    def __len__(self) -> int:
        return len(self._paths)

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self._paths[index]))

    def labels(self, index: int) -> list[Label]:
        return [Label(*label) for label in json.loads(self._records[index])[2]]

    def files(self, index: int) -> list[Path]:
        """Return the paths of an image and of its mask files."""
        return [self.path(index), *dict.fromkeys(filter(None, map(self._mask_file, self.labels(index))))]

    def _mask_file(self, label: Label) -> Path | None:
        if label.kind == "panoptic":
            return self.root / label.shape["panoptic"][0].replace("\\", "/")
        return self.root / label.shape["file"] if label.kind == "file" else None

    def mask(self, index: int, label: Label, shape: tuple[int, ...]) -> np.ndarray:
        """Return a label's mask, bool [H, W], in the upright image whose (H, W) is `shape`. A box is filled."""
        height, width = shape
        _check_shape(tuple(json.loads(self._records[index])[:2]), shape)
        outline, file = label.shape, self._mask_file(label)
        if file and label.kind == "file":
            mask = read_hole(file, invert=file.suffix.lower() == ".pbm")
        elif file:
            _, number, listed = outline["panoptic"]
            mask = coco.segment_ids(file, set(map(int, listed))) == int(number)
        else:
            if "yolo" in outline:
                outline = yolo.outline(outline["yolo"], height, width)
            elif "box" in outline:
                outline = yolo.rectangle(*outline["box"])
            runs = coco.run_lengths(outline, height, width)
            mask = np.zeros(shape, bool) if runs is None else decode(runs)
        _check_shape(mask.shape, shape)
        return mask

    def _add(self, path: Path, labels: list[Label], height: int = 0, width: int = 0) -> bool:
        if not path.is_file():
            return False
        record = json.dumps([height, width, labels], separators=(",", ":")).encode()
        self._paths.append(os.fsencode(path))
        self._records.append(record)
        self._digest.update(b"%b %d %b" % (os.fsencode(path.name), path.stat().st_size, record))
        for label in labels:
            self.categories.setdefault(label.category, None)
        return True

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _add_folder(self, photos: Path | None, cutouts: bool) -> None:
        loose, foreign = [], 0
        for name, children, files in walk_files(self.root):
            folder = Path(name)
            document = first_named(files, ("instances.json", *ANNOTATIONS))
            if document is None and not yolo.is_dataset(folder):
                if official := first_named(files, ["instances_*.json"]):
                    raise InputError(f"{folder} holds COCO annotations; give the one to use, such as {official}")
                loose += [folder / each for each in files if each.lower().endswith(SUFFIXES)]
                foreign += sum(each.lower().endswith(FOREIGN) for each in files)
                continue
            children.clear()
            if self._held_out(folder):
                continue
            if document:
                self._add_coco(folder / document, photos)
            else:
                self._add_yolo(folder)
        if foreign:
            self.notes.append(
                f"{foreign} raw, JPEG XL or JPEG 2000 files in {self.source} are left out; convert them to JPEG"
            )
        groups = defaultdict(list)
        for path in loose:
            groups[self._folders(path)].append(path)
        names = {folders: MaskNames(files) for folders, files in groups.items()}
        if cutouts:
            found = self._paired(loose, names)
        else:
            found = ((path, []) for path in loose if not self._is_mask(path, names[self._folders(path)]))
        for path, labels in found:
            self._add(path, labels)

    def _folders(self, path: Path) -> Folders:
        return tuple(part for part in path.relative_to(self.root).parts[:-1] if part.lower() not in ("images", "masks"))

    def _is_mask(self, path: Path, names: MaskNames) -> bool:
        name = Path(self._relative(path).lower())
        return names.is_mask(path) or name.suffix == ".pbm" or "masks" in name.parts

    def _held_out(self, folder: Path) -> bool:
        """Whether to leave out a labelled subfolder, which would leak a dataset's test images into training."""
        if held_out := any(part.lower() in HELD_OUT for part in folder.relative_to(self.root).parts):
            self.notes.append(f"{folder} is left out, because its name marks it as held-out data")
        return held_out

    def _add_coco(self, path: Path, photos: Path | None) -> None:
        annotations = coco.Annotations(path, boxes=True)
        names, records = annotations.names, list(annotations.records())
        kept = {key for key, (_, thing) in annotations.categories.items() if thing or not annotations.panoptic}
        for key in sorted(kept, key=lambda key: (len(key), key)):
            self.categories.setdefault(names[key], int(key) if key.isdecimal() else None)
        if not records:
            return
        root = photo_folder(path, [records[i][0] for i in probed(len(records))], photos).absolute()
        maps = self._relative(path.with_suffix("") if path.with_suffix("").is_dir() else path.parent / "panoptic")
        missing = 0
        for name, record in records:
            height, width, entries = json.loads(record)
            if annotations.panoptic and entries:
                file, segments = entries[0]
                listed = [segment[0] for segment in segments]
                entries = [({"panoptic": (f"{maps}/{file}", number, listed)}, *rest) for number, *rest in segments]
            if unknown := {key for _, key, _ in entries} - names.keys():
                raise InputError(f'{path}: category id {min(unknown)} is not among the "categories"')
            labels = [Label(shape, names[key], crowd in (1, "1")) for shape, key, crowd in entries if key in kept]
            missing += not self._add(root / name, labels, height, width)
        if missing:
            self.notes.append(f"{missing} images of {path} are not in {root}, and are left out")

    def _add_yolo(self, root: Path) -> None:
        names = yolo.read_names(root)
        for number, name in names.items():
            self.categories.setdefault(name, number + 1)
        for folder, children, files in walk_files(root):
            if self._held_out(Path(folder)):
                children.clear()
                continue
            for path in (Path(folder, name) for name in files if name.lower().endswith(SUFFIXES)):
                rows = yolo.read_rows(path, root)
                for number, _ in rows:
                    self.categories.setdefault(names.setdefault(number, str(number)), number + 1)
                self._add(path, [Label({"yolo": values}, names[number]) for number, values in rows])

    def _paired(self, files: list[Path], names: dict[Folders, MaskNames]) -> Iterable[tuple[Path, list[Label]]]:
        """Yield each photo with an object for each of its mask files, or with one that its alpha channel outlines."""
        groups = defaultdict(list)
        for path in files:
            folders = self._folders(path)
            groups[folders, names[folders].photo_stem(path)].append(path)
        for (folders, _), group in groups.items():
            category, named = folders[-1] if folders else self.root.resolve().name, names[folders]
            photos, masks = ([path for path in group if self._is_mask(path, named) == side] for side in (False, True))
            if not masks and sorted(path.suffix.lower() for path in photos) in PHOTO_AND_MASK:
                photos, masks = ([path] for path in sorted(photos, key=lambda path: path.suffix.lower()))
            if len(plain := [path.name for path in masks if not named.is_numbered(path)]) > 1 and photos:
                raise InputError(f"{photos[0]}: several masks match it ({', '.join(plain)})")
            shapes = [{"file": self._relative(mask)} for mask in masks if photos]
            for path in photos or masks:  # face_mask.png alone is an object
                yield path, [Label(shape, category) for shape in shapes] or [Label({"alpha": None}, category)]


def coco_fields(box: Box, mask: np.ndarray, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the "bbox", "area" and "segmentation" of a bool `mask` that lies at `box` in an image of `shape`."""
    whole = np.zeros(shape, np.uint8, order="F")
    whole[box.slices] = mask
    runs = {"size": shape, "counts": coder.encode(whole)["counts"].decode()}
    return {"bbox": [box.x0, box.y0, *box.shape[::-1]], "area": int(np.count_nonzero(mask)), "segmentation": runs}


def decode(runs: dict[str, Any]) -> np.ndarray:
    """Decode compressed run lengths to a bool [H, W] mask."""
    return np.ascontiguousarray(coder.decode(runs).view(bool))


def _check_shape(found: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if all(found) and found != tuple(shape):
        raise InputError(f"its labels are {found[1]}x{found[0]} but the upright photo is {shape[1]}x{shape[0]}")
