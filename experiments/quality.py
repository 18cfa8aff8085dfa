"""Hole distance, texture and PSNR of one or more models beside other tools, through `fill`, with contact sheets.

    python experiments/quality.py DATA --sheets out/
    python experiments/quality.py DATA --quick --model a.safetensors b.safetensors

DATA holds what each part reads:

    brush       coco/val, at 512 px under brush holes, beside OpenCV's Telea method
    patchmatch  a few of those photos, beside PatchMatch too (pip install pypatchmatch)
    pairs       examples/pairs.csv: its free-form pairs, beside Telea and MI-GAN's published fills
    guides      ade20k/val, at 256 px, with each kind of true guide beside none

The ratio is a row's distance over that of its group's first row. --quick leaves out the other tools and most photos:
it ranks checkpoints on the same holes, and its figures do not compare with a full run's.
"""

import argparse
import csv
import importlib.util
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

import fastfill
from fastfill.data.datasets import Dataset
from fastfill.data.decoding import read_pixels
from fastfill.io.guides import KINDS
from fastfill.metrics import HoleScores
from fastfill.metrics.cases import Case, Cases, Tool, filler
from fastfill.metrics.config import DINO, MASKS
from fastfill.metrics.sheet import Sheet
from fastfill.metrics.tally import Tally

Trial = dict[str, tuple[Tool, Case]]  # for one image and hole: each row's name, with its tool and that tool's case
PARTS = ("brush", "patchmatch", "pairs", "guides")


def telea(case: Case) -> np.ndarray:
    return cv2.inpaint(case.holed, case.hole.astype(np.uint8), 3, cv2.INPAINT_TELEA)


def patchmatch(case: Case) -> np.ndarray:
    from patchmatch import patch_match

    return patch_match.inpaint(case.holed, case.hole, patch_size=3)


def brush(args: argparse.Namespace, tools: dict[str, Tool], photos: int | None) -> Iterator[Trial]:
    for (case,) in Cases(Dataset.open(args.data / "coco/val"), ["brush"], seed=args.seed, limit=photos):
        yield {name: (tool, case) for name, tool in tools.items()}


def pairs(args: argparse.Namespace, tools: dict[str, Tool]) -> Iterator[Trial]:
    folder = args.data / "examples"
    rows = csv.DictReader((folder / "pairs.csv").read_text("utf-8-sig").splitlines())
    for row in [row for row in rows if "freeform" in row["image"]][: args.limit]:
        photo, mask, published = (read_pixels(folder / row[key]) for key in ("image", "mask", "published_output"))
        case = Case(row["image"], "free-form", photo, (mask[..., 0] >= 128) == (row["hole_is"] == "white"))
        rivals = {} if args.quick else {"MI-GAN, published": lambda _, fill=published: fill}
        yield {name: (tool, case) for name, tool in (tools | rivals).items()}


def guides(args: argparse.Namespace, tool: Tool, name: str) -> Iterator[Trial]:
    kinds = ["none", "panoptic", "edge"] if args.quick else ["none", *(kind for kind in KINDS if kind != "none")]
    dataset, photos = Dataset.open(args.data / "ade20k/val"), args.limit or (6 if args.quick else None)
    sets = [Cases(dataset, [args.guide_masks], size=256, seed=args.seed, guide=kind, limit=photos) for kind in kinds]
    for groups in zip(*sets, strict=True):
        assert len({case.name for (case,) in groups}) == 1, "every photo needs labels"
        yield {f"{name}, {kind}": (tool, case) for kind, (case,) in zip(kinds, groups, strict=True)}


def compare(part: str, trials: Iterable[Trial], scores: HoleScores, args: argparse.Namespace) -> None:
    """Print a table row for each tool."""
    tally, sheet, seconds = Tally(scores), None, defaultdict(list)
    for trial in trials:
        fills = []
        for name, (tool, case) in trial.items():
            began = time.perf_counter()
            fills.append(tool(case))
            seconds[name].append(time.perf_counter() - began)
        tally.add([replace(case, masks=name) for name in trial], fills)
        if args.sheets:
            sheet = sheet or Sheet(args.sheets / f"{part}.png", list(trial), args.rows)
            sheet.add(case, fills)
    found = {(score.masks, score.metric): score for score in tally.scores()}
    first = found[next(iter(seconds)), "hole distance"].value
    for name, times in seconds.items():
        distance, texture, psnr = (found[name, metric] for metric in ("hole distance", "texture", "PSNR"))
        timing = "" if "published" in name else f"{statistics.median(times):.2f}"
        print(
            f"| {part} | {distance.samples} | {distance.hole_fraction:.0%} | {name} "
            f"| {distance.value:.3f} +/- {distance.standard_error or 0:.3f} | {distance.value / first:.2f} "
            f"| {texture.value:.2f} | {psnr.value:.1f} | {timing} |",
            flush=True,
        )
    if sheet:
        sheet.save()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", nargs="+", default=[None], help="default: the bundled one")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--limit", type=int, help="photos in each part")
    parser.add_argument("--guide-masks", choices=MASKS, default="brush", help="the holes of the part 'guides'")
    parser.add_argument("--network", default=DINO, help="the vision transformer that measures the distance")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sheets", type=Path, help="folder for contact sheets")
    parser.add_argument("--rows", type=int, default=6, help="rows of each sheet")
    args = parser.parse_args()

    names = args.model if len(args.model) > 1 else ["fastfill"]
    models = {name: filler(fastfill.load(path, args.device)) for name, path in zip(names, args.model, strict=True)}
    tools = models if args.quick else {"OpenCV Telea": telea} | models
    scores = HoleScores(args.device, args.network)
    print("| Part | Photos | Hole | Tool | Hole distance | Ratio | Texture | PSNR | Median s |\n" + "|---" * 9 + "|")
    if "brush" in args.parts:
        compare("brush", brush(args, tools, args.limit or (10 if args.quick else None)), scores, args)
    if "patchmatch" in args.parts and not args.quick:
        if importlib.util.find_spec("patchmatch"):
            compare("patchmatch", brush(args, tools | {"PatchMatch": patchmatch}, args.limit or 12), scores, args)
        else:
            print("No PatchMatch rows: pip install pypatchmatch", file=sys.stderr)
    if "pairs" in args.parts:
        compare("pairs", pairs(args, tools), scores, args)
    if "guides" in args.parts:
        for number, (name, tool) in enumerate(models.items(), 1):
            compare("guides" if len(models) == 1 else f"guides-{number}", guides(args, tool, name), scores, args)


if __name__ == "__main__":
    main()
