"""DINOv2 (arXiv 2304.07193) from Hugging Face's files, for commands that would spend seconds importing transformers."""

import json
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fastfill.models.hub import local_file

_PLAIN = {"model_type": "dinov2", "hidden_act": "gelu", "use_swiglu_ffn": False, "num_channels": 3}
_LEFT_OUT = {"patch_embeddings", "layer", "attention", "output", "mlp", "lambda1"}  # of the names in the file


@dataclass(frozen=True)
class DinoConfig:
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    mlp_ratio: int
    layer_norm_eps: float
    image_size: int
    patch_size: int


class States(NamedTuple):
    last_hidden_state: Tensor
    hidden_states: tuple[Tensor, ...]


class Dino(nn.Module):
    """Is called as transformers' `Dinov2Model` is, and gives the same."""

    main_input_name = "pixel_values"

    def __init__(self, config: DinoConfig) -> None:
        super().__init__()
        self.config, self.embeddings = config, _Embeddings(config)
        self.encoder = nn.ModuleList(_Layer(config) for _ in range(config.num_hidden_layers))
        self.layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, pixel_values: Tensor, output_hidden_states: bool = False) -> States:
        x = self.embeddings(pixel_values)
        states = [x] if output_hidden_states else []
        for layer in self.encoder:
            x = layer(x)
            if output_hidden_states:
                states.append(x)
        return States(self.layernorm(x), tuple(states))


class _Embeddings(nn.Module):
    def __init__(self, config: DinoConfig) -> None:
        super().__init__()
        width, patch, self.side = config.hidden_size, config.patch_size, config.image_size // config.patch_size
        self.projection = nn.Conv2d(3, width, patch, patch)
        self.cls_token = nn.Buffer(torch.empty(1, 1, width))
        self.position_embeddings = nn.Buffer(torch.empty(1, self.side**2 + 1, width))

    def forward(self, pixels: Tensor) -> Tensor:
        patches, (first, grid) = self.projection(pixels), self.position_embeddings.split([1, self.side**2], 1)
        grid = F.interpolate(grid.unflatten(1, (self.side, -1)).permute(0, 3, 1, 2), patches.shape[2:], mode="bicubic")
        return torch.cat([(self.cls_token + first).expand(len(pixels), -1, -1), (patches + grid).flatten(2).mT], 1)


class _Layer(nn.Module):
    def __init__(self, config: DinoConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, int(config.hidden_size * config.mlp_ratio)
        self.heads = config.num_attention_heads
        self.norm1, self.norm2 = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.query, self.key, self.value, self.dense = (nn.Linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.layer_scale1, self.layer_scale2 = (nn.Buffer(torch.empty(width)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(x)
        q, k, v = (
            part(y).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        x = x + self.dense(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)) * self.layer_scale1
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x)))) * self.layer_scale2


def local_dino(name: str) -> Dino | None:
    """The frozen fp32 model, if `name` is a plain DINOv2 that is whole on this disk.

    All else is left to transformers: downloads, other kinds and variants, and saying what is wrong with a file.
    """
    settings, weights = (local_file(name, file) for file in ("config.json", "model.safetensors"))
    if settings and weights:
        with suppress(OSError, ValueError, LookupError, TypeError, ArithmeticError, RuntimeError, SafetensorError):
            return _read(settings, weights)
    return None


def _read(settings: Path, weights: Path) -> Dino | None:
    given = json.loads(settings.read_bytes())
    if any(given[key] != value for key, value in _PLAIN.items()):
        return None
    with torch.device("meta"):
        model = Dino(DinoConfig(*(given[field.name] for field in fields(DinoConfig))))
    tensors = {
        ".".join(part for part in key.split(".") if part not in _LEFT_OUT): tensor.float()
        for key, tensor in load_file(weights).items()
        if key != "embeddings.mask_token"
    }
    model.load_state_dict(tensors, assign=True)
    return model.eval().requires_grad_(False)
