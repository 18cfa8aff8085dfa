"""The speed and memory of `fastfill paste`, and what its tiles cost in accuracy.

python bench/paste.py speed OBJECTS BACKGROUNDS [--count 100]
python bench/paste.py memory OBJECTS BACKGROUNDS [--count 10000] [options of fastfill paste]
python bench/paste.py error COCO [--count 40] [--model M]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch

import fastfill
from fastfill.data.datasets import Dataset
from fastfill.data.decoding import read_pixels
from fastfill.paste import PasteConfig, PasteDataset
from fastfill.paste.blends import Patch, gap_of
from fastfill.paste.output import PasteOutput
from fastfill.paste.rendering import Renderer
from fastfill.paste.seams import SeamFiller


class WholeFrame(SeamFiller):
    """The same network and kernels, on every pixel of the frame."""

    def __call__(self, images, gaps, streams):
        for image, gap, random in zip(images, gaps, streams, strict=True):
            colour = torch.from_numpy(image).permute(2, 0, 1)[None].contiguous() / 127.5 - 1
            shapes = (1, self.runtime.config.latent), (1, 2, *gap.shape)
            latent, noise = (torch.from_numpy(random.standard_normal(shape, np.float32)) for shape in shapes)
            fill = self.runtime(colour, torch.from_numpy(gap)[None, None].float(), None, latent, noise)
            image[gap] = (fill[0] * 127.5 + 128).clamp(0, 255).byte().permute(1, 2, 0).numpy()[gap]


class WholeFrames(Renderer):
    def filler(self):
        return WholeFrame(super().filler().runtime)


def speed(options, _):
    """Print scenes a second, from starting the workers to the last label file, with a worker for each thread."""
    rows = [("`inpaint`", Renderer, "inpaint"), ("`inpaint`, whole frames", WholeFrames, "inpaint")]
    workers, rates = torch.get_num_threads(), []
    for name, kind, blend in [*rows, *((f"`{blend}`", Renderer, blend) for blend in ("poisson", "gaussian"))]:
        dataset = PasteDataset(*options.sources, options.count, PasteConfig(blend=blend))
        renderer = kind(None, "cpu", inpaints=blend == "inpaint", width=dataset.renderer.width, seed=0)
        with tempfile.TemporaryDirectory() as folder:
            output, start = PasteOutput(Path(folder), dataset), time.perf_counter()
            for _ in output.write(renderer.scenes(dataset.unfilled, range(len(dataset)), workers), "all"):
                pass
            output.finish()
            rates.append(options.count / (time.perf_counter() - start))
        print(f"| {name} | {rates[-1]:.1f} |", flush=True)
    print(f"{workers} workers; tiles are {rates[0] / rates[1]:.1f}x as fast as whole frames")


def memory(options, rest):
    """Print the peak memory of the command and its workers in each fifth of a run, less mapped files. Needs Linux."""
    with tempfile.TemporaryDirectory() as folder:
        objects, backgrounds = options.sources
        arguments = ["--objects", objects, "--backgrounds", backgrounds, "--count", str(options.count), "-o", folder]
        peaks = [0.0] * 5
        with subprocess.Popen([sys.executable, "-m", "fastfill", "paste", *arguments, *rest]) as process:
            while process.poll() is None:
                done = sum(path.read_bytes().count(b"\n") for path in Path(folder).glob("journal/*.jsonl"))
                fifth = min(5 * done // options.count, 4)
                peaks[fifth] = max(peaks[fifth], _megabytes(process.pid))
                time.sleep(1)
    print("| Scenes |", " | ".join(f"to {options.count * n // 5:,}" for n in range(1, 6)), "|")
    print("| Peak MB |", " | ".join(f"{peak:.0f}" for peak in peaks), "|")


def _megabytes(pid):
    try:
        own = Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss_Anon:")[1].split()[0]
        return int(own) / 1024 + sum(map(_megabytes, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    except (OSError, IndexError):  # it has just ended
        return 0


def error(options, _):
    """Print the mean absolute error, of 255, in the gaps around real objects, where the true pixels are known."""
    dataset, runtime = Dataset.open(options.sources), fastfill.load(options.model, "cpu").runtime
    labelled, errors = [index for index in range(len(dataset)) if dataset.labelled(index)], []
    for index in labelled[:: max(1, len(labelled) // options.count)][: options.count]:
        image, segments = read_pixels(dataset.path(index)), dataset.layout(index).ids
        gap = gap_of(image.shape, filter(None, (Patch.cut(image, segments == n) for n in (1, 2, 3))), 2, 2)
        if gap.any():
            fills = [image * ~gap[..., None] for _ in range(3)]
            for fill, kind in zip(fills, (SeamFiller, WholeFrame), strict=False):
                kind(runtime)([fill], [gap], [np.random.default_rng(index)])
            fills[2] = cv2.inpaint(fills[2], gap.view(np.uint8), 3, cv2.INPAINT_TELEA)
            errors.append([cv2.absdiff(fill, image)[gap].mean() for fill in fills])
    print("{} images: tiles {:.2f}, whole frames {:.2f}, Telea {:.2f}".format(len(errors), *np.mean(errors, 0)))


if __name__ == "__main__":
    tasks = {"speed": (speed, 100), "memory": (memory, 10_000), "error": (error, 40)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--count", type=int)
    parser.add_argument("--model", help="for error")
    options, rest = parser.parse_known_args()
    task, count = tasks[options.task]
    options.count = options.count or count
    task(options, rest)
