"""The files that a fill reads and writes. They are checked here, so that bad input does not wait for a model."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastfill.errors import InputError
from fastfill.io.collisions import check_outputs
from fastfill.io.encoding import check_writable, encode, format_of, write_encoded
from fastfill.io.fill_config import FillConfig
from fastfill.io.guide_files import layout_files, read_guide
from fastfill.io.guides import Guide
from fastfill.io.images import SUFFIXES, Photo, read_photo
from fastfill.io.ledger import Outputs
from fastfill.io.masks import check_hole, read_hole
from fastfill.io.pairing import Pair, pair_files
from fastfill.paths import PathLike


class FillInput(NamedTuple):
    photo: Photo
    hole: np.ndarray
    guide: Guide | None


class FillFiles:
    """Pairs the inputs and names the results, as `Inpainter.fill_folder` describes. Any thread may read and encode."""

    def __init__(
        self, photos: PathLike, masks: PathLike, out: PathLike, config: FillConfig, guides: PathLike | None = None
    ) -> None:
        photos, guides = Path(photos), None if guides is None else Path(guides)
        config.check(photos, guides)
        self.config, self.out, self.from_folder = config, Path(out), photos.is_dir()
        self._into_folder = self.from_folder or self.out.is_dir() or os.fspath(out).endswith(("/", os.sep))
        if self.from_folder and self.out.exists() and not self.out.is_dir():
            raise InputError(f"{out}: a folder of photos needs a folder for its results, and this is a file")
        self.pairing = pair_files(photos, Path(masks), guides)
        pairs = self.pairing.pairs
        if len(pairs) > 1 and not self._into_folder:
            raise InputError(
                f"{photos} has {len(pairs)} masks in {masks}; give one of them, or a folder for the results"
            )
        if len(pairs) > 1 and config.save_layout:
            raise InputError(f"{photos} has {len(pairs)} masks in {masks}, and `save_layout` takes one")
        self._format = SUFFIXES[f".{config.format}"] if config.format else None
        if not self._into_folder:
            if self._format not in (None, format_of(self.out)):
                raise InputError(f"{out}: this name and `format` ask for different formats")
            self._format = format_of(self.out)
        self._check_names(pairs)
        results = [self.target(pair) for pair in pairs]
        layout = layout_files(config.save_layout, config.overwrite) if config.save_layout else ()
        check_outputs([*results, *layout], self.pairing.inputs)
        self._outputs = Outputs(results, config.overwrite) if self._into_folder else None

        # One mask or guide may serve every photo.
        self._read_hole = functools.lru_cache(1)(lambda path: read_hole(path, config.invert_mask, config.grow))
        self._read_guide = functools.lru_cache(1)(lambda path: read_guide(path, config.guide_kind, config.labels))
        self._preloaded: dict[Pair, FillInput] = {}
        if not self.from_folder:  # a folder goes on past a bad photo, and a single one is refused here
            self._preloaded[pairs[0]] = self.read(pairs[0])

    @property
    def job(self) -> str:
        """A description of the work, which is equal in the ranks that may divide it."""
        return f"fill {self.out.resolve()} {self.config} {self.pairing.pairs}"

    def target(self, pair: Pair) -> Path:
        """Return the path of a pair's result."""
        if not self._into_folder:
            return self.out
        return self.out / (f"{Path(pair.name).stem}.{self.config.format}" if self.config.format else pair.name)

    def read(self, pair: Pair) -> FillInput:
        """Read a pair, and check that its sizes agree and that its result can be encoded."""
        if pair in self._preloaded:
            return self._preloaded.pop(pair)
        try:
            photo, hole = read_photo(pair.photo), self._read_hole(pair.mask)
            guide = self._read_guide(pair.guide) if pair.guide else None
        except OSError as error:
            raise InputError(f"{error.filename or pair.photo}: {error.strerror or error}") from error
        with self.naming(pair):
            check_hole(hole, photo)
            if guide is not None:
                guide.check_size(hole.shape)
            check_writable(photo, self._format_for(photo), self.config.quality)
        return FillInput(photo, hole, guide)

    def encode(self, filled: Photo) -> bytes:
        """Return the bytes of a result's file."""
        return encode(filled, self._format_for(filled), self.config.quality)

    def write(self, pair: Pair, data: bytes) -> None:
        """Write a pair's result. A name that the user did not type goes through its folder's ledger."""
        with self.naming(pair):
            if self._outputs:
                self._outputs.write(self.target(pair), data)
            else:
                write_encoded(data, self.out)

    @contextmanager
    def naming(self, pair: Pair) -> Iterator[None]:
        """Make an InputError name the pair's photo, and turn a failed write into an InputError."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{pair.photo}: {error}") from error
        except OSError as error:
            path = error.filename or self.target(pair)
            raise InputError(f"{path}: cannot be written ({error.strerror or error})") from error

    def _format_for(self, photo: Photo) -> str:
        return self._format or photo.format or "PNG"  # a photo's own format, whatever its name claims

    def _check_names(self, pairs: list[Pair]) -> None:
        names: dict[str, Pair] = {}
        for pair in pairs:
            target = self.target(pair)
            if (other := names.setdefault(target.name.casefold(), pair)) is not pair:  # some file systems ignore case
                both = (other.mask, pair.mask) if other.photo == pair.photo else (other.photo, pair.photo)
                raise InputError(f"{both[0]} and {both[1]} would both be written to {target}; rename one")
