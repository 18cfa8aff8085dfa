import dataclasses
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from export_helpers import arguments, network
from hypothesis import given, settings
from hypothesis import strategies as st
from op_oracle import assert_near
from torch.utils.flop_counter import FlopCounterMode

from fastfill import InputError, ops
from fastfill.io.boxes import Box
from fastfill.models.config import GENERATORS, GeneratorConfig
from fastfill.models.file import BUNDLED, load_model, save_model
from fastfill.models.generator import Generator
from fastfill.ops.prefill import push_pull

PLAIN = GeneratorConfig(32, widths=(10, 20, 24), spectral=(4, 8, 12), code=12, latent=6, mapping_layers=2, embedding=3)
CONFIGS = {"like paper": PLAIN, "like compact": dataclasses.replace(PLAIN, patch=2, prefill=True)}


def scene(config, height=21, width=38):
    """A generator with no weight left at zero, and its inputs."""
    torch.manual_seed(0)
    generator = Generator(config)
    for weight in generator.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    hole = torch.zeros(2, 1, height, width)
    hole[:, :, height // 4 : 1 + height // 2, width // 3 :] = 1
    guide = torch.stack([torch.randint(high, (2, height, width), dtype=torch.uint8) for high in (134, 3, 3)], 1)
    return generator, [
        torch.rand(2, 3, height, width),
        hole,
        guide,
        *generator.sample(2, height, width, torch.Generator()),
    ]


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_takes_a_size_that_is_no_power_of_two(dtype):
    generator = network(CONFIGS["like compact"])
    generator.encoder[0].reduce.bias += 500  # the spectrum's constant term then passes the range of fp16
    generator.encoder[0].expand.weight *= 0.01
    inputs = arguments(generator.config, 1, 422, 528)
    expected = generator(*inputs)
    with torch.autocast("cpu", dtype):
        assert_near(generator(*inputs), expected, tolerance=0.03)


@pytest.mark.parametrize(
    ("preset", "millions", "gmac"), [("paper", (73.08, 73.1), (122, 126)), ("compact", (1, 6), (1, 8))]
)
def test_presets_have_the_stated_size(preset, millions, gmac):
    generator, plane = Generator(GENERATORS[preset]), torch.zeros(1, 1, 128, 128)
    with torch.no_grad(), ops.use_backend("reference"), FlopCounterMode(display=False) as counter:
        generator(plane.expand(1, 3, -1, -1), plane, None, *generator.sample(1, 128, 128, torch.Generator()))
    assert millions[0] < sum(weight.numel() for weight in generator.parameters()) / 1e6 < millions[1]
    assert gmac[0] < 16 * counter.get_total_flops() / 2e9 < gmac[1]  # at 512 px


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_kernels_match_the_reference_for_every_weight(device, config):
    results = []
    for backend, place, dtype in (("fused", device, torch.float32), ("reference", "cpu", torch.float64)):
        generator, inputs = scene(config)
        generator.to(place, dtype)
        with ops.use_backend(backend):
            y = generator(*(t.to(place, dtype if t.is_floating_point() else None) for t in inputs))
            y.square().mean().backward()
        results.append({"result": y} | {name: weight.grad for name, weight in generator.named_parameters()})
    for name, expected in results[1].items():
        assert expected.any(), f"{name} does not reach the result"
        assert_near(results[0][name], expected, name, tolerance=1e-3)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@torch.no_grad()
def test_the_kernels_for_inference_match_the_reference(device, config):
    generator, inputs = scene(config, 45, 70)
    with ops.use_backend("fused"):
        actual = generator.to(device)(*(t.to(device) for t in inputs))
    with ops.use_backend("reference"):
        expected = generator.cpu().double()(*(t.double() if t.is_floating_point() else t for t in inputs))
    assert_near(actual, expected, tolerance=2e-4)


@torch.no_grad()
def test_inference_compiles_as_one_graph():
    generator, inputs = scene(CONFIGS["like compact"])
    assert_near(torch.compile(generator, fullgraph=True, backend="aot_eager")(*inputs), generator(*inputs))


@pytest.mark.parametrize("size", [(1, 1), (5, 64), (36, 42)])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@torch.no_grad()
def test_only_the_hole_changes_and_its_content_is_unseen(config, size):
    generator, (image, hole, *rest) = scene(config, *size)
    y = generator(image, hole, *rest)
    assert y.isfinite().all()
    assert torch.equal(y * (1 - hole), image * (1 - hole))
    assert torch.equal(y, generator(image + 5 * hole, hole, *rest))


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@given(size=st.tuples(st.integers(1, 90), st.integers(1, 90)), data=st.data())
@settings(max_examples=20)
@torch.no_grad()
def test_a_box_around_the_hole_does_not_change_the_result(config, backend, size, data):
    generator, (image, hole, *rest) = scene(config, *size)
    (y0, y1), (x0, x1) = (sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size)
    hole.zero_()[:, :, y0:y1, x0:x1] = 1
    with ops.use_backend(backend):
        assert_near(generator(image, hole, *rest, Box(x0, y0, x1, y1)), generator(image, hole, *rest))


@torch.no_grad()
def test_a_box_saves_work():
    generator, inputs = scene(PLAIN, 96, 96)
    counts = []
    for box in (Box(40, 40, 56, 56), None):
        with ops.use_backend("reference"), FlopCounterMode(display=False) as counter:
            generator(*inputs, box)
        counts.append(counter.get_total_flops())
    assert counts[0] < 0.8 * counts[1]


@torch.no_grad()
def test_no_guide_is_a_guide_of_unknowns():
    generator, (image, hole, guide, *rest) = scene(CONFIGS["like compact"])
    assert_near(generator(image, hole, None, *rest), generator(image, hole, torch.zeros_like(guide), *rest))


def test_the_first_guess_follows_the_nearest_colours():
    image, keep = torch.ones(1, 3, 256, 256), torch.ones(1, 1, 256, 256)
    image[:, :, 160:] = -1
    keep[:, :, 170:, 70:180] = 0
    guess = push_pull(image * keep, keep, 5)
    assert torch.equal(guess * keep, image * keep)
    assert guess[:, :, 235:].max() < -0.5


def test_the_model_file_round_trips(tmp_path):
    generator, inputs = scene(CONFIGS["like compact"])
    save_model(generator, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert loaded.config == generator.config
    assert torch.equal(loaded(*inputs), generator(*inputs))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, header: header.update(format=2), "needs a newer fastfill"),
        (lambda tensors, header: tensors.pop("stem.bias"), "stem.bias"),
        (lambda tensors, header: header["config"].update(patch=3), "patch must be"),
    ],
)
def test_a_damaged_model_file_is_explained(tmp_path, damage, message):
    save_model(scene(PLAIN)[0], tmp_path / "good")
    with safetensors.safe_open(tmp_path / "good", "pt") as file:
        tensors, header = safetensors.torch.load_file(tmp_path / "good"), json.loads(file.metadata()["fastfill"])
    damage(tensors, header)
    safetensors.torch.save_file(tensors, tmp_path / "bad", {"fastfill": json.dumps(header)})
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "bad")


def test_a_pickle_is_refused(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "model.pt")
    with pytest.raises(InputError, match="not a readable model file"):
        load_model(tmp_path / "model.pt")


def test_the_bundled_model_is_small_and_takes_every_guide():
    assert BUNDLED.stat().st_size < 15e6
    assert sorted(load_model().config.guides) == sorted(GENERATORS["compact"].guides)


@torch.no_grad()
def test_a_stored_model_of_format_1_gives_the_fill_that_it_gave():
    folder = Path(__file__).parents[1] / "stored"
    case = safetensors.torch.load_file(folder / "fill-1.safetensors")
    expected = case.pop("result")
    assert_near(load_model(folder / "model-1.safetensors")(**case), expected, tolerance=1e-3)
