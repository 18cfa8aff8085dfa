"""One GPU: how work is timed on it, and what has been found out about kernels on it, which is kept on disk."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastfill.kernels import tiles


class Findings:
    """Keeps each ranking of candidates and each dropped kernel as a line of a file. Processes may share the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rankings: dict[str, list[str]] = {}
        """Each shape's candidates, fastest first."""
        self.untimed: dict[str, list[str]] = {}
        """Each shape's candidates that an error kept out of its ranking, and that a later process tries again."""
        self.dropped: dict[str, str] = {}
        """Why each kernel was last dropped, whether for good or for one process."""
        self.wrong: set[str] = set()
        """The kernels that are dropped for good."""
        with suppress(OSError):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a line cut short by a full disk only costs another trial
                    self._learn(*json.loads(line))

    def rank(self, shape: str, ranking: list[str], untimed: list[str]) -> None:
        if self.untimed.get(shape) != untimed:  # a repeated trial that got no further leaves the order as it was
            self._add(shape, ranking, untimed)

    def drop(self, kernel: str, reason: str, wrong: bool) -> None:
        if self.dropped.get(kernel) != reason:
            self._add(kernel, reason, wrong)

    def _add(self, *line: Any) -> None:
        self._learn(*line)
        with suppress(OSError):  # with a read-only home, findings last as long as the process
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                file.write(f"\n{json.dumps(line)}".encode())

    def _learn(self, subject: str, finding: list[str] | str, detail: Any) -> None:
        if not isinstance(finding, str):
            self.untimed[subject], self.rankings[subject] = list(detail), list(finding)
        elif subject not in self.wrong:
            self.dropped[subject] = finding
            if detail:
                self.wrong.add(subject)


class Card:
    """Times work on one GPU, and knows which kernels can run on it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.name = torch.cuda.get_device_name(device)
        name = re.sub(r"\W+", "-", self.name)
        self.findings = Findings(cache_folder() / f"{name}-{_software()}.jsonl")
        self.too_old = torch.cuda.get_device_capability(device) < (8, 0)
        # The kinds of kernel that cannot run here, by the first word of their names.
        ready = {"Triton": triton_version() is not None, "CUDA": sys.platform == "linux"}
        self.unavailable = tuple(kind for kind in ready if self.too_old or not ready[kind])
        self.failed: set[str] = set()  # the kernels that raised an error in this process
        self.tried: set[str] = set()  # the shapes that had a trial in this process

    def current(self) -> AbstractContextManager[Any]:
        """Make this the current device, on which Triton launches whichever one its arguments are on."""
        return nullcontext() if self.device.index == torch.cuda.current_device() else torch.cuda.device(self.device)

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def milliseconds(self, work: Callable[[], object]) -> float:
        """Measure the GPU's own time for `work`, which is what counts under a CUDA graph or a full queue."""
        work()
        filler = torch.empty(64 << 20, dtype=torch.uint8, device=self.device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(5)]
        for start, stop in events:
            for _ in range(16):  # keeps the GPU busy until Python has enqueued the work
                filler.zero_()
            start.record()
            work()
            stop.record()
        self.wait()
        return float(np.median([start.elapsed_time(stop) for start, stop in events]))


@functools.cache
def card_for(device: torch.device) -> Card:
    return Card(device)


def cache_folder() -> Path:
    """Return the folder for what is tuned or built on this machine."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (Path's raises with no home)
    return Path(os.environ.get("FASTFILL_CACHE") or Path(shared, "fastfill"))


def triton_version() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return None
    return next((each.version for each in importlib.metadata.distributions(name="triton")), "of unknown version")


def _software() -> str:
    """Return a digest of everything whose change makes findings stale."""
    digest = hashlib.sha256(f"{torch.__version__} {torch.backends.cudnn.version()} {triton_version()}".encode())
    here = Path(__file__).parent
    sources = [*here.glob("*.py"), here.parent / "table.py", *Path(tiles.__file__).parent.glob("*.py")]
    for path in sorted([*sources, *here.parents[1].glob("_cuda*.so")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
