import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastfill.inpaint.segmenters.segmentation import numbered
from fastfill.io.categories import CLASS_OF_ID, IDS
from fastfill.io.panoptic import Panoptic
from fastfill.metrics.panoptic import PanopticScores

PERSON, DOG, SKY, GRASS = (CLASS_OF_ID[key] for key in (1, 18, 187, 193))
# Segments 1 and 2 are persons and 3 a dog; -1 is sky, -2 grass and -3 a crowd of persons.
TRUE = np.array([0, PERSON, PERSON, DOG, PERSON, GRASS, SKY], np.uint8)
FOUND = {1: PERSON, 2: PERSON, 3: DOG, 4: PERSON, 5: GRASS, 6: SKY}


def scored(*pairs, region=None):
    scores = PanopticScores()
    for ids, segments in pairs:
        found = numbered(ids, {key: (IDS[index - 1], 1.0) for key, index in FOUND.items()}, ids.shape)
        scores.add(found, Panoptic(segments, TRUE), region)
    return scores.means()


def by_definition(pairs):
    """PQ and mIoU from masks, one pair of segments at a time."""
    quality, overlap = [], []
    for index in set(FOUND.values()):
        total = count = common = union = 0
        for ids, segments in pairs:
            void, crowd = segments == 0, (segments == -3) & (index == PERSON)
            true = [segments == key for key in (1, 2, 3, -1, -2) if TRUE[key] == index and (segments == key).any()]
            found = [ids == key for key in FOUND if FOUND[key] == index and (ids == key).any()]
            iou = np.array([[(a & b).sum() / ((a | b) & ~void).sum() for b in true] for a in found])
            iou = iou.reshape(len(found), len(true))
            false = sum(
                not (row > 0.5).any() and (void | crowd)[a].mean() <= 0.5 for a, row in zip(found, iou, strict=True)
            )
            total, count = total + iou[iou > 0.5].sum(), count + (len(true) + (iou > 0.5).sum() + false) / 2
            a, b = np.array([0, *FOUND.values()])[ids] == index, TRUE[segments] == index
            common, union = common + (a & b).sum(), union + ((a | b) & ~void).sum()
        quality += [total / count] if count else []
        overlap += [common / union] if union else []
    return [np.mean(each) if each else 0 for each in (quality, overlap)]


def test_a_worked_example():
    segments = np.array([[1, 1, 1, 1, 3, 3, -1, -1, 0, 0, -3, -3]])
    ids = np.array([[2, 2, 2, 6, 1, 1, 6, 6, 6, 3, 4, 4]])
    # Person: a match of 3/4, a false one on the dog and an excused one on the crowd. Dog: missed. Sky: 2/3.
    person, sky = 0.75 / 1.5, 2 / 3
    expected = {"pq": (person + sky) / 3, "pq_things": person / 2, "pq_stuff": sky, "miou": (5 / 8 + sky) / 3}
    assert scored((ids, segments)) == pytest.approx(expected | {"accuracy": 0.7})
    assert scored((ids, segments), region=segments == -1)["pq"] == 1


@given(st.integers(0, 2**32), st.floats(0, 1))
def test_scores_follow_their_definition(seed, noise):
    random, pairs = np.random.default_rng(seed), []
    for _ in range(2):
        segments = random.integers(-3, 4, (3, 5))
        pairs.append((np.where(random.random((3, 5)) < noise, random.integers(0, 7, (3, 5)), segments % 7), segments))
    scores = scored(*pairs)
    assert [scores["pq"], scores["miou"]] == pytest.approx(by_definition(pairs))
