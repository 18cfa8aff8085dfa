"""The TIFF pixels that Pillow neither reads nor writes: 16-bit colour, and channels beyond colour and alpha."""

import io
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image

from fastfill.errors import InputError

Tag = ExifTags.Base
UNSPECIFIED, PREMULTIPLIED_ALPHA, ALPHA = range(3)
"""What an extra sample holds."""

_PHOTOMETRIC = {"L": 1, "RGB": 2, "CMYK": 5}


def read_samples(data: bytes, mode: str) -> tuple[np.ndarray, list[int]]:
    """Decode the first page to [H, W, S] samples, and list what each after the colours of `mode` holds."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        if page.photometric != _PHOTOMETRIC[mode] or page.bitspersample not in (8, 16):
            raise InputError("this kind of TIFF is not supported; save it as RGB or CMYK with 8 or 16 bits a channel")
        samples = np.moveaxis(page.asarray(), page.axes.index("S"), 2)
        extras = samples.shape[2] - len(mode)
        kinds = [*map(int, page.extrasamples or [ALPHA]), *[UNSPECIFIED] * extras][:extras]
    if kinds[:1] == [PREMULTIPLIED_ALPHA]:
        white, kinds[0] = np.iinfo(samples.dtype).max, ALPHA
        gain = np.float32(white) / np.maximum(samples[..., len(mode), None], 1)
        samples[..., : len(mode)] = np.rint(samples[..., : len(mode)] * gain).clip(0, white)
    return samples, kinds


def encode_samples(samples: np.ndarray, mode: str, kinds: Sequence[int], tags: Image.Exif) -> bytes:
    """Encode what `read_samples` returns. A TIFF is an EXIF block, here `tags`, followed by its pixels."""
    height, width, channels = samples.shape
    steps = np.diff(samples, axis=1, prepend=samples.dtype.type(0))
    order = samples.dtype.newbyteorder("<" if tags.endian == "<" else ">")
    data = zlib.compress(steps.astype(order, order="C").data, 3)
    tags.update(
        {
            Tag.ImageWidth: width,
            Tag.ImageLength: height,
            Tag.BitsPerSample: (8 * samples.itemsize,) * channels,
            Tag.Compression: 8,  # Deflate
            Tag.Predictor: 2,  # steps along each row
            Tag.PhotometricInterpretation: _PHOTOMETRIC[mode],
            Tag.SamplesPerPixel: channels,
            Tag.RowsPerStrip: height,
            Tag.StripOffsets: 0,  # Pillow counts this from the end of the tags
            Tag.StripByteCounts: len(data),
        }
    )
    if kinds:
        tags[Tag.ExtraSamples] = tuple(kinds)
    return tags.tobytes().removeprefix(b"Exif\0\0") + data
