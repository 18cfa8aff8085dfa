"""How a mask's or a guide's file name says which photo it belongs to. Letter case does not count."""

import re
from collections.abc import Iterable
from pathlib import Path

_NUMBERED = re.compile(r"(.+)[_.-]mask\d+")


def stem_without(path: Path, role: str) -> str:
    """Return the stem in lower case, less an ending such as "_mask", "-mask" or ".mask" for that `role`."""
    return re.sub(rf"[_.-]{role}$", "", path.stem.lower())


def has_ending(path: Path, role: str) -> bool:
    return stem_without(path, role) != path.stem.lower()


class MaskNames:
    """Tells masks from photos by name: a_mask.png is a mask of a.png, and so is LaMa's a_mask001.png.

    A photo may have several numbered masks. Such a name is a mask's only if its photo is among `files`, because photos
    are numbered too: face_mask01.jpg with no face.jpg is one.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self._stems = {path.stem.lower() for path in files}

    def is_numbered(self, path: Path) -> bool:
        return self.photo_stem(path) != stem_without(path, "mask")

    def is_mask(self, path: Path) -> bool:
        return self.photo_stem(path) != path.stem.lower()

    def photo_stem(self, path: Path) -> str:
        """Return what a photo's name and those of its masks have in common."""
        numbered = _NUMBERED.fullmatch(path.stem.lower())
        return numbered[1] if numbered and numbered[1] in self._stems else stem_without(path, "mask")
