import numpy as np
import pytest
import torch
from fill_helpers import box, noise, small_config, small_model
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fastfill.errors import InputError
from fastfill.paste.blends import Patch, compose, gap_of
from fastfill.paste.seams import GPU_BATCH, SeamFiller, cover

SHAPE = 50, 70
BACKGROUND, SOURCE = noise(*SHAPE, 3), noise(*SHAPE, 3, seed=1)
ROUND = np.hypot(*np.ogrid[-25:25, -30:40]) < 14


def rng(seed=0):
    return np.random.default_rng(seed)


def blobs(seed, shape=SHAPE):
    return ndimage.gaussian_filter(rng(seed).standard_normal(shape), 7) > 0


def disc(radius):
    return np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius


@given(st.integers(0, 999), st.integers(0, 3), st.integers(0, 1))
def test_the_gap_is_dilation_minus_erosion_less_what_lies_on_top(seed, outer, inner):
    masks, expected = [blobs(seed) | ROUND, ROUND[:, ::-1].copy()], np.zeros(SHAPE, bool)
    for mask in masks:
        core = ndimage.binary_erosion(mask, disc(inner), border_value=1)
        expected = (expected | ndimage.binary_dilation(mask, disc(outer))) & ~core
    assert np.array_equal(gap_of(SHAPE, [Patch.cut(SOURCE, mask) for mask in masks], outer, inner), expected)


def test_a_thin_object_is_not_swallowed_by_its_gap():
    wire = box(SHAPE, 20, 23, 5, 60)
    gap = gap_of(SHAPE, [Patch.cut(SOURCE, wire)], 2, 2)
    assert np.array_equal(gap, ndimage.binary_dilation(wire, disc(2)) & ~wire)


@pytest.mark.parametrize("blend", ["gaussian", "box"])
def test_feathering_blends_by_the_blurred_mask_and_ignores_what_surrounded_the_object(blend):
    mask = ROUND.astype(float)
    alpha = ndimage.uniform_filter(mask, 3) if blend == "box" else ndimage.gaussian_filter(mask, 2, radius=2)
    image = compose(BACKGROUND, [Patch.cut(np.where(ROUND[..., None], np.uint8(90), SOURCE), ROUND)], blend, rng())
    assert np.abs(image - (BACKGROUND * (1 - alpha[..., None]) + 90 * alpha[..., None])).max() < 0.51


@pytest.mark.parametrize("corners", [(10, 30, 20, 45), (0, 21, 0, 24), (29, 50, 45, 70)])
def test_poisson_keeps_the_objects_detail_in_place_at_the_backgrounds_level(corners):
    y, x = corners[0] + 9, corners[2] + 11
    source = np.full((*SHAPE, 3), 200, np.uint8)
    source[y, x] = 250
    image = compose(np.full_like(source, 60), [Patch.cut(source, box(SHAPE, *corners))], "poisson", rng())
    assert np.abs(image - (source - 140.0)).max() <= 2


@pytest.mark.parametrize("side", [1, 2, 3, 4])
def test_poisson_takes_specks(side):
    mask = box(SHAPE, 5, 5 + side, 5, 12)
    assert np.array_equal(compose(BACKGROUND, [Patch.cut(SOURCE, mask)], "poisson", rng())[~mask], BACKGROUND[~mask])


def test_motion_spreads_a_point_evenly_along_a_line_through_it():
    point, lengths = np.zeros((21, 21, 3), np.uint8), set()
    point[10, 10] = 252
    for seed in range(30):
        image = compose(point, [], "motion", rng(seed))[..., 0]
        lengths.add(length := np.count_nonzero(image))
        assert image[10, 10] == round(252 / length) and np.array_equal(image, image[::-1, ::-1])
    assert lengths == {3, 5, 7, 9}


@given(st.integers(0, 999), st.integers(1, 30))
def test_tiles_cover_any_gap(seed, side):
    gap, covered = rng(seed).random((20, 33)) < rng(seed).random() ** 3, np.zeros((20, 33), bool)
    for y, x in cover(gap, side):
        assert (gap & ~covered)[y : y + side, x : x + side].any()
        covered[y : y + side, x : x + side] = True
    assert covered[gap].all()


class Neighbour:
    """A runtime that fills each pixel with the one that is a row up and three columns left."""

    def __init__(self, device="cpu", **changes):
        self.config, self.on_gpu, self.batches = small_config(**changes), device != "cpu", []

    def __call__(self, image, hole, guide, latent, noise):
        self.batches.append(image.shape)
        return torch.lerp(image, image.roll((1, 3), (2, 3)), hole)


@pytest.mark.parametrize("width", [4, 10, 32])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_each_tile_returns_to_its_place_with_its_context(width, place):
    shapes, runtime = [(150, 333), (9, 11), (40, 40)], Neighbour(place)
    gaps = [np.zeros(shape, bool) for shape in shapes]
    for gap in gaps[:2]:
        gap[2::2, 3:] = blobs(0, gap.shape)[2::2, 3:]
    images = [noise(*shape, 3) for shape in shapes]
    expected = [np.where(g[..., None], np.roll(i, (1, 3), (0, 1)), i) for i, g in zip(images, gaps, strict=True)]
    SeamFiller(runtime, width)(images, gaps, [rng(n) for n in range(3)])
    assert all(map(np.array_equal, images, expected))
    assert place == "cpu" or [shape[0] for shape in runtime.batches] == [GPU_BATCH]


def test_the_network_sees_a_small_part_of_the_frame():
    runtime, image = Neighbour(), noise(480, 640, 3)
    gap = gap_of(image.shape, [Patch.cut(image, np.hypot(*np.ogrid[-200:280, -300:340]) < 100)], 2, 2)
    SeamFiller(runtime)([image], [gap], [rng()])
    assert runtime.batches == [(2, 3, 128, 128)]


def test_a_fill_depends_neither_on_the_colours_in_the_gap_nor_on_other_images():
    filler, gap = SeamFiller(small_model().runtime), gap_of(SHAPE, [Patch.cut(SOURCE, ROUND)], 2, 2)
    assert not filler.on_gpu
    alone, beside = BACKGROUND.copy(), np.where(gap[..., None], SOURCE, BACKGROUND)
    filler([alone], [gap], [rng()])
    filler([SOURCE.copy(), beside], [blobs(1), gap], [rng(1), rng()])
    assert np.array_equal(alone, beside) and not np.array_equal(alone, BACKGROUND)


def test_a_model_that_needs_a_guide_is_refused():
    with pytest.raises(InputError, match="only with guides"):
        SeamFiller(Neighbour(guides=("edge",)))
