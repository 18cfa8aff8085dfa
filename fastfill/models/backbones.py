"""Frozen pretrained networks, by Hugging Face name or local folder. Images are [N, 3, H, W] in [-1, 1]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill import ops
from fastfill.errors import InputError
from fastfill.models.hub import load_whole, opening
from fastfill.models.layers import unit_rms
from fastfill.ops.checks import no_autocast

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_TRANSFORMERS = {"clip": "CLIPModel", "clip_vision_model": "CLIPVisionModelWithProjection", "dinov2": "Dinov2Model"}
_PYRAMIDS = {"upernet": "UperNetForSemanticSegmentation", "resnet": "ResNetModel"}


def load_backbone(name: str, classes: dict[str, str], role: str) -> Any:
    """`classes` names transformers' class for each kind of model that serves."""
    with opening(f"{role} backbone", name) as (transformers, config):
        if config.model_type not in classes:
            raise ValueError(f"it is a {config.model_type} model, and the kinds that serve are {', '.join(classes)}")
        return load_whole(getattr(transformers, classes[config.model_type]), name)


class Normalise(nn.Module):
    """From [-1, 1] to what a network was trained on, given the mean and deviation of pixels in [0, 1]."""

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        centre, spread = torch.tensor([mean, std]).view(2, 3, 1, 1)
        self.scale, self.shift = nn.Buffer(0.5 / spread), nn.Buffer((0.5 - centre) / spread)

    def forward(self, image: Tensor) -> Tensor:
        return image * self.scale + self.shift


class Transformer(nn.Module):
    """A vision transformer, which sees images resized to `size`."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        model = load_backbone(name, _TRANSFORMERS, "semantic")
        clip = hasattr(model, "visual_projection")
        self.size, self.normalise = size, Normalise(*(CLIP if clip else IMAGENET))
        self.body = model.vision_model if clip else model
        self.project = model.visual_projection if clip else nn.Identity()
        self.width: int = model.visual_projection.out_features if clip else model.config.hidden_size
        self.options = {"interpolate_pos_encoding": True} if clip else {}
        if size % (patch := self.body.config.patch_size):
            raise InputError(f"discriminator.semantic_size must be a multiple of {patch} for {name}, got {size}")
        self.side, self.map_widths = size // patch, [self.body.config.hidden_size] * 3
        if not clip:  # DINOv2 would resample its positions at every call
            embed, tokens = self.body.embeddings, torch.empty(1, self.side**2 + 1, self.width)
            embed.position_embeddings.data = embed.interpolate_pos_encoding(tokens, size, size)

    def forward(self, *batches: Tensor) -> tuple[Tensor, ...]:
        """The summary [N, width] of each batch of images, at unit RMS."""
        tokens = self.project(self._run(*batches).pooler_output.float())
        return unit_rms(tokens.float()).split([len(images) for images in batches])

    def maps(self, images: Tensor) -> list[Tensor]:
        """The patch tokens after a third, two thirds and all of the layers, as maps of unit RMS."""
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
    """The outputs of the first `stages` stages of a ResNet, or of a UPerNet's encoder; `widths` are their channels."""

    def __init__(self, name: str, stages: int) -> None:
        super().__init__()
        model = load_backbone(name, _PYRAMIDS, "perceptual")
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
    """A transformers ResNet on the fused convolution: batch norm, residual and ReLU all go into its epilogue."""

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
