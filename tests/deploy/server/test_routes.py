import base64
import io
import json
import re
import struct
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest
from fill_helpers import Smooth, box, noise, small_model
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageFile, TiffImagePlugin
from scipy import ndimage
from serve_helpers import CAR, GRASS, SKY, RedCars, file_of, picture_in, post, refusal, serving

from fastfill import Guide
from fastfill.deploy.server.limits import Limits
from fastfill.deploy.server.marks import draw_marks, edges_around, outlines, parse_marks
from fastfill.inpaint import Inpainter
from fastfill.inpaint.editor import Editor
from fastfill.io.categories import CLASS_OF_ID, IDS
from fastfill.io.images import decode_photo

PHOTO, HOLE = noise(40, 56, 3) // 2, box((40, 56), 10, 22, 20, 32)
STROKE = {"tool": "hole", "lines": [[[20, 20], [36, 20]]], "width": 10}


@pytest.fixture(scope="module")
def client():
    with serving() as client:
        yield client


def png_header(width, height):
    """A PNG that claims this size and holds no pixels."""
    chunks = b"IHDR" + struct.pack(">IIBB3x", width, height, 8, 2), b"IDAT"
    body = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(body)


def test_a_fill_is_that_of_the_python_call(client):
    reply = post(client, "/fill", image=PHOTO, mask=HOLE, seed=7)
    assert np.array_equal(picture_in(reply), small_model().fill(PHOTO, HOLE, seed=7))
    assert (reply.headers["content-type"], reply.headers["x-fill-scale"]) == ("image/png", "1.00")
    reply = post(client, "/fill", image=PHOTO, mask=~HOLE, invert_mask=True, grow=4)
    grown = ndimage.distance_transform_edt(~HOLE) <= 4
    assert np.array_equal(picture_in(reply), small_model().fill(PHOTO, grown))
    assert float(reply.headers["x-fill-scale"]) > 1


def test_a_phone_jpeg_comes_back_upright_with_its_metadata_and_quality(client):
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Maker"})
    sent = file_of(np.rot90(PHOTO), "JPEG", exif=exif, icc_profile=profile, quality=61)
    result = picture_in(post(client, "/fill", image=sent, mask=HOLE))
    assert (result.format, result.size, result.info["icc_profile"]) == ("JPEG", (56, 40), profile)
    assert dict(result.getexif()) == {ExifTags.Base.Make: "Maker"}
    turned = {key: np.reshape(table, (8, 8)).T.ravel().tolist() for key, table in result.quantization.items()}
    assert turned == Image.open(io.BytesIO(sent)).quantization
    assert picture_in(post(client, "/fill", image=sent, mask=HOLE, format="webp", quality=50)).format == "WEBP"
    preview = post(client, "/preview", image=sent)
    assert (preview.headers["x-photo-size"], picture_in(preview).info["icc_profile"]) == ("56x40", profile)


@pytest.mark.parametrize(("suffix", "format"), [("heic", "HEIF"), ("avif", "AVIF")])
def test_heic_and_avif_are_read_written_and_previewed(client, suffix, format):
    photo = ndimage.gaussian_filter(PHOTO, (4, 4, 0))
    made = post(client, "/fill", image=photo, mask=HOLE, format=suffix, quality=90)
    for reply in (made, post(client, "/fill", image=made.content, mask=HOLE)):
        assert (reply.status_code, reply.headers["content-type"]) == (200, f"image/{suffix}")
        assert reply.content[4:12] == f"ftyp{suffix}".encode()
        result = decode_photo(io.BytesIO(reply.content), "reply")
        assert result.format == format and np.abs(result.pixels - photo.astype(int))[~HOLE].mean() < 3
    preview = post(client, "/preview", image=made.content)
    assert (picture_in(preview).format, preview.headers["x-photo-size"]) == ("JPEG", "56x40")
    assert refusal(post(client, "/preview", image=made.content[:-60]))[0] == 422
    with serving(limits=Limits(megapixels=0.001)) as strict:
        assert refusal(post(strict, "/preview", image=made.content))[0] == 413


def test_a_resolution_that_is_not_a_number_is_dropped(client):
    nothing = TiffImagePlugin.IFDRational(0, 0)
    scan = file_of(PHOTO, "TIFF", x_resolution=nothing, y_resolution=nothing, resolution_unit=2)
    assert "dpi" not in picture_in(post(client, "/fill", image=scan, mask=HOLE, format="png")).info


def test_depth_and_alpha_are_kept(client):
    pixels = noise(40, 56, 4, dtype=np.uint16) | 1
    reply = post(client, "/fill", image=cv2.imencode(".png", pixels)[1].tobytes(), mask=HOLE)
    result = cv2.imdecode(np.frombuffer(reply.content, np.uint8), cv2.IMREAD_UNCHANGED)
    assert np.array_equal(result[~HOLE], pixels[~HOLE]) and not np.array_equal(result[HOLE], pixels[HOLE])


@pytest.mark.parametrize("mode", ["1", "P", "LA", "I;16", "CMYK"])
def test_a_preview_is_small_and_in_a_format_that_browsers_show(client, mode):
    reply = post(client, "/preview", image=file_of(Image.new(mode, (5120, 4)), "TIFF"))
    preview = picture_in(reply)
    assert (preview.size, reply.headers["x-photo-size"]) == ((2560, 2), "5120x4")
    assert preview.format in ("JPEG", "PNG") and preview.mode in ("L", "LA", "RGB")


def test_guided_fills_are_those_of_the_python_call(client):
    classes, edges = (
        np.where(box(HOLE.shape, 0, 16, 0, 56), SKY, GRASS).astype(np.uint8),
        box(HOLE.shape, 16, 17, 0, 56),
    )
    for fields, guide in [
        ({"guide": classes}, Guide.from_classes(classes)),
        ({"guide": classes // 190, "labels": '{"0": "sky", "1": "grass"}'}, Guide.from_classes(classes)),
        ({"guide": ~edges, "guide_kind": "edge"}, Guide.from_edges(edges)),
    ]:
        reply = post(client, "/fill/guided", image=PHOTO, mask=HOLE, **fields)
        assert np.array_equal(picture_in(reply), small_model().fill(PHOTO, HOLE, guide))


def test_a_layout_is_a_guide_as_it_comes(client):
    photo = PHOTO.copy()
    photo[HOLE] = 255, 0, 0
    reply = post(client, "/layout", image=photo)
    layout, truth = reply.json(), RedCars().segment(photo)
    png, car = base64.b64decode(layout["png"]), layout["segments_info"][0]
    assert np.array_equal(np.asarray(Image.open(io.BytesIO(png))) @ [1, 256, 65536], truth.ids)
    assert [car[key] for key in ("name", "category_id", "area", "bbox")] == ["car", CAR, 144, [20, 10, 12, 12]]
    filled = post(client, "/fill/guided", image=photo, mask=HOLE, guide=png, labels=reply.content)
    assert np.array_equal(picture_in(filled), small_model().fill(photo, HOLE, truth.guide()))

    behind = post(client, "/layout", image=photo, mask=HOLE).json()
    assert {segment["name"] for segment in behind["segments_info"]} == {"sky", "grass"}
    automatic = Editor(small_model(), segmenter=RedCars()).auto(photo, HOLE).fill()
    assert np.array_equal(picture_in(post(client, "/fill", image=photo, mask=HOLE, auto=True)), automatic)


def test_marks_reach_the_network_as_hole_and_guide():
    runtime = Smooth(size=128)
    with serving(Inpainter(runtime)) as client:
        line = {"lines": [[[24, 20.5], [32, 20.5]]]}
        for guiding in (line | {"tool": "edge"}, line | {"tool": "class", "category": "Car", "width": 3}):
            picture_in(post(client, "/fill/drawn", image=PHOTO, marks=json.dumps([STROKE, guiding])))
        picture_in(post(client, "/fill", image=PHOTO, mask=HOLE, auto=True))
    (_, hole, sketched), (_, _, painted), _, (_, _, guessed) = runtime.calls[-4:]
    assert guessed[0, 0].all() and not guessed[0, 1:].any()  # classes without boundaries, as `fill --auto` gives
    assert hole[0, 0, 17:23, 20:36].all() and not hole[0, 0, :14].any()
    assert (sketched[0, 2, 20, 25:31] == 2).all() and not sketched[0, :2].any()
    assert painted[0, 0, [16, 20, 24], 28].tolist() == [CLASS_OF_ID[each] for each in (SKY, CAR, GRASS)]


@pytest.mark.parametrize("size", [16, 64])  # reduced, and at full resolution
def test_a_sketch_is_joined_by_the_edges_around_the_hole_but_not_by_its_rim(size):
    photo = np.full((40, 56, 3), 90, np.uint8)
    photo[:, 36:] = 250
    photo[HOLE] = PHOTO[HOLE]
    edges = edges_around(photo, HOLE, size, 4)
    assert edges[6:26, 33:40].any(1).all() and not edges[:, :32].any()


@given(st.lists(st.tuples(st.floats(-20, 80), st.floats(-20, 60)), min_size=1, max_size=4), st.floats(1, 30))
def test_a_stroke_covers_what_is_within_half_its_width(points, width):
    marks = parse_marks([{"tool": "hole", "lines": [[list(point) for point in points]], "width": width}])
    hole, corners = draw_marks(marks, HOLE.shape).hole, np.array([*points, points[-1]])
    path = np.linspace(corners[:-1], corners[1:], 200).reshape(-1, 2)
    y, x = np.indices(HOLE.shape)[..., None] + 0.5
    distance = np.hypot(x - path[:, 0], y - path[:, 1]).min(2)
    assert hole[distance < width / 2 - 1.5].all() and not hole[distance > width / 2 + 2].any()


@given(st.integers(0, 1000))
def test_outlines_draw_their_mask_again(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(30, 40)), 2) > 0
    marks = parse_marks([{"tool": "hole", "lines": outlines(mask, (9, 4), 0), "closed": True}])
    assert np.array_equal(draw_marks(marks, HOLE.shape).hole, np.pad(mask, [(4, 6), (9, 7)]))


@given(st.integers(0, 1000))
def test_a_crossing_outline_is_filled_by_the_even_odd_rule(seed):
    points = np.random.default_rng(seed).uniform(-30, 80, (12, 2))
    hole = draw_marks(parse_marks([{"tool": "hole", "lines": [points.tolist()], "closed": True}]), HOLE.shape).hole
    contour = points.astype(np.float32)
    depth = np.reshape(
        [cv2.pointPolygonTest(contour, (x + 0.5, y + 0.5), True) for y, x in np.ndindex(40, 56)], (40, 56)
    )
    assert hole[depth > 0.01].all() and not hole[depth < -2].any()


def test_classes_are_painted_at_once_as_they_would_be_in_turn():
    layout = RedCars().segment(PHOTO)
    painting, expected = noise(40, 56) % 134, layout
    for index in np.unique(painting)[1:].tolist():
        expected = expected.painted(painting == index, index)
    painted = layout.under(painting)
    assert np.array_equal(painted.ids, expected.ids) and np.array_equal(painted.classes, expected.classes)


def test_memory_does_not_follow_the_number_of_classes(client):
    peaks, photo = [], file_of(np.zeros((700, 700), np.uint8))
    for categories in ([CAR] * len(IDS), IDS):
        dots = [
            {"tool": "class", "category": each, "lines": [[[i % 12, i // 12]]]} for i, each in enumerate(categories)
        ]
        tracemalloc.start()
        try:
            picture_in(post(client, "/fill/drawn", image=photo, marks=json.dumps(dots)))
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def drawn(*marks):
    return {"route": "/fill/drawn", "mask": None, "marks": json.dumps(marks)}


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"mask": None}, 422, "mask: Field required"),
        ({"image": "examples/photo.jpg"}, 422, "image: upload the file itself"),
        ({"image": b"<html>"}, 422, "image: not an image"),
        ({"image": b""}, 422, "image: not an image"),
        ({"image": file_of(PHOTO)[:900]}, 422, "image: damaged"),
        ({"mask": HOLE.T}, 422, "the mask is 40x56 but the upright photo is 56x40"),
        ({"mask": HOLE & False}, 422, "the mask is empty"),
        ({"mask": HOLE | True}, 422, "covers the whole photo"),
        ({"seed": "first"}, 422, "seed: .*integer"),
        ({"sead": 1}, 422, "sead: "),
        ({"grow": -1}, 422, "grow: "),
        ({"format": "exe"}, 422, "format: .*'png'"),
        ({"quality": 50}, 422, "PNG is lossless"),
        ({"route": "/fill?seed=3"}, 422, "seed: .*not in the URL"),
        ({"route": "/fill/guided", "guide": HOLE}, 422, "guide: cannot tell .* `labels`.* `guide_kind`"),
        ({"route": "/fill/guided", "guide": HOLE[1:], "guide_kind": "edge"}, 422, "the guide is 56x39"),
        ({"route": "/fill/guided", "guide": HOLE, "labels": "pyproject.toml"}, 422, "labels: cannot be read as JSON"),
        ({"route": "/fill/guided", "guide": HOLE, "labels": "[" * 10**5}, 422, "labels: cannot be read as JSON"),
        ({"route": "/fill/guided", "guide": HOLE, "labels": '[{"id": 1e999}]'}, 422, "guide: "),
        ({"route": "/fill/guided", "guide": HOLE, "labels": b" " * 4_000_001}, 413, "labels: over the limit"),
        (drawn(STROKE, STROKE | {"tool": "erase"}), 422, "leave no hole"),
        (drawn(STROKE | {"lines": [[[1, float("nan")]]]}), 422, r"marks: 0\.lines\.0\.0\.1"),
        (drawn(STROKE | {"tool": "class"}), 422, "needs a category"),
        (drawn(STROKE | {"tool": "class", "category": "gras"}), 422, "nearest are: grass"),
        (drawn(STROKE | {"tool": "class", "category": 1}, STROKE | {"tool": "edge"}), 422, "not both"),
        (drawn(STROKE | {"lines": [[[1, 1]] * 20_001]}), 422, "more than 20000 points"),
        (drawn(STROKE | {"width": 30_000}), 422, "times over"),
    ],
)
def test_bad_input_is_refused_with_its_cause(client, changes, status, cause):
    fields = {"route": "/fill", "image": PHOTO, "mask": HOLE} | changes
    got, detail = refusal(post(client, **{name: value for name, value in fields.items() if value is not None}))
    assert got == status and re.search(cause, detail), detail


def test_a_body_that_is_not_one_form_is_refused(client):
    assert refusal(client.post("/fill", json={"image": "a.jpg"}))[0] == 415
    assert refusal(client.post("/fill", content=b"x", headers={"content-type": "multipart/form-data"}))[0] == 400
    twice = [("image", file_of(PHOTO)), ("image", file_of(PHOTO)), ("mask", file_of(HOLE))]
    assert "image: given more than once" in refusal(client.post("/fill", files=twice))[1]


@pytest.mark.parametrize(("field", "side"), [("image", 8100), ("mask", 8100), ("guide", 8100), ("image", 60_000)])
def test_too_many_pixels_are_refused_before_any_are_decoded(client, monkeypatch, field, side):
    fields = dict.fromkeys(("image", "mask", "guide"), file_of(HOLE)) | {field: png_header(side, side)}
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", None)
    status, detail = refusal(post(client, "/fill/guided", **fields))
    assert status == 413 and re.match(f"{field}: .* 65 megapixels", detail)


def test_the_schema_lists_every_route_with_the_replies_that_it_gives(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert set(paths) == {"/fill", "/fill/guided", "/fill/drawn", "/layout", "/preview", "/classes", "/health"}
    for route in (each["post"] for each in paths.values() if "post" in each):
        assert list(route["requestBody"]["content"]) == ["multipart/form-data"]
        for status in ("413", "422", "503"):
            assert route["responses"][status]["content"]["application/json"]["schema"]["$ref"].endswith("/Refusal")
    assert "image/png" in paths["/fill"]["post"]["responses"]["200"]["content"]
    assert {"id": SKY, "name": "sky", "isthing": False} in client.get("/classes").json()
