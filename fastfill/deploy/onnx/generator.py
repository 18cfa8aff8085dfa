"""A generator as an ONNX model that takes and gives plain pixels."""

import json
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill import ops
from fastfill.deploy.onnx import placeholders, to_model
from fastfill.deploy.onnx.sizes import round_up
from fastfill.io.categories import NAMES
from fastfill.runtime.exported import FORMAT_VERSION, OUTPUT, from_levels, input_shapes, to_levels

CONTRACT = {
    "image": "uint8 [N, H, W, 3]: interleaved RGB, 0 to 255. What lies in the hole is not seen.",
    "mask": "uint8 [N, H, W]: 0 is kept, and any other value is the hole.",
    "guide": "uint8 [N, 3, H, W]: the class (0 unknown, else 1 + its index in `classes`), instance boundaries "
    "and edges (0 not given, 1 no line, 2 line). All zeros is no guide.",
    "latent": "float32 [N, latent]: standard normal. Another draw gives another fill.",
    "noise": "float32 [N, 2, H, W]: standard normal.",
    OUTPUT: "uint8 [N, H, W, 3]: the image with its hole filled, and every other pixel unchanged.",
}


def to_onnx(
    generator: Any, half: bool = False, size: tuple[int, int] | None = None, batch: int | None = None
) -> onnx.ModelProto:
    """Trace a generator into an ONNX model.

    `size` = (height, width) and `batch` are free unless given. `half` computes as fp16 autocast does.
    """
    config = generator.config
    inputs = placeholders(input_shapes((batch or "batch", *(size or ("height", "width"))), config.latent))
    with torch.no_grad(), ops.use_backend("reference"), torch.autocast("cpu", torch.float16, half):
        model = to_model({OUTPUT: _fill(generator, **inputs)}, inputs)
    ends = [*model.graph.input, *model.graph.output]
    for end in ends:
        end.doc_string = CONTRACT[end.name]
    header = {
        "format": FORMAT_VERSION,
        "precision": "fp16" if half else "fp32",
        **{field: getattr(config, field) for field in ("size", "multiple", "latent", "guides")},
        "contract": {end.name: end.doc_string for end in ends},
        "classes": NAMES,
    }
    onnx.helper.set_model_props(model, {"fastfill": json.dumps(header)})
    return model


def _fill(generator: Any, image: Tensor, mask: Tensor, guide: Tensor, latent: Tensor, noise: Tensor) -> Tensor:
    # TensorRT takes uint8 only at the very ends of a graph, so the casts come first and last.
    planes = [from_levels(image).permute(0, 3, 1, 2), mask.float().clamp(max=1)[:, None], guide.float(), noise]
    # The generator would pad too, but only here do the sizes of its scales come out as formulas that simplify.
    height, width = mask.shape[1:]
    margin = [extra for side in (width, height) for extra in (0, round_up(side, generator.config.multiple) - side)]
    padded, hole, guide, noise = (F.pad(x, margin, "replicate") for x in planes)
    filled = generator(padded, hole, None if generator.config.guides == ("none",) else guide, latent, noise)
    return to_levels(filled[:, :, :height, :width]).round().permute(0, 2, 3, 1).to(torch.uint8)
