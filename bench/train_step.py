"""A full training step on the fused and the reference backend, side by side, and whether their losses agree.

    python bench/train_step.py data/coco/train --preset compact
    python bench/train_step.py data/coco/train --preset paper --batch 32 --micro-batch 8 --steps 16    # a GPU
    python bench/train_step.py data/coco/train --preset paper --size 256 --batch 2 --steps 2 --random-backbones

Both runs start from one seed and alternate, step by step. After a warm-up, each phase's time is its median, except
that data wait is a mean, and what R1 adds to a step is spread over the preset's interval. On one GPU both runs replay a
CUDA graph, whose phases cannot be told apart.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from fastfill import ops
from fastfill.data.datasets import Dataset
from fastfill.train.cluster import Cluster, join_cluster
from fastfill.train.config import PRESETS, TrainConfig
from fastfill.train.gan.step import AdversarialTrainer
from fastfill.train.graphed_step import WARMUP_STEPS
from fastfill.train.process_settings import training_settings
from fastfill.train.settings import configure


def random_backbones(folder: Path) -> tuple[str, str]:
    """UPerNet on ConvNeXt-T and CLIP ViT-B/32 with random weights, which cost what the trained ones do."""
    torch.manual_seed(0)
    encoder = transformers.ConvNextConfig(
        hidden_sizes=[96, 192, 384, 768], depths=[3, 3, 9, 3], out_indices=[1, 2, 3, 4]
    )
    segmenter = transformers.UperNetConfig(backbone_config=encoder, hidden_size=8, use_auxiliary_head=False)
    transformers.UperNetForSemanticSegmentation(segmenter).save_pretrained(folder / "upernet")
    transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig()).save_pretrained(folder / "clip")
    return str(folder / "upernet"), str(folder / "clip")


def settings(args: argparse.Namespace, scratch: Path, r1_every: int) -> TrainConfig:
    preset = PRESETS[args.preset]
    chosen: dict[str, Any] = {
        "preset": args.preset,
        "batch": args.batch or preset.batch,
        "micro_batch": args.micro_batch or preset.micro_batch,
        "data": {"size": args.size or preset.data.size, "workers": args.workers},
        "loss": {"r1_every": r1_every},
        "discriminator": {},
    }
    if args.workers is None:
        del chosen["data"]["workers"]
    if args.size:
        patch = 32 if args.preset == "paper" else 14
        side = patch * max(1, round(preset.discriminator.object_size * args.size / preset.data.size / patch))
        chosen["discriminator"] = {"object_size": side, "semantic_size": side}
    if args.random_backbones:
        chosen["loss"]["backbone"], chosen["discriminator"]["backbone"] = random_backbones(scratch)
    return configure(chosen)


class Run:
    def __init__(self, backend: str, config: TrainConfig, cluster: Cluster, dataset: Dataset) -> None:
        self.backend, self.trainer = backend, AdversarialTrainer(config, cluster)
        self.data = self.trainer.batches(dataset)
        self.phases: list[dict[str, float]] = []
        self.losses: list[dict[str, float]] = []

    def step(self) -> None:
        self.trainer.clock.lap("other")
        self.trainer.clock.read()
        with ops.use_backend(self.backend):
            self.trainer.step(self.data)
        self.phases.append(self.trainer.clock.read())
        self.losses.append(self.trainer.means.read())

    def seconds(self, steps: int, r1_every: int) -> dict[str, float]:
        """Per step, by phase, over the last `steps`."""
        timed = list(enumerate(self.phases))[-steps:]
        plain = [step for number, step in timed if number % self.trainer.config.loss.r1_every]
        medians = {name: statistics.median(step[name] for step in plain) for name in plain[0]}
        data = statistics.mean(step["data"] for _, step in timed)  # small batches are made several steps at a time
        last = self.phases[-1]
        r1 = last["r1"] if "r1" in last else last["replay"] - medians["replay"]
        return medians | {"data": data, "r1": r1 / r1_every}


def report(runs: list[Run], config: TrainConfig, steps: int, r1_every: int) -> None:
    times = [run.seconds(steps, r1_every) for run in runs]
    print(f"| Backend | ms/step | Images/s | Data wait | {' | '.join(times[0])} |\n{'|---' * (4 + len(times[0]))}|")
    for run, phases in zip(runs, times, strict=True):
        total = sum(phases.values())
        cells = f"{1000 * total:.0f} | {config.batch / total:.2f} | {phases['data'] / total:.1%}"
        print(f"| {run.backend} | {cells} | {' | '.join(f'{1000 * spent:.0f}' for spent in phases.values())} |")
    if len(runs) != 2:
        return
    first, second = runs
    print(f"\n{first.backend} is {sum(times[1].values()) / sum(times[0].values()):.2f}x {second.backend}\n")
    print(f"| Step | Generator's loss, {first.backend} | {second.backend} | Largest gap in any term |\n{'|---' * 4}|")
    for step, (a, b) in enumerate(zip(first.losses, second.losses, strict=True)):
        gap, term = max((abs(a[name] - b[name]), name) for name in a)
        print(
            f"| {step} | {a['generator/total']:.4f} | {b['generator/total']:.4f} | {gap:.1e} ({term}, {b[term]:.3g}) |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", type=Path, help="with labels, for the object discriminators")
    parser.add_argument("--preset", choices=PRESETS, default="compact")
    parser.add_argument("--size", type=int, help="scales the object and semantic views too")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--backends", nargs="+", choices=("fused", "auto", "reference"), default=["fused", "reference"])
    parser.add_argument("--random-backbones", action="store_true", help="the paper preset's, without downloading them")
    parser.add_argument("--device")
    args = parser.parse_args()
    if args.random_backbones and args.preset != "paper":
        parser.error("--random-backbones goes with --preset paper")

    dataset = Dataset.open(args.datasets)
    with (
        training_settings(),
        join_cluster(Path(__file__).name, args.device) as cluster,
        tempfile.TemporaryDirectory() as scratch,
    ):
        # The last step has R1, and both kinds of step are warm by then.
        replayed = cluster.device.type == "cuda" and cluster.ranks.world == 1
        every, warm_up = (2, 2 * WARMUP_STEPS + 3 + args.steps % 2) if replayed else (args.steps, 1)
        config = settings(args, Path(scratch), every)
        runs = [Run(backend, config, cluster, dataset) for backend in args.backends]
        for _ in range(warm_up + args.steps):
            for run in runs:
                run.step()
    if cluster.ranks.leads:
        gpu, trainer = cluster.device.type == "cuda", runs[0].trainer
        machine = torch.cuda.get_device_name(cluster.device) if gpu else f"{torch.get_num_threads()} CPU threads"
        print(
            f"{args.preset} at {config.data.size} px (objects at {config.discriminator.object_size}), batch "
            f"{cluster.ranks.world} x {trainer.accumulation_steps} x {trainer.micro_batch}, "
            f"{'bf16' if trainer.bf16 else 'fp32'}, {machine}, "
            f"torch {torch.__version__}{', backbones with random weights' if args.random_backbones else ''}\n"
        )
        report(runs, config, args.steps, PRESETS[args.preset].loss.r1_every)


if __name__ == "__main__":
    main()
