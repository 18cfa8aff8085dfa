import shutil

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers as hf
from torch.testing import assert_close

from fastfill.errors import InputError
from fastfill.models.backbones import Pyramid, Transformer

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]


@pytest.fixture
def image():
    return (torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0)) * 2 - 1).requires_grad_()


def normalised(image, mean, std):
    return ((image + 1) / 2 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def assert_same_with_gradient(found, expected, image):
    assert_close(list(found), list(expected), atol=2e-4, rtol=1e-3)
    gradients = [torch.autograd.grad(sum(x.sin().sum() for x in each), image)[0] for each in (found, expected)]
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


@pytest.mark.parametrize("name", ["basic", "bottleneck"])
def test_folded_resnet_matches_transformers(saved, image, name):
    model = hf.ResNetModel.from_pretrained(saved / name).eval()
    expected = model(normalised(image, *IMAGENET), output_hidden_states=True).hidden_states[1:4]
    pyramid = Pyramid(str(saved / name), 3)
    assert pyramid.widths == [8, 8, 16]
    assert_same_with_gradient(pyramid(image), expected, image)


def test_upernet_gives_the_four_stages_of_its_encoder(saved, image):
    model = hf.UperNetForSemanticSegmentation.from_pretrained(saved / "upernet").eval()
    pyramid = Pyramid(str(saved / "upernet"), 4)
    assert not any(weight.requires_grad for weight in pyramid.parameters())
    assert_same_with_gradient(pyramid(image), model.backbone(normalised(image, *IMAGENET)).feature_maps, image)


@pytest.mark.parametrize("name", ["clip", "clip-vision", "dino"])
def test_class_token_is_the_models_own_at_unit_rms(saved, image, name):
    small = F.avg_pool2d(image, 2)
    if name == "dino":
        token = hf.Dinov2Model.from_pretrained(saved / name)(normalised(small, *IMAGENET)).last_hidden_state[:, 0]
    elif name == "clip":
        token = hf.CLIPModel.from_pretrained(saved / name).get_image_features(normalised(small, *CLIP)).pooler_output
    else:
        token = hf.CLIPVisionModelWithProjection.from_pretrained(saved / name)(normalised(small, *CLIP)).image_embeds
    network = Transformer(str(saved / name), 32)
    assert network.width == token.shape[1]
    expected = F.normalize(token, dim=1) * network.width**0.5
    assert_same_with_gradient(network(image[:1], image[1:]), expected.split(1), image)


def test_nothing_stands_in_for_a_backbone_that_does_not_load(saved, tmp_path):
    with pytest.raises(InputError, match=r"cannot load the semantic backbone .*absent"):
        Transformer(str(tmp_path / "absent"), 32)
    with pytest.raises(InputError, match="it is a dinov2 model"):
        Pyramid(str(saved / "dino"), 1)
    file = shutil.copytree(saved / "dino", tmp_path / "partial") / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    del tensors["embeddings.cls_token"]
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(InputError, match=r"lacks 1 tensors, such as embeddings\.cls_token"):
        Transformer(str(file.parent), 32)
    file.unlink()
    torch.save(tensors, file.with_name("pytorch_model.bin"))
    with pytest.raises(InputError, match="lacks 1 tensors"):
        Transformer(str(file.parent), 32)


def test_sizes_that_a_backbone_cannot_serve_are_named(saved):
    with pytest.raises(InputError, match="multiple of 8"):
        Transformer(str(saved / "dino"), 20)
    with pytest.raises(InputError, match="has 4 stages"):
        Pyramid(str(saved / "basic"), 5)
