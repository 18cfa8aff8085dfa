"""How a long job tells its caller what it is doing."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Event:
    """Progress on a `task`, which is `done` of `total` and has `message` as its status; or, with no task, a message."""

    message: str = ""
    task: str = ""
    done: float = 0
    total: float = 0


Callback = Callable[[Event], object]


class Reporter:
    """Sends events to a job's `progress` callback, if it has one."""

    def __init__(self, callback: Callback | None) -> None:
        self._callback = callback or (lambda _: None)

    def say(self, message: str) -> None:
        self._callback(Event(message))

    def advance(self, task: str, done: float, total: float, status: str = "") -> None:
        self._callback(Event(status, task, done, total))

    def track(self, task: str, items: Iterable[T], total: int) -> Iterator[T]:
        """Yield `items`, and count each as done when the next is asked for."""
        self.advance(task, 0, total)
        for done, item in enumerate(items, 1):
            yield item
            self.advance(task, done, total)
