import json
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from sample_datasets import SEGMENTS, class_map, scene
from segmenter_helpers import save_segmenter

from fastfill.data.datasets import Dataset
from fastfill.data.decoding import read_pixels
from fastfill.inpaint import annotation
from fastfill.inpaint.annotation.folder import PARTS
from fastfill.inpaint.segmenters.segmentation import numbered


class ByColour:
    """Reads the sample scenes' colours, and is interrupted after `patience` photos."""

    calls, patience = 0, 100

    def segment(self, pixels, hole=None):
        self.calls += 1
        if self.calls > self.patience:
            raise KeyboardInterrupt
        ids = sum(key * (pixels == colour).all(2) for key, (_, colour) in SEGMENTS.items())
        return numbered(ids, {key: (category, 0.9) for key, (category, _) in SEGMENTS.items()}, ids.shape)


def put(name, seed, objects=True, turned=False):
    path, exif = Path("photos", name), Image.Exif()
    path.parent.mkdir(parents=True, exist_ok=True)
    exif[0x0112] = 6 if turned else 1
    Image.fromarray(np.rot90(scene(seed, objects)[0], int(turned))).save(path, exif=exif.tobytes())


def listed(out="out"):
    return [image["file_name"] for image in json.loads(Path(out, "panoptic.json").read_text())["images"]]


@pytest.fixture
def model(monkeypatch):
    model = ByColour()
    monkeypatch.setattr(annotation, "load_segmenter", lambda *_: model)
    return model


@pytest.fixture
def run(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    Path("head").write_bytes(b"weights")
    for seed in range(3):
        put(f"{seed}.png", seed, objects=seed > 0)

    def run(options="", status=0):
        return cli(f"annotate photos -o out --segmenter head {options}", status=status)

    return run


def test_the_dataset_reads_back_with_each_photos_own_labels(run, model):
    seeds = {"0.png": 0, "1.png": 1, "2.png": 2, "1.bmp": 3, "1.bmp.png": 4, "deep/Café 1.png": 5, "turned.png": 6}
    for name, seed in seeds.items():
        put(name, seed, turned=name == "turned.png")
    assert "7 model-labelled photos" in run()
    dataset, document = Dataset.open("out"), json.loads(Path("out/panoptic.json").read_text())
    assert sorted(listed()) == sorted(seeds) and len(list(Path("out/overlays").rglob("*.jpg"))) == 7
    for index, name in enumerate(sorted(seeds)):
        (photo, ids), layout = scene(seeds[name]), dataset.layout(index)
        assert np.array_equal(read_pixels(dataset.path(index)), photo)
        assert np.array_equal(layout.classes[layout.ids], class_map(ids)) and layout.ids.max() == 3
    assert np.array_equal(np.array(Image.open("out/images/turned.png")), scene(6)[0])
    assert {each["label_source"] for each in [document["info"], *document["images"]]} == {"model-labelled"}
    for entry in document["annotations"]:
        ids = np.array(Image.open(Path("out/panoptic", entry["file_name"]))) @ [1, 256, 65536]
        for segment in entry["segments_info"]:
            y, x = np.nonzero(ids == segment["id"])
            assert (segment["area"], segment["bbox"]) == (len(x), [x.min(), y.min(), np.ptp(x) + 1, np.ptp(y) + 1])


def test_it_resumes_and_labels_only_what_is_new_changed_or_lost(run, model, monkeypatch):
    monkeypatch.setattr(annotation, "THREADS", 1)
    model.patience = 2
    run(status=130)
    assert listed() == ["0.png", "1.png"]
    model.calls, model.patience = 0, 100
    assert "2 done before" in run() and model.calls == 1
    run("-o whole")
    assert Path("whole/panoptic.json").read_bytes() == Path("out/panoptic.json").read_bytes()
    model.calls = 0
    put("0.png", 7), put("3.png", 3), Path("out/panoptic/1.png").unlink()
    assert "1 done before" in run() and model.calls == 3
    assert np.array_equal(read_pixels(Path("out/images/0.png")), scene(7)[0])


def stored():
    return {path.relative_to("out").as_posix() for path in Path("out").rglob("[!.]*")}


def test_what_is_gone_changed_or_left_out_leaves_no_trace_and_the_users_files_stay(run, model):
    put("secret/a.png", 3), put("4.png", 4), put("5.png", 5)
    run("--keep person")
    Path("out/images/notes.txt").write_text("mine"), Path("out/panoptic/5.png").write_text("corrected")
    Path("photos/secret/a.png").unlink(), Path("photos/5.png").unlink()
    put("2.png", 2, objects=False), Path("photos/4.png").write_text("damaged")
    said = run("--keep person", status=1)
    assert "2 removed" in said and "out/panoptic/5.png: no longer part" in said and listed() == ["1.png"]
    own = {"images/1.png", "panoptic/1.png", "overlays/1.jpg", *(f"records/{n}.png.json" for n in range(3))}
    assert stored() == {*own, *PARTS, "panoptic.json", "images/notes.txt", "panoptic/5.png"}
    put("1.bmp", 6), Path("photos/4.png").unlink()
    run("--keep person")
    assert {path.name for path in Path("out/panoptic").glob("1*")} == {"1.bmp.png", "1.png.png"}


@pytest.mark.parametrize("mine", ["panoptic.json", "panoptic/1.png", "images/3.png"])
def test_a_file_that_the_user_added_or_corrected_is_not_replaced(run, model, mine):
    run()
    put("1.png", 5), put("3.png", 3)
    with Path("out", mine).open("a") as file:
        file.write(" ")
    assert f"overwrite out/{mine}," in run(status=1) and model.calls == 3
    assert "4 model-labelled" in run("--overwrite")


def test_another_folder_of_photos_does_not_empty_the_dataset(run, model):
    run()
    before = stored()
    Path("photos").rename("old"), put("new.png", 4)
    assert "all would be removed" in run(status=1) and stored() == before
    assert "3 removed" in run("--overwrite") and listed() == ["new.png"]


def test_a_heic_is_stored_as_an_upright_jpeg(run, model):
    put("4.heic", 4, turned=True), put("4.heic.jpg", 5), put("5.HEIC", 5)
    assert "6 model-labelled" in run() and "6 done before" in run()
    assert listed()[3:] == ["4.heic.jpg.jpg", "4.heic.jpg", "5.HEIC.jpg"]
    with Image.open("out/images/4.heic.jpg.jpg", formats=["JPEG"]) as image:
        assert image.getexif().get(0x0112, 1) == 1 and np.abs(np.asarray(image, int) - scene(4)[0]).mean() < 8


def test_keep_takes_only_photos_with_enough_of_a_class(run, model):
    assert "1 left out" in run("--keep Person --no-overlays") and listed() == ["1.png", "2.png"]
    assert not Path("out/images/0.png").exists() and not Path("out/overlays").exists()
    assert "3 done before" in run("--keep person --no-overlays") and model.calls == 3
    run("--keep things -o things")
    assert listed("things") == ["1.png", "2.png"]
    assert "none of the 3 photos shows person" in run("--keep person --min-share 0.5 -o large", status=1)


def test_an_unreadable_file_is_named_and_the_rest_go_on(run, model):
    Path("photos/00.png").write_bytes(Path("photos/0.png").read_bytes()[:200])
    put("0" * 251 + ".png", 0)
    said = run(status=1)
    assert "00.png: image file is truncated" in said and "shorten it" in said
    assert listed() == ["0.png", "1.png", "2.png"]


def test_a_photo_with_faulty_exif_is_labelled_as_a_viewer_shows_it(run, model):
    tags = struct.pack("<HHHII", 2, 0x0112, 3, 1, 6) + struct.pack("<HHI4sI", 0x011A, 2, 3, b"72", 0)
    photo, unset = scene(0)[0], Image.Exif()
    unset[0x0112] = 0
    Image.fromarray(np.rot90(photo)).save("photos/0.png", exif=b"II*\0\x08\0\0\0" + tags)  # a resolution as text
    Image.fromarray(photo).save("photos/1.png", exif=b"not EXIF at all")
    Image.fromarray(photo).save("photos/3.jpg", exif=unset)
    run()
    assert all(np.array_equal(Image.open(f"out/images/{name}.png"), photo) for name in "01")
    assert Path("out/panoptic/0.png").read_bytes() == Path("out/panoptic/1.png").read_bytes()
    assert Path("out/images/3.jpg").read_bytes() == Path("photos/3.jpg").read_bytes()


def test_what_would_mix_or_lose_data_is_refused(run, model):
    run()
    Path("mine").mkdir(), Path("mine/panoptic.json").write_text("{}")
    for options, message in [
        ("--keep dog", "keep was [] and is now ['dog']"),
        ("-o mine", "not made by fastfill annotate"),
        ("-o photos/out", "inside one another"),
        ("--keep persn", "nearest are: person"),
        ("--min-share 0.1", "needs a class"),
    ]:
        assert message in run(options, status=1)
    Path("head").write_bytes(b"other weights")
    assert "segmenter was 'head (sha256" in run(status=1)
    assert model.calls == 3 and Path("mine/panoptic.json").read_text() == "{}"


def test_a_real_segmenter_labels_a_folder(run, tmp_path):
    run(f"--segmenter {save_segmenter(tmp_path).name} --device cpu --threshold 0.05")
    assert Dataset.open("out").layout(0, scene(0)[1].shape).classes.any()


def test_a_rotated_avif_is_stored_upright(run, model):
    put("4.avif", 4, turned=True)
    shown = np.asarray(ImageOps.exif_transpose(Image.open("photos/4.avif")))
    assert "4 model-labelled photos" in run()
    stored = Image.open("out/images/4.avif")
    assert (stored.format, stored.getexif().get(0x0112, 1)) == ("AVIF", 1)
    assert np.abs(np.asarray(stored).astype(int) - shown).mean() < 2
    assert Image.open("out/panoptic/4.png").size == stored.size == scene(4)[1].shape[::-1]


def test_the_pixel_limit_is_fastfills_and_not_pillows(run, model, monkeypatch):
    put("turned.png", 3, turned=True)
    Image.new("1", (1000, 1001)).save("photos/large.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr("fastfill.io.images.MAX_PIXELS", 10**6)
    assert "large.png: 1000x1001 pixels is outside the limit" in run(status=1)
    assert listed() == ["0.png", "1.png", "2.png", "turned.png"] and Image.MAX_IMAGE_PIXELS == 100
