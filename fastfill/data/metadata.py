"""The metadata that may follow a photo through a fill.

Files hide copies of their picture in many places, and each copy would still show what was removed. So nothing is
carried over blind: each kind of metadata is parsed, and rebuilt without its pictures and without its orientation.
"""

import re
import struct
from collections.abc import Mapping
from typing import Any
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from PIL import ExifTags, Image

Tag, IFD = ExifTags.Base, ExifTags.IFD
IPTC_RESOURCE = 0x0404  # the one Photoshop resource that is kept: captions, keywords and credits
COLOUR_KEYS = ("icc_profile", "gamma", "chromaticity", "srgb", "cicp")

# Tags that say how a TIFF stores its pixels, or that point to other blocks and pictures.
_STORAGE_TAGS = {
    *range(254, 267), 273, 274, *range(277, 282), 284, 288, 289, 292, 293, 297, 317, 320, *range(322, 333),
    *range(338, 342), 347, *range(512, 522), 529, 530, 532, 700, 33723, 34377, 34675, 37724,
    *range(0x5012, 0x503C), IFD.MakerNote,
}  # fmt: skip
_TEXT_TAGS = {Tag.UserComment, Tag.XPTitle, Tag.XPComment, Tag.XPAuthor, Tag.XPKeywords, Tag.XPSubject}
_LONGEST_BINARY = 100  # bytes; too few for a picture
_BASE64_PICTURE = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/\s]{40}")
# XMP namespaces that hold or point to originals, depth maps, gain maps and videos.
_XMP_ATTACHMENTS = re.compile(
    r"ns\.google\.com/photos/(dd/|1\.0/(image|depthmap|audio|container|camera))|hdr-gain-map|HDRGainMap|xmp/note"
)
_XMP_DROPPED = {"Thumbnails", "PageInfo", "Orientation", "ImageWidth", "ImageLength"}
_XMP_DROPPED |= {"PixelXDimension", "PixelYDimension"}


def clean_info(image: Image.Image, size: tuple[int, int]) -> dict[str, Any]:
    """`image`'s metadata, under the keys of Pillow's `info`, for an upright copy of `size` = (width, height)."""
    info = {key: value for key, value in image.info.items() if isinstance(key, str)}
    text = {key: value for key, value in info.items() if isinstance(value, str)}
    kept: dict[str, Any] = {
        key: value
        for key, value in text.items()
        if not key.startswith(("Raw profile type", "XML:", "compression")) and not _BASE64_PICTURE.search(value)
    }
    kept |= {key: info[key] for key in COLOUR_KEYS if info.get(key) is not None}
    if info.get("dpi") and all(0 < float(dots) < 2**16 for dots in info["dpi"]):  # some scanners write 0/0
        kept["dpi"] = info["dpi"]
    if isinstance(comment := info.get("comment"), bytes) and not _holds_picture(comment):
        kept["comment"] = comment
    if exif := _clean_exif(image, size):
        kept["exif"] = exif
    if (xmp := info.get("xmp") or info.get("XML:com.adobe.xmp")) and (xmp := _clean_xmp(xmp)):
        kept["xmp"] = xmp
    if iptc := _clean_iptc(_iptc(image)):
        kept["photoshop"] = {IPTC_RESOURCE: iptc}
    return kept


def read_exif(image: Image.Image) -> Image.Exif:
    """The image's EXIF, which is empty if it cannot be parsed: viewers ignore it then, too."""
    try:
        return image.getexif()
    except (SyntaxError, ValueError, struct.error):
        return Image.Exif()


def _holds_picture(data: bytes) -> bool:
    return b"\xff\xd8\xff" in data or b"\x89PNG" in data or bool(_BASE64_PICTURE.search(data.decode("latin-1")))


def _clean_exif(image: Image.Image, size: tuple[int, int]) -> bytes:
    """Pillow writes only the directories that it is given, which leaves out IFD1 and its thumbnail."""
    source, exif = read_exif(image), Image.Exif()
    exif.update(_clean_tags(source))
    for group in (IFD.Exif, IFD.GPSInfo):
        if group in source and (tags := _clean_tags(source.get_ifd(group), group)):
            exif[group] = tags
    camera = exif.get(IFD.Exif, {})
    if camera and IFD.Interop in source.get_ifd(IFD.Exif):
        camera[IFD.Interop] = _clean_tags(source.get_ifd(IFD.Interop))  # says whether the colours are Adobe RGB
    if Tag.ExifImageWidth in camera:
        camera[Tag.ExifImageWidth], camera[Tag.ExifImageHeight] = size
    return exif.tobytes() if exif else b""


def _clean_tags(tags: Mapping[int, Any], group: int | None = None) -> dict[int, Any]:
    kept = {}
    for tag, value in tags.items():
        if tag in _STORAGE_TAGS or tag in (IFD.Exif, IFD.GPSInfo, IFD.Interop):
            continue
        if isinstance(value, bytes | tuple) and len(value) > _LONGEST_BINARY and tag not in _TEXT_TAGS:
            continue
        if isinstance(value, bytes | str) and _holds_picture(value.encode() if isinstance(value, str) else value):
            continue
        trial = Image.Exif()
        trial.update({tag: value} if group is None else {group: {tag: value}})
        try:
            trial.tobytes()
        except (TypeError, ValueError, AttributeError, struct.error):
            continue  # a tag of the wrong type, which must not cost the others
        kept[tag] = value
    return kept


def _clean_xmp(xmp: bytes | str) -> bytes:
    packet = (xmp.encode() if isinstance(xmp, str) else xmp).strip(b"\0 \r\n")
    try:
        document = minidom.parseString(packet)
    except (ExpatError, ValueError, LookupError):
        return b""
    changed = False
    for element in document.getElementsByTagName("*"):
        for attribute in list(element.attributes.values()):
            if _unwanted(attribute, attribute.value):
                element.removeAttribute(attribute.name)
                changed = True
        text = "".join(node.data for node in element.childNodes if isinstance(node, minidom.Text))
        if _unwanted(element, text) and element.parentNode is not None:
            element.parentNode.removeChild(element)
            changed = True
    return "".join(node.toxml() for node in document.childNodes).encode() if changed else packet


def _unwanted(node: minidom.Attr | minidom.Element, text: str) -> bool:
    attached = _XMP_ATTACHMENTS.search(node.namespaceURI or "")
    return bool(attached or node.localName in _XMP_DROPPED or _BASE64_PICTURE.search(text))


def _iptc(image: Image.Image) -> bytes:
    if image.format != "TIFF":
        return image.info.get("photoshop", {}).get(IPTC_RESOURCE, b"")
    exif = read_exif(image)
    block = exif.get(Tag.IPTCNAA, b"")  # bytes, though often declared as 32-bit words
    if isinstance(block, tuple):
        return struct.pack(f"{exif.endian}{len(block)}I", *block)
    return block if isinstance(block, bytes) else b""


def _clean_iptc(block: bytes) -> bytes:
    """Keep the envelope and the descriptive datasets: 2:200 and later ones hold previews."""
    kept, start = [], 0
    while start + 5 <= len(block) and block[start] == 0x1C:
        record, dataset, length = struct.unpack_from(">BBH", block, start + 1)
        if length > 0x7FFF:  # the extended form, which only pictures need
            break
        if (record, dataset) < (2, 200) and (record, dataset) != (2, 125):  # 2:125 is a caption in pixels
            kept.append(block[start : start + 5 + length])
        start += 5 + length
    return b"".join(kept)
