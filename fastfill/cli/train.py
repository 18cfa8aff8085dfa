"""fastfill train"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fastfill.cli.console import reporting


def train(
    datasets: Annotated[list[Path], typer.Argument(help="Folders of photos, COCO folders or COCO JSON files.")],
    out: Annotated[Path, Option("--out", "-o", help="The run's folder.")],
    preset: Annotated[str | None, Option(help="compact, paper, gated or segmenter. [default: compact]")] = None,
    init: Annotated[str | None, Option(help='Fine-tune a model file, a run folder or "bundled".')] = None,
    size: Annotated[int | None, Option(metavar="PX", help="Side of the training crops.")] = None,
    batch: Annotated[int | None, Option(help="Images per step, over all processes.")] = None,
    micro_batch: Annotated[int | None, Option(help="Most images per forward pass; lower saves memory.")] = None,
    images: Annotated[int | None, Option(min=1, help="Stop when the run has seen this many images.")] = None,
    minutes: Annotated[float | None, Option(help="Stop when the run has trained this long.")] = None,
    save_every: Annotated[int | None, Option(metavar="IMAGES", help="Between checkpoints and validations.")] = None,
    seed: Annotated[int | None, Option(help="Decides weights, data order, holes and noise.")] = None,
    ablation: Annotated[str | None, Option(help="adversarial, perceptual, object, semantic or full.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="Settings; options win over them.")] = None,
    validation: Annotated[list[Path] | None, Option(help="A dataset that picks the best model.")] = None,
    photos: Annotated[Path | None, Option(help="Where COCO JSON files find their photos. [default: images/]")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")] = None,
) -> None:
    """Train or fine-tune a model, and write it as model.safetensors in the run's folder.

    The same command again resumes. For several GPUs, start it with torchrun.
    """
    from fastfill.train import fit

    options: dict[str, Any] = {
        "preset": preset,
        "init": init,
        "batch": batch,
        "micro_batch": micro_batch,
        "images": images,
        "minutes": minutes,
        "save_every": save_every,
        "seed": seed,
        "ablation": ablation,
        "data": None if size is None else {"size": size},
        "validation": validation,
    }
    given = {name: value for name, value in options.items() if value is not None}
    with reporting() as progress:
        result = fit(datasets, out, config, photos=photos, device=device, progress=progress, **given)
    if not result.finished:
        raise typer.Exit(130)
