"""fastfill annotate"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fastfill.cli.console import hush_transformers, reporting
from fastfill.cli.options import Device, Overwrite, Segmenter
from fastfill.cli.startup import loading
from fastfill.errors import InputError


def annotate(
    photos: Annotated[Path, typer.Argument(help="A folder of photos, at any depth.")],
    out: Annotated[Path, Option("--out", "-o", help="The dataset's folder.")],
    keep: Annotated[
        list[str] | None,
        Option(metavar="CLASS", help='Keep only photos with this class, or with any of "things". Repeat for more.'),
    ] = None,
    min_share: Annotated[float, Option(min=0, max=1, help="The least fraction of the photo that it must cover.")] = 0,
    segmenter: Segmenter = None,
    threshold: Annotated[
        float | None, Option(min=0, max=1, help="A thing's least score. [default: the model's]")
    ] = None,
    overlays: Annotated[bool, Option(help="Draw each photo's labels into overlays/.")] = True,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Label a folder of photos with a segmenter, as a COCO panoptic dataset that train reads.

    The same command again resumes, labels the photos that are new or changed, and removes those that are gone.
    """
    with loading():
        hush_transformers()
        from fastfill.inpaint import annotation

    with reporting() as progress:
        summary = annotation.annotate(
            photos,
            out,
            segmenter,
            keep=keep or (),
            min_share=min_share,
            threshold=threshold,
            overlays=overlays,
            device=device,
            overwrite=overwrite,
            progress=progress,
        )
    if summary.left_out and not summary.kept:
        classes = " or ".join(keep or ())
        raise InputError(f"none of the {summary.left_out:,} photos shows {classes}; the dataset is empty")
    if summary.skipped:
        raise typer.Exit(1)
