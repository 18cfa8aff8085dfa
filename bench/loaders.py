"""Images per second and core of each loader, and the index's cost at N and 10 N files.

    python bench/loaders.py data/coco/train --files 100000

Rates are images per second of CPU time, all in this process, so they are per core and hold on a busy machine.
"Files only" leaves out the holes and guides, which a GPU makes when there is one: it is the rate of one worker.
"""

import argparse
import importlib.util
import itertools
import json
import os
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image

from fastfill.data.datasets import Dataset
from fastfill.data.loader import batches
from fastfill.data.plan import MASK_KINDS, DataConfig
from fastfill.data.samples import Reader
from fastfill.io.guides import KINDS

MASKS = {kind: 1.0 for kind in MASK_KINDS if kind != "folder"}


def report(size: int, name: str, work: Iterator[object], args: argparse.Namespace) -> None:
    cpu, wall = time.process_time(), time.perf_counter()
    images = args.batch * sum(1 for _ in itertools.islice(work, args.batches))
    per_core, total = images / (time.process_time() - cpu), images / (time.perf_counter() - wall)
    print(f"| {size} | {name} | {per_core:.0f} | {total:.0f} |", flush=True)


def rates(dataset: Dataset, args: argparse.Namespace) -> None:
    loaders = {"PyTorch": ("torch", 0), "PyTorch, cached": ("torch", 2048)}
    if all(map(importlib.util.find_spec, ("nvidia", "nvidia.dali"))):
        loaders["DALI"] = ("dali", 0)
    print(f"| Size | Loader ({args.device}) | Images/s per core | Images/s |\n|---|---|---|---|")
    for size in args.sizes:
        for name, (loader, cache) in loaders.items():
            config = DataConfig(size, MASKS, dict.fromkeys(KINDS, 1.0), jitter=0.1, loader=loader, cache_mb=cache)
            stream = batches(dataset, config, batch=args.batch, device=args.device)
            for _ in range(1 + (min(len(dataset), 2 * cache) // args.batch)):
                next(stream)
            report(size, name, stream, args)
        reader = Reader(dataset, DataConfig(size, cache_mb=0), 0)
        indices = (list(range(first, first + args.batch)) for first in itertools.count(0, args.batch))
        report(size, "PyTorch, files only", map(reader.read, indices), args)


def synthesize(root: Path, files: int) -> dict[str, Path]:
    """Hard links to tiny images, 1,000 to a folder, and a panoptic JSON that gives each ten segments."""
    names = [f"{i // 1000:05d}/{i:012d}.jpg" for i in range(files)]
    for i, name in enumerate(names):
        if i % 1000 == 0:
            (original := root / "images" / name).parent.mkdir(parents=True)
            Image.new("RGB", (16, 16)).save(original)
        else:
            os.link(original, root / "images" / name)
    (root / "panoptic").mkdir()
    Image.new("RGB", (16, 16)).save(root / "panoptic" / "labels.png")
    segments = [{"id": 8411941 + i, "category_id": 1 + i, "iscrowd": 0} for i in range(10)]
    content = {
        "images": [{"id": i, "file_name": name, "width": 16, "height": 16} for i, name in enumerate(names)],
        "annotations": [{"image_id": i, "file_name": "labels.png", "segments_info": segments} for i in range(files)],
    }
    (root / "panoptic.json").write_text(json.dumps(content))
    return {"folder": root / "images", "COCO panoptic": root / "panoptic.json"}


def scaling(files: int) -> None:
    print("\n| Dataset | Files | To first batch, s | Index, MB | Peak while indexing, MB |\n|---|---|---|---|---|")
    for count in (files, 10 * files):
        with tempfile.TemporaryDirectory() as root:
            for name, path in synthesize(Path(root), count).items():
                began = time.process_time()
                next(batches(Dataset.open(path), DataConfig(16), batch=8))
                seconds = time.process_time() - began
                tracemalloc.start()
                dataset = Dataset.open(path)
                held, peak = tracemalloc.get_traced_memory()
                tracemalloc.stop()
                print(
                    f"| {name} | {len(dataset):,} | {seconds:.2f} | {held / 1e6:.1f} | {peak / 1e6:.1f} |", flush=True
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, nargs="*", help="images to time the loaders on")
    parser.add_argument("--sizes", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--batches", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--files", type=int, default=10_000, help="N; 0 leaves this part out")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.dataset:
        rates(Dataset.open(args.dataset), args)
    if args.files:
        scaling(args.files)


if __name__ == "__main__":
    main()
