"""The model file: safetensors, with the configuration in its metadata. Nothing is unpickled."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from fastfill.errors import InputError
from fastfill.io.categories import NAMES
from fastfill.io.files import atomic
from fastfill.models.config import GatedConfig, GeneratorConfig, SegmenterConfig
from fastfill.models.gated import GatedGenerator
from fastfill.models.generator import Generator
from fastfill.models.segmenter import SegmenterHead

FORMAT_VERSION = 1
BUNDLED = Path(__file__).with_name("compact.safetensors")
BUNDLED_SEGMENTER = BUNDLED.with_name("segmenter.safetensors")
NETWORKS: dict[str, tuple[Any, Any]] = {
    "cmgan": (Generator, GeneratorConfig),
    "gated": (GatedGenerator, GatedConfig),
    "segmenter": (SegmenterHead, SegmenterConfig),
}
"""Each network's name in a file, with its class and that of its `config`."""


def save_model(model: Any, path: str | os.PathLike[str], half: bool = False) -> None:
    """Write one of `NETWORKS`; `half` stores its weights in fp16."""
    dtype = torch.float16 if half else torch.float32
    tensors = {name: t.detach().to("cpu", dtype).contiguous() for name, t in model.state_dict().items()}
    header = {
        "format": FORMAT_VERSION,
        "network": next(name for name, (kind, _) in NETWORKS.items() if isinstance(model, kind)),
        "config": dataclasses.asdict(model.config),
        "classes": NAMES,
    }
    # One key, because safetensors writes several in no fixed order and equal models should be equal files.
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, {"fastfill": json.dumps(header)}))


def load_model(path: str | os.PathLike[str] | None = None) -> Generator:
    """Read a generator, in fp32 on the CPU. The default is the bundled one."""
    model = load_network(BUNDLED if path is None else Path(path))
    if isinstance(model, SegmenterHead):
        raise InputError(f"{path}: holds a segmenter, which finds layouts and fills nothing; give it as `segmenter`")
    return model


def load_head(path: str | os.PathLike[str] | None = None) -> SegmenterHead:
    """Read a segmenter's head, in fp32 on the CPU. The default is the bundled one."""
    model = load_network(BUNDLED_SEGMENTER if path is None else Path(path))
    if not isinstance(model, SegmenterHead):
        raise InputError(f"{path}: holds a model that fills holes, not a segmenter")
    return model


def load_network(path: Path) -> Any:
    """Read any of `NETWORKS`."""
    if not path.is_file():
        raise InputError(f"{path}: no such model file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get("fastfill")
            if header is None:
                raise InputError(f"{path}: not a fastfill model (a training run writes one as model.safetensors)")
            model = _empty(path, json.loads(header))
            tensors = {name: file.get_tensor(name).to(torch.float32, copy=True) for name in file.keys()}  # noqa: SIM118
    except InputError:
        raise
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not a readable model file ({error})") from error
    expected = {name: t.shape for name, t in model.state_dict().items()}
    found = {name: t.shape for name, t in tensors.items()}
    if unmatched := sorted({name for name, _ in expected.items() ^ found.items()}):
        raise InputError(f"{path}: {len(unmatched)} tensors do not match its configuration: {', '.join(unmatched[:5])}")
    model.load_state_dict(tensors, assign=True)
    return model


def _empty(path: Path, header: dict) -> nn.Module:
    if header["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path}: model format {header['format']} needs a newer fastfill (this reads {FORMAT_VERSION})"
        )
    if header["network"] not in NETWORKS:
        raise InputError(f"{path}: holds a {header['network']!r} network, which needs a newer fastfill")
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in header["config"].items()}
    network, config = NETWORKS[header["network"]]
    with torch.device("meta"):
        return network(config(**fields))
