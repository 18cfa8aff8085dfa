"""What runs the network: the interface that `Inpainter` relies on, and its PyTorch implementation."""

import os
import threading
from typing import Protocol

import torch
from torch import Tensor

from fastfill.data.boxes import Box, bounds
from fastfill.errors import InputError
from fastfill.inpaint.graphs import GraphedGenerator
from fastfill.inpaint.tapes import Taped
from fastfill.models.file import save_model
from fastfill.models.generator import Generator

_BOX_GRID = 32  # holes that are about alike get the same box, and so share a tape


class Config(Protocol):
    """What filling needs to know of a network. The fields are `GeneratorConfig`'s."""

    @property
    def size(self) -> int: ...
    @property
    def multiple(self) -> int: ...
    @property
    def latent(self) -> int: ...
    @property
    def guides(self) -> tuple[str, ...]: ...


class Runtime(Protocol):
    description: str
    """The library and the device, for people to read."""
    on_gpu: bool

    @property
    def config(self) -> Config: ...

    def __call__(self, image: Tensor, hole: Tensor, guide: Tensor | None, latent: Tensor, noise: Tensor) -> Tensor:
        """As `Generator.forward`, with CPU tensors in and fp32 on the CPU out. Any thread may call this."""

    def save(self, path: str | os.PathLike[str]) -> None: ...


class TorchRuntime:
    """A generator on one device. A CUDA GPU runs a copy of it, in fp16 unless `half` is off."""

    def __init__(self, generator: Generator, device: str | torch.device | None = None, half: bool = True) -> None:
        self.device = choose_device(device)
        self._graphs = GraphedGenerator(generator, self.device, half) if self.device.type == "cuda" else None
        self.generator = generator if self._graphs else generator.to(self.device)
        self.config, self.on_gpu = generator.config, self.device.type != "cpu"
        self.description = f"PyTorch on {self.device}, {'fp16' if self._graphs and half else 'fp32'}"
        self._run = Taped(self.generator) if self.device.type == "cpu" else self.generator
        self._turns = threading.Semaphore()  # one pass occupies the whole device, so a second would only add its memory

    def run_together(self, passes: int) -> None:
        """Let a CPU run this many passes at once, for callers that give each a share of the cores."""
        self._turns = threading.Semaphore(passes if self.device.type == "cpu" else 1)

    def __call__(self, image: Tensor, hole: Tensor, guide: Tensor | None, latent: Tensor, noise: Tensor) -> Tensor:
        with self._turns, torch.no_grad():
            if self._graphs:
                return self._graphs(image, hole, guide, latent, noise)
            inputs = [None if t is None else t.to(self.device) for t in (image, hole, guide, latent, noise)]
            settings = {"box": _around(hole)} if isinstance(self.generator, Generator) else {}
            return self._run(*inputs, **settings).to("cpu", torch.float32)

    def save(self, path: str | os.PathLike[str]) -> None:
        save_model(self.generator, path)


def _around(hole: Tensor) -> Box | None:
    """A box that holds the holes of a batch, unless it takes the whole frame."""
    height, width = hole.shape[2:]
    box = bounds((hole.detach().numpy() != 0).any((0, 1)))
    box = box and box.reduced(_BOX_GRID).scaled(_BOX_GRID).grown(0, (height, width))
    return None if box == (0, 0, width, height) else box


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, if it exists; by default a CUDA GPU where there is one, and otherwise the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"unknown device {name!r}; use cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return device
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
        raise InputError(f"device {device} is not available; `fastfill doctor` lists the ones that are")
    return device
