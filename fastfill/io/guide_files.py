"""From a user's guide, however it was saved, to a `Guide`; and a layout back to a file."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from fastfill.errors import InputError
from fastfill.io.categories import CLASS_OF_ID, IDS, NAMES, class_of, is_thing
from fastfill.io.files import atomic
from fastfill.io.guides import Guide
from fastfill.io.images import Photo, read_photo
from fastfill.io.label_files import MALFORMED, by_name, read_labels
from fastfill.io.ledger import Outputs
from fastfill.io.masks import MASK_FORMATS
from fastfill.io.panoptic import Panoptic, id_colours, spread
from fastfill.paths import PathLike

FILE_KINDS = ("panoptic", "semantic", "edge")
IGNORE = 255  # in a class map, as most datasets write it; the same as 0
THICKEST_LINE = 0.03  # of the longer side: what is thicker is not taken for a sketch unasked

Labels = PathLike | Mapping[Any, Any] | list[Any]


def read_guide(path: PathLike, kind: str | None = None, labels: Labels | None = None) -> Guide:
    """Read a COCO panoptic PNG, a class map or a sketch. `kind`, one of `FILE_KINDS`, is needed only where in doubt.

    `labels` names the image's values: a COCO panoptic JSON file, or a legend such as {1: "sky", "#ff0000": "car"},
    "1=sky,2=tree" or a JSON file of one. By default `find_labels` looks for the file.
    """
    path = Path(path)
    image = read_photo(path, MASK_FORMATS)
    try:
        if labels is None and kind != "edge":
            labels = find_labels(path)
        return guide_in(image, kind, None if labels is None else _parsed(labels, path), path.name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def find_labels(path: Path) -> Path | None:
    """Find a guide's JSON file: one of its name, or a dataset's that lists it (its folder's name, or panoptic)."""
    folder = path.absolute().parent
    if (own := path.with_suffix(".json")).is_file():
        return own
    for shared in filter(Path.is_file, (folder.parent / f"{folder.name}.json", folder / "panoptic.json")):
        with suppress(InputError, *MALFORMED):  # then it is some other file, and nothing to do with this image
            if path.name in by_name(read_labels(shared, path)["annotations"]):
                return shared
    return None


def guide_in(image: Photo, kind: str | None = None, labels: Any = None, name: str = "") -> Guide:
    """Interpret an image as a guide. `labels` is a legend or parsed JSON, in which `name` finds a dataset's entry."""
    if kind not in (None, *FILE_KINDS):
        raise InputError(f"unknown guide kind {kind!r}; choose from {', '.join(FILE_KINDS)}")
    if kind == "edge":
        return Guide.from_edges(_lines(image))
    if labels is None and kind == "panoptic":
        raise InputError("a panoptic guide needs its JSON file; give it as `labels`")
    if labels is None:
        return _unlabelled(image, kind)
    try:
        segments = _segments(labels, name)
        legend = segments if segments is not None else {_value(key): class_of(each) for key, each in labels.items()}
    except MALFORMED as error:
        raise InputError('its labels are neither COCO panoptic JSON nor a legend such as {"1": "sky"}') from error
    values = _listed(image, legend, blended=segments is None)
    guide = Guide.from_panoptic(values, {value: (0, *IDS)[index] for value, index in legend.items()})
    return guide if (kind == "panoptic" if kind else segments is not None) else Guide(guide.classes)


def layout_files(path: PathLike, overwrite: bool = False) -> tuple[Path, Path]:
    """Return the PNG and JSON paths of `write_layout`. Unless `overwrite`, a JSON file of the user's is refused."""
    path = Path(path)
    if path.suffix.lower() != ".png":
        raise InputError(f"{path}: a layout's name must end in .png")
    Outputs([labels := path.with_suffix(".json")], overwrite)
    return path, labels


def write_layout(layout: Panoptic, path: PathLike, overwrite: bool = False) -> None:
    """Write a COCO panoptic PNG, and its JSON under the same name. The ids are chosen to differ as colours."""
    (path, labels), categories, areas = layout_files(path, overwrite), layout.categories, layout.areas
    colours = (np.arange(len(layout.classes), dtype=np.int64) * 0x9E5779 % 2**24).astype("<u4")  # odd, so one to one
    segments = [
        {"id": int(colours[segment]), "category_id": category, "area": int(areas[segment]), "iscrowd": 0}
        for segment, category in categories.items()
    ]
    used = sorted({CLASS_OF_ID[category] for category in categories.values()} - {0})
    named = [{"id": IDS[index - 1], "name": NAMES[index - 1], "isthing": int(is_thing(index))} for index in used]
    document = {"annotations": [{"file_name": path.name, "segments_info": segments}], "categories": named}
    with atomic(path) as scratch:
        Image.fromarray(id_colours(colours[layout.ids])).save(scratch, "PNG")
        Outputs([labels], overwrite).write(labels, json.dumps(document, indent=1).encode())


def _parsed(labels: Labels, image: Path) -> Any:
    if not isinstance(labels, str | os.PathLike):
        return labels
    if isinstance(labels, str) and "=" in labels and not labels.lower().endswith(".json"):
        return dict(pair.partition("=")[::2] for pair in labels.split(",") if pair.strip())
    return read_labels(Path(labels), image)


def _segments(labels: Any, name: str) -> dict[int, int] | None:
    """{segment id: class} from a COCO panoptic file, one annotation or its "segments_info"; None from a legend."""
    entry = {"segments_info": labels} if isinstance(labels, list) else labels
    if "annotations" in entry:
        found = entry["annotations"] if len(entry["annotations"]) == 1 else by_name(entry["annotations"]).get(name, [])
        if len(found) != 1:
            raise InputError(f"its JSON has {len(found)} annotations with the file_name {name!r}, and needs one")
        entry = found[0] | {"categories": entry.get("categories")}
    elif "segments_info" not in entry:
        return None
    # Names decide, since most datasets number their categories afresh.
    names = {_whole(each["id"]): each["name"] for each in entry.get("categories") or () if "name" in each}
    given = {
        _value(each["id"]): _whole(each.get("category", each.get("category_id"))) for each in entry["segments_info"]
    }
    return {segment: class_of(names.get(category, category)) for segment, category in given.items()}


def _whole(value: Any) -> str:
    return str(value).removesuffix(".0")


def _value(key: Any) -> int:
    """A legend's key, which is a stored value or a colour, as `_readings` gives it."""
    text = _whole(key).strip()
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return int.from_bytes(bytes.fromhex(text[1:]), "little")
    if not text.isdecimal():
        raise InputError(f"a legend's keys are values or colours, as in 1=sky or #ff0000=car, and not {text!r}")
    return int(text)


def _readings(image: Photo) -> list[np.ndarray]:
    """The numbers that the image may stand for, likeliest first: palette indices, greys, R + 256 G + 65536 B."""
    colour = image.colour
    readings = []
    if (colour == colour[..., :1]).all():
        grey = colour[..., 0].astype(np.int32)
        readings.append(grey // 257 if image.white > 255 and not (grey % 257).any() else grey)
    if image.indexed is not None:
        indices = np.asarray(image.indexed).astype(np.int32)
        # An optimiser turns a grey map into a palette with no unused entry, whose indices mean nothing.
        readings.insert(len(readings) if np.bincount(indices.ravel()).all() else 0, indices)
    rgb = np.broadcast_to(image.eight_bit().colour[..., :3], (*colour.shape[:2], 3))
    readings.append(rgb @ np.array([1, 256, 65536], np.int32))
    return readings if image.alpha is None else [each * (image.alpha > image.white / 2) for each in readings]


def _listed(image: Photo, legend: dict[int, int], blended: bool) -> np.ndarray:
    """The reading that `legend` explains best. If `blended`, the soft rim of a painted shape joins the nearest."""
    readings = _readings(image)
    values = max(readings, key=lambda each: np.count_nonzero(np.isin(each, list(legend)) & (each != 0)))
    colours = values is readings[-1]
    if (blank := 0xFFFFFF if colours else IGNORE) not in legend:
        values = np.where(values == blank, 0, values)
    stray = ~np.isin(values, [0, *legend])
    if stray.any() and (not blended or cv2.erode(stray.view(np.uint8), np.ones((5, 5), np.uint8)).any()):
        found, counts = np.unique(values[stray], return_counts=True)
        most = found[np.argsort(-counts)[:3]].tolist()
        shown = ["#" + each.to_bytes(3, "little").hex() if blended and colours else each for each in most]
        raise InputError(f"it holds {', '.join(map(str, shown))}, which its labels do not list")
    return spread(values, ~stray, stray)


def _unlabelled(image: Photo, kind: str | None) -> Guide:
    maps = [np.where(each == IGNORE, 0, each) for each in _readings(image)[:-1]]
    maps = [each for each in maps if np.isin(each, list(CLASS_OF_ID)).all()]
    classes = next((each for each in maps if each.any()), None)
    if kind == "semantic":
        if not maps:
            raise InputError(
                "a class map is a grey or palette PNG of COCO category ids, with 0 for unknown; "
                "name other values with a legend in `labels`"
            )
        return Guide.from_classes(maps[0] if classes is None else classes)
    ink = _ink(image)
    thickness = 2 * cv2.distanceTransform(ink.view(np.uint8), cv2.DIST_L2, 3).max()
    sketch = 0 < thickness <= max(THICKEST_LINE * max(ink.shape), 8)
    two_tone = np.isin(image.colour, [0, image.white]).all() and (image.colour == image.colour[..., :1]).all()
    if sketch and (classes is None or two_tone):
        return Guide.from_edges(_lines(image))
    if classes is not None and not two_tone and (not sketch or len(np.unique(classes)) > 2):
        return Guide.from_classes(classes)
    raise InputError(
        "cannot tell what guide this is; give a panoptic PNG's JSON or a legend in `labels`, "
        "or set `guide_kind` to semantic (COCO category ids) or edge (a sketch)"
    )


def _ink(image: Photo) -> np.ndarray:
    """What differs from the paper, which is the commonest colour: so lines may be dark, light or on a clear layer."""
    flat = image.eight_bit()
    clear = flat.alpha is not None and np.median(flat.alpha) < 128
    planes = flat.pixels[..., -1:] if clear else flat.colour
    contrast = np.abs(planes - np.median(planes[::2, ::2], (0, 1)).astype(np.int16)).max(2).astype(np.uint8)
    if flat.alpha is not None:
        contrast[flat.alpha == 0] = 0
    return contrast > cv2.threshold(contrast, 0, 1, cv2.THRESH_OTSU)[0]


def _lines(image: Photo) -> np.ndarray:
    ink, grey = _ink(image), image.eight_bit().colour.mean(2)
    if grey[~ink].std() > 16 and image.alpha is None:
        raise InputError("this looks like a photo; a sketch is lines on plain paper, dark on light or light on dark")
    return ink
