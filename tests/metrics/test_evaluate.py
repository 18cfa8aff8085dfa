import json
import pickle
import shutil
import sys
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from commands import python
from PIL import Image
from sample_datasets import write_panoptic, write_photos
from tiny_networks import save_vit

import fastfill
from fastfill.data.datasets import Dataset
from fastfill.data.loader import batches
from fastfill.data.plan import DataConfig
from fastfill.io.guides import KINDS
from fastfill.metrics import EvaluateConfig, evaluate
from fastfill.metrics.cases import Cases, filler
from fastfill.metrics.tally import SetScores
from fastfill.models.config import GeneratorConfig
from fastfill.models.file import save_model
from fastfill.models.generator import Generator


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluate")
    save_vit(root / "vit")
    write_photos(root / "photos", 8)
    write_panoptic(root / "coco", 2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = GeneratorConfig(32, (8, 8), (4, 4), code=8, latent=4, mapping_layers=1, embedding=2)
        save_model(Generator(config), root / "model.safetensors")
    return root


@pytest.fixture
def run(home, cli, monkeypatch):
    """Runs `fastfill evaluate` in `home`."""
    monkeypatch.chdir(home)
    return partial(cli, "evaluate --size 32 --distance-network vit --device cpu")


def scores(said):
    return {(score["masks"], score["metric"]): score for score in json.loads(said.out)["scores"]}


def test_a_table_explains_what_it_cannot_give(run, tmp_path):
    said = run("photos", "--model", "model.safetensors", "--limit", 2, "--sheet", tmp_path / "sheet.png")
    rows = {line.split()[0]: line.split()[1:] for line in said.out.splitlines()[2:8]}
    assert rows["masks"] == ["comodgan", "object", "brush"]
    assert rows["photos"] == ["2"] * 3
    assert rows["FID"] == rows["U-IDS"] == rows["P-IDS"] == ["n/a"] * 3
    assert "FID: needs at least 2,049 photos for 2,048 features, and there are 2\n" in said.out
    assert "U-IDS, P-IDS: needs at least 4,096 photos" in said.out
    assert "Scoring 1/2" in said
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    case = next(iter(Cases(Dataset.open("photos"), size=32)))[0]
    hole, fill, photo = (sheet[28:60, 36 * column :][:, :32] for column in range(3))
    assert np.array_equal(photo, case.photo)
    assert np.array_equal((hole == (255, 0, 255)).all(2), case.hole)
    assert np.array_equal(fill[~case.hole], photo[~case.hole])


def test_scores_are_seeded_and_name_their_network(run):
    command = ("photos", "--model", "model.safetensors", "--json", "--features", "vit", "--masks", "object")
    first = scores(run(*command))
    assert [metric for _, metric in first][:3] == ["FID (vit)", "U-IDS (vit)", "P-IDS (vit)"]
    assert all(score["samples"] == 8 and np.isfinite(score["value"]) for score in first.values())
    assert first["object", "FID (vit)"]["value"] > 0
    assert first == scores(run(*command))
    assert first != scores(run(*command, "--seed", 1))


def test_another_tools_fills(run, tmp_path):
    """The tool here is Telea's method; it renames its files and darkens what lies outside the hole."""
    options = ("photos", "--masks", "brush", "--limit", 3)
    run(*options, "--export", tmp_path / "cases")
    (fills := tmp_path / "fills").mkdir()
    expected = []
    for (case,) in Cases(Dataset.open("photos"), ["brush"], size=32, limit=3):
        image, mask = (np.array(Image.open(tmp_path / "cases" / k / f"{case.name}.png")) for k in ("images", "masks"))
        assert not image[mask > 0].any()
        fill = cv2.inpaint(image, mask, 3, cv2.INPAINT_TELEA)
        expected.append(cv2.PSNR(fill[mask > 0], case.photo[mask > 0]))
        fill[mask == 0] //= 2
        Image.fromarray(fill).save(last := fills / f"out_{case.name}_mask.png")
    psnr = scores(run(*options, "--fills", fills, "--json"))["brush", "PSNR"]
    assert psnr["value"] == pytest.approx(np.mean(expected), abs=1e-3)
    assert psnr["standard_error"] == pytest.approx(np.std(expected, ddof=1) / 3**0.5, abs=1e-3)

    assert "has no fill named" in run(*options, "--fills", fills, "--seed", 1, status=1)
    Image.new("RGB", (64, 64)).save(last)
    assert "is 64x64" in run(*options, "--fills", fills, status=1)
    last.write_bytes(b"")
    assert "cannot read the fill" in run(*options, "--fills", fills, status=1)
    assert "fill the same case" in run(*options, "--fills", tmp_path, status=1)


def test_an_export_replaces_only_its_own_files(run, tmp_path):
    write_photos(tmp_path / "phone", 1, ".heic"), write_photos(tmp_path / "phone", 1, ".avif")
    command = (tmp_path / "phone", "--masks", "brush", "--export", tmp_path / "cases")
    run(*command), run(*command)
    first, filled = sorted((tmp_path / "cases/images").glob("*.png"))
    first.unlink(), filled.write_text("a tool filled this in place")
    assert filled.name in run(*command, status=1) and not first.exists() and filled.stat().st_size == 27
    run(*command, "--overwrite")
    assert Image.open(filled).size == (32, 32)


def test_the_true_photos_score_perfectly(run, tmp_path):
    for (case,) in Cases(Dataset.open("photos"), ["comodgan"], size=32):
        Image.fromarray(case.photo).save(tmp_path / f"{case.name}.png")
    found = scores(run("photos", "--masks", "comodgan", "--fills", tmp_path, "--features", "vit", "--json"))
    values = {metric: score["value"] for (_, metric), score in found.items() if metric != "P-IDS (vit)"}  # all ties
    expected = {"FID (vit)": 0, "U-IDS (vit)": 0.5, "hole distance": 0, "texture": 1, "PSNR": 100}
    assert values == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_guide_is_the_one_that_training_gives(tmp_path, kind):
    write_panoptic(tmp_path, 1)
    for folder in ("images", "panoptic"):
        Image.open(tmp_path / folder / "0.png").crop((0, 0, 64, 64)).save(tmp_path / folder / "0.png")
    dataset = Dataset.open(tmp_path)
    ((case,),) = Cases(dataset, ["brush"], size=48, guide=kind)
    trained = next(batches(dataset, DataConfig(48, guides={kind: 1}, crop=(1, 1), flip=False), batch=1)).guide[0]
    assert (case.guide.kind if case.guide else "none") == kind
    given = case.guide.planes() if case.guide else np.zeros((3, 48, 48))
    assert np.array_equal(given[:2], trained[:2])
    assert np.mean(given[2] != trained[2].numpy()) < 0.03  # a user's lines are thinned


def test_guides_reach_the_model_and_leave_the_holes(run):
    command = ("coco", "--model", "model.safetensors", "--json", "--masks", "brush")
    plain, guided = (scores(run(*command, "--guide", kind))["brush", "PSNR"] for kind in ("none", "panoptic"))
    assert plain["hole_share"] == guided["hole_share"]
    assert plain["value"] != guided["value"]


def test_a_model_never_sees_inside_the_hole(home):
    class Copier:
        def fill(self, image, mask, guide, seed):
            return image

    case = next(iter(Cases(Dataset.open(home / "photos"), size=32)))[0]
    assert not filler(Copier())(case)[case.hole].any()


def test_an_unreadable_photo_is_named_and_moves_no_other_hole(run, home, tmp_path):
    shutil.copytree(home / "photos", tmp_path / "photos")
    (tmp_path / "photos" / "1.jpg").write_text("not a photo")
    clean, spoiled = (list(Cases(Dataset.open(root / "photos"), ["object"], size=32)) for root in (home, tmp_path))
    assert np.array_equal([c.hole for (c,) in clean[:1] + clean[2:]], [c.hole for (c,) in spoiled])
    report = json.loads(run(tmp_path / "photos", "--model", "model.safetensors", "--masks", "brush", "--json").out)
    assert report["skipped"] == {str(tmp_path / "photos" / "1.jpg"): "not an image"}
    assert {score["samples"] for score in report["scores"]} == {7}


def test_without_inception_no_other_network_stands_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    for _, value, reason in SetScores("inception-2015-12-05", 5000, "cpu")([{}] * 5000):
        assert value is None
        assert "torch_fidelity is not installed; for the fid extra run: pip install" in reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "does not exist"),
        ("photos --masks blobs", "'blobs' is not one of comodgan"),
        ("photos --guide semantic", "needs labels"),
        ("photos --model missing.safetensors", "no such model"),
        ("photos --model m --fills f", "only one of"),
        ("photos --export out --json", "scores nothing"),
        ("photos --sheet sheet.pdf", ".png or .jpg"),
        ("photos --sheet photos/0.jpg", "among the images"),
        ("coco --sheet coco/panoptic/0.png", "among the images"),
        ("photos --export photos/out", "among the images"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, message):
    said = run(*arguments.split(), status=1)
    assert (said.out, said.count("\n")) == ("", 1)
    assert message in said


def test_bad_settings_do_not_wait_for_pytorch():
    script = "import atexit, sys, fastfill.cli; atexit.register(lambda: print(*sys.modules)); fastfill.cli.main()"
    done = python("-c", script, "evaluate", "photos", "--model", "m", "--fills", "f", status=1)
    assert "only one of --model" in done.stderr and "torch" not in done.stdout.split()


@pytest.mark.parametrize("settings", [{"sise": 32}, {"size": 8}, {"limit": 0}, {"seed": 0.5}, {"masks": []}])
def test_the_function_names_a_bad_setting(settings):
    with pytest.raises(fastfill.InputError, match=next(iter(settings))):
        evaluate("photos", **settings)


def test_the_function_gives_the_commands_report_silently(run, capsys):
    config, events = EvaluateConfig(size=32, limit=2, distance_network="vit"), []
    named = evaluate("photos", "model.safetensors", config, device="cpu", masks=["brush"], progress=events.append)
    loaded = evaluate(["photos"], fastfill.load("model.safetensors", "cpu"), named.config, device="cpu")
    assert capsys.readouterr() == ("", "")
    assert [(event.done, event.total) for event in events if event.task] == [(0, 2), (1, 2), (2, 2)]
    assert loaded.scores == named.scores and named.score("PSNR", "brush").samples == 2
    command = ("photos", "--model", "model.safetensors", "--limit", 2, "--masks", "brush")
    assert json.loads(run(*command, "--json").out) == named.as_dict()


ON_RANKS = """
import os, pickle, sys, torch, fastfill
from fastfill.metrics import evaluate
photos, out = sys.argv[1:]
rank, events = int(os.environ["RANK"]), []
settings = dict(size=32, features="vit", distance_network="vit", device="cpu")
model = fastfill.load("model.safetensors", "cpu")
results = {}
for name, distributed in [("together", True), (f"alone-{rank}", False)]:
    evaluate(photos, export=f"{out}/{name}", distributed=distributed, **settings)
    sheet = f"{out}/{name}/sheet.png"
    results[distributed] = evaluate(photos, model, sheet=sheet, distributed=distributed, **settings)
evaluate(photos, model, limit=1, progress=events.append, **settings)  # one rank has no image
with torch.no_grad():
    next(model.runtime.generator.parameters()).add_(rank)
other = evaluate(photos, model, limit=2, **settings)
with open(f"{out}/{rank}.pickle", "wb") as file:
    pickle.dump((results[True], results[False], events, other), file)
"""


def test_two_ranks_give_what_one_process_does(home, tmp_path):
    write_photos(photos := tmp_path / "photos", 10)
    for name in ("1.jpg", "4.jpg"):  # one for each rank
        (photos / name).write_text("not a photo")
    (tmp_path / "script.py").write_text(ON_RANKS)
    python(tmp_path / "script.py", photos, tmp_path, ranks=2, cwd=home)
    for rank in (0, 1):
        together, alone, events, other = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        assert json.dumps(together.as_dict()) == json.dumps(alone.as_dict())
        assert len(together.skipped) == 2 and all(score.value is not None for score in together.scores)
        assert together.leads == bool(events) == (rank == 0)
        assert other.leads, "ranks that hold different models each work alone"
    together, alone = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.png")}
        for folder in (tmp_path / "together", tmp_path / "alone-0")
    )
    assert together == alone and len(together) == 8 * 3 * 2 + 1
