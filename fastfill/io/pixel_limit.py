"""The largest image that fastfill reads. Importing this is cheap, so that a command can set it as it starts."""

from collections.abc import Iterator
from contextlib import contextmanager

MAX_PIXELS = 256_000_000

_pillows: list[int | None] = []  # Pillow's own limit, and None for each further block that is open


@contextmanager
def own_pixel_limit() -> Iterator[None]:
    """Lift Pillow's lower limit, which is process-wide, until the last such block of any thread ends."""
    from PIL import Image

    _pillows.append(Image.MAX_IMAGE_PIXELS)
    Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = _pillows.pop()
