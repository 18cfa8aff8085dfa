"""From a folder of photos to a model-labelled COCO panoptic dataset."""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from PIL import ExifTags, Image

from fastfill.data.datasets import Dataset
from fastfill.data.decoding import read_pixels
from fastfill.errors import InputError
from fastfill.inpaint.editor.instances import draw, list_instances
from fastfill.inpaint.segmenters import Segmenter, load_segmenter, locate
from fastfill.inpaint.threads import in_order
from fastfill.io.categories import CLASS_OF_ID, IDS, NAMES, THINGS, class_of, is_thing, name_of
from fastfill.io.encoding import encode
from fastfill.io.files import sweep
from fastfill.io.images import DECODER_ERRORS, SUFFIXES, Photo, read_photo
from fastfill.io.ledger import Outputs, adopt, is_entered, prune
from fastfill.io.metadata import read_exif
from fastfill.io.panoptic import id_colours

Record = dict[str, Any]
Name = str | os.PathLike[str]
DOCUMENT, SOURCE = "panoptic.json", "model-labelled"
PARTS = ("records", "images", "panoptic", "overlays")
LONGEST_NAME = 250  # file systems hold 255 bytes, and a record adds .json
THREADS = 3  # one photo is segmented while others are read and written


@dataclass
class Summary:
    kept: int = 0
    left_out: int = 0
    """Photos without a class of `keep`."""
    resumed: int = 0
    """Photos that an earlier run had finished."""
    removed: int = 0
    """Photos of an earlier run that are no longer in the source."""
    stale: list[Path] = field(default_factory=list)
    """Files that the dataset no longer needs, and that stay because they were changed after they were written."""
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
    overwrite: bool = False,
    progress: Callable[[list[Path]], Iterable[Path]] = iter,
) -> Summary:
    """Label every photo under `photos` into the dataset `out`.

    The same call again labels what is new or changed, and removes what is gone. Files in `out` that it did not write,
    or that were changed since, are never removed, and are replaced only with `overwrite`.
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
    folder.claim(paths, missing, overwrite)
    model = load_segmenter(segmenter, device, threshold) if missing else None
    folder.publish(records.values())  # without this file, `train` would take the label PNGs for photos
    summary.removed, summary.stale = folder.prune(records, missing)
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

    def claim(self, paths: list[Path], missing: list[Path], overwrite: bool) -> None:
        """Refuse to replace a file of the user's, or to exchange all of the dataset's photos for others."""
        document = self.out / DOCUMENT
        planned = [file for path in missing for file in self._files_if_named(path)[: 3 + self.overlays]]
        self._changed = self._adopt(missing) if document.exists() and not is_entered(document) else []
        known = any(file.exists() for path in paths for file in self._files_if_named(path)[:1])
        if not known and not overwrite and any(self._recorded()):
            raise InputError(
                f"none of the photos of {self.out} is in {self.root}, so all would be removed; "
                "use another folder, or give --overwrite"
            )
        self._outputs = Outputs([document, *planned], overwrite)

    def prune(self, finished: dict[Path, Record], missing: list[Path]) -> tuple[int, list[Path]]:
        """Remove the files of all but `finished` photos. Returns how many photos are gone, and the files that stay."""
        wanted = {file for path, record in finished.items() for file in self._files(path)[: 4 if record["kept"] else 1]}
        sweep(self.out)
        records, *others = (prune(self.out / part, wanted) for part in PARTS)
        again = {file for path in missing for file in self._files_if_named(path)}
        changed = [*self._changed, *(file for part in others for file, removed in part.items() if not removed)]
        return len(records.keys() - again), [file for file in changed if file not in wanted and file not in again]

    def _adopt(self, missing: list[Path]) -> list[Path]:
        """Give ledgers to a dataset without any. Returns the files left out, for being newer than its last run."""
        document, own, changed = self.out / DOCUMENT, list[Path](), list[Path]()
        for files in self._recorded():
            written = max(files[0].stat().st_mtime_ns, document.stat().st_mtime_ns)
            for file in filter(Path.exists, files):
                (own if file.stat().st_mtime_ns <= written else changed).append(file)
        for files in filter(None, map(self._files_if_named, missing)):
            own += [] if files[0].exists() else files  # what a run that was killed before the record may have left
        adopt(own)
        adopt([document])
        return changed

    def _recorded(self) -> Iterator[list[Path]]:
        """The files of each photo that has a record."""
        for file in (self.out / "records").rglob("*.json"):
            with suppress(*DECODER_ERRORS):
                record = json.loads(file.read_bytes())
                if (files := self._files_of(record["name"], record["stem"]))[0] == file:
                    yield files

    def _names(self, path: Path) -> tuple[str, str]:
        """Of the photo and of its labels, which take the photo's suffix too where another has its stem."""
        name = Path(os.path.relpath(path, self.root))
        if ".." in name.parts or "\\" in name.as_posix():
            raise InputError("a COCO file cannot hold its name")
        shared = self._stems[str(path.with_suffix("")).casefold()] > 1 or name.with_suffix("").suffix
        stored = name
        if _is_heic(path):
            stored = name.with_name(f"{name.name}.jpg")
            while (self.root / stored).exists():  # the source holds a converted copy too
                stored = stored.with_name(f"{stored.name}.jpg")
        if len(os.fsencode(stored.name)) > LONGEST_NAME:
            raise InputError(f"its name is over {LONGEST_NAME} bytes long; shorten it")
        return stored.as_posix(), (name if shared else name.with_suffix("")).as_posix()

    def _files(self, path: Path) -> list[Path]:
        return self._files_of(*self._names(path))

    def _files_if_named(self, path: Path) -> list[Path]:
        try:
            return self._files(path)
        except InputError:
            return []

    def _files_of(self, name: str, stem: str) -> list[Path]:
        """A photo's file in each of `PARTS`."""
        names = (f"{name}.json", name, f"{stem}.png", f"{stem}.jpg")
        return [self.out / part / each for part, each in zip(PARTS, names, strict=True)]

    def finished(self, path: Path) -> Record | None:
        try:
            file, *others = self._files(path)
            record = json.loads(file.read_bytes())
            same = record["source"] == _stamp(path) and (record["name"], record["stem"]) == self._names(path)
        except DECODER_ERRORS:
            return None
        return record if same and (not record["kept"] or all(map(Path.exists, others[: 2 + self.overlays]))) else None

    def label(self, path: Path, segmenter: Segmenter | None) -> Record | str:
        """Write one photo's files, and return its record or why it cannot be read."""
        assert segmenter is not None
        try:
            (name, stem), stamp, pixels = self._names(path), _stamp(path), read_pixels(path)
            converted = _converted(path)
        except DECODER_ERRORS as error:
            return str(error).removeprefix(f"{path}: ")
        found = segmenter.segment(pixels)
        instances = list_instances(found)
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
            with self._outputs.writing(image) as scratch:
                if converted:
                    scratch.write_bytes(converted)
                else:
                    shutil.copyfile(path, scratch)
            self._outputs.write(labels, encode(Photo(id_colours(found.ids), "RGB"), "PNG"))
            if self.overlays:
                self._outputs.write(overlay, encode(Photo.from_pil(draw(pixels, found, instances)), "JPEG", 85))
        record = {"name": name, "stem": stem, "source": stamp, "shape": found.ids.shape, "kept": kept}
        record["segments"] = segments if kept else []
        self._outputs.write(file, json.dumps(record).encode())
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
        self._outputs.write(self.out / DOCUMENT, json.dumps(document).encode())
        return len(kept)


def _is_heic(path: Path) -> bool:
    return SUFFIXES.get(path.suffix.lower()) == "HEIF"


def _converted(path: Path) -> bytes | None:
    """The file to store for a photo that most COCO tools would misread: they ignore EXIF, and cannot open HEIC."""
    if _is_heic(path):
        photo = read_photo(path)
        info = {key: value for key, value in photo.info.items() if key != "cicp"}  # a tag that JPEG cannot hold
        return encode(replace(photo, pixels=photo.colour, mode=photo.mode.removesuffix("A"), info=info), "JPEG")
    with Image.open(path) as stored:
        if read_exif(stored).get(ExifTags.Base.Orientation) not in range(2, 9):
            return None
    photo = read_photo(path)
    return encode(photo, photo.format or "PNG")


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
