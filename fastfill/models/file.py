"""The model file: safetensors, with the configuration in its metadata. Nothing is unpickled."""

import dataclasses
import json
import os
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from fastfill.data.categories import NAMES
from fastfill.errors import InputError
from fastfill.files import atomic
from fastfill.models.config import GeneratorConfig
from fastfill.models.generator import Generator

FORMAT_VERSION = 1
BUNDLED = Path(__file__).with_name("compact.safetensors")


def save_model(generator: Generator, path: str | os.PathLike[str], half: bool = False) -> None:
    """Write `generator`; `half` stores its weights in fp16."""
    dtype = torch.float16 if half else torch.float32
    tensors = {name: t.detach().to("cpu", dtype).contiguous() for name, t in generator.state_dict().items()}
    header = {
        "format": FORMAT_VERSION,
        "network": "cmgan",
        "config": dataclasses.asdict(generator.config),
        "classes": NAMES,
    }
    # One key, because safetensors writes several in no fixed order and equal models should be equal files.
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, {"fastfill": json.dumps(header)}))


def load_model(path: str | os.PathLike[str] | None = None) -> Generator:
    """Read a generator, in fp32 on the CPU. The default is the bundled one."""
    path = BUNDLED if path is None else Path(path)
    if not path.is_file():
        raise InputError(f"{path}: no such model file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get("fastfill")
            if header is None:
                raise InputError(f"{path}: not a fastfill model (a training run writes one as model.safetensors)")
            config = _config(path, json.loads(header))
            tensors = {name: file.get_tensor(name).to(torch.float32, copy=True) for name in file.keys()}  # noqa: SIM118
        with torch.device("meta"):
            generator = Generator(config)
    except InputError:
        raise
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not a readable model file ({error})") from error
    expected = {name: t.shape for name, t in generator.state_dict().items()}
    found = {name: t.shape for name, t in tensors.items()}
    if unmatched := sorted({name for name, _ in expected.items() ^ found.items()}):
        raise InputError(f"{path}: {len(unmatched)} tensors do not match its configuration: {', '.join(unmatched[:5])}")
    generator.load_state_dict(tensors, assign=True)
    return generator


def _config(path: Path, header: dict) -> GeneratorConfig:
    if header["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path}: model format {header['format']} needs a newer fastfill (this reads {FORMAT_VERSION})"
        )
    if header["network"] != "cmgan":
        raise InputError(f"{path}: holds a {header['network']!r} network, not a generator")
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in header["config"].items()}
    return GeneratorConfig(**fields)  # type: ignore[arg-type]
