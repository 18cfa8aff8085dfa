"""Does pasting teach a foreground segmenter? DeePaste's static-camera experiment, at a size for one core.

    python experiments/static.py data/static-camera/highway data/static-camera/HallAndMonitor -o runs/static

A scene is a folder with input/ and groundtruth/, as in CDnet. `generate_static` makes synthetic frames from its
first frames, without their ground truth. A small segmenter trains on those alone, and is scored on the later real
frames. Finished runs are kept in the output folder, so the same command again resumes.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import static_segmenter
import torch
from PIL import Image

from fastfill.cli.console import reporting
from fastfill.io.files import atomic
from fastfill.paste import generate_static
from fastfill.paste.config import BLENDS
from fastfill.paste.static.camera import fit_background
from fastfill.paste.static.footage import MOVING, SHADOW, Footage, pair_masks
from fastfill.train import fit

Segment = Callable[[np.ndarray], np.ndarray]

GATED_RECIPE = Path(__file__).parents[1] / "recipes" / "gated-cpu.toml"
UNSUPERVISED = {"mog2": "OpenCV's MOG2 with its defaults", "subtractor": "The subtractor that cut the objects"}
PASTED = {
    "none": "No blending",
    "gaussian": "Gaussian",
    "poisson": "Poisson",
    "bundled": "Inpainting, bundled model",
    "gated": "Inpainting, `gated`",
}


def labelled(folder: Path, start: int = 0) -> tuple[np.ndarray, np.ndarray]:
    footage = Footage(folder)
    masks, indices = pair_masks(footage, folder / "groundtruth"), range(start, footage.count)
    labels = [np.asarray(Image.open(masks[index]).convert("L")) for index in indices]
    return np.stack([frame for _, frame in footage.read(indices)]), np.stack(labels)


def score(found: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Score as CDnet does: counts are summed over frames, shadows are background, and unknown pixels are left out."""
    moving = labels == MOVING
    hits, false, missed = (int(x.sum()) for x in (found & moving, found & (labels <= SHADOW), ~found & moving))
    return {
        "F": 2 * hits / (2 * hits + false + missed),
        "precision": hits / max(hits + false, 1),
        "recall": hits / (hits + missed),
    }


def unsupervised(scene: Path, row: str, split: int, empty: Path | None) -> Segment:
    footage = Footage(scene)
    if row == "subtractor":
        return fit_background(footage, range(split), empty)[1]
    model = cv2.createBackgroundSubtractorMOG2()  # it goes on learning from the frames that it is scored on
    for _, frame in footage.read(range(split)):
        model.apply(frame)
    return lambda frame: model.apply(frame) == 255


def trained(scene: Path, row: str, seed: int, args: argparse.Namespace, empty: Path | None) -> Segment:
    folder = args.out / scene.name
    paste = partial(generate_static, scene, stop=args.split, background=empty)
    with reporting() as progress:
        model = None
        if row == "gated":  # one inpainter serves all seeds
            real = paste(folder / "real", scene_only=True).scene
            if not (run := fit(real, folder / "gated", args.gated, progress=progress)).finished:
                raise KeyboardInterrupt
            model = run.model
        blend = row if row in BLENDS else "inpaint"
        paste(folder / f"{row}-{seed}", count=args.count, seed=seed, blend=blend, model=model, progress=progress)
    return static_segmenter.train(*labelled(folder / f"{row}-{seed}"), args.steps, seed).segment


def result(scene: Path, row: str, seed: int, args: argparse.Namespace) -> dict[str, float]:
    settings = "-".join(f"{name}{getattr(args, name)}" for name in ("split", "count", "steps", "empty"))
    if not (path := args.out / scene.name / f"{row}-{seed}-{settings}.json").exists():
        start, (frames, labels) = time.process_time(), labelled(scene, args.split)
        empty = None if args.empty is None else Footage(scene).files[args.empty]
        if row in UNSUPERVISED:
            segment = unsupervised(scene, row, args.split, empty)
        else:
            segment = trained(scene, row, seed, args, empty)
        scores = score(np.stack([segment(frame) for frame in frames]), labels)
        with atomic(path) as scratch:
            scratch.write_text(json.dumps(scores | {"seconds": time.process_time() - start}))
    return json.loads(path.read_text())


def cells(runs: list[dict[str, float]]) -> str:
    f, precision, recall = np.array([[run[key] for run in runs] for key in ("F", "precision", "recall")])
    spread = f" ± {f.std(ddof=1):.3f}" if len(runs) > 1 else ""
    return f"{f.mean():.3f}{spread} | {precision.mean():.2f}, {recall.mean():.2f}"


def main() -> None:
    names = UNSUPERVISED | PASTED
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenes", nargs="+", type=Path)
    parser.add_argument("--out", "-o", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=names, default=list(names))
    parser.add_argument("--split", type=int, default=200, help="the frames before this are pasted, and the rest scored")
    parser.add_argument("--count", type=int, default=250, help="synthetic frames for each run")
    parser.add_argument("--steps", type=int, default=1000, help="of the segmenter's training")
    parser.add_argument("--empty", type=int, help="a frame to take as the background, in place of the median")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--gated", type=Path, default=GATED_RECIPE, help="settings of the scene's own inpainter")
    args = parser.parse_args()

    torch.set_flush_denormal(True)
    lines, seconds = [], 0.0
    for row in args.rows:
        seeds = range(1 if row in UNSUPERVISED else args.seeds)
        scenes = [[result(scene, row, seed, args) for seed in seeds] for scene in args.scenes]
        seconds += sum(run["seconds"] for runs in scenes for run in runs)
        lines.append(f"| {names[row]} | {' | '.join(map(cells, scenes))} |")
    print(f"| | {' | '.join(f'{scene.name}: F | precision, recall' for scene in args.scenes)} |")
    print("|---" * (1 + 2 * len(args.scenes)) + "|", *lines, sep="\n")
    print(f"\nMean ± standard deviation over {args.seeds} seeds; {seconds / 60:.1f} minutes of CPU time")


if __name__ == "__main__":
    main()
