"""Scores for fills: per photo (`HoleScores`), and for whole sets (FID, U-IDS, P-IDS)."""

from fastfill.metrics.holes import HoleScores

__all__ = ["HoleScores"]
