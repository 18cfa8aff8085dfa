"""fastfill fill"""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from fastfill.cli.console import hush_transformers, reporting, say
from fastfill.cli.options import Device, FirstModel, How, Labels, Model, Overwrite, Quality, SaveLayout, Seed, Segmenter
from fastfill.cli.startup import loading
from fastfill.errors import InputError
from fastfill.ranks import join


class Format(str, Enum):
    jpg = "jpg"
    jpeg = "jpeg"
    png = "png"
    webp = "webp"
    tif = "tif"
    tiff = "tiff"
    heic = "heic"
    avif = "avif"


class GuideKind(str, Enum):
    panoptic = "panoptic"
    semantic = "semantic"
    edge = "edge"


def fill(
    image: Annotated[Path, typer.Argument(help="A photo, or a folder of photos.")],
    mask: Annotated[Path, typer.Argument(help="A mask, or a folder of masks named as the photos. White is the hole.")],
    out: Annotated[str, typer.Option("--out", "-o", metavar="PATH", help="The file or folder to write.")],
    guide: Annotated[
        Path | None, typer.Option(help="A COCO panoptic PNG, a class map or a sketch; or a folder of them.")
    ] = None,
    guide_kind: Annotated[GuideKind | None, typer.Option(help="[default: told from the file]")] = None,
    labels: Labels = None,
    auto: Annotated[bool, typer.Option("--auto", help="Find a layout with a segmenter, and fill under it.")] = False,
    method: How = None,
    segmenter: Segmenter = None,
    first_model: FirstModel = None,
    save_layout: SaveLayout = None,
    invert_mask: Annotated[bool, typer.Option("--invert-mask", help="Black (or clear) is the hole.")] = False,
    grow: Annotated[int, typer.Option(min=0, metavar="PX", help="Widen the hole, for a mask drawn too tight.")] = 0,
    format: Annotated[Format | None, typer.Option(help="Format for a folder of results. [default: as read]")] = None,
    quality: Quality = None,
    model: Model = None,
    device: Device = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Fill the masked part of a photo, or of every photo in a folder.

    Every other pixel, the bit depth, alpha, colour profile and metadata are kept; embedded previews are dropped.
    A photo may have up to 256 megapixels.
    """
    from fastfill.io.fill_config import FillConfig
    from fastfill.io.fill_files import FillFiles

    config = FillConfig(
        seed=seed,
        invert_mask=invert_mask,
        grow=grow,
        format=format and format.value,
        quality=quality,
        overwrite=overwrite,
        guide_kind=guide_kind and guide_kind.value,
        labels=labels,
        auto=auto,
        method=method and method.value,
        segmenter=segmenter,
        first_model=first_model,
        save_layout=save_layout,
    )
    try:
        config.check(image, guide)
    except InputError as error:
        say(f"error: {error}")
        raise typer.Exit(2) from None  # as for any other wrong option
    # These are the steps of `Inpainter.fill_folder`, with the model loaded only once the files are known to be good.
    files = FillFiles(image, mask, out, config, guide)
    with join(files.job) as ranks, reporting() as progress:
        with loading():
            hush_transformers()
            from fastfill.inpaint.folders import FolderFiller
            from fastfill.inpaint.loading import open_runtime

            device = ranks.device(device)
            filler = FolderFiller(files, open_runtime(model, device), device)
        result = filler.run(ranks, progress)
    if result.failed:
        raise typer.Exit(1)
