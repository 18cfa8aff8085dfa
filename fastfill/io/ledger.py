"""Files whose names the user did not type. One is replaced or removed only while it is as fastfill wrote it.

Each folder's hidden ledger has a line of JSON, [name, digest], for each file written. The line is added before the file
takes its place, so a killed run leaves none of its own unlisted. Any number of processes may share a folder.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from fastfill.errors import InputError
from fastfill.io.files import atomic, locked, naming, sweep

LEDGER = ".fastfill-written"
SLACK = 4096  # a ledger is rewritten without its outdated lines once it has doubled, and grown by these bytes more

Entries = dict[str, list[str]]  # each name's digests, oldest first


class Outputs:
    """The files that a run is to write. Unless `overwrite`, it is refused at once if any of them is the user's."""

    def __init__(self, paths: Iterable[Path], overwrite: bool = False) -> None:
        self.overwrite = overwrite
        self._checked: dict[Path, tuple[int, ...]] = {}
        self._check(paths)

    def writing(self, path: Path) -> AbstractContextManager[Path]:
        """Write as `atomic` does, and enter the file in its folder's ledger."""
        return atomic(path, partial(self._committing, path))

    def write(self, path: Path, data: bytes) -> None:
        with self.writing(path) as scratch:
            scratch.write_bytes(data)

    @contextmanager
    def _committing(self, path: Path, scratch: Path) -> Iterator[None]:
        digest = _digest(scratch)
        with _entering(path, digest):
            if os.path.lexists(path) and self._checked.get(path) != _stamp(path):  # it came or changed during the run
                self._check([path])
            yield

    def _check(self, paths: Iterable[Path]) -> None:
        if self.overwrite:
            return
        foreign = []
        for folder, files in _present(paths).items():
            entries = _read(folder)
            folded = {(name.casefold(), digest) for name in entries for digest in entries[name]}  # as some disks do
            for path in files:
                self._checked[path] = _stamp(path)
                if not folded or (path.name.casefold(), digest_of(path)) not in folded:
                    foreign.append(path)
        if foreign:
            more = f" (and {len(foreign) - 1:,} more)" if len(foreign) > 1 else ""
            raise InputError(
                f"this would overwrite {foreign[0]}{more}, which fastfill did not write or which has changed since; "
                "choose another output, or use `overwrite`"
            )


def adopt(paths: Iterable[Path]) -> None:
    """Enter files that are known to be fastfill's, in a folder that has come without a ledger's line for them."""
    for folder, files in _present(paths).items():
        entries = _read(folder)
        for path in files:
            if path.name not in entries and (digest := digest_of(path)):
                with _entering(path, digest):
                    pass


def is_entered(path: Path) -> bool:
    return path.name in _read(path.parent)


def prune(root: Path, wanted: Container[Path]) -> dict[Path, bool]:
    """Remove fastfill's files under `root` that are not `wanted`, and the folders that this empties.

    Returns whether each such file was removed. One that has been changed stays, and is the user's from then on.
    """
    removed, emptied = {}, set()
    for folder in (Path(name) for name, _, _ in os.walk(root, topdown=False)):
        sweep(folder)
        if unwanted := {name: digests for name, digests in _read(folder).items() if folder / name not in wanted}:
            with locked(folder / f"{LEDGER}.lock"):
                for name, digests in unwanted.items():
                    if os.path.lexists(path := folder / name):
                        removed[path] = not path.is_symlink() and digest_of(path) in digests
                        if removed[path]:
                            path.unlink()
                _rewrite(folder, unwanted)
        if unwanted or folder in emptied:
            with suppress(OSError):
                folder.rmdir()
                emptied.add(folder.parent)
    return removed


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:32]


def digest_of(path: Path) -> str | None:
    """Hash a file, or return None for what is not a readable file. A pipe is never opened."""
    with suppress(OSError):
        return _digest(path) if path.is_file() else None
    return None


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat() if path.exists() else path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _present(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """What a write to `paths` would replace, by folder."""
    found = defaultdict(list)
    for path in paths:
        # Resolved, because the folders on the way are made if missing, and "new/../photo.jpg" then is the photo.
        path = path.parent.resolve() / path.name if ".." in path.parts else path
        if os.path.lexists(path) and not path.is_dir():
            found[path.parent].append(path)
    return found


@contextmanager
def _entering(path: Path, digest: str) -> Iterator[None]:
    """Add a line, and keep other processes from the ledger until the block has put the file in place."""
    ledger, lock = path.with_name(LEDGER), path.with_name(f"{LEDGER}.lock")
    with ExitStack() as stack:
        # Another user's ledger may be closed to us. The file is then written unlisted, and counts as the user's.
        with suppress(PermissionError), naming(path, ledger, lock):
            stack.enter_context(locked(lock))
            if _is_overgrown(ledger):
                _rewrite(path.parent)
            with ledger.open("ab") as file:
                file.write(_line(path.name, digest))
        yield


def _line(name: str, digest: str) -> bytes:
    return b"\n" + json.dumps([name, digest]).encode()  # the break comes first, in case the last line was cut short


def _is_overgrown(ledger: Path) -> bool:
    """The first line is the size that the last rewrite left."""
    if not ledger.exists():
        return False
    with ledger.open("rb") as file:
        first = file.readline(20).strip()
    return ledger.stat().st_size > 2 * (int(first) if first.isdigit() else 0) + SLACK


def _read(folder: Path) -> Entries:
    entries: Entries = {}
    with suppress(FileNotFoundError, PermissionError), (folder / LEDGER).open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):  # the first line, or one cut short by a kill or a full disk
                name, digest = json.loads(line)
                if Path(name).name == name:
                    entries.setdefault(name, []).append(digest)
    return entries


def _rewrite(folder: Path, dropped: Container[str] = ()) -> None:
    """Keep one line for each file that is still there, and not `dropped`. The caller holds the lock."""
    lines = []
    for name, digests in _read(folder).items():
        if name not in dropped and (folder / name).exists():
            now = digest_of(folder / name) if len(set(digests)) > 1 else None
            lines.append(_line(name, now if now and now in digests else digests[-1]))
    if not lines:
        return (folder / LEDGER).unlink(missing_ok=True)
    with atomic(folder / LEDGER) as scratch:
        scratch.write_bytes(b"%d%b" % (sum(map(len, lines)), b"".join(lines)))
