"""DataLoader workers that end with the process that started them, and not before."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import connection, resource_tracker, util
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

import fastfill.processes  # noqa: F401 (it makes a fork safe for the thread pools)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POSIX = os.name == "posix"


def map_in_workers(dataset: Dataset, keys: Iterable[Any], workers: int) -> Iterator[Any]:
    """Yield `dataset[key]` for each key, in order, computed by `workers` processes, or by this one if that is 0.

    The workers ignore SIGINT and SIGTERM. A terminal or a scheduler sends those to the whole process group, and the
    parent may still need batches to finish its step.
    """
    if not workers:
        return map(dataset.__getitem__, keys)
    # A fork server would be one more process that those signals kill, and its workers would end with it.
    method = "fork" if multiprocessing.get_start_method() == "fork" else "spawn"
    if method == "spawn" and _POSIX:
        resource_tracker.ensure_running()  # starting it unblocks the signals
    listener, announcer = multiprocessing.Pipe(duplex=False)
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=partial(_start_worker, listener),
        multiprocessing_context=method,
        generator=torch.Generator(),  # or it would draw a seed from the global one
    )
    with _signals_blocked():
        results = iter(loader)
        # In place of the SIGTERM with which `multiprocessing` ends its workers at exit, just before it waits for them.
        util.Finalize(results, _end_workers, (listener, announcer), exitpriority=0)
    return results


def _unchanged(value: Any) -> Any:
    return value


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """A process that starts in the block inherits the mask, so no signal reaches it before `_start_worker` runs."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if _POSIX else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end_workers(listener: connection.Connection, announcer: connection.Connection) -> None:
    with listener, announcer:  # the reading end has stayed open, so that this cannot be a broken pipe
        announcer.send_bytes(b"end")


def _start_worker(listener: connection.Connection, _: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    cv2.setNumThreads(1)  # as the DataLoader does for PyTorch
    threading.Thread(target=_exit_with_parent, args=(listener,), daemon=True).start()


def _exit_with_parent(listener: connection.Connection) -> None:
    """End this process when its parent dies or asks for it, even if the other threads are blocked on a full pipe."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while not connection.wait([listener, parent.sentinel], timeout=0.5):
        if _POSIX and os.getppid() != parent.pid:  # the parent's other forked children keep both pipes open
            break
    os._exit(0)
