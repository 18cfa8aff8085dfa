"""Small generators of every kind, and their inputs, for the tests of export."""

import dataclasses
import functools

import pytest
import torch

from fastfill.deploy.export import export_model
from fastfill.models.config import GatedConfig, GeneratorConfig
from fastfill.models.file import save_model
from fastfill.models.gated import GatedGenerator
from fastfill.models.generator import Generator

_PLAIN = GeneratorConfig(32, widths=(8, 6, 8), spectral=(4, 2, 4), code=8, latent=4, mapping_layers=1, embedding=2)
CONFIGS = {
    "like paper": _PLAIN,
    "like compact": dataclasses.replace(_PLAIN, patch=2, prefill=True),
    "gated": GatedConfig(32, width=2),
}


def network(config):
    """Build a generator with no zero weights, so that each matters, and a result mostly in range, so errors show."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        gated = isinstance(config, GatedConfig)
        generator = (GatedGenerator if gated else Generator)(config).requires_grad_(False)
        for name, weight in generator.named_parameters():
            weight += (0.03 if gated else 0.2) * torch.randn_like(weight)
            weight *= 0.05 if name.endswith("to_rgb.weight") else 1
    return generator


@functools.cache
def small(kind):
    return network(CONFIGS[kind])


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.safetensors"
    save_model(small("like compact"), path)
    return path


@pytest.fixture(scope="session")
def exported(weights):
    export_model(weights.with_suffix(".onnx"), weights)
    return weights.with_suffix(".onnx")


def arguments(config, batch, height, width):
    """Return the arguments of `forward`, with an image that uint8 holds exactly."""
    random = torch.Generator().manual_seed(height * width)
    hole = torch.zeros(batch, 1, height, width)
    hole[:, :, height // 4 : 1 + height // 2, width // 3 : 1 + width * 2 // 3] = 1
    planes = [torch.randint(high, (batch, height, width), dtype=torch.uint8, generator=random) for high in (134, 3, 3)]
    return (
        torch.randint(256, (batch, 3, height, width), generator=random) / 127.5 - 1,
        hole,
        torch.stack(planes, 1),
        torch.randn(batch, config.latent, generator=random),
        torch.randn(batch, 2, height, width, generator=random),
    )


def levels_apart(actual, expected):
    return 127.5 * (actual - expected.clamp(-1, 1)).abs().max().item()
