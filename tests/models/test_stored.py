"""Files of format 1 that every later release must open. Each has a sample of its input and of what it gave."""

import base64
import dataclasses
import io
import json

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from commands import STORED
from op_oracle import assert_near
from PIL import Image

import fastfill
from fastfill.models.file import load_network, save_model
from fastfill.runtime.exported import ExportedConfig


@torch.no_grad()
@pytest.mark.parametrize("network", ["gated", "segmenter"])
def test_a_model_file_opens_whole_and_gives_what_it_gave(network, tmp_path):
    model = load_network(path := STORED / f"{network}-1.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        stated = json.loads(file.metadata()["fastfill"])["config"]
    assert json.loads(json.dumps(dataclasses.asdict(model.config))).items() >= stated.items()
    save_model(model, tmp_path / "again", half=True)
    torch.testing.assert_close(*map(safetensors.torch.load_file, (tmp_path / "again", path)), rtol=0, atol=0)

    case = safetensors.torch.load_file(STORED / f"{network}-case-1.safetensors")
    if network == "gated":
        results = {"result": model(case["image"], case["hole"], None, case["latent"], case["noise"])}
    else:
        results = model(case["tokens"], case["image"])._asdict()
    for name, result in results.items():
        assert_near(result, case[name], name, tolerance=1e-3)


def test_an_export_opens_whole_and_gives_its_own_sample():
    runtime = fastfill.load(path := STORED / "export-1.onnx", "cpu").runtime
    assert runtime.config == ExportedConfig(size=16, multiple=2, latent=2, guides=("none", "edge"))
    assert runtime.sizes == ((1, 16, 24), (1, 16, 24)) and runtime.description.endswith("fp32")
    stated = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    image, mask, filled = (
        np.array(Image.open(io.BytesIO(base64.b64decode(stated[f"sample_{name}"]))))
        for name in ("image", "mask", "filled")
    )
    pixels, hole = torch.tensor(image).permute(2, 0, 1)[None] / 127.5 - 1, torch.tensor(mask)[None, None] / 255
    result = runtime(pixels, hole, None, torch.zeros(1, 2), torch.zeros(1, 2, 16, 24))
    assert (filled != image).any()
    assert np.abs((result[0].permute(1, 2, 0).numpy() + 1) * 127.5 - filled).max() < 1.5
