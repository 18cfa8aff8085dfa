"""Contact sheets: scores stand in for eyes, so look as well."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastfill.errors import InputError
from fastfill.io.files import atomic
from fastfill.metrics.cases import Case

_HEADER, _GUTTER = 28, 4


class Sheet:
    """A row per case, at full size: the hole in magenta, each tool's fill, and the photo."""

    def __init__(self, path: Path, tools: Sequence[str], rows: int = 12) -> None:
        if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            raise InputError(f"a contact sheet is a .png or .jpg file, not {path}")
        path.parent.mkdir(parents=True, exist_ok=True)  # fail now, not after the evaluation
        self.path, self.titles, self.room = path, ["hole", *tools, "photo"], rows
        self._rows: list[list[np.ndarray]] = []

    def add(self, case: Case, fills: Sequence[np.ndarray]) -> None:
        if len(self._rows) < self.room:
            self._rows.append([*map(case.composite, [np.array([255, 0, 255], np.uint8), *fills]), case.photo])

    def save(self) -> None:
        pitch = max(row[0].shape[1] for row in self._rows) + _GUTTER
        tops = np.cumsum([_HEADER, *(len(row[0]) + _GUTTER for row in self._rows)]).tolist()
        sheet = Image.new("RGB", (pitch * len(self.titles), tops[-1]), "white")
        for column, title in enumerate(self.titles):
            ImageDraw.Draw(sheet).text((column * pitch + 4, 4), title, "black", ImageFont.load_default(18))
            for top, row in zip(tops, self._rows, strict=False):
                sheet.paste(Image.fromarray(row[column]), (column * pitch, top))
        with atomic(self.path) as scratch:
            sheet.save(scratch, Image.registered_extensions()[self.path.suffix.lower()], quality=92)
