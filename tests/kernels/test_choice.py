"""Checking, timing and remembering kernels."""

import errno
import warnings
from unittest import mock

import pytest
import torch
from gpu_oracle import TRITON_DTYPES, assert_close, randoms

from fastfill import ops
from fastfill.ops.gpu.choice import REFERENCE, Candidates, Choice
from fastfill.ops.pointwise import pixel_dot
from fastfill.ops.table import KERNELS

CHOICES = [kernel for _, kernel in KERNELS.values() if isinstance(kernel, Choice)]


class Spy:
    def __init__(self, milliseconds, change=lambda result: result):
        self.milliseconds, self.change, self.calls = milliseconds, change, 0

    def __call__(self, a, b):
        self.calls += 1
        return self.change(pixel_dot.reference(a, b))


def fail(error):
    def change(result):
        raise error

    return change


@pytest.fixture
def choose(where, new_card):
    """A choice among spies in a new process, where the reference takes 10 ms. It is called with the sides of ones."""

    def start(**spies):
        card, choice = new_card(), Choice(pixel_dot, Candidates(spies))
        card.milliseconds = lambda work: getattr(work.func, "milliseconds", 10)

        def run(height=4, width=4, channels=8):
            x = torch.ones(1, channels, height, width, device=where)
            assert choice(x, x).flatten().tolist() == [height * width] * channels

        run.card = card
        return run

    return start


def test_the_fastest_is_kept_across_sizes_and_processes(choose):
    slow, fast = Spy(2), Spy(1)
    run = choose(slow=slow, fast=fast)
    for sides in [(50, 50), (64, 48), (41, 97), (90, 90)]:
        run(*sides)
    choose(slow=slow, fast=fast)(60, 70)
    assert (slow.calls, fast.calls) == (1, 6)
    run(200, 200)
    run(50, 50, channels=16)
    assert slow.calls == 3


def test_a_kernel_slower_than_pytorch_runs_only_when_required(choose):
    run = choose(slow=(slow := Spy(20)))
    run()
    assert slow.calls == 1
    with ops.use_backend("fused"):
        run()
    assert slow.calls == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda result: result * 1.02, "2.0% away"),
        (torch.abs, "away"),  # right on the real input
        (lambda result: result * torch.nan, "nan"),
        (lambda result: result[:, :1], r"is \[1, 1, 1, 1\]"),
        (fail(RuntimeError("CUDA error: an illegal memory access was encountered")), "illegal memory access"),
    ],
)
def test_a_bad_kernel_is_dropped_and_reported_once(choose, change, cause):
    spies = {"bad": Spy(1, change), "good": Spy(2)}
    run = choose(**spies)
    with pytest.warns(RuntimeWarning, match=f"pixel_dot on bad .*{cause}") as caught:
        run(), run(), run(40, 40)
        choose(**spies)(channels=3)
    assert len(caught) == 1 and spies["bad"].calls == 1
    assert list(run.card.findings.dropped) == ["pixel_dot on bad"]


def test_a_winner_that_later_fails_gives_way(choose):
    run = choose(only=(only := Spy(1)))
    run()
    only.change = fail(OverflowError())
    run()
    assert not run.card.findings.dropped
    only.change = fail(RuntimeError("too many resources"))
    with pytest.warns(RuntimeWarning, match="too many resources"):
        run()
    with ops.use_backend("fused"), pytest.raises(RuntimeError, match="no GPU kernel"):
        run()


STALE = OSError(errno.ESTALE, "Stale file handle")


@pytest.mark.filterwarnings("ignore:fastfill will not run")
@pytest.mark.parametrize("error", [STALE, RuntimeError("launch failed"), torch.OutOfMemoryError(), OverflowError()])
def test_an_error_in_a_trial_costs_a_kernel_only_that_process(choose, error):
    spies = {"slow": Spy(2), "fast": Spy(1, fail(error))}
    run = choose(**spies)
    run(), run(40, 40)
    calls = spies["fast"].calls
    run(), run(40, 40)
    assert spies["fast"].calls == calls
    spies["fast"].change = torch.clone
    run = choose(**spies)
    run(), run(40, 40)
    assert list(run.card.findings.rankings.values()) == [["fast", "slow", REFERENCE]] * 2
    calls = spies["slow"].calls
    choose(**spies)()
    assert spies["slow"].calls == calls


def test_an_error_of_a_ranked_kernel_costs_it_only_that_process(choose):
    run = choose(only=(only := Spy(1)))
    run()
    only.change = fail(STALE)
    with pytest.warns(RuntimeWarning, match="in this process .*Stale file handle"):
        run()
    only.change, only.calls = torch.clone, 0
    choose(only=only)()
    assert only.calls == 1


@pytest.mark.filterwarnings("ignore:fastfill will not run")
def test_a_lasting_error_costs_each_process_one_try_and_no_disk_space(choose):
    broken, files = Spy(1, fail(RuntimeError("no C compiler"))), set()
    for _ in range(3):
        run = choose(broken=broken, good=Spy(2))
        run(), run(40, 40), run(channels=3)
        files.add(run.card.findings.path.read_bytes())
    assert broken.calls == 3 and len(files) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="the card is a stand-in")
def test_a_card_below_ampere_tries_no_triton_or_cuda_kernel(where, new_card, monkeypatch, caplog):
    card, spies = new_card((7, 5)), []
    for choice in CHOICES:
        for name in choice.kernels.keys() - {"cuDNN", REFERENCE}:
            spies.append(mock.Mock())
            monkeypatch.setitem(choice.kernels, name, spies[-1])
    tensors = randoms(x=(1, 8, 5, 4), weight=(8, 8, 3, 3), styles=(1, 8))
    inputs = [t.requires_grad_() for t in tensors.values()]
    result = ops.modulated_conv2d(*inputs, up=2, activate=True)
    result.sum().backward()
    with ops.use_backend("reference"):
        assert_close(result, ops.modulated_conv2d(*inputs, up=2, activate=True), torch.float32)
    assert ["cuDNN"] in card.findings.rankings.values()
    assert not any(spy.called for spy in spies) and not card.findings.dropped and "compiling" not in caplog.text


def test_lack_of_memory_is_not_held_against_a_kernel(choose):
    run = choose(only=(only := Spy(1, fail(torch.OutOfMemoryError()))))
    run()
    only.change = torch.clone
    run()
    assert list(run.card.findings.rankings.values()) == [["only", REFERENCE]]


def test_an_unchecked_kernel_is_never_captured(choose):
    run = choose(only=(only := Spy(1)))
    run.card.capturing = lambda: True
    run()
    assert only.calls == 0 and not run.card.findings.rankings


def test_a_damaged_or_unwritable_cache_costs_only_a_trial(choose):
    run = choose(only=(only := Spy(1)))
    run.card.findings.path.write_bytes(b'\xff\n3\n["cut sh')
    choose(only=only)()
    choose(only=only)()
    assert only.calls == 3
    run = choose(only=only)
    run.card.findings.path /= "below a file"
    run(9, 9), run(9, 9)
    assert only.calls == 6


@pytest.mark.parametrize("dtype", TRITON_DTYPES)
def test_every_real_kernel_passes_its_trial(where, card, dtype):
    tensors = randoms(x=(3, 8, 5, 4), weight=(8, 8, 3, 3), styles=(3, 8), noise=(10, 8), bias=(8,))
    x, weight, styles, noise, bias = (t.to(where).requires_grad_() for t in tensors.values())
    state = torch.get_rng_state()
    with warnings.catch_warnings(), ops.use_backend("fused"):
        warnings.filterwarnings("error", "fastfill")
        y = ops.conv2d(x.to(dtype), weight, styles=styles, demodulate=True, act=ops.Activation(0.2, 1, 0.3))
        y = ops.modulated_conv2d(y, weight, styles, up=2, noise=noise, bias=bias, activate=True)
        ops.crop_resize(y, torch.tensor([[1, 1, 7, 9]] * 3), 5).sum().backward()
        ops.modulated_conv2d(x.detach().to(dtype), weight.detach(), styles.detach())
    assert {key.split()[0] for key in card.findings.rankings} == {choice.op.name for choice in CHOICES}
    assert all(len(ranking) > 1 for ranking in card.findings.rankings.values())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("cropped", [False, True])
def test_compiles_as_one_graph_under_autocast(where, card, cropped):
    def layers(x, weight, styles):
        with torch.autocast(where, torch.float16):
            y = ops.modulated_conv2d(x, weight, styles, up=2)
            other = ops.crop_resize(y, boxes, 4) if cropped else x.half()
            return ops.cat([ops.downsample2d(y), other]).float().square().mean()

    inputs = [t.to(where).requires_grad_() for t in randoms(x=(1, 8, 4, 4), w=(8, 8, 3, 3), s=(1, 8)).values()]
    boxes = torch.tensor([[1.0, 0, 7, 6]], device=where)
    compiled = torch.compile(layers, fullgraph=True, backend="inductor" if where == "cuda" else "aot_eager")
    for actual, expected in zip(
        *(torch.autograd.grad(99 * f(*inputs), inputs) for f in (compiled, layers)), strict=True
    ):
        assert_close(actual, expected, torch.float16)
    assert not card.findings.dropped
