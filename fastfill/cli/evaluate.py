"""fastfill evaluate"""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from fastfill.cli.console import say, show
from fastfill.cli.options import Overwrite
from fastfill.cli.startup import loading
from fastfill.errors import InputError

if TYPE_CHECKING:
    from fastfill.metrics.cases import Case, Cases


def evaluate(
    dataset: Annotated[list[Path], typer.Argument(help="Folders of photos, or COCO datasets.")],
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
    ] = "inception-2015-12-05",
    distance_network: Annotated[
        str, Option(help="Vision transformer for the hole distance, by name or folder.")
    ] = "facebook/dinov2-small",
    export: Annotated[Path | None, Option(help="Only write the holed photos and masks, for another tool.")] = None,
    fills: Annotated[Path | None, Option(help="Score this folder of another tool's fills of an export.")] = None,
    photos: Annotated[Path | None, Option(help="Where a COCO JSON's photos are, if not beside it.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... [default: a GPU if there is one]")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score a model, or another tool's fills, under seeded holes."""
    if sum(choice is not None for choice in (model, export, fills)) > 1:
        raise InputError("give only one of --model, --export and --fills")
    if guide != "none" and (export or fills):
        raise InputError("--guide applies to a model, not to --export or --fills")
    if export and (sheet or as_json):
        raise InputError("--export scores nothing; give --sheet and --json with --fills afterwards")

    with loading():
        from fastfill.data.datasets import Dataset
        from fastfill.inpaint import load
        from fastfill.metrics import HoleScores, cases
        from fastfill.metrics.evaluation import SetScores, Tally
        from fastfill.metrics.sheet import Sheet
        from fastfill.runtime.devices import choose_device

    data = Dataset.open(dataset, photos)
    inputs = [fills, *(folder for source in data.sources for folder in (source.root, source.panoptic))]
    if output := export or sheet:
        for folder in filter(None, inputs):
            if output.resolve().is_relative_to(folder.resolve()):
                raise InputError(f"{output} lies among the pictures in {folder}; write it elsewhere")
    kinds = [kind.strip() for kind in masks.split(",")]
    tests = cases.Cases(data, kinds, size=size, seed=seed, guide=guide, limit=limit)
    if export:
        exported = cases.Export(tests, export, overwrite)
        for group in _progress(tests, "Exporting"):
            for case in group:
                exported.write(case)
        say(f"Fill {export / 'images'} where {export / 'masks'} is white, keep the names, then score with --fills.")
        return

    tool = str(fills or model or "bundled model")
    contact = Sheet(sheet, [Path(tool).name]) if sheet else None
    where = choose_device(device)
    fill = cases.SavedFills(fills) if fills else cases.filler(load(model, device))
    say("Loading the feature networks")
    with loading():
        tally = Tally(HoleScores(where, distance_network), set_scores := SetScores(features, len(tests), where))
    if set_scores.problem:
        say(f"No FID, U-IDS or P-IDS: {set_scores.problem}")
    for group in _progress(tests, "Scoring"):
        filled = [fill(case) for case in group]
        tally.add(group, filled)
        if contact:
            for case, picture in zip(group, filled, strict=True):
                contact.add(case, [picture])

    if set_scores.network:
        say("Comparing the sets of features")
    settings = {"fills" if fills else "model": tool, "size": size, "seed": seed, "guide": guide}
    report = settings | {"dataset": list(map(str, dataset)), "skipped": data.skipped, "scores": tally.scores()}
    show(json.dumps(report, indent=2) if as_json else _table(tool, report))
    if contact:
        contact.save()


def _progress(cases: "Cases", description: str) -> Iterator[list["Case"]]:
    """A bar on a terminal; in a log, where a bar stays silent until the end, a line every half minute."""
    from rich.console import Console
    from rich.progress import track

    console, due = Console(stderr=True), time.monotonic()
    for number, group in enumerate(track(cases, description, console=console, disable=not console.is_terminal), 1):
        if not console.is_terminal and time.monotonic() >= due:
            say(f"{description} photo {number:,} of {len(cases):,}")
            due = time.monotonic() + 30
        yield group


def _table(tool: str, report: dict[str, Any]) -> str:
    rows: dict[str, list[str]] = {"masks": [], "photos": [], "hole": []}
    notes: dict[str, list[str]] = {}
    for score in report["scores"]:
        metric = score["metric"]
        if score["masks"] not in rows["masks"]:
            rows["masks"].append(score["masks"])
            rows["photos"].append(f"{score['samples']:,}")
            rows["hole"].append(f"{score['hole_share']:.0%}")
        rows.setdefault(metric, []).append(_cell(score))
        note = score.get("reason") or (score["network"] and f"on {score['network']}")
        if note and metric not in notes.setdefault(note, []):
            notes[note].append(metric)
    width = max(map(len, rows))
    return "\n".join(
        [
            f"{tool}: {report['size']} px, seed {report['seed']}, guide {report['guide']}\n",
            *(name.ljust(width) + "".join(cell.rjust(18) for cell in cells) for name, cells in rows.items()),
            "",
            *(f"{', '.join(metrics)}: {note}" for note, metrics in notes.items()),
            *([f"Unreadable photos skipped: {len(report['skipped'])}"] if report["skipped"] else []),
        ]
    )


def _cell(score: dict[str, Any]) -> str:
    value, error = score["value"], score.get("standard_error")
    if value is None:
        return "n/a"
    if "-IDS" in score["metric"]:
        return f"{value:.2%}"
    digits = 2 if score["metric"] == "PSNR" else 3
    return f"{value:.{digits}f}" + ("" if error is None else f" +/- {error:.{digits}f}")
