"""Other projects' inpainters, as small graphs with their contracts."""

import copy

import numpy as np
import onnx
import pytest
import torch
from fill_helpers import box

import fastfill


def inpainter(
    folder, kind="float", sides="512, 512", hole_is=1, white=1, gives=255, fill="mean", weight="keep", known="masked"
):
    """Fills with the mean of what is known. The mask is `hole_is` in the hole, and its inputs run to `white`.

    The result has the input's colours by `weight`. "feathered" is the mask dilated by 1 px and blurred over 2 px more,
    as in MI-GAN's pipeline. With `known` = "image", the graph relies on its input being black in the hole.
    """
    text = f"""
    <ir_version: 8, opset_import: ["": 17]>
    g ({kind}[n, 1, {sides}] m, {kind}[n, 3, {sides}] x) => ({kind}[n, 3, {sides}] y)
    <float white = {{{white}}}, float hole_is = {{{hole_is}}}, float gives = {{{gives}}}, float zero = {{0}}> {{
        xf = Cast<to = 1>(x)  image = Div(xf, white)
        mf = Cast<to = 1>(m)  mask = Div(mf, white)  offset = Sub(mask, hole_is)  keep = Abs(offset)
        masked = Mul(image, keep)
        dilated = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(keep)
        feathered = AveragePool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(dilated)
        total = GlobalAveragePool({known})  fraction = GlobalAveragePool(keep)  mean = Div(total, fraction)
        one = Div(white, white)  hole = Sub(one, {weight})  patch = Mul(hole, {fill})
        kept = Mul(image, {weight})  whole = Add(kept, patch)
        scaled = Mul(whole, gives)
        y = Cast<to = {1 if kind == "float" else 2}>(scaled)
    }}"""
    onnx.save(onnx.parser.parse_model(text), folder / "other.onnx")
    return folder / "other.onnx"


CONTRACTS = {
    "LaMa": {},
    "LaMa giving 0 to 1, at any size": {"gives": 1, "sides": "h, w"},
    "floats with 0 for the hole": {"hole_is": 0, "sides": "64, 96"},
    "MI-GAN": {"kind": "uint8", "sides": "h, w", "hole_is": 0, "white": 255, "weight": "feathered"},
    "floats that must be black in the hole": {"sides": "h, w", "known": "image"},
    "uint8 with 255 for the hole": {"kind": "uint8", "sides": "h, w", "white": 255},
}


@pytest.mark.parametrize("contract", CONTRACTS.values(), ids=CONTRACTS)
def test_an_object_is_removed_whatever_the_contract(tmp_path, contract):
    model = fastfill.load(inpainter(tmp_path, **contract), "cpu")
    for shape in [(30, 45), (90, 700)]:
        photo, hole = np.full((*shape, 3), (40, 120, 220), np.uint8), box(shape, 10, 18, 5, shape[1] - 5)
        filled = model.fill(np.where(hole[..., None], 255, photo).astype(np.uint8), hole)
        assert abs(filled.astype(int) - photo).max() <= 2


@pytest.mark.parametrize("contract", CONTRACTS.values(), ids=CONTRACTS)
def test_the_colours_under_the_hole_have_no_effect(tmp_path, contract):
    runtime = fastfill.load(inpainter(tmp_path, **contract), "cpu").runtime
    image, other = torch.rand(2, 1, 3, 64, 64, generator=torch.Generator().manual_seed(0)) * 2 - 1
    hole, others = torch.from_numpy(box((64, 64), 0, 30, 20, 45))[None, None], (None, torch.zeros(1, 1), image[:, :2])
    assert torch.equal(*(runtime(x, hole.float(), *others) for x in (image, torch.where(hole, other, image))))


def test_weights_in_a_second_file_are_found_by_a_copy_too(tmp_path, monkeypatch):
    graph = onnx.load(path := inpainter(tmp_path, sides="h, w"))
    graph.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones((1, 1, 1, 1), np.float32), "white"))
    onnx.save(graph, path, save_as_external_data=True, location="weights", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    model, photo = fastfill.load(path.name, "cpu"), np.full((40, 40, 3), 200, np.uint8)
    monkeypatch.chdir(tmp_path.parent)
    assert np.array_equal(copy.deepcopy(model).fill(photo, box((40, 40), 10, 20, 10, 20)), photo)


def test_what_is_no_inpainter_is_refused(tmp_path):
    with pytest.raises(fastfill.InputError, match="does not fill a hole"):
        fastfill.load(inpainter(tmp_path, sides="h, w", fill="zero"), "cpu")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) {y = Relu(x)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "relu.onnx")
    with pytest.raises(fastfill.InputError, match=r"it takes x tensor\(float\) \[1, 4, 8, 8\]"):
        fastfill.load(tmp_path / "relu.onnx", "cpu")
