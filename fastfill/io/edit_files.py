"""The files that an edit reads and writes. They are checked here, so that bad input does not wait for a model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fastfill.errors import InputError
from fastfill.io.collisions import check_outputs
from fastfill.io.encoding import encode, format_of, write_photo
from fastfill.io.guide_files import find_labels, layout_files, read_guide
from fastfill.io.guides import Guide
from fastfill.io.images import Photo, read_photo
from fastfill.io.ledger import Outputs
from fastfill.io.masks import read_hole


class EditInput(NamedTuple):
    photo: Photo
    layout: Guide | None
    masks: list[np.ndarray]


def read_edit_input(
    image: Path, layout: Path | None, labels: str | Path | None, masks: Sequence[Path], outputs: list[Path]
) -> EditInput:
    """Read a photo, its layout if one is given, and `masks`, and refuse `outputs` that would replace one of them."""
    labels = labels or (layout and find_labels(layout))
    check_outputs(
        outputs, [Path(each) for each in (image, layout, labels, *masks) if each and os.access(each, os.F_OK)]
    )
    photo, holes = read_photo(image), [read_hole(mask) for mask in masks]
    return EditInput(photo, read_guide(layout, None if labels else "semantic", labels) if layout else None, holes)


class EditOutputs:
    """Names and checks the files of one edit. Several variants are OUT-1, OUT-2 and so on, with seeds counting up."""

    def __init__(
        self,
        out: Path,
        *,
        variants: int = 1,
        seed: int = 0,
        quality: int | None = None,
        save_layout: Path | None = None,
        save_region: Path | None = None,
        overwrite: bool = False,
    ) -> None:
        self.format, self.quality, self.overwrite = format_of(out), quality, overwrite
        self.save_layout, self.save_region = save_layout, save_region
        if save_region and format_of(save_region) != "PNG":
            raise InputError(f"{save_region}: a region's name must end in .png")
        results = [out.with_stem(f"{out.stem}-{index + 1}") for index in range(variants)] if variants > 1 else [out]
        self.variants = list(enumerate(results, seed))
        """Each variant's seed and path."""
        layout = layout_files(save_layout, overwrite) if save_layout else ()
        self.paths = [*results, *filter(None, [save_region]), *layout]
        self._numbered = Outputs(results, overwrite) if variants > 1 else None  # the user did not type these names

    def write(self, filled: Photo, path: Path) -> None:
        """Write one variant."""
        if self._numbered:
            self._numbered.write(path, encode(filled, self.format, self.quality))
        else:
            write_photo(filled, path, self.format, self.quality)


def write_image(image: Image.Image, path: Path) -> None:
    """Write a PIL image in the format that its name asks for."""
    write_photo(Photo.from_pil(image), path, format_of(path))
