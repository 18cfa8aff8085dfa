"""Scores for fills: per image (`HoleScores`), for whole sets (FID, U-IDS, P-IDS), and `evaluate`, which gives both."""

import importlib
from typing import TYPE_CHECKING, Any

from fastfill.metrics.config import EvaluateConfig
from fastfill.metrics.results import Evaluation, Score

if TYPE_CHECKING:
    from fastfill.metrics.evaluation import evaluate
    from fastfill.metrics.holes import HoleScores

__all__ = ["EvaluateConfig", "Evaluation", "HoleScores", "Score", "evaluate"]

_HOMES = {"evaluate": "evaluation", "HoleScores": "holes"}  # these import PyTorch, so they load on first use


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
