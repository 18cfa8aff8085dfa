"""Scoring a tool's fills over a set of cases."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastfill.data.loader import to_image
from fastfill.errors import InputError
from fastfill.metrics import sets
from fastfill.metrics.cases import Case
from fastfill.metrics.features import INCEPTION, HubNetwork, Inception
from fastfill.metrics.holes import HoleScores


class SetScores:
    """FID, U-IDS and P-IDS on one named network, or the reason why they cannot be given."""

    def __init__(self, name: str, photos: int, device: torch.device | str) -> None:
        self.name, self.width, self.problem = name, Inception.width, ""
        self.network: Callable[[Tensor], Tensor] | None = None
        if name != INCEPTION:
            network = HubNetwork(name, device)
            self.width = network(torch.zeros(1, 3, 224, 224)).shape[1]
            self.network = network if photos >= sets.fid_samples(self.width) else None
        elif photos >= sets.fid_samples(self.width):
            try:
                self.network = Inception(device)
            except InputError as error:  # the other scores stand without it
                self.problem = f"{error} (or name another network with --features)"

    def __call__(self, photos: int, real: list[np.ndarray], fake: list[np.ndarray]) -> list[dict[str, Any]]:
        def score(names: Sequence[str], needed: int, compute: Callable[..., Sequence[float]]) -> list[dict[str, Any]]:
            few = f"needs at least {needed:,} photos for {self.width:,} features, and there are {photos:,}"
            reason = few if photos < needed else self.problem
            values = [None] * len(names) if reason else compute(np.stack(real), np.stack(fake))
            label = "" if self.name == INCEPTION else f" ({self.name})"
            return [
                {"metric": name + label, "value": value, "network": self.name} | ({"reason": reason} if reason else {})
                for name, value in zip(names, values, strict=True)
            ]

        fid = score(["FID"], sets.fid_samples(self.width), lambda *both: [sets.frechet_distance(*both)])
        return fid + score(["U-IDS", "P-IDS"], sets.ids_samples(self.width), sets.discriminative_scores)


class Tally:
    """Collects one tool's scores by kind of mask. Only the hole is taken from a fill; the rest is the photo's."""

    def __init__(self, hole_scores: HoleScores, set_scores: SetScores | None = None) -> None:
        self.hole_scores, self.set_scores = hole_scores, set_scores
        self._values: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))

    def add(self, cases: Sequence[Case], fills: Sequence[np.ndarray]) -> None:
        """The cases of one photo, which then passes through each network once."""
        pictures = [cases[0].photo, *(case.composite(fill) for case, fill in zip(cases, fills, strict=True))]
        images = to_image(torch.from_numpy(np.stack(pictures)))
        holes = torch.from_numpy(np.stack([case.hole for case in cases]))[:, None].float()
        scores = self.hole_scores(images[1:], images[:1], holes) | {"hole": holes.mean((1, 2, 3))}
        values: dict[str, Any] = {name: score.tolist() for name, score in scores.items()}
        if self.set_scores and self.set_scores.network:
            real, *fakes = self.set_scores.network(images).cpu().numpy().copy()
            values |= {"real": [real] * len(cases), "fake": fakes}
        for name, each in values.items():
            for case, value in zip(cases, each, strict=True):
                self._values[case.masks][name].append(value)

    def scores(self) -> list[dict[str, Any]]:
        """One record per metric and kind of mask, each with its sample count and feature network."""
        records = []
        for masks, values in self._values.items():
            photos = len(values["hole"])
            rows = self.set_scores(photos, values["real"], values["fake"]) if self.set_scores else []
            for metric, key in (("hole distance", "distance"), ("texture", "texture"), ("PSNR", "psnr")):
                error = float(np.std(values[key], ddof=1) / photos**0.5) if photos > 1 else None
                network = self.hole_scores.network.name if key == "distance" else None
                rows.append(
                    {
                        "metric": metric,
                        "value": float(np.mean(values[key])),
                        "standard_error": error,
                        "network": network,
                    }
                )
            shared = {"masks": masks, "hole_share": float(np.mean(values["hole"])), "samples": photos}
            records += [row | shared for row in rows]
        return records
