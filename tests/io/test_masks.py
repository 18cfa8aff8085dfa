import cv2
import numpy as np
import pytest
import torch
from file_helpers import exif_with, opened, png, saved
from fill_helpers import box, noise
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from fastfill.errors import InputError
from fastfill.io.arrays import as_hole
from fastfill.io.masks import grow_hole, read_hole

HOLE = box((24, 32), 4, 12, 8, 24)


def mask(inside, outside=0, dtype=np.uint8):
    return Image.fromarray(np.where(HOLE[..., None], inside, outside).astype(dtype).squeeze())


def with_palette(*colours):
    image = mask(1)
    image.putpalette(colours)
    return image


def with_clear_margin():
    image = mask((255, 255), (0, 255))
    image.paste((255, 0), (0, 20, 32, 24))
    return image


MASKS = {
    "white": saved(mask(255), "PNG"),
    "0 and 1": saved(mask(1), "PNG"),
    "1 bit": saved(mask(255).convert("1"), "PPM"),
    "16 bits": saved(mask(65535, 300, np.uint16), "PNG"),
    "16 bits, 0 and 1": png(HOLE[..., None].repeat(3, 2)),
    "grey edges": saved(Image.fromarray(np.where(HOLE, 128 | noise(24, 32), noise(24, 32) // 2)), "PNG"),
    "JPEG": saved(mask(255), "JPEG", quality=60),
    "blue": saved(mask((0, 0, 255)), "PNG"),
    "palette": saved(with_palette(0, 0, 0, 128, 0, 0), "PNG"),
    "palette with a clear entry": saved(with_palette(255, 255, 255, 0, 0, 0), "PNG", transparency=0),
    "opaque RGBA": saved(mask(255, (0, 0, 0, 255)), "PNG"),
    "black on clear": saved(mask((0, 0, 0, 255)), "PNG"),
    "white on clear white": saved(mask(255, (255, 0)), "PNG"),
    "faint red on clear": saved(mask((255, 0, 0, 100)), "PNG"),
    "cut-out": saved(Image.fromarray(np.dstack([noise(24, 32, 3), HOLE * np.uint8(255)])), "PNG"),
    "clear margin": saved(with_clear_margin(), "PNG"),
    "turned": saved(mask(255).rotate(90, expand=True), "PNG", exif=exif_with({274: 6})),
}


@pytest.mark.parametrize("name", MASKS)
def test_every_way_of_saving_a_mask_gives_the_same_hole(file, name):
    assert np.array_equal(read_hole(file(MASKS[name])), HOLE)
    assert np.array_equal(read_hole(file(MASKS[name]), invert=True), ~HOLE)


def test_a_photo_given_as_the_mask_is_refused(file):
    with pytest.raises(InputError, match="looks like a photo"):
        read_hole(file(saved(Image.fromarray(noise(64, 64, 3)), "PNG")))


@pytest.mark.parametrize("margin", [0, 1, 5, 1000])
def test_growing_follows_euclidean_distance(margin):
    assert np.array_equal(grow_hole(HOLE, margin), ndimage.distance_transform_edt(~HOLE) <= margin)


def discs(*values, background=0, dtype=np.uint8):
    """A class map with a disc of each value or colour, and where the discs are."""
    y, x = np.mgrid[:72, : 48 * len(values)]
    index = np.where(np.hypot(y - 36, x % 48 - 24) < 18, x // 48 + 1, 0)
    return np.array([np.broadcast_to(background, np.shape(values[0])), *values], dtype)[index], index > 0


@given(st.lists(st.integers(1, 255), min_size=1, max_size=5))
def test_every_class_of_a_grey_map_is_the_hole(values):
    classes, expected = discs(*values)
    assert np.array_equal(as_hole(classes), expected)
    assert np.array_equal(as_hole(classes.astype(np.int64) * 1000), expected)


@given(st.lists(st.tuples(*[st.integers(0, 255)] * 3).filter(any), min_size=1, max_size=30))
def test_every_class_of_a_colour_map_is_the_hole(colours):
    classes, expected = discs(*colours)
    assert np.array_equal(as_hole(Image.fromarray(classes)), expected)


def test_an_ignored_outline_goes_with_its_class():
    classes, inner = discs(1, 15)
    classes[(outer := grow_hole(inner, 3)) & ~inner] = 255
    assert np.array_equal(as_hole(classes), outer)


@pytest.mark.parametrize(
    ("values", "background"),
    [((1, 2, 7), 255), (((33, 145, 140), (253, 231, 37)), (68, 1, 84)), (((255, 0, 0),), (0, 0, 255))],
)
def test_a_background_that_is_not_black_is_the_colour_of_the_border(values, background):
    classes, expected = discs(*values, background=background)
    assert np.array_equal(as_hole(classes), expected)


def test_every_mark_on_white_is_the_hole_of_an_inverted_mask(file):
    classes, expected = discs(0, 100, 200, background=255)
    assert np.array_equal(read_hole(file(saved(Image.fromarray(classes), "PNG")), invert=True), expected)


def test_a_class_map_with_no_background_is_refused():
    with pytest.raises(InputError, match="no background"):
        as_hole(np.array([7, 90, 200], np.uint8).repeat(20)[None].repeat(20, 0))


def test_a_dark_class_survives_a_lossy_format(file):
    classes, expected = discs((64, 0, 0), (255, 0, 200))
    hole = read_hole(file(saved(Image.fromarray(classes), "JPEG", quality=90)))
    assert hole[~grow_hole(~expected, 2)].all() and not hole[~grow_hole(expected, 8)].any()


@pytest.mark.parametrize("spoil", [0.6, 2, 12, "JPEG 30", "JPEG 100", "WEBP 80"])
def test_soft_edges_and_noise_are_no_classes(spoil):
    white = discs(255, 255)[0]
    if isinstance(spoil, str):
        format, quality = spoil.split()
        grey = np.asarray(opened(saved(Image.fromarray(white), format, quality=int(quality))).convert("L"))
    else:
        grey = cv2.GaussianBlur(white, (0, 0), spoil)
    assert np.array_equal(as_hole(grey), grey > grey.max() // 2)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 5, 40])
@pytest.mark.parametrize(("dtype", "on"), [(bool, 1), (np.uint8, 1), (np.uint8, 255), (np.float32, 0.8)])
def test_a_stack_of_masks_gives_their_union(count, dtype, on):
    stack = np.zeros((count, 24, 32), dtype)
    for index, plane in enumerate(stack):
        plane[index % 20 :, index % 30][:3] = on
    for form in (stack, torch.from_numpy(stack)[:, None], stack[None], np.moveaxis(stack, 0, 2)):
        assert np.array_equal(as_hole(form, (24, 32, 3)), stack.any(0))


@pytest.mark.parametrize("name", ["opaque RGBA", "black on clear", "white on clear white", "cut-out", "clear margin"])
def test_the_channels_of_a_picture_are_no_stack(name):
    array = np.asarray(opened(MASKS[name]))
    for form in (array, np.moveaxis(array, 2, 0)):
        assert np.array_equal(as_hole(form), HOLE)


@pytest.mark.parametrize("values", [(255, 255), (255, 250), ((255, 0, 0), (255, 0, 0))])
def test_a_mask_that_is_bright_all_over_covers_everything(values):
    mask = np.array(values, np.uint8)[noise(24, 32) % 2]
    assert as_hole(mask).all()
