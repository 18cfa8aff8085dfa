"""The fraction of labelled persons that `anonymize` misses, by detector, image size and threshold.

    python experiments/anonymize.py coco/val --cache runs/boxes

A person is missed if under 90% of their pixels are regenerated. Crowd regions are not counted. A false alarm is a photo
with no labelled person in which one is found. --cache keeps the detector's boxes, which take a second or two a photo.
The last three columns are over the photos with persons; a full one is refused, as nothing is left to fill from.
"""

import argparse
import functools
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import fastfill
from fastfill.data.datasets import Dataset
from fastfill.data.decoding import read_pixels
from fastfill.inpaint.editor.persons import DETR, SIDE, DetrDetector
from fastfill.inpaint.editor.scene import Scene
from fastfill.io.categories import class_of
from fastfill.io.panoptic import Panoptic

COVERED, SMALL = 0.9, 32**2  # COCO's small objects have fewer pixels than this


class Found:
    """A detector's answer for one photo, given again for each threshold."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    def detect(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.rows[:, :4], self.rows[:, 4]


def outcome(scene: Scene, rows: np.ndarray, threshold: float) -> tuple[np.ndarray, int | None]:
    """What is regenerated, and the count, which is None if persons fill the photo and it is refused."""
    scene = replace(scene, editor=fastfill.Editor(detector=Found(rows)))
    try:
        edit = scene.anonymize(threshold=threshold)
    except fastfill.InputError as error:  # no result shows anybody, but one who was not found still counts as missed
        full = "whole photo" in str(error)
        return np.full(scene.layout.ids.shape, full), None if full else 0
    return edit.region, edit.count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--cache", type=Path, help="a folder for one detector's boxes")
    parser.add_argument("--detector", default=DETR)
    parser.add_argument("--segmenter", help="default: the bundled one")
    parser.add_argument("--sides", nargs="+", type=int, default=[SIDE], help="the detector sees this many px, squared")
    parser.add_argument("--thresholds", nargs="+", type=float, default=[0.1, 0.3, 0.5, 0.7, 0.9])
    parser.add_argument("--limit", type=int)
    args = parser.parse_args()

    detector = functools.cache(lambda side: DetrDetector(args.detector, side=side))

    def boxes(path: Path, pixels: np.ndarray, side: int) -> np.ndarray:
        if args.cache and (file := args.cache / f"{path.stem}-{side}.npy").exists():
            return np.load(file)
        rows = np.column_stack(detector(side).detect(pixels))
        if args.cache:
            args.cache.mkdir(parents=True, exist_ok=True)
            np.save(file, rows)
        return rows

    dataset, editor = Dataset.open(args.dataset), fastfill.Editor(segmenter=args.segmenter)
    (fractions, alarms, areas, errors), sizes = (defaultdict(list) for _ in range(4)), []
    for index in [index for index in range(len(dataset)) if dataset.labelled(index)][: args.limit]:
        pixels, truth = read_pixels(dataset.path(index)), dataset.layout(index)
        persons = [
            truth.ids == each for each in np.unique(truth.ids) if each > 0 and truth.classes[each] == class_of("person")
        ]
        sizes += [person.sum() for person in persons]
        scene = editor.open(pixels)
        blind = replace(scene, layout=Panoptic.of(np.zeros_like(scene.layout.ids), {}))
        regions = {"segmenter | |": outcome(scene, np.zeros((0, 5)), 1)}
        for side in args.sides:
            rows = boxes(dataset.path(index), pixels, side)
            for name, each in (("DETR", blind), ("both", scene)):
                regions |= {f"{name} | {side} | {least}": outcome(each, rows, least) for least in args.thresholds}
        for name, (marked, count) in regions.items():
            fractions[name] += [marked[person].mean() for person in persons]
            if persons:
                areas[name].append(marked.mean())
                errors[name].append(np.nan if count is None else count - len(persons))
            elif class_of("person") not in truth.classes:
                alarms[name].append(marked.any())

    large = np.array(sizes) >= SMALL
    print(f"{len(sizes)} persons, {large.sum()} of {SMALL} px or more, in {len(areas[name])} photos", end="; ")
    print(f"{len(alarms[name])} photos have none")
    print(
        "| Finder | Side | Threshold | Missed | Missed, not small | False alarms | Regenerated | Count right | Full |"
    )
    print("|---" * 9 + "|")
    for name, covered in fractions.items():
        missed, error = np.array(covered) < COVERED, np.array(errors[name])
        figures = map(np.mean, (missed, missed[large], alarms[name], areas[name], error == 0, np.isnan(error)))
        print(f"| {name} | " + " | ".join(f"{figure:.1%}" for figure in figures) + " |")


if __name__ == "__main__":
    main()
