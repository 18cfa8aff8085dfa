"""Labelling one photo of a dataset."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from PIL import ExifTags, Image

from fastfill.data.decoding import read_pixels
from fastfill.inpaint.annotation.coco import Record, segments_info
from fastfill.inpaint.annotation.folder import Folder, is_heic, stamp
from fastfill.inpaint.editor.instances import draw, list_instances
from fastfill.inpaint.segmenters import Segmenter
from fastfill.io.categories import CLASS_OF_ID
from fastfill.io.encoding import encode
from fastfill.io.images import DECODER_ERRORS, Photo, read_photo
from fastfill.io.metadata import read_exif
from fastfill.io.panoptic import id_colours


def label(folder: Folder, segmenter: Segmenter, wanted: set[int], path: Path) -> Record | str:
    """Write one photo's files, and return its record or why it cannot be read.

    If any classes are `wanted`, a photo that shows too little of them gets only a record.
    """
    try:
        (name, stem), source, pixels = folder.names(path), stamp(path), read_pixels(path)
        converted = _converted(path)
    except DECODER_ERRORS as error:
        return str(error).removeprefix(f"{path}: ")
    layout = segmenter.segment(pixels)
    instances = list_instances(layout)
    large = (each for each in instances if each.area >= folder.settings["min_share"] * layout.ids.size)
    kept = not wanted or any(CLASS_OF_ID[layout.categories[each.segment]] in wanted for each in large)
    file, image, labels, overlay = folder.files(path)
    if kept:
        with folder.outputs.writing(image) as scratch:
            if converted:
                scratch.write_bytes(converted)
            else:
                shutil.copyfile(path, scratch)
        folder.outputs.write(labels, encode(Photo(id_colours(layout.ids), "RGB"), "PNG"))
        if folder.overlays:
            folder.outputs.write(overlay, encode(Photo.from_pil(draw(pixels, layout, instances)), "JPEG", 85))
    record = {"name": name, "stem": stem, "source": source, "shape": layout.ids.shape, "kept": kept}
    record["segments"] = segments_info(layout, instances) if kept else []
    folder.outputs.write(file, json.dumps(record).encode())
    return record


def _converted(path: Path) -> bytes | None:
    """Re-encode a photo that most COCO tools would misread, since they ignore EXIF and cannot open HEIC."""
    if is_heic(path):
        photo = read_photo(path)
        info = {key: value for key, value in photo.info.items() if key != "cicp"}  # a tag that JPEG cannot hold
        return encode(replace(photo, pixels=photo.colour, mode=photo.mode.removesuffix("A"), info=info), "JPEG")
    with Image.open(path) as stored:
        if read_exif(stored).get(ExifTags.Base.Orientation) not in range(2, 9):
            return None
    photo = read_photo(path)
    return encode(photo, photo.format or "PNG")
