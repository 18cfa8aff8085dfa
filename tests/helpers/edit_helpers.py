"""A painted scene, and a segmenter and a detector that can read it."""

import cv2
import numpy as np
from fill_helpers import box, noise

from fastfill.io.panoptic import Panoptic

SHAPE = (48, 64)
PERSON, DOG, SKY, GRASS = 1, 18, 187, 193
COLOURS = {SKY: (40, 90, 220), GRASS: (40, 200, 40), DOG: (220, 40, 40), PERSON: (220, 200, 180)}
BIG_DOG, SMALL_DOG, MAN = box(SHAPE, 16, 32, 6, 18), box(SHAPE, 36, 42, 26, 32), box(SHAPE, 14, 34, 46, 52)
BEHIND = np.where(box(SHAPE, 0, 24, 0, 64), SKY, GRASS)
CATEGORIES = np.select([BIG_DOG | SMALL_DOG, MAN], [DOG, PERSON], BEHIND)
PHOTO = (np.array([[COLOURS[each] for each in row] for row in CATEGORIES]) + noise(*SHAPE, 3) // 16).astype(np.uint8)


class ByColour:
    """Segments by the nearest of `COLOURS`. In a hole it predicts `guess`, or else the true background."""

    def __init__(self, guess=BEHIND):
        self.guess, self.calls = guess, []

    def segment(self, pixels, hole=None):
        self.calls.append((pixels, hole))
        distances = np.abs(pixels[:, :, None] - np.array(list(COLOURS.values()))).sum(3)
        found = np.array(list(COLOURS))[distances.argmin(2)]
        found = found if hole is None else np.where(hole, self.guess, found)
        ids, categories = np.zeros(found.shape, np.int32), {}
        for category in np.unique(found).tolist():
            region = (found == category).view(np.uint8)
            count, parts = cv2.connectedComponents(region) if category < 91 else (2, region)
            for part in range(1, count):
                ids[parts == part] = len(categories) + 1
                categories[len(categories) + 1] = category
        return Panoptic.of(ids, categories, dict.fromkeys(categories, 0.75))


class Boxes:
    """A detector that finds the given (x0, y0, x1, y1, score)."""

    def __init__(self, *rows):
        self.rows = np.array(rows, float).reshape(-1, 5)

    def detect(self, pixels):
        return self.rows[:, :4], self.rows[:, 4]
