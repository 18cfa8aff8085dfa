"""fastfill evaluate"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastfill import metrics
from fastfill.cli.console import reporting, say, show
from fastfill.cli.options import Overwrite
from fastfill.cli.startup import loading
from fastfill.errors import InputError
from fastfill.metrics.config import DINO, INCEPTION


def evaluate(
    dataset: Annotated[list[Path], Argument(help="Folders of photos, or COCO datasets.")],
    model: Annotated[str | None, Option(help="The model to score. [default: the bundled one]")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    sheet: Annotated[Path | None, Option(help="Save a contact sheet here (.png or .jpg).")] = None,
    masks: Annotated[str, Option(help="Kinds of hole, separated by commas.")] = "comodgan,object,brush",
    guide: Annotated[str, Option(help="The true guide to give: panoptic, semantic, instance-edge or edge.")] = "none",
    size: Annotated[int, Option(min=16, max=4096, help="Side to which each photo's centre is resized.")] = 512,
    limit: Annotated[int | None, Option(min=1, help="Score this many photos, spread over the dataset.")] = None,
    seed: Annotated[int, Option(help="Chooses the holes and the model's noise.")] = 0,
    features: Annotated[
        str, Option(help="Network for FID, U-IDS and P-IDS; or a Hugging Face vision model's name or folder.")
    ] = INCEPTION,
    distance_network: Annotated[
        str, Option(help="Vision transformer for the hole distance, by name or folder.")
    ] = DINO,
    export: Annotated[Path | None, Option(help="Only write the holed photos and masks, for another tool.")] = None,
    fills: Annotated[Path | None, Option(help="Score this folder of another tool's fills of an export.")] = None,
    photos: Annotated[Path | None, Option(help="Where a COCO JSON's photos are, if not beside it.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... [default: a GPU if there is one]")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score a model, or another tool's fills, under seeded holes."""
    config = metrics.EvaluateConfig(
        masks=masks,
        guide=guide,
        size=size,
        limit=limit,
        seed=seed,
        features=features,
        distance_network=distance_network,
        photos=photos,
        export=export,
        fills=fills,
        sheet=sheet,
        overwrite=overwrite,
    )
    config.check_model(model)  # before PyTorch loads
    if export and as_json:
        raise InputError("--export scores nothing; give --json with --fills afterwards")
    with loading():
        run = metrics.evaluate
    with reporting() as progress:
        result = run(dataset, model, config, device=device, progress=progress)
    if result.leads and export:
        say(f"Fill {export / 'images'} where {export / 'masks'} is white, keep the names, then score with --fills.")
    elif result.leads:
        show(json.dumps(result.as_dict(), indent=2) if as_json else str(result))
