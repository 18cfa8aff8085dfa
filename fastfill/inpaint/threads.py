"""Filling many photos. Cores are better spent on a photo each, since the Python of a fill runs on only one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import cv2
import torch

from fastfill.models.config import GENERATORS, GeneratorConfig
from fastfill.runtime import Runtime
from fastfill.runtime.pytorch import TorchRuntime

T = TypeVar("T")
R = TypeVar("R")

MOST_LANES = 4  # each holds a photo, and more would wait for the interpreter


def in_lanes(runtime: Runtime, work: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """`map(work, items)` on several threads, for work that runs `runtime`. It sets the process's threads meanwhile."""
    cores, config = torch.get_num_threads(), runtime.config
    small = isinstance(config, GeneratorConfig) and config.size <= GENERATORS["compact"].size
    with ExitStack() as stack:
        lanes = 2  # one reads or writes while the other has the network
        if isinstance(runtime, TorchRuntime) and small:
            lanes = min(range(min(cores, MOST_LANES), 0, -1), key=lambda n: cores % n + (n == 1))
            for setter, before in ((torch.set_num_threads, cores), (cv2.setNumThreads, cv2.getNumThreads())):
                stack.callback(setter, before)
                setter(cores // lanes)
            stack.callback(runtime.run_together, 1)
            runtime.run_together(lanes)
        yield from in_order(work, items, lanes, ahead=4 * lanes)


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int) -> Generator[R, None, None]:
    """`map(work, items)` on `threads`, with at most `ahead` items taken and not yet given back."""
    pool, begun = ThreadPoolExecutor(threads), deque[Future[R]]()
    try:
        for item in items:
            begun.append(pool.submit(work, item))
            if len(begun) == ahead:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
