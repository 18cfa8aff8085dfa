"""Digests of every byte of a source. Its files are read again only when their metadata has changed."""

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from fastfill.io.files import atomic
from fastfill.io.ledger import digest_of
from fastfill.paste.labelled_images import LabelledImages
from fastfill.ranks import Ranks

READER_THREADS, READ_AHEAD = 8, 1024  # and the images that they take at a time
SETTLE_SECONDS = 3  # FAT counts time in steps of 2 s, so a file newer than this could change and keep its timestamps


class ContentDigests:
    """Computes the digests of sources, and caches them in the file `path`.

    A digest is cached under the paths, inodes, sizes, modification times and change times of the source's files. An
    edit that restores a file's size and modification time still moves its change time.
    """

    def __init__(self, path: Path, ranks: Ranks) -> None:
        self._path, self._ranks = path, ranks
        self._cached: dict[str, str] = {}
        self._current: dict[str, str] = {}
        with suppress(OSError, ValueError, TypeError):
            self._cached = dict(json.loads(path.read_bytes()))

    def digest(self, images: LabelledImages) -> str:
        """Return a digest of the categories, images and masks. Of the ranks that see the same files, one reads them."""
        key, settled = _metadata_key(images)
        reader, digest = self._ranks.gather(key).index(key), ""
        if reader == self._ranks.rank:
            digest = self._current.get(key) or self._cached.get(key) or _read_digest(images)
        digest = self._ranks.gather(digest)[reader]
        if settled:
            self._current[key] = digest
        return digest

    def save(self) -> None:
        """Replace the cache with the digests of this run's sources."""
        if self._ranks.leads and self._current != self._cached:
            with atomic(self._path) as scratch:
                scratch.write_text(json.dumps(self._current))


def _metadata_key(images: LabelledImages) -> tuple[str, bool]:
    """Return a digest of the files' metadata, and whether all of them are old enough for that to show a change."""
    key, settled = hashlib.sha256(json.dumps(images.categories).encode()), True
    latest = time.time() - SETTLE_SECONDS
    for index in range(len(images)):
        for path in images.files(index):
            with suppress(OSError):  # a missing mask, which changes the key when it comes
                status = path.stat()
                key.update(
                    ascii((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
                )
                settled &= max(status.st_mtime, status.st_ctime) <= latest
    return key.hexdigest()[:32], settled


def _read_digest(images: LabelledImages) -> str:
    def of_files(index: int) -> str:
        return "".join(digest_of(path) or "unreadable" for path in images.files(index))

    digest = hashlib.sha256(json.dumps(images.categories).encode())
    with ThreadPoolExecutor(READER_THREADS) as pool:
        for start in range(0, len(images), READ_AHEAD):
            digest.update("".join(pool.map(of_files, range(len(images))[start : start + READ_AHEAD])).encode())
    return digest.hexdigest()[:16]
