import math

import cv2
import numpy as np
from fill_helpers import box
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from fastfill.inpaint.crops import LARGEST_CROP, NATIVE_THICKNESS, REDUCED_THICKNESS, choose_crops


def cost(crops):
    return sum(math.prod(crop.shape) for crop in crops)


@st.composite
def holes(draw):
    height, width = draw(st.integers(1, 1100)), draw(st.integers(2, 1100))
    hole = np.zeros((height, width), np.uint8)
    points = st.tuples(st.integers(0, width - 1), st.integers(0, height - 1))
    for start, end, thickness in draw(st.lists(st.tuples(points, points, st.integers(1, 300)), min_size=1, max_size=4)):
        cv2.line(hole, start, end, 1, thickness)
    hole[0, 0] = 0
    return hole > 0


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(holes(), st.sampled_from([64, 256]))
def test_crops_cover_the_hole_within_bounds(hole, size):
    left = hole.copy()
    for crop in choose_crops(hole, size, 16):
        core, window = crop.core, crop.window
        assert 0 <= window.x0 <= core.x0 < core.x1 <= window.x1 <= hole.shape[1]
        assert 0 <= window.y0 <= core.y0 < core.y1 <= window.y1 <= hole.shape[0]
        assert math.prod(crop.shape) <= (LARGEST_CROP * size) ** 2
        assert crop.scale >= 1
        assert left[core.slices].any()
        assert not left[window.slices].all()
        left[core.slices] = False
    assert not left.any()


def test_cost_follows_the_hole_and_not_the_image():
    small, large = (choose_crops(box(shape, 200, 260, 200, 280), 256, 32) for shape in [(600, 600), (4000, 6000)])
    assert small == large
    assert len(large) == 1


def test_scale_follows_thickness():
    hole = np.zeros((3000, 3000), np.uint8)
    cv2.circle(hole, (1500, 1500), 450, 1, -1)
    (crop,) = choose_crops(hole > 0, 256, 32)
    thickness = 2 * ndimage.distance_transform_edt(hole[1000:2000, 1000:2000]).max()
    assert math.isclose(thickness / crop.scale, REDUCED_THICKNESS * 256, rel_tol=0.05)


def test_a_long_scratch_stays_at_full_resolution_even_when_it_leaves_a_blot():
    hole = np.zeros((3000, 4000), np.uint8)
    cv2.line(hole, (0, 0), (3999, 2999), 1, 9)
    crops = choose_crops(hole > 0, 256, 32)
    assert {crop.scale for crop in crops} == {1}
    assert cost(crops) < hole.size / 4
    cv2.circle(hole, (400, 300), 200, 1, -1)
    first, *rest = choose_crops(hole > 0, 256, 32)
    assert first.scale > 3
    assert max(first.core.shape) < 1000
    assert {crop.scale for crop in rest} == {1}


def test_near_specks_share_a_crop_and_far_ones_do_not():
    hole = np.zeros((2000, 3000), bool)
    hole[100:200:10, 100:200:10] = True
    assert len(choose_crops(hole, 256, 32)) == 1
    hole[1800, 2800] = True
    assert len(choose_crops(hole, 256, 32)) == 2


def test_an_image_within_the_working_size_is_never_reduced():
    hole = box((256, 200), 5, 250, 5, 195)
    assert NATIVE_THICKNESS * 256 < 190
    assert {crop.scale for crop in choose_crops(hole, 256, 32)} == {1}


def test_the_padding_of_a_thin_image_counts_towards_a_crop():
    hole = np.zeros((1, 100_000), bool)
    hole[0, ::50] = True
    assert max(32 * crop.shape[1] for crop in choose_crops(hole, 256, 32)) <= (LARGEST_CROP * 256) ** 2
