"""The folders of paste, paste-static and annotate that 0.3.0 wrote, stored with their sources, still resume."""

import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from commands import STORED
from fill_helpers import box
from pycocotools.coco import COCO

from fastfill.inpaint import annotation
from fastfill.inpaint.segmenters.segmentation import numbered
from fastfill.paste import generate, generate_static

PASTE = "paste --objects objects --backgrounds coco --size 64x48 --per-scene 0 0 --blend none --workers 0 -o pasted"
ANNOTATE = "annotate photos -o labelled --segmenter head"


class AllSky:
    def segment(self, pixels):
        return numbered(np.ones(pixels.shape[:2], int), {1: (187, 0.9)}, pixels.shape[:2])


@pytest.fixture(autouse=True)
def _unpacked(tmp_path, monkeypatch):
    with tarfile.open(STORED / "folders-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(annotation, "load_segmenter", lambda *_: AllSky())


def test_paste_resumes_with_boxes_that_coco_tools_can_draw_and_is_then_bound_to_the_contents(cli):
    assert "1 of 2 images are there already" in cli(f"{PASTE} --count 2")
    coco = COCO("pasted/instances.json")
    assert np.array_equal([coco.annToMask(each) for each in coco.anns.values()], [box((48, 64), 10, 16, 20, 28)] * 2)
    Path("objects/ring/a.bmp").write_bytes(Path("objects/ring/a.bmp").read_bytes()[:-1] + b"\0")
    assert "contents of the objects" in cli(f"{PASTE} --count 3", status=1)


def test_paste_static_resumes(cli):
    assert "1 of 2 frames are there already" in cli(
        "paste-static frames --masks masks --blend none --count 2 -o static"
    )


def test_both_resume_from_python_however_the_size_was_typed():
    Path("pasted/paste.json").write_text(Path("pasted/paste.json").read_text().replace("64x48", "064X48"))
    assert generate("objects", "coco", 2, "pasted", size=(64, 48), per_scene=(0, 0), blend="none").written == 1
    assert generate_static("frames", "static", masks="masks", blend="none", count=2).written == 1


def test_annotate_resumes_and_removes_only_its_own(cli):
    Path("photos/1.png").unlink(), Path("photos/2.png").unlink(), os.utime("photos/3.png")
    Path("labelled/panoptic/2.png").write_text("corrected")
    for folder in ("photos", "labelled/images"):  # as after a kill before the photo's record
        shutil.copy("photos/0.png", f"{folder}/4.png")
    said = cli(ANNOTATE)
    assert "3 model-labelled photos; 1 done before; 2 removed" in said and "panoptic/2.png: no longer part" in said
    assert [path.as_posix() for path in Path("labelled").glob("*/[12].*")] == ["labelled/panoptic/2.png"]
