import dataclasses
import re

import pytest
from commands import ROOT

from fastfill.errors import InputError
from fastfill.models.config import GENERATORS
from fastfill.train.config import TrainConfig
from fastfill.train.settings import combine, configure, read_toml
from fastfill.train.trainer import split_batch

TOML = '# café\nimages = 1_000\n\n[data]\nmasks = { brush = 1, "object-aware" = 0.5 }\n'


def test_the_paper_preset_has_the_papers_numbers():
    config = configure({"preset": "paper"})
    loss, optimizer = config.loss, config.optimizer
    assert (config.batch, config.data.size, config.generator) == (32, 512, GENERATORS["paper"])
    assert (optimizer.rate, optimizer.discriminator_rate, optimizer.betas) == (0.001, 0.001, (0, 0.99))
    assert (loss.r1, loss.r1_every, loss.perceptual, optimizer.ema) == (10, 16, (10,) * 4, 10_000)
    assert config.discriminator.backbone == "openai/clip-vit-base-patch32"


@pytest.mark.parametrize(
    ("row", "terms"),
    [
        ("adversarial", {"image"}),
        ("perceptual", {"image", "perceptual"}),
        ("object", {"image", "perceptual", "object"}),
        ("semantic", {"image", "perceptual", "semantic"}),
        ("full", {"image", "perceptual", "object", "semantic", "semantic_object"}),
    ],
)
def test_an_ablation_row_trains_its_terms_and_loads_only_their_backbones(start, row, terms):
    trainer, data = start(ablation=row, batch=1)
    trainer.step(data)
    assert {name.split("/")[1] for name in trainer.means.read() if name.startswith("generator/")} == terms | {"total"}
    assert (trainer.backbones.token is not None) == ("semantic" in terms)
    assert (trainer.backbones.pyramid is not None) == ("perceptual" in terms)


@pytest.mark.parametrize("saved_as", [TOML, "\ufeff" + TOML, "\ufeff" + TOML.replace("\n", "\r\n"), TOML.strip()])
def test_toml_as_editors_save_it(tmp_path, saved_as):
    (tmp_path / "a.toml").write_bytes(saved_as.encode())
    config = configure(read_toml(tmp_path / "a.toml"))
    assert (config.images, config.data.masks) == (1000, {"brush": 1, "object-aware": 0.5})


@pytest.mark.parametrize(
    ("content", "cause"), [(TOML.encode("utf-16"), "utf-8"), (b"a = 1\nb =\n", "line 2"), (b"a = 1\na = 2", '"a"')]
)
def test_unreadable_toml_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.toml.*{cause}"):
        read_toml(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": {"perceptal": [1]}}, "did you mean loss.perceptual?"),
        ({"batch": "8"}, "batch must be a whole number"),
        ({"batch": True}, "batch must be a whole number"),
        ({"batch": 0}, "batch must be finite and at least 1"),
        ({"minutes": 0}, "needs a budget"),
        ({"minutes": float("nan")}, "minutes must be finite"),
        ({"preset": "big"}, "one of paper, compact"),
        ({"ablation": "none"}, "one of adversarial"),
        ({"data": 3}, "data must be a table"),
        ({"data": {"size": 8}}, "data.size must be at least 16"),
        ({"generator": {"widths": [8]}}, "generator: widths"),
        ({"optimizer": {"betas": [0.9]}}, "a list of 2"),
        ({"ablation": "adversarial", "loss": {"image": 0}}, "no loss is left"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        configure(settings)


def test_options_replace_a_files_budget_and_keep_its_other_settings():
    config = configure(combine({"minutes": 80, "data": {"jitter": 0.1}}, {"images": 32, "data": {"size": 64}}))
    assert (config.images, config.minutes, config.data.size, config.data.jitter) == (32, 0, 64, 0.1)


def test_a_model_to_fine_tune_picks_its_own_preset():
    assert configure({}, GENERATORS["paper"]) == configure({"preset": "paper"})
    assert configure({}, GENERATORS["compact"]) == configure({})


def test_the_batch_is_kept_whatever_the_processes():
    config = configure({"preset": "paper"})
    assert [split_batch(config, world) for world in (1, 8, 16)] == [(4, 8), (4, 1), (2, 1)]
    with pytest.raises(InputError, match="32 does not divide among 3"):
        split_batch(config, 3)


def test_the_recipes_are_valid():
    assert [configure(read_toml(path)) for path in ROOT.glob("recipes/*.toml")]


def test_the_manual_names_every_setting():
    manual, names = (ROOT / "docs" / "train.md").read_text("utf-8"), []
    for name, value in vars(TrainConfig()).items():
        names += [f"{name}.{key}" for key in vars(value)] if dataclasses.is_dataclass(value) else [name]
    assert [name for name in names if f"`{name}`" not in manual] == []
