"""Panoptic layouts, and the changes that edits make to them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np

from fastfill.errors import InputError
from fastfill.io.categories import CLASS_OF_ID, IDS, THINGS, is_thing
from fastfill.io.guides import Guide
from fastfill.io.masks import grow_hole

LEAST_SHOWING = 0.25  # a thing predicted in a hole must have this fraction of its area on a known one of its class


@dataclass(frozen=True, eq=False)
class Panoptic:
    """An image's segments, each a thing or a region of stuff, with 0 for void. A segment may have no pixels left."""

    ids: np.ndarray
    """Integers [H, W] that index `classes`. In a dataset's labels, stuff and crowds count down from -1."""
    classes: np.ndarray
    """uint8: the class of each segment."""
    scores: dict[int, float] = field(default_factory=dict)
    """{segment id: confidence from 0 to 1}, if a segmenter found them."""

    @classmethod
    def of(cls, ids: np.ndarray, categories: dict[int, int], scores: dict[int, float] | None = None) -> Panoptic:
        """Make a layout of [H, W] segment ids that count up from 1, and {segment id: COCO category id}."""
        classes = np.zeros(max(categories, default=0) + 1, np.uint8)
        classes[list(categories)] = [CLASS_OF_ID[category] for category in categories.values()]
        return cls(ids, classes, scores or {})

    @classmethod
    def from_guide(cls, guide: Guide) -> Panoptic:
        """Make a layout of a guide. In a class map, each connected region of a thing class is an instance."""
        if guide.classes is None:
            raise InputError(f"a layout needs classes, and this guide is of the kind {guide.kind!r}")
        if guide.segments is not None:
            present = np.unique(guide.segments)
            numbers, listed = np.searchsorted(present, guide.segments) + 1, np.zeros(len(present) + 1, np.uint8)
            listed[numbers] = guide.classes
            numbers[(guide.segments == 0) & (guide.classes == 0)] = 0
            return cls(numbers.astype(np.int32), listed)
        ids, classes = np.zeros(guide.shape, np.int32), [0]
        for index in np.unique(guide.classes[guide.classes > 0]).tolist():
            region = (guide.classes == index).view(np.uint8)
            count, parts = cv2.connectedComponents(region) if is_thing(index) else (2, region)
            np.copyto(ids, parts.astype(np.int32) + (len(classes) - 1), where=region.view(bool))
            classes += [index] * (count - 1)
        return cls(ids, np.array(classes, np.uint8))

    def counted_up(self) -> Panoptic:
        """Return the same layout with no negative ids."""
        return self if self.ids.min() >= 0 else Panoptic(self.ids.astype(np.int32) % len(self.classes), self.classes)

    @cached_property
    def areas(self) -> np.ndarray:
        return np.bincount(self.counted_up().ids.ravel(), minlength=len(self.classes))

    @property
    def things(self) -> np.ndarray:
        """Whether each segment is a thing."""
        return (self.classes > 0) & (self.classes <= THINGS)

    @cached_property
    def categories(self) -> dict[int, int]:
        """{segment id: COCO category id, or 0 for unknown}, for the segments that have pixels."""
        present = np.flatnonzero(self.areas).tolist()
        return {segment: (0, *IDS)[self.classes[segment]] for segment in present if segment}

    def guide(self, kind: str = "panoptic") -> Guide:
        """Convert to a "panoptic" or "semantic" guide."""
        return Guide(self.classes[self.ids], None if kind == "semantic" else self.ids)

    def mask(self, segments: list[int]) -> np.ndarray:
        """Return bool [H, W], true on `segments`."""
        return np.isin(np.arange(len(self.classes)), segments)[self.ids]

    def painted(self, shape: np.ndarray, index: int, apart: bool = False) -> Panoptic:
        """Paint bool [H, W] `shape` in front, as a new last segment. Stuff joins its class's segment unless `apart`."""
        same = np.flatnonzero(self.classes == index)
        if len(same) and not (apart or is_thing(index)):
            return Panoptic(np.where(shape, np.int32(same[0]), self.ids), self.classes)
        return Panoptic(
            np.where(shape, np.int32(len(self.classes)), self.ids), np.append(self.classes, np.uint8(index))
        )

    def under(self, painting: np.ndarray) -> Panoptic:
        """Paint every class of the uint8 [H, W] `painting`, where 0 is unpainted, as `painted` would one by one."""
        shape, classes = painting > 0, self.classes.tolist()
        indices, segments = painting[shape], np.zeros(256, np.int32)
        for index in np.flatnonzero(np.bincount(indices)).tolist():
            joins = index in classes and not is_thing(index)
            segments[index] = classes.index(index) if joins else len(classes)
            classes += [] if joins else [index]
        ids = self.ids.copy()
        ids[shape] = segments[indices]
        return Panoptic(ids, np.array(classes, np.uint8))

    def completed(self, hole: np.ndarray, predicted: Panoptic, gone: list[int]) -> Panoptic:
        """Replace the `gone` segments, which lie in bool [H, W] `hole`, with the `predicted` layout.

        A hole in the shape of an object makes a segmenter see that object, so no new thing is taken over. What that
        leaves open goes to the nearest stuff, or to a thing that surrounds the hole, as a table does a cup.
        """
        x, y, width, height = cv2.boundingRect(hole.view(np.uint8))
        reach = max(width, height)  # the time then follows the hole, and not the photo
        near = np.s_[max(y - reach, 0) : y + height + reach, max(x - reach, 0) : x + width + reach]
        whole, hole, guess = self.ids.copy(), hole[near], predicted.ids[near]
        ids, classes = whole[near], self.classes.tolist()
        inside, outside = (np.bincount(ids[part], minlength=len(classes)) for part in (hole, ~hole))
        unset = hole & ~(self.things & (inside < outside))[ids]  # the things beside the hole keep their outlines
        ids[unset] = 0
        count, table = len(classes), np.zeros(len(predicted.classes), np.int32)
        pairs = np.bincount((guess * count + ids).ravel(), minlength=len(table) * count).reshape(-1, count)
        for segment, index in enumerate(predicted.classes.tolist()):
            shared = pairs[segment] * (self.classes == index)
            if index and shared.max() > is_thing(index) * LEAST_SHOWING * pairs[segment].sum():
                table[segment] = shared.argmax()
            elif index > THINGS and index not in self.classes[gone]:
                table[segment] = len(classes)
                classes.append(index)
        ids[unset] = table[guess[unset]]
        unset &= ids == 0

        rim = np.bincount(ids[grow_hole(hole, 1) & ~hole], minlength=len(classes))
        behind = ~Panoptic(ids, np.array(classes)).things | (rim > rim.sum() / 2)
        ids[:] = spread(ids, behind[ids] & ~unset, unset)
        return Panoptic(whole, np.array(classes, np.uint8))


def id_colours(ids: np.ndarray) -> np.ndarray:
    """Encode [H, W] segment ids as the uint8 RGB of a COCO panoptic PNG: an id is R + 256 G + 65536 B."""
    return ids.astype("<u4")[..., None].view(np.uint8)[..., :3]


def spread(values: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Copy [H, W, ...] `values`, giving each `target` pixel the value of the nearest `source` pixel, or 0."""
    out = values.copy()
    if not source.any():
        out[target] = 0
    elif target.any():
        _, nearest = cv2.distanceTransformWithLabels(
            (~source).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5, labelType=cv2.DIST_LABEL_PIXEL
        )
        out[target] = values[source][nearest[target] - 1]  # sources are numbered from 1, in reading order
    return out
