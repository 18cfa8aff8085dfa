"""The file in which a paste command says what decided its folder, so that two runs are never mixed in one."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastfill import __version__
from fastfill.errors import InputError
from fastfill.io.files import atomic
from fastfill.io.ledger import Outputs, adopt
from fastfill.paste.config import read_description

# These may change between runs. Paths count by their fingerprints.
FREE = ("count", "objects", "backgrounds", "distractors", "photos", "footage", "masks", "background", "model")


class Description:
    """That of `command` in `folder`, which must be empty or the command's own."""

    def __init__(self, folder: Path, command: str) -> None:
        self.folder, self.command, self.path = folder, command, folder / f"{command}.json"
        if not self.path.exists() and folder.exists() and any(entry.name[0] != "." for entry in folder.iterdir()):
            raise InputError(f"{folder} is not empty, and is not the output of fastfill {command}; use another folder")

    def protect(self, names: Iterable[str], overwrite: bool) -> Outputs:
        """The files that a run writes anew at its end, and that a user may have corrected since the last."""
        paths = [self.folder / name for name in names]
        adopt(paths)
        return Outputs(paths, overwrite)

    def claim(self, settings: dict[str, Any], fingerprints: dict[str, str | None], begun: bool, surplus: bool) -> str:
        """Save a run's, and return a digest of what binds it.

        A folder that is `begun` must have had the same, and no `surplus` over the run's count.
        """
        content = json.loads(json.dumps({"fastfill": __version__, "settings": settings, "fingerprints": fingerprints}))
        new = _binding(content)
        content["run"] = hashlib.sha256(json.dumps(new, sort_keys=True).encode()).hexdigest()[:12]
        if self.path.exists():
            saved = read_description(self.path, self.command)
            # A fingerprint that is newer than the folder binds it from now on.
            old = _binding(saved | {"fingerprints": fingerprints | saved["fingerprints"]})
            changes = [f"{key} was {old.get(key)!r} and is now {new[key]!r}" for key in new if old.get(key) != new[key]]
            if changes and begun:
                listed = "; ".join(sorted(changes))
                raise InputError(f"{self.folder} was begun with other settings: {listed}. Use another folder")
            if not changes and saved["run"]:
                content["run"] = saved["run"]
        if surplus:
            raise InputError(f"{self.folder} holds more scenes than --count; raise that, or use another folder")
        with atomic(self.path) as scratch:
            scratch.write_bytes(f"{json.dumps(content, indent=2, sort_keys=True)}\n".encode())
        return content["run"]


def _binding(content: dict[str, Any]) -> dict[str, Any]:
    options = {f"--{key.replace('_', '-')}": value for key, value in content["settings"].items() if key not in FREE}
    return options | {f"the fingerprint of the {key}": value for key, value in content["fingerprints"].items()}
