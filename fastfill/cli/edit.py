"""fastfill edit"""

import inspect
import json
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from fastfill.cli.console import hush_transformers, show
from fastfill.cli.options import Chosen, Common, Device, FirstModel, Image, Labels, Layout, Method, Segmenter
from fastfill.cli.startup import loading
from fastfill.ranks import join

if TYPE_CHECKING:
    from fastfill.inpaint.editor.edits import Edit
    from fastfill.inpaint.editor.scene import Scene
    from fastfill.io.edit_files import EditInput

edit = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Edit a photo by its layout.")


class Removal(str, Enum):
    plain = "plain"
    refill = "refill"
    predict = "predict"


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


def _numbers(text: str, option: str, form: str) -> tuple[int, ...]:
    """Parse whole numbers with commas between them, as many as in `form`."""
    try:
        return tuple(int(part) for part, _ in zip(text.split(","), form.split(","), strict=True))
    except ValueError:
        raise typer.BadParameter(f"{option} takes {form} in whole pixels, got {text!r}") from None


def _check_labels(layout: Path | None, labels: str | None) -> None:
    if labels and not layout:
        raise typer.BadParameter("--labels needs --layout")


@loading()
def _open(source: "EditInput", **models: Any) -> "Scene":
    hush_transformers()
    from fastfill.inpaint.editor import Editor

    return Editor(**models).open(source.photo, source.layout)


def _run(
    common: Common, chosen: Chosen, make: Callable[["Scene", list[Any]], "Edit"], optional: bool = False, **models: Any
) -> "Edit | None":
    """Check the input, `make` the edit from the scene and the choices, and write it. The leading rank returns it."""
    from fastfill.io.categories import class_of
    from fastfill.io.edit_files import EditOutputs, read_edit_input
    from fastfill.io.encoding import check_writable

    if not optional and chosen == Chosen():
        raise typer.BadParameter("choose what to edit with --class, --instance, --point or --mask; see `edit list`")
    _check_labels(common.layout, common.labels)
    for name in chosen.classes or ():
        class_of(name)
    points = [_numbers(point, "--point", "X,Y") for point in chosen.point or ()]
    outputs = EditOutputs(
        common.out,
        variants=common.variants,
        seed=common.seed,
        quality=common.quality,
        save_layout=common.save_layout,
        save_region=common.save_region,
        overwrite=common.overwrite,
    )
    source = read_edit_input(common.image, common.layout, common.labels, chosen.mask or (), outputs.paths)
    check_writable(source.photo, outputs.format, common.quality)
    with join(f"edit {common.out.resolve()} {outputs.variants}") as ranks:
        device = ranks.device(common.device)
        scene = _open(source, model=common.model, segmenter=common.segmenter, device=device, **models)
        made = make(scene, [*(chosen.classes or ()), *(chosen.instance or ()), *points, *source.masks])
        made.write(outputs, ranks)
        return made if ranks.leads else None


@edit.command("list")
def list_instances(
    image: Image,
    out: Annotated[Path | None, Option("--out", "-o", help="Draw them, numbered, in this file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    layout: Layout = None,
    labels: Labels = None,
    segmenter: Segmenter = None,
    device: Device = None,
) -> None:
    """List a photo's instances, with the numbers that --instance takes."""
    from fastfill.io.edit_files import read_edit_input, write_image
    from fastfill.io.encoding import format_of

    _check_labels(layout, labels)
    if out:
        format_of(out)  # a wrong suffix is refused without the wait for the models
    scene = _open(read_edit_input(image, layout, labels, (), [out] if out else []), segmenter=segmenter, device=device)
    if out:
        write_image(scene.draw(), out)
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
    method: Annotated[Removal | None, Option(help="Fill with no layout, or find one. [default: plain]")] = None,
    first_model: FirstModel = None,
) -> None:
    """Take instances away, and fill in what is behind them."""
    how, grow = method and method.value, common.grow
    _run(common, chosen, lambda scene, choices: scene.remove(*choices, grow=grow, method=how), first_model=first_model)


@_command
def insert(
    common: Common,
    category: Annotated[str, Option("--class", help="What to add, by name or COCO id.")],
    mask: Annotated[Path | None, Option(help="Its shape, in white.")] = None,
    box: Annotated[str | None, Option(metavar="X0,Y0,X1,Y1", help="Its shape, as a box.")] = None,
) -> None:
    """Add an instance of a class in a given shape."""
    if (mask is None) == (box is None):
        raise typer.BadParameter("give the shape with one of --mask and --box")
    corners = [] if box is None else [_numbers(box, "--box", "X0,Y0,X1,Y1")]
    chosen = Chosen(classes=[category], mask=[mask] if mask else None)
    _run(common, chosen, lambda scene, choices: scene.insert(*choices, *corners, grow=common.grow))


@_command
def replace(
    common: Common,
    chosen: Chosen,
    to: Annotated[str | None, Option(help="The new class. [default: a new instance of the same]")] = None,
) -> None:
    """Redraw instances in their own outlines."""
    from fastfill.io.categories import class_of

    if to is not None:
        class_of(to)  # a wrong name is refused without the wait for the models
    _run(common, chosen, lambda scene, choices: scene.replace(*choices, to=to, grow=common.grow))


@_command
def move(
    common: Common,
    chosen: Chosen,
    by: Annotated[str, Option(metavar="DX,DY", help="Pixels to the right and down.")] = "0,0",
    scale: Annotated[float, Option(min=0.01, max=100, help="About the centre of their box.")] = 1,
    regenerate: Annotated[bool, Option("--regenerate", help="Draw them anew; do not take their pixels.")] = False,
    method: Annotated[Method | None, Option(help="How the layout behind is found. [default: predict]")] = None,
    first_model: FirstModel = None,
) -> None:
    """Shift or scale instances, and fill the old place and the new."""
    right, down = _numbers(by, "--by", "DX,DY")
    how, grow = method and method.value, common.grow

    def make(scene: "Scene", choices: list[Any]) -> "Edit":
        return scene.move(*choices, by=(right, down), scale=scale, regenerate=regenerate, grow=grow, method=how)

    _run(common, chosen, make, first_model=first_model)


@_command
def anonymize(
    common: Common,
    chosen: Chosen,
    threshold: Annotated[float | None, Option(min=0, max=1, help="A person's least score. [default: 0.2]")] = None,
    detector: Annotated[str | None, Option(help="A DETR's folder or hub id. [default: detr-resnet-50]")] = None,
) -> None:
    """Regenerate every person, and whatever else is chosen. Finding nobody is an error.

    The result keeps no metadata but its colour profile and resolution. Some persons are missed, so look at it.
    """

    def make(scene: "Scene", choices: list[Any]) -> "Edit":
        return scene.anonymize(*choices, threshold=threshold, grow=common.grow)

    if made := _run(common, chosen, make, optional=True, detector=detector):
        show(f"anonymised {made.count} {'person' if made.count == 1 else 'persons'}")
