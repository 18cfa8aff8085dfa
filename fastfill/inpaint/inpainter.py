"""The model as a program uses it."""

from __future__ import annotations

import logging
import os
import warnings
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from PIL import Image

from fastfill.inpaint.crops import Crop
from fastfill.inpaint.filling import fill_photo
from fastfill.io.arrays import as_hole, as_photo
from fastfill.io.guides import Guide
from fastfill.io.images import Photo
from fastfill.io.pixel_limit import own_pixel_limit
from fastfill.progress import Callback
from fastfill.ranks import join
from fastfill.runtime import Runtime
from fastfill.settings import with_settings

if TYPE_CHECKING:
    from fastfill.inpaint.folders import FillResult
    from fastfill.io.fill_config import FillConfig

ImageT = TypeVar("ImageT", Image.Image, np.ndarray, torch.Tensor)
log = logging.getLogger("fastfill")


class Inpainter:
    """Fills holes with one model. `fastfill.load` makes one; any number of threads may share it."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def fill(
        self, image: ImageT, mask: Image.Image | np.ndarray | torch.Tensor, guide: Guide | None = None, seed: int = 0
    ) -> ImageT:
        """Return a copy of `image`, of the same kind, with the white part of `mask` filled and all else untouched.

        Arrays and tensors are H x W x C or C x H x W, of uint8, uint16 or floats from 0 to 1. A PIL image is turned
        upright first, and keeps its metadata in `info`. The same seed gives the same fill.
        """
        hole = as_hole(mask, getattr(image, "shape", ()))
        photo, restore = as_photo(image, hole)
        filled, crops = self.fill_photo(photo, hole, guide, seed)
        if not crops:
            warnings.warn("the mask is empty (white is the hole), so the image is unchanged", stacklevel=2)
        elif (scale := max(crop.scale for crop in crops)) > 1:
            log.info("the fill was upscaled %.1fx, with detail borrowed from the photo", scale)
        return restore(filled)

    def fill_photo(
        self, photo: Photo, hole: np.ndarray, guide: Guide | None = None, seed: int = 0, solid: np.ndarray | None = None
    ) -> tuple[Photo, list[Crop]]:
        """Fill the bool [H, W] `hole` in a decoded file, as `filling.fill_photo` describes."""
        return fill_photo(self.runtime, photo, hole, guide, seed, solid)

    @own_pixel_limit()
    def fill_folder(
        self,
        photos: str | os.PathLike[str],
        masks: str | os.PathLike[str],
        out: str | os.PathLike[str],
        config: FillConfig | None = None,
        *,
        guides: str | os.PathLike[str] | None = None,
        device: str | torch.device | None = None,
        progress: Callback | None = None,
        distributed: bool = True,
        **settings: Any,
    ) -> FillResult:
        """Fill every photo in a folder, and write the results into the folder `out`, as `fastfill fill` does.

        `masks` and `guides` are each a folder of files named as the photos, or one file for all. A photo that fails is
        listed in the result, and the rest go on. `photos` may also be one file, and `out` then a file too.
        `settings` replace fields of `config`. The models of `auto` open on `device`, which by default is a GPU only if
        this model runs on one. If `distributed`, the ranks of torchrun or Slurm divide the photos among them.
        """
        # These are imported here so that `fastfill.load` does not wait for the encoders and segmenters.
        from fastfill.inpaint.folders import FolderFiller
        from fastfill.io.fill_config import FillConfig
        from fastfill.io.fill_files import FillFiles

        files = FillFiles(photos, masks, out, with_settings(config or FillConfig(), settings), guides)
        with join(files.job, distributed) as ranks:
            device = device or ranks.device(None if self.runtime.on_gpu else "cpu")
            return FolderFiller(files, self.runtime, device).run(ranks, progress)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as a file that `fastfill.load` opens."""
        self.runtime.save(path)
