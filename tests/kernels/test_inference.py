"""A whole generator on the GPU kernels, and the runtime that replays it."""

import copy
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from gpu_oracle import assert_close, needs_gpu, randoms

from fastfill import ops
from fastfill.models.config import GeneratorConfig
from fastfill.models.generator import Generator
from fastfill.runtime import graphed_generator as graphs
from fastfill.runtime.pytorch import TorchRuntime

CONFIG = GeneratorConfig(16, (8, 12), (4, 4), code=8, latent=4, mapping_layers=1, embedding=3, patch=2, prefill=True)


@pytest.fixture
def generator():
    torch.manual_seed(0)
    generator = Generator(CONFIG)
    for parameter in generator.parameters():  # some start at zero, which would hide their layers
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    return generator


def scene(height=14, width=15, seed=0, guided=True):
    random = torch.Generator().manual_seed(seed)
    image, hole, noise = (torch.rand(1, c, height, width, generator=random) for c in (3, 1, 2))
    guide = torch.randint(3, (1, 3, height, width), generator=random, dtype=torch.uint8) if guided else None
    return [image * 2 - 1, (hole > 0.3).float(), guide, torch.randn(1, CONFIG.latent, generator=random), noise]


@torch.no_grad()
def reference(generator, inputs):
    with ops.use_backend("reference"):
        return generator(*inputs)


def test_a_generator_and_its_gradients(where, force, generator):
    force()
    twin, results = copy.deepcopy(generator).to(where), []
    for network, device, backend in ((twin, where, "fused"), (generator, "cpu", "reference")):
        with ops.use_backend(backend):
            y = network(*(t.to(device) for t in scene()))
            y.square().sum().backward()
        results.append({"image": y, **{name: p.grad for name, p in network.named_parameters()}})
    for name, expected in results[1].items():
        assert_close(results[0][name], expected, torch.float32, name)


@pytest.fixture
def graphed(where, generator, monkeypatch):
    """Without a GPU, a recording only remembers what to run."""
    if where == "cpu":
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)

        def record(run, inputs, stream, pool):
            recording = partial(run)
            recording.graph = SimpleNamespace(pool=object)
            return recording

        monkeypatch.setattr(graphs, "Recording", record)
    with torch.no_grad():
        yield graphs.GraphedGenerator(generator, torch.device(where))


def test_inference_is_in_half_precision(graphed, force, generator):
    force()
    seen = []
    graphed.generator.encoder[0].register_forward_hook(lambda module, args, result: seen.append(result.dtype))
    y = graphed(*scene())
    assert seen == [torch.float16] and y.dtype == torch.float32 and y.is_cpu
    assert_close(y, reference(generator, scene()), torch.float16)


def test_a_model_that_overflows_fp16_runs_in_fp32(graphed, generator):
    for network in (generator, graphed.generator):
        network.decoder[0].to_rgb.weight.mul_(1e7)
    with ops.use_backend("reference"):
        assert_close(graphed(*scene()), reference(generator, scene()), torch.float16)


def test_graphs_are_for_sizes_that_return_and_stay_few(graphed, generator, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    monkeypatch.setattr(graphs, "MAX_SIZES", 4)
    counts = []
    for seed, width in enumerate([8, 8, 9, 8, 9, 10, 10, 9, 8, 11, 12, 12]):
        inputs = scene(8, width, seed, guided=width % 2)
        with ops.use_backend("auto" if graphed.device.type == "cuda" else "reference"):
            assert_close(graphed(*inputs), reference(generator, inputs), torch.bfloat16)
        counts.append(len(graphed._recordings))
    assert counts == [0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 0, 1]


@needs_gpu
def test_a_replay_gives_the_same_fill(card, generator):
    runtime = TorchRuntime(generator, "cuda")
    first, other, again = (runtime(*scene(seed=seed)) for seed in (1, 2, 1))
    assert runtime._graphs._recordings and not card.findings.dropped
    assert torch.equal(first, again) and not torch.equal(first, other)


@needs_gpu
def test_ops_stay_on_the_current_stream_and_never_wait(card):
    """A capture fails on a synchronisation, and misses work on another stream."""
    inputs = [t.cuda().requires_grad_() for t in randoms(x=(2, 16, 9, 9), w=(16, 16, 3, 3), s=(2, 16)).values()]
    boxes = torch.tensor([[1.0, 2, 15, 16]] * 2, device="cuda")

    def step():
        with torch.autocast("cuda", torch.bfloat16), ops.use_backend("fused"):
            y = ops.crop_resize(ops.modulated_conv2d(*inputs, up=2, activate=True), boxes, 8)
            return [y.detach(), *torch.autograd.grad(y.float().square().sum(), inputs)]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    inputs[0].data.neg_()
    graph.replay()
    for actual, expected in zip(replayed, step(), strict=True):
        assert_close(actual, expected, torch.bfloat16)
