"""ONNX files in ONNX Runtime: fastfill's own exports, and other projects' inpainters."""

import ctypes
import json
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastfill.errors import InputError, require
from fastfill.models.segmenter import smooth_over
from fastfill.runtime.devices import choose_device
from fastfill.runtime.exported import FORMAT_VERSION, OUTPUT, ExportedConfig, ExportedRuntime, Feed, Sizes, to_bytes

_CUDA, _BYTES = "CUDAExecutionProvider", "tensor(uint8)"


def open_onnx(path: Path, device: str | torch.device | None = None) -> ExportedRuntime:
    model = read_onnx(path)
    if _header(model) is not None:
        return OnnxRuntime(path, _unrounded(model), device)
    del model
    return ForeignRuntime(path, Session(path, path.read_bytes(), device))


def read_onnx(path: Path) -> Any:
    onnx = require("onnx", "onnx")
    from google.protobuf.message import DecodeError

    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(f"{path}: not an ONNX file, or one that is cut short") from error


def _header(model: Any) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == "fastfill"), None)


def read_header(path: Path, model: Any) -> tuple[ExportedConfig, Sizes, bool]:
    """An export's configuration, the sizes that it takes, and whether it is in fp16."""
    if (text := _header(model)) is None:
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


def _unrounded(model: Any) -> Any:
    """Make an export take and give its pixels as floats.

    Photos of 16 bits then keep their depth, and the fill is PyTorch's: half a level of rounding is enough to change
    which patches of the photo are chosen to give it detail.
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


class Session:
    """An ONNX Runtime session, which a copy or a forked process opens anew from the model's bytes."""

    def __init__(self, path: Path, model: bytes, device: str | torch.device | None) -> None:
        self._source = path.absolute(), model, device
        self._session = _open_session(path, model, device)
        self.inputs, self.on_gpu = self._session.get_inputs(), _CUDA in self._session.get_providers()
        self.description = f"ONNX Runtime on {'cuda' if self.on_gpu else 'cpu'}"
        _sessions.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, self._source

    def run(self, feed: Feed) -> np.ndarray:
        """The model's first output. One thread at a time may call this."""
        if self._session is None:
            self._session = _open_session(*self._source)
        return self._session.run(None, feed)[0]

    def abandon(self) -> None:
        """Leak the session in a forked child, where its destructor would wait for threads that do not exist."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None


def _abandon_sessions() -> None:
    for session in _sessions:
        session.abandon()


_sessions = weakref.WeakSet[Session]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)


def _open_session(path: Path, model: bytes, device: str | torch.device | None) -> Any:
    """By default on a GPU if this ONNX Runtime is built for one."""
    ort = require("onnxruntime", "onnx")
    place = choose_device(device if device is not None or _CUDA in ort.get_available_providers() else "cpu")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4  # errors are raised anyway
    options.enable_mem_pattern = False  # it would keep a plan for every size of crop that it ever saw
    # Idle threads must leave the cores to the work between passes.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.absolute().parent)
    )
    providers: list[Any] = ["CPUExecutionProvider"]
    if place.type != "cpu":
        if place.type != "cuda" or _CUDA not in ort.get_available_providers():
            raise InputError(f"this ONNX Runtime cannot use {place}; for CUDA, replace it with onnxruntime-gpu")
        # Crops come in many sizes, and the default times every algorithm for each new one.
        providers.insert(0, (_CUDA, {"device_id": place.index or 0, "cudnn_conv_algo_search": "HEURISTIC"}))
    try:
        return ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(f"{path}: not a model that ONNX Runtime can open ({_cause(error)})") from error


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].split(" : ", 3)[-1]


class OnnxRuntime(ExportedRuntime):
    """A model from `fastfill export`."""

    def __init__(self, path: Path, model: Any, device: str | torch.device | None = None) -> None:
        config, sizes, half = read_header(path, model)
        self.session = session = Session(path, model.SerializeToString(), device)
        self._types = {each.name: each.type for each in session.inputs}
        super().__init__(path, config, [sizes], f"{session.description}, {'fp16' if half else 'fp32'}", session.on_gpu)

    def run(self, feed: Feed) -> np.ndarray:
        feed = {name: feed[name] for name in self._types}
        if self._types["image"] == _BYTES:
            feed["image"] = to_bytes(feed["image"])
        return self.session.run(feed)


class ForeignRuntime(ExportedRuntime):
    """An inpainter that takes an image [N, 3, H, W] and a mask [N, 1, H, W].

    The usual MI-GAN export takes uint8, with a mask of 0 in the hole and 255 elsewhere. The usual LaMa export takes
    floats from 0 to 1, with a mask of 1 in the hole, and gives 0 to 255; others give 0 to 1. No file says which it is,
    so a test picture settles the polarity and the range.

    MI-GAN's graph hides the hole from its network, but blends its input 3 px into the fill. So a model that hides the
    hole by itself gets the surrounding colours spread into it, and any other gets black there, as it was trained.
    """

    divisor = 8

    def __init__(self, path: Path, session: Session) -> None:
        self.session, inputs = session, session.inputs
        planes = {each.shape[1]: each for each in inputs if len(each.shape) == 4}
        kinds = {each.type for each in inputs}
        if len(inputs) != 2 or planes.keys() != {1, 3} or kinds not in ({_BYTES}, {"tensor(float)"}):
            found = ", ".join(f"{each.name} {each.type} {each.shape}" for each in inputs)
            raise InputError(
                f"{path}: neither a fastfill export nor an inpainter with an image [N, 3, H, W] and a mask "
                f"[N, 1, H, W], both uint8 or both float; it takes {found}"
            )
        self._names, self._bytes = (planes[3].name, planes[1].name), kinds == {_BYTES}
        least, most = Sizes.of([planes[3].shape[axis] for axis in (0, 2, 3)])
        # MI-GAN's export names its batch as free but takes one image, and LaMa's reflected padding needs room.
        sizes = Sizes((least[0], *(64 if side == 1 else side for side in least[1:])), (least[0], *most[1:]))
        super().__init__(path, ExportedConfig(512, self.divisor), [sizes], session.description, session.on_gpu)
        self._marks_hole, self._gain = self._conventions()
        self._hides_hole = self._ignores_what_is_under_the_hole()

    def run(self, feed: Feed) -> np.ndarray:
        hole = feed["mask"] > 0
        image = _spread(feed["image"], hole) if self._hides_hole else feed["image"] * ~hole[..., None]
        filled = self._infer(image, hole, self._marks_hole) * np.float32(self._gain)
        if not np.isfinite(filled).all():
            raise InputError(f"{self.path} gave values that are not finite")
        return np.where(hole[..., None], filled.clip(0, 255), feed["image"])

    def _infer(self, image: np.ndarray, hole: np.ndarray, marks_hole: bool) -> np.ndarray:
        planes = [image.transpose(0, 3, 1, 2), (hole == marks_hole)[:, None] * np.uint8(255)]
        feed = [np.ascontiguousarray(to_bytes(x) if self._bytes else x / np.float32(255)) for x in planes]
        try:
            result = self.session.run(dict(zip(self._names, feed, strict=True)))
        except Exception as error:
            raise InputError(f"{self.path} fails on an image of {list(feed[0].shape)} ({_cause(error)})") from error
        if result.shape != feed[0].shape:
            raise InputError(f"{self.path} gives {list(result.shape)} for an image of {list(feed[0].shape)}")
        return result.transpose(0, 2, 3, 1)

    def _test_picture(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A flat picture, a hole in it, and the middle of that hole, which no blending at the rim reaches."""
        batch, height, width = self.sizes.least
        image = np.full((batch, height, width, 3), (200, 150, 100), np.uint8)
        hole, middle = np.zeros((2, batch, height, width), bool)
        y, x, radius = height // 2, width // 2, min(max(min(height, width) // 16, 8), min(height, width) // 4)
        for square, half in ((hole, radius), (middle, radius // 2)):
            square[:, y - half : y + half, x - half : x + half] = True
        return image, hole, middle

    def _ignores_what_is_under_the_hole(self) -> bool:
        image, hole, middle = self._test_picture()
        black = image * ~hole[..., None]
        marked = np.where(middle[..., None], np.uint8(255), black)
        first, second = (self._infer(x, hole, self._marks_hole).astype(np.float32) for x in (black, marked))
        return bool(abs(first - second).max() * self._gain <= 1)

    def _conventions(self) -> tuple[bool, int]:
        """Whether the mask is high in the hole, and what takes the result to 0 to 255."""
        image, hole, middle = self._test_picture()
        for marks_hole in (not self._bytes, self._bytes):
            result = self._infer(image * ~hole[..., None], hole, marks_hole).astype(np.float32)
            for gain in (1, 255):
                error = abs(result * gain - image)
                if np.median(error[~hole]) < 12 and np.median(error[middle]) < 75:
                    return marks_hole, gain
        raise InputError(
            f"{self.path} does not fill a hole in a flat test picture; an inpainter must take 0 to 255 as uint8 or "
            "0 to 1 as floats, and give the whole picture in either range"
        )


def _spread(image: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """`image` [N, H, W, 3], with the colours around `hole` [N, H, W] interpolated over it."""
    spread = smooth_over(torch.from_numpy(image).permute(0, 3, 1, 2), torch.from_numpy(hole)[:, None].float())
    return spread.permute(0, 2, 3, 1).clamp(0, 255).numpy()
