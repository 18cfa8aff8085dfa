"""The checkpoint: one safetensors file, with the run's record in its metadata. Nothing is unpickled."""

import dataclasses
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from fastfill.errors import InputError
from fastfill.io.files import atomic
from fastfill.train.trainer import Trainer

FORMAT_VERSION = 1


@dataclass
class Record:
    """A run's settings and progress, as the checkpoint stores them."""

    settings: dict[str, Any]
    images: int = 0
    seconds: float = 0.0
    best_distance: float | None = None
    best_images: int | None = None


def save_checkpoint(path: Path, trainer: Trainer, record: Record) -> None:
    """Write the networks, the optimisers' state and `record` to `path`, atomically."""
    tensors = dict(trainer.networks.state_dict())
    for name, optimizer in trainer.optimizers.items():
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"adam.{name}.{index}.{key}": value for key, value in state.items()}
    header = json.dumps({"format": FORMAT_VERSION, "record": dataclasses.asdict(record)})
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, {"fastfill-checkpoint": header}))


def read_record(path: Path) -> Record:
    """Read a checkpoint's record without loading its tensors."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["fastfill-checkpoint"])
        if header["format"] == FORMAT_VERSION:
            return Record(**header["record"])
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not a readable checkpoint ({error})") from error
    raise InputError(f"{path}: has checkpoint format {header['format']}, and this fastfill reads {FORMAT_VERSION}")


def mismatched_tensors(expected: dict[str, Tensor], found: dict[str, Tensor]) -> str:
    """List, for a message, the tensors that are missing, extra or of another shape. Return "" if all match."""
    shapes = [{(name, tensor.shape) for name, tensor in each.items()} for each in (expected, found)]
    names = sorted({name for name, _ in shapes[0] ^ shapes[1]})
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _with_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def load_checkpoint(path: Path, trainer: Trainer) -> None:
    """Restore the networks, the optimisers' state and the image count of `trainer` from `path`."""
    tensors = safetensors.torch.load_file(path)
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith("adam.")}
    if names := mismatched_tensors(trainer.networks.state_dict(), weights):
        raise InputError(f"{path}: these tensors do not match the networks: {names}")
    trainer.networks.load_state_dict(weights)
    for name, optimizer in trainer.optimizers.items():
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for label, tensor in _with_prefix(f"adam.{name}.", tensors).items():
            index, key = label.split(".")
            state[int(index)][key] = tensor.clone()  # off the mapped file, which the next checkpoint replaces
        optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
    trainer.images = read_record(path).images


def load_discriminators(path: Path, trainer: Trainer) -> list[str]:
    """Load the discriminators that another run's checkpoint holds in the same shape. Return a note for each other."""
    read_record(path)
    tensors, notes = safetensors.torch.load_file(path), []
    for name, discriminator in trainer.discriminators.items():
        weights = _with_prefix(f"discriminators.{name}.", tensors)
        if names := mismatched_tensors(discriminator.state_dict(), weights):
            cause = f"these tensors do not match: {names}" if weights else f"{path} has none"
            notes.append(f"the {name} discriminator starts untrained; {cause}")
        else:
            discriminator.load_state_dict(weights)
    return notes
