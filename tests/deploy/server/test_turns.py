"""A small request beside large ones, and work whose client has left."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from fill_helpers import Smooth, small_model
from serve_helpers import HOLE, PHOTO, Gated, fill, held, picture_in, post, request_bytes, sent, serving, until

from fastfill.deploy.server import handlers
from fastfill.deploy.server.limits import Limits
from fastfill.inpaint import Inpainter

GRID = np.zeros((1100, 1100), bool)
GRID[20::100, 20::100] = True
LARGE = {"image": np.zeros(GRID.shape, np.uint8), "mask": GRID}  # a window for each of its 121 specks


class Slow(Smooth):
    def __call__(self, *inputs):
        time.sleep(0.05)
        return super().__call__(*inputs)


@pytest.mark.parametrize("auto", [False, True])
def test_a_small_request_passes_a_large_one_which_stops_once_its_client_has_left(auto):
    runtime = Slow()
    with serving(Inpainter(runtime)) as client:
        runtime.calls.clear()
        with sent(client, request_bytes(client, **LARGE, auto=auto)):
            until(lambda: runtime.calls)
            assert np.array_equal(picture_in(fill(client)), Inpainter(Smooth()).fill(PHOTO, HOLE))
        until(lambda: held(client) == 0)
        assert len(runtime.calls) < GRID.sum()


@pytest.mark.parametrize("stage", ["decode_photo", "encode"])
def test_large_requests_are_few_at_a_time_and_hold_up_no_small_one(monkeypatch, stage):
    inside, go_on, original = [], threading.Event(), getattr(handlers, stage)

    def stuck(first, *rest):
        result = original(first, *rest)
        if (first if stage == "encode" else result).pixels.shape[:2] == GRID.shape:
            inside.append(stage)
            assert go_on.wait(30)
        return result

    monkeypatch.setattr(handlers, stage, stuck)
    with serving(limits=Limits(queue=4)) as client, ThreadPoolExecutor(5) as clients:
        large = [clients.submit(post, client, "/preview", image=LARGE["image"]) for _ in range(5)]
        until(lambda: len(inside) == 2 and any(each.done() for each in large))
        assert np.array_equal(picture_in(fill(client)), small_model().fill(PHOTO, HOLE))
        assert len(inside) == 2
        go_on.set()
        assert sorted(each.result().status_code for each in large) == [200] * 4 + [503]


def test_lone_requests_share_one_thread_and_those_of_a_crowd_end():
    threads = []

    class Noting(Gated):
        def __call__(self, *inputs):
            threads.append(threading.current_thread())
            return super().__call__(*inputs)

    runtime = Noting()
    with serving(Inpainter(runtime)) as client, ExitStack() as stack:
        runtime.shut()
        links = [stack.enter_context(sent(client)) for _ in range(6)]
        until(lambda: held(client) == 6 and runtime.entered.is_set())
        runtime.gate.set()
        assert all(link.recv(12) == b"HTTP/1.1 200" for link in links)
        assert [fill(client).status_code for _ in range(3)] == [200] * 3
        assert set(threads[-3:]) == {threads[0]}  # the one that was warmed up
        until(lambda: {each for each in threads if each.is_alive()} == {threads[0]})
