"""Flat-coloured objects on a blue background, so that a scene's pixels say what its labels must be."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from fastfill.io.ledger import LEDGER

COLOURS = {"ring": (250, 0, 0), "bar": (0, 250, 0), "junk": (250, 250, 0)}
BLUE = (0, 0, 200)


def shape_of(name):
    distance = np.hypot(*np.ogrid[-15.5:16, -15.5:16])
    return (distance < 14) & (distance > 6) if name == "ring" else np.pad(np.ones((12, 28), bool), ((4, 16), (1, 3)))


def put(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def contents(folder):
    """The bytes of a dataset's files, without the records of how they were written."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.parent.name != "journal")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files if path.name != LEDGER}


def photo_of(name):
    """White around the object, which must never reach a scene."""
    return np.where(shape_of(name)[..., None], COLOURS[name], 255).astype(np.uint8)


def rgba_of(name):
    return np.dstack([photo_of(name), shape_of(name) * np.uint8(255)])


def write_sources(root):
    for name in COLOURS:
        put(root / ("distractors" if name == "junk" else "objects") / name / "a.png", rgba_of(name))
    put(root / "backgrounds/blue.png", np.full((48, 64, 3), BLUE, np.uint8))
    return root


def write_coco(root, images, annotations, categories):
    """`annotations` are (number of the image, category id, fields)."""
    for number, image in enumerate(images):
        put(root / f"images/{number}.png", image)
    content = {
        "images": [
            {"id": n, "file_name": f"{n}.png", "height": p.shape[0], "width": p.shape[1]} for n, p in enumerate(images)
        ],
        "annotations": [{"id": n, "image_id": i, "category_id": c, **f} for n, (i, c, f) in enumerate(annotations)],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
    }
    (root / "instances.json").write_text(json.dumps(content), "utf-8-sig")
    return root
