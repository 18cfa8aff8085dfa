"""fastfill paste-static"""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fastfill.cli.console import reporting
from fastfill.cli.options import Device, Model, Overwrite
from fastfill.cli.paste import Counts, FineTune, ImageFormat, Workers
from fastfill.paste import StaticConfig, generate_static
from fastfill.paste.config import BLENDS

DEFAULT = StaticConfig()


def paste_static(
    context: typer.Context,
    footage: Annotated[str, typer.Argument(metavar="FRAMES", help="A folder of a fixed camera's frames, or a video.")],
    out: Annotated[Path, Option("--out", "-o", help="The dataset's folder.")],
    count: Annotated[int, Option(metavar="N", help="Frames to make.")] = DEFAULT.count,
    masks: Annotated[str | None, Option(metavar="FOLDER", help="The frames' objects, white. [default: found]")] = None,
    background: Annotated[str | None, Option(metavar="FILE", help="The empty scene. [default: the median]")] = None,
    start: Annotated[int, Option(metavar="N", help="Leave out this many frames at the start.")] = DEFAULT.start,
    stop: Annotated[int | None, Option(metavar="N", help="Use no frame past the first N.")] = None,
    frames: Annotated[int, Option(metavar="N", help="Cut objects from this many frames.")] = DEFAULT.frames,
    per_scene: Annotated[Counts, Option(metavar="MIN MAX", help="Objects in a frame.")] = DEFAULT.per_scene,
    occlusion: Annotated[float, Option(help="Fraction of an object that others may hide.")] = DEFAULT.occlusion,
    blend: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(BLENDS)}.")] = DEFAULT.blend,
    gap: Annotated[int, Option(metavar="PX", help="How far the gap reaches beyond an object.")] = DEFAULT.gap,
    seed: Annotated[int, Option(help="Decides every frame.")] = DEFAULT.seed,
    image_format: ImageFormat = DEFAULT.image_format,
    model: Model = None,
    fine_tune: FineTune = DEFAULT.fine_tune,
    scene_only: Annotated[bool, Option("--scene-only", help="Write only OUT/scene, for fastfill train.")] = False,
    device: Device = None,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Make labelled frames for foreground segmentation from a fixed camera's unlabelled ones.

    Moving objects are cut out and pasted on the empty background where they were, and the gap around them is inpainted.
    Labels are CDnet's: 255 moving, 170 unknown (the gap) and 0 static. The same command again resumes.
    A frame may have up to 20 megapixels. For several GPUs, start it with torchrun.
    """
    for name, level in (("OPENCV_LOG_LEVEL", "ERROR"), ("OPENCV_FFMPEG_LOGLEVEL", "-8")):
        os.environ.setdefault(name, level)  # or a bad video gets their lines beside ours
    with reporting() as progress:
        generate_static(progress=progress, **context.params)
