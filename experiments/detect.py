"""Does a detector trained on pasted persons find real ones, and does the blend matter?

    python experiments/detect.py COCO_TRAIN COCO_VAL WORK [--rows none inpaint ...] [--seeds 3]

Both datasets are folders with images/ and instances.json. Persons of the first are pasted on its images that have none,
with its other objects as distractors. Features and scores are kept in WORK, so the same command again resumes.
"""

import argparse
import contextlib
import io
import json
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
import transformers
from detector import Features, Head, train
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file, save_file

from fastfill.data.decoding import read_pixels
from fastfill.io.files import atomic
from fastfill.paste import PasteConfig, PasteDataset
from fastfill.paste.config import BLENDS

SCENES, PERSON, TEST_SIDE = 700, 1, 320
CONFIG = PasteConfig(size=(256, 192), scale=(0.25, 0.95), rotation=10, min_side=16, distractors_per_scene=(1, 3))
ROWS = {
    **{blend: (blend,) for blend in BLENDS},
    "all-but-inpaint": tuple(blend for blend in BLENDS if blend != "inpaint"),
    "all": BLENDS,
    "real": ("real",),  # the training images as they are, for scale
}


class Experiment:
    def __init__(self, training: Path, test: Path, work: Path) -> None:
        self.training, self.test, self.work = training, test, work
        self.features = cache(Features)
        with contextlib.redirect_stdout(io.StringIO()):
            self.truth = COCO(test / "instances.json")
        content = json.loads((training / "instances.json").read_bytes())
        peopled = {each["image_id"] for each in content["annotations"] if each["category_id"] == PERSON}
        empty = [image for image in content["images"] if image["id"] not in peopled]
        work.mkdir(parents=True, exist_ok=True)
        self.backgrounds = work / "backgrounds.json"
        self.backgrounds.write_text(json.dumps({"images": empty, "categories": [{"id": PERSON, "name": "person"}]}))

    def cached(self, name, compute):
        if not (path := self.work / f"{name}.safetensors").exists():
            with atomic(path) as scratch:
                save_file(compute(), scratch)
        return load_file(path)

    def scenes(self, blend: str, seed: int):
        """Compute the features and person boxes of the seed's placements, which all blends share."""
        config = replace(CONFIG, seed=seed, category=("person",), blend="none" if blend == "real" else blend)
        if blend == "real":
            dataset = PasteDataset(self.training, self.training, SCENES, replace(config, per_scene=(0, 0)))
        else:
            sources = {"distractors": self.training, "photos": self.training / "images"}
            dataset = PasteDataset(self.training, self.backgrounds, SCENES, config, **sources)
        maps, boxes = [], []
        for images, targets in dataset.batches(10):
            maps.append(self.features()(torch.stack(images)))
            boxes += [each["boxes"][(each["labels"] == PERSON) & (each["iscrowd"] == 0)] for each in targets]
        fine, coarse = map(torch.cat, zip(*maps, strict=True))
        return {"fine": fine, "coarse": coarse, "boxes": torch.nn.utils.rnn.pad_sequence(boxes, batch_first=True)}

    def test_features(self):
        maps = {}
        for key, image in self.truth.imgs.items():
            pixels = read_pixels(self.test / "images" / image["file_name"])
            size = [round(side * TEST_SIDE / max(pixels.shape) / 32) * 32 for side in pixels.shape[1::-1]]
            small = torch.from_numpy(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)).permute(2, 0, 1)
            maps[f"{key}.fine"], maps[f"{key}.coarse"] = self.features()(small[None])
        return maps

    def score(self, head: Head):
        """Compute AP at an IoU of 0.5, by pycocotools: over all persons, and over those of more than 96² pixels."""
        maps, found = self.cached("test", self.test_features), []
        for key, image in self.truth.imgs.items():
            boxes, scores = head.detect(maps[f"{key}.fine"], maps[f"{key}.coarse"])
            boxes = boxes * torch.tensor([image["width"], image["height"]] * 2)
            pairs = zip(boxes.tolist(), scores.tolist(), strict=True)
            found += [{"image_id": key, "category_id": PERSON, "bbox": box, "score": score} for box, score in pairs]
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = COCOeval(self.truth, self.truth.loadRes(found), "bbox")
            evaluation.params.catIds, evaluation.params.iouThrs = [PERSON], np.array([0.5])
            evaluation.evaluate()
            evaluation.accumulate()
        return {"ap": torch.tensor(100 * evaluation.eval["precision"][0, :, 0, [0, 3], -1].mean(1))}

    def run(self, row: str, seed: int) -> np.ndarray:
        def compute():
            sets = [self.cached(f"{blend}-{seed}", lambda blend=blend: self.scenes(blend, seed)) for blend in ROWS[row]]
            return self.score(train(sets, seed))

        return self.cached(f"score-{row}-{seed}", compute)["ap"].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("training", "test", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_flush_denormal(True)
    experiment = Experiment(options.training, options.test, options.work)
    print("| Trained on | AP@0.5 | Large persons | AP@0.5 by seed |\n|---|---|---|---|")
    for row in options.rows:
        scores = np.array([experiment.run(row, seed) for seed in range(options.seeds)])
        cells = [f"{column.mean():.1f} ± {column.std(ddof=min(1, len(column) - 1)):.1f}" for column in scores.T]
        print(f"| {row} | {' | '.join(cells)} | {', '.join(f'{ap:.1f}' for ap in scores[:, 0])} |", flush=True)
    print(f"\n{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
