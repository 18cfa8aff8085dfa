"""Clients that trickle, stop or leave. The deadlines are shortened to fractions of a second."""

import io
import json
import select
import socket
import time
import tracemalloc
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from fill_helpers import Smooth, box, noise
from PIL import Image
from serve_helpers import FORM, PART, file_of, fill, held, refusal, reply_on, request_bytes, sent, serving, until

from fastfill.deploy.server import connection, guard
from fastfill.deploy.server.limits import STRIDE, Limits
from fastfill.inpaint import Inpainter

LARGE, SPECK = noise(1200, 1600, 3), box((1200, 1600), 5, 9, 5, 9)


@pytest.fixture(scope="module")
def client():
    with serving(Inpainter(Smooth()), limits=Limits(queue=4)) as client:
        yield client


@pytest.fixture(scope="module")
def large(client):
    """A request of 6 MB, whose reply is as large."""
    return request_bytes(client, image=file_of(LARGE, "BMP"), mask=SPECK)


def allow(monkeypatch, seconds):
    for module in (connection, guard):
        monkeypatch.setattr(module, "STALL_SECONDS", seconds)


def trickle(link):
    """Send a byte at a time until the server answers or hangs up, and return what it said."""
    with suppress(ConnectionError):
        for _ in range(1000):
            if select.select([link], [], [], 0.02)[0]:
                return link.recv(1000)
            link.sendall(b"a")
        pytest.fail("the server is still listening")
    return b""


def test_trickling_uploads_take_nobodys_place(client, large):
    with ExitStack() as stack:
        for _ in range(32):
            stack.enter_context(sent(client, large[:1000]))
        until(lambda: held(client) == 32)
        assert fill(client).status_code == 200
    until(lambda: held(client) == 0)


def test_uploads_together_have_room_for_a_queue_of_full_requests(large):
    with serving(Inpainter(Smooth()), limits=Limits(megabytes=6, queue=1)) as client, sent(client, large[:-9]):

        def refused():
            with sent(client, large[:1000]) as link:
                return select.select([link], [], [], 0.1)[0] and reply_on(link).status == 503

        until(refused)


def test_trickling_headers_and_uploads_are_ended(client, large, monkeypatch):
    allow(monkeypatch, 0.2)
    with sent(client, large[:1000]) as link:
        assert trickle(link).startswith(b"HTTP/1.1 408")
    for start in (b"GET /", b"GET /health HTTP/1.1\r\nName: "):
        with sent(client, start) as link:
            assert trickle(link) == b""
    with sent(client, b"GET /health HTTP/1.1\r\n\r\n") as link:  # and so are those of a later request
        assert reply_on(link).read()
        link.sendall(b"GET /")
        assert trickle(link) == b""
    with sent(client, b"") as link:
        assert link.recv(1) == b""


def test_endless_headers_are_refused(client):
    with sent(client, b"GET /health HTTP/1.1\r\nName: " + b"a" * connection.MOST_HEADER_BYTES) as link:
        assert reply_on(link).status == 431


def test_pipelined_requests_are_not_queued(client):
    with sent(client, request_bytes(client) * 3) as link:
        reply = reply_on(link)
        assert (reply.status, reply.headers["connection"]) == (200, "close")
        assert Image.open(io.BytesIO(reply.read())).size == (56, 40) and link.recv(1) == b""


def test_among_too_many_silent_clients_the_longest_silent_is_dropped(monkeypatch):
    monkeypatch.setattr(connection, "MOST_AWAITED", 2)
    with serving() as client, sent(client, b"") as first, sent(client, b"") as second:
        assert fill(client).status_code == 200
        assert first.recv(1) == b"" and not select.select([second], [], [], 0)[0]


def test_a_slow_link_works_for_longer_than_any_deadline(client, large, monkeypatch):
    allow(monkeypatch, 1)
    with sent(client, b"") as link:
        for start in range(0, len(large), STRIDE):
            link.sendall(large[start : start + STRIDE])
            time.sleep(0.015)
        reply, parts = reply_on(link), []
        while part := reply.read(STRIDE):
            parts.append(part)
            time.sleep(0.015)
    assert np.array_equal(np.asarray(Image.open(io.BytesIO(b"".join(parts))))[~SPECK], LARGE[~SPECK])


def test_replies_that_are_not_read_take_little_memory_and_no_place(client, large):
    with ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for _ in range(5):
            assert stack.enter_context(sent(client, large)).recv(12) == b"HTTP/1.1 200"
        assert tracemalloc.get_traced_memory()[0] < LARGE.nbytes
        assert (held(client), fill(client).status_code) == (5, 200)
    until(lambda: held(client) == 0)


def test_a_client_that_stops_reading_is_dropped(client, large, monkeypatch):
    allow(monkeypatch, 0.5)
    with sent(client, large) as link:
        assert link.recv(12) == b"HTTP/1.1 200"
        until(lambda: held(client) == 0)


def test_no_client_outlasts_a_stop(large, monkeypatch):
    monkeypatch.setattr(connection, "STOP_SECONDS", 0.1)
    allow(monkeypatch, 600)
    with serving(Inpainter(Smooth())) as client, ExitStack() as stack:
        links = [stack.enter_context(sent(client, data)) for data in (large[:9], large[:1000], large)]
        assert links[-1].recv(12) == b"HTTP/1.1 200"
        client.server.should_exit = True
        until(lambda: not client.server.server_state.connections and not client.server.server_state.tasks)


def test_a_body_cut_short_is_refused(client):
    whole = request_bytes(client, seed=12345)
    body = whole.partition(b"\r\n\r\n")[2]
    form = {"Content-Type": f"multipart/form-data; boundary={body.split()[0][2:].decode()}"}
    for end in (-3, -4, -10, body.rindex(b"345"), body.rindex(b"name="), len(body) // 2, 0):
        assert refusal(client.post("/fill", content=body[:end], headers=form))[0] == 400
    assert refusal(client.post("/fill", content=PART, headers=FORM))[0] == 400
    with sent(client, whole[:-10]) as link:  # shorter than its Content-Length
        link.shutdown(socket.SHUT_WR)
        reply = reply_on(link)
        assert (reply.status, json.load(reply)) == (400, {"detail": "the body was cut short"})
    with sent(client, whole[:-12]) as link:  # the closing boundary may come in pieces
        time.sleep(0.05)
        link.sendall(whole[-12:])
        assert reply_on(link).status == 200
    assert client.post("/fill", content=body[:-2], headers=form).status_code == 200  # and needs no line end
