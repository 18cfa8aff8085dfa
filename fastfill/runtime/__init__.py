"""Runtimes, which run the network on one crop: PyTorch, ONNX Runtime and TensorRT."""

import os
from typing import Protocol

from torch import Tensor

# The crops that a runtime is given, in fractions of the model's working size.
CONTEXT = 0.25  # known pixels taken on each side of a hole
LARGEST_CROP = 2.5  # one crop, with its padding, has at most the pixels of a square of this side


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
    """Runs a network on one crop."""

    description: str
    """The library and the device, for people to read."""
    on_gpu: bool

    @property
    def config(self) -> Config: ...

    def __call__(self, image: Tensor, hole: Tensor, guide: Tensor | None, latent: Tensor, noise: Tensor) -> Tensor:
        """Fill a batch of crops, and return fp32 [N, 3, H, W]. Tensors are on the CPU. Any thread may call this.

        `image` is [N, 3, H, W] in [-1, 1], `hole` [N, 1, H, W], `guide` uint8 [N, 3, H, W], `latent` [N, latent] and
        `noise` [N, 2, H, W].
        """

    def save(self, path: str | os.PathLike[str]) -> None: ...
