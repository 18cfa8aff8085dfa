"""Exporting a model. The result is checked against its source before the file is written."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastfill.deploy import checks, samples
from fastfill.deploy.onnx.generator import to_onnx
from fastfill.errors import InputError
from fastfill.inpaint import load
from fastfill.io.files import atomic
from fastfill.progress import Callback
from fastfill.runtime.devices import choose_device
from fastfill.runtime.onnx.exports import OnnxRuntime, read_header, read_onnx
from fastfill.runtime.pytorch import TorchRuntime
from fastfill.runtime.tensorrt.builder import BuildOptions, build_engine, builder_for
from fastfill.runtime.tensorrt.engine import EngineRuntime

SAMPLE_SHAPE = (1, 64, 96)


@dataclass(frozen=True)
class Report:
    """What `export_model` wrote, and how closely it matched its source."""

    half: bool
    onnx_error: float | None
    """The largest difference from PyTorch, in levels of 255, unless the source was already an ONNX file."""
    engine_error: float | None = None
    """The same for the engine, if there was a GPU to run it."""
    build_seconds: float | None = None


def export_model(
    out: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    half: bool | None = None,
    size: tuple[int, int] | None = None,
    batch: int | None = None,
    build: BuildOptions | None = None,
    device: str | torch.device | None = None,
    progress: Callback | None = None,
) -> Report:
    """Write `model` to the .onnx or .engine file `out`. By default the first is in fp32 and the second in fp16.

    `size` = (height, width) and `batch` fix what is otherwise free. An engine's `model` may be an exported .onnx file.
    `progress` is told of the phases of an engine's build.
    """
    out, build = Path(out).expanduser(), build or BuildOptions()
    engine, source = out.suffix.lower() == ".engine", Path(model or "").expanduser()
    if out.is_dir() or not (engine or out.suffix.lower() == ".onnx"):
        raise InputError(f"{out}: name a file that ends in .onnx or .engine")
    if not engine and (build != BuildOptions() or device is not None):
        raise InputError("profiles, `max_batch`, `workspace` and `device` are for an .engine file")
    if source.suffix.lower() == ".engine" or (source.suffix.lower() == ".onnx" and not engine):
        raise InputError(f"{source} is already exported; give the .safetensors file that it came from")
    place = choose_device(device)
    if engine:
        builder_for(place)

    reference: checks.Network
    if source.suffix.lower() == ".onnx":
        graph = read_onnx(source)
        stored = read_header(source, graph)[2]
        if size or batch or half not in (None, stored):
            raise InputError(f"the precision, `size` and `batch` were settled when {source} was exported")
        half, error, reference = stored, None, OnnxRuntime(source, graph, "cpu").run
    else:
        runtime, half = load(model, "cpu").runtime, engine if half is None else half
        assert isinstance(runtime, TorchRuntime)
        graph, reference = to_onnx(runtime.generator, half, size, batch), checks.in_pytorch(runtime.generator)
        error = _checked(out, graph, reference, half)

    if not engine:
        _write(out, graph.SerializeToString())
        return Report(half, error)
    start = time.perf_counter()
    serialized = build_engine(out, graph, build, place, progress)
    seconds = time.perf_counter() - start
    engine_error = (
        checks.compare(EngineRuntime(out, serialized, place), reference, half) if place.type == "cuda" else None
    )
    _write(out, serialized)
    return Report(half, error, engine_error, seconds)


def _checked(out: Path, graph: Any, reference: checks.Network, half: bool) -> float:
    """Compare the graph with `reference`, and give it a sample of its input and output."""
    runtime = OnnxRuntime(out, checks.with_real_rounding(graph) if half else graph, "cpu")
    error = checks.compare(runtime, reference, half)
    feed = samples.feed(tuple(np.clip(SAMPLE_SHAPE, *runtime.sizes)), runtime.config.latent)
    feed["latent"][:] = feed["noise"][:] = 0
    for name, pixels in (("image", feed["image"]), ("mask", feed["mask"]), ("filled", runtime.run(feed))):
        graph.metadata_props.add(key=f"sample_{name}", value=samples.as_text(pixels[0]))
    return error


def _write(path: Path, data: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(data)
