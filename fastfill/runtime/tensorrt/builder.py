"""Building a TensorRT engine from an exported ONNX model."""

import math
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastfill.errors import InputError
from fastfill.io.files import atomic
from fastfill.models.config import GUIDE_KINDS
from fastfill.ops.gpu.card import cache_folder
from fastfill.progress import Callback, Reporter
from fastfill.runtime import LARGEST_CROP
from fastfill.runtime.exported import ANY, ExportedConfig, Sizes, input_shapes
from fastfill.runtime.onnx.exports import read_header
from fastfill.runtime.tensorrt.library import ANY_RTX, Label, TensorRT, find_tensorrt, gpu_name

USUAL_SIDE = 512  # the default profile's kernels are chosen for this size


@dataclass(frozen=True)
class BuildOptions:
    profiles: Sequence[tuple[int, int]] = ()
    """Each is the largest (height, width) of a range of sizes, and the one that its kernels are chosen for."""
    max_batch: int = 1
    workspace: int | None = None
    """In MiB. By default TensorRT may use all of the GPU's memory."""


def build_engine(
    path: Path, model: Any, options: BuildOptions, device: torch.device, progress: Callback | None = None
) -> bytes:
    """Build a serialized engine for `device`. If that is not a GPU, TensorRT-RTX builds for its GPUs from Ampere on."""
    # On a thread of its own, because TensorRT would swallow a Ctrl-C that lands in one of its callbacks.
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(_build, path, model, options, device, Reporter(progress), stop).result()
        finally:
            stop.set()


def _build(
    path: Path, model: Any, options: BuildOptions, device: torch.device, reporter: Reporter, stop: threading.Event
) -> bytes:
    trt, (config, sizes, half) = builder_for(device), read_header(path, model)
    api, gpu = trt.api, gpu_name(device) if device.type == "cuda" else ANY_RTX
    with torch.cuda.device(device if device.type == "cuda" else -1):
        builder = trt.start(api.Builder)
        network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser, data = api.OnnxParser(network, trt.logger), model.SerializeToString()
        if not parser.parse(data):
            raise InputError(f"{trt.name} cannot read {path} ({trt.cause()})")
        guides = sum(1 << GUIDE_KINDS.index(kind) for kind in set(config.guides))
        network.name = str(Label(config.size, config.multiple, guides, trt.name, gpu))

        settings = builder.create_builder_config()
        for corners in _profiles(config, sizes, options):
            profile, shapes = builder.create_optimization_profile(), [input_shapes(c, config.latent) for c in corners]
            for each in model.graph.input:
                profile.set_shape(each.name, *(shape[each.name][1] for shape in shapes))
            settings.add_optimization_profile(profile)
        if options.workspace is not None:
            settings.set_memory_pool_limit(api.MemoryPoolType.WORKSPACE, options.workspace << 20)
        if not half:  # TF32 has fp16's mantissa
            settings.clear_flag(api.BuilderFlag.TF32)
        if trt.rtx and device.type == "cuda":
            settings.num_compute_capabilities = 1
            settings.set_compute_capability(api.ComputeCapability.CURRENT, 0)
        settings.progress_monitor = monitor = _monitor(api, reporter, stop)  # noqa: F841 (it must outlive the build)
        with _timing_cache(trt, settings, gpu, reporter):
            serialized = builder.build_serialized_network(network, settings)
    if serialized is None:
        raise InputError(f"{trt.name} failed to build the engine ({trt.cause()})")
    return bytes(serialized)


def builder_for(device: torch.device) -> TensorRT:
    """Return the installed TensorRT, or refuse if it cannot build for `device`."""
    trt = find_tensorrt()
    if device.type != "cuda" and not trt.rtx:
        raise InputError(
            f"{trt.name} builds only on the GPU that will run the engine; export an .onnx file to take there"
        )
    trt.check_gpu(device)
    return trt


def _profiles(config: ExportedConfig, sizes: Sizes, options: BuildOptions) -> list[list[list[int]]]:
    """Return the least, the usual and the largest (batch, height, width) of each profile, from the smallest profile."""
    if options.profiles and sizes.most[1] != ANY:
        raise InputError("a profile is for a model whose size is free, and this one's is fixed")
    if options.max_batch > 1 and sizes.most[0] != ANY:
        raise InputError("`max_batch` is for a model whose batch is free, and this one's is fixed")
    largest = math.ceil(LARGEST_CROP * config.size)
    default = [(min(USUAL_SIDE, largest),) * 2, (largest,) * 2]
    ranges = [[size, size] for size in sorted(set(options.profiles), key=math.prod)] or [default]
    return [np.clip([(1, 1, 1), (1, *usual), (options.max_batch, *most)], *sizes).tolist() for usual, most in ranges]


@contextmanager
def _timing_cache(trt: TensorRT, settings: Any, gpu: str, reporter: Reporter) -> Iterator[None]:
    """Keep what the build measured, even if it fails or is stopped. TensorRT-RTX measures nothing."""
    if trt.rtx:
        yield
        return
    path = cache_folder() / (re.sub(r"[^\w.]+", "-", f"{trt.name} {gpu} timings"))
    cache = settings.create_timing_cache(path.read_bytes() if path.is_file() else b"")
    if cache is None or not settings.set_timing_cache(cache, False):  # damaged, or from a GPU that only has this name
        trt.cause()
        cache = settings.create_timing_cache(b"")
        settings.set_timing_cache(cache, False)
    yield
    try:
        with atomic(path) as scratch:
            scratch.write_bytes(bytes(settings.get_timing_cache().serialize()))
    except OSError as error:
        reporter.say(f"the timing cache was not kept: {error}")


def _monitor(api: Any, reporter: Reporter, stop: threading.Event) -> Any:
    """Return TensorRT's progress monitor. It reports each outer phase as a task, and cancels the build on `stop`."""
    totals: dict[str, int] = {}

    class Monitor(api.IProgressMonitor):
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            if parent is None:
                totals[name] = steps
                reporter.advance(name, 0, steps)

        def step_complete(self, name: str, step: int) -> bool:
            if name in totals:
                reporter.advance(name, step + 1, totals[name])
            return not stop.is_set()

        def phase_finish(self, name: str) -> None:
            totals.pop(name, None)

    return Monitor()
