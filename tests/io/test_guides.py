import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_datasets import class_map, scene, textured
from scipy import ndimage

from fastfill.data.edges import canny
from fastfill.errors import InputError
from fastfill.io.categories import IDS, NAMES, class_named
from fastfill.io.guides import LINE, Guide

EIGHT = np.ones((3, 3))


def test_categories():
    assert len(IDS) == len(NAMES) == 133
    assert [class_named(name) for name in NAMES] == list(range(1, 134))
    assert class_named("Traffic_Light") == 10
    assert NAMES[class_named("sky") - 1] == "sky-other-merged"
    assert class_named("gearbox") == 0


def test_panoptic_planes():
    ids = scene(0)[1]
    guide = Guide.from_panoptic(ids, {25: 187, 1: 18, 70000: 1, 100: 1})
    classes, boundaries, edges = guide.planes()
    cross = ndimage.generate_binary_structure(2, 1)
    assert (guide.kind, guide.shape) == ("panoptic", ids.shape)
    assert np.array_equal(classes, class_map(ids))
    assert np.array_equal(boundaries, 1 + (ndimage.morphological_gradient(ids, footprint=cross) > 0))
    assert not edges.any()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 20), st.integers(21, 40), st.integers(1, 90), st.integers(1, 90))
def test_resized_classes_are_those_under_the_pixel_centres(low, high, height, width):
    categories = np.random.default_rng(0).choice([0, 25, 100], (40, 50))
    plane = Guide.from_classes(categories).planes((low, 3, high, 36), (height, width))[0]
    rows, columns = (np.arange(height) + 0.5) * 33 / height, (np.arange(width) + 0.5) * (high - low) / width
    expected = categories[3 + rows.astype(int)][:, low + columns.astype(int)]
    assert np.array_equal(np.array([0, *IDS])[plane], expected)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(24, 300), st.integers(24, 300), st.integers(1, 9))
def test_a_resized_ring_stays_closed_and_thin(height, width, thickness):
    ring = cv2.circle(np.zeros((100, 100), np.uint8), (50, 50), 35, 1, thickness)
    line = Guide.from_edges(ring > 0).planes(None, (height, width))[2] == LINE
    assert ndimage.label(line, EIGHT)[1] == 1
    assert ndimage.binary_fill_holes(line)[height // 2, width // 2]
    assert not ndimage.binary_erosion(line, np.ones((2, 2))).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Guide.from_classes([[12]]), "not COCO"),
        (lambda: Guide.from_classes([[1.5]]), "whole numbers"),
        (lambda: Guide.from_classes(np.zeros((4, 4, 3), int)), "H x W"),
        (lambda: Guide.from_panoptic([[7]], {1: 1}), "no category"),
        (lambda: Guide.from_edges([[0, 90, 255]]), "grey levels"),
    ],
)
def test_bad_guides_are_explained(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_canny_agrees_with_opencv():
    photos = np.stack([textured(seed) for seed in range(3)])
    for photo, ours in zip(photos, canny(torch.from_numpy(photos)).numpy(), strict=True):
        grey = cv2.cvtColor(photo.astype(np.float32) / 255, cv2.COLOR_RGB2GRAY)
        blurred = cv2.GaussianBlur(grey, (13, 13), 2, borderType=cv2.BORDER_REPLICATE)
        dx, dy = ((4000 * cv2.Sobel(blurred, -1, *order)).astype(np.int16) for order in ((1, 0), (0, 1)))
        theirs = cv2.Canny(dx, dy, 400, 800, L2gradient=True) > 0
        ours, theirs = ours[2:-2, 2:-2], theirs[2:-2, 2:-2]
        assert (ours & theirs).sum() > 0.9 * (ours | theirs).sum() > 100
