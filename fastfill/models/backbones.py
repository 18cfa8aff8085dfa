"""Frozen pretrained networks, by Hugging Face name or local folder. Images are [N, 3, H, W] in [-1, 1]."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill import ops
from fastfill.errors import InputError
from fastfill.models.dino import load_dino
from fastfill.models.hub import find_file, load_whole, loading, opening
from fastfill.models.layers import unit_rms
from fastfill.ops.checks import no_autocast

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_CLASSES = {
    "clip": "CLIPModel",
    "clip_vision_model": "CLIPVisionModelWithProjection",
    "resnet": "ResNetModel",
    "upernet": "UperNetForSemanticSegmentation",
}


def load_backbone(name: str, role: str, kinds: Sequence[str] = ()) -> Any:
    """Load a frozen fp32 model: DINOv2 as our `Dino`, and any other through transformers.

    `role` names the model in messages. `kinds` are the values of `model_type` to accept, if not all.
    """
    with loading(role, name):
        settings = json.loads(find_file(name, "config.json").read_bytes())
        kind = settings.get("model_type")
        if kinds and kind not in kinds:
            raise ValueError(f"it is a {kind} model, and the supported kinds are {', '.join(kinds)}")
        if kind == "dinov2":
            return load_dino(name, settings)
    with opening(role, name) as (transformers, _):
        if kinds:
            return load_whole(getattr(transformers, _CLASSES[kind]), name)
        return load_whole(transformers.AutoModel, name, unused=("pooler",), trust_remote_code=False)


class Normalise(nn.Module):
    """Maps images from [-1, 1] to a network's input range. `mean` and `std` are of pixels in [0, 1]."""

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        centre, scale = torch.tensor([mean, std]).view(2, 3, 1, 1)
        self.scale, self.shift = nn.Buffer(0.5 / scale), nn.Buffer((0.5 - centre) / scale)

    def forward(self, image: Tensor) -> Tensor:
        return image * self.scale + self.shift


class Transformer(nn.Module):
    """Runs a frozen CLIP or DINOv2 vision transformer on images resized to `size`."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        model = load_backbone(name, "semantic backbone", ("clip", "clip_vision_model", "dinov2"))
        clip = hasattr(model, "visual_projection")
        self.size, self.normalise = size, Normalise(*(CLIP if clip else IMAGENET))
        self.body = model.vision_model if clip else model
        self.project = model.visual_projection if clip else nn.Identity()
        self.width: int = model.visual_projection.out_features if clip else model.config.hidden_size
        self.options = {"interpolate_pos_encoding": True} if clip else {}
        if size % (patch := self.body.config.patch_size):
            raise InputError(f"discriminator.semantic_size must be a multiple of {patch} for {name}, got {size}")
        self.side, self.map_widths = size // patch, [self.body.config.hidden_size] * 3
        if not clip:
            self.body.embeddings.resize(self.side)

    def forward(self, *batches: Tensor) -> tuple[Tensor, ...]:
        """Return the class tokens [N, width] of each batch of images, at unit RMS."""
        tokens = self.project(self._run(*batches).pooler_output.float())
        return unit_rms(tokens.float()).split([len(images) for images in batches])

    def maps(self, images: Tensor) -> list[Tensor]:
        """Return the patch tokens after a third, two thirds and all of the layers, as [N, C, h, w] at unit RMS."""
        result = self._run(images, output_hidden_states=True)
        depth = len(result.hidden_states) - 1
        states = result.hidden_states[depth // 3], result.hidden_states[2 * depth // 3], result.last_hidden_state
        return [unit_rms(x[:, 1:].float().unflatten(1, (self.side, -1)).permute(0, 3, 1, 2)) for x in states]

    def _run(self, *batches: Tensor, **options: bool) -> Any:
        resized = [x if x.shape[2:] == (self.size,) * 2 else F.adaptive_avg_pool2d(x, self.size) for x in batches]
        pixels = self.normalise(torch.cat(resized)).to(next(self.body.parameters()).dtype)
        with no_autocast(pixels):  # it runs wholly in its weights' type, with no casts
            return self.body(pixel_values=pixels, **self.options, **options)


class Pyramid(nn.Module):
    """Returns the feature maps of the first `stages` stages of a ResNet or a UPerNet's encoder, `widths` wide."""

    def __init__(self, name: str, stages: int) -> None:
        super().__init__()
        model = load_backbone(name, "perceptual backbone", ("upernet", "resnet"))
        model = getattr(model, "backbone", model)
        resnet = model.config.model_type == "resnet"
        if resnet and model.config.hidden_act != "relu":
            raise InputError(f"the perceptual backbone {name} uses {model.config.hidden_act}; a ResNet must use relu")
        widths = model.config.hidden_sizes if resnet else model.channels
        if stages > len(widths):
            raise InputError(f"the perceptual backbone {name} has {len(widths)} stages, and the losses need {stages}")
        self.widths: list[int] = list(widths[:stages])
        self.normalise = Normalise(*IMAGENET)
        self.body = FoldedResNet(model, stages) if resnet else model

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = self.body(self.normalise(image))
        return maps if isinstance(maps, list) else list(maps.feature_maps[: len(self.widths)])


class FoldedResNet(nn.Module):
    """Runs a transformers ResNet on the fused convolution, with batch norm, residual and ReLU in its epilogue."""

    def __init__(self, model: Any, stages: int) -> None:
        super().__init__()
        self.stem = _FoldedConv(model.embedder.embedder, ops.RELU)
        self.stages = nn.ModuleList(nn.Sequential(*map(_Block, s.layers)) for s in model.encoder.stages[:stages])

    def forward(self, x: Tensor) -> list[Tensor]:
        x, maps = F.max_pool2d(self.stem(x), 3, 2, 1), []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps


class _Block(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        *inner, self.last = (_FoldedConv(layer, ops.RELU) for layer in block.layer)
        self.inner = nn.Sequential(*inner)
        plain = isinstance(block.shortcut, nn.Identity)
        self.shortcut = block.shortcut if plain else _FoldedConv(block.shortcut, ops.LINEAR)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.inner(x), add=self.shortcut(x))


class _FoldedConv(nn.Module):
    def __init__(self, layer: Any, act: ops.Activation) -> None:
        super().__init__()
        conv = nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
        assert conv.bias is not None
        self.weight, self.bias = nn.Buffer(conv.weight.detach()), nn.Buffer(conv.bias.detach())
        self.stride, self.act = conv.stride[0], act

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        return ops.conv2d(x, self.weight, stride=self.stride, bias=self.bias, add=add, act=self.act)
