"""An edit's files. All that can be checked is checked before the wait for the models."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import typer
from PIL import Image

from fastfill.cli.console import hush_transformers
from fastfill.cli.edit import Chosen, Common
from fastfill.cli.jobs import check_outputs
from fastfill.cli.startup import loading
from fastfill.errors import InputError
from fastfill.io.categories import class_of
from fastfill.io.encoding import check_writable, encode, format_of, write_photo
from fastfill.io.guide_files import find_labels, layout_files, read_guide, write_layout
from fastfill.io.images import Photo, read_photo
from fastfill.io.ledger import Outputs
from fastfill.io.masks import read_hole

if TYPE_CHECKING:
    from fastfill.inpaint.editor.scene import Edit, Scene


class Source:
    """A photo, with its layout if one was given. `pictures` and `others` are the files that will be written."""

    def __init__(
        self,
        image: Path,
        layout: Path | None,
        labels: str | Path | None,
        pictures: list[Path],
        others: tuple[Path, ...] = (),
        masks: tuple[Path, ...] = (),
    ) -> None:
        if labels and not layout:
            raise typer.BadParameter("--labels needs --layout")
        for picture in pictures:
            format_of(picture)
        labels = labels or (layout and find_labels(layout))
        files = [Path(each) for each in (image, layout, labels, *masks) if each and os.access(each, os.F_OK)]
        check_outputs([*pictures, *others], files)
        self.photo, self.masks = read_photo(image), [read_hole(mask) for mask in masks]
        self.layout = read_guide(layout, None if labels else "semantic", labels) if layout else None

    @loading()
    def open(self, **models: Any) -> Scene:
        hush_transformers()
        from fastfill.inpaint.editor import Editor

        return Editor(**models).open(self.photo, self.layout)


class Run:
    """One edit, from its options to its files."""

    def __init__(self, common: Common, chosen: Chosen, optional: bool = False) -> None:
        if not optional and chosen == Chosen():
            raise typer.BadParameter("choose what to edit with --class, --instance, --point or --mask; see `edit list`")
        for name in chosen.classes or ():
            class_of(name)
        points = [numbers(point, "--point", "X,Y") for point in chosen.point or ()]
        self.common, out = common, common.out
        self.format = format_of(out)
        self.outs = [out.with_stem(f"{out.stem}-{number + 1}") for number in range(common.variants)]
        self.outs = self.outs if common.variants > 1 else [out]
        if common.save_region and format_of(common.save_region) != "PNG":
            raise InputError(f"{common.save_region}: a region's name must end in .png")
        pictures = [*self.outs, *filter(None, [common.save_region])]
        others = layout_files(common.save_layout, common.overwrite) if common.save_layout else ()
        self.source = Source(common.image, common.layout, common.labels, pictures, others, tuple(chosen.mask or ()))
        self.variants = Outputs(self.outs, common.overwrite) if common.variants > 1 else None
        check_writable(self.source.photo, self.format, common.quality)
        self.choices: list[Any] = [*(chosen.classes or ()), *(chosen.instance or ()), *points, *self.source.masks]

    def open(self, **models: Any) -> Scene:
        common = self.common
        return self.source.open(model=common.model, segmenter=common.segmenter, device=common.device, **models)

    def save(self, edit: Edit) -> None:
        common = self.common
        for seed, out in enumerate(self.outs, common.seed):
            if self.variants:
                self.variants.write(out, encode(edit.fill(seed), self.format, common.quality))
            else:
                write_photo(edit.fill(seed), out, self.format, common.quality)
        if common.save_layout:
            write_layout(edit.layout, common.save_layout, common.overwrite)
        if common.save_region:
            save_picture(Image.fromarray(edit.region * np.uint8(255)), common.save_region)


def save_picture(picture: Image.Image, path: Path) -> None:
    write_photo(Photo.from_pil(picture), path, format_of(path))


def numbers(text: str, option: str, form: str) -> tuple[int, ...]:
    """Whole numbers with commas between them, as many as in `form`."""
    try:
        return tuple(int(part) for part, _ in zip(text.split(","), form.split(","), strict=True))
    except ValueError:
        raise typer.BadParameter(f"{option} takes {form} in whole pixels, got {text!r}") from None
