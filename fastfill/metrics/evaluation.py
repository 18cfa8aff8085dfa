"""Scoring a model, or another tool's fills, over a dataset."""

import os
import zlib
from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from fastfill.data.datasets import Dataset
from fastfill.errors import InputError
from fastfill.inpaint import Inpainter, load
from fastfill.io.pixel_limit import own_pixel_limit
from fastfill.metrics.cases import Cases, Export, SavedFills, Tool, filler
from fastfill.metrics.config import EvaluateConfig
from fastfill.metrics.holes import HoleScores
from fastfill.metrics.results import Evaluation, Score
from fastfill.metrics.sheet import Sheet
from fastfill.metrics.tally import SetScores, Tally
from fastfill.paths import PathLike, as_paths
from fastfill.progress import Callback, Reporter
from fastfill.ranks import Ranks, join
from fastfill.runtime.devices import choose_device
from fastfill.runtime.pytorch import TorchRuntime
from fastfill.settings import with_settings


@own_pixel_limit()
def evaluate(
    datasets: PathLike | Iterable[PathLike],
    model: Inpainter | PathLike | None = None,
    config: EvaluateConfig | None = None,
    *,
    device: str | torch.device | None = None,
    progress: Callback | None = None,
    distributed: bool = True,
    **settings: Any,
) -> Evaluation:
    """Score a model under seeded holes. With `export` write the cases instead, and with `fills` score another tool.

    `datasets` are folders of images or COCO datasets. `model` is a loaded model or anything that `fastfill.load` takes,
    and by default the bundled one. `settings` replace fields of `config`. Under torchrun or Slurm the ranks divide the
    images among them, unless `distributed` is false, and each returns the result of one process.
    """
    config = with_settings(config or EvaluateConfig(), settings)
    config.check_model(model)
    paths = tuple(map(str, as_paths(datasets)))
    dataset = Dataset.open(paths, config.photos)
    _check_output(config, dataset)
    cases = Cases(dataset, config.masks, size=config.size, seed=config.seed, guide=config.guide, limit=config.limit)
    name = _name(model) if isinstance(model, Inpainter) else os.fspath(config.fills or model or "bundled model")
    sheet = Sheet(Path(config.sheet), [Path(name).name]) if config.sheet else None

    with join(f"evaluate {name} {paths} {config}", distributed) as ranks:
        reporter, scores = Reporter(progress if ranks.leads else None), []
        if config.export:
            export = Export(cases, Path(config.export), config.overwrite)
            ranks.gather(None)  # no rank writes until all have checked the folder
            for group in cases.divided(ranks, reporter, "Exporting"):
                export.write(group)
        else:
            device = ranks.device(device)
            place = choose_device(device)
            if config.fills:
                tool: Tool = SavedFills(Path(config.fills))
            else:
                tool = filler(model if isinstance(model, Inpainter) else load(model, device))
            reporter.say("Loading the feature networks")
            tally = Tally(HoleScores(place, config.distance_network), SetScores(config.features, len(cases), place))
            scores = _score(cases, tool, tally, sheet, ranks, reporter)
    return Evaluation(name, paths, config, tuple(scores), dataset.skipped, ranks.leads)


def _check_output(config: EvaluateConfig, dataset: Dataset) -> None:
    inputs = [config.fills, *(folder for source in dataset.sources for folder in (source.root, source.panoptic))]
    if output := config.export or config.sheet:
        for folder in filter(None, inputs):
            if Path(output).resolve().is_relative_to(Path(folder).resolve()):
                raise InputError(f"{output} lies among the images in {folder}; write it elsewhere")


def _name(model: Inpainter) -> str:
    """Name a loaded model by its file or its weights, so that ranks which hold different models never mix scores."""
    if not isinstance(model.runtime, TorchRuntime):
        return str(getattr(model.runtime, "path", "loaded model"))
    checksum = 0
    for tensor in model.runtime.generator.state_dict().values():
        checksum = zlib.crc32(tensor.cpu().float().contiguous().numpy(), checksum)
    return f"loaded model {checksum:08x}"


def _score(cases: Cases, tool: Tool, tally: Tally, sheet: Sheet | None, ranks: Ranks, report: Reporter) -> list[Score]:
    set_scores = tally.set_scores
    assert set_scores is not None
    set_scores.problem = max(ranks.gather(set_scores.problem))  # Inception may be missing on only one machine
    if set_scores.problem:
        report.say(f"No FID, U-IDS or P-IDS: {set_scores.problem}")
    for group in cases.divided(ranks, report, "Scoring"):
        fills = [tool(case) for case in group]
        tally.add(group, fills)
        if sheet:
            for case, fill in zip(group, fills, strict=True):
                sheet.add(case, [fill])

    # Back in the dataset's order, so that sums round as they do in one process.
    tally.rows = sorted(chain(*ranks.gather(tally.rows)), key=itemgetter("index"))
    if sheet:
        sheet.rows = sorted(chain(*ranks.gather(sheet.rows)), key=itemgetter(0))[: sheet.capacity]
        if ranks.leads:
            sheet.save()
    if set_scores.network:
        report.say("Comparing the sets of features")
    return ranks.gather(tally.scores() if ranks.leads else [])[0]
