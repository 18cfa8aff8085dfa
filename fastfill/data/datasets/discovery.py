"""Finding the images and COCO files under a folder, and the images that a COCO file names."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from fastfill.data.datasets.coco import Annotations
from fastfill.data.datasets.source import Source
from fastfill.errors import InputError
from fastfill.io.masks import MASK_SUFFIXES
from fastfill.io.pairing import UNSUPPORTED_SUFFIXES

log = logging.getLogger(__name__)

# A further suffix would change the fingerprints of some datasets, and their runs would no longer resume.
SUFFIXES = tuple(suffix for suffix in MASK_SUFFIXES if suffix not in (".gif", ".jpe"))
FOREIGN = (*UNSUPPORTED_SUFFIXES, ".cr2", ".cr3", ".nef", ".arw")  # images that fastfill does not decode
ANNOTATIONS = ("panoptic.json", "instances.json", "annotations.json", "_annotations.coco.json")  # the first one wins


def walk_files(root: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Walk as `os.walk` does, but in sorted order and without hidden files. Follow links, into each folder once."""
    seen = set()
    for folder, children, files in os.walk(root, onerror=_warn_unlistable, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(name for name in children if not name.startswith((".", "__MACOSX", "@eaDir")))
        yield folder, children, sorted(name for name in files if not name.startswith("."))


def _warn_unlistable(error: OSError) -> None:
    log.warning("Skipping %s: %s", error.filename, error.strerror)


def first_named(files: list[str], patterns: Iterable[str]) -> str | None:
    """Return the JSON file that matches the earliest of the lower-case `patterns`, in any letter case."""
    documents = [name for name in files if name.lower().endswith(".json")]
    return next((name for pattern in patterns for name in documents if fnmatch(name.lower(), pattern)), None)


def open_folder(root: Path, images: Path | None) -> list[Source]:
    """Index the loose images at any depth, and the COCO datasets among them, whose label PNGs are not counted."""
    sources, foreign = [loose := Source(root)], Counter[str]()
    for folder, children, files in walk_files(root):
        if document := first_named(files, ANNOTATIONS):
            sources.append(open_coco(Path(folder, document), images, masks_needed=False))
            children.clear()
            continue
        if official := first_named(files, ("instances_*.json", "panoptic_*.json")):
            raise InputError(f"{root} holds COCO annotations; give the one to use, such as {Path(folder, official)}")
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        for name in files:
            if name.lower().endswith(SUFFIXES):
                loose.names.append(os.fsencode(prefix + name))
            elif name.lower().endswith(FOREIGN):
                foreign[Path(name).suffix.lower()] += 1
    for suffix, count in foreign.items():
        log.warning("Leaving out %d %s files in %s; convert them to JPEG to use them", count, suffix, root)
    return sources


def open_coco(path: Path, images: Path | None, masks_needed: bool = True) -> Source:
    """Index a COCO JSON file. `images` is the folder of its images, if the user gave one."""
    annotations = Annotations(path)
    if annotations.maskless:
        if masks_needed:
            raise InputError(f"{path} has no masks for its images (boxes only?); give the folder of photos instead")
        log.warning("%s has no masks for its images (boxes only?), so they count as unlabelled", path)
    source = Source(path.parent, categories=annotations.categories)
    for name, record in annotations.records():
        source.names.append(os.fsencode(name))
        source.records.append(record)
    if not source:
        return source
    probes = probed(len(source))
    source.root = photo_folder(path, [os.fsdecode(source.names[i]) for i in probes], images)
    if annotations.panoptic:
        names = [label[0].replace("\\", "/") for i in probes for label in json.loads(source.records[i])[2]]
        folders = [path.with_suffix(""), path.parent / "panoptic"]
        source.panoptic = _folder_holding(names, folders, f"the label PNGs of {path}") if names else folders[0]
    return source


def probed(count: int) -> range:
    """Return the indices of the few images of a COCO file that are looked for, to tell where all of them are."""
    return range(0, count, -(-count // 64))


def photo_folder(path: Path, names: list[str], images: Path | None) -> Path:
    """Find the folder of the COCO file `path`'s images, given some of their `names`. Try only `images`, if given."""
    # The official release keeps the images of annotations/panoptic_val2017.json in val2017/ or images/val2017/.
    split, above = path.stem.rpartition("_")[2], path.absolute().parent.parent
    roots = [path.parent / "images", path.parent, above / split, above / "images" / split, above / "images"]
    return _folder_holding(names, [images] if images else roots, f"the photos of {path}")


def _folder_holding(names: list[str], folders: list[Path], what: str) -> Path:
    for folder in folders:
        if any((folder / name).is_file() for name in names):
            return folder
    raise InputError(f"cannot find {what}: {names[0]} is not in {folders[0]}")
