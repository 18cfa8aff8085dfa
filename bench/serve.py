"""Latency of `fastfill serve` beside the Python call, and a soak test of its answers and memory.

    python bench/serve.py latency
    python bench/serve.py soak --side 96

Both start a server of their own on loopback, and send it square JPEG crops of the example photo with a brush stroke for
a hole. Options after the known ones go to `fastfill serve`. The soak exits with 1 if any request got a wrong answer.
"""

import argparse
import io
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import cv2
import httpx2
import numpy as np
import psutil
from PIL import Image

import fastfill
from fastfill.io.encoding import encode
from fastfill.io.images import decode_photo

EXAMPLE = Path(__file__).parents[1] / "examples" / "photo.jpg"
CASES = 50  # different requests in a soak; neighbours in the queue never have the same answer
Files = dict[str, tuple[str | None, bytes]]


@contextmanager
def server(args: argparse.Namespace, options: list[str]) -> Iterator[tuple[httpx2.Client, psutil.Process]]:
    command = [sys.executable, "-m", "fastfill", "serve", "--port", "0", "--device", args.device, *options]
    command += ["--model", args.model] if args.model else []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (address := re.match(r"serving on (\S+)", line := process.stderr.readline())):
                print(line or sys.exit("the server did not start"), end="", file=sys.stderr)
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
            with httpx2.Client(base_url=address[1], timeout=300, trust_env=False) as client:
                yield client, psutil.Process(process.pid)
        finally:
            process.terminate()


def saved(image: Image.Image, format: str) -> bytes:
    image.save(buffer := io.BytesIO(), format, quality=90)
    return buffer.getvalue()


def case(seed: int, side: int) -> tuple[Files, np.ndarray]:
    """A request and its hole, which is a stroke an eighth of the side wide through four random points."""
    random, photo = np.random.default_rng(seed), Image.open(EXAMPLE)
    left = int(random.integers(photo.width - photo.height))
    crop = photo.resize((side, side), box=(left, 0, left + photo.height, photo.height))
    points = random.integers(side // 8, side - side // 8, (1, 4, 2), np.int32)
    mask = cv2.polylines(np.zeros((side, side), np.uint8), points, False, 255, side // 8)
    files = {"image": ("a.jpg", saved(crop, "JPEG")), "mask": ("a.png", saved(Image.fromarray(mask), "PNG"))}
    return files | {"seed": (None, b"%d" % seed)}, mask > 0


def latency(args: argparse.Namespace, client: httpx2.Client, _: psutil.Process) -> bool:
    """Each request is timed right after the same fill from Python, so that both meet the machine in the same state."""
    model, rows, shares = fastfill.load(args.model, args.device), [], []
    for seed in range(1 + (args.requests or 60)):
        files, hole = case(seed, args.side)
        pixels = np.asarray(Image.open(io.BytesIO(files["image"][1])))
        times = []
        for call in (lambda: model.fill(pixels, hole, seed=seed), lambda: client.post("/fill", files=files)):  # noqa: B023
            time.sleep(0.05)  # until the other process's threads have stopped spinning
            start, reply = time.perf_counter(), call()
            times.append(1000 * (time.perf_counter() - start))
        inside = float(reply.raise_for_status().headers["server-timing"].partition("dur=")[2])
        rows.append([*times, times[1] - times[0], times[1] - inside])
        shares.append(hole.mean())
    print(f"{len(rows) - 1} requests of {args.side}x{args.side}; holes are {np.mean(shares):.0%} of the photo")
    print(f"The first request took {rows[0][1]:.0f} ms.\n\n| ms | p50 | p95 |\n|---|---|---|")
    names = "Python call, arrays in and out", "HTTP, JPEG in and out", "HTTP less the Python call"
    for name, column in zip((*names, "HTTP less the server's own fill"), np.transpose(rows[1:]), strict=True):
        print(f"| {name} | {np.median(column):.0f} | {np.percentile(column, 95):.0f} |")
    return True


def malformed(files: Files, side: int) -> list[tuple[Files, int, str]]:
    """Spoilt requests, each with the status and the words that must refuse it."""
    image, huge = files["image"][1], b"P5 30000 30000 255\n"
    return [
        (files | {"image": ("a.jpg", image[: len(image) * 3 // 4])}, 422, "image: damaged"),
        (files | {"image": ("a.jpg", b"<html>")}, 422, "image: not an image"),
        (files | {"image": (None, b"photo.jpg")}, 422, "image: upload the file"),
        (files | {"mask": ("a.png", saved(Image.new("1", (side, side + 1)), "PNG"))}, 422, "the mask is"),
        (files | {"mask": ("a.pgm", huge)}, 413, "megapixels"),
        (files | {"seed": (None, b"many")}, 422, "seed: "),
        ({"image": files["image"]}, 422, "mask: "),
    ]


def soak(args: argparse.Namespace, client: httpx2.Client, process: psutil.Process) -> bool:
    """A right answer is, byte for byte, the file that the same fill gives from Python."""
    model, good, count = fastfill.load(args.model, args.device), [], args.requests or 2000
    for seed in range(min(CASES, count)):
        files, hole = case(seed, args.side)
        photo = decode_photo(io.BytesIO(files["image"][1]), "image")
        good.append((files, encode(model.fill_photo(photo, hole, seed=seed)[0], "JPEG")))
    bad = malformed(good[0][0], args.side)

    def ask(index: int) -> tuple[str, int]:
        if index % 7 == 3:
            files, status, words = bad[index // 7 % len(bad)]
            reply = client.post("/fill", files=files)
            outcome = "refused with the cause" * (reply.status_code == status and words in reply.json()["detail"])
        else:
            files, answer = good[index % len(good)]
            reply = client.post("/fill", files=files)
            outcome = "right" * (reply.content == answer)
        return "queue full" if reply.status_code == 503 else outcome or "wrong", process.memory_info().rss

    start = time.perf_counter()
    with ThreadPoolExecutor(args.clients) as clients:
        outcomes, memory = zip(*clients.map(ask, range(count)), strict=True)
    print(f"{count} requests of {args.side}x{args.side} from {args.clients} clients in", end=" ")
    print(f"{time.perf_counter() - start:.0f} s: {dict(Counter(outcomes))}")
    print("Peak resident MB in each tenth:", *(f"{part.max() / 1e6:.0f}" for part in np.array_split(memory, 10)))
    return "wrong" not in outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=["latency", "soak"])
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--requests", type=int, help="default: 60 for latency, 2000 for the soak")
    parser.add_argument("--clients", type=int, default=16, help="in the soak")
    parser.add_argument("--model")
    parser.add_argument("--device", default="cpu")
    args, options = parser.parse_known_args()
    with server(args, options) as running:
        passed = {"latency": latency, "soak": soak}[args.test](args, *running)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
