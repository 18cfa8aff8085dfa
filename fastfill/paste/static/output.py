"""The folder that `fastfill paste-static` writes, laid out as a video of CDnet."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coder

from fastfill.io.encoding import encode, write_encoded
from fastfill.io.files import atomic, sweep
from fastfill.io.images import SUFFIXES, Photo
from fastfill.paste.description import Description
from fastfill.paste.preview import COLUMNS, SCENES, preview
from fastfill.paste.static.camera import Camera
from fastfill.paste.static.footage import Footage
from fastfill.paste.static.frames import Frame


class StaticOutput:
    """Frames count from 1. Each is done once both of its files exist, since they are written whole or not at all."""

    def __init__(self, path: Path, count: int, suffix: str, overwrite: bool = False) -> None:
        self.path, self.count, self.suffix = path, count, suffix
        self.description, self.scene = Description(path, "paste-static"), path / "scene"
        self._extras = self.description.protect(
            ("background.png", "ROI.bmp", "temporalROI.txt", "preview.jpg"), overwrite
        )

    def files(self, number: int) -> tuple[Path, Path]:
        return self.path / "input" / f"in{number:06d}{self.suffix}", self.path / "groundtruth" / f"gt{number:06d}.png"

    def missing(self) -> list[int]:
        return [number for number in range(1, self.count + 1) if not all(map(Path.exists, self.files(number)))]

    def claim(self, settings: dict[str, Any], fingerprints: dict[str, str | None]) -> None:
        """Save what decides the frames. It must be what decided those that are there already."""
        numbers = [int(path.stem[2:]) for path in self.files(0)[0].parent.glob("in*") if path.stem[2:].isdecimal()]
        begun = bool(numbers) or any(self.path.glob("*/*.safetensors"))  # a model that is tuned on this footage
        self.description.claim(settings, fingerprints, begun, max(numbers, default=0) > self.count)

    def write(self, frame: Frame) -> None:
        for path, pixels in zip(self.files(frame.number), (frame.image, frame.labels), strict=True):
            write_encoded(_encoded(path, pixels), path)

    def finish(self, background: np.ndarray) -> None:
        """The files that CDnet's tools expect, and a sheet of frames above their labels."""
        self._extras.write(self.path / "temporalROI.txt", b"1 %d\n" % self.count)
        numbers = [1 + n % self.count for n in range(SCENES // 2)]
        rows = (numbers[start : start + COLUMNS] for start in range(0, min(len(numbers), self.count), COLUMNS))
        shown = [self.files(number)[kind] for row in rows for kind in (0, 1) for number in row]
        images = {
            "background.png": background,
            "ROI.bmp": np.full(background.shape[:2], 255, np.uint8),
            "preview.jpg": preview([(path, {"annotations": []}) for path in shown], {}),
        }
        for name, pixels in images.items():
            self._extras.write(self.path / name, _encoded(self.path / name, pixels))
        for folder in (*(file.parent for file in self.files(0)), self.scene, self.scene / "images"):
            sweep(folder)

    def write_scene(self, footage: Footage, camera: Camera) -> None:
        """The real frames with their objects' masks, as a COCO dataset that trains the scene's own inpainter."""
        images, labels = [], []
        for index, frame in footage.read(list(camera.objects)):
            name, (height, width) = f"{index:06d}{self.suffix}", frame.shape[:2]
            write_encoded(_encoded(Path(name), frame), self.scene / "images" / name)
            images.append({"id": index, "file_name": name, "height": height, "width": width})
            for patch in camera.objects[index]:
                mask = np.zeros((height, width), np.uint8, order="F")
                mask[patch.box.slices] = patch.mask
                runs = {"size": [height, width], "counts": coder.encode(mask)["counts"].decode()}
                extent = {"bbox": [*patch.box[:2], *patch.box.shape[::-1]], "area": int(patch.mask.sum())}
                labels.append({"image_id": index, "category_id": 1, "iscrowd": 0, "segmentation": runs, **extent})
        content = {
            "images": images,
            "annotations": [{"id": key, **label} for key, label in enumerate(labels, 1)],
            "categories": [{"id": 1, "name": "moving"}],
        }
        with atomic(self.scene / "instances.json") as scratch:
            scratch.write_text(json.dumps(content))


def _encoded(path: Path, pixels: np.ndarray) -> bytes:
    kind = SUFFIXES[path.suffix]
    return encode(Photo(np.atleast_3d(pixels), "RGB" if pixels.ndim == 3 else "L", format=kind), kind)
