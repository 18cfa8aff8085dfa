import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_datasets import write_panoptic, write_photos
from scipy import ndimage

from fastfill.data.datasets import Dataset
from fastfill.data.plan import MASK_KINDS, stream
from fastfill.data.random_masks import Masks, dilate, pick_object, silhouettes, tight_boxes
from fastfill.data.strokes import rasterize

CPU = torch.device("cpu")
KINDS = [kind for kind in MASK_KINDS if kind != "folder"]
place = st.floats(-0.3, 1.3) | st.sampled_from([0.25, 0.5])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return Dataset.open(write_photos(tmp_path_factory.mktemp("photos"), 1))


def draw(dataset, kind, count, size=64, things=None):
    things = torch.zeros(size, size, dtype=torch.int16) if things is None else things
    return Masks(dataset, size, CPU)(kind, [stream(0, i, "mask") for i in range(count)], things.repeat(count, 1, 1))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(place, place, place, place, st.floats(0.005, 0.2)), min_size=1, max_size=3))
def test_strokes_cover_the_pixels_within_their_radius(segments):
    owners = np.ones(len(segments), np.int64)
    empty, drawn = rasterize(np.array(segments), owners, np.empty((0, 4)), owners[:0], 2, 37, CPU).numpy()
    centres = (np.arange(37) + 0.5) / 37
    pixels, outside = centres + 1j * centres[:, None], np.inf
    for x0, y0, x1, y1, radius in segments:
        offset, along = pixels - complex(x0, y0), complex(x1 - x0, y1 - y0)
        t = ((offset * along.conjugate()).real / (abs(along) ** 2 + 1e-18)).clip(0, 1)
        outside = np.minimum(outside, abs(offset - t * along) - radius)
    assert drawn[outside < -1e-3].all()
    assert not drawn[outside > 1e-3].any()
    assert not empty.any()


def test_boxes_are_clipped_to_the_frame():
    boxes, owners = np.array([[-0.2, 0.1, 0.5, 0.4], [0.3, 0.3, 1.5, 0.6]]), np.zeros(2, np.int64)
    expected = np.zeros((10, 10), bool)
    expected[1:4, :5] = expected[3:6, 3:] = True
    assert np.array_equal(rasterize(np.empty((0, 5)), owners[:0], boxes, owners, 1, 10, CPU)[0], expected)


def test_comodgan_matches_the_original_sampler(photos):
    """Its holes cover 0.64 of the frame on average, with a standard deviation of 0.18."""
    fraction = draw(photos, "comodgan", 1000).float().mean((1, 2))
    assert fraction.mean() == pytest.approx(0.64, abs=0.025)
    assert fraction.std() == pytest.approx(0.18, abs=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_works_without_labels(photos, kind):
    fraction = draw(photos, kind, 64).float().mean((1, 2))
    low, high = {"brush": (0.05, 0.3), "object-aware": (0.05, 1)}.get(kind, (0, 1))
    assert low < fraction.min() < fraction.max() < high


@pytest.mark.parametrize("kind", ["comodgan", "object-shaped", "brush"])
def test_masks_scale_with_size(photos, kind):
    small, large = draw(photos, kind, 16, 128), draw(photos, kind, 16, 384)
    assert (small == large[:, 1::3, 1::3]).float().mean() > 0.98


def test_object_aware_holes_spare_hidden_objects(photos):
    things = torch.zeros(128, 128, dtype=torch.int16)
    things[40:80, 50:90] = 1
    plain, aware = draw(photos, "object-aware", 48, 128), draw(photos, "object-aware", 48, 128, things)
    hidden = plain[:, 40:80, 50:90].float().mean((1, 2)) > 0.5
    assert 5 < hidden.sum() < 43
    assert not aware[hidden, 41:79, 51:89].float().mean((1, 2)).gt(0.5).any()
    assert torch.equal(aware[~hidden], plain[~hidden])


def test_gaps_follow_the_outline(photos):
    things = torch.zeros(64, 64, dtype=torch.int16)
    things[20:44, 16:50] = 1
    inside = things.numpy() > 0
    depth = ndimage.distance_transform_edt(inside) + ndimage.distance_transform_edt(~inside)
    gaps = draw(photos, "gap", 32, 64, things).numpy()
    assert gaps[:, (depth == 1) & ~inside].all()
    assert not gaps[:, depth > 3.5].any()
    assert 0 < gaps[:, inside].any(1).sum() < 32


def test_dilation_matches_scipy():
    masks = np.random.default_rng(0).random((4, 20, 20)) < 0.02
    grown = dilate(torch.from_numpy(masks), torch.arange(4))
    for radius, mask in enumerate(masks):
        assert np.array_equal(grown[radius], ndimage.distance_transform_cdt(~mask, "taxicab") <= radius)


def test_only_things_that_touch_the_hole_are_picked_and_evenly():
    things = torch.zeros(61, 16, 16, dtype=torch.int16)
    things[:, 1:3, 2:9], things[:, 5:7, 0:4], things[:, 6:16, 10:16] = 1, 2, 5
    holes = torch.zeros(61, 16, 16, dtype=torch.bool)
    holes[:60, :7, 8:11] = True
    picked = pick_object(things, holes, torch.arange(61) / 60)
    assert tight_boxes(picked).tolist() == [[2, 1, 9, 3]] * 30 + [[10, 6, 16, 16]] * 30 + [[0, 0, 16, 16]]
    assert not picked[60].any()


def test_silhouettes_come_from_the_labels(tmp_path):
    shapes = silhouettes(Dataset.open(write_panoptic(tmp_path, 2)), min_shapes=8) > 127
    boxes = [True] * 6 + [False] * 2
    assert [shape[ndimage.find_objects(shape.astype(int))[0]].mean() > 0.98 for shape in shapes] == boxes
