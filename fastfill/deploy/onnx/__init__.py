"""From a network's own `forward` to an ONNX graph.

`forward` runs once on `Traced` tensors, which hold no data and record each PyTorch function as ONNX nodes. Whatever
depends on the weights alone is computed by PyTorch as usual, and so enters the graph as a constant. This takes about
a second where `torch.onnx.export` takes minutes over dynamic sizes, and every operator is one that TensorRT parses.
"""

from fastfill.deploy.onnx import functions, layers, matrices  # noqa: F401 (they register their translations)
from fastfill.deploy.onnx.model import to_model
from fastfill.deploy.onnx.traced import placeholders

__all__ = ["placeholders", "to_model"]
