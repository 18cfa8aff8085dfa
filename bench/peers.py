"""Other runtimes for a PyTorch module, in fp32 on as many threads as PyTorch has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastfill import ops


def export(module: nn.Module, inputs: Sequence[Tensor]) -> bytes:
    program = torch.onnx.export(module.eval(), tuple(inputs), dynamo=True, opset_version=18, verbose=False)
    assert program is not None
    return program.model_proto.SerializeToString()


def onnx_runtime(model: bytes, inputs: Sequence[Tensor]) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {each.name: t.contiguous().numpy() for each, t in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def openvino(model: bytes, inputs: Sequence[Tensor]) -> Callable[[], Any]:
    """The first input and the output are NHWC in memory, which spares a single layer two transpositions."""
    import openvino as ov

    core, arrays = ov.Core(), [t.contiguous().numpy() for t in (inputs[0].permute(0, 2, 3, 1), *inputs[1:])]
    steps = ov.preprocess.PrePostProcessor(core.read_model(model))
    for end in (steps.input(0), steps.output(0)):
        end.tensor().set_layout(ov.Layout("NHWC"))
        end.model().set_layout(ov.Layout("NCHW"))
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = core.compile_model(steps.build(), "CPU", settings).create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0].transpose(0, 3, 1, 2)


def on(backend: str, function: Callable[..., Any], *inputs: Any, grad: bool = False) -> Callable[[], Any]:
    def run() -> Any:
        with ops.use_backend(backend), torch.set_grad_enabled(grad):
            return function(*inputs)

    return run


def check(actual: Any, expected: Tensor) -> None:
    """A runner counts only if it gives the reference's result."""
    torch.testing.assert_close(torch.as_tensor(actual), expected, rtol=0, atol=1e-3 * expected.abs().max().item())
