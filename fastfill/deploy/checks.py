"""Comparing an export with the network that it came from."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from fastfill.deploy import samples
from fastfill.errors import InputError
from fastfill.inpaint.filling import check_finite
from fastfill.runtime.exported import ExportedRuntime, Feed, from_feed, to_levels

Network = Callable[[Feed], np.ndarray]

FP32_BOUND, FP16_BOUND = 2, 16  # in levels of 255, at any pixel
MEAN_BOUND = 1  # over the hole; rounding to uint8 alone gives a quarter


def in_pytorch(generator: Any) -> Network:
    """Wrap a generator so that it takes an export's inputs, and returns its output unrounded."""

    def run(feed: Feed) -> np.ndarray:
        with torch.no_grad():
            filled = generator(*from_feed(feed))
        check_finite(filled)
        return to_levels(filled).permute(0, 2, 3, 1).numpy()

    return run


def compare(runtime: ExportedRuntime, reference: Network, half: bool) -> float:
    """Return the largest difference from `reference` in levels of 255, and refuse one that is past the bound."""
    worst, bound = 0.0, FP16_BOUND if half else FP32_BOUND
    for name, feed in _cases(runtime):
        difference = abs(reference(feed).astype(np.float32) - runtime.run(feed))
        largest, mean = float(difference.max()), difference[feed["mask"] > 0].mean()
        if largest > bound or mean > MEAN_BOUND:
            advice = "; export it in fp32" if half else ""
            raise InputError(
                f"nothing was written: on {name}, {runtime.description} is off by up to {largest:.1f}/255 and by "
                f"{mean:.1f}/255 on average, and the bounds are {bound} and {MEAN_BOUND}{advice}"
            )
        worst = max(worst, largest)
    return worst


def _cases(runtime: ExportedRuntime) -> Iterator[tuple[str, Feed]]:
    """Yield named inputs. Where sizes are free, the first is a batch that needs padding; each profile gets one."""
    config, (first, *further) = runtime.config, runtime.profiles
    odd = tuple(np.clip((2, config.size * 2 // 3 | 1, config.size * 3 // 4 + 2), *first))
    for shape in (odd, *((sizes.least[0], *sizes.most[1:]) for sizes in further)):
        yield "a photo", samples.feed(shape, config.latent, guided=config.guides != ("none",))
    square = tuple(np.clip((1, config.size, config.size), *runtime.sizes))
    yield "a flat white image", samples.feed(square, config.latent, flat=255)
    yield "a flat black image", samples.feed(square, config.latent, flat=0)


def with_real_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert an fp16 model to one in fp32 that rounds each result to fp16.

    On a CPU, ONNX Runtime runs fp16 nodes in fp32 from end to end, where nothing overflows as it would on a GPU.
    """
    twin = onnx.ModelProto()
    twin.CopyFrom(model)
    graph = twin.graph
    halves = {each.name for each in graph.value_info if each.type.tensor_type.elem_type == TensorProto.FLOAT16}
    for constant in graph.initializer:
        if constant.data_type == TensorProto.FLOAT16:
            constant.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(constant).astype(np.float32), constant.name)
            )
    del graph.value_info[:], graph.node[:]
    for node in model.graph.node:
        graph.node.append(node)
        if (name := node.output[0]) in halves:
            graph.node[-1].output[0] = f"{name}_exact"
            graph.node.append(helper.make_node("Cast", [f"{name}_exact"], [f"{name}_half"], to=TensorProto.FLOAT16))
            graph.node.append(helper.make_node("Cast", [f"{name}_half"], [name], to=TensorProto.FLOAT))
    return twin
