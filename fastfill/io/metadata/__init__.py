"""The metadata that may follow a photo through a fill.

Files hide copies of their image, and the names of who is in it, in more places than can be known. So metadata is
rebuilt from the fields that are listed here and in `xmp`, and a field of text is kept only if it holds prose.
"""

import struct
from collections.abc import Collection, Mapping
from typing import Any

from PIL import ExifTags, Image

from fastfill.io.metadata.prose import is_prose
from fastfill.io.metadata.xmp import clean_xmp, names_any

Tag, IFD = ExifTags.Base, ExifTags.IFD
IPTC_RESOURCE = 0x0404  # the one Photoshop resource that is kept: captions, keywords and credits
COLOUR_KEYS = ("icc_profile", "gamma", "chromaticity", "srgb", "cicp")

_PNG_TEXT = {
    "title", "author", "description", "copyright", "creation time", "software", "disclaimer", "warning", "source",
    "comment", "collection",  # PNG's own keywords
    "date:create", "date:modify", "date:timestamp", "artist", "caption", "label",  # ImageMagick's
    "parameters", "prompt", "workflow",  # image generators' settings
}  # fmt: skip
_UTF16_TAGS = {Tag.UserComment, Tag.XPTitle, Tag.XPComment, Tag.XPAuthor, Tag.XPKeywords, Tag.XPSubject}
_EXIF_TAGS = {
    269, 270, 271, 272, 285, 305, 306, 315, 316, 33432, 18246, 18249, *_UTF16_TAGS,  # description, credit and rating
    282, 283, 286, 287, 296, 301, 318, 319, 531,  # resolution and colour
    33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113,  # GeoTIFF's coordinates, and GDAL's band descriptions
    33434, 33437, 34850, 34852, 34855, *range(34864, 34870),  # exposure
    36864, 36867, 36868, *range(36880, 36883), *range(37520, 37523),  # version and times
    37121, 37122, *range(37377, 37387), *range(37888, 37894),  # camera settings and the environment
    40960, 40961, 40962, 40963, 41483, 41486, 41487, 41488, 41493, 41495, 41728, 41729,  # image and sensor
    *range(41985, 41995), 41996, 42016, *range(42032, 42045), 42080, 42240,  # capture, camera and lens
}  # fmt: skip
_GROUP_TAGS: dict[int, Collection[int]] = {IFD.GPSInfo: range(32), IFD.Interop: (1, 2)}
_LONGEST_CODE = 8  # bytes of a value that is a version or a list of codes, and not text
_IPTC_KEYWORDS = (2, 25)
_IPTC_DATASETS = {(1, 0), (1, 90), *((2, number) for number in (*range(123), 135))}  # character set and descriptions


def clean_info(image: Image.Image, size: tuple[int, int]) -> dict[str, Any]:
    """Return the metadata to keep, under the keys of Pillow's `info`, for an upright copy of `size` = (W, H)."""
    info = {key: value for key, value in image.info.items() if isinstance(key, str)}
    texts = {key: value for key, value in info.items() if key.lower() in _PNG_TEXT and isinstance(value, str | bytes)}
    kept: dict[str, Any] = {key: value for key, value in texts.items() if is_prose(value)}
    kept |= {key: info[key] for key in COLOUR_KEYS if info.get(key) is not None and not isinstance(info[key], str)}
    if info.get("dpi") and all(0 < float(dots) < 2**16 for dots in info["dpi"]):  # some scanners write 0/0
        kept["dpi"] = info["dpi"]
    xmp, persons = clean_xmp(info.get("xmp") or info.get("XML:com.adobe.xmp") or b"")
    if xmp:
        kept["xmp"] = xmp
    if exif := _clean_exif(image, size, persons):
        kept["exif"] = exif
    if iptc := _clean_iptc(_iptc(image), persons):
        kept["photoshop"] = {IPTC_RESOURCE: iptc}
    return kept


def read_exif(image: Image.Image) -> Image.Exif:
    """Return the image's EXIF, which is empty if it cannot be parsed: viewers ignore it then, too."""
    try:
        return image.getexif()
    except (SyntaxError, ValueError, struct.error):
        return Image.Exif()


def _clean_exif(image: Image.Image, size: tuple[int, int], persons: set[str]) -> bytes:
    """Pillow writes only the directories that it is given, which leaves out IFD1 and its thumbnail."""
    source, exif = read_exif(image), Image.Exif()
    exif.update(_clean_tags(source))
    if persons and isinstance(keywords := exif.get(Tag.XPKeywords), bytes):
        listed = keywords.decode("utf-16-le", "replace").rstrip("\0").split(";")
        others = ";".join(keyword for keyword in listed if not names_any(keyword, persons))
        exif[Tag.XPKeywords] = f"{others}\0".encode("utf-16-le")
    for group in (IFD.Exif, IFD.GPSInfo):
        if group in source and (tags := _clean_tags(source.get_ifd(group), group)):
            exif[group] = tags
    camera = exif.get(IFD.Exif, {})
    if camera and IFD.Interop in source.get_ifd(IFD.Exif):
        # It says whether the colours are Adobe RGB.
        camera[IFD.Interop] = _clean_tags(source.get_ifd(IFD.Interop), IFD.Interop)
    if Tag.ExifImageWidth in camera:
        camera[Tag.ExifImageWidth], camera[Tag.ExifImageHeight] = size
    return exif.tobytes() if exif else b""


def _clean_tags(tags: Mapping[int, Any], group: int | None = None) -> dict[int, Any]:
    kept = {}
    for tag, value in tags.items():
        if tag not in _GROUP_TAGS.get(group or 0, _EXIF_TAGS):
            continue
        if isinstance(value, bytes | str) and len(value) > _LONGEST_CODE and not is_prose(value, tag in _UTF16_TAGS):
            continue
        trial = Image.Exif()
        trial.update({tag: value} if group in (None, IFD.Interop) else {group: {tag: value}})
        try:
            trial.tobytes()
        except (TypeError, ValueError, AttributeError, struct.error):
            continue  # a tag of the wrong type, which must not cost the others
        kept[tag] = value
    return kept


def _iptc(image: Image.Image) -> bytes:
    if image.format != "TIFF":
        return image.info.get("photoshop", {}).get(IPTC_RESOURCE, b"")
    exif = read_exif(image)
    block = exif.get(Tag.IPTCNAA, b"")  # bytes, though often declared as 32-bit words
    if isinstance(block, tuple):
        return struct.pack(f"{exif.endian}{len(block)}I", *block)
    return block if isinstance(block, bytes) else b""


def _clean_iptc(block: bytes, persons: set[str]) -> bytes:
    kept, start = [], 0
    while start + 5 <= len(block) and block[start] == 0x1C:
        record, dataset, length = struct.unpack_from(">BBH", block, start + 1)
        if length > 0x7FFF:  # the extended form, which only images need
            break
        value = block[start + 5 : start + 5 + length]
        tagged = (record, dataset) == _IPTC_KEYWORDS and any(
            names_any(value.decode(encoding, "replace"), persons) for encoding in ("utf-8", "latin-1")
        )
        if (record, dataset) in _IPTC_DATASETS and not tagged and (length <= _LONGEST_CODE or is_prose(value)):
            kept.append(block[start : start + 5 + length])
        start += 5 + length
    return b"".join(kept)
