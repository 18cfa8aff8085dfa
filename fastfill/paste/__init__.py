"""Labelled training data from pasted objects, with inpainted seams (DeePaste)."""

from typing import TYPE_CHECKING, Any

from fastfill.paste.config import PasteConfig, StaticConfig
from fastfill.paste.generation import PasteResult, generate
from fastfill.paste.static.generation import StaticResult, generate_static

if TYPE_CHECKING:
    from fastfill.paste.dataset import PasteDataset

__all__ = ["PasteConfig", "PasteDataset", "PasteResult", "StaticConfig", "StaticResult", "generate", "generate_static"]


def __getattr__(name: str) -> Any:
    if name != "PasteDataset":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fastfill.paste.dataset import PasteDataset  # on first use, because it imports PyTorch

    return PasteDataset
