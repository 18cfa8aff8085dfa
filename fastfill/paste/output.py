"""The folder that `generate` writes: images, ignore masks, labels, settings and the preview."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
from PIL import Image

from fastfill.data.datasets import yolo
from fastfill.io.encoding import encode, write_photo
from fastfill.io.files import atomic, sweep
from fastfill.io.images import SUFFIXES, Photo
from fastfill.paste.dataset import PasteDataset, Scene
from fastfill.paste.folder import OutputFolder, write_in_threads
from fastfill.paste.journal import Journals, Record, appender
from fastfill.paste.labelled_images import coco_fields
from fastfill.paste.preview import SCENES, preview
from fastfill.paste.sources import Instance

VALIDATION = 10  # YOLO needs a validation split, which gets one placement in this many
SPLITS = ("train.txt", "val.txt")


class PasteOutput(OutputFolder):
    """Writes the scenes of `dataset` to the folder `path`, and then the files that list them."""

    def __init__(self, path: Path, dataset: PasteDataset, overwrite: bool = False) -> None:
        self.dataset, self.format, self.suffix = dataset, dataset.config.format, f".{dataset.config.image_format}"
        yolo_lists = () if self.format == "coco" else (*SPLITS, "data.yaml")
        super().__init__(path, "paste", ("instances.json", "preview.jpg", *yolo_lists), overwrite)
        self.journal_folder = path / "journal"
        self._classes = {name: number for number, name in enumerate(dataset.categories)}

    def journals(self) -> Journals:
        """Read which scenes are finished."""
        return Journals(self.journal_folder, len(self.dataset), self._is_complete)

    def _has_scenes(self) -> bool:
        return any(self.path.glob("images/[!.]*"))

    def _has_scenes_past_count(self) -> bool:
        return Journals(self.journal_folder, len(self.dataset), lambda _: False).beyond

    def _is_complete(self, record: Record) -> bool:
        """A scene that was copied in from a shard with other settings or sources is not, and so is made again."""
        return record.get("run", self._run) == self._run and all(map(Path.exists, self._files(record["name"])))

    def _files(self, name: str) -> list[Path]:
        labels = [] if self.format == "coco" else [self.path / "labels" / f"{name}.txt"]
        return [self.path / "images" / f"{name}{self.suffix}", self.path / "ignore" / f"{name}.png", *labels]

    def write(self, scenes: Iterable[Scene], journal: str) -> Iterator[Scene]:
        """Write `scenes`, and yield each once its files are in place and it is in the journal named `journal`."""
        append = appender(self.journal_folder / f"{journal}.jsonl")
        for scene, record in write_in_threads(lambda scene: (scene, self._write(scene)), scenes):
            append(record)
            yield scene

    def _write(self, scene: Scene) -> Record:
        name = f"{scene.number:06d}" + f"_{scene.blend}" * (len(self.dataset.config.blend) > 1)
        (image, ignore, *labels), shape = self._files(name), scene.gap.shape
        write_photo(Photo(scene.image, "RGB"), image, SUFFIXES[self.suffix])
        with atomic(ignore) as scratch:
            Image.fromarray(scene.gap.view(np.uint8) * np.uint8(255)).save(scratch, "PNG", compress_level=1)
        counts = dict(scene.counts)
        if labels:
            with atomic(labels[0]) as scratch:
                _write_text(scratch, [self._row(each, shape) for each in scene.instances if not each.crowd])
            counts["crowds"] = sum(each.crowd for each in scene.instances)
        return {
            "index": scene.index,
            "name": name,
            "run": self._run,
            "image": {"height": shape[0], "width": shape[1], "blend": scene.blend, "background": scene.source},
            "annotations": [self._annotation(each, shape) for each in scene.instances],
            "counts": counts,
        }

    def _row(self, instance: Instance, shape: tuple[int, ...]) -> str:
        number = self._classes[instance.category]
        if self.format == "yolo":
            return yolo.box_row(number, instance.box, shape)
        return yolo.polygon_row(number, instance.box, instance.mask, shape)

    def _annotation(self, instance: Instance, shape: tuple[int, ...]) -> Record:
        fields = coco_fields(instance.box, instance.mask, shape)
        return {
            "category_id": self.dataset.categories[instance.category],
            "bbox": fields["bbox"],
            "area": fields["area"],
            "iscrowd": int(instance.crowd),
            "segmentation": [] if instance.box_only else fields["segmentation"],
            "pasted": instance.pasted,
        }

    def finish(self) -> tuple[int, Counter[str]]:
        """Write the files that list every scene, unless some are missing.

        Return the number of missing scenes, and the sums of the placements' counts.
        """
        journals = self.journals()
        if missing := len(journals.missing):
            return missing, Counter()
        blends, counts = len(self.dataset.config.blend), Counter[str]()
        for record in islice(journals, 0, None, blends):
            counts.update(record["counts"])
        with self._final_files.writing(self.path / "instances.json") as scratch, scratch.open("w") as file:
            self._write_coco(file, journals, counts)
        if self.format != "coco":
            self._write_splits(journals)
        shown = [(self._files(record["name"])[0], record) for record in islice(journals, SCENES)]
        sheet = Photo(preview(shown, self.dataset.categories), "RGB")
        self._final_files.write(self.path / "preview.jpg", encode(sheet, "JPEG", 85))
        for folder in (self.path, *(file.parent for file in self._files("any"))):
            sweep(folder)  # a shard may have been copied in with what a kill left
        return 0, counts

    def _write_coco(self, file: TextIO, journals: Journals, counts: Counter[str]) -> None:
        labels = ({"image_id": r["index"] + 1, **_outlined(each)} for r in journals for each in r["annotations"])
        lists: dict[str, Iterable[Record]] = {
            "licenses": [],
            "categories": ({"id": key, "name": name} for name, key in self.dataset.categories.items()),
            "images": ({"id": r["index"] + 1, "file_name": r["name"] + self.suffix, **r["image"]} for r in journals),
            "annotations": ({"id": key, **each} for key, each in enumerate(labels, 1)),
        }
        info = {"description": "Made by fastfill paste; see paste.json", "counts": dict(sorted(counts.items()))}
        file.write(f'{{"info": {json.dumps(info)}')
        for key, items in lists.items():  # an item at a time, so that memory does not grow with the dataset
            file.write(f',\n"{key}": [')
            file.writelines(f"{',' * bool(n)}\n{json.dumps(item)}" for n, item in enumerate(items))
            file.write("]")
        file.write("}\n")

    def _write_splits(self, journals: Journals) -> None:
        """All blends of a placement are on one side. A single placement has to serve as both."""
        count, blends = self.dataset.count, len(self.dataset.config.blend)
        held_out = range(min(VALIDATION, count) - 1, count, VALIDATION)
        for side, split in enumerate(SPLITS):
            records = (r for r in journals if (r["index"] // blends in held_out) == side or count == 1)
            with self._final_files.writing(self.path / split) as scratch:
                _write_text(scratch, (f"./images/{r['name']}{self.suffix}\n" for r in records))
        with self._final_files.writing(self.path / "data.yaml") as scratch:
            _write_text(scratch, [yolo.data_yaml(self.dataset.categories, SPLITS)])


def _outlined(label: Record) -> Record:
    """Give a label that has only a box that box as its outline, since COCO tools cannot draw an empty one."""
    if label["segmentation"]:
        return label
    x, y, width, height = label["bbox"]
    return label | {"segmentation": yolo.rectangle(x, y, width, height), "area": width * height, "box_only": True}


def _write_text(path: Path, parts: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
        file.writelines(parts)
