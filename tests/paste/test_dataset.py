import gc
import pickle
import re

import numpy as np
import pytest
import torch
from fill_helpers import box, noise, small_model
from hypothesis import given
from hypothesis import strategies as st
from paste_helpers import BLUE, COLOURS, photo_of, put, rgba_of, shape_of, write_coco, write_sources
from PIL import Image
from pycocotools import mask as coder
from sample_datasets import write_panoptic
from torch.utils.data import DataLoader

from fastfill.data.datasets import Dataset
from fastfill.errors import InputError
from fastfill.paste import PasteConfig, PasteDataset, sources

PLAIN = {"size": (64, 48), "blend": "none", "lighting": 0}
STILL = {"rotation": 0, "flip": False, "own_size": True, "scale": (1, 1), "per_scene": (1, 1), "truncation": 0}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_sources(tmp_path_factory.mktemp("paste"))
    small_model().save(root / "m.safetensors")
    return root


@pytest.fixture(scope="module")
def make(root):
    def make(objects=root / "objects", backgrounds=root / "backgrounds", distractors=None, count=4, **settings):
        config = PasteConfig(**PLAIN | settings)
        return PasteDataset(objects, backgrounds, count, config, distractors=distractors, model=root / "m.safetensors")

    return make


def same(first, second):
    return all(
        torch.equal(a, b) and all(torch.equal(s[key], t[key]) for key in s)
        for (a, s), (b, t) in zip(first, second, strict=True)
    )


def showing(image, colour):
    return (np.abs(image.permute(1, 2, 0).numpy() - np.array(colour)) < 30).all(2)


@given(st.integers(0, 9999), st.sampled_from([0, 0.3, 0.9]), st.sampled_from([0, 0.5, 1]))
def test_labels_are_exactly_the_visible_pixels(root, make, seed, truncation, occlusion):
    limits = {"truncation": truncation, "occlusion": occlusion}
    dataset = make(distractors=root / "distractors", seed=seed, rotation=180, scale=(0.2, 1.5), **limits)
    image, target = dataset[0]
    masks = target["masks"].numpy()
    for name, key in dataset.categories.items():
        assert np.array_equal(masks[target["labels"].numpy() == key].sum(0), showing(image, COLOURS[name]))
    assert sum(showing(image, colour) for colour in (BLUE, *COLOURS.values())).all()
    for mask, corners, area in zip(masks, target["boxes"].tolist(), target["area"], strict=True):
        rows, columns = mask.nonzero()
        assert corners == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] and area == len(rows)


@pytest.mark.parametrize(("truncation", "occlusion"), [(0, 0), (0, 0.4), (0.3, 0)])
def test_truncation_and_occlusion_go_up_to_their_limits(make, truncation, occlusion):
    settings = STILL | {"per_scene": (3, 3), "truncation": truncation, "occlusion": occlusion}
    dataset = make(category="bar", count=40, size=(96, 64), **settings)
    scenes = [scene for scene in map(dataset.unfilled, range(40)) if not scene.counts["shrunk"]]
    least = min(each.mask.sum() for scene in scenes for each in scene.instances) / shape_of("bar").sum()
    limit = (1 - truncation) ** 2 * (1 - occlusion)
    assert limit <= least < limit + 0.2


def test_what_does_not_fit_is_shrunk_or_skipped_and_counted(make):
    huge = make(**STILL | {"scale": (20, 20)}).unfilled(0)
    assert huge.counts["shrunk"] == len(huge.instances) == 1
    full = make(per_scene=(40, 40), occlusion=0, scale=(1, 1)).unfilled(0)
    assert full.counts["skipped"] == 40 - len(full.instances) > 0 and full.counts["shrunk"]


def test_scale_flip_and_lighting(make, tmp_path):
    pixels = np.full((20, 40, 4), (100, 100, 100, 255), np.uint8)
    pixels[:10, :20, 3] = 0
    put(tmp_path / "a.png", pixels)
    samples = list(make(tmp_path, count=12, **STILL | {"own_size": False, "scale": (0.5, 0.5), "flip": True}))
    corners = [target["boxes"][0].int().tolist() for _, target in samples]
    assert {(x1 - x0, y1 - y0) for x0, y0, x1, y1 in corners} == {(24, 12)}
    assert {bool(t["masks"][0, y, x]) for (_, t), (x, y, _, _) in zip(samples, corners, strict=True)} == {False, True}
    levels = {int(image[1][t["masks"][0]][0]) for image, t in make(tmp_path, count=12, lighting=0.2, **STILL)}
    assert len(levels) > 6 and 60 < min(levels) < 100 < max(levels) < 150


def rle(mask):
    return {"size": list(mask.shape), "counts": coder.encode(np.asfortranarray(mask))["counts"].decode()}


def write_bar(form, root):
    """One object, as different tools save it."""
    photo, mask, folder = photo_of("bar"), shape_of("bar"), root / "bar"
    flat = mask.ravel("F")
    counts = np.diff(np.flatnonzero(np.r_[True, flat[1:] != flat[:-1], True])).tolist()
    shapes = {
        "rle": rle(mask),
        "counts": {"size": [32, 32], "counts": counts},
        "polygon": [[1, 4, 29, 4, 29, 16, 1, 16]],
    }
    if form in shapes:
        write_coco(root, [photo], [(0, 1, {"segmentation": shapes[form]})], {1: "bar"})
    elif form == "yolo":
        put(root / "images/a.png", photo)
        (root / "labels").mkdir()
        (root / "labels/a.txt").write_text("0 " + " ".join(str(n / 32) for n in shapes["polygon"][0]) + "\r\n")
        (root / "data.yaml").write_text("names: [bar]", "utf-8-sig")
    elif form == "rotated":
        exif = Image.Exif()
        exif[274] = 6
        put(folder / "é 1.PNG", np.rot90(rgba_of("bar")), exif=exif)
    elif form == "palette":
        folder.mkdir()
        Image.fromarray(rgba_of("bar")).quantize(4).save(folder / "face_mask.png")
    else:
        put(folder / ("images/a.png" if form.startswith("masks") else "a.png"), photo)
        put(folder / form, {"a.pbm": ~mask, "a_mask.png": mask * np.uint16(65535)}.get(form, mask.view(np.uint8)))


@pytest.mark.parametrize(
    "form", ["rle", "counts", "polygon", "yolo", "rotated", "palette", "a.pbm", "a_mask.png", "masks/a.png"]
)
def test_every_form_of_an_object_gives_the_same_scenes(make, tmp_path, form):
    write_bar(form, tmp_path)
    dataset = make(tmp_path, blend="gaussian")
    assert dataset.categories == {"bar": 1} and same(dataset, make(category="bar", blend="gaussian"))


@pytest.mark.parametrize("outline", [[], [[]], [[1, 4, 28, 12]]])
def test_boxes_are_pasted_only_on_request(make, tmp_path, outline):
    write_coco(tmp_path, [photo_of("bar")], [(0, 1, {"bbox": [1, 4, 28, 12], "segmentation": outline})], {1: "bar"})
    with pytest.raises(InputError, match=r"needs masks, or `boxes`"):
        make(tmp_path)
    assert same(make(tmp_path, boxes=True), make(category="bar"))


def test_an_inverted_mask_is_refused_until_it_is_declared(make, tmp_path):
    put(tmp_path / "bar/a.png", photo_of("bar"))
    put(tmp_path / "bar/a_mask.png", ~shape_of("bar"))
    with pytest.raises(InputError, match="`invert_masks`"):
        make(tmp_path)
    assert same(make(tmp_path, invert_masks=True), make(category="bar"))


def test_background_labels_follow_the_resize_the_crop_and_what_hides_them(make, tmp_path):
    pixels, cat, far = np.full((96, 400, 3), BLUE, np.uint8), box((96, 400), 20, 70, 120, 280), (0, 8, 0, 8)
    pixels[cat] = (200, 0, 200)
    labels = [(0, 7, {"segmentation": rle(cat)}), (0, 9, {"segmentation": rle(box((96, 400), *far))})]
    dataset = make(backgrounds=write_coco(tmp_path, [pixels], labels, {7: "cat", 9: "bar"}), count=8, category="ring")
    assert dataset.categories == {"cat": 7, "bar": 9, "ring": 10}
    for image, target in dataset:
        assert np.array_equal(target["masks"][target["labels"] == 7].sum(0), showing(image, (200, 0, 200)))
    assert sum(dataset.unfilled(index).counts["dropped"] for index in range(8)) >= 7


def test_yolo_backgrounds_keep_their_boxes_and_their_validation_split_stays_out(make, tmp_path):
    for split in ("train", "val"):
        put(tmp_path / f"images/{split}/a.png", noise(48, 64, 3))
        (tmp_path / f"labels/{split}").mkdir(parents=True)
        (tmp_path / f"labels/{split}/a.txt").write_text("1 0.5 0.25 0.25 0.25\n")
    (tmp_path / "data.yaml").write_text("names:\n  0: no\n  1: cat\n")
    dataset = make(backgrounds=tmp_path, per_scene=(0, 0))
    assert dataset.categories == {"no": 1, "cat": 2, "bar": 3, "ring": 4} and len(dataset.backgrounds.images) == 1
    assert dataset[0][1]["boxes"].tolist() == [[24, 6, 40, 18]] and dataset[0][1]["labels"].tolist() == [2]


def test_single_files_serve_as_sources(root, make):
    dataset = make(root / "objects/bar/a.png", root / "backgrounds/blue.png")
    assert dataset.categories == {"a": 1} and same(dataset, make(category="bar"))


def test_mask_files_are_not_taken_for_backgrounds(make, tmp_path):
    for name in ("images/a.png", "masks/a.png", "b.png", "b_mask.png"):
        put(tmp_path / name, noise(48, 64, 3))
    images = make(backgrounds=tmp_path).backgrounds.images
    assert [images.path(index) for index in range(len(images))] == [tmp_path / "b.png", tmp_path / "images/a.png"]


def test_panoptic_backgrounds_keep_their_things(make, tmp_path):
    photos, file = Dataset.open(write_panoptic(tmp_path / "coco")), tmp_path / "coco/panoptic.json"
    as_on_windows = file.read_text().replace('"file_name": "', r'"file_name": ".\\')
    file.write_text(re.sub(r'"id": (\d+)', r'"id": "\1"', as_on_windows))
    dataset = make(backgrounds=tmp_path / "coco", size=None, per_scene=(0, 0))
    scene, found = dataset.unfilled(0), dataset[0][1]
    index = [photos.path(i).name for i in range(len(photos))].index(scene.source)
    things = found["masks"][found["iscrowd"] == 0].any(0)
    assert things.any() and np.array_equal(things, photos.layout(index).ids > 0)


def test_distractors_are_never_of_a_labelled_category(root, make):
    dataset = make(distractors=root / "objects", category="ring", per_scene=(0, 0))
    assert all(showing(i, COLOURS["bar"]).any() and not showing(i, COLOURS["ring"]).any() for i, _ in dataset)
    with pytest.raises(InputError, match="only labelled categories"):
        make(distractors=root / "objects")


def test_blends_share_their_placement_and_inpainting_changes_only_the_gap(make):
    samples = list(make(blend="all", count=1))
    (hard, labels), (filled, _) = samples[0], samples[-1]
    assert len({image.numpy().tobytes() for image, _ in samples}) == 6
    assert all(torch.equal(target["masks"], labels["masks"]) for _, target in samples)
    changed, gap = (hard != filled).any(0), labels["ignore"]
    assert not changed[~gap].any() and changed[gap].float().mean() > 0.9


@pytest.mark.filterwarnings("ignore:This DataLoader")
def test_loaders_workers_and_pickles_give_the_same_samples(make):
    dataset = make(blend="inpaint", count=3)
    expected = list(dataset)
    for batches in (DataLoader(dataset, 2, num_workers=1, collate_fn=dataset.collate), dataset.batches(2, workers=2)):
        assert same([sample for batch in batches for sample in zip(*batch, strict=True)], expected)
    assert same(pickle.loads(pickle.dumps(dataset)), expected)
    dataset.set_epoch(1)
    assert torch.equal(dataset[0][0], make(blend="inpaint")[3][0])


def test_with_a_gpu_the_main_process_fills_a_whole_batch_at_once(make, monkeypatch):
    dataset, sizes = make(blend="inpaint"), []
    expected, filler = list(dataset), dataset.renderer.filler()

    def run(sheets, run=filler._run):
        sizes.append(len(sheets.pixels))
        return run(sheets)

    monkeypatch.setattr("fastfill.paste.seams.GPU_BATCH", 4)
    filler.on_gpu, filler._run = True, run
    ((images, _),) = dataset.batches(4, workers=1)
    assert sizes == [4] and all((a.int() - b).abs().max() <= 1 for a, (b, _) in zip(images, expected, strict=True))


def test_the_cache_is_bounded_and_changes_nothing(make, monkeypatch):
    expected = list(make(count=8))
    monkeypatch.setattr(sources, "CACHE_BYTES", 4500)
    dataset = make(count=8)
    assert same(dataset, expected) and len(dataset.objects._cache) == 1


def test_a_full_cache_keeps_what_it_has_and_blends_share_one_reading(make, monkeypatch):
    """Evicting its items would fragment the heap."""
    monkeypatch.setattr(sources, "CACHE_BYTES", 4500)
    dataset, reads = make(count=8, blend=("none", "box"), per_scene=(4, 4)), []
    held, read = dict(dataset.objects._cache), dataset.objects._read
    dataset.objects._read = lambda index: reads.append(index) or read(index)
    for index in range(0, len(dataset), 2):
        dataset.unfilled(index)
        before = len(reads)
        dataset.unfilled(index + 1)
        assert len(reads) == before
    assert reads and dataset.objects._cache == held


def test_reading_an_object_leaves_nothing_for_the_cycle_collector(make):
    """Such garbage waits long in a process that has PyTorch's many objects, and pins the heap meanwhile."""
    objects = make().objects
    gc.collect()
    gc.disable()
    try:
        assert objects._read(0).category == "bar" and gc.collect() == 0
    finally:
        gc.enable()
