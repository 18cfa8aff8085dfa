"""Requests take turns at the network, a window each, and one whose client has left stops at its next step."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from starlette.exceptions import HTTPException
from torch import Tensor

from fastfill.inpaint import Inpainter
from fastfill.inpaint.editor import Editor
from fastfill.inpaint.segmenters import Segmenter
from fastfill.runtime import Runtime

CLIENT_LEFT: ContextVar[threading.Event] = ContextVar("client_left")
"""Of the request that this thread works on."""


class Abandoned(HTTPException):
    def __init__(self) -> None:
        super().__init__(408, "the client left before its answer")


def stop_if_abandoned() -> None:
    """Raise `Abandoned` if the client of this thread's request has left."""
    if (left := CLIENT_LEFT.get(None)) and left.is_set():
        raise Abandoned


class TakingTurns(Editor):
    """An editor with the models of another. Its callers get the networks that fill in order of arrival."""

    def __init__(self, editor: Editor) -> None:
        self._editor, line = editor, _Line()
        model, first = (Inpainter(_InTurn(each.runtime, line)) for each in (editor.model, editor.first_model))
        super().__init__(model, first_model=None if editor.first_model is editor.model else first)

    @property
    def segmenter(self) -> Segmenter:
        return self._editor.segmenter


class _Line:
    """A fair lock. Python's own may go back, time after time, to the thread that has just released it."""

    def __init__(self) -> None:
        self._waiting, self._moved = deque[object](), threading.Condition()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._moved:
            self._waiting.append(ticket := object())
            self._moved.wait_for(lambda: self._waiting[0] is ticket)
        try:
            yield
        finally:
            with self._moved:
                self._waiting.popleft()
                self._moved.notify_all()


class _InTurn:
    """A runtime that waits in `line` before each window."""

    def __init__(self, runtime: Runtime, line: _Line) -> None:
        self._runtime, self._line = runtime, line

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)

    def __call__(self, image: Tensor, hole: Tensor, guide: Tensor | None, latent: Tensor, noise: Tensor) -> Tensor:
        with self._line.turn():
            stop_if_abandoned()
            return self._runtime(image, hole, guide, latent, noise)
