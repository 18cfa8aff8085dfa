"""A run's folder. The checkpoint is its one source of truth: models and logs are brought in line with it on resume."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fastfill.errors import InputError, require
from fastfill.inpaint.loading import MODEL_FILE
from fastfill.io.files import append, atomic, naming, sweep
from fastfill.io.resume import check_unchanged
from fastfill.models.file import save_model
from fastfill.ranks import Ranks
from fastfill.train.checkpoint import Record, read_record
from fastfill.train.config import ADJUSTABLE

CHECKPOINT_FILE = "checkpoint.safetensors"
# What a new run's folder may hold already: hidden files, settings, and the logs of a shell or a scheduler.
_BESIDE_A_RUN = re.compile(r"\..*|lost\+found|.*\.(toml|log|out|err|[oe]\d+)|(.*[_.-])?(log|stdout|stderr)(\.txt)?")


class RunFolder:
    """Reads and writes the files of one run. A folder that holds anything else is refused."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint, self.model = path, path / CHECKPOINT_FILE, path / MODEL_FILE
        self.best, self.log, self.settings = path / "best.safetensors", path / "log.jsonl", path / "fastfill-run.json"
        self.board = path / "tensorboard"
        self._board: Any = None
        if path.exists() and not self.settings.exists() and not self.checkpoint.exists():
            for entry in path.iterdir():
                if not _BESIDE_A_RUN.fullmatch(entry.name) and not _is_redirect(entry):
                    raise InputError(f"{path} holds {entry.name}, and is not a run's folder; train into another folder")

    def record(self) -> Record | None:
        """Return the checkpoint's record, or None if there is no training to resume."""
        if self.checkpoint.exists():
            record = read_record(self.checkpoint)
            return record if record.images else None
        # A run killed before its first checkpoint leaves a log, but only beside its settings.
        for file in (self.model, self.best, *(() if self.settings.exists() else (self.log,))):
            if file.exists():
                raise InputError(f"{file} exists, without a checkpoint to resume from; train into another folder")
        return None

    def check_unchanged(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        """Refuse to resume if a setting has changed that is not `ADJUSTABLE`."""
        advice = f"To go on from it with these, train into another folder with `init` {self.path}"
        check_unchanged(self.path, old, new, ADJUSTABLE, advice)

    @contextmanager
    def lock(self, ranks: Ranks) -> Iterator[None]:
        """Keep other runs out. Rank 0 holds the lock, which the system releases however that process dies."""
        filelock = require("filelock", "train")
        with ExitStack() as stack:
            busy = False
            if ranks.leads:
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(filelock.FileLock(self.path / ".lock").acquire(timeout=0))
                except filelock.Timeout:
                    busy = True
            if any(ranks.gather(busy)):
                raise InputError(f"another process is training in {self.path}")
            yield

    @contextmanager
    def open_logs(self, record: Record) -> Iterator[None]:
        """Drop whatever a killed run wrote after its checkpoint, and open the logs."""
        require("tensorboard", "train")
        from torch.utils.tensorboard import SummaryWriter

        for folder in (self.path, self.samples(0).parent):
            sweep(folder)
        with atomic(self.settings) as scratch:
            scratch.write_text(json.dumps(record.settings, indent=2) + "\n")
        kept = record.images or -1
        if self.log.exists():
            with self.log.open("rb+") as log:
                log.truncate(sum(len(line) for line in log if _was_logged_by(line, kept)))
        with naming(self.board):
            self._board = SummaryWriter(str(self.board), purge_step=kept + 1)
        try:
            yield
        finally:
            with suppress(OSError):  # a full disk has been reported by now, or has cost nothing
                self._board.close()

    def log_scalars(self, images: int, values: dict[str, float], **notes: str) -> None:
        """Add `values` to both logs. JSON has no NaN, so a value that is not finite is null."""
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        append(self.log, json.dumps({"images": images, **finite, **notes}).encode() + b"\n")
        with naming(self.board):
            for name, value in values.items():
                self._board.add_scalar(name, value, images)

    def samples(self, images: int) -> Path:
        """Return the path of the sample grid at a count of `images`."""
        return self.path / "samples" / f"{images:09d}.jpg"

    def log_samples(self, images: int, grid: np.ndarray) -> None:
        """Add a uint8 [H, W, 3] grid of samples to TensorBoard."""
        with naming(self.board):
            self._board.add_image("samples", grid, images, dataformats="HWC")
            self._board.flush()

    def save_models(self, generator: nn.Module, record: Record) -> None:
        """Write the latest model, and the best one too if this is it."""
        save_model(generator, self.model)
        if record.best_images == record.images:
            save_model(generator, self.best)


def _is_redirect(path: Path) -> bool:
    """Whether this process's stdout or stderr goes to `path`."""
    with suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False


def _was_logged_by(line: bytes, images: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["images"] <= images
    except ValueError:  # cut short by a kill or a full disk
        return False
