"""The options that several commands take."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Method(str, Enum):
    refill = "refill"
    predict = "predict"


Quality = Annotated[int | None, Option(min=1, max=100, help="For JPEG, WebP, HEIC and AVIF. [default: as read]")]
Model = Annotated[str | None, Option(help="A model file, run folder or hub id. [default: bundled]")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")]
Seed = Annotated[int, Option(help="Another seed gives another fill.")]
Labels = Annotated[
    str | None,
    Option(help='A COCO panoptic JSON file, or a legend such as "1=sky,#ff0000=car". [default: beside the PNG]'),
]
How = Annotated[
    Method | None,
    Option(help="How the layout in the hole is found: segment a first fill, or predict it. [default: refill]"),
]
Segmenter = Annotated[str | None, Option(help="A segmenter's file, folder or hub id. [default: bundled]")]
FirstModel = Annotated[str | None, Option(help="The model for refill's first fill. [default: --model]")]
SaveLayout = Annotated[Path | None, Option(metavar="FILE.png", help="Write the layout used, with its JSON.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Also replace files that fastfill did not write, or that were changed.")
]
Image = Annotated[Path, Argument(help="A photo.")]
Layout = Annotated[Path | None, Option(help="The photo's panoptic PNG or class map. [default: segment it]")]


@dataclass(frozen=True)
class Common:
    """The options of every edit."""

    image: Image
    out: Annotated[Path, Option("--out", "-o", help="The file to write.")]
    variants: Annotated[int, Option(min=1, max=1000, help="Write OUT-1, OUT-2... with seeds counting up.")] = 1
    seed: Seed = 0
    grow: Annotated[int | None, Option(min=0, metavar="PX", help="The margin. [default: by photo size]")] = None
    save_layout: SaveLayout = None
    save_region: Annotated[Path | None, Option(metavar="FILE.png", help="Write what may have changed.")] = None
    layout: Layout = None
    labels: Labels = None
    quality: Quality = None
    model: Model = None
    segmenter: Segmenter = None
    device: Device = None
    overwrite: Overwrite = False


@dataclass(frozen=True)
class Chosen:
    """The options that choose instances. Each may be repeated, and the choices add up."""

    classes: Annotated[list[str] | None, Option("--class", metavar="NAME", help="Every instance of a class.")] = None
    instance: Annotated[list[int] | None, Option(metavar="N", help="An instance, as `edit list` numbers it.")] = None
    point: Annotated[list[str] | None, Option(metavar="X,Y", help="The instance at a pixel.")] = None
    mask: Annotated[list[Path] | None, Option(metavar="FILE", help="An instance, outlined by a mask.")] = None
