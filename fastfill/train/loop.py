"""The training loop: steps, logs, validations and checkpoints, until the budget is spent or a signal stops it."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fastfill.data.datasets import Dataset
from fastfill.data.workers import STOP_SIGNALS
from fastfill.progress import Reporter
from fastfill.ranks import Ranks
from fastfill.train.checkpoint import Record, save_checkpoint
from fastfill.train.folder import RunFolder
from fastfill.train.trainer import Trainer
from fastfill.train.validation import Validation


class TrainingLoop:
    """Steps a trainer of any kind, and keeps `record` and `folder` up to date. Only rank 0 writes files."""

    def __init__(
        self,
        trainer: Trainer,
        validation: Validation,
        folder: RunFolder,
        record: Record,
        reporter: Reporter,
        stop: threading.Event,
    ) -> None:
        self.trainer, self.validation, self.folder, self.record = trainer, validation, folder, record
        self.reporter, self.stop = reporter, stop
        self.config, self.cluster, self.leads = trainer.config, trainer.cluster, trainer.cluster.ranks.leads
        self._logged_at = record.images
        self._saved_at: int | None = None  # the image count at this process's last checkpoint
        validation.before_sample = self._save_if_stopping

    @property
    def fraction_done(self) -> float:
        """The fraction of the budget, in images or in minutes, that is spent."""
        budgets = (self.record.images, self.config.images), (self.record.seconds, 60 * self.config.minutes)
        return min(1.0, max(spent / budget for spent, budget in budgets if budget))

    def run(self, dataset: Dataset) -> bool:
        """Train until the budget is spent. Return False if a signal stopped the run before that."""
        trainer, config, record, reporter = self.trainer, self.config, self.record, self.reporter
        if self.fraction_done == 1:
            reporter.say(f"the run is complete; raise `images` or `minutes` to go on. The model is {self.folder.model}")
            return True
        origin, stopped, finished, status = time.monotonic() - record.seconds, 0.0, False, ""
        data = trainer.batches(dataset)
        reporter.advance("training", self.fraction_done, 1.0)
        trainer.clock.lap("other")
        while not (finished or stopped):
            trainer.step(data, self.fraction_done)
            record.images = trainer.images
            record.seconds, stopped = self.cluster.max(time.monotonic() - origin, self.stop.is_set())
            finished = self.fraction_done == 1
            validate = finished or self._is_due(config.save_every)
            if validate or stopped or self._is_due(config.log_every):
                status = self._log_step(len(dataset.skipped))
            reporter.advance("training", self.fraction_done, 1.0, f"{record.images:,} images{status}")
            if validate or stopped:
                self.save(validate)
            trainer.clock.lap("other")
        if finished:
            reporter.say(f"wrote {self.folder.model}")
        else:
            reporter.say(f"stopped at {record.images:,} images; the same command resumes")
        return finished

    def save(self, validate: bool) -> None:
        """Write the checkpoint and the models. With `validate`, also score the EMA model and draw its samples."""
        if validate and self.validation.count:
            self._validate()
        if self.leads:
            self._write_checkpoint()
            if validate:
                grid = self.validation.draw(self.trainer.ema, self.folder.samples(self.record.images))
                self.folder.log_samples(self.record.images, grid)

    def _is_due(self, interval: int) -> bool:
        return self.record.images % interval < self.config.batch

    def _log_step(self, skipped: int) -> str:
        """Log the losses and timings since the last call, and return the status line's text for them."""
        losses, phases = self.trainer.means.read(), self.trainer.clock.read()
        images, self._logged_at = self.record.images - self._logged_at, self.record.images
        phases.pop("other", None)
        busy = sum(phases.values())
        wait, max_skipped = self.cluster.max(phases["data"] / busy, skipped)
        values = {
            "seconds": self.record.seconds,
            "images_per_second": images / busy,
            "data_wait": wait,
            "skipped_files": int(max_skipped),
            "rate": float(self.trainer.optimizers["generator"].param_groups[0]["lr"]),
            **{f"ms_per_step/{phase}": 1000 * spent * self.config.batch / images for phase, spent in phases.items()},
        }
        broken = [name for name, value in losses.items() if not math.isfinite(value)]
        self._log(values | losses, f"these losses are not finite: {', '.join(broken)}" if broken else "")
        return f"  {images / busy:.1f} images/s  data wait {wait:.0%}  loss {losses['generator/total']:.3f}"

    def _log(self, values: dict[str, float], divergence: str) -> None:
        if divergence:
            best = self.record.best_images
            kept = "" if best is None else f"; {self.folder.best} keeps the model from {best:,} images"
            self.reporter.say(f"warning: training may have diverged: {divergence}{kept}")
        if self.leads:
            self.folder.log_scalars(self.record.images, values, **({"diverged": divergence} if divergence else {}))

    def _validate(self) -> None:
        record, validation = self.record, self.validation
        self.reporter.say(f"validating on {validation.count} samples")
        scores = validation.scores(self.trainer.ema)
        listed = ", ".join(f"{name} {value:.3f}" for name, value in scores.items())
        self.reporter.say(f"validation at {record.images:,} images: {listed}")
        error, best = validation.error(scores), math.inf if record.best_distance is None else record.best_distance
        limit = best * (1 + self.config.validation.tolerance)
        divergence = "" if error <= limit else f"{validation.ERROR_NAME} is {error:.3f}, and its best was {best:.3f}"
        if error < best:
            record.best_distance, record.best_images = error, record.images
        self._log({f"validation/{name}": value for name, value in scores.items()}, divergence)

    def _save_if_stopping(self) -> None:
        """Save without waiting for a validation to end, since the kill that follows a stop request may come first."""
        if self.stop.is_set() and self.leads and self._saved_at != self.record.images:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        save_checkpoint(self.folder.checkpoint, self.trainer, self.record)
        self.folder.save_models(self.trainer.ema, self.record)
        self._saved_at = self.record.images


@contextmanager
def stop_requests(ranks: Ranks) -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C or SIGTERM sets, to ask for a checkpoint and a stop after the current step.

    A second Ctrl-C stops at once, except with several ranks, because torchrun repeats the signals that it gets.
    """
    stop = threading.Event()

    def request(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT and ranks.world == 1:
            raise KeyboardInterrupt
        stop.set()

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, request))
        yield stop
