"""Hugging Face checkpoints in the forms in which they are published."""

import os
import re

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers as hf

from fastfill.errors import InputError
from fastfill.metrics.features import HubNetwork
from fastfill.models.backbones import Transformer
from fastfill.models.hub import load_whole
from fastfill.train.config import PRESETS

SWIN = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2, "out_indices": [1, 2, 3, 4]}
LAYERS = {"encoder_layers": 1, "decoder_layers": 2, "encoder_feedforward_dim": 8, "dim_feedforward": 8}
QUERIES = {"hidden_dim": 32, "num_attention_heads": 2, "num_queries": 4, **LAYERS}
FINAL_NORM = r"\.layernorm\.(weight|bias)$"


def on_swin(kind):
    swin = hf.SwinConfig(**SWIN)
    if kind == "upernet":
        return hf.UperNetForSemanticSegmentation(hf.UperNetConfig(backbone_config=swin, use_auxiliary_head=False))
    if kind == "mask2former":
        config = hf.Mask2FormerConfig(backbone_config=swin, feature_size=32, mask_feature_size=32, **QUERIES)
        return hf.Mask2FormerForUniversalSegmentation(config)
    if kind == "oneformer":
        config = hf.OneFormerConfig(backbone_config=swin, conv_dim=32, mask_dim=32, query_dec_layers=1, **QUERIES)
        return hf.OneFormerForUniversalSegmentation(config)
    decoder = hf.DetrConfig(d_model=32, decoder_layers=1, decoder_ffn_dim=8, backbone_config=hf.ResNetConfig())
    config = hf.MaskFormerConfig(
        backbone_config=swin, decoder_config=decoder, fpn_feature_size=32, mask_feature_size=32
    )
    return hf.MaskFormerForInstanceSegmentation(config)


def remove_tensors(folder, pattern):
    """Removes the matching tensors from a saved model, and returns their names."""
    file = folder / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    removed = [key for key in tensors if re.search(pattern, key)]
    safetensors.torch.save_file({key: tensors[key] for key in tensors.keys() - removed}, file)
    return removed


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("kind", ["mask2former", "maskformer", "oneformer", "upernet"])
def test_a_swin_backbone_may_lack_only_what_it_does_not_use(kind, tmp_path):
    model = on_swin(kind).eval()
    unused = rf"(pixel_level_module\.encoder|backbone)(\.swin|\.model)?{FINAL_NORM}"
    for name, weight in model.named_parameters():
        if re.search(unused, name):
            weight.data.fill_(torch.nan)  # which would reach the result if it were used
    model.save_pretrained(tmp_path)
    assert len(remove_tensors(tmp_path, unused)) == 2
    inputs = {"pixel_values": torch.randn(1, 3, 64, 64)}
    if kind == "oneformer":
        inputs["task_inputs"] = torch.ones(1, 77)
    result = "logits" if kind == "upernet" else "masks_queries_logits"
    loaded = load_whole(type(model), str(tmp_path))
    torch.testing.assert_close(loaded(**inputs)[result], model(**inputs)[result])

    assert remove_tensors(tmp_path, r"layers\.3\.blocks\.0\.layernorm_after\.bias")
    with pytest.raises(ValueError, match=r"lacks 1 tensors, such as .*layernorm_after\.bias"):
        load_whole(type(model), str(tmp_path))


def test_a_swin_that_uses_its_final_norm_must_have_it(tmp_path):
    hf.SwinForImageClassification(hf.SwinConfig(**SWIN)).save_pretrained(tmp_path)
    assert len(remove_tensors(tmp_path, FINAL_NORM)) == 2
    with pytest.raises(InputError, match="lacks 2 tensors"):
        HubNetwork(str(tmp_path), "cpu")


@pytest.fixture
def cached_clip(tmp_path, monkeypatch):
    """The `paper` preset's CLIP in an offline cache, without its weights: its id, its folder and a model."""
    name, commit = PRESETS["paper"].discriminator.backbone, "0" * 40
    repository = tmp_path / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=sizes, vision_config=sizes, projection_dim=4))
    model.config.save_pretrained(repository / "snapshots" / commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return name, repository / "snapshots" / commit, model


def test_a_cached_model_without_safetensors_loads_offline(cached_clip):
    name, folder, model = cached_clip
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert torch.equal(Transformer(name, 32).project.weight, model.visual_projection.weight)


@pytest.mark.parametrize("kind", ["clip", "dinov2"])
def test_a_pickle_that_holds_more_than_tensors_is_refused(cached_clip, tmp_path, monkeypatch, kind):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    name, folder, model = cached_clip
    if kind == "dinov2":
        hf.Dinov2Config().save_pretrained(folder)
    torch.save({**model.state_dict(), "extra": MakesFolder()}, folder / "pytorch_model.bin")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(InputError, match="holds more than tensors"):
        Transformer(name, 32)
    assert not (tmp_path / "made").exists()
