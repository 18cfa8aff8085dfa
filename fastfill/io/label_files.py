"""The JSON file of a guide's labels. One that many guides share is parsed and indexed once."""

import functools
import json
import os
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastfill.errors import InputError

MALFORMED = (KeyError, TypeError, AttributeError, IndexError)
SETTLED = 2  # seconds; until then a file may change again within one tick of its file system's clock

_opening = threading.Lock()
if hasattr(os, "register_at_fork"):  # or a child could inherit it held
    os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


def read_labels(path: Path, image: Path) -> Any:
    """Parse a JSON file. Of a dataset's many annotations, only those of `image` are returned."""
    status = path.stat()
    if path == image.with_suffix(".json") or abs(time.time() - status.st_mtime) < SETTLED:
        return _File(path).labels(image.name)
    with _opening:
        file = _shared(path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return file.labels(image.name)


def by_name(annotations: list[Any]) -> dict[str, list[Any]]:
    """Group annotations by their image's name, without folders."""
    found = defaultdict(list)
    for each in annotations:
        found[each["file_name"].replace("\\", "/").split("/")[-1]].append(each)
    return found


class _File:
    def __init__(self, path: Path) -> None:
        self.problem, self.index = "", None
        try:
            self.content = json.loads(path.read_bytes())
        except ValueError as error:
            self.problem = f"{path} cannot be read as JSON: {error}"
            return
        with suppress(*MALFORMED):  # then it is no dataset
            if len(self.content["annotations"]) > 1:
                self.index = by_name(self.content["annotations"])

    def labels(self, name: str) -> Any:
        if self.problem:
            raise InputError(self.problem)
        return self.content if self.index is None else self.content | {"annotations": self.index.get(name, [])}


@functools.lru_cache(2)  # as many as are tried for a folder
def _shared(path: Path, *_version: int) -> _File:
    return _File(path)
