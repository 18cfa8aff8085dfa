"""Starting or resuming a run: its final settings, its networks and its folder."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from fastfill.data.datasets import Dataset
from fastfill.errors import InputError
from fastfill.models.file import BUNDLED, BUNDLED_SEGMENTER, load_network
from fastfill.progress import Reporter
from fastfill.train.checkpoint import Record, load_checkpoint, load_discriminators, mismatched_tensors
from fastfill.train.cluster import Cluster
from fastfill.train.config import TrainConfig
from fastfill.train.folder import CHECKPOINT_FILE, MODEL_FILE, RunFolder
from fastfill.train.loop import TrainingLoop, stop_requests
from fastfill.train.settings import Settings, combine, configure, override
from fastfill.train.tasks import TASKS
from fastfill.train.trainer import Trainer


@contextmanager
def open_run(
    out: Path, settings: Settings, dataset: Dataset, held_out: Dataset | None, cluster: Cluster, reporter: Reporter
) -> Iterator[TrainingLoop]:
    """Lock the folder `out`, build or restore the networks, and yield the loop that trains them."""
    with ExitStack() as stack:
        folder = RunFolder(out)
        stack.enter_context(folder.lock(cluster.ranks))
        saved = folder.record()
        config, pretrained = _configure(settings, saved)
        task = TASKS[config.network]
        config = task.adapt(config, dataset, reporter)
        record = Record(_as_json(config) | {"dataset": _describe(dataset), "validation set": _describe(held_out)})
        if saved:
            # A setting that is newer than the checkpoint had its default then.
            folder.check_unchanged(combine(_as_json(TrainConfig()), saved.settings), record.settings)
            record = dataclasses.replace(saved, settings=record.settings)

        reporter.say(f"found {len(dataset):,} photos; loading the networks")
        trainer = task.trainer(config, cluster)
        if saved:
            load_checkpoint(folder.checkpoint, trainer)
            reporter.say(f"resuming {out} at {record.images:,} images")
        elif pretrained:
            _load_pretrained(pretrained, trainer, reporter)
        reporter.say(_summary(trainer))
        if config.validation.images and not held_out:
            reporter.say("validation uses training photos; `validation` gives it photos of its own")
        validation = task.validation(held_out or dataset, trainer)
        stop = stack.enter_context(stop_requests(cluster.ranks))
        loop = TrainingLoop(trainer, validation, folder, record, reporter, stop)
        cluster.ranks.gather(None)  # every rank has read the folder before rank 0 writes to it
        if cluster.ranks.leads:
            stack.enter_context(folder.open_logs(record))
            if saved:
                folder.save_models(trainer.ema, record)
        if pretrained:
            loop.save(validate=True)  # the model to beat
        yield loop
        # Wait while signals are still caught: once one rank has exited, a launcher may kill the one that is saving.
        cluster.ranks.gather(None)


def _configure(settings: Settings, saved: Record | None) -> tuple[TrainConfig, Any]:
    """Return the run's config, and the model to fine-tune unless a checkpoint has replaced it."""
    if not settings.get("init"):
        return configure(settings), None
    if saved:
        defaults = TrainConfig(saved.settings.get("network", "cmgan"))
        return configure(settings, override(defaults.architecture, saved.settings[defaults.section])), None
    path = Path(settings["init"]).expanduser()
    if settings["init"] == "bundled":
        path = BUNDLED_SEGMENTER if settings.get("preset") == "segmenter" else BUNDLED
    model = load_network(path / MODEL_FILE if path.is_dir() else path)
    return configure(settings, model.config), model


def _as_json(config: TrainConfig) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(config)))


def _describe(dataset: Dataset | None) -> str | None:
    return f"{len(dataset)} photos ({dataset.fingerprint})" if dataset else None  # checkpoints store this text


def _load_pretrained(model: nn.Module, trainer: Trainer, reporter: Reporter) -> None:
    init = trainer.config.init
    if names := mismatched_tensors(trainer.generator.state_dict(), model.state_dict()):
        raise InputError(
            f"the {trainer.config.section} settings do not fit {init}; these tensors do not match: {names}"
        )
    for generator in (trainer.generator, trainer.ema):
        generator.load_state_dict(model.state_dict())
    reporter.say(f"fine-tuning {init}")
    if (path := Path(init, CHECKPOINT_FILE).expanduser()).is_file():
        for note in load_discriminators(path, trainer):
            reporter.say(note)


def _summary(trainer: Trainer) -> str:
    config, cluster = trainer.config, trainer.cluster
    return (
        f"training {sum(w.numel() for w in trainer.generator.parameters()) / 1e6:.1f}M parameters "
        f"at {config.data.size} px, in {'bf16' if trainer.bf16 else 'fp32'} on {cluster.device.type}; "
        f"batch {config.batch} = {cluster.ranks.world} x {trainer.accumulation_steps} x {trainer.micro_batch} "
        f"(processes, micro-batches, images); discriminators: {', '.join(trainer.discriminators) or 'none'}"
    )
