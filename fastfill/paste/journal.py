"""Which scenes are finished. A line is added to a journal after its scene's files are in place."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from fastfill.io.files import append

Record = dict[str, Any]


class Journals:
    """Reads the journals in `folder`, one for each shard and rank, as one. Memory is 16 bytes a scene."""

    def __init__(self, folder: Path, total: int, complete: Callable[[Record], bool]) -> None:
        self.paths = sorted(folder.glob("*.jsonl"))
        self.beyond = False  # whether there are scenes past `total`
        self._offsets = np.full((total, 2), -1)  # the journal, and the offset in it
        for number, path in enumerate(self.paths):
            with path.open("rb") as file:
                for line in file:
                    try:
                        record = json.loads(line)
                    except ValueError:  # cut short by a kill or a full disk
                        continue
                    if record["index"] >= total:
                        self.beyond = True
                    elif complete(record):
                        self._offsets[record["index"]] = number, file.tell() - len(line)

    @property
    def missing(self) -> np.ndarray:
        """The indices of the scenes that are not finished."""
        return np.flatnonzero(self._offsets[:, 0] < 0)

    def __iter__(self) -> Iterator[Record]:
        """Yield every scene's record in order, once none is missing."""
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("rb")) for path in self.paths]
            for number, offset in self._offsets:
                files[number].seek(offset)
                yield json.loads(files[number].readline())


def appender(path: Path) -> Callable[[Record], None]:
    """Return a function that adds a record to the journal `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        append(path, b"\n")  # in case the last line was cut short
    return lambda record: append(path, json.dumps(record, separators=(",", ":")).encode() + b"\n")
