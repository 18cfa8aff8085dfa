"""DeepFill v2: the network, its discriminator and its losses against the published formulas, and whole runs."""

import copy
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastfill
from fastfill import ops
from fastfill.data.datasets import Dataset
from fastfill.models.config import GatedConfig
from fastfill.models.discriminators import SNPatchDiscriminator, View
from fastfill.models.file import load_model
from fastfill.models.gated import GatedConv, GatedGenerator, contextual_attention
from fastfill.train import fit
from fastfill.train.cluster import Cluster
from fastfill.train.gan.step import AdversarialTrainer
from fastfill.train.settings import configure

TINY = {
    "preset": "gated",
    "images": 4,
    "batch": 2,
    "gated": {"width": 2},
    "data": {"size": 32},
    "discriminator": {"sn_patch_width": 2},
    "validation": {"images": 0},
}


def shaken(width=4):
    torch.manual_seed(0)
    generator = GatedGenerator(GatedConfig(32, width))
    for weight in generator.parameters():
        weight.data += 0.03 * torch.randn_like(weight)
    return generator


def test_the_preset_has_the_published_numbers():
    config, generator = configure({"preset": "gated"}), fastfill.create("gated", "cpu").runtime.generator
    assert round(sum(weight.numel() for weight in generator.parameters()), -4) == 4_050_000
    assert (config.batch, config.data.size, config.loss.discriminators) == (16, 256, ["sn_patch"])
    assert (config.optimizer.rate, config.optimizer.betas, config.gated) == (1e-4, (0.5, 0.999), generator.config)


def test_a_gated_convolution_is_elu_times_sigmoid():
    layer, x = shaken().invent[1][0], torch.randn(2, 16, 7, 9)
    assert isinstance(layer, GatedConv)
    y = F.conv2d(x, layer.weight, layer.bias, padding=2, dilation=2)
    assert_close(layer(x), F.elu(y[:, :16]) * torch.sigmoid(y[:, 16:]))


def test_attention_is_the_published_one():
    """As convolutions with patches for filters, one image at a time."""
    torch.manual_seed(0)
    x, hole, (h, w) = torch.rand(3, 5, 8, 12).double() / 9, torch.zeros(3, 1, 8, 12).double(), (4, 6)
    hole[0, :, 2:4, 4:7], hole[1] = 1, 1
    for features, mask, found in zip(x[:, None], hole[:, 0, ::2, ::2], contextual_attention(x, hole), strict=True):
        small = features[:, :, ::2, ::2]
        keys = F.unfold(small, 3, padding=1)[0].T
        scores = F.conv2d(small, F.normalize(keys, dim=1, eps=1e-4).view(-1, 5, 3, 3), padding=1).view(h, w, h, w)
        for _ in range(2):
            flat = F.conv2d(scores.reshape(1, h * w, h * w), torch.eye(3).double()[None, None], padding=1)
            scores = flat.view(scores.shape).permute(1, 0, 3, 2)
        around = (mask[max(i - 1, 0) : i + 2, max(j - 1, 0) : j + 2] for i, j in product(range(h), range(w)))
        free = torch.stack([~each.any() for each in around])[:, None, None]
        weights = (10 * free * scores.reshape(h * w, h, w)).softmax(0) * free
        values = F.unfold(features, 4, padding=1, stride=2)[0].T.reshape(-1, 5, 4, 4)
        assert_close(found, F.conv_transpose2d(weights, values, stride=2, padding=1) / 4)


def test_it_fills_any_size_without_seeing_the_hole_and_the_kernels_agree():
    generator, image, hole = shaken(), torch.rand(2, 3, 27, 42), (torch.rand(2, 1, 27, 42) < 0.1).float()
    draws = generator.sample(2, 27, 42, torch.Generator())
    filled = generator(image, hole, None, *draws)
    assert torch.equal(filled * (1 - hole), image * (1 - hole))
    assert torch.equal(filled, generator(image + hole, hole, None, *draws))
    with ops.use_backend("reference"):
        assert_close(filled, generator(image, hole, None, *draws), atol=1e-4, rtol=0)


def test_sn_patchgan_is_six_normalised_strided_convolutions():
    torch.manual_seed(0)
    discriminator, x = SNPatchDiscriminator(2), torch.randn(2, 4, 70, 70)
    for layer in list(discriminator.layers) * 300:
        layer.power_iteration()
    (logits,) = discriminator(View(x[:, :3], x[:, 3:])).logits
    for layer in discriminator.layers:
        weight = layer.weight / torch.linalg.matrix_norm(layer.weight.flatten(1), 2)
        x = F.leaky_relu(F.conv2d(x, weight, layer.bias, stride=2, padding=2), 0.2)
    assert logits.shape == (2, 8, 2, 2)
    assert_close(logits, x, rtol=0.01, atol=1e-5)


def test_a_step_follows_the_hinge_and_l1_losses(labelled):
    trainer = AdversarialTrainer(configure(TINY), Cluster(torch.device("cpu")))
    trainer.discriminators["sn_patch"].layers[-1].bias.data = torch.linspace(-9, 3, 8)  # on both sides of each hinge
    batch, found = next(trainer.batches(Dataset.open(labelled))), {}
    generator, discriminator = copy.deepcopy([trainer.generator, trainer.discriminators["sn_patch"]])
    for name, optimizer in trainer.optimizers.items():
        weights = optimizer.param_groups[0]["params"]
        optimizer.step = lambda name=name, weights=weights: found.update({name: [w.grad for w in weights]})
    trainer.step(iter([batch]))

    coarse, refined = generator.stages(batch.image, batch.hole)
    real, fake = (
        discriminator(View(x, batch.hole)).logits[0] for x in (batch.image, batch.image.lerp(refined, batch.hole))
    )
    losses = {
        "generator": (generator, F.l1_loss(coarse, batch.image) + F.l1_loss(refined, batch.image) - fake.mean()),
        "sn_patch": (discriminator, (F.relu(1 - real).mean() + F.relu(1 + fake).mean()) / 2),
    }
    for name, (network, loss) in losses.items():
        expected = torch.autograd.grad(loss, list(network.parameters()), retain_graph=True)
        assert_close(found[name], list(expected), rtol=1e-3, atol=1e-7)


def test_a_run_resumes_exactly_fills_and_is_fine_tuned(labelled, photos, tmp_path):
    for name, images in (("whole", 4), ("parts", 2), ("parts", 4)):
        assert fit(labelled, tmp_path / name, TINY, images=images, device="cpu").finished
    assert (tmp_path / "whole/model.safetensors").read_bytes() == (tmp_path / "parts/model.safetensors").read_bytes()

    model, image = fastfill.load(tmp_path / "whole", "cpu"), np.full((30, 41, 3), 200, np.uint8)
    hole = np.pad(np.ones((6, 7), bool), ((12, 12), (17, 17)))
    assert np.array_equal((model.fill(image, hole) != image).any(2), hole)
    with pytest.raises(fastfill.InputError, match="it takes: none"):
        model.fill(image, hole, fastfill.Guide.from_edges(hole))

    tuning = {"init": tmp_path / "whole", "images": 1, "batch": 1, "data": {"size": 32}, "validation": {"images": 0}}
    before, after = map(
        load_model, (tmp_path / "whole/model.safetensors", fit(photos, tmp_path / "tuned", tuning).model)
    )
    assert before.config == after.config and not torch.equal(before.merge[0].weight, after.merge[0].weight)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": {"stages": 1}}, "loss.stages is for the gated preset"),
        ({"preset": "gated", "generator": {"code": 8}}, "the gated preset has no setting generator"),
        ({"preset": "gated", "gated": {"latent": 8}}, "unknown setting gated.latent"),
    ],
)
def test_a_setting_of_another_network_is_named(settings, message):
    with pytest.raises(fastfill.InputError, match=message):
        configure(settings)
