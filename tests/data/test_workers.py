"""When loader workers end. Each test signals only a process group that it started."""

import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

SCRIPT = """
import multiprocessing, os, signal, sys, threading, time
from fastfill.data.workers import map_in_workers

class Large:
    def __getitem__(self, key):
        return key, bytes(1 << 20)  # more than a pipe holds

def signal_the_group():
    while True:
        os.killpg(0, signal.SIGTERM)
        os.killpg(0, signal.SIGINT)
        time.sleep(0.01)

if __name__ == "__main__":
    method, mode = sys.argv[1:]
    multiprocessing.set_start_method(method)
    if mode == "signalled":
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        threading.Thread(target=signal_the_group, daemon=True).start()
    results = map_in_workers(Large(), range(1000), 2 if method == "fork" else 1)
    print([next(results)[0] for _ in range(6)], flush=True)
    if mode == "waiting":
        time.sleep(600)
    for number in (signal.SIGTERM, signal.SIGINT):  # or the interpreter would restore the defaults as it exits
        signal.signal(number, signal.SIG_IGN)
"""


@contextmanager
def parent(folder, *arguments):
    """A process that has had its first results from its workers."""
    (script := folder / "parent.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script, *arguments], stdout=subprocess.PIPE, start_new_session=True) as it:
        try:
            assert select.select([it.stdout], [], [], 120)[0]
            assert it.stdout.readline() == b"[0, 1, 2, 3, 4, 5]\n"
            yield it
        finally:
            with suppress(ProcessLookupError):
                os.killpg(it.pid, signal.SIGKILL)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_blocked_on_a_full_pipe_end_with_a_killed_parent(tmp_path, method):
    with parent(tmp_path, method, "waiting") as process:
        process.kill()
        assert process.communicate(timeout=30)[0] == b""  # every worker holds this pipe open until it ends


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_outlast_signals_to_the_group_from_their_start_and_let_the_parent_exit(tmp_path, method):
    with parent(tmp_path, method, "signalled") as process:
        process.communicate(timeout=60)
        assert process.returncode == 0
