import numpy as np
import pytest
import torch
from edit_helpers import BEHIND, BIG_DOG, CATEGORIES, DOG, MAN, PHOTO, SHAPE, SMALL_DOG, Boxes, ByColour
from fill_helpers import Smooth, box, noise, small_model
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import fastfill
from fastfill.inpaint.editor.instances import list_instances
from fastfill.io.categories import IDS
from fastfill.io.masks import grow_hole
from fastfill.io.panoptic import Panoptic, spread

EDITS = {
    "remove": lambda scene: scene.remove("dog"),
    "remove by refill": lambda scene: scene.remove("dog", method="refill"),
    "insert": lambda scene: scene.insert("cat", (24, 4, 40, 14)),
    "replace": lambda scene: scene.replace(1, to="cat"),
    "move": lambda scene: scene.move(1, by=(20, -4), scale=0.7),
    "regenerate": lambda scene: scene.move(1, by=(20, -4), regenerate=True),
    "anonymize": lambda scene: scene.anonymize(),
}


def editor(model=None, **models):
    return fastfill.Editor(model or small_model(), **{"segmenter": ByColour(), "detector": Boxes()} | models)


def categories(edit):
    return np.array((0, *IDS))[edit.layout.guide().classes]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_changes_its_region_alone_and_follows_its_seed(name):
    photo = PHOTO.copy()
    scene = editor().open(photo)
    edit, ids = EDITS[name](scene), scene.layout.ids.copy()
    out = edit.fill(3)
    assert np.array_equal(out[~edit.region], PHOTO[~edit.region])
    assert (out != PHOTO).any(2)[edit.region].mean() > 0.9
    assert edit.region.mean() < 0.3
    assert np.array_equal(out, EDITS[name](scene).fill(3))
    assert not np.array_equal(out, edit.fill(4))
    assert np.array_equal(photo, PHOTO)
    assert np.array_equal(ids, scene.layout.ids)


@pytest.mark.parametrize("name", ["move", "anonymize"])
@pytest.mark.parametrize(
    "image",
    [
        torch.from_numpy(PHOTO).permute(2, 0, 1)[None].half() / 255,
        PHOTO * np.uint16(257),
        PHOTO[..., 0],
        *(Image.fromarray(PHOTO).convert(mode) for mode in ("P", "CMYK", "LA")),
    ],
    ids=["tensor", "16 bits", "grey", "P", "CMYK", "LA"],
)
def test_the_result_is_of_the_kind_given(name, image):
    edit = EDITS[name](editor().open(image, fastfill.Guide.from_classes(CATEGORIES)))
    out = edit.fill()
    assert type(out) is type(image)
    assert getattr(out, "mode", None) == image.mode if isinstance(image, Image.Image) else out.dtype == image.dtype
    before, after = (np.asarray(each[0].permute(1, 2, 0) if torch.is_tensor(each) else each) for each in (image, out))
    assert np.array_equal(after[~edit.region], before[~edit.region])
    assert not np.array_equal(after, before)


def test_instances_are_listed_and_drawn():
    scene = editor().open(PHOTO)
    assert [(each.number, each.name) for each in scene.instances] == list(
        enumerate(["dog", "person", "dog", "sky", "grass"], 1)
    )
    assert (scene.instances[0].box, scene.instances[0].area, scene.instances[0].score) == ((6, 16, 18, 32), 192, 0.75)
    drawn = np.asarray(scene.draw())
    assert drawn.shape == PHOTO.shape
    assert (drawn < 20).all(2).any()  # the labels' black outlines
    given = editor().open(PHOTO, fastfill.Guide.from_classes(CATEGORIES)).instances
    assert [(each.name, each.box) for each in given] == [(each.name, each.box) for each in scene.instances]


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        (["Dog"], BIG_DOG | SMALL_DOG),
        ([3], SMALL_DOG),
        ([(28, 40), "person", 2], SMALL_DOG | MAN),
        ([Image.fromarray(box(SHAPE, 2, 9, 3, 30))], box(SHAPE, 2, 9, 3, 30)),
    ],
)
def test_choices_add_up(choices, expected):
    scene = editor().open(PHOTO)
    assert np.array_equal(scene.remove(*choices, grow=0).region, expected)
    assert np.array_equal(scene.remove(*choices, grow=3).region, ndimage.distance_transform_edt(~expected) <= 3)


@pytest.mark.parametrize("guess", [BEHIND, np.full(SHAPE, DOG), np.full(SHAPE, 3)], ids=["right", "a dog", "a car"])
def test_remove_leaves_no_thing_in_the_layout_even_if_one_is_predicted(guess):
    edit = editor(segmenter=ByColour(guess)).open(PHOTO).remove(1, method="predict")
    assert np.array_equal(categories(edit), np.where(BIG_DOG, BEHIND, CATEGORIES))
    assert len(edit.layout.categories) == 4  # and no seam within the sky or the grass


def test_remove_takes_the_predicted_stuff_and_keeps_its_neighbours():
    sand = 154
    edit = editor(segmenter=ByColour(np.full(SHAPE, sand))).open(PHOTO).remove(1, grow=12, method="predict")
    assert (edit.region & SMALL_DOG).any()
    assert np.array_equal(categories(edit), np.where(edit.region & ~SMALL_DOG, sand, CATEGORIES))


def test_a_plain_removal_segments_once_and_takes_any_model():
    model, segmenter = fastfill.Inpainter(Smooth(guides=("none",))), ByColour()
    edit = editor(model, segmenter=segmenter).open(PHOTO).remove(1)
    assert np.array_equal(edit.fill(), model.fill(PHOTO, edit.region))
    assert np.array_equal(categories(edit), np.where(BIG_DOG, BEHIND, CATEGORIES))
    assert len(segmenter.calls) == 1


def test_a_mask_that_is_tighter_than_the_segment_leaves_no_rim_of_it():
    edit = editor().open(PHOTO).remove(ndimage.binary_erosion(BIG_DOG), grow=3, method="predict")
    assert np.array_equal(categories(edit), np.where(BIG_DOG, BEHIND, CATEGORIES))


def test_what_stood_on_a_thing_gives_way_to_that_thing():
    table = np.where(box(SHAPE, 8, 40, 1, 24), 67, BEHIND)
    layout = fastfill.Guide.from_classes(np.where(BIG_DOG, DOG, table))
    edit = editor(segmenter=ByColour(np.full(SHAPE, DOG))).open(PHOTO, layout).remove("dog", method="predict")
    assert np.array_equal(categories(edit), table)


def test_insert_and_replace_change_the_layout_that_the_model_sees():
    runtime, shape = Smooth(64), box(SHAPE, 4, 14, 24, 40)
    scene = editor(fastfill.Inpainter(runtime)).open(PHOTO)
    for edit, expected in [
        (scene.insert("cat", shape), np.where(shape, 17, CATEGORIES)),
        (scene.replace("dog", to=17), np.where(CATEGORIES == DOG, 17, CATEGORIES)),
        (scene.replace(BIG_DOG), CATEGORIES),
    ]:
        assert np.array_equal(categories(edit), expected)
    scene.replace(1, to="cat").fill()
    ((_, _, guide),) = runtime.calls
    assert (guide[0, 0] == IDS.index(17) + 1).sum() == BIG_DOG.sum()
    assert len(scene.replace(1, to="grass").layout.categories) == 4


@given(st.integers(-10, 40), st.integers(-20, 20))
def test_a_move_takes_the_instance_and_its_pixels_along(right, down):
    if right or down:
        edit = editor(fastfill.Inpainter(Smooth())).open(PHOTO).move(1, by=(right, down), method="predict")
        new = ndimage.shift(BIG_DOG, (down, right), order=0)
        assert np.array_equal(categories(edit), np.select([new, BIG_DOG], [DOG, BEHIND], CATEGORIES))
        assert edit.hole[BIG_DOG & ~new].all()
        inner = ndimage.binary_erosion(new)
        assert np.array_equal(edit.fill()[inner], np.roll(PHOTO, (down, right), (0, 1))[inner])


def test_a_move_scales_about_the_centre():
    edit = editor().open(PHOTO).move(1, by=(20, 0), scale=0.5, regenerate=True)
    new = box(SHAPE, 20, 28, 29, 35)
    assert np.array_equal(categories(edit) == DOG, new | SMALL_DOG)
    assert edit.hole[new | BIG_DOG].all()


def test_anonymize_takes_the_detectors_persons_and_the_layouts():
    found = Boxes((4, 14, 20, 34, 0.95), (6, 16, 12, 22, 0.9), (26, 36, 32, 42, 0.01))
    scene = editor(detector=found).open(PHOTO)
    edit = scene.anonymize()
    assert edit.count == 2
    assert edit.region[BIG_DOG | MAN].all()
    assert not edit.region[SMALL_DOG].any()
    assert scene.anonymize(threshold=0.01).count == scene.anonymize(SMALL_DOG).count == 3
    assert editor(detector=Boxes((45, 14, 52, 34, 0.9))).open(PHOTO).anonymize().count == 1


@pytest.mark.parametrize("zoom", [1, 4])
def test_no_pixel_of_a_person_reaches_the_result(zoom):
    """Alpha included, and at a size where the fill is reduced and borrows detail."""
    labels = np.kron(CATEGORIES, np.ones((zoom, zoom), int))
    tool, layout = editor(detector=Boxes(np.array([34, 8, 60, 40, 1]) * zoom)), fastfill.Guide.from_classes(labels)
    first = noise(*labels.shape, 4)
    edit = tool.open(first, layout).anonymize()
    second = np.where(edit.region[..., None], noise(*labels.shape, 4, seed=1), first)
    assert np.array_equal(edit.fill(), tool.open(second, layout).anonymize().fill())


@pytest.mark.parametrize("method", ["refill", "predict"])
def test_auto_fills_under_the_layout_found_and_never_reads_the_hole(method):
    hole, tool = grow_hole(BIG_DOG, 1), editor()
    edit = tool.auto(PHOTO, hole, method)
    assert np.array_equal(categories(edit)[~hole], CATEGORIES[~hole])
    assert np.array_equal(edit.fill(2), small_model().fill(PHOTO, hole, edit.layout.guide("semantic"), 2))
    assert np.array_equal(edit.fill(2), tool.auto(PHOTO * ~hole[..., None], hole, method).fill(2))


def test_the_first_fill_may_come_from_another_model():
    first, segmenter = fastfill.Inpainter(Smooth(guides=("none",))), ByColour()
    editor(segmenter=segmenter, first_model=first).auto(PHOTO, BIG_DOG)
    ((pixels, hole),) = segmenter.calls
    assert hole is None
    assert np.array_equal(pixels, first.fill(PHOTO, BIG_DOG))


def test_a_model_gets_the_layout_in_a_form_that_it_was_trained_for():
    runtime = Smooth(guides=("semantic",))
    editor(fastfill.Inpainter(runtime)).open(PHOTO).insert("cat", BIG_DOG).fill()
    assert runtime.calls[0][2][0].flatten(1).any(1).tolist() == [True, False, False]
    scene = editor().open(PHOTO)
    assert (scene.remove(1, method="refill").guide.kind, scene.replace(1).guide.kind) == ("semantic", "panoptic")
    assert editor(fastfill.Inpainter(Smooth(guides=("panoptic",)))).open(PHOTO).remove(1).guide.kind == "panoptic"
    with pytest.raises(fastfill.InputError, match="not trained for"):
        editor(fastfill.Inpainter(Smooth(guides=("none", "edge")))).open(PHOTO).insert("cat", BIG_DOG).fill()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda scene: scene.remove(), "choose what"),
        (lambda scene: scene.remove("dgo"), "nearest are: dog"),
        (lambda scene: scene.remove("cat"), "found no cat .* dog, person"),
        (lambda scene: scene.remove(0), "no instance 0"),
        (lambda scene: scene.remove((64, 3)), "outside the 64x48"),
        (lambda scene: scene.remove((0.5, 0.5)), "whole pixels"),
        (lambda scene: scene.remove(np.zeros(SHAPE, bool)), "empty"),
        (lambda scene: scene.remove(np.ones((4, 4), bool)), "4x4"),
        (lambda scene: scene.remove(1, grow=99), "whole photo"),
        (lambda scene: scene.remove(1, grow=-1), "margin"),
        (lambda scene: scene.remove(1, method="guess"), "unknown method"),
        (lambda scene: scene.insert("cat", (9, 9, 3, 3)), "holds nothing"),
        (lambda scene: scene.move(1), "changes nothing"),
        (lambda scene: scene.move(1, by=(500, 0)), "leaves nothing"),
        (lambda scene: scene.move(1, scale=float("nan")), "scale"),
        (lambda scene: scene.anonymize(threshold=0), "threshold"),
        (lambda scene: scene.editor.open(PHOTO[:, :40]).anonymize(), "found no person"),
        (lambda scene: scene.editor.open(PHOTO, fastfill.Guide.from_edges(MAN)), "needs classes"),
        (lambda scene: scene.editor.open(PHOTO, fastfill.Guide.from_classes(MAN[1:])), "64x47"),
        (lambda scene: scene.editor.open(PHOTO / 1), "from 0 to 1"),
    ],
)
def test_a_bad_edit_is_refused(edit, message):
    with pytest.raises(fastfill.InputError, match=message):
        edit(editor().open(PHOTO))


@given(st.integers(0, 10_000), st.integers(1, 20), st.integers(1, 20))
def test_spread_takes_a_near_source(seed, height, width):
    source = np.random.default_rng(seed).random((height, width)) < 0.1
    source.flat[seed % source.size] = True
    rows, columns = np.divmod(spread(np.arange(source.size).reshape(source.shape), source, ~source), width)
    assert source[rows, columns].all()
    distance = np.hypot(rows - np.arange(height)[:, None], columns - np.arange(width))
    assert (distance <= 1.05 * ndimage.distance_transform_edt(~source)).all()


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_an_instances_box_is_tight(height, width, seed):
    ids = (noise(height, width, seed=seed) % 6).astype(np.int32)
    found = {
        each.segment: each.box.slices for each in list_instances(Panoptic.of(ids, dict.fromkeys(range(1, 6), DOG)))
    }
    assert found == {segment: box for segment, box in enumerate(ndimage.find_objects(ids), 1) if box}
