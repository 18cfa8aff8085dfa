"""The page in headless Chromium, which must be on the PATH: without it these tests fail, and do not skip."""

import http.server
import json
import shutil
import threading

import numpy as np
import pytest
from fill_helpers import Smooth, box, noise
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright
from serve_helpers import CAR, file_of, serving

from fastfill.inpaint import Inpainter
from fastfill.io.categories import CLASS_OF_ID
from fastfill.io.encoding import encode
from fastfill.io.images import Photo, read_photo

WIDTH, HEIGHT = 3000, 300  # wider than the preview
PHOTO = np.kron(noise(HEIGHT // 10, WIDTH // 10, 3) // 2, np.ones((10, 10, 1), np.uint8))
PHOTO[CAR_SHAPE := box(PHOTO.shape, 100, 160, 2400, 2480)] = 255, 0, 0
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert path, "these tests need Chromium; on Debian: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def runtime():
    return Smooth(size=64)


@pytest.fixture(scope="module")
def address(runtime):
    with serving(Inpainter(runtime)) as client:
        yield str(client.base_url).rstrip("/")


@pytest.fixture
def page(browser, address):
    """A tab that may raise no error, break no rule of the page's policy, and load nothing from elsewhere."""
    page, faults = browser.new_page(viewport={"width": 1000, "height": 600}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: address not in request.url and faults.append(request.url))
    yield page
    page.close()
    assert not faults


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def drop(page, name, data):
    expect(page.locator("#open")).to_be_enabled()
    make = """([name, bytes]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(JSON.parse(bytes))], name));
        return transfer;
    }"""
    page.dispatch_event("#view", "drop", {"dataTransfer": page.evaluate_handle(make, [name, json.dumps(list(data))])})


def drag(page, *points):
    """Through points of the photo."""
    area = page.locator("#marks").bounding_box()
    for index, (x, y) in enumerate(points):
        page.mouse.move(area["x"] + x * area["width"] / WIDTH, area["y"] + y * area["height"] / HEIGHT)
        if not index:
            page.mouse.down()
    page.mouse.up()


def filled(page, button="Fill"):
    press(page, button)
    expect(page.get_by_role("status")).to_contain_text("Filled in")


def downloaded(page):
    with page.expect_download() as download:
        press(page, "Download")
    return download.value.suggested_filename, np.asarray(Image.open(download.value.path()))


def test_brush_click_fill_compare_undo_and_download(page, address):
    page.goto(address)
    drop(page, "notes.jpg", b"not a photo")
    expect(page.get_by_role("status")).to_contain_text("not an image")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    drop(page, "<b>my.photo.png", file_of(np.rot90(PHOTO), exif=exif))
    expect(page.locator("#about")).to_contain_text(f"<b>my.photo.png, {WIDTH}")
    expect(page.locator("#fill")).to_be_disabled()

    page.get_by_label("Brush size").fill("12")  # 49 pixels of the photo
    drag(page, (300, 150), (700, 150))
    drag(page, (1500, 150))
    page.keyboard.press("Control+z")
    page.get_by_label("Eraser").check()
    drag(page, (500, 100), (500, 200))
    filled(page)
    name, first = downloaded(page)
    changed = (first != PHOTO).any(2)
    assert name.endswith("my.photo-filled.png") and first.shape == PHOTO.shape
    assert changed[132:168, 300:465].mean() > 0.99 and changed[132:168, 535:700].mean() > 0.99
    assert not changed[~box(PHOTO.shape, 118, 182, 268, 732)].any() and not changed[:, 485:515].any()

    press(page, "Compare")
    expect(page.get_by_alt_text("The photo as it was opened")).to_be_visible()
    assert page.locator("#original").get_attribute("src") != page.locator("#photo").get_attribute("src")
    press(page, "Compare")
    page.get_by_label("Click an object").check()
    expect(page.get_by_role("status")).to_contain_text("Click the object")
    drag(page, (2440, 130))
    expect(page.get_by_role("status")).to_contain_text("Marked: car")
    filled(page)
    second = downloaded(page)[1]
    assert second[CAR_SHAPE].max() < 200 and np.array_equal(second[:, :2360], first[:, :2360])
    filled(page, "Try another")
    assert not np.array_equal(downloaded(page)[1], second)
    for _ in range(3):
        press(page, "Undo")
    assert np.array_equal(downloaded(page)[1], first)


def test_sketches_and_classes_guide_the_fill_at_any_zoom(page, address, runtime):
    page.goto(address)
    expect(page.locator("#open")).to_be_enabled()
    page.set_input_files("#file", {"name": "a.tif", "mimeType": "image/tiff", "buffer": file_of(PHOTO, "TIFF")})
    press(page, "Zoom in")
    drag(page, (1450, 150), (1550, 150))
    page.get_by_label("Sketch edges").check()
    drag(page, (1400, 150), (1600, 150))
    expect(page.get_by_label("Paint a class")).to_be_disabled()
    filled(page)
    assert any((guide[0, 2] == 2).any() for _, _, guide in runtime.calls if guide is not None)

    press(page, "Undo")
    press(page, "Clear marks")
    page.get_by_label("Class to paint").select_option(label="car")
    page.get_by_label("Result").select_option("png")
    drag(page, (1200, 150))
    filled(page)
    assert (runtime.calls[-1][2][0, 0] == CLASS_OF_ID[CAR]).any()
    name, result = downloaded(page)
    assert name == "a-filled.png" and np.allclose(np.argwhere((result != PHOTO).any(2)).mean(0), (150, 1200), atol=4)


@pytest.mark.parametrize(("suffix", "format"), [("heic", "HEIF"), ("avif", "AVIF")])
def test_heic_and_avif_are_shown_and_saved_as_they_came(page, address, suffix, format):
    page.goto(address)
    assert f".{suffix}" in page.locator("#file").get_attribute("accept").split(",")
    drop(page, f"IMG_1.{suffix.upper()}", encode(Photo(PHOTO[:64, :640], "RGB"), format))
    expect(page.locator("#photo")).to_have_js_property("naturalWidth", 640)
    drag(page, (1500, 150))
    filled(page)
    with page.expect_download() as download:
        press(page, "Download")
    assert download.value.suggested_filename == f"IMG_1-filled.{suffix}"
    assert read_photo(download.value.path()).format == format


def test_the_api_page_lists_the_routes_and_calls_them(page, address):
    page.goto(f"{address}/docs")
    section = page.locator("section", has=page.get_by_role("heading", name="POST /fill", exact=True))
    for name, pixels in (("image", noise(30, 40, 3)), ("mask", box((30, 40), 5, 9, 5, 9))):
        file = {"name": "a.png", "mimeType": "image/png", "buffer": file_of(pixels)}
        section.get_by_label(name, exact=True).set_input_files(file)
    section.get_by_role("button", name="Send").click()
    expect(section.locator("output img")).to_have_js_property("naturalWidth", 40)
    expect(page.locator("section")).to_have_count(7)


def test_a_page_on_another_origin_can_neither_use_nor_read_the_server(browser, address, runtime):
    other = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=other.serve_forever, args=(0.01,)).start()
    attempts = """async ([address, image]) => {
        const body = new FormData();
        body.append("image", new Blob([new Uint8Array(image)]));
        body.append("marks", '[{"tool": "hole", "lines": [[[2, 2]]]}]');
        await fetch(`${address}/fill/drawn`, { method: "POST", body, mode: "no-cors" }).catch(() => {});
        return fetch(`${address}/health`).then(() => "read", () => "refused");
    }"""
    page, arguments = browser.new_page(), [address, list(file_of(noise(6, 6, 3)))]
    try:
        # The server's own page comes last, to show that the same calls work from there.
        for origin, outcome in ((f"http://localhost:{other.server_port}", ("refused", 0)), (address, ("read", 1))):
            page.goto(origin)
            before = len(runtime.calls)
            assert (page.evaluate(attempts, arguments), len(runtime.calls) - before) == outcome
    finally:
        page.close()
        other.shutdown()
        other.server_close()
