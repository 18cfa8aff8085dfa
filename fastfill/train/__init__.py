"""Training and fine-tuning. `fit` is the entry point, and `config.TrainConfig` lists the settings."""

import errno
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastfill.errors import InputError
from fastfill.io.pixel_limit import own_pixel_limit
from fastfill.paths import PathLike, as_paths
from fastfill.progress import Callback, Reporter
from fastfill.train.config import TrainConfig
from fastfill.train.settings import Settings, check_early, load_settings


@dataclass(frozen=True)
class FitResult:
    """How a call of `fit` ended. It is the same on every rank."""

    finished: bool
    """False if Ctrl-C or SIGTERM stopped the run, at a checkpoint, before its budget was spent."""
    model: Path
    """The model file, which holds the EMA weights of the last checkpoint."""
    images: int
    """The number of images that the run has trained on, earlier calls included."""


@own_pixel_limit()
def fit(
    datasets: PathLike | Iterable[PathLike],
    out: PathLike,
    config: TrainConfig | Settings | PathLike | None = None,
    *,
    validation: PathLike | Iterable[PathLike] = (),
    photos: PathLike | None = None,
    device: str | None = None,
    progress: Callback | None = None,
    distributed: bool = True,
    **settings: Any,
) -> FitResult:
    """Train or fine-tune a model on `datasets` in the folder `out`, or resume the run that is there.

    `config` is a `TrainConfig`, a mapping shaped like the TOML file, or the path of such a file. `settings` replace
    its entries, as in `fit("photos", "run", init="bundled", minutes=10, data={"size": 256})`. The `validation` datasets
    pick the best model, and `photos` is where COCO JSON files find their images.

    Under torchrun or srun all ranks train together, unless `distributed` is false, and only rank 0 calls `progress`.
    The process-wide settings that training changes are restored before this returns.
    """
    folder, train_paths, validation_paths = Path(out), as_paths(datasets), as_paths(validation)
    combined = load_settings(config, settings)
    check_early(combined)
    for path in (*train_paths, *validation_paths):
        if folder.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{out} is inside the dataset {path}, which its sample grids could join; put it elsewhere")

    # Bad settings have been refused without waiting for PyTorch.
    import torch

    from fastfill.data.datasets import Dataset
    from fastfill.train.cluster import join_cluster
    from fastfill.train.process_settings import training_settings
    from fastfill.train.startup import open_run

    try:
        with training_settings(), join_cluster(f"train {folder.absolute()}", device, distributed) as cluster:
            reporter = Reporter(progress if cluster.ranks.leads else None)
            dataset = Dataset.open(train_paths, photos)
            held_out = Dataset.open(validation_paths) if validation_paths else None
            with open_run(folder, combined, dataset, held_out, cluster, reporter) as loop:
                finished = loop.run(dataset)
    except torch.OutOfMemoryError as error:
        raise InputError("out of memory; a smaller `micro_batch` trains the same batch in less memory") from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cause = f"{error.filename or out}: {error.strerror}"
        raise InputError(f"{cause}; make room, and the same command resumes") from error
    return FitResult(finished, loop.folder.model, loop.record.images)
