import json
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coder
from sample_datasets import class_map, scene, textured, write_panoptic, write_photos

from fastfill.data.datasets import Dataset
from fastfill.data.decoding import read_pixels
from fastfill.errors import InputError
from fastfill.io.categories import class_named


def classes(dataset, index=0):
    layout = dataset.layout(index)
    return layout.classes[layout.ids]


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_folders_are_searched_in_order_without_clutter(tmp_path):
    for name in ("b/2.JPG", "b/1.png", "a [x] é.jpeg", ".cache/3.jpg", "b/._2.JPG", "__MACOSX/4.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    dataset = Dataset.open(tmp_path)
    assert [*map(dataset.path, range(len(dataset)))] == [tmp_path / n for n in ("a [x] é.jpeg", "b/1.png", "b/2.JPG")]
    assert not dataset.has_labels


def test_a_grey_scan_stored_on_its_side_is_read_upright(tmp_path):
    scan, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(scan)).save(tmp_path / "scan.tif", exif=exif)
    assert np.array_equal(read_pixels(tmp_path / "scan.tif")[..., 0], scan)


def test_nested_label_pngs_are_not_images(tmp_path):
    write_panoptic(tmp_path / "all" / "train", 3)
    dataset = Dataset.open([tmp_path / "all", write_photos(tmp_path / "plain", 2)])
    assert [dataset.labelled(i) for i in range(len(dataset))] == [True] * 3 + [False] * 2
    assert dataset.has_labels
    assert pickle.loads(pickle.dumps(dataset)).path(4) == tmp_path / "plain" / "1.jpg"


def test_segment_ids_and_category_ids_are_told_apart(tmp_path):
    dataset, ids = Dataset.open(write_panoptic(tmp_path, 1)), scene(0)[1]
    segments = dataset.layout(0).ids
    assert np.array_equal(classes(dataset), class_map(ids))
    assert [np.unique(segments[ids == key]).item() for key in (0, 25, 1, 70000, 100)] == [0, -1, 1, 2, 3]

    Image.fromarray(np.where(ids == 25, 187, 18).astype(np.uint8)).save(tmp_path / "panoptic" / "0.png")
    with pytest.raises(InputError, match="in place of the segment ids"):
        dataset.layout(0)


@pytest.mark.parametrize("mode", ["RGBA", "palette colours", "palette indices", "L", "I;16"])
def test_label_pngs_in_any_mode(tmp_path, mode):
    path, ids = write_panoptic(tmp_path, 1) / "panoptic" / "0.png", scene(0)[1]
    if mode == "RGBA":
        image = Image.open(path).convert("RGBA")
    elif mode == "palette colours":
        image = Image.open(path).quantize(8)
    else:
        top = 700 if mode == "I;16" else 7
        edit(tmp_path / "panoptic.json", lambda c: c["annotations"][0]["segments_info"][2].update(id=top))
        image = Image.fromarray(np.where(ids == 70000, top, ids).astype(np.uint16 if mode == "I;16" else np.uint8))
        if mode == "palette indices":
            image.putpalette(np.random.default_rng(0).bytes(768))
    image.save(path)
    assert np.array_equal(classes(Dataset.open(tmp_path)), class_map(ids))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_people_save_it(tmp_path, encoding):
    path = write_panoptic(tmp_path, 2) / "panoptic.json"
    content = json.loads(path.read_text())
    content["images"].reverse()
    content["categories"] = [{"id": 0, "name": "Sky"}, {"id": 1, "name": "DOG"}, {"id": 2, "name": "person"}]
    for image in content["images"]:
        image.update(id=str(image["id"]), file_name="images\\" + image["file_name"], caption="café")
    for annotation in content["annotations"]:
        for segment in annotation["segments_info"]:
            segment["category_id"] = {187: 0, 18: 1, 1: 2}[segment["category_id"]]
    path.write_text(json.dumps(content, indent=1, sort_keys=True, ensure_ascii=False), encoding, newline="\r\n")
    dataset = Dataset.open(path)
    assert dataset.path(1) == tmp_path / "images" / "1.png"
    assert np.array_equal(classes(dataset, 1), class_map(scene(1)[1]))


def test_instances_as_polygons_and_run_lengths(tmp_path):
    write_photos(tmp_path / "images", 2)
    ring = np.zeros((72, 96), np.uint8, order="F")
    ring[40:70, 40:90], ring[50:60, 50:80] = 1, 0
    packed = coder.encode(ring)
    shapes = [
        ([[10, 10, 20, 10, 20, 20, 10, 20], [0, 0, 1, 1]], 7, 0),
        ([[5, 5, 35, 5, 35, 30, 5, 30]], 8, 0),
        ({"size": [72, 96], "counts": packed["counts"].decode()}, 9, 0),
        ({"size": [72, 96], "counts": [0, 144, 72 * 94]}, 7, 1),
        ([], 7, 0),
    ]
    content = {
        "images": [{"id": 0, "file_name": "0.jpg"}, {"id": 1, "file_name": "1.jpg"}],
        "annotations": [{"image_id": 0, "segmentation": s, "category_id": c, "iscrowd": k} for s, c, k in shapes],
        "categories": [{"id": 7, "name": "cat"}, {"id": 8, "name": "couch"}, {"id": 9, "name": "gasket"}],
    }
    (tmp_path / "instances.json").write_text(json.dumps(content))
    dataset, expected = Dataset.open(tmp_path), 3 * ring.astype(int)
    expected[5:30, 5:35], expected[10:20, 10:20], expected[:, :2] = 2, 1, -1
    assert np.array_equal(dataset.layout(0).ids, expected)
    assert dataset.layout(0).classes.tolist() == [0, class_named("cat"), class_named("couch"), 0, class_named("cat")]
    assert dataset.layout(1) is None


SQUARE = [10, 10, 30, 10, 30, 30, 10, 30]
PAIRS = [[10, 10], [30, 10], [30, 30], [10, 30]]


def write_instance(root, shape=(SQUARE,), image=(), annotation=()):
    content = {
        "images": [{"id": 3, "file_name": "0.jpg", "height": 72, "width": 96, **dict(image)}],
        "annotations": [{"id": 9, "image_id": 3, "category_id": 18, "segmentation": shape, **dict(annotation)}],
    }
    write_photos(root, 1)
    (root / "annotations.json").write_text(json.dumps(content))
    return root


@pytest.mark.parametrize(
    "form",
    [
        {"shape": SQUARE},
        {"shape": PAIRS},
        {"shape": [PAIRS]},
        {"shape": [[str(value) for value in SQUARE]]},
        {"image": {"image_id": 3, "height": None, "width": "96"}},
        {"annotation": {"image_id": 3.0, "category_id": 18.0, "iscrowd": False, "file_name": "0.jpg"}},
    ],
)
def test_instances_as_other_tools_write_them(tmp_path, form):
    expected = np.zeros((72, 96))
    expected[10:30, 10:30] = class_named("dog")
    assert np.array_equal(classes(Dataset.open(write_instance(tmp_path, **form))), expected)


@pytest.mark.parametrize(("scale", "message"), [(0.01, "from 0 to 1"), (1e8, "far outside"), (np.nan, "far outside")])
def test_polygons_that_are_not_in_pixels_are_explained(tmp_path, scale, message):
    with pytest.raises(InputError, match=message):
        Dataset.open(write_instance(tmp_path, [[value * scale for value in SQUARE]])).layout(0)


@pytest.mark.parametrize("counts", [[100, 50], [7000, -88]])
def test_run_lengths_that_do_not_cover_the_image_are_refused(tmp_path, counts):
    with pytest.raises(InputError, match="do not add up"):
        Dataset.open(write_instance(tmp_path, {"size": [72, 96], "counts": counts})).layout(0)


@pytest.mark.parametrize("kind", [str, float])
def test_run_lengths_may_be_text_or_have_a_point(tmp_path, kind):
    shape = {"size": [kind(72), kind(96)], "counts": [kind(72 * columns) for columns in (10, 6, 80)]}
    segments = Dataset.open(write_instance(tmp_path, shape)).layout(0).ids
    assert segments[:, 10:16].all() and np.count_nonzero(segments) == 72 * 6


def test_a_folders_json_is_found_in_any_letter_case(tmp_path):
    path = (write_panoptic(tmp_path, 2) / "panoptic.json").rename(tmp_path / "Panoptic.JSON")
    assert np.array_equal(classes(Dataset.open(tmp_path), 1), class_map(scene(1)[1]))
    path.rename(tmp_path / "Panoptic_Val.JSON")
    with pytest.raises(InputError, match="give the one to use"):
        Dataset.open(tmp_path)


def test_an_infinite_size_is_explained(tmp_path):
    edit(
        path := write_panoptic(tmp_path, 1) / "panoptic.json", lambda content: content["images"][0].update(height=1e999)
    )
    with pytest.raises(InputError, match=r"panoptic\.json.*infinity"):
        Dataset.open(path)


def test_a_label_png_is_held_to_the_pixel_limit(tmp_path, monkeypatch):
    dataset = Dataset.open(write_panoptic(tmp_path, 1))
    monkeypatch.setattr("fastfill.io.images.MAX_PIXELS", 100)
    with pytest.raises(InputError, match="outside the limit"):
        dataset.layout(0)


def test_what_a_folder_cannot_use_is_pointed_out(tmp_path, caplog):
    write_instance(tmp_path / "boxes", [])
    (tmp_path / "IMG_1.DNG").touch()
    dataset = Dataset.open(tmp_path)
    assert (len(dataset), dataset.has_labels) == (1, False)
    assert "boxes only" in caplog.text
    assert "1 .dng files" in caplog.text


def test_the_official_folder_structure_and_a_given_image_folder(tmp_path):
    made, annotations = write_panoptic(tmp_path / "made", 2), tmp_path / "coco" / "annotations"
    annotations.mkdir(parents=True)
    (made / "panoptic").rename(annotations / "panoptic_val2017")
    path = (made / "panoptic.json").rename(annotations / "panoptic_val2017.json")
    with pytest.raises(InputError, match="cannot find the photos"):
        Dataset.open(path)
    assert Dataset.open(path, images=made / "images").path(0).exists()
    (made / "images").rename(tmp_path / "coco" / "val2017")
    assert Dataset.open(path).path(0).exists()
    with pytest.raises(InputError, match=r"give the one to use.*panoptic_val2017\.json"):
        Dataset.open(tmp_path / "coco")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [', "cannot be read as JSON"),
        ("[1, 2]", "not COCO"),
        ('{"images": [{"id": 1}]}', "not COCO"),
        ('{"images": [{"id": 1, "width": 2, "height": 2, "url": "a"}]}', "not COCO"),
        ('{"images": [{"id": 1, "file_name": "a"}, {"id": 1, "file_name": "b"}]}', "several images have the id 1"),
        ('{"images": [], "categories": [{"id": 1, "name": "cat"}, {"id": 1, "name": "dog"}]}', "several categories"),
        ('{"images": []}', "no photos"),
        ('{"images": [{"id": 1, "file_name": "a"}], "annotations": [{"image_id": 1, "bbox": []}]}', "boxes only"),
    ],
)
def test_bad_json_is_explained(tmp_path, text, message):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(InputError, match=message):
        Dataset.open(tmp_path / "labels.json")


def test_bad_paths_are_explained(tmp_path):
    for path, message in ((tmp_path / "gone", "does not exist"), (tmp_path, "no photos"), (__file__, "not a dataset")):
        with pytest.raises(InputError, match=message):
            Dataset.open(path)


def test_the_fingerprint_follows_content_not_place(tmp_path):
    before = Dataset.open(write_panoptic(tmp_path / "a", 2)).fingerprint
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert Dataset.open(tmp_path / "b").fingerprint == before
    edit(tmp_path / "b" / "panoptic.json", lambda c: c["annotations"][1]["segments_info"][1].update(category_id=1))
    assert Dataset.open(tmp_path / "b").fingerprint != before


def test_the_index_costs_little_more_than_the_names(tmp_path):
    textured(0).save(tmp_path / "0.jpg")
    for i in range(1, 3000):
        (tmp_path / f"{i:08d}.jpg").hardlink_to(tmp_path / "0.jpg")
    tracemalloc.start()
    dataset = Dataset.open(tmp_path)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 30 * len(dataset) == 90_000
