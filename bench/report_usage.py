"""The report's parts that time whole jobs as users run them. This process never imports PyTorch."""

import argparse
import itertools
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from fill import EXAMPLE, launch
from PIL import Image
from report_log import Log, Row, apart, megabytes, race, reset_peak

import fastfill

SIZES = {"small": 1, "large": 10}
EVALUATED = {"size": 256, "masks": "brush"}


@dataclass(frozen=True)
class Inputs:
    """Files for every job. The large photo has ten times the pixels, and a large job is the small one ten times."""

    root: Path
    scenes: int
    photos: int

    def write(self, sources: list[Path]) -> None:
        photo, mask = map(Image.open, EXAMPLE)
        for size, times in SIZES.items():
            shape = round(photo.width * times**0.5), round(photo.height * times**0.5)
            photo.resize(shape, Image.Resampling.LANCZOS).save(self.root / f"{size}.jpg", quality=92)
            mask.resize(shape, Image.Resampling.NEAREST).save(self.root / f"{size}.png")
        write_folder(self.root / "backgrounds", sources, self.photos * SIZES["large"])
        photos = sorted((self.root / "backgrounds" / "photos").iterdir())[: self.photos]
        for size, times in SIZES.items():
            (self.root / size).mkdir()
            for number, path in enumerate(photos * times):
                shutil.copy(path, self.root / size / f"{number:03d}.jpg")
        for each, name in zip(EXAMPLE, self.pair("small"), strict=True):
            shutil.copy(each, name)
        cutout = photo.convert("RGBA")
        cutout.putalpha(mask.convert("L"))
        cutout.save(self.root / "object.png")

    def pair(self, size: str) -> tuple[Path, Path]:
        return self.root / f"{size}.jpg", self.root / f"{size}.png"

    def describe(self, job: str) -> str:
        counts = {"paste": f"{self.scenes} scenes", "evaluate": f"{self.photos} photos at {EVALUATED['size']} px"}
        return counts.get(job, "the example")


def write_folder(root: Path, sources: list[Path], count: int) -> None:
    """Seeded crops of the sources, each with a hole of its own: a stroke, a box or a few spots."""
    for kind in ("photos", "masks"):
        (root / kind).mkdir(parents=True)
    for number, source in zip(range(count), itertools.cycle(sources), strict=False):
        random, photo = np.random.default_rng(number), Image.open(source).convert("RGB")
        width, height = (random.uniform(0.7, 1, 2) * photo.size).astype(int).tolist()
        photo.crop((0, 0, width, height)).save(root / "photos" / f"{number:03d}.jpg", quality=92)
        mask, side = np.zeros((height, width), np.uint8), min(width, height)
        points = (random.uniform(0.15, 0.85, (4, 2)) * (width, height)).astype(np.int32)
        if number % 3 == 0:
            cv2.polylines(mask, [points], False, 255, int(side * random.uniform(0.03, 0.15)))
        elif number % 3 == 1:
            cv2.rectangle(
                mask, points[0].tolist(), (points[0] + side * random.uniform(0.1, 0.5, 2)).astype(int), 255, -1
            )
        else:
            for point in points[: random.integers(1, 5)]:
                cv2.circle(mask, point.tolist(), int(side * random.uniform(0.02, 0.12)), 255, -1)
        Image.fromarray(mask).save(root / "masks" / f"{number:03d}.png")


def sources(args: argparse.Namespace) -> list[Path]:
    return sorted((args.data / "images").glob("*.jpg")) if args.data else EXAMPLE[:1]


def warm_race(runners: Mapping[str, Callable[[], object]], rounds: int, pid: int | str = "self") -> Row:
    """Each peak is taken on the first call, from the smallest, which is not timed."""
    peaks = {}
    for size, run in runners.items():
        reset_peak(pid)
        run()
        peaks[size] = megabytes(pid=pid)
    return {"seconds": race(runners, rounds), "peak_mb": peaks}


def python(job: str, inputs: Inputs, rounds: int) -> Row:
    """With the models loaded. Photos are arrays in and out; paste and evaluate read their files and write none."""
    model = fastfill.load(device="cpu")
    if job in ("fill", "edit"):
        editor = fastfill.Editor(model, device="cpu")
        arrays = cache(lambda size: [np.asarray(Image.open(path)) for path in inputs.pair(size)])

        def work(size: str) -> object:
            photo, mask = arrays(size)
            return model.fill(photo, mask) if job == "fill" else editor.open(photo).remove(mask > 0).fill()

    elif job == "paste":
        from fastfill.paste import PasteDataset

        folders = inputs.root / "object.png", inputs.root / "backgrounds" / "photos"
        scenes = PasteDataset(*folders, inputs.scenes * SIZES["large"], device="cpu")

        def work(size: str) -> object:
            return sum(len(scenes[index % inputs.scenes]) for index in range(inputs.scenes * SIZES[size]))

    else:
        from fastfill.data.datasets import Dataset
        from fastfill.metrics import HoleScores, cases
        from fastfill.metrics.tally import Tally

        def groups(size: str) -> cases.Cases:
            return cases.Cases(Dataset.open(inputs.root / size), [EVALUATED["masks"]], size=EVALUATED["size"])

        scores, fill, small = HoleScores("cpu"), cases.filler(model), list(groups("small"))

        def work(size: str) -> object:
            tally = Tally(scores)
            for (drawn,), (first,) in zip(groups(size), itertools.cycle(small)):
                case = replace(drawn, hole=first.hole, seed=first.seed)  # a copy of a photo would get another hole
                tally.add([case], [fill(case)])
            return tally.scores()

    return warm_race({size: partial(work, size) for size in SIZES}, rounds)


def command_line(job: str, inputs: Inputs, rounds: int) -> Row:
    """A new process each time. `import torch` is timed in alternation with fill."""
    peaks, outputs = {}, (inputs.root / f"{job}-{number}" for number in itertools.count())

    def run(size: str) -> None:
        (photo, mask), out, root = inputs.pair(size), next(outputs), inputs.root
        pasted = ["--objects", root / "object.png", "--backgrounds", root / "backgrounds" / "photos", "-o", out]
        arguments = {
            "fill": [photo, mask, "-o", f"{out}.jpg"],
            "edit": ["remove", photo, "--mask", mask, "-o", f"{out}.jpg"],
            "paste": [*pasted, "--count", inputs.scenes * SIZES[size]],
            "evaluate": [root / size, *(f"--{key}={value}" for key, value in EVALUATED.items())],
        }
        peaks[size] = launch(["-m", "fastfill", job, *arguments[job], "--device", "cpu"]) * 1024 / 1e6

    runners = {size: partial(run, size) for size in SIZES}
    if job == "fill":
        runners["import torch"] = partial(launch, ["-c", "import torch"])
    return {"seconds": race(runners, rounds), "peak_mb": peaks}


def http(job: str, inputs: Inputs, rounds: int) -> Row:
    """Files in and out of a server on loopback. Its one edit that needs no layout from the client is `auto`."""
    from serve import server

    start = time.perf_counter()
    with server(argparse.Namespace(device="cpu", model=None), []) as (client, process):

        def post(size: str) -> None:
            files = {key: path.read_bytes() for key, path in zip(("image", "mask"), inputs.pair(size), strict=True)}
            client.post("/fill", files=files, data={"auto": job == "edit"}).raise_for_status()

        post("small")
        first = time.perf_counter() - start
        return warm_race({size: partial(post, size) for size in SIZES}, rounds, process.pid) | {"cold_start": first}


def usage(log: Log) -> None:
    ways = {"command line": command_line, "Python": partial(apart, python), "HTTP": http}
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(Path(scratch), *((1, 1) if log.args.tiny else (10, 2)))
        inputs.write(sources(log.args))

        def measure(job: str, way: str) -> Row:
            slow = job in ("paste", "evaluate") and way == "command line"
            rounds = max(log.args.rounds // 2, 1) if slow else log.args.rounds
            return ways[way](job, inputs, rounds) | {"small_input": inputs.describe(job)}

        jobs = [(job, way) for job in ("fill", "edit") for way in ways]
        jobs += [(job, way) for job in ("paste", "evaluate") for way in ways if way != "HTTP"]
        log.run({f"{job}, {way}": partial(measure, job, way) for job, way in jobs})


@cache
def _runtime() -> Any:
    return fastfill.load(device="cpu").runtime


def network_alone(masks: list[Path]) -> list[list[float]]:
    """Time each crop that each mask takes, on random pixels under the crop's part of the hole."""
    import torch

    from fastfill.inpaint.crops import choose_crops

    runtime, times = _runtime(), []
    for path in masks:
        times.append([])
        todo = np.asarray(Image.open(path)) > 0
        for crop in choose_crops(todo, runtime.config.size, runtime.config.multiple):
            image, noise = (torch.rand(1, channels, *crop.shape) for channels in (3, 2))
            hole = torch.from_numpy(todo[crop.window.slices]).float()[None, None]
            todo[crop.core.slices] = False
            inputs = (
                image,
                torch.nn.functional.adaptive_max_pool2d(hole, crop.shape),
                None,
                torch.randn(1, runtime.config.latent),
                noise,
            )
            start = time.perf_counter()
            runtime(*inputs)
            times[-1].append(time.perf_counter() - start)
    return times


def folder(log: Log) -> None:
    """Half of the network's crops run before the command and half after it, against the machine's drift."""
    many = 10 if log.args.tiny else 200

    def measure() -> Row:
        counts, seconds, peaks = (many // 10, many), [], []
        worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as scratch, worker:
            roots = [Path(scratch, str(count)) for count in counts]
            for root, count in zip(roots, counts, strict=True):
                write_folder(root, sources(log.args), count)
            masks, crops = sorted(roots[1].glob("masks/*")), [[0.0]] * many
            worker.submit(network_alone, masks[:2]).result()
            crops[::2] = worker.submit(network_alone, masks[::2]).result()
            for root in roots:
                line = ["-m", "fastfill", "fill", root / "photos", root / "masks", "-o", root / "out", "--device=cpu"]
                start = time.perf_counter()
                peaks.append(launch(line) * 1024 / 1e6)
                seconds.append(time.perf_counter() - start)
            crops[1::2] = worker.submit(network_alone, masks[1::2]).result()
        return {
            "photos": counts,
            "passes": [sum(map(len, crops[:count])) for count in counts],
            "command_seconds": seconds,
            "network_seconds": [sum(map(sum, crops[:count])) for count in counts],
            "peak_mb": peaks,
            "source": f"the photos of {log.args.data.name}" if log.args.data else "the example",
        }

    log.run({f"{many} photos": measure})
