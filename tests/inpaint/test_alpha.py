"""Alpha, extra channels and grey in a fill."""

import cv2
import numpy as np
import pytest
from fill_helpers import Smooth, box, noise, small_model
from PIL import Image, ImageDraw, ImageFont

from fastfill import Editor, Guide
from fastfill.inpaint import Inpainter
from fastfill.io.images import Photo
from fastfill.io.masks import grow_hole

SHAPE = 96, 128
HOLE = box(SHAPE, 30, 60, 50, 80)


def filled(alpha, hole=HOLE):
    return Inpainter(Smooth()).fill(np.dstack([np.full((*SHAPE, 3), 90, alpha.dtype), alpha]), hole)[..., 3]


@pytest.mark.parametrize("margin", [0, 3])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_text_on_a_clear_layer_leaves_no_trace_in_any_channel(mode, margin):
    image = Image.new(mode, SHAPE[::-1])
    ImageDraw.Draw(image).text((8, 20), "Secret", "white", ImageFont.load_default(40))
    hole = grow_hole(np.asarray(image.getchannel("A")) > 127, margin)
    assert not np.asarray(small_model().fill(image, hole)).any()


def test_a_clear_colour_of_a_palette_is_filled_in():
    image = Image.fromarray(HOLE.astype(np.uint8))
    image.putpalette([0, 0, 0, 255, 0, 0])
    image.info["transparency"] = 0
    assert not np.asarray(small_model().fill(image, HOLE)).any()


@pytest.mark.parametrize("cut", [1, 128, 255])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_hole_erased_with_a_soft_brush_becomes_opaque_with_its_rim(cut, dtype):
    alpha = cv2.GaussianBlur(~HOLE * np.uint8(255), (0, 0), 3)
    assert (filled(alpha.astype(dtype) * (np.iinfo(dtype).max // 255), alpha < cut) == np.iinfo(dtype).max).all()


@pytest.mark.parametrize(("level", "inside"), [(200, 0), (254, 0), (60, 255), (0, 255), (255, 100)])
def test_even_surroundings_give_their_level_and_do_not_change(level, inside):
    assert (filled(np.where(HOLE, inside, level).astype(np.uint8)) == level).all()


def test_a_faint_line_that_touches_the_hole_is_not_taken_for_its_rim():
    alpha = HOLE * np.uint8(255)
    alpha[44:46, 80:100] = 90
    assert np.array_equal(filled(alpha)[~HOLE], alpha[~HOLE])


def test_an_outline_goes_on_sharp_and_a_gradient_smooth():
    y, x = np.mgrid[:96, :128]
    side = (x - 65) + 0.4 * (y - 45)
    out = filled(np.where(HOLE, 77, (side > 0) * 255).astype(np.uint8))
    assert np.array_equal(out[abs(side) > 3], (side[abs(side) > 3] > 0) * 255)
    assert abs(filled(np.where(HOLE, 0, 2 * x).astype(np.uint8)) - 2 * x).max() <= 4


def test_an_inserted_thing_is_opaque_on_a_clear_background():
    scene = Editor(small_model()).open(np.zeros((*SHAPE, 4), np.uint8), Guide.from_classes(np.zeros(SHAPE, np.uint8)))
    assert np.array_equal(scene.insert("dog", HOLE).fill()[..., 3], HOLE * 255)


def test_extra_channels_are_filled_from_around_the_hole():
    extra = np.where(HOLE[..., None], noise(*SHAPE, 2), np.array([0, 120], np.uint8))
    photo = Photo(noise(*SHAPE, 3), "RGB", extra=extra, extra_kinds=(0, 0))
    assert (small_model().fill_photo(photo, HOLE)[0].extra == (0, 120)).all()
    assert extra[HOLE].std() > 50


@pytest.mark.parametrize("hole", [box(SHAPE, 40, 46, 20, 90), HOLE], ids=["thin", "upscaled"])
def test_a_grey_image_stored_as_rgb_gains_no_colour(hole):
    image = noise(*SHAPE, 1).repeat(3, 2)
    image[hole] = 255, 0, 0
    out = small_model().fill(image, hole)
    assert not np.ptp(out, axis=2).any() and out[hole].std() > 0
