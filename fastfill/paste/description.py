"""The file in which a paste command says what decided its folder, so that two runs are never mixed in one."""

import json
from pathlib import Path
from typing import Any

from fastfill import __version__
from fastfill.errors import InputError
from fastfill.files import atomic
from fastfill.paste.config import read_description

# These may change between runs. Paths count by their fingerprints.
FREE = ("count", "objects", "backgrounds", "distractors", "photos", "footage", "masks", "background", "model")


class Description:
    """That of `command` in `folder`, which must be empty or the command's own."""

    def __init__(self, folder: Path, command: str) -> None:
        self.folder, self.command, self.path = folder, command, folder / f"{command}.json"
        if not self.path.exists() and folder.exists() and any(entry.name[0] != "." for entry in folder.iterdir()):
            raise InputError(f"{folder} is not empty, and is not the output of fastfill {command}; use another folder")

    def claim(self, settings: dict[str, Any], fingerprints: dict[str, str | None], begun: bool, surplus: bool) -> None:
        """Save a run's. A folder that is `begun` must have had the same, and no `surplus` over the run's count."""
        content = {"fastfill": __version__, "settings": settings, "fingerprints": fingerprints}
        text = json.dumps(content, indent=2, sort_keys=True)
        if self.path.exists():
            old, new = _binding(read_description(self.path, self.command)), _binding(json.loads(text))
            changes = [f"{key} was {old.get(key)!r} and is now {new[key]!r}" for key in new if old.get(key) != new[key]]
            if changes and begun:
                listed = "; ".join(changes)
                raise InputError(f"{self.folder} was begun with other settings: {listed}. Use another folder")
        if surplus:
            raise InputError(f"{self.folder} holds more scenes than --count; raise that, or use another folder")
        with atomic(self.path) as scratch:
            scratch.write_bytes(f"{text}\n".encode())


def _binding(content: dict[str, Any]) -> dict[str, Any]:
    options = {f"--{key.replace('_', '-')}": value for key, value in content["settings"].items() if key not in FREE}
    return options | {f"the fingerprint of the {key}": value for key, value in content["fingerprints"].items()}
