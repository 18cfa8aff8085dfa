"""The check that no output of a run replaces one of its inputs, or another output."""

from pathlib import Path

from fastfill.errors import InputError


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
