"""What the output folders of `generate` and `generate_static` share: the guard against mixing runs, and the writing."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from fastfill import __version__
from fastfill.errors import InputError
from fastfill.inpaint.threads import in_order
from fastfill.io.files import atomic, clean_termination
from fastfill.io.ledger import Outputs, adopt
from fastfill.io.resume import check_unchanged, differences
from fastfill.paste.config import read_description
from fastfill.ranks import Ranks

T = TypeVar("T")
R = TypeVar("R")

# These may change between runs. A path counts only by the fingerprint of what it names.
ADJUSTABLE = ("count", "objects", "backgrounds", "distractors", "photos", "footage", "masks", "background", "model")
WRITER_THREADS = 4


class OutputFolder:
    """Guards the folder `path`, which must be empty or hold the description, COMMAND.json, of an earlier run.

    `final_names` are the files that each run writes anew at its end. A user may have corrected them since the last.
    """

    def __init__(self, path: Path, command: str, final_names: Iterable[str], overwrite: bool) -> None:
        self.path, self._command, self._description = path, command, path / f"{command}.json"
        if not self._description.exists() and path.exists() and any(entry.name[0] != "." for entry in path.iterdir()):
            raise InputError(f"{path} is not empty, and is not the output of fastfill {command}; use another folder")
        adopt(paths := [path / name for name in final_names])
        self._final_files = Outputs(paths, overwrite)
        self._run = ""  # a digest of the settings and fingerprints that decide the scenes

    def _has_scenes(self) -> bool:
        raise NotImplementedError

    def _has_scenes_past_count(self) -> bool:
        raise NotImplementedError

    def claim(self, settings: dict[str, Any], fingerprints: dict[str, str | None], ranks: Ranks) -> None:
        """Save what decides the scenes. It must be the same on every rank, and what decided those that are there."""
        given = {"fastfill": __version__, "settings": settings, "fingerprints": fingerprints}
        content = json.loads(json.dumps(given, default=os.fspath))
        new = _binding(content)
        for rank, other in enumerate(bindings := ranks.gather(new)):
            if changed := differences(bindings[0], other):
                raise InputError(f"ranks 0 and {rank} differ in {', '.join(changed)}; all need the same inputs")
        self._run = hashlib.sha256(json.dumps(new, sort_keys=True).encode()).hexdigest()[:12]
        if self._description.exists():
            saved = read_description(self._description, self._command)
            # A fingerprint that is newer than the folder binds it from now on.
            old = _binding(saved | {"fingerprints": fingerprints | saved["fingerprints"]})
            if self._has_scenes() or any(self.path.glob("*/*.safetensors")):  # or a model that is tuned for them
                check_unchanged(self.path, old, new)
            if saved["run"] and not differences(old, new):
                self._run = saved["run"]
        if self._has_scenes_past_count():
            raise InputError(f"{self.path} holds more scenes than `count`; raise that, or use another folder")
        ranks.gather(None)  # every rank has accepted the folder before one writes to it
        if ranks.leads:
            with atomic(self._description) as scratch:
                text = json.dumps(content | {"run": self._run}, indent=2, sort_keys=True)
                scratch.write_bytes(f"{text}\n".encode())


def write_in_threads(write: Callable[[T], R], scenes: Iterable[T]) -> Iterator[R]:
    """Yield `write(scene)` for each scene, in order. Some are written while the next are made."""
    with clean_termination():
        yield from in_order(write, scenes, WRITER_THREADS, ahead=2 * WRITER_THREADS)


def _binding(content: dict[str, Any]) -> dict[str, Any]:
    """Return what a description binds its folder to, by the names that a refusal shows."""
    settings = {f"`{key}`": value for key, value in content["settings"].items() if key not in ADJUSTABLE}
    return settings | {f"the fingerprint of the {key}": value for key, value in content["fingerprints"].items()}
