"""The benchmarks that `bench/gpu.py` runs. Each leaves its row of the table in pytest-benchmark's `extra_info`."""

import os
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fastfill import ops
from fastfill.models.config import GENERATORS
from fastfill.models.generator import Generator
from fastfill.runtime.graphed_generator import GraphedGenerator

REHEARSAL = bool(os.environ.get("FASTFILL_REHEARSAL"))
DEVICE, DTYPE, BATCH, CALLS = ("cpu", torch.float32, 1, 1) if REHEARSAL else ("cuda", torch.float16, 16, 10)
RUNNERS = ["fastfill", "eager", "compile"]
compiled = partial(torch.compile, dynamic=False, backend="eager" if REHEARSAL else "inductor")


def side(pixels):
    return pixels // 16 if REHEARSAL else pixels


def image(channels, pixels, margin=0):
    x = torch.randn(BATCH, side(pixels) + margin, side(pixels) + margin, channels, device=DEVICE, dtype=DTYPE)
    return x.permute(0, 3, 1, 2)


def floats(*shape):
    return torch.randn(shape, device=DEVICE)


def layer(cin, cout, pixels, spatial=False, up=1, down=1):
    noise = floats(BATCH, 1, *[side(pixels) * up // down] * 2)
    op = partial(ops.conv2d, up=up, down=down, weight_gain=(9 * cin) ** -0.5, act=ops.LRELU)
    tensors = {"x": image(cin, pixels), "weight": floats(cout, cin, 3, 3), "bias": floats(cout)}
    if down == 2:
        return op, tensors
    styles = image(cin, pixels) if spatial else floats(BATCH, cin)
    return partial(op, demodulate=True, noise=noise), tensors | {"styles": styles}


def blur():
    taps, noise = torch.tensor([1, 3, 3, 1], device=DEVICE) / 8, floats(BATCH, 1, side(256), side(256))
    op = partial(ops.upfirdn2d, f=taps, padding=1, gain=4, noise=noise, act=ops.LRELU)
    return op, {"x": image(128, 256, margin=1), "bias": floats(128)}


def crop():
    corners = torch.rand(BATCH, 4, device=DEVICE) * 0.4 + torch.tensor([0, 0, 0.6, 0.6], device=DEVICE)
    return partial(ops.crop_resize, boxes=corners * side(512), size=side(224)), {"x": image(3, 512).contiguous()}


# What bounds each case, and how to make it.
CASES = {
    "up-sampling modulated layer, 256 to 128 channels, 128² to 256²": ("flops", partial(layer, 256, 128, 128, up=2)),
    "modulated layer, 256 channels, 128²": ("flops", partial(layer, 256, 256, 128)),
    "spatially modulated layer, 96 channels, 256²": ("flops", partial(layer, 96, 96, 256, spatial=True)),
    "down-sampling layer, 96 to 192 channels, 256² to 128²": ("flops", partial(layer, 96, 192, 256, down=2)),
    "upfirdn2d with its epilogue, 128 channels, 256²": ("bytes", blur),
    "bias_act, 128 channels, 256²": (
        "bytes",
        lambda: (partial(ops.bias_act, act=ops.LRELU), {"x": image(128, 256), "bias": floats(128)}),
    ),
    "object crop, 512² to 224²": ("bytes", crop),
}


def measure(benchmark, work, **row):
    def calls():
        for _ in range(CALLS):
            work()
        if not REHEARSAL:
            torch.cuda.synchronize()

    work()  # tunes or compiles; graphs are recorded in the calls after it, and so count towards the peak
    if not REHEARSAL:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    benchmark.pedantic(calls, rounds=7, warmup_rounds=1)
    benchmark.extra_info.update(row, calls=CALLS, peak=torch.cuda.max_memory_allocated() - before)


def flops(work):
    with ops.use_backend("reference"), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@pytest.fixture
def backend(runner):
    torch.manual_seed(0)
    torch.compiler.reset()
    with ops.use_backend("auto" if runner == "fastfill" else "reference"):
        yield


def test_ceiling_of_a_matrix_product(benchmark):
    a = floats(side(8192), side(8192)).to(DTYPE)
    measure(benchmark, lambda: a @ a, ceiling="flops", flops=2 * len(a) ** 3)


def test_ceiling_of_a_copy(benchmark):
    a, b = image(128, 256), image(128, 256)
    measure(benchmark, lambda: a.copy_(b), ceiling="bytes", bytes=2 * a.nbytes)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("case", CASES, ids=map(str, range(len(CASES))))
@pytest.mark.parametrize("runner", RUNNERS)
def test_op(benchmark, backend, runner, case, backward):
    bound, make = CASES[case]
    op, tensors = make()
    dy = torch.randn_like(op(**tensors))
    inputs = [t.requires_grad_(backward) for t in tensors.values()]

    def work(op):
        y = op(**tensors)
        return torch.autograd.grad(y, inputs, dy) if backward else y

    # The least traffic there could be: each input and result once, and as much again for their gradients.
    amount = flops(lambda: work(op)) if bound == "flops" else sum(t.nbytes for t in (*inputs, dy)) * (1 + backward)
    chosen = compiled(lambda **tensors: op(**tensors)) if runner == "compile" else op
    row = {"case": f"{case}, batch {BATCH}", "passes": "forward and backward" if backward else "forward"}
    measure(benchmark, lambda: work(chosen), **row, runner=runner, **{bound: amount})


@pytest.mark.parametrize("runner", RUNNERS)
@torch.no_grad()
def test_generator(benchmark, backend, runner):
    preset, size = "compact" if REHEARSAL else "paper", side(512)
    generator = Generator(GENERATORS[preset]).to(DEVICE)
    hole, guide = (floats(1, 1, size, size) > 0).float(), floats(1, 3, size, size).abs().clamp(max=2).byte()
    inputs = floats(1, 3, size, size), hole, guide, *generator.sample(1, size, size, torch.Generator(DEVICE))

    def run(*inputs):
        with torch.autocast(DEVICE, torch.float16, not REHEARSAL, cache_enabled=False):
            return generator(*inputs)

    amount = flops(lambda: run(*inputs))
    if runner == "compile":
        run = compiled(run, mode=None if REHEARSAL else "reduce-overhead")
    elif runner == "fastfill" and not REHEARSAL:
        run = GraphedGenerator(generator, torch.device(DEVICE)).on_device
    row = {"case": f"`{preset}` generator, {size}², batch 1", "passes": "forward"}
    measure(benchmark, lambda: run(*inputs), **row, runner=runner, flops=amount)
