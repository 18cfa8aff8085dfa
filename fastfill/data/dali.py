"""Decoding, cropping, resizing and mirroring of JPEGs by NVIDIA DALI, on the GPU when there is one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastfill.data.plan import Crop
from fastfill.errors import require


class Decoder:
    """Draws nothing at random: the plan's crops are inputs, so the samples are those of the PyTorch loader."""

    def __init__(self, batch: int, size: int, device: torch.device, threads: int) -> None:
        self.batch, self.size, self.device, self.threads = batch, size, device, threads
        self.failure = ""  # why the last refusal came
        self._pipeline = self._build()

    def _build(self) -> Any:
        dali, gpu = require("nvidia.dali", "dali"), self.device.type == "cuda"
        pipeline = dali.Pipeline(self.batch, self.threads, self.device.index if gpu else None, prefetch_queue_depth=1)
        with pipeline:
            jpeg, corner, sides, flip = (dali.fn.external_source(name=n) for n in ("jpeg", "corner", "sides", "flip"))
            square = dali.fn.decoders.image_slice(
                jpeg, corner, sides, axis_names="WH", device="mixed" if gpu else "cpu", adjust_orientation=False
            )
            square = dali.fn.resize(square, size=[self.size] * 2, interp_type=dali.types.INTERP_CUBIC, antialias=True)
            pipeline.set_outputs(dali.fn.flip(square, horizontal=flip))
        pipeline.build()
        return pipeline

    def __call__(self, jpegs: Sequence[tuple[bytes, Crop]]) -> Tensor | None:
        """uint8 [N, S, S, 3] on the device, or None if DALI refuses one of the files."""
        try:
            (photos,) = self._pipeline.run(
                jpeg=[np.frombuffer(data, np.uint8) for data, _ in jpegs],
                corner=np.array([(crop.x, crop.y) for _, crop in jpegs], np.int32),
                sides=np.array([(crop.side, crop.side) for _, crop in jpegs], np.int32),
                flip=np.array([crop.flip for _, crop in jpegs], np.int32),
            )
        except RuntimeError as error:
            self.failure = " ".join(str(error).split())[:300]
            self._pipeline = self._build()  # one failure stops a pipeline for good
            return None
        return torch.from_dlpack(photos.as_tensor())
