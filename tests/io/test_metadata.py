import base64
import struct
import urllib.parse
from xml.etree import ElementTree

import numpy as np
import pytest
from file_helpers import PROFILE, exif_with, opened, saved
from fill_helpers import noise
from PIL import ExifTags, Image, ImageOps, IptcImagePlugin, PngImagePlugin

from fastfill.io.encoding import encode
from fastfill.io.images import read_photo
from fastfill.io.metadata.xmp import clean_xmp

IFD = ExifTags.IFD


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
    text = {"Title": "夜明け", "parameters": "a lighthouse, " * 150}
    for key, value in {**text, "preview": base64.b64encode(saved(image, "PNG")).decode()}.items():
        chunks.add_text(key, value)
    assert opened(encode(read_photo(file(saved(image, "PNG", pnginfo=chunks))), "PNG")).text == text


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0MM\0*\0\0\0\x08\0\x05\1\x12"])
def test_damaged_metadata_does_not_cost_the_photo(file, exif):
    source = saved(Image.fromarray(noise(8, 8, 3)), "JPEG", exif=exif, xmp=b"<x", dpi=(72, 72))
    assert np.array_equal(read_photo(file(source)).pixels, opened(source))


PICTURES = {
    "base64 TIFF": base64.b64encode(saved(Image.fromarray(noise(16, 16, 3)), "TIFF")).decode(),
    "base64 AVIF, in lines": base64.encodebytes(saved(Image.fromarray(noise(16, 16, 3)), "AVIF")).decode(),
    "URL-encoded JPEG": urllib.parse.quote(saved(Image.fromarray(noise(16, 16, 3)), "JPEG")),
    "hexadecimal": noise(16, 16, 3).tobytes().hex(" "),
    "a list of values": str(noise(16, 16, 3).tolist()),
}


def packet(body, attributes=""):
    return f"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
      <rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:v="http://example.com/v/"
        xmlns:m="http://www.metadataworkinggroup.com/schemas/regions/" xmlns:lr="http://ns.adobe.com/lightroom/1.0/"
        xmlns:p="http://ns.microsoft.com/photo/1.2/t/Region#" xmlns:e="http://iptc.org/std/Iptc4xmpExt/2008-02-29/"
        xmlns:g="http://ns.google.com/photos/1.0/panorama/" {attributes}>{body}</rdf:Description>
      </rdf:RDF></x:xmpmeta>""".encode()


def bag(name, *items):
    return f"<{name}><rdf:Bag>{''.join(f'<rdf:li>{item}</rdf:li>' for item in items)}</rdf:Bag></{name}>"


@pytest.mark.parametrize("kind", PICTURES)
def test_a_picture_stored_as_text_is_dropped_even_from_a_listed_field(file, kind):
    text, chunks = PICTURES[kind], PngImagePlugin.PngInfo()
    chunks.add_text("Comment", text)
    chunks.add_text("Author", "Ada")
    chunks.add_itxt("XML:com.adobe.xmp", packet(bag("dc:description", text)))
    exif = exif_with({270: text, 40092: text.encode("utf-16-le"), IFD.Exif: {37510: b"ASCII\0\0\0" + text.encode()}})
    source = saved(Image.new("RGB", (8, 8)), "PNG", pnginfo=chunks, exif=exif)
    assert read_photo(file(source)).info == {"Author": "Ada"}


def test_what_is_not_listed_is_dropped_and_prose_in_any_script_is_kept(file):
    caption, chunks = "Shot on 12 May 2021 at f/2.8, see https://example.com/a/1?b=2.\n" * 3, PngImagePlugin.PngInfo()
    chunks.add_text("Description", caption)
    chunks.add_text("faces", "Ada")
    chunks.add_itxt("XML:com.adobe.xmp", packet("<v:who>Ada</v:who>", 'g:ProjectionType="equirectangular"'))
    title = "夜明け、一 です".encode("utf-16-le") * 40
    source = saved(Image.new("RGB", (8, 8)), "PNG", pnginfo=chunks, exif=exif_with({40091: title, 50000: "Ada"}))
    data = encode(read_photo(file(source)), "PNG")
    assert b"Ada" not in data and b'GPano:ProjectionType="equirectangular"' in data
    assert (opened(data).text["Description"], opened(data).getexif()[40091]) == (caption, title)


@pytest.mark.parametrize(
    "tag",
    [
        '<m:Regions rdf:parseType="Resource">'
        + bag("m:RegionList", '<rdf:Description m:Name="Ada L"/>')
        + "</m:Regions>",
        '<v:RegionInfo rdf:parseType="Resource"><p:PersonDisplayName>Ada L</p:PersonDisplayName></v:RegionInfo>',
        bag("e:PersonInImage", "Ada L"),
    ],
)
def test_the_name_of_a_tagged_face_is_dropped_with_the_keywords_that_repeat_it(file, tag):
    xmp = packet(tag + bag("dc:subject", "Ada L", "beach") + bag("lr:hierarchicalSubject", "People|Ada L"))
    iptc = b"\x1c\2\x19\0\5Ada L\x1c\2\x19\0\5beach"
    resources = b"Photoshop 3.0\0" + struct.pack(">4sHHI", b"8BIM", 0x0404, 0, len(iptc)) + iptc
    extra = struct.pack(">HH", 0xFFED, len(resources) + 2) + resources
    exif = exif_with({40094: "Ada L;beach\0".encode("utf-16-le")})
    data = encode(read_photo(file(saved(Image.new("RGB", (8, 8)), "JPEG", xmp=xmp, exif=exif, extra=extra))), "JPEG")
    assert b"Ada" not in data.replace(b"\0", b"") and data.replace(b"\0", b"").count(b"beach") == 3
    assert ElementTree.fromstring(opened(data).info["xmp"]).findtext(".//{*}subject/*/*") == "beach"


@pytest.mark.parametrize("body", ["<v:a>b</v:a>" * 60_000, "<dc:a>" * 20_000 + "b" + "</dc:a>" * 20_000], ids=len)
def test_a_wide_or_deep_packet_is_read(body):
    assert b"beach" in clean_xmp(packet(body + bag("dc:subject", "beach")))[0]
