"""Wrong arguments, the choice of backend, and PyTorch's own machinery."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from op_oracle import assert_near, random
from torch.utils.dlpack import to_dlpack

from fastfill import _cpu, ops
from fastfill.kernels.arguments import NO_EPILOGUE, Epilogue, Geometry, Resampling, Weights
from fastfill.ops import cpu
from fastfill.ops.conv import convolve
from fastfill.ops.pointwise import pointwise
from fastfill.ops.primitive import flatten
from fastfill.ops.upfirdn import upfirdn

X, W, S, TAPS = random(2, 4, 6, 6), random(5, 4, 3, 3), random(2, 4), torch.ones(4)
LAYER = Weights(W, 1.0, W[:, 0, 0, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.modulated_conv2d(X[0], W, S), ValueError, "four dimensions"),
        (lambda: ops.modulated_conv2d(X.long(), W, S), TypeError, "floating-point"),
        (lambda: ops.modulated_conv2d(X, W.double(), S), TypeError, "weight must be"),
        (lambda: ops.modulated_conv2d(X, W[:, :3], S), ValueError, r"weight must be \[out, 4"),
        (lambda: ops.modulated_conv2d(X, W, S[:, :3]), ValueError, "styles must be"),
        (lambda: ops.modulated_conv2d(X, W, S, up=3), ValueError, "up and down"),
        (lambda: ops.modulated_conv2d(X, W, S, bias=torch.ones(4)), ValueError, "bias must be"),
        (lambda: ops.modulated_conv2d(X, W, S, up=2, noise=torch.ones(6, 6)), ValueError, r"noise must be \[12, 12"),
        (lambda: ops.modulated_conv2d(X, W.to("meta"), S), ValueError, "weight is on meta"),
        (lambda: ops.upfirdn2d(X, TAPS, up=0), ValueError, "up must be"),
        (lambda: ops.upfirdn2d(X, TAPS, padding=-2), ValueError, "does not fit"),
        (lambda: ops.upfirdn2d(X, TAPS, padding=[1, 2, 3]), ValueError, "padding must be"),
        (lambda: ops.upfirdn2d(X, W[0]), ValueError, "1-D or 2-D"),
        (lambda: ops.crop_resize(X, torch.ones(1, 4)), ValueError, "boxes must be"),
        (lambda: ops.irfft2(X, 6), ValueError, "needs a spectrum"),
        (lambda: ops.cat([X, X[:1]]), ValueError, "only in channels"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: cpu.pointwise(X.double(), NO_EPILOGUE),
        lambda: cpu.pointwise(X, Epilogue(scale=X[:, :3])),
        lambda: cpu.pixel_dot(X, X[:1]),
        lambda: cpu.join(X, X[:, :, 1:]),
        lambda: cpu.convolve(X, W, None, Geometry((9, 9), padding=1), 1.0, NO_EPILOGUE),
        lambda: cpu.convolve(X, W, None, Geometry((6, 6), padding=1, transposed=True), 1.0, NO_EPILOGUE),
        lambda: cpu.convolve(X, W, None, Geometry((6, 6), stride=0, padding=1), 1.0, NO_EPILOGUE),
        lambda: cpu.weight_grad(X, X, None, None, 3, Geometry((6, 6)), 1.0),
        lambda: cpu.upfirdn(X, TAPS, Resampling(up=(2**30, 1)), NO_EPILOGUE),
        lambda: cpu.linear(S, S.T, 1.0, TAPS, 1.0, ops.LINEAR),
        lambda: cpu.convolve_centred(X, LAYER, W, 1.0, ops.LINEAR),
        lambda: cpu.convolve_pair(X, LAYER, X[:1], LAYER, None, ops.LINEAR),
        lambda: cpu.prefill(X[:, :3], X[:, :1], 2),
        lambda: cpu.composite(X[:, :3], X[:, :1], X[:, :3], None, X[:, :3, 1:], 1, 0, 0),
        lambda: cpu.synthesise(X, 3, 1.0),
        lambda: cpu.crop(X, torch.ones(2, 3), 8),
        lambda: _cpu.pixel_dot(to_dlpack(X), None),
        lambda: _cpu.pixel_dot(to_dlpack(X), X.data_ptr()),
    ],
)
def test_the_extension_checks_for_itself(call):
    with pytest.raises((TypeError, ValueError)) as refusal:
        call()
    assert "positional argument" not in str(refusal.value)  # the call got as far as the extension


def test_fused_raises_where_auto_falls_back():
    assert ops.conv2d(X.double(), W.double()).dtype == torch.float64
    with ops.use_backend("fused"), pytest.raises(RuntimeError, match="no fused kernel"):
        ops.conv2d(X.double(), W.double())


def test_without_the_extension_there_is_one_notice_and_no_gpu_kernel_loads():
    code = (
        "import sys; sys.modules['fastfill._cpu'] = None\n"
        "import torch; from fastfill import ops\n"
        "print([ops.upsample2d(torch.ones(1, 1, 4, 4))[0, 0, 3, 3].item() for _ in range(2)])\n"
        "print({'triton', 'fastfill._cuda'} & set(sys.modules))"
    )
    environment = {**os.environ, "FASTFILL_BACKEND": "auto"}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment, check=True)
    assert result.stdout.splitlines() == ["[1.0, 1.0]", "set()"]
    assert result.stderr.count("Warning: fastfill is running on plain PyTorch") == 1


def test_packed_weights_go_with_their_weight():
    gc.collect()
    before, weight = len(cpu._packed), W.clone()
    ops.conv2d(X, weight)
    assert len(cpu._packed) == before + 1
    del weight
    assert len(cpu._packed) == before


def test_results_are_ordinary_tensors():
    x = X.clone().requires_grad_()
    with torch.inference_mode():
        expected = ops.conv2d(X, W.clone())
    y = ops.conv2d(x, W).mul_(2)
    y.sum().backward()
    assert_near(y, 2 * expected.clone())
    assert_near(x.grad, torch.nn.grad.conv2d_input(X.shape, W, torch.full(y.shape, 2.0), padding=1))


def test_compiles_as_one_graph(device):
    def layers(x, weight, styles):
        y = ops.modulated_conv2d(x, weight, styles, up=2, activate=True)
        y = ops.bias_act(ops.downsample2d(y), act=ops.RELU, skip=ops.conv2d(x, weight))
        return ops.irfft2(ops.rfft2(y), 6).square().sum()

    inputs = [t.to(device).clone().requires_grad_() for t in (X, W, S)]
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(*(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, layers)), strict=True):
        assert_near(actual, expected.cpu())


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (pointwise, ()),
        (upfirdn, (TAPS, Resampling(pad=(1, 2, 2, 1), gain=0.5))),
        (convolve, (W[:4], S[:, :, None, None], Geometry((6, 6), padding=1), 0.3)),
    ],
    ids=["pointwise", "upfirdn", "convolve"],
)
def test_the_flat_op_that_compiles_is_registered_correctly(op, args):
    channels = S[:, :, None, None]
    epilogue = Epilogue(channels.exp(), X[:, :1], channels, X, act=ops.LRELU)
    flat = [a.clone().requires_grad_(a is not TAPS) if torch.is_tensor(a) else a for a in flatten([X, *args, epilogue])]
    assert_near(op.op(*flat), op.reference(X, *args, epilogue))
    torch.library.opcheck(op.op, flat)
