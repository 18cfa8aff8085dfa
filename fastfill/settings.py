"""Keyword arguments in place of a config's fields."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from fastfill.errors import InputError

Config = TypeVar("Config", bound=Any)


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Return the dataclass `config` with `settings` in place of its fields."""
    if unknown := settings.keys() - {field.name for field in fields(config)}:
        raise InputError(f"unknown setting {min(unknown)}")
    return replace(config, **settings)
