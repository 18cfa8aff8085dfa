"""What runs the network on one crop: PyTorch, ONNX Runtime or TensorRT."""

import os
from typing import Protocol

from torch import Tensor

# The crops that a runtime is given, in fractions of the model's working size.
CONTEXT = 0.25  # known pixels taken on each side of a hole
LARGEST_PASS = 2.5  # one crop, with its padding, has at most the pixels of a square of this side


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
