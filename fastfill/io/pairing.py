"""Pairing photos with their masks and guides, by file name."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fastfill.errors import InputError
from fastfill.io.images import SUFFIXES
from fastfill.io.mask_names import MaskNames, has_ending, stem_without
from fastfill.io.masks import MASK_SUFFIXES

UNSUPPORTED_SUFFIXES = (".jxl", ".jp2", ".dng")  # these are photos too, so they are reported and not skipped


class Pair(NamedTuple):
    photo: Path
    mask: Path
    guide: Path | None
    name: str
    """The file name of the result: the photo's or, as in LaMa, that of its numbered mask."""


class Failure(NamedTuple):
    photo: Path
    reason: str
    """One line, which names the file at fault."""


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]
    unpaired: list[Failure]
    """The photos that have no mask or guide, or several that match."""
    unused_masks: list[Path]
    inputs: list[Path]
    """Every photo, mask and guide that was found."""


def pair_files(photos: Path, masks: Path, guides: Path | None = None) -> Pairing:
    """Pair each photo with its masks and its guide. Each argument is one file or a folder, and may be the same one."""
    for path in filter(None, (photos, masks, guides)):
        path.stat()
    candidates = _list_files(photos, (*SUFFIXES, *UNSUPPORTED_SUFFIXES))
    mask_index = _Index(masks, "mask", photos, guides, candidates)
    guide_index = guides and _Index(guides, "guide", photos, masks, candidates)
    indexed = [*mask_index.paths, *(guide_index.paths if guide_index else ())]
    not_photos = {path.resolve() for path in indexed} if photos.is_dir() else set()
    candidates = [path for path in candidates if path.resolve() not in not_photos]

    pairs, unpaired = [], []
    for photo in candidates:
        try:
            found, guide = mask_index.find(photo), guide_index.find(photo)[0] if guide_index else None
        except InputError as error:
            unpaired.append(Failure(photo, str(error)))
            continue
        for mask in found:
            name = f"{mask.stem}{photo.suffix}" if mask in mask_index.numbered else photo.name
            pairs.append(Pair(photo, mask, guide, name))
    if not pairs:
        lack = "a mask" if guides is None else "a mask and a guide"
        raise InputError(f"no photo has {lack}; {unpaired[0].reason}" if unpaired else f"{photos}: holds no photos")
    unused = sorted(set(mask_index.paths) - {pair.mask for pair in pairs}) if photos.is_dir() else []
    return Pairing(pairs, unpaired, unused, [*candidates, *indexed])


class _Index:
    """The masks or the guides, as `role` says: one file for every photo, or a folder of files named as the photos.

    In a folder that is also `photos` or `other`, only the names that end in the role count.
    """

    def __init__(self, path: Path, role: str, photos: Path, other: Path | None, candidates: list[Path]) -> None:
        self.path, self.role, self.paths = path, role, _list_files(path, MASK_SUFFIXES)
        names = MaskNames(candidates)
        self.numbered = set(filter(names.is_numbered, self.paths)) if role == "mask" and path.is_dir() else set()
        if photos.is_dir() and not path.samefile(photos):  # a_mask1.png is then the mask of a_mask1.jpg, if it exists
            stems = {photo.stem.lower() for photo in candidates}
            self.numbered = {each for each in self.numbered if each.stem.lower() not in stems}
        if path.is_dir() and any(each and path.samefile(each) for each in (photos, other)):
            self.paths = [each for each in self.paths if has_ending(each, role) or each in self.numbered]
        elif path.is_dir() and not photos.is_dir():
            self.paths = [each for each in self.paths if not each.samefile(photos)]
        self._by_name = defaultdict(list)
        for each in self.paths:
            photo_stem = names.photo_stem(each) if each in self.numbered else stem_without(each, role)
            for name in {each.stem.lower(), photo_stem}:
                self._by_name[name].append(each)

    def find(self, photo: Path) -> list[Path]:
        """Return a photo's one mask or guide, and all its numbered masks."""
        if not self.path.is_dir():
            return [self.path]
        found, role = self._by_name.get(photo.name.lower()) or self._by_name.get(photo.stem.lower()), self.role
        if not found:
            raise InputError(f"{photo}: no {role} named {photo.stem}.* or {photo.stem}_{role}.* in {self.path}")
        if len(plain := [path.name for path in found if path not in self.numbered]) > 1:
            raise InputError(f"{photo}: several {role}s match it ({', '.join(plain)})")
        return found


def _list_files(path: Path, suffixes: Collection[str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (entry for entry in path.iterdir() if not entry.name.startswith(".") and not entry.is_dir())
    return sorted(entry for entry in visible if entry.suffix.lower() in suffixes)
