"""Hugging Face models, by id or folder. No code is fetched or run, and only tensors are read from a weights file."""

import json
import os
import pickle
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from fastfill.errors import InputError, require

_FILE_SUFFIXES = (".safetensors", ".onnx", ".engine", ".pt", ".pth", ".pkl", ".ckpt", ".bin")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_UNUSED_IN_INFERENCE = ("num_batches_tracked", "mask_token", "criterion.empty_weight")
# A Swin backbone takes its feature maps before the final norm of the model that it wraps.
_UNUSED_MODULES = {"SwinBackbone": "swin.layernorm", "MaskFormerSwinBackbone": "model.layernorm"}


def is_hub_id(name: object) -> bool:
    """Return whether `name` is a hub id. A mistyped path is not one, since anyone may have published under it."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return False
    return not Path(name).parent.exists() and Path(name).suffix.lower() not in _FILE_SUFFIXES


def find_file(name: str, *files: str) -> Path:
    """Return the first of `files` that a model's folder or hub id has. The hub is asked only if none is cached."""
    if Path(name).is_dir():
        if path := next(filter(Path.is_file, (Path(name, file) for file in files)), None):
            return path
        raise FileNotFoundError(f"it has no {files[0]}")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileNotFoundError("no such folder")
    hub, failures = require("huggingface_hub", "hub"), []
    for file in files:
        if isinstance(cached := hub.try_to_load_from_cache(name, file), str):
            return Path(cached)
    for file in files:
        try:
            return Path(hub.hf_hub_download(name, file))
        except require("huggingface_hub.utils", "hub").EntryNotFoundError as error:
            failures.append(error)
    raise failures[0]


def read_weights(name: str) -> dict[str, torch.Tensor]:
    """Read the tensors of a model's folder or hub id, from one file or from shards."""
    paths = [find_file(name, *_WEIGHTS)]
    if paths[0].suffix == ".json":
        paths = [find_file(name, shard) for shard in set(json.loads(paths[0].read_bytes())["weight_map"].values())]
    tensors: dict[str, torch.Tensor] = {}
    for path in paths:
        tensors |= load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    return tensors


def check_complete(missing: Collection[str]) -> None:
    """Refuse a weights file that lacks the tensors named in `missing`, if there are any."""
    if missing:
        raise ValueError(f"its file lacks {len(missing)} tensors, such as {min(missing)}")


@contextmanager
def loading(role: str, name: str) -> Iterator[None]:
    """Turn any failure to load the model `name` into a one-line InputError. `role` says what the model is for."""
    try:
        yield
    except Exception as error:  # the errors of the hub, its HTTP client and safetensors share no narrower base
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, pickle.UnpicklingError):  # PyTorch's message advises loading it unsafely
            cause = "its weights file is damaged or holds more than tensors"
        raise InputError(f"cannot load the {role} {name}: {cause}") from error


@contextmanager
def opening(role: str, name: str) -> Iterator[tuple[Any, Any]]:
    """Yield the transformers package and the model's configuration, inside `loading`."""
    transformers = require("transformers", "train")
    with loading(role, name):
        yield transformers, transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_whole(kind: Any, name: str, unused: tuple[str, ...] = (), **options: Any) -> Any:
    """Load a frozen fp32 model of transformers' class `kind`, and refuse a file that lacks a tensor which it uses.

    `unused` has parts of the names of further tensors that the caller does not use. A model with no safetensors file
    is read from its `pytorch_model.bin` by PyTorch's weights-only loader.
    """
    # Otherwise transformers asks a web service to convert such a model, and downloads it a second time.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    model, report = kind.from_pretrained(
        name, weights_only=True, dtype=torch.float32, output_loading_info=True, **options
    )
    unused += _UNUSED_IN_INFERENCE
    for path, module in model.named_modules():
        if inner := _UNUSED_MODULES.get(type(module).__name__):
            unused += (f"{path}.{inner}.",)
    check_complete([key for key in report["missing_keys"] if not any(part in key for part in unused)])
    return model.eval().requires_grad_(False)
