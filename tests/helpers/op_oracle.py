"""Compares an op on its kernels with the reference in double precision, to the second derivative."""

import torch
from hypothesis import strategies as st

from fastfill import ops

MEMORY_FORMATS = st.sampled_from(["contiguous", "channels-last", "sliced"])
CHANNELS = st.sampled_from([1, 2, 3, 7, 8, 16, 17, 24, 33, 48])
ACTIVATIONS = st.sampled_from([ops.LINEAR, ops.LRELU, ops.RELU, ops.Activation(0.1, 0.7, 0.8)])
TERMS = st.sets(st.sampled_from(["noise", "bias", "add", "skip"]))


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(shape) % 2**32 + random.calls()))


def restart():
    """Make the tensors of an example independent of the examples before it."""
    random.calls = iter(range(10**9)).__next__


restart()


def in_format(t, memory_format):
    if t.ndim != 4 or memory_format == "contiguous":
        return t
    if memory_format == "channels-last":
        return t.contiguous(memory_format=torch.channels_last)
    wider = torch.nn.functional.pad(t, [1, 2, 1, 1, 2, 1], value=torch.nan).contiguous(
        memory_format=torch.channels_last
    )
    return wider[:, 2:-1, 1:-1, 1:-2]


def terms_for(names, shape):
    n, c, h, w = shape
    shapes = {"noise": (n, 1, h, w), "bias": (c,), "add": shape, "skip": shape}
    return {name: random(*shapes[name]) for name in sorted(names)}


def derivatives(op, tensors):
    """Return the result, its gradients, and the gradients of a function of those."""
    restart()
    inputs = list(tensors.values())
    y = op(**tensors)
    dy = random(*y.shape).to(y).requires_grad_()
    plain = torch.autograd.grad(y, inputs, dy, retain_graph=True)
    first = torch.autograd.grad(y, inputs, dy, create_graph=True)
    penalty = sum((g * random(*g.shape).to(g)).sum() for g in first)
    second = torch.autograd.grad(penalty, [*inputs, dy], materialize_grads=True)
    with torch.no_grad():
        inference = op(**tensors)
    orders = {"gradient": plain, "differentiable gradient": first, "second derivative": second}
    named = {
        f"{order} of {name}": g for order, gs in orders.items() for name, g in zip([*tensors, "dy"], gs, strict=False)
    }
    return {"result": y, "result without gradients": inference, **named}


def assert_near(actual, expected, name="result", tolerance=5e-5):
    assert actual.shape == expected.shape, name
    if expected.numel():
        error = (actual.detach().cpu().double() - expected.detach()).abs().max()
        assert error <= tolerance * max(expected.abs().max(), 1), f"{name} is off by {error:.2g}"


def assert_matches(op, tensors, device, memory_format="channels-last", tolerance=5e-5):
    with ops.use_backend("reference"):
        expected = derivatives(op, {name: t.double().requires_grad_() for name, t in tensors.items()})
    with ops.use_backend("fused"):
        given = {name: in_format(t.to(device), memory_format).detach().requires_grad_() for name, t in tensors.items()}
        actual = derivatives(op, given)
    for name in expected:
        assert_near(actual[name], expected[name], name, tolerance)
