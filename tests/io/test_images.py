import io

import cv2
import numpy as np
import pytest
import tifffile
from file_helpers import PROFILE, exif_with, opened, png, saved
from fill_helpers import box, noise
from PIL import Image, JpegImagePlugin

from fastfill.errors import InputError
from fastfill.io.encoding import encode
from fastfill.io.images import read_photo
from fastfill.io.pixel_limit import own_pixel_limit

LOSSLESS = {
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA"],
    "TIFF": ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"],
    "WEBP": ["RGB", "RGBA"],
    "BMP": ["L", "P", "RGB"],
    "GIF": ["P"],
}


@pytest.mark.parametrize(("format", "mode"), [(format, mode) for format in LOSSLESS for mode in LOSSLESS[format]])
def test_lossless_files_come_back_the_same(file, format, mode):
    image = Image.fromarray(noise(21, 34, 4)).convert("RGBA" if "A" in mode else "RGB").convert(mode)
    source = saved(image, format, lossless=True, exact=True)
    photo = read_photo(file(source))
    out = opened(encode(photo, format))
    assert (out.format, out.mode) == (format, mode)
    assert np.array_equal(out.convert("RGBA"), opened(source).convert("RGBA"))


@pytest.mark.parametrize(
    ("mode", "key"), [("L", 2), ("RGB", (2, 2, 2)), ("P", 2), ("P", bytes([255, 100, 0])), ("1", 0)]
)
def test_a_clear_colour_stays_clear(file, mode, key):
    source = saved(Image.fromarray(noise(21, 34) % 4).convert(mode), "PNG", transparency=key)
    expected = np.asarray(opened(source).convert("RGBA"))
    assert expected[..., 3].min() == 0
    assert np.array_equal(opened(encode(read_photo(file(source)), "PNG")).convert("RGBA"), expected)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_sixteen_bit_png(file, channels):
    pixels = noise(21, 34, channels, dtype=np.uint16)
    chunks = b"eXIf" + exif_with({274: 6, 315: "Ada"})[6:], b"tEXtTitle\0Dawn", b"cICP\x09\x10\0\1", b"gAMA\0\0\xb1\x8f"
    photo = read_photo(file(png(pixels, *chunks)))
    assert np.array_equal(photo.pixels, np.rot90(pixels, -1))
    out = encode(photo, "PNG")
    order = {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[channels]
    decoded = cv2.imdecode(np.frombuffer(out, np.uint8), cv2.IMREAD_UNCHANGED)
    assert np.array_equal(np.atleast_3d(decoded), photo.pixels[..., order])
    assert all(chunk in out for chunk in chunks[1:])
    assert dict(opened(out).getexif()) == {315: "Ada"}


@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bit_clear_colour(file, channels):
    pixels = noise(5, 6, channels, dtype=np.uint16)
    photo = read_photo(file(png(pixels, b"tRNS" + pixels[2, 3].astype(">u2").tobytes())))
    assert np.array_equal(photo.colour, pixels)
    assert np.array_equal(photo.alpha == 0, box((5, 6), 2, 3, 3, 4))


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("order", "<>")
def test_sixteen_bit_tiff(file, channels, order):
    pixels, source = noise(21, 34, channels, dtype=np.uint16).squeeze(), io.BytesIO()
    tags = [(274, "H", 1, 6), (315, "s", 0, "Ada")]
    with tifffile.TiffWriter(source, byteorder=order) as tiff:
        tiff.write(pixels, iccprofile=PROFILE, extratags=tags, compression="zlib")
        tiff.write(pixels[::2, ::2], subfiletype=1)
    with tifffile.TiffFile(io.BytesIO(encode(read_photo(file(source.getvalue())), "TIFF"))) as out:
        (page,) = out.pages
        assert np.array_equal(page.asarray(), np.rot90(pixels, -1))
        assert (page.iccprofile, page.tags[315].value, page.tags.get(274)) == (PROFILE, "Ada", None)


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_jpeg_keeps_its_tables_and_its_size(file, subsampling):
    image = Image.fromarray(cv2.resize(noise(12, 16, 3), (160, 128), interpolation=cv2.INTER_CUBIC))
    source = saved(image, "JPEG", quality=63, subsampling=subsampling, progressive=True)
    photo = read_photo(file(source))
    out = encode(photo, "JPEG")
    assert opened(out).quantization == opened(source).quantization
    assert JpegImagePlugin.get_sampling(opened(out)) == subsampling
    assert len(out) == pytest.approx(len(source), rel=0.06)
    assert opened(encode(photo, "JPEG", 90)).quantization == opened(saved(image, "JPEG", quality=90)).quantization


def test_webp_stays_lossy_or_lossless_unless_told(file):
    image = Image.fromarray(noise(21, 34, 3))
    assert b"VP8 " in encode(read_photo(file(saved(image, "WEBP", icc_profile=PROFILE))), "WEBP")
    lossless = read_photo(file(saved(image, "WEBP", lossless=True, icc_profile=PROFILE)))
    assert b"VP8L" in encode(lossless, "WEBP")
    assert b"VP8 " in encode(lossless, "WEBP", 80)


def test_cmyk_stays_cmyk_where_the_format_has_it(file):
    photo = read_photo(file(saved(Image.new("CMYK", (16, 16), (0, 255, 255, 0)), "JPEG", quality=100)))
    assert opened(encode(photo, "JPEG")).getpixel((8, 8)) == (0, 255, 255, 0)
    assert opened(encode(photo, "PNG")).getpixel((8, 8)) == (255, 0, 0)


def test_a_format_that_would_lose_alpha_is_refused(file):
    with pytest.raises(InputError, match="transparency"):
        encode(read_photo(file(saved(Image.fromarray(noise(4, 4, 4)), "PNG"))), "JPEG")


def test_bad_files_are_named(file):
    image = Image.fromarray(noise(64, 64, 3))
    for data, message in [
        (b"", "not an image"),
        (saved(image, "JPEG")[:1500], "damaged"),
        (saved(image, "PNG")[:1500], "damaged"),
        (saved(image, "GIF", save_all=True, append_images=[image.rotate(90)]), "2 frames"),
        (saved(image.convert("F"), "TIFF"), "not supported"),
    ]:
        with pytest.raises(InputError, match=f"file: .*{message}"):
            read_photo(file(data))


def test_the_pixel_limit_is_read_from_the_header(file):
    before, pixel = Image.MAX_IMAGE_PIXELS, noise(1, 1, 1, dtype=np.uint16)
    with own_pixel_limit(), pytest.raises(InputError, match=r"20000x13000 .* 256 megapixels"):
        read_photo(file(png(pixel, size=(20000, 13000))))
    assert before == Image.MAX_IMAGE_PIXELS
