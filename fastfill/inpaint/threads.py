"""Worker threads for many images. Cores are better spent on an image each, since a fill's Python code uses only one."""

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

MAX_WORKERS = 4  # each holds an image, and more would wait for the GIL


def map_with_runtime(runtime: Runtime, work: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Map `work`, which calls `runtime`, over `items` on worker threads, and divide the cores among them meanwhile."""
    cores, config = torch.get_num_threads(), runtime.config
    small = isinstance(config, GeneratorConfig) and config.size <= GENERATORS["compact"].size
    with ExitStack() as stack:
        workers = 2  # one reads or writes while the other has the network
        if isinstance(runtime, TorchRuntime) and small:
            workers = min(range(min(cores, MAX_WORKERS), 0, -1), key=lambda n: cores % n + (n == 1))
            for setter, before in ((torch.set_num_threads, cores), (cv2.setNumThreads, cv2.getNumThreads())):
                stack.callback(setter, before)
                setter(cores // workers)
            stack.callback(runtime.run_together, 1)
            runtime.run_together(workers)
        yield from in_order(work, items, workers, ahead=4 * workers)


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int) -> Generator[R, None, None]:
    """Map `work` over `items` on `threads` and yield the results in order, with at most `ahead` of them pending."""
    pool, pending = ThreadPoolExecutor(threads), deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) == ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
