"""Atomic writes, the ledger of results, and the folders that a run may take."""

import errno
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from commands import ENVIRONMENT

from fastfill.errors import InputError
from fastfill.io import ledger
from fastfill.io.files import append, atomic, sweep
from fastfill.io.ledger import LEDGER, Outputs
from fastfill.train.folder import RunFolder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals, modes and pipes")

START = """
import os, signal, sys, threading, time
from pathlib import Path
from fastfill.io.files import atomic, clean_termination
from fastfill.io.ledger import Outputs
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(script):
    return subprocess.Popen([sys.executable, "-c", START + script], env=ENVIRONMENT, stdout=subprocess.PIPE)


def write(path, text="new"):
    with atomic(path) as scratch:
        scratch.write_text(text)


def names():
    return sorted(path.name for path in Path().iterdir())


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("kept", [0o600, 0o444, 0o666])
def test_a_replaced_file_keeps_its_permissions_and_its_link(kept):
    Path("file").write_text("old"), Path("file").chmod(kept), Path("link").symlink_to("file")
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown("file", *owner)
    with atomic("link") as scratch:
        scratch.write_text("new")
        assert not mode(scratch) & 0o077
    status = Path("file").stat()
    assert Path("link").is_symlink() and Path("file").read_text() == "new"
    assert (mode("file"), status.st_uid, status.st_gid) == (kept, *owner) and names() == ["file", "link"]


def test_a_new_file_gets_the_usual_permissions():
    write("new"), Path("plain").touch()
    assert mode("new") == mode("plain")


def test_a_pipe_is_written_to_and_never_replaced():
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="`overwrite`"):
        Outputs([Path("pipe")])
    with ThreadPoolExecutor() as pool:
        read = pool.submit(Path("pipe").read_text)
        write("pipe")
    assert read.result() == "new" and Path("pipe").is_fifo() and names() == ["pipe"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_link_to_an_open_descriptor_reaches_whoever_holds_it():
    with Path("redirected").open("w+") as file:
        Path("out").symlink_to(f"/proc/self/fd/{file.fileno()}")
        write("out")
        assert file.read() == "new"


def test_a_full_disk_names_the_file_and_keeps_the_old_one():
    import resource

    write("file", "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for fill_up in (lambda: write("file", "x" * 9000), lambda: append(Path("file"), bytes(9000))):
        assert Path("file").read_text() == "old"
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            with pytest.raises(OSError) as raised:
                fill_up()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, "file") and names() == ["file"]


HANGING = """
with atomic("file") as scratch:
    scratch.write_text("half")
    print(flush=True)
    time.sleep(60)
"""
THREADED = """
def writer():
    while True:
        with atomic("file") as scratch:
            print(flush=True)
            time.sleep(0.05)
            scratch.write_text("whole")
with clean_termination():
    for _ in range(4):
        threading.Thread(target=writer).start()
    while True:
        time.sleep(0.01)
"""


@pytest.mark.parametrize(("script", "left"), [(HANGING, []), (THREADED, ["file"])], ids=["main", "threads"])
def test_sigterm_leaves_no_scratch_file(script, left):
    with start(script) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM and names() == left


def test_a_scratch_file_stays_while_its_writer_lives_and_goes_with_the_next_write():
    Path(".download.partial").write_text("another program's")
    with start(HANGING) as process:
        process.stdout.readline()
        before = names()
        sweep(Path())
        process.kill()
    assert len(before) == 3 and names() == before
    write("other")
    assert names() == [".download.partial", "other"]


def test_a_folder_is_listed_once(monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    results = Outputs([])
    for number in range(20):
        results.write(Path(f"{number}"), b"")
    assert len(listed) == 1


@pytest.mark.parametrize("moment", ["kill() or replace(*paths)", "replace(*paths) and kill()"])
def test_a_run_that_is_killed_as_it_replaces_a_result_still_owns_it(moment):
    Outputs([]).write(Path("a"), b"first")
    script = f"""
replace, kill = Path.replace, lambda: os.kill(os.getpid(), signal.SIGKILL)
Path.replace = lambda *paths: {moment}
Outputs([Path("a")]).write(Path("a"), b"second")
"""
    with start(script) as process:
        assert process.wait(30) == -signal.SIGKILL
    append(Path(LEDGER), b'\n["cut sh')
    with start('for _ in "12": Outputs([Path("a")]).write(Path("a"), b"third")') as process:
        assert process.wait(30) == 0
    assert names() == [LEDGER, "a"] and Path("a").read_text() == "third"


def test_processes_share_a_ledger_that_stays_small():
    script = """
for turn in range(30):
    paths = [Path(f"{os.getpid()}-{number}") for number in range(4)]
    results = Outputs(paths)
    for path in paths:
        results.write(path, b"%d" % turn)
    results.write(passing := Path(f"{os.getpid()}-gone-{turn}"), b"")
    passing.unlink()
"""
    for process in [start(script) for _ in range(3)]:
        with process:
            assert process.wait(120) == 0
    assert len(names()) == 13 and Path(LEDGER).stat().st_size < 2 * ledger.SLACK
    Outputs(Path().glob("[0-9]*"))


def test_a_file_that_comes_during_the_run_or_lies_behind_a_detour_is_not_replaced():
    results = Outputs([Path("a")])
    Path("a").write_text("mine")
    with pytest.raises(InputError, match="overwrite a,"):
        results.write(Path("a"), b"result")
    with pytest.raises(InputError, match="`overwrite`"):
        Outputs([Path("new/../a")])
    assert Path("a").read_text() == "mine"


def test_a_new_run_takes_a_folder_with_logs_and_settings_but_no_other():
    for name in ("slurm-7.out", "job.o7", "train.log", "log.txt", "run.toml", ".DS_Store"):
        Path(name).touch()
    assert RunFolder(Path()).record() is None
    Path("samples").mkdir()
    with pytest.raises(InputError, match="holds samples, and is not a run's folder"):
        RunFolder(Path())
    Path("fastfill-run.json").write_text("{}")
    assert RunFolder(Path()).record() is None
