"""DINOv2 (arXiv 2304.07193), read from Hugging Face's files without transformers, which takes seconds to import."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill.models.hub import check_complete, read_weights

_ACTIVATIONS: dict[str, Any] = {"gelu": F.gelu, "relu": F.relu, "silu": F.silu}
# The parts of a tensor's name in the file that these flatter modules leave out, or spell differently.
_DROPPED = {"dinov2", "patch_embeddings", "layer", "attention", "output", "mlp", "lambda1"}
_RENAMED = {"weights_in": "fc1", "weights_out": "fc2"}


@dataclass(frozen=True)
class DinoConfig:
    """The fields of config.json that inference uses, with that format's defaults."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    mlp_ratio: float = 4
    hidden_act: str = "gelu"
    use_swiglu_ffn: bool = False
    qkv_bias: bool = True
    layer_norm_eps: float = 1e-6
    image_size: int = 224
    patch_size: int = 14


class DinoOutput(NamedTuple):
    last_hidden_state: Tensor  # [N, 1 + patches, width], after the final norm; the class token comes first
    pooler_output: Tensor  # [N, width]: the class token
    hidden_states: tuple[Tensor, ...]  # if asked for: the embeddings, then each layer's output


class Dino(nn.Module):
    """Computes the tokens of normalised images [N, 3, H, W] of any size. It is called as transformers' models are."""

    main_input_name = "pixel_values"

    def __init__(self, config: DinoConfig) -> None:
        super().__init__()
        self.config, self.embeddings = config, _Embeddings(config)
        self.encoder = nn.ModuleList(_Layer(config) for _ in range(config.num_hidden_layers))
        self.layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, pixel_values: Tensor, output_hidden_states: bool = False) -> DinoOutput:
        x = self.embeddings(pixel_values)
        states = [x] if output_hidden_states else []
        for layer in self.encoder:
            x = layer(x)
            if output_hidden_states:
                states.append(x)
        x = self.layernorm(x)
        return DinoOutput(x, x[:, 0], tuple(states))


class _Embeddings(nn.Module):
    def __init__(self, config: DinoConfig) -> None:
        super().__init__()
        width, patch, self.side = config.hidden_size, config.patch_size, config.image_size // config.patch_size
        self.projection = nn.Conv2d(3, width, patch, patch)
        self.cls_token = nn.Buffer(torch.empty(1, 1, width))
        self.position_embeddings = nn.Buffer(torch.empty(1, self.side**2 + 1, width))

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.projection(pixels)
        tokens = torch.cat([self.cls_token.expand(len(pixels), -1, -1), patches.flatten(2).mT], 1)
        return tokens + self._positions(*patches.shape[2:])

    def resize(self, side: int) -> None:
        """Resample the position embeddings once, for inputs that will all be `side` patches square."""
        self.position_embeddings.data, self.side = self._positions(side, side), side

    def _positions(self, rows: int, columns: int) -> Tensor:
        if rows == columns == self.side:
            return self.position_embeddings
        first, grid = self.position_embeddings.split([1, self.side**2], 1)
        grid = grid.unflatten(1, (self.side, -1)).permute(0, 3, 1, 2).float()
        return torch.cat([first, F.interpolate(grid, (rows, columns), mode="bicubic").flatten(2).mT.to(first.dtype)], 1)


class _Layer(nn.Module):
    def __init__(self, config: DinoConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, int(config.hidden_size * config.mlp_ratio)
        if config.use_swiglu_ffn:
            inner = (2 * inner // 3 + 7) // 8 * 8
        self.heads = config.num_attention_heads
        self.act = _swiglu if config.use_swiglu_ffn else _ACTIVATIONS[config.hidden_act]
        self.norm1, self.norm2 = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.query, self.key, self.value = (nn.Linear(width, width, config.qkv_bias) for _ in range(3))
        self.dense = nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, 2 * inner if config.use_swiglu_ffn else inner), nn.Linear(inner, width)
        self.layer_scale1, self.layer_scale2 = (nn.Buffer(torch.empty(width)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(x)
        q, k, v = (
            part(y).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        x = x + self.dense(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)) * self.layer_scale1
        return x + self.fc2(self.act(self.fc1(self.norm2(x)))) * self.layer_scale2


def _swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def load_dino(name: str, settings: dict[str, Any]) -> Dino:
    """Load the frozen fp32 model of a hub id or folder. `settings` is its config.json."""
    config = DinoConfig(**{field.name: settings[field.name] for field in fields(DinoConfig) if field.name in settings})
    if not config.use_swiglu_ffn and config.hidden_act not in _ACTIVATIONS:
        raise ValueError(f"its activation is {config.hidden_act}, and the supported ones are {', '.join(_ACTIVATIONS)}")
    with torch.device("meta"):
        model = Dino(config)
    tensors = {
        ".".join(_RENAMED.get(part, part) for part in key.split(".") if part not in _DROPPED): tensor.float()
        for key, tensor in read_weights(name).items()
    }
    check_complete(model.load_state_dict(tensors, strict=False, assign=True).missing_keys)
    return model.eval().requires_grad_(False)
