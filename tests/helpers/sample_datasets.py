"""Small datasets in which each segment has a flat colour of its own, so that pixels show what their label must be."""

import json

import numpy as np
from PIL import Image

from fastfill.io.categories import CLASS_OF_ID

# segment id -> (COCO category, colour); segment 1 is a dog, so taking it for category 1 shows
SEGMENTS = {25: (187, (40, 90, 220)), 1: (18, (220, 40, 40)), 70000: (1, (40, 200, 60)), 100: (1, (230, 220, 50))}
CATEGORIES = [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}, {"id": 187, "name": "sky-other-merged"}]


def scene(seed, objects=True):
    """(image, segment ids): three boxes on a sky, over a black void strip."""
    random = np.random.default_rng(seed)
    height, width = random.integers(64, 100, 2)
    ids = np.full((height, width), 25)
    ids[-8:] = 0
    for column, segment in enumerate((1, 70000, 100) if objects else ()):
        top = random.integers(0, 30)
        ids[top : top + 24, column * width // 3 + 2 :][:, :16] = segment
    image = np.zeros((height, width, 3), np.uint8)
    for segment, (_, colour) in SEGMENTS.items():
        image[ids == segment] = colour
    return image, ids


def class_map(ids):
    return np.vectorize(lambda segment: CLASS_OF_ID[SEGMENTS[segment][0]] if segment else 0)(ids)


def write_panoptic(root, count=6, objects=True, suffix=".png"):
    (root / "images").mkdir(parents=True)
    (root / "panoptic").mkdir()
    content = {"images": [], "annotations": [], "categories": CATEGORIES}
    for i in range(count):
        image, ids = scene(i, objects)
        Image.fromarray(image).save(root / "images" / f"{i}{suffix}")
        Image.fromarray((ids[..., None] >> [0, 8, 16]).astype(np.uint8)).save(root / "panoptic" / f"{i}.png")
        segments = [{"id": key, "category_id": category} for key, (category, _) in SEGMENTS.items() if key in ids]
        content["images"].append({"id": i, "file_name": f"{i}{suffix}", "height": len(ids), "width": ids.shape[1]})
        content["annotations"].append({"image_id": i, "file_name": f"{i}.png", "segments_info": segments})
    (root / "panoptic.json").write_text(json.dumps(content))
    return root


def textured(seed, height=72, width=96):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 12, width // 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_photos(root, count=6, suffix=".jpg"):
    root.mkdir(parents=True, exist_ok=True)
    for i in range(count):
        textured(i).save(root / f"{i}{suffix}")
    return root
