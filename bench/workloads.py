"""The ops and generators that are timed, each with the runners that can do its work, the most telling first."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import peers
import torch
from torch import Tensor, nn

from fastfill import create, ops
from fastfill.models.config import GENERATORS
from fastfill.runtime.pytorch import TorchRuntime

COMPILE, ONNX_RUNTIME, OPENVINO = "torch.compile", "ONNX Runtime", "OpenVINO"
PYTORCH = ("eager", "fastfill", "eager NCHW", COMPILE)  # the first gives the result that the others must match
EVERY = (*PYTORCH, ONNX_RUNTIME, OPENVINO)

# Batch, channels in and out, height, width. The last four are in no preset.
CONVOLUTIONS = [
    (1, 96, 96, 256, 256),
    (1, 32, 32, 256, 256),
    (1, 48, 48, 512, 512),
    (1, 192, 192, 128, 128),
    (1, 384, 384, 64, 64),
    (1, 64, 64, 512, 512),
    (1, 512, 512, 64, 64),
    (4, 128, 128, 64, 64),
    (2, 80, 112, 150, 97),
]
RESAMPLING = {"up": (2, 1, [2, 1, 2, 1]), "down": (1, 2, 1), "blur": (1, 1, 1)}
SIZES = [(512, 512), (256, 256), (389, 517), (1024, 1024)]
BYTES_PER_PIXEL = {"compact": 5_000, "paper": 14_000, "gated": 14_000}  # with every runner loaded; most is the peers'


@dataclass(frozen=True)
class Work:
    name: str
    make: Callable[[], tuple[nn.Module, tuple[Tensor, ...]]]
    runners: tuple[str, ...]
    family: str
    size: float
    """Within a family, time is about proportional to this."""
    backward: bool = False
    flops: float = 0
    """The arithmetic of the matrix products in the method that fastfill uses."""
    memory: float = 0


class Problem:
    """Holds a `Work`'s module and inputs, which all its runners share."""

    def __init__(self, work: Work) -> None:
        torch.manual_seed(0)
        self.work, (self.module, self.inputs) = work, work.make()

    @cached_property
    def exported(self) -> bytes:
        return peers.export(self.module, self.inputs)

    def runner(self, name: str) -> Callable[[], Any]:
        if name in (ONNX_RUNTIME, OPENVINO):
            return (peers.onnx_runtime if name == ONNX_RUNTIME else peers.openvino)(self.exported, self.inputs)
        module, inputs = self.module, list(self.inputs)
        if name == "bare oneDNN":
            return peers.onednn(module.weight, inputs[0])
        if name == "fastfill" and isinstance(module, Unguided):
            return peers.on("fused", TorchRuntime(module.generator, "cpu"), *inputs[:2], None, *inputs[2:])
        if name != "fastfill":
            memory_format = torch.contiguous_format if name == "eager NCHW" else torch.channels_last
            module = copy.deepcopy(module).to(memory_format=memory_format)
            inputs = [x.contiguous(memory_format=memory_format) if x.ndim == 4 else x for x in inputs]
        function = peers.compiled(module) if name == COMPILE else module
        if self.work.backward:
            function = with_gradients(function, list(module.parameters()))
        return peers.on("fused" if name == "fastfill" else "reference", function, *inputs, grad=self.work.backward)


def with_gradients(forward: Callable[..., Tensor], weights: list[Tensor]) -> Callable[..., Tensor]:
    """Add a backward pass, with the output as its own gradient. The step returns the first input's gradient."""

    def step(*inputs: Tensor) -> Tensor:
        for weight in weights:  # as after an optimiser's step, the weights must be packed again
            weight.data.neg_()
        leaves = [x.detach().requires_grad_() for x in inputs]
        y = forward(*leaves)
        return torch.autograd.grad(y, [*leaves, *weights], y.detach())[0]

    return step


class Op(nn.Module):
    def __init__(self, function: Callable[..., Tensor], **weights: Tensor) -> None:
        super().__init__()
        self.function = function
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight))

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, **dict(self.named_parameters()))


def image(shape: tuple[int, ...], memory_format: str = "NHWC") -> Tensor:
    return (
        torch.randn(shape).contiguous(memory_format=torch.channels_last)
        if memory_format == "NHWC"
        else torch.randn(shape)
    )


def convolution(shape: tuple[int, ...], k: int = 3, up: int = 1, down: int = 1, backward: bool = False) -> Work:
    n, cin, cout, height, width = shape

    def layer(x: Tensor, styles: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.conv2d(x, weight, up=up, down=down, styles=styles, demodulate=True, bias=bias, act=ops.LRELU)

    def make() -> tuple[nn.Module, tuple[Tensor, ...]]:
        module = Op(layer, weight=torch.randn(cout, cin, k, k), bias=torch.randn(cout))
        return module, (image((n, cin, height, width)), torch.rand(n, cin) + 0.5)

    family = f"conv {k}x{k}" + " up" * (up > 1) + " down" * (down > 1) + " with backward" * backward
    products = 1 if k == 1 else 2.25 if up == down else 49 / 9  # for each filter and pixel; see docs/architecture.md
    flops = 2 * products * n * cin * cout * height * width / down**2 * (3 if backward else 1)
    runners = PYTORCH if backward else (*EVERY, "bare oneDNN") if family == "conv 3x3" else EVERY
    return Work(f"{family} {'x'.join(map(str, shape))}", make, runners, family, flops, backward, flops)


def memory_bound(
    family: str,
    function: Callable[..., Tensor],
    shape: tuple[int, ...],
    *,
    inputs: int = 1,
    memory_format: str = "NHWC",
    runners: tuple[str, ...] = EVERY,
    backward: bool = False,
) -> Work:
    def make() -> tuple[nn.Module, tuple[Tensor, ...]]:
        return Op(function), tuple(image(shape, memory_format) for _ in range(inputs))

    name = f"{family} {'x'.join(map(str, shape))}" + " NCHW" * (memory_format == "NCHW")
    return Work(name, make, runners, family, torch.Size(shape).numel(), backward)


def operators(shrink: int = 1) -> list[Work]:
    """List one shape of each op, and then the other shapes. Sides are divided by `shrink`."""

    def sized(*shape: int) -> tuple[int, ...]:
        return *shape[:-2], shape[-2] // shrink, shape[-1] // shrink

    def resampling(kind: str) -> Iterator[Work]:
        up, down, padding = RESAMPLING[kind]
        function = partial(ops.upfirdn2d, f=torch.tensor([1, 3, 3, 1]) / 8, up=up, down=down, padding=padding)
        for shape, memory_format in itertools.product([(1, 64, 256, 256), (4, 40, 131, 97)], ["NHWC", "NCHW"]):
            yield memory_bound(f"upfirdn2d {kind}", function, sized(*shape), memory_format=memory_format)

    def crop(shape: tuple[int, ...], side: int) -> Work:
        boxes = torch.tensor([[0.1, 0.2, 0.4, 0.9], [0.0, 0.0, 1.0, 1.0]]).repeat(shape[0] // 2, 1) * shape[2]
        function = partial(ops.crop_resize, boxes=boxes, size=side // shrink)
        return memory_bound("crop with backward", function, shape, memory_format="NCHW", runners=PYTORCH, backward=True)

    plane, bias = sized(1, 64, 256, 256), torch.linspace(-1, 1, 64)
    families = [
        [convolution(sized(*shape)) for shape in CONVOLUTIONS],
        [convolution(sized(1, 192, 96, 128, 128), up=2)],
        [convolution(sized(1, 96, 192, 256, 256), down=2)],
        [convolution(sized(1, 96, 96, 256, 256), k=1)],
        [convolution(sized(*shape), backward=True) for shape in CONVOLUTIONS],
        *map(resampling, RESAMPLING),
        [memory_bound("bias_act", partial(ops.bias_act, bias=bias, act=ops.LRELU), plane)],
        [memory_bound("cat", lambda *parts: ops.cat(parts), plane, inputs=2, runners=PYTORCH)],
        [memory_bound("rfft2 and irfft2", lambda x: ops.irfft2(ops.rfft2(x), x.shape[3]), sized(1, 24, 256, 256))],
        [crop(sized(8, 3, 128, 128), 56), crop(sized(4, 3, 512, 512), 224)],
    ]
    return [work for rank in itertools.zip_longest(*families) for work in rank if work]


class Unguided(nn.Module):
    def __init__(self, preset: str) -> None:
        super().__init__()
        self.generator = create(preset, "cpu").runtime.generator
        for weight in self.parameters():  # some start as zeros, which an exporter could fold away
            if not weight.all():
                weight.data += 0.01 * (weight == 0) * torch.randn_like(weight)

    def forward(self, image: Tensor, hole: Tensor, latent: Tensor, noise: Tensor) -> Tensor:
        return self.generator(image, hole, None, latent, noise)


_network = lru_cache(None)(Unguided)


def generator(preset: str, batch: int, height: int, width: int, central: bool = False) -> Work:
    """Describe a forward pass. Unless `central`, the hole reaches all four sides, so fastfill can skip no work."""

    def make() -> tuple[nn.Module, tuple[Tensor, ...]]:
        hole = torch.zeros(batch, 1, height, width)
        hole[:, :, 3 * height // 10 : 7 * height // 10, width // 5 : 4 * width // 5] = 1
        hole[:, :, [0, -1], [0, -1]] = float(not central)
        drawn = torch.randn(batch, GENERATORS[preset].latent), torch.randn(batch, 2, height, width)
        x = torch.rand(batch, 3, height, width) * 2 - 1  # before the network, which draws only when first built
        return _network(preset), (x, hole, *drawn)

    pixels = height * width
    scores = (pixels / 64) ** 2 * (preset == "gated")  # its attention compares every patch with every other
    size, memory = batch * (pixels + scores / 200), batch * (BYTES_PER_PIXEL[preset] * pixels + 64 * scores)
    runners = tuple(name for name in EVERY if name != "eager NCHW")  # which is the slower for every preset
    name = f"{preset} {width}x{height} batch {batch}" + ", central hole" * central
    return Work(name, make, runners, preset, size, memory=memory)


def generators(shrink: int = 1) -> list[Work]:
    """List each preset at 512x512 and batch 1, then the rest of `compact`, then the others from the smallest."""
    cells = sorted(
        itertools.product(BYTES_PER_PIXEL, (1, 8), SIZES),
        key=lambda cell: (cell[1:] != (1, SIZES[0]), cell[0] != "compact", cell[1] * cell[2][0] * cell[2][1]),
    )
    works = [generator(preset, batch, height // shrink, width // shrink) for preset, batch, (height, width) in cells]
    central = [generator(preset, 1, 512 // shrink, 512 // shrink, True) for preset in ("compact", "paper")]
    return works[:3] + central + works[3:]
