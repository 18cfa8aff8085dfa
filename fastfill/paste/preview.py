"""A sheet of scenes with their labels drawn on, made from the files as a trainer will read them."""

import colorsys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastfill.data.decoding import read_pixels
from fastfill.paste.journal import Record
from fastfill.paste.labelled_images import decode
from fastfill.paste.sources import resized

SCENES, COLUMNS, CELL, GUTTER = 12, 3, 480, 4


def preview(scenes: list[tuple[Path, Record]], categories: dict[str, int]) -> np.ndarray:
    """Draw each image file with its record's annotations, on one uint8 [H, W, 3] sheet."""
    names = {key: name for name, key in categories.items()}
    cells = [_cell(path, record, names) for path, record in scenes]
    width, height = (max(cell.size[axis] for cell in cells) + GUTTER for axis in (0, 1))
    sheet = Image.new("RGB", (width * min(len(cells), COLUMNS), height * -(-len(cells) // COLUMNS)), "white")
    for number, cell in enumerate(cells):
        sheet.paste(cell, (number % COLUMNS * width + GUTTER // 2, number // COLUMNS * height + GUTTER // 2))
    return np.asarray(sheet)


def _cell(path: Path, record: Record, names: dict[int, str]) -> Image.Image:
    pixels = read_pixels(path)
    factor = CELL / max(pixels.shape[:2])
    cell = Image.fromarray(resized(pixels, factor))
    draw, font = ImageDraw.Draw(cell), ImageFont.load_default(13)
    for label in record["annotations"]:
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label["category_id"] * 0.382 % 1, 0.7, 1))
        if label["segmentation"]:
            mask = resized(decode(label["segmentation"]).view(np.uint8), factor)
            cell.paste(colour, mask=Image.fromarray(mask > cv2.erode(mask, np.ones((3, 3), np.uint8))))
        x, y, width, height = (factor * value for value in label["bbox"])
        draw.rectangle((x, y, x + width, y + height), outline=colour)
        draw.text((x + 3, y + 1), names[label["category_id"]], colour, font, stroke_width=1, stroke_fill="black")
    draw.text((4, cell.height - 18), path.name, "white", font, stroke_width=1, stroke_fill="black")
    return cell
