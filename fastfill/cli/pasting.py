"""One run of `fastfill paste`, from its options to its summary."""

import dataclasses
import hashlib
import re
import time
import warnings
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastfill.cli.console import say
from fastfill.cli.startup import loading
from fastfill.cli.tuning import FOLDER, fine_tuned
from fastfill.errors import InputError
from fastfill.paste.config import PasteConfig

if TYPE_CHECKING:
    from fastfill.paste.output import Output

SOURCES = ("objects", "backgrounds", "distractors")
GPU_SCENES, CPU_SCENES = 16, 2  # that a worker takes at a time
_COUNTS = {
    "shrunk": "were shrunk to fit",
    "skipped": "were skipped, for want of a free place or a usable cut-out",
    "dropped": "labels were dropped, because their objects are out of the frame or hidden",
    "crowds": "crowd labels are only in instances.json, because YOLO has no form for them",
}


class Request:
    """`settings` are the options that decide the dataset, by their names. All that is quick to check is checked."""

    def __init__(self, settings: dict[str, Any], out: Path, shard: str, overwrite: bool) -> None:
        blends = [name.strip().lower() for names in settings["blend"] or ["inpaint"] for name in names.split(",")]
        parsed = {"size": _size(settings["size"]), "blend": blends, "category": sorted(settings["category"] or ())}
        values: dict[str, Any] = settings | parsed
        self.config = PasteConfig(**{field.name: values[field.name] for field in dataclasses.fields(PasteConfig)})
        self.settings: dict[str, Any] = settings | {"blend": self.config.blend, "category": self.config.category}
        self.out, self.overwrite, (self.shard, self.shards) = out, overwrite, _shard(shard)
        for name in SOURCES:
            if settings[name] is not None and out.resolve().is_relative_to(Path(settings[name]).resolve()):
                raise InputError(f"{out} is inside the {name} {settings[name]}, which its scenes would join")
        if settings["fine_tune"] and "inpaint" not in self.config.blend:
            raise InputError("--fine-tune is for the blend inpaint, which --blend leaves out")
        if settings["fine_tune"] and self.shards > 1:
            raise InputError(
                f"each shard would train another model; run once with --fine-tune, then give all --model OUT/{FOLDER}"
            )

    def run(self, device: str | None, workers: int | None) -> None:
        output = self._open(device)
        self._paste(output, workers)
        journals = output.journals()
        if missing := len(journals.missing):
            say(
                f"shard {self.shard}/{self.shards} is done, and {missing:,} images are not here yet. Copy every "
                "shard's folder into one, and run the command on it without --shard to write the label lists"
            )
        else:
            _summarise(output, output.finish(journals))

    def _open(self, device: str | None) -> "Output":
        with loading():
            from fastfill.paste import PasteDataset
            from fastfill.paste.output import Output

        settings, inpaints = self.settings, "inpaint" in self.config.blend
        given = {name: settings[name] for name in (*SOURCES, "count", "photos", "model")}
        dataset = PasteDataset(config=self.config, device=device, **given)
        sources = {name: source.images for name in SOURCES if (source := getattr(dataset, name)) is not None}
        for note in dict.fromkeys(chain.from_iterable(photos.notes for photos in sources.values())):
            say(note)
        scenery = dataset.backgrounds.images
        say(
            f"found {len(dataset.objects):,} objects, and {len(scenery):,} backgrounds "
            f"{'with' if scenery.categories else 'without'} labels"
        )
        fingerprints = {name: sources[name].fingerprint if name in sources else None for name in SOURCES}
        if inpaints:
            _ = dataset.filler  # opened now, so that a wrong model or device is refused before the folder is made
            fingerprints["model"] = model_fingerprint(settings["model"])
        output = Output(self.out, dataset, settings["format"], f".{settings['image_format']}", self.overwrite)
        fingerprints |= {f"contents of the {name}": photos.digest_contents() for name, photos in sources.items()}
        output.claim(settings, fingerprints)
        photos = settings["photos"] and Path(settings["photos"])
        minutes, seed = settings["fine_tune"], self.config.seed
        dataset.model = fine_tuned([scenery.source], self.out, minutes, settings["model"], device, seed, photos)
        return output

    def _paste(self, output: "Output", workers: int | None) -> None:
        import torch

        from fastfill.cli.console import progress

        dataset, missing = output.dataset, output.journals().missing
        todo = missing[missing // len(self.config.blend) % self.shards == self.shard - 1]
        if len(missing) < len(dataset):
            say(f"{len(dataset) - len(missing):,} of {len(dataset):,} images are there already")
        if not len(todo):
            return
        size = GPU_SCENES if dataset.on_gpu else CPU_SCENES
        workers = min(torch.get_num_threads() if workers is None else workers, -(-len(todo) // size))
        scenes = chain.from_iterable(dataset.scenes(todo, size, workers if workers > 1 else 0))
        start, faults = time.monotonic(), set[str]()
        with progress(len(todo), True) as advance, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores, as was asked
            for scene in output.write(scenes, f"{self.shard}-of-{self.shards}"):
                for fault in sorted(set(scene.faults) - faults):
                    say(f"left out: {fault}")
                faults.update(scene.faults)
                advance()
        say(f"wrote {len(todo):,} images, {len(todo) / (time.monotonic() - start):.1f} a second")


def _size(text: str) -> tuple[int, int] | None:
    if text == "native":
        return None
    if not (match := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", text)):
        raise InputError(f'--size must be like 640x480, or "native", got {text!r}')
    return int(match[1]), int(match[2])


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard must be K/N with K from 1 to N, got {text!r}")
    return int(match[1]), int(match[2])


def model_fingerprint(model: str | None) -> str:
    from fastfill.inpaint.loading import model_path
    from fastfill.models.file import BUNDLED

    return hashlib.sha256((BUNDLED if model is None else model_path(model)).read_bytes()).hexdigest()[:16]


def _summarise(output: "Output", counts: Counter[str]) -> None:
    say(f"{output.path} holds {len(output.dataset):,} images of {counts['pasted']:,} pasted objects; see preview.jpg")
    for key, text in _COUNTS.items():
        if counts[key]:
            say(f"  {counts[key]:,} {text}")
    if output.format == "yolo-seg":
        say("  a YOLO polygon joins an object's pieces and holes by lines of no width; instances.json has exact masks")
