"""Panoptic quality (Kirillov et al., arXiv 1801.00868) and mean IoU, by the rules of COCO's evaluation."""

import numpy as np

from fastfill.io.categories import NAMES, THINGS
from fastfill.io.panoptic import Panoptic


class PanopticScores:
    """Sums scores over images, by class. Void pixels count for nothing, and a crowd is neither found nor missed."""

    def __init__(self) -> None:
        self.sums = np.zeros((7, len(NAMES) + 1))
        """The IoU of matches; matches, false and missed segments; common, true and predicted pixels."""

    def add(self, found: Panoptic, truth: Panoptic, region: np.ndarray | None = None) -> None:
        """Score one image, or only its pixels in bool `region`."""
        classes, true_classes, true_ids = found.classes.astype(int), truth.classes.astype(int), truth.counted_up().ids
        is_instance = np.arange(len(true_classes)) <= truth.ids.max(initial=0)
        crowd = ~is_instance & (true_classes <= THINGS)
        # Stuff of one class is one segment, however the labels split it; and all that has no class is void.
        first = (true_classes[:, None] == true_classes) & ~is_instance
        merged = np.where(is_instance, np.arange(len(true_classes)), first.argmax(1)) * (true_classes > 0)
        pairs = merged[true_ids] * len(classes) + found.ids
        counts = np.bincount((pairs if region is None else pairs[region]).ravel(), minlength=len(merged) * len(classes))
        counts = counts.reshape(len(merged), len(classes))

        true_area, area, labelled = counts.sum(1), counts.sum(0), counts[1:].sum(0)
        same = (true_classes[:, None] == classes) & (classes > 0)
        iou = same * ~crowd[:, None] * counts / np.maximum(true_area[:, None] + labelled - counts, 1)
        matched = iou > 0.5
        excused = counts[0] + (counts * same)[crowd].sum(0)
        by_row = (
            (true_classes, (iou * matched).sum(1)),
            (true_classes, matched.any(1)),
            (classes, ~matched.any(0) & (area > 0) & (2 * excused <= area)),
            (true_classes, ~matched.any(1) & (true_area > 0) & ~crowd),
            (true_classes, (counts * same).sum(1)),
            (true_classes, true_area),
            (classes, labelled),
        )
        for sums, (index, values) in zip(self.sums, by_row, strict=True):
            np.add.at(sums, index, values)

    def means(self) -> dict[str, float]:
        """Return PQ (of all classes, things and stuff), mIoU, and the accuracy over labelled pixels.

        Means are over the classes that are labelled or predicted somewhere.
        """
        iou, matches, false, missed, common, true, predicted = self.sums[:, 1:]
        segments = matches + (false + missed) / 2
        return {
            "pq": _mean(iou, segments),
            "pq_things": _mean(iou[:THINGS], segments[:THINGS]),
            "pq_stuff": _mean(iou[THINGS:], segments[THINGS:]),
            "miou": _mean(common, true + predicted - common),
            "accuracy": float(common.sum() / max(true.sum(), 1)),
        }


def _mean(parts: np.ndarray, wholes: np.ndarray) -> float:
    return float((parts[wholes > 0] / wholes[wholes > 0]).mean()) if wholes.any() else 0.0
