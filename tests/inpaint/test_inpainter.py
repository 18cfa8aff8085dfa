import logging
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from fill_helpers import Smooth, box, noise, small_model
from PIL import Image, ImageOps

import fastfill
from fastfill import Guide, Inpainter, InputError
from fastfill.models import detail

HOLES = {
    "small": box((90, 131), 40, 48, 60, 70),
    "reduced": box((90, 131), 20, 75, 30, 91),
    "corner": box((90, 131), 50, 90, 100, 131),
    "tiled": box((90, 131), 0, 90, 60, 63) | box((90, 131), 44, 47, 0, 131),
    "two that see each other": box((90, 131), 20, 60, 10, 45) | box((90, 131), 30, 36, 70, 76),
}


@pytest.mark.parametrize("name", HOLES)
@pytest.mark.parametrize(("channels", "dtype"), [(3, np.uint8), (1, np.uint16), (4, np.uint8)])
def test_only_the_hole_changes_and_what_it_hid_is_never_read(name, channels, dtype):
    hole, image = HOLES[name], noise(90, 131, channels, dtype=dtype)
    other = image.copy()
    other[..., :3][hole] = noise(90, 131, channels, dtype=dtype, seed=1)[..., :3][hole]
    before = image.copy()
    out = small_model().fill(image, hole)
    assert (out.dtype, out.shape) == (image.dtype, image.shape)
    assert np.array_equal(image, before)
    assert np.array_equal(out[~hole], image[~hole])
    assert np.array_equal(out, small_model().fill(other, hole))


@pytest.mark.parametrize(("channels", "dtype"), [(1, np.float16), (3, np.float64), (4, np.float32)])
def test_what_a_large_hole_hid_is_never_copied(channels, dtype):
    image, hole = (noise(403, 517, channels) / 255).astype(dtype), box((403, 517), 33, 403, 101, 450)
    marked = image.copy()
    marked[..., :3][hole] = np.nan
    out = Inpainter(Smooth(64)).fill(marked, hole)
    assert np.array_equal(out, Inpainter(Smooth(64)).fill(image, hole))
    assert 0 <= out.min() <= out.max() <= 1


@pytest.mark.parametrize("name", HOLES)
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_flat_colour_comes_back_exactly(name, mode):
    flat = Image.new(mode, (131, 90), (200, 30, 90, 60)[: len(mode)])
    marked = flat.copy()
    marked.paste(0, mask=Image.fromarray(HOLES[name]))
    out = Inpainter(Smooth()).fill(marked, HOLES[name])
    assert (out.mode, out.tobytes()) == (mode, flat.tobytes())


@pytest.mark.parametrize("shape", [(1, 2), (2, 1), (3, 300), (36, 42), (700, 5)])
def test_any_size(shape):
    hole = np.ones(shape, bool)
    hole[0, 0] = False
    assert np.ptp(Inpainter(Smooth()).fill(np.full((*shape, 3), 77, np.uint8), hole)[0, 0]) == 0
    assert small_model().fill(noise(*shape, 3), hole).shape == (*shape, 3)


def test_every_kind_gives_the_same_fill_in_its_own_kind():
    image, hole, model = noise(90, 131, 3), HOLES["small"], small_model()
    expected = model.fill(image, hole)
    assert np.array_equal(model.fill(Image.fromarray(image), Image.fromarray(hole)), expected)
    assert np.array_equal(model.fill(image[::-1].copy()[::-1], hole[..., None] * 255), expected)
    assert torch.equal(model.fill(torch.tensor(image), torch.tensor(hole)), torch.tensor(expected))
    planar = torch.tensor(image).permute(2, 0, 1)[None] / 255
    planar[..., torch.tensor(hole)] = torch.nan
    out = model.fill(planar.requires_grad_(), torch.tensor(hole)[None, None].float())
    torch.testing.assert_close(out[0].permute(1, 2, 0) * 255, torch.tensor(expected).float(), atol=0.51, rtol=0)
    assert model.fill(planar.bfloat16(), hole).dtype == torch.bfloat16


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_pil_image_is_turned_upright_once(orientation):
    image, exif = Image.fromarray(noise(40, 56, 3)), Image.Exif()
    exif.update({274: orientation, 315: "Ada"})
    image.info["exif"] = exif.tobytes()
    upright = np.asarray(ImageOps.exif_transpose(image))
    hole = box(upright.shape, 5, 12, 3, 9)
    out = small_model().fill(image, hole)
    assert np.array_equal(out, small_model().fill(upright, hole))
    assert dict(out.getexif()) == {315: "Ada"}
    assert image.getexif()[274] == orientation


def test_a_palette_is_kept_but_the_colours_of_what_was_removed_are_not_used():
    hole, indices = HOLES["reduced"], noise(90, 131) % 4
    image = Image.fromarray(np.where(hole, 4, indices).astype(np.uint8))
    image.putpalette([0, 0, 0, 255, 255, 255, 255, 0, 0, 0, 255, 255, 127, 127, 127])
    out = Inpainter(Smooth()).fill(image, hole)
    assert (out.mode, out.getpalette()) == ("P", image.getpalette())
    assert np.array_equal(np.asarray(out)[~hole], indices[~hole])
    assert np.asarray(out).max() < 4


def test_clear_pixels_keep_their_alpha_and_lend_no_colour():
    image, hole = np.zeros((64, 64, 4), np.uint8), box((64, 64), 20, 30, 26, 38)
    image[:, :32] = 250, 200, 10, 255
    out = Inpainter(Smooth()).fill(image, hole)
    assert np.array_equal(out[..., 3], image[..., 3])
    assert (out[hole & (out[..., 3] > 0)][:, :3] == (250, 200, 10)).all()


def test_a_hole_erased_from_a_solid_image_becomes_opaque():
    image, hole = np.full((64, 64, 4), 255, np.uint8), box((64, 64), 20, 30, 26, 38)
    image[hole] = 0
    assert (Inpainter(Smooth()).fill(image, hole) == 255).all()


def test_seeds_decide_the_fill_across_threads_and_leave_global_state_alone():
    image, hole, model = noise(90, 131, 3), HOLES["reduced"], small_model()

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())  # noqa: NPY002

    before, seeds = states(), [0, 1, -1, 2**70 + 5] * 2
    alone = [model.fill(image, hole, seed=seed).tobytes() for seed in seeds]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: model.fill(image, hole, seed=seed).tobytes(), seeds)) == alone
    assert len(set(alone)) == 4
    assert states() == before


def test_the_guide_is_cropped_and_reduced_with_the_image():
    image, runtime = np.zeros((200, 300, 3), np.uint8), Smooth()
    image[:, 170:] = 255
    Inpainter(runtime).fill(image, box(image.shape, 80, 130, 150, 200), Guide.from_classes(image[..., 0] // 255))
    ((seen, hole, guide),) = runtime.calls
    assert seen.shape[3] < 50
    clear = (hole[0, 0] == 0) & (seen[0, 0].abs() > 0.5)
    assert torch.equal((seen[0, 0] > 0)[clear], (guide[0, 0] == 1)[clear])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": np.zeros((9, 8), bool)}, "mask is 8x9 but the upright photo is 9x8; draw"),
        ({"mask": np.ones((8, 9), bool)}, "whole photo"),
        ({"mask": np.full((8, 9), np.nan)}, "finite"),
        ({"mask": np.zeros(5)}, "H x W"),
        ({"image": "photo.jpg"}, "PIL image"),
        ({"image": np.zeros((2, 3, 8, 9), np.uint8)}, "one H x W x C"),
        ({"image": np.full((8, 9, 3), 200.0)}, "0 to 1"),
        ({"image": np.zeros((8, 9, 3), np.int64)}, "int64"),
        ({"guide": np.zeros((8, 9))}, "fastfill.Guide"),
        ({"guide": Guide.from_classes(np.ones((8, 9), int))}, "not trained for the guide kind 'semantic'"),
        ({"guide": Guide.from_edges(np.eye(4, dtype=bool))}, "guide is 4x4"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"image": noise(8, 9, 3), "mask": box((8, 9), 2, 4, 2, 4)} | change
    with pytest.raises(InputError, match=message):
        Inpainter(Smooth(guides=("none", "edge"))).fill(**arguments)


def test_an_empty_mask_and_an_upscaled_fill_are_pointed_out(caplog):
    image = noise(90, 131, 3)
    with pytest.warns(UserWarning, match="empty"):
        assert np.array_equal(small_model().fill(image, np.zeros((90, 131))), image)
    with caplog.at_level(logging.INFO, "fastfill"):
        small_model().fill(image, HOLES["small"])
        assert not caplog.text
        small_model().fill(image, HOLES["reduced"])
        assert "upscaled" in caplog.text


def gradient(image, where):
    return np.hypot(*np.gradient(image.mean(2)))[where].mean()


@pytest.fixture
def blurry(monkeypatch):
    """A stand-in whose fill is a blur at any scale, and so is priced as the most enlarged of real fills is."""
    monkeypatch.setattr(detail, "PENALTY", detail.MAX_PENALTY)
    monkeypatch.setattr(detail, "THINNEST", 0)
    return Inpainter(Smooth(256))


def test_a_much_enlarged_blur_gets_the_images_grain():
    image = cv2.GaussianBlur(noise(1500, 1500, 3), (0, 0), 0.8)
    hole = box(image.shape, 400, 1100, 400, 1100)
    assert 0.7 < gradient(Inpainter(Smooth(256)).fill(image, hole), hole) / gradient(image, hole) < 1.2


@pytest.mark.parametrize("side", [60, 130, 401])
def test_each_part_of_a_fill_gets_the_texture_of_its_own_surroundings(blurry, side):
    image = np.full((1000, 1003, 3), 190, np.float32)
    grain = cv2.GaussianBlur(noise(500, 1003).astype(np.float32) - 127.5, (0, 0), 0.8)
    image[500:] = 70 + grain[..., None]
    image = image.clip(0, 255).astype(np.uint8)
    hole = box(image.shape, 500 - side // 2, 500 + side // 2, 300, 300 + side)
    out = blurry.fill(image, hole)
    rough, calm = hole.copy(), hole.copy()
    rough[: 500 + side // 4], calm[500 - side // 4 :] = False, False
    assert 0.7 < gradient(out, rough) / gradient(image, rough) < 1.2
    assert gradient(out, calm) < 0.3 * gradient(image, rough)


@pytest.mark.parametrize("zoom", [1, 3, 6])
def test_a_repeating_pattern_is_continued_in_step(blurry, zoom):
    image = np.tile(
        cv2.resize(noise(6, 6, 3), None, fx=4 * zoom, fy=4 * zoom, interpolation=cv2.INTER_CUBIC), (9, 9, 1)
    )
    hole = box(image.shape, 85 * zoom, 135 * zoom, 80 * zoom, 130 * zoom)
    out = blurry.fill(image, hole)
    assert np.abs(out.astype(int) - image)[hole].mean() < 0.3 * np.abs(image - image.mean((0, 1))).mean()


class Painter(Smooth):
    """Paints the hole red where the guide has a class, and grey elsewhere."""

    def __call__(self, image, hole, guide, latent, noise):
        paint = torch.zeros_like(image)
        if guide is not None:
            paint[:, 0] = guide[:, 0] > 0
        return torch.lerp(image, paint, hole)


def test_what_a_guide_asks_for_is_not_replaced_by_its_surroundings():
    image = 112 + noise(256, 256, 3) // 8
    classes = box(image.shape, 108, 148, 108, 148).astype(int)
    out = Inpainter(Painter(256)).fill(image, box(image.shape, 70, 186, 70, 186), Guide.from_classes(classes))
    assert out[116:140, 116:140, 0].min() > 230


def test_a_scratch_is_the_networks_alone():
    hole = box((128, 128), 60, 66, 10, 118)
    assert (Inpainter(Painter(256)).fill(noise(128, 128, 3), hole)[hole] == 128).all()


def test_an_upscaled_fill_meets_the_rim_as_smoothly_as_the_image_runs(blurry):
    image = cv2.resize(noise(150, 150, 3), (1200, 1200), interpolation=cv2.INTER_CUBIC)
    out = blurry.fill(image, box(image.shape, 400, 801, 403, 800)).astype(int)
    steps = np.abs(np.diff(out[400:800], axis=1)).mean((0, 2))
    assert max(steps[402], steps[799]) < 1.5 * steps[:400].mean()


def test_memory_is_a_few_copies_of_the_crop():
    image, hole = np.tile(noise(100, 100, 3), (24, 24, 1)), box((2400, 2400), 750, 1650, 750, 1650)
    tracemalloc.start()
    Inpainter(Smooth(256)).fill(image, hole)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 9 * image.nbytes


def test_an_upscaled_fill_leaves_no_step_in_a_smooth_sky():
    class Truth(Smooth):
        def __call__(self, image, hole, guide, latent, noise):
            return image[:, :, :1].expand_as(image)

    image = np.broadcast_to(np.linspace(0, 65535, 701)[:, None], (650, 701, 3)).astype(np.uint16)
    out = Inpainter(Truth(64)).fill(image, box(image.shape, 201, 420, 233, 460))
    assert np.abs(out.astype(int) - image).max() < 257


def test_a_saved_model_loads_from_its_file_its_folder_and_the_hub(tmp_path, monkeypatch):
    path, image = tmp_path / "model.safetensors", noise(90, 131, 3)
    small_model().save(path)
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name: asked.append(name) or path)
    for name in (path, str(tmp_path), "someone/model-v1.0"):
        out = fastfill.load(name, "cpu").fill(image, HOLES["small"])
        assert np.array_equal(out, small_model().fill(image, HOLES["small"]))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for mistyped in ("runs/frist", "rnus/model.safetensors", "model"):
        with pytest.raises(InputError, match="no such model file"):
            fastfill.load(mistyped)
    assert asked == [("someone/model-v1.0", "model.safetensors")]


def test_unknown_presets_and_devices_are_refused():
    assert fastfill.create("compact", "cpu").runtime.config.size == 256
    for arguments, message in [
        (["big"], "compact"),
        (["compact", "gpu"], "unknown"),
        (["compact", "cuda:99"], "not av"),
    ]:
        with pytest.raises(InputError, match=message):
            fastfill.create(*arguments)
