"""fastfill fill"""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer


class Format(str, Enum):
    jpg = "jpg"
    jpeg = "jpeg"
    png = "png"
    webp = "webp"
    tif = "tif"
    tiff = "tiff"


def fill(
    image: Annotated[Path, typer.Argument(help="A photo, or a folder of photos.")],
    mask: Annotated[Path, typer.Argument(help="A mask, or a folder of masks named as the photos. White is the hole.")],
    out: Annotated[str, typer.Option("--out", "-o", metavar="PATH", help="The file or folder to write.")],
    invert_mask: Annotated[bool, typer.Option("--invert-mask", help="Black (or clear) is the hole.")] = False,
    grow: Annotated[int, typer.Option(min=0, metavar="PX", help="Widen the hole, for a mask drawn too tight.")] = 0,
    format: Annotated[Format | None, typer.Option(help="Format for a folder of results. [default: as read]")] = None,
    quality: Annotated[int | None, typer.Option(min=1, max=100, help="For JPEG and WebP. [default: as read]")] = None,
    model: Annotated[str | None, typer.Option(help="A model file, run folder or hub id. [default: bundled]")] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")] = None,
    seed: Annotated[int, typer.Option(help="Another seed gives another fill.")] = 0,
) -> None:
    """Fill the masked part of a photo, or of every photo in a folder.

    Every other pixel, the bit depth, alpha, colour profile and metadata are kept; embedded previews are dropped.
    A photo may have up to 256 megapixels.
    """
    from fastfill.cli.filling import Settings, fill_all
    from fastfill.cli.jobs import find_work

    work = find_work(image, mask, out, format and f".{format.value}")
    if not fill_all(work, Settings(invert_mask, grow, quality, model, device, seed), folder=image.is_dir()):
        raise typer.Exit(1)
