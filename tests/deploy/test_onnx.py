"""`fastfill export` to ONNX, and the files as `load` and other programs use them."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from export_helpers import CONFIGS, arguments, network, small
from fill_helpers import box
from PIL import Image

import fastfill
from fastfill.deploy import export, samples
from fastfill.deploy.onnx.generator import to_onnx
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


def test_a_fixed_export_takes_any_photo(command, weights):
    status, said = command(f"export --model {weights} -o m.onnx --size 48x32 --batch 2 --precision fp16")
    assert status == 0 and "fp16" in said
    assert onnxruntime.InferenceSession("m.onnx").get_outputs()[0].shape == [2, 32, 48, 3]
    model = fastfill.load("m.onnx", "cpu")
    for photo, hole in [(PHOTO, HOLES["thin"]), (PHOTO[:9, :7], box((9, 7), 2, 5, 2, 5))]:
        marked = np.where(hole[..., None], 0, photo)
        assert np.array_equal(model.fill(photo, hole), model.fill(marked, hole))
        assert model.fill(marked, hole)[hole].any(1).all()


def test_an_export_that_differs_leaves_the_old_file(command, weights, monkeypatch):
    other = network(CONFIGS["like compact"])
    other.decoder[-1].to_rgb.bias += 3 / 127.5
    monkeypatch.setattr(export, "to_onnx", lambda _, *options: to_onnx(other, *options))
    Path("m.onnx").write_text("before")
    status, said = command(f"export --model {weights} -o m.onnx")
    assert status == 1 and "nothing was written: on a photo" in said
    assert [path.read_text() for path in Path().iterdir()] == ["before"]


def test_weights_that_are_not_finite_are_not_exported(command):
    broken = network(CONFIGS["like paper"])
    broken.stem.bias[0] = torch.nan
    save_model(broken, "broken.safetensors")
    status, said = command("export --model broken.safetensors -o m.onnx --size 16")
    assert status == 1 and "not finite" in said and not Path("m.onnx").exists()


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
def test_bad_input_gets_one_line(command, exported, line, message):
    data = exported.read_bytes()
    for name, content in {
        "cut": data[:9000],
        "empty": b"",
        "newer": data.replace(b'"format": 1', b'"format": 2'),
    }.items():
        Path(f"{name}.onnx").write_bytes(content)
    status, said = command(line.format(exported=exported))
    assert status == 1 and message in said and said.count("\n") == 1


def test_an_unguided_network_has_only_the_inputs_that_it_reads(tmp_path):
    save_model(small("gated"), tmp_path / "gated.safetensors")
    export.export_model(tmp_path / "gated.onnx", tmp_path / "gated.safetensors", size=(32, 32))
    model = fastfill.load(tmp_path / "gated.onnx", "cpu")
    assert [each.name for each in model.runtime.session.inputs] == ["image", "mask"]
    inputs = arguments(CONFIGS["gated"], 3, 32, 32)
    torch.testing.assert_close(model.runtime(*inputs), small("gated")(*inputs), rtol=0, atol=1e-4)
    with pytest.raises(fastfill.InputError, match="guide kind 'edge'"):
        model.fill(PHOTO, HOLES["thin"], fastfill.Guide.from_edges(HOLES["thin"]))


@pytest.mark.parametrize(("suffix", "runtime"), [(".safetensors", "PyTorch"), (".onnx", "ONNX Runtime")])
def test_latency_times_the_network_apart_from_the_fill(command, exported, suffix, runtime):
    line = f"latency --model {exported.with_suffix(suffix)} --device cpu --size 48x32 --runs 3"
    found = json.loads(command(f"{line} --json")[1])
    assert found["runtime"].startswith(runtime)
    for part in (found["network"], found["fill"]):
        assert part["size"] == "48x32" and 0 < part["p50_ms"] <= part["p99_ms"]
    assert "network, 1 of 48x32" in command(line)[1]
