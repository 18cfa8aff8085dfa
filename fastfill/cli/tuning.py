"""The --fine-tune option of the paste commands."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fastfill.cli.console import reporting

FOLDER = "inpainter"  # the training run, inside the command's output

FineTune = Annotated[
    float, typer.Option(min=0, metavar="MINUTES", help="First fine-tune the inpainter on these scenes for this long.")
]

_SETTINGS = {
    "data": {"masks": {"gap": 0.6, "brush": 0.4}, "guides": {"none": 1.0}},
    # The paper's four discriminators take most of a step, and judge whole objects, which a seam does not change.
    "loss": {"image": 0, "object": 0, "semantic": 0, "semantic_object": 0},
    "validation": {"images": 0},
}


def fine_tuned(
    scenes: Sequence[Path],
    out: Path,
    minutes: float,
    model: str | None,
    device: str | None,
    seed: int,
    photos: Path | None = None,
) -> str | None:
    """The model to fill seams with: `model` as it is or, given `minutes`, trained further on the datasets `scenes`.

    The run is kept in `out`, so an interrupted one resumes and a finished one is not repeated.
    """
    if not minutes:
        return model
    from fastfill.train import fit

    settings = {**_SETTINGS, "init": model or "bundled", "minutes": minutes, "seed": seed}
    with reporting() as progress:
        if not fit(scenes, out / FOLDER, settings, photos=photos, device=device, progress=progress).finished:
            raise typer.Exit(130)
    return str(out / FOLDER)
