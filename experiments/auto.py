"""Automatic inpainting, both ways, beside the plain fill and the true layout; and the time of each edit.

    python experiments/auto.py quality ade20k/val --size 256 --sheets out/
    python experiments/auto.py time examples/photo.jpg

`quality` has two parts. "brush" fills brush holes with `Editor.auto`. "remove" pastes an instance of each
photo onto the next photo and removes it again, so that what lies behind it is known. A difference is from the plain
fill of the same hole, with its standard error over the photos.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

import fastfill
from fastfill.data.datasets import Dataset
from fastfill.data.loader import to_image
from fastfill.inpaint.layouts import METHODS
from fastfill.io.categories import is_thing
from fastfill.metrics import HoleScores
from fastfill.metrics.cases import Case, Cases
from fastfill.metrics.sheet import Sheet

Trial = tuple[Case, dict[str, fastfill.Guide | None]]  # a hole, and the guides to fill it under
PARTS = ("brush", "remove")


def automatic(editor: fastfill.Editor, cases: Cases) -> Iterator[Trial]:
    for (case,) in cases:
        yield case, {method: editor.auto(case.holed, case.hole, method).guide for method in METHODS}


def removals(editor: fastfill.Editor, cases: Cases) -> Iterator[Trial]:
    donor = None
    for (case,) in cases:
        if donor is not None:
            pixels, shape = donor
            scene = editor.open(np.where(shape[..., None], pixels, case.photo))
            edits = {method: scene.remove(shape, method=method) for method in METHODS}
            yield (
                replace(case, hole=edits[METHODS[0]].region),
                {key: edit.guide for key, edit in edits.items()},
            )
        shapes = (case.guide.segments == segment for segment in np.unique(case.guide.segments))
        for shape in shapes:
            if is_thing(case.guide.classes[shape][0]) and 0.02 < shape.mean() < 0.2:
                donor = case.photo, shape


def compare(
    part: str, trials: Iterator[Trial], editor: fastfill.Editor, scores: HoleScores, sheets: Path | None
) -> None:
    distances, right, holes, sheet = defaultdict(list), defaultdict(list), [], None
    for case, found in trials:
        guides = {"plain": None, **found, "true layout": case.guide}
        fills = [editor.model.fill(case.holed, case.hole, guide, case.seed) for guide in guides.values()]
        images = to_image(torch.from_numpy(np.stack([case.photo, *fills])))
        hole = torch.from_numpy(case.hole).expand(len(fills), 1, -1, -1)
        for name, distance in zip(guides, scores(images[1:], images[:1], hole)["distance"].tolist(), strict=True):
            distances[name].append(distance)
        labelled = case.hole & (case.guide.classes > 0)
        for name, guide in found.items():
            right[name].append((guide.classes == case.guide.classes)[labelled])
        holes.append(case.hole.mean())
        if sheets:
            sheet = sheet or Sheet(sheets / f"{part}.png", list(guides), 8)
            sheet.add(case, fills)
    for name, values in distances.items():
        change = np.subtract(values, distances["plain"])
        difference = f"{change.mean():+.4f} +/- {change.std(ddof=1) / len(change) ** 0.5:.4f}" if change.any() else ""
        accuracy = f"{np.concatenate(right[name]).mean():.0%}" if name in right else ""
        cells = part, len(holes), f"{np.mean(holes):.0%}", name, f"{np.mean(values):.3f}", difference, accuracy
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if sheet:
        sheet.save()


def quality(args: argparse.Namespace, editor: fastfill.Editor) -> None:
    dataset, scores = Dataset.open(args.data), HoleScores(args.device)
    print("| Part | Photos | Hole | Fill | Hole distance | Difference | Hole's classes right |\n" + "|---" * 7 + "|")
    for part in args.parts:
        cases = Cases(dataset, ["brush"], size=args.size, guide="panoptic", limit=args.limit)
        compare(part, (removals if part == "remove" else automatic)(editor, cases), editor, scores, args.sheets)


def timing(args: argparse.Namespace, editor: fastfill.Editor) -> None:
    """Each edit from pixels to pixels, segmenting included, on an ellipse of 8% of the photo."""
    pixels = np.array(ImageOps.fit(Image.open(args.data).convert("RGB"), (args.size, args.size)))
    y, x = np.mgrid[: args.size, : args.size] / args.size
    shape = np.hypot((x - 0.4) / 0.12, (y - 0.6) / 0.21) < 1
    edits = {
        "fill --auto": lambda: editor.auto(pixels, shape),
        "remove": lambda: editor.open(pixels).remove(shape),
        "insert": lambda: editor.open(pixels).insert("tree", shape),
        "replace": lambda: editor.open(pixels).replace(shape, to="tree"),
        "move": lambda: editor.open(pixels).move(shape, by=(args.size // 4, 0)),
        "anonymize": lambda: editor.open(pixels).anonymize(shape),
    }
    print(f"| Edit, {args.size} px, {torch.get_num_threads()} threads | Median s |\n|---|---|")
    for name, edit in edits.items():
        seconds = []
        for _ in range(args.repeats + 1):
            began = time.perf_counter()
            edit().fill()
            seconds.append(time.perf_counter() - began)
        print(f"| {name} | {statistics.median(seconds[1:]):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["quality", "time"])
    parser.add_argument("data", type=Path, help="a labelled dataset, or one photo to time")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--limit", type=int, help="photos in each part")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sheets", type=Path, help="folder for contact sheets")
    parser.add_argument("--device", default="cpu")
    for name in ("--model", "--segmenter"):
        parser.add_argument(name, help="default: the bundled one")
    args = parser.parse_args()
    editor = fastfill.Editor(args.model, segmenter=args.segmenter, device=args.device)
    (quality if args.measure == "quality" else timing)(args, editor)


if __name__ == "__main__":
    main()
