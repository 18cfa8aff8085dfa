"""A user's photo, upright and at its full bit depth, with all that is needed to save it as it came."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from fastfill.errors import InputError
from fastfill.io.formats import heif, tiff, webp
from fastfill.io.formats.jpeg import JpegSource
from fastfill.io.metadata import clean_info, read_exif
from fastfill.io.orientation import Orientation
from fastfill.io.pixel_limit import MAX_PIXELS

SUFFIXES = {
    ".jpg": "JPEG", ".jpeg": "JPEG", ".jpe": "JPEG", ".jfif": "JPEG", ".png": "PNG", ".webp": "WEBP",
    ".tif": "TIFF", ".tiff": "TIFF", ".bmp": "BMP", ".gif": "GIF",
    ".heic": "HEIF", ".heif": "HEIF", ".hif": "HEIF", ".avif": "AVIF",
}  # fmt: skip
FORMATS = tuple(dict.fromkeys(SUFFIXES.values()))
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}

DECODER_ERRORS = (
    OSError, SyntaxError, ValueError, EOFError, LookupError, ArithmeticError, TypeError, RuntimeError, struct.error,
    cv2.error,
)  # fmt: skip
"""What the decoders raise on a damaged file."""


@dataclass(frozen=True, eq=False)
class Photo:
    pixels: np.ndarray
    """[H, W, C]: uint8, uint16, or floats from 0 to 1."""
    mode: str
    """What the channels are: one of `MODES`, or "CMYK"."""
    info: dict[str, Any] = field(default_factory=dict)
    """Metadata, as `clean_info` gives it."""
    indexed: Image.Image | None = None
    """The same image in mode "P" or "1", if it came so."""
    format: str | None = None
    lossy: dict[str, Any] | None = None
    """If it came in a lossy format, the options for `Image.save` that give the same quality."""
    jpeg: JpegSource | None = None
    """The file, if it came as a JPEG."""
    extra: np.ndarray | None = None
    """[H, W, E]: a TIFF's further channels, such as infrared or a saved selection."""
    extra_kinds: tuple[int, ...] = ()
    """The TIFF's ExtraSamples value for each."""

    @property
    def colour(self) -> np.ndarray:
        return self.pixels if self.alpha is None else self.pixels[..., :-1]

    @property
    def alpha(self) -> np.ndarray | None:
        return self.pixels[..., -1] if self.mode.endswith("A") else None

    @property
    def white(self) -> int:
        """The value of a full channel."""
        return 1 if self.pixels.dtype.kind == "f" else int(np.iinfo(self.pixels.dtype).max)

    @classmethod
    def from_pil(cls, image: Image.Image) -> Photo:
        check_size(*image.size)
        image.load()
        pixels, mode = _direct_colours(image)
        upright = Orientation.of(image).upright
        pixels = upright(pixels)
        indexed = None
        if image.mode in ("P", "1"):
            indexed = Image.fromarray(upright(np.asarray(image)))
        if indexed is not None and image.palette is not None:
            indexed.putpalette(image.getpalette(None) or [], image.palette.mode)
            indexed.info = {key: image.info[key] for key in image.info.keys() & {"transparency"}}
        if image.mode == "1" and mode == "LA":
            indexed = None
        return cls(pixels, mode, clean_info(image, (pixels.shape[1], pixels.shape[0])), indexed)

    def to_pil(self) -> Image.Image:
        """Convert to a PIL image. Pillow has 16 bits for grey only, so any other mode comes back with 8."""
        if self.indexed is not None:
            image = self.indexed.copy()
        elif self.mode == "L" and self.pixels.dtype == np.uint16:
            image = Image.fromarray(self.pixels[..., 0])
        else:
            height, width = self.pixels.shape[:2]
            image = Image.frombytes(self.mode, (width, height), np.ascontiguousarray(self.eight_bit().pixels).data)
        image.info.update(self.info.items())
        return image

    def eight_bit(self) -> Photo:
        if self.pixels.dtype == np.uint8:
            return self
        return replace(self, pixels=cv2.convertScaleAbs(self.pixels, alpha=255 / self.white).reshape(self.pixels.shape))

    def edited(self, pixels: np.ndarray, hole: np.ndarray) -> Photo:
        """Return a copy with [H, W, C] `pixels`, which differ from this one's only in bool [H, W] `hole`."""
        if self.indexed is None or not hole.any():
            return replace(self, pixels=pixels)
        # Only entries in use outside the hole may be taken: the others are the colours of what was removed.
        indices = np.array(self.indexed)
        entries, first = np.unique(indices[~hole], return_index=True)
        colours, first = np.unique(self.pixels[~hole][first], axis=0, return_index=True)
        weights = np.array([1000 if channel == "A" else 1 for channel in self.mode], np.float32)
        _, nearest = cv2.batchDistance(pixels[hole] * weights, colours * weights, cv2.CV_32F, normType=cv2.NORM_L2, K=1)
        indices[hole], pixels[hole] = entries[first][nearest[:, 0]], colours[nearest[:, 0]]
        indexed = self.indexed.copy()
        indexed.frombytes(Image.fromarray(indices).tobytes())
        return replace(self, pixels=pixels, indexed=indexed)


def read_photo(path: str | os.PathLike[str], formats: Sequence[str] = FORMATS) -> Photo:
    """Read a file. One over `MAX_PIXELS` is refused from its header, as is one over Pillow's own limit."""
    with Path(path).open("rb") as file:
        return decode_photo(file, str(path), formats)


def decode_photo(file: BinaryIO, name: str, formats: Sequence[str] = FORMATS) -> Photo:
    """Decode an open file, which errors call `name`."""
    with _refusing(name, formats):
        return _decode(file, formats)


def stored_size(file: BinaryIO, name: str, formats: Sequence[str] = FORMATS) -> tuple[int, int]:
    """Read the width and height from an open file's header, before any EXIF rotation. No pixel is decoded."""
    with _refusing(name, formats):
        return Image.open(file, formats=tuple(formats)).size


def check_size(width: int, height: int) -> None:
    """Refuse an image of no pixels, or of over `MAX_PIXELS`."""
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(f"{width}x{height} pixels is outside the limit of 1 pixel to {MAX_PIXELS // 10**6} megapixels")


@contextmanager
def _refusing(name: str, formats: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise InputError(f"{name}: not an image in a format that fastfill reads ({', '.join(formats)})") from error
    except (InputError, Image.DecompressionBombError) as error:
        raise InputError(f"{name}: {error}") from error
    except DECODER_ERRORS as error:
        raise InputError(f"{name}: damaged image file ({error})") from error


def _decode(file: BinaryIO, formats: Sequence[str]) -> Photo:
    image = Image.open(file, formats=tuple(formats))
    check_size(*image.size)
    kind = "JPEG" if image.format == "MPO" else image.format  # the further images of an MPO are previews
    if kind != "JPEG" and (frames := _count_frames(image)) > 1:
        raise InputError(f"holds {frames} frames or pages; save each as a file of its own")
    if kind == "PNG":
        photo = _png(image, file)
    elif kind == "TIFF":
        photo = _tiff(image, file)
    elif kind in ("HEIF", "AVIF"):
        photo = _heif(image, file)
    elif isinstance(image, JpegImagePlugin.JpegImageFile):
        photo = _jpeg(image, file)
    elif kind == "WEBP" and (frame := _leading_chunks(file, kind).get(b"VP8 ")):
        photo = replace(Photo.from_pil(image), lossy={"quality": webp.quality_of(frame)})
    else:
        photo = Photo.from_pil(image)
    return replace(photo, format=kind)


def _content(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()


def _jpeg(image: JpegImagePlugin.JpegImageFile, file: BinaryIO) -> Photo:
    photo = Photo.from_pil(image)
    lossy = {
        "subsampling": max(JpegImagePlugin.get_sampling(image), 0),  # none, for a kind that Pillow cannot write
        "progressive": bool(image.info.get("progressive")),
    }
    return replace(photo, lossy=lossy, jpeg=JpegSource.of(image, _content(file), photo.pixels, Orientation.of(image)))


def _png(image: Image.Image, file: BinaryIO) -> Photo:
    chunks = _leading_chunks(file, "PNG")
    if len(chunks.get(b"cICP", b"")) == 4:
        image.info["cicp"] = chunks[b"cICP"]
    bits, colour_type = chunks[b"IHDR"][8:10]
    if bits in (2, 4) and image.mode == "L" and "transparency" in image.info:
        image.info["transparency"] = (image.info["transparency"] & 2**bits - 1) * 255 // (2**bits - 1)  # as the pixels
    photo = Photo.from_pil(image)
    if bits <= 8 or photo.pixels.dtype != np.uint8:
        return photo
    # Pillow drops the low bytes of all but plain grey, so take the pixels from OpenCV.
    deep = cv2.imdecode(np.frombuffer(_content(file), np.uint8), cv2.IMREAD_UNCHANGED)
    if deep is None:
        raise ValueError("its 16-bit pixels cannot be decoded")
    pixels = deep.take([0, 3] if colour_type == 4 else [2, 1, 0, 3][: len(image.mode)], 2)
    pixels = Orientation.of(image).upright(_with_key(pixels, image.info.get("transparency")))
    return replace(photo, pixels=pixels, mode=MODES[pixels.shape[2]])


def _tiff(image: Image.Image, file: BinaryIO) -> Photo:
    tags, orientation = read_exif(image), Orientation.of(image)  # Pillow drops that tag when it loads a TIFF
    count, bits = tags.get(ExifTags.Base.SamplesPerPixel, 1), np.max(tags.get(ExifTags.Base.BitsPerSample, 1))
    if image.mode not in ("RGB", "RGBA", "CMYK") or count == 1 or (bits <= 8 and count == len(image.mode)):
        return Photo.from_pil(image)
    mode = image.mode.removesuffix("A")
    samples, kinds = tiff.read_samples(_content(file), mode)
    if mode == "RGB" and kinds[:1] == [tiff.ALPHA]:
        mode, kinds = "RGBA", kinds[1:]
    pixels, extra = (orientation.upright(part) for part in np.split(samples, [len(mode)], 2))
    info = clean_info(image, (pixels.shape[1], pixels.shape[0]))
    return Photo(pixels, mode, info, extra=extra if kinds else None, extra_kinds=tuple(kinds))


def _heif(image: Image.Image, file: BinaryIO) -> Photo:
    data = _content(file)
    image.info["cicp"] = None if image.info.get("icc_profile") else heif.read_cicp(data)
    photo = replace(Photo.from_pil(image), lossy={})
    if image.info.get("bit_depth", 8) > 8 and not image.mode.endswith("a"):
        return replace(photo, pixels=heif.read_deep(data))
    return photo


def _count_frames(image: Image.Image) -> int:
    frames = getattr(image, "n_frames", 1)
    if image.format == "TIFF" and frames > 1:
        for page in range(1, frames):
            image.seek(page)
            frames -= read_exif(image).get(ExifTags.Base.NewSubfileType, 0) & 1  # a preview
        image.seek(0)
    return frames


def _leading_chunks(file: BinaryIO, kind: str | None) -> dict[bytes, bytes]:
    """The first bytes of each chunk of a PNG or WebP file, up to its pixels. Pillow tells only part of this."""
    position, chunks = file.tell(), dict[bytes, bytes]()
    file.seek(8 if kind == "PNG" else 12)
    while not chunks.keys() & {b"IDAT", b"VP8 ", b"VP8L"} and len(head := file.read(8)) == 8:
        length, name = struct.unpack(">I4s", head) if kind == "PNG" else struct.unpack("<4sI", head)[::-1]
        chunks[name] = file.read(min(length, webp.HEADER_BYTES))
        file.seek(length - len(chunks[name]) + (4 if kind == "PNG" else length % 2), os.SEEK_CUR)
    file.seek(position)
    return chunks


def _direct_colours(image: Image.Image) -> tuple[np.ndarray, str]:
    if image.mode.startswith("I"):
        grey = np.asarray(image)[..., None]
        if grey.min() < 0 or grey.max() > 65535 or (image.mode == "I" and image.format == "TIFF"):
            raise InputError("signed and 32-bit pixels are not supported; save it with 8 or 16 bits a channel")
        pixels = _with_key(grey.astype(np.uint16), image.info.get("transparency"))
        return pixels, MODES[pixels.shape[2]]
    if image.mode in ("F", "LAB"):
        raise InputError(f"mode {image.mode} is not supported; save it as RGB with 8 or 16 bits a channel")
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode = "CMYK" if image.mode == "CMYK" else mode + "A" * image.has_transparency_data
    pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
    step = max(1, 2**20 // image.width)
    for top in range(0, image.height, step):  # in strips, because Pillow's own way copies the whole photo twice
        strip = image.crop((0, top, image.width, min(top + step, image.height)))
        pixels[top : top + step] = np.atleast_3d(np.asarray(strip if strip.mode == mode else strip.convert(mode)))
    return pixels, mode


def _with_key(pixels: np.ndarray, key: Any) -> np.ndarray:
    """Turn the one clear colour that a 16-bit PNG may name into an alpha channel."""
    return pixels if key is None else np.dstack([pixels, (pixels != key).any(2) * np.uint16(65535)])
