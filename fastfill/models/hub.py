"""Hugging Face models, by id or folder. No code is fetched or run, and only tensors are read from a weights file."""

import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fastfill.errors import InputError, require

_FILE_SUFFIXES = (".safetensors", ".onnx", ".engine", ".pt", ".pth", ".pkl", ".ckpt", ".bin")
_UNUSED_IN_INFERENCE = ("num_batches_tracked", "mask_token", "criterion.empty_weight")
# A Swin backbone takes its feature maps before the final norm of the model that it wraps.
_UNUSED_MODULES = {"SwinBackbone": "swin.layernorm", "MaskFormerSwinBackbone": "model.layernorm"}


def is_hub_id(name: object) -> bool:
    """A mistyped path is none: it must not go to the hub, where anyone may have published under that name."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return False
    return not Path(name).parent.exists() and Path(name).suffix.lower() not in _FILE_SUFFIXES


def local_file(name: str, file: str) -> Path | None:
    """A file of a model's folder, or of a hub id if it has been downloaded. The hub is not asked."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    try:
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(name, file)
    except (ImportError, OSError, ValueError):  # the last for a name that is no id
        return None
    return Path(cached) if isinstance(cached, str) else None


@contextmanager
def opening(role: str, name: str) -> Iterator[tuple[Any, Any]]:
    """Yields the transformers package and the model's configuration. A failure within becomes one line."""
    transformers = require("transformers", "train")
    try:
        yield transformers, transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the errors of the hub, its HTTP client and safetensors share no narrower base
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the {role} {name}: {cause}") from error


def load_whole(kind: Any, name: str, unused: tuple[str, ...] = (), **options: Any) -> Any:
    """Load a frozen fp32 model of the class `kind`, and refuse a file that lacks a tensor which inference uses.

    `unused` has parts of the names of further tensors that the caller does not use. A model with no safetensors file
    is read from its `pytorch_model.bin` by PyTorch's weights-only loader.
    """
    # Otherwise transformers asks a web service to convert such a model, and downloads it a second time.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    try:
        model, report = kind.from_pretrained(
            name, weights_only=True, dtype=torch.float32, output_loading_info=True, **options
        )
    except pickle.UnpicklingError as error:  # PyTorch's message advises loading it unsafely
        raise ValueError("its weights file is damaged or holds more than tensors") from error
    unused += _UNUSED_IN_INFERENCE
    for path, module in model.named_modules():
        if inner := _UNUSED_MODULES.get(type(module).__name__):
            unused += (f"{path}.{inner}.",)
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in unused)):
        raise ValueError(f"its file lacks {len(missing)} tensors, such as {missing[0]}")
    return model.eval().requires_grad_(False)
