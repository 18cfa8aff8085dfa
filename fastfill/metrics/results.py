"""The results of an evaluation, as objects, as JSON and as a table."""

from dataclasses import dataclass, field
from typing import Any

from fastfill.metrics.config import EvaluateConfig


@dataclass(frozen=True)
class Score:
    """One metric under one kind of hole."""

    metric: str
    """Its label in the table, such as "FID" or "hole distance"."""
    value: float | None
    """None if it cannot be given, and then `reason` says why."""
    masks: str
    hole_fraction: float
    """The mean fraction of an image that its hole covers."""
    samples: int
    network: str | None = None
    """The feature network, if the metric uses one."""
    per_image: bool = False
    """Whether `value` is a mean over images. Such a mean of two or more has a `standard_error`."""
    standard_error: float | None = None
    reason: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """Return the score's record in the JSON report."""
        return {
            "metric": self.metric,
            "value": self.value,
            **({"standard_error": self.standard_error} if self.per_image else {}),
            "network": self.network,
            **({"reason": self.reason} if self.reason else {}),
            "masks": self.masks,
            "hole_share": self.hole_fraction,
            "samples": self.samples,
        }

    def __str__(self) -> str:
        if self.value is None:
            return "n/a"
        if "-IDS" in self.metric:
            return f"{self.value:.2%}"
        digits, error = 2 if self.metric == "PSNR" else 3, self.standard_error
        return f"{self.value:.{digits}f}" + ("" if error is None else f" +/- {error:.{digits}f}")


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found. `str` gives it as a table."""

    tool: str
    """The name of the model, or the folder of fills."""
    datasets: tuple[str, ...]
    config: EvaluateConfig
    scores: tuple[Score, ...]
    """Empty after an export."""
    skipped: dict[str, str]
    """The path of each unreadable image, with the cause."""
    leads: bool = field(default=True, compare=False)
    """Whether this is the one process of the job that should report the result."""

    def score(self, metric: str, masks: str) -> Score:
        """Return the score that has the label `metric`, under the kind of hole `masks`."""
        return {(score.metric, score.masks): score for score in self.scores}[metric, masks]

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON report."""
        return {
            "fills" if self.config.fills else "model": self.tool,
            **{name: getattr(self.config, name) for name in ("size", "seed", "guide")},
            "dataset": list(self.datasets),
            "skipped": self.skipped,
            "scores": [score.as_dict() for score in self.scores],
        }

    def __str__(self) -> str:
        rows: dict[str, list[str]] = {"masks": [], "photos": [], "hole": []}
        notes: dict[str, list[str]] = {}
        for score in self.scores:
            if score.masks not in rows["masks"]:
                rows["masks"].append(score.masks)
                rows["photos"].append(f"{score.samples:,}")
                rows["hole"].append(f"{score.hole_fraction:.0%}")
            rows.setdefault(score.metric, []).append(str(score))
            note = score.reason or (score.network and f"on {score.network}")
            if note and score.metric not in notes.setdefault(note, []):
                notes[note].append(score.metric)
        width = max(map(len, rows))
        return "\n".join(
            [
                f"{self.tool}: {self.config.size} px, seed {self.config.seed}, guide {self.config.guide}\n",
                *(name.ljust(width) + "".join(cell.rjust(18) for cell in cells) for name, cells in rows.items()),
                "",
                *(f"{', '.join(metrics)}: {note}" for note, metrics in notes.items()),
                *([f"Unreadable photos skipped: {len(self.skipped)}"] if self.skipped else []),
            ]
        )
