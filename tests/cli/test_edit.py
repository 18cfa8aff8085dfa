import json
from pathlib import Path

import numpy as np
import pytest
from edit_helpers import BIG_DOG, CATEGORIES, MAN, PHOTO, Boxes, ByColour
from fill_helpers import small_model
from PIL import ExifTags, Image, PngImagePlugin

import fastfill

MODEL = " --model m.safetensors"


def editor():
    return fastfill.Editor(small_model(), segmenter=ByColour(), detector=Boxes())


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def run(tmp_path, monkeypatch, cli):
    """Runs a command beside the painted scene, with a segmenter that reads it."""
    monkeypatch.chdir(tmp_path)
    for module in ("editor.models", "folders"):
        monkeypatch.setattr(f"fastfill.inpaint.{module}.load_segmenter", lambda name, device: ByColour())
    monkeypatch.setattr("fastfill.inpaint.editor.models.DetrDetector", lambda name, device: Boxes())
    small_model().save("m.safetensors")
    for name, pixels in {"photo": PHOTO, "dog": BIG_DOG, "classes": CATEGORIES.astype(np.uint8)}.items():
        Image.fromarray(pixels).save(f"{name}.png")

    return lambda command, status=0: cli(f"{command} --device cpu", status=status)


@pytest.mark.parametrize(
    ("command", "edit"),
    [
        ("remove --class person --instance 3 --grow 1", lambda scene: scene.remove("person", 3, grow=1)),
        ("remove --point 8,20 --method refill", lambda scene: scene.remove(1, method="refill")),
        ("insert --class 17 --box 3,4,20,12", lambda scene: scene.insert("cat", (3, 4, 20, 12))),
        ("insert --class cat --mask dog.png", lambda scene: scene.insert("cat", BIG_DOG)),
        ("replace --class dog --to cat --layout classes.png", lambda scene: scene.replace("dog", to="cat")),
        ("move --mask dog.png --by -3,5 --scale 1.2", lambda scene: scene.move(BIG_DOG, by=(-3, 5), scale=1.2)),
        ("move --instance 1 --by 9,0 --regenerate", lambda scene: scene.move(1, by=(9, 0), regenerate=True)),
        ("anonymize --mask dog.png", lambda scene: scene.anonymize(BIG_DOG)),
    ],
)
def test_a_command_gives_what_python_gives(run, command, edit):
    run(f"edit {command} photo.png -o out.png --seed 5 --variants 2" + MODEL)
    for number in (1, 2):
        assert np.array_equal(Image.open(f"out-{number}.png"), edit(editor().open(PHOTO)).fill(4 + number))


@pytest.mark.parametrize(
    ("command", "mine"),
    [
        ("edit remove photo.png --class dog -o trip.png --variants 2", "trip-2.png"),
        ("edit remove photo.png --class dog -o out.png --save-layout classes.png", "classes.json"),
        ("fill photo.png dog.png --auto -o out.png --save-layout classes.png", "classes.json"),
    ],
)
def test_a_name_that_was_not_typed_is_replaced_only_if_it_is_fastfills(run, command, mine):
    Path(mine).write_text("mine")
    before, said = files(), run(command + " --model no-such-model", status=1)
    assert mine in said and files() == before
    run(f"{command} --overwrite" + MODEL)
    assert Path(mine).read_bytes() != b"mine"
    run(f"{command} --seed 7" + MODEL)


def test_an_edit_takes_heic_and_avif(run):
    Image.fromarray(PHOTO).save("in.heic")
    run("edit remove in.heic --layout classes.png --class dog -o out.avif" + MODEL)
    run("edit list out.avif --layout classes.png -o drawn.heic")
    assert [Image.open(name).format for name in ("out.avif", "drawn.heic")] == ["AVIF", "HEIF"]


def test_a_saved_layout_and_region_repeat_the_edit(run):
    saving = "--save-layout layout.png --save-region region.png"
    said = run(f"edit replace photo.png --instance 1 --to cat -o a.png {saving}" + MODEL)
    assert said == said.out == ""
    run("fill photo.png region.png --guide layout.png -o b.png" + MODEL)
    assert np.array_equal(Image.open("a.png"), Image.open("b.png"))


def test_auto_saves_the_layout_that_it_used(run):
    run("fill photo.png dog.png --auto --first-model m.safetensors --save-layout l.png -o a.png" + MODEL)
    run("fill photo.png dog.png --guide l.png --guide-kind semantic -o b.png" + MODEL)
    assert np.array_equal(Image.open("a.png"), Image.open("b.png"))
    assert np.array_equal(Image.open("a.png"), editor().auto(PHOTO, BIG_DOG, "refill").fill())


def test_guides_pair_with_photos_by_name(run):
    Path("all").mkdir()
    for name, source in {"a": "photo", "a_mask": "dog", "a_guide": "classes", "b": "photo", "b_mask": "dog"}.items():
        Path(f"all/{name}.png").write_bytes(Path(f"{source}.png").read_bytes())
    said = run("fill all all --guide all -o out" + MODEL, status=1)
    assert "b.png: no guide named" in said
    assert "wrote 1 of 2" in said
    expected = small_model().fill(PHOTO, BIG_DOG, fastfill.Guide.from_classes(CATEGORIES))
    assert np.array_equal(Image.open("out/a.png"), expected)


def test_list_prints_and_draws(run):
    table = run("edit list photo.png -o drawn.png").out
    assert table.splitlines()[2].split() == ["2", "person", "0.75", "120", "46,14,52,34"]
    assert np.array_equal(Image.open("drawn.png"), editor().open(PHOTO).draw())
    person = {"number": 2, "name": "person", "thing": True, "score": None, "box": [46, 14, 52, 34], "area": 120}
    assert json.loads(run("edit list photo.png --layout classes.png --json").out)[1] == person


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_anonymize_counts_and_keeps_no_telling_metadata(run, suffix):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Artist], exif[ExifTags.IFD.GPSInfo] = "secret", {ExifTags.GPS.GPSMapDatum: "secret"}
    text.add_text("Location", "secret")
    kept = {"exif": exif.tobytes(), "pnginfo": text, "xmp": b"<City>secret</City>", "comment": b"secret"}
    Image.fromarray(PHOTO).save(f"in.{suffix}", icc_profile=b"profile", **kept)
    assert b"secret" in Path(f"in.{suffix}").read_bytes()
    said = run(f"edit anonymize in.{suffix} --layout classes.png -o out.{suffix}" + MODEL)
    assert said.out == "anonymised 1 person\n"
    assert b"secret" not in Path(f"out.{suffix}").read_bytes()
    with Image.open(f"out.{suffix}") as out:
        assert out.info["icc_profile"] == b"profile"
        assert np.abs(np.asarray(out, int) - PHOTO)[MAN].mean() > 20


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("edit anonymize empty.png -o out.png", 1, "found no person"),
        ("edit remove photo.png -o out.png", 2, "choose what to edit"),
        ("edit remove photo.png --point 3 -o out.png", 2, "takes X,Y"),
        ("edit remove photo.png --class dgo -o out.png", 1, "nearest are: dog"),
        ("edit remove photo.png --class dog -o photo.png", 1, "would overwrite"),
        ("edit remove photo.png --mask dog.png -o out.png --save-region dog.png", 1, "would overwrite"),
        ("edit remove photo.png --class dog -o out.png --save-layout out.png", 1, "two results"),
        ("edit remove photo.png --class dog -o out.png --save-layout notes.png", 1, "would overwrite notes.json"),
        ("edit remove photo.png --class dog -o out.png --save-layout layout.jpg", 1, "must end in .png"),
        ("edit remove photo.png --class dog -o out.png --save-region region.jpg", 1, "must end in .png"),
        ("edit remove photo.png --class dog -o out.txt", 1, "must end in"),
        ("edit insert photo.png --class dog -o out.png", 2, "one of --mask and --box"),
        ("fill photo.png dog.png --guide classes.png -o classes.png", 1, "would overwrite"),
        ("fill photo.png dog.png --guide classes.png --auto -o out.png", 2, "either it or a guide"),
        ("fill photo.png dog.png --guide-kind edge -o out.png", 2, "--guide-kind and --labels need a guide"),
        ("fill photo.png dog.png --method refill -o out.png", 2, "need --auto"),
        ("fill photo.png dog.png --auto --save-layout dog.png -o out.png", 1, "would overwrite"),
    ],
)
def test_a_bad_command_writes_nothing(run, command, status, message):
    Image.fromarray(PHOTO[:, :40]).save("empty.png")
    Path("notes.json").write_text("{}")
    before, said = files(), run(command + MODEL, status)
    assert message in said and said.out == ""
    assert files() == before
