"""Writing an edited JPEG from its own DCT coefficients, so that only the blocks that the edit touches change.

jpeglib serves as the entropy coder alone. The frame header and the tables are the source's, and are written here.
"""

import functools
import importlib.util
import os
import re
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import cv2
import numpy as np
from PIL import JpegImagePlugin

from fastfill.io.files import naming
from fastfill.io.orientation import Orientation

SOF0, SOF1, DHT, SOS, DQT, APP0, APP14 = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xE0, 0xEE
START, END = b"\xff\xd8", b"\xff\xd9"
AVAILABLE = importlib.util.find_spec("jpeglib") is not None  # it has no build for Linux on Arm
STRIP = 32  # rows of blocks that are transformed at a time

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # the end of the image, or a marker that has a length
_ZIGZAG = np.argsort(JpegImagePlugin.zigzag_index)
_YCC = np.array([[0.299, 0.587, 0.114, -128], [-0.168736, -0.331264, 0.5, 0], [0.5, -0.418688, -0.081312, 0]])


class Component(NamedTuple):
    id: int
    sampling: tuple[int, int]
    """The vertical and horizontal sampling factors."""
    table: np.ndarray
    """The quantisation table, [8, 8]."""


@dataclass(frozen=True, eq=False)
class JpegSource:
    """The JPEG file that a photo was decoded from."""

    data: bytes
    pixels: np.ndarray
    """What it decoded to, upright. An edit makes new pixels and leaves these alone."""
    orientation: Orientation
    components: list[Component]
    """As they are in the upright photo."""
    ycc: bool
    """Whether the first three components are luma and chroma, and not plain RGB or CMY."""

    @classmethod
    def of(
        cls, image: JpegImagePlugin.JpegImageFile, data: bytes, pixels: np.ndarray, orientation: Orientation
    ) -> "JpegSource | None":
        """Describe the file `data`, which was opened as `image`. A lossless JPEG has no blocks, and gives None."""
        if any(table not in image.quantization for *_, table in image.layer):
            return None
        components = [Component(key, (v, h), np.reshape(image.quantization[t], (8, 8))) for key, h, v, t in image.layer]
        if orientation.transpose:
            components = [Component(each.id, each.sampling[::-1], each.table.T) for each in components]
        # A JPEG does not state its colour space. These are libjpeg's rules for telling it.
        ycc = len(components) == 3 and [each.id for each in components] != list(b"RGB")
        if len(components) == 3 and "jfif" in image.info:
            ycc = True
        elif len(components) > 1 and "adobe_transform" in image.info:
            ycc = image.info["adobe_transform"] != 0
        return cls(data, pixels, orientation, components, ycc)

    def rewrite(self, pixels: np.ndarray, metadata: bytes) -> bytes:
        """Encode uint8 `pixels`, which have the source's shape, with the metadata segments of the JPEG `metadata`."""
        changed, stored, planes = _changed(pixels, self.pixels), _read_coefficients(self.data), []
        for index in range(len(self.components)):
            blocks = self._upright(stored.pop(0), index) if stored else None
            planes.append(self._updated(blocks, index, pixels, changed))
        scans = _scans(self.components, planes, pixels.shape[:2])
        return b"".join([START, *self._metadata(metadata), *self._frame(), *scans, END])

    def _subsampling(self, index: int) -> np.ndarray:
        """How many pixels a sample of a component spans, down and across."""
        return np.max([each.sampling for each in self.components], 0) // self.components[index].sampling

    def _upright(self, blocks: np.ndarray, index: int) -> np.ndarray | None:
        """Turn a component's [rows, columns, 8, 8] blocks.

        Nothing is lost unless a partial block would come first: then the samples are turned and quantised again. If
        even a partial sample would, this gives None.
        """
        (transpose, *steps), table = self.orientation, self.components[index].table
        sides, subsampling, mirrored = np.array(self.pixels.shape[:2]), self._subsampling(index), np.array(steps) < 0
        if (sides % subsampling)[mirrored].any():
            return None
        if ((shape := -(-sides // subsampling)) % 8)[mirrored].any():
            height, width = shape[::-1] if transpose else shape
            samples = _inverse_dct(blocks, table.T if transpose else table)[:height, :width]
            return _dct(_padded(self.orientation.upright(samples), 8, 8), table)
        blocks = self.orientation.upright(blocks.swapaxes(2, 3) if transpose else blocks)
        if mirrored.any():  # mirroring negates the cosines of odd frequency
            blocks *= np.outer(*(np.int16(step) ** np.arange(8, dtype=np.int16) for step in steps))
        return blocks

    def _updated(self, blocks: np.ndarray | None, index: int, pixels: np.ndarray, changed: np.ndarray) -> np.ndarray:
        """Compute from `pixels` the blocks of a component that hold a `changed` pixel, or all if there are none yet."""
        height, width = 8 * self._subsampling(index)
        touched = _any_in_cells(changed, height // 8, width // 8)
        if blocks is None:
            blocks, touched = np.empty((*touched.shape, 8, 8), np.int16), np.ones_like(touched)
        for top in range(0, len(touched), STRIP):
            x, y, columns, rows = cv2.boundingRect(touched[top : top + STRIP].view(np.uint8))
            if columns:
                y += top
                part = _padded(
                    pixels[y * height : (y + rows) * height, x * width : (x + columns) * width], height, width
                )
                samples = cv2.resize(self._samples(part, index), (8 * columns, 8 * rows), interpolation=cv2.INTER_AREA)
                box = np.s_[y : y + rows, x : x + columns]
                np.copyto(blocks[box], _dct(samples, self.components[index].table), where=touched[box][..., None, None])
        return blocks

    def _samples(self, pixels: np.ndarray, index: int) -> np.ndarray:
        """A component of `pixels` at full resolution, as float32 centred on 0."""
        pixels = np.atleast_3d(pixels)
        if self.ycc and index < 3:  # for CMYK too: Adobe stores inks inverted, and YCCK inverts them once more
            return cv2.transform(pixels[..., :3].astype(np.float32), _YCC[index : index + 1])
        plane = pixels[..., index].astype(np.float32)
        return 127 - plane if pixels.shape[2] == 4 else plane - 128

    def _metadata(self, metadata: bytes) -> Iterator[bytes]:
        """The application and comment segments of `metadata`, with markers that tell the source's colour space."""
        jfif = len(self.components) == 1 or (len(self.components) == 3 and self.ycc)
        for marker, segment in _segments(metadata):
            if marker > APP0 or (marker == APP0 and jfif):
                yield segment
        if not jfif:
            yield _segment(APP14, b"Adobe" + struct.pack(">HHHB", 100, 0, 0, 2 * self.ycc))

    def _frame(self) -> Iterator[bytes]:
        """The quantisation tables and the frame header."""
        tables = [tuple(each.table.ravel()[_ZIGZAG].tolist()) for each in self.components]
        distinct, wide = list(dict.fromkeys(tables)), max(map(max, tables)) > 255
        for number, table in enumerate(distinct):
            yield _segment(DQT, struct.pack(">B64H" if wide else ">B64B", 16 * wide + number, *table))
        header = struct.pack(">BHHB", 8, *self.pixels.shape[:2], len(tables))
        for (key, (down, across), _), table in zip(self.components, tables, strict=True):
            header += bytes([key, 16 * across + down, distinct.index(table)])
        yield _segment(SOF1 if wide else SOF0, header)


def _padded(samples: np.ndarray, height: int, width: int) -> np.ndarray:
    return cv2.copyMakeBorder(samples, 0, -len(samples) % height, 0, -samples.shape[1] % width, cv2.BORDER_REPLICATE)


def _dct(samples: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The quantised int16 blocks, [rows, columns, 8, 8], of float32 [8 rows, 8 columns] `samples`."""
    blocks = _transform(samples.reshape(len(samples) // 8, 8, -1, 8).swapaxes(1, 2), 0)
    blocks /= np.maximum(table, 1, dtype=np.float32)
    return np.rint(blocks, out=blocks).clip(-1023, 1023, out=blocks).astype(np.int16)


def _inverse_dct(blocks: np.ndarray, table: np.ndarray) -> np.ndarray:
    samples = _transform(blocks * table.astype(np.float32), cv2.DCT_INVERSE)
    return samples.swapaxes(1, 2).reshape(8 * len(blocks), -1)


def _transform(blocks: np.ndarray, flags: int) -> np.ndarray:
    """Not a matrix product: BLAS's threads spin after one, which made a folder of JPEGs take 40% longer."""
    for _ in range(2):
        blocks = cv2.dct(blocks.reshape(-1, 8), flags=flags | cv2.DCT_ROWS).reshape(blocks.shape).swapaxes(2, 3)
    return blocks


def _changed(pixels: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Whether each square of 8x8 pixels differs."""
    height, _, channels = pixels.shape
    return _any_in_cells((pixels != before).reshape(height, -1), 8, 8 * channels)


def _any_in_cells(flags: np.ndarray, height: int, width: int) -> np.ndarray:
    flags = np.pad(flags, [(0, -flags.shape[0] % height), (0, -flags.shape[1] % width)])
    return flags.reshape(-1, height, flags.shape[1]).max(1).reshape(len(flags) // height, -1, width).max(2)


def _segment(marker: int, payload: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each marker of a file's first image, with its whole segment. That of a scan includes its coded data."""
    found = _MARKER.search(data)
    while found and found[0] != END:
        marker, start = found[0][1], found.start()
        stop = start + 2 + max(int.from_bytes(data[start + 2 : start + 4], "big"), 2)
        found = _MARKER.search(data, stop)
        yield marker, data[start : stop if marker != SOS else found.start() if found else None]


@functools.cache
def _jpeglib() -> ModuleType:
    import jpeglib

    jpeglib.version.set("turbo210")  # its default, libjpeg 6b, is slower and reads fewer kinds of file
    return jpeglib


@contextmanager
def _scratch_file() -> Iterator[Path]:
    """Yield the path of a private temporary file, since jpeglib takes no bytes."""
    descriptor, name = tempfile.mkstemp(".jpg")
    os.close(descriptor)
    try:
        with naming(name):
            yield Path(name)
    finally:
        Path(name).unlink()


def _read_coefficients(data: bytes) -> list[np.ndarray]:
    """Each component's quantised blocks, or an empty list for a kind of JPEG that jpeglib cannot read."""
    with _scratch_file() as path:
        # Without the metadata, which jpeglib would keep in a global buffer that all threads share.
        kept = (segment for marker, segment in _segments(data) if marker < APP0)
        path.write_bytes(b"".join([START, *kept, END]))
        try:
            jpeg = _jpeglib().read_dct(path)
        except OSError:
            return []
        return [jpeg.Y, jpeg.Cb, jpeg.Cr, jpeg.K][: jpeg.num_components]


def _scans(components: Sequence[Component], planes: Sequence[np.ndarray], shape: tuple[int, ...]) -> Iterator[bytes]:
    """The Huffman tables and scans of `planes`. jpeglib codes one component or three, so CMYK takes a scan for each."""
    interleaved = len(planes) == 3 and sum(down * across for _, (down, across), _ in components) <= 10
    for group in [slice(3)] if interleaved else [slice(index, index + 1) for index in range(len(planes))]:
        jpeg = _jpeglib().from_dct(*planes[group], qt=np.ones((3, 8, 8), np.uint16))
        jpeg.samp_factor = [each.sampling for each in components] if interleaved else [(1, 1)]
        if interleaved:
            jpeg.height, jpeg.width = shape
        with _scratch_file() as path:
            jpeg.write_dct(path, flags=["+OPTIMIZE_CODING"])
            coded = path.read_bytes()
        for marker, segment in _segments(coded):
            if marker == DHT:
                yield segment
            elif marker == SOS:
                scan = bytearray(segment)
                scan[5 : 5 + 2 * scan[4] : 2] = [each.id for each in components[group]]
                yield bytes(scan)
