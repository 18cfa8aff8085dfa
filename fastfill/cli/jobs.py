"""Which mask and guide go with which photo, and where each result goes."""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fastfill.errors import InputError
from fastfill.io.encoding import format_of
from fastfill.io.guide_files import layout_files
from fastfill.io.images import SUFFIXES
from fastfill.io.ledger import Outputs
from fastfill.io.mask_names import MaskNames, has_ending, stem_without
from fastfill.io.masks import MASK_SUFFIXES

UNREAD_SUFFIXES = (".jxl", ".jp2", ".dng")  # photos, so they are named and not passed over


@dataclass(frozen=True)
class Job:
    photo: Path
    mask: Path
    out: Path
    format: str | None
    """None for the photo's own, whatever its name claims."""
    guide: Path | None = None


@dataclass(frozen=True)
class Work:
    jobs: list[Job]
    unpaired: list[str]
    """A line for each photo that cannot be filled for want of one mask or guide."""
    spare_masks: list[Path]
    outputs: Outputs | None
    """None if the user typed the result's name."""


def find_work(
    image: Path,
    mask: Path,
    output: str,
    suffix: str | None,
    guide: Path | None = None,
    layout: Path | None = None,
    overwrite: bool = False,
) -> Work:
    """Pair a photo or a folder of photos with a mask or a folder of masks, and likewise with guides.

    `suffix` asks for another format. `layout` is a further output, to be checked with the rest.
    A result has its photo's name or, as in LaMa, that of its numbered mask.
    """
    for path in filter(None, (image, mask, guide)):
        path.stat()
    out = Path(output)
    into_folder = image.is_dir() or out.is_dir() or output.endswith(("/", os.sep))
    if image.is_dir() and out.exists() and not out.is_dir():
        raise InputError(f"{out}: a folder of photos needs a folder for its results, and this is a file")
    candidates = _listing(image, (*SUFFIXES, *UNREAD_SUFFIXES))
    masks = _Partners(mask, "mask", image, guide, candidates)
    guides = guide and _Partners(guide, "guide", image, mask, candidates)
    inputs = [*masks.paths, *(guides.paths if guides else ())]
    taken = {path.resolve() for path in inputs} if image.is_dir() else set()
    photos = [path for path in candidates if path.resolve() not in taken]

    jobs, unpaired = [], []
    for photo in photos:
        try:
            found, guided = masks.of(photo), guides.of(photo)[0] if guides else None
        except InputError as error:
            unpaired.append(str(error))
            continue
        if len(found) > 1 and not into_folder:
            raise InputError(f"{photo} has {len(found)} masks in {mask}; give one of them, or a folder for the results")
        for each in found:
            name = f"{each.stem}{photo.suffix}" if each in masks.numbered else photo.name
            jobs.append(Job(photo, each, *_target(name, out, suffix, into_folder), guided))
    if not jobs:
        lack = "a mask" if guide is None else "a mask and a guide"
        raise InputError(f"no photo has {lack}; {unpaired[0]}" if unpaired else f"{image}: holds no photos")
    names: dict[str, Job] = {}
    for job in jobs:
        if (other := names.setdefault(job.out.name.casefold(), job)) is not job:  # some file systems ignore case
            both = (other.mask, job.mask) if other.photo == job.photo else (other.photo, job.photo)
            raise InputError(f"{both[0]} and {both[1]} would both be written to {job.out}; rename one")
    if layout and len(jobs) > 1:
        raise InputError(f"{image} has {len(jobs)} masks in {mask}, and --save-layout takes one")
    results = [job.out for job in jobs]
    check_outputs([*results, *(layout_files(layout, overwrite) if layout else ())], [*photos, *inputs])
    spare = sorted(set(masks.paths) - {job.mask for job in jobs}) if image.is_dir() else []
    return Work(jobs, unpaired, spare, Outputs(results, overwrite) if into_folder else None)


def check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Refuse to write over an input, or twice to one file."""

    def identity(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    protected, seen = {identity(path) for path in inputs if path.exists()}, set()
    for out in outputs:
        # Resolved, because the folders on the way are made if missing, and "new/../photo.jpg" then is the photo.
        if (target := out.resolve()).exists() and identity(target) in protected:
            raise InputError(f"{out}: the result would overwrite a photo or mask, or a guide; choose another output")
        if str(target).casefold() in seen:
            raise InputError(f"{out}: two results would be written to this file; choose another name for one")
        seen.add(str(target).casefold())


class _Partners:
    """The masks, or the guides, of a run: one file for every photo, or a folder of files named as the photos."""

    def __init__(self, path: Path, role: str, image: Path, other: Path | None, photos: list[Path]) -> None:
        self.path, self.role, self.paths = path, role, _listing(path, MASK_SUFFIXES)
        names = MaskNames(photos)
        self.numbered = set(filter(names.is_numbered, self.paths)) if role == "mask" and path.is_dir() else set()
        if image.is_dir() and not path.samefile(image):  # a_mask1.png is then the mask of a photo a_mask1.jpg, if any
            stems = {photo.stem.lower() for photo in photos}
            self.numbered = {each for each in self.numbered if each.stem.lower() not in stems}
        if path.is_dir() and any(each and path.samefile(each) for each in (image, other)):
            self.paths = [each for each in self.paths if has_ending(each, role) or each in self.numbered]
        elif path.is_dir() and not image.is_dir():
            self.paths = [each for each in self.paths if not each.samefile(image)]
        self._by_name = defaultdict(list)
        for each in self.paths:
            for name in {
                each.stem.lower(),
                (names.photo_stem(each) if each in self.numbered else stem_without(each, role)),
            }:
                self._by_name[name].append(each)

    def of(self, photo: Path) -> list[Path]:
        """A photo's one mask or guide, and all its numbered masks."""
        if not self.path.is_dir():
            return [self.path]
        found, role = self._by_name.get(photo.name.lower()) or self._by_name.get(photo.stem.lower()), self.role
        if not found:
            raise InputError(f"{photo}: no {role} named {photo.stem}.* or {photo.stem}_{role}.* in {self.path}")
        if len(plain := [path.name for path in found if path not in self.numbered]) > 1:
            raise InputError(f"{photo}: several {role}s match it ({', '.join(plain)})")
        return found


def _listing(path: Path, suffixes: Collection[str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (entry for entry in path.iterdir() if not entry.name.startswith(".") and not entry.is_dir())
    return sorted(entry for entry in visible if entry.suffix.lower() in suffixes)


def _target(name: str, out: Path, suffix: str | None, into_folder: bool) -> tuple[Path, str | None]:
    if into_folder and suffix is None:
        return out / name, None
    if into_folder:
        out = out / f"{Path(name).stem}{suffix}"
    elif suffix is not None and SUFFIXES[suffix] != format_of(out):
        raise InputError(f"{out}: this name and --format ask for different formats")
    return out, format_of(out)
