import os
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROOT, python
from fill_helpers import HOLE, PHOTO, box, put, small_model
from PIL import Image

from fastfill.io.ledger import LEDGER
from fastfill.io.masks import grow_hole


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.name != LEDGER)


@pytest.fixture
def run(tmp_path, monkeypatch, cli):
    """Runs a command in a folder with a photo and a mask, checks its exit status and returns its lines."""
    monkeypatch.chdir(tmp_path)
    small_model().save("m.safetensors")
    put("photo.png")
    put("mask.png", HOLE)

    def run(command, status=0):
        model = "" if "--model" in command else " --model m.safetensors --device cpu"
        return cli(command + model, status=status).splitlines()

    return run


def test_the_command_gives_what_python_gives(run):
    put("keep.png", ~HOLE)
    assert run("fill photo.png keep.png -o new/out.png --invert-mask --grow 2 --seed 3") == []
    assert np.array_equal(Image.open("new/out.png"), small_model().fill(PHOTO, grow_hole(HOLE, 2), seed=3))


def test_a_trailing_slash_names_a_folder(run):
    assert run("fill photo.png mask.png -o new/") == []
    assert names("new") == ["photo.png"]


def test_the_example_fills(run):
    put("photo.png", np.asarray(Image.open(ROOT / "examples/photo.jpg"))[::4, ::4])
    put("mask.png", np.asarray(Image.open(ROOT / "examples/mask.png"))[::4, ::4])
    run("fill photo.png mask.png -o out.jpg")
    assert Image.open("out.jpg").size == (160, 107)


def test_a_folder_goes_on_past_bad_files_and_names_each(run):
    for name in ["a.JPG", "b.v2.png", "[red]c.png", "lonely.png", "small.png", "twice.png"]:
        put(f"photos/{name}")
    put("photos/d.webp", lossless=True)
    put("photos/misnamed.jpg", format="PNG")
    for name in ["broken.jpg", "phone.jxl", "notes.txt", "._a.JPG"]:
        Path("photos", name).write_text("not a photo")
    for name in ["a.png", "b.v2_mask.bmp", "[red]c.png", "d.webp.png", "misnamed.png", "broken.png", "phone.png"]:
        put(f"masks/{name}", HOLE)
    for name in ["small.png", "twice.png", "twice.bmp", "spare.png"]:
        put(f"masks/{name}", HOLE[:30])
    lines = run("fill photos masks -o out", status=1)
    formats = {name: Image.open(f"out/{name}").format for name in names("out")}
    assert formats == {"a.JPG": "JPEG", "b.v2.png": "PNG", "[red]c.png": "PNG", "d.webp": "WEBP", "misnamed.jpg": "PNG"}
    assert np.array_equal(Image.open("out/d.webp"), small_model().fill(PHOTO, HOLE))
    failed = {Path(line.split(": ")[1]).stem for line in lines if line.startswith("error: ")}
    assert failed == {"broken", "phone", "lonely", "small", "twice"}
    assert "masks/spare.png: this mask was not used" in lines
    assert lines[-2:] == ["filling 8/8", "wrote 5 of 10 photos to out"]


def test_a_folder_goes_on_past_a_result_that_cannot_be_written(run):
    for name in "abc":
        put(f"photos/{name}.png")
    Path("out/b.png").mkdir(parents=True)
    lines = run("fill photos mask.png -o out", status=1)
    assert [line.split(" (")[0] for line in lines if "error" in line] == ["error: out/b.png: cannot be written"]
    assert lines[-1] == "wrote 2 of 3 photos to out"
    assert names("out") == ["a.png", "b.png", "c.png"]


def test_one_mask_serves_a_folder_that_holds_it(run):
    put("other.jpg")
    run("fill . mask.png -o out --format jpg --quality 50")
    assert names("out") == ["other.jpg", "photo.jpg"]


def test_photos_and_masks_may_share_a_folder(run):
    put("both/a.png")
    put("both/a_mask.png", HOLE)
    run("fill both both -o out")
    assert names("out") == ["a.png"]


@pytest.mark.parametrize("masks", ["set", "masks"])
def test_each_of_lamas_numbered_masks_gets_a_result_of_its_name(run, masks):
    holes = {"a_mask000": HOLE, "a_mask001": np.roll(HOLE, 9), "a_crop000_mask000": np.roll(HOLE, 18)}
    for name, hole in (holes | {"with_mask12_mask": HOLE}).items():
        put(f"{masks}/{name}.png", hole)
    for name in ("a", "a_crop000", "with_mask12"):
        put(f"set/{name}.png")
    assert run(f"fill set {masks} -o out")[-1] == "wrote 4 of 4 results to out"
    for name, hole in (holes | {"with_mask12": HOLE}).items():
        assert np.array_equal(Image.open(f"out/{name}.png"), small_model().fill(PHOTO, hole))
    run(f"fill set/a.png {masks} -o one/ --format webp")
    assert names("one") == ["a_mask000.webp", "a_mask001.webp"]
    run(f"fill set/a.png {masks} -o lossless/")
    for name in ("a_mask000", "a_mask001"):
        assert np.array_equal(Image.open(f"lossless/{name}.png"), small_model().fill(PHOTO, holes[name]))
    assert "has 2 masks" in run(f"fill set/a.png {masks} -o one.png", status=1)[0]
    assert run(f"fill set/a_crop000.png {masks} -o one.png") == []


def test_a_photo_named_like_a_numbered_mask_keeps_the_mask_of_its_name(run):
    for name in ("face", "face_mask01"):
        put(f"photos/{name}.jpg"), put(f"masks/{name}.png", HOLE)
    assert run("fill photos masks -o out")[-1] == "wrote 2 of 2 photos to out"


def test_a_folder_run_replaces_only_its_own_results(run):
    put("card/a.png"), put("card/b.png"), put("Pictures/b.png", ~PHOTO)
    mine = Path("Pictures/b.png").read_bytes()
    for source in ("card", "card/b.png"):
        (line,) = run(f"fill {source} mask.png -o Pictures --model no-such-model", status=1)
        assert "Pictures/b.png" in line and "--overwrite" in line
    assert os.listdir("Pictures") == ["b.png"] and Path("Pictures/b.png").read_bytes() == mine  # noqa: PTH208
    run("fill card mask.png -o Pictures --overwrite")
    Path("Pictures").rename("moved")
    run("fill card mask.png -o moved --seed 1")
    assert np.array_equal(Image.open("moved/b.png"), small_model().fill(PHOTO, HOLE, seed=1))
    put("moved/a.png", ~PHOTO)
    assert "moved/a.png" in run("fill card mask.png -o moved", status=1)[0]
    assert run("fill photo.png mask.png -o moved/a.png") == []
    assert "overwrite a photo" in run("fill card mask.png -o card --overwrite", status=1)[0]


def test_heic_and_avif_are_read_and_written(run):
    put("phone/a.heic", format="HEIF"), put("phone/b.avif")
    for options, formats in {
        "": ["HEIF", "AVIF"],
        "--format heic": ["HEIF"] * 2,
        "--format avif": ["AVIF"] * 2,
    }.items():
        run(f"fill phone mask.png -o out{options[-4:]} {options}")
        assert [Image.open(path).format for path in sorted(Path(f"out{options[-4:]}").glob("[ab].*"))] == formats


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("missing.png mask.png -o out.png", "missing.png: No such file"),
        ("m.safetensors mask.png -o out.png", "not an image"),
        ("photo.png mask.png -o out.xyz", "must end in"),
        ("photo.png mask.png -o out.png --quality 80", "lossless"),
        ("photo.png mask.png -o out.png --format jpg", "different formats"),
        ("photo.png mask.png -o out.png --grow 99", "whole photo"),
        ("photo.png mask.png -o out.png --model photo.png", "not a readable model"),
        ("mask.png photo.png -o out.png", "looks like a photo"),
        ("photo.png mask.png -o photo.png", "overwrite"),
        ("photo.png mask.png -o new/../mask.png", "overwrite"),
        ("photo.png mask.png -o mask.png/out.png", "cannot be written"),
        ("photos mask.png -o link", "overwrite"),
        ("photos mask.png -o out --format png", "both be written"),
        ("photos mask.png -o photo.png", "needs a folder"),
        ("photos empty -o out", "no photo has a mask"),
        ("empty mask.png -o out", "holds no photos"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(run, command, message):
    put("photos/a.png")
    put("photos/a.jpg")
    Path("empty").mkdir()
    Path("link").symlink_to("photos")

    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = files()
    (line,) = run(f"fill {command}", status=1)
    assert message in line
    assert files() == before


@pytest.mark.parametrize(
    ("hole", "message"),
    [(HOLE & False, "is empty"), (~HOLE, "--invert-mask"), (box(HOLE.shape, 5, 35, 5, 40), "upscaled")],
)
def test_what_may_surprise_is_said(run, hole, message):
    put("mask.png", hole)
    lines = run("fill photo.png mask.png -o out.png")
    assert any(message in line for line in lines)


def test_doctor_says_how_to_get_what_is_missing(cli, monkeypatch):
    needs = ["numpy>=1", 'pillow; extra == "have"', 'no-such-package>=1; extra == "want"', 'ruff; extra == "dev"']
    monkeypatch.setattr("importlib.metadata.requires", lambda name: needs)
    lines = cli("doctor").out.splitlines()
    report = {name: finding.strip() for name, finding in (line.split("  ", 1) for line in lines)}
    assert report.keys() >= {"PyTorch", "GPU", "CPU kernels", "bundled model"}
    assert report["extra have"] == "installed"
    assert report["extra want"] == 'incomplete; run: pip install "no-such-package>=1"'


def imported_by(arguments, status=0):
    return python("-X", "importtime", "-m", "fastfill", *arguments.split(), status=status).stderr.split()


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("--help", 0),
        ("fill --help", 0),
        ("fill photo.png m.safetensors -o out.png", 1),
        ("edit remove photo.png --class dog -o photo.png", 1),
    ],
)
def test_help_and_refusals_do_not_wait_for_torch(run, arguments, status):
    imported = imported_by(arguments, status)
    assert "fastfill.cli" in imported
    assert "torch" not in imported


def test_a_fill_does_not_wait_for_the_compiler(run):
    imported = imported_by("fill photo.png mask.png -o out.png --model m.safetensors --device cpu")
    assert Path("out.png").exists()
    # Each doubles the start-up time. Drawing random weights on the "meta" device is enough to import them.
    assert not {"torch._dynamo", "sympy"}.intersection(imported)
    assert "rich.progress" not in imported


@pytest.mark.parametrize("cores", [2, 4])
def test_photos_filled_together_get_the_results_that_they_would_alone(run, cores):
    threads = torch.get_num_threads()
    photos = [np.roll(PHOTO, shift, 0) for shift in range(20)]
    for number, photo in enumerate(photos):
        put(f"photos/{number}.png", photo)
    torch.set_num_threads(cores)
    try:
        run("fill photos mask.png -o out")
        assert torch.get_num_threads() == cores
    finally:
        torch.set_num_threads(threads)
    for number, photo in enumerate(photos):
        assert np.array_equal(Image.open(f"out/{number}.png"), small_model().fill(photo, HOLE))
