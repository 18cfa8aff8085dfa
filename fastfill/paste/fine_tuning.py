"""Fine-tuning the inpainter for the seams of one dataset."""

import os
from pathlib import Path

from fastfill.paste.config import PasteConfig, StaticConfig
from fastfill.paths import PathLike
from fastfill.progress import Callback
from fastfill.ranks import Ranks
from fastfill.train import fit

FOLDER = "inpainter"  # the training run, inside the dataset's folder

_SETTINGS = {
    "data": {"masks": {"gap": 0.6, "brush": 0.4}, "guides": {"none": 1.0}},
    # The paper's four discriminators take most of a step, and score whole objects, which a seam does not change.
    "loss": {"image": 0, "object": 0, "semantic": 0, "semantic_object": 0},
    "validation": {"images": 0},
}


def fine_tune(
    dataset: Path,
    out: Path,
    config: PasteConfig | StaticConfig,
    *,
    model: PathLike | None,
    device: str | None,
    ranks: Ranks,
    progress: Callback | None,
    photos: PathLike | None = None,
) -> Path:
    """Train `model` on `dataset` for `config.fine_tune` minutes, and return the new model's file.

    The run is kept in `out`, so an interrupted one resumes and a finished one is not repeated.
    """
    run = _SETTINGS | {"init": os.fspath(model or "bundled"), "minutes": config.fine_tune, "seed": config.seed}
    result = fit(
        dataset, out / FOLDER, run, photos=photos, device=device, progress=progress, distributed=ranks.world > 1
    )
    if not result.finished:
        raise KeyboardInterrupt  # training put off the signal until it had saved a checkpoint
    return result.model
