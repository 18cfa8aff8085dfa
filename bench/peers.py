"""Other runtimes for a PyTorch module, in fp32 on as many threads as PyTorch has."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastfill import ops
from fastfill.deploy.onnx import placeholders, to_model


def export(module: nn.Module, inputs: Sequence[Tensor]) -> bytes:
    """Return the graph of `fastfill export` at a fixed size, without its conversions from and to uint8."""
    traced = placeholders({str(i): (t.dtype, t.shape) for i, t in enumerate(inputs)})
    with torch.no_grad(), ops.use_backend("reference"):
        return to_model({"result": module(*traced.values())}, traced).SerializeToString()


def onnx_runtime(model: bytes, inputs: Sequence[Tensor]) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads slow the next runner
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {each.name: inputs[int(each.name)].contiguous().numpy() for each in session.get_inputs()}
    return lambda: session.run(None, feed)[0]


def openvino(model: bytes, inputs: Sequence[Tensor]) -> Callable[[], Any]:
    """Compile with the first input and the output NHWC in memory, which spares a single layer two transpositions."""
    import openvino as ov

    core, inputs = ov.Core(), [inputs[0].permute(0, 2, 3, 1), *inputs[1:]]
    steps = ov.preprocess.PrePostProcessor(core.read_model(model))
    for end in (steps.input(0), steps.output(0)):
        end.tensor().set_layout(ov.Layout("NHWC"))
        end.model().set_layout(ov.Layout("NCHW"))
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
    }
    compiled = core.compile_model(steps.build(), "CPU", settings)
    if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":
        for layer in compiled.get_runtime_model().get_ops():
            kind, kernel = (layer.get_rt_info()[key].astype(str) for key in ("layerType", "primitiveType"))
            if kind in ("Convolution", "Deconvolution", "MatMul", "Subgraph") and "avx512" in kernel:
                raise RuntimeError(f"it was not held to AVX2, and chose {kernel}")
    request = compiled.create_infer_request()
    arrays = [inputs[int(each.any_name)].contiguous().numpy() for each in compiled.inputs]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0].transpose(0, 3, 1, 2)


def compiled(module: nn.Module) -> Callable[..., Any]:
    """Compile one graph of fixed shapes. Without gradients, freezing folds the weights and packs them for oneDNN."""
    from torch._inductor import config

    config.freezing = True
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, dynamic=False)


def onednn(weight: Tensor, x: Tensor) -> Callable[[], Any]:
    """Prepare a 3x3 convolution alone, with its weights already packed. It has no result to check."""
    from torch.utils.mkldnn import to_mkldnn

    cout, cin = weight.shape[:2]
    plain, blocked = to_mkldnn(nn.Conv2d(cin, cout, 3, padding=1, bias=False).eval()), x.to_mkldnn()
    if cin == cout:
        blocked = plain(blocked).detach()  # in the memory format that oneDNN prefers
    return on("reference", plain, blocked)


def on(backend: str, function: Callable[..., Any], *inputs: Any, grad: bool = False) -> Callable[[], Any]:
    def run() -> Any:
        with ops.use_backend(backend), torch.set_grad_enabled(grad):
            return function(*inputs)

    return run


def check(actual: Any, expected: Tensor) -> None:
    """Assert that a runner gives the reference's result."""
    actual = torch.as_tensor(actual)
    if not actual.is_mkldnn:
        error = (actual - expected).abs().max() / expected.abs().max()
        assert actual.shape == expected.shape and error < 1e-3, f"its result is off by {error:.1e} of the largest value"
