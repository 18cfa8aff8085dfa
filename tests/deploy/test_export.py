"""`fastfill export` to ONNX, the files as other programs use them, and `fastfill latency`."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from export_helpers import CONFIGS, network
from fill_helpers import box
from PIL import Image

import fastfill
from fastfill.deploy import export, samples
from fastfill.deploy.onnx.generator import to_onnx
from fastfill.models.file import save_model

PHOTO = samples.photo(60, 90)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_file_alone_says_how_to_feed_it(exported):
    session = onnxruntime.InferenceSession(exported)
    metadata = session.get_modelmeta().custom_metadata_map
    header = json.loads(metadata["fastfill"])
    assert list(header["contract"]) == [each.name for each in (*session.get_inputs(), *session.get_outputs())]
    image, mask, filled = (
        np.array(Image.open(io.BytesIO(base64.b64decode(metadata[f"sample_{name}"]))))[None]
        for name in ("image", "mask", "filled")
    )
    rest = {
        "guide": np.zeros((1, 3, *mask.shape[1:]), np.uint8),
        "latent": np.zeros((1, header["latent"]), np.float32),
        "noise": np.zeros((1, 2, *mask.shape[1:]), np.float32),
    }
    hidden = np.where(mask[..., None], 255 - image, image)
    for marked in (mask, mask // 255):
        (result,) = session.run(None, {"image": hidden, "mask": marked, **rest})
        assert result.dtype == np.uint8 and abs(result.astype(int) - filled).max() <= 1


def test_a_fixed_export_takes_any_photo(cli, weights):
    said = cli(f"export --model {weights} -o m.onnx --size 48x32 --batch 2 --precision fp16")
    assert "fp16" in said
    assert onnxruntime.InferenceSession("m.onnx").get_outputs()[0].shape == [2, 32, 48, 3]
    model = fastfill.load("m.onnx", "cpu")
    for photo, hole in [(PHOTO, box(PHOTO.shape, 20, 26, 10, 70)), (PHOTO[:9, :7], box((9, 7), 2, 5, 2, 5))]:
        marked = np.where(hole[..., None], 0, photo)
        assert np.array_equal(model.fill(photo, hole), model.fill(marked, hole))
        assert model.fill(marked, hole)[hole].any(1).all()


def test_an_export_that_differs_leaves_the_old_file(cli, weights, monkeypatch):
    other = network(CONFIGS["like compact"])
    other.decoder[-1].to_rgb.bias += 3 / 127.5
    monkeypatch.setattr(export, "to_onnx", lambda _, *options: to_onnx(other, *options))
    Path("m.onnx").write_text("before")
    said = cli(f"export --model {weights} -o m.onnx", status=1)
    assert "nothing was written: on a photo" in said
    assert [path.read_text() for path in Path().iterdir()] == ["before"]


def test_weights_that_are_not_finite_are_not_exported(cli):
    broken = network(CONFIGS["like paper"])
    broken.stem.bias[0] = torch.nan
    save_model(broken, "broken.safetensors")
    said = cli("export --model broken.safetensors -o m.onnx --size 16", status=1)
    assert "not finite" in said and not Path("m.onnx").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export -o m.pt", "ends in .onnx or .engine"),
        ("export -o m.onnx --size 9x", "WIDTHxHEIGHT"),
        ("export -o m.onnx --size 99999", "from 16 to 4096"),
        ("export -o m.onnx --workspace 64", "for an .engine file"),
        ("export -o m.onnx --model m.onnx", "already exported"),
        ("export -o m.engine --model {exported} --precision fp16", "were settled"),
        ("export -o m.engine --model empty.onnx", "not a file from `fastfill export`"),
        ("latency --model none.onnx", "no such model file"),
        ("latency --model cut.onnx", "cut short"),
        ("latency --model empty.onnx", "not a model that ONNX Runtime can open"),
        ("latency --model newer.onnx", "needs a newer fastfill"),
    ],
)
def test_bad_input_gets_one_line(cli, exported, line, message):
    data = exported.read_bytes()
    for name, content in {
        "cut": data[:9000],
        "empty": b"",
        "newer": data.replace(b'"format": 1', b'"format": 2'),
    }.items():
        Path(f"{name}.onnx").write_bytes(content)
    said = cli(line.format(exported=exported), status=1)
    assert message in said and said.count("\n") == 1 and not said.out


@pytest.mark.parametrize(("suffix", "runtime"), [(".safetensors", "PyTorch"), (".onnx", "ONNX Runtime")])
def test_latency_times_the_network_apart_from_the_fill(cli, exported, suffix, runtime):
    line = f"latency --model {exported.with_suffix(suffix)} --device cpu --size 48x32 --runs 3"
    found = json.loads(cli(f"{line} --json").out)
    assert found["runtime"].startswith(runtime)
    for part in (found["network"], found["fill"]):
        assert part["size"] == "48x32" and 0 < part["p50_ms"] <= part["p99_ms"]
    assert "network, 1 of 48x32" in cli(line).out
