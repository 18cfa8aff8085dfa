"""The folder of a labelled dataset: its file names, what is finished, and what may be replaced or removed."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from fastfill.errors import InputError
from fastfill.inpaint.annotation.coco import Record, coco_document
from fastfill.io import ledger
from fastfill.io.files import sweep
from fastfill.io.images import DECODER_ERRORS, SUFFIXES
from fastfill.io.resume import check_unchanged

DOCUMENT = "panoptic.json"
PARTS = ("records", "images", "panoptic", "overlays")
LONGEST_NAME = 250  # file systems hold 255 bytes, and a record adds .json


class Folder:
    """Keeps the dataset's files. A photo's record is written last, and says that its other files are whole."""

    def __init__(self, out: Path, root: Path, paths: list[Path], settings: Record, overlays: bool) -> None:
        self.out, self.root, self.settings, self.overlays = out, root, settings, overlays
        self._stems = Counter(str(path.with_suffix("")).casefold() for path in paths)
        if not out.exists() or all(entry.name.startswith(".") for entry in out.iterdir()):
            return
        try:
            before = json.loads((out / DOCUMENT).read_bytes())["info"]["fastfill_annotate"]
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{out} is not empty, and was not made by fastfill annotate; use another folder"
            ) from error
        if (out / "records").exists():
            check_unchanged(out, before, settings)

    def claim(self, paths: list[Path], missing: list[Path], overwrite: bool) -> None:
        """Refuse to replace a file of the user's, or to exchange all of the dataset's photos for others."""
        planned = [file for path in missing for file in self._files_if_named(path)[: 3 + self.overlays]]
        known = any(file.exists() for path in paths for file in self._files_if_named(path)[:1])
        if not known and not overwrite and any(self._recorded()):
            raise InputError(
                f"none of the photos of {self.out} is in {self.root}, so all would be removed; "
                "use another folder, or give `overwrite`"
            )
        self.outputs = ledger.Outputs([self.out / DOCUMENT, *planned], overwrite)

    def prune(self, finished: dict[Path, Record], missing: list[Path], changed: list[Path]) -> tuple[int, list[Path]]:
        """Remove the files of all but `finished` photos. Return how many photos are gone, and the files that stay.

        Those are the `changed` files from `adopt`, and the ones that differ from their ledger.
        """
        wanted = {file for path, record in finished.items() for file in self.files(path)[: 4 if record["kept"] else 1]}
        sweep(self.out)
        records, *others = (ledger.prune(self.out / part, wanted) for part in PARTS)
        again = {file for path in missing for file in self._files_if_named(path)}
        changed = [*changed, *(file for part in others for file, removed in part.items() if not removed)]
        return len(records.keys() - again), [file for file in changed if file not in wanted and file not in again]

    def adopt(self, missing: list[Path]) -> list[Path]:
        """Give ledgers to a dataset without any. Return the files left out, for being newer than its last run."""
        document, own, changed = self.out / DOCUMENT, list[Path](), list[Path]()
        if not document.exists() or ledger.is_entered(document):
            return []
        for files in self._recorded():
            written = max(files[0].stat().st_mtime_ns, document.stat().st_mtime_ns)
            for file in filter(Path.exists, files):
                (own if file.stat().st_mtime_ns <= written else changed).append(file)
        for files in filter(None, map(self._files_if_named, missing)):
            own += [] if files[0].exists() else files  # what a run that was killed before the record may have left
        ledger.adopt(own)
        ledger.adopt([document])
        return changed

    def _recorded(self) -> Iterator[list[Path]]:
        """Yield the files of each photo that has a record."""
        for file in (self.out / "records").rglob("*.json"):
            with suppress(*DECODER_ERRORS):
                record = json.loads(file.read_bytes())
                if (files := self._files_of(record["name"], record["stem"]))[0] == file:
                    yield files

    def names(self, path: Path) -> tuple[str, str]:
        """Return the photo's stored name and its labels' stem, which keeps the suffix if another photo has the stem."""
        name = Path(os.path.relpath(path, self.root))
        if ".." in name.parts or "\\" in name.as_posix():
            raise InputError("a COCO file cannot hold its name")
        shared = self._stems[str(path.with_suffix("")).casefold()] > 1 or name.with_suffix("").suffix
        stored = name
        if is_heic(path):
            stored = name.with_name(f"{name.name}.jpg")
            while (self.root / stored).exists():  # the source holds a converted copy too
                stored = stored.with_name(f"{stored.name}.jpg")
        if len(os.fsencode(stored.name)) > LONGEST_NAME:
            raise InputError(f"its name is over {LONGEST_NAME} bytes long; shorten it")
        return stored.as_posix(), (name if shared else name.with_suffix("")).as_posix()

    def files(self, path: Path) -> list[Path]:
        """Return a photo's file in each of `PARTS`."""
        return self._files_of(*self.names(path))

    def _files_if_named(self, path: Path) -> list[Path]:
        try:
            return self.files(path)
        except InputError:
            return []

    def _files_of(self, name: str, stem: str) -> list[Path]:
        names = (f"{name}.json", name, f"{stem}.png", f"{stem}.jpg")
        return [self.out / part / each for part, each in zip(PARTS, names, strict=True)]

    def finished(self, path: Path) -> Record | None:
        """Return a photo's record, if the photo is unchanged and its files are all there."""
        try:
            file, *others = self.files(path)
            record = json.loads(file.read_bytes())
            same = record["source"] == stamp(path) and (record["name"], record["stem"]) == self.names(path)
        except DECODER_ERRORS:
            return None
        return record if same and (not record["kept"] or all(map(Path.exists, others[: 2 + self.overlays]))) else None

    def publish(self, records: Iterable[Record]) -> None:
        """Write the COCO file."""
        self.outputs.write(self.out / DOCUMENT, json.dumps(coco_document(records, self.settings)).encode())


def is_heic(path: Path) -> bool:
    """Tell a HEIC file by its suffix."""
    return SUFFIXES.get(path.suffix.lower()) == "HEIF"


def stamp(path: Path) -> list[int]:
    """Return the size and time by which a changed photo is noticed."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
