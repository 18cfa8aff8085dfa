"""Atomic writes, which keep a replaced file's permissions and links, and leave no scratch file for good."""

import functools
import os
import re
import shutil
import signal
import stat
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_SCRATCH = re.compile(r"\.[0-9a-f]{32}\.(partial|lock)")
_ACL = "system.posix_acl_access"
_GRACE = 2  # seconds that SIGTERM gives other threads to finish their files

_writers: dict[Path, int] = {}  # this process's scratch files, each with its thread
_terminating = threading.Event()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_writers.clear)


@contextmanager
def atomic(
    path: str | os.PathLike[str], commit: Callable[[Path], AbstractContextManager[object]] = nullcontext
) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` when the block succeeds, and is removed when it fails.

    A symbolic link is followed. A pipe, a device or an open descriptor is written to, and not replaced.
    The replacement happens inside `commit(scratch)`. An error in writing names `path`.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if _is_stream(path):
        with tempfile.TemporaryDirectory() as folder, naming(path, scratch := Path(folder, "scratch")):
            yield scratch
            with scratch.open("rb") as written, path.open("ab") as stream:
                shutil.copyfileobj(written, stream)
        return
    target = Path(os.path.realpath(path))
    _sweep_once(target.parent)
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    # The lock is a file of its own, because SMB bars other handles from a locked file and Windows renames no open one.
    with naming(path, scratch, lock := scratch.with_suffix(".lock")), _registered(scratch), locked(lock):
        try:
            scratch.touch(0o600 if target.exists() else 0o666, exist_ok=False)
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            with commit(scratch):
                _copy_permissions(target, scratch)
                scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


def append(path: Path, data: bytes) -> None:
    """Add to the end of a file. An error in writing names it."""
    with naming(path), path.open("ab") as file:
        file.write(data)


@contextmanager
def naming(path: str | os.PathLike[str], *hidden: Path) -> Iterator[None]:
    """Make a system error name `path`, if it names no file, as that of a full disk does, or one of `hidden`."""
    try:
        yield
    except OSError as error:
        names = {str(name) for name in (error.filename, error.filename2) if name is not None}
        if error.errno is None or (names and names.isdisjoint(map(str, hidden))):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for and hold the lock file `path`, which exists meanwhile. The system frees it if the process dies."""
    while True:
        with path.open("ab") as file:
            if sys.platform != "win32":
                with suppress(OSError):  # a file system without locks
                    fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:  # its last holder removed it
                continue
            try:
                yield
            finally:
                if sys.platform == "win32":
                    file.close()
                with suppress(OSError):
                    path.unlink()
            return


def sweep(folder: Path) -> None:
    """Remove the scratch files that killed processes left in `folder`. A living writer holds its file's lock."""
    with suppress(OSError), os.scandir(folder) as entries:
        for name in filter(_SCRATCH.fullmatch, (entry.name for entry in entries)):
            with suppress(OSError):
                _remove_if_free(folder / name)


_sweep_once = functools.cache(sweep)  # a folder may hold millions of files


def _remove_if_free(scratch: Path) -> None:
    lock = scratch.with_suffix(".lock")
    if sys.platform == "win32" or not lock.is_file():  # Windows removes no open file
        return _remove(scratch)
    with lock.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        _remove(scratch)


def _remove(scratch: Path) -> None:
    for suffix in (".lock", ".partial"):
        scratch.with_suffix(suffix).unlink(missing_ok=True)


@contextmanager
def clean_termination() -> Iterator[None]:
    """Have SIGTERM remove the scratch files before it ends the process, unless the program handles it already.

    `atomic` does so itself on the main thread. Enter this there, around writes on other threads.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _terminate(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    _terminating.set()
    deadline = time.monotonic() + _GRACE
    while set(_writers.values()) - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.005)
    for scratch in list(_writers):
        with suppress(OSError):
            _remove(scratch)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process ignores the signal


@contextmanager
def _registered(scratch: Path) -> Iterator[None]:
    with clean_termination():
        _writers[scratch] = threading.get_ident()
        try:
            if _terminating.is_set():
                raise SystemExit
            yield
        finally:
            _writers.pop(scratch, None)


def _is_stream(path: Path) -> bool:
    if not path.exists() or path.is_dir():
        return False
    hop = path
    while hop.is_symlink():  # /dev/stdout leads to a regular file, if the shell has opened one
        if hop.parent.resolve().match("/proc/*/fd"):
            return True
        hop = hop.parent / hop.readlink()
    return not path.is_file()


def _copy_permissions(old: Path, new: Path) -> None:
    """Copy the mode and, as far as this user may, the owner, the group and the access list."""
    if not old.is_file():
        return
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode) & 0o777
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
        if new.stat().st_gid != status.st_gid:
            mode &= ~0o070 | (mode & 0o007) << 3  # another group gets no more than everyone had
    if sys.platform == "linux":
        with suppress(OSError):
            os.removexattr(new, _ACL)  # inherited from the folder
        with suppress(OSError):
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    with suppress(OSError):  # FAT and some network file systems have no modes
        new.chmod(mode)
