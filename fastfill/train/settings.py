"""Building one checked `TrainConfig` from a preset, a TOML file and overrides."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin, get_type_hints

from fastfill.errors import InputError, require
from fastfill.train.config import ABLATIONS, PAPER_DISCRIMINATORS, PATCH_DISCRIMINATORS, PRESETS, SECTIONS, TrainConfig

T = TypeVar("T")
Settings = Mapping[str, Any]

_NOUNS = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}


def load_settings(config: TrainConfig | Settings | str | os.PathLike[str] | None, overrides: Settings) -> Settings:
    """Return `config` with `overrides` on top, as a mapping shaped like the TOML file."""
    if isinstance(config, TrainConfig):
        if "preset" in overrides:
            raise InputError("a TrainConfig holds every setting, so `preset` cannot be given with it")
        config = _settings_of(config, fine_tuning=bool(overrides.get("init", config.init)))
    elif isinstance(config, str | os.PathLike):
        config = read_toml(Path(config))
    return combine(config or {}, overrides)


def _settings_of(config: TrainConfig, fine_tuning: bool) -> Settings:
    """The architecture of a run that fine-tunes comes from its model."""
    settings = {key: value for key, value in dataclasses.asdict(config).items() if key not in _foreign(config.network)}
    settings[config.section].pop("guides", None)
    if fine_tuning:
        del settings[config.section]
    return settings | {"preset": "paper" if config.network == "cmgan" else config.network}


def _foreign(network: str) -> set[str]:
    """Return the settings that a run of `network` does not take."""
    return {"network", *(key for keys in SECTIONS.values() for key in keys)} - {*SECTIONS[network]}


def check_early(settings: Settings) -> None:
    """Refuse bad settings before anything is loaded. Those that depend on the model to fine-tune have to wait."""
    deferred: Settings = {keys[0]: {} for keys in SECTIONS.values()} | {"augment": {}}
    configure({**settings, **deferred} if settings.get("init") else settings)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file into plain dicts and lists."""
    try:
        return require("tomlkit", "train").parse(path.read_text("utf-8-sig")).unwrap()
    except InputError:
        raise
    except Exception as error:  # tomlkit's errors are not all ValueErrors
        raise InputError(f"cannot read {path} as TOML: {error}") from error


def combine(*layers: Settings) -> dict[str, Any]:
    """Merge mappings of settings, with later ones winning. A budget, in images or minutes, replaces the earlier one."""
    result: dict[str, Any] = {}
    for layer in layers:
        if layer.keys() & {"images", "minutes"}:
            result |= {"images": 0, "minutes": 0}
        for key, value in layer.items():
            both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = {**result[key], **value} if both else value
    return result


def configure(settings: Settings, architecture: Any = None) -> TrainConfig:
    """Apply `settings`, shaped like the TOML file, to the preset they name and then keep their `ablation` row.

    `architecture` is that of the model to fine-tune. It replaces the preset's, and picks the default preset.
    """
    settings = combine(settings)
    name = _typed("preset", settings.pop("preset", _default_preset(architecture)), Literal[tuple(PRESETS)])
    preset = PRESETS[name]
    if architecture and type(architecture) is not type(preset.architecture):
        raise InputError(f"the model to fine-tune is not of the {name} preset's kind; leave the preset out")
    if foreign := sorted(key for key in _foreign(preset.network) if settings.get(key)):
        raise InputError(f"the {name} preset has no setting {foreign[0]}")
    row = settings.pop("ablation", None)
    config = override(dataclasses.replace(preset, **{preset.section: architecture or preset.architecture}), settings)
    own = settings.get(preset.section, {})
    if "guides" in own:
        raise InputError(
            f"{preset.section}.guides records what was trained; choose the kinds to train with data.guides"
        )
    if architecture is None and "size" not in own:
        size = config.data.size * preset.architecture.size // preset.data.size
        config = override(config, {preset.section: {"size": size}})
    if row is not None:
        kept = ABLATIONS[_typed("ablation", row, Literal[tuple(ABLATIONS)])]
        off = {
            "perceptual": [],
            **dict.fromkeys(("pixel", "tokens", "matching", *PAPER_DISCRIMINATORS, *PATCH_DISCRIMINATORS), 0),
        }
        config = override(config, {"loss": {term: zero for term, zero in off.items() if term not in kept}})
    return config


def _default_preset(architecture: Any) -> str:
    if getattr(architecture, "widths", None) == PRESETS["paper"].generator.widths:
        return "paper"
    alike = (name for name, preset in PRESETS.items() if type(preset.architecture) is type(architecture))
    return next((name for name in alike if name != "paper"), "compact")


def override(section: T, settings: Any, prefix: str = "") -> T:
    """Return a copy of a frozen dataclass with `settings` applied. Unknown keys and wrong types are named."""
    if not isinstance(settings, Mapping):
        raise InputError(f"{prefix[:-1]} must be a table, got {settings!r}")
    hints, changes = get_type_hints(type(section)), {}
    hints = {name: hint for name, hint in hints.items() if get_origin(hint) is not ClassVar}
    for key, value in settings.items():
        if key not in hints:
            close = difflib.get_close_matches(key, hints, 1)
            advice = f"did you mean {prefix}{close[0]}?" if close else f"the settings here are {', '.join(hints)}"
            raise InputError(f"unknown setting {prefix}{key}; {advice}")
        if dataclasses.is_dataclass(hints[key]):
            changes[key] = override(getattr(section, key), value, f"{prefix}{key}.")
        else:
            changes[key] = _typed(prefix + key, value, hints[key])
    try:
        return dataclasses.replace(section, **changes)  # type: ignore[type-var]
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{prefix[:-1]}: {error}") from error


def _typed(name: str, value: Any, hint: Any) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    if origin is UnionType:  # X | None
        return None if value is None else _typed(name, value, args[0])
    if origin is Literal:
        if value in args:
            return value
        expected = f"one of {', '.join(args)}"
    elif origin is tuple:
        if isinstance(value, list | tuple) and (args[-1] is ... or len(value) == len(args)):
            return tuple(_typed(f"{name}[{i}]", item, args[0]) for i, item in enumerate(value))
        expected = "a list" if args[-1] is ... else f"a list of {len(args)}"
    elif origin is Mapping:
        if isinstance(value, Mapping):
            return {key: _typed(f"{name}.{key}", item, args[1]) for key, item in value.items()}
        expected = "a table"
    else:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if type(value) is hint or (hint is float and type(value) is int):
            return hint(value)
        expected = _NOUNS[hint]
    raise InputError(f"{name} must be {expected}, got {value!r}")
