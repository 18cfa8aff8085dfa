"""fastfill paste"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fastfill.cli.console import reporting
from fastfill.cli.options import Device, Model, Overwrite
from fastfill.cli.startup import loading
from fastfill.paste import PasteConfig, generate
from fastfill.paste.config import BLENDS, check_job, read_description

DEFAULT = PasteConfig()

Counts = tuple[int, int]
ImageFormat = Annotated[str, Option(metavar="[jpg|png]")]
FineTune = Annotated[float, Option(metavar="MINUTES", help="First fine-tune the inpainter on these scenes this long.")]
Workers = Annotated[int | None, Option(help="Processes. [default: one for each core]")]


def _as_defaults(context: typer.Context, path: Path | None) -> None:
    if path is not None:
        saved = read_description(path, "paste")["settings"]
        if unknown := sorted(saved.keys() - {each.name for each in context.command.params}):
            raise typer.BadParameter(f"{path} has a setting {unknown[0]!r}, which this command does not")
        context.default_map = {key: value for key, value in saved.items() if value is not None}


def paste(
    context: typer.Context,
    objects: Annotated[str, Option(metavar="SOURCE", help="RGBA files, photo and mask pairs, or COCO or YOLO labels.")],
    backgrounds: Annotated[str, Option(metavar="SOURCE", help="Images. Their COCO or YOLO labels are kept.")],
    count: Annotated[int, Option(metavar="N", help="Placements; each is rendered in each blend.")],
    out: Annotated[Path, Option("--out", "-o", help="The dataset's folder.")],
    distractors: Annotated[str | None, Option(metavar="SOURCE", help="Objects to paste on top, unlabelled.")] = None,
    photos: Annotated[str | None, Option(metavar="FOLDER", help="Images of COCO files. [default: images/]")] = None,
    category: Annotated[list[str] | None, Option(metavar="NAME", help="Paste only this category. Repeatable.")] = None,
    boxes: Annotated[bool, Option("--boxes", help="Paste an object that has no mask as its whole box.")] = False,
    invert_masks: Annotated[bool, Option("--invert-masks", help="Black is the object; in a .pbm, white.")] = False,
    min_side: Annotated[int, Option(metavar="PX", help="Leave out smaller objects.")] = DEFAULT.min_side,
    blend: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"{', '.join(BLENDS)} or all. Repeatable. [default: inpaint]")
    ] = None,
    gap: Annotated[int, Option(metavar="PX", help="How far the gap reaches on each side of a seam.")] = DEFAULT.gap,
    size: Annotated[str, Option(metavar="WxH", help='Of a scene, or "native" for its background\'s.')] = "640x480",
    per_scene: Annotated[Counts, Option(metavar="MIN MAX", help="Objects in a scene.")] = DEFAULT.per_scene,
    distractors_per_scene: Annotated[Counts, Option(metavar="MIN MAX")] = DEFAULT.distractors_per_scene,
    scale: Annotated[
        tuple[float, float], Option(metavar="MIN MAX", help="An object's longer side over the scene's shorter one.")
    ] = DEFAULT.scale,
    own_size: Annotated[bool, Option("--own-size", help="--scale multiplies the size in the source image.")] = False,
    rotation: Annotated[float, Option(metavar="DEGREES", help="The most, either way.")] = DEFAULT.rotation,
    flip: Annotated[bool, Option(help="Mirror half of the objects.")] = DEFAULT.flip,
    lighting: Annotated[float, Option(help="How much exposure, gamma and colour vary, 0 to 1.")] = DEFAULT.lighting,
    truncation: Annotated[float, Option(help="Fraction of a side that may be out of the frame.")] = DEFAULT.truncation,
    occlusion: Annotated[float, Option(help="Fraction of an object that others may hide.")] = DEFAULT.occlusion,
    seed: Annotated[int, Option(help="Decides every scene.")] = DEFAULT.seed,
    format: Annotated[
        str, Option(metavar="[coco|yolo|yolo-seg]", help="YOLO boxes or polygons come beside instances.json.")
    ] = DEFAULT.format,
    image_format: ImageFormat = DEFAULT.image_format,
    model: Model = None,
    fine_tune: FineTune = DEFAULT.fine_tune,
    device: Device = None,
    workers: Workers = None,
    shard: Annotated[str, Option(metavar="K/N", help="Make only the K-th of N parts, counting from 1.")] = "1/1",
    settings: Annotated[
        Path | None, Option(callback=_as_defaults, is_eager=True, help="A run's paste.json, for the options not given.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Paste objects on backgrounds, inpaint the seams, and write a labelled dataset.

    The same command again resumes, and a higher --count adds scenes. For several GPUs, start it with torchrun.
    """
    options: dict[str, Any] = context.params | {"blend": blend or DEFAULT.blend}
    del options["settings"]
    config = PasteConfig(**{name: options.pop(name) for name in vars(DEFAULT)})
    check_job(out, options, config, shard)  # before the wait for PyTorch
    with loading():
        from fastfill.paste import PasteDataset  # noqa: F401
    with reporting() as progress:
        generate(config=config, progress=progress, **options)
