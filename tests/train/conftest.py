"""Tiny saved backbones, small datasets, and the settings of a run that takes a fraction of a second."""

import pytest
import torch
import transformers as hf
from PIL import Image
from sample_datasets import textured, write_panoptic, write_photos

from fastfill.data.datasets import Dataset
from fastfill.train.cluster import Cluster
from fastfill.train.gan.step import AdversarialTrainer
from fastfill.train.settings import combine, configure


@pytest.fixture(autouse=True)
def one_thread():
    """Sums are ordered alike in this process and in those it starts."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder of backbones. Norms get statistics of their own, so that folding them wrongly shows."""
    root = tmp_path_factory.mktemp("backbones")
    vit = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    clip = vit | {"intermediate_size": 16}
    stages = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 2, 1, 1]}
    convnext = hf.ConvNextConfig(**stages, out_indices=[1, 2, 3, 4])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        models = {
            "dino": hf.Dinov2Model(hf.Dinov2Config(**vit, initializer_range=0.2)),
            "clip": hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=clip, projection_dim=12)),
            "clip-vision": hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**clip, projection_dim=12)),
            "basic": hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, layer_type="basic", **stages)),
            "bottleneck": hf.ResNetModel(hf.ResNetConfig(embedding_size=4, layer_type="bottleneck", **stages)),
            "upernet": hf.UperNetForSemanticSegmentation(
                hf.UperNetConfig(backbone_config=convnext, hidden_size=4, use_auxiliary_head=False)
            ),
        }
        for name, model in models.items():
            for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
                for values in (norm.running_var, norm.weight.data):
                    values.uniform_(0.7, 1.3)
                for values in (norm.running_mean, norm.bias.data):
                    values.normal_(0, 0.2)
            model.save_pretrained(root / name)
    return root


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """With texture: on flat colours a smooth fill is exact, and the sign of its error is rounding noise."""
    root = write_panoptic(tmp_path_factory.mktemp("data") / "labelled")
    for seed, path in enumerate(sorted((root / "images").iterdir())):
        with Image.open(path) as flat:
            photo = Image.blend(flat, textured(seed).resize(flat.size), 0.5)
        photo.save(path)
    return root


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def tiny(saved):
    """Settings with every kind of loss switched on, and `changes` on top."""
    sizes = {"width": 4, "max_width": 8, "embedding": 2, "object_size": 16, "semantic_size": 16}
    base = {
        "images": 16,
        "batch": 4,
        "save_every": 8,
        "log_every": 4,
        "generator": {"widths": [8, 8], "spectral": [4, 4], "code": 8, "latent": 4, "embedding": 2},
        "data": {"size": 32, "masks": {"comodgan": 1}},
        "loss": {
            "backbone": str(saved / "basic"),
            "patch": 0.1,
            "matching": 0.1,
            "tokens": 0.5,
            "r1_every": 2,
            "warmup": 8,
        },
        "discriminator": sizes | {"backbone": str(saved / "dino"), "projected_width": 4, "patch_width": 4},
        "optimizer": {"warmup": 8},
        "validation": {"images": 2, "backbone": str(saved / "dino")},
    }
    return lambda *layers, **changes: combine(base, *layers, changes)


@pytest.fixture(scope="session")
def start(tiny, labelled):
    """A new trainer and its batches."""

    def start(*layers, device="cpu", **changes):
        trainer = AdversarialTrainer(configure(tiny(*layers, **changes)), Cluster(torch.empty(0, device=device).device))
        return trainer, trainer.batches(Dataset.open(labelled))

    return start
