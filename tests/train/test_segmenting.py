"""The segmenter preset."""

import json

import pytest
import torch
from sample_datasets import class_map, scene, write_panoptic
from segmenter_helpers import save_backbone

from fastfill import InputError
from fastfill.data.datasets import Dataset
from fastfill.inpaint.segmenters import load_segmenter
from fastfill.io.categories import CLASS_OF_ID
from fastfill.metrics.panoptic import PanopticScores
from fastfill.models.config import SegmenterConfig
from fastfill.models.segmenter import SegmenterHead
from fastfill.train import fit
from fastfill.train.segmenter.losses import BACKGROUND, Labels, copy_paste, drop_hidden, segmenter_losses, warp
from fastfill.train.settings import combine, configure

PERSON, SKY = CLASS_OF_ID[1], CLASS_OF_ID[187]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_panoptic(tmp_path_factory.mktemp("data") / "scenes", count=4)


@pytest.fixture(scope="module")
def train(scenes, tmp_path_factory):
    base = {
        "preset": "segmenter",
        "batch": 2,
        "segmenter": save_backbone(tmp_path_factory.mktemp("backbone")),
        "data": {"size": 64, "masks": {"comodgan": 1}},
        "optimizer": {"warmup": 0, "decay": 0},
        "validation": {"images": 0},
    }

    def train(out, dataset=scenes, alone=False, **changes):
        settings = changes if alone else combine(base, changes)
        assert fit(dataset, out, settings, device="cpu").finished
        return (out / "model.safetensors").read_bytes()

    return train


def test_it_learns_a_few_photos_through_the_real_decoding(train, scenes, tmp_path):
    plain = {"holes": 0, "paste": 0, "warp": 0.3, "dropout": 0}
    train(tmp_path, images=240, augment=plain, optimizer={"rate": 0.01, "decay": 0.5}, validation={"images": 2})
    segmenter, dataset, scores = load_segmenter(tmp_path, "cpu"), Dataset.open(scenes), PanopticScores()
    for index in range(len(dataset)):
        scores.add(segmenter.segment(scene(index)[0]), dataset.layout(index))
    assert scores.means()["pq"] > 0.7 and scores.means()["pq_things"] > 0.6
    assert json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])["validation/pq"] > 0.3
    assert (tmp_path / "best.safetensors").exists() and list((tmp_path / "samples").iterdir())


def test_a_resumed_run_ends_bit_identical_and_can_be_fine_tuned(train, tmp_path):
    state = torch.get_rng_state()
    whole, half = train(tmp_path / "whole", images=4), train(tmp_path / "parts", images=2)
    assert train(tmp_path / "parts", images=4) == whole != half
    assert torch.equal(state, torch.get_rng_state())
    tuning = {"init": str(tmp_path / "whole"), "batch": 1, "precision": "bf16", "validation": {"images": 0}}
    models = [train(tmp_path / "tuned", alone=True, images=n, data={"size": 32}, **tuning) for n in (1, 2)]
    assert len({whole, *models}) == 3 and len(models[1]) == len(whole)


def test_what_a_segmenter_cannot_train_with_is_refused(train, photos, tmp_path):
    with pytest.raises(InputError, match="needs masks"):
        train(tmp_path, photos)
    with pytest.raises(InputError, match="16 wide"):
        train(tmp_path, segmenter={"features": 8})
    with pytest.raises(InputError, match="segmenter preset has no setting loss"):
        configure({"preset": "segmenter", "loss": {"pixel": 1}})
    with pytest.raises(InputError, match="not of the compact preset's kind"):
        configure({"preset": "compact"}, SegmenterConfig())


def test_void_carries_no_loss_and_the_background_of_instance_labels_only_says_no_thing():
    torch.manual_seed(0)
    segments = torch.zeros(3, 8, 16, dtype=torch.int16)  # the right half is never labelled
    segments[:2, :, :4], segments[0, :, 4:8] = 1, -1
    labels = Labels.of(segments, torch.tensor([0, PERSON, SKY])[segments.long()])
    assert labels.classes[:, 0, -1].tolist() == [0, BACKGROUND, 0]
    head = SegmenterHead(SegmenterConfig(features=4, width=8, blocks=1, kernel=4))
    prediction = head(torch.randn(3, 16, 2, 4), torch.randn(3, 4, 16, 32))
    loss = sum(segmenter_losses(prediction, Labels(*(x.long() for x in labels))).values())
    classes, features = torch.autograd.grad(loss, [prediction.classes, prediction.features])
    classes, features = classes.unflatten(1, (2, 4)), features.unflatten(1, (8, 16))
    assert classes[0, :, :2].all() and features[0, :, :8].all()
    assert not any(x.any() for x in (classes[0, :, 2:], features[0, :, 8:], classes[2], features[2]))
    assert (classes[1, :, 2:, :, :80] > 0).all() and (classes[1, :, 2:, :, 80:] < 0).all()


def test_labels_follow_their_pixels_through_augmentation():
    torch.manual_seed(0)
    classes = torch.stack([torch.from_numpy(class_map(scene(seed)[1][:64, :64])) for seed in range(8)])
    segments = torch.where(classes == SKY, -1, classes)
    image, labels = copy_paste(classes[:, None].float(), Labels.of(segments, classes), 1)
    assert not torch.equal(labels.classes, classes)
    image, labels = warp(image, labels, 96, 32, 1)
    assert ((image[:, 0, 1::3, 1::3] - labels.classes).abs() < 0.01).float().mean() > 0.85
    assert ((image[:, 0, 1::3, 1::3] - labels.classes).abs() < SKY * 0.76).all()
    hidden = drop_hidden(labels, (labels.classes == PERSON)[:, None].float())
    assert torch.equal(hidden.classes, labels.classes * (labels.classes != PERSON))
