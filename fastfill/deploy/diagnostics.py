"""What is installed and active on this machine."""

import importlib.metadata
import platform
import re

import torch

from fastfill import __version__
from fastfill.errors import InputError, extras, pip_line, require
from fastfill.models.file import load_model
from fastfill.ops.status import status
from fastfill.runtime.tensorrt.library import find_tensorrt

HIDDEN_EXTRAS = ("dev", "bench")  # for work on fastfill itself


def diagnose() -> dict[str, str]:
    """Return a line on each of the kernels, devices and extras: whether it is active, and if not how to get it."""
    return {
        "fastfill": f"{__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}",
        "PyTorch": f"{torch.__version__}, {torch.get_num_threads()} CPU threads",
        "GPU": _gpus(),
        **status(),
        "bundled model": _bundled_model(),
        "ONNX Runtime": _onnx_runtime(),
        "TensorRT": _tensorrt(),
        **_extras(),
    }


def _gpus() -> str:
    if torch.cuda.is_available():
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return "; ".join(f"cuda:{i} {card.name}, {card.total_memory / 2**30:.0f} GiB" for i, card in enumerate(cards))
    if torch.version.cuda is None:
        return "none: this PyTorch is built without CUDA; for an NVIDIA GPU, install one built with it"
    return f"none: PyTorch is built for CUDA {torch.version.cuda} but finds no GPU; check the driver with nvidia-smi"


def _bundled_model() -> str:
    try:
        generator = load_model()
    except InputError as error:
        return f"{error}; reinstall fastfill, or name another model"
    count, config = sum(parameter.numel() for parameter in generator.parameters()), generator.config
    return f"{count / 1e6:.1f}M parameters, working size {config.size} px, guides: {', '.join(config.guides)}"


def _onnx_runtime() -> str:
    try:
        library = require("onnxruntime", "onnx")
    except InputError as error:
        return str(error)
    gpu = "CUDAExecutionProvider" in library.get_available_providers()
    return f"{library.__version__}, on {'CUDA and the CPU' if gpu else 'the CPU (onnxruntime-gpu adds CUDA)'}"


def _tensorrt() -> str:
    try:
        trt = find_tensorrt()
    except InputError as error:
        return str(error)
    if torch.cuda.is_available():
        return trt.name
    return f"{trt.name}, which needs a GPU to {'run engines, but builds them' if trt.rtx else 'build or run engines'}"


def _extras() -> dict[str, str]:
    report = {}
    for extra, requirements in extras().items():
        if not requirements:
            report[f"extra {extra}"] = "not available on this platform"
        elif extra not in HIDDEN_EXTRAS:
            missing = [requirement for requirement in requirements if not _installed(requirement)]
            report[f"extra {extra}"] = f"incomplete; run: {pip_line(missing)}" if missing else "installed"
    return report or {"extras": "unknown, because fastfill is run from its source; install it with: pip install ."}


def _installed(requirement: str) -> bool:
    """Return whether it is installed. A build for CUDA 13 counts for 12, since each overwrites the other's files."""
    name = re.split(r"[^\w.-]", requirement)[0]
    return any(list(importlib.metadata.distributions(name=each)) for each in {name, name.replace("-cu12", "-cu13")})
