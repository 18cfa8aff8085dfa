"""Decoding, cropping, resizing and mirroring of JPEGs by NVIDIA DALI, on the GPU when there is one."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastfill.data.plan import Crop
from fastfill.errors import InputError, require


class Decoder:
    """Decodes batches of JPEGs. The plan's crops are its inputs, so the samples are those of the PyTorch loader."""

    def __init__(self, batch: int, size: int, device: torch.device, threads: int) -> None:
        self.batch, self.size, self.device, self.threads = batch, size, device, threads
        self.failure = ""  # the cause of the last failure
        # DALI loads its codecs and allocates memory at the first image, so only decoding one shows that it works.
        Image.new("RGB", (size, size)).save(jpeg := io.BytesIO(), "JPEG")
        try:
            self._pipeline = self._build()
            self._decode([(jpeg.getvalue(), Crop(0, 0, size))])
        except InputError:
            raise
        except Exception as error:  # DALI raises many kinds, from its import onwards
            raise InputError(f"DALI failed to start on {device} ({_one_line(error)})") from error

    def _build(self) -> Any:
        dali, gpu = require("nvidia.dali", "dali"), self.device.type == "cuda"
        pipeline = dali.Pipeline(self.batch, self.threads, self.device.index if gpu else None, prefetch_queue_depth=1)
        with pipeline:
            jpeg, corner, sides, flip = (dali.fn.external_source(name=n) for n in ("jpeg", "corner", "sides", "flip"))
            square = dali.fn.decoders.image_slice(
                jpeg,
                corner,
                sides,
                axis_names="WH",
                device="mixed" if gpu else "cpu",
                adjust_orientation=False,
                jpeg_fancy_upsampling=True,  # a GPU then interpolates chroma, as libjpeg does for Pillow
            )
            square = dali.fn.resize(square, size=[self.size] * 2, interp_type=dali.types.INTERP_CUBIC, antialias=True)
            pipeline.set_outputs(dali.fn.flip(square, horizontal=flip))
        pipeline.build()
        return pipeline

    def __call__(self, jpegs: Sequence[tuple[bytes, Crop]]) -> Tensor | None:
        """Return uint8 [N, S, S, 3] on the device, or None if DALI refuses one of the files."""
        try:
            return self._decode(jpegs)
        except RuntimeError as error:
            self.failure = _one_line(error)
            self._pipeline = self._build()  # one failure stops a pipeline for good
            return None

    def _decode(self, jpegs: Sequence[tuple[bytes, Crop]]) -> Tensor:
        (images,) = self._pipeline.run(
            jpeg=[np.frombuffer(data, np.uint8) for data, _ in jpegs],
            corner=np.array([(crop.x, crop.y) for _, crop in jpegs], np.int32),
            sides=np.array([(crop.side, crop.side) for _, crop in jpegs], np.int32),
            flip=np.array([crop.flip for _, crop in jpegs], np.int32),
        )
        return torch.from_dlpack(images.as_tensor())


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
