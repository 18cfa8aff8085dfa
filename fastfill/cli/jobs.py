"""Which mask and guide go with which photo, and where each result goes."""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fastfill.data.encoding import format_of
from fastfill.data.guide_files import layout_files
from fastfill.data.holes import MASK_SUFFIXES, name_endings
from fastfill.data.photos import SUFFIXES
from fastfill.errors import InputError

UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng")  # photos, so they are named and not passed over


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


def find_work(
    image: Path,
    mask: Path,
    output: str,
    suffix: str | None,
    guide: Path | None = None,
    layout: Path | None = None,
) -> Work:
    """Pair a photo or a folder of photos with a mask or a folder of masks, and likewise with guides.

    `suffix` asks for another format. `layout` is a further output, to be checked with the rest.
    """
    for path in filter(None, (image, mask, guide)):
        path.stat()
    out = Path(output)
    into_folder = image.is_dir() or out.is_dir() or output.endswith(("/", os.sep))
    if image.is_dir() and out.exists() and not out.is_dir():
        raise InputError(f"{out}: a folder of photos needs a folder for its results, and this is a file")
    masks = _Partners(mask, "mask", image, guide)
    partners = [masks] if guide is None else [masks, _Partners(guide, "guide", image, mask)]
    inputs = [path for each in partners for path in each.paths]
    taken = {path.resolve() for path in inputs} if image.is_dir() else set()
    photos = [path for path in _listing(image, (*SUFFIXES, *UNREAD_SUFFIXES)) if path.resolve() not in taken]

    jobs, unpaired = [], []
    for photo in photos:
        try:
            found = [each.of(photo) for each in partners]
        except InputError as error:
            unpaired.append(str(error))
        else:
            jobs.append(Job(photo, found[0], *_target(photo, out, suffix, into_folder), *found[1:]))
    if not jobs:
        lack = "a mask" if guide is None else "a mask and a guide"
        raise InputError(f"no photo has {lack}; {unpaired[0]}" if unpaired else f"{image}: holds no photos")
    names: dict[str, Job] = {}
    for job in jobs:
        if (other := names.setdefault(job.out.name.casefold(), job)) is not job:  # some file systems ignore case
            raise InputError(f"{other.photo} and {job.photo} would both be written to {job.out}; rename one")
    outputs = [job.out for job in jobs] + list(layout_files(layout) if layout else ())
    check_outputs(outputs, [*photos, *inputs])
    spare = sorted(set(masks.paths) - {job.mask for job in jobs}) if image.is_dir() else []
    return Work(jobs, unpaired, spare)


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

    def __init__(self, path: Path, role: str, image: Path, other: Path | None) -> None:
        self.path, self.role, self.paths = path, role, _listing(path, MASK_SUFFIXES)
        endings = name_endings(role)
        if path.is_dir() and any(each and path.samefile(each) for each in (image, other)):
            self.paths = [each for each in self.paths if each.stem.lower().endswith(endings)]
        elif path.is_dir() and not image.is_dir():
            self.paths = [each for each in self.paths if not each.samefile(image)]
        self._by_name = defaultdict(list)
        for each in self.paths:
            stem = each.stem.lower()
            for name in {stem, *(stem.removesuffix(ending) for ending in endings)}:
                self._by_name[name].append(each)

    def of(self, photo: Path) -> Path:
        if not self.path.is_dir():
            return self.path
        found, role = self._by_name.get(photo.name.lower()) or self._by_name.get(photo.stem.lower()), self.role
        if not found:
            raise InputError(f"{photo}: no {role} named {photo.stem}.* or {photo.stem}_{role}.* in {self.path}")
        if len(found) > 1:
            raise InputError(f"{photo}: several {role}s match it ({', '.join(path.name for path in found)})")
        return found[0]


def _listing(path: Path, suffixes: Collection[str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (entry for entry in path.iterdir() if not entry.name.startswith(".") and not entry.is_dir())
    return sorted(entry for entry in visible if entry.suffix.lower() in suffixes)


def _target(photo: Path, out: Path, suffix: str | None, into_folder: bool) -> tuple[Path, str | None]:
    if into_folder and suffix is None:
        return out / photo.name, None
    if into_folder:
        out = out / f"{photo.stem}{suffix}"
    elif suffix is not None and SUFFIXES[suffix] != format_of(out):
        raise InputError(f"{out}: this name and --format ask for different formats")
    return out, format_of(out)
