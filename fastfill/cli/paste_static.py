"""fastfill paste-static"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import fastfill
from fastfill.cli.console import say
from fastfill.cli.options import Device, Model, Overwrite
from fastfill.cli.paste import Counts, Images
from fastfill.cli.tuning import FineTune, fine_tuned
from fastfill.errors import InputError
from fastfill.paste.config import BLENDS, PasteConfig

if TYPE_CHECKING:
    from fastfill.paste.seams import SeamFiller
    from fastfill.paste.static.camera import Camera
    from fastfill.paste.static.output import StaticOutput

BATCH = 8  # frames


def paste_static(
    context: typer.Context,
    footage: Annotated[str, typer.Argument(metavar="FRAMES", help="A folder of a fixed camera's frames, or a video.")],
    out: Annotated[Path, Option("--out", "-o", help="The dataset's folder.")],
    count: Annotated[int, Option(min=1, max=999_999, metavar="N", help="Frames to make.")] = 500,
    masks: Annotated[str | None, Option(metavar="FOLDER", help="The frames' objects, white. [default: found]")] = None,
    background: Annotated[str | None, Option(metavar="FILE", help="The empty scene. [default: the median]")] = None,
    start: Annotated[int, Option(min=0, metavar="N", help="Leave out this many frames at the start.")] = 0,
    stop: Annotated[int | None, Option(min=1, metavar="N", help="Use no frame past the first N.")] = None,
    frames: Annotated[int, Option(min=1, max=10_000, metavar="N", help="Cut objects from this many frames.")] = 200,
    per_scene: Annotated[Counts, Option(metavar="MIN MAX", help="Objects in a frame.")] = (1, 6),
    occlusion: Annotated[float, Option(help="Share of an object that others may hide.")] = 0.25,
    blend: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(BLENDS)}.")] = "inpaint",
    gap: Annotated[int, Option(metavar="PX", help="How far the gap reaches beyond an object.")] = 2,
    seed: Annotated[int, Option(help="Decides every frame.")] = 0,
    image_format: Annotated[Images, Option()] = Images.jpg,
    model: Model = None,
    fine_tune: FineTune = 0,
    scene_only: Annotated[bool, Option("--scene-only", help="Write only OUT/scene, for fastfill train.")] = False,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Make labelled frames for foreground segmentation from a fixed camera's unlabelled ones.

    Moving objects are cut out and pasted on the empty background where they were, and the gap around them is inpainted.
    Labels are CDnet's: 255 moving, 170 unknown (the gap) and 0 static. The same command again resumes.
    A frame may have up to 20 megapixels.
    """
    if blend not in BLENDS:
        raise InputError(f"--blend must be one of {', '.join(BLENDS)}, got {blend!r}")
    if blend != "inpaint" and (fine_tune or model):
        raise InputError(f"--model and --fine-tune are for the blend inpaint, and --blend is {blend}")
    config = PasteConfig(seed=seed, blend=(blend,), gap=gap, per_scene=per_scene, occlusion=occlusion)
    if any(path and Path(path).resolve().is_relative_to(out.resolve()) for path in (footage, masks, background)):
        raise InputError(f"{out} holds an input; choose another folder for the results")
    for name, level in (("OPENCV_LOG_LEVEL", "ERROR"), ("OPENCV_FFMPEG_LOGLEVEL", "-8")):
        os.environ.setdefault(name, level)  # or a bad video gets their lines beside ours

    from fastfill.paste.static.footage import Footage, pair_masks

    source = Footage(Path(footage))
    pairs = None if masks is None else pair_masks(source, Path(masks))

    from fastfill.cli.pasting import model_fingerprint
    from fastfill.paste.seams import SeamFiller
    from fastfill.paste.static.camera import observe
    from fastfill.paste.static.output import StaticOutput

    output = StaticOutput(out, count, f".{image_format.value}", overwrite)
    inpaints = blend == "inpaint" and not scene_only
    filler = SeamFiller(fastfill.load(model, device).runtime, gap) if inpaints else None
    camera = observe(source, range(source.count)[start:stop], frames, pairs, Path(background) if background else None)
    say(f"found {sum(map(len, camera.objects.values())):,} objects in {len(camera.objects):,} frames")
    if camera.unsteady:
        say(f"left out {camera.unsteady:,} frames in which over half of the picture is foreground")
    unsaved = ("out", "scene_only", "device", "overwrite")
    settings = {key: value for key, value in context.params.items() if key not in unsaved}
    fingerprints = {"footage": camera.fingerprint, "model": model_fingerprint(model) if blend == "inpaint" else None}
    output.claim(settings | {"image_format": image_format.value}, fingerprints)
    if scene_only or fine_tune:
        output.write_scene(source, camera)
    if scene_only:
        return say(f"wrote {output.scene}; `fastfill train` takes it as a dataset")
    if fine_tune:
        tuned = fine_tuned([output.scene], out, fine_tune, model, device, seed)
        filler = SeamFiller(fastfill.load(tuned, device).runtime, gap)
    _paste(camera, config, filler, output)


def _paste(camera: "Camera", config: PasteConfig, filler: "SeamFiller | None", output: "StaticOutput") -> None:
    """One batch is written while the next is made."""
    from collections.abc import Iterable
    from concurrent.futures import ThreadPoolExecutor

    from fastfill.cli.console import progress
    from fastfill.paste.static.frames import render

    todo, skipped = output.missing(), 0
    if len(todo) < output.count:
        say(f"{output.count - len(todo):,} of {output.count:,} frames are there already")
    with ThreadPoolExecutor(4) as writers, progress(len(todo), bool(todo)) as advance:
        writing: Iterable[None] = ()
        for first in range(0, len(todo) + BATCH, BATCH):  # the last turn only waits
            batch = render(camera, todo[first : first + BATCH], config, filler)
            for _ in writing:
                advance()
            writing = writers.map(output.write, batch)
            skipped += sum(frame.skipped for frame in batch)
    output.finish(camera.background)
    if skipped:
        say(f"skipped {skipped:,} objects, for want of one that keeps within --occlusion")
    say(f"{output.path} holds {output.count:,} frames; see preview.jpg and background.png")
