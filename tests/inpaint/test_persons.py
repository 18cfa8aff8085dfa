import re

import numpy as np
import pytest
import torch
import transformers
from fill_helpers import noise
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny_networks import save_vit

import fastfill
from fastfill.inpaint.editor import persons
from fastfill.inpaint.editor.persons import DetrDetector, views

SIZES = {"embedding_size": 8, "hidden_sizes": [16] * 4}
RESNET = transformers.ResNetConfig


@pytest.fixture
def detr(tmp_path):
    """A small DETR, saved in `tmp_path`, whose batch norms are not the identity."""
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    backbone, labels = RESNET(out_features=["stage4"], **SIZES), {0: "cat", 1: "Person"}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=5, id2label=labels, init_std=0.3, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.DetrForObjectDetection(config).eval()
        for name, buffer in model.named_buffers():
            buffer.uniform_(*((0.5, 1) if name.endswith(("weight", "var")) else (-0.2, 0.2)))
    model.save_pretrained(tmp_path)
    return model


def test_the_detector_agrees_with_transformers(detr, tmp_path):
    pixels = noise(64, 128, 3)
    processor = transformers.DetrImageProcessorPil(do_resize=False)
    with torch.no_grad():
        outputs = detr(**processor(pixels, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0, [(64, 128)])
    boxes, scores = DetrDetector(tmp_path, "cpu", side=90).detect(pixels)
    np.testing.assert_allclose(boxes, expected["boxes"], atol=0.01)
    np.testing.assert_allclose(scores, outputs.logits[0].softmax(1)[:, 1], atol=1e-4)


def test_a_published_detr_loads_without_timm(detr, tmp_path, monkeypatch):
    pixels, file = noise(64, 64, 3), tmp_path / "model.safetensors"
    expected = DetrDetector(tmp_path, "cpu", side=64).detect(pixels)

    def timm_name(key):
        key = re.sub(r"encoder\.stages\.(\d)\.layers", lambda found: f"layer{int(found[1]) + 1}", key)
        key = key.replace("embedder.embedder", "layer.0").replace("shortcut.convolution", "downsample.0")
        key = key.replace("shortcut.normalization", "downsample.1")
        return re.sub(r"layer\.(\d)\.(\w)\w+", lambda m: f"{'conv' if m[2] == 'c' else 'bn'}{int(m[1]) + 1}", key)

    tensors = {timm_name(key): value for key, value in load_file(file).items()}
    assert any(key.endswith("model.layer4.2.bn3.running_var") for key in tensors)
    save_file(tensors, file)
    detr.config.backbone_config = transformers.TimmBackboneConfig(backbone="resnet50")
    detr.config.save_pretrained(tmp_path)
    monkeypatch.setitem(persons.TIMM_RESNETS, "resnet50", SIZES)
    np.testing.assert_array_equal(DetrDetector(tmp_path, "cpu", side=64).detect(pixels)[0], expected[0])

    save_file({key: value for key, value in tensors.items() if "layer2.1.conv2" not in key}, file)
    with pytest.raises(fastfill.InputError, match="lacks 1 tensors"):
        DetrDetector(tmp_path, "cpu")


def test_another_kind_of_model_is_refused(tmp_path):
    with pytest.raises(fastfill.InputError, match="a DETR is needed"):
        DetrDetector(save_vit(tmp_path), "cpu")


def test_boxes_found_in_a_part_are_placed_in_the_image(detr, tmp_path):
    detector, pixels = DetrDetector(tmp_path, "cpu", side=32), noise(90, 90, 3)
    last = views((90, 90), 32)[-1]
    assert last == (40, 40, 90, 90)
    np.testing.assert_allclose(detector.detect(pixels)[0][-5:], detector.detect(pixels[40:, 40:])[0] + 40, atol=1e-3)


@given(st.integers(1, 200), st.integers(1, 200))
def test_the_views_cover_the_image(height, width):
    seen = np.zeros((height, width), int)
    for part in views((height, width), 32):
        assert seen[part.slices].shape == part.shape
        seen[part.slices] += 1
    assert seen.min() >= (2 if min(height, width) >= 64 else 1)
