"""`generate`, which writes a pasted dataset. It imports what is heavy only once its arguments have passed."""

import time
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastfill.io.pixel_limit import own_pixel_limit
from fastfill.paste.config import MAX_SCENES, MAX_WORKERS, PasteConfig, check_job, checked, format_size, whole_number
from fastfill.paths import PathLike
from fastfill.progress import Callback, Reporter
from fastfill.ranks import Ranks, join
from fastfill.settings import with_settings

if TYPE_CHECKING:
    from fastfill.paste.output import PasteOutput

_COUNTS = {
    "shrunk": "were shrunk to fit",
    "skipped": "were skipped, for want of a free place or a usable cut-out",
    "dropped": "labels were dropped, because their objects are out of the frame or hidden",
    "crowds": "crowd labels are only in instances.json, because YOLO has no form for them",
}


@dataclass(frozen=True)
class PasteResult:
    """What a call of `generate` did. It is the same on every rank."""

    folder: Path
    images: int
    """The size of the whole dataset: `count` times the number of blends."""
    written: int
    """The images that this call wrote. The others were there already, or belong to other shards."""
    missing: int
    """The images that other shards have yet to supply. The label lists are written only if this is 0."""
    counts: Counter[str]
    """Objects "pasted", "shrunk" and "skipped", and labels "dropped" and "crowds". Empty while images are missing."""
    faults: tuple[str, ...]
    """A line for each unusable source file that this call drew and left out."""


@own_pixel_limit()
def generate(
    objects: PathLike,
    backgrounds: PathLike,
    count: int,
    out: PathLike,
    config: PasteConfig | None = None,
    *,
    distractors: PathLike | None = None,
    photos: PathLike | None = None,
    model: PathLike | None = None,
    device: str | None = None,
    workers: int | None = None,
    shard: str = "1/1",
    overwrite: bool = False,
    progress: Callback | None = None,
    distributed: bool = True,
    **settings: Any,
) -> PasteResult:
    """Paste `objects` on `backgrounds` in `count` placements, and write them to `out` as a labelled dataset.

    `settings` replace fields of `config`. The same call again resumes, and a higher `count` adds scenes. `distractors`
    are pasted on top without labels, `photos` is where COCO files find their images, and `model` fills the seams.
    `overwrite` replaces label lists that have been changed since they were written.

    Under torchrun or srun the ranks divide the scenes, unless `distributed` is false, and only rank 0 calls `progress`.
    Each has `workers` processes. For machines that share no disk, `shard="K/N"` makes only the K-th of N parts.
    """
    config = with_settings(config or PasteConfig(), settings)
    count = checked("count", count, whole_number(1, MAX_SCENES))
    checked("workers", workers or 0, whole_number(0, MAX_WORKERS))
    options: dict[str, Any] = {"distractors": distractors, "photos": photos, "model": model}
    paths = {"objects": objects, "backgrounds": backgrounds} | options
    part, parts = check_job(out, paths, config, shard)

    from fastfill.paste.dataset import PasteDataset
    from fastfill.paste.fine_tuning import fine_tune
    from fastfill.paste.output import PasteOutput

    with join(f"paste {Path(out).absolute()} {part}/{parts}", distributed) as ranks:
        reporter = Reporter(progress if ranks.leads else None)
        scene_config = with_settings(config, {"fine_tune": 0})
        dataset = PasteDataset(objects, backgrounds, count, scene_config, device=ranks.device(device), **options)
        output = PasteOutput(Path(out), dataset, overwrite)
        _claim(output, asdict(config) | paths | {"count": count, "size": format_size(config.size)}, ranks, reporter)
        if config.fine_tune:
            scenery = dataset.backgrounds.images.source
            dataset.renderer.model = fine_tune(
                scenery, output.path, config, model=model, device=device, ranks=ranks, progress=progress, photos=photos
            )
        written, faults = _write_scenes(output, Ranks(part - 1, parts), ranks, workers, reporter)
        missing, counts = ranks.gather(output.finish() if ranks.leads else (0, Counter[str]()))[0]
    result = PasteResult(output.path, len(dataset), written, missing, counts, faults)
    _summarise(result, config, shard, reporter)
    return result


def _claim(output: "PasteOutput", settings: dict[str, Any], ranks: Ranks, reporter: Reporter) -> None:
    """Report what the sources hold, and bind the folder to them, to the model and to `settings`."""
    from fastfill.paste.fingerprints import ContentDigests

    dataset = output.dataset
    named: dict[str, Any] = {
        "objects": dataset.objects,
        "backgrounds": dataset.backgrounds,
        "distractors": dataset.distractors,
    }
    sources = {name: source.images for name, source in named.items() if source is not None}
    for note in dict.fromkeys(chain.from_iterable(images.notes for images in sources.values())):
        reporter.say(note)
    reporter.say(
        f"found {len(dataset.objects):,} objects, and {len(sources['backgrounds']):,} backgrounds "
        f"{'with' if sources['backgrounds'].categories else 'without'} labels"
    )
    fingerprints = {name: sources[name].fingerprint if name in sources else None for name in named}
    if dataset.renderer.inpaints:
        dataset.renderer.filler()  # so that a wrong model or device is refused before the folder is made
        fingerprints["model"] = dataset.renderer.model_fingerprint()
    digests = ContentDigests(output.journal_folder / "sources.json", ranks)
    fingerprints |= {f"contents of the {name}": digests.digest(images) for name, images in sources.items()}
    output.claim(settings, fingerprints, ranks)
    digests.save()


def _write_scenes(
    output: "PasteOutput", shard: Ranks, ranks: Ranks, workers: int | None, reporter: Reporter
) -> tuple[int, tuple[str, ...]]:
    """Write this rank's part of what the shard lacks. Return the count of images, and the faults, of all ranks."""
    import numpy as np

    dataset = output.dataset
    missing = ranks.gather(output.journals().missing if ranks.leads else np.empty(0, int))[0]
    if len(missing) < len(dataset):
        reporter.say(f"{len(dataset) - len(missing):,} of {len(dataset):,} images are there already")
    # Whole placements are divided, so that each is drawn once for all its blends.
    placements = missing // len(dataset.config.blend)
    of_shard: Any = np.intersect1d(placements, shard.split(range(dataset.count)))
    todo = missing[np.isin(placements, ranks.split(of_shard))]
    start, faults = time.monotonic(), set[str]()

    def report(found: list[str]) -> None:
        for fault in sorted(set(found) - faults):
            reporter.say(f"left out: {fault}")
        faults.update(found)

    if len(todo):
        journal = f"{shard.rank + 1 + shard.world * ranks.rank}-of-{shard.world * ranks.world}"
        scenes = output.write(dataset.renderer.scenes(dataset.unfilled, todo, workers), journal)
        for scene in reporter.track("pasting", scenes, len(todo)):
            report(scene.faults)
    counts, found = zip(*ranks.gather((len(todo), faults)), strict=True)
    report([*chain.from_iterable(found)])
    if written := sum(counts):
        reporter.say(f"wrote {written:,} images, {written / (time.monotonic() - start):.1f} a second")
    return written, tuple(sorted(faults))


def _summarise(result: PasteResult, config: PasteConfig, shard: str, reporter: Reporter) -> None:
    if result.missing:
        return reporter.say(
            f"shard {shard} is done, and {result.missing:,} images are not here yet. Copy every shard's folder into "
            "one, and run again on it without `shard` to write the label lists"
        )
    pasted = result.counts["pasted"]
    reporter.say(f"{result.folder} holds {result.images:,} images of {pasted:,} pasted objects; see preview.jpg")
    for key, text in _COUNTS.items():
        if result.counts[key]:
            reporter.say(f"  {result.counts[key]:,} {text}")
    if config.format == "yolo-seg":
        reporter.say(
            "  a YOLO polygon joins an object's pieces and holes by lines of no width; instances.json has exact masks"
        )
