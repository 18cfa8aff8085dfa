"""The settings of `generate` and `generate_static`, and their checks. This module does not import torch."""

import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastfill.errors import InputError
from fastfill.paths import PathLike

BLENDS = ("none", "gaussian", "box", "motion", "poisson", "inpaint")
LONGEST_SIDE = 8192
WIDEST_GAP = 16
MAX_OBJECTS = 1000
MAX_SCENES = 10_000_000
MAX_WORKERS = 256

Rule = tuple[Callable[[Any], Any], Callable[[Any], object], str]  # a conversion, a test of its result, and their text


@dataclass(frozen=True)
class PasteConfig:
    """The settings of `generate` and `PasteDataset`. The last three apply only to `generate`."""

    seed: int = 0
    size: tuple[int, int] | None = (640, 480)  # width and height, or "WxH"; None or "native" keeps each background's
    blend: tuple[str, ...] = ("inpaint",)  # every placement is rendered in each
    gap: int = 2  # the radius of the dilation and of the erosion
    per_scene: tuple[int, int] = (1, 4)
    distractors_per_scene: tuple[int, int] = (2, 4)
    scale: tuple[float, float] = (0.25, 0.6)  # an object's longer side over the scene's shorter one
    own_size: bool = False  # `scale` multiplies the object's size in its source image instead
    rotation: float = 30.0  # degrees, either way
    flip: bool = True
    lighting: float = 0.2
    truncation: float = 0.25  # the fraction of an object's width, and of its height, that may lie outside the frame
    occlusion: float = 0.75  # the fraction of an object's pixels that later ones may hide
    min_side: int = 6  # smaller objects are left out
    category: tuple[str, ...] = ()  # paste only these
    boxes: bool = False  # paste an object that has no mask as its whole box
    invert_masks: bool = False
    format: str = "coco"  # "yolo" (boxes) and "yolo-seg" (polygons) are written beside the COCO labels
    image_format: str = "jpg"
    fine_tune: float = 0.0  # minutes for which the model is first trained on the backgrounds

    def __post_init__(self) -> None:
        _check_fields(self, _PASTE_RULES)
        blends = tuple(blend for blend in BLENDS if blend in self.blend or "all" in self.blend)
        object.__setattr__(self, "blend", blends)
        if self.fine_tune and "inpaint" not in blends:
            raise InputError("`fine_tune` is for the blend inpaint, which `blend` leaves out")


@dataclass(frozen=True)
class StaticConfig:
    """The settings of `generate_static`."""

    count: int = 500  # frames to make
    start: int = 0  # the footage is used from this frame
    stop: int | None = None  # to before this one
    frames: int = 200  # objects are cut from this many
    per_scene: tuple[int, int] = (1, 6)
    occlusion: float = 0.25  # the fraction of an object's pixels that nearer ones may hide
    blend: str = "inpaint"
    gap: int = 2  # the radius of the dilation
    seed: int = 0
    image_format: str = "jpg"
    fine_tune: float = 0.0  # minutes for which the model is first trained on the footage

    def __post_init__(self) -> None:
        _check_fields(self, _STATIC_RULES)


def check_job(out: PathLike, sources: Mapping[str, Any], config: PasteConfig, shard: str) -> tuple[int, int]:
    """Refuse what `generate` can refuse without reading a source, and return the K and N of `shard`."""
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(shard))) or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"`shard` must be K/N with K from 1 to N, got {shard!r}")
    for name in ("objects", "backgrounds", "distractors"):
        if sources[name] is not None and Path(out).resolve().is_relative_to(Path(sources[name]).resolve()):
            raise InputError(f"{out} is inside the {name} {sources[name]}, which its scenes would join")
    if config.fine_tune and int(match[2]) > 1:
        raise InputError(
            "each shard would train another model; run once with `fine_tune`, then give all `model` OUT/inpainter"
        )
    return int(match[1]), int(match[2])


def read_description(path: Path, command: str) -> dict[str, Any]:
    """Read the "settings", "fingerprints" and "run" of a paste.json or a paste-static.json."""
    try:
        content = json.loads(path.read_bytes())
        settings, fingerprints = dict(content["settings"]), dict(content["fingerprints"])
        if "size" in settings:  # which may be stored as it was typed, such as 640X480
            settings["size"] = format_size(_parse_size(settings["size"]))
        return {"run": content.get("run"), "settings": settings, "fingerprints": fingerprints}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a {command}.json as fastfill {command} writes it") from error


def format_size(size: tuple[int, ...] | None) -> str:
    """Return a size as paste.json stores it."""
    return "x".join(map(str, size)) if size else "native"


def _parse_size(size: Any) -> tuple[int, ...] | None:
    if size is None or (isinstance(size, str) and size == "native"):
        return None
    return tuple(map(int, size.lower().split("x"))) if isinstance(size, str) else _integers(size)


def checked(name: str, value: Any, rule: Rule) -> Any:
    """Return the setting `value` in its proper type, or refuse it."""
    convert, is_valid, text = rule
    try:
        if is_valid(converted := convert(value)):
            return converted
    except (TypeError, ValueError):
        pass
    raise InputError(f"`{name}` must be {text}, got {value!r}")


def whole_number(low: int, high: float = math.inf) -> Rule:
    """Return the rule for an integer from `low` to `high`."""
    limits = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
    return operator.index, lambda value: low <= value <= high, f"a whole number {limits}"


def _check_fields(config: object, rules: dict[str, Rule]) -> None:
    """Types are made uniform, so that 30 from Python and 30.0 from the command are stored as the same setting."""
    for name, rule in rules.items():
        if name != "stop" or getattr(config, name) is not None:
            object.__setattr__(config, name, checked(name, getattr(config, name), rule))


def _number(low: float, high: float) -> Rule:
    return float, lambda value: low <= value <= high, f"from {low} to {high}"


def _one_of(*choices: str) -> Rule:
    return str, choices.__contains__, f"one of {', '.join(choices)}"


def _integers(values: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, values))


def _names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _is_range(pair: tuple[float, ...], high: float) -> bool:
    return len(pair) == 2 and 0 <= pair[0] <= pair[1] <= high


_COUNTS: Rule = (
    _integers,
    lambda pair: _is_range(pair, MAX_OBJECTS),
    f"two counts from 0 to {MAX_OBJECTS}, the lower first",
)
_SHARED_RULES: dict[str, Rule] = {
    "seed": (operator.index, lambda _: True, "a whole number"),
    "gap": whole_number(1, WIDEST_GAP),
    "per_scene": _COUNTS,
    "occlusion": _number(0, 1),
    "image_format": _one_of("jpg", "png"),
    "fine_tune": (float, lambda minutes: minutes >= 0, "at least 0"),
}
_PASTE_RULES: dict[str, Rule] = _SHARED_RULES | {
    "size": (
        _parse_size,
        lambda size: size is None or (len(size) == 2 and all(16 <= side <= LONGEST_SIDE for side in size)),
        f'like 640x480, with 16 to {LONGEST_SIDE} a side, or "native"',
    ),
    "blend": (
        lambda names: tuple(name.strip().lower() for name in ",".join(_names(names)).split(",")),
        lambda names: set(names) <= {*BLENDS, "all"},
        f"all, or some of {', '.join(BLENDS)}",
    ),
    "distractors_per_scene": _COUNTS,
    "scale": (
        lambda pair: tuple(map(float, pair)),
        lambda pair: _is_range(pair, 100) and pair[0] > 0,
        "two numbers over 0, the lower first",
    ),
    "rotation": _number(0, 180),
    "lighting": _number(0, 1),
    "truncation": (float, lambda fraction: 0 <= fraction < 1, "at least 0 and under 1"),
    "min_side": whole_number(1),
    "category": (lambda names: tuple(sorted(_names(names))), lambda _: True, "a name or a list of names"),
    "format": _one_of("coco", "yolo", "yolo-seg"),
}
_STATIC_RULES: dict[str, Rule] = _SHARED_RULES | {
    "count": whole_number(1, 999_999),  # CDnet's file names have six digits
    "start": whole_number(0),
    "stop": whole_number(1),
    "frames": whole_number(1, 10_000),
    "blend": _one_of(*BLENDS),
}
