"""What filling does in parts, or from memory, against the same done plainly."""

import cv2
import numpy as np
import pytest
from fill_helpers import box, noise
from hypothesis import given
from hypothesis import strategies as st

from fastfill.inpaint.noise import BLOCK, normals
from fastfill.io.boxes import Box
from fastfill.models import detail
from fastfill.models.detail.filters import Known, enlarge, enlarge_part, pieces, resize
from fastfill.models.detail.matching import CELL, PATCH, Matches


@pytest.mark.parametrize("count", [1, BLOCK - 1, BLOCK, 3 * BLOCK + 5])
def test_kept_noise_is_what_numpy_draws(count):
    for seed in (0, 1, 0):
        ours, plain = np.random.default_rng(seed), np.random.default_rng(seed)
        for shape in [(3,), (count,), (2, count)]:
            found = normals(ours, shape)
            assert np.array_equal(found, plain.standard_normal(shape, np.float32))
            found[:] = 0
        assert ours.bit_generator.state == plain.bit_generator.state


@given(st.integers(0, 99), st.integers(3, 50), st.integers(0, 6))
def test_pieces_cover_what_is_within_reach_once(seed, side, reach):
    mask, count = noise(37, 45, seed=seed) < 2, np.zeros((37, 45), int)
    for piece in pieces(mask, side, reach):
        assert 0 < min(piece.shape) <= max(piece.shape) <= side
        count[piece.slices] += 1
    near = cv2.dilate(mask.view(np.uint8), np.ones((2 * reach + 1,) * 2, np.uint8))
    assert (near <= count).all()
    assert count.max() == mask.any()


@pytest.mark.parametrize("factor", [1, 2, 8])
@pytest.mark.parametrize("part", [Box(0, 0, 3, 4), Box(4, 5, 9, 6), Box(7, 1, 14, 12)])
def test_a_part_is_enlarged_as_in_the_whole(part, factor):
    x = noise(12, 14, 3).astype(np.float32)
    assert np.allclose(enlarge_part(x, part, factor), enlarge(x, factor)[part.scaled(factor).slices], atol=1e-2)


@pytest.mark.parametrize("zoom", [1, 4])
def test_patches_that_match_themselves_blend_into_the_image(zoom):
    shape = 12 * CELL, 14 * CELL
    donor, image = np.zeros((*shape, 2), np.float32), noise(shape[0] * zoom, shape[1] * zoom, 3)
    matches = Matches(donor, donor[..., 0], np.array(shape), box(shape, PATCH, 70, 30, 90))
    shifts = np.tile(np.float32([1, -2, 3]), (len(matches.corners), 1))
    expected = image[matches.box.scaled(zoom).slices] + shifts[0]
    assert np.allclose(matches.copy(image, zoom, shifts, 2), expected, atol=1e-3)


def test_a_fill_rendered_in_pieces_has_no_joins(monkeypatch):
    photo = cv2.GaussianBlur(noise(500, 600, 3), (0, 0), 1)
    hole = cv2.circle(np.zeros((500, 600), np.uint8), (300, 250), 130, 1, -1) > 0
    rough = resize(photo.astype(np.float32) / 255, (125, 150))

    def fill(piece):
        monkeypatch.setattr(detail, "_PIECE", piece)
        source, random = Known(photo, ~hole, 255, 2), np.random.default_rng(0)
        return detail.restore_detail(source, rough, None, Box(0, 0, 600, 500), random)[hole].astype(int)

    assert np.abs(fill(40) - fill(4000)).max() <= 1
