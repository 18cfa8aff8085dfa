"""Running other projects' inpainters, such as LaMa and MI-GAN."""

from pathlib import Path

import numpy as np
import torch

from fastfill.errors import InputError
from fastfill.models.segmenter import smooth_over
from fastfill.runtime.exported import ExportedConfig, ExportedRuntime, Feed, Sizes, to_bytes
from fastfill.runtime.onnx.session import UINT8, Session, cause_of


class ForeignRuntime(ExportedRuntime):
    """Runs an inpainter that takes an image [N, 3, H, W] and a mask [N, 1, H, W].

    The usual MI-GAN export takes uint8, with a mask of 0 in the hole and 255 elsewhere. The usual LaMa export takes
    floats from 0 to 1, with a mask of 1 in the hole, and gives 0 to 255; others give 0 to 1. No file says which it is,
    so a test image settles the polarity and the range.

    MI-GAN's graph hides the hole from its network, but blends its input 3 px into the fill. So a model that hides the
    hole by itself gets the surrounding colours spread into it, and any other gets black there, as it was trained.
    """

    divisor = 8

    def __init__(self, path: Path, session: Session) -> None:
        self.session, inputs = session, session.inputs
        planes = {each.shape[1]: each for each in inputs if len(each.shape) == 4}
        kinds = {each.type for each in inputs}
        if len(inputs) != 2 or planes.keys() != {1, 3} or kinds not in ({UINT8}, {"tensor(float)"}):
            found = ", ".join(f"{each.name} {each.type} {each.shape}" for each in inputs)
            raise InputError(
                f"{path}: neither a fastfill export nor an inpainter with an image [N, 3, H, W] and a mask "
                f"[N, 1, H, W], both uint8 or both float; it takes {found}"
            )
        self._names, self._bytes = (planes[3].name, planes[1].name), kinds == {UINT8}
        least, most = Sizes.of([planes[3].shape[axis] for axis in (0, 2, 3)])
        # MI-GAN's export names its batch as free but takes one image, and LaMa's reflected padding needs room.
        sizes = Sizes((least[0], *(64 if side == 1 else side for side in least[1:])), (least[0], *most[1:]))
        super().__init__(path, ExportedConfig(512, self.divisor), [sizes], session.description, session.on_gpu)
        self._marks_hole, self._gain = self._conventions()
        self._hides_hole = self._ignores_what_is_under_the_hole()

    def run(self, feed: Feed) -> np.ndarray:
        hole = feed["mask"] > 0
        image = _spread(feed["image"], hole) if self._hides_hole else feed["image"] * ~hole[..., None]
        filled = self._infer(image, hole, self._marks_hole) * np.float32(self._gain)
        if not np.isfinite(filled).all():
            raise InputError(f"{self.path} gave values that are not finite")
        return np.where(hole[..., None], filled.clip(0, 255), feed["image"])

    def _infer(self, image: np.ndarray, hole: np.ndarray, marks_hole: bool) -> np.ndarray:
        planes = [image.transpose(0, 3, 1, 2), (hole == marks_hole)[:, None] * np.uint8(255)]
        feed = [np.ascontiguousarray(to_bytes(x) if self._bytes else x / np.float32(255)) for x in planes]
        try:
            result = self.session.run(dict(zip(self._names, feed, strict=True)))
        except Exception as error:
            raise InputError(f"{self.path} fails on an image of {list(feed[0].shape)} ({cause_of(error)})") from error
        if result.shape != feed[0].shape:
            raise InputError(f"{self.path} gives {list(result.shape)} for an image of {list(feed[0].shape)}")
        return result.transpose(0, 2, 3, 1)

    def _test_image(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a flat image, a hole in it, and the middle of that hole, which no blending at the rim reaches."""
        batch, height, width = self.sizes.least
        image = np.full((batch, height, width, 3), (200, 150, 100), np.uint8)
        hole, middle = np.zeros((2, batch, height, width), bool)
        y, x, radius = height // 2, width // 2, min(max(min(height, width) // 16, 8), min(height, width) // 4)
        for square, half in ((hole, radius), (middle, radius // 2)):
            square[:, y - half : y + half, x - half : x + half] = True
        return image, hole, middle

    def _ignores_what_is_under_the_hole(self) -> bool:
        image, hole, middle = self._test_image()
        black = image * ~hole[..., None]
        marked = np.where(middle[..., None], np.uint8(255), black)
        first, second = (self._infer(x, hole, self._marks_hole).astype(np.float32) for x in (black, marked))
        return bool(abs(first - second).max() * self._gain <= 1)

    def _conventions(self) -> tuple[bool, int]:
        """Find whether the mask is high in the hole, and the factor that scales the result to 0 to 255."""
        image, hole, middle = self._test_image()
        for marks_hole in (not self._bytes, self._bytes):
            result = self._infer(image * ~hole[..., None], hole, marks_hole).astype(np.float32)
            for gain in (1, 255):
                error = abs(result * gain - image)
                if np.median(error[~hole]) < 12 and np.median(error[middle]) < 75:
                    return marks_hole, gain
        raise InputError(
            f"{self.path} does not fill a hole in a flat test image; an inpainter must take 0 to 255 as uint8 or "
            "0 to 1 as floats, and give the whole image in either range"
        )


def _spread(image: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Return `image` [N, H, W, 3] with the colours around `hole` [N, H, W] interpolated over it."""
    spread = smooth_over(torch.from_numpy(image).permute(0, 3, 1, 2), torch.from_numpy(hole)[:, None].float())
    return spread.permute(0, 2, 3, 1).clamp(0, 255).numpy()
