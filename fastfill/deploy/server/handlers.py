"""What each route does once its turn has come. These run on a worker thread, and keep nothing between calls."""

import base64
import io
import math
import time

import cv2
import numpy as np
from PIL import Image
from starlette.responses import Response

from fastfill.deploy.server import schema
from fastfill.deploy.server.marks import draw_marks, edges_around, outlines, parse_marks
from fastfill.deploy.server.replies import Reply
from fastfill.deploy.server.turns import stop_if_abandoned
from fastfill.deploy.server.uploads import opened, parsed_json
from fastfill.errors import InputError
from fastfill.inpaint import Inpainter
from fastfill.inpaint.editor import Editor
from fastfill.inpaint.editor.instances import list_instances
from fastfill.inpaint.editor.scene import MARGIN, SEAM, margin_of
from fastfill.inpaint.layouts import layout_kind, rgb
from fastfill.io.encoding import check_writable, encode
from fastfill.io.guide_files import guide_in
from fastfill.io.guides import Guide
from fastfill.io.images import SUFFIXES, Photo, decode_photo
from fastfill.io.masks import MASK_FORMATS, check_hole, decode_hole, grow_hole
from fastfill.io.metadata import COLOUR_KEYS
from fastfill.io.panoptic import id_colours

PREVIEW_SIDE = 2560
OUTLINE_ERROR = 0.0015  # of the root of the photo's area, which is about a pixel of the segmenter's masks


def fill(editor: Editor, form: schema.FillForm) -> Response:
    photo, hole = _photo_and_hole(form)
    guide = editor.auto(photo, hole).guide if form.auto else None
    return _filled(editor.model, form, photo, hole, guide)


def fill_guided(editor: Editor, form: schema.GuidedForm) -> Response:
    photo, hole = _photo_and_hole(form)
    image = decode_photo(opened(form.guide), "guide", MASK_FORMATS)
    labels = None if form.labels is None else parsed_json(form.labels, "labels")
    try:
        guide = guide_in(image, form.guide_kind, labels, form.guide.filename or "")
    except (ValueError, OverflowError) as error:
        raise InputError(f"guide: {error}") from error
    return _filled(editor.model, form, photo, hole, guide)


def fill_drawn(editor: Editor, form: schema.DrawnForm, marks: list[schema.Mark]) -> Response:
    photo = _photo(form)
    drawing = draw_marks(marks, photo.pixels.shape[:2])
    hole, edges, guide = drawing.hole, drawing.edges, None
    if np.array_equal(hole, edges):
        raise InputError("marks: they leave no hole; brush one, and sketch any edges over it")
    if (classes := drawing.classes).any():
        hole |= grow_hole(classes > 0, margin_of(hole, SEAM))
        check_hole(hole, photo)
        stop_if_abandoned()
        guide = editor.predict_layout(photo, hole).under(classes).guide(layout_kind(editor.model.runtime))
    elif edges.any():
        config = editor.model.runtime.config
        guide = Guide(edges=edges | edges_around(rgb(photo), hole, config.size, config.multiple))
    return _filled(editor.model, form, photo, hole, guide)


def read_marks(form: schema.DrawnForm) -> list[schema.Mark]:
    return parse_marks(parsed_json(form.marks, "marks"))


def layout(editor: Editor, form: schema.LayoutForm) -> Response:
    photo, hole = _decoded(form), None
    if form.mask is not None:
        check_hole(hole := decode_hole(opened(form.mask), "mask"), photo)
    found = editor.segmenter.segment(rgb(photo), hole)
    segments = []
    for each in list_instances(found):
        stop_if_abandoned()
        box, tolerance = each.box, OUTLINE_ERROR * math.sqrt(found.ids.size)
        segment = schema.Segment(
            id=each.segment,
            category_id=found.categories[each.segment],
            name=each.name,
            isthing=each.thing,
            score=found.scores[each.segment],
            area=each.area,
            bbox=[box.x0, box.y0, *box.shape[::-1]],
            polygons=outlines(found.ids[box.slices] == each.segment, (box.x0, box.y0), tolerance),
        )
        segments.append(segment)
    png = base64.b64encode(encode(Photo(id_colours(found.ids), "RGB"), "PNG")).decode()
    height, width = found.ids.shape
    reply = schema.Layout(
        width=width, height=height, png=png, segments_info=segments, margin=margin_of(found.ids, MARGIN)
    )
    return Reply(reply.model_dump_json().encode(), "application/json")


def preview(form: schema.PhotoForm) -> Response:
    photo = _decoded(form).eight_bit()
    height, width = photo.pixels.shape[:2]
    scale = min(PREVIEW_SIDE / max(height, width), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    pixels = np.atleast_3d(cv2.resize(photo.pixels, size, interpolation=cv2.INTER_AREA))
    colours = {key: photo.info[key] for key in COLOUR_KEYS if key in photo.info}
    format = "JPEG" if photo.mode in ("L", "RGB") and "cicp" not in colours else "PNG"
    return _image_reply(Photo(pixels, photo.mode, colours), format, None, {"X-Photo-Size": f"{width}x{height}"})


def warm_up(model: Inpainter) -> None:
    """Make the slow first calls before any request does: codecs, packed weights, GPU tuning and a CUDA graph."""
    Image.init()
    config = model.runtime.config
    side = 2 * config.size
    noise = Photo(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8), "RGB")
    photo = decode_photo(io.BytesIO(encode(noise, "JPEG")), "warm-up")
    hole, blank = np.zeros((side, side), bool), np.zeros((side, side), np.uint8)
    hole[side // 4 : -side // 4, 2 * side // 5 : -2 * side // 5] = True
    guides = [None, Guide(blank, blank), Guide(blank), Guide(segments=blank), Guide(edges=blank > 0)]
    guide = next(each for each in guides if (each.kind if each else "none") in config.guides)
    for _ in range(2):
        model.fill_photo(photo, hole, guide)


def _decoded(form: schema.PhotoForm) -> Photo:
    photo = decode_photo(opened(form.image), "image")
    stop_if_abandoned()
    return photo


def _photo(form: schema.ResultForm) -> Photo:
    photo = _decoded(form)
    check_writable(photo, _format(form, photo), form.quality)
    return photo


def _photo_and_hole(form: schema.MaskForm) -> tuple[Photo, np.ndarray]:
    photo, hole = _photo(form), decode_hole(opened(form.mask), "mask", form.invert_mask, form.grow)
    check_hole(hole, photo)
    if not hole.any():  # the photo sent back as it came would pass for a filled one
        raise InputError("the mask is empty (white is the hole), so there is nothing to fill")
    return photo, hole


def _filled(model: Inpainter, form: schema.ResultForm, photo: Photo, hole: np.ndarray, guide: Guide | None) -> Response:
    stop_if_abandoned()
    start = time.perf_counter()
    filled, passes = model.fill_photo(photo, hole, guide, form.seed)
    headers = {
        "X-Fill-Scale": f"{max(1, *(step.scale for step in passes)):.2f}",
        "Server-Timing": f"fill;dur={1000 * (time.perf_counter() - start):.1f}",
    }
    return _image_reply(filled, _format(form, photo), form.quality, headers)


def _format(form: schema.ResultForm, photo: Photo) -> str:
    return SUFFIXES[f".{form.format}"] if form.format else photo.format or "PNG"


def _image_reply(photo: Photo, format: str, quality: int | None, headers: dict[str, str]) -> Response:
    stop_if_abandoned()
    return Reply(encode(photo, format, quality), schema.media_type(format), headers)
