"""Measuring each fill, and reducing the measurements to scores."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastfill.data.loader import to_image
from fastfill.errors import InputError
from fastfill.metrics.cases import Case
from fastfill.metrics.config import INCEPTION
from fastfill.metrics.features import HubNetwork, Inception
from fastfill.metrics.holes import HoleScores
from fastfill.metrics.results import Score
from fastfill.metrics.sets import discriminative_scores, fid_samples, frechet_distance, ids_samples

Measurement = dict[str, Any]
"""One fill's image index, kind of hole, hole fraction and hole scores, and any real and fake features."""


class SetScores:
    """Computes FID, U-IDS and P-IDS on one feature network, which is kept only if there are enough `images`."""

    def __init__(self, name: str, images: int, device: torch.device | str) -> None:
        self.name, self.width, self.problem = name, Inception.width, ""
        self.network: Callable[[Tensor], Tensor] | None = None
        if name != INCEPTION:
            network = HubNetwork(name, device)
            self.width = network(torch.zeros(1, 3, 224, 224)).shape[1]
            self.network = network if images >= fid_samples(self.width) else None
        elif images >= fid_samples(self.width):
            try:
                self.network = Inception(device)
            except InputError as error:  # the other scores stand without it
                self.problem = f"{error} (or name another network with `features`)"

    def __call__(self, rows: Sequence[Measurement]) -> Iterator[tuple[str, float | None, str | None]]:
        """Yield each metric's label, and either its value or the reason why it has none."""
        label = "" if self.name == INCEPTION else f" ({self.name})"
        for metrics, needed, compute in (
            (["FID"], fid_samples(self.width), lambda real, fake: [frechet_distance(real, fake)]),
            (["U-IDS", "P-IDS"], ids_samples(self.width), discriminative_scores),
        ):
            few = f"needs at least {needed:,} photos for {self.width:,} features, and there are {len(rows):,}"
            if reason := few if len(rows) < needed else self.problem:
                yield from ((metric + label, None, reason) for metric in metrics)
            else:
                values = compute(*(np.stack([row[key] for row in rows]) for key in ("real", "fake")))
                yield from ((metric + label, value, None) for metric, value in zip(metrics, values, strict=True))


class Tally:
    """Collects one tool's measurements, and scores them by kind of hole. Only the hole is taken from a fill."""

    def __init__(self, hole_scores: HoleScores, set_scores: SetScores | None = None) -> None:
        self.hole_scores, self.set_scores = hole_scores, set_scores
        self.rows: list[Measurement] = []

    def add(self, cases: Sequence[Case], fills: Sequence[np.ndarray]) -> None:
        """Measure the fills, uint8 [H, W, 3] each, of one image's cases. The image goes through each network once."""
        pixels = [cases[0].photo, *(case.composite(fill) for case, fill in zip(cases, fills, strict=True))]
        images = to_image(torch.from_numpy(np.stack(pixels)))
        holes = torch.from_numpy(np.stack([case.hole for case in cases]))[:, None].float()
        scores = self.hole_scores(images[1:], images[:1], holes) | {"hole": holes.mean((1, 2, 3))}
        columns = {name: score.tolist() for name, score in scores.items()}
        if self.set_scores and self.set_scores.network:
            real, *fakes = self.set_scores.network(images).cpu().numpy().copy()
            columns |= {"real": [real] * len(cases), "fake": fakes}
        for i, case in enumerate(cases):
            self.rows.append({"index": case.index, "masks": case.masks} | {key: columns[key][i] for key in columns})

    def scores(self) -> list[Score]:
        """Return one score for each metric and kind of hole."""
        scores = []
        for masks in dict.fromkeys(row["masks"] for row in self.rows):
            rows = [row for row in self.rows if row["masks"] == masks]
            hole = float(np.mean([row["hole"] for row in rows]))
            score = partial(Score, masks=masks, hole_fraction=hole, samples=len(rows))
            if self.set_scores:
                for metric, value, reason in self.set_scores(rows):
                    scores.append(score(metric, value, network=self.set_scores.name, reason=reason))
            for metric, key in (("hole distance", "distance"), ("texture", "texture"), ("PSNR", "psnr")):
                values, name = [row[key] for row in rows], self.hole_scores.network.name if key == "distance" else None
                error = float(np.std(values, ddof=1) / len(rows) ** 0.5) if len(rows) > 1 else None
                scores.append(score(metric, float(np.mean(values)), network=name, per_image=True, standard_error=error))
        return scores
