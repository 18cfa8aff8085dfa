"""Our DINOv2 against transformers'."""

import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
import transformers as hf
from segmenter_helpers import save_segmenter
from torch.testing import assert_close

import fastfill
from fastfill.metrics.features import HubNetwork
from fastfill.models.dino import local_dino

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}


def save(folder, dtype=torch.float32, max_shard_size="1GB", **changes):
    """With random weights throughout: a new model's biases and scales would hide a mix-up."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = hf.Dinov2Model(hf.Dinov2Config(**SIZES | changes))
        for weight in model.parameters():
            torch.nn.init.normal_(weight, std=0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return hf.Dinov2Model.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def pixels(height, width):
    return torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(32, 32), (16, 64), (43, 24)])
@pytest.mark.parametrize("changes", [{}, {"mlp_ratio": 2, "layer_norm_eps": 0.1}, {"dtype": torch.float16}])
def test_every_layer_gives_what_transformers_does(tmp_path, shape, changes):
    expected = save(tmp_path, **changes)(pixels(*shape), output_hidden_states=True)
    found = local_dino(str(tmp_path))(pixels(*shape), output_hidden_states=True)
    assert_close(found.hidden_states, expected.hidden_states, atol=1e-4, rtol=1e-4)
    assert_close(found.last_hidden_state, expected.last_hidden_state, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "changes", [{"use_swiglu_ffn": True}, {"hidden_act": "relu"}, {"qkv_bias": False}, {"max_shard_size": "20KB"}]
)
def test_other_variants_are_left_to_transformers(tmp_path, changes):
    expected = save(tmp_path, **changes)(pixels(32, 32)).last_hidden_state
    assert local_dino(str(tmp_path)) is None
    assert_close(HubNetwork(str(tmp_path), "cpu").model(pixels(32, 32)).last_hidden_state, expected)


def test_a_hub_id_is_found_once_it_is_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert local_dino("owner/name") is None
    assert local_dino("not/an/id") is None
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    save(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert local_dino("owner/name").config.patch_size == 8


def test_segmenting_and_scoring_do_not_wait_for_transformers(tmp_path):
    script = f"""
import sys, numpy, torch
from fastfill.inpaint.segmenters import load_segmenter
from fastfill.metrics import HoleScores
load_segmenter({str(save_segmenter(tmp_path))!r}, "cpu").segment(numpy.zeros((40, 40, 3), numpy.uint8))
HoleScores("cpu", {str(tmp_path / "backbone")!r})(*torch.ones(3, 1, 3, 32, 32)[:2], torch.ones(1, 1, 32, 32))
print(*sys.modules)
"""
    root = Path(fastfill.__file__).parents[1]
    imported = subprocess.run(
        [sys.executable, "-c", script], cwd=root, stdout=subprocess.PIPE, text=True
    ).stdout.split()
    assert "fastfill.models.dino" in imported
    assert not {"transformers", "torch._dynamo", "sympy"}.intersection(imported)
