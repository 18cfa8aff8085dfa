"""The settings of `fill_folder` and `fastfill fill`."""

import os
from dataclasses import dataclass
from pathlib import Path

from fastfill.errors import InputError
from fastfill.io.guide_files import FILE_KINDS, Labels
from fastfill.io.images import SUFFIXES


@dataclass(frozen=True)
class FillConfig:
    """Says how files are read, filled and written. Each field is the option of `fastfill fill` with its name."""

    seed: int = 0
    invert_mask: bool = False
    grow: int = 0
    """Pixels by which each hole is widened."""
    format: str | None = None
    """The results' suffix, such as "png". By default each keeps its photo's format."""
    quality: int | None = None
    overwrite: bool = False
    """Whether to replace files that fastfill did not write, or that were changed since."""
    guide_kind: str | None = None
    labels: Labels | None = None
    auto: bool = False
    """Whether to find each photo's layout with a segmenter, and fill under it. The fields below need it."""
    method: str | None = None
    segmenter: str | os.PathLike[str] | None = None
    first_model: str | os.PathLike[str] | None = None
    save_layout: str | os.PathLike[str] | None = None

    def check(self, photos: Path, guides: Path | None) -> None:
        """Refuse a field that is out of range, or that does not go with the others or with these inputs."""
        if self.grow < 0:
            raise InputError(f"`grow` is a margin in pixels, and cannot be {self.grow}")
        if self.quality is not None and not 1 <= self.quality <= 100:
            raise InputError(f"`quality` must be from 1 to 100, got {self.quality}")
        for name, choices in ("format", [suffix[1:] for suffix in SUFFIXES]), ("guide_kind", FILE_KINDS):
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"unknown `{name}` {value!r}; choose from {', '.join(choices)}")
        if guides is None and (self.guide_kind or self.labels):
            raise InputError("`guide_kind` and `labels` need a guide")
        if not self.auto and (self.method or self.segmenter or self.first_model or self.save_layout):
            raise InputError("`method`, `segmenter`, `first_model` and `save_layout` need `auto`")
        if self.auto and guides is not None:
            raise InputError("`auto` finds its own guide, so give either it or a guide")
        if self.save_layout and photos.is_dir():
            raise InputError("`save_layout` takes one photo; annotate labels a folder")
