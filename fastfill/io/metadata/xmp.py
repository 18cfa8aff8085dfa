"""Rebuilding an XMP packet from the properties that are known to be harmless."""

import re
from collections.abc import Collection
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from fastfill.io.metadata.prose import is_prose

DEEPEST = 12  # levels of elements; the listed properties need eight

_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_EXIF = """ApertureValue BrightnessValue ColorSpace Contrast CustomRendered DateTimeDigitized DateTimeOriginal
    DigitalZoomRatio ExifVersion ExposureBiasValue ExposureMode ExposureProgram ExposureTime FNumber Fired Flash
    FocalLength FocalLengthIn35mmFilm FocalPlaneResolutionUnit FocalPlaneXResolution FocalPlaneYResolution Function
    GPSAltitude GPSAltitudeRef GPSImgDirection GPSImgDirectionRef GPSLatitude GPSLongitude GPSMapDatum GPSTimeStamp
    GPSVersionID ISOSpeedRatings LightSource MaxApertureValue MeteringMode Mode RedEyeMode Return Saturation
    SceneCaptureType Sharpness ShutterSpeedValue SubjectDistance UserComment WhiteBalance"""
_PHOTOSHOP = """AuthorsPosition CaptionWriter Category City Country Credit DateCreated Headline Instructions Source
    State SupplementalCategories TransmissionReference Urgency"""
_IPTC_EXTENSION = """City CountryCode CountryName DigImageGUID DigitalSourceType Event LocationCreated LocationName
    LocationShown ProvinceState Sublocation WorldRegion"""

# Each namespace's usual prefix, and its properties that are kept. None keeps all of a schema that describes no subject.
_SCHEMAS: dict[str, tuple[str, str | None]] = {
    _RDF: ("rdf", "RDF Description Alt Bag Seq li value about parseType resource"),
    "http://www.w3.org/XML/1998/namespace": ("xml", "lang"),
    "http://purl.org/dc/elements/1.1/": ("dc", None),
    "http://ns.adobe.com/xap/1.0/": ("xmp", "CreateDate CreatorTool Identifier Label MetadataDate ModifyDate Rating"),
    "http://ns.adobe.com/xap/1.0/rights/": ("xmpRights", None),
    "http://ns.adobe.com/xap/1.0/mm/": ("xmpMM", "DocumentID OriginalDocumentID PreservedFileName"),
    "http://ns.adobe.com/photoshop/1.0/": ("photoshop", _PHOTOSHOP),
    "http://ns.adobe.com/lightroom/1.0/": ("lr", "hierarchicalSubject"),
    "http://ns.adobe.com/tiff/1.0/": ("tiff", "Artist Copyright DateTime ImageDescription Make Model Software"),
    "http://ns.adobe.com/exif/1.0/": ("exif", _EXIF),
    "http://ns.adobe.com/exif/1.0/aux/": ("aux", "Firmware Lens LensID LensInfo LensSerialNumber SerialNumber"),
    "http://cipa.jp/exif/1.0/": ("exifEX", None),
    "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/": ("Iptc4xmpCore", None),
    "http://iptc.org/std/Iptc4xmpExt/2008-02-29/": ("Iptc4xmpExt", _IPTC_EXTENSION),
    "http://ns.useplus.org/ldf/xmp/1.0/": ("plus", None),  # licensing
    "http://creativecommons.org/ns#": ("cc", None),
    "http://ns.google.com/photos/1.0/panorama/": ("GPano", None),  # without it, a 360-degree photo is shown flat
    "http://www.dji.com/drone-dji/1.0/": ("drone-dji", None),  # position and calibration, for photogrammetry
    "http://pix4d.com/camera/1.0/": ("Camera", None),
}
_PREFIXES = {f"{{{uri}": prefix for uri, (prefix, _) in _SCHEMAS.items()}
_KEPT = {prefix: names and set(names.split()) for prefix, names in _SCHEMAS.values()}
_PERSON_NAMES = {
    "{http://www.metadataworkinggroup.com/schemas/regions/}Name",
    "{http://ns.microsoft.com/photo/1.2/t/Region#}PersonDisplayName",
    "{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}PersonInImage",
    "{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}PersonName",
    "{http://ns.acdsee.com/regions/}Name",
}


def clean_xmp(xmp: bytes | str) -> tuple[bytes, set[str]]:
    """Rebuild a packet from its harmless properties. Also return the names of the persons that it tagged."""
    try:
        document = ElementTree.fromstring((xmp.encode() if isinstance(xmp, str) else xmp).strip(b"\0 \r\n"))
    except (ElementTree.ParseError, ValueError, LookupError):
        return b"", set()
    persons, rdf = _persons(document), next(document.iter(f"{{{_RDF}}}RDF"), None)
    if rdf is None or (kept := _copy(rdf, persons, DEEPEST)) is None:
        return b"", persons
    used = {name.partition(":")[0] for element in kept.iter() for name in (element.tag, *element.attrib)} - {"xml"}
    kept.attrib |= {f"xmlns:{prefix}": uri for uri, (prefix, _) in _SCHEMAS.items() if prefix in used}
    packet = f'<x:xmpmeta xmlns:x="adobe:ns:meta/">{ElementTree.tostring(kept, "unicode")}</x:xmpmeta>'
    return f'<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>{packet}<?xpacket end="w"?>'.encode(), persons


def names_any(keyword: str, persons: Collection[str]) -> bool:
    """Tell whether a keyword such as "People|Ada" is one of `persons`. Photo managers add one for each face."""
    return any(part.strip().casefold() in persons for part in re.split(r"[|/]", keyword))


def _persons(document: Element) -> set[str]:
    names = []
    for element in document.iter():
        names += [element.attrib[key] for key in element.attrib.keys() & _PERSON_NAMES]
        if element.tag in _PERSON_NAMES:
            names += [each.text or "" for each in (element, *element.iterfind("*/*"))]
    return {name.strip().casefold() for name in names} - {""}


def _prefixed(name: str) -> str | None:
    """ElementTree's {namespace}name as prefix:name, if it is one to keep."""
    namespace, _, local = name.rpartition("}")
    prefix = _PREFIXES.get(namespace)
    return f"{prefix}:{local}" if prefix and local in (_KEPT[prefix] or [local]) else None


def _copy(element: Element, persons: set[str], depth: int) -> Element | None:
    """A copy of what is kept of `element`, or None if nothing is."""
    if not depth or (tag := _prefixed(element.tag)) is None:
        return None
    attributes = {name: value for key, value in element.items() if (name := _prefixed(key)) and is_prose(value)}
    copy = Element(tag, attributes)
    for child in element:
        if tag == "rdf:Bag" and names_any(child.text or "", persons):
            continue
        if (kept := _copy(child, persons, depth - 1)) is not None:
            copy.append(kept)
    if not len(element) and (element.text or "").strip() and is_prose(element.text or ""):
        copy.text = element.text
    return copy if len(copy) or copy.text or attributes.keys() - {"rdf:about", "rdf:parseType", "xml:lang"} else None
