"""Our ONNX exports, as `load` runs them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from export_helpers import CONFIGS, arguments, small
from fill_helpers import box

import fastfill
from fastfill.deploy import export, samples
from fastfill.models.file import save_model

PHOTO = samples.photo(60, 90)
HOLES = {"thin": box(PHOTO.shape, 20, 26, 10, 70), "reduced": box(PHOTO.shape, 15, 45, 30, 66)}


@pytest.mark.parametrize("hole", HOLES.values(), ids=HOLES)
@pytest.mark.parametrize("photo", [PHOTO, PHOTO.astype(np.uint16) * 255 + 77], ids=["8 bits", "16 bits"])
def test_a_loaded_export_fills_as_its_weights_do(weights, exported, photo, hole):
    guide = fastfill.Guide.from_classes(np.where(PHOTO[..., 2] > 100, 187, 1))
    ours, theirs = (fastfill.load(path, "cpu").fill(photo, hole, guide, seed=3) for path in (exported, weights))
    assert abs(ours.astype(int) - theirs).max() <= (1 if photo.itemsize == 1 else 4)
    assert np.array_equal(ours[~hole], photo[~hole])


def test_threads_share_a_model_and_nothing_else(exported):
    model = fastfill.load(exported, "cpu")
    alone = [model.fill(PHOTO, HOLES["thin"], seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: model.fill(PHOTO, HOLES["thin"], seed=seed), range(4)))
    assert np.array_equal(alone, together) and not np.array_equal(alone[0], alone[1])


def test_an_unguided_network_has_only_the_inputs_that_it_reads(tmp_path):
    save_model(small("gated"), tmp_path / "gated.safetensors")
    export.export_model(tmp_path / "gated.onnx", tmp_path / "gated.safetensors", size=(32, 32))
    model = fastfill.load(tmp_path / "gated.onnx", "cpu")
    assert [each.name for each in model.runtime.session.inputs] == ["image", "mask"]
    inputs = arguments(CONFIGS["gated"], 3, 32, 32)
    torch.testing.assert_close(model.runtime(*inputs), small("gated")(*inputs), rtol=0, atol=1e-4)
    with pytest.raises(fastfill.InputError, match="guide kind 'edge'"):
        model.fill(PHOTO, HOLES["thin"], fastfill.Guide.from_edges(HOLES["thin"]))
