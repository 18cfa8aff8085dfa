"""What runs the network: the interface that `Inpainter` relies on, and its PyTorch implementation."""

import os
import pickle
import warnings
from typing import Protocol

import torch
from torch import Tensor

from fastfill.data.boxes import Box, bounds
from fastfill.errors import InputError
from fastfill.inpaint.graphs import GraphedGenerator
from fastfill.inpaint.tapes import Taped
from fastfill.models.file import save_model
from fastfill.models.generator import Generator
from fastfill.processes import Lock

_BOX_GRID = 32  # holes that are about alike get the same box, and so share a tape
_FORKED = 'CUDA cannot be used in a forked process; start processes with multiprocessing.get_context("spawn")'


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
        self.device, self._options = choose_device(device), (device, half)
        self._graphs = GraphedGenerator(generator, self.device, half) if self.device.type == "cuda" else None
        self.generator = generator if self._graphs else generator.to(self.device)
        self.config, self.on_gpu = generator.config, self.device.type != "cpu"
        self.description = f"PyTorch on {self.device}, {'fp16' if self._graphs and half else 'fp32'}"
        self._run = Taped(self.generator) if self.device.type in ("cpu", "cuda") else self.generator
        self._turns = Lock()  # one pass occupies the whole device, so a second would only add its memory

    def __getstate__(self) -> bytes:
        """The generator and the options, without tapes or graphs. See `PickledByValue` for why they are bytes."""
        return pickle.dumps((self.generator, *self._options))

    def __setstate__(self, state: bytes) -> None:
        TorchRuntime.__init__(self, *pickle.loads(state))

    def run_together(self, passes: int) -> None:
        """Let a CPU run this many passes at once, for callers that give each a share of the cores."""
        self._turns = Lock(passes if self.device.type == "cpu" else 1)

    def __call__(self, image: Tensor, hole: Tensor, guide: Tensor | None, latent: Tensor, noise: Tensor) -> Tensor:
        with self._turns, torch.no_grad():
            if self._graphs and not _forked_after_cuda():
                return self._graphs(image, hole, guide, latent, noise)
            device = choose_device(self._options[0]) if self._graphs else self.device
            inputs = [None if t is None else t.to(device) for t in (image, hole, guide, latent, noise)]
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


def _forked_after_cuda() -> bool:
    """Whether this process was forked from one that had started CUDA, which then cannot be used here."""
    return torch.cuda._is_in_bad_fork()


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, if it exists; by default a CUDA GPU where one can be used, and otherwise the CPU."""
    if name is None:
        if _forked_after_cuda() and torch.cuda.is_available():
            warnings.warn(f"fastfill is running on the CPU: {_FORKED}", RuntimeWarning, stacklevel=1)
            return torch.device("cpu")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"unknown device {name!r}; use cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return device
    if device.type == "cuda" and _forked_after_cuda():
        raise InputError(_FORKED)
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
        raise InputError(f"device {device} is not available; `fastfill doctor` lists the ones that are")
    return device
