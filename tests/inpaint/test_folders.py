import json
import shutil
from pathlib import Path

import edit_helpers
import numpy as np
import pytest
from commands import python
from fill_helpers import HOLE, PHOTO, put, small_model
from PIL import Image

import fastfill
from fastfill.io.fill_config import FillConfig
from fastfill.io.masks import grow_hole


@pytest.fixture(autouse=True)
def _folders(tmp_path, monkeypatch):
    """Three good photos, a broken one, one without a mask, and a mask without a photo."""
    monkeypatch.chdir(tmp_path)
    for shift, name in enumerate("abc"):
        put(f"photos/{name}.png", np.roll(PHOTO, shift, 0))
    put("photos/lonely.png"), Path("photos/broken.png").write_text("not a photo")
    for name in ("a", "b", "c", "broken", "spare"):
        put(f"masks/{name}.png", HOLE)


def test_the_result_lists_what_was_written_what_failed_and_what_went_unused(capsys):
    events, config = [], FillConfig(seed=3, grow=9)
    result = small_model().fill_folder("photos", "masks", "out", config, grow=2, format="tif", progress=events.append)
    assert result.written == [Path(f"out/{name}.tif") for name in "abc"]
    assert np.array_equal(Image.open("out/a.tif"), small_model().fill(PHOTO, grow_hole(HOLE, 2), seed=3))
    reasons = {photo.stem: reason for photo, reason in result.failed}
    assert reasons.keys() == {"lonely", "broken"}
    assert "no mask named" in reasons["lonely"] and "not an image" in reasons["broken"]
    assert result.unused_masks == [Path("masks/spare.png")]
    assert [(event.done, event.total) for event in events if event.task] == [(done, 4) for done in range(5)]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("method", ["refill", "predict"])
def test_auto_fills_as_an_editor_does(monkeypatch, method):
    segmenter = edit_helpers.ByColour()
    monkeypatch.setattr("fastfill.inpaint.folders.load_segmenter", lambda name, device: segmenter)
    put("scenes/a.png", edit_helpers.PHOTO), put("dog.png", edit_helpers.BIG_DOG)
    small_model().fill_folder("scenes", "dog.png", "out", auto=True, method=method)
    assert [hole is None for _, hole in segmenter.calls] == [method == "refill"]
    edit = fastfill.Editor(small_model(), segmenter=segmenter).auto(edit_helpers.PHOTO, edit_helpers.BIG_DOG, method)
    assert np.array_equal(Image.open("out/a.png"), edit.fill())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sead": 1}, "unknown setting sead"),
        ({"grow": -1}, "`grow`"),
        ({"quality": 0}, "`quality`"),
        ({"format": "doc"}, "`format`"),
        ({"guides": "masks", "guide_kind": "depth"}, "`guide_kind`"),
        ({"auto": True, "method": "guess"}, "unknown method"),
        ({"auto": True, "save_layout": "layout.png"}, "takes one photo"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(settings, message):
    with pytest.raises(fastfill.InputError, match=message):
        small_model().fill_folder("photos", "masks", "out", **settings)
    assert not Path("out").exists()


JOBS = """
import json, os, pathlib
import fastfill
from edit_helpers import Boxes, ByColour
from fastfill.cli import app
from fastfill.inpaint import annotation, folders
from fastfill.inpaint.editor import edits, models

def counted(function):
    return lambda *arguments: calls.append(function.__name__) or function(*arguments)

calls, lines = [], []
annotation.load_segmenter, models.DetrDetector = lambda *_: ByColour(), lambda *_: Boxes()
annotation.label, folders.fill_photo = counted(annotation.label), counted(folders.fill_photo)
edits.Edit._fill_photo = counted(edits.Edit._fill_photo)

model, progress = fastfill.load("m.safetensors", "cpu"), lambda event: event.task or lines.append(event.message)
results = [model.fill_folder("photos", "masks", "out/filled", progress=progress)]
results += [annotation.annotate("photos", "out/labelled", "m.safetensors", progress=progress) for _ in range(2)]
for line in (
    "fill photos/a.png masks/a.png -o out/one.png",
    "edit anonymize scene.png --layout classes.png -o out/edit.png --variants 3 --save-layout out/layout.png",
):
    app([*line.split(), "--model", "m.safetensors", "--device", "cpu"], standalone_mode=False)
pathlib.Path(f"{os.environ.get('RANK', 'alone')}.json").write_text(json.dumps([repr(results), calls, lines]))
"""


def test_two_ranks_divide_a_fill_an_edit_and_annotate_with_the_result_of_one():
    small_model().save("m.safetensors"), Path("jobs.py").write_text(JOBS)
    put("scene.png", edit_helpers.PHOTO), put("classes.png", edit_helpers.CATEGORIES.astype(np.uint8))
    files = []
    for ranks in (1, 2):
        assert python("jobs.py", ranks=ranks).stdout == "anonymised 1 person\n"
        files.append({path: path.read_bytes() for path in Path("out").rglob("[!.]*.*")})
        shutil.rmtree("out")
    assert files[0] == files[1] and len(files[0]) == 3 + (4 * 4 + 1) + 1 + (3 + 2)
    results, calls, lines = zip(
        *(json.loads(Path(f"{name}.json").read_text()) for name in ("alone", 0, 1)), strict=True
    )
    assert results[0] == results[1] == results[2]
    assert sorted(lines[0]) == sorted(lines[1] + lines[2])
    assert sorted(calls[0]) == sorted(calls[1] + calls[2])
    assert set(calls[1]) == set(calls[2]) == {"fill_photo", "label", "_fill_photo"}
