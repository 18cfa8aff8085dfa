"""What demanding clients cost `fastfill serve`, and what they cost its other clients.

    python bench/serve_load.py behind
    python bench/serve_load.py marks

Each test starts a server of its own on loopback. Options after the known ones go to `fastfill serve`.
"""

import argparse
import json
import socket
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx2
import numpy as np
import psutil
from PIL import Image
from serve import Files, case, saved, server

from fastfill.io.categories import IDS

LONGEST_WAIT = 60  # seconds, for a small request or for the server to stop


def grid(side: int) -> Files:
    """A flat photo with a speck every 100 pixels, so that the network has to see all of it."""
    mask = np.zeros((side, side), bool)
    mask[50::100, 50::100] = True
    pictures = {"image": Image.new("RGB", (side, side), "teal"), "mask": Image.fromarray(mask)}
    return {name: ("a.png", saved(picture, "PNG")) for name, picture in pictures.items()}


def sent(client: httpx2.Client, files: Files, length: int | None = None) -> socket.socket:
    """A connection that has sent a request, or only `length` bytes of its body, and has read nothing."""
    request = client.build_request("POST", "/fill", files=files)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    link = socket.create_connection((client.base_url.host, client.base_url.port))
    link.sendall(f"POST /fill HTTP/1.1\r\n{head}\r\n".encode() + request.read()[:length])
    return link


def small(client: httpx2.Client) -> tuple[int | str, float]:
    """The status and the seconds of a fill of 512x512."""
    files, status, start = case(0, 512)[0], "no answer", time.perf_counter()
    with suppress(httpx2.TimeoutException):
        status = client.post("/fill", files=files, timeout=LONGEST_WAIT).status_code
    return status, round(time.perf_counter() - start, 2)


def answered(link: socket.socket) -> bool:
    link.setblocking(False)
    with suppress(BlockingIOError):
        return bool(link.recv(1, socket.MSG_PEEK))
    return False


@contextmanager
def measured(name: str, process: psutil.Process) -> Iterator[None]:
    start, peak, going = time.perf_counter(), [0], True

    def watch() -> None:
        while going:
            peak[0] = max(peak[0], process.memory_info().rss)
            time.sleep(0.02)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            yield
        finally:
            going = False
    print(f"{name}: {time.perf_counter() - start:.1f} s, peak resident {peak[0] / 1e6:.0f} MB")


def behind(args: argparse.Namespace, client: httpx2.Client, process: psutil.Process) -> None:
    """Small requests, one after another, until the first large one is answered. Then all the large ones leave."""
    files, times = grid(args.side), []
    print("Alone:", [small(client) for _ in range(3)])
    with measured(f"{args.clients} large", process), ExitStack() as stack:
        links, end = [stack.enter_context(sent(client, files)) for _ in range(args.clients)], time.time() + args.seconds
        while time.time() < end and not any(map(answered, links)):
            times.append(small(client))
            time.sleep(0.5)
        print("A large one was answered:", any(map(answered, links)))
    statuses, seconds = zip(*times, strict=True)
    print(f"Behind them: {dict(Counter(statuses))}, median {np.median(seconds):.2f} s, longest {max(seconds):.2f} s")
    with measured("Until the server is idle, once they have left", process):
        end = time.time() + LONGEST_WAIT
        while time.time() < end and client.get("/health").json()["requests"]:
            time.sleep(0.05)


def marks(_: argparse.Namespace, client: httpx2.Client, process: psutil.Process) -> None:
    """Marks on 12 megapixels. The crossing outline is erased again, so that the time is that of drawing it."""
    image, dot = (
        saved(Image.new("RGB", (4000, 3000), "teal"), "JPEG"),
        {"tool": "hole", "lines": [[[9, 9]]], "width": 9},
    )
    crossing = np.random.default_rng(0).integers(0, (4000, 3000), (1, 19_999, 2)).tolist()
    cases = {
        "1 dot": [dot],
        "20,000 crossing points": [{"tool": "erase", "lines": crossing, "closed": True}, dot],
        "1 class, and opening the segmenter": [dot | {"tool": "class", "category": IDS[0]}],
        "1 class": [dot | {"tool": "class", "category": IDS[0]}],
        "133 classes": [
            {"tool": "class", "category": each, "lines": [[[9 + i % 12 * 9, 9 + i // 12 * 9]]], "width": 6}
            for i, each in enumerate(IDS)
        ],
    }
    for name, drawn in cases.items():
        with measured(name, process):
            files = {"image": ("a.jpg", image), "marks": ("a.json", json.dumps(drawn).encode())}
            client.post("/fill/drawn", files=files).raise_for_status()


def stalled(args: argparse.Namespace, client: httpx2.Client, process: psutil.Process) -> None:
    """Uploads that stop, then clients that do not read a reply of 35 MB, then SIGTERM."""
    pixels, mask = np.random.default_rng(0).integers(0, 256, (3000, 3900, 3), np.uint8), Image.new("1", (3900, 3000))
    mask.putpixel((9, 9), 1)
    files = {"image": ("a.bmp", saved(Image.fromarray(pixels), "BMP")), "mask": ("a.png", saved(mask, "PNG"))}
    with ExitStack() as stack:
        for _ in range(args.clients):
            stack.enter_context(sent(client, case(0, 64)[0], 1))
        time.sleep(1)
        print(f"Beside {args.clients} stalled uploads:", small(client))
    with ExitStack() as stack:
        with measured(f"{args.clients} replies that are not read", process):
            for _ in range(args.clients):
                stack.enter_context(sent(client, files)).recv(1)
        print("Beside them:", small(client))
        process.terminate()
        start = time.perf_counter()
        while time.perf_counter() < start + LONGEST_WAIT and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
        print(f"{time.perf_counter() - start:.0f} s after SIGTERM the server is: {process.status()}")


def main() -> None:
    tests = {test.__name__: test for test in (behind, marks, stalled)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=tests)
    parser.add_argument("--side", type=int, default=8060, help="of the large photo")
    parser.add_argument("--clients", type=int, default=1, help="that are large or stall")
    parser.add_argument("--seconds", type=float, default=600, help="after which the large ones leave in any case")
    parser.add_argument("--model")
    parser.add_argument("--device", default="cpu")
    args, options = parser.parse_known_args()
    with server(args, options) as running:
        tests[args.test](args, *running)


if __name__ == "__main__":
    main()
