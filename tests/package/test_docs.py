"""The docs' Python examples run, and their links lead somewhere. Tiny saved networks stand in for the hub's."""

import re
import shutil

import numpy as np
import pytest
import transformers
from commands import ROOT
from fill_helpers import box, noise
from PIL import Image

from fastfill.deploy.export import export_model
from fastfill.io.panoptic import Panoptic

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL), 1)
}


class Palace:
    """Finds a building by the sea, and a person, in any image."""

    def __init__(self, *_):
        pass

    def segment(self, pixels, hole=None):
        ids = np.ones(pixels.shape[:2], np.int32)
        ids[300:], ids[150:260, 140:240], ids[20:60, 20:40] = 2, 3, 4
        return Panoptic.of(ids, {1: 187, 2: 155, 3: 197, 4: 1}, dict.fromkeys(range(1, 5), 0.9))

    def detect(self, pixels):
        return np.array([[20.0, 20, 40, 60]]), np.array([0.9])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the examples name."""
    root = tmp_path_factory.mktemp("docs")
    shutil.copytree(ROOT / "examples", root / "examples")
    photo, mask = (Image.open(ROOT / "examples" / name) for name in ("photo.jpg", "mask.png"))
    cutout = photo.resize((64, 64)).convert("RGBA")
    images = {"palace.jpg": photo, "camera.png": photo, "hill.png": mask, "cutouts/cup/1.png": cutout}
    images |= {"scenes/1.jpg": photo, "my-photos/1.jpg": photo, "my-photos/2.jpg": photo.rotate(180)}
    images |= {"my-masks/1.png": mask, "my-masks/2.png": mask}
    for index in range(8):
        moving = box((80, 160), 20, 50, 15 * index, 15 * index + 20)[..., None]
        images[f"frames/{index}.png"] = Image.fromarray(np.where(moving, np.uint8(250), noise(80, 160, 3) // 4))
    for name, image in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name)
    vision = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=3, num_attention_heads=2, patch_size=14)
    transformers.Dinov2Model(vision).save_pretrained(root / "facebook/dinov2-small")
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4] * 4, depths=[1] * 4, layer_type="basic")
    transformers.ResNetModel(resnet).save_pretrained(root / "microsoft/resnet-18")
    export_model(root / "model.onnx")
    return root


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, files, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.setattr("fastfill.inpaint.editor.models.load_segmenter", Palace)
    monkeypatch.setattr("fastfill.inpaint.editor.models.DetrDetector", Palace)
    monkeypatch.setattr("fastfill.inpaint.segmenters.load_segmenter", Palace)
    monkeypatch.setattr("uvicorn.Server.run", lambda server: setattr(server, "started", True))
    exec(compile(EXAMPLES[name], name, "exec"), {})
    saved = {files / each for each in re.findall(r'\.save(?:_layout)?\("([^"]+)"', EXAMPLES[name])}
    assert all(path.stat().st_size for path in saved)


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
