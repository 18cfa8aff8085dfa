import select
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
import uvicorn
from fill_helpers import noise, small_model
from PIL import Image
from serve_helpers import (
    FORM,
    HOLE,
    PART,
    PHOTO,
    Gated,
    RedCars,
    connection,
    file_of,
    fill,
    held,
    picture_in,
    post,
    refusal,
    reply_on,
    sent,
    serving,
    until,
)

from fastfill.deploy.server.limits import Limits
from fastfill.errors import InputError
from fastfill.inpaint import Inpainter


@pytest.fixture(scope="module")
def client():
    with serving(limits=Limits(megabytes=0.1), hosts=["Studio.example:8000"], workers=2) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "studio.example"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "other.example", "Origin": "http://other.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_other_sites_can_neither_use_nor_read_the_server(client, headers, status):
    for reply in (fill(client, headers), client.get("/health", headers=headers)):
        assert reply.status_code == status and "access-control-allow-origin" not in reply.headers


def test_a_link_from_another_site_opens_the_page_but_its_form_is_refused(client):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert (client.get("/", headers=headers).status_code, fill(client, headers).status_code) == (200, 403)
    assert refusal(client.get("/page/..%2Fapp.py"))[0] == 404


def test_too_many_bytes_are_refused_even_to_a_client_that_is_still_sending(client):
    body = PART + bytes(30 * 10**6)
    for content in (body, iter([body])):  # with its length stated, and in chunks
        with connection(client) as link:
            link.request("POST", "/fill", content, FORM | {"Connection": "close"})
            reply = link.getresponse()
            assert reply.status == 413 and b"limit of 0.1 MB" in reply.read()
    with connection(client) as link:  # from the header alone
        link.request("POST", "/fill", headers=FORM | {"Content-Length": str(10**12)})
        assert link.getresponse().status == 413


def test_parallel_clients_each_get_their_own_answer(client):
    def ask(seed):
        photo = noise(40, 56, 3, seed=seed)
        reply = post(client, "/fill", image=photo if seed % 4 else file_of(photo)[:500], mask=HOLE, seed=seed)
        if not seed % 4:
            return refusal(reply)[1].startswith("image: damaged")
        return np.array_equal(picture_in(reply), small_model().fill(photo, HOLE, seed=seed))

    with ThreadPoolExecutor(16) as clients:
        assert all(clients.map(ask, range(48)))


def test_a_full_queue_answers_503_and_a_client_that_left_costs_no_fill():
    runtime = Gated()
    with serving(Inpainter(runtime), limits=Limits(queue=3)) as client, ThreadPoolExecutor(2) as clients:
        warm_up = len(runtime.calls)
        assert warm_up > 0
        runtime.shut()
        waiting = [clients.submit(fill, client) for _ in range(2)]
        until(lambda: held(client) == 2 and runtime.entered.is_set())
        with sent(client) as third, sent(client) as fourth:
            (full,), _, _ = select.select([third, fourth], [], [], 30)
            reply = reply_on(full)
        assert (reply.status, reply.headers["retry-after"]) == (503, "1")
        until(lambda: held(client) == 2)  # its place is free at once
        runtime.gate.set()
        assert [each.result().status_code for each in waiting] == [200, 200]
        until(lambda: held(client) == 0)
        assert len(runtime.calls) == warm_up + 2 and fill(client).status_code == 200


def test_a_lone_client_never_finds_the_queue_full():
    image = file_of(PHOTO) + bytes(2 * 10**6)  # large enough to be spooled, and so to be closed on another thread
    with serving(limits=Limits(queue=1)) as client:
        assert {post(client, "/preview", image=image).status_code for _ in range(10)} == {200}


def test_fills_go_on_while_the_segmenter_opens_or_fails_to(monkeypatch):
    started, go_on = threading.Event(), threading.Event()

    def load_segmenter(name, device):
        if started.is_set():
            return RedCars()
        started.set()
        assert go_on.wait(30)
        raise InputError("the hub does not answer")

    monkeypatch.setattr("fastfill.inpaint.editor.models.load_segmenter", load_segmenter)
    with serving(segmenter="lazy") as client, ThreadPoolExecutor(1) as other:
        assert fill(client).status_code == 200 and not started.is_set()
        layout = other.submit(post, client, "/layout", image=PHOTO)
        assert started.wait(30) and fill(client).status_code == 200
        go_on.set()
        status, detail = refusal(layout.result())
        assert status == 501 and detail.endswith("the hub does not answer")
        assert post(client, "/layout", image=PHOTO).status_code == 200


def test_a_failure_is_answered_and_the_server_goes_on():
    runtime = Gated(guides=("none", "edge"))
    with serving(Inpainter(runtime)) as client:
        assert "not trained for" in refusal(post(client, "/fill", image=PHOTO, mask=HOLE, auto=True))[1]
        gate, runtime.gate = runtime.gate, None
        assert refusal(fill(client)) == (500, "the server failed with AttributeError; its log has the details")
        runtime.gate = gate
        assert fill(client).status_code == 200


def test_the_command_serves_a_model_file_on_loopback(tmp_path, monkeypatch, cli):
    small_model().save(tmp_path / "model.safetensors")
    replies, main_loop = [], uvicorn.Server.main_loop

    def use(server):
        address, port = server.servers[0].sockets[0].getsockname()
        try:
            with httpx2.Client(base_url=f"http://{address}:{port}", trust_env=False, verify=False) as client:
                replies.extend([client.base_url, fill(client), post(client, "/preview", image=noise(60, 60))])
        finally:
            server.should_exit = True

    async def visited(server):
        threading.Thread(target=use, args=(server,)).start()
        await main_loop(server)

    monkeypatch.setattr(uvicorn.Server, "main_loop", visited)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # put back afterwards
    monkeypatch.setattr("logging.config.dictConfig", lambda config: None)
    said = cli("serve --port 0 --max-megapixels 0.003 --model", tmp_path)
    address, filled, large = replies
    assert f"serving on http://127.0.0.1:{address.port} " in said
    assert np.array_equal(picture_in(filled), small_model().fill(PHOTO, HOLE)) and large.status_code == 413


def test_a_busy_port_or_a_missing_extra_ends_the_command_with_one_line(monkeypatch, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for cause in ("cannot listen on 127.0.0.1 port", "for the serve extra run: pip install"):
            said = cli("serve --port", taken.getsockname()[1], status=1)
            (line,) = said.splitlines()
            assert cause in line
            monkeypatch.setitem(sys.modules, "uvicorn", None)
