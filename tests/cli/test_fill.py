import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fill_helpers import box, noise, small_model
from PIL import Image

import fastfill
from fastfill.cli import main
from fastfill.io.ledger import LEDGER
from fastfill.io.masks import grow_hole

ROOT = Path(__file__).parents[2]
PHOTO, HOLE = noise(40, 56, 3), box((40, 56), 10, 18, 20, 30)


def put(path, pixels=PHOTO, **options):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.name != LEDGER)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with a photo and a mask, and returns its exit status and its lines."""
    monkeypatch.chdir(tmp_path)
    small_model().save("m.safetensors")
    put("photo.png")
    put("mask.png", HOLE)

    def run(command):
        model = " --model m.safetensors --device cpu" if command.startswith("fill") and "--model" not in command else ""
        monkeypatch.setattr(sys, "argv", ["fastfill", *(command + model).split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr()).splitlines()

    return run


def test_the_command_gives_what_python_gives(run):
    put("keep.png", ~HOLE)
    assert run("fill photo.png keep.png -o new/out.png --invert-mask --grow 2 --seed 3") == (0, [])
    assert np.array_equal(Image.open("new/out.png"), small_model().fill(PHOTO, grow_hole(HOLE, 2), seed=3))


def test_a_trailing_slash_names_a_folder(run):
    assert run("fill photo.png mask.png -o new/") == (0, [])
    assert names("new") == ["photo.png"]


def test_the_example_fills(run):
    put("photo.png", np.asarray(Image.open(ROOT / "examples/photo.jpg"))[::4, ::4])
    put("mask.png", np.asarray(Image.open(ROOT / "examples/mask.png"))[::4, ::4])
    assert run("fill photo.png mask.png -o out.jpg")[0] == 0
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
    status, lines = run("fill photos masks -o out")
    assert status == 1
    formats = {name: Image.open(f"out/{name}").format for name in names("out")}
    assert formats == {"a.JPG": "JPEG", "b.v2.png": "PNG", "[red]c.png": "PNG", "d.webp": "WEBP", "misnamed.jpg": "PNG"}
    assert np.array_equal(Image.open("out/d.webp"), small_model().fill(PHOTO, HOLE))
    failed = {Path(line.split(": ")[1]).stem for line in lines if line.startswith("error: ")}
    assert failed == {"broken", "phone", "lonely", "small", "twice"}
    assert "masks/spare.png: this mask was not used" in lines
    assert lines[-2:] == ["8/8", "wrote 5 of 10 photos to out"]


def test_a_folder_goes_on_past_a_result_that_cannot_be_written(run):
    for name in "abc":
        put(f"photos/{name}.png")
    Path("out/b.png").mkdir(parents=True)
    status, lines = run("fill photos mask.png -o out")
    assert status == 1
    assert [line.split(" (")[0] for line in lines if "error" in line] == ["error: out/b.png: cannot be written"]
    assert lines[-1] == "wrote 2 of 3 photos to out"
    assert names("out") == ["a.png", "b.png", "c.png"]


def test_one_mask_serves_a_folder_that_holds_it(run):
    put("other.jpg")
    assert run("fill . mask.png -o out --format jpg --quality 50")[0] == 0
    assert names("out") == ["other.jpg", "photo.jpg"]


def test_photos_and_masks_may_share_a_folder(run):
    put("both/a.png")
    put("both/a_mask.png", HOLE)
    assert run("fill both both -o out")[0] == 0
    assert names("out") == ["a.png"]


@pytest.mark.parametrize("masks", ["set", "masks"])
def test_each_of_lamas_numbered_masks_gets_a_result_of_its_name(run, masks):
    holes = {"a_mask000": HOLE, "a_mask001": np.roll(HOLE, 9), "a_crop000_mask000": np.roll(HOLE, 18)}
    for name, hole in (holes | {"with_mask12_mask": HOLE}).items():
        put(f"{masks}/{name}.png", hole)
    for name in ("a", "a_crop000", "with_mask12"):
        put(f"set/{name}.png")
    assert run(f"fill set {masks} -o out")[1][-1] == "wrote 4 of 4 results to out"
    for name, hole in (holes | {"with_mask12": HOLE}).items():
        assert np.array_equal(Image.open(f"out/{name}.png"), small_model().fill(PHOTO, hole))
    assert run(f"fill set/a.png {masks} -o one/ --format webp")[0] == 0
    assert names("one") == ["a_mask000.webp", "a_mask001.webp"]
    assert "has 2 masks" in run(f"fill set/a.png {masks} -o one.png")[1][0]
    assert run(f"fill set/a_crop000.png {masks} -o one.png") == (0, [])


def test_a_photo_named_like_a_numbered_mask_keeps_the_mask_of_its_name(run):
    for name in ("face", "face_mask01"):
        put(f"photos/{name}.jpg"), put(f"masks/{name}.png", HOLE)
    assert run("fill photos masks -o out")[1][-1] == "wrote 2 of 2 photos to out"


def test_a_folder_run_replaces_only_its_own_results(run):
    put("card/a.png"), put("card/b.png"), put("Pictures/b.png", ~PHOTO)
    mine = Path("Pictures/b.png").read_bytes()
    for source in ("card", "card/b.png"):
        status, (line,) = run(f"fill {source} mask.png -o Pictures --model no-such-model")
        assert status == 1 and "Pictures/b.png" in line and "--overwrite" in line
    assert os.listdir("Pictures") == ["b.png"] and Path("Pictures/b.png").read_bytes() == mine  # noqa: PTH208
    assert run("fill card mask.png -o Pictures --overwrite")[0] == 0
    Path("Pictures").rename("moved")
    assert run("fill card mask.png -o moved --seed 1")[0] == 0
    assert np.array_equal(Image.open("moved/b.png"), small_model().fill(PHOTO, HOLE, seed=1))
    put("moved/a.png", ~PHOTO)
    assert "moved/a.png" in run("fill card mask.png -o moved")[1][0]
    assert run("fill photo.png mask.png -o moved/a.png") == (0, [])
    assert "overwrite a photo" in run("fill card mask.png -o card --overwrite")[1][0]


def test_heic_and_avif_are_read_and_written(run):
    put("phone/a.heic", format="HEIF"), put("phone/b.avif")
    for options, formats in {
        "": ["HEIF", "AVIF"],
        "--format heic": ["HEIF"] * 2,
        "--format avif": ["AVIF"] * 2,
    }.items():
        assert run(f"fill phone mask.png -o out{options[-4:]} {options}")[0] == 0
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
    status, (line,) = run(f"fill {command}")
    assert status == 1
    assert message in line
    assert files() == before


@pytest.mark.parametrize(
    ("hole", "message"),
    [(HOLE & False, "is empty"), (~HOLE, "--invert-mask"), (box(HOLE.shape, 5, 35, 5, 40), "upscaled")],
)
def test_what_may_surprise_is_said(run, hole, message):
    put("mask.png", hole)
    status, lines = run("fill photo.png mask.png -o out.png")
    assert status == 0
    assert any(message in line for line in lines)


def test_doctor_says_how_to_get_what_is_missing(run, monkeypatch):
    needs = ["numpy>=1", 'pillow; extra == "have"', 'no-such-package>=1; extra == "want"', 'ruff; extra == "dev"']
    monkeypatch.setattr("importlib.metadata.requires", lambda name: needs)
    status, lines = run("doctor")
    report = {name: finding.strip() for name, finding in (line.split("  ", 1) for line in lines)}
    assert status == 0
    assert report.keys() >= {"PyTorch", "GPU", "CPU kernels", "bundled model"}
    assert report["extra have"] == "installed"
    assert report["extra want"] == 'incomplete; run: pip install "no-such-package>=1"'


def imported_by(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "fastfill", *arguments.split()]
    environment = os.environ | {"PYTHONPATH": str(Path(fastfill.__file__).parents[1])}
    return subprocess.run(command, env=environment, capture_output=True, text=True).stderr.split()


@pytest.mark.parametrize("arguments", ["--help", "fill --help", "fill photo.png m.safetensors -o out.png"])
def test_help_and_refusals_do_not_wait_for_torch(run, arguments):
    imported = imported_by(arguments)
    assert "fastfill.cli" in imported
    assert "torch" not in imported


def test_a_fill_does_not_wait_for_the_compiler(run):
    imported = imported_by("fill photo.png mask.png -o out.png --model m.safetensors --device cpu")
    assert Path("out.png").exists()
    # Each doubles the start-up time. Drawing random weights on the "meta" device is enough to import them.
    assert not {"torch._dynamo", "sympy"}.intersection(imported)


@pytest.mark.parametrize("cores", [2, 4])
def test_photos_filled_together_get_the_results_that_they_would_alone(run, cores):
    threads = torch.get_num_threads()
    photos = [np.roll(PHOTO, shift, 0) for shift in range(20)]
    for number, photo in enumerate(photos):
        put(f"photos/{number}.png", photo)
    torch.set_num_threads(cores)
    try:
        assert run("fill photos mask.png -o out")[0] == 0
        assert torch.get_num_threads() == cores
    finally:
        torch.set_num_threads(threads)
    for number, photo in enumerate(photos):
        assert np.array_equal(Image.open(f"out/{number}.png"), small_model().fill(photo, HOLE))
