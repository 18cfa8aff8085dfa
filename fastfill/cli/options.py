"""The options that several commands take."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer


class Method(str, Enum):
    refill = "refill"
    predict = "predict"


Quality = Annotated[int | None, typer.Option(min=1, max=100, help="For JPEG, WebP, HEIC and AVIF. [default: as read]")]
Model = Annotated[str | None, typer.Option(help="A model file, run folder or hub id. [default: bundled]")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")]
Seed = Annotated[int, typer.Option(help="Another seed gives another fill.")]
Labels = Annotated[
    str | None,
    typer.Option(help='A COCO panoptic JSON file, or a legend such as "1=sky,#ff0000=car". [default: beside the PNG]'),
]
How = Annotated[
    Method | None,
    typer.Option(help="How the layout in the hole is found: segment a first fill, or predict it. [default: refill]"),
]
Segmenter = Annotated[str | None, typer.Option(help="A segmenter's file, folder or hub id. [default: bundled]")]
FirstModel = Annotated[str | None, typer.Option(help="The model for refill's first fill. [default: --model]")]
SaveLayout = Annotated[Path | None, typer.Option(metavar="FILE.png", help="Write the layout used, with its JSON.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Also replace files that fastfill did not write, or that were changed.")
]
