"""One step against the method's formulas, written out."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fastfill import ops
from fastfill.models.discriminators import DiscriminatorOutput, View
from fastfill.train.config import PAPER_DISCRIMINATORS
from fastfill.train.gan.losses import Losses
from fastfill.train.gan.step import fill


@pytest.fixture
def paper(saved):
    """The paper's losses on its kinds of backbone, with tiny networks."""
    return {
        "preset": "paper",
        "data": {"workers": 0},
        "loss": {
            "backbone": str(saved / "upernet"),
            "patch": 0,
            "matching": 0,
            "tokens": 0,
            "warmup": 0,
            "r1_every": 16,
        },
        "discriminator": {"backbone": str(saved / "clip")},
        "optimizer": {"warmup": 0},
    }


def gradients_of_a_step(trainer, data):
    """The gradient behind each of a network's optimiser steps, with the weights held still."""
    found = {name: [] for name in trainer.optimizers}
    for name, optimizer in trainer.optimizers.items():
        weights = optimizer.param_groups[0]["params"]
        optimizer.step = lambda name=name, weights=weights: found[name].append(flat(w.grad for w in weights))
    trainer.step(data)
    return found


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def assert_near(found, expected, name=""):
    assert expected.norm() > 0, name
    assert (found - expected).norm() < 2e-3 * expected.norm(), name


def test_every_gradient_follows_the_papers_losses(start, paper):
    trainer, data = start(paper)
    batch = next(data)._replace(has_object=torch.tensor([1.0, 0, 1, 1]))
    assert (batch.boxes[:, 2:] - batch.boxes[:, :2] < 32).any()

    def logits(name, image, frozen_token=False):
        shown = View(image, batch.hole, batch.guide)
        if "object" in name:
            masks, guide = (
                ops.crop_nearest(x, batch.boxes, 16) for x in (torch.cat([batch.hole, batch.instance], 1), batch.guide)
            )
            shown = View(ops.crop_resize(image, batch.boxes, 16), masks, guide)
        tokens = trainer.backbones.token(shown.image.detach() if frozen_token else shown.image)
        return trainer.discriminators[name](shown._replace(features=tokens)).logits[0][:, 0]

    def gradient(loss, network):
        return flat(torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True))

    expected = {}
    with ops.use_backend("reference"):
        fake, real = fill(trainer.generator, batch, 0, range(4)), batch.image.clone().requires_grad_()
        maps = zip(trainer.backbones.pyramid(fake), trainer.backbones.pyramid(batch.image), strict=True)
        total = 10 * sum(F.l1_loss(a, b) for a, b in maps)
        for name in PAPER_DISCRIMINATORS:
            counts = batch.has_object if "object" in name else 1
            total = total + (counts * F.softplus(-logits(name, fake))).mean()
            loss = counts * (F.softplus(-logits(name, batch.image)) + F.softplus(logits(name, fake.detach())))
            (slope,) = torch.autograd.grad(logits(name, real, frozen_token=True).sum(), real, create_graph=True)
            r1 = counts * 10 / 2 * (batch.hole * slope).square().sum((1, 2, 3))
            expected[name] = [gradient(x.mean(), trainer.discriminators[name]) for x in (loss, 16 * r1)]
        expected["generator"] = [gradient(total, trainer.generator)]

    found = gradients_of_a_step(trainer, iter([batch]))
    assert found.keys() == expected.keys()
    for name in expected:
        for pair in zip(found[name], expected[name], strict=True):
            assert_near(*pair, name)
    assert trainer.means.read()["generator/total"] == pytest.approx(total.item(), rel=1e-4)


def test_r1_through_a_whole_pixel_crop_counts_the_hole_inside_the_box(start, paper):
    trainer, data = start(paper)
    batch = next(data)._replace(boxes=torch.tensor([[8.0, 4, 24, 20]] * 4), has_object=torch.ones(4))
    penalty = Losses(trainer.config, trainer.backbones, batch, torch.tensor([0, 0])).r1(
        "crop", lambda view: DiscriminatorOutput([3 * view.image.sum((1, 2, 3))[:, None]], []), []
    )
    assert penalty.item() == pytest.approx(3 * 9 * batch.hole[:, :, 4:20, 8:24].sum().item() / 4, rel=1e-4)


def test_per_pixel_terms_count_the_hole_alone(start):
    trainer, data = start(loss={"hole_floor": 0.25, "perceptual": [], "pixel": 2})
    hole = torch.zeros(4, 1, 32, 32)
    hole[:2, :, :16], hole[2:, :, :4] = 1, 1  # a half, and an eighth, which is half the floor
    batch = next(data)._replace(hole=hole)
    losses = Losses(trainer.config, trainer.backbones, batch, torch.tensor([4, 8]))
    fake, real = (losses.views(image)["patches"] for image in (batch.image + 0.1 * hole, batch.image))
    assert losses.reconstruction(fake, real)["pixel"].item() == pytest.approx(2 * 0.1 * 0.75)
    logits = torch.where(hole.roll((4, 8), (2, 3))[:, :, ::4, ::4] > 0, 1.0, 99.0)
    loss = losses.discriminator_loss("patches", DiscriminatorOutput([logits], []), real=False)
    assert_close(loss, 0.75 * F.softplus(torch.tensor(1.0)))


def test_accumulation_equals_one_big_batch(start):
    whole, parts = (gradients_of_a_step(*start(batch=8, micro_batch=micro)) for micro in (8, 4))
    for name in whole:
        for pair in zip(parts[name], whole[name], strict=True):
            assert_near(*pair, name)


def test_r1_is_lazy_and_adam_makes_up_for_it(start, paper):
    trainer, data = start(paper, ablation="adversarial", loss={"r1_every": 3})
    for _ in range(4):
        trainer.step(data)
    expected = {"generator": (4, 0.001, 0, 0.99), "image": (6, 0.001 * 3 / 4, 0, 0.99 ** (3 / 4))}
    for name, optimizer in trainer.optimizers.items():
        group = optimizer.param_groups[0]
        steps = optimizer.state[group["params"][0]]["step"].item()
        assert (steps, group["lr"].item(), *group["betas"]) == pytest.approx(expected[name])


def test_the_ema_has_its_half_life(start, paper):
    trainer, data = start(paper, ablation="adversarial", optimizer={"ema": 8, "ema_ramp": 0, "rate": 0.1})
    before = copy.deepcopy(trainer.ema)
    trainer.step(data)
    old, new, average = (flat(network.parameters()) for network in (before, trainer.generator, trainer.ema))
    assert_near(average - old, (1 - 0.5 ** (4 / 8)) * (new - old))


def test_gradients_that_are_not_finite_leave_the_weights_finite(start):
    trainer, data = start()
    batch = next(data)
    batch.image[0, 0, 0, 0] = torch.nan
    trainer.step(iter([batch]))
    assert flat(trainer.networks.state_dict().values()).isfinite().all()


@pytest.mark.parametrize("preset", ["paper", "compact"])
def test_a_step_has_fixed_shapes_and_reads_nothing_back(start, paper, preset):
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in op.tags and torch.Tag.dynamic_output_shape not in op.tags, op
            assert op != torch.ops.aten.lift_fresh.default, "a CUDA graph cannot copy a constant from the host"
            shapes[-1].append((op, [a.shape for a in args if isinstance(a, torch.Tensor)]))
            return op(*args, **kwargs or {})

    trainer, data = start(paper if preset == "paper" else {}, batch=1, loss={"r1_every": 1, "shift": 0})
    batches, shapes = [next(data) for _ in range(3)], []
    with ops.use_backend("reference"):
        trainer.step(iter(batches[:1]))  # makes Adam's state
        for batch in batches[1:]:
            shapes.append([])
            batch = batch._replace(has_object=torch.tensor([len(shapes) % 2.0]))
            with Calls():
                trainer.step(iter([batch]))
    assert shapes[0] == shapes[1]


def curve(trainer, data, steps):
    rows = []
    for _ in range(steps):
        trainer.step(data)
        rows.append(trainer.means.read())
    return rows


@pytest.mark.parametrize("preset", ["paper", "compact"])
def test_kernels_and_bf16_keep_the_loss_curve(start, paper, preset):
    settings = paper if preset == "paper" else {}
    with ops.use_backend("reference"):
        expected = curve(*start(settings), 4)
    with ops.use_backend("fused"):
        for found, row in zip(curve(*start(settings), 4), expected, strict=True):
            assert found == pytest.approx(row, rel=0.01, abs=1e-4)
    (found,) = curve(*start(settings, precision="bf16"), 1)
    assert found != expected[0]
    assert found == pytest.approx(expected[0], rel=0.2, abs=0.01)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("preset", ["paper", "compact"])
def test_a_replayed_step_is_the_step(start, paper, preset):
    wide = {"widths": [8, 24]}  # enough for Muon
    settings = paper if preset == "paper" else {"optimizer": {"muon": True, "muon_decay": 0.1}, "generator": wide}
    changes = {"loss": {"r1_every": 2, "warmup": 32}, "optimizer": {"warmup": 32}, "micro_batch": 2}
    curves = []
    for replay in (False, True):
        trainer, data = start(settings, device="cuda", precision="fp32", **changes)
        trainer.graphed_step.enabled = replay
        curves.append(curve(trainer, data, 10))
        assert ("replay" in trainer.clock.read()) == replay
    for found, row in zip(*curves, strict=True):
        assert found == pytest.approx(row, rel=0.02, abs=2e-3)


def test_the_token_term_is_one_minus_the_cosine(start):
    trainer, data = start(loss={"hole_floor": 1, "shift": 0, "tokens": 2})
    losses = Losses(trainer.config, trainer.backbones, next(data), torch.tensor([0, 0]))
    images = losses.batch.image, losses.batch.image.flip(0)
    transformer = trainer.backbones.token
    results = [transformer.body(transformer.normalise(F.avg_pool2d(x, 2)), output_hidden_states=True) for x in images]
    first, last = (
        1 - F.cosine_similarity(*(tokens[:, 1:] for tokens in pair), dim=2).mean()
        for pair in ([r.hidden_states[0] for r in results], [r.last_hidden_state for r in results])
    )
    found = losses.reconstruction(*(losses.views(x)["patches"] for x in images))["tokens"]
    assert_close(found, 2 * (2 * first + last) / 3)  # one layer, so two of the three depths are its input


def test_it_learns(start):
    trainer, data = start(ablation="perceptual", generator={"prefill": False}, optimizer={"rate": 0.03})
    batch = next(data)
    rows = curve(trainer, iter([batch] * 16), 16)
    assert rows[-1]["generator/perceptual"] < 0.7 * rows[0]["generator/perceptual"]
    assert rows[-1]["image/real"] + rows[-1]["image/fake"] < rows[0]["image/real"] + rows[0]["image/fake"]
