"""Read, fill and write a photo, or several at once."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fastfill.cli.console import describe, hush_transformers, progress, say
from fastfill.cli.jobs import Job, Work
from fastfill.cli.startup import loading
from fastfill.errors import InputError
from fastfill.io.encoding import check_writable, encode, write_encoded
from fastfill.io.guide_files import read_guide, write_layout
from fastfill.io.guides import Guide
from fastfill.io.images import Photo, read_photo
from fastfill.io.masks import check_hole, read_hole

if TYPE_CHECKING:
    from fastfill.inpaint.crops import Pass
    from fastfill.runtime import Runtime

    Fill = Callable[[Photo, np.ndarray, Guide | None], tuple[Photo, list[Pass]]]


@dataclass(frozen=True)
class Auto:
    method: str | None
    segmenter: str | None
    first_model: str | None
    save_layout: Path | None
    overwrite: bool


@dataclass(frozen=True)
class Settings:
    invert_mask: bool
    grow: int
    quality: int | None
    model: str | None
    device: str | None
    seed: int
    guide_kind: str | None
    labels: str | None
    auto: Auto | None


def fill_all(work: Work, settings: Settings, folder: bool) -> bool:
    """Whether every photo was filled. One that cannot be is named, and the rest go on."""
    jobs, filled = work.jobs, 0
    write = work.outputs.write if work.outputs else lambda path, data: write_encoded(data, path)
    for line in work.unpaired:
        say(f"error: {line}")
    for path in work.spare_masks:
        say(f"{path}: this mask was not used")

    @functools.lru_cache(1)  # one mask may serve every photo
    def hole_of(mask: str) -> np.ndarray:
        return read_hole(mask, settings.invert_mask, settings.grow)

    @functools.lru_cache(1)
    def guide_of(path: Path | None) -> Guide | None:
        return read_guide(path, settings.guide_kind, settings.labels) if path else None

    def read(job: Job) -> tuple[Photo, np.ndarray, Guide | None]:
        photo, hole, guide = read_photo(job.photo), hole_of(str(job.mask)), guide_of(job.guide)
        with _naming(job):
            check_hole(hole, photo)
            if guide is not None:
                guide.check_size(hole.shape)
            check_writable(photo, _format(job, photo), settings.quality)
        return photo, hole, guide

    def finish(job: Job) -> tuple[bytes | None, list[str]]:
        """The result's file, unless the photo failed, and what there is to say of it."""
        try:
            photo, hole, guide = first or read(job)
            with _naming(job):
                photo, passes = fill(photo, hole, guide)
                data = encode(photo, _format(job, photo), settings.quality)
        except (InputError, OSError) as error:
            return None, [f"error: {describe(error)}"]
        return data, _remarks(job, hole, [step.scale for step in passes])

    first = None if folder else read(jobs[0])  # bad input is refused without the wait for PyTorch
    runtime, fill = _filler(settings)
    from fastfill.inpaint.threads import in_lanes

    together = len(jobs) > 1 and settings.auto is None
    outcomes = in_lanes(runtime, finish, jobs) if together else (finish(job) for job in jobs)
    with progress(len(jobs), folder) as advance, closing(outcomes):
        for job, (data, lines) in zip(jobs, outcomes, strict=True):
            try:
                if data is not None:
                    with _naming(job):
                        write(job.out, data)  # here, so that no lane waits for the disk
                    filled += 1
            except InputError as error:
                lines = [f"error: {describe(error)}"]
            for line in lines:
                say(line)
            advance()
    total = len(jobs) + len(work.unpaired)
    if folder:
        what = "photos" if len({job.photo for job in jobs}) == len(jobs) else "results"
        say(f"wrote {filled} of {total} {what} to {jobs[0].out.parent}")
    return filled == total


@loading()
def _filler(settings: Settings) -> "tuple[Runtime, Fill]":
    """Load the models, so that one that cannot serve stops the run and not each photo."""
    hush_transformers()
    from fastfill.inpaint import load

    model, auto = load(settings.model, settings.device), settings.auto
    if auto is None:
        return model.runtime, functools.partial(model.fill_photo, seed=settings.seed)
    from fastfill.inpaint.editor import Editor
    from fastfill.inpaint.editor.scene import layout_kind

    editor = Editor(model, segmenter=auto.segmenter, first_model=auto.first_model, device=settings.device)
    _ = layout_kind(model), editor.first_model, editor.segmenter

    def fill(photo: Photo, hole: np.ndarray, _: Guide | None) -> "tuple[Photo, list[Pass]]":
        edit = editor.auto(photo, hole, auto.method)
        if auto.save_layout:
            write_layout(edit.layout, auto.save_layout, auto.overwrite)
        return model.fill_photo(photo, hole, edit.guide, settings.seed)

    return model.runtime, fill


def _format(job: Job, photo: Photo) -> str:
    return job.format or photo.format or "PNG"


def _remarks(job: Job, hole: np.ndarray, scales: list[float]) -> list[str]:
    lines = []
    if not scales:
        lines.append(f"the mask {job.mask} is empty (white is the hole), so nothing was filled")
    elif max(scales) > 1:
        lines.append(f"the fill was upscaled {max(scales):.1f}x, with detail borrowed from the photo")
    if (share := np.count_nonzero(hole) / hole.size) > 0.75:
        lines.append(f"the hole is {share:.0%} of the photo; if that is the part to keep, see --invert-mask")
    return [f"{job.photo}: {line}" for line in lines]


@contextmanager
def _naming(job: Job) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{job.photo}: {error}") from error
    except OSError as error:
        raise InputError(f"{error.filename or job.out}: cannot be written ({error.strerror or error})") from error
