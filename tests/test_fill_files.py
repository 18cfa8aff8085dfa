import base64
import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from fill_helpers import box, noise
from PIL import ExifTags, Image, ImageCms, ImageOps, IptcImagePlugin, JpegImagePlugin, PngImagePlugin
from scipy import ndimage

from fastfill.cli.startup import own_pixel_limit
from fastfill.data.encoding import encode
from fastfill.data.holes import grow_hole, read_hole
from fastfill.data.photos import read_photo
from fastfill.errors import InputError

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
IFD = ExifTags.IFD


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def png(pixels, *chunks, size=None):
    """An unfiltered 16-bit PNG, written without the code under test."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBB3x", *(size or (width, height)), 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    parts = [b"IHDR" + header, *chunks, b"IDAT" + data, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts
    )


def exif_with(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


@pytest.fixture
def file(tmp_path):
    def write(data):
        (tmp_path / "file").write_bytes(data)
        return tmp_path / "file"

    return write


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


def test_a_planar_sixteen_bit_tiff_is_read_right_or_refused(file):
    pixels, source = noise(3, 21, 34, dtype=np.uint16), io.BytesIO()
    tifffile.imwrite(source, pixels, photometric="rgb", planarconfig="separate", compression="zlib")
    try:
        assert np.array_equal(read_photo(file(source.getvalue())).pixels, np.moveaxis(pixels, 0, 2))
    except InputError as error:
        assert "interleaved" in str(error)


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


@pytest.fixture
def camera_jpeg():
    """A JPEG with a preview in every place where one is known to hide."""
    preview = saved(Image.fromarray(noise(8, 8, 3)), "JPEG")
    exif = exif_with(
        {274: 6, 315: "Ada", IFD.Exif: {36867: "2020:01:02 03:04:05", 37500: preview}, IFD.GPSInfo: {1: "N"}}
    )
    first = exif[6:]
    link = 10 + 12 * struct.unpack_from(">H", first, 8)[0]
    second = struct.pack(">HHHIIHHIII", 2, 513, 4, 1, len(first) + 30, 514, 4, 1, len(preview), 0) + preview
    exif = exif[:6] + first[:link] + struct.pack(">I", len(first)) + first[link + 4 :] + second
    text = base64.b64encode(preview).decode()
    xmp = f"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
      <rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:tiff="http://ns.adobe.com/tiff/1.0/" xmlns:v="v"
        xmlns:c="http://ns.google.com/photos/1.0/camera/" c:MotionPhoto="1" tiff:Orientation="6" v:original="{text}">
      <xmp:Label>Café</xmp:Label><xmp:Thumbnails><rdf:Alt><rdf:li>{text}</rdf:li></rdf:Alt></xmp:Thumbnails>
      </rdf:Description></rdf:RDF></x:xmpmeta>"""
    iptc = b"\x1c\2\x78\0\4Dawn\x1c\2\xca" + struct.pack(">H", len(preview)) + preview
    resources = b"Photoshop 3.0\0" + b"".join(
        struct.pack(">4sHHI", b"8BIM", key, 0, len(data)) + data + bytes(len(data) % 2)
        for key, data in [(0x0404, iptc), (0x040C, preview)]
    )
    extra = struct.pack(">HH", 0xFFED, len(resources) + 2) + resources
    options = {"exif": exif, "xmp": xmp.encode(), "icc_profile": PROFILE, "comment": b"Hello", "dpi": (300, 300)}
    image = Image.fromarray(noise(21, 34, 3))
    data = saved(image, "MPO", save_all=True, append_images=[opened(preview)], **options)
    data = data[:2] + extra + data[2:]
    assert opened(data).getexif().get_ifd(IFD.IFD1)[514] == len(preview)
    assert opened(data).n_frames == 2
    assert 0x040C in opened(data).info["photoshop"]
    return data + b"\0\0\0\x18ftypmp42"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_metadata_survives_and_previews_do_not(file, camera_jpeg, format):
    photo = read_photo(file(camera_jpeg))
    assert np.array_equal(photo.pixels, ImageOps.exif_transpose(opened(camera_jpeg)))
    data = encode(read_photo(file(encode(photo, format))), format)
    out = opened(data)
    exif = out.getexif()
    assert (out.size, out.info["icc_profile"], exif[315], exif.get(274)) == ((21, 34), PROFILE, "Ada", None)
    assert exif.get_ifd(IFD.Exif) == {36867: "2020:01:02 03:04:05"}
    assert exif.get_ifd(IFD.GPSInfo) == {1: "N"}
    assert "<xmp:Label>Café</xmp:Label>".encode() in data
    for trace in (b"\xff\xd8\xff", b"/9j/", b"Orientation", b"MotionPhoto", b"ftyp", b"MPF"):
        assert trace not in data[1:]
    if format in ("JPEG", "TIFF"):
        assert IptcImagePlugin.getiptcinfo(out) == {(2, 120): b"Dawn"}
        assert out.info["dpi"] == (300, 300)


def test_png_text_survives_unless_it_holds_a_picture(file):
    image, chunks = Image.fromarray(noise(8, 8, 3)), PngImagePlugin.PngInfo()
    text = {"Title": "夜明け", "parameters": "a" * 2000}
    for key, value in {**text, "preview": base64.b64encode(saved(image, "PNG")).decode()}.items():
        chunks.add_text(key, value)
    assert opened(encode(read_photo(file(saved(image, "PNG", pnginfo=chunks))), "PNG")).text == text


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0MM\0*\0\0\0\x08\0\x05\1\x12"])
def test_damaged_metadata_does_not_cost_the_photo(file, exif):
    source = saved(Image.fromarray(noise(8, 8, 3)), "JPEG", exif=exif, xmp=b"<x", dpi=(72, 72))
    assert np.array_equal(read_photo(file(source)).pixels, opened(source))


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


HOLE = box((24, 32), 4, 12, 8, 24)


def mask(inside, outside=0, dtype=np.uint8):
    return Image.fromarray(np.where(HOLE[..., None], inside, outside).astype(dtype).squeeze())


def with_palette(*colours):
    image = mask(1)
    image.putpalette(colours)
    return image


def with_clear_margin():
    image = mask((255, 255), (0, 255))
    image.paste((255, 0), (0, 20, 32, 24))
    return image


MASKS = {
    "white": saved(mask(255), "PNG"),
    "0 and 1": saved(mask(1), "PNG"),
    "1 bit": saved(mask(255).convert("1"), "PPM"),
    "16 bits": saved(mask(65535, 300, np.uint16), "PNG"),
    "16 bits, 0 and 1": png(HOLE[..., None].repeat(3, 2)),
    "grey edges": saved(Image.fromarray(np.where(HOLE, 128 | noise(24, 32), noise(24, 32) // 2)), "PNG"),
    "JPEG": saved(mask(255), "JPEG", quality=60),
    "blue": saved(mask((0, 0, 255)), "PNG"),
    "palette": saved(with_palette(0, 0, 0, 128, 0, 0), "PNG"),
    "palette with a clear entry": saved(with_palette(255, 255, 255, 0, 0, 0), "PNG", transparency=0),
    "opaque RGBA": saved(mask(255, (0, 0, 0, 255)), "PNG"),
    "black on clear": saved(mask((0, 0, 0, 255)), "PNG"),
    "white on clear white": saved(mask(255, (255, 0)), "PNG"),
    "faint red on clear": saved(mask((255, 0, 0, 100)), "PNG"),
    "cut-out": saved(Image.fromarray(np.dstack([noise(24, 32, 3), HOLE * np.uint8(255)])), "PNG"),
    "clear margin": saved(with_clear_margin(), "PNG"),
    "turned": saved(mask(255).rotate(90, expand=True), "PNG", exif=exif_with({274: 6})),
}


@pytest.mark.parametrize("name", MASKS)
def test_every_way_of_saving_a_mask_gives_the_same_hole(file, name):
    assert np.array_equal(read_hole(file(MASKS[name])), HOLE)
    assert np.array_equal(read_hole(file(MASKS[name]), invert=True), ~HOLE)


def test_a_photo_given_as_the_mask_is_refused(file):
    with pytest.raises(InputError, match="looks like a photo"):
        read_hole(file(saved(Image.fromarray(noise(64, 64, 3)), "PNG")))


@pytest.mark.parametrize("margin", [0, 1, 5, 1000])
def test_growing_follows_euclidean_distance(margin):
    assert np.array_equal(grow_hole(HOLE, margin), ndimage.distance_transform_edt(~HOLE) <= margin)
