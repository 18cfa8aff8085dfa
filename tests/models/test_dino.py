"""Our DINOv2 against transformers'."""

import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers as hf
from commands import python
from huggingface_hub.errors import EntryNotFoundError
from segmenter_helpers import save_segmenter
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from fastfill.errors import InputError
from fastfill.models.backbones import load_backbone
from fastfill.models.dino import Dino

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}


def save(folder, dtype=torch.float32, max_shard_size="1GB", kind=hf.Dinov2Model, **changes):
    """With random weights throughout: a new model's biases and scales would hide a mix-up."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind(hf.Dinov2Config(**SIZES | changes))
        for weight in model.parameters():
            torch.nn.init.normal_(weight, std=0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return hf.Dinov2Model.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def pixels(height, width):
    return torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0))


def load(name):
    model = load_backbone(str(name), "backbone")
    assert isinstance(model, Dino)
    return model


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"mlp_ratio": 2, "layer_norm_eps": 0.1},
        {"dtype": torch.float16},
        {"use_swiglu_ffn": True},
        {"hidden_act": "relu", "qkv_bias": False},
        {"max_shard_size": "20KB"},
        {"kind": hf.Dinov2ForImageClassification},
    ],
)
def test_every_layer_gives_what_transformers_does(tmp_path, changes):
    models = save(tmp_path, **changes), load(tmp_path)
    for shape in [(32, 32), (16, 64), (43, 24)]:
        expected, found = (model(pixels(*shape), output_hidden_states=True) for model in models)
        assert_close(found._asdict(), dict(expected), atol=1e-4, rtol=1e-4)


def test_first_and_second_derivatives_match_transformers(tmp_path):
    def derivatives(model):
        x = pixels(24, 40).double().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # PyTorch's fused attention has no second derivative
            (first,) = torch.autograd.grad(model.double()(x).pooler_output.sin().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    assert_close(derivatives(save(tmp_path)), derivatives(load(tmp_path)))


@pytest.mark.parametrize("autocast", [True, False])
def test_bf16_matches_transformers(tmp_path, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    models, x = (save(tmp_path), load(tmp_path)), pixels(24, 40).to(dtype)
    with torch.autocast("cpu", enabled=autocast):
        assert_close(*(model.to(dtype)(x).last_hidden_state for model in models), atol=0.02, rtol=0.02)


def test_an_unknown_activation_is_refused(tmp_path):
    save(tmp_path, hidden_act="mish")
    with pytest.raises(InputError, match="its activation is mish"):
        load(tmp_path)


def test_a_hub_id_is_downloaded_once_and_then_read_from_the_cache(tmp_path, monkeypatch):
    """The stand-in for the hub has only a pytorch_model.bin."""
    model, published, asked = save(tmp_path / "hub"), tmp_path / "hub", []
    torch.save(safetensors.torch.load_file(published / "model.safetensors"), published / "pytorch_model.bin")
    (published / "model.safetensors").unlink()
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)

    def download(name, file):
        asked.append(file)
        if not (published / file).exists():
            raise EntryNotFoundError(file)
        return shutil.copy(published / file, snapshot)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for expected in (4, 0):
        asked.clear()
        assert_close(load("owner/name")(pixels(32, 32)).pooler_output, model(pixels(32, 32)).pooler_output)
        assert len(asked) == expected


def test_segmenting_scoring_and_training_losses_do_not_wait_for_transformers(tmp_path):
    script = f"""
import sys, numpy, torch
from fastfill.inpaint.segmenters import load_segmenter
from fastfill.metrics import HoleScores
from fastfill.models.backbones import Transformer
load_segmenter({str(save_segmenter(tmp_path))!r}, "cpu").segment(numpy.zeros((40, 40, 3), numpy.uint8))
HoleScores("cpu", {str(tmp_path / "backbone")!r})(*torch.ones(3, 1, 3, 32, 32)[:2], torch.ones(1, 1, 32, 32))
Transformer({str(tmp_path / "backbone")!r}, 16).maps(torch.ones(1, 3, 16, 16))
print(*sys.modules)
"""
    imported = python("-c", script).stdout.split()
    assert "fastfill.models.dino" in imported
    assert not {"transformers", "torch._dynamo", "sympy"}.intersection(imported)
