"""A tiny segmenter, with random weights throughout."""

import torch
import transformers

from fastfill.models.config import SegmenterConfig
from fastfill.models.file import save_model
from fastfill.models.segmenter import SegmenterHead


def save_backbone(folder):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 8, "image_size": 32}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)
    return {"backbone": str(folder), "features": 16, "width": 32, "blocks": 2, "kernel": 16, "size": 64}


def save_segmenter(folder):
    config = SegmenterConfig(**save_backbone(folder / "backbone"))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        head = SegmenterHead(config)
        torch.nn.init.normal_(head.probe.weight)
    save_model(head, folder / "head.safetensors")
    return folder / "head.safetensors"
