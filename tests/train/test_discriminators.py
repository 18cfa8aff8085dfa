import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fastfill import ops
from fastfill.models import discriminators as networks
from fastfill.models.discriminators import View
from fastfill.train.config import PRESETS

PAPER = PRESETS["paper"].discriminator


def view(n, size, masks):
    torch.manual_seed(0)
    guide = torch.randint(3, (n, 3, size, size), dtype=torch.uint8)
    return View(torch.randn(n, 3, size, size), (torch.rand(n, masks, size, size) > 0.5).float(), guide)


@pytest.mark.parametrize(("size", "masks", "parameters", "gmac"), [(512, 1, 29.0, 61.9), (224, 2, 27.7, 11.8)])
def test_residual_discriminators_have_stylegans_size(size, masks, parameters, gmac):
    with FakeTensorMode(), ops.use_backend("reference"), FlopCounterMode(display=False) as counter:
        network = networks.ResidualDiscriminator(size, masks, PAPER.width, PAPER.max_width, PAPER.embedding)
        assert network(view(1, size, masks)).logits[0].shape == (1, 1)
    assert sum(weight.numel() for weight in network.parameters()) / 1e6 == pytest.approx(parameters, abs=0.05)
    assert counter.get_total_flops() / 2e9 == pytest.approx(gmac, rel=0.02)  # the count includes the filters


def test_semantic_discriminator_has_the_papers_branches():
    with torch.device("meta"):
        network = networks.SemanticDiscriminator(224, 1, PAPER.width, PAPER.max_width, PAPER.embedding, 512)
    assert [len(layer.weight) for layer in (network.stem.conv, *network.downs)] == [64, 128, 256, 512, 512, 512]
    shapes = [tuple(layer.weight.shape) for layer in (network.summary, *network.head)]
    assert shapes == [(512, 512 * 49), (512, 1024), (1, 512)]


@torch.no_grad()
def test_residual_discriminator_follows_its_formula():
    def act(x):
        return 2**0.5 * F.leaky_relu(x, 0.2)

    def scaled(layer):
        return layer.weight / layer.weight[0].numel() ** 0.5

    def conv(x, layer, **options):
        return F.conv2d(x, scaled(layer), layer.bias, **options)

    def blur(x, **options):
        taps = torch.tensor([1.0, 3, 3, 1]) / 8
        return F.conv2d(x, taps.outer(taps).expand(x.shape[1], 1, 4, 4), groups=x.shape[1], **options)

    shown, network = view(8, 20, 1), networks.ResidualDiscriminator(20, 1, 4, 8, 2)
    for weight in network.parameters():
        weight.normal_()
    x = act(conv(torch.cat([shown.image, shown.masks - 0.5, network.stem.embed(shown.guide)], 1), network.stem.conv))
    for block in network.blocks:
        main = act(conv(blur(act(conv(x, block.conv, padding=1)), padding=2), block.down, stride=2))
        x = (main + conv(blur(x, padding=1, stride=2), block.skip)) / 2**0.5
    spread = [((group - group.mean(0)).square().mean(0) + 1e-8).sqrt().mean() for group in x.split(4)]
    x = torch.cat([x, torch.cat([value.expand(4, 1, 5, 5) for value in spread])], 1)
    x, (hidden, last) = act(conv(x, network.conv, padding=1)).flatten(1), network.head
    expected = F.linear(act(F.linear(x, scaled(hidden), hidden.bias)), scaled(last), last.bias)
    assert_close(network(shown).logits[0], expected, atol=1e-4, rtol=1e-4)


def test_semantic_discriminator_reads_every_input():
    shown = view(2, 32, 2)._replace(features=[torch.randn(2, 6)])
    network = networks.SemanticDiscriminator(16, 2, 4, 8, 2, 6)
    other = {"image": -shown.image, "masks": 1 - shown.masks, "guide": 2 - shown.guide, "features": [torch.ones(2, 6)]}
    for name, value in other.items():
        assert (network(shown).logits[0] - network(shown._replace(**{name: value})).logits[0]).abs().min() > 1e-5, name


@torch.no_grad()
def test_spectral_convolution_tracks_the_largest_singular_value():
    torch.manual_seed(0)
    layer, x = networks.SpectralConv(3, 4, 3, act=ops.LINEAR), torch.randn(1, 3, 6, 6)
    layer.weight.normal_(0, 5)
    for _ in range(100):
        layer.power_iteration()
    expected = F.conv2d(x, layer.weight / torch.linalg.matrix_norm(layer.weight.flatten(1), 2), padding=1)
    assert_close(layer(x), expected, atol=1e-4, rtol=1e-3)
