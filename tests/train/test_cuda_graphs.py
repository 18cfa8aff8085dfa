"""The order of the recorder's CUDA calls, against stand-ins that only log them."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from fastfill.runtime.cuda_graphs import Recording
from fastfill.train.cluster import Cluster
from fastfill.train.graphed_step import GraphedStep

WARM_UP = ["side waits for main", "enter side", "run", "exit side", "main waits for side"]


def capture(pool):
    return [f"enter capture on side, pool {pool}", "run", f"exit capture on side, pool {pool}"]


@pytest.fixture
def calls(monkeypatch):
    calls = []

    def stream(name):
        return SimpleNamespace(
            name=name, device="cpu", wait_stream=lambda s: calls.append(f"{name} waits for {s.name}")
        )

    @contextmanager
    def block(name):
        calls.append(f"enter {name}")
        yield
        calls.append(f"exit {name}")

    def graph(_, pool, stream, capture_error_mode):
        assert capture_error_mode == "thread_local"
        return block(f"capture on {stream.name}, pool {pool}")

    stand_ins = {
        "Stream": lambda device: stream("side"),
        "current_stream": lambda: stream("main"),
        "stream": lambda stream: block(stream.name),
        "graph": graph,
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: calls.append("replay"), pool=lambda: "shared"),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return calls


def test_inference_warms_up_on_the_captures_stream_and_replays_on_its_own_inputs(calls):
    recording = Recording(lambda x, _: calls.append("run") or x, [torch.zeros(2), None], torch.cuda.Stream(0), None)
    assert recording(torch.ones(2), None).tolist() == [1, 1]
    assert calls == [*WARM_UP[:3], *capture(None), "exit side", "replay"]


def test_a_training_step_runs_once_per_call_and_its_variants_share_inputs_and_memory(calls):
    optimizer, seen = torch.optim.Adam([torch.zeros(1, requires_grad=True)]), []
    graphed = GraphedStep(Cluster(torch.device("cuda")), [optimizer])

    def step(inputs):
        calls.append("run")
        seen.append(inputs[0])

    replayed = [graphed(variant, step, [torch.tensor(i)]) for i, variant in enumerate("aabbaba")]
    assert replayed == [False] * 4 + [True] * 3
    assert calls == [*WARM_UP * 4, *capture(None), "replay", *capture("shared"), "replay", "replay"]
    assert len(set(seen)) == 1 and seen[0] == 6 and optimizer.param_groups[0]["capturable"]


def test_after_a_failed_capture_the_step_runs_eagerly_from_clean_gradients(calls):
    weight, states = torch.zeros(1, requires_grad=True), []
    graphed = GraphedStep(Cluster(torch.device("cuda")), [torch.optim.Adam([weight])])

    def step(_):
        states.append((weight.grad, weight.requires_grad))
        if len(states) == 3:
            weight.requires_grad_(False).grad = torch.ones(1)
            raise RuntimeError("cannot capture")

    with pytest.warns(RuntimeWarning, match="without a CUDA graph: cannot capture"):
        assert not any(graphed("a", step, [torch.zeros(1)]) for _ in range(4))
    assert states == [(None, True)] * 5
