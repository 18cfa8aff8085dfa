"""What lets a model be used in another process, whether that one inherits it by a fork or receives it as a pickle.

A forked child has only the thread that forked. So a fork first waits until no other thread holds a `Lock`, and stops
the thread pools of OpenMP and OpenCV. Parent and child each start their own when they next need one.
"""

import ctypes
import os
import pickle
import threading
from contextlib import ExitStack
from typing import Any

import cv2
import torch

_OMP_PAUSE_SOFT = 1
# This finds the OpenMP runtime that PyTorch is linked with, which the CPU kernels share.
_pause_openmp = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)

_changed = threading.Condition()  # guards the three below, and the count of every `Lock`
_holders: list[int] = []  # a thread's id for each lock that it holds
_forking: list[int] = []  # the threads that wait to fork
_restore = ExitStack()


class Lock:
    """A lock for up to `holders` threads at once. A forked child finds it free, and a copy is a new lock."""

    def __init__(self, holders: int = 1) -> None:
        self._capacity = self._free = holders

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with _changed:
            # A thread that holds another lock must go on, because the fork is waiting for it.
            _changed.wait_for(lambda: self._free and (not _forking or thread in _holders))
            self._free -= 1
            _holders.append(thread)

    def __exit__(self, *_: object) -> None:
        with _changed:
            self._free += 1
            _holders.remove(threading.get_ident())
            _changed.notify_all()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, (self._capacity,)


class PickledByValue:
    """Makes `multiprocessing` send a copy of the object's tensors.

    PyTorch would move each one to shared memory, under any thread that is using it, and keep a file open for each.
    """

    def __getstate__(self) -> bytes:
        return pickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


def stop_openmp_threads() -> None:
    """End OpenMP's worker threads, where its runtime can. The next parallel region starts new ones."""
    if _pause_openmp:
        _pause_openmp(_OMP_PAUSE_SOFT)


def _before_fork() -> None:
    thread = threading.get_ident()
    _changed.acquire()
    _forking.append(thread)
    _changed.wait_for(lambda: set(_holders) <= set(_forking))
    _restore.callback(cv2.setNumThreads, cv2.getNumThreads())
    cv2.setNumThreads(1)
    stop_openmp_threads()


def _after_fork_in_parent() -> None:
    _restore.close()
    _forking.remove(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _after_fork_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    _restore.close()
    if not _pause_openmp:  # the pool of a runtime older than OpenMP 5 cannot be stopped, only left unused
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
