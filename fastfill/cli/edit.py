"""fastfill edit"""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from fastfill.cli.console import show
from fastfill.cli.options import (
    Device,
    FirstModel,
    Labels,
    Method,
    Model,
    Overwrite,
    Quality,
    SaveLayout,
    Seed,
    Segmenter,
)

edit = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Edit a photo by its layout.")

Image = Annotated[Path, typer.Argument(help="A photo.")]
Layout = Annotated[Path | None, typer.Option(help="The photo's panoptic PNG or class map. [default: segment it]")]


class Removal(str, Enum):
    plain = "plain"
    refill = "refill"
    predict = "predict"


@dataclass(frozen=True)
class Common:
    """The options of every edit."""

    image: Image
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write.")]
    variants: Annotated[int, typer.Option(min=1, max=1000, help="Write OUT-1, OUT-2... with seeds counting up.")] = 1
    seed: Seed = 0
    grow: Annotated[int | None, typer.Option(min=0, metavar="PX", help="The margin. [default: by photo size]")] = None
    save_layout: SaveLayout = None
    save_region: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Write what may have changed.")] = None
    layout: Layout = None
    labels: Labels = None
    quality: Quality = None
    model: Model = None
    segmenter: Segmenter = None
    device: Device = None
    overwrite: Overwrite = False


@dataclass(frozen=True)
class Chosen:
    """The options that choose instances. Each may be repeated, and the choices add up."""

    classes: Annotated[list[str] | None, typer.Option("--class", metavar="NAME", help="Every instance of a class.")] = (
        None
    )
    instance: Annotated[list[int] | None, typer.Option(metavar="N", help="An instance, as `edit list` numbers it.")] = (
        None
    )
    point: Annotated[list[str] | None, typer.Option(metavar="X,Y", help="The instance at a pixel.")] = None
    mask: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="An instance, outlined by a mask.")] = None


def _command(function: Callable[..., None]) -> None:
    """Add a command, with the fields of its `Common` and `Chosen` parameters as options."""
    own = inspect.signature(function).parameters
    groups = {name: each.annotation for name, each in own.items() if each.annotation in (Common, Chosen)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def run(**values: Any) -> None:
        given = {name: groups[name](**{field: values.pop(field) for field in fields[name]}) for name in groups}
        function(**given, **values)

    flat = [each for name in own if name != "common" for each in fields.get(name, {name: own[name]}).values()]
    flat = [each.replace(kind=each.KEYWORD_ONLY) for each in (*flat, *fields["common"].values())]
    vars(run)["__signature__"] = inspect.Signature(flat)
    edit.command(function.__name__, help=function.__doc__)(run)


@edit.command("list")
def list_instances(
    image: Image,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Draw them, numbered, in this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    layout: Layout = None,
    labels: Labels = None,
    segmenter: Segmenter = None,
    device: Device = None,
) -> None:
    """List a photo's instances, with the numbers that --instance takes."""
    from fastfill.cli.editing import Source, save_picture

    source = Source(image, layout, labels, [out] if out else [])
    scene = source.open(segmenter=segmenter, device=device)
    if out:
        save_picture(scene.draw(), out)
    fields = ("number", "name", "thing", "score", "box", "area")
    if as_json:
        show(json.dumps([{field: getattr(each, field) for field in fields} for each in scene.instances]))
        return
    show(f"{'number':>6}  {'class':<16}{'score':>5}{'pixels':>10}  box")
    for each in scene.instances:
        score = "" if each.score is None else f"{each.score:.2f}"
        show(f"{each.number:>6}  {each.name:<16}{score:>5}{each.area:>10}  {','.join(map(str, each.box))}")


@_command
def remove(
    common: Common,
    chosen: Chosen,
    method: Annotated[Removal | None, typer.Option(help="Fill with no layout, or find one. [default: plain]")] = None,
    first_model: FirstModel = None,
) -> None:
    """Take instances away, and fill in what is behind them."""
    from fastfill.cli.editing import Run

    run = Run(common, chosen)
    scene = run.open(first_model=first_model)
    run.save(scene.remove(*run.choices, grow=common.grow, method=method and method.value))


@_command
def insert(
    common: Common,
    category: Annotated[str, typer.Option("--class", help="What to add, by name or COCO id.")],
    mask: Annotated[Path | None, typer.Option(help="Its shape, in white.")] = None,
    box: Annotated[str | None, typer.Option(metavar="X0,Y0,X1,Y1", help="Its shape, as a box.")] = None,
) -> None:
    """Add an instance of a class in a given shape."""
    from fastfill.cli.editing import Run, numbers

    if (mask is None) == (box is None):
        raise typer.BadParameter("give the shape with one of --mask and --box")
    corners = [] if box is None else [numbers(box, "--box", "X0,Y0,X1,Y1")]
    run = Run(common, Chosen(classes=[category], mask=[mask] if mask else None))
    run.save(run.open().insert(*run.choices, *corners, grow=common.grow))


@_command
def replace(
    common: Common,
    chosen: Chosen,
    to: Annotated[str | None, typer.Option(help="The new class. [default: a new instance of the same]")] = None,
) -> None:
    """Redraw instances in their own outlines."""
    from fastfill.cli.editing import Run
    from fastfill.io.categories import class_of

    if to is not None:
        class_of(to)  # a wrong name is refused without the wait for the models
    run = Run(common, chosen)
    run.save(run.open().replace(*run.choices, to=to, grow=common.grow))


@_command
def move(
    common: Common,
    chosen: Chosen,
    by: Annotated[str, typer.Option(metavar="DX,DY", help="Pixels to the right and down.")] = "0,0",
    scale: Annotated[float, typer.Option(min=0.01, max=100, help="About the centre of their box.")] = 1,
    regenerate: Annotated[bool, typer.Option("--regenerate", help="Draw them anew; do not take their pixels.")] = False,
    method: Annotated[Method | None, typer.Option(help="How the layout behind is found. [default: predict]")] = None,
    first_model: FirstModel = None,
) -> None:
    """Shift or scale instances, and fill the old place and the new."""
    from fastfill.cli.editing import Run, numbers

    right, down = numbers(by, "--by", "DX,DY")
    run = Run(common, chosen)
    scene, how = run.open(first_model=first_model), method and method.value
    run.save(
        scene.move(*run.choices, by=(right, down), scale=scale, regenerate=regenerate, grow=common.grow, method=how)
    )


@_command
def anonymize(
    common: Common,
    chosen: Chosen,
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="A person's least score. [default: 0.2]")
    ] = None,
    detector: Annotated[str | None, typer.Option(help="A DETR's folder or hub id. [default: detr-resnet-50]")] = None,
) -> None:
    """Regenerate every person, and whatever else is chosen. Finding nobody is an error.

    The result keeps no metadata but its colour profile and resolution. Some persons are missed, so look at it.
    """
    from fastfill.cli.editing import Run

    run = Run(common, chosen, optional=True)
    done = run.open(detector=detector).anonymize(*run.choices, threshold=threshold, grow=common.grow)
    run.save(done)
    show(f"anonymised {done.count} {'person' if done.count == 1 else 'persons'}")
