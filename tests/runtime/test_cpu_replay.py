import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fill_helpers import small_config
from op_oracle import assert_near

from fastfill import ops
from fastfill.models.config import GatedConfig
from fastfill.models.gated import GatedGenerator
from fastfill.models.generator import Generator
from fastfill.runtime import cpu_replay
from fastfill.runtime.pytorch import TorchRuntime

NETWORKS = {
    "paper": lambda: Generator(small_config()),
    "compact": lambda: Generator(small_config(patch=2, prefill=True)),
    "gated": lambda: GatedGenerator(GatedConfig(width=2)),
}


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_a_tape_gives_the_networks_result_for_new_inputs_and_new_weights(name, backend):
    torch.manual_seed(0)
    network, calls = NETWORKS[name](), []
    runtime = TorchRuntime(network, "cpu")
    network.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(cpu_replay.RECORDED_CALL + 2):
        for weight in network.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        guide = torch.randint(3, (2, 3, 21, 34), dtype=torch.uint8)
        drawn = network.sample(2, 21, 34, torch.default_generator)
        inputs = torch.randn(2, 3, 21, 34), (torch.rand(2, 1, 21, 34) < 0.1).float(), guide, *drawn
        with ops.use_backend(backend):
            assert torch.equal(runtime(*inputs), network.forward(*inputs))
    assert len(calls) == cpu_replay.RECORDED_CALL + 2 * (backend == "reference")


@torch.no_grad()
def test_holes_that_move_about_are_each_filled():
    torch.manual_seed(0)
    network = NETWORKS["compact"]()
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    runtime, drawn = TorchRuntime(network, "cpu"), network.sample(2, 100, 70, torch.default_generator)
    for y, x in [(3, 3), (9, 20), (31, 31), (0, 0), (20, 5), (99, 69), (40, 33)]:
        image, hole = torch.randn(2, 3, 100, 70), torch.zeros(2, 1, 100, 70)
        hole[0, 0, y, x] = hole[1, 0, y // 2, x] = 1
        assert_near(runtime(image, hole, None, *drawn), network(image, hole, None, *drawn))
    assert runtime._run._tapes.cache_info().currsize == 1


def test_a_tape_tells_equal_inputs_apart_and_frees_what_is_spent():
    made = []

    def watch(x):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(watch, (x,), x)
        assert all(each() is None for each in made[:-1])
        y = x + 1
        made.append(weakref.ref(y.untyped_storage()))
        return y

    tape, one = cpu_replay.Tape(), torch.ones(2)
    assert tape.record(lambda a, b: torch.cat([watch(watch(watch(a))), b]), [one, one]).tolist() == [4, 4, 1, 1]
    assert tape(0 * one, 7 * one).tolist() == [3, 3, 7, 7]


def test_a_tape_follows_views_and_writes_in_place():
    def run(a, b):
        y = ops.bias_act(a[:, 1:, ::2], add=b[:, :2, ::2]) * 2
        y[:, 1:].add_(b[:, 2:, ::2])
        y[0, 0, 0] = a[0, 0, 1]
        return ops.bias_act(y, act=ops.RELU).flatten()[3:]

    tape, both = cpu_replay.Tape(), torch.randn(1, 4, 5, 6)
    tape.record(run, [both[:, :3], both[:, 1:]])
    a, b = torch.randn(2, 1, 4, 5, 6)[:, :, :3]
    assert torch.equal(tape(a, b), run(a, b))


@torch.no_grad()
def test_a_weight_that_moves_is_followed_and_threads_share_a_tape():
    weight, images = torch.nn.Parameter(torch.randn(4, 3, 3, 3)), list(torch.randn(12, 1, 3, 20, 20))
    taped = cpu_replay.Taped(lambda x: ops.conv2d(x.sin(), weight[1:]))
    for x in images:
        weight.data = torch.randn_like(weight)
        assert_near(taped(x), torch.conv2d(x.sin(), weight[1:], padding=1))
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(images, pool.map(torch.no_grad()(taped.__call__), images), strict=True):
            assert_near(y, torch.conv2d(x.sin(), weight[1:], padding=1))


def test_a_tape_is_not_replayed_under_autocast():
    def run(x):
        return ops.bias_act((x @ x).float(), act=ops.RELU)

    taped, x = cpu_replay.Taped(run), torch.randn(1, 2, 40, 40)
    for casting in [False] * (cpu_replay.RECORDED_CALL + 1) + [True] * (cpu_replay.RECORDED_CALL + 1) + [False]:
        with torch.autocast("cpu", enabled=casting):
            assert torch.equal(taped(x), run(x))


def test_sizes_that_do_not_come_again_take_no_more_and_more_memory():
    taped = cpu_replay.Taped(torch.neg)
    for size in range(2 * cpu_replay.MAX_TAPES):
        for _ in range(cpu_replay.RECORDED_CALL):
            assert taped(torch.ones(size)).sum() == -size
    assert taped._tapes.cache_info().currsize == cpu_replay.MAX_TAPES
