"""The rows of the paper's ablation at a small size, each trained on the same images under several seeds.

    python experiments/ablation.py data/coco/train data/ade20k/train --validation data/ade20k/val

The losses are the compact preset's. The generator is a narrow one without the smooth pre-fill, so it starts from
noise. Scores are means over held-out images, given as mean ± standard deviation over the seeds.
"""

import argparse
import sys
import time
from itertools import islice
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from fastfill.data.datasets import Dataset
from fastfill.data.loader import Batch, batches
from fastfill.metrics import HoleScores
from fastfill.models.generator import Generator
from fastfill.train.cluster import Cluster, join_cluster
from fastfill.train.config import ABLATIONS, TrainConfig
from fastfill.train.gan.step import AdversarialTrainer, fill
from fastfill.train.process_settings import training_settings
from fastfill.train.settings import configure
from fastfill.train.validation import SCORES, SEED


def settings(args: argparse.Namespace, row: str, seed: int) -> TrainConfig:
    view = 14 * max(1, round(args.size * 224 / 512 / 14))
    return configure(
        {
            "ablation": row,
            "seed": seed,
            "images": args.images,
            "batch": 8,
            "generator": {
                "widths": [16, 32, 32],
                "spectral": [8, 16, 16],
                "code": 32,
                "latent": 16,
                "prefill": False,
            },
            "data": {"size": args.size, "masks": {"comodgan": 1}, "guides": {"panoptic": 1}},
            "loss": {"warmup": 0, "shift": 4},
            "discriminator": {"max_width": 32, "object_size": view, "semantic_size": view},
            "optimizer": {"rate": 0.02, "warmup": 80},
        }
    )


def trained(config: TrainConfig, cluster: Cluster, dataset: Dataset) -> Generator:
    trainer = AdversarialTrainer(config, cluster)
    data = trainer.batches(dataset)
    while trainer.images < config.images:
        trainer.step(data, trainer.images / config.images)
    return trainer.ema


def write_sheet(rows: list[Tensor], path: Path) -> None:
    grid = torch.cat([torch.cat(list(islice(row, 12)), 2) for row in rows], 1)
    Image.fromarray(((grid.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0).cpu().numpy()).save(path)


def report(fills: dict[str, list[Tensor]], held_out: Batch, scorer: HoleScores) -> None:
    stacked = torch.stack([each for seeds in fills.values() for each in seeds], 1)
    per_image = [
        scorer(*sample) for sample in zip(stacked, held_out.image[:, None], held_out.hole[:, None], strict=True)
    ]
    means = torch.stack([torch.stack([scores[name] for name in SCORES], 1) for scores in per_image]).mean(0)
    print("| Row | Hole distance | Texture | PSNR |\n|---|---|---|---|")
    for row, seeds in zip(fills, means.chunk(len(fills)), strict=True):
        cells = zip(seeds.mean(0), seeds.std(0), (3, 2, 2), strict=True)
        print(f"| {row} | {' | '.join(f'{mean:.{digits}f} ± {std:.{digits}f}' for mean, std, digits in cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", type=Path, help="with labels")
    parser.add_argument("--validation", nargs="+", type=Path, required=True)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--images", type=int, default=1600, help="for each run")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--photos", type=int, default=32, help="held-out samples to score")
    parser.add_argument("--sheet", type=Path, help="write the holes, each row's fills and the originals to this image")
    parser.add_argument("--device")
    args = parser.parse_args()

    dataset, data = Dataset.open(args.datasets), settings(args, "full", 0).data
    with training_settings(), join_cluster(Path(__file__).name, args.device) as cluster:
        samples = batches(Dataset.open(args.validation), data, batch=args.photos, seed=SEED, device=cluster.device)
        held_out = next(samples)
        fills: dict[str, list[Tensor]] = {row: [] for row in ("untrained", *ABLATIONS)}
        for seed in range(args.seeds):
            for row, seeds in fills.items():
                if row == "untrained":
                    generator = AdversarialTrainer(settings(args, "adversarial", seed), cluster).ema
                else:
                    generator = trained(settings(args, row, seed), cluster, dataset)
                seeds.append(fill(generator, held_out, SEED, range(args.photos)))
                print(f"seed {seed}, {row}: {time.process_time():.0f} s of CPU so far", file=sys.stderr)
        if args.sheet:
            holes = held_out.image * (1 - held_out.hole)
            write_sheet([holes, *(seeds[0] for seeds in fills.values()), held_out.image], args.sheet)
        print(f"{args.size} px, {args.images} images a run, {args.seeds} seeds, {args.photos} held-out samples\n")
        report(fills, held_out, HoleScores(cluster.device))


if __name__ == "__main__":
    main()
