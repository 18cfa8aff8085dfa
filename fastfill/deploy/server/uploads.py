"""Reading a request's files. They are only ever the bytes that were sent: no name in a request is opened."""

import asyncio
import io
import json
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from PIL import Image
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from fastfill.deploy.server.limits import IN_MEMORY
from fastfill.deploy.server.schema import PhotoForm
from fastfill.errors import InputError
from fastfill.io.images import FORMATS, stored_size
from fastfill.io.masks import MASK_FORMATS

JSON_MEGABYTES = 4  # parsed, it takes some thirty times that
LEAST_SIDE = 256  # a narrower image counts as this wide, since it takes about as many windows

Result = TypeVar("Result")

_IMAGES = {"image": FORMATS, "mask": MASK_FORMATS, "guide": MASK_FORMATS}


class Checks:
    """Runs what is checked before a request waits. Some headers are parsed from the whole file, so few run at once."""

    def __init__(self) -> None:
        self._small, self._large = asyncio.Semaphore(2), asyncio.Semaphore(2)

    async def run(self, form: PhotoForm, check: Callable[[], Result]) -> Result:
        async with self._small if _bytes_in(form) <= IN_MEMORY else self._large:
            return await run_in_threadpool(check)


def checked_size(form: PhotoForm, megapixels: float) -> int:
    """Return a request's size: the pixels of its largest image or, if those are more, its bytes.

    An image that is too large, or is no image, is refused from its header alone.
    """
    limit, size = f"over this server's limit of {megapixels:g} megapixels", _bytes_in(form)
    for name, formats in _IMAGES.items():
        if (upload := getattr(form, name, None)) is None:
            continue
        try:
            width, height = stored_size(upload.file, name, formats)
        except InputError as error:
            if isinstance(error.__cause__, Image.DecompressionBombError):  # Pillow does not let the size be seen
                raise HTTPException(413, f"{name}: its header gives a size {limit}") from error
            raise
        if width * height > megapixels * 10**6:
            raise HTTPException(413, f"{name}: {width}x{height} pixels is {limit}")
        size = max(size, max(width, LEAST_SIDE) * max(height, LEAST_SIDE))
    return size


def _bytes_in(form: PhotoForm) -> int:
    return sum(value.size or 0 for _, value in form if isinstance(value, UploadFile))


def opened(upload: UploadFile) -> BinaryIO:
    """Read an upload into memory, since Pillow's TIFF reader would make a small one spill to disk."""
    upload.file.seek(0)
    return io.BytesIO(upload.file.read())


def parsed_json(given: UploadFile | str, name: str) -> Any:
    text = given if isinstance(given, str) else given.file.read(JSON_MEGABYTES * 10**6 + 1)
    if len(text) > JSON_MEGABYTES * 10**6:
        raise HTTPException(413, f"{name}: over the limit of {JSON_MEGABYTES} MB for JSON")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: cannot be read as JSON ({error})") from error
