"""The ONNX graph, against PyTorch."""

import functools
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from export_helpers import CONFIGS, arguments, levels_apart, network, small
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fastfill import InputError, ops
from fastfill.deploy import checks
from fastfill.deploy.onnx import placeholders, to_model
from fastfill.deploy.onnx.generator import to_onnx
from fastfill.runtime.onnx.exports import OnnxRuntime

# From onnx-tensorrt's docs/operators.md, where each has been supported without a plugin since TensorRT 8.5.
TENSORRT = {
    *("Add", "Cast", "Clip", "Concat", "Conv", "ConvTranspose", "Cos", "DepthToSpace", "Div", "Elu", "Floor", "Gather"),
    *("Gemm", "LeakyRelu", "MatMul", "MaxPool", "Mul", "Neg", "Pad", "Range", "Reciprocal", "ReduceMean", "ReduceMin"),
    *("ReduceSum", "Relu", "Reshape", "Resize", "Round", "Shape", "Sigmoid", "Sin", "Slice", "Softmax", "Sqrt"),
    *("Squeeze", "Sub", "Tanh", "Transpose"),
}


@functools.cache
def graph(kind, half=False):
    return to_onnx(small(kind), half)


@functools.cache
def runtime(kind):
    return OnnxRuntime(Path("model.onnx"), graph(kind), "cpu")


@pytest.mark.parametrize("kind", CONFIGS)
@settings(max_examples=12, phases=[Phase.generate])
@given(batch=st.integers(1, 3), height=st.integers(1, 70), width=st.integers(1, 70))
def test_any_batch_and_size_gives_pytorchs_result_rounded(kind, batch, height, width):
    inputs = arguments(CONFIGS[kind], batch, height, width)
    actual = runtime(kind)(*inputs)
    assert levels_apart(actual, small(kind)(*inputs)) < 0.52
    assert torch.equal(actual * (1 - inputs[1]), inputs[0] * (1 - inputs[1]))


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_the_graph_is_one_that_tensorrt_takes(kind, half):
    model = graph(kind, half)
    onnx.checker.check_model(model, full_check=True)
    nodes, constants = model.graph.node, {each.name for each in model.graph.initializer}
    assert {node.op_type for node in nodes} <= TENSORRT
    assert all(node.input[1] in constants for node in nodes if node.op_type.startswith("Conv"))
    assert {node.op_type for node in nodes if {"image", "mask", "guide", "filled"} & {*node.input, *node.output}} == {
        "Cast"
    }


@pytest.mark.parametrize("kind", CONFIGS)
def test_nothing_is_computed_that_is_constant_or_was_computed(kind):
    model = to_onnx(small(kind), size=(37, 48), batch=2)
    nodes, constants = model.graph.node, {"", *(each.name for each in model.graph.initializer)}
    assert not {"Shape", "Range", "Cos", "Sin"} & {node.op_type for node in nodes}
    assert not [node.name for node in nodes if set(node.input) <= constants]
    assert max(Counter((node.op_type, *node.input, str(node.attribute)) for node in nodes).values()) == 1
    # A rewrite that left its original in use would store a layer's weights twice.
    shapes = {each.name: each.dims for each in model.graph.initializer}
    filters = [shapes[node.input[1]] for node in nodes if node.op_type.startswith("Conv")]
    weights = sum(weight.numel() for weight in small(kind).parameters() if weight.ndim == 4)
    assert sum(o * i * h * w for o, i, h, w in filters if i > 1 or h < 4) <= weights
    inputs = arguments(CONFIGS[kind], 2, 37, 48)
    assert levels_apart(OnnxRuntime(Path(), model, "cpu")(*inputs), small(kind)(*inputs)) < 0.52


def traced(function, *shape):
    """Return `function`, which takes one fp32 tensor, as run through ONNX."""
    inputs = placeholders({"x": (torch.float32, shape)})
    with ops.use_backend("reference"):
        session = onnxruntime.InferenceSession(to_model({"y": function(inputs["x"])}, inputs).SerializeToString())
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@pytest.mark.parametrize(
    "function",
    [
        ops.rfft2,
        lambda x: ops.irfft2(x, 2 * x.shape[3] - 1),
        lambda x: ops.irfft2(x, 2 * x.shape[3] - 2),
        lambda x: F.adaptive_avg_pool2d(x, 4),
        lambda x: ops.upfirdn2d(x, torch.tensor([[1.0, 2, 4], [3, 5, 9]]), up=[3, 2], padding=[2, 0, 1, 0]),
    ],
    ids=["rfft2", "odd irfft2", "even irfft2", "pool", "upsample"],
)
def test_what_is_written_another_way_is_the_same(function):
    run = traced(function, "n", 2, "h", "w")
    for height, width in [(1, 2), (3, 7), (6, 5), (16, 16), (9, 1280)]:
        x = torch.randn(2, 2, height, width)
        torch.testing.assert_close(run(x), function(x), rtol=0, atol=5e-5)


def test_an_unknown_function_is_named():
    with pytest.raises(NotImplementedError, match="cumsum"):
        traced(lambda x: x.cumsum(0), 4)


def in_fp16(generator):
    twin = checks.with_real_rounding(to_onnx(generator, half=True))
    return checks.compare(OnnxRuntime(Path(), twin, "cpu"), checks.in_pytorch(generator), half=True)


def test_fp16_survives_sums_that_pass_its_range():
    """Styles this large overflow a convolution before its demodulation, and features this large the spectrum."""
    generator = network(CONFIGS["like compact"])
    generator.encoder[0].reduce.bias += 500
    generator.encoder[0].expand.weight *= 0.01
    for block in generator.decoder:
        block.spatial_up.style.bias += 1e5
        block.global_up.style.bias += 1e5
        block.affine.style.bias += 2e4
    assert in_fp16(generator) < 2


def test_an_overflow_that_onnx_runtime_would_hide_on_a_cpu_is_caught():
    generator = network(CONFIGS["like compact"])
    generator.decoder[-1].to_rgb.style.bias *= 6e4
    generator.decoder[-1].to_rgb.weight /= 6e4
    with pytest.raises(InputError, match=r"nothing was written.*export it in fp32"):
        in_fp16(generator)
