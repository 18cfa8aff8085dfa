"""Image files, made without the code under test."""

import io
import struct
import zlib

from PIL import Image, ImageCms

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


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
