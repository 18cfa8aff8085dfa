"""From a folder of photos to a model-labelled COCO panoptic dataset."""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import ExifTags, Image

from fastfill.data.categories import CLASS_OF_ID, IDS, NAMES, THINGS, class_of, is_thing, name_of
from fastfill.data.datasets import UNREADABLE, Dataset, read_pixels
from fastfill.data.encoding import write_photo
from fastfill.data.layouts import Panoptic, id_colours
from fastfill.data.metadata import read_exif
from fastfill.data.photos import FORMATS, Photo, read_photo
from fastfill.errors import InputError
from fastfill.files import atomic
from fastfill.inpaint.instances import draw, list_instances
from fastfill.inpaint.lanes import in_order
from fastfill.inpaint.segmenters import Segmenter, load_segmenter, locate

Record = dict[str, Any]
Name = str | os.PathLike[str]
DOCUMENT, SOURCE = "panoptic.json", "model-labelled"
LONGEST_NAME = 250  # file systems hold 255 bytes, and a record adds .json
THREADS = 3  # one photo is segmented while others are read and written


@dataclass
class Summary:
    kept: int = 0
    left_out: int = 0
    """Photos without a class of `keep`."""
    resumed: int = 0
    """Photos that an earlier run had finished."""
    skipped: dict[Path, str] = field(default_factory=dict)
    """Files that could not be read, each with its cause."""


def annotate(
    photos: Name,
    out: Name,
    segmenter: Name | None = None,
    *,
    keep: str | Sequence[str] = (),
    min_share: float = 0,
    threshold: float | None = None,
    overlays: bool = True,
    device: str | torch.device | None = None,
    progress: Callable[[list[Path]], Iterable[Path]] = iter,
) -> Summary:
    """Label every photo under `photos` into the dataset `out`. The same call again labels what is new or changed.

    With `keep`, a photo joins only if a segment of one of those classes covers `min_share` of it. "things" is any.
    """
    photos, out, keep = Path(photos), Path(out), [keep] if isinstance(keep, str) else keep
    wanted = {index for name in keep for index in _classes(name)}
    if not 0 <= min_share <= 1 or (min_share and not wanted):
        raise InputError("the least share of the photo must be from 0 to 1, and needs a class to keep")
    if photos.exists() and not photos.is_dir():
        raise InputError(f"{photos} is not a folder of photos")
    if out.resolve().is_relative_to(photos.resolve()) or photos.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{out} and {photos} must not lie inside one another")
    settings = {
        "segmenter": _identity(segmenter),
        "threshold": threshold,
        "keep": [name_of(index) for index in sorted(wanted)],
        "min_share": min_share,
    }
    dataset = Dataset.open(photos)
    root = dataset.sources[0].root if len(dataset.sources) == 1 else photos
    paths = list(dict.fromkeys(map(dataset.path, range(len(dataset)))))
    folder = _Folder(out, root, paths, settings, wanted, overlays)
    records = {path: record for path in paths if (record := folder.finished(path))}
    summary = Summary(resumed=len(records))
    missing = [path for path in paths if path not in records]
    model = load_segmenter(segmenter, device, threshold) if missing else None
    folder.publish(records.values())  # without this file, `train` would take the label PNGs for photos
    try:
        for path, result in in_order(
            lambda path: (path, folder.label(path, model)), progress(missing), THREADS, THREADS
        ):
            if isinstance(result, str):
                summary.skipped[path] = result
            else:
                records[path] = result
    finally:
        summary.kept = folder.publish(records[path] for path in paths if path in records)
    summary.left_out = len(records) - summary.kept
    return summary


def _classes(name: str) -> Iterable[int]:
    if name.strip().lower() == "things":
        return range(1, THINGS + 1)
    if not (index := class_of(name)):
        raise InputError(f"{name!r} is no class to keep photos by")
    return [index]


def _identity(segmenter: Name | None) -> str:
    """What tells one segmenter from another, without saying where it is stored."""
    place = locate(segmenter)
    if isinstance(place, str):
        return place
    files, digest = sorted(place.glob("*.safetensors")) if place.is_dir() else [place], hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    return f"{'bundled' if segmenter is None else place.resolve().name} (sha256 {digest.hexdigest()[:16]})"


class _Folder:
    """The dataset's files. A photo's record is written last, and says that its other files are whole."""

    def __init__(
        self, out: Path, root: Path, paths: list[Path], settings: Record, wanted: set[int], overlays: bool
    ) -> None:
        self.out, self.root, self.settings, self.wanted, self.overlays = out, root, settings, wanted, overlays
        self._stems = Counter(str(path.with_suffix("")).casefold() for path in paths)
        if not out.exists() or all(entry.name.startswith(".") for entry in out.iterdir()):
            return
        try:
            before = json.loads((out / DOCUMENT).read_bytes())["info"]["fastfill_annotate"]
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{out} is not empty, and was not made by fastfill annotate; use another folder"
            ) from error
        changes = [
            f"{key} was {before.get(key)} and is now {now}" for key, now in settings.items() if before.get(key) != now
        ]
        if changes and (out / "records").exists():
            raise InputError(f"{out} was begun with other settings: {'; '.join(changes)}. Use another folder")

    def _names(self, path: Path) -> tuple[str, str]:
        """Of the photo and of its labels, which take the photo's suffix too where another has its stem."""
        name = Path(os.path.relpath(path, self.root))
        if ".." in name.parts or "\\" in name.as_posix():
            raise InputError("a COCO file cannot hold its name")
        if len(os.fsencode(name.name)) > LONGEST_NAME:
            raise InputError(f"its name is over {LONGEST_NAME} bytes long; shorten it")
        shared = self._stems[str(path.with_suffix("")).casefold()] > 1 or name.with_suffix("").suffix
        return name.as_posix(), (name if shared else name.with_suffix("")).as_posix()

    def _files(self, path: Path) -> tuple[Path, Path, Path, Path]:
        (name, stem), out = self._names(path), self.out
        return (
            out / "records" / f"{name}.json",
            out / "images" / name,
            out / "panoptic" / f"{stem}.png",
            out / "overlays" / f"{stem}.jpg",
        )

    def finished(self, path: Path) -> Record | None:
        try:
            file, *others = self._files(path)
            record = json.loads(file.read_bytes())
            same = record["source"] == _stamp(path) and record["stem"] == self._names(path)[1]
        except UNREADABLE:
            return None
        return record if same and (not record["kept"] or all(map(Path.exists, others[: 2 + self.overlays]))) else None

    def label(self, path: Path, segmenter: Segmenter | None) -> Record | str:
        """Write one photo's files, and return its record or why it cannot be read."""
        assert segmenter is not None
        try:
            (name, stem), stamp, pixels = self._names(path), _stamp(path), read_pixels(path)
            with Image.open(path) as stored:
                # Most COCO tools ignore EXIF, so such a photo is stored upright, as its labels are.
                turned = read_exif(stored).get(ExifTags.Base.Orientation) in range(2, 9)
            upright = read_photo(path, (*FORMATS, "AVIF")) if turned else None
        except UNREADABLE as error:
            return str(error).removeprefix(f"{path}: ")
        found = segmenter.segment(pixels)
        layout = Panoptic.of(found.ids, found.categories)
        instances = list_instances(layout, found.scores)
        segments = [
            {
                "id": each.segment,
                "category_id": found.categories[each.segment],
                "iscrowd": 0,
                "bbox": [each.box.x0, each.box.y0, *each.box.shape[::-1]],
                "area": each.area,
                "score": round(found.scores[each.segment], 3),
            }
            for each in instances
        ]
        large = (each for each in instances if each.area >= self.settings["min_share"] * found.ids.size)
        kept = not self.wanted or any(CLASS_OF_ID[found.categories[each.segment]] in self.wanted for each in large)
        file, image, labels, overlay = self._files(path)
        if kept:
            _store(path, upright, image)
            write_photo(Photo(id_colours(found.ids), "RGB"), labels, "PNG")
            if self.overlays:
                write_photo(Photo.from_pil(draw(pixels, layout, instances)), overlay, "JPEG", 85)
        record = {"name": name, "stem": stem, "source": stamp, "shape": found.ids.shape, "kept": kept}
        record["segments"] = segments if kept else []
        _write_json(file, record)
        return record

    def publish(self, records: Iterable[Record]) -> int:
        """Write the COCO file, and return how many photos it lists."""
        kept = list(enumerate((record for record in records if record["kept"]), 1))
        description = f"Model-labelled by fastfill annotate, with the segmenter {self.settings['segmenter']}"
        document = {
            "info": {"description": description, "label_source": SOURCE, "fastfill_annotate": self.settings},
            "licenses": [],
            "categories": [
                {"id": key, "name": name, "isthing": int(is_thing(CLASS_OF_ID[key]))}
                for key, name in zip(IDS, NAMES, strict=True)
            ],
            "images": [
                {
                    "id": key,
                    "file_name": r["name"],
                    "height": r["shape"][0],
                    "width": r["shape"][1],
                    "label_source": SOURCE,
                }
                for key, r in kept
            ],
            "annotations": [
                {"image_id": key, "file_name": f"{r['stem']}.png", "segments_info": r["segments"]} for key, r in kept
            ],
        }
        _write_json(self.out / DOCUMENT, document)
        return len(kept)


def _store(source: Path, upright: Photo | None, target: Path) -> None:
    """Copy a photo, or write its `upright` form in the same format."""
    if upright and upright.format in FORMATS:
        return write_photo(upright, target, upright.format)
    with atomic(target) as scratch:
        if upright:
            kept = {key: upright.info[key] for key in upright.info.keys() & {"exif", "xmp"}}
            upright.to_pil().save(scratch, "AVIF", quality=95, subsampling="4:4:4", **kept)
        else:
            shutil.copyfile(source, scratch)


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _write_json(path: Path, content: Record) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content))
