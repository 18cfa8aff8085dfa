"""Writing a photo: in its own format as it came, or in another with as little lost as that format allows."""

import io
import os
import struct
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from fastfill.errors import InputError
from fastfill.io.files import atomic
from fastfill.io.formats import heif, jpeg, tiff
from fastfill.io.images import SUFFIXES, Photo
from fastfill.io.metadata import COLOUR_KEYS, IPTC_RESOURCE

Tag = ExifTags.Base
LONGEST_SIDE = {"JPEG": 65500, "WEBP": 16383, "HEIF": 16384, "AVIF": 32768}
LOSSY = ("JPEG", "WEBP", "HEIF", "AVIF")
JPEG_SEGMENT = 65500  # bytes of metadata in one piece
NEW_JPEG = {"quality": 95, "subsampling": 0}


def format_of(path: Path) -> str:
    """Return the format that a file's name asks for."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: the name must end in .jpg, .png, .webp, .tif, .heic or .avif")
    return SUFFIXES[path.suffix.lower()]


def check_writable(photo: Photo, format: str, quality: int | None = None) -> None:
    """Refuse a format that would lose more than precision."""
    if format in ("BMP", "GIF") and photo.format != format:
        raise InputError(f"only a {format} is saved as {format}; choose JPEG, PNG, WebP or TIFF")
    if format in ("JPEG", "BMP") and photo.alpha is not None and photo.alpha.min() < photo.white:
        raise InputError(f"{format} cannot hold this photo's transparency; choose PNG, WebP or TIFF")
    if format != "TIFF" and photo.extra is not None and (photo.extra != photo.extra[0, 0]).any():
        raise InputError(f"{format} cannot hold this photo's extra channels; choose TIFF")
    tagged = "cicp" in photo.info and "icc_profile" not in photo.info and not heif.is_srgb(photo.info["cicp"])
    if tagged and format not in ("PNG", "HEIF", "AVIF"):
        raise InputError(f"{format} cannot hold this photo's HDR or wide-gamut colour tag; choose PNG, HEIC or AVIF")
    if format in LONGEST_SIDE and max(photo.pixels.shape) > LONGEST_SIDE[format]:
        raise InputError(f"{format} holds at most {LONGEST_SIDE[format]} pixels a side; choose PNG or TIFF")
    if quality is not None and format not in LOSSY:
        raise InputError(f"{format} is lossless and has no quality to set; choose JPEG or WebP")


def write_photo(photo: Photo, path: str | os.PathLike[str], format: str, quality: int | None = None) -> None:
    """Encode `photo`, and write it atomically."""
    write_encoded(encode(photo, format, quality), path)


def write_encoded(data: bytes, path: str | os.PathLike[str]) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(data)


def encode(photo: Photo, format: str, quality: int | None = None) -> bytes:
    """Encode `photo` as a file's bytes. `quality`, 1 to 100, overrides its own, and makes a WebP lossy."""
    check_writable(photo, format, quality)
    if photo.mode == "CMYK" and format not in ("JPEG", "TIFF"):
        photo = _to_srgb(photo)
    if format == "JPEG":
        return _jpeg(photo, quality)
    if format == "WEBP":
        return _webp(photo, quality)
    if format in ("HEIF", "AVIF"):
        return _heif(photo, format, quality)
    if format == "PNG":
        return _png(photo)
    if format == "TIFF":
        return _tiff(photo)
    return _save(photo.to_pil(), format, _pick(photo, "dpi", "comment"))


def _pick(photo: Photo, *keys: str) -> dict[str, Any]:
    return {key: photo.info[key] for key in keys if key in photo.info}


def _save(image: Image.Image, format: str, options: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def _to_srgb(photo: Photo) -> Photo:
    from PIL import ImageCms

    image = photo.eight_bit().to_pil()
    image = image if image.mode == "CMYK" else image.convert("L")
    try:
        profile = io.BytesIO(photo.info["icc_profile"])
        rgb = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (KeyError, ImageCms.PyCMSError):  # no profile, or one that no viewer could use either
        rgb = image.convert("RGB")
    alpha = photo.eight_bit().alpha
    pixels = np.asarray(rgb) if alpha is None else np.dstack([np.asarray(rgb), alpha])
    info = {key: value for key, value in photo.info.items() if key not in COLOUR_KEYS}
    return replace(photo, pixels=pixels, mode="RGB" if photo.alpha is None else "RGBA", info=info, indexed=None)


def _jpeg(photo: Photo, quality: int | None) -> bytes:
    opaque = replace(photo, pixels=photo.colour, mode=photo.mode.removesuffix("A"), indexed=None).eight_bit()
    options = _pick(photo, "icc_profile", "dpi", "exif", "xmp", "comment")
    if iptc := photo.info.get("photoshop", {}).get(IPTC_RESOURCE):
        resource = struct.pack(">4sHHI", b"8BIM", IPTC_RESOURCE, 0, len(iptc)) + iptc + bytes(len(iptc) % 2)
        options["extra"] = b"Photoshop 3.0\0" + resource
    for key in ("exif", "xmp", "comment", "extra"):
        if len(options.get(key, b"")) > JPEG_SEGMENT:
            raise InputError("this photo's metadata is too long for JPEG; choose PNG or TIFF")
    if iptc:
        options["extra"] = struct.pack(">HH", 0xFFED, len(options["extra"]) + 2) + options["extra"]
    if photo.jpeg is None:
        coding: dict[str, Any] = NEW_JPEG
    elif quality is not None:
        coding = photo.lossy or {}
    elif jpeg.AVAILABLE and photo.jpeg.pixels.shape == opaque.pixels.shape:
        return photo.jpeg.rewrite(opaque.pixels, _save(Image.new("L", (1, 1)), "JPEG", options))
    else:
        coding = {"qtables": [each.table.ravel().tolist() for each in photo.jpeg.components], **(photo.lossy or {})}
    return _save(opaque.to_pil(), "JPEG", options | coding | ({"quality": quality} if quality else {}))


def _webp(photo: Photo, quality: int | None) -> bytes:
    if photo.mode.startswith("L"):  # WebP has no grey, so a grey profile would be void
        photo = _to_srgb(photo)
    options: dict[str, Any] = {"lossless": photo.lossy is None and quality is None, "exact": True}
    options["quality"] = quality or (photo.lossy or {}).get("quality", 50 if options["lossless"] else 95)
    image = replace(photo, indexed=None).eight_bit().to_pil()
    return _save(image, "WEBP", options | _pick(photo, "icc_profile", "exif", "xmp"))


def _heif(photo: Photo, format: str, quality: int | None) -> bytes:
    if photo.mode == "LA" and format == "AVIF":  # Pillow writes it as RGBA, so a grey profile would be void
        photo = _to_srgb(photo)
    options = {"quality": quality or heif.QUALITY[format]} | _pick(photo, "icc_profile", "exif", "xmp")
    if format == "HEIF":
        return heif.encode_heic(photo.pixels, photo.mode, photo.info.get("cicp"), options)
    return heif.encode_avif(replace(photo, indexed=None).eight_bit().to_pil(), photo.info.get("cicp"), options)


def _png(photo: Photo) -> bytes:
    info, chunks = photo.info, PngImagePlugin.PngInfo()
    for key, value in info.items():
        if isinstance(value, str):
            chunks.add_text(key, value)
    if "xmp" in info:
        chunks.add_itxt("XML:com.adobe.xmp", info["xmp"])
    for name, key in ((b"gAMA", "gamma"), (b"cHRM", "chromaticity")):
        if key in info:
            chunks.add(name, np.rint(np.atleast_1d(info[key]) * 100_000).astype(">u4").tobytes())
    if "srgb" in info:
        chunks.add(b"sRGB", bytes([info["srgb"]]))
    if "cicp" in info:
        chunks.add(b"cICP", info["cicp"])
    options = {"pnginfo": chunks, "compress_level": 3} | _pick(photo, "icc_profile", "dpi", "exif")
    if photo.pixels.dtype == np.uint8:
        return _save(photo.to_pil(), "PNG", options)

    # Pillow writes no 16-bit colour, and OpenCV no metadata: put our header and pixels around Pillow's metadata.
    height, width, channels = photo.pixels.shape
    rows = photo.pixels.astype(">u2").reshape(height, -1).view(np.uint8)
    filtered = np.hstack([np.full((height, 1), 2, np.uint8), np.diff(rows, axis=0, prepend=np.uint8(0))])  # "Up"
    header = struct.pack(">IIBB3x", width, height, 16, (0, 4, 2, 6)[channels - 1])
    metadata = [(name, data) for name, data, _ in PngImagePlugin.getchunks(Image.new("L", (1, 1)), **options)[1:-2]]
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    for name, data in [(b"IHDR", header), *metadata, (b"IDAT", zlib.compress(filtered.data, 3)), (b"IEND", b"")]:
        PngImagePlugin.putchunk(file, name, data)
    return file.getvalue()


def _tiff(photo: Photo) -> bytes:
    tags = Image.Exif()
    tags.load(photo.info.get("exif", b""))
    for tag, key in ((Tag.InterColorProfile, "icc_profile"), (Tag.XMLPacket, "xmp")):
        if key in photo.info:
            tags[tag] = photo.info[key]
    if "photoshop" in photo.info:
        tags[Tag.IPTCNAA] = photo.info["photoshop"][IPTC_RESOURCE]
    if "dpi" in photo.info and Tag.XResolution not in tags:
        tags[Tag.XResolution], tags[Tag.YResolution] = photo.info["dpi"]
        tags[Tag.ResolutionUnit] = 2
    if photo.indexed is not None and photo.alpha is None:
        return _save(photo.indexed, "TIFF", {"exif": tags})
    if photo.mode == "LA" and photo.pixels.dtype == np.uint16:
        raise InputError("few programs read a 16-bit grey TIFF with alpha; choose PNG")
    samples = photo.pixels if photo.extra is None else np.dstack([photo.pixels, photo.extra])
    kinds = [tiff.ALPHA] * (photo.alpha is not None) + list(photo.extra_kinds)
    return tiff.encode_samples(samples, photo.mode.removesuffix("A"), kinds, tags)
