"""fastfill fill"""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from fastfill.cli.options import Device, FirstModel, How, Labels, Model, Overwrite, Quality, SaveLayout, Seed, Segmenter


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
    from fastfill.cli.filling import Auto, Settings, fill_all
    from fastfill.cli.jobs import find_work

    if guide is None and (guide_kind or labels):
        raise typer.BadParameter("--guide-kind and --labels need --guide")
    if not auto and (method or segmenter or first_model or save_layout):
        raise typer.BadParameter("--method, --segmenter, --first-model and --save-layout need --auto")
    if auto and guide is not None:
        raise typer.BadParameter("--auto finds its own guide, so give either it or --guide")
    if save_layout and image.is_dir():
        raise typer.BadParameter("--save-layout takes one photo; `fastfill annotate` labels a folder")
    work = find_work(image, mask, out, format and f".{format.value}", guide, save_layout, overwrite)
    automatic = Auto(method and method.value, segmenter, first_model, save_layout, overwrite) if auto else None
    kind = guide_kind and guide_kind.value
    settings = Settings(invert_mask, grow, quality, model, device, seed, kind, labels, automatic)
    if not fill_all(work, settings, folder=image.is_dir()):
        raise typer.Exit(1)
