import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from fill_helpers import noise, small_model
from hypothesis import given, settings
from hypothesis import strategies as st
from segmenter_helpers import save_segmenter

import fastfill
from fastfill import InputError
from fastfill.inpaint.segmenters import load_segmenter, locate
from fastfill.inpaint.segmenters.hub import classes_of
from fastfill.io.categories import CLASS_OF_ID, IDS, is_thing
from fastfill.models.file import BUNDLED_SEGMENTER, load_head

LABELS = dict(enumerate(["sky-other-merged", "person", "gazebo", "Sky", "hound, dog"]))


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return save_segmenter(tmp_path_factory.mktemp("segmenter"))


@pytest.fixture(scope="module")
def own(head):
    return load_segmenter(head, "cpu", threshold=0.05)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Folders of tiny Hugging Face models."""
    root, size = tmp_path_factory.mktemp("hub"), {"shortest_edge": 64, "longest_edge": 128}
    stages = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "embedding_size": 8, "out_indices": [1, 2, 3, 4]}
    widths = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim"], 32)
    layers = {"encoder_layers": 1, "decoder_layers": 2, "num_attention_heads": 2, "dim_feedforward": 8}
    shared = {"id2label": LABELS, "num_queries": 6}
    mask2former = hf.Mask2FormerConfig(backbone_config=hf.ResNetConfig(**stages), **widths, **layers, **shared)
    eomt = hf.EomtConfig(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=1, num_blocks=1, image_size=64, **shared
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf.Mask2FormerForUniversalSegmentation(mask2former).save_pretrained(root / "mask2former")
        hf.EomtForUniversalSegmentation(eomt).save_pretrained(root / "eomt")
    processors = {
        "mask2former": {"image_processor_type": "Mask2FormerImageProcessor", "size": size},
        "eomt": {"image_processor_type": "EomtImageProcessor", "size": size | {"longest_edge": 64}, "do_pad": True},
    }
    for name, processor in processors.items():
        (root / name / "preprocessor_config.json").write_text(json.dumps(processor))
    return root


def assert_whole(found, shape):
    assert found.ids.shape == shape and found.ids.dtype == np.int32
    segments = sorted(set(np.unique(found.ids).tolist()) - {0})
    assert segments == list(found.categories) == list(found.scores) == list(range(1, len(segments) + 1))
    assert all(0 <= score <= 1 + 1e-6 for score in found.scores.values())
    stuff = [key for key in found.categories.values() if not is_thing(CLASS_OF_ID[key])]
    assert len(stuff) == len(set(stuff))
    assert found.guide().kind == "panoptic"


@settings(max_examples=15)
@given(st.sampled_from([1, 2, 37, 64, 900]), st.sampled_from([1, 5, 64, 700]), st.sampled_from([0, 0.5, 1]))
def test_an_image_of_any_shape_with_any_hole_gets_a_layout(own, height, width, fraction):
    hole = np.arange(height * width).reshape(height, width) < fraction * height * width
    assert_whole(own.segment(noise(height, width, 3), hole), (height, width))


@pytest.mark.parametrize("side", [23, 150])
def test_what_the_hole_hides_does_not_count(own, side):
    photo, hole = noise(side, side, 3), np.zeros((side, side), bool)
    hole[5 : side // 2, 3 : side - 4] = hole[-3] = True
    other = np.where(hole[..., None], np.uint8(255), photo)
    a, b = own.segment(photo, hole), own.segment(other, hole)
    assert a.scores and a.scores == b.scores and np.array_equal(a.ids, b.ids)
    assert own.segment(photo).scores != own.segment(other).scores


def test_the_bundled_head_is_small_and_names_its_backbone():
    assert load_head().config.backbone == "facebook/dinov2-small"
    assert BUNDLED_SEGMENTER.stat().st_size < 5e6


def test_wrong_inputs_are_named(own, head, tmp_path):
    small_model().save(tmp_path / "model.safetensors")
    for call, message in [
        (lambda: own.segment(noise(8, 8, 4)), "uint8 RGB"),
        (lambda: own.segment(noise(8, 8, 3), np.zeros((8, 9), bool)), "hole must be"),
        (lambda: load_segmenter(tmp_path), "not a segmenter"),
        (lambda: load_segmenter(tmp_path / "none"), "no such model file"),
        (lambda: load_segmenter(head.parent / "backbone"), "dinov2 model, which makes no panoptic"),
        (lambda: load_segmenter(head, threshold=2), "from 0 to 1"),
        (lambda: fastfill.load(head), "holds a segmenter"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_only_an_id_goes_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert locate("owner/name") == "owner/name"
    assert not any(isinstance(locate(name), str) for name in ("runs/typo", "typo", "typo/head.safetensors", "a/b/c"))


@pytest.mark.parametrize("kind", ["mask2former", "eomt"])
def test_a_saved_hugging_face_model_runs_whether_or_not_it_finds_anything(saved, kind):
    photo = noise(3, 50, 3).repeat(16, 0)
    assert_whole(load_segmenter(saved / kind, "cpu", 0).segment(photo, photo[..., 0] > 200), (48, 50))
    nothing = load_segmenter(str(saved / kind), "cpu", 1).segment(photo)
    assert not nothing.ids.any() and not nothing.categories


@pytest.mark.parametrize("kind", ["mask2former", "eomt"])
def test_a_hugging_face_models_queries_become_coco_segments(saved, kind):
    """Six upright stripes: sky, a person, sky again, another person, a label that COCO lacks, and a dog."""
    segmenter, stripes = load_segmenter(saved / kind, "cpu"), torch.eye(6).repeat_interleave(8, 1)
    outputs = SimpleNamespace(
        class_queries_logits=10 * torch.eye(6)[None, [0, 1, 3, 1, 2, 4]],
        masks_queries_logits=(20 * stripes - 10)[None, :, None].expand(1, 6, 48, 48),
    )
    segmenter._model = lambda **inputs: outputs
    found = segmenter.segment(noise(60, 60, 3))
    assert_whole(found, (60, 60))
    ids = found.ids[30, 5::10].tolist()
    assert [found.categories.get(key) for key in ids] == [187, 1, 187, 1, None, 18]
    assert ids[0] == ids[2] and ids[1] != ids[3]


def test_unnamed_labels_count_only_in_a_model_that_is_numbered_by_coco_ids():
    def categories(labels):
        return {label: IDS[index - 1] for label, index in classes_of(labels).items()}

    assert categories({0: "N/A", 1: "person", 3: "car", 187: "LABEL_187"}) == {1: 1, 3: 3, 187: 187}
    assert categories({0: "person", 2: "car", 187: "LABEL_187"}) == {0: 1, 2: 3}
