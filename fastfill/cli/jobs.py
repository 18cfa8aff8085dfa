"""Which mask goes with which photo, and where each result goes."""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fastfill.data.encoding import format_of
from fastfill.data.holes import MASK_SUFFIXES
from fastfill.data.photos import SUFFIXES
from fastfill.errors import InputError

MASK_ENDINGS = ("_mask", "-mask", ".mask")
UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng")  # photos, so they are named and not passed over


@dataclass(frozen=True)
class Job:
    photo: Path
    mask: Path
    out: Path
    format: str | None
    """None for the photo's own, whatever its name claims."""


@dataclass(frozen=True)
class Work:
    jobs: list[Job]
    unpaired: list[str]
    """A line for each photo that cannot be filled for want of one mask."""
    spare_masks: list[Path]


def find_work(image: Path, mask: Path, output: str, suffix: str | None) -> Work:
    """Pair a photo or a folder of photos with a mask or a folder of masks. `suffix` asks for another format."""
    for path in (image, mask):
        path.stat()
    out = Path(output)
    into_folder = image.is_dir() or out.is_dir() or output.endswith(("/", os.sep))
    photos = _listing(image, (*SUFFIXES, *UNREAD_SUFFIXES))
    masks = _listing(mask, MASK_SUFFIXES)
    if image.is_dir():
        if out.exists() and not out.is_dir():
            raise InputError(f"{out}: a folder of photos needs a folder for its results, and this is a file")
        if mask.is_dir() and image.samefile(mask):
            masks = [path for path in masks if path.stem.lower().endswith(MASK_ENDINGS)]
        taken = {path.resolve() for path in masks}
        photos = [path for path in photos if path.resolve() not in taken]
    elif mask.is_dir():
        masks = [path for path in masks if not path.samefile(image)]

    by_name = defaultdict(list)
    for path in masks:
        stem = path.stem.lower()
        for name in {stem, *(stem.removesuffix(ending) for ending in MASK_ENDINGS)}:
            by_name[name].append(path)
    jobs, unpaired = [], []
    for photo in photos:
        found = (by_name.get(photo.name.lower()) or by_name.get(photo.stem.lower(), [])) if mask.is_dir() else masks
        if len(found) == 1:
            jobs.append(_job(photo, found[0], out, suffix, into_folder))
        elif found:
            unpaired.append(f"{photo}: several masks match it ({', '.join(path.name for path in found)})")
        else:
            unpaired.append(f"{photo}: no mask named {photo.stem}.* or {photo.stem}_mask.* in {mask}")
    if not jobs:
        raise InputError(f"no photo has a mask; {unpaired[0]}" if unpaired else f"{image}: holds no photos")
    _check_outputs(jobs, [*photos, *masks])
    spare = sorted(set(masks) - {job.mask for job in jobs}) if image.is_dir() else []
    return Work(jobs, unpaired, spare)


def _listing(path: Path, suffixes: Collection[str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (entry for entry in path.iterdir() if not entry.name.startswith(".") and not entry.is_dir())
    return sorted(entry for entry in visible if entry.suffix.lower() in suffixes)


def _job(photo: Path, mask: Path, out: Path, suffix: str | None, into_folder: bool) -> Job:
    if into_folder and suffix is None:
        return Job(photo, mask, out / photo.name, None)
    if into_folder:
        out = out / f"{photo.stem}{suffix}"
    elif suffix is not None and SUFFIXES[suffix] != format_of(out):
        raise InputError(f"{out}: this name and --format ask for different formats")
    return Job(photo, mask, out, format_of(out))


def _check_outputs(jobs: list[Job], inputs: list[Path]) -> None:
    def identity(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    protected = {identity(path) for path in inputs if path.exists()}
    names: dict[str, Job] = {}
    for job in jobs:
        # Resolved, because the folders on the way are made if missing, and "new/../photo.jpg" then is the photo.
        if (target := job.out.resolve()).exists() and identity(target) in protected:
            raise InputError(f"{job.out}: the result would overwrite a photo or mask; choose another output")
        if (other := names.setdefault(job.out.name.casefold(), job)) is not job:  # some file systems ignore case
            raise InputError(f"{other.photo} and {job.photo} would both be written to {job.out}; rename one")
