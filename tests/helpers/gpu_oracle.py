"""Compares the GPU kernels with the reference in double precision on the CPU, in each floating-point type."""

import pytest
import torch

from fastfill import ops

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TOLERANCE = {torch.float32: 5e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}
DTYPES = [pytest.param(dtype, id=str(dtype).removeprefix("torch.")) for dtype in TOLERANCE]
# Triton's interpreter has no bf16 arithmetic.
TRITON_DTYPES = [*DTYPES[:2], pytest.param(torch.bfloat16, id="bfloat16", marks=needs_gpu)]


def randoms(**shapes):
    """Return random values that every type holds exactly."""
    generator = torch.Generator().manual_seed(0)
    return {name: (torch.randn(shape, generator=generator) * 32).round() / 32 for name, shape in shapes.items()}


def among_nans(t, margin=8):
    """Return `t` as a slice of the channels and images of a larger tensor; a margin of 8 keeps it aligned."""
    if t.ndim != 4:
        return t
    whole = torch.nn.functional.pad(t, [0, 0, 0, 0, margin, margin, 1, 1], value=torch.nan)
    return whole.contiguous(memory_format=torch.channels_last)[1:-1, margin:-margin]


def assert_close(actual, expected, dtype, name="result"):
    assert actual.shape == expected.shape, name
    error = (actual.detach().cpu().double() - expected.detach().cpu()).abs().max()
    assert error <= TOLERANCE[dtype] * max(expected.abs().max(), 1), f"{name} is off by {error:.2g}"


def _orders(op, tensors, order):
    y = op(**tensors)
    results, dy = {"result": y}, randoms(dy=y.shape)["dy"].to(y).requires_grad_()
    if order > 0:
        first = torch.autograd.grad(y, list(tensors.values()), dy, create_graph=order > 1)
        results |= {f"gradient of {name}": g for name, g in zip(tensors, first, strict=True)}
    if order > 1:
        penalty = sum((g.double() * randoms(w=g.shape)["w"].to(g.device)).sum() for g in first)
        second = torch.autograd.grad(penalty, [*tensors.values(), dy], materialize_grads=True)
        results |= {f"second derivative of {name}": g for name, g in zip([*tensors, "dy"], second, strict=True)}
    return results


def assert_matches(op, tensors, device, dtype, order=1, arrange=among_nans):
    """Compare up to derivatives of `order`. Images take `dtype`, and smaller tensors stay fp32, as under autocast."""
    with ops.use_backend("reference"):
        expected = _orders(op, {name: t.double().requires_grad_(order > 0) for name, t in tensors.items()}, order)
    given = {
        name: arrange(t.to(device, dtype if t.ndim == 4 and name != "weight" else None))
        .detach()
        .requires_grad_(order > 0)
        for name, t in tensors.items()
    }
    with ops.use_backend("fused"):
        actual = _orders(op, given, order)
    assert actual["result"].dtype == dtype
    for name in expected:
        assert_close(actual[name], expected[name], dtype, name)
