"""Reading and running the files of `fastfill export`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastfill.errors import InputError, require
from fastfill.runtime.exported import FORMAT_VERSION, OUTPUT, ExportedConfig, ExportedRuntime, Feed, Sizes, to_bytes
from fastfill.runtime.onnx.session import UINT8, Session


def read_onnx(path: Path) -> Any:
    """Read an ONNX model, without any weights that lie in other files."""
    onnx = require("onnx", "onnx")
    from google.protobuf.message import DecodeError

    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(f"{path}: not an ONNX file, or one that is cut short") from error


def find_header(model: Any) -> str | None:
    """Return the JSON that `fastfill export` puts in a model's metadata, or None for any other model."""
    return next((entry.value for entry in model.metadata_props if entry.key == "fastfill"), None)


def read_header(path: Path, model: Any) -> tuple[ExportedConfig, Sizes, bool]:
    """Return an export's configuration, the sizes that it takes, and whether it is in fp16."""
    if (text := find_header(model)) is None:
        raise InputError(f"{path}: not a file from `fastfill export`")
    try:
        header = json.loads(text)
        if header["format"] > FORMAT_VERSION:
            raise ValueError(f"format {header['format']} needs a newer fastfill")
        config = ExportedConfig(header["size"], header["multiple"], header["latent"], tuple(header["guides"]))
        sides = {each.name: each.type.tensor_type.shape.dim for each in model.graph.input}["mask"]
        return config, Sizes.of([side.dim_value or None for side in sides]), header["precision"] == "fp16"
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not a readable fastfill export ({error})") from error


def without_rounding(model: Any) -> Any:
    """Make an export take and give its pixels as floats.

    Images of 16 bits then keep their depth, and the fill is PyTorch's: half a level of rounding is enough to change
    which patches of the image are chosen to give it detail.
    """
    types = require("onnx", "onnx").TensorProto
    for end in (*model.graph.input, *model.graph.output):
        if end.name in ("image", OUTPUT):
            end.type.tensor_type.elem_type = types.FLOAT
    for node in model.graph.node:
        if node.op_type == "Round" or (node.op_type == "Cast" and node.output[0] == OUTPUT):
            node.op_type = "Identity"
            node.ClearField("attribute")
    return model


class OnnxRuntime(ExportedRuntime):
    """Runs a model from `fastfill export`."""

    def __init__(self, path: Path, model: Any, device: str | torch.device | None = None) -> None:
        config, sizes, half = read_header(path, model)
        self.session = session = Session(path, model.SerializeToString(), device)
        self._types = {each.name: each.type for each in session.inputs}
        super().__init__(path, config, [sizes], f"{session.description}, {'fp16' if half else 'fp32'}", session.on_gpu)

    def run(self, feed: Feed) -> np.ndarray:
        feed = {name: feed[name] for name in self._types}
        if self._types["image"] == UINT8:
            feed["image"] = to_bytes(feed["image"])
        return self.session.run(feed)
