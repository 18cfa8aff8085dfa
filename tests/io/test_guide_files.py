import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fastfill
from fastfill.io import guide_files, label_files
from fastfill.io.categories import NAMES, class_of, name_of
from fastfill.io.guide_files import write_layout
from fastfill.io.panoptic import Panoptic

SKY, GRASS, DOG = 187, 193, 18
PARTS = np.zeros((40, 60), np.uint8)  # void, sky, grass and two dogs that touch
PARTS[:18], PARTS[18:36], PARTS[10:28, 10:25], PARTS[10:28, 25:40] = 1, 2, 3, 4
CATEGORIES = np.array([0, SKY, GRASS, DOG, DOG], np.uint8)[PARTS]
EXPECTED = fastfill.Guide.from_panoptic(PARTS, {1: SKY, 2: GRASS, 3: DOG, 4: DOG})
IDS = [0, 70000, 300, 5, 9000000]
LINES = cv2.line(np.zeros((40, 60), np.uint8), (5, 5), (50, 30), 1, 2).astype(bool)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read(image, name="g.png", *options, **saving):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(name, **saving)
    return fastfill.read_guide(name, *options)


def palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


def panoptic():
    ids = np.array(IDS)[PARTS]
    return np.dstack([ids % 256, ids // 256 % 256, ids // 65536]).astype(np.uint8)


def segments(categories=(SKY, GRASS, DOG, DOG)):
    return [{"id": segment, "category_id": category} for segment, category in zip(IDS[1:], categories, strict=True)]


def dataset(categories):
    entries = [{"file_name": "other.png", "segments_info": []}, {"file_name": "g.png", "segments_info": categories}]
    return {"annotations": entries}


RENUMBERED = [{"id": 1, "name": "Sky"}, {"id": 2, "name": "grass-merged"}, {"id": 3, "name": "dog"}]


@pytest.mark.parametrize(
    ("name", "document"),
    [
        ("maps/g.json", segments()),
        ("maps/g.json", {"segments_info": segments(["sky", "Grass", 18.0, "18"])}),
        ("maps.json", dataset(segments())),
        ("maps/panoptic.json", dataset(segments([1, 2, 3, 3])) | {"categories": RENUMBERED}),
    ],
)
def test_a_panoptic_png_finds_its_json(folder, name, document):
    (folder / "maps").mkdir()
    (folder / name).write_text(json.dumps(document), "utf-8-sig")
    assert np.array_equal(read(panoptic(), "maps/g.png").planes(), EXPECTED.planes())
    assert fastfill.read_guide("maps/g.png", "semantic").kind == "semantic"


@pytest.mark.parametrize("labels", [None, "maps/panoptic.json"])
def test_a_folders_json_is_read_and_scanned_once_until_it_changes(folder, monkeypatch, labels):
    def write(path, text):
        Path(path).write_text(text)
        os.utime(path, (0, len(text)))

    def listing(categories):
        return json.dumps({"annotations": [{"file_name": n, "segments_info": segments(categories)} for n in names]})

    (folder / "maps").mkdir()
    names, reads, scanned = [f"{number}.png" for number in range(30)], [], []
    write("maps.json", "no JSON")
    write("maps/panoptic.json", listing((SKY, GRASS, DOG, DOG)))
    for name in names[10:20]:
        write(f"maps/{name[:-4]}.json", json.dumps(segments()))
    read_bytes, by_name = Path.read_bytes, label_files.by_name
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.append(path.name) or read_bytes(path))
    for module in (guide_files, label_files):
        monkeypatch.setattr(module, "by_name", lambda entries: scanned.extend(entries) or by_name(entries))
    for name in names:
        assert np.array_equal(read(panoptic(), f"maps/{name}", None, labels).planes(), EXPECTED.planes())
    assert reads.count("panoptic.json") == 1
    assert len(reads) == len(set(reads))
    assert len(names) <= len(scanned) <= 2 * len(names)

    write("maps/panoptic.json", listing((GRASS, SKY, DOG, DOG)))
    assert fastfill.read_guide("maps/0.png", None, labels).classes[0, 0] == class_of(GRASS)


def test_a_json_file_about_something_else_is_passed_over(folder):
    (folder / "maps").mkdir()
    (folder / "maps.json").write_text('{"zoom": 3}')
    assert np.array_equal(read(CATEGORIES, "maps/g.png").classes, EXPECTED.classes)


@pytest.mark.parametrize(
    "image",
    [
        CATEGORIES,
        np.where(CATEGORIES == 0, 255, CATEGORIES).astype(np.uint8),
        CATEGORIES.astype(np.uint16),
        CATEGORIES * np.uint16(257),
        np.dstack([CATEGORIES] * 3),
        np.dstack([np.where(CATEGORIES == 0, 7, CATEGORIES), (CATEGORIES > 0) * 255]).astype(np.uint8),
        palette(CATEGORIES, np.random.default_rng(0).integers(0, 256, (256, 3))),
        palette(PARTS, np.repeat([0, SKY, GRASS, DOG, DOG], 3)),
    ],
    ids=["grey", "255 for void", "16 bits", "scaled to 16 bits", "RGB", "alpha", "palette", "optimised"],
)
def test_a_class_map_however_it_is_saved(image):
    guide = read(image)
    assert guide.kind == "semantic"
    assert np.array_equal(guide.classes, EXPECTED.classes)


def test_a_guide_is_turned_upright():
    exif = Image.Exif()
    exif[274] = 6
    assert np.array_equal(read(np.rot90(CATEGORIES), exif=exif).classes, EXPECTED.classes)


def test_a_legend_as_a_spreadsheet_writes_it():
    legend = {"1.0": 187.0, "2.0": "193", "3.0": 18.0, "4.0": "dog", "255.0": "ignore"}
    assert np.array_equal(read(PARTS, "g.png", None, legend).classes, EXPECTED.classes)


def test_a_legend_names_values_and_colours(folder):
    assert np.array_equal(read(PARTS, "g.png", None, "1=sky, 2=193,3=Dog,4=dog").classes, EXPECTED.classes)
    painted = np.array([(255, 255, 255), (0, 0, 255), (0, 255, 0), (255, 0, 0), (255, 0, 0)], np.uint8)[PARTS]
    painted[17, 45:] = 0, 128, 128  # a brush's soft rim
    (folder / "c.json").write_text('{"#0000ff": "sky", "#00FF00": "grass", "#ff0000": 18}')
    found = read(painted, "c.png").classes
    assert np.isin(found[17, 45:], [class_of("sky"), class_of("grass")]).all()
    assert np.array_equal(np.delete(found, 17, 0), np.delete(EXPECTED.classes, 17, 0))
    with pytest.raises(fastfill.InputError, match="holds #ff0000"):
        fastfill.read_guide("c.png", labels={"#0000ff": "sky", "#00ff00": "grass"})


@pytest.mark.parametrize(
    "image",
    [
        LINES,
        ~LINES,
        np.where(LINES, 60, 230).astype(np.uint8),
        np.where(LINES[..., None], [255, 255, 0], [255, 255, 255]).astype(np.uint8),
        np.dstack([np.zeros((40, 60, 3)), LINES * 255]).astype(np.uint8),
        palette(LINES.view(np.uint8), [255, 255, 255, 0, 0, 0]),
        LINES * np.uint16(65535),
    ],
    ids=["light on dark", "dark on light", "pencil", "yellow", "clear layer", "palette", "16 bits"],
)
def test_a_sketch_however_it_is_saved(image):
    assert np.array_equal(read(image).edges, LINES)


def test_a_jpeg_sketch():
    assert np.array_equal(read(~LINES * np.uint8(255), "g.jpg", quality=80).edges, LINES)


def test_thin_lines_of_a_category_id_need_their_kind():
    with pytest.raises(fastfill.InputError, match="`guide_kind`"):
        read(LINES * np.uint8(DOG))
    assert np.array_equal(fastfill.read_guide("g.png", "edge").edges, LINES)
    assert np.array_equal(fastfill.read_guide("g.png", "semantic").classes, LINES * class_of("dog"))


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (panoptic(), (), "cannot tell"),
        (panoptic(), ("panoptic",), "needs its JSON"),
        (panoptic(), (None, segments()[:2]), "labels do not list"),
        (panoptic(), (None, {"annotations": [{"file_name": "a.png"}, {"file_name": "b.png"}]}), "0 annotations"),
        (panoptic(), (None, {"annotations": [{"bbox": []}]}), "neither COCO panoptic"),
        (PARTS, (None, "1=sky,2=gras"), "nearest are: grass"),
        (PARTS, (None, "sky=1"), "keys are values or colours"),
        (PARTS * np.uint8(6), ("semantic",), "COCO category ids"),
        ((PARTS > 2) * np.uint8(255), (), "cannot tell"),
        (np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8), ("edge",), "looks like a photo"),
    ],
)
def test_a_bad_guide_is_refused(image, options, message):
    with pytest.raises(fastfill.InputError, match=rf"g\.png: .*{message}"):
        read(image, "g.png", *options)


def test_classes_go_by_name_and_id():
    for index, name in enumerate(NAMES, 1):
        assert class_of(name) == class_of(name_of(index)) == index
    assert NAMES[class_of(18) - 1] == NAMES[class_of("18") - 1] == "dog"
    for wrong, hint in [("persn", "are: person"), ("table top", "dining table"), (12, "not a COCO")]:
        with pytest.raises(fastfill.InputError, match=hint):
            class_of(wrong)


@given(st.integers(0, 1000), st.integers(1, 300))
def test_a_saved_layout_reads_back(tmp_path_factory, seed, count):
    random = np.random.default_rng(seed)
    classes = np.r_[0, random.integers(0, 134, count)].astype(np.uint8)
    layout = Panoptic(random.integers(0, count + 1, (9, 7), np.int32), classes)
    write_layout(layout, path := tmp_path_factory.mktemp("layout") / "a.png")
    guide = fastfill.read_guide(path)
    assert np.array_equal(guide.planes(), layout.guide().planes())
    assert np.array_equal(Panoptic.from_guide(guide).guide().planes(), guide.planes())
