"""HEIC and AVIF, which share a container: their deep pixels and colour tags, and writing them."""

import io
import re
from typing import Any

import numpy as np
import pillow_heif
from PIL import Image

# Neither format tells the quality that it was saved at. These gave 50 and 44 dB on a 3 MP photo.
QUALITY = {"HEIF": 75, "AVIF": 90}

_NCLX = re.compile(rb"(?<=colrnclx)\0(.)\0(.)", re.DOTALL)  # the codes of the colour primaries and the transfer curve
_SRGB_PRIMARIES, _SRGB_CURVES = (1, 2, 5, 6), (1, 2, 6, 13)  # what viewers show as sRGB, with 2 for unspecified

pillow_heif.register_heif_opener()


def read_cicp(data: bytes) -> bytes | None:
    """Return a file's colour space as a PNG's cICP chunk would state it, or None for sRGB."""
    found = _NCLX.search(data)
    cicp = found and found[1] + found[2] + b"\0\1"
    return None if not cicp or is_srgb(cicp) else cicp


def is_srgb(cicp: bytes) -> bool:
    return cicp[0] in _SRGB_PRIMARIES and cicp[1] in _SRGB_CURVES


def read_deep(data: bytes) -> np.ndarray:
    """Decode a 10- or 12-bit HEIC to upright uint16 [H, W, C] pixels."""
    image = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False)
    pixels = np.atleast_3d(np.asarray(image))
    return pixels | pixels >> image.info["bit_depth"]  # it pads with zeros, so white would fall short of 65535


def encode_heic(pixels: np.ndarray, mode: str, cicp: bytes | None, options: dict[str, Any]) -> bytes:
    """Encode [H, W, C] `pixels`. uint16 ones are stored with 10 bits."""
    file, (height, width) = io.BytesIO(), pixels.shape[:2]
    if cicp:
        options = options | {"color_primaries": cicp[0], "transfer_characteristics": cicp[1]}
    mode += ";16" * (pixels.dtype == np.uint16)
    # x265's default preset takes twice as long on a 3 MP photo, for the same size and error.
    pillow_heif.encode(mode, (width, height), pixels.tobytes(), file, enc_params={"preset": "superfast"}, **options)
    return file.getvalue()


def encode_avif(image: Image.Image, cicp: bytes | None, options: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    image.save(file, "AVIF", speed=8, subsampling="4:0:0" if image.mode == "L" else "4:4:4", **options)
    if cicp is None:
        return file.getvalue()
    return _NCLX.sub(lambda _: bytes([0, cicp[0], 0, cicp[1]]), file.getvalue(), 1)  # Pillow always tags it as sRGB
