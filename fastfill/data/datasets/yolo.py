"""YOLO labels, read and written: a row per object, of its class and a box or polygon in fractions of the frame."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

from fastfill.errors import InputError, require
from fastfill.io.boxes import Box

NAME_FILES = ("data.yaml", "dataset.yaml", "classes.txt")


def is_dataset(folder: Path) -> bool:
    """Return whether `folder` holds YOLO labels."""
    named = any((folder / name).is_file() for name in NAME_FILES)
    return (named or (folder / "labels").is_dir()) and any(p.name not in NAME_FILES for p in folder.rglob("*.txt"))


def read_names(root: Path) -> dict[int, str]:
    """Read the class names of a dataset, or of the one that `root` is a split of."""
    files = (folder / name for folder in (root, root / "labels", root.parent) for name in NAME_FILES)
    if (path := next(filter(Path.is_file, files), None)) is None:
        return {}
    if path.suffix == ".txt":
        return dict(enumerate(map(str.strip, _text(path).strip().splitlines())))
    yaml = require("yaml", "train")
    try:
        names = yaml.load(_text(path), yaml.BaseLoader)["names"]  # which keeps "no" and "007" as they are written
        return {int(key): name for key, name in (names.items() if isinstance(names, dict) else enumerate(names))}
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise InputError(f'{path} must be YAML that lists the classes under "names"') from error


def read_rows(image: Path, root: Path) -> list[tuple[int, list[float]]]:
    """Read an image's rows, from the file beside it or the one in labels/."""
    name = image.relative_to(root).with_suffix(".txt")
    mirrored = root.joinpath(*("labels" if part == "images" else part for part in name.parts))
    if (path := next(filter(Path.is_file, (mirrored, root / name, root / "labels" / name)), None)) is None:
        return []
    refusal = InputError(f"{path}: each row must be a class number, then a box or a polygon with values from 0 to 1")
    try:
        rows = [[float(word) for word in line.split()] for line in _text(path).splitlines() if line.strip()]
    except ValueError as error:
        raise refusal from error
    if not all(len(r) >= 5 and len(r) % 2 and r[0].is_integer() and all(-1 < v < 2 for v in r[1:]) for r in rows):
        raise refusal
    return [(int(number), values) for number, *values in rows]


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text") from error


def rectangle(x: float, y: float, width: float, height: float) -> list[list[float]]:
    """Return a box as a COCO polygon."""
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def outline(values: list[float], height: int, width: int) -> list[list[float]]:
    """Convert a row's values to a COCO polygon in pixels."""
    points = np.reshape(values, (-1, 2)) * (width, height)
    return rectangle(*(points[0] - points[1] / 2), *points[1]) if len(points) == 2 else [points.ravel().tolist()]


def box_row(number: int, box: Box, shape: tuple[int, ...]) -> str:
    """Format `box`, in an image whose (H, W) is `shape`, as a row of class `number`."""
    return _row(number, np.array([((box.x0 + box.x1) / 2, (box.y0 + box.y1) / 2), box.shape[::-1]]), shape)


def polygon_row(number: int, box: Box, mask: np.ndarray, shape: tuple[int, ...]) -> str:
    """Format the outline of `mask`, which is the size of `box`, as a row of class `number`."""
    return _row(number, polygon(mask) + box[:2], shape)


def _row(number: int, points: np.ndarray, shape: tuple[int, ...]) -> str:
    return f"{number} {' '.join(f'{value:.6f}' for value in (points / (shape[1], shape[0])).ravel())}\n"


def polygon(mask: np.ndarray) -> np.ndarray:
    """Trace a bool [H, W] mask as one closed path along the pixels' edges, [N, 2] of x, y.

    The path goes to each further piece or hole, and back.
    """
    # Traced at twice the size, an outline passes through the quarter of each pixel that is nearest its corner.
    doubled = cv2.resize(mask.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, _ = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    path, *rings = (_corners(contour[:, 0]) for contour in sorted(contours, key=len, reverse=True))
    for ring in rings:
        squares, nearest = cv2.batchDistance(ring.astype(np.float32), path.astype(np.float32), cv2.CV_32F, K=1)
        start = int(squares.argmin())
        at = int(nearest[start, 0])
        path = np.concatenate([path[: at + 1], ring[start:], ring[: start + 1], path[at:]])
    return path


def _corners(contour: np.ndarray) -> np.ndarray:
    points = (contour + 1) // 2
    return points[(points != np.roll(points, 1, 0)).any(1)]


def data_yaml(names: Iterable[str], splits: Sequence[str]) -> str:
    """Return the text of data.yaml. With no "path" key, a trainer looks for the splits beside this file."""
    lines = [f"  {number}: {json.dumps(name, ensure_ascii=False)}\n" for number, name in enumerate(names)]
    return f"train: {splits[0]}\nval: {splits[1]}\nnc: {len(lines)}\nnames:\n{''.join(lines)}"
