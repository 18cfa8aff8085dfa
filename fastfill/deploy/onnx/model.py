"""Traced tensors as an ONNX model, in which nothing is computed or stored twice."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from fastfill import __version__
from fastfill.deploy.onnx.sizes import Size
from fastfill.deploy.onnx.traced import TYPES, Traced, made_by, node

OPSET, IR_VERSION = 18, 8


def to_model(outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> onnx.ModelProto:
    """Build the graph of `outputs`, with those `inputs` that it reads. The first input must have every free side."""
    opsets = [helper.make_opsetid("", OPSET)]
    model = onnx.ModelProto(
        ir_version=IR_VERSION, opset_import=opsets, producer_name="fastfill", producer_version=__version__
    )
    graph, names, written = model.graph, {id(None): ""}, dict[Any, str]()
    graph.name = "fastfill"
    given = {id(tensor): name for name, tensor in [*inputs.items(), *outputs.items()]}
    sides = _sides(next(iter(inputs.values())))
    for x in _in_order([*outputs.values(), *sides.values()]):
        if made_by(x, "Side"):
            names[id(x)] = names[id(sides[x.attributes["name"]])]
            continue
        if not isinstance(x, Traced):
            array = x.detach().contiguous().numpy()
            key: Any = array.dtype, array.shape, hashlib.blake2b(array.data).digest()
            if key not in written:
                written[key] = f"constant_{len(written)}"
                graph.initializer.append(numpy_helper.from_array(array, written[key]))
        else:
            op, operands, attributes = x.op, [names[id(operand)] for operand in x.operands], x.attributes
            key = op, *operands, repr(attributes)
            if key not in written:
                name = written[key] = given.get(id(x), f"{op}_{len(written)}")
                if op != "Input":
                    while not operands[-1]:
                        operands.pop()
                    graph.node.append(helper.make_node(op, operands, [name], name, **attributes))
                    (graph.output if name in outputs else graph.value_info).append(_described(name, x))
        names[id(x)] = written[key]
    graph.input.extend(_described(name, x) for name, x in inputs.items() if id(x) in names)
    return model


def _in_order(outputs: list[Tensor]) -> Iterator[Any]:
    """Yield each tensor after its operands, from the last output. The graphs are too deep for recursion."""
    seen, stack = {id(None)}, [(x, False) for x in outputs]
    while stack:
        x, ready = stack.pop()
        if ready:
            yield x
        elif id(x) not in seen:
            seen.add(id(x))
            stack += [(x, True), *((operand, False) for operand in getattr(x, "operands", ())[::-1])]


def _label(side: int) -> int | str:
    return str(side.formula) if isinstance(side, Size) else side


def _sides(x: Tensor) -> dict[int | str, Tensor]:
    """Return the free sides of x by name. They are read after a Cast, TensorRT 10's only operator for uint8."""
    shape = node("Shape", x.float(), shape=[x.ndim], dtype=torch.int64)
    free = {axis: side for axis, side in enumerate(x.shape) if isinstance(side, Size)}
    return {_label(side): node("Gather", shape, torch.tensor([axis]), shape=[1]) for axis, side in free.items()}


def _described(name: str, x: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TYPES[x.dtype], [_label(side) for side in x.shape])
