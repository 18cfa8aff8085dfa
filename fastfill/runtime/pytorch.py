"""The PyTorch runtime."""

import os
import pickle

import torch
from torch import Tensor

from fastfill.io.boxes import Box, bounds
from fastfill.models.file import save_model
from fastfill.models.generator import Generator
from fastfill.processes import Lock
from fastfill.runtime.cpu_replay import Taped
from fastfill.runtime.devices import choose_device, forked_after_cuda
from fastfill.runtime.graphed_generator import GraphedGenerator

_BOX_GRID = 32  # holes that are about alike get the same box, and so share a tape


class TorchRuntime:
    """Runs a generator on one device. A CUDA GPU runs a copy of it, in fp16 unless `half` is off."""

    def __init__(self, generator: Generator, device: str | torch.device | None = None, half: bool = True) -> None:
        self.device, self._options = choose_device(device), (device, half)
        self._graphs = GraphedGenerator(generator, self.device, half) if self.device.type == "cuda" else None
        self.generator = generator if self._graphs else generator.to(self.device)
        self.config, self.on_gpu = generator.config, self.device.type != "cpu"
        self.description = f"PyTorch on {self.device}, {'fp16' if self._graphs and half else 'fp32'}"
        self._run = Taped(self.generator) if self.device.type in ("cpu", "cuda") else self.generator
        self._slots = Lock()  # one crop occupies the whole device, so a second would only add its memory

    def __getstate__(self) -> bytes:
        """Pickle the generator and the options, without tapes or graphs. `PickledByValue` explains the bytes."""
        return pickle.dumps((self.generator, *self._options))

    def __setstate__(self, state: bytes) -> None:
        TorchRuntime.__init__(self, *pickle.loads(state))

    def run_together(self, crops: int) -> None:
        """Let a CPU run this many crops at once, for callers that give each a fraction of the cores."""
        self._slots = Lock(crops if self.device.type == "cpu" else 1)

    def __call__(self, image: Tensor, hole: Tensor, guide: Tensor | None, latent: Tensor, noise: Tensor) -> Tensor:
        with self._slots, torch.no_grad():
            if self._graphs and not forked_after_cuda():
                return self._graphs(image, hole, guide, latent, noise)
            device = choose_device(self._options[0]) if self._graphs else self.device
            inputs = [None if t is None else t.to(device) for t in (image, hole, guide, latent, noise)]
            settings = {"box": _around(hole)} if isinstance(self.generator, Generator) else {}
            return self._run(*inputs, **settings).to("cpu", torch.float32)

    def save(self, path: str | os.PathLike[str]) -> None:
        save_model(self.generator, path)


def _around(hole: Tensor) -> Box | None:
    """Return a box that holds the holes of a batch, or None if it takes the whole image."""
    height, width = hole.shape[2:]
    box = bounds((hole.detach().numpy() != 0).any((0, 1)))
    box = box and box.reduced(_BOX_GRID).scaled(_BOX_GRID).grown(0, (height, width))
    return None if box == (0, 0, width, height) else box
