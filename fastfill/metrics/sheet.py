"""Contact sheets, for comparing fills by eye."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastfill.errors import InputError
from fastfill.io.files import atomic
from fastfill.metrics.cases import Case

_HEADER, _GUTTER = 28, 4
_MAGENTA = np.array([255, 0, 255], np.uint8)


class Sheet:
    """Draws a row per case, at full size: the hole in magenta, each tool's fill, and the photo."""

    def __init__(self, path: Path, tools: Sequence[str], rows: int = 12) -> None:
        if path.suffix.lower() not in (".png", ".jpg", ".jpeg") or path.is_dir():
            raise InputError(f"a contact sheet is a .png or .jpg file, not {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):  # fail now, not after the evaluation
            raise InputError(f"cannot write to {path.parent}")
        self.path, self.titles, self.capacity = path, ["hole", *tools, "photo"], rows
        self.rows: list[tuple[int, list[np.ndarray]]] = []  # each with its image's index

    def add(self, case: Case, fills: Sequence[np.ndarray]) -> None:
        if len(self.rows) < self.capacity:
            self.rows.append((case.index, [*map(case.composite, [_MAGENTA, *fills]), case.photo]))

    def save(self) -> None:
        rows = [row for _, row in self.rows]
        pitch = max(row[0].shape[1] for row in rows) + _GUTTER
        tops = np.cumsum([_HEADER, *(len(row[0]) + _GUTTER for row in rows)]).tolist()
        sheet = Image.new("RGB", (pitch * len(self.titles), tops[-1]), "white")
        for column, title in enumerate(self.titles):
            ImageDraw.Draw(sheet).text((column * pitch + 4, 4), title, "black", ImageFont.load_default(18))
            for top, row in zip(tops, rows, strict=False):
                sheet.paste(Image.fromarray(row[column]), (column * pitch, top))
        with atomic(self.path) as scratch:
            sheet.save(scratch, Image.registered_extensions()[self.path.suffix.lower()], quality=92)
