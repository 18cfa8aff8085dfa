"""The threads that do the work, and the wait for one of them."""

import asyncio
import contextvars
import math
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from fastfill.deploy.server.guard import busy, departure
from fastfill.deploy.server.handlers import warm_up
from fastfill.deploy.server.turns import CLIENT_LEFT, Abandoned
from fastfill.errors import InputError
from fastfill.inpaint.editor import Editor

# Requests of each size have a queue of their own, so that none waits for a much larger one to end.
# {the most pixels: how many are worked on at once}. The smaller sizes together have fewer pixels than a 65 MP photo.
SIZES = {1.1e6: 2, 4.2e6: 2, 17e6: 2, math.inf: 1}

Result = TypeVar("Result")


def apart(call: Callable[[], Result]) -> Future[Result]:
    """Run `call` on a thread that then ends.

    Each thread that has used PyTorch keeps a team of OpenMP threads. Once those outnumber the cores, OpenMP stops
    spinning between parallel regions, and every layer of every later fill waits for a wake-up.
    """
    pool = ThreadPoolExecutor(1)
    future = pool.submit(call)
    pool.shutdown(wait=False)
    return future


def _freeing(call: Callable[[], Result]) -> Result:
    """Run `call`. If it fails, free its arrays, which the traceback would keep until the next garbage collection."""
    try:
        return call()
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise


@dataclass
class _Queue:
    free: asyncio.Semaphore
    held: int = 0
    """How many requests are waiting or running."""


class Workers:
    """Runs the requests of each size in order of arrival, and holds at most `length` of each.

    `count` threads stay, with the model warm on each once this is made. A request that finds them all busy runs
    `apart`, so that a lone request afterwards finds no more OpenMP threads than before.
    """

    def __init__(self, editor: Editor, count: int, length: int) -> None:
        self._editor, self._length = editor, length
        self._pool, self._idle = ThreadPoolExecutor(count, "fastfill"), count
        self._queues = {most: _Queue(asyncio.Semaphore(max(count, at_once))) for most, at_once in SIZES.items()}
        self._opening: Future[object] | None = None
        everyone = threading.Barrier(count)

        def start(_: int) -> None:
            everyone.wait()
            warm_up(editor.model)

        list(self._pool.map(start, range(count)))

    async def run(self, request: Request, call: Callable[[], Result], pixels: int, layouts: bool) -> Result:
        """Run `call` in its turn, unless the client leaves. `layouts` says that it needs the segmenter."""
        queue = next(queue for most, queue in self._queues.items() if pixels <= most)
        if queue.held >= self._length:
            raise busy(f"the queue of {self._length} requests of this size is full")
        queue.held += 1
        left = asyncio.create_task(departure(request.receive))
        try:
            return await self._in_turn(queue, call, layouts, left)
        finally:
            left.cancel()
            queue.held -= 1

    async def _in_turn(
        self, queue: _Queue, call: Callable[[], Result], layouts: bool, left: asyncio.Task[None]
    ) -> Result:
        async def wait() -> None:
            if layouts:
                await self._open_segmenter()
            await queue.free.acquire()

        waiting = asyncio.create_task(wait())
        await asyncio.wait([waiting, left], return_when=asyncio.FIRST_COMPLETED)
        if waiting.cancel():
            raise Abandoned
        waiting.result()
        stop, context, stays = threading.Event(), contextvars.Context(), self._idle > 0
        context.run(CLIENT_LEFT.set, stop)
        left.add_done_callback(lambda _: stop.set())
        self._idle -= stays
        try:  # work that is abandoned keeps its place until it has stopped, since it keeps its memory
            return await asyncio.wrap_future(
                (self._pool.submit if stays else apart)(lambda: context.run(_freeing, call))
            )
        finally:
            self._idle += stays
            queue.free.release()

    async def _open_segmenter(self) -> None:
        """Wait for the segmenter, whose first use may download, without holding up the fills that do not need it."""
        if self._opening is None or (self._opening.done() and self._opening.exception()):
            self._opening = apart(lambda: self._editor.segmenter)
        try:
            await asyncio.shield(asyncio.wrap_future(self._opening))
        except (InputError, OSError) as error:
            raise HTTPException(501, f"this needs the segmenter, which cannot be opened: {error}") from error

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
