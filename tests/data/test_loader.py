import importlib.util
from dataclasses import replace
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sample_datasets import SEGMENTS, textured, write_panoptic, write_photos
from scipy import ndimage

from fastfill.data.datasets import Dataset
from fastfill.data.loader import Batch, batches
from fastfill.data.plan import MASK_KINDS, Crop, DataConfig, candidates
from fastfill.errors import InputError
from fastfill.io.categories import CLASS_OF_ID
from fastfill.io.guides import KINDS, PLANES

EVERYTHING = DataConfig(32, dict.fromkeys(MASK_KINDS[:-1], 1), dict.fromkeys(KINDS, 1), jitter=0.1, loader="torch")
PLAIN = DataConfig(48, crop=(1, 1), flip=False, loader="torch")
HAS_DALI = all(map(importlib.util.find_spec, ("nvidia", "nvidia.dali")))
needs_dali = pytest.mark.skipif(not HAS_DALI, reason="DALI is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
LOADERS = ["torch", pytest.param("dali", marks=needs_dali)]


def take(dataset, config, count, batch=4, **options):
    made = islice(batches(dataset, config, batch=batch, **options), count // batch)
    return Batch(*(torch.cat(parts).cpu() for parts in zip(*made, strict=True)))


def same(a, b, part=slice(None)):
    return all(torch.equal(x[part], y) for x, y in zip(a, b, strict=True))


@pytest.fixture
def mixed(tmp_path):
    return Dataset.open([write_panoptic(tmp_path / "coco", suffix=".jpg"), write_photos(tmp_path / "plain", 3)])


def test_a_sample_depends_only_on_seed_and_index(mixed):
    state = torch.get_rng_state()
    whole = take(mixed, EVERYTHING, 24, batch=12)
    assert same(whole, take(mixed, replace(EVERYTHING, cache_mb=0), 24, batch=1))
    assert same(whole, take(mixed, replace(EVERYTHING, workers=1), 24))
    assert same(whole, take(mixed, EVERYTHING, 12, start=7), slice(7, 19))
    assert same(whole, take(mixed, EVERYTHING, 6, batch=3, start=2, rank=1, world=2), [5, 6, 7, 11, 12, 13])
    assert not torch.equal(whole.hole, take(mixed, EVERYTHING, 24, seed=1).hole)
    assert torch.equal(state, torch.get_rng_state())


def test_each_epoch_shows_every_image_once():
    first, second = ([next(iter(candidates(3, i, 50))) for i in range(start, start + 50)] for start in (0, 50))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 600), st.integers(1, 600), st.integers(0, 10**9))
def test_crops_lie_inside_the_image(height, width, index):
    crop = Crop.draw(DataConfig(64, crop=(0.2, 0.9)), 0, index, height, width)
    assert crop.of(np.empty((height, width))).shape == (crop.side, crop.side)
    assert crop.side >= min(64, height, width)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("size", [56, 16])
def test_labels_stay_aligned_over_epochs(tmp_path, loader, size):
    dataset = Dataset.open(write_panoptic(tmp_path, 4, suffix=".jpg"))
    batch = take(dataset, DataConfig(size, guides={"panoptic": 1}, crop=(0.8, 1), loader=loader), 24)
    colours = torch.tensor([(0, 0, 0), *(colour for _, colour in SEGMENTS.values())]) / 127.5 - 1
    classes = torch.tensor([0, *(CLASS_OF_ID[category] for category, _ in SEGMENTS.values())])
    seen = (batch.image[:, None] - colours[:, :, None, None]).square().sum(2).argmin(1)
    assert set(batch.guide[:, 0].unique().tolist()) == set(classes.tolist())
    assert (classes[seen] == batch.guide[:, 0])[batch.guide[:, 1] == 1].float().mean() > 0.998
    assert batch.has_object.sum() > 12
    for i in batch.has_object.nonzero()[:, 0]:
        instance = batch.instance[i, 0] > 0
        rows, columns = ndimage.find_objects(instance.int().numpy())[0]
        assert batch.boxes[i].tolist() == [columns.start, rows.start, columns.stop, rows.stop]
        assert batch.hole[i, 0][instance].any()
        assert seen[i][instance].mode().values >= 2


def test_no_objects_give_clean_background(tmp_path):
    batch = take(Dataset.open(write_panoptic(tmp_path, 2, objects=False)), DataConfig(32), 8)
    assert not batch.instance.any()
    assert not batch.has_object.any()
    assert batch.boxes.tolist() == [[0, 0, 32, 32]] * 8


def test_guides_follow_their_weights_and_the_labels(tmp_path):
    def kinds(root, weights):
        guides = take(Dataset.open(root), DataConfig(16, guides=weights), 200, batch=200).guide
        return [tuple(guide.flatten(1).any(1).nonzero()[:, 0].tolist()) for guide in guides]

    coco, plain = write_panoptic(tmp_path / "coco"), write_photos(tmp_path / "plain")
    assert set(kinds(coco, dict.fromkeys(KINDS, 1))) == set(PLANES.values())
    assert 130 < kinds(coco, {"semantic": 3, "none": 1, "edge": 0}).count((0,)) < 170
    assert set(kinds(plain, dict.fromkeys(KINDS, 1))) == {(), (2,)}
    assert set(kinds(plain, {"panoptic": 1})) == {()}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("form", ["grey", "16-bit", "RGBA", "palette", "CMYK", "progressive", "rotated"])
def test_images_as_people_save_them(tmp_path, form, loader):
    photo, path, exif = textured(0, 48, 48).convert("L"), tmp_path / "photo.jpg", Image.Exif()
    exif[0x0112] = 6
    {
        "grey": lambda: photo.save(path, quality=98),
        "16-bit": lambda: Image.fromarray(np.asarray(photo).astype(np.uint16) * 257).save(path, "PNG"),
        "RGBA": lambda: photo.convert("RGBA").save(path, "PNG"),
        "palette": lambda: photo.convert("P").save(path, "PNG"),
        "CMYK": lambda: photo.convert("CMYK").save(path, quality=98),
        "progressive": lambda: photo.convert("RGB").save(path, quality=98, progressive=True),
        "rotated": lambda: photo.rotate(90).save(path, quality=98, exif=exif),
    }[form]()
    image = take(Dataset.open(tmp_path), replace(PLAIN, loader=loader), 1, batch=1).image
    assert np.abs((image.numpy() + 1) * 127.5 - np.asarray(photo)).max() < 4


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("form", ["JPEG", "rotated", "PNG"])
def test_camera_images_give_the_planned_crop_though_decoded_small(tmp_path, form, loader):
    photo, exif = textured(0).resize((1003, 757), Image.Resampling.BICUBIC), Image.Exif()
    exif[0x0112] = 6 if form == "rotated" else 1
    stored = photo.rotate(90, expand=True) if form == "rotated" else photo
    stored.save(tmp_path / "photo.jpg", "PNG" if form == "PNG" else "JPEG", exif=exif, quality=95)
    config = DataConfig(32, flip=False, loader=loader)
    assert config.reduction(757, 1003) == 8
    for index, image in enumerate(take(Dataset.open(tmp_path), config, 4).image):
        crop = Crop.draw(config, 0, index, 757 // 8, 1003 // 8).times(8)
        expected = Image.fromarray(crop.of(np.asarray(photo))).resize((32, 32), Image.Resampling.BICUBIC)
        error = np.abs((image.permute(1, 2, 0).numpy() + 1) * 127.5 - np.asarray(expected)).mean()
        assert error < (4 if form == "rotated" else 1)  # turning moves the last, partial block to the front


def test_jitter_is_mild_and_leaves_the_geometry(mixed):
    plain, jittered = take(mixed, PLAIN, 8), take(mixed, replace(PLAIN, jitter=0.1), 8)
    assert 0.005 < (plain.image - jittered.image).abs().mean() < 0.1
    assert jittered.image.abs().max() <= 1
    assert torch.equal(plain.hole, jittered.hole)


def spoil(root):
    """Break three of the six photos in different ways."""
    whole = (root / "1.jpg").read_bytes()
    (root / "1.jpg").write_bytes(whole[: len(whole) // 2])
    (root / "2.jpg").write_bytes(b"")
    tables = whole.index(b"\xff\xc4") + 5  # the header and ending stay valid, so only a decoder notices
    (root / "3.jpg").write_bytes(whole[:tables] + b"\xff" * 16 + whole[tables + 16 :])
    return {str(root / f"{i}.jpg") for i in (1, 2, 3)}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("workers", [0, 1])
def test_corrupt_files_are_named_once_and_skipped(tmp_path, caplog, loader, workers):
    clean = take(Dataset.open(write_photos(tmp_path)), PLAIN, 24)
    broken, dataset = spoil(tmp_path), Dataset.open(tmp_path)
    batch = take(dataset, replace(PLAIN, loader=loader, workers=workers), 24)
    assert set(dataset.skipped) == broken
    assert [caplog.text.count(path) for path in broken] == [1, 1, 1]
    assert ((batch.image - clean.image).abs().mean((1, 2, 3)) < 0.02).sum() == 12
    assert (batch.image[10:] - take(dataset, PLAIN, 14, batch=7, start=10).image).abs().mean() < 0.01


def test_labels_of_another_size_are_skipped_with_the_cause(tmp_path):
    textured(0, 48, 60).save(write_panoptic(tmp_path, 2) / "images" / "0.png")
    take(dataset := Dataset.open(tmp_path), PLAIN, 4)
    assert "upright photo is 60x48" in dataset.skipped[str(tmp_path / "images" / "0.png")]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_with_no_readable_file_ends_in_one_line(tmp_path, workers):
    (tmp_path / "a.jpg").write_text("not a photo")
    with pytest.raises(InputError, match=r"^found no readable file.*a\.jpg.*$"):
        take(Dataset.open(tmp_path), replace(PLAIN, workers=workers), 4)


def test_own_masks(tmp_path, mixed):
    (folder := tmp_path / "masks").mkdir()
    hole = np.zeros((96, 192), np.uint8)
    hole[24:48, :48] = 255
    Image.fromarray(hole).save(folder / "white.png")
    Image.fromarray(np.dstack([0 * hole, hole])).save(folder / "alpha.png")
    Image.fromarray(hole // 255).save(folder / "ones.png")
    Image.fromarray(0 * hole).save(folder / "empty.png")
    batch = take(mixed, replace(PLAIN, masks={"folder": 1}, mask_folder=str(folder)), 16)
    assert (batch.hole[:, 0].numpy() == hole[::2, ::4] / 255).all()
    assert list(mixed.skipped) == [str(folder / "empty.png")]


@pytest.mark.parametrize(
    ("loader", "place"),
    [
        pytest.param("dali", "cpu", marks=needs_dali),
        pytest.param("dali", "cuda", marks=[needs_dali, needs_gpu]),
        pytest.param("torch", "cuda", marks=needs_gpu),
    ],
)
@pytest.mark.parametrize("size", [32, 112])
def test_loaders_and_devices_agree(mixed, loader, place, size):
    config = replace(EVERYTHING, size=size)
    ours, theirs = take(mixed, config, 20), take(mixed, replace(config, loader=loader), 20, device=place)
    assert (ours.image - theirs.image).abs().mean((1, 2, 3)).max() * 127.5 < (0.6 if place == "cpu" else 3)
    assert (ours.guide != theirs.guide).float().mean() < 0.005  # edges follow the pixels
    assert torch.equal(ours.guide[:, :2], theirs.guide[:, :2])
    assert (ours.hole != theirs.hole).float().mean() <= (0 if place == "cpu" else 1e-4)
    assert torch.equal(ours.boxes, theirs.boxes)


@needs_dali
def test_dali_does_the_decoding(mixed, monkeypatch):
    monkeypatch.setattr("fastfill.data.samples.read_reduced", lambda path, _: pytest.fail(f"Pillow decoded {path}"))
    assert take(mixed, replace(PLAIN, loader="dali"), 12).image.std() > 0.1


@needs_dali
@pytest.mark.parametrize("step", ["build", "run"])
def test_auto_takes_the_pytorch_loader_if_dali_fails_to_start(mixed, monkeypatch, caplog, step):
    monkeypatch.setattr(f"nvidia.dali.Pipeline.{step}", mock.Mock(side_effect=RuntimeError("the driver\nis too old")))
    monkeypatch.setattr("fastfill.data.loader._use_dali", lambda config, _: config.loader != "torch")  # as on a GPU
    assert same(take(mixed, replace(PLAIN, loader="auto"), 8), take(mixed, PLAIN, 8))
    assert caplog.text.count("the driver is too old") == 1
    with pytest.raises(InputError, match=r"^DALI failed to start on cpu \(the driver is too old\)$"):
        take(mixed, replace(PLAIN, loader="dali"), 8)


@needs_dali
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_dali_upsamples_chroma_as_pillow_does(tmp_path, place):
    stripes = np.array([(200, 60, 60), (60, 60, 200)], np.uint8)[np.indices((48, 48))[1] // 4 % 2]
    Image.fromarray(stripes).save(tmp_path / "photo.jpg", quality=95, subsampling="4:2:0")
    ours, theirs = (take(Dataset.open(tmp_path), replace(PLAIN, loader=x), 4, device=place) for x in ("torch", "dali"))
    assert (ours.image - theirs.image).abs().mean() * 127.5 < 2


@pytest.mark.parametrize(
    "settings",
    [{"masks": {"blob": 1}}, {"guides": {"edge": 0}}, {"crop": (1, 0.5)}, {"loader": "x"}, {"masks": {"folder": 1}}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=r"^data\."):
        DataConfig(**settings)
