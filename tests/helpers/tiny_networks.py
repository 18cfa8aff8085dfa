"""Saved Hugging Face vision models with random weights, to stand in for the feature networks."""

import torch
import transformers


def _save(config, folder):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def save_vit(folder):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 32}
    return _save(transformers.Dinov2Config(initializer_range=0.5, **sizes), folder)


def save_resnet(folder):
    return _save(transformers.ResNetConfig(embedding_size=4, hidden_sizes=[5], depths=[1], layer_type="basic"), folder)
