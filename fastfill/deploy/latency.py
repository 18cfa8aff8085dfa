"""How long a model takes, in any runtime."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from fastfill.deploy import samples
from fastfill.inpaint import load
from fastfill.inpaint.crops import choose_crops
from fastfill.runtime.exported import ExportedRuntime, from_feed

WARM_UP_CALLS = 3  # a size is tuned on its first call and recorded on its second


def measure(
    model: str | os.PathLike[str] | None, device: str | None, size: tuple[int, int], runs: int
) -> dict[str, Any]:
    """Time, in ms, the network alone at `size` = (height, width), and the fill of an image of that size.

    Each call returns its result to the CPU, so a GPU's times include the transfers.
    """
    start = time.perf_counter()
    inpainter = load(model, device)
    loading = time.perf_counter() - start
    runtime, config = inpainter.runtime, inpainter.runtime.config
    shape: tuple[int, ...] = (1, *size)
    if isinstance(runtime, ExportedRuntime):
        sizes = next((each for each in runtime.profiles if each.reaches(shape)), runtime.sizes)
        shape = tuple(map(min, runtime.padded(shape), sizes.most))
        network: Callable[[], Any] = partial(runtime.run, samples.feed(shape, config.latent))
    else:
        image, hole, _, latent, noise = from_feed(samples.feed(shape, config.latent))
        network = partial(runtime, image, hole, None, latent, noise)
    photo, mask = samples.photo(*size), samples.mask(*size)
    crops = [_named(step.shape) for step in choose_crops(mask > 0, config.size, config.multiple)]
    return {
        "runtime": runtime.description,
        "threads": torch.get_num_threads(),
        "runs": runs,
        "load_ms": 1e3 * loading,
        "network": {"size": _named(shape[1:]), "batch": shape[0], **_times(network, runs)},
        "fill": {"size": _named(size), "passes": crops, **_times(partial(inpainter.fill, photo, mask), runs)},
    }


def _named(shape: tuple[int, ...]) -> str:
    return f"{shape[1]}x{shape[0]}"


def _times(call: Callable[[], Any], runs: int) -> dict[str, float]:
    times = []
    for _ in range(WARM_UP_CALLS + runs):
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    p50, p99 = np.percentile(times[WARM_UP_CALLS:], [50, 99]).tolist()
    return {"first_ms": times[0], "p50_ms": p50, "p99_ms": p99}
