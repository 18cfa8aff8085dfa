"""Filling a folder of photos, on several threads and ranks."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fastfill.errors import InputError
from fastfill.inpaint.crops import Crop
from fastfill.inpaint.filling import fill_photo
from fastfill.inpaint.layouts import choose_method, layout_kind, predict_layout
from fastfill.inpaint.loading import open_runtime
from fastfill.inpaint.segmenters import load_segmenter
from fastfill.inpaint.threads import map_with_runtime
from fastfill.io.fill_files import FillFiles
from fastfill.io.guide_files import write_layout
from fastfill.io.guides import Guide
from fastfill.io.images import Photo
from fastfill.io.pairing import Failure, Pair
from fastfill.progress import Callback, Reporter
from fastfill.ranks import Ranks
from fastfill.runtime import Runtime

LARGE_HOLE = 0.75  # a hole over this fraction of the image suggests an inverted mask


@dataclass(frozen=True)
class FillResult:
    """Says what `Inpainter.fill_folder` did, in all ranks together."""

    written: list[Path]
    failed: list[Failure]
    """A (photo, reason) for each result that was not written."""
    unused_masks: list[Path]


class FolderFiller:
    """Fills `files` with `runtime`.

    It loads the models of `auto` on `device` at once, so that a bad one stops the run and not each photo.
    """

    def __init__(self, files: FillFiles, runtime: Runtime, device: str | torch.device | None) -> None:
        self.files, self.runtime, self.config = files, runtime, (config := files.config)
        if config.auto:
            method = choose_method(config.method, "refill", config.first_model is not None)
            self._kind = layout_kind(runtime)
            first_model = runtime if config.first_model is None else open_runtime(config.first_model, device)
            self._first_model = first_model if method == "refill" else None
            self._segmenter = load_segmenter(config.segmenter, device)

    def run(self, ranks: Ranks, progress: Callback | None) -> FillResult:
        """Fill this rank's part. Each rank reports on its own photos, and the leader on the run as a whole."""
        files, pairs = self.files, self.files.pairing.pairs
        own, leader = Reporter(progress), Reporter(progress if ranks.leads else None)
        unpaired, unused = files.pairing.unpaired, files.pairing.unused_masks
        for failure in unpaired:
            leader.say(f"error: {failure.reason}")
        for path in unused:
            leader.say(f"{path}: this mask was not used")

        part, errors = ranks.split(pairs), dict[Pair, str]()
        threaded = len(part) > 1 and not self.config.auto
        outcomes = map_with_runtime(self.runtime, self._fill, part) if threaded else (self._fill(pair) for pair in part)
        with closing(outcomes):
            counted = leader.track("filling", part, len(part)) if files.from_folder else part
            for pair, outcome in zip(counted, outcomes, strict=True):
                try:
                    if isinstance(outcome, InputError):
                        raise outcome
                    data, notes = outcome
                    files.write(pair, data)  # here, so that no worker thread waits for the disk
                except InputError as error:
                    errors[pair] = " ".join(str(error).splitlines())
                    notes = [f"error: {errors[pair]}"]
                for note in notes:
                    own.say(note)

        errors = {pair: reason for each in ranks.gather(errors) for pair, reason in each.items()}
        written = [files.target(pair) for pair in pairs if pair not in errors]
        if files.from_folder:
            what = "photos" if len({pair.photo for pair in pairs}) == len(pairs) else "results"
            leader.say(f"wrote {len(written)} of {len(pairs) + len(unpaired)} {what} to {files.out}")
        failed = [Failure(pair.photo, errors[pair]) for pair in pairs if pair in errors]
        return FillResult(written, unpaired + failed, unused)

    def _fill(self, pair: Pair) -> tuple[bytes, list[str]] | InputError:
        """Return the encoded result and any notes for the user, or the error that stopped it."""
        try:
            photo, hole, guide = self.files.read(pair)
            with self.files.naming(pair):
                guide = self._find_guide(photo, hole) if self.config.auto else guide
                filled, crops = fill_photo(self.runtime, photo, hole, guide, self.config.seed)
                return self.files.encode(filled), _notes(pair, hole, crops)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds the image while this waits in the queue

    def _find_guide(self, photo: Photo, hole: np.ndarray) -> Guide:
        layout = predict_layout(photo, hole, self._segmenter, self._first_model)
        if self.config.save_layout:
            write_layout(layout, self.config.save_layout, self.config.overwrite)
        return layout.guide(self._kind)


def _notes(pair: Pair, hole: np.ndarray, crops: list[Crop]) -> list[str]:
    notes = []
    if not crops:
        notes.append(f"the mask {pair.mask} is empty (white is the hole), so nothing was filled")
    elif (scale := max(crop.scale for crop in crops)) > 1:
        notes.append(f"the fill was upscaled {scale:.1f}x, with detail borrowed from the photo")
    if (fraction := np.count_nonzero(hole) / hole.size) > LARGE_HOLE:
        notes.append(f"the hole is {fraction:.0%} of the photo; if that is the part to keep, see `invert_mask`")
    return [f"{pair.photo}: {note}" for note in notes]
