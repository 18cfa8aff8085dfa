"""Labelling a folder of photos with a segmenter, as a COCO panoptic dataset."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from fastfill.data.datasets import Dataset
from fastfill.errors import InputError
from fastfill.inpaint.annotation.coco import Record
from fastfill.inpaint.annotation.folder import Folder
from fastfill.inpaint.annotation.labelling import label
from fastfill.inpaint.segmenters import load_segmenter, locate
from fastfill.inpaint.threads import in_order
from fastfill.io.categories import THINGS, class_of, name_of
from fastfill.io.files import clean_termination
from fastfill.io.pixel_limit import own_pixel_limit
from fastfill.paths import PathLike
from fastfill.progress import Callback, Reporter
from fastfill.ranks import join

THREADS = 3  # one image is segmented while others are read and written


@dataclass
class Summary:
    """Says what `annotate` did, in all ranks together."""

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


@own_pixel_limit()
@clean_termination()  # it writes on several threads
def annotate(
    photos: PathLike,
    out: PathLike,
    segmenter: PathLike | None = None,
    *,
    keep: str | Sequence[str] = (),
    min_share: float = 0,
    threshold: float | None = None,
    overlays: bool = True,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    progress: Callback | None = None,
    distributed: bool = True,
) -> Summary:
    """Label every photo under `photos` into the dataset `out`.

    The same call again labels what is new or changed, and removes what is gone. Files in `out` that it did not write,
    or that were changed since, are never removed, and are replaced only with `overwrite`.
    With `keep`, a photo joins only if a segment of one of those classes covers the fraction `min_share` of it.
    "things" is any thing. If `distributed`, the ranks of torchrun or Slurm divide the photos among them.
    """
    photos, out, keep = Path(photos), Path(out), [keep] if isinstance(keep, str) else keep
    wanted = {index for name in keep for index in _classes(name)}
    if not 0 <= min_share <= 1 or (min_share and not wanted):
        raise InputError("`min_share` must be from 0 to 1, and needs a class to keep")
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
    with join(f"annotate {out.resolve()} {settings} {overlays} {paths}", distributed) as ranks:
        # Each gather waits for all ranks, so that none reads the folder while the leader changes it.
        report = Reporter(progress if ranks.leads else None)
        folder = Folder(out, root, paths, settings, overlays)
        records = {path: record for path in paths if (record := folder.finished(path))}
        summary, missing = Summary(resumed=len(records)), [path for path in paths if path not in records]
        changed = ranks.gather(folder.adopt(missing) if ranks.leads else [])[0]
        folder.claim(paths, missing, overwrite)
        model = load_segmenter(segmenter, ranks.device(device), threshold) if missing else None
        ranks.gather(None)
        if ranks.leads:
            folder.publish(records.values())  # without this file, `train` would take the label PNGs for photos
            summary.removed, summary.stale = folder.prune(records, missing, changed)
        summary = ranks.gather(summary)[0]

        part, results = ranks.split(missing), dict[Path, Record | str]()
        try:
            if model is not None:
                with closing(in_order(partial(label, folder, model, wanted), part, THREADS, THREADS)) as labelled:
                    results.update(zip(report.track("labelling", part, len(part)), labelled, strict=True))
            results = {path: result for each in ranks.gather(results) for path, result in each.items()}
        finally:
            records |= {path: result for path, result in results.items() if not isinstance(result, str)}
            if ranks.leads:
                folder.publish(records[path] for path in paths if path in records)
        ranks.gather(None)
    summary.skipped = {path: cause for path in missing if isinstance(cause := results[path], str)}
    summary.kept = sum(record["kept"] for record in records.values())
    summary.left_out = len(records) - summary.kept
    _report(summary, out, report)
    return summary


def _report(summary: Summary, out: Path, report: Reporter) -> None:
    for path, cause in summary.skipped.items():
        report.say(f"error: {path}: {cause}")
    for path in summary.stale:
        report.say(f"{path}: no longer part of the dataset, but it has been changed, so it stays")
    counts = {
        "done before": summary.resumed,
        "left out by `keep`": summary.left_out,
        "removed, as they are no longer in the source": summary.removed,
        "unreadable": len(summary.skipped),
    }
    notes = "".join(f"; {count:,} {what}" for what, count in counts.items() if count)
    if summary.kept or not summary.left_out:
        report.say(f"{out} holds {summary.kept:,} model-labelled photos{notes}")


def _classes(name: str) -> Iterable[int]:
    if name.strip().lower() == "things":
        return range(1, THINGS + 1)
    if not (index := class_of(name)):
        raise InputError(f"{name!r} is no class to keep photos by")
    return [index]


def _identity(segmenter: PathLike | None) -> str:
    """Describe a segmenter well enough to tell it from others, without saying where it is stored."""
    place = locate(segmenter)
    if isinstance(place, str):
        return place
    files, digest = sorted(place.glob("*.safetensors")) if place.is_dir() else [place], hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    return f"{'bundled' if segmenter is None else place.resolve().name} (sha256 {digest.hexdigest()[:16]})"
