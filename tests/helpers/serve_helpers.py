"""A real server on a free loopback port, and things to send it."""

import http.client
import io
import socket
import threading
import time
from contextlib import closing, contextmanager

import httpx2
import numpy as np
import uvicorn
from fill_helpers import Smooth, box, noise, small_model
from PIL import Image

from fastfill.deploy.server.app import create_app, reserve
from fastfill.deploy.server.connection import Connection
from fastfill.inpaint.editor import Editor
from fastfill.io.panoptic import Panoptic

CAR, SKY, GRASS = 3, 187, 193
PHOTO, HOLE = noise(40, 56, 3), box((40, 56), 10, 22, 20, 32)
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'


class Gated(Smooth):
    """A runtime that waits while its gate is shut."""

    def __init__(self, **changes):
        super().__init__(**changes)
        self.gate, self.entered = threading.Event(), threading.Event()
        self.gate.set()

    def shut(self):
        self.gate.clear()
        self.entered.clear()

    def __call__(self, *inputs):
        self.entered.set()
        assert self.gate.wait(30)
        return super().__call__(*inputs)


class RedCars:
    """A segmenter: pure red is a car, and the rest is sky above grass."""

    def segment(self, pixels, hole=None):
        ids = np.full(pixels.shape[:2], 2, np.int32)
        ids[: len(ids) // 2] = 1
        red = (pixels[..., 0] > 240) & (pixels[..., 1:].max(2) < 16)
        ids[red if hole is None else red & ~hole] = 3
        categories = dict(list({1: SKY, 2: GRASS, 3: CAR}.items())[: ids.max()])
        return Panoptic.of(ids, categories, dict.fromkeys(categories, 0.5))


@contextmanager
def serving(model=None, segmenter=None, **options):
    """Yields a client of the server, which is its `server`."""
    app = create_app(Editor(model or small_model(), segmenter=segmenter or RedCars()), **options)
    server = uvicorn.Server(uvicorn.Config(app, http=Connection, log_config=None, ws="none"))
    with reserve("127.0.0.1", 0) as bound:
        bound.listen()
        address = f"http://127.0.0.1:{bound.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([bound],))
        thread.start()
        try:
            with httpx2.Client(base_url=address, trust_env=False, verify=False, timeout=60) as client:
                client.server = server
                yield client
        finally:
            server.should_exit = True
            thread.join()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def file_of(pixels, format="PNG", **options):
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, format, **options)
    return buffer.getvalue()


def _parts(fields):
    """Arrays are sent as PNG files, bytes as files, and the rest as text."""
    fields = {name: file_of(value) if isinstance(value, np.ndarray) else value for name, value in fields.items()}
    return {name: (name, value) if isinstance(value, bytes) else (None, str(value)) for name, value in fields.items()}


def post(client, route, headers=None, **fields):
    return client.post(route, files=_parts(fields), headers=headers)


def fill(client, headers=None):
    return post(client, "/fill", headers, image=PHOTO, mask=HOLE)


def held(client):
    return client.get("/health").json()["requests"]


def connection(client):
    return closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=30))


def request_bytes(client, **fields):
    """A whole request to /fill."""
    request = client.build_request("POST", "/fill", files=_parts({"image": PHOTO, "mask": HOLE} | fields))
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    return f"POST /fill HTTP/1.1\r\n{head}\r\n".encode() + request.read()


def sent(client, data=None):
    """A socket that has sent `data`, by default a small fill, and takes little of a reply that it does not read."""
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    link.settimeout(30)
    link.connect(("127.0.0.1", client.base_url.port))
    link.sendall(request_bytes(client) if data is None else data)
    return link


def reply_on(link):
    reply = http.client.HTTPResponse(link)
    reply.begin()
    return reply


def picture_in(reply):
    assert reply.status_code == 200, reply.text
    return Image.open(io.BytesIO(reply.content))


def refusal(reply):
    assert reply.headers["content-type"] == "application/json"
    return reply.status_code, reply.json()["detail"]
