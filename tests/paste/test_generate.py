import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from fill_helpers import box, noise, small_model
from hypothesis import given
from hypothesis import strategies as st
from paste_helpers import COLOURS, contents, photo_of, put, shape_of, write_coco, write_sources
from PIL import Image
from pycocotools import mask as coder
from pycocotools.coco import COCO
from sample_datasets import write_panoptic
from tiny_networks import save_resnet

from fastfill import InputError
from fastfill.data.datasets.yolo import polygon
from fastfill.models.file import load_model
from fastfill.paste import PasteConfig, PasteDataset, fine_tuning, fingerprints, generate
from fastfill.paste.labelled_images import LabelledImages

USUAL = "--objects objects --backgrounds backgrounds --size 64x48 --model m.safetensors --device cpu --workers 0"


@pytest.fixture
def run(tmp_path, monkeypatch, cli):
    """Runs the command beside some sources, checks its exit status, and returns what it said."""
    monkeypatch.chdir(write_sources(tmp_path))
    small_model().save("m.safetensors")

    def run(options, status=0, usual=USUAL):
        return cli(f"paste {usual} {options}", status=status)

    return run


def test_coco_files_hold_the_datasets_scenes(run):
    run("--count 2 --blend none,inpaint --image-format png --distractors distractors --seed 5 -o out")
    config = PasteConfig(seed=5, size=(64, 48), blend=("none", "inpaint"))
    dataset = PasteDataset("objects", "backgrounds", 2, config, distractors="distractors", model="m.safetensors")
    coco = COCO("out/instances.json")
    assert {each["name"]: key for key, each in coco.cats.items()} == {"bar": 1, "ring": 2}
    for (key, entry), (image, target) in zip(coco.imgs.items(), dataset, strict=True):
        assert np.array_equal(Image.open(f"out/images/{entry['file_name']}"), image.permute(1, 2, 0))
        assert np.array_equal(Image.open(f"out/ignore/{entry['file_name']}"), 255 * target["ignore"])
        labels = coco.imgToAnns[key]
        assert labels and np.array_equal([coco.annToMask(each) for each in labels], target["masks"])
        assert [each["category_id"] for each in labels] == target["labels"].tolist()
        for each in labels:
            assert each["bbox"] == coder.toBbox(each["segmentation"]).tolist()
            assert each["area"] == coder.area(each["segmentation"])
    assert Image.open("out/preview.jpg").width > 1000


@pytest.mark.parametrize("format", ["yolo", "yolo-seg"])
def test_yolo_files_agree_with_coco(run, format):
    Path("objects/bar").rename('objects/no: "é" #1')
    run(f"--count 3 --blend none --blend box --format {format} -o out")
    coco, data = COCO("out/instances.json"), yaml.safe_load(Path("out/data.yaml").read_text("utf-8"))
    assert data["names"] == {0: 'no: "é" #1', 1: "ring"}
    train, val = (Path("out", data[split]).read_text().split() for split in ("train", "val"))
    assert val == ["./images/000002_none.jpg", "./images/000002_box.jpg"]
    for name, key in zip(train + val, coco.imgs, strict=True):
        rows = Path("out", name.replace("images", "labels")).with_suffix(".txt").read_text().splitlines()
        for row, label in zip(rows, coco.imgToAnns[key], strict=True):
            number, *values = map(float, row.split())
            points = np.reshape(values, (-1, 2)) * (64, 48)
            assert data["names"][number] == coco.cats[label["category_id"]]["name"]
            if format == "yolo":
                assert np.allclose([*points[0] - points[1] / 2, *points[1]], label["bbox"], atol=1e-3)
            else:
                (runs,) = coder.frPyObjects([points.round(2).ravel().tolist()], 48, 64)
                assert np.array_equal(coder.decode(runs), coco.annToMask(label))


@given(st.integers(0, 9999))
def test_one_polygon_holds_every_piece_and_hole(seed):
    mask = noise(7, 9, seed=seed) <= seed % 256
    mask[3, 4] = True
    (runs,) = coder.frPyObjects([polygon(mask).ravel().tolist()], 7, 9)
    assert np.array_equal(coder.decode(runs), mask)


def test_workers_shards_resuming_and_saved_settings_all_give_the_same_files(run):
    options = "--format yolo --seed 3 --per-scene 1 2"
    run(f"{options} --count 5 -o whole")
    expected = contents("whole")

    run(f"{options} --count 5 --workers 2 -o workers")
    run("--settings whole/paste.json -o again", usual="--device cpu")
    Path("typo.json").write_text(Path("whole/paste.json").read_text().replace('"rotation"', '"rotaton"'))
    assert "'rotaton'" in run("--settings typo.json -o typo", status=2, usual="--device cpu")

    assert "3 images are not here yet" in run(f"{options} --count 5 --shard 2/2 -o second")
    run(f"{options} --count 5 --shard 1/2 -o merged")
    assert not Path("merged/instances.json").exists()
    shutil.copytree("second", "merged", dirs_exist_ok=True)
    assert "wrote" not in run(f"{options} --count 5 -o merged")

    run(f"{options} --count 4 -o resumed")
    journal = Path("resumed/journal/1-of-1.jsonl")
    journal.write_bytes(journal.read_bytes()[:-40])
    Path("resumed/images/000001.jpg").rename(f"resumed/images/.{'0' * 32}.partial")
    assert "wrote 3 images" in run(f"{options} --count 5 -o resumed")

    for folder in ("workers", "again", "merged", "resumed"):
        assert contents(folder) == expected, folder


def test_python_and_the_command_resume_each_others_folders(run, capsys):
    options, events = "--rotation 20 --category ring --category bar --blend inpaint,none", []
    given = {"rotation": 20, "category": ["ring", "bar"], "blend": ("none", "inpaint"), "model": Path("m.safetensors")}

    def call(count, out):
        config = PasteConfig(size=(64, 48))
        return generate(Path("objects"), "backgrounds", count, out, config, workers=0, progress=events.append, **given)

    run(f"{options} --count 1 -o first")
    result = call(np.int64(3), "first")
    assert (result.folder, result.images, result.written, result.missing) == (Path("first"), 6, 4, 0)
    assert result.counts == json.loads(Path("first/instances.json").read_text())["info"]["counts"]
    assert [(event.done, event.total) for event in events if event.task] == [(done, 4) for done in range(5)]
    call(1, "second")
    assert capsys.readouterr() == ("", "")
    assert "2 of 6 images are there already" in run(f"{options} --count 3 -o second")
    generate(out="again", workers=0, **json.loads(Path("first/paste.json").read_text())["settings"])
    assert contents("first") == contents("second") == contents("again")


def test_python_refuses_unknown_and_misplaced_settings(run):
    for settings, cause in ({"rotaton": 3}, "unknown setting rotaton"), ({"gap": "2"}, "`gap` must be a whole number"):
        with pytest.raises(InputError, match=cause):
            generate("objects", "backgrounds", 1, "out", **settings)
    with pytest.raises(InputError, match="`fine_tune` needs an output folder"):
        PasteDataset("objects", "backgrounds", 1, PasteConfig(fine_tune=1))


def test_a_folder_is_never_mixed_with_another_run(run):
    run("--count 2 -o out")
    before = contents("out")
    assert "seed was 0 and is now 1" in run("--count 2 --seed 1 -o out", 1)
    assert "more scenes than --count" in run("--count 1 -o out", 1)
    assert "fingerprint of the model" in run("--count 2 -o out", 1, USUAL.replace("--model m.safetensors", ""))
    put("backgrounds/more.png", noise(48, 64, 3))
    assert "fingerprint of the backgrounds" in run("--count 2 -o out", 1)
    assert contents("out") == before


def flip_a_bit(path):
    data = bytearray(Path(path).read_bytes())
    data[-20] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize("edited", ["cups/a.bmp", "cups/a_mask.bmp", "coco/images", "coco/panoptic", "ids"])
def test_sources_may_move_but_not_change_at_the_same_size(run, edited):
    put("old/cups/a.bmp", photo_of("ring")), put("old/cups/a_mask.bmp", shape_of("ring"))
    write_panoptic(Path("old/coco"), 3)
    write_coco(Path("old/ids"), [noise(48, 64, 3)], [(0, 3, {"bbox": [2, 2, 20, 20]})], {3: "cat"})
    options = "--objects {0}/cups --backgrounds {0}/ids --distractors {0}/coco --blend none -o out"
    run(f"{options.format('old')} --count 1")
    shutil.copytree("old", "new", copy_function=shutil.copyfile)
    assert "1 of 2 images are there" in run(f"{options.format('new')} --count 2")
    if edited == "ids":
        write_coco(Path("new/ids"), [noise(48, 64, 3)], [(0, 4, {"bbox": [2, 2, 20, 20]})], {4: "cat"})
    else:
        flip_a_bit(max(path.iterdir()) if (path := Path("new", edited)).is_dir() else path)
    assert "fingerprint of the contents of" in run(f"{options.format('new')} --count 3", 1)


def test_sources_are_read_again_only_if_a_file_may_have_changed(run, monkeypatch):
    read, digest_of, options = [], fingerprints.digest_of, "--count 1 --blend none -o out"
    monkeypatch.setattr(fingerprints, "digest_of", lambda path: read.append(path) or digest_of(path))
    put(path := Path("backgrounds/b.bmp"), noise(48, 64, 3))
    for settle_seconds, files in (3600, 4), (0, 4), (0, 0):  # the first run finds the files too new to be trusted
        monkeypatch.setattr(fingerprints, "SETTLE_SECONDS", settle_seconds)
        read.clear()
        run(options)
        assert len(read) == files
    status = path.stat()
    flip_a_bit(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "contents of the backgrounds" in run(options, 1) and len(read) == 2


def test_a_shard_of_other_sources_is_made_again_when_merged(run):
    run("--count 2 --blend none --shard 1/2 -o merged")
    put("backgrounds/blue.png", noise(48, 64, 3))
    run("--count 2 --blend none --shard 2/2 -o second")
    shutil.copytree("second", "merged", dirs_exist_ok=True)
    assert "wrote 1 images" in run("--count 2 --blend none -o merged")
    run("--count 2 --blend none -o whole")
    assert contents("merged") == contents("whole")


def test_labels_that_the_user_corrected_stay(run):
    run("--count 1 --blend none -o out")
    Path("out/instances.json").write_text("corrected")
    before = contents("out")
    assert "overwrite out/instances.json" in run("--count 2 --blend none -o out", 1) and contents("out") == before
    run("--count 2 --blend none -o out --overwrite")
    assert len(COCO("out/instances.json").imgs) == 2


def test_numbered_masks_are_objects_and_never_backgrounds(run):
    put("cups/a.heic", photo_of("ring")), put("cups/b.avif", photo_of("ring")), put("cups/b.png", shape_of("ring"))
    put("cups/a_mask000.png", shape_of("ring")), put("cups/a_mask001.png", shape_of("bar"))
    put("backgrounds/blue_mask001.png", shape_of("bar"))
    put("backgrounds/with_mask1.heic", noise(48, 64, 3)), put("backgrounds/c.avif", noise(48, 64, 3))
    said = run("--objects cups --count 6 --blend none -o out")
    assert "found 3 objects, and 3 backgrounds" in said and "left out" not in said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-o distractors", "is not empty"),
        ("-o backgrounds/new", "is inside the backgrounds"),
        ("--objects backgrounds", "no alpha channel and no mask file"),
        ("--objects nowhere", "does not exist"),
        ("--category rng", "the nearest are ring"),
        ("--min-side 99", "under 99 px"),
        ("--blend soft", "--blend must be all, or some of"),
        ("--scale 0.5 0.2", "the lower first"),
        ("--rotation nan", "from 0 to 180"),
        ("--size 99999x64", "16 to 8192"),
        ("--size 64", "like 640x480"),
        ("--format voc", "--format must be one of"),
        ("--count 0", "--count must be"),
        ("--workers -1", "--workers must be"),
        ("--blend none --fine-tune 1", "is for the blend inpaint"),
        ("--shard 0/2", "K from 1 to N"),
        ("--model none.safetensors", "no such model file"),
        ("--fine-tune 1 --shard 1/2", "each shard would train another model"),
        ("--settings m.safetensors", "is not a paste.json"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(run, options, cause):
    *_, line = run(f"--count 1 -o out {options}", 1).splitlines()
    assert line.startswith("error: ") and cause in line and not Path("out").exists()


def test_damaged_files_are_named_once_and_others_stand_in(run):
    Path("backgrounds/cut.jpg").write_bytes(b"\xff\xd8\xff")
    put("objects/bar/small.jpg", noise(9, 9, 3))
    put("objects/bar/small.pbm", np.eye(8, dtype=bool))
    said = run("--count 8 --blend none -o out")
    assert said.count("cut.jpg") == 1 and said.count("8x8 but the upright photo is 9x9") == 1
    assert len(COCO("out/instances.json").imgs) == 8 and "skipped" not in said


def test_a_backgrounds_boxes_and_crowds_are_kept_as_what_they_are(run):
    crowd = {"segmentation": [[0, 0, 9, 0, 9, 9, 0, 9]], "iscrowd": 1}
    write_coco(Path("coco"), [noise(48, 64, 3)], [(0, 3, {"bbox": [20, 10, 8, 6]}), (0, 3, crowd)], {3: "cat"})
    assert "1 crowd labels" in run("--backgrounds coco --count 1 --per-scene 0 0 --blend none --format yolo -o out")
    coco = COCO("out/instances.json")
    boxed, crowd = coco.anns.values()
    assert (boxed["bbox"], boxed["area"], crowd["iscrowd"], crowd["area"]) == ([20, 10, 8, 6], 48, 1, 81)
    assert np.array_equal(coco.annToMask(boxed), box((48, 64), 10, 16, 20, 28))
    assert [label.kind for label in LabelledImages(Path("out")).labels(0)] == ["box", "coco"]
    assert "has boxes only" in run("--objects out --count 1 -o again", 1)
    assert len(Path("out/labels/000000.txt").read_text().splitlines()) == 1


def test_the_cut_paste_learn_dataset_is_read_from_its_root(run):
    Path("all").mkdir()
    for old, new in {
        "objects": "objects_dir",
        "distractors": "distractor_objects_dir",
        "backgrounds": "backgrounds",
    }.items():
        Path(old).rename(Path("all", new))
    run("--objects all --distractors all --backgrounds all --count 1 --blend none --lighting 0 -o out")
    assert [each["name"] for each in COCO("out/instances.json").cats.values()] == ["bar", "ring"]
    pixels = np.asarray(Image.open("out/images/000000.jpg"))
    assert (np.abs(pixels - np.array(COLOURS["junk"])) < 40).all(2).any()


def test_fine_tuning_trains_once_and_its_model_fills_the_seams(run, monkeypatch):
    losses = {"backbone": save_resnet("resnet"), "perceptual": [1.0], "projected": 0, "patch": 0}
    for section, changes in {"loss": losses, "data": {"size": 32}}.items():
        monkeypatch.setitem(fine_tuning._SETTINGS, section, fine_tuning._SETTINGS[section] | changes)
    put("backgrounds/blue.png", noise(48, 64, 3))
    run("--count 1 --fine-tune 0.001 -o out")
    before, after = (load_model(path).state_dict() for path in ("m.safetensors", "out/inpainter/model.safetensors"))
    assert not all(torch.equal(before[name], after[name]) for name in before)
    assert json.loads(Path("out/inpainter/fastfill-run.json").read_text())["data"]["masks"]["gap"] > 0
    assert "the run is complete" in run("--count 2 --fine-tune 0.001 -o out")
    run("--count 2 --model out/inpainter -o tuned")
    run("--count 2 -o plain")
    assert contents("out/images") == contents("tuned/images") != contents("plain/images")


def test_the_model_is_opened_once(run, monkeypatch):
    opened = []
    monkeypatch.setattr("fastfill.inpaint.loading.load_model", lambda path: opened.append(path) or load_model(path))
    run("--count 2 -o out")
    assert opened == [Path("m.safetensors")]


def test_coco_files_and_names_as_people_type_them(run):
    shape = {"segmentation": [[2, 2, 20, 2, 20, 20, 2, 20]]}
    write_coco(Path("coco"), [noise(48, 64, 3)], [(0, 3, shape), (0, 4, shape)], {3: " cat ", 4: None})
    Path("coco/instances.json").rename("coco/Instances.JSON")
    run("--objects coco --category cat --category 4 --count 1 --blend none -o out")
    assert {key: each["name"] for key, each in COCO("out/instances.json").cats.items()} == {3: "cat", 4: "4"}
