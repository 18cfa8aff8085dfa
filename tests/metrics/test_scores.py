import json

import cv2
import numpy as np
import pytest
import torch
import transformers
from sample_datasets import textured
from scipy import linalg, optimize
from tiny_networks import save_resnet, save_vit

from fastfill.data.loader import to_image
from fastfill.errors import InputError
from fastfill.metrics import HoleScores, sets
from fastfill.metrics.features import HubNetwork, Inception


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return save_vit(tmp_path_factory.mktemp("vit"))


def features(seed, count=200, width=6):
    random = np.random.default_rng(seed)
    return (random.normal(size=(count, width)) @ random.normal(size=(width, width))).astype(np.float32)


def test_fid_matches_the_textbook_formula():
    real, fake = features(0), features(1) + 0.5
    a, b, shift = np.cov(real.T), np.cov(fake.T), real.mean(0) - fake.mean(0)
    expected = shift @ shift + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)
    assert sets.frechet_distance(real, fake) == pytest.approx(expected, rel=1e-6)


def test_fid_of_a_shifted_set_is_the_squared_shift_even_with_dead_features():
    real = features(0) * [1, 1, 1, 1, 0, 0]
    assert sets.frechet_distance(real, real + 2) == pytest.approx(6 * 2**2)
    assert sets.frechet_distance(real, real) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("damage", [0.1, 0.5, 2])
def test_ids_match_an_svm_solved_from_its_definition(damage):
    real = features(0, 500)
    fake = real + damage * (features(1, 500) + 0.5)
    points, labels = np.c_[np.vstack([real, fake]), np.ones(1000)], np.repeat([1, -1], 500)

    def loss(v):
        return v @ v / 2 + (np.maximum(0, 1 - labels * (points @ v)) ** 2).sum()

    realness = points @ optimize.minimize(loss, np.zeros(7)).x
    expected = np.mean(np.sign(realness) != labels), np.mean(realness[500:] > realness[:500])
    assert sets.discriminative_scores(real, fake) == pytest.approx(expected, abs=0.005)


def test_ids_at_their_ends():
    real, alike = features(0, 4000).reshape(2, 2000, 6)
    assert sets.discriminative_scores(real, alike) == pytest.approx((0.5, 0.5), abs=0.04)
    assert sets.discriminative_scores(real, real + 100) == (0, 0)


def test_a_perfect_tool_is_never_scored_zero_for_want_of_photos():
    real, alike = np.random.default_rng(0).normal(size=(2, sets.ids_samples(64), 64))
    assert sets.discriminative_scores(real[:32], alike[:32]) == (0, 0)
    assert min(sets.discriminative_scores(real, alike)) > 0.15


def test_hole_scores_follow_their_definitions(vit):
    photo, hole = np.array(textured(0, 224, 224)), np.zeros((224, 224), bool)
    hole[50:150, 30:130] = True
    fill = np.where(hole[..., None], cv2.blur(photo, (25, 25)), photo)
    images = to_image(torch.from_numpy(np.stack([fill, photo])))
    scores = HoleScores(network=vit)(images, images[1:], torch.from_numpy(hole).expand(2, 1, -1, -1))

    normalised = (np.stack([fill, photo]) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    model = transformers.Dinov2Model.from_pretrained(vit)
    a, b = model(torch.tensor(normalised).float().permute(0, 3, 1, 2)).last_hidden_state[:, 1:].detach().numpy()
    cosine = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    distance = np.average(1 - cosine, weights=hole.reshape(7, 32, 7, 32).mean((1, 3)).ravel())
    slopes = [np.hypot(*(np.diff(x.mean(2), axis=i, append=0) for i in (0, 1)))[hole].mean() for x in (fill, photo)]
    assert distance > 0.001
    assert scores["distance"].tolist() == pytest.approx([distance, 0], abs=1e-5)
    assert scores["texture"].tolist() == pytest.approx([slopes[0] / slopes[1], 1], abs=0.02)
    assert scores["psnr"].tolist() == pytest.approx([cv2.PSNR(fill[hole], photo[hole]), 100], abs=1e-3)


def test_a_convolutional_network_serves_for_sets_but_not_for_the_distance(tmp_path):
    name = save_resnet(tmp_path)
    assert HubNetwork(name, "cpu")(torch.zeros(2, 3, 40, 40)).shape == (2, 5)
    with pytest.raises(InputError, match="vision transformer"):
        HoleScores(network=name)


def test_a_network_is_never_completed_with_random_weights(tmp_path):
    save_vit(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in ("out_features", "out_indices", "stage_names")}
    (tmp_path / "config.json").write_text(json.dumps(kept | {"num_hidden_layers": 2}))
    with pytest.raises(InputError, match="lacks"):
        HubNetwork(str(tmp_path), "cpu")
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot load the feature network"):
        HubNetwork(str(tmp_path), "cpu")


def test_inception_sees_the_pixels_that_torch_fidelity_would(monkeypatch):
    """With random weights in place of the download."""
    library = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    extractor = library.FeatureExtractorInceptionV3

    def offline(url, **_):
        raise OSError("no network")

    monkeypatch.setattr(library, "load_state_dict_from_url", offline)
    with pytest.raises(InputError, match=r"Inception weights.*no network"):
        Inception("cpu")

    def randomize(model, _):
        for weight in model.parameters():
            if weight.ndim == 4:
                torch.nn.init.kaiming_normal_(weight)

    asked = []
    monkeypatch.setattr(library, "load_state_dict_from_url", lambda url, **_: asked.append(url))
    monkeypatch.setattr(extractor, "load_state_dict", randomize)
    network, photos = Inception("cpu"), torch.from_numpy(np.stack([textured(0), textured(1)]))
    found = network(to_image(photos))
    assert network.name in asked[0]
    assert found.shape == (2, network.width)
    assert torch.allclose(found, network.model(photos.permute(0, 3, 1, 2))[0])
    assert not torch.allclose(found[0], found[1])
