"""Each CPU op beside its peers."""

from functools import cache

import peers
import pytest
import torch
import torch.utils.mkldnn
from torch import nn

from fastfill import ops

# Batch, channels in and out, height, width. The last four are in no preset.
CONVOLUTIONS = [
    (1, 32, 32, 256, 256),
    (1, 48, 48, 512, 512),
    (1, 96, 96, 256, 256),
    (1, 192, 192, 128, 128),
    (1, 384, 384, 64, 64),
    (1, 64, 64, 512, 512),
    (1, 512, 512, 64, 64),
    (4, 128, 128, 64, 64),
    (2, 80, 112, 150, 97),
]
BACKENDS = {"fastfill": "fused", "eager": "reference", "eager NCHW": "reference"}


def image(shape, runner="fastfill"):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return x if "NCHW" in runner else x.contiguous(memory_format=torch.channels_last)


class Layer(nn.Module):
    def __init__(self, cin, cout):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(cout, cin, 3, 3)), nn.Parameter(torch.randn(cout))

    def forward(self, x, styles):
        return ops.modulated_conv2d(x, self.weight, styles, bias=self.bias, activate=True)


@cache
def layer(n, cin, cout, *_):
    return Layer(cin, cout), torch.rand(n, cin) + 0.5


@cache
def exported(shape):
    module, styles = layer(*shape)
    return peers.export(module, (image((*shape[:2], *shape[3:]), "NCHW"), styles))


@pytest.mark.parametrize("runner", ["fastfill", "bare oneDNN", "ONNX Runtime", "OpenVINO", "eager"])
@pytest.mark.parametrize("shape", CONVOLUTIONS, ids=str)
def test_modulated_convolution(timed, shape, runner):
    (module, styles), x = layer(*shape), image((*shape[:2], *shape[3:]))
    table = "3x3 modulated convolution"
    if runner == "bare oneDNN":  # the convolution alone, with its weights already packed
        plain = torch.utils.mkldnn.to_mkldnn(nn.Conv2d(*shape[1:3], 3, padding=1, bias=False).eval())
        blocked = x.to_mkldnn()
        if shape[1] == shape[2]:
            blocked = plain(blocked).detach()  # in the layout that oneDNN prefers
        assert timed(table, peers.on("reference", plain, blocked)).shape[1] == shape[2]
        return
    if runner == "ONNX Runtime":
        run = peers.onnx_runtime(exported(shape), (x, styles))
    elif runner == "OpenVINO":
        run = peers.openvino(exported(shape), (x, styles))
    else:
        run = peers.on(BACKENDS[runner], module, x, styles)
    peers.check(timed(table, run), peers.on("reference", module, x, styles)())


@pytest.mark.parametrize("runner", BACKENDS)
@pytest.mark.parametrize("shape", CONVOLUTIONS, ids=str)
def test_convolution_forward_and_backward(timed, shape, runner):
    module, styles = layer(*shape)
    inputs = image((*shape[:2], *shape[3:]), runner).requires_grad_(), styles.clone().requires_grad_()
    dy = image((shape[0], *shape[2:]), runner)

    def step():
        module.weight.data.neg_()  # as after an optimiser's step, the weights must be packed again
        return torch.autograd.grad(module(*inputs), [*inputs, *module.parameters()], dy)

    gradients = timed("the same, forward and backward", peers.on(BACKENDS[runner], step, grad=True))
    assert all(g.isfinite().all() for g in gradients)


RESAMPLING = {"up": (2, 1, [2, 1, 2, 1]), "down": (1, 2, 1), "blur": (1, 1, 1)}


@pytest.mark.parametrize("runner", ["fastfill", "eager", "(copy)"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("kind", RESAMPLING)
@pytest.mark.parametrize("shape", [(1, 64, 256, 256), (4, 40, 131, 97)], ids=str)
def test_upfirdn2d(timed, shape, kind, layout, runner):
    arguments = image(shape, layout), torch.tensor([1, 3, 3, 1]) / 8, *RESAMPLING[kind]
    expected = peers.on("reference", ops.upfirdn2d, *arguments)()
    if runner == "(copy)":  # of as many bytes as the op reads and writes, into memory that is already mapped
        source, target = torch.ones(2, (arguments[0].numel() + expected.numel()) // 2)
        assert timed("upfirdn2d", lambda: target.copy_(source)) is target
    else:
        peers.check(timed("upfirdn2d", peers.on(BACKENDS[runner], ops.upfirdn2d, *arguments)), expected)


@pytest.mark.parametrize("runner", ["fastfill", "eager NCHW", "eager"])
@pytest.mark.parametrize(("shape", "size"), [((4, 3, 512, 512), 224), ((8, 3, 128, 128), 56)], ids=str)
def test_object_crop_forward_and_backward(timed, shape, size, runner):
    x = image(shape, "NCHW" if runner == "fastfill" else runner).requires_grad_()
    boxes = torch.tensor([[0.1, 0.2, 0.4, 0.9], [0.0, 0.0, 1.0, 1.0]]).repeat(shape[0] // 2, 1) * shape[2]
    dy = image((*shape[:2], size, size), "NCHW")

    def step():
        return torch.autograd.grad(ops.crop_resize(x, boxes, size), x, dy)[0]

    actual = timed("object crop, forward and backward", peers.on(BACKENDS[runner], step, grad=True))
    peers.check(actual, peers.on("reference", step, grad=True)())
