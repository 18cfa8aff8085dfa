"""The training tasks, inpainting and segmentation: what each needs of a dataset, its trainer and its validation."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastfill.data.datasets import Dataset
from fastfill.errors import InputError
from fastfill.progress import Reporter
from fastfill.train.cluster import Cluster
from fastfill.train.config import TrainConfig
from fastfill.train.gan.step import AdversarialTrainer
from fastfill.train.segmenter.step import LayoutValidation, SegmenterTrainer
from fastfill.train.settings import override
from fastfill.train.trainer import Trainer
from fastfill.train.validation import FillValidation, Validation


class Task(NamedTuple):
    adapt: Callable[[TrainConfig, Dataset, Reporter], TrainConfig]
    """Adapts the settings to the dataset, or refuses it."""
    trainer: Callable[[TrainConfig, Cluster], Trainer]
    validation: Callable[[Dataset, Any], Validation]
    """Takes the held-out dataset and the trainer."""


def _adapt_to_labels(config: TrainConfig, dataset: Dataset, reporter: Reporter) -> TrainConfig:
    """Drop what needs labels if there are none, and record the kinds of guide that the generator will have seen."""
    kinds = {kind for kind, weight in config.data.guides.items() if weight}
    if not dataset.has_labels:
        if config.loss.object or config.loss.semantic_object or kinds - {"none", "edge"}:
            reporter.say(
                "the photos have no labels: training without the object terms, and without guides other than edges"
            )
        kinds = kinds & {"none", "edge"} or {"none"}
        config = override(config, {"loss": {"object": 0, "semantic_object": 0}})
    elif not kinds & {"none", "edge"} and not all(map(dataset.labelled, range(len(dataset)))):
        kinds.add("none")
    if config.init:
        kinds.update(config.architecture.guides)
    return override(config, {config.section: {"guides": sorted(kinds)}})


def _require_classes(config: TrainConfig, dataset: Dataset, reporter: Reporter) -> TrainConfig:
    if not (dataset.has_labels and any(index for each in dataset.sources for index, _ in each.categories.values())):
        raise InputError("a segmenter needs masks of COCO's classes, and these photos have none; see fastfill annotate")
    return config


TASKS = {
    "cmgan": Task(_adapt_to_labels, AdversarialTrainer, FillValidation),
    "gated": Task(_adapt_to_labels, AdversarialTrainer, FillValidation),
    "segmenter": Task(_require_classes, SegmenterTrainer, LayoutValidation),
}
