"""The folder that `generate_static` writes, laid out as a video of CDnet."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fastfill.io.encoding import encode, write_encoded
from fastfill.io.files import atomic, sweep
from fastfill.io.images import SUFFIXES, Photo
from fastfill.paste.config import StaticConfig
from fastfill.paste.folder import OutputFolder, write_in_threads
from fastfill.paste.labelled_images import coco_fields
from fastfill.paste.preview import COLUMNS, SCENES, preview
from fastfill.paste.static.camera import Camera
from fastfill.paste.static.footage import Footage
from fastfill.paste.static.frames import Frame


class StaticOutput(OutputFolder):
    """Writes frames, which count from 1. Each is done once both of its files exist, which are written atomically."""

    def __init__(self, path: Path, config: StaticConfig, overwrite: bool = False) -> None:
        super().__init__(
            path, "paste-static", ("background.png", "ROI.bmp", "temporalROI.txt", "preview.jpg"), overwrite
        )
        self.count, self.suffix, self.scene = config.count, f".{config.image_format}", path / "scene"

    def files(self, number: int) -> tuple[Path, Path]:
        """Return the paths of a frame and of its labels."""
        return self.path / "input" / f"in{number:06d}{self.suffix}", self.path / "groundtruth" / f"gt{number:06d}.png"

    def missing(self) -> list[int]:
        """Return the numbers of the frames that are not done."""
        return [number for number in range(1, self.count + 1) if not all(map(Path.exists, self.files(number)))]

    def _numbers(self) -> list[int]:
        return [int(path.stem[2:]) for path in self.path.glob("input/in*") if path.stem[2:].isdecimal()]

    def _has_scenes(self) -> bool:
        return bool(self._numbers())

    def _has_scenes_past_count(self) -> bool:
        return max(self._numbers(), default=0) > self.count

    def write(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Write `frames`, and yield each once its files are in place."""
        return write_in_threads(self._write, frames)

    def _write(self, frame: Frame) -> Frame:
        for path, pixels in zip(self.files(frame.number), (frame.image, frame.labels), strict=True):
            write_encoded(_encoded(path, pixels), path)
        return frame

    def finish(self, background: np.ndarray) -> None:
        """Write the files that CDnet's tools expect, and a sheet of frames above their labels."""
        self._final_files.write(self.path / "temporalROI.txt", b"1 %d\n" % self.count)
        numbers = [1 + n % self.count for n in range(SCENES // 2)]
        rows = (numbers[start : start + COLUMNS] for start in range(0, min(len(numbers), self.count), COLUMNS))
        shown = [self.files(number)[kind] for row in rows for kind in (0, 1) for number in row]
        images = {
            "background.png": background,
            "ROI.bmp": np.full(background.shape[:2], 255, np.uint8),
            "preview.jpg": preview([(path, {"annotations": []}) for path in shown], {}),
        }
        for name, pixels in images.items():
            self._final_files.write(self.path / name, _encoded(self.path / name, pixels))
        for folder in (*(file.parent for file in self.files(0)), self.scene, self.scene / "images"):
            sweep(folder)

    def write_scene(self, footage: Footage, camera: Camera) -> None:
        """Write the real frames with their objects' masks, as a COCO dataset that trains the scene's own inpainter."""
        images, labels = [], []
        for index, frame in footage.read(list(camera.objects)):
            name, (height, width) = f"{index:06d}{self.suffix}", frame.shape[:2]
            write_encoded(_encoded(Path(name), frame), self.scene / "images" / name)
            images.append({"id": index, "file_name": name, "height": height, "width": width})
            for patch in camera.objects[index]:
                fields = coco_fields(patch.box, patch.mask, (height, width))
                labels.append({"image_id": index, "category_id": 1, "iscrowd": 0, **fields})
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
