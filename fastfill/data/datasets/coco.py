"""COCO panoptic and instance annotations: one small record per image, decoded into a layout when it is needed."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coder

from fastfill.errors import InputError
from fastfill.io.categories import CLASS_OF_ID, NAMES, THINGS, class_named
from fastfill.io.images import check_size
from fastfill.io.panoptic import Panoptic


class _Image(NamedTuple):
    name: str
    key: str
    height: int  # 0 if not stated
    width: int


class Annotations:
    """Reads one COCO JSON file. `records()` then gives each image's name and labels, once.

    With `boxes`, an annotation that has no mask is kept too, with {"box": [x, y, width, height]} as its shape.
    One that is marked "box_only", as `paste` writes them, has no mask, whatever its "segmentation".
    """

    def __init__(self, path: Path, boxes: bool = False) -> None:
        self.path, self.boxes = path, boxes
        self._labels: dict[str, list[bytes]] = defaultdict(list)
        self.panoptic = False
        try:
            content = json.loads(path.read_bytes(), object_hook=self._pack)
            self._images = sorted(content["images"], key=lambda image: image.name)
            categories = {(_key(entry["id"]), _category(entry)) for entry in content.get("categories") or ()}
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(f"{path} cannot be read as JSON: {error}") from error
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f'{path} is not COCO: it needs "images", each with "id" and "file_name"') from error
        for what, keys in (("images", (i.key for i in self._images)), ("categories", (key for key, _ in categories))):
            if repeated := [key for key, count in Counter(keys).items() if count > 1]:
                raise InputError(f"{path}: several {what} have the id {min(repeated)}, so their labels are ambiguous")
        self.categories = dict(categories) or {str(key): (index, index <= THINGS) for key, index in CLASS_OF_ID.items()}
        stated = {_key(entry["id"]): str(entry.get("name") or "").strip() for entry in content.get("categories") or ()}
        self.names = {key: stated.get(key) or (NAMES[c - 1] if c else key) for key, (c, _) in self.categories.items()}
        self.maskless = bool(content.get("annotations")) and not any(i.key in self._labels for i in self._images)

    def _pack(self, entry: dict[str, Any]) -> Any:
        """Shrink each entry as the parser finishes it, so that millions of them never exist as Python objects."""
        if "segments_info" in entry:
            self.panoptic = True
            segments = [(s["id"], _key(s["category_id"]), s.get("iscrowd")) for s in entry["segments_info"]]
            label: Any = (entry["file_name"], segments)
        elif (shape := _outline(entry)) and "image_id" in entry and not (self.boxes and _is_void(shape)):
            label = (shape, _key(entry["category_id"]), entry.get("iscrowd"))
        elif self.boxes and entry.get("bbox") and "image_id" in entry:
            label = ({"box": entry["bbox"]}, _key(entry["category_id"]), entry.get("iscrowd"))
        elif "file_name" in entry and "id" in entry:
            name = str(entry["file_name"]).replace("\\", "/")
            return _Image(name, _key(entry["id"]), int(entry.get("height") or 0), int(entry.get("width") or 0))
        else:
            return entry
        self._labels[_key(entry["image_id"])].append(json.dumps(label, separators=(",", ":")).encode())
        return None

    def records(self) -> Iterator[tuple[str, bytes]]:
        """Yield each file name, in order, with the JSON of [height, width, labels]."""
        for name, key, height, width in self._images:
            yield name, b"[%d,%d,[%b]]" % (height, width, b",".join(self._labels.pop(key, ())))


def _outline(entry: dict[str, Any]) -> Any:
    return None if entry.get("box_only") else entry.get("segmentation")


def _is_void(shape: Any) -> bool:
    """Some tools give a box the outline [[]], or one of two points."""
    return isinstance(shape, list) and len(shape) == 1 and np.size(shape[0][:6]) < 6


def _key(value: Any) -> str:
    """Return one spelling for an id, which tools write as 7, 7.0 or "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _category(entry: dict[str, Any]) -> tuple[int, bool]:
    """Return the class, and whether it is a thing. Names decide, since most datasets number their categories afresh."""
    index = class_named(str(entry["name"])) if "name" in entry else CLASS_OF_ID.get(int(entry["id"]), 0)
    return index, bool(int(entry.get("isthing", index <= THINGS)))


Categories = dict[str, tuple[int, bool]]


def _segment_table(entries: list[list[Any]], categories: Categories) -> tuple[np.ndarray, np.ndarray]:
    """Return the `Panoptic` id of each (_, category, iscrowd) entry, and the `Panoptic.classes` table."""
    segments = np.zeros(len(entries), np.int8 if len(entries) < 128 else np.int16)
    classes = np.zeros(len(entries) + 1, np.uint8)
    things = stuff = 0
    for i, (_, category, crowd) in enumerate(entries):
        if category not in categories:
            raise InputError(f'category id {category} is not among the "categories"')
        index, thing = categories[category]
        segments[i] = (things := things + 1) if thing and not int(crowd or 0) else (stuff := stuff - 1)
        classes[int(segments[i])] = index
    return segments, classes


def panoptic_layout(labels: list[Any], categories: Categories, folder: Path) -> Panoptic:
    """Decode a panoptic record, whose PNG is in `folder`."""
    name, entries = labels[0]
    numbers, classes = _segment_table(entries, categories)
    listed = {int(entry[0]): number for entry, number in zip(entries, numbers, strict=True)}
    ids = segment_ids(folder / name.replace("\\", "/"), set(listed))
    flat = ids.ravel()
    starts = np.r_[0, np.flatnonzero(flat[1:] != flat[:-1]) + 1]  # look up runs, which are far fewer than pixels
    present, runs = np.unique(flat[starts], return_inverse=True)
    found = set(present.tolist())
    if (extra := found - listed.keys() - {0}) and listed.keys() - found:
        raise InputError(f"{name} holds ids {sorted(extra)[:3]} in place of the segment ids in its segments_info")
    table = np.array([listed.get(value, 0) for value in present.tolist()], numbers.dtype)
    return Panoptic(table[runs].repeat(np.diff(starts, append=flat.size)).reshape(ids.shape), classes)


def segment_ids(path: Path, listed: set[int]) -> np.ndarray:
    """Read [H, W] ids: R + 256 G + 65536 B, or the stored values of a grey or palette PNG if the JSON lists those."""
    with Image.open(path) as image:
        check_size(*image.size)
        if len(image.getbands()) == 1:
            values = np.asarray(image)
            if image.mode not in ("L", "P") or listed <= set(np.flatnonzero(image.histogram()).tolist()):
                return values
        packed = image.convert("RGB").tobytes("raw", "RGBX")
        return np.frombuffer(packed, "<u4").reshape(image.height, image.width) & 0xFFFFFF


def _polygons(shape: list[Any], side: int) -> list[list[float]]:
    """Return flat lists of x, y, x, y, ..., from one polygon or several, each flat or as [x, y] pairs."""
    single = not isinstance(shape[0], list) or all(np.shape(part) == (2,) for part in shape)
    parts = [np.array(part, float).ravel() for part in ([shape] if single else shape)]
    parts = [part for part in parts if len(part) >= 6]
    if not all(np.abs(part).max() < 16 * side for part in parts):  # pycocotools allocates by the outline's length
        raise InputError("a polygon lies far outside the photo, or has a coordinate that is not a number")
    if parts and all(part.min() >= 0 and 0 < part.max() <= 1 for part in parts):
        raise InputError("a polygon's coordinates run from 0 to 1; COCO's are in pixels")
    return [part.tolist() for part in parts]


def run_lengths(shape: Any, height: int, width: int) -> dict[str, Any] | None:
    """Convert polygons or a run-length mask to pycocotools' compressed RLE. Return None if no polygon has an area."""
    if not isinstance(shape, dict):
        polygons = _polygons(shape, max(height, width))
        return coder.merge(coder.frPyObjects(polygons, height, width)) if polygons else None
    if [float(side) for side in shape["size"]] != [height, width]:
        raise InputError(f"a mask is {shape['size'][1]}x{shape['size'][0]} but the photo {width}x{height}")
    if isinstance(shape["counts"], str):
        return {"size": [height, width], "counts": shape["counts"]}
    counts = [int(count) for count in shape["counts"]]
    if sum(counts) != height * width or min(counts) < 0:  # pycocotools would leave the rest as it finds it in memory
        raise InputError(f"a mask's run lengths do not add up to {width}x{height} pixels")
    return coder.frPyObjects({"size": [height, width], "counts": counts}, height, width)


def instance_layout(labels: list[Any], categories: Categories, height: int, width: int) -> Panoptic:
    """Paint polygons and run-length masks of a height x width image, smaller ones on top."""
    numbers, classes = _segment_table(labels, categories)
    pairs = zip(labels, numbers, strict=True)
    masks = [(mask, number) for (shape, _, _), number in pairs if (mask := run_lengths(shape, height, width))]
    segments = np.zeros((height, width), numbers.dtype, order="F")
    for mask, number in sorted(masks, key=lambda pair: -int(coder.area(pair[0]))):
        segments[coder.decode(mask).view(bool)] = number
    return Panoptic(np.ascontiguousarray(segments), classes)
