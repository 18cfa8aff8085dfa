"""The one training loop."""

import dataclasses
import json
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from torch import nn

from fastfill.data.datasets import Dataset
from fastfill.data.workers import STOP_SIGNALS
from fastfill.errors import InputError
from fastfill.models.file import BUNDLED, BUNDLED_SEGMENTER, load_network
from fastfill.train import checkpoint
from fastfill.train.checkpoint import Record
from fastfill.train.cluster import Cluster, join
from fastfill.train.config import SECTIONS, TrainConfig
from fastfill.train.folder import CHECKPOINT_FILE, MODEL_FILE, RunFolder
from fastfill.train.networks import TRAININGS, Say
from fastfill.train.settings import Settings, combine, configure, override
from fastfill.train.trainer import Trainer
from fastfill.train.validation import Validation


def train(
    datasets: Sequence[Path],
    out: Path,
    settings: Settings,
    *,
    validation: Sequence[Path] = (),
    photos: Path | None = None,
    device: str | None = None,
    say: Say = print,
) -> bool:
    """Start or resume the run in `out`. Returns False if a signal stopped it, at a checkpoint, before its end.

    `settings` is shaped like the TOML file, and `photos` is where COCO JSON files find their photos.
    """
    # Fail before the slow part. What depends on the model to fine-tune has to wait for that model.
    later: Settings = {keys[0]: {} for keys in SECTIONS.values()} | {"augment": {}}
    config = configure({**settings, **later} if settings.get("init") else settings)
    for path in (*datasets, *validation):
        if out.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{out} is inside the dataset {path}, which its sample grids could join; put it elsewhere")
    with join(device) as cluster, ExitStack() as stack:
        say = say if cluster.leads else lambda _: None
        dataset = Dataset.open(datasets, photos)
        held_out = Dataset.open(validation) if validation else dataset
        folder = RunFolder(out)
        if cluster.leads:
            stack.enter_context(folder.lock())
        saved, start = folder.record(), None
        if config.init and saved:
            then = TrainConfig(saved.settings.get("network", "cmgan"))
            config = configure(settings, override(then.architecture, saved.settings[then.section]))
        elif config.init:
            start = load_network(_model_path(config))
            config = configure(settings, start.config)
        training = TRAININGS[config.network]
        config = training.fit(config, dataset, say)
        sets = {"dataset": _describe(dataset), "validation set": _describe(held_out) if validation else None}
        record = Record(_as_json(config) | sets)
        if saved:
            # A setting that is newer than the checkpoint had its default then.
            folder.check_unchanged(combine(_as_json(TrainConfig()), saved.settings), record.settings)
            record = dataclasses.replace(saved, settings=record.settings)

        say(f"found {len(dataset):,} photos; loading the networks")
        trainer = training.trainer(config, cluster)
        if saved:
            checkpoint.restore(folder.checkpoint, trainer)
            say(f"resuming {out} at {record.images:,} images")
        elif start:
            _start_from(start, trainer, say)
        say(_summary(trainer))
        if config.validation.images and not validation:
            say("validation uses training photos; --validation gives it photos of its own")
        validator = training.validation(held_out, trainer)
        run = _Run(trainer, validator, folder, record, say, stack.enter_context(_stop_requests(cluster)))
        cluster.most(0)  # every process has read the folder before the first one writes to it
        if cluster.leads:
            stack.enter_context(folder.writing(record))
            if saved:
                folder.publish(trainer.ema, record)
        if start:
            run.save(validate=True)  # the model to beat
        return run.to_end(dataset)


def _as_json(config: TrainConfig) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(config)))


def _describe(dataset: Dataset) -> str:
    return f"{len(dataset)} photos ({dataset.fingerprint})"


def _model_path(config: TrainConfig) -> Path:
    if config.init == "bundled":
        return BUNDLED_SEGMENTER if config.network == "segmenter" else BUNDLED
    path = Path(config.init).expanduser()
    return path / MODEL_FILE if path.is_dir() else path


def _start_from(model: nn.Module, trainer: Trainer, say: Say) -> None:
    init = trainer.config.init
    if names := checkpoint.unmatched(trainer.generator.state_dict(), model.state_dict()):
        raise InputError(
            f"the {trainer.config.section} settings do not fit {init}; these tensors do not match: {names}"
        )
    for generator in (trainer.generator, trainer.ema):
        generator.load_state_dict(model.state_dict())
    say(f"fine-tuning {init}")
    if (path := Path(init, CHECKPOINT_FILE).expanduser()).is_file():
        for note in checkpoint.adopt_discriminators(path, trainer):
            say(note)


def _summary(trainer: Trainer) -> str:
    config, cluster = trainer.config, trainer.cluster
    return (
        f"training {sum(w.numel() for w in trainer.generator.parameters()) / 1e6:.1f}M parameters "
        f"at {config.data.size} px, in {'bf16' if trainer.mixed else 'fp32'} on "
        f"{cluster.device.type}; batch {config.batch} = {cluster.world} x {trainer.passes} x {trainer.micro} "
        f"(processes, passes, images); discriminators: {', '.join(trainer.discriminators) or 'none'}"
    )


class _Run:
    def __init__(
        self,
        trainer: Trainer,
        validation: Validation,
        folder: RunFolder,
        record: Record,
        say: Say,
        stop: threading.Event,
    ) -> None:
        self.trainer, self.validation, self.folder, self.record, self.say = trainer, validation, folder, record, say
        self.config: TrainConfig = trainer.config
        self.cluster: Cluster = trainer.cluster
        self.logged, self.status = record.images, ""
        self.stop = stop
        self.saved: int | None = None  # the count of images at this process's last checkpoint
        validation.before_sample = self._save_if_stopping

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        budgets = (self.record.images, self.config.images), (self.record.seconds, 60 * self.config.minutes)
        return min(1, max(spent / budget for spent, budget in budgets if budget))

    def _due(self, every: int) -> bool:
        return self.record.images % every < self.config.batch

    def to_end(self, dataset: Dataset) -> bool:
        trainer, config, cluster, record = self.trainer, self.config, self.cluster, self.record
        if self.progress == 1:
            self.say(f"the run is complete; raise --images or --minutes to go on. The model is {self.folder.model}")
            return True
        origin, stopped = time.monotonic() - record.seconds, 0.0
        console = Console(stderr=True)
        live = cluster.leads and console.is_terminal
        columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        data = trainer.batches(dataset)
        with Progress(*columns, console=console, disable=not live, refresh_per_second=1) as bar:
            bar.update(task := bar.add_task("", total=1), completed=self.progress)
            trainer.clock.lap("other")
            while self.progress < 1 and not stopped:
                trainer.step(data, self.progress)
                record.images = trainer.images
                record.seconds, stopped = cluster.most(time.monotonic() - origin, self.stop.is_set())
                saving = self._due(config.save_every) or self.progress == 1 or stopped
                if saving or self._due(config.log_every):
                    self._log(len(dataset.skipped))
                    if not live:
                        self.say(f"{self.progress:4.0%}  {record.images:,} images{self.status}")
                if saving:
                    self.save(validate=not stopped or self._due(config.save_every) or self.progress == 1)
                bar.update(task, completed=self.progress, description=f"{record.images:,} images{self.status}")
                trainer.clock.lap("other")
        cluster.most(0)  # once one process has exited, a launcher may kill the one that is still saving
        if self.progress < 1:
            self.say(f"stopped at {record.images:,} images; the same command resumes")
        else:
            self.say(f"wrote {self.folder.model}")
        return self.progress == 1

    def _log(self, skipped: int) -> None:
        losses, phases = self.trainer.means.read(), self.trainer.clock.read()
        images, self.logged = self.record.images - self.logged, self.record.images
        phases.pop("other", None)
        busy = sum(phases.values())
        wait, most_skipped = self.cluster.most(phases["data"] / busy, skipped)
        self.status = f"  {images / busy:.1f} images/s  data wait {wait:.0%}  loss {losses['generator/total']:.3f}"
        values = {
            "seconds": self.record.seconds,
            "images_per_second": images / busy,
            "data_wait": wait,
            "skipped_files": int(most_skipped),
            "rate": float(self.trainer.optimizers["generator"].param_groups[0]["lr"]),
            **{f"ms_per_step/{phase}": 1000 * spent * self.config.batch / images for phase, spent in phases.items()},
        }
        broken = [name for name, value in losses.items() if not math.isfinite(value)]
        self._write(values | losses, f"these losses are not finite: {', '.join(broken)}" if broken else "")

    def _write(self, values: dict[str, float], divergence: str) -> None:
        if divergence:
            best = self.record.best_images
            kept = "" if best is None else f"; {self.folder.best} keeps the model from {best:,} images"
            self.say(f"warning: training may have diverged: {divergence}{kept}")
        if self.cluster.leads:
            self.folder.write(self.record.images, values, **({"diverged": divergence} if divergence else {}))

    def _save_if_stopping(self) -> None:
        """Save without waiting for a validation to end, since the kill that follows a stop request may come first."""
        if self.stop.is_set() and self.cluster.leads and self.saved != self.record.images:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        checkpoint.save(self.folder.checkpoint, self.trainer, self.record)
        self.folder.publish(self.trainer.ema, self.record)
        self.saved = self.record.images

    def save(self, validate: bool) -> None:
        record, ema = self.record, self.trainer.ema
        if validate and self.validation.count:
            self.say(f"validating on {self.validation.count} samples")
            scores = self.validation.scores(ema)
            distance, what = self.validation.error(scores), self.validation.ERROR
            best = math.inf if record.best_distance is None else record.best_distance
            self.say(f"validation at {record.images:,} images: " + ", ".join(f"{k} {v:.3f}" for k, v in scores.items()))
            limit = best * (1 + self.config.validation.tolerance)
            divergence = "" if distance <= limit else f"{what} is {distance:.3f}, and its best was {best:.3f}"
            if distance < best:
                record.best_distance, record.best_images = distance, record.images
            self._write({f"validation/{name}": value for name, value in scores.items()}, divergence)
        if self.cluster.leads:
            self._write_checkpoint()
            if validate:
                self.folder.show(record.images, self.validation.draw(ema, self.folder.samples(record.images)))


@contextmanager
def _stop_requests(cluster: Cluster) -> Iterator[threading.Event]:
    """Ctrl-C or SIGTERM asks for a checkpoint and a stop after this step.

    A second Ctrl-C stops at once, except under torchrun, which repeats the signals that it gets.
    """
    stop = threading.Event()

    def request(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT and cluster.world == 1:
            raise KeyboardInterrupt
        stop.set()

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, request))
        yield stop
