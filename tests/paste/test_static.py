"""A red ring and a green bar cross a still, grainy scene, so that a frame's pixels say what its labels must be."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from fill_helpers import noise, small_model
from hypothesis import given
from hypothesis import strategies as st
from paste_helpers import COLOURS, contents, put, shape_of
from PIL import Image
from pycocotools.coco import COCO
from scipy import ndimage

from fastfill.errors import InputError
from fastfill.paste import StaticConfig, StaticResult, generate_static
from fastfill.paste.blends import Patch
from fastfill.paste.static.camera import fit_background, observe
from fastfill.paste.static.footage import Footage, pair_masks, read_foreground
from fastfill.paste.static.frames import place_objects
from fastfill.train import FitResult

FRAMES = 12
BACKGROUND = noise(80, 160, 3) // 8 + np.array([60, 60, 160], np.uint8)


def shot(index):
    """A frame and its mask."""
    frame, mask = BACKGROUND.copy(), np.zeros(BACKGROUND.shape[:2], bool)
    for name, y, x in (("ring", 4, 11 * index), ("bar", 46, 125 - 11 * index)):
        window = np.s_[y : y + 32, x : x + 32]
        frame[window][shape_of(name)] = COLOURS[name]
        mask[window] |= shape_of(name)
    return frame, mask


def write_footage(root):
    for index in range(FRAMES):
        put(root / f"frames/f{index}.png", shot(index)[0])
        put(root / f"masks/bin{index:03d}.png", shot(index)[1])
    return root


def write_video(path):
    video = cv2.VideoWriter("video.avi", cv2.VideoWriter.fourcc(*"FFV1"), 25, BACKGROUND.shape[1::-1])
    for index in range(FRAMES):
        video.write(np.ascontiguousarray(shot(index)[0][..., ::-1]))
    video.release()
    Path("video.avi").rename(path)


@pytest.fixture
def run(tmp_path, monkeypatch, cli):
    """Runs the command beside some footage, checks its exit status, and returns what it said."""
    monkeypatch.chdir(write_footage(tmp_path))
    small_model().save("m.safetensors")

    def run(options, status=0):
        usual = "--count 3 --image-format png" + " --model m.safetensors --device cpu" * ("--blend" not in options)
        return cli(f"paste-static {usual} {options}", status=status)

    return run


def images(folder):
    return [np.asarray(Image.open(path)) for path in sorted(Path(folder).iterdir())]


def frame_files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*/*")}


def test_labels_follow_the_pixels_and_only_the_gap_is_inpainted(run):
    run("frames --masks masks --blend none --gap 3 --per-scene 1 1 -o hard")
    run("frames --masks masks --gap 3 --per-scene 1 1 -o out")
    assert np.array_equal(Image.open("out/background.png"), BACKGROUND)
    assert Path("out/temporalROI.txt").read_text() == "1 3\n" and Path("out/preview.jpg").exists()
    assert sorted(frame_files("out"))[::3] == ["gt000001.png", "in000001.png"]
    for hard, filled, labels in zip(*map(images, ("hard/input", "out/input", "out/groundtruth")), strict=True):
        pasted = (hard != BACKGROUND).any(2)
        assert np.array_equal(labels, np.select([pasted, ndimage.distance_transform_edt(~pasted) <= 3], [255, 170]))
        assert any(np.array_equal(shot(index)[0][pasted], hard[pasted]) for index in range(FRAMES))
        changed = (hard != filled).any(2)
        assert not changed[labels != 170].any() and changed[labels == 170].mean() > 0.9


def test_the_subtractor_finds_objects_but_no_shadow_and_no_swaying_leaves(tmp_path):
    leaves = cv2.resize(noise(6, 8, 3, seed=1), (32, 24), interpolation=cv2.INTER_CUBIC)
    still = np.full_like(BACKGROUND, 150)
    still[48:72, 8:40] = leaves
    for index in range(5):
        put(tmp_path / f"{index}.png", still)
    frame, expected = still.copy(), np.zeros(still.shape[:2], bool)
    frame[48:72, 8:40], frame[8:30, 100:130], frame[40:60, 60:90] = np.roll(leaves, 1, 1), 125, (200, 30, 30)
    frame[48:52, 70:74], expected[40:60, 60:90] = 150, True  # a window through which the road shows
    subtractor = fit_background(Footage(tmp_path), range(5))[1]
    assert (subtractor.model.apply(frame, learningRate=0)[48:72, 8:40] == 255).mean() > 0.3
    assert (subtractor(frame) != expected).sum() <= 4  # the corners


@pytest.mark.parametrize("count", [5, 6])
def test_the_background_is_the_median(tmp_path, count):
    frames = noise(count, 9, 7, 3)
    for index, frame in enumerate(frames):
        put(tmp_path / f"{index}.png", frame)
    assert np.array_equal(fit_background(Footage(tmp_path), range(count))[0], np.floor(np.median(frames, 0) + 0.5))


def test_a_given_background_keeps_out_what_stood_still(run):
    for index in range(5):
        put(f"parked/{index}.png", shot(0)[0] if index else BACKGROUND)
    run("parked --blend none -o median")
    run("parked --blend none --background parked/0.png -o given")
    assert np.array_equal(Image.open("median/background.png"), shot(0)[0])
    assert np.array_equal(Image.open("given/background.png"), BACKGROUND)
    for frame, labels in zip(images("given/input"), images("given/groundtruth"), strict=True):
        assert set(labels[(frame != BACKGROUND).any(2)]) == {255}


def test_a_frame_in_other_light_is_left_out_and_none_is_read_past_the_span(tmp_path):
    put(write_footage(tmp_path) / "frames/f4.png", np.full_like(BACKGROUND, 250))
    (tmp_path / "frames/f11.png").write_bytes(b"cut")
    camera = observe(Footage(tmp_path / "frames"), range(1, 11), 200)
    assert camera.unsteady == 1 and list(camera.objects) == [1, 2, 3, 5, 6, 7, 8, 9, 10]
    assert all(len(patches) == 2 for patches in camera.objects.values())


def test_a_video_and_frames_as_users_save_them_give_the_same_dataset(run):
    write_video("rtsp:caf\udce9%d.avi")
    rotated = Image.Exif()
    rotated[0x0112] = 6
    for index in range(FRAMES):
        frame, mask = shot(index)
        put(f"odd/{index}_MASK.png", mask * np.uint8(1))
        if index % 3 == 0:
            put(f"odd/{index}.PNG", np.rot90(frame), exif=rotated)
        elif index % 3 == 1:
            cv2.imwrite(f"odd/{index}.png", frame[..., ::-1] * np.uint16(257))
        else:
            put(f"odd/{index}.tif", np.dstack([frame, np.full_like(frame[..., 0], 255)]))
    Path("odd/._0.png").write_bytes(b"resource fork")
    shutil.copytree("frames", "cdnet/input")
    put("cdnet/ROI.bmp", np.ones((80, 160), bool))
    sources = ("frames --masks masks", "rtsp:caf\udce9%d.avi --masks masks", "odd --masks odd", "cdnet --masks masks")
    for number, source in enumerate(sources):
        run(f"{source} --blend gaussian --frames 7 -o out{number}")
        assert frame_files(f"out{number}") == frame_files("out0")


def test_in_cdnets_labels_only_moving_pixels_are_objects(tmp_path):
    for values in ([0, 50, 85, 170, 255], [0, 50, 170, 170, 0]):
        put(tmp_path / "gt.png", np.array([values], np.uint8))
        assert read_foreground(tmp_path / "gt.png", (1, 5)).tolist() == [[value == 255 for value in values]]


def test_masks_may_be_few_but_not_ambiguous(tmp_path):
    footage = Footage(write_footage(tmp_path) / "frames")
    put(tmp_path / "few/gt0010.png", shot(10)[1])
    assert pair_masks(footage, tmp_path / "few") == {10: tmp_path / "few/gt0010.png"}
    put(tmp_path / "few/old10.png", shot(10)[1])
    with pytest.raises(InputError, match=r"f10\.png, gt0010\.png, old10\.png"):
        pair_masks(footage, tmp_path / "few")


@given(st.integers(0, 2**32), st.sampled_from([0, 0.25, 0.6]))
def test_nearer_objects_hide_no_more_than_the_limit(seed, limit):
    random = np.random.default_rng(seed)
    places = random.integers(0, 30, (6, 2)).tolist()
    objects = [Patch.cut(noise(32, 32, 3), shape_of(random.choice(["ring", "bar"])), *place) for place in places]
    patches, skipped = place_objects(objects, StaticConfig(per_scene=(5, 5), occlusion=limit), random)
    owner = np.full((64, 64), -1)
    for number, patch in enumerate(patches):
        owner[patch.box.slices][patch.mask] = number
    assert patches and len(patches) + skipped == 5
    assert [patch.box.y1 for patch in patches] == sorted(patch.box.y1 for patch in patches)
    assert all((owner == n).sum() >= (1 - limit) * patch.mask.sum() for n, patch in enumerate(patches))


def test_a_run_resumes_and_grows_but_does_not_mix_settings(run):
    run("frames --count 10 -o whole")
    run("frames -o out")
    Path("out/groundtruth/gt000002.png").rename(f"out/groundtruth/.{'0' * 32}.partial")
    Path("frames").rename("moved")
    assert "2 of 10 frames are there already" in run("moved --count 10 -o out")
    assert frame_files("out") == frame_files("whole")
    assert "more scenes than --count" in run("moved -o out", 1)
    assert "--seed was 0 and is now 1" in run("moved --count 10 --seed 1 -o out", 1)
    put("moved/f3.png", BACKGROUND)
    assert "the fingerprint of the footage" in run("moved --count 10 -o out", 1)
    assert json.loads(Path("out/paste-static.json").read_text())["settings"]["seed"] == 0
    run("moved --seed 1 -o other")
    assert frame_files("other")["gt000001.png"] != frame_files("whole")["gt000001.png"]


def test_python_and_the_command_resume_each_others_folders_with_any_workers(run):
    config, given = StaticConfig(image_format="png"), {"model": Path("m.safetensors"), "device": "cpu"}
    run("frames -o first --workers 0")
    result = generate_static(Path("frames"), "first", config, count=7, workers=2, **given)
    assert result == StaticResult(Path("first"), written=4, skipped=result.skipped, scene=None)
    generate_static("frames", "second", config, count=2, **given)
    assert "2 of 7 frames are there already" in run("frames --count 7 -o second --workers 0")
    assert contents("first") == contents("second")


def test_a_region_of_interest_that_the_user_drew_stays(run):
    run("frames -o out")
    put("out/ROI.bmp", shot(1)[1])
    assert "overwrite out/ROI.bmp" in run("frames --count 10 -o out", 1)
    run("frames --count 10 -o out --overwrite")
    assert np.asarray(Image.open("out/ROI.bmp")).all()


def test_heic_and_avif_frames_pair_with_numbered_masks_among_them(tmp_path):
    for index, suffix in enumerate(("heic", "avif")):
        put(tmp_path / f"f{index}.{suffix}", shot(index)[0])
        put(tmp_path / f"f{index}_mask001.png", shot(index)[1])
    footage = Footage(tmp_path)
    assert [frame.shape for _, frame in footage.read(range(footage.count))] == [BACKGROUND.shape] * 2
    assert pair_masks(footage, tmp_path) == {n: tmp_path / f"f{n}_mask001.png" for n in (0, 1)}


def test_the_scene_is_a_coco_dataset_and_fine_tuning_gets_it(run, monkeypatch):
    run("frames --masks masks --scene-only -o out")
    coco = COCO("out/scene/instances.json")
    for key, image in coco.imgs.items():
        assert np.array_equal(Image.open(f"out/scene/images/{image['file_name']}"), shot(key)[0])
        assert np.array_equal(sum(map(coco.annToMask, coco.imgToAnns[key])), shot(key)[1])
    assert len(coco.anns) == 2 * FRAMES and not Path("out/input").exists()

    asked, runtime = [], small_model().runtime
    tuned = type(runtime.generator)(runtime.config)
    type(runtime)(tuned, "cpu").save("tuned.safetensors")

    def fit(dataset, out, config, **options):
        asked.append((dataset, out, config["minutes"], config["init"], options["device"], config["seed"]))
        return FitResult(len(asked) > 1, Path("tuned.safetensors"), 8)

    monkeypatch.setattr("fastfill.paste.fine_tuning.fit", fit)
    run("frames --masks masks --fine-tune 2 -o out", 130)  # a signal stops the first training
    assert not Path("out/input").exists()
    run("frames --masks masks --fine-tune 2 -o out")
    run("frames --masks masks --model tuned.safetensors -o given")
    assert asked == [(Path("out/scene"), Path("out/inpainter"), 2, "m.safetensors", "cpu", 0)] * 2
    assert np.array_equal(images("out/input"), images("given/input"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("nowhere", "nowhere: No such file"),
        ("bad.mp4", "not a video"),
        ("empty", "holds no images"),
        ("frames/f0.png", "at least 3 frames"),
        ("frames --start 11", "gave 1 of its 12"),
        ("still", "nothing moves"),
        ("panning", "the camera has moved by frame 1"),
        ("mixed", "2.png is 9x8, but the frames before it are 160x80"),
        ("frames --masks frames", "no mask in frames"),
        ("frames --masks mixed", "looks like a photo"),
        ("frames --masks inverted", "objects must be white"),
        ("frames --masks small", "is 9x8, but the frames are 160x80"),
        ("frames --background small/f1.png", "is 9x8, but the frames are 160x80"),
        ("v.avi --masks small", "each of its 12 frames; small has 1"),
        ("frames --stop 0", "--stop must be"),
        ("frames --blend all", "--blend must be one of"),
        ("frames --blend none --fine-tune 1", "are for the blend inpaint"),
        ("frames --per-scene 3 1", "the lower first"),
        ("frames --model none.safetensors", "no such model file"),
        ("frames -o masks", "is not empty"),
        ("frames -o .", "holds an input"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(run, options, cause):
    Path("empty").mkdir()
    Path("bad.mp4").write_bytes(noise(999).tobytes())
    write_video("v.avi")
    for index in range(3):
        put(f"still/{index}.png", BACKGROUND)
        put(f"panning/{index}.png", noise(80, 160, 3)[:, 9 * index : 9 * index + 100])
        put(f"mixed/{index}.png", noise(*((8, 9) if index == 2 else (80, 160)), 3))
    put("inverted/f1.png", ~shot(1)[1])
    put("small/f1.png", np.eye(8, 9, dtype=bool))
    before = set(Path().rglob("*"))
    (line,) = run(f"-o out {options}", 1).splitlines()
    assert line.startswith("error: ") and cause in line and set(Path().rglob("*")) == before
