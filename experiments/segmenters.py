"""PQ and mIoU of a segmenter beside the majority class, or its time per photo.

    python experiments/segmenters.py DATA [--segmenter NAME] [--overlays FOLDER]
    python experiments/segmenters.py --time [--segmenter NAME]

DATA holds coco/ and ade20k/ in the COCO panoptic format. The majority class is the commonest one in the photos that are
scored, given to every pixel. In the last row the segmenter sees each photo with a hole, and only the hole is scored.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch

from fastfill.data.datasets import Dataset
from fastfill.data.decoding import read_pixels
from fastfill.data.plan import stream
from fastfill.data.random_masks import Masks
from fastfill.inpaint.editor.instances import draw, list_instances
from fastfill.inpaint.segmenters import Segmenter, load_segmenter
from fastfill.io.categories import IDS, NAMES, THINGS, name_of
from fastfill.io.guides import nearest
from fastfill.io.panoptic import Panoptic
from fastfill.metrics.panoptic import PanopticScores

Trial = tuple[Panoptic, Panoptic, np.ndarray | None]
COLUMNS = {"pq": "PQ", "pq_things": "PQ, things", "pq_stuff": "PQ, stuff", "miou": "mIoU", "accuracy": "Pixels right"}


def trials(segmenter: Segmenter, args: argparse.Namespace) -> Iterator[tuple[str, Trial]]:
    for name in ("coco", "ade20k"):
        dataset = Dataset.open(args.data / name / args.split)
        masks, row = Masks(dataset, 256, torch.device("cpu")), f"{name}/{args.split}"
        for index in range(0, len(dataset), -(-len(dataset) // (args.photos or len(dataset)))):
            if (truth := dataset.layout(index)) is None:
                continue
            pixels = read_pixels(dataset.path(index))
            found = segmenter.segment(pixels)
            yield row, (found, truth, None)
            if name == "coco" and truth.classes.max() > THINGS:
                yield f"{row}, those with stuff labels", (found, truth, None)
            if name == "ade20k":
                hole = masks("object-shaped", [stream(0, index, "mask")], torch.zeros(1, 256, 256))[0].numpy()
                hole = nearest(hole, *pixels.shape[:2])
                yield f"{row}, inside object-shaped holes", (segmenter.segment(pixels, hole), truth, hole)
            if args.overlays:
                args.overlays.mkdir(parents=True, exist_ok=True)
                draw(pixels, found, list_instances(found)).save(args.overlays / f"{name}-{index}.jpg")


def report(row: str, results: list[Trial]) -> None:
    areas = np.zeros(len(NAMES) + 1)
    for _, truth, hole in results:
        areas += np.bincount(truth.classes[truth.ids].ravel(), hole if hole is None else hole.ravel(), len(areas))
    majority, model, baseline = int(areas[1:].argmax()) + 1, PanopticScores(), PanopticScores()
    for found, truth, hole in results:
        model.add(found, truth, hole)
        baseline.add(Panoptic.of(np.ones_like(found.ids), {1: IDS[majority - 1]}, {1: 1}), truth, hole)
    for photos, tool, scores in ((f"{row} ({len(results)})", "segmenter", model), ("", name_of(majority), baseline)):
        means = scores.means()
        print(f"| {photos} | {tool} |", " | ".join(f"{100 * means[key]:.1f}" for key in COLUMNS), "|")


def timing(segmenter: Segmenter) -> None:
    pixels = cv2.resize(read_pixels(Path(__file__).parents[1] / "examples/photo.jpg"), (512, 512))
    square = np.pad(np.ones((128, 128), bool), 192)
    for what, hole in (("photo", None), ("photo with a hole", square)):
        seconds = []
        for _ in range(12):
            start = time.perf_counter()
            segmenter.segment(pixels, hole)
            seconds.append(time.perf_counter() - start)
        print(f"512² {what}, {torch.get_num_threads()} threads: median {statistics.median(seconds[2:]):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--segmenter")
    parser.add_argument("--device")
    parser.add_argument("--threshold", type=float)
    parser.add_argument("--split", default="val")
    parser.add_argument("--photos", type=int, help="score only about this many of each dataset")
    parser.add_argument("--overlays", type=Path)
    args = parser.parse_args()
    if not (args.data or args.time):
        parser.error("give DATA or --time")
    segmenter = load_segmenter(args.segmenter, args.device, args.threshold)
    if args.time:
        timing(segmenter)
    if args.data:
        rows = defaultdict(list)
        for row, trial in trials(segmenter, args):
            rows[row].append(trial)
        print("| Photos | Layout |", " | ".join(COLUMNS.values()), "|\n" + "|---" * (len(COLUMNS) + 2) + "|")
        for row, results in rows.items():
            report(row, results)


if __name__ == "__main__":
    main()
