"""TensorRT engines on a CUDA GPU."""

import math
import shlex
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastfill.errors import InputError
from fastfill.models.config import GUIDE_KINDS
from fastfill.runtime.cuda_graphs import CAPTURE, Recording
from fastfill.runtime.devices import choose_device
from fastfill.runtime.exported import FORMAT_VERSION, OUTPUT, ExportedConfig, ExportedRuntime, Feed, Sizes, input_shapes
from fastfill.runtime.tensorrt.library import Label, TensorRT, find_tensorrt, gpu_name


def open_engine(path: Path, device: str | torch.device | None = None) -> "EngineRuntime":
    """Open an .engine file."""
    return EngineRuntime(path, path.read_bytes(), device)


class Buffer:
    """Holds the largest value of an input or the output, on the GPU and in pinned memory."""

    def __init__(self, dtype: torch.dtype, count: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # so that a later call may write to them in any mode
            self.host = torch.empty(count, dtype=dtype, pin_memory=True)
            self.device = torch.empty(count, dtype=dtype, device=device)

    def upload(self, values: np.ndarray) -> None:
        source, host = torch.from_numpy(values).flatten(), self.host[: values.size]
        host.copy_(source if source.dtype == host.dtype else source.round())
        self.device[: values.size].copy_(host, non_blocking=True)

    def download(self, count: int) -> Tensor:
        """Start copying `count` values to the host. They are ready once the stream is synchronized."""
        return self.host[:count].copy_(self.device[:count], non_blocking=True)


class EngineRuntime(ExportedRuntime):
    """Runs an engine. A size that comes twice in a row is recorded as a CUDA graph, and replayed until another comes.

    A graph holds on to its context's state, so a context cannot keep graphs for several sizes. TensorRT-RTX records
    graphs itself, because it goes on compiling kernels for a size after the first call.
    """

    def __init__(self, path: Path, serialized: bytes, device: str | torch.device | None = None) -> None:
        self._trt, self._device = find_tensorrt(), choose_device(device)
        self._runtime, engine, label = _deserialise(path, serialized, self._trt, self._device)
        self._engine, self._names = engine, [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        self._names.remove(OUTPUT)
        bounds = [engine.get_tensor_profile_shape("mask", i) for i in range(engine.num_optimization_profiles)]
        profiles = [Sizes(tuple(least), tuple(most)) for least, _, most in bounds]
        latent = engine.get_tensor_shape("latent")[1] if "latent" in self._names else 1
        guides = tuple(kind for bit, kind in enumerate(GUIDE_KINDS) if label.guides >> bit & 1)
        config = ExportedConfig(label.size, label.multiple, latent, guides)
        super().__init__(path, config, profiles, f"{self._trt.name} on {gpu_name(self._device)}", on_gpu=True)
        with torch.cuda.device(self._device):
            self._stream, self._context = torch.cuda.Stream(), self._create_context()
            self._buffers = {name: self._allocate(name) for name in (*self._names, OUTPUT)}
        self._shape: tuple[int, ...] | None = None
        self._graph: Recording | None = None
        self._can_record = not self._trt.rtx

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is loaded anew from the serialized engine."""
        return EngineRuntime, (self.path, bytes(self._engine.serialize()), self._device)

    def _create_context(self) -> Any:
        settings = []
        if self._trt.rtx:
            settings.append(self._engine.create_runtime_config())
            settings[0].cuda_graph_strategy = self._trt.api.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._settings = settings  # the context refers to them
        context = self._engine.create_execution_context(*settings)
        if context is None:
            cause = self._trt.cause()
            raise InputError(f"{self.path} does not start ({cause}); if memory is short, build it with a small profile")
        return context

    def _allocate(self, name: str) -> Buffer:
        like = "image" if name == OUTPUT else name
        needs = [input_shapes(profile.most, self.config.latent)[like] for profile in self.profiles]
        return Buffer(needs[0][0], max(math.prod(shape) for _, shape in needs), self._device)

    def run(self, feed: Feed) -> np.ndarray:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            for name in self._names:
                self._buffers[name].upload(feed[name])
            if feed["mask"].shape != self._shape:
                self._resize(feed)
            elif self._graph is None and self._can_record:
                self._record()
            (self._graph or self._enqueue)()
            result = self._buffers[OUTPUT].download(feed["image"].size)
            self._stream.synchronize()
        return result.view(feed["image"].shape).numpy().copy()

    def _resize(self, feed: Feed) -> None:
        shape, self._shape, self._graph = feed["mask"].shape, None, None
        index = next(i for i, profile in enumerate(self.profiles) if profile.reaches(shape))
        if index != self._context.active_optimization_profile:
            self._check(self._context.set_optimization_profile_async(index, self._stream.cuda_stream))
        for name in self._names:
            self._check(self._context.set_input_shape(name, feed[name].shape))
        for name, buffer in self._buffers.items():
            self._check(self._context.set_tensor_address(name, buffer.device.data_ptr()))
        self._shape = shape

    def _enqueue(self) -> Tensor:
        self._check(self._context.execute_async_v3(self._stream.cuda_stream))
        return self._buffers[OUTPUT].device

    def _record(self) -> None:
        try:
            with CAPTURE:
                self._graph = Recording(self._enqueue, (), self._stream, None)
        except RuntimeError as error:
            self._can_record = False
            warnings.warn(f"{self.path} runs without CUDA graphs: {str(error).splitlines()[0]}", RuntimeWarning, 1)

    def _check(self, succeeded: bool) -> None:
        if not succeeded:
            raise RuntimeError(f"{self._trt.name} failed to run {self.path}: {self._trt.cause()}")


def _deserialise(path: Path, serialized: bytes, trt: TensorRT, device: torch.device) -> tuple[Any, Any, Label]:
    """Return TensorRT's runtime (which must outlive the engine), the engine and its label."""
    label, gpu = Label.find(serialized), gpu_name(device) if device.type == "cuda" else None

    def refusal(cause: str) -> InputError:
        built = f"was built by {label.library} for {label.gpu}" if label else "has no label from `fastfill export`"
        here = f"{trt.name} on {gpu}" if gpu else f"{trt.name} on the CPU, where no engine runs"
        return InputError(
            f"{path} {built}, and this is {here}{cause}; on the GPU that will run it, rebuild it from its .onnx or "
            f".safetensors file with: fastfill export --model MODEL.onnx -o {shlex.quote(str(path))}"
        )

    if label and label.format > FORMAT_VERSION:
        raise InputError(f"{path}: format {label.format} needs a newer fastfill")
    trt.check_gpu(device)
    if gpu is None or (label and (label.library != trt.name or not label.fits(gpu))):
        raise refusal("")
    with torch.cuda.device(device):
        runtime = trt.start(trt.api.Runtime)
        engine = runtime.deserialize_cuda_engine(serialized)
    if engine is None:
        raise refusal(f", which cannot load it ({trt.cause()})")
    if (label := Label.find(engine.name.encode())) is None:
        raise refusal("")
    return runtime, engine, label
